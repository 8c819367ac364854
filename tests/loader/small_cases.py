"""Mixtures whose small sources leave most rounds of a lane empty. The paths are relative to this folder."""

import asyncdata as ad


def _not_every_third(row):
    return 1 // (len(str(row)) % 3) and row


def cases():
    zipped = ad.read("saved_states/files/?.jsonl.gz", shuffle_files=True)
    plain = ad.read("saved_states/files/?.jsonl") | ad.map(_not_every_third, on_error=ad.Skip(1))
    mixed = ad.mix([ad.items(range(10_000)), zipped, plain], [1, 2, 2], until="forever")
    return {"repeat": zipped | ad.repeat(), "mix": mixed | ad.shuffle(6)}

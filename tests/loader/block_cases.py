"""Reads of shuffled blocks. The paths are relative to this folder."""

import asyncdata as ad


def _label(row):
    return str(row["__key__"] if isinstance(row, dict) and "__key__" in row else row)


def _blocks(extension, size):
    return ad.read(f"saved_states/files/?.{extension}", shuffle=True, block_size=size, interleave=3)


def cases():
    mixed = ad.mix([_blocks("tar", 3000), _blocks("jsonl.gz", None)], [1, 1], until="forever")
    sources = {
        "tar": _blocks("tar", None),
        "jsonl": _blocks("jsonl", 50),
        "parquet": _blocks("parquet", None),
        "zip": _blocks("zip", 400),
        "mix": mixed | ad.shuffle(4),
    }
    return {name: source | ad.map(_label) for name, source in sources.items()}

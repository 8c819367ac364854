"""The jobs of `saved_states/epochs-1/`: states of format version 1, each with the whole rest of its epoch.

Never change a case, or the files that it reads. `python tests/loader/saved_epochs.py` records the cases that
are missing, which takes a release that writes version 1.
"""

import io
import json
import tarfile
import tempfile
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import asyncdata as ad

EPOCHS = Path(__file__).with_name("saved_states") / "epochs-1"
EPOCH = 1
RECORDING = __name__ == "__main__"


@dataclass
class Case:
    pipeline: ad.Pipeline
    lanes: int | None
    lives: list[tuple[int, int | list[int | None] | None]]
    """The world size and steps of each run before the state. None is the whole loop. A list is by rank."""
    options: dict = field(default_factory=dict)


class Squares:
    def __len__(self):
        return 90

    def __getitem__(self, index):
        return index * index


def write_files(folder):
    """Five files of each kind, of unequal sizes, with 150 records in all."""
    for number, ids in enumerate(
        [range(40), range(40, 47), range(47, 100), range(100, 119), range(119, 150)]
    ):
        (folder / f"{number}.jsonl").write_bytes(b"".join(b'{"n": %d}\n' % n for n in ids))
        with tarfile.open(folder / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for n in ids:
                member = tarfile.TarInfo(f"{n}.cls")
                member.size = len(data := b"%d" % n)
                archive.addfile(member, io.BytesIO(data))
    return folder


def document(n):
    """No two documents share a token, and none has 0."""
    return [10 * n + k + 1 for k in range(1 + n * n % 7)]


def drawn(n, rng):
    """The raw bits, as NumPy's distributions may change."""
    return [n, rng.bit_generator.random_raw() % 1000]


def broken(n):
    if n % 7 == 3:
        raise ValueError(n)
    return n


def healed(n):
    """These fail only while the state is recorded, where a resume reads them again."""
    if RECORDING and n in (14, 17, 18, 21):
        raise ValueError(n)
    return n


def ragged(lanes):
    """The lanes have unequal lengths, and do not end in the order of their numbers."""
    ends = [240, 60, 170, 90, 210, 40, 240, 130]
    return ad.items(range(240)) | ad.filter(lambda n: n < ends[n % lanes]) | ad.shuffle(4) | ad.batch(3)


def cases(folder):
    numbers = ad.items(range(150), shuffle=True)
    documents = numbers | ad.map(document)
    lines = ad.read(folder / "*.jsonl", shuffle_files=True) | ad.map(lambda row: row["n"])
    shards = ad.read(folder / "*.tar", shuffle_files=True) | ad.shuffle(8) | ad.decode()
    labels = shards | ad.map(lambda sample: sample["cls"])
    plain = numbers | ad.shuffle(6) | ad.batch(3)
    skip = ad.Skip(repeatable=True) if hasattr(ad.Skip, "repeatable") else ad.Skip()  # 0.1.0 records them.
    skipping = numbers | ad.map(broken, on_error=skip)
    healing = ad.items(range(80)) | ad.map(healed, on_error=skip)
    blocks = ad.map(lambda block: block["labels"].tolist())
    chain = (
        ad.map(lambda n: n + 1000, concurrency=3)
        | ad.filter(lambda n: n % 5)
        | ad.random_map(drawn, concurrency=2)
        | ad.batch(4)
        | ad.collate()
    )

    def mix(until):
        short = ad.items(range(200, 230), shuffle=True) | ad.map(lambda n: [10 * n])
        return ad.mix({"long": documents, "short": short}, [5, 1], until=until, size=len)

    return {
        "1-lane": Case(plain, 1, [(1, 11)]),
        "4-lanes-on-1": Case(plain, 4, [(1, 10)]),
        "4-lanes-on-4": Case(plain, 4, [(4, 3)]),
        "6-lanes-on-2": Case(lines | ad.shuffle(5) | ad.batch(3), 6, [(2, 7)]),
        "3-lanes-on-2": Case(plain, 3, [(2, 5)]),
        "5-lanes-on-2": Case(lines | ad.batch(3), 5, [(2, 4)]),
        "8-lanes-on-7": Case(plain, 8, [(7, 2)]),
        "2-lanes-on-5": Case(plain, 2, [(5, 3)]),
        "6-lanes-on-4": Case(labels | ad.batch(3), 6, [(4, 4)]),
        "1-lane-on-3": Case(plain, 1, [(3, 4)]),
        "resized-3-to-2": Case(plain, None, [(3, 2), (2, 4)]),
        "resized-5-to-2": Case(lines | ad.shuffle(5) | ad.batch(3), None, [(5, 1), (2, 4)]),
        "resized-8-to-7": Case(numbers | ad.shuffle(4) | ad.batch(2), None, [(8, 2), (7, 3)]),
        "resized-2-to-5": Case(plain, None, [(2, 3), (5, 3)]),
        "resized-4-to-3-to-2": Case(ragged(4), None, [(4, 2), (3, 3), (2, 3)]),
        "resized-ranks-apart": Case(plain, None, [(4, [1, 7, 3, 0]), (3, 2)]),
        "ranks-apart": Case(plain, 6, [(3, [9, 0, 4])]),
        "late-4-lanes-on-1": Case(ragged(4), 4, [(1, 25)]),
        "late-4-lanes-on-2": Case(ragged(4), 4, [(2, 12)]),
        "late-3-lanes-on-2": Case(ragged(3), 3, [(2, 13)]),
        "late-5-lanes-on-2": Case(ragged(5), 5, [(2, 14)]),
        "late-8-lanes-on-7": Case(ragged(8), 8, [(7, 4)]),
        "late-resized-5-to-3": Case(ragged(5), None, [(5, 3), (3, 4)]),
        "late-last-step": Case(ragged(3), 3, [(2, 26)]),
        "late-rank-finished": Case(ragged(3), 3, [(3, [9, None, 9])]),
        "workers": Case(labels | ad.random_map(drawn) | ad.batch(4), None, [(1, 9)], {"workers": 2}),
        "workers-on-2": Case(lines | ad.shuffle(5) | ad.batch(4), None, [(2, 5)], {"workers": 2}),
        "skip": Case(skipping | ad.batch(3), 4, [(2, 5)]),
        "skip-shuffle": Case(skipping | ad.shuffle(10) | ad.batch(3), 4, [(2, 7)]),
        "skip-shuffle-3-lanes-on-2": Case(skipping | ad.shuffle(10) | ad.batch(3), 3, [(2, 7)]),
        "skip-healed-shuffle": Case(healing | ad.shuffle(8) | ad.batch(3), 2, [(2, 4)]),
        "mix-sized": Case(mix("each_once") | ad.batch(3), 4, [(2, 9)]),
        "mix-sized-restarts": Case(mix("all_exhausted") | ad.shuffle(4) | ad.batch(3), 3, [(2, 16)]),
        "mix-sized-pack": Case(mix("first_exhausted") | ad.pack(8, eos=0) | blocks, 2, [(2, 9)]),
        "pack": Case(documents | ad.pack(8, eos=0) | blocks, 4, [(2, 9)]),
        "pack-resized": Case(documents | ad.pack(5, tail="drop") | blocks | ad.batch(2), 3, [(3, 2), (2, 5)]),
        "bucket": Case(documents | ad.bucket(12, buffer=14), 4, [(2, 7)]),
        "bucket-resized": Case(documents | ad.bucket(9, buffer=11, padded=False), 3, [(3, 3), (2, 4)]),
        "group": Case(numbers | ad.group(lambda n: n % 5, 3, buffer=9), 4, [(2, 7)]),
        "group-resized": Case(lines | ad.group(lambda n: n % 4, 4, buffer=8), 5, [(5, 2), (2, 3)]),
        "random_map": Case(numbers | ad.random_map(drawn) | ad.batch(3), 4, [(2, 5)]),
        "random_map-twice": Case(
            lines | ad.random_map(drawn) | ad.shuffle(5) | ad.random_map(drawn) | ad.batch(3), 3, [(2, 8)]
        ),
        "chain": Case(numbers | chain, 4, [(2, 5)]),
        "chain-resized": Case(labels | chain, None, [(3, 2), (2, 3)]),
        "dataset": Case(ad.items(Squares(), shuffle=True, concurrency=3) | ad.batch(3), 4, [(2, 5)]),
        "dataset-chain": Case(ad.items(Squares(), shuffle=True) | chain, 3, [(2, 2)]),
        "take": Case(lines | ad.skip(7, shuffled=True) | ad.take(120) | ad.batch(3), 3, [(3, 4)]),
        "before-first-batch": Case(plain, 4, [(2, 0)]),
        "after-last-batch": Case(ad.items(range(24)) | ad.batch(3), 4, [(2, 4)]),
        "after-the-loop": Case(plain, 4, [(2, None)]),
    }


def as_json(batches):
    return json.loads(json.dumps(list(batches), default=lambda tensor: tensor.tolist()))


def record(case):
    """The rest comes from the iterators that the states were saved on, and so owes nothing to them."""
    state = None
    for size, steps in case.lives:
        local, rest, epochs = [], [], []
        for rank, count in enumerate(steps if isinstance(steps, list) else [steps] * size):
            options = {"seed": 7, "lanes": case.lanes, "rank": rank, "world_size": size, **case.options}
            with ad.Loader(case.pipeline, **options) as loader:
                loader.load_state_dict(state) if state else loader.set_epoch(EPOCH)
                batches = iter(loader)
                taken = len(list(islice(batches, count)))
                assert count in (None, taken)
                local.append(loader.state_dict())
                epochs.append(loader.epoch)
                rest.append(as_json(loader if steps is None else batches))
        state = ad.merge_states(local)
    assert json.loads(state["asyncdata"])["version"] == 1
    return {"epoch": min(epochs), "whole": state, "local": local, "rest": rest}


if RECORDING:
    EPOCHS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cases(write_files(Path(scratch))).items():
            if not (path := EPOCHS / f"{name}.json").exists():
                path.write_text(json.dumps(record(case), separators=(",", ":")) + "\n")

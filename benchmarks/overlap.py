"""The bytes that four ranks fetch in all, against the size of the data."""

import io
import random
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import asyncdata as ad
from benchmarks import server
from benchmarks.finding import Finding, mib
from benchmarks.workload import IMAGE_BYTES

RANKS = 4
SHARDS = 16 * RANKS
EPOCHS = 3


def measure(scale: float) -> Iterator[Finding]:
    pipeline = ad.read("s3://images/*.tar", shuffle_files=True) | ad.shuffle(100) | ad.batch(32)
    with tempfile.TemporaryDirectory() as name:
        samples = _write(folder := Path(name), scale)
        size = sum(file.stat().st_size for file in folder.iterdir())
        with server.serving(folder) as meter:
            most = max(_fetched(pipeline, epoch, samples, meter) for epoch in range(EPOCHS))
    yield Finding(
        f"Fetched by {RANKS} ranks from {SHARDS} shards",
        f"{mib(most)} for {mib(size)} of data: {most / size:.3f} times",
        "under 1.15 times",
        most < 1.15 * size,
    )


def _fetched(pipeline: ad.Pipeline, epoch: int, samples: int, meter: server.Meter) -> int:
    before, keys = meter.sent, []
    for rank in range(RANKS):
        with ad.Loader(pipeline, rank=rank, world_size=RANKS) as loader:
            loader.set_epoch(epoch)
            keys += [int(sample["__key__"]) for batch in loader for sample in batch]
    if sorted(keys) != list(range(samples)):
        raise AssertionError("The ranks did not get each sample once.")
    return meter.settle() - before


def _write(folder: Path, scale: float) -> int:
    """The shards differ in size, so that the borders of lanes fall inside them."""
    rng, number = random.Random(0), 0
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:04}.tar", "w") as tar:
            for _ in range(max(1, round(rng.uniform(75, 125) * scale))):
                header = tarfile.TarInfo(f"{number:08}.jpg")
                header.size = IMAGE_BYTES
                tar.addfile(header, io.BytesIO(rng.randbytes(IMAGE_BYTES)))
                number += 1
    return number

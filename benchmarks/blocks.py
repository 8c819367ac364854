"""What `read(shuffle=True)` gains in mixing, and costs in bytes and rate."""

import random
import statistics
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import asyncdata as ad
from benchmarks.server import serving
from benchmarks.shards import write_alike

_SAMPLE_BYTES = 100_000
_FILES, _CLASSES_IN_FILE = 100, 10
_ORDERS = {"blocks": {"shuffle": True}, "shuffle_files": {"shuffle_files": True}}


def _write_sorted(path: Path, samples: int) -> None:
    """A sparse file, whose keys count from 0."""
    with path.open("wb") as file:
        for number in range(samples):
            for extension, size in ("cls", 1), ("jpg", _SAMPLE_BYTES):
                member = tarfile.TarInfo(f"{number:06}.{extension}")
                member.size = size
                file.write(member.tobuf())
                file.seek(size + -size % 512, 1)
        file.write(bytes(1024))


def _linked(folder: Path, prefix: str, count: int, samples: int) -> int:
    """Write sorted tars, and give their bytes."""
    _write_sorted(first := folder / f"{prefix}-000.tar", samples)
    for number in range(1, count):
        (folder / f"{prefix}-{number:03}.tar").hardlink_to(first)
    return count * first.stat().st_size


def _fetched(loader: ad.Loader) -> int:
    return loader.stats().stages[0].bytes


def mixing(folder: Path, scale: float) -> Iterator[str]:
    per_class = max(1, round(100 * scale))
    total = _linked(folder, "sorted", _FILES, per_class * _CLASSES_IN_FILE)

    def label(sample: dict) -> tuple[str, int]:
        return sample["__url__"], int(sample["__key__"]) // per_class

    for name, order in _ORDERS.items():
        for lanes in 1, 64:
            samples = ad.read(folder / "sorted-*.tar", **order) | ad.map(label)
            pipeline = samples | ad.shuffle(5000) | ad.batch(256)
            with ad.Loader(pipeline, rank=0, world_size=lanes, uneven="allow") as loader:
                batches = list(loader)
                classes = statistics.mean(len(set(batch)) for batch in batches[:-1] or batches)
                factor = _fetched(loader) * lanes / total
            yield f"{name}, {lanes} lanes: {classes:.0f} classes in 256, {factor:.2f} times the bytes"


def share(folder: Path, scale: float) -> Iterator[str]:
    total = _linked(folder, "large", 8, max(1, round(5000 * scale)))
    for name, order in _ORDERS.items():
        pipeline = ad.read(folder / "large-*.tar", **order)
        with ad.Loader(pipeline, rank=5, world_size=512, uneven="allow") as loader:
            sum(1 for _ in loader)
            yield f"{name}: a rank of 512 reads {_fetched(loader) * 512 / total:.2f} times its share"


def rates(folder: Path, scale: float) -> Iterator[str]:
    rng = random.Random(0)
    for name, files, count, size in ("small", 16, 10_000, 700), ("images", 24, 1000, 70_000):
        sizes = (round(size * rng.uniform(0.8, 1.2)) for _ in range(max(1, round(count * scale))))
        write_alike(folder, name, files, "jpg", map(rng.randbytes, sizes))
    rows = [{"id": n, "text": rng.randbytes(400).hex()} for n in range(max(1, round(25_000 * scale)))]
    for number in range(16):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"rows-{number:02}.parquet", row_group_size=5000)
    with serving(folder):
        for files in "small-*.tar", "images-*.tar", "rows-*.parquet":
            found = {name: [] for name in _ORDERS}
            for name in list(_ORDERS) * 3:
                samples = ad.read(f"s3://blocks/{files}", **_ORDERS[name]) | ad.shuffle(1000)
                start = time.perf_counter()
                with ad.Loader(samples | ad.batch(256)) as loader:
                    found[name].append(sum(map(len, loader)) / (time.perf_counter() - start))
            with_blocks, with_files = map(statistics.median, found.values())
            yield f"{files}: {with_blocks:,.0f} samples/s, {with_blocks / with_files:.0%} of shuffle_files"


def blocks(scale: float) -> Iterator[str]:
    for measure in mixing, share, rates:
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(Path(folder), scale)

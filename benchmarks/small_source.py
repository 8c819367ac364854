"""What a small source in an endless mix costs one rank, in worlds of several sizes."""

import gzip
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import asyncdata as ad
from benchmarks.server import serving

_WORLDS = (8, 512, 8192)
_DOCUMENTS = 300


def rates(scale: float) -> Iterator[str]:
    samples = max(2, round(200_000 * scale))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = [json.dumps({"id": n, "text": f"document {n} " * 20}) + "\n" for n in range(_DOCUMENTS)]
        (folder / "small.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))

        def mixed(small: ad.Pipeline) -> ad.Pipeline:
            return ad.mix([ad.items(range(10**12)), small], [0.95, 0.05], until="forever")

        cases: dict[str, Callable[[], ad.Pipeline]] = {
            "300 gzipped documents at 5%": lambda: mixed(ad.read("s3://small/small.jsonl.gz")),
            "the same through a map": lambda: mixed(ad.read("s3://small/small.jsonl.gz") | ad.map(dict)),
            "ten such local sources alone": lambda: ad.mix(
                [ad.read(folder / "small.jsonl.gz") for _ in range(10)], until="forever"
            ),
        }
        with serving(folder):
            for title, make in cases.items():
                found = (f"{_rate(make(), world, samples):,.0f} in a world of {world:,}" for world in _WORLDS)
                yield f"{title}, samples a second: {', '.join(found)}"


def _rate(pipeline: ad.Pipeline, world: int, samples: int) -> float:
    """After the first batch."""
    size = min(100, samples // 2)
    with ad.Loader(pipeline | ad.batch(size), rank=5, world_size=world) as loader:
        next(batches := iter(loader))
        start = time.perf_counter()
        return sum(map(len, islice(batches, samples // size))) / (time.perf_counter() - start)

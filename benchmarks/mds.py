"""MDS shards from a bucket, beside Mosaic Streaming, which also writes them."""

import importlib.util
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np

import asyncdata as ad
from benchmarks.decoding import BATCH, RUNS, make_photos
from benchmarks.server import serving


def import_mosaic() -> Any:
    """Without its ready-made data sets, some of which need torchvision."""
    for name in "multimodal", "text", "vision":
        sys.modules.setdefault(f"streaming.{name}", ModuleType(name))
    return importlib.import_module("streaming")


def rates(scale: float) -> Iterator[str]:
    """Each reads one shuffled epoch from its start, and Mosaic from an empty cache."""
    if not importlib.util.find_spec("streaming"):
        yield "this needs Mosaic Streaming: python3 run.py mds benchmark"
        return
    rng, photos = random.Random(0), make_photos(64)

    def small(n: int) -> dict[str, Any]:
        return {"label": n, "text": rng.randbytes(100).hex()}

    def photo(n: int) -> dict[str, Any]:
        return {"label": n, "image": photos[n % len(photos)]}

    for name, columns, make, count, decode in [
        ("small samples", {"text": "str"}, small, 600_000, False),
        ("JPEGs as bytes", {"image": "bytes"}, photo, 4096, False),
        ("JPEGs decoded", {"image": "jpeg"}, photo, 4096, True),
    ]:
        count = max(BATCH, round(count * scale))
        for compression in None, "zstd":
            with tempfile.TemporaryDirectory() as folder:
                options = {"columns": {"label": "int", **columns}, "compression": compression}
                with import_mosaic().MDSWriter(out=f"{folder}/train", **options) as writer:
                    for n in range(count):
                        writer.write(make(n))
                with serving(Path(folder)):
                    ours, *theirs = _medians(count, decode)
            yield (
                f"{name}, {compression or 'plain'}: {ours:,.0f} a second; Mosaic {theirs[0]:,.0f} without "
                f"workers, and {theirs[1]:,.0f} with one for each core"
            )


def _medians(count: int, decode: bool) -> list[float]:
    def rate(batches: Iterable[Sized]) -> float:
        start = time.perf_counter()
        assert sum(map(len, batches)) == count
        return count / (time.perf_counter() - start)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    runs = [
        [rate(_ours(decode)), rate(_mosaic(decode, 0)), rate(_mosaic(decode, cores))] for _ in range(RUNS)
    ]
    return list(map(statistics.median, zip(*runs, strict=True)))


def _ours(decode: bool) -> Iterator[Sized]:
    samples = ad.dataset("s3://mds/train", shuffle=True) | ad.shuffle(1000)
    with ad.Loader((samples | ad.decode() if decode else samples) | ad.batch(BATCH)) as loader:
        yield from loader


def _labels(samples: list[dict[str, Any]]) -> list[int]:
    """Only these leave a worker, which spares Mosaic the cost of sending its samples."""
    return [sample["label"] for sample in samples]


def _decoded_labels(samples: list[dict[str, Any]]) -> list[int]:
    return _labels([sample | {"image": np.asarray(sample["image"])} for sample in samples])


def _mosaic(decode: bool, workers: int) -> Iterator[Sized]:
    from torch.utils.data import DataLoader

    endpoint = patch.dict(os.environ, S3_ENDPOINT_URL=os.environ["AWS_ENDPOINT_URL"])
    with endpoint, tempfile.TemporaryDirectory() as cache:
        data = import_mosaic().StreamingDataset(
            remote="s3://mds/train", local=cache, shuffle=True, batch_size=BATCH
        )
        collate, context = _decoded_labels if decode else _labels, "fork" if workers else None
        yield from DataLoader(
            data, BATCH, num_workers=workers, collate_fn=collate, multiprocessing_context=context
        )

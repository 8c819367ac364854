"""A pure-Python map in two workers, against torch's DataLoader with two."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import asyncdata as ad
from benchmarks.finding import Finding

WORKERS = 2
RUNS = 5


def small(index: int) -> int:
    return _churn(index, 500)


def image(index: int) -> tuple[np.ndarray, int]:
    label = _churn(index, 10_000)
    return np.full((3, 224, 224), label, np.float32), label


def _churn(value: int, rounds: int) -> int:
    for _ in range(rounds):
        value = (31 * value + 7) % 1009
    return value


@dataclass(frozen=True)
class _Dataset:
    work: Callable[[int], Any]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.work(index)


def measure(scale: float) -> Iterator[Finding]:
    from torch.utils.data import DataLoader

    for name, work, size, steps in [("small items", small, 256, 400), ("224 x 224 images", image, 64, 100)]:
        count = size * WORKERS * max(1, round(steps * scale / WORKERS))
        theirs = DataLoader(_Dataset(work, count), size, num_workers=WORKERS, persistent_workers=True)
        expected = _epoch(theirs)[1]  # It forks before the other has threads.
        pipeline = ad.items(range(count)) | ad.map(work) | ad.batch(size) | ad.collate()
        with ad.Loader(pipeline, workers=WORKERS) as ours:
            _epoch(ours)
            runs = [[_epoch(loader) for loader in (ours, theirs)] for _ in range(RUNS)]
        if any(total != expected for run in runs for _, total in run):
            raise AssertionError("The loaders gave different data.")
        ours_rate, their_rate = (count / statistics.median(run[side][0] for run in runs) for side in (0, 1))
        yield Finding(
            f"Two workers, {name}",
            f"{ours_rate:,.0f} items/s, torch {their_rate:,.0f}: {ours_rate / their_rate:.2f} times",
            "at least as fast",
            ours_rate >= their_rate,
        )


def _epoch(loader: Iterable[Any]) -> tuple[float, int]:
    """The seconds, and a checksum that reads from every page of every batch."""
    began, total = time.perf_counter(), 0
    for batch in loader:
        values = batch[0].flatten(1)[:, ::1024] if isinstance(batch, list) else batch
        total += int(values.numpy().sum(dtype=np.int64))
    return time.perf_counter() - began, total

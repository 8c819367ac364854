"""How much longer a Python-bound step takes while a loader feeds it, beside torch's DataLoader."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import asyncdata as ad
from benchmarks.busy import rounds_for, spin
from benchmarks.finding import Finding
from benchmarks.server import serving
from benchmarks.shards import write_alike
from benchmarks.workload import IMAGE_BYTES

STEP = 0.03
STEPS = 32
WARM_UP = 5
RUNS = 3
SHARDS = 32
MEMORY = "64MiB"
"""Small enough that read-ahead is full after the warm-up, so the timed steps pay for what they use."""


class _Feed(NamedTuple):
    name: str
    size: int
    per_shard: int
    batch: int


class _Times(NamedTuple):
    """Mean seconds for each step."""

    step: float
    wait: float


class _Trial(NamedTuple):
    feed: _Feed
    buffer: int
    rounds: int
    steps: int

    def alone(self) -> _Times:
        return self._train(repeat([{"bin": bytes(self.feed.size)}] * self.feed.batch))

    def ours(self, workers: int) -> _Times:
        shards = ad.read(f"s3://feeds/{self.feed.name}-*.tar")
        pipeline = shards | ad.shuffle(self.buffer) | ad.batch(self.feed.batch)
        with ad.Loader(pipeline, workers=workers, memory=MEMORY) as loader:
            return self._train(loader)

    def theirs(self, workers: int) -> _Times:
        from torch.utils.data import DataLoader
        from webdataset import WebDataset

        urls = [f"{os.environ['AWS_ENDPOINT_URL']}/feeds/{self.feed.name}-{n:05}.tar" for n in range(SHARDS)]
        samples = WebDataset(urls, shardshuffle=False).shuffle(self.buffer, initial=self.buffer)
        return self._train(DataLoader(samples, self.feed.batch, num_workers=workers, collate_fn=list))

    def _train(self, loader: Iterable[Any]) -> _Times:
        batches, times = iter(loader), []
        for _ in range(WARM_UP + self.steps):
            asked = time.perf_counter()
            batch = next(batches)
            got = time.perf_counter()
            spin(self.rounds)
            times.append((time.perf_counter() - got, got - asked))
            if len(batch) != self.feed.batch or len(batch[-1]["bin"]) != self.feed.size:
                raise AssertionError("The loader gave the wrong data.")
        return _Times(*map(statistics.mean, zip(*times[WARM_UP:], strict=True)))


FEEDS = [_Feed("small", 1000, 4000, 256), _Feed("images", IMAGE_BYTES, 500, 32)]


def measure(scale: float) -> Iterator[Finding]:
    rounds, steps = rounds_for(STEP), max(2, round(STEPS * min(scale, 1)))
    with tempfile.TemporaryDirectory() as folder:
        for feed in FEEDS:
            write_alike(Path(folder), feed.name, SHARDS, feed.per_shard, feed.size)
        with serving(Path(folder)):
            for feed in FEEDS:
                yield from _compare(_Trial(feed, max(2, round(500 * min(scale, 1))), rounds, steps))


def _compare(trial: _Trial) -> Iterator[Finding]:
    runs = [
        [trial.alone(), *(side(workers) for workers in (0, 1) for side in (trial.ours, trial.theirs))]
        for _ in range(RUNS)
    ]
    alone, *fed = (
        _Times(*map(statistics.median, zip(*times, strict=True))) for times in zip(*runs, strict=True)
    )

    def describe(times: _Times) -> str:
        return f"{times.step / alone.step - 1:+.0%} and {1000 * times.wait:.1f} ms of waiting"

    for workers, (ours, theirs) in enumerate([fed[:2], fed[2:]]):
        yield Finding(
            f"A Python step of {1000 * alone.step:.0f} ms, {trial.feed.name}, workers={workers}",
            f"{describe(ours)}; torch {describe(theirs)}",
            "step and wait together no longer than torch's",
            sum(ours) <= sum(theirs),
        )

"""A loader beside Python code: what it costs a training step, how long that waits, and what threads gain."""

import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import asyncdata as ad
from benchmarks.server import serving
from benchmarks.shards import IMAGE_BYTES, Images, write_alike

RUNS = 3
PYTHON_STEP = 0.03
SLEEPING_STEP = 0.05
STEPS = 32
WARM_UP = 5
SHARDS = 32
MEMORY = "64MiB"
"""Small enough that read-ahead is full after the warm-up, so the timed steps pay for what they use."""


def spin(rounds: int) -> int:
    """A fixed amount of pure-Python work."""
    value = 0
    for _ in range(rounds):
        value = (31 * value + 7) % 1009
    return value


def rounds_for(seconds: float) -> int:
    """The rounds that take about this much of a core."""
    trial, costs = 50_000, []
    for _ in range(5):
        began = time.thread_time()
        spin(trial)
        costs.append(time.thread_time() - began)
    return round(trial * seconds / min(costs))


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


def cost(scale: float) -> Iterator[str]:
    """How much longer a step of pure Python takes while a loader feeds it, beside torch's DataLoader."""
    feeds = [_Feed("small", 1000, 4000, 256), _Feed("images", IMAGE_BYTES, 500, 32)]
    rounds, steps = rounds_for(PYTHON_STEP), max(2, round(STEPS * min(scale, 1)))
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        for feed in feeds:
            contents = (rng.randbytes(feed.size) for _ in range(feed.per_shard))
            write_alike(Path(folder), feed.name, SHARDS, "bin", contents)
        with serving(Path(folder)):
            for feed in feeds:
                yield from _compare(_Trial(feed, max(2, round(500 * min(scale, 1))), rounds, steps))


def _compare(trial: _Trial) -> Iterator[str]:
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
        yield (
            f"a step of {1000 * alone.step:.0f} ms, {trial.feed.name}, workers={workers}: "
            f"{describe(ours)}; torch {describe(theirs)}"
        )


class _Waits(NamedTuple):
    first: float
    resumed: float
    boundary: float
    others: list[float]


def latency(scale: float) -> Iterator[str]:
    """How long `next()` takes: at the start, after a resume, at an epoch's boundary, and in between."""
    images = Images(scale)
    with images.serving():
        runs = [[_waits(images, workers) for workers in (0, 1)] for _ in range(RUNS)]
    for workers, waits in enumerate(zip(*runs, strict=True)):
        first, resumed, boundary = map(statistics.median, zip(*(each[:3] for each in waits), strict=True))
        others = [wait for each in waits for wait in each.others]
        tail = statistics.quantiles(others, n=100, method="inclusive")[-1]
        yield (
            f"workers={workers}: first batch {1000 * first:,.0f} ms, resumed {1000 * resumed:,.0f} ms, "
            f"at a boundary {1000 * boundary:,.0f} ms, median {1000 * statistics.median(others):.2f} ms, "
            f"99th percentile {1000 * tail:.1f} ms"
        )


def _waits(images: Images, workers: int) -> _Waits:
    pipeline, middle = images.pipeline(1000), images.steps // 2
    waits, keys = [], []
    asked = time.perf_counter()
    with ad.Loader(pipeline, workers=workers) as loader:
        for batch in loader:
            waits.append(time.perf_counter() - asked)
            keys.append(batch[0]["__key__"])
            if len(waits) == middle:
                state = loader.state_dict()
            time.sleep(SLEEPING_STEP)
            del batch  # Freeing it is no part of the wait.
            asked = time.perf_counter()
        batches = iter(loader)
        batch = next(batches)
        boundary = time.perf_counter() - asked
    del batch, batches
    asked = time.perf_counter()
    with ad.Loader(pipeline, workers=workers) as loader:
        loader.load_state_dict(state)
        batches = iter(loader)
        batch = next(batches)
        resumed = time.perf_counter() - asked
    if batch[0]["__key__"] != keys[middle]:
        raise AssertionError("The resume began with the wrong batch.")
    return _Waits(waits[0], resumed, boundary, waits[1:])


def threads(scale: float) -> Iterator[str]:
    """What a second thread gains a pure-Python map. It needs no torch, so free-threaded Python can run it."""
    for cost, count in [(1e-3, 1000), (1e-4, 10_000)]:
        work = [rounds_for(cost)] * max(64, round(count * scale))
        runs = [[way(work, n) for way in (_mapped, _bare) for n in (1, 2)] for _ in range(5)]
        one, two, bare_one, bare_two = map(statistics.median, zip(*runs, strict=True))
        gil = getattr(sys, "_is_gil_enabled", lambda: True)()  # Asked last, for an import can turn it on.
        yield (
            f"{'with' if gil else 'without'} the GIL, {1000 * cost:g} ms of Python an item: two threads are "
            f"{one / two:.2f} times as fast as one, and bare threads {bare_one / bare_two:.2f}"
        )


def _bare(work: list[int], count: int) -> float:
    """The limit. It is well below twice as fast where two logical cores share a physical one."""
    began = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda first: sum(map(spin, work[first::count])), range(count)))
    return time.perf_counter() - began


def _mapped(work: list[int], concurrency: int) -> float:
    began = time.perf_counter()
    with ad.Loader(ad.items(work) | ad.map(spin, concurrency=concurrency) | ad.batch(64)) as loader:
        results = [result for batch in loader for result in batch]
        seconds = time.perf_counter() - began
    if results != [spin(work[0])] * len(work):
        raise AssertionError("The map gave wrong results.")
    return seconds

"""How long `next()` takes: at the start, after a resume, at an epoch's boundary, and in between."""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import asyncdata as ad
from benchmarks.finding import Finding
from benchmarks.workload import Images

STEP = 0.05
RUNS = 3
LONGEST_START = 2.0


class _Waits(NamedTuple):
    first: float
    resumed: float
    boundary: float
    others: list[float]


def measure(images: Images) -> Iterator[Finding]:
    runs = [[_run(images, workers) for workers in (0, 1)] for _ in range(RUNS)]
    for workers, waits in enumerate(zip(*runs, strict=True)):
        first, resumed, boundary = map(statistics.median, zip(*(each[:3] for each in waits), strict=True))
        yield Finding(
            f"The first batch, workers={workers}",
            f"{1000 * first:,.0f} ms at the start, {1000 * resumed:,.0f} ms after a resume, "
            f"{1000 * boundary:,.0f} ms at an epoch's boundary",
            f"each under {LONGEST_START:g} s",
            max(first, resumed, boundary) < LONGEST_START,
        )
        others = [wait for each in waits for wait in each.others]
        tail = statistics.quantiles(others, n=100, method="inclusive")[-1]
        yield Finding(
            f"Other calls of next(), workers={workers}",
            f"a median of {1000 * statistics.median(others):.2f} ms, and {1000 * tail:.1f} ms at the "
            f"99th percentile of {len(others)}",
            f"the percentile under a step of {1000 * STEP:.0f} ms",
            tail < STEP,
        )


def _run(images: Images, workers: int) -> _Waits:
    pipeline, middle = images.pipeline(images.scaled(1000)), images.steps // 2
    waits, keys = [], []
    asked = time.perf_counter()
    with ad.Loader(pipeline, workers=workers) as loader:
        for batch in loader:
            waits.append(time.perf_counter() - asked)
            keys.append(batch[0]["__key__"])
            if len(waits) == middle:
                state = loader.state_dict()
            time.sleep(STEP)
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

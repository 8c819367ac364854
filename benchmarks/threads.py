"""What a second thread gains a pure-Python map. It needs no torch, so free-threaded Python can run it."""

import statistics
import sys
import time
from collections.abc import Iterator

import asyncdata as ad
from benchmarks.busy import rounds_for, spin
from benchmarks.finding import Finding

RUNS = 5


def measure(scale: float) -> Iterator[Finding]:
    for cost, count in [(1e-3, 2000), (1e-4, 20_000)]:
        work = [rounds_for(cost)] * max(64, round(count * scale))
        runs = [[_seconds(work, concurrency) for concurrency in (1, 2)] for _ in range(RUNS)]
        one, two = map(statistics.median, zip(*runs, strict=True))
        gil = getattr(sys, "_is_gil_enabled", lambda: True)()  # Asked last, for an import can turn it on.
        least = 0.8 if gil else 1.6
        yield Finding(
            f"Two threads {'with' if gil else 'without'} the GIL, {1000 * cost:g} ms of Python an item",
            f"{len(work) / two:,.0f} items/s, one thread {len(work) / one:,.0f}: {one / two:.2f} times",
            f"at least {least} times",
            one >= least * two,
        )


def _seconds(work: list[int], concurrency: int) -> float:
    began = time.perf_counter()
    with ad.Loader(ad.items(work) | ad.map(spin, concurrency=concurrency) | ad.batch(64)) as loader:
        results = [result for batch in loader for result in batch]
        seconds = time.perf_counter() - began
    if results != [spin(work[0])] * len(work):
        raise AssertionError("The map gave wrong results.")
    return seconds

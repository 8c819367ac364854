"""What a second thread gains a pure-Python map. It needs no torch, so free-threaded Python can run it."""

import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import asyncdata as ad
from benchmarks.busy import rounds_for, spin
from benchmarks.finding import Finding

RUNS = 5


def measure(scale: float) -> Iterator[Finding]:
    for cost, count in [(1e-3, 1000), (1e-4, 10_000)]:
        work = [rounds_for(cost)] * max(64, round(count * scale))
        runs = [[way(work, threads) for way in (_mapped, _bare) for threads in (1, 2)] for _ in range(RUNS)]
        one, two, bare_one, bare_two = map(statistics.median, zip(*runs, strict=True))
        gil = getattr(sys, "_is_gil_enabled", lambda: True)()  # Asked last, for an import can turn it on.
        yield Finding(
            f"Two threads {'with' if gil else 'without'} the GIL, {1000 * cost:g} ms of Python an item",
            f"{len(work) / two:,.0f} items/s, one thread {len(work) / one:,.0f}: {one / two:.2f} times, "
            f"and bare threads {bare_one / bare_two:.2f}",
            "at least 80% of the bare threads' speed-up",
            one / two >= 0.8 * bare_one / bare_two,
        )


def _bare(work: list[int], threads: int) -> float:
    """The limit. It is well below twice as fast where two logical cores share a physical one."""
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda first: sum(map(spin, work[first::threads])), range(threads)))
    return time.perf_counter() - began


def _mapped(work: list[int], concurrency: int) -> float:
    began = time.perf_counter()
    with ad.Loader(ad.items(work) | ad.map(spin, concurrency=concurrency) | ad.batch(64)) as loader:
        results = [result for batch in loader for result in batch]
        seconds = time.perf_counter() - began
    if results != [spin(work[0])] * len(work):
        raise AssertionError("The map gave wrong results.")
    return seconds

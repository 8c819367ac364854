"""How much of its time a loop with a 100 ms step waits for data."""

import time
from collections.abc import Iterator

import asyncdata as ad
from benchmarks.finding import Finding
from benchmarks.workload import Images


def measure(images: Images) -> Iterator[Finding]:
    with ad.Loader(images.pipeline(images.scaled(1000))) as loader:
        batches = iter(loader)
        next(batches)
        began, stepping = time.perf_counter(), 0.0
        while True:
            start = time.perf_counter()
            time.sleep(0.1)
            stepping += time.perf_counter() - start
            if next(batches, None) is None:
                break
        share = 1 - stepping / (time.perf_counter() - began)
    figures = f"{share:.2%} of the time, of which stats() counts {loader.stats().waited:.2%} as waiting"
    yield Finding("Outside a 100 ms step", figures, "under 1%", share < 0.01)

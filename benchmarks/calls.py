"""Calls to a service: keeping up behind slow ones, and what a journal costs."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import asyncdata as ad

CONCURRENCY = 64
RUNS = 3


def slow_calls(scale: float) -> Iterator[str]:
    """The time of unordered calls, of which a few are slow, against that under a bare semaphore."""
    count = max(100, round(3000 * scale))

    def seconds(n: int) -> float:
        return 3 * min(1, scale) if n % 100 == 50 else 0.01

    async def waiting(n: int) -> None:
        await asyncio.sleep(seconds(n))

    def blocking(n: int) -> None:
        time.sleep(seconds(n))

    async def bare() -> None:
        semaphore = asyncio.Semaphore(CONCURRENCY)

        async def call(n: int) -> None:
            async with semaphore:
                await waiting(n)

        await asyncio.gather(*map(call, range(count)))

    began = time.perf_counter()
    asyncio.run(bare())
    limit = time.perf_counter() - began
    for kind, fn in (("async", waiting), ("plain", blocking)):
        taken = _seconds(count, fn, concurrency=CONCURRENCY, ordered=False)
        yield f"{kind}: {taken:.2f} s, or {taken / limit:.2f} times a semaphore's {limit:.2f} s"


def journal(scale: float) -> Iterator[str]:
    """The rate of trivial async calls with a journal, and of their replay."""
    count = max(100, round(10_000 * scale))

    async def answer(n: int) -> dict:
        return {"n": n}

    for concurrency in (1, CONCURRENCY):
        runs = []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as folder:
                runs.append([_seconds(count, answer, concurrency=concurrency, journal=folder) for _ in "12"])
        new, replayed = (count / statistics.median(times) for times in zip(*runs, strict=True))
        yield f"concurrency={concurrency}: {new:,.0f} calls a second, and {replayed:,.0f} replayed"


def _seconds(count: int, fn: Callable, **options: object) -> float:
    began = time.perf_counter()
    with ad.Loader(ad.items(range(count)) | ad.map(fn, **options) | ad.batch(32)) as loader:
        if sum(map(len, loader)) != count:
            raise AssertionError("Results are missing.")
        return time.perf_counter() - began

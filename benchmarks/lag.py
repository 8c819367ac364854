"""How late the other tasks of an event loop run while `async for` reads on it."""

import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import asyncdata as ad
from benchmarks.server import serving

RUNS = 3
TICK = 0.001
FILES, ROWS = 4, 100_000
SHAPES = {"flat": {"text": "a small row of text"}, "nested": {"text": "a small row", "tokens": [1, 2, 3]}}


def lag(scale: float) -> Iterator[str]:
    """Each run has a fresh process, so that the first imports count."""
    with tempfile.TemporaryDirectory() as folder:
        for shape, row in SHAPES.items():
            lines = "".join(json.dumps({"id": n, **row}) + "\n" for n in range(max(256, int(ROWS * scale))))
            for number in range(FILES):
                Path(folder, f"{shape}-{number}.jsonl").write_text(lines)
        spawn = multiprocessing.get_context("spawn")
        with serving(Path(folder)), ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            for shape in SHAPES:
                runs = list(pool.map(_trial, [f"s3://rows/{shape}-*.jsonl"] * RUNS))
                figures = (f"{name} {statistics.median(run[name] for run in runs):,.0f}" for name in runs[0])
                yield f"{shape} rows, in ms: {', '.join(figures)}"


def _trial(url: str) -> dict[str, float]:
    import torch  # noqa: F401  Its objects are most of what a full garbage collection visits.

    return asyncio.run(_measure(ad.read(url) | ad.shuffle(10_000) | ad.batch(256)))


async def _measure(pipeline: ad.Pipeline) -> dict[str, float]:
    async with _lags() as start:
        batches = aiter(loader := ad.Loader(pipeline))
        await anext(batches)
    state, began = loader.state_dict(), time.perf_counter()
    async with _lags() as reading:
        async for _ in batches:
            pass
    seconds = time.perf_counter() - began
    async with _lags() as closing:
        await loader.aclose()
    async with ad.Loader(pipeline) as resumed, _lags() as loading:
        resumed.load_state_dict(state, strict=False)
        await anext(aiter(resumed))
    return {
        "start": max(start),
        "99th percentile": sorted(reading)[len(reading) * 99 // 100],
        "longest": max(reading),
        "aclose": max(closing),
        "load_state_dict": max(loading),
        "the epoch": 1000 * seconds,
    }


@asynccontextmanager
async def _lags() -> AsyncIterator[list[float]]:
    """By how many milliseconds each of a series of short sleeps is late."""
    lags: list[float] = []
    ticking = True

    async def tick() -> None:
        while ticking:
            began = time.perf_counter()
            await asyncio.sleep(TICK)
            lags.append(1000 * (time.perf_counter() - began - TICK))

    task = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield lags
    finally:
        ticking = False
        await task

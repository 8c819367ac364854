"""What workers cost: keeping their copy of the pipeline up to date, and seeding each call."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

import asyncdata as ad
from asyncdata.runtime.seeds import seeder

RUNS = 3


def boundary(scale: float) -> Iterator[str]:
    """The wait for an epoch's first batch, with a million rows in `items` and one worker."""
    rows = [{"text": f"row number {n}", "label": n % 10} for n in range(max(1, round(1e6 * scale)))]
    offset = 0
    pipeline = ad.items(rows) | ad.map(lambda row: row["label"] + offset) | ad.batch(256)

    def wait() -> float:
        began = time.perf_counter()
        batch = next(iter(loader))
        seconds = time.perf_counter() - began
        if batch[0] != rows[0]["label"] + offset:  # type: ignore[operator]
            raise AssertionError("The worker has missed a change.")
        return seconds

    runs = []
    with ad.Loader(pipeline, workers=1) as loader:
        first = wait()
        for number in range(1, RUNS + 1):
            unchanged = wait()
            offset = number
            variable = wait()
            rows[0]["label"] = number
            runs.append((unchanged, variable, wait()))
    unchanged, variable, row = (1000 * statistics.median(waits) for waits in zip(*runs, strict=True))
    yield (
        f"{len(rows):,} rows: first batch {1000 * first:,.0f} ms; at a boundary {unchanged:,.0f} ms, "
        f"{variable:,.0f} ms with a changed variable, {row:,.0f} ms with a changed row"
    )


def seeding(scale: float) -> Iterator[str]:
    """The CPU time of seeding one call, measured in a worker."""
    count = max(100, round(20_000 * scale))
    with ad.Loader(ad.stream(lambda: _seeding_costs(count)), workers=1) as loader:
        plain, with_torch, with_own = loader
    yield (
        f"{plain:.1f} microseconds a call, {with_torch:.1f} once torch is imported, and {with_own:.1f} "
        "with a NumPy Generator of the function's own"
    )


def _seeding_costs(count: int) -> list[float]:
    def cost() -> float:
        began = time.process_time()
        for number in range(count):
            seeder.call_seeded(0, (1 << 63, number), abs, number)
        return 1e6 * (time.process_time() - began) / count

    def median() -> float:
        return statistics.median(cost() for _ in range(5))

    plain = median()
    import torch  # noqa: F401

    with_torch = median()
    seeder.capture({0: np.random.default_rng(0)})
    return [plain, with_torch, median()]

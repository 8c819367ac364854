"""The bytes that a resume fetches before its first batch, early and late in an epoch."""

import statistics
from collections.abc import Iterator

import asyncdata as ad
from benchmarks.finding import Finding, mib
from benchmarks.server import Meter
from benchmarks.workload import Images

RUNS = 3


def measure(images: Images, meter: Meter) -> Iterator[Finding]:
    # The larger buffer is so much of the epoch that even a replay from its start would meet the target.
    for buffer in map(images.scaled, (10_000, 1000)):
        pipeline = images.pipeline(buffer)
        states, batches = [], []
        with ad.Loader(pipeline) as loader:
            for batch in loader:
                states.append(loader.state_dict())
                batches.append(_keys(batch))
        early, late = (
            statistics.median(_fetched(pipeline, states[done - 1], batches[done], meter) for _ in range(RUNS))
            for done in (round(0.1 * images.steps), round(0.9 * images.steps))
        )
        yield Finding(
            f"Fetched on resume, shuffle({buffer})",
            f"{mib(early)} at 10% of the epoch, {mib(late)} at 90%: {late / early:.2f} times",
            "at most 2 times",
            late <= 2 * early,
        )


def _fetched(pipeline: ad.Pipeline, state: dict, expected: list[str], meter: Meter) -> int:
    before = meter.settle()
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(state)
        batches = iter(loader)
        batch = next(batches)
        fetched = meter.sent - before
    if _keys(batch) != expected:
        raise AssertionError("The resume began with the wrong batch.")
    return fetched


def _keys(batch: list[dict]) -> list[str]:
    return [sample["__key__"] for sample in batch]

"""How much of their rate loose objects keep when a few requests are very late."""

import time
from collections.abc import Iterator
from statistics import median

import asyncdata as ad
from benchmarks import loose_server
from benchmarks.finding import Finding

LATE = 0.02
RUNS = 3


def measure(scale: float) -> Iterator[Finding]:
    count = max(100, round(20_000 * scale))
    runs = [(*_epoch(count, 0), *_epoch(count, LATE)) for _ in range(RUNS)]
    clean, _, rate, requests = map(median, zip(*runs, strict=True))
    yield Finding(
        f"Stragglers, {LATE:.0%} of requests {loose_server.LATE_BY:.0f} s late",
        f"{rate:,.0f} objects a second, {rate / clean:.0%} of the clean {clean:,.0f}, "
        f"for {requests / count - 1:.1%} more requests than objects",
        "at least 70%, for under 10% more requests",
        rate >= 0.7 * clean and requests < 1.1 * count,
    )


def _epoch(count: int, late: float) -> tuple[float, int]:
    """Objects a second, and requests, without the listing."""
    with (
        loose_server.serving(count, late) as requests,
        ad.Loader(ad.files("s3://loose/datasets/") | ad.fetch() | ad.batch(64)) as loader,
    ):
        len(loader)  # This lists the bucket.
        before, began = requests.value, time.perf_counter()
        urls = [blob.url for batch in loader for blob in batch]
        seconds = time.perf_counter() - began
        if urls != [f"s3://loose/{loose_server.key(number)}" for number in range(count)]:
            raise AssertionError("The objects did not each come once, in order.")
        return count / seconds, requests.value - before

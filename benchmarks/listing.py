"""How far a process grows while it lists a million keys."""

from collections.abc import Iterator
from multiprocessing.connection import Connection

import psutil

import asyncdata as ad
from benchmarks import loose_server
from benchmarks.finding import Finding
from benchmarks.growth import growth

ALLOWED = 200e6


def measure(scale: float) -> Iterator[Finding]:
    count = max(1, round(1_000_000 * scale))
    with loose_server.serving(count) as requests:
        grown = growth(_list, count)
    yield Finding(
        f"Listing, {count:,} keys",
        f"grew by {grown / 1e6:.0f} MB at its peak, with {requests.value:,} requests",
        f"under {ALLOWED / 1e6:.0f} MB",
        grown < ALLOWED,
    )


def _list(count: int, start: Connection) -> None:
    start.send(psutil.Process().memory_info().rss)
    with ad.Loader(ad.files("s3://loose/datasets/")) as loader:
        if len(loader) != count:
            raise AssertionError(f"{len(loader):,} keys were listed instead of {count:,}.")

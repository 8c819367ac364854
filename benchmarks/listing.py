"""How far a process grows while it lists a million keys."""

import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import psutil

import asyncdata as ad
from benchmarks import loose_server
from benchmarks.finding import Finding
from benchmarks.server import SPAWN

ALLOWED = 200e6


def measure(scale: float) -> Iterator[Finding]:
    count = max(1, round(1_000_000 * scale))
    with loose_server.serving(count) as requests:
        receiver, sender = SPAWN.Pipe(duplex=False)
        child = SPAWN.Process(target=_list, args=(count, sender), daemon=True)
        child.start()
        sender.close()
        peak = start = receiver.recv()
        watched = psutil.Process(child.pid)
        while child.is_alive():
            peak = max(peak, watched.memory_info().rss)
            time.sleep(0.005)
    if child.exitcode:
        raise ChildProcessError(f"The listing failed, with exit status {child.exitcode}.")
    yield Finding(
        f"Listing, {count:,} keys",
        f"grew by {(peak - start) / 1e6:.0f} MB at its peak, with {requests.value:,} requests",
        f"under {ALLOWED / 1e6:.0f} MB",
        peak - start < ALLOWED,
    )


def _list(count: int, start: Connection) -> None:
    start.send(psutil.Process().memory_info().rss)
    with ad.Loader(ad.files("s3://loose/datasets/")) as loader:
        if len(loader) != count:
            raise AssertionError(f"{len(loader):,} keys were listed instead of {count:,}.")

"""How far a process grows when its consumer stalls and read-ahead has all the time it wants."""

from collections.abc import Iterator
from multiprocessing.connection import Connection

import psutil

import asyncdata as ad
from benchmarks.finding import Finding, mib
from benchmarks.growth import growth
from benchmarks.server import Meter
from benchmarks.workload import IMAGE_BYTES, Images

ALLOWED = 400 * 2**20
PREFETCH = 2


def measure(images: Images, meter: Meter) -> Iterator[Finding]:
    buffer = images.scaled(1000)
    buffers = (buffer + (PREFETCH + 1) * images.batch) * IMAGE_BYTES  # One batch is in the consumer's hands.
    grown = growth(_consume, images, buffer, meter)
    yield Finding(
        f'Memory, memory="256MiB", shuffle({buffer})',
        f"grew by {mib(grown)} at its peak, reading {mib(images.samples * IMAGE_BYTES)}",
        f"under {mib(ALLOWED)} plus {mib(buffers)} of the user's buffers",
        grown < ALLOWED + buffers,
    )


def _consume(images: Images, buffer: int, meter: Meter, start: Connection) -> None:
    start.send(psutil.Process().memory_info().rss)
    with ad.Loader(images.pipeline(buffer), memory="256MiB", prefetch=PREFETCH) as loader:
        for _ in loader:
            if loader.step in (1, images.steps // 2):
                meter.settle()

"""How far a process grows when its consumer stalls and read-ahead has all the time it wants."""

import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import psutil

import asyncdata as ad
from benchmarks.finding import Finding, mib
from benchmarks.server import SPAWN, Meter
from benchmarks.workload import IMAGE_BYTES, Images

ALLOWED = 400 * 2**20
PREFETCH = 2


def measure(images: Images, meter: Meter) -> Iterator[Finding]:
    buffer = images.scaled(1000)
    buffers = (buffer + (PREFETCH + 1) * images.batch) * IMAGE_BYTES  # One batch is in the consumer's hands.
    growth = _growth(images, buffer, meter)
    yield Finding(
        f'Memory, memory="256MiB", shuffle({buffer})',
        f"grew by {mib(growth)} at its peak, reading {mib(images.samples * IMAGE_BYTES)}",
        f"under {mib(ALLOWED)} plus {mib(buffers)} of the user's buffers",
        growth < ALLOWED + buffers,
    )


def _growth(images: Images, buffer: int, meter: Meter) -> int:
    """Watch the resident size of a fresh process from outside, where its threads cannot delay a reading."""
    receiver, sender = SPAWN.Pipe(duplex=False)
    child = SPAWN.Process(target=_consume, args=(images, buffer, meter, sender), daemon=True)
    child.start()
    sender.close()
    peak = start = receiver.recv()
    watched = psutil.Process(child.pid)
    while child.is_alive():
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.005)
    if child.exitcode:
        raise ChildProcessError(f"The consumer failed, with exit status {child.exitcode}.")
    return peak - start


def _consume(images: Images, buffer: int, meter: Meter, start: Connection) -> None:
    start.send(psutil.Process().memory_info().rss)
    with ad.Loader(images.pipeline(buffer), memory="256MiB", prefetch=PREFETCH) as loader:
        for _ in loader:
            if loader.step in (1, images.steps // 2):
                meter.settle()

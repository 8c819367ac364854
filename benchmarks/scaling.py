"""What ten times the files, samples, shuffle buffer or lanes cost in CPU time and memory."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import asyncdata as ad
from benchmarks.finding import Finding, mib
from benchmarks.growth import growth
from benchmarks.server import SPAWN
from benchmarks.shards import write_alike

MEMORY = 64 << 20
ALLOWANCE = 100 << 20
"""For threads, parsers' working space, modules that load late, and what the allocator keeps."""
PAYLOAD = 100
SAMPLE_BYTES = 1000
"""A sample in memory, with its dict, keys and place."""
BATCH = 64
PREFETCH = 2
RUNS = 3


class _Job(NamedTuple):
    files: int
    samples: int
    """In each file."""
    buffer: int
    lanes: int

    @property
    def buffers(self) -> int:
        """Each lane has a shuffle buffer and batches of its own."""
        held = self.lanes * (self.buffer + (PREFETCH + 2) * BATCH)
        return min(held, self.files * self.samples) * SAMPLE_BYTES


def measure(scale: float) -> Iterator[Finding]:
    def scaled(count: int) -> int:
        return max(2, round(count * scale))

    bases = {
        "files": _Job(scaled(300), 10, scaled(1000), 1),
        "samples": _Job(16, scaled(2000), scaled(1000), 1),
        "buffer": _Job(16, scaled(10_000), scaled(10_000), 1),
        "lanes": _Job(160, scaled(500), scaled(100), 8),
    }
    for name, base in bases.items():
        jobs = [base, base._replace(**{name: 10 * getattr(base, name)})]
        with tempfile.TemporaryDirectory() as folder:
            for side, job in enumerate(jobs):
                write_alike(Path(folder), str(side), job.files, job.samples, PAYLOAD)
            runs = [
                [_run(job, f"{folder}/{side}-*.tar") for side, job in enumerate(jobs)] for _ in range(RUNS)
            ]
        less, more = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        peaks = [max(run[side][1] for run in runs) for side in (0, 1)]
        yield Finding(
            f"Time for ten times the {name}, from {getattr(base, name):,}",
            f"{less:.2f} s of CPU, then {more:.2f} s: {more / less:.1f} times",
            "at most 10 times",
            more <= 10 * less,
        )
        yield Finding(
            f"Memory for ten times the {name}, memory={mib(MEMORY)}",
            f"grew by {mib(peaks[0])}, then {mib(peaks[1])}",
            f"under {mib(MEMORY + ALLOWANCE)} plus the user's buffers, "
            f"{mib(jobs[0].buffers)} and then {mib(jobs[1].buffers)}",
            all(peak < MEMORY + ALLOWANCE + job.buffers for peak, job in zip(peaks, jobs, strict=True)),
        )


def _run(job: _Job, pattern: str) -> tuple[float, int]:
    seconds = SPAWN.Value("d")
    grown = growth(_epoch, job, pattern, seconds)
    return seconds.value, grown


def _epoch(job: _Job, pattern: str, seconds: Any, start: Connection) -> None:
    start.send(psutil.Process().memory_info().rss)
    began = time.process_time()
    pipeline = ad.read(pattern, shuffle_files=True) | ad.shuffle(job.buffer) | ad.batch(BATCH)
    with ad.Loader(pipeline, lanes=job.lanes, memory=MEMORY, prefetch=PREFETCH) as loader:
        count = sum(map(len, loader))
    seconds.value = time.process_time() - began
    if count != job.files * job.samples:
        raise AssertionError(f"The epoch had {count} samples, not {job.files * job.samples}.")

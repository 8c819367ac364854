"""An estimate of how long the training thread waits for the GIL while the loader's threads hold it.

Python does not count that. But such a wait is time in which the thread does not run, in which the loader's
threads do, and in which it falls asleep once in each switch interval. The least of these bounds it.
"""

import contextlib
import sys
import threading
import time
from typing import NamedTuple

_EVERY = 0.02
"""No more laps than one in so many seconds are measured, as each takes a system call for each thread."""
_ENOUGH = 0.5


class Clocks(NamedTuple):
    thread: int
    wall: float
    running: float
    sleeps: int
    """How often the thread has fallen asleep, or 0 if the system does not count that."""
    loader: dict[int, float]
    """The CPU time of each of the library's threads."""


def stalled(before: Clocks, after: Clocks) -> float:
    idle = (after.wall - before.wall) - (after.running - before.running)
    loader = sum(max(0.0, spent - before.loader.get(each, 0.0)) for each, spent in after.loader.items())
    # One sleep is taken to be the step's own, as for a GPU.
    asleep = (after.sleeps - before.sleeps - 1) * sys.getswitchinterval() if after.sleeps else idle
    return max(0.0, min(idle, loader, asleep))


def read_clocks() -> Clocks | None:
    if sys.platform != "linux":
        return None
    import resource

    loader = {}
    for thread in threading.enumerate():
        if thread.name.startswith("asyncdata-") and (number := thread.native_id):
            # This is Linux's number of its clock. `pthread_getcpuclockid` may crash if it has just ended.
            with contextlib.suppress(OSError):
                loader[number] = time.clock_gettime(~number << 3 | 6)
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return Clocks(threading.get_ident(), time.perf_counter(), time.thread_time(), sleeps, loader)


class Stalls:
    """Measures some laps: the times from one chunk of batches to the next, without the wait for that."""

    def __init__(self) -> None:
        self._seconds = self._stalled = self._due = 0.0
        self._began: Clocks | None = None

    @property
    def slowdown(self) -> float | None:
        """The stalled time over the rest, once there is enough to tell."""
        if self._seconds < _ENOUGH:
            return None
        return self._stalled / max(self._seconds - self._stalled, 1e-9)

    def begin(self) -> None:
        if (now := time.perf_counter()) >= self._due:
            self._began, self._due = read_clocks(), now + _EVERY

    def end(self) -> None:
        before, self._began = self._began, None
        if before and (after := read_clocks()) and after.thread == before.thread:
            self._seconds += after.wall - before.wall
            self._stalled += stalled(before, after)

    def abandon(self) -> None:
        self._began = None

"""Threads that need the GIL anyway take turns, instead of competing for it.

Each NumPy call lets go of the GIL for a moment, and that wakes a thread which is waiting for it. Among
eight parsers, such wake-ups cost a quarter of the time. A thread that waits for its turn sleeps through them.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Mine(threading.local):
    lock: "threading.Lock | None" = None


_mine = _Mine()


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock() if getattr(sys, "_is_gil_enabled", lambda: True)() else None

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Hold the turn. The code within must step `aside` before it waits for anything."""
        if self._lock is None:
            yield
            return
        with self._lock:
            _mine.lock = self._lock
            try:
                yield
            finally:
                _mine.lock = None


@contextmanager
def aside() -> Iterator[None]:
    """Give up this thread's turn, if it has one, for a wait or for long work without the GIL."""
    lock, _mine.lock = _mine.lock, None
    if lock:
        lock.release()
    try:
        yield
    finally:
        if lock:
            lock.acquire()
        _mine.lock = lock

"""What a process holds: threads, children, descriptors and shared memory."""

import gc
import logging
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

_PATIENCE = 10


def descriptors():
    """obstore's runtime lasts as long as the process, and keeps a few anonymous ones."""
    found = []
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/self/fd/{number}"))
    return [name for name in found if not name.startswith("anon_inode")]


def holdings(thorough):
    found = [*descriptors(), *(f"thread {thread.name}" for thread in threading.enumerate())]
    if thorough:
        import psutil

        found += [f"process {child.pid}" for child in psutil.Process().children(recursive=True)]
        maps = Path("/proc/self/maps").read_text().splitlines()
        found += [line.split(maxsplit=5)[5] for line in maps if "/memfd:" in line or "/dev/shm" in line]
    return Counter(found)


def left_over(before, thorough):
    """What is held beyond `before`. obstore closes a socket a moment after it is told to."""
    deadline = time.monotonic() + _PATIENCE
    while (extra := holdings(thorough) - before) and time.monotonic() < deadline:
        if any("manifest" in name for name in extra):  # A mapping lasts as long as the listing's object.
            gc.collect()
        time.sleep(0.01)
    return sorted(extra.elements())


def asyncio_complaints():
    """A list that gains what asyncio logs from now on, such as a task that was destroyed while pending."""
    found, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("asyncio").addHandler(handler)
    return found

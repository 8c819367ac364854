"""How far a fresh process grows, watched from outside, where its threads cannot delay a reading."""

import time
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks.server import SPAWN


def growth(work: Callable[..., None], *arguments: Any) -> int:
    """`work` takes a connection after `arguments`, and sends on it the resident size to count from."""
    receiver, sender = SPAWN.Pipe(duplex=False)
    child = SPAWN.Process(target=work, args=(*arguments, sender), daemon=True)
    child.start()
    sender.close()
    peak = start = receiver.recv()
    watched = psutil.Process(child.pid)
    while child.is_alive():
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.005)
    if child.exitcode:
        raise ChildProcessError(f"The measured process failed, with exit status {child.exitcode}.")
    return peak - start

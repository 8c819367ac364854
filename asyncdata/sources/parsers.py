"""The threads and the memory that the open files of a `read` are parsed with."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncdata.errors import redact, warn
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.skip import OnError
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.sizing import weigh
from asyncdata.runtime.threads import BoundedThreads
from asyncdata.storage.read_ahead import MOST_WINDOW

THREADS = 16
"""For all the reads of a loader in one process. A parser keeps its thread while it waits for bytes."""

_CHUNKS_HELD = 4
"""For each file: one that is parsed ahead, one being given, one in the next stage, and their bytes."""
_LEAST_CHUNK, _LARGE_CHUNK = 32 << 10, 4 << 20
_LEAST_STEP, _MOST_STEP = 8 << 10, 8 << 20
_LEAST_FILE = 192 << 10
"""About what an open file takes with the smallest range and chunks."""
_MARK = 40
_TOLERATED = 128 << 20
"""An excess over `memory` that is not worth a warning."""


class _Excess:
    """By how much the open files of a loader's reads in one process exceed their shares of `memory`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.bytes = 0
        self.told = False


class Parsers:
    """What the open files of one `read` in one lane share. It is their formats' `Allowance`.

    Up to half of the read's memory is for bytes that are fetched ahead, and the rest for what they become.

    Args:
        files: How many are open at once.
    """

    def __init__(self, ctx: RunContext, files: int, on_error: OnError) -> None:
        self.threads = ctx.resources.threads
        self.shared_threads = ctx.resources.shared(Parsers, partial(_shared_threads, ctx.resources))
        self._spare = ctx.resources.shared((Parsers, "spare"), partial(threading.Semaphore, THREADS))
        self._excess = ctx.resources.shared(_Excess, _Excess)
        self._memory, self._files = max(1, ctx.memory - min(ctx.memory // 2, MOST_WINDOW)), files
        # The next file is begun before one ends.
        self._file_bytes = self._memory // (files + 1)
        self._chunk_bytes = max(_LEAST_CHUNK, self._file_bytes // _CHUNKS_HELD)
        self.cache_bytes = self._file_bytes // 2
        self.step = min(self._chunk_bytes // 4, _MOST_STEP)
        # The records that a `Skip` loses to damage are part of the order, which must not depend on `memory`.
        self.decoder_bytes = self._chunk_bytes if on_error == "raise" else None
        self._held: dict[str, int] = {}
        self._over = 0
        self._closed = False

    def run_alone(self, parse: Callable[[], None], must: bool) -> bool:
        """Give a file a thread of its own, if it must have one or one is to spare.

        Large chunks are parsed faster in one thread, whose allocator then uses the same pages again.
        """
        if must:
            self.threads.submit(parse)
        elif self._chunk_bytes >= _LARGE_CHUNK and self._spare.acquire(blocking=False):
            self.threads.submit(parse).add_done_callback(lambda _: self._spare.release())
        else:
            return False
        return True

    def record(self, url: str, items: list[Any]) -> None:
        """Fit the step to what a chunk weighs, which for short records is many times their bytes."""
        if not items:
            return
        each = _MARK + (weigh(items[0]) + weigh(items[-1])) // 2
        if len(items) > 1:
            fitting = self.step * self._chunk_bytes // (each * len(items))
            self.step = max(_LEAST_STEP, min(fitting, 2 * self.step, self._chunk_bytes, _MOST_STEP))
        self.hold(url, each if len(items) == 1 else 0, "a record")

    def hold(self, url: str, size: int, what: str) -> None:
        if size <= self._held.get(what, -1):
            return
        excess = self._excess
        with excess.lock:
            if self._closed:
                return
            self._held[what] = size
            each = _LEAST_FILE + sum(self._held.values())
            # Where nothing is left, ever smaller chunks would cost much time and save little.
            left = max(self._file_bytes - sum(self._held.values()), self._file_bytes // 4)
            self._chunk_bytes = max(_LEAST_CHUNK, left // _CHUNKS_HELD)
            over = max(0, each * self._files - self._memory)
            excess.bytes, self._over = excess.bytes + over - self._over, over
            if excess.told or excess.bytes <= _TOLERATED:
                return
            excess.told, total, largest = True, excess.bytes, max(self._held, key=self._held.__getitem__)
        reason = f", mostly for {largest}" if each > 2 * _LEAST_FILE else ""
        factor = math.ceil(each * self._files / self._memory)
        warn(
            "The files that this order keeps open do not fit in memory=, and take at least "
            f"{_mib(total)} more. One such as {redact(url)} holds about {_mib(each)}{reason}, and its read "
            f"has {_mib(self._memory)} for {self._files} of them. Multiply Loader(memory=) by {factor}, "
            "or keep less open: lower read(interleave=), have fewer sources or lanes in a process, or write "
            "smaller row groups and batches."
        )

    def close(self) -> None:
        with self._excess.lock:
            self._excess.bytes -= self._over
            self._over, self._closed = 0, True


def _shared_threads(resources: Resources) -> BoundedThreads:
    resources.on_close((threads := BoundedThreads(THREADS)).aclose)
    return threads


def _mib(size: int) -> str:
    return f"{size / 2**20:,.2f} MiB"

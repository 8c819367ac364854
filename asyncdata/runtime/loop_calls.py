"""Async work for users' blocking code: on the loop of the pipeline that runs it, or else on a spare one."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

from asyncdata.errors import Fatal
from asyncdata.runtime.background import LoopError
from asyncdata.runtime.loop import LoopThread, Resources, serving
from asyncdata.runtime.signals import Signal, running_loop

T = TypeVar("T")

IDLE_SECONDS = 5.0


class _Spare:
    """One loop for all callers outside pipelines. It closes its connections and ends once it is idle."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._thread: LoopThread | None = None
        self._open: set[Future[Any]] = set()
        self._used = False

    def submit(self, work: Callable[[Resources], Awaitable[T]]) -> Future[T]:
        with self._lock:
            if not (self._thread and self._thread.serves(None)):
                self._thread = Context().run(LoopThread)
                Context().run(self._thread.start, partial(self._expire, self._thread), lambda: None)
            resources, self._used = self._thread.resources, True
            self._open.add(future := resources.submit(self._thread.loop, partial(work, resources)))
        future.add_done_callback(self._open.discard)
        return future

    async def _expire(self, thread: LoopThread) -> None:
        while thread.serves(None):
            await asyncio.sleep(IDLE_SECONDS)
            with self._lock:
                if not (self._used or self._open):
                    thread.close()
                self._used = False


_spares: dict[int, _Spare] = {}
"""By process."""


class LoopCall(Generic[T]):
    """Work that begins at once. It begins anew if its loop has gone, as after a fork or a loader's end."""

    def __init__(self, title: str, work: Callable[[Resources], Awaitable[T]]) -> None:
        self._title, self._work = title, work
        self._begin()

    @staticmethod
    def check(title: str) -> None:
        """Raise if waiting would stop the pipeline that the caller is part of."""
        if (host := serving.get()) and host.loop is running_loop():
            raise LoopError(
                f"{title} blocks, which would stop the pipeline's event loop. Use it in a plain function, or "
                "in an async one through asyncio.to_thread."
            )

    def result(self) -> T:
        self.check(self._title)
        while True:
            if self._pid == os.getpid():
                try:
                    self._wait()
                except BaseException:
                    self.cancel()
                    raise
                if not self._future.cancelled():
                    return self._future.result()
            self._begin()

    def cancel(self) -> None:
        if self._pid == os.getpid():
            self._future.cancel()

    def _wait(self) -> None:
        done = Signal()
        self._future.add_done_callback(lambda _: done.notify())
        done.block_until(self._future.done)

    def _begin(self) -> None:
        self.check(self._title)
        self._pid, host = os.getpid(), serving.get()
        if not host or host.pid != self._pid:
            self._future = _spares.setdefault(self._pid, _Spare()).submit(self._work)
        elif host.resources.closing or host.loop.is_closed():
            raise Fatal(f"{self._title} cannot go on, as the loader that it was called by has closed.")
        else:
            self._future = host.resources.submit(host.loop, partial(self._work, host.resources))

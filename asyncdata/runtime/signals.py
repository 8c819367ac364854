"""Waiting for a condition across threads and loops, and ending tasks."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from asyncdata.runtime.threads import PoolClosed, PoolThread, without_turn

T = TypeVar("T")

CLOSE_SECONDS = 3.0
"""How long one step of a shutdown may take before it is given up."""


class Signal:
    """Tells waiters, in any thread, that their condition may have changed. It is cheap without any."""

    def __init__(self) -> None:
        self._waiters: dict[Callable[[], None], None] = {}

    def notify(self) -> None:
        if self._waiters:
            for wake in self._waiters.copy():
                wake()  # Before it is withdrawn, so that an interrupt between the two strands nobody.
                self._waiters.pop(wake, None)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `condition` holds, and return False if `timeout` runs out first."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while not condition():
            if deadline is not None and loop.time() >= deadline:
                return False
            alarm = _Alarm(loop)
            timer = None if deadline is None else loop.call_at(deadline, alarm)
            self._waiters[alarm] = None
            try:
                if not condition():
                    await alarm.future
            finally:
                self._waiters.pop(alarm, None)
                if timer:
                    timer.cancel()
        return True

    def block_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Like `until`, for a thread that may block."""
        deadline = None if timeout is None else time.monotonic() + timeout
        # A signal that another thread took only runs its handler once the main thread wakes.
        nap = 0.25 if (thread := threading.current_thread()) is threading.main_thread() else 3600.0
        while not condition():
            left = nap if deadline is None else min(nap, deadline - time.monotonic())
            if left <= 0:
                return False
            bell: SimpleQueue[None] = SimpleQueue()
            self._waiters[ring := partial(bell.put, None)] = None
            try:
                if isinstance(thread, PoolThread):
                    thread.wake = ring
                    if thread.pool_closed:
                        raise PoolClosed
                if not condition():
                    with without_turn():
                        bell.get(timeout=left)
            except Empty:
                pass
            finally:
                self._waiters.pop(ring, None)
        return True


class _Alarm:
    """A future that any thread may resolve."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.future: asyncio.Future[None] = loop.create_future()
        self._thread = threading.get_ident()

    def __call__(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            if threading.get_ident() != self._thread:
                self.future.get_loop().call_soon_threadsafe(self)
            elif not self.future.done():
                self.future.set_result(None)


async def gather(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure stops the others."""
    tasks = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await stop(tasks)


async def stop(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel tasks and let them clean up, but do not wait for one that refuses to end."""
    tasks = list(tasks)
    for task in tasks:
        task.add_done_callback(_ignore_outcome)
        if not (isinstance(task, asyncio.Task) and task.cancelling()):  # Again would cut its clean-up.
            task.cancel()
    if running := [task for task in tasks if not task.done()]:
        await asyncio.wait(running, timeout=CLOSE_SECONDS)


def _ignore_outcome(task: asyncio.Future[Any]) -> None:
    if not task.cancelled():
        task.exception()

"""Waiting for a condition across threads and loops, and ending tasks."""

import asyncio
import contextlib
import math
import sys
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


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


def running_trio() -> Any:
    """Trio's module, if the caller is one of its tasks."""
    if (trio := sys.modules.get("trio")) and not running_loop():
        with contextlib.suppress(RuntimeError, AttributeError):  # Another thread may be importing it.
            trio.lowlevel.current_task()
            return trio
    return None


async def sleep(seconds: float) -> None:
    """For a caller under asyncio or Trio."""
    await (running_trio() or asyncio).sleep(seconds)


def shielded() -> contextlib.AbstractContextManager[object]:
    """Trio and anyio repeat a cancellation at each await, which would cut a clean-up short."""
    # Importing anyio's back end would stall the loop, and without it no cancel scope can be open.
    anyio = sys.modules["anyio"] if "anyio._backends._asyncio" in sys.modules else None
    library = running_trio() or anyio
    return library.CancelScope(shield=True) if library else contextlib.nullcontext()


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
        if not (loop := running_loop()):
            return await self._until_in_trio(condition, timeout)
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

    async def _until_in_trio(self, condition: Callable[[], object], timeout: float | None) -> bool:
        if not (trio := running_trio()):
            raise RuntimeError("asyncdata can only be awaited under asyncio or Trio.")
        with trio.move_on_after(math.inf if timeout is None else timeout):
            while not condition():
                event = trio.Event()
                self._waiters[wake := partial(_set_in_trio, trio.lowlevel.current_trio_token(), event)] = None
                try:
                    if not condition():
                        await event.wait()
                finally:
                    self._waiters.pop(wake, None)
            return True
        return False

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


def _set_in_trio(token: Any, event: Any) -> None:
    with contextlib.suppress(RuntimeError):  # Trio has finished, so nobody is waiting.
        token.run_sync_soon(event.set)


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

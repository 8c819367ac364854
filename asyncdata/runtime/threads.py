"""Daemon threads for blocking work.

The standard pool joins its threads when the interpreter exits, so one stuck call would hang the exit.
"""

import asyncio
import contextlib
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_Outcome = Future[Any] | asyncio.Future[Any]
_Job = tuple[_Outcome, Callable[[], Any]]


class PoolClosed(BaseException):
    """Ends a thread's wait for something that will never come, because its pool has closed."""


class PoolThread(threading.Thread):
    """A thread of a pool."""

    pool_closed = False
    wake: Callable[[], None] | None = None
    """Interrupts its wait for a signal."""


class Threads(Executor):
    """A pool that starts a thread whenever none is idle. Callers bound their own concurrency.

    A call sees the context variables of its caller, as under `asyncio.to_thread`.
    """

    def __init__(self) -> None:
        self.turns = GilTurns()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._idle: deque[None] = deque()  # One entry for each idle thread.
        self._threads: list[PoolThread] = []
        self._closed = False
        self._lock = threading.RLock()  # A finalizer may submit a call in the middle of another.

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._start(future, partial(fn, *args, **kwargs))
        return future

    async def run(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn` in a thread. If the caller is cancelled, a call that has begun runs on alone."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._start(future, partial(fn, *args))
        return await future

    async def aclose(self, patience: float) -> None:
        """End the threads. One that is still busy after `patience` seconds ends when its call does."""
        with self._lock:
            self._closed = True
        for thread in self._threads:
            self._jobs.put(None)
            thread.pool_closed = True
            if wake := thread.wake:
                wake()
        deadline = time.monotonic() + patience
        while any(thread.is_alive() for thread in self._threads) and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _start(self, future: _Outcome, call: Callable[[], Any]) -> None:
        job = future, partial(copy_context().run, call)
        with self._lock:
            if self._closed:  # Nothing would end a thread that waits for more calls.
                thread = PoolThread(target=self._perform, args=job, name="asyncdata-thread", daemon=True)
                thread.pool_closed = True
            else:
                self._jobs.put(job)
                if self._idle:
                    self._idle.pop()
                    return
                self._threads.append(
                    thread := PoolThread(target=self._serve, name="asyncdata-thread", daemon=True)
                )
        thread.start()

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._perform(*job)
            del job  # An idle thread must not keep samples alive.

    def _perform(self, future: _Outcome, call: Callable[[], Any]) -> None:
        if not (future.set_running_or_notify_cancel() if isinstance(future, Future) else not future.done()):
            self._idle.append(None)
            return
        try:
            settle = partial(future.set_result, call())
        except StopIteration as error:  # asyncio refuses to deliver it, which would strand the waiter.
            substitute = RuntimeError("the function raised StopIteration")
            substitute.__cause__ = error
            settle = partial(future.set_exception, substitute)
        except BaseException as error:
            settle = partial(future.set_exception, error)
        self._idle.append(None)
        with contextlib.suppress(RuntimeError):  # The waiter's loop may have closed meanwhile.
            if isinstance(future, Future):
                settle()
            else:
                future.get_loop().call_soon_threadsafe(_unless_cancelled, future, settle)


def _unless_cancelled(future: asyncio.Future[Any], settle: Callable[[], None]) -> None:
    if not future.done():
        settle()


class BoundedThreads:
    """Makes so many calls at once, which must not raise, or wait for one another.

    It has threads of its own, since allocators keep memory for each thread that has ever made such a call.
    """

    def __init__(self, most: int) -> None:
        self._threads, self._free = Threads(), most
        self._lock = threading.Lock()
        self._waiting: OrderedDict[Callable[[], object], None] = OrderedDict()

    def submit(self, call: Callable[[], object]) -> None:
        with self._lock:
            self._waiting[call] = None
            if not self._free:
                return
            self._free -= 1
        self._threads.submit(self._serve)

    def hurry(self, call: Callable[[], object]) -> None:
        """Make a call the next one, if it has not begun."""
        with self._lock:
            if call in self._waiting:
                self._waiting.move_to_end(call, last=False)

    async def aclose(self) -> None:
        await self._threads.aclose(patience=1.0)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._free += 1
                    return
                call, _ = self._waiting.popitem(last=False)
            call()


class _HeldTurn(threading.local):
    lock: "threading.Lock | threading.Semaphore | None" = None


_held = _HeldTurn()


class GilTurns:
    """Threads that need the GIL anyway take turns, instead of competing for it.

    Each NumPy call lets go of the GIL for a moment, and that wakes a thread which is waiting for it. Among
    eight parsers, such wake-ups cost a quarter of the time. A thread that waits for its turn sleeps on.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock() if getattr(sys, "_is_gil_enabled", lambda: True)() else None

    def taken(self) -> contextlib.AbstractContextManager[None]:
        return with_turn(self._lock)


@contextmanager
def with_turn(lock: "threading.Lock | threading.Semaphore | None") -> Iterator[None]:
    """Hold `lock`, if there is one. The code within must wait for anything `without_turn`."""
    if lock is None:
        yield
        return
    with lock:
        _held.lock = lock
        try:
            yield
        finally:
            _held.lock = None


@contextmanager
def without_turn() -> Iterator[None]:
    """Give up this thread's turn, if it has one, for a wait or for long work without the GIL."""
    lock, _held.lock = _held.lock, None
    if lock:
        lock.release()
    try:
        yield
    finally:
        if lock:
            lock.acquire()
        _held.lock = lock

"""An event loop, the caller's or one in a thread, and the resources that a loader's lanes share on it."""

import asyncio
import atexit
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from asyncdata.runtime.background import (
    BackgroundLoop,
    LoopError,
    callers_objects,
    holds_up_shared,
    queues_and_events,
)
from asyncdata.runtime.buffers import BufferPool
from asyncdata.runtime.signals import CLOSE_SECONDS, Signal, running_loop, running_trio, shielded, sleep, stop
from asyncdata.runtime.threads import Threads

T = TypeVar("T")


log = logging.getLogger("asyncdata")


_Work: TypeAlias = Callable[[], Awaitable[None]]

_PATIENCE = 3 * CLOSE_SECONDS
TURN_SECONDS = 0.002
"""For so long an async iterator gives items that are at hand, before it lets other tasks run."""
beside_callers_loop: ContextVar[bool] = ContextVar("beside_callers_loop", default=False)
"""Whether the consumer has an event loop, which a long hold on the GIL would stall."""
_threaded: set["LoopThread"] = set()


class Resources:
    """Threads, connections and other things that outlive a pass. Use it from its own loop only."""

    def __init__(self, in_worker: bool = False) -> None:
        self.in_worker = in_worker
        self.closing = self.closed = False
        self.passes = 0
        """Copies of users' code in other processes are brought up to date whenever this has changed."""
        self.last_stage: int | None = None
        """In a worker: the id of the operator whose outputs no other stage sees, but only the parent."""
        self.threads = Threads()
        self.buffers = BufferPool(shared=in_worker)
        self._shared: dict[object, Any] = {}
        self._closers: list[Callable[[], Awaitable[object]]] = []
        self._for_threads: set[asyncio.Task[Any]] = set()

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """The one thing kept under `key`, made at the first request.

        Neither should refer to a stage, whose function may refer to the loader and so keep it from closing.
        """
        if key not in self._shared:
            self._shared[key] = make()
        return cast(T, self._shared[key])

    def forget(self, owner: object) -> None:
        """Drop what is kept under any key `(kind, id(owner))`."""
        for key in [key for key in self._shared if isinstance(key, tuple) and key[1:] == (id(owner),)]:
            del self._shared[key]

    def begin_pass(self) -> None:
        """This may be called from any thread."""
        self.passes += 1

    def on_close(self, closer: Callable[[], Awaitable[object]]) -> None:
        self._closers.append(closer)

    def wait_for(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> T:
        """For one of its threads: the result of `work`, which runs on its loop, and never after it closes."""
        future, done = self.submit(loop, work), Signal()
        future.add_done_callback(lambda _: done.notify())
        done.block_until(future.done)
        return future.result()

    def submit(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """The same without waiting. Closing cancels it."""

        async def owned() -> T:
            if self.closing or not (task := asyncio.current_task()):
                raise asyncio.CancelledError
            self._for_threads.add(task)
            task.add_done_callback(self._for_threads.discard)
            return await work()

        return asyncio.run_coroutine_threadsafe(owned(), loop)

    async def aclose(self) -> None:
        self.closing = True
        await stop(self._for_threads)
        while self._closers:
            closer = self._closers[-1]
            try:
                async with asyncio.timeout(CLOSE_SECONDS):
                    await closer()
            except Exception:
                log.debug("A resource did not close cleanly.", exc_info=True)
            self._closers.remove(closer)  # Only now, so that one that Ctrl-C cuts short is called again.
        self._shared.clear()
        await self.threads.aclose(patience=1.0)
        self.buffers.close()
        self.closed = True


class Host(NamedTuple):
    resources: Resources
    loop: asyncio.AbstractEventLoop
    pid: int


serving: ContextVar[Host | None] = ContextVar("serving", default=None)
"""The pipeline that has called this code, on its loop or in a thread."""


class LoopThread:
    """Runs one job at a time. One root task owns everything, and releases it however it ends.

    Args:
        loop: The caller's, to run on. Otherwise it runs in a thread.
        streams: Given if it is to run users' code: their iterables, or the functions that make those.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop | None = None, streams: Iterable[object] | None = None
    ) -> None:
        self.resources = Resources()
        self._borrowed = loop
        self._pid = os.getpid()
        self._closing = False
        self._close_asked = Signal()
        self._ended = threading.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._current: tuple[_Work, asyncio.Task[None]] | None = None
        self._background: BackgroundLoop | None = None
        self._releasing: threading.Thread | None = None
        self._beside_callers_loop = bool(loop or running_trio())
        self._holds_up_shared = BackgroundLoop.is_held_up()
        self._callers_objects = queues_and_events(streams) if streams and running_loop() and not loop else ()
        if loop:
            self._loop = loop
            self._begin()
        else:
            self._background = BackgroundLoop() if streams is None else BackgroundLoop.shared()
            self._loop = self._background.loop
            _threaded.add(self)
            self._background.enter()
            self._soon(self._begin)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    @property
    def is_local(self) -> bool:
        """False in a forked child, which must leave its parent's things alone."""
        return self._pid == os.getpid()

    def serves(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Whether it is still usable, and on `loop` (None for a thread of its own)."""
        return self._borrowed is loop and self.is_local and not self._closing

    def check_blocking(self) -> None:
        """Raise if the calling thread would wait for itself."""
        if self._loop is running_loop():
            raise LoopError(
                "next() would block the event loop that this iterator's pipeline runs on. Within an async "
                "function or a @stage, use `async for`, or call next() through asyncio.to_thread."
            )

    def start(self, job: _Work, ended: Callable[[], None]) -> None:
        """Run `job` once the previous one has been stopped. `ended` is called even if it never begins."""
        self._soon(self._replace, job, ended)

    def cancel(self, job: _Work) -> None:
        """Stop a job, without waiting for it."""
        self._soon(self._cancel, job)

    def call(self, fn: Callable[[], Awaitable[T]]) -> T:
        """Run `fn` on the loop, from another thread."""
        outcome: Future[T] = Future()

        async def run() -> None:
            try:
                outcome.set_result(await fn())
            except BaseException as error:
                outcome.set_exception(error)

        self._soon(lambda: self._spawn(run()))
        # A wait without a timeout misses Ctrl-C once a library such as Polars has made system calls restart.
        while not wait([outcome], 0.1).done:
            pass
        return outcome.result()

    def close(self) -> None:
        """Release everything. On a borrowed loop, and under Trio, that happens soon after the return."""
        self._ask_to_close()
        # A garbage collection can call this from one of the very threads that it would wait for.
        if threading.current_thread().name.startswith("asyncdata-") or not self.is_local or running_trio():
            return
        deadline = time.monotonic() + _PATIENCE
        if self._background:
            self._ended.wait(_PATIENCE)
        while self._is_winding_down(deadline):
            time.sleep(0.0002)

    async def aclose(self) -> None:
        self._ask_to_close()
        deadline = time.monotonic() + _PATIENCE
        with shielded():
            if self._borrowed and self._borrowed is running_loop():
                await asyncio.wait([self._root], timeout=_PATIENCE)
            while self.is_local and self._is_winding_down(deadline):
                await sleep(0.001)

    def _is_winding_down(self, deadline: float) -> bool:
        """Whether another thread is still closing it, and is worth waiting for."""
        background, patient = self._background, time.monotonic() < deadline
        if not background:
            return patient and bool(self._releasing and self._releasing.is_alive())
        if self._ended.is_set() and background.is_settled:
            return False
        if not patient:  # Users' code is blocking the loop, which must not stop later pipelines too.
            background.retire()
        return patient

    def _ask_to_close(self) -> None:
        self._closing = True
        if not self.is_local:
            return
        self._close_asked.notify()
        if self._borrowed and self._loop.is_closed() and not (self._releasing or self.resources.closed):
            # The caller's loop was closed with our tasks still on it, so they will never clean up.
            self._releasing = threading.Thread(target=self._release, name="asyncdata-loop", daemon=True)
            self._releasing.start()

    def _release(self) -> None:
        asyncio.run(self.resources.aclose())

    def _soon(self, fn: Callable[..., object], *args: Any) -> None:
        if self.is_local:
            # The loop has closed, or the interpreter's exit has already emptied asyncio's modules.
            with contextlib.suppress(RuntimeError, AttributeError):
                self._loop.call_soon_threadsafe(fn, *args)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        (context := copy_context()).run(self._describe_loop)
        task = self._loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _describe_loop(self) -> None:
        """The other context variables stay as the caller has them."""
        serving.set(Host(self.resources, self._loop, self._pid))
        callers_objects.set(self._callers_objects)
        beside_callers_loop.set(self._beside_callers_loop)
        holds_up_shared.set(self._holds_up_shared)
        if self._background and (sniffio := sys.modules.get("sniffio")):
            sniffio.current_async_library_cvar.set(None)  # Or httpx would take this loop for Trio.

    def _replace(self, job: _Work, ended: Callable[[], None]) -> None:
        earlier = list(self._tasks)

        async def run() -> None:
            await stop(earlier)
            await job()

        if self._closing:
            ended()
        else:
            self._current = job, self._spawn(run())
            self._current[1].add_done_callback(lambda _: ended())

    def _cancel(self, job: _Work) -> None:
        if self._current and self._current[0] == job:
            self._current[1].cancel()
            self._current = None

    def _begin(self) -> None:
        self._root = self._loop.create_task(self._own())
        self._root.add_done_callback(self._end)

    async def _own(self) -> None:
        try:
            await self._close_asked.until(lambda: self._closing)
        finally:
            self._closing, self._current = True, None
            await stop(self._tasks)
            await self.resources.aclose()

    def _end(self, root: asyncio.Task[None]) -> None:
        if self._background:
            self._background.leave()
        _threaded.discard(self)
        self._ended.set()


async def without_frames(step: Callable[[], Awaitable[T]]) -> T:
    """Await an iterator's method, and leave no reference to the iterator in the traceback of its error.

    A cancelled task keeps that, often in a cycle, and it would keep the threads of a dropped iterator too.
    """
    try:
        return await step()
    except BaseException as error:
        module = step.__globals__
        del step
        _clear_frames(error, module)
        raise


def _clear_frames(error: BaseException, module: dict[str, Any]) -> None:
    """A function of its own: from Python 3.12, frames refer to their caller's, which must not refer back."""
    entry = error.__traceback__
    while entry and (entry := entry.tb_next):
        if entry.tb_frame.f_globals is not module:  # Those of other tasks may not have finished.
            break
        entry.tb_frame.clear()


@atexit.register
def _close_all() -> None:
    """A daemon thread that is inside native code when the interpreter ends can abort the process."""
    loops = list(_threaded)
    for loop in loops:
        loop._ask_to_close()
    for loop in loops:
        loop.close()
    BackgroundLoop.close_shared()

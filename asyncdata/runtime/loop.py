"""An event loop, the caller's or one in a thread, and the resources that a loader's lanes share on it."""

import asyncio
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeAlias, TypeVar, cast

from asyncdata.runtime.buffers import BufferPool
from asyncdata.runtime.signals import CLOSE_SECONDS, Signal, stop
from asyncdata.runtime.threads import Threads

T = TypeVar("T")


log = logging.getLogger("asyncdata")


_Work: TypeAlias = Callable[[], Awaitable[None]]

_PATIENCE = 3 * CLOSE_SECONDS
_threaded: set["LoopThread"] = set()


class Resources:
    """Threads, connections and other things that outlive a pass. Use it from its own loop only."""

    def __init__(self, in_worker: bool = False) -> None:
        self.in_worker = in_worker
        self.closing = self.closed = False
        self.passes = 0
        """Copies of users' code in other processes are brought up to date whenever this has changed."""
        self.threads = Threads()
        self.buffers = BufferPool(shared=in_worker)
        self._shared: dict[object, Any] = {}
        self._closers: list[Callable[[], Awaitable[object]]] = []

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
        """This alone may be called from any thread."""
        self.passes += 1

    def on_close(self, closer: Callable[[], Awaitable[object]]) -> None:
        self._closers.append(closer)

    async def aclose(self) -> None:
        self.closing = True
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


class LoopThread:
    """Runs one job at a time. One root task owns everything, and releases it however it ends."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.resources = Resources()
        self._borrowed = loop
        self._loop = loop or asyncio.new_event_loop()
        self._pid = os.getpid()
        self._closing = False
        self._close_asked = Signal()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._current: tuple[_Work, asyncio.Task[None]] | None = None
        self._root = self._loop.create_task(self._own())
        self._thread: threading.Thread | None = None
        if loop is None:
            _threaded.add(self)
            self._thread = threading.Thread(target=self._serve, name="asyncdata-loop", daemon=True)
            self._thread.start()

    @property
    def is_local(self) -> bool:
        """False in a forked child, which must leave its parent's things alone."""
        return self._pid == os.getpid()

    def serves(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Whether it is still usable, and on `loop` (None for a thread of its own)."""
        return self._borrowed is loop and self.is_local and not self._closing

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
        """Release everything. On a borrowed loop that happens at the loop's next turns."""
        self._ask_to_close()
        # A garbage collection can call this from one of the very threads that it would wait for.
        inside = threading.current_thread().name.startswith("asyncdata-")
        if self._thread and self.is_local and not inside:
            self._thread.join(_PATIENCE)

    async def aclose(self) -> None:
        import anyio

        self._ask_to_close()
        with anyio.move_on_after(_PATIENCE, shield=True):  # anyio repeats a cancellation at each await.
            if self._loop is asyncio.get_running_loop():
                await asyncio.wait([self._root])
            while self._thread and self._thread.is_alive():
                await asyncio.sleep(0.001)

    def _ask_to_close(self) -> None:
        self._closing = True
        if not self.is_local:
            return
        self._close_asked.notify()
        if not self._thread and self._loop.is_closed() and not self.resources.closed:
            # The caller's loop was closed with our tasks still on it, so they will never clean up.
            self._thread = threading.Thread(target=self._release, name="asyncdata-loop", daemon=True)
            self._thread.start()

    def _release(self) -> None:
        asyncio.run(self.resources.aclose())

    def _soon(self, fn: Callable[..., object], *args: Any) -> None:
        if self.is_local:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(fn, *args)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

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

    async def _own(self) -> None:
        try:
            await self._close_asked.until(lambda: self._closing)
        finally:
            self._closing, self._current = True, None
            await stop(self._tasks)
            await self.resources.aclose()

    def _serve(self) -> None:
        async def live() -> None:
            await self._root
            await stop(asyncio.all_tasks() - {asyncio.current_task()})  # Those that users' code began.
            await self._loop.shutdown_asyncgens()
            await self._loop.shutdown_default_executor()

        try:
            self._loop.run_until_complete(live())
        finally:
            self._loop.close()
            _threaded.discard(self)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is inside native code when the interpreter ends can abort the process."""
    loops = list(_threaded)
    for loop in loops:
        loop._ask_to_close()
    for loop in loops:
        loop.close()

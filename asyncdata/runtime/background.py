"""The event loops that run in threads of the library's own, and what cannot be awaited on them."""

import asyncio
import contextlib
import os
import re
import selectors
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from types import FrameType
from typing import Any, ClassVar

from asyncdata.errors import Fatal
from asyncdata.runtime.references import reachable
from asyncdata.runtime.signals import CLOSE_SECONDS, Signal, running_loop, running_trio, stop

if sys.platform == "win32":
    from asyncio import ProactorEventLoop as _PlatformLoop
else:
    from asyncio import SelectorEventLoop as _PlatformLoop

_WAY_OUT = (
    "`for` and peek() run a pipeline on a loop in another thread, and `async for` and `await apeek()` on the "
    "caller's. Use those on the loop that the object belongs to, or make the object within the pipeline, as "
    "map(resource=...) does. To feed a `for` from another thread, use a queue.Queue."
)
_OTHER_LOOP = re.compile("bound to a different event loop|attached to a different loop|^Event loop is closed")
_ANSWER_SECONDS = 2.0

callers_objects: ContextVar[tuple[object, ...]] = ContextVar("callers_objects", default=())
"""Queues and events that only the loop which `for` is blocking could fill or set."""
holds_up_shared: ContextVar[bool] = ContextVar("holds_up_shared", default=False)
"""Whether the shared loop is waiting for this code, which therefore cannot use it."""


class LoopError(Fatal, RuntimeError):
    """Users' code has awaited something that belongs to another event loop."""


def explain_other_loop(error: RuntimeError) -> None:
    """Raise with the way out, if this is asyncio's complaint about an object of another loop."""
    if not isinstance(error, LoopError) and _OTHER_LOOP.search(str(error)):
        raise LoopError(f"The pipeline uses an object of another event loop ({error}). {_WAY_OUT}") from error


def queues_and_events(sources: Iterable[object]) -> tuple[object, ...]:
    kinds = asyncio.Queue, asyncio.Event, asyncio.Condition
    return tuple(each for source in sources for each in reachable(source) if issubclass(type(each), kinds))


def _users_frame(task: asyncio.Task[Any]) -> FrameType | None:
    """The outermost frame of a task that this library has not begun."""
    frames = task.get_stack(limit=1)
    return next(
        (each for each in frames if not each.f_globals.get("__name__", "").startswith("asyncdata.")), None
    )


class _GuardedLoop(_PlatformLoop):
    """Raises in a task that waits for an object of another loop, where asyncio would let it hang.

    A queue joins the loop that first waits for it, so asyncio cannot tell that another one fills it.
    """

    def park(self) -> None:
        """Give up its descriptors while it is not running. asyncio has no public way but to close it."""
        if sys.platform != "win32":
            self._close_self_pipe()  # type: ignore[attr-defined]
            self._use(selectors.SelectSelector())

    def unpark(self) -> None:
        if sys.platform != "win32" and self._ssock is None:  # type: ignore[attr-defined]
            self._use(selectors.DefaultSelector())
            self._make_self_pipe()  # type: ignore[attr-defined]

    def close(self) -> None:
        if not self.is_closed():
            self.unpark()
        super().close()

    def __del__(self) -> None:
        """Unless it is closed, it is parked, or is the parent's in a forked child."""

    def _use(self, selector: selectors.BaseSelector) -> None:
        earlier: selectors.BaseSelector = vars(self)["_selector"]
        for key in list(earlier.get_map().values()):
            with contextlib.suppress(OSError, ValueError):  # Its owner has closed it meanwhile.
                selector.register(key.fileobj, key.events, key.data)
        self._selector = selector
        earlier.close()

    def create_future(self) -> asyncio.Future[Any]:
        if theirs := callers_objects.get():
            waiter = sys._getframe(1).f_locals.get("self")
            if any(waiter is each for each in theirs) and not self._has_producer(waiter):
                raise LoopError(
                    f"The stream waits for an asyncio.{type(waiter).__name__} of the event loop that this "
                    f"iteration is blocking, so nothing can arrive. {_WAY_OUT}"
                )
        return asyncio.Future(loop=self)

    def _has_producer(self, waiter: object) -> bool:
        """Whether the source has begun another task here that refers to what it waits for."""
        others = asyncio.all_tasks(self) - {asyncio.current_task(self)}
        for frame in filter(None, map(_users_frame, others)):
            named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
            if any(each is waiter for each in reachable([*frame.f_locals.values(), *named])):
                return True
        return False

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        if (running := asyncio._get_running_loop()) is self:
            return _PlatformLoop.call_soon(self, callback, *args, context=context)
        wakes_task = args and isinstance(getattr(callback, "__self__", None), asyncio.Task)
        if running and wakes_task and isinstance(args[0], asyncio.Future) and not args[0].cancelled():
            args = (refusal := asyncio.Future[None](loop=self),)
            refusal.set_exception(
                LoopError(
                    "The pipeline waits for an asyncio.Queue, or the like, of an event loop in another "
                    f"thread, which asyncio does not allow. {_WAY_OUT}"
                )
            )
        return self.call_soon_threadsafe(callback, *args, context=context)


class BackgroundLoop:
    """A loop that has a thread for as long as it has users.

    Clients, locks and connections stay bound to the loop that first used them. So all of users' code that
    does not run on their own loop runs on one that is shared, and stays open between its users.
    """

    _shared: ClassVar[dict[int, "BackgroundLoop"]] = {}
    """By process."""

    def __init__(self) -> None:
        self.loop = _GuardedLoop()
        self._lock = threading.Lock()
        self._users = 0
        self._serving = False
        self._thread: threading.Thread | None = None
        self._left = Signal()
        self._executor = self._new_executor()

    @classmethod
    def shared(cls) -> "BackgroundLoop":
        """The process's, or else a new one for a caller that it is, or may be, waiting for."""
        if cls.is_held_up():
            return cls()
        if (pid := os.getpid()) not in cls._shared and cls._shared.setdefault(pid, new := cls()) is not new:
            new.loop.close()
        shared = cls._shared[pid]
        return shared if shared._answers() else cls()

    @classmethod
    def close_shared(cls) -> None:
        """At the exit, cancel the tasks that users' clients have left on it."""
        shared = cls._shared.get(os.getpid())
        if shared and not shared._serving and (tasks := asyncio.all_tasks(shared.loop)):
            shared.loop.unpark()
            shared.loop.run_until_complete(stop(tasks))

    @classmethod
    def is_held_up(cls) -> bool:
        """Whether the shared loop stands still while this thread blocks."""
        shared = cls._shared.get(os.getpid())
        return holds_up_shared.get() or bool(shared and shared.loop is running_loop())

    @property
    def is_settled(self) -> bool:
        """False while its thread is on the way to its end."""
        return bool(self._users) or not (self._thread and self._thread.is_alive())

    def enter(self) -> None:
        with self._lock:
            self._users += 1
            serving, self._serving = self._serving, True
        if not serving:
            self._thread = threading.Thread(target=self._serve, name="asyncdata-loop", daemon=True)
            self._thread.start()

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
        self._left.notify()

    def retire(self) -> None:
        """Take no new users, and close after the last."""
        if self._is_shared:
            self._shared.pop(os.getpid(), None)

    @property
    def _is_shared(self) -> bool:
        return self._shared.get(os.getpid()) is self

    def _answers(self) -> bool:
        """False if users' code keeps it blocked, perhaps in a wait for this very thread."""
        if not self._users or running_trio():
            return True
        self.loop.call_soon_threadsafe((answer := threading.Event()).set)
        # In short waits, since a garbage collection would use up one long wait for both threads.
        return any(answer.wait(_ANSWER_SECONDS / 20) or not self._users for _ in range(20))

    def _serve(self) -> None:
        serving = True
        while serving:
            self.loop.unpark()
            life = self.loop.create_task(self._live(), context=Context())
            while not life.done():
                with contextlib.suppress(SystemExit, KeyboardInterrupt):  # A task has it as its outcome.
                    self.loop.run_forever()
            self.loop.park()
            with self._lock:
                serving = self._serving = bool(self._users)
        if not self._is_shared:
            self.loop.close()

    async def _live(self) -> None:
        try:
            await self._left.until(lambda: not self._users)
            left = asyncio.all_tasks() - {asyncio.current_task()}
            # On the shared loop, a client's background task goes on with the next user.
            await stop(task for task in left if not (self._is_shared and _users_frame(task)))
            if not self._is_shared:
                await self.loop.shutdown_asyncgens()
            await self._end_executor()
        finally:
            self.loop.stop()

    def _new_executor(self) -> ThreadPoolExecutor:
        self.loop.set_default_executor(executor := ThreadPoolExecutor(thread_name_prefix="asyncio"))
        return executor

    async def _end_executor(self) -> None:
        """End the threads of `asyncio.to_thread`. After asyncio's own way, the loop would start no more."""
        used, self._executor = self._executor, self._new_executor()
        ending = threading.Thread(target=used.shutdown, name="asyncdata-closing", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts none in its exit, and has ended those.
            ending.start()
        deadline = time.monotonic() + CLOSE_SECONDS
        while ending.is_alive() and not self._users and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

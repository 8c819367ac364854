"""`map`'s retries, timeout, rate and processes, as layers round a function."""

import asyncio
import math
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from asyncdata.errors import Fatal, WorkerError
from asyncdata.pipeline.context import RunContext
from asyncdata.runtime.changes import checksum
from asyncdata.runtime.connection import Wire, answer
from asyncdata.runtime.failed_reads import checking_reads
from asyncdata.runtime.functions import is_async, is_awaitable
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.pickling import parcel, unpack
from asyncdata.runtime.pool import Pool, Worker
from asyncdata.runtime.resource import ResourceUse, cannot_open, not_a_manager
from asyncdata.runtime.seeds import seeder
from asyncdata.runtime.signals import Signal
from asyncdata.stages.seeding import ONLY_STAGE

if TYPE_CHECKING:
    from asyncdata.stages.map import Map

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_STUCK_SECONDS = 60.0
"""How long to wait for a thread when all are in calls that have timed out."""

_jitter = random.SystemRandom()


def with_call_options(
    fn: Callable[..., Any], stage: "Map", ctx: RunContext, resource: ResourceUse | None
) -> Callable[..., Any]:
    """An async function that calls `fn` as the stage's options say."""
    resources = ctx.resources
    limiter = resources.shared((_RateLimiter, id(stage)), lambda: _RateLimiter(stage.rate))
    runner: _ProcessSlots | _ThreadSlots | None = None
    if stage.executor == "process":
        runner = resources.shared(
            (_ProcessSlots, id(stage)), lambda: _ProcessSlots(resources, stage.concurrency)
        )
    elif not is_async(fn):
        runner = resources.shared(
            (_ThreadSlots, id(stage)), lambda: _ThreadSlots(resources, stage.concurrency)
        )

    async def attempt(args: tuple[Any, ...]) -> Any:
        async with runner.slot(fn) if runner else nullcontext(fn) as start:
            await limiter.wait()
            try:
                async with asyncio.timeout(stage.timeout) as deadline:
                    with checking_reads():
                        result = await start(*args)
                        return await result if is_awaitable(result) else result
            except TimeoutError:
                if deadline.expired():
                    raise TimeoutError(
                        f"The call took more than timeout={stage.timeout:g} seconds."
                    ) from None
                raise

    async def call(*args: Any) -> Any:
        if resource:  # This is no part of a call's timeout.
            await resource.opened()
        for failures in range(stage.retries):
            try:
                return await attempt(args)
            except (Fatal, WorkerError):
                raise
            except Exception:
                ctx.meter.retries += 1
                longest = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(failures, 20))
                await asyncio.sleep(_jitter.uniform(longest / 2, longest))
        return await attempt(args)

    return call


class _RateLimiter:
    """Spaces starts evenly. A late timer is made up for, but never so that a second holds too many."""

    def __init__(self, rate: float | None) -> None:
        self._gap = 1 / rate if rate else 0.0
        self._starts: deque[float] = deque(maxlen=max(1, int(rate or 1)))
        self._due = -math.inf
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        if not self._gap:
            return
        clock, starts = asyncio.get_running_loop().time, self._starts
        async with self._lock:
            due = self._due = max(self._due + self._gap, clock() - 0.002)
            if len(starts) == starts.maxlen:
                due = max(due, starts[0] + max(1.0, self._gap))
            while (left := due - clock()) > 0:
                await asyncio.sleep(left)
            starts.append(clock())


class _ThreadSlots:
    def __init__(self, resources: Resources, size: int) -> None:
        self._threads, self._size = resources.threads, size
        self._taken: set[object] = set()
        self._awaited = 0
        self._freed = Signal()

    @asynccontextmanager
    async def slot(self, fn: Callable[..., Any]) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
        """Wait until a call can start at once, and give the function that starts it."""
        while not await self._freed.until(lambda: len(self._taken) < self._size, _STUCK_SECONDS):
            if not self._awaited:
                raise Fatal(
                    "Every thread is stuck in a call that has timed out. "
                    "With executor='process', such a call can be stopped."
                )
        calls: list[Future[Any]] = []

        def start(*args: Any) -> Awaitable[Any]:
            calls.append(self._threads.submit(fn, *args))
            return asyncio.wrap_future(calls[0])

        def free(_: object = None) -> None:
            self._taken.discard(ticket)
            self._freed.notify()

        self._taken.add(ticket := object())
        self._awaited += 1
        try:
            yield start
        finally:
            self._awaited -= 1
            if calls:
                calls[0].add_done_callback(free)
            else:
                free()


class _ProcessSlots:
    """It starts a process whenever none is idle. A call that is cancelled kills its own."""

    def __init__(self, resources: Resources, size: int) -> None:
        self._resources, self._pool, self._size = resources, Pool.of(resources), size
        self._idle: list[Worker] = []
        self._started = 0
        self._loaded: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()
        """The checksum of the function that each has."""
        self._checking = asyncio.Lock()
        self._checked = self._checksum = -1

    @asynccontextmanager
    async def slot(self, fn: Callable[..., Any]) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
        threads = self._resources.threads
        async with self._checking:
            if self._checked != (passes := self._resources.passes):
                self._checksum, self._checked = await threads.run(_pickled, checksum, fn), passes
        worker, current = self._idle.pop() if self._idle else None, self._checksum
        cancelled = False

        async def call(method: str, *args: Any) -> Any:
            nonlocal cancelled
            assert worker
            try:
                return await worker.connection.call(method, *args)
            except asyncio.CancelledError:
                cancelled = True
                raise

        try:
            if not worker:
                main = partial(_serve, self._started % self._size, self._size)
                worker = self._pool.start("A process of executor='process'", main)
                self._started += 1
            if self._loaded.get(worker) != current:  # This is no part of a call's timeout.
                self._loaded.pop(worker, None)
                await call("load", await threads.run(_pickled, parcel, fn))
                self._loaded[worker] = current
            yield partial(call, "call")
        finally:
            if worker and (cancelled or worker.connection.failure):
                worker.end(kill=True)
            elif worker:
                self._idle.append(worker)


def _pickled(how: Callable[[Any], T], fn: Callable[..., Any]) -> T:
    try:
        return how(fn)
    except Exception as error:
        raise WorkerError(f"The function cannot be sent to another process: {error}") from error


def _serve(number: int, processes: int, wire: Wire) -> None:
    seeder.start(number, processes)
    with closing(_own_resource.stack):
        answer(wire, _FunctionServer())


class _ProcessResource:
    """The resource in a process of `executor="process"`, which serves one stage and has no loop."""

    def __init__(self) -> None:
        self.stack = ExitStack()
        self._values: list[Any] = []

    def get(self, make: Callable[[], Any]) -> Any:
        if not self._values:
            try:
                if not isinstance(made := make(), AbstractContextManager):
                    if hasattr(made, "__aenter__"):
                        raise TypeError("executor='process' has no event loop. Use Loader(workers=...).")
                    raise not_a_manager(made)
                self._values.append(self.stack.enter_context(made))
            except Exception as error:
                raise cannot_open(error) from error
        return self._values[0]


_own_resource = _ProcessResource()


def call_with_own_resource(make: Callable[[], Any], fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args, _own_resource.get(make))


class _FunctionServer:
    _fn: Callable[..., Any]

    def call(self, *args: Any) -> Any:
        with checking_reads():
            return self._fn(*args)

    def load(self, parts: list[Any]) -> None:
        try:
            with seeder.loading():
                self._fn = unpack(parts)
        except Exception as error:
            raise WorkerError(f"Another process cannot load the function: {error!r}") from error
        seeder.seed_worker(keep_seeded=False)
        seeder.capture({ONLY_STAGE: self._fn})

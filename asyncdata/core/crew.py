"""Threads or tasks that call a function on items, never more at once than they were told."""

import asyncio
import inspect
import math
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, cast

from asyncdata.core.meters import profiled
from asyncdata.core.resources import Resources
from asyncdata.core.waiting import Signal, stop


@dataclass(frozen=True, slots=True)
class Absent:
    """Stands for the result of an item that was dropped, or that failed with `error`."""

    error: BaseException | None = None
    item: Any = None


DROPPED = Absent()


@lru_cache(maxsize=1024)
def _is_awaitable_type(kind: type) -> bool:
    return issubclass(kind, Awaitable)


def is_awaitable(value: Any) -> bool:
    return _is_awaitable_type(cast(Hashable, type(value)))


def is_async(fn: Any) -> bool:
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def around(
    fn: Callable[..., Any], before: Callable[[Any], Any] | None, after: Callable[[Any, Any], Any] | None
) -> Callable[..., Any]:
    """The function `after(item, fn(before(item)))`, which is async wherever `fn` is."""
    return partial(_awaiting if is_async(fn) else _calling, fn, before, after)


def _calling(fn: Callable[..., Any], before: Any, after: Any, item: Any, *rest: Any) -> Any:
    result = fn(before(item) if before else item, *rest)
    if after and is_awaitable(result):
        return _later(after, item, result)
    return after(item, result) if after else result


async def _awaiting(fn: Callable[..., Any], before: Any, after: Any, item: Any, *rest: Any) -> Any:
    return await _calling(fn, before, after, item, *rest)


async def _later(after: Callable[[Any, Any], Any], item: Any, call: Awaitable[Any]) -> Any:
    return after(item, await call)


class Order:
    """One lane's work for a crew: its function, and its results by index."""

    def __init__(
        self,
        title: str,
        fn: Callable[..., Any],
        seed: Callable[[int], Any] | None,
        bulk: Callable[[list[Any]], list[Any]] | None,
    ) -> None:
        self.title, self.fn, self.seed, self.bulk = title, fn, seed, bulk
        self.done: dict[int, Any] = {}
        self.arrival = Signal()
        self.wake_at: float = math.inf
        """`arrival` is notified of results from this index on."""
        self.open = True
        self.awaited: set[Future[Any]] = set()


class Crew:
    """Serves one stage in all the lanes of a process, so that `size` bounds them together.

    Members take items straight from one queue. They wait for nothing but the call itself, so a lane whose
    results nobody collects cannot hold up another.
    """

    def __init__(self, resources: Resources, size: int, threaded: bool) -> None:
        self._threads = resources.threads if threaded else None
        self._loop = asyncio.get_running_loop()
        self._size = size
        self._queue: deque[tuple[Order, Iterable[tuple[int, Any]]]] = deque()
        self._lock = threading.Lock()
        self._members = 0
        self._tasks: dict[asyncio.Task[None], Order | None] = {}

    def add(self, order: Order, indexes: Iterable[int], items: Iterable[Any]) -> None:
        work = zip(indexes, items, strict=True)
        # A lone member takes the whole run. Several take single items, so that a slow one holds up no other.
        runs: Iterable[Iterable[tuple[int, Any]]] = [work] if self._size == 1 else zip(work)
        if order.bulk:
            pairs = list(work)
            step = -(-len(pairs) // self._size) or 1
            runs = [pairs[start : start + step] for start in range(0, len(pairs), step)]
        self._queue.extend(list(zip(repeat(order), runs)))
        self._hire()

    async def cancel(self, order: Order) -> None:
        """Drop an order. Calls that are running in threads finish alone."""
        order.open = False
        order.done.clear()
        for future in list(order.awaited):
            future.cancel()
        await stop(task for task, current in self._tasks.items() if current is order)

    def _hire(self) -> None:
        with self._lock:
            new = min(self._size - self._members, len(self._queue))
            self._members += new
        for _ in range(new):
            if self._threads:
                self._threads.submit(self._work_blocking)
            else:
                task = asyncio.create_task(self._work())
                self._tasks[task] = None
                task.add_done_callback(self._on_task_end)

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        self._members -= 1
        while self._queue and not self._queue[0][0].open:
            self._queue.popleft()
        self._hire()  # It may have been cancelled with other lanes' items still in the queue.

    async def _work(self) -> None:
        task = asyncio.current_task()
        assert task
        while self._queue and not task.cancelling():
            order, run = self._queue.popleft()
            self._tasks[task] = order
            for index, item in run:
                if not order.open:
                    break
                try:
                    order.done[index] = await (
                        order.fn(item, order.seed(index)) if order.seed else order.fn(item)
                    )
                except GeneratorExit:
                    raise
                except BaseException as error:
                    order.done[index] = Absent(error, item)
                if index >= order.wake_at:
                    order.arrival.notify()

    def _work_blocking(self) -> None:
        while True:
            try:
                order, run = self._queue.popleft()
            except IndexError:
                with self._lock:
                    if not self._queue:
                        self._members -= 1
                        return
                continue
            with profiled(order.title):
                self._call_each(order, run)

    def _call_each(self, order: Order, run: Iterable[tuple[int, Any]]) -> None:
        plain: type | None = None  # The type of the last result that needed no awaiting.
        fn, done, seed = order.fn, order.done, order.seed
        if order.bulk:
            run = _in_bulk(order, order.bulk, list(run))
        for index, item in run:
            if not order.open:
                break
            try:
                result = fn(item, seed(index)) if seed else fn(item)
                if type(result) is not plain:
                    if is_awaitable(result):
                        result = self._await(order, result)
                    else:
                        plain = type(result)
                done[index] = result
            except BaseException as error:
                done[index] = Absent(error, item)
            if index >= order.wake_at:
                order.arrival.notify()

    def _await(self, order: Order, call: Awaitable[Any]) -> Any:
        """Finish a call such as `lambda url: session.get(url)`, which only turns out to be async."""

        async def finish() -> Any:
            return await call

        future = asyncio.run_coroutine_threadsafe(call if inspect.iscoroutine(call) else finish(), self._loop)
        order.awaited.add(future)
        try:
            if not order.open:
                future.cancel()
            return future.result()
        finally:
            order.awaited.discard(future)


def _in_bulk(
    order: Order, bulk: Callable[[list[Any]], list[Any]], run: list[tuple[int, Any]]
) -> list[tuple[int, Any]]:
    """Make one call for a run. If that fails, return the run, so that single calls find the culprit."""
    try:
        results = bulk([item for _, item in run]) if order.open else []
    except BaseException:
        return run
    order.done.update([(index, result) for (index, _), result in zip(run, results, strict=False)])
    order.arrival.notify()
    return []

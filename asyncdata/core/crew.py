"""Threads or tasks that call a function on items, never more at once than they were told."""

import asyncio
import inspect
import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from types import CoroutineType
from typing import Any

from asyncdata.core.resources import Resources
from asyncdata.core.waiting import Signal, stop


@dataclass(frozen=True, slots=True)
class Absent:
    """Stands for the result of an item that was dropped, or that failed with `error`."""

    error: BaseException | None = None
    item: Any = None


DROPPED = Absent()


def is_async(fn: Any) -> bool:
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def then(fn: Callable[[Any], Any], finish: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """The function `finish(item, fn(item))`, which is async wherever `fn` is."""

    async def later(item: Any, call: Any) -> Any:
        return finish(item, await call)

    async def awaiting(item: Any) -> Any:
        return finish(item, await fn(item))

    def calling(item: Any) -> Any:
        result = fn(item)
        return later(item, result) if type(result) is CoroutineType else finish(item, result)

    return awaiting if is_async(fn) else calling


class Order:
    """One lane's work for a crew: its function, and its results by index."""

    def __init__(self, fn: Callable[..., Any], indexed: bool) -> None:
        self.fn = fn
        self.indexed = indexed
        """Whether `fn` takes the index after the item."""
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
        self._queue: deque[tuple[Order, int, Any]] = deque()
        self._lock = threading.Lock()
        self._members = 0
        self._tasks: dict[asyncio.Task[None], Order | None] = {}

    def add(self, order: Order, indexes: Iterable[int], items: Iterable[Any]) -> None:
        self._queue.extend(list(zip(repeat(order), indexes, items, strict=False)))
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
            order, index, item = self._queue.popleft()
            if not order.open:
                continue
            self._tasks[task] = order
            try:
                order.done[index] = await (order.fn(item, index) if order.indexed else order.fn(item))
            except GeneratorExit:
                raise
            except BaseException as error:
                order.done[index] = Absent(error, item)
            if index >= order.wake_at:
                order.arrival.notify()

    def _work_blocking(self) -> None:
        take = self._queue.popleft
        while True:
            try:
                order, index, item = take()
            except IndexError:
                with self._lock:
                    if not self._queue:
                        self._members -= 1
                        return
                continue
            if not order.open:
                continue
            try:
                result = order.fn(item, index) if order.indexed else order.fn(item)
                order.done[index] = self._await(order, result) if type(result) is CoroutineType else result
            except BaseException as error:
                order.done[index] = Absent(error, item)
            if index >= order.wake_at:
                order.arrival.notify()

    def _await(self, order: Order, call: Coroutine[Any, Any, Any]) -> Any:
        """Finish a call such as `lambda url: session.get(url)`, which only turns out to be async."""
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        order.awaited.add(future)
        try:
            if not order.open:
                future.cancel()
            return future.result()
        finally:
            order.awaited.discard(future)

"""Threads or tasks that call a function on items, never more at once than they were told."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Any

from asyncdata.runtime.functions import is_awaitable
from asyncdata.runtime.metrics import profiled
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.waiting import Signal, stop


@dataclass(frozen=True, slots=True)
class Absent:
    """Stands for the result of an item that was dropped, or that failed with `error`."""

    error: BaseException | None = None
    item: Any = None


DROPPED = Absent()


class Run:
    """Consecutive items that one member works through. It adds results, and the lane takes them away."""

    __slots__ = ("first", "results", "stop")

    def __init__(self, first: int, size: int) -> None:
        self.first, self.stop = first, first + size
        """The indexes that have not been taken."""
        self.results: list[Any] = []

    @property
    def unfinished(self) -> int:
        return self.stop - self.first - len(self.results)

    def take(self) -> list[Any]:
        taken = self.results[:]
        del self.results[: len(taken)]
        self.first += len(taken)
        return taken


class Order:
    """One lane's work for a crew."""

    def __init__(
        self,
        title: str,
        fn: Callable[..., Any],
        seed: Callable[[int], Any] | None,
        bulk: Callable[[list[Any]], list[Any]] | None,
    ) -> None:
        self.title, self._fn, self._seed, self.bulk = title, fn, seed, bulk
        self.runs: deque[Run] = deque()
        """Those with results to come or to be taken, in order. Only the loop touches it."""
        self.arrival = Signal()
        self.awaits: Run | None = None
        """`arrival` is notified when this run is finished."""
        self.watched = False
        """Members report after each item: they notify `arrival`, or stop if the order is not `open`."""
        self.open = True
        self.awaited: set[Future[Any]] = set()

    def function(self, run: Run) -> Callable[[Any], Any]:
        """What to call on each item of a run, in turn."""
        fn, seed, indexes = self._fn, self._seed, count(run.first)
        return (lambda item: fn(item, seed(next(indexes)))) if seed else fn

    def add_dropped(self, index: int) -> None:
        self.runs.append(run := Run(index, 1))
        run.results.append(DROPPED)

    def report(self) -> bool:
        self.arrival.notify()
        return self.open


class Crew:
    """Serves one stage in all the lanes of a process, so that `size` bounds them together.

    Members take items straight from one queue. They wait for nothing but the call itself, so a lane whose
    results nobody collects cannot hold up another.
    """

    def __init__(self, resources: Resources, size: int, threaded: bool) -> None:
        self._threads = resources.threads if threaded else None
        self._loop = asyncio.get_running_loop()
        self._size = size
        self._queue: deque[tuple[Order, Run, list[Any]]] = deque()
        self._lock = threading.Lock()
        self._members = 0
        self._tasks: dict[asyncio.Task[None], Order | None] = {}

    def add(self, order: Order, first: int, items: list[Any]) -> None:
        """Queue items whose indexes count from `first`."""
        # A lone member takes them all. Several take single items, so that a slow one holds up no other.
        step = -(-len(items) // self._size) if self._size == 1 or order.bulk else 1
        for start in range(0, len(items), step or 1):
            some = items[start : start + step]
            order.runs.append(run := Run(first + start, len(some)))
            self._queue.append((order, run, some))
        self._hire()

    async def cancel(self, order: Order) -> None:
        """Drop an order. Calls that are running in threads finish alone."""
        order.open, order.watched = False, True
        order.runs.clear()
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
            order, run, items = self._queue.popleft()
            self._tasks[task] = order
            fn = order.function(run)
            for item in items if order.open else ():
                try:
                    run.results.append(await fn(item))
                except GeneratorExit:
                    raise
                except BaseException as error:
                    run.results.append(Absent(error, item))
                if order.watched and not order.report():
                    break
            if order.awaits is run:
                order.report()

    def _work_blocking(self) -> None:
        while True:
            try:
                order, run, items = self._queue.popleft()
            except IndexError:
                with self._lock:
                    if not self._queue:
                        self._members -= 1
                        return
                continue
            with profiled(order.title):
                if order.open and not _in_bulk(order, run, items) and order.open:
                    self._call_each(order, run, items)
            if order.awaits is run or order.watched:
                order.report()

    def _call_each(self, order: Order, run: Run, items: list[Any]) -> None:
        plain: type | None = None  # The type of the last result that needed no awaiting.
        fn, results = order.function(run), run.results
        for item in items:
            try:
                result = fn(item)
                if type(result) is not plain:
                    if is_awaitable(result):
                        result = self._await(order, result)
                    else:
                        plain = type(result)
                results.append(result)
            except BaseException as error:
                results.append(Absent(error, item))
            if order.watched and not order.report():
                break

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


def _in_bulk(order: Order, run: Run, items: list[Any]) -> bool:
    """Make one call for a run. If that fails, return False, so that single calls find the culprit."""
    try:
        results = order.bulk(items) if order.bulk else []
    except BaseException:
        return False
    if whole := len(results) == len(items):
        run.results.extend(results)
    return whole

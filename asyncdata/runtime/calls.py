"""Calls functions on a stream of items, concurrently, and collects the results in order."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from time import perf_counter
from typing import Any

from asyncdata.runtime.executor import Executor, Job, Step, Task
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.signals import Signal, stop
from asyncdata.runtime.sizing import ChunkSizer

_MOST_UNORDERED = 256
"""The window of unordered calls, unless their concurrency needs more. It bounds the size of a state."""
_FURTHEST_AHEAD = 16_384
"""How far they run past their oldest unfinished item. It bounds what a resume reads again."""

Known = Callable[[range], dict[int, Any]]
"""The results, by rising index, of those among some items that need no call."""


class OrderedCalls:
    """Keeps a window of items between their input and `collect`, as tasks of the process's executor.

    Args:
        steps: What is called on each item, one after the other.
        inputs: Lists of items, whose indexes count from 0.
        busy: How many items it takes to keep all calls busy.
        sizer: Says how large the window is.
    """

    def __init__(
        self,
        resources: Resources,
        steps: Sequence[Step],
        inputs: AsyncIterator[list[Any]],
        ordered: bool,
        known: Known,
        busy: int,
        sizer: ChunkSizer,
    ) -> None:
        self.starved = 0.0
        """The seconds for which `collect` has waited for input, and not for calls."""
        self._executor = Executor.of(resources, steps)
        self._job = Job(steps)
        self._ordered, self._known = ordered, known
        self._busy = busy
        self._most = math.inf if ordered else max(_MOST_UNORDERED, 4 * self._busy)
        self._sizer = sizer
        self._tasks: deque[Task] = deque()
        self._waiting: list[Any] = []
        self._used = 0
        """How many of the waiting items are in tasks."""
        self._admitted = self._collected = 0
        self._emptied = Signal()
        self._reading = asyncio.create_task(self._read(inputs))
        self._ended = False
        self._input_error: BaseException | None = None

    @property
    def seconds(self) -> list[float]:
        """The time that each of several steps has taken."""
        return self._job.seconds

    def replace_steps(self, steps: Sequence[Step]) -> None:
        """Use other functions for the same steps, from the next task on."""
        self._job.steps = steps

    async def collect(self) -> tuple[Sequence[int], list[Any]] | None:
        """The next results with their indexes, or None at the end. An input's error follows the results."""
        job, tasks, loop = self._job, self._tasks, asyncio.get_running_loop()
        patient_until = loop.time() + self._sizer.linger
        while tasks or not self._ended:
            if (left := patient_until - loop.time()) > 0:
                # Waking for each result would cost more than most results do. Waiting for all of them would
                # leave the executor idle.
                job.awaited = tasks[len(tasks) // 2] if tasks else None
                await self._wait(self._has_awaited, left)
                if not self._has_awaited():
                    continue
                patient_until = 0
            else:
                job.watched = True
                await self._wait(self._has_result, None)
            job.awaited, job.watched = None, False
            if self._has_result():
                indexes, results = self._take_in_order() if self._ordered else self._take_any()
                self._collected += len(results)
                self._sizer.record(results)
                self._admit()
                return indexes, results
        if self._input_error:
            raise self._input_error
        return None

    async def aclose(self) -> None:
        self._tasks.clear()
        await self._executor.cancel(self._job)
        await stop([self._reading])

    async def _read(self, inputs: AsyncIterator[list[Any]]) -> None:
        try:
            while (items := await anext(inputs, None)) is not None:
                self._waiting = items
                self._sizer.expect(items)
                del items
                self._admit()
                self._job.progress.notify()
                await self._emptied.until(lambda: not self._waiting)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._input_error = error
        finally:
            self._ended = True
            self._job.progress.notify()

    def _admit(self) -> None:
        """Make tasks of as many waiting items as the window has room for."""
        window = int(min(self._sizer.size, self._most))
        room = window - (self._admitted - self._collected)
        if self._tasks and not self._ordered:
            room = min(room, self._tasks[0].first + max(_FURTHEST_AHEAD, window) - self._admitted)
        if room <= 0 or not self._waiting:
            return
        items = self._waiting[self._used : self._used + room]
        first, self._admitted = self._admitted, self._admitted + len(items)
        self._used += len(items)
        if self._used == len(self._waiting):
            self._waiting, self._used = [], 0
            self._emptied.notify()
        start = first
        for index, result in self._known(range(first, self._admitted)).items():
            self._tasks += self._executor.submit(
                self._job, start, items[start - first : index - first], window
            )
            self._tasks.append(Task(index, 1, [result]))
            start = index + 1
        self._tasks += self._executor.submit(self._job, start, items[start - first :], window)

    async def _wait(self, enough: Callable[[], bool], timeout: float | None) -> None:
        """Wait for results, or for a change in the input."""
        before, start = (self._admitted, self._ended), perf_counter()
        lacks_input = not (self._waiting or self._ended)
        calls = sum(task.unfinished for task in self._tasks) if lacks_input else math.inf
        await self._job.progress.until(lambda: enough() or (self._admitted, self._ended) != before, timeout)
        if calls < self._busy and not (calls and enough()):
            self.starved += perf_counter() - start

    def _has_awaited(self) -> bool:
        return bool(self._job.awaited and not self._job.awaited.unfinished)

    def _has_result(self) -> bool:
        tasks = self._tasks
        return bool(tasks and tasks[0].results) if self._ordered else any(task.results for task in tasks)

    def _take_in_order(self) -> tuple[range, list[Any]]:
        tasks, first = self._tasks, self._tasks[0].first
        results: list[Any] = []
        while tasks:
            results += tasks[0].take()
            if tasks[0].first < tasks[0].stop:
                break
            tasks.popleft()
        return range(first, first + len(results)), results

    def _take_any(self) -> tuple[list[int], list[Any]]:
        indexes: list[int] = []
        results: list[Any] = []
        for _ in range(len(self._tasks)):
            if (task := self._tasks.popleft()).results:
                results += (taken := task.take())
                indexes += range(task.first - len(taken), task.first)
            if task.first < task.stop:
                self._tasks.append(task)
        return indexes, results


async def call_all(
    resources: Resources, steps: Sequence[Step], first: int, items: list[Any]
) -> tuple[list[Any], list[float]]:
    """The results for one list of items, and the time that each step has taken."""
    executor, job, start = Executor.of(resources, steps), Job(steps), perf_counter()
    tasks = executor.submit(job, first, items, len(items))
    try:
        for task in reversed(tasks):
            job.awaited = task
            await job.progress.until(lambda: not (job.awaited and job.awaited.unfinished))
    finally:
        await executor.cancel(job)
    seconds = job.seconds if len(steps) > 1 else [perf_counter() - start]
    return [result for task in tasks for result in task.results], seconds

"""Tasks, which take some items through a series of functions, and the executor that runs them."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter, thread_time
from typing import Any

from asyncdata.errors import name_sample
from asyncdata.runtime.functions import is_async, is_awaitable
from asyncdata.runtime.metrics import profiled
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.waiting import Signal, stop

_WORTH_THREADS = 150e-6
"""Items that take less CPU time would spend more on handing over the GIL than other cores could gain."""


@dataclass(frozen=True)
class Step:
    """One stage's function, and how to call it."""

    key: Hashable
    """`concurrency` bounds all calls with this key in one process."""
    title: str
    fn: Callable[..., Any]
    """It gives the item's result, or `DROPPED`. An async one must be the only step of its task."""
    concurrency: int | None = 1
    """None is for the library's own quick functions, which need neither a bound nor a thread."""
    indexed: bool = False
    """`fn` also takes the item's index, or with `bulk` the first one's."""
    bulk: bool = False
    """`fn` takes and gives a list."""
    elastic: bool = False
    """Nobody has asked for this concurrency, so it is used only for items that are worth it."""


@dataclass(frozen=True, slots=True)
class Absent:
    """Stands for the result of an item that was dropped, or that has failed."""

    error: BaseException | None = None
    step: int = 0
    index: int = 0
    sample: str = ""
    """Names the input of the step that has failed."""


DROPPED = Absent()


class Job:
    """The steps that one caller wants applied, and how its tasks report to it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.seconds = [0.0] * len(steps)
        self.progress = Signal()
        self.awaited: Task | None = None
        """`progress` is notified when this task is finished."""
        self.watched = False
        """`progress` is notified after each item."""
        self.open = True
        self.futures: set[Future[Any]] = set()
        """Of the awaitables that threads are waiting for."""
        self.turns: dict[int, threading.Lock] = {}
        """By step: held until the latest task has passed it."""


class Task:
    """Consecutive items. One thread or coroutine adds their results, and the caller takes them away."""

    __slots__ = ("first", "results", "stop", "turns")

    def __init__(self, first: int, size: int, results: list[Any]) -> None:
        self.first, self.stop = first, first + size
        """The indexes that have not been taken."""
        self.results = results
        self.turns: dict[int, tuple[threading.Lock | None, threading.Lock]] = {}
        """By step that makes its calls in order: the previous task's turn, and this one's."""

    @property
    def unfinished(self) -> int:
        return self.stop - self.first - len(self.results)

    def take(self) -> list[Any]:
        taken = self.results[:]
        del self.results[: len(taken)]
        self.first += len(taken)
        return taken


class Executor:
    """Runs the tasks of one series of steps, for all lanes of a process, in threads or on the loop.

    Its runners take tasks straight from one queue, and never wait for results to be taken. So a lane whose
    results nobody collects cannot hold up another. It keeps no function, which might refer to the loader.
    """

    def __init__(self, resources: Resources, steps: Sequence[Step]) -> None:
        self._threads = None if is_async(steps[0].fn) else resources.threads
        self._loop = asyncio.get_running_loop()
        self._title = " | ".join(step.title for step in steps)
        self._permits = [_permits(resources, step) for step in steps]
        self._serial = [number for number, step in enumerate(steps) if step.concurrency == 1]
        self._wide = _runners(steps, elastic=True)
        self._narrow = _runners(steps, elastic=False)
        self._cost = 2 * _WORTH_THREADS
        """The CPU time of an item of late, if that matters."""
        self._queue: deque[tuple[Job, Task, list[Any]]] = deque()
        self._lock = threading.Lock()
        self._running = 0
        self._coroutines: dict[asyncio.Task[None], Job | None] = {}

    @classmethod
    def of(cls, resources: Resources, steps: Sequence[Step]) -> "Executor":
        key = cls, *((step.key, step.concurrency) for step in steps)
        return resources.shared(key, lambda: cls(resources, steps))

    def submit(self, job: Job, first: int, items: list[Any], window: int) -> list[Task]:
        """Queue items whose indexes count from `first`. The caller keeps about `window` items in flight."""
        runners, singly = self._shape()
        size = 1 if singly else max(1, -(-window // runners))
        tasks = []
        for start in range(0, len(items), size):
            some = items[start : start + size]
            tasks.append(task := Task(first + start, len(some), []))
            for number in self._serial if self._wide[0] > 1 else ():
                (turn := threading.Lock()).acquire()
                task.turns[number], job.turns[number] = (job.turns.get(number), turn), turn
            self._queue.append((job, task, some))
        self._start_runners()
        return tasks

    async def cancel(self, job: Job) -> None:
        """Drop a job's tasks. Calls that are running in threads finish alone."""
        job.open, job.watched = False, True
        for future in list(job.futures):
            future.cancel()
        await stop(runner for runner, current in self._coroutines.items() if current is job)

    def _shape(self) -> tuple[int, bool]:
        return self._wide if self._cost >= _WORTH_THREADS else self._narrow

    def _start_runners(self) -> None:
        with self._lock:
            new = max(0, min(self._shape()[0] - self._running, len(self._queue)))
            self._running += new
        for _ in range(new):
            if self._threads:
                self._threads.submit(self._run_blocking)
            else:
                runner = asyncio.create_task(self._run_async())
                self._coroutines[runner] = None
                runner.add_done_callback(self._on_runner_end)

    def _on_runner_end(self, runner: asyncio.Task[None]) -> None:
        del self._coroutines[runner]
        self._running -= 1
        while self._queue and not self._queue[0][0].open:
            self._queue.popleft()
        self._start_runners()  # It may have been cancelled with other lanes' tasks still in the queue.

    async def _run_async(self) -> None:
        runner = asyncio.current_task()
        assert runner
        while self._queue and not runner.cancelling():
            job, task, items = self._queue.popleft()
            self._coroutines[runner] = job
            [step] = job.steps
            for index, item in enumerate([items] if step.bulk else items, task.first):
                if not job.open:
                    break
                try:
                    result = await (step.fn(item, index) if step.indexed else step.fn(item))
                    task.results += result if step.bulk else [result]
                except GeneratorExit:
                    raise
                except BaseException as error:
                    failed = items if step.bulk else [item]
                    task.results += [Absent(error, 0, index, name_sample(failed[0]))] * len(failed)
                if job.watched:
                    job.progress.notify()
            if job.awaited is task:
                job.progress.notify()

    def _run_blocking(self) -> None:
        elastic = self._wide != self._narrow
        while entry := self._next_task():
            start = thread_time() if elastic else 0.0
            with profiled(self._title):
                self._perform(*entry)
            if elastic:
                self._cost += ((thread_time() - start) / len(entry[2]) - self._cost) / 8

    def _next_task(self) -> tuple[Job, Task, list[Any]] | None:
        with self._lock:
            if self._queue and self._running <= self._shape()[0]:
                return self._queue.popleft()
            self._running -= 1
            return None

    def _perform(self, job: Job, task: Task, items: list[Any]) -> None:
        """Each item passes all steps before the next begins, so what lies between steps stays small."""
        results: Iterable[Any] = items if job.open else ()
        # A lone step takes a permit for the whole task. Among several, that could end in a deadlock.
        permits = self._permits[0] if len(job.steps) == 1 else None
        indexes, add = range(task.first, task.stop), task.results.append
        for number, step in enumerate(job.steps):
            results = (self._in_bulk if step.bulk else self._each)(job, number, task, indexes, results)
        if permits:
            permits.get()
        try:
            for result in results if job.open else ():
                add(result)
                if job.watched:
                    job.progress.notify()
                    if not job.open:
                        break
        finally:
            if permits:
                permits.put(None)
            for _, turn in task.turns.values():
                turn.release()
        if job.awaited is task or job.watched:
            job.progress.notify()

    def _each(self, job: Job, number: int, task: Task, indexes: range, items: Iterable[Any]) -> Iterator[Any]:
        step = job.steps[number]
        fn, indexed, alone = step.fn, step.indexed, len(job.steps) == 1
        if step.bulk:
            fn = lambda item, *index: step.fn([item], *index)[0]  # noqa: E731
        plain: type | None = None  # The type of the last result that needed no awaiting.
        for index, item in zip(indexes, items, strict=False):
            start = 0.0 if alone else self._enter(number, task)
            try:
                if alone or (type(item) is not Absent and job.open):
                    result = fn(item, index) if indexed else fn(item)
                    if type(result) is not plain:
                        if is_awaitable(result):
                            result = self._await(job, result)
                        else:
                            plain = type(result)
                else:
                    result = item
            except BaseException as error:
                result = Absent(error, number, index, name_sample(item))
            if not alone:
                self._leave(job, number, start)
                if index == indexes[-1] and number in task.turns:
                    task.turns.pop(number)[1].release()
            yield result

    def _in_bulk(
        self, job: Job, number: int, task: Task, indexes: range, items: Iterable[Any]
    ) -> Iterator[Any]:
        """Make one call for a task. If that fails, single calls find the culprit."""
        step, inputs, alone = job.steps[number], list(items), len(job.steps) == 1
        results: list[Any] = []
        if job.open and (alone or Absent not in set(map(type, inputs))):
            start = 0.0 if alone else self._enter(number, task)
            try:
                results = step.fn(inputs, indexes[0]) if step.indexed else step.fn(inputs)
            except BaseException:
                results = []
            if not alone:
                self._leave(job, number, start)
        yield from results if len(results) == len(inputs) else self._each(job, number, task, indexes, inputs)

    def _enter(self, number: int, task: Task) -> float:
        """Wait until one of several steps may be called, and return the time."""
        if task.turns and (turns := task.turns.get(number)) and turns[0]:
            turns[0].acquire()
            task.turns[number] = None, turns[1]
        if permits := self._permits[number]:
            permits.get()
        return perf_counter()

    def _leave(self, job: Job, number: int, start: float) -> None:
        job.seconds[number] += perf_counter() - start
        if permits := self._permits[number]:
            permits.put(None)

    def _await(self, job: Job, call: Awaitable[Any]) -> Any:
        """Finish a call such as `lambda url: session.get(url)`, which only turns out to be async."""

        async def finish() -> Any:
            return await call

        future = asyncio.run_coroutine_threadsafe(call if inspect.iscoroutine(call) else finish(), self._loop)
        job.futures.add(future)
        try:
            if not job.open:
                future.cancel()
            return future.result()
        finally:
            job.futures.discard(future)


def width(steps: Sequence[Step]) -> int:
    """The most tasks of these steps that run at once in one process."""
    return _runners(steps, elastic=True)[0]


def _runners(steps: Sequence[Step], elastic: bool) -> tuple[int, bool]:
    """How many tasks run at once, and whether they hold single items, so that a slow one delays none."""
    widths = [1 if step.elastic and not elastic else step.concurrency or 0 for step in steps]
    singly = any(width > 1 and not step.bulk for step, width in zip(steps, widths, strict=True))
    return sum(widths) if max(widths) > 1 else 1, singly


def _permits(resources: Resources, step: Step) -> SimpleQueue[None] | None:
    """A semaphore for all threads that call this step. A queue is ten times as quick as `Semaphore`."""

    def make() -> SimpleQueue[None]:
        permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(step.concurrency or 0):
            permits.put(None)
        return permits

    if step.concurrency is None or is_async(step.fn):
        return None
    return resources.shared((_permits, step.key), make)

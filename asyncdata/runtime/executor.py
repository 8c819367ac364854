"""Tasks, which take some items through a series of functions, and the executor that runs them."""

import asyncio
import contextlib
import inspect
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue
from time import perf_counter, thread_time
from typing import Any

from asyncdata.errors import name_sample
from asyncdata.runtime.failed_reads import FailedReads
from asyncdata.runtime.functions import is_async, is_awaitable
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import Meter, profiled, retrying
from asyncdata.runtime.signals import Signal, stop

_SAMPLE = 8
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
    meter: Meter | None = field(default=None, compare=False)
    """Counts what the functions of a task that begins with this step download."""


@dataclass(frozen=True, slots=True)
class NoResult:
    """Stands for the result of an item that was dropped, or that has failed."""

    error: BaseException | None = None
    step: int = 0
    sample: str = ""
    """Names the input of the step that has failed."""
    index: int | None = None
    """That of this input, if the result is for a whole batch."""


DROPPED = NoResult()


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

    def report(self) -> bool:
        """Notify the caller, and say whether it still wants results."""
        self.progress.notify()
        return self.open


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
        self._wide = _runners(steps, elastic=True)
        self._narrow = _runners(steps, elastic=False)
        overlap = self._overlap = len(steps) > 1 and self._wide[0] > 1
        """Whether tasks may be at different steps at once, so that each call needs a permit."""
        self._serial = [number for number, step in enumerate(steps) if overlap and step.concurrency == 1]
        """The steps at which tasks take turns, so that a function that runs alone sees its items in order."""
        self._for_task = [] if overlap else sorted(set(filter(None, self._permits)), key=id)
        """Otherwise a task takes its permits once, in an order that all executors share."""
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
            for number in self._serial:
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
            retrying.set(step.meter)
            reads = FailedReads.watch()
            for index, item in enumerate([items] if step.bulk else items, task.first):
                if not job.open:
                    break
                try:
                    result = await (step.fn(item, index) if step.indexed else step.fn(item))
                    if reads:
                        reads.check()
                    task.results += result if step.bulk else [result]
                except GeneratorExit:
                    raise
                except BaseException as error:
                    failed = items if step.bulk else [item]
                    task.results += [NoResult(reads.behind(error), 0, name_sample(failed[0]))] * len(failed)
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
        retrying.set(job.steps[0].meter)
        for permits in self._for_task:
            permits.get()
        try:
            if job.open:
                lone = len(job.steps) == 1 and not job.steps[0].bulk
                (self._call_lone_step if lone else self._call_steps)(job, task, items, FailedReads.watch())
        finally:
            for permits in self._for_task:
                permits.put(None)
            for _, turn in task.turns.values():
                turn.release()
        if job.awaited is task or job.watched:
            job.progress.notify()

    def _call_lone_step(self, job: Job, task: Task, items: list[Any], reads: FailedReads) -> None:
        """The usual case, with nothing in its loop that only several steps need."""
        [step], results, indexes = job.steps, task.results, count(task.first)
        fn: Callable[[Any], Any] = (lambda item: step.fn(item, next(indexes))) if step.indexed else step.fn
        plain: type | None = None  # The type of the last result that needed no awaiting.
        for item in items:
            try:
                result = fn(item)
                if type(result) is not plain:
                    result, plain = self._finish(job, result)
                if reads:
                    reads.check()
                results.append(result)
            except BaseException as error:
                results.append(NoResult(reads.behind(error), 0, name_sample(item)))
            if job.watched and not job.report():
                break

    def _call_steps(self, job: Job, task: Task, items: list[Any], reads: FailedReads) -> None:
        """The steps are a chain of iterators, so an item passes them all before the next begins. What lies
        between steps stays small, and a call that blocks holds up no earlier item.
        """
        indexes = range(task.first, task.stop)
        results: Iterable[Any] = items
        for number, step in enumerate(job.steps):
            results = (self._in_bulk if step.bulk else self._each)(job, task, number, indexes, results, reads)
        if type(results) is list:  # Reporting each would hand them over in many small chunks.
            task.results += results
            return
        for result in results:
            task.results.append(result)
            if job.watched and not job.report():
                break

    def _each(
        self, job: Job, task: Task, number: int, indexes: range, items: Iterable[Any], reads: FailedReads
    ) -> Iterator[Any]:
        fn, indexed = _singly(job.steps[number])
        # A long task is a quick one, so the time of its first few calls stands for all.
        left = len(indexes) if self._overlap else min(len(indexes), _SAMPLE)
        weight, numbers = len(indexes) / left, iter(indexes)
        plain: type | None = None
        for item in items:
            index = next(numbers) if indexed else 0
            if left:
                start = self._enter(task, number)
            try:
                if type(item) is NoResult or not job.open:
                    result = item
                elif type(result := fn(item, index) if indexed else fn(item)) is not plain:
                    result, plain = self._finish(job, result)
                if reads:
                    reads.check()
            except BaseException as error:
                result = NoResult(reads.behind(error), number, name_sample(item))
            if left:
                left -= 1
                self._leave(job, task, number, weight * (perf_counter() - start), last=not left)
            yield result

    def _in_bulk(
        self, job: Job, task: Task, number: int, indexes: range, items: Iterable[Any], reads: FailedReads
    ) -> Iterable[Any]:
        """Make one call for a task. If that fails, single calls find the culprit."""
        step, inputs = job.steps[number], list(items)
        results: list[Any] = []
        if job.open and NoResult not in set(map(type, inputs)):
            start = self._enter(task, number)
            with contextlib.suppress(BaseException):
                made = step.fn(inputs, indexes[0]) if step.indexed else step.fn(inputs)
                reads.check()
                results = made
            reads.clear()
            self._leave(job, task, number, perf_counter() - start, last=len(results) == len(inputs))
        if not job.open:
            return []
        return (
            results if len(results) == len(inputs) else self._each(job, task, number, indexes, inputs, reads)
        )

    def _enter(self, task: Task, number: int) -> float:
        """Wait until a step may be called, and return the time."""
        if (turns := task.turns.get(number)) and turns[0]:
            turns[0].acquire()
            task.turns[number] = None, turns[1]
        if self._overlap and (permits := self._permits[number]):
            permits.get()
        return perf_counter()

    def _leave(self, job: Job, task: Task, number: int, seconds: float, last: bool) -> None:
        job.seconds[number] += seconds
        if self._overlap and (permits := self._permits[number]):
            permits.put(None)
        if last and number in task.turns:
            task.turns.pop(number)[1].release()

    def _finish(self, job: Job, call: Any) -> tuple[Any, type | None]:
        """A call's result, and its type if it needed no awaiting, as `lambda url: session.get(url)` does."""
        if not is_awaitable(call):
            return call, type(call)

        async def finish() -> Any:
            return await call

        future = asyncio.run_coroutine_threadsafe(call if inspect.iscoroutine(call) else finish(), self._loop)
        job.futures.add(future)
        try:
            if not job.open:
                future.cancel()
            return future.result(), None
        finally:
            job.futures.discard(future)


def _singly(step: Step) -> tuple[Callable[..., Any], bool]:
    """The step's function for one item, and whether it takes the index."""
    return (lambda item, *index: step.fn([item], *index)[0]) if step.bulk else step.fn, step.indexed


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

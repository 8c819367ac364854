"""The iterator of one epoch, which hands a run's batches to the training loop."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from asyncdata.errors import Error, warn
from asyncdata.loader.delivery import Delivery
from asyncdata.loader.distributed.step_sync import Repeated
from asyncdata.loader.run import Run
from asyncdata.pipeline.chunks import INHERITED
from asyncdata.runtime.background import explain_other_loop
from asyncdata.runtime.loop import TURN_SECONDS, without_frames
from asyncdata.runtime.signals import Signal, running_loop, sleep

if TYPE_CHECKING:
    from asyncdata.loader.engine import Engine

T = TypeVar("T")

OVERTAKEN = "a newer iterator of the same loader has started"


_started: "weakref.WeakSet[EpochIterator[Any]]" = weakref.WeakSet()


class EpochIterator(Generic[T]):
    """It starts nothing before the first batch is asked for, and keeps its loader's engine alive."""

    def __init__(self, engine: "Engine") -> None:
        self.live = self.inherited = False
        self._engine, self._epochs = engine, engine.epochs
        self._run: Run | None = None
        self._most: int | None = None
        """The steps that `steps_per_epoch` leaves for this pass."""
        self._delivered = self._steps = 0
        self._cut: str | None = None

    def cut(self, reason: str) -> None:
        """End the pass early. The run stays if the next pass may go on with it."""
        if self.live and (run := self._run):
            self.live, self._cut = False, reason
            run.stopwatch.stop()
            if self._most is None and run.node.live and run.open:  # What it has taken would be lost.
                self._epochs.unanswered = True
            if self._most is None and not (self._epochs.unanswered and run.open):
                run.cancel()

    def __del__(self) -> None:
        self.cut("it was dropped")

    def _begin(self, loop: asyncio.AbstractEventLoop | None) -> Run:
        engine = self._engine
        run, steps = engine.begin(self, loop), engine.settings.steps_per_epoch
        self._epochs, self._delivered, self._steps = (
            engine.epochs,
            engine.epochs.delivered,
            engine.epochs.steps,
        )
        self._most = None if steps is None else steps - (engine.epochs.start.taken or 0)
        run.stopwatch.start()
        _started.add(self)
        self._run, self.live = run, True
        return run

    def _ask(self) -> bool:
        """Whether the pass may have another batch."""
        if self.live:
            self._epochs.unanswered = True
        return self.live and (self._most is None or self._steps < self._most)

    def _deliver(self, run: Run) -> Any:
        """No call follows the first change, so Ctrl-C cannot come between them."""
        assert run.chunk
        batch, epochs = run.items[run.used], self._epochs
        self._engine.repeated = type(run.chunk) is Repeated
        run.used += 1
        self._steps = self._delivered = self._delivered + 1
        epochs.now = epochs.now[0], (run.chunk.after, run.used, self._delivered, self._steps)
        epochs.unanswered = False
        return batch

    def _unwrap(self, run: Run) -> Delivery:
        """Like `_deliver`, for a `Delivery`. A step without a batch is passed."""
        assert run.chunk
        given, epochs, engine = run.items[run.used], self._epochs, self._engine
        repeated = given.repeated or type(run.chunk) is Repeated
        if not given.absent:
            engine.last, engine.repeated = (
                Delivery(None, given.origins, given.samples, given.step_done),
                repeated,
            )
        run.used += 1
        self._delivered += not given.absent
        self._steps += given.step_done
        epochs.now = epochs.now[0], (run.chunk.after, run.used, self._delivered, self._steps)
        epochs.unanswered = given.absent
        return given  # type: ignore[no-any-return]

    def _end(self, run: Run) -> None:
        if self.live:
            self.live = False
            run.stopwatch.stop()
            self._engine.end_epoch()
        elif self.inherited:
            raise Error(INHERITED)
        elif self._cut == OVERTAKEN:
            raise Error(
                f"The rest of this loop's epoch would be lost, because {OVERTAKEN}. A loader runs one pass "
                "at a time, so make a second Loader for the other loop."
            )
        elif self._cut:
            warn(f"This iterator ends before its epoch does, because {self._cut}.")


class SyncEpochIterator(EpochIterator[T]):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        run = self._run or self._begin(None)
        batch: T
        while self._ask() and (run.used < len(run.items) or self._block(run)) and self.live:
            if not run.wraps:
                batch = self._deliver(run)
                return batch
            if not (given := self._unwrap(run)).absent:
                batch = given.batch
                return batch
        self._end(run)
        raise StopIteration

    def _block(self, run: Run) -> bool:
        run.loop.check_blocking()
        try:
            return run.block()
        except RuntimeError as error:
            explain_other_loop(error)
            raise


class AsyncEpochIterator(EpochIterator[T]):
    """No wait lies between taking a batch and returning it, so a cancelled one loses nothing."""

    def __init__(self, engine: "Engine") -> None:
        super().__init__(engine)
        self._turn_ends = 0.0
        self._closed = threading.Event()
        """An object of its own, so that a wait's traceback does not keep the iterator."""
        self._waiting = False
        """Whether a task is waiting for the run. Others wait for that one."""
        self._free = Signal()

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, T]:
        return without_frames(self._next)

    async def _next(self) -> T:
        if not self._run:
            await without_frames(self._engine.await_listing)
        if self._closed.is_set():
            raise StopAsyncIteration
        run = self._run or self._begin(running_loop())
        batch: T
        rested = False
        try:
            while self._ask():
                if run.used == len(run.items) or (monotonic() > self._turn_ends and not rested):
                    if rested := await self._wait(run):
                        continue
                    break
                if not run.wraps:
                    batch = self._deliver(run)
                    return batch
                if not (given := self._unwrap(run)).absent:
                    batch = given.batch
                    return batch
        except Error:
            if self.live:  # Otherwise another task closed the loader during the wait.
                raise
        except RuntimeError as error:
            explain_other_loop(error)
            raise
        if not self._closed.is_set():
            self._end(run)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """End the pass, as a `break` does. A wait that is pending ends as at the end of the data."""
        self._closed.set()
        if self._run:
            self._run.wake()
        self.cut("it was closed")

    async def _wait(self, run: Run) -> bool:
        """Let other tasks run, and return False at the end of the data."""
        if self._waiting:
            return await self._free.until(lambda: not self._waiting)
        self._waiting = True
        try:
            if run.used == len(run.items):
                return await run.wait(self._closed.is_set)
            await sleep(0)
            self._turn_ends = monotonic() + TURN_SECONDS
            return True
        finally:
            self._waiting = False
            self._free.notify()


def _after_fork() -> None:
    for iterator in list(_started):
        iterator.live, iterator.inherited = False, iterator.live


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

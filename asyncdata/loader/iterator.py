"""The iterator of one epoch, which hands a run's batches to the training loop."""

import asyncio
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from asyncdata.errors import Error, warn
from asyncdata.loader.distributed.step_sync import Repeated
from asyncdata.loader.run import Run

if TYPE_CHECKING:
    from asyncdata.loader.engine import Engine

T = TypeVar("T")


class EpochIterator(Generic[T]):
    """It starts nothing before the first batch is asked for, and keeps its loader's engine alive."""

    def __init__(self, engine: "Engine") -> None:
        self.live = False
        self._engine = engine
        self._run: Run | None = None
        self._left: int | None = None
        """The steps that `steps_per_epoch` leaves for this pass."""
        self._delivered = 0
        self._cut: str | None = None

    def cut(self, reason: str) -> None:
        """End the pass early. The run of `steps_per_epoch` stays, for the next one."""
        if self.live and self._run:
            self.live, self._cut = False, reason
            self._run.stopwatch.stop()
            if self._left is None:
                self._run.cancel()

    def __del__(self) -> None:
        self.cut("it was dropped")

    def _begin(self, loop: asyncio.AbstractEventLoop | None) -> Run:
        engine = self._engine
        run, steps = engine.begin(self, loop), engine.settings.steps_per_epoch
        self._left = None if steps is None else steps - (engine.epochs.start.taken or 0)
        run.stopwatch.start()
        self._run, self.live = run, True
        return run

    def _wants_more(self) -> bool:
        return self.live and (self._left is None or self._delivered < self._left)

    def _deliver(self, run: Run) -> Any:
        assert run.chunk
        batch = run.items[run.used]
        self._engine.repeated = type(run.chunk) is Repeated
        run.used += 1
        self._delivered += 1
        self._engine.epochs.last = run.chunk.after, run.used, self._delivered
        return batch

    def _end(self, run: Run) -> None:
        if self.live:
            self.live = False
            run.stopwatch.stop()
            self._engine.end_epoch()
        elif self._cut:
            warn(f"This iterator ends before its epoch does, because {self._cut}.")


class SyncEpochIterator(EpochIterator[T]):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        run = self._run or self._begin(None)
        if self._wants_more() and (run.used < len(run.items) or run.block()) and self.live:
            batch: T = self._deliver(run)
            return batch
        self._end(run)
        raise StopIteration


class AsyncEpochIterator(EpochIterator[T]):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        run = self._run or self._begin(asyncio.get_running_loop())
        try:
            if self._wants_more() and (run.used < len(run.items) or await run.wait()) and self.live:
                batch: T = self._deliver(run)
                return batch
        except Error:
            if self.live:  # Otherwise another task closed the loader during the wait.
                raise
        self._end(run)
        raise StopAsyncIteration

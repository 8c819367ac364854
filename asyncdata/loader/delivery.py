"""Hands a run's batches to the training loop, one at a time."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from asyncdata.core.errors import Error
from asyncdata.core.wording import warn
from asyncdata.loader.feed import Feed
from asyncdata.loader.lockstep import Repeated
from asyncdata.loader.progress import Progress

T = TypeVar("T")

_END: Any = object()


class Pass:
    """One epoch's part of a feed."""

    def __init__(self, feed: Feed, progress: Progress, steps: int | None, bookmarked: bool) -> None:
        self.feed = feed
        self.live = True
        self.repeated = False
        self._progress, self._bookmarked = progress, bookmarked
        self._left = None if steps is None else steps - (progress.start.taken or 0)
        self._delivered = 0
        self._cut: str | None = None
        feed.run.stopwatch.start()

    def next(self) -> Any:
        feed = self.feed
        if self._wanted() and (feed.used < len(feed.items) or feed.block()):
            return self._deliver()
        return self._end()

    async def anext(self) -> Any:
        feed = self.feed
        try:
            if self._wanted() and (feed.used < len(feed.items) or await feed.wait()):
                return self._deliver()
        except Error:
            if self.live:  # Otherwise another task closed the loader during the wait.
                raise
        return self._end()

    def cut(self, reason: str) -> None:
        """End the pass early. The feed of `steps_per_epoch` stays, for the next one."""
        if self.live:
            self.live, self._cut = False, reason
            self.feed.run.stopwatch.stop()
            if self._left is None:
                self.feed.cancel()

    def _wanted(self) -> bool:
        return self.live and (self._left is None or self._delivered < self._left)

    def _deliver(self) -> Any:
        feed = self.feed
        if not (self.live and feed.chunk):
            return self._end()
        item = feed.items[feed.used]
        self.repeated = type(feed.chunk) is Repeated
        feed.used += 1
        self._delivered += 1
        self._progress.last = feed.chunk.after, feed.used, self._delivered
        return item

    def _end(self) -> Any:
        if self.live:
            self.live = False
            self.feed.run.stopwatch.stop()
            surveys = self.feed.run.surveys
            self._progress.data = surveys.summaries(surveys.whole) if surveys.complete else None
            self._progress.end()
            if self._left is None and not self._bookmarked:
                self.feed.leave()
        elif self._cut:
            warn(f"This iterator ends before its epoch does, because {self._cut}.")
        return _END


class Batches(Generic[T]):
    """The iterator of a loader. It starts nothing before the first batch is asked for."""

    def __init__(self, begin: Callable[[asyncio.AbstractEventLoop | None], Pass]) -> None:
        self._begin = begin  # It keeps the loader alive.
        self._pass: Pass | None = None

    def __del__(self) -> None:
        if self._pass:
            self._pass.cut("it was dropped")


class SyncBatches(Batches[T]):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._pass = self._pass or self._begin(None)
        batch: T = self._pass.next()
        if batch is _END:
            raise StopIteration
        return batch


class AsyncBatches(Batches[T]):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._pass = self._pass or self._begin(asyncio.get_running_loop())
        batch: T = await self._pass.anext()
        if batch is _END:
            raise StopAsyncIteration
        return batch

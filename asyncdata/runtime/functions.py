"""Users' functions and iterables, which may be sync or async, or only turn out to be async when called."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, closing, nullcontext
from functools import lru_cache, partial
from typing import Any, cast

from asyncdata.runtime.failed_reads import FailedReads, failed_reads
from asyncdata.runtime.quota import Quota
from asyncdata.runtime.signals import Signal, stop
from asyncdata.runtime.sizing import LINGER, ChunkSizer
from asyncdata.runtime.threads import Threads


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


async def pull(
    source: AsyncIterable[Any] | Callable[[], Any],
    threads: Threads,
    receive: Callable[[list[Any]], Any] | None = None,
    quota: Quota | None = None,
) -> AsyncGenerator[list[Any], None]:
    """The items of an async iterable, or of the iterable of either kind that a function returns.

    One task or thread drives the iterable from start to close, as cancel scopes and database cursors need.

    `receive` gives what stands for each item, before the iterable moves on. It takes the item in a list,
    which holds the reader's only reference to it. No item is taken that `quota` does not allow.
    """
    reader = _IterableReader(receive, quota)
    task = asyncio.create_task(reader.fill(source, threads))
    try:
        while items := await reader.take():
            yield items
        if reader.error:
            raise reader.error
    finally:
        reader.close()
        await stop([task])


class _IterableReader:
    """Reads an iterable ahead, and hands over whatever it has given so far."""

    def __init__(self, receive: Callable[[list[Any]], Any] | None, quota: Quota | None) -> None:
        self._receive, self._quota, self._count = receive, quota, 0
        self.error: BaseException | None = None
        self._items: deque[Any] = deque()
        self._sizer, self._reads = ChunkSizer(), FailedReads()
        self._wake_at = 1
        self._threaded = self._ended = self._closed = False
        self._arrival, self._room = Signal(), quota.changed if quota else Signal()

    async def take(self) -> list[Any]:
        if self._threaded and not self._quota:  # Waking the loop for each item costs more than most items do.
            self._wake_at = self._sizer.size
            await self._arrival.until(self._has_enough, LINGER)
        self._wake_at = 1
        await self._arrival.until(self._has_enough)
        items = [self._items.popleft() for _ in range(len(self._items))]
        if items:
            self._sizer.record(items)
            self._room.notify()
        return items

    def close(self) -> None:
        self._closed = True
        self._room.notify()

    async def fill(self, source: Any, threads: Threads) -> None:
        failed_reads.set(self._reads)
        try:
            if not isinstance(source, AsyncIterable):
                self._threaded = True
                source = await threads.run(self._fill_blocking, source)
                self._threaded = False
            if inspect.isawaitable(source):
                made = await source
                await self.fill(made if isinstance(made, AsyncIterable) else lambda: made, threads)
            elif source is not None:
                await self._fill_async(source)
            self._reads.check()
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = self._reads.behind(error)
        finally:
            self._ended = True
            self._arrival.notify()

    def _fill_blocking(self, make: Callable[[], Any]) -> Any:
        """Read what `make` returns, or hand it back if it belongs on the loop."""
        source = make()
        if isinstance(source, AsyncIterable) or inspect.isawaitable(source):
            return source
        iterator, items, receive = iter(source), self._items, self._receive
        with finishing(iterator):
            for item in iterator:
                if self._reads:
                    self._reads.check()
                if receive:
                    item = [item]
                    item = receive(item)
                items.append(item)
                if len(items) >= self._wake_at:
                    self._arrival.notify()
                if self._quota or len(items) >= self._sizer.size:
                    self._count += 1
                    self._room.block_until(self._has_room)
                if self._closed:
                    break
        return None

    async def _fill_async(self, source: AsyncIterable[Any]) -> None:
        iterator = aiter(source)
        async with afinishing(iterator):
            async for item in iterator:
                if self._reads:
                    self._reads.check()
                if self._receive:
                    item = [item]
                    item = self._receive(item)
                self._items.append(item)
                self._arrival.notify()
                if self._quota or len(self._items) >= self._sizer.size:
                    self._count += 1
                    await self._room.until(self._has_room)
                if self._closed:
                    break

    def _has_enough(self) -> bool:
        return len(self._items) >= self._wake_at or self._ended

    def _has_room(self) -> bool:
        if self._quota:
            return self._count < self._quota.limit or self._closed
        return len(self._items) < self._sizer.size or self._closed


def finishing(iterator: object) -> AbstractContextManager[object]:
    """Close a user's iterator if it is a generator. Other kinds, such as open files, are theirs."""
    if inspect.isgenerator(iterator):
        return closing(iterator)
    return nullcontext()


def afinishing(iterator: object) -> AbstractAsyncContextManager[object]:
    if inspect.isasyncgen(iterator):
        return aclosing(iterator)
    return nullcontext()

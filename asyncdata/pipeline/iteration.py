"""Iterating a pipeline without a loader."""

from collections.abc import Coroutine, Generator
from contextlib import aclosing
from dataclasses import replace
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from asyncdata.pipeline.chunks import ChunkQueue, Chunks
from asyncdata.pipeline.context import DEFAULT_MEMORY, Demand, Pace, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.background import explain_other_loop
from asyncdata.runtime.loop import TURN_SECONDS, LoopThread, without_frames
from asyncdata.runtime.signals import running_loop, sleep

T_co = TypeVar("T_co", covariant=True)


def streams_of(node: Node) -> list[object]:
    """The sources that run users' iterables."""
    return [source for source in node.sources() if source.name == "stream"]


def iterate(node: Node, limit: int | None = None) -> Generator[Any, None, None]:
    """One epoch's items, or the first `limit` of them."""
    loop = LoopThread(None, streams_of(node))
    try:
        queue = _start(node, limit, loop)
        while True:
            loop.check_blocking()
            if not (queue.block() and (chunk := queue.take())):
                return
            yield from chunk.items
    except RuntimeError as error:
        explain_other_loop(error)
        raise
    finally:
        loop.close()


class AsyncPipelineIterator(Generic[T_co]):
    """Like `iterate`. It is no generator, as a cancelled wait would end one."""

    def __init__(self, node: Node, limit: int | None = None) -> None:
        self._node, self._limit = node, limit
        self._loop: LoopThread | None = None
        self._queue: ChunkQueue | None = None
        self._items: list[T_co] = []
        self._used = 0
        self._turn_ends = 0.0
        self._ended = False
        self._error: BaseException | None = None
        """Kept until it is raised, since the wait for the clean-up before that may be cancelled too."""

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, T_co]:
        return without_frames(self._next)

    async def _next(self) -> T_co:
        if monotonic() > self._turn_ends and self._used < len(self._items):
            await sleep(0)
            self._turn_ends = monotonic() + TURN_SECONDS
        while self._used == len(self._items):
            if self._ended:
                await self._finish()
            await self._refill()
        self._used += 1
        return self._items[self._used - 1]

    async def aclose(self) -> None:
        """Release everything. A wait that is pending ends as at the end of the data."""
        self._ended, self._items, self._used = True, [], 0
        if self._loop and self._queue:
            self._queue.clear()
            await self._loop.aclose()

    def __del__(self) -> None:
        if self._loop:
            self._loop.close()

    async def _refill(self) -> None:
        if not self._queue:
            self._loop = LoopThread(running_loop(), streams_of(self._node))
            self._queue = _start(self._node, self._limit, self._loop)
        await self._queue.wait()
        if self._ended or self._used < len(self._items):  # Another task was waiting too.
            return
        try:
            if chunk := self._queue.take():
                self._items, self._used = chunk.items, 0
            self._ended = not chunk
        except BaseException as error:
            self._ended, self._error = True, error

    async def _finish(self) -> None:
        await self.aclose()
        try:
            raise self._error or StopAsyncIteration
        except RuntimeError as error:
            explain_other_loop(error)
            raise
        finally:
            self._error = None


def _start(node: Node, limit: int | None, loop: LoopThread) -> ChunkQueue:
    pace = Pace.ON_DEMAND if node.live and limit is not None else node.pace(prefetch=1)
    ctx = RunContext(
        memory=node.share(DEFAULT_MEMORY), demand=Demand(limit=limit), pace=pace, resources=loop.resources
    )
    queue = ChunkQueue(_epoch(node, ctx), ctx.ahead)
    loop.start(queue.fill, queue.abort)
    return queue


async def _epoch(node: Node, ctx: RunContext) -> Chunks:
    if ctx.demand.limit == 0:
        return
    infos = SourceInfos(node)
    await infos.make(ctx.resources)
    async with aclosing(node.open(replace(ctx, infos=infos.whole))) as chunks:
        async for chunk in chunks:
            yield chunk

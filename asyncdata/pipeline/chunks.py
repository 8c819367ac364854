"""Chunks, which carry items between stages and say lazily where each leaves the stream, and their queue."""

import asyncio
import os
from bisect import bisect_left
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from asyncdata.errors import Error
from asyncdata.runtime.signals import Signal

INHERITED = (
    "This iterator was started in the process that this one was forked from, and its threads are there. "
    "Start a new one in this process."
)

Json: TypeAlias = Any

Position: TypeAlias = Any
"""JSON: `None` at the start, otherwise a stage's state followed by the position of each input.

A stage that replays may add a check: how many inputs it must find as they were, and a digest of them.
After files that are repeated, it adds `{"rounds": ...}`: what `Node.rounds` gives after those inputs.
After a mixture, that dict has `"counts"` too, and `"edits"` while a replay must stay before new weights.
"""

Origin: TypeAlias = tuple[tuple[str | None, int], ...] | list["Origin"]
"""The `(url, place)` of each record that went into an item. For a list from `batch`, that of each sample."""

After: TypeAlias = Callable[[int], Position]
Mark: TypeAlias = Callable[[], Position]


@dataclass(slots=True)
class Chunk:
    """At least one item. `after(k)` is the position once the first `k` of them, from 1, are used.

    `after` may be called much later and from any thread. It must not keep an item alive.
    """

    items: list[Any]
    after: After
    origins: list[Origin] | None = None
    """One for each item, if the context asks for them."""


Chunks: TypeAlias = AsyncGenerator[Chunk, None]


def shifted(after: After, before: int, k: int) -> Position:
    """With its first two arguments bound, the `after` of a chunk's items from `before` on."""
    return after(before + k)


class PositionLog:
    """The positions that a stream has passed, by the number of items read."""

    def __init__(self, count: int, first: Mark) -> None:
        self.count = count
        self._starts = [count - 1]
        self._afters: list[After] = [lambda _: first()]

    def add(self, chunk: Chunk) -> None:
        self._starts.append(self.count)
        self._afters.append(chunk.after)
        self.count += len(chunk.items)

    def span(self, low: int, high: int) -> After:
        """The positions from count `low` to count `high`, which stay valid when the log moves on."""
        first, last = bisect_left(self._starts, low) - 1, bisect_left(self._starts, high)
        return partial(_look_up, self._starts[first:last], self._afters[first:last])

    def clear(self) -> None:
        self._starts, self._afters = [], []

    def forget(self, before: int) -> None:
        stale = bisect_left(self._starts, before) - 1
        if stale * 2 >= len(self._starts):  # Waiting for half keeps the cost per chunk constant.
            del self._starts[:stale], self._afters[:stale]


def _look_up(starts: list[int], afters: list[After], count: int) -> Position:
    index = bisect_left(starts, count) - 1
    return afters[index](count - starts[index])


class StartPosition:
    """The position at which a stage was opened. Call it to get that.

    A replay must repeat the skips made since its starting point. Positions after an item look them up when
    they are asked for, and this does the same for the position before the first item. Only those
    who may still reopen here refer to it, since it keeps a record of everything since.
    """

    def __init__(self, position: Position) -> None:
        self.position = position
        self.state: Callable[[], Json] | None = None
        """Gives the stage's state, if that can change."""
        self.inputs: list[StartPosition] = []
        self.transparent = False

    def follow(self, other: "StartPosition") -> None:
        """Give what `other` gives, for an input whose items are known without opening it."""
        self.transparent, self.inputs = True, [other]

    def __call__(self) -> Position:
        opened = self.inputs.copy()  # The loop may open another meanwhile.
        inputs = [origin() for origin in opened]
        if self.transparent and inputs:
            return inputs[0]
        if not self.state and all(now is origin.position for now, origin in zip(inputs, opened, strict=True)):
            return self.position
        state, *rest = self.position or [None]
        return [self.state() if self.state else state, *inputs, *rest[len(inputs) :]]


class ChunkQueue:
    """Pulls another chunk whenever fewer than `count` items wait. The consumer may be in any thread."""

    def __init__(self, chunks: Chunks, count: int) -> None:
        self._source: Chunks | None = chunks
        self._count = count
        self._chunks: deque[tuple[Chunk, int]] = deque()
        self._put = self._taken = 0  # Two counters, so that each has one writer.
        self._wanted = -1  # The value of `_put` at which the consumer last found nothing.
        self._ended = False
        self._error: BaseException | None = None
        self._arrival = Signal()
        self._room = Signal()
        self._pid = os.getpid()

    async def fill(self) -> None:
        chunks, self._source = self._source, None
        assert chunks
        try:
            async with aclosing(chunks):
                await self._room.until(self._has_room)
                async for chunk in chunks:
                    self._put += len(chunk.items)
                    self._chunks.append((chunk, self._put))
                    del chunk
                    self._arrival.notify()
                    await self._room.until(self._has_room)
        except asyncio.CancelledError:
            self.abort()
            raise
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = error
        finally:
            self._ended = True
            self._arrival.notify()

    def abort(self) -> None:
        """Say that nothing more will come, although the end has not been reached."""
        if not self._ended:
            self._error = Error("The pipeline was cancelled while it was still being read.")
            self._ended = True
            self._arrival.notify()

    def clear(self) -> None:
        """Abort, and let go of the chunks that wait. It may be called from any thread."""
        self._error = self._error or Error("The pipeline was stopped.")
        self._chunks = deque(maxlen=0)
        self.abort()

    def ready(self) -> bool:
        """Whether `take` can answer."""
        return bool(self._chunks) or self._ended

    async def wait(self, timeout: float | None = None, given_up: Callable[[], bool] = lambda: False) -> bool:
        """Return False if `timeout` runs out. After `given_up` has become true, call `wake`."""
        self._ask()
        return await self._arrival.until(lambda: self.ready() or given_up(), timeout)

    def wake(self) -> None:
        self._arrival.notify()

    def block(self, timeout: float | None = None) -> bool:
        self._ask()
        return self._arrival.block_until(self.ready, timeout)

    def take(self) -> Chunk | None:
        chunk = self.peek()
        self.remove(chunk)
        return chunk

    def peek(self) -> Chunk | None:
        """The next chunk. After the last comes None, or the error that ended them."""
        if chunks := self._chunks:  # Read once, as `clear` may replace it from another thread.
            return chunks[0][0]
        if self._error:
            error, self._error = self._error, Error("The pipeline has failed already.")
            raise error
        return None

    def remove(self, chunk: Chunk | None) -> None:
        """Move past a chunk. Doing so again is harmless, and completes a call that Ctrl-C cut short."""
        if (chunks := self._chunks) and chunks[0][0] is chunk:
            self._taken = chunks[0][1]
            chunks.popleft()
        self._room.notify()

    def _ask(self) -> None:
        if self._pid != os.getpid():
            raise Error(INHERITED)
        if not self._count:
            self._wanted = self._taken
            self._room.notify()

    def _has_room(self) -> bool:
        return self._put - self._taken < self._count or self._wanted == self._put

"""What a stage reads from, and how it tells the positions of its outputs."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from asyncdata.errors import StateError
from asyncdata.order.randomness import derive
from asyncdata.pipeline import counts
from asyncdata.pipeline.chunks import (
    After,
    Chunk,
    ChunkQueue,
    Chunks,
    Json,
    Mark,
    Origin,
    Position,
    PositionLog,
    StartPosition,
)
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind
from asyncdata.pipeline.origins import OriginLog, flattened
from asyncdata.runtime.quota import Quota
from asyncdata.runtime.signals import stop

if TYPE_CHECKING:
    from asyncdata.pipeline.node import Node

Locate: TypeAlias = Callable[[int], tuple[Json, int]]
"""For the k-th output, from 1: the state or a function for it, and the count to reopen the input at."""

_Additions: TypeAlias = Callable[[int, int, After], list[Json]]
"""What a position adds, from the count to reopen at, the reach, and the input's positions."""


class Upstream:
    """A stage's input: lists of items to iterate over, and the positions that they have passed."""

    def __init__(
        self, node: Node, ctx: RunContext, position: Position, reader: Node, origin: StartPosition
    ) -> None:
        self.node, self.reader = node, reader
        self.ctx = ctx
        """What the input is opened with, at the first read."""
        self._reader_origin = weakref.ref(origin)
        self._may_vary = any(each.chooses for each in node.operators())
        self._expected: tuple[int, str] | None = None
        """How many more items a replay must read, and the digest that it must then find."""
        self.edits: list[int | None] = []
        """For each mixture, the amount from which its weights are new, if a replay might come that far."""
        self.needed: Callable[[int], int] | None = _as_many
        """How many more inputs to ask for, when the reader's quota lacks so many outputs.

        None for a reader that reads in the background, whether it needs an input or not.
        """
        self._begin(position)

    def _begin(self, position: Position) -> None:
        self._origin: StartPosition | None = StartPosition(position)
        self._log = PositionLog(0, self._origin)
        self.origins = OriginLog(0) if self.ctx.origins else None
        """The records that went into the items read, if the context asks for them."""
        self._chunks: Chunks | None = None
        self._queue: ChunkQueue | None = None
        self._task: asyncio.Task[None] | None = None
        self._received = 0
        self._ended = False
        self.quota = self.ctx.quota and Quota(self.ctx.quota)
        if self.quota and self.reader.operator.kind.one_to_one:
            self.quota.follow(_as_many)

    @property
    def origin(self) -> StartPosition:
        """Where the input opens. Ask before reading."""
        assert self._origin
        return self._origin

    @property
    def count(self) -> int:
        """The number of items read."""
        return self._log.count

    def count_from(self, count: int) -> None:
        """Say, before reading, how many items came before the position at which the input opens."""
        self._log = PositionLog(count, self.origin)
        self.origins = self.origins and OriginLog(count)

    def expect(self, count: int, digest: str) -> None:
        """Raise unless the first `count` items are the records that they were when a state was saved."""
        self._expected = count, digest

    def amend(self, state: Callable[[], Json]) -> None:
        """Say how to bring up to date the state with which the reading stage was opened."""
        if origin := self._reader_origin():
            origin.state = state

    def bypass(self) -> Upstream:
        """The input of the input, for a stage that does the work of the one before it. Ask before reading."""
        origin, self._origin = self.origin, None
        self._log.clear()
        [upstream] = self.node.upstreams(self.ctx, origin)
        return upstream

    def run_ahead(self, count: int) -> None:
        """Let the input run in a task of its own, until `count` items wait."""
        self._queue = ChunkQueue(self._open(), count)
        self._task = asyncio.create_task(self._queue.fill())

    async def wait(self, seconds: float) -> bool:
        """After `run_ahead`: whether a read can answer within so many seconds."""
        assert self._queue
        start, ready = perf_counter(), await self._queue.wait(seconds)
        self.ctx.meter.waiting += perf_counter() - start
        return ready

    async def read(self) -> Chunk | None:
        """The next chunk as it is, for a stage that keeps track of positions itself."""
        self._log.clear()
        return await self._next()

    def _open(self) -> Chunks:
        origin, self._origin = self.origin, None
        return self.node.open_at(replace(self.ctx, quota=self.quota) if self.quota else self.ctx, origin)

    async def _next(self) -> Chunk | None:
        start = perf_counter()
        if self.quota and self.ctx.quota and self.needed:
            self.quota.ask(self._received + max(1, self.needed(self.ctx.quota.missing or 1)))
        try:
            if self._queue:
                await self._queue.wait()
                chunk = self._queue.take()
            else:
                self._chunks = self._chunks or self._open()
                chunk = await anext(self._chunks, None)
            self._received += len(chunk.items) if chunk else 0
            return chunk
        finally:
            self.ctx.meter.waiting += perf_counter() - start

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Any]:
        chunk = await self._next()
        if self._expected:
            self._check_replay(chunk, *self._expected)
        if chunk is None:
            self._ended = True
            raise StopAsyncIteration
        self._log.add(chunk)
        if self.origins and chunk.origins:
            self.origins.add(chunk.origins)
        return chunk.items

    def _check_replay(self, chunk: Chunk | None, left: int, digest: str) -> None:
        if chunk and len(chunk.items) < left:
            self._expected = left - len(chunk.items), digest
        elif chunk and _digest(self.node, chunk.after(left)) == digest:
            self._expected = None
        else:
            raise self._other_records()

    def _other_records(self) -> StateError:
        stages = dict.fromkeys(repr(each) for each in self.node.operators() if each.chooses)
        return StateError(
            f"{self.reader.operator!r} reads its input again for the resume, and gets other records than "
            f"before, so it would lose and repeat samples. {' or '.join(stages) or repr(self.node)} must "
            "give the same result for the same sample: draw random numbers in random_map. To go on "
            "regardless, load the state with strict=False."
        )

    def output(
        self,
        items: list[Any],
        locate: Locate,
        reach: Callable[[int], int] | None = None,
        origins: list[Origin] | None = None,
    ) -> Chunk:
        """A chunk of the stage's own. Counts must never fall, within it or from one chunk to the next.

        A stage that replays gives `reach`: for the k-th output, the count of inputs that its state relies on.
        One that reorders gives `origins`, from those in `self.origins`. Otherwise the counts tell them.
        """
        if self._expected:  # With the same records, nothing new would have come yet.
            raise self._other_records()
        low, high = locate(1)[1], locate(len(items))[1]
        if self.edits:
            self._check_edits(reach(1) if reach else low)
        if reach and (additions := self._additions()):
            after = partial(_checked_position, additions, locate, reach, self._log.span(low, self.count))
        else:
            after = partial(_position, locate, self._log.span(low, high))
        if self.origins:
            origins = origins or self._by_count(self.origins, len(items), locate, reach)
            self.origins.forget(high)
        self._log.forget(high)
        return Chunk(items, after, origins)

    def _check_edits(self, reach: int) -> None:
        edits, self.edits = self.edits, []
        for start, (amount, lanes, *_) in zip(
            edits, counts.counts_at(self.node, self.mark(reach)()), strict=True
        ):
            if start is not None and start < (reached := amount * (lanes or 1)):
                raise StateError(
                    f"mix's weights have changed at the amount {start:,}, but the mixture has reached "
                    f"{reached:,} in a lane, with what {self.reader.operator!r} holds. Edit the Schedule "
                    "further on, and load the state again."
                )

    def _by_count(
        self, log: OriginLog, outputs: int, locate: Locate, reach: Callable[[int], int] | None
    ) -> list[Origin]:
        """An output is of the input just before its count, or else joins those since the previous output."""
        kind, counts = self.reader.operator.kind, [locate(k + 1)[1] for k in range(outputs)]
        if kind.one_to_one or kind is Kind.SELECTING:
            return log.at(count - 1 for count in counts)
        reaches = [reach(k + 1) for k in range(outputs)] if reach else counts
        return list(map(flattened, log.runs(counts, reaches)))

    def check(self, count: int, reach: int) -> Callable[[], list[Json]]:
        """For a stage that makes positions itself: what to add to one that relies on inputs up to `reach`."""
        if self.edits:
            self._check_edits(reach)
        additions = self._additions()
        return partial(additions, count, reach, self.span(reach, reach)) if additions else list

    def _additions(self) -> _Additions | None:
        if not (self._may_vary or self.node.repeats_files or self.node.mixtures):
            return None
        return partial(_additions, self.node, self._may_vary, self.count if self._ended else None)

    def mark(self, count: int) -> Mark:
        """The input's position after `count` items, for later."""
        return partial(self.span(count, count), count)

    def span(self, low: int, high: int) -> After:
        """The input's position by count, from `low` to `high`, for later."""
        return self._log.span(low, high)

    def forget(self, before: int) -> None:
        """Promise never to reopen the input before this count."""
        self._log.forget(before)
        if self.origins and self.reader.operator.kind is not Kind.REGROUPING:  # That still holds the items.
            self.origins.forget(before)

    async def rewind(self, position: Position = None) -> None:
        """Close the input. The next read opens it anew."""
        await self.aclose()
        self._begin(position)

    async def aclose(self) -> None:
        if self._task:
            await stop([self._task])
        if self._chunks:
            await self._chunks.aclose()


def _as_many(count: int) -> int:
    return count


def _position(locate: Locate, upstream: After, k: int) -> Position:
    state, count = locate(k)
    return [state() if callable(state) else state, upstream(count)]


def _checked_position(
    additions: _Additions, locate: Locate, reach: Callable[[int], int], upstream: After, k: int
) -> Position:
    return [*_position(locate, upstream, k), *additions(locate(k)[1], reach(k), upstream)]


def _additions(
    node: Node, may_vary: bool, end: int | None, count: int, reach: int, upstream: After
) -> list[Json]:
    """`end` is the input's length, if the stage has seen it end."""
    checks, in_rounds = may_vary and reach > count, node.repeats_files and reach != end
    position = upstream(reach) if checks or in_rounds or node.mixtures else None
    added: list[Json] = [[reach - count, _digest(node, position)]] if checks else []
    recorded: dict[str, Json] = {}
    if in_rounds:
        recorded["rounds"] = list(map(list, node.rounds(position)))
    if node.mixtures:
        recorded["counts"] = counts.record(node, position)
    return [*added, recorded] if recorded else added


def _digest(node: Node, position: Position) -> str:
    return f"{derive(node.witness(position)) >> 32:08x}"


def within_next(locate: Locate) -> Callable[[int], int]:
    """The `reach` of a stage whose state says how much of its next input it has delivered."""
    return lambda k: (found := locate(k))[1] + bool(found[0])


def at(counts: Sequence[int], states: Sequence[Json] | None = None) -> Locate:
    """Locates each output by the matching entries of two sequences."""
    return lambda k: (None if states is None else states[k - 1], counts[k - 1])

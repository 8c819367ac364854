"""Runs a tree of operators as one lane, and does the bookkeeping that they all need."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Self, TypeAlias

from asyncdata.errors import StateError, blame
from asyncdata.order.randomness import derive
from asyncdata.pipeline import counts, display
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
    shifted,
)
from asyncdata.pipeline.context import Pace, RunContext
from asyncdata.pipeline.growth import Round, furthest
from asyncdata.pipeline.operator import Downloader, Kind, Lister, Operator
from asyncdata.pipeline.origins import OriginLog, flattened
from asyncdata.runtime.quota import Quota
from asyncdata.runtime.signals import stop

Locate: TypeAlias = Callable[[int], tuple[Json, int]]
"""For the k-th output, from 1: the state or a function for it, and the count to reopen the input at."""

_Additions: TypeAlias = Callable[[int, int, After], list[Json]]
"""What a position adds, from the count to reopen at, the reach, and the input's positions."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operator: Operator
    inputs: tuple[Node, ...] = ()

    def __post_init__(self) -> None:
        if self.live and not self.only_live and self.operator.rereads:
            raise ValueError(
                f"{self.operator!r} reads its input again on a resume, which the live stream before it "
                "cannot give, so the other sources' samples would be lost and repeated. Apply it to each "
                "input before they are combined."
            )

    def open(self, ctx: RunContext, position: Position = None) -> Chunks:
        origin = StartPosition(self.resumable(position))
        if ctx.pace is Pace.FREE:
            return self.open_at(ctx, origin)
        quota = Quota()
        quota.cap = ctx.demand.limit or quota.cap
        return _one_by_one(self.open_at(replace(ctx, quota=quota), origin), quota, ctx.pace)

    def resumable(self, position: Position) -> Position:
        """What holds of a position. After a live source, stages go on as after a change of their input."""
        if not (self.live and position):
            return position
        state, *starts = self.parts(position)
        inputs = [node.resumable(at) for node, at in zip(self.inputs, starts, strict=True)]
        if self.transparent:
            return inputs[0]
        return [self.operator.adapt(state, self.describe()[1], changed=bool(inputs)), *inputs]

    def open_at(self, ctx: RunContext, origin: StartPosition) -> Chunks:
        ctx = self.context(ctx)
        return self._run(ctx, self.parts(origin.position)[0], self.upstreams(ctx, origin))

    def context(self, ctx: RunContext) -> RunContext:
        names = self.operator.journal_names(self, ctx.branch, ctx.summary_of)
        return replace(ctx, meter=ctx.meters.of(self), journal_names=names)

    def input_context(self, ctx: RunContext) -> RunContext:
        replayed = ctx.replayed or self.operator.kind.replays
        return replace(ctx, replayed=replayed, demand=self.operator.demand(ctx))

    def upstreams(self, ctx: RunContext, origin: StartPosition) -> list[Upstream]:
        """Its inputs, each ready to open at its part of `origin`."""
        inner, starts = self.input_context(ctx), self.parts(origin.position)[1:]
        inputs = [
            Upstream(node, inner, at, self, origin) for node, at in zip(self.inputs, starts, strict=True)
        ]
        for upstream, name in zip(inputs, self.operator.branches, strict=False):
            upstream.ctx = replace(inner, branch=(*ctx.branch, name))
        if not self.transparent and (checks := self._additions(origin.position, list)):
            inputs[0].expect(*checks[0])
        if edits := self.recorded(origin.position, "edits"):
            inputs[0].edits = edits
        origin.transparent, origin.inputs = self.transparent, [upstream.origin for upstream in inputs]
        return inputs

    @property
    def transparent(self) -> bool:
        return self.operator.kind is Kind.TRANSPARENT

    def parts(self, position: Position) -> list[Json]:
        """The state of a position, and then the position of each input."""
        size = 1 + len(self.inputs)
        return [None, position] if self.transparent else position[:size] if position else [None] * size

    def witness(self, position: Position) -> list[Json]:
        """What a position says of the items that were passed on. See `Operator.witness`."""
        if not position:
            return []
        state, *inputs = self.parts(position)
        own = [] if self.transparent else [self.operator.witness(state), *self._additions(position, list)]
        earlier = (part for node, at in zip(self.inputs, inputs, strict=True) for part in node.witness(at))
        return [*earlier, *filter(None, own)]

    def _additions(self, position: Position, kind: type) -> list[Json]:
        return [each for each in (position or [])[1 + len(self.inputs) :] if isinstance(each, kind)]

    def recorded(self, position: Position, name: str) -> Json:
        """What a stage that replays has added to its position under a name, or None."""
        added = [] if self.transparent else self._additions(position, dict)
        return added[0].get(name) if added else None

    @property
    def mixtures(self) -> list[Node]:
        """The nodes that keep `Operator.counts`, each after its inputs."""
        return [*self._earlier_mixtures, self] if self.operator.name == "mix" else self._earlier_mixtures

    @cached_property
    def _earlier_mixtures(self) -> list[Node]:
        """Without itself, as a cycle would keep users' functions alive."""
        return [mixture for node in self.inputs for mixture in node.mixtures]

    def rounds(self, position: Position) -> list[Round]:
        """For each of its `listers`, the furthest round that a position relies on, from this stage up.

        Where it relies on an input's end, or does not say how far, the input's own rounds are left out.
        """
        stage, (state, *starts) = self.operator, self.parts(position)
        found: list[Round] = [()] if isinstance(stage, Lister) else []
        for number, (node, start) in enumerate(zip(self.inputs, starts, strict=True)):
            rounds = node.rounds(start)
            if stage.has_passed(state, number):
                rounds = [()] * len(rounds)
            if (own := stage.round_of(state, number)) is not None:
                rounds = [(own, *round) for round in rounds]
            found += rounds
        if self.transparent or not position:
            return found
        if (ahead := stage.rounds_ahead(state, self.recorded(position, "rounds"))) is None:
            return [()] * len(found)
        return furthest(found, ahead) if ahead else found

    @cached_property
    def repeats_files(self) -> bool:
        """Whether added files could join its output in a later round."""
        return any(node.operator.kind is Kind.REPEATING and node.listers() for node in self.nodes())

    async def _run(self, ctx: RunContext, state: Json, inputs: list[Upstream]) -> Chunks:
        operator, quota, left = self.operator, ctx.quota, ctx.demand.limit
        try:
            async with AsyncExitStack() as stack:
                for upstream in inputs:
                    stack.push_async_callback(upstream.aclose)
                chunks = await stack.enter_async_context(aclosing(operator.run(ctx, state, *inputs)))
                while left != 0:
                    if quota:
                        await quota.allows(quota.given + 1)
                    start, chunk = perf_counter(), await anext(chunks, None)
                    ctx.meters.made(self, ctx.lane, start, len(chunk.items) if chunk else 0)
                    if not chunk:
                        return
                    if ctx.origins and chunk.origins is None:  # An operator that does not tell.
                        chunk = Chunk(chunk.items, chunk.after, [()] * len(chunk.items))
                    if left is not None:
                        if len(chunk.items) > left:
                            chunk = Chunk(
                                chunk.items[:left], chunk.after, chunk.origins and chunk.origins[:left]
                            )
                        left -= len(chunk.items)
                    if quota:
                        quota.given += len(chunk.items)
                    yield chunk
        except Exception as error:
            blame(error, repr(operator))
            raise

    def describe(self, replayed: bool = False) -> Json:
        """The fingerprint: `[name, arguments, *inputs]`, the same shape as a position."""
        inputs = [node.describe(replayed or self.operator.kind.replays) for node in self.inputs]
        if self.transparent:
            return inputs[0]
        arguments = self.operator.describe(replayed)
        if isinstance(self.operator, Lister):
            arguments["listed"] = True
        if self.operator.branches:
            arguments["branches"] = list(self.operator.branches)
        return [self.operator.name, arguments, *inputs]

    def length(self, ctx: RunContext) -> int | None:
        return self.operator.length(ctx, *self.inputs)

    @property
    def endless(self) -> bool:
        return self.operator.endless([node.endless for node in self.inputs])

    @cached_property
    def live(self) -> bool:
        """Whether any of its sources is."""
        return self.operator.is_live or any(node.live for node in self.inputs)

    @property
    def only_live(self) -> bool:
        return all(source.is_live for source in self.sources())

    def pace(self, prefetch: int) -> Pace:
        return Pace.ON_DEMAND if not prefetch else Pace.BOUNDED if self.live else Pace.FREE

    @property
    def dealt(self) -> bool:
        return self.operator.dealt([node.dealt for node in self.inputs])

    @property
    def draws(self) -> int:
        """The number of random operators so far, which gives the next one a stream of its own."""
        return sum(operator.random for operator in self.operators())

    def share(self, memory: int) -> int:
        """Each stage's part of a lane's read-ahead."""
        return memory // max(1, sum(isinstance(each, Downloader) for each in self.operators()))

    def sources(self) -> list[Operator]:
        return [node.operator for node in self.nodes() if not node.inputs]

    def contents(self) -> list[str | None]:
        return [source.content() for source in self.sources()]

    @cached_property
    def first_contents(self) -> list[str | None]:
        """`contents`, read only once."""
        return self.contents()

    def listers(self) -> list[Lister]:
        return [operator for operator in self.operators() if isinstance(operator, Lister)]

    def nodes(self) -> Iterator[Node]:
        """Every node, each after its inputs."""
        for node in self.inputs:
            yield from node.nodes()
        yield self

    def operators(self) -> Iterator[Operator]:
        return (node.operator for node in self.nodes())

    def __repr__(self) -> str:
        return display.code(self.operator, [repr(node) for node in self.inputs])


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


async def _one_by_one(chunks: Chunks, quota: Quota, pace: Pace) -> Chunks:
    """Each read of a lane asks for one more output. A reader that reads ahead by itself gets no more."""
    count = 0
    async with aclosing(chunks):
        quota.ask(1)
        async for chunk in chunks:
            size = 1 if pace is Pace.BOUNDED else len(chunk.items)
            for start in range(0, len(chunk.items), size):
                some, count = slice(start, start + size), count + size
                after = partial(shifted, chunk.after, start)
                yield Chunk(chunk.items[some], after, chunk.origins and chunk.origins[some])
                quota.ask(min(count + 1, quota.cap))
            del chunk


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

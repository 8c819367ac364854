"""Runs a tree of operators as one lane, and does the bookkeeping that they all need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter

from asyncdata.errors import blame
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import (
    Chunk,
    Chunks,
    Json,
    Position,
    StartPosition,
    shifted,
)
from asyncdata.pipeline.context import Pace, RunContext
from asyncdata.pipeline.growth import Round, furthest
from asyncdata.pipeline.operator import Downloader, Kind, Lister, Operator
from asyncdata.pipeline.upstream import Upstream
from asyncdata.runtime.quota import Quota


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
        recurs = ctx.recurs and not self.operator.keeps_input
        return replace(ctx, replayed=replayed, recurs=recurs, demand=self.operator.demand(ctx))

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

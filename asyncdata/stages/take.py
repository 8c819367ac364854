"""`take`, `skip` and `enumerate`, which number the items of the whole job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from asyncdata import checks
from asyncdata.errors import StateError, warn
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Downloader, Kind, Operator, Part, operator
from asyncdata.pipeline.pipeline import Keeping, Pipeline, Stage
from asyncdata.pipeline.supply import FirstLanes, Supply
from asyncdata.pipeline.upstream import Upstream, at
from asyncdata.sources.stream import Stream
from asyncdata.stages.map import Filter

T = TypeVar("T")

_ENDLESS = 1 << 62


def take(n: int | None = None, *, every: int = 1, shuffled: bool = False) -> Keeping:
    """Keep the first `n` items of the whole job, or of every `every`-th item. None keeps them all.

    After an order that changes with the epoch, `every` needs `shuffled=True`, as `skip` does.
    """
    n = None if n is None else checks.whole("take's n", n, least=0)
    return Keeping(Take(n, checks.whole("take's every", every), bool(shuffled)))


def skip(n: int, *, shuffled: bool = False) -> Keeping:
    """Leave out the first `n` items of the whole job. They are still read.

    After an order that changes with the epoch it holds nothing out, and is refused. `shuffled=True` says
    that leaving out other items in each epoch is meant.
    """
    return Keeping(SkipFirst(checks.whole("skip's n", n, least=0), bool(shuffled)))


def shuffles(stage: Operator) -> bool:
    """Whether it puts items in other places in each epoch. A random crop only changes the items."""
    if isinstance(stage, Stream):
        return stage.is_shuffled
    return stage.random and (isinstance(stage, Filter) or not isinstance(stage, Mapper))


def _refuse_shuffled(stage: Operator, source: Node) -> None:
    if earlier := next(filter(shuffles, source.operators()), None):
        raise ValueError(
            f"{stage!r} follows {earlier!r}, whose order changes with the epoch, so later epochs would give "
            "the items that it leaves out in the first. To hold data out, use split(weights, key=...), or "
            f"shuffle afterwards. If this is meant, pass shuffled=True to {stage.name}, which also loads "
            "the states that were saved without it."
        )


@operator
class _Slice(Operator):
    """Its state is `[inputs read, whether the input is split]`."""

    kind = Kind.BUFFERING

    @property
    def chooses(self) -> bool:
        return False

    @property
    def rereads(self) -> bool:
        return False

    @property
    def numbers(self) -> range:
        """The items of the unsplit input that are kept."""
        raise NotImplementedError

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        wanted = self.numbers[ctx.lane :: ctx.lanes]
        split = ctx.lanes == 1 or (self.numbers.step == 1 and source.node.dealt)
        if state and state[1] != split:
            raise StateError("The state was saved with another on_error in a stage before this one.")
        if split:  # All that this lane wants lies in one lane of the input.
            first, lane = divmod(wanted.start, ctx.lanes)
            source.ctx = replace(source.ctx, lane=lane)
            wanted = range(first, first + len(wanted) * self.numbers.step, self.numbers.step)
        else:
            _open_unsplit(self, source)
        source.count_from(state[0] if state else 0)
        if wanted := wanted[_below(wanted, source.count) :][: ctx.demand.limit]:
            limit = wanted[-1] + 1 - source.count
            source.ctx = replace(source.ctx, demand=Demand(limit=limit))
            if source.quota:
                source.quota.cap = limit
                source.needed = lambda missing: wanted[:missing][-1] + 1 - source.count
        while wanted := wanted[_below(wanted, source.count) :]:
            if (items := await anext(source, None)) is None:
                return
            before = source.count - len(items)
            if now := wanted[: _below(wanted, source.count)]:
                counts = range(now.start + 1, now.stop + 1, now.step)
                kept = items[now.start - before : now[-1] + 1 - before : now.step]
                locate = at(counts, [[count, split] for count in counts])
                yield source.output(kept, locate, origins=source.origins and source.origins.at(now))
            source.forget(source.count)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {name: value for name, value in display.arguments(self).items() if name != "shuffled"}

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return state

    def length(self, ctx: RunContext, source: Node) -> int | None:
        wanted = self.numbers[ctx.lane :: ctx.lanes]
        if source.endless:
            return None if self.endless([True]) else len(wanted)
        total = source.length(_unsplit(ctx))
        return None if total is None else _below(wanted, total)

    async def supply(self, ctx: RunContext, source: Node) -> Supply:
        await super().supply(ctx, source)  # Its lanes are not this stage's.
        total = source.length(_unsplit(ctx))
        return FirstLanes(len(self.numbers[: ctx.lanes]) if total is None else _below(self.numbers, total))

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return True


@operator
class Take(_Slice):
    name = "take"
    n: int | None
    every: int = 1
    shuffled: bool = False

    def check(self, source: Node) -> None:
        if self.every > 1 and not self.shuffled:
            _refuse_shuffled(self, source)

    @property
    def numbers(self) -> range:
        return range(0, _ENDLESS, self.every)[: self.n]

    def endless(self, inputs: Sequence[bool]) -> bool:
        return self.n is None and inputs[0]


@operator
class SkipFirst(_Slice):
    name = "skip"
    n: int
    shuffled: bool = False

    def check(self, source: Node) -> None:
        if self.n and not self.shuffled:
            _refuse_shuffled(self, source)

    @property
    def numbers(self) -> range:
        return range(self.n, _ENDLESS)


@operator
class Deal(Part, _Slice):
    """Keeps everything, so that lane l has every L-th item of the whole stream."""

    name = "deal"

    @property
    def numbers(self) -> range:
        return range(_ENDLESS)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {}


def _below(numbers: range, limit: int) -> int:
    """How many of `numbers` are below `limit`."""
    return len(range(numbers.start, min(numbers.stop, limit), numbers.step))


def _unsplit(ctx: RunContext) -> RunContext:
    return replace(ctx, lane=0, lanes=1, shared=ctx.shared or ctx.lanes > 1)


def _open_unsplit(stage: _Slice, source: Upstream) -> None:
    lanes = source.ctx.lanes
    costly = [
        each
        for each in source.node.operators()
        if isinstance(each, Mapper | Downloader) and not isinstance(each, Part)
    ]
    if lanes > 1 and costly:
        warn(
            f"{stage!r} counts over the whole job, so each of the {lanes} lanes repeats the work of "
            f"{costly[-1]!r}. Where you can, put it earlier in the pipeline."
        )
    # The lane that keeps the last item reads furthest, so it meets every skip.
    furthest = 0 if stage.endless([True]) else len(stage.numbers) - 1
    replica = source.ctx.replica or (source.ctx.lane - furthest) % lanes
    source.ctx = replace(_unsplit(source.ctx), replica=replica)


class Numbering(Stage[Any, tuple[int, Any]]):
    """A stage that gives its input's items with numbers. It exists for type checkers."""

    def __call__(self, source: Pipeline[T], /) -> Pipeline[tuple[int, T]]:
        return super().__call__(source)


def enumerate() -> Numbering:
    """Give `(n, item)`. The numbers are unique over the job in each epoch, and consecutive with one lane."""
    return Numbering(Enumerate())


@operator
class Enumerate(Operator):
    name = "enumerate"
    kind = Kind.ONE_TO_ONE

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        source.count_from(state or 0)
        async for items in source:
            counts = range(source.count - len(items) + 1, source.count + 1)
            numbers = range((counts[0] - 1) * ctx.lanes + ctx.lane, source.count * ctx.lanes, ctx.lanes)
            yield source.output(list(zip(numbers, items, strict=True)), at(counts, counts))

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return state

    def demand(self, ctx: RunContext) -> Demand:
        return ctx.demand

"""Counted pipelines, whose items can be found by arithmetic, without making the ones before.

Each class here is a stage as opened at a position. It gives the items and positions that the stage's `run`
would, except that a skip leaves a gap.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np

from asyncdata.errors import Error
from asyncdata.loader.work import Call, InputCount, Work, is_work, makes_calls
from asyncdata.order.clocks import ENDLESS, Clocks
from asyncdata.order.phases import Phase, awaited, end_of, index_at
from asyncdata.order.randomness import Ints, permute
from asyncdata.pipeline.chunks import Json, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.counts import counting_on, counts_at, extended, later_stages
from asyncdata.pipeline.growth import steady_from
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import Batcher
from asyncdata.pipeline.skip import skips
from asyncdata.sources import tables
from asyncdata.sources.files import Files
from asyncdata.sources.items import Items, copied_rows, origins_of
from asyncdata.stages.concat_zip import Concat
from asyncdata.stages.mix import Mix
from asyncdata.stages.repeat import Repeat, in_round
from asyncdata.stages.take import SkipFirst, Take
from asyncdata.stages.token_counts import tokens_of_each
from asyncdata.storage import public_url

_KEPT_ROUNDS = 4


class Counted(ABC):
    length: int
    """The items that are left, or `ENDLESS`."""

    @abstractmethod
    def position(self, count: int) -> Position:
        """After so many more items."""

    @abstractmethod
    async def work(self, counts: Ints) -> Work:
        """What makes the items that come after these rising counts."""


def is_counted(node: Node) -> bool:
    return all(_kind_of(each) and not _needs_its_input(each) for each in node.nodes())


def _needs_its_input(node: Node) -> bool:
    """A stage that holds items out must count those that were not skipped, as it does in any other loader."""
    stage = node.operator
    holds_out = isinstance(stage, SkipFirst) or (isinstance(stage, Take) and stage.every > 1)
    return isinstance(stage, Batcher) or (holds_out and any(map(skips, node.operators())))


def has_counted_batches(node: Node) -> bool:
    """Whether its positions are known by arithmetic even where a skip moves the later items up."""
    return all(map(_kind_of, node.nodes())) and not any(map(skips, node.operators()))


def is_steady(node: Node) -> bool:
    """Whether a counted pipeline is equally long in all epochs and rounds."""
    return not any(
        (isinstance(stage, Mix) and stage.weighted and stage.until != "forever" and not stage.gives_each_once)
        or (isinstance(stage, Items) and stage.sampler and stage.random)
        for stage in node.operators()
    )


def _counts_steadily(node: Node) -> bool:
    """Whether each source of a steady pipeline's mixtures also gives equally much in all rounds."""
    return not any(
        isinstance(later.operator, Take | SkipFirst | Mix) or getattr(later.operator, "drop_last", False)
        for mixture in node.mixtures
        if mixture.operator.random
        for later in later_stages(node, mixture)
    )


def counted(node: Node, ctx: RunContext, position: Position) -> Counted:
    kind = _kind_of(node)
    assert kind
    return kind(node, node.context(ctx), *node.parts(position))


def _kind_of(node: Node) -> Callable[..., Counted] | None:
    stage = node.operator
    if is_work(stage):
        return _Mapped
    if isinstance(stage, Batcher):
        return _Batched
    return None if isinstance(stage, Mix) and stage.size else _KINDS.get(type(stage))


async def _by_part(numbers: Ints, work: Callable[[int, Ints], Awaitable[Work]]) -> Work:
    """The work for rows that each belong to a numbered part. `work` takes a part's number and rows."""
    parts = [(int(number), np.flatnonzero(numbers == number)) for number in np.unique(numbers)]
    return Work.joined([(rows.tolist(), await work(number, rows)) for number, rows in parts])


def _total(lengths: Iterable[int]) -> int:
    return min(ENDLESS, sum(lengths))


class _Dealt(Counted):
    def __init__(self, node: Node, ctx: RunContext, given: int | None) -> None:
        self._stage: Any = node.operator
        self._ctx, self._given = ctx, given or 0
        self._size = node.length(replace(ctx, lane=0, lanes=1)) or 0
        self.length = len(range(ctx.lane, self._size, ctx.lanes)) - self._given

    def position(self, count: int) -> Position:
        return [self._given + count]

    async def work(self, counts: Ints) -> Work:
        ctx, stage = self._ctx, self._stage
        places = (counts + self._given) * ctx.lanes + ctx.lane
        if stage.shuffle:
            places = permute(ctx.key("order"), self._size, places)
        ctx.meter.items += len(places)
        return await self._at(places.tolist())

    @abstractmethod
    async def _at(self, places: list[int]) -> Work: ...


class _InMemory(_Dealt):
    _pick: Any = None

    async def _at(self, places: list[int]) -> Work:
        ctx, data = self._ctx, self._stage.data
        self._pick = self._pick or (await self._stage.picker(ctx))[0]
        indexes = list(self._pick(places))
        origins = await ctx.resources.threads.run(origins_of, data, indexes) if ctx.origins else None
        read = tables.reader(data)  # A dataset's lookups are a stage of the work.
        return Work(indexes, origins, load=read and partial(copied_rows, read, data))


class _Listed(_Dealt):
    async def _at(self, places: list[int]) -> Work:
        found = self._stage.listing(self._ctx).take(places)
        origins: list[Origin] = [((public_url(file.url), 0),) for file in found] if self._ctx.origins else []
        return Work(self._stage.hand_out(found), origins or None)


class _Mapped(Counted):
    def __init__(self, node: Node, ctx: RunContext, state: Json, position: Position) -> None:
        self._node, self._ctx = node, ctx
        self._input = counted(node.inputs[0], ctx, position)
        while node.transparent:  # A dataset's lookups have the count of their source.
            [node] = node.inputs
            state, position = (*node.parts(position), None)[:2]
        self._count = InputCount.of(state if makes_calls(self._node) else None)
        self.length = self._input.length

    def position(self, count: int) -> Position:
        position = self._input.position(count)
        return position if self._node.transparent else [self._count.state(count), position]

    async def work(self, counts: Ints) -> Work:
        work, ctx = await self._input.work(counts), self._ctx
        if makes_calls(self._node):
            counters = self._count.counters(counts.tolist(), ctx.lane, ctx.lanes)
            work.calls.append(Call(self._node, ctx, counters))
        return work


class _Batched(Counted):
    def __init__(self, node: Node, ctx: RunContext, state: Json, position: Position) -> None:
        assert isinstance(node.operator, Batcher)
        self._stage = node.operator
        self._input = counted(node.inputs[0], ctx, position)
        left, size = self._input.length, self._stage.size
        self.length = left if left == ENDLESS else left // size if self._stage.drop_last else -(-left // size)

    def position(self, count: int) -> Position:
        return [None, self._input.position(min(count * self._stage.size, self._input.length))]

    async def work(self, counts: Ints) -> Work:
        raise NotImplementedError("`is_counted` leaves these out.")


class _Sliced(Counted):
    def __init__(self, node: Node, ctx: RunContext, state: Json, position: Position) -> None:
        stage: Any = node.operator
        wanted, step = stage.numbers[ctx.lane :: ctx.lanes], stage.numbers.step
        self._read: int = state[0] if state else 0
        self._split: bool = state[1] if state else ctx.lanes == 1 or (step == 1 and node.inputs[0].dealt)
        if self._split:
            first, lane = divmod(wanted.start, ctx.lanes)
            ctx, wanted = replace(ctx, lane=lane), range(first, first + len(wanted) * step, step)
        else:
            ctx = replace(ctx, lane=0, lanes=1)
        self._input = counted(node.inputs[0], ctx, position)
        start, stop = (bisect_left(wanted, self._read + count) for count in (0, self._input.length))
        self._wanted = wanted[start:stop]
        self.length = ENDLESS if node.endless else len(self._wanted)

    def position(self, count: int) -> Position:
        read = self._wanted[count - 1] + 1 if count else self._read
        return [[read, self._split], self._input.position(read - self._read)]

    async def work(self, counts: Ints) -> Work:
        return await self._input.work(self._wanted.start - self._read + counts * self._wanted.step)


class _Chained(Counted):
    def __init__(self, node: Node, ctx: RunContext, state: Json, *positions: Position) -> None:
        self._first: int = state or 0
        self._inputs = [
            counted(each, replace(ctx, branch=(*ctx.branch, name)), position)
            for each, name, position in zip(node.inputs, node.operator.branches, positions, strict=True)
        ][self._first :]
        self._later = positions[self._first :]
        self._passed = [*positions[: self._first]]
        """What is kept of each input once it is passed."""
        for each, opened in zip(node.inputs[self._first : -1], self._inputs, strict=False):
            ends = each.mixtures and opened.length < ENDLESS
            self._passed.append(counting_on(each, opened.position(opened.length)) if ends else None)
        self._starts = [0, *accumulate(each.length for each in self._inputs[:-1])]
        self.length = _total(each.length for each in self._inputs)

    def position(self, count: int) -> Position:
        at = max(0, bisect_left(self._starts, count) - 1)
        position = self._inputs[at].position(count - self._starts[at])
        return [self._first + at, *self._passed[: self._first + at], position, *self._later[at + 1 :]]

    async def work(self, counts: Ints) -> Work:
        parts = np.searchsorted(self._starts, counts, side="right") - 1
        return await _by_part(parts, lambda at, rows: self._inputs[at].work(counts[rows] - self._starts[at]))


class _Repeated(Counted):
    """An input again and again, up to the round `stop`. Rounds are counted from the one that is open."""

    def __init__(
        self, source: Node, ctx: RunContext, state: Json, position: Position, stop: int | None
    ) -> None:
        self._source, self._ctx = source, ctx
        self._first: int = state[0] if isinstance(state, list) else state or 0
        self._opened = counted(source, in_round(ctx, self._first, ctx.lane), position)
        self._kept: dict[int, Counted] = {}
        # The lengths of steady rounds repeat, as lanes take the shares in turn.
        held = any(counts[3] for counts in counts_at(source, position))
        self._period = ctx.lanes if is_steady(source) and not held else ENDLESS
        self._openings = {0: position}
        """Where rounds open, from the first on: with what mixtures have counted before them."""
        self._counts_repeat = self._period < ENDLESS and _counts_steadily(source)
        self._lead = max(1, steady_from(ctx, source.listers()) - self._first)
        """The rounds before the first period: the open one, and those before added files have joined."""
        self._starts = [0, self._opened.length]
        self.first_length = self._opened.length
        self.length = ENDLESS if stop is None else self._start(max(0, stop - self._first))

    def position(self, count: int) -> Position:
        number = self._round_of(count - 1) if count else 0
        return [self._first + number, self._round(number).position(count - self._start(number))]

    async def work(self, counts: Ints) -> Work:
        parts, at = [], 0
        while at < len(counts):
            number = self._round_of(int(counts[at]))
            stop = int(np.searchsorted(counts, self._start(number + 1)))
            work = await self._round(number).work(counts[at:stop] - self._start(number))
            parts.append((list(range(at, stop)), work))
            at = stop
        return Work.joined(parts)

    def _round(self, number: int) -> Counted:
        if not number:
            return self._opened
        if (found := self._kept.get(number)) is None:
            ctx = in_round(self._ctx, self._first + number, self._ctx.lane)
            found = counted(self._source, ctx, self._opening(number) if self._source.mixtures else None)
            self._kept = dict([*self._kept.items(), (number, found)][-_KEPT_ROUNDS:])
        return found

    def _opening(self, number: int) -> Position:
        source, openings, lead = self._source, self._openings, self._lead
        cycles, rest = divmod(number - lead, self._period)
        if self._counts_repeat and number > lead + self._period:
            first, second = self._opening(lead), self._opening(lead + self._period)
            return extended(source, self._opening(lead + rest), first, second, cycles)
        for earlier in range(len(openings) - 1, number):  # Another thread would only add the same ones.
            round = self._round(earlier)
            last = round.position(round.length if round.length < ENDLESS else 0)
            openings[earlier + 1] = (
                counting_on(source, last) if round.length or not earlier else openings[earlier]
            )
        return openings[number]

    def _start(self, number: int) -> int:
        """The items before a round."""
        lead = self._lead
        cycles, rest = divmod(number - lead, self._period) if number >= lead else (0, number - lead)
        starts = self._starts
        if len(starts) <= (last := (self._period if cycles else rest) + lead):
            starts = list(starts)  # A new list, since a state may be taken from another thread.
            while len(starts) <= last:
                starts.append(_total([starts[-1], self._round(len(starts) - 1).length]))
            self._starts = starts
        cycle = starts[self._period + lead] - starts[lead] if cycles else 0
        return _total([starts[rest + lead], cycles * cycle])

    def _round_of(self, count: int) -> int:
        if count < self.first_length:
            return 0
        reach = 2
        while self._start(reach) <= count:
            if reach > self._ctx.lanes and self._start(reach) == self._start(reach - self._ctx.lanes):
                raise Error(f"There is nothing to repeat: {self._source!r} gives no items.")
            reach = 2 * reach if self._period < ENDLESS else max(reach + 1, len(self._starts) - 1)
        return bisect_right(range(reach), count, key=self._start) - 1


def _repeated(node: Node, ctx: RunContext, state: Json, position: Position) -> Counted:
    stage: Any = node.operator
    return _Repeated(node.inputs[0], ctx, state, position, stage.times)


class _Stretch(NamedTuple):
    """The part of a mixture that lies in one phase."""

    first: int
    """The items before it."""
    before: list[int]
    """How many of those each source has given."""
    since: int
    given: list[int]
    """Where the clocks begin."""
    clocks: Clocks


class _Mixed(Counted):
    def __init__(self, node: Node, ctx: RunContext, state: Json, *positions: Position) -> None:
        stage = node.operator
        assert isinstance(stage, Mix)
        self._stage, self._tokens = stage, [tokens_of_each(each) for each in node.inputs]
        self._entries, progress = stage.split(state)
        self._progress = progress._replace(lanes=ctx.lanes)
        self._inputs = [
            _Repeated(each, replace(ctx, branch=(*ctx.branch, name)), mine[3], position, None)
            for each, name, mine, position in zip(
                node.inputs, stage.names, self._entries, positions, strict=True
            )
        ]
        phases, self._stretches = stage.phases_with(progress.held), list[_Stretch]()
        first, before = 0, [0] * len(positions)
        while True:
            phase = phases[index := index_at(phases, (progress.amount + first) * ctx.lanes)]
            given = [0 if phase.start > progress.since else mine[0] for mine in self._entries]
            clocks, length = self._clocks(ctx, phase, awaited(phases, index), given, before)
            self._stretches.append(_Stretch(first, before, max(phase.start, progress.since), given, clocks))
            if length < (most := end_of(phases, index, ctx.lanes) - progress.amount - first):
                unread = (i for i in awaited(phases, index) if before[i] < self._inputs[i].first_length)
                stage.check_end(ctx, phase, [i for i in unread if not self._entries[i][2]])
                break
            first, before = first + int(most), list(map(add, before, clocks.counts(int(most))))
        self._firsts = [stretch.first for stretch in self._stretches]
        self.length = _total([first, length])

    def _clocks(
        self, ctx: RunContext, phase: Phase, needed: list[int], given: list[int], before: list[int]
    ) -> tuple[Clocks, int]:
        """Those of a phase, and how many items the mixture would have left if no other phase followed."""
        stage = self._stage
        rest = {  # Of the first pass, for the sources that have not reached its end.
            i: ENDLESS if source.first_length == ENDLESS else source.first_length - before[i]
            for i, source in enumerate(self._inputs)
            if not self._entries[i][2] and before[i] <= source.first_length
        }
        left = [ENDLESS if stage.repeats else rest.get(i, 0) for i in range(len(given))]
        clocks = Clocks(phase.weights if stage.weighted else None, stage.keys(ctx, phase), given, left)
        # With "exhausted", it ends at a source's turn without an item.
        ends = [(clocks.time(i, n), i) for i, n in rest.items() if phase.weights[i] and n < ENDLESS]
        if stage.until == "first_exhausted" and ends:
            return clocks, sum(clocks.before(*min(ends)))
        if stage.until == "all_exhausted" and len(ends) == sum(i in rest for i in needed):
            return clocks, sum(clocks.before(*max(ends))) if ends else 0
        return clocks, clocks.length

    def position(self, count: int) -> Position:
        stretch = self._stretches[max(0, bisect_left(self._firsts, count) - 1)]
        counts, progress = stretch.clocks.counts(count - stretch.first), self._progress
        entries, positions, sources = [], [], []
        for i, (source, (items, tokens, passes)) in enumerate(
            zip(self._inputs, progress.sources, strict=True)
        ):
            round, position = source.position(given := stretch.before[i] + counts[i])
            entries.append(
                [stretch.given[i] + counts[i], 1, self._entries[i][2] or given > source.first_length, round]
            )
            positions.append(position)
            sources.append([items + given, tokens + given * self._tokens[i], passes])
        if not count:  # The phase that is due begins only with its first item.
            entries = [[mine[0], *entry[1:]] for mine, entry in zip(self._entries, entries, strict=True)]
        since = stretch.since if count else progress.since
        progress = progress._replace(since=since, amount=progress.amount + count, sources=sources)
        return [[*entries, progress.saved()], *positions]

    async def work(self, counts: Ints) -> Work:
        parts = np.searchsorted(self._firsts, counts, side="right") - 1
        sources, numbers = np.empty_like(counts), np.empty_like(counts)
        for part in np.unique(parts).tolist():
            stretch, rows = self._stretches[part], parts == part
            sources[rows], within = stretch.clocks.at(counts[rows] - stretch.first)
            numbers[rows] = within + np.array(stretch.before)[sources[rows]]
        return await _by_part(sources, lambda at, rows: self._inputs[at].work(numbers[rows]))


_KINDS: dict[type, Callable[..., Counted]] = {
    Items: _InMemory,
    Files: _Listed,
    Take: _Sliced,
    SkipFirst: _Sliced,
    Concat: _Chained,
    Repeat: _repeated,
    Mix: _Mixed,
}

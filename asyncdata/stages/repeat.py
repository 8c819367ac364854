"""Reading an input again and again, in rounds."""

import asyncio
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from time import perf_counter

import numpy as np

from asyncdata import checks
from asyncdata.errors import Error
from asyncdata.order.randomness import Ints
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Mark, Position, StartPosition
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.counts import counting_on
from asyncdata.pipeline.growth import steady_from, steady_until
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Keeping
from asyncdata.pipeline.supply import Supply
from asyncdata.pipeline.upstream import Upstream
from asyncdata.runtime.sizing import MOST_ITEMS

_FIRST_LOOK, _MOST_LOOK = 32, 16384
"""How many rounds are looked at together, to find those that are not empty."""


def repeat(times: int | None = None) -> Keeping:
    """Run the earlier stages `times` times, or without end. Each round shuffles anew.

    Lanes take the shares in turn, so that an empty share holds none of them up.
    """
    return Keeping(Repeat(None if times is None else checks.whole("repeat's times", times, least=0)))


@operator
class Repeat(Operator):
    """Its state is the round."""

    name = "repeat"
    times: int | None = None

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        rounds = Rounds(source, state, self.times)
        source.amend(rounds.mark())
        while self.times is None or rounds.number < self.times:
            while chunk := await rounds.read():
                yield chunk
            if self.times is None and await rounds.all_empty():
                raise Error("There is nothing to repeat: the stages before it give no items.")
            await rounds.advance()

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"times": self.times}

    def round_of(self, state: Json, number: int) -> int:
        return last_round(state)

    def demand(self, ctx: RunContext) -> Demand:
        return ctx.demand if ctx.dry and ctx.demand.kept == () else Demand()  # No round is wanted.

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return state[0] if changed and isinstance(state, list) else state

    @property
    def kind(self) -> Kind:
        return Kind.COMBINING if self.times == 1 else Kind.REPEATING

    def length(self, ctx: RunContext, source: Node) -> int | None:
        if self.times is None:
            return None
        if self.times and source.length(in_round(ctx, 0, ctx.lane)) is None:
            return None  # Without a listing.
        total, steady = 0, steady_from(ctx, source.listers())
        for number in range(min(self.times, steady + ctx.lanes)):
            if (length := source.length(in_round(ctx, number, ctx.lane))) is None:
                return None
            total += length * (1 if number < steady else len(range(number, self.times, ctx.lanes)))
        return total

    async def supply(self, ctx: RunContext, source: Node) -> None:
        await super().supply(in_round(ctx, 0, ctx.lane), source)  # Its input's rounds are other ones.

    def endless(self, inputs: Sequence[bool]) -> bool:
        return self.times is None or (self.times > 0 and inputs[0])


@dataclass(slots=True)
class _Round:
    """Rounds link forwards, so those before every live position are freed."""

    number: int
    later: list[Position]
    """Where the following rounds are to open, as far as a loaded state says."""
    next: "tuple[StartPosition, _Round] | None" = None

    def state(self) -> Json:
        """The number, with runs of the starts of later rounds if a replay needs them for their skips."""
        runs: list[tuple[int, Position]] = []
        last = self
        while last.next:
            origin, following = last.next
            if empty := following.number - last.number - 1:
                runs.append((empty, None))
            runs.append((1, origin()))
            last = following
        runs += [(1, start) for start in last.later]
        if not any(start for _, start in runs):
            return self.number
        return [self.number, [[sum(n for n, _ in run), start] for start, run in groupby(runs, itemgetter(1))]]


class _Upcoming:
    """Finds a lane's next rounds that may have items."""

    def __init__(self, node: Node, ctx: RunContext, stop: float) -> None:
        self._node, self._ctx, self._stop = node, ctx, stop
        self.supply: Supply | None = None
        self._until: float = 0
        """The supply holds before this round."""
        self._seen, self._look = 0, _FIRST_LOOK
        self._occupied: Ints = np.arange(0)
        """Of the rounds before `_seen`."""

    async def starting(self, number: int) -> Ints:
        """At least one round, and all that may have items from `number` up to the last of them."""
        ctx, node = self._ctx, self._node
        if self._until <= number < self._stop and ctx.lanes > 1 and not node.live:
            self.supply = await node.operator.supply(in_round(ctx, number, ctx.lane), *node.inputs)
            self._until = min(self._stop, steady_until(ctx, node.listers(), number))
        self._occupied = self._occupied[self._occupied.searchsorted(number) :]
        self._seen = max(self._seen, number)
        end = min(self._until, number + ctx.lanes)  # By then, the source may be empty for all.
        while self.supply and not len(self._occupied) and self._seen < end:
            rounds = np.arange(self._seen, int(min(self._until, self._seen + self._look)))
            self._occupied = rounds[self.supply.occupied(ctx, rounds, (ctx.lane + rounds) % ctx.lanes)]
            self._seen += len(rounds)
            self._look = min(2 * self._look, _MOST_LOOK)
            await asyncio.sleep(0)
        return self._occupied if len(self._occupied) else np.array([self._seen])

    async def whole(self, number: int) -> tuple[Chunk, int] | None:
        """Some rounds from `number` and the last one's number, if a source can give them unopened."""
        ctx, rounds = self._ctx, self._occupied[:MOST_ITEMS]
        if not (self.supply and len(rounds) and rounds[0] == number) or ctx.quota:
            return None
        if not (found := await self.supply.whole_rounds(ctx, rounds, (ctx.lane + rounds) % ctx.lanes)):
            return None
        numbers = rounds[: len(found.ends)].tolist()
        after = partial(_position_in_rounds, numbers, found.ends, found.after)
        return Chunk(found.items, after, found.origins or None), numbers[-1]


class Rounds:
    """Reads one round of `source` after another. Positions are `[state, the input's position]`.

    In round r, lane l takes the share of lane l + r, so that an empty share holds no lane up. Where the
    input has a `Supply`, empty rounds are passed over, and a chunk may hold many short ones.
    """

    def __init__(self, source: Upstream, state: Json, stop: int | None = None) -> None:
        number, runs = state if isinstance(state, list) else (state or 0, [])
        self._source, self._ctx = source, source.ctx
        self._round = _Round(number, _starts(runs))
        self._empty = 0 if state is None else -1  # The rest of a round may be empty although it was not.
        self._upcoming = _Upcoming(source.node, self._ctx, math.inf if stop is None else stop)
        self._whole: list[Chunk] | None = None
        """What is left to give, if the input has not been opened for this round."""
        self._last: Mark | None = source.origin if source.node.mixtures else None
        """The input's latest position, from which its mixtures count on in the next round."""
        source.ctx = in_round(self._ctx, number, self._ctx.lane)

    @property
    def number(self) -> int:
        return self._round.number

    def mark(self) -> Callable[[], Json]:
        """The state of positions in this round, for later."""
        return self._round.state

    def start(self) -> After:
        """Like a chunk's `after`, for the position at which this round opens. Ask before reading."""
        round, origin = self._round, self._source.origin
        return lambda _: [round.state(), origin()]

    async def read(self) -> Chunk | None:
        """The next chunk of this round."""
        if self._whole is not None:
            self._empty = -1 if self._whole else 0
            return self._whole.pop() if self._whole else None
        if not (chunk := await self._source.read()):
            self._empty += 1
            return None
        self._empty = -1
        self._last = self._last and partial(chunk.after, len(chunk.items))
        return Chunk(chunk.items, partial(_position, self._round, chunk.after), chunk.origins)

    async def advance(self, run_ahead: bool = False) -> None:
        """Go to the next round that may have items."""
        began = perf_counter()
        number = int((await self._upcoming.starting(self.number + 1))[0])
        self._empty += (empty := number - self.number - 1)
        start, *later = self._round.later[empty:] or [None]
        if self._last:
            start = counting_on(self._source.node, self._last(), start)
        await self._source.rewind(start)
        self._last = self._last and self._source.origin
        whole = None if start or later else await self._upcoming.whole(number)
        self._whole = None
        if whole:
            chunk, number = whole
            self._whole = [chunk]
            self._ctx.meters.made(self._source.node, self._ctx.lane, began, len(chunk.items))
        self._ctx.meter.waiting += perf_counter() - began
        following = _Round(number, later)
        if self._ctx.replayed:
            self._round.next = self._source.origin, following
        self._round = following
        self._source.ctx = in_round(self._ctx, self.number, self._ctx.lane)
        if run_ahead and not whole:
            self._source.run_ahead(1)

    async def all_empty(self) -> bool:
        """Whether more rounds are pointless, because no lane has any items."""
        ctx = self._ctx
        if self._empty < ctx.lanes:
            return False
        self._empty = 0
        # Shuffling can lead a lane past the data by chance, so look at one whole round.
        node = self._source.node
        return (
            ctx.lanes == 1 or node.live or not await _has_items(node, ctx, self.number, self._upcoming.supply)
        )


def last_round(state: Json) -> int:
    """The last one that a state of `Rounds` names. A replay must find a later one's skips in their places."""
    number, runs = state if isinstance(state, list) else (state or 0, [])
    return int(number + max((n for n, start in enumerate(_starts(runs), 1) if start), default=0))


def later_starts(state: Json) -> list[Position]:
    """The positions at which a state of `Rounds` has the following rounds open."""
    return [start for _, start in state[1]] if isinstance(state, list) else []


def _starts(runs: Json) -> list[Position]:
    return [start for count, start in runs for _ in range(count)]


def in_round(ctx: RunContext, number: int, lane: int) -> RunContext:
    return replace(ctx, rounds=(*ctx.rounds, number), lane=(lane + number) % ctx.lanes)


async def _has_items(node: Node, ctx: RunContext, number: int, supply: Supply | None) -> bool:
    lanes = np.arange(ctx.lanes)
    if supply:
        lanes = lanes[supply.occupied(ctx, np.full(ctx.lanes, number), (lanes + number) % ctx.lanes)]
    for lane in lanes.tolist():
        async with aclosing(node.open(in_round(ctx, number, lane))) as chunks:
            if await anext(chunks, None):
                return True
    return False


def _position_in_rounds(
    numbers: list[int], ends: list[int], after: Callable[[int, int], Position], k: int
) -> Position:
    at = bisect_left(ends, k)
    return [numbers[at], after(k, k - (ends[at - 1] if at else 0))]


def _position(round: _Round, after: After, k: int) -> Position:
    return [round.state(), after(k)]

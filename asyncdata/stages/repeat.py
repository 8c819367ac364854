"""Reading an input again and again, in rounds."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from asyncdata import checks
from asyncdata.errors import Error
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Position, StartPosition
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.growth import steady_from
from asyncdata.pipeline.node import Node, Upstream
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Keeping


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
        rounds = Rounds(source, state)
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
        starts, last = [], self
        while last.next:
            origin, last = last.next
            starts.append(origin())
        starts += last.later
        if not any(starts):
            return self.number
        return [self.number, [[len(list(run)), start] for start, run in groupby(starts)]]


class Rounds:
    """Reads one round of `source` after another. Positions are `[state, the input's position]`.

    In round r, lane l takes the share of lane l + r, so that an empty share holds no lane up.
    """

    def __init__(self, source: Upstream, state: Json) -> None:
        number, runs = state if isinstance(state, list) else (state or 0, [])
        self._source, self._ctx = source, source.ctx
        self._round = _Round(number, _starts(runs))
        self._empty = 0 if state is None else -1  # The rest of a round may be empty although it was not.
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
        if not (chunk := await self._source.read()):
            self._empty += 1
            return None
        self._empty = -1
        return Chunk(chunk.items, partial(_position, self._round, chunk.after), chunk.origins)

    async def advance(self) -> None:
        start, *later = self._round.later or [None]
        await self._source.rewind(start)
        following = _Round(self.number + 1, later)
        if self._ctx.replayed:
            self._round.next = self._source.origin, following
        self._round = following
        self._source.ctx = in_round(self._ctx, self.number, self._ctx.lane)

    async def all_empty(self) -> bool:
        """Whether more rounds are pointless, because no lane has any items."""
        ctx = self._ctx
        if self._empty < ctx.lanes:
            return False
        self._empty = 0
        # Shuffling can lead a lane past the data by chance, so look at one whole round.
        node = self._source.node
        return ctx.lanes == 1 or node.live or not await _has_items(node, ctx, self.number)


def last_round(state: Json) -> int:
    """The last one that a state of `Rounds` names. A replay must find a later one's skips in their places."""
    number, runs = state if isinstance(state, list) else (state or 0, [])
    return int(number + max((n for n, start in enumerate(_starts(runs), 1) if start), default=0))


def _starts(runs: Json) -> list[Position]:
    return [start for count, start in runs for _ in range(count)]


def in_round(ctx: RunContext, number: int, lane: int) -> RunContext:
    return replace(ctx, rounds=(*ctx.rounds, number), lane=(lane + number) % ctx.lanes)


async def _has_items(node: Node, ctx: RunContext, number: int) -> bool:
    for lane in range(ctx.lanes):
        async with aclosing(node.open(in_round(ctx, number, lane))) as chunks:
            if await anext(chunks, None):
                return True
    return False


def _position(round: _Round, after: After, k: int) -> Position:
    return [round.state(), after(k)]

"""Going round again."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import count

from asyncdata.core import checks
from asyncdata.core.chunk import After, Chunk, Chunks, Json, Position
from asyncdata.core.context import Scope
from asyncdata.core.errors import Error
from asyncdata.core.node import Inlet, Node
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Keeping


def repeat(times: int | None = None) -> Keeping:
    """Run the earlier stages `times` times, or without end. Each round shuffles anew.

    Lanes take the shares in turn, so that an empty share holds none of them up.
    """
    return Keeping(Repeat(None if times is None else checks.whole("repeat's times", times, least=0)))


@operator
class Repeat(Operator):
    """Its own part of a position is the round."""

    name = "repeat"
    times: int | None = None

    async def run(self, ctx: Scope, own: Json, source: Inlet) -> Chunks:
        empty = 0 if own is None else -1  # The rest of a round may be empty although the round was not.
        for number in count(own or 0) if self.times is None else range(own or 0, self.times):
            source.ctx = _round(ctx, number, ctx.lane)
            empty += 1
            while chunk := await source.read():
                empty = 0
                yield Chunk(chunk.items, partial(_position, number, chunk.after))
            await source.rewind()
            if self.times is None and empty >= ctx.lanes:
                # Shuffling can lead a lane past the data by chance, so look at one whole round.
                if ctx.lanes == 1 or not await _has_items(source.node, ctx, number):
                    raise Error("There is nothing to repeat: the stages before it give no items.")
                empty = 0

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"times": self.times}

    def length(self, ctx: Scope, source: Node) -> int | None:
        if self.times is None:
            return None
        total = 0
        for number in range(min(self.times, ctx.lanes)):
            if (length := source.length(_round(ctx, number, ctx.lane))) is None:
                return None
            total += length * len(range(number, self.times, ctx.lanes))
        return total

    def endless(self, inputs: Sequence[bool]) -> bool:
        return self.times is None or (self.times > 0 and inputs[0])


def _round(ctx: Scope, number: int, lane: int) -> Scope:
    return replace(ctx, rounds=(*ctx.rounds, number), lane=(lane + number) % ctx.lanes)


async def _has_items(node: Node, ctx: Scope, number: int) -> bool:
    for lane in range(ctx.lanes):
        async with aclosing(node.open(_round(ctx, number, lane))) as chunks:
            if await anext(chunks, None):
                return True
    return False


def _position(number: int, after: After, k: int) -> Position:
    return [number, after(k)]

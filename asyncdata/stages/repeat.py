"""Going round again."""

from collections.abc import Sequence

from asyncdata.core import checks
from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.errors import Error
from asyncdata.core.node import Inlet, Node
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Keeping
from asyncdata.core.rounds import Rounds, in_round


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
        rounds = Rounds(source, own)
        source.amend(rounds.mark())
        while self.times is None or rounds.number < self.times:
            while chunk := await rounds.read():
                yield chunk
            if self.times is None and await rounds.barren():
                raise Error("There is nothing to repeat: the stages before it give no items.")
            await rounds.advance()

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"times": self.times}

    def carry(self, own: Json, before: Json, changed: bool) -> Json:
        return own[0] if changed and isinstance(own, list) else own

    @property
    def repeats(self) -> bool:
        return self.times != 1

    def length(self, ctx: Scope, source: Node) -> int | None:
        if self.times is None:
            return None
        total = 0
        for number in range(min(self.times, ctx.lanes)):
            if (length := source.length(in_round(ctx, number, ctx.lane))) is None:
                return None
            total += length * len(range(number, self.times, ctx.lanes))
        return total

    def endless(self, inputs: Sequence[bool]) -> bool:
        return self.times is None or (self.times > 0 and inputs[0])

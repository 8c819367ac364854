"""Going round again."""

from collections.abc import Sequence

from asyncdata import checks
from asyncdata.errors import Error
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node, Upstream
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Keeping
from asyncdata.stages.rounds import Rounds, in_round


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
            if self.times is None and await rounds.barren():
                raise Error("There is nothing to repeat: the stages before it give no items.")
            await rounds.advance()

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"times": self.times}

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return state[0] if changed and isinstance(state, list) else state

    @property
    def kind(self) -> Kind:
        return Kind.COMBINING if self.times == 1 else Kind.REPEATING

    def length(self, ctx: RunContext, source: Node) -> int | None:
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

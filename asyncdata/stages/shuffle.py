"""A sliding shuffle that resumes from two numbers. `shuffle_order` says which item leaves when."""

from functools import partial

import numpy as np

from asyncdata.core import checks
from asyncdata.core.chunk import Chunk, Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.node import Inlet, Node, at
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Keeping
from asyncdata.core.randomness import Ints
from asyncdata.core.ring import Ring
from asyncdata.stages.shuffle_order import Plan, locate, reopen_at

_MOST_BUFFER = 1 << 60  # Keys are 64-bit integers.


def shuffle(buffer: int) -> Keeping:
    """Shuffle within a sliding window of about `buffer` items per lane, anew in each epoch.

    A resume reads up to twice `buffer` items again. `shuffle(0)` changes nothing.
    """
    return Keeping(_Shuffle(min(checks.whole("shuffle's buffer", buffer, least=0), _MOST_BUFFER)))


@operator
class _Shuffle(Operator):
    name = "shuffle"
    buffer: int

    async def run(self, ctx: Scope, own: Json, source: Inlet) -> Chunks:
        if not self.buffer:
            async for items in source:
                yield source.output(items, at(range(source.count - len(items) + 1, source.count + 1)))
            return
        plan = Plan(ctx.key("shuffle", source.node.draws, ctx.lane), self.buffer, *(own or (0, -1)))
        source.count_from(reopen_at(self.buffer, plan.last_key))
        held = Ring(source.count, 2 * self.buffer)

        def release(keys: Ints, indexes: Ints) -> Chunk:
            return source.output(held.take(indexes), partial(locate, self.buffer, keys, indexes))

        step = 1
        async for items in source:
            first, step = source.count - len(items), max(step, len(items))
            held.add(items)
            if first <= plan.last_key:
                held.take(plan.delivered(np.arange(first, source.count)))
            keys, indexes = plan.due(source.count)
            if len(keys):
                yield release(keys, indexes)
        keys, indexes = plan.rest(source.count)
        for start in range(0, len(keys), step):
            yield release(keys[start : start + step], indexes[start : start + step])

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"buffer": self.buffer}

    def length(self, ctx: Scope, source: Node) -> int | None:
        return source.length(ctx)

    @property
    def replays(self) -> bool:
        return self.buffer > 0

    @property
    def random(self) -> bool:
        return self.buffer > 0

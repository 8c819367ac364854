"""A sliding shuffle that resumes from two numbers. `order.shuffle` says which item leaves when."""

from functools import partial
from typing import Any

import numpy as np

from asyncdata import checks
from asyncdata.order.randomness import Ints
from asyncdata.order.shuffle import ShuffleOrder, locate, reopen_at
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Keeping
from asyncdata.pipeline.upstream import Upstream, at
from asyncdata.stages.columns import has_unshuffled_rows

_MOST_BUFFER = 1 << 60  # Keys are 64-bit integers.


def shuffle(buffer: int) -> Keeping:
    """Shuffle within a sliding window of about `buffer` items per lane, anew in each epoch.

    A resume reads up to twice `buffer` items again. `shuffle(0)` changes nothing.
    """
    return Keeping(_Shuffle(min(checks.whole("shuffle's buffer", buffer, least=0), _MOST_BUFFER)))


@operator
class _Shuffle(Operator):
    name = "shuffle"
    chooses = False
    buffer: int

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        if not self.buffer:
            async for items in source:
                yield source.output(items, at(range(source.count - len(items) + 1, source.count + 1)))
            return
        plan = ShuffleOrder(ctx.key("shuffle", source.node.draws, ctx.lane), self.buffer, *(state or (0, -1)))
        source.count_from(reopen_at(self.buffer, plan.last_key))
        held = _Ring(source.count, 2 * self.buffer)

        def release(keys: Ints, indexes: Ints) -> Chunk:
            found, count = partial(locate, self.buffer, keys, indexes), source.count
            return source.output(
                held.take(indexes),
                found,
                lambda k: int(min(count, max(keys[k - 1], indexes[k - 1] + 1))),
                source.origins and source.origins.at(indexes.tolist()),
            )

        step = 1
        source.needed = lambda missing: max(missing, self.buffer - source.count)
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

    def check(self, source: Node) -> None:
        if self.buffer and has_unshuffled_rows(source):
            raise ValueError(
                "After Parquet(batch_rows=), shuffle would move whole batches, and each would keep the same "
                "neighbouring rows. Pass shuffle=True to read instead, which shuffles the rows."
            )

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"buffer": self.buffer}

    def length(self, ctx: RunContext, source: Node) -> int | None:
        return source.length(ctx)

    @property
    def kind(self) -> Kind:
        return Kind.BUFFERING if self.buffer else Kind.SELECTING

    @property
    def random(self) -> bool:
        return self.buffer > 0


class _Ring:
    """Items by index, of which only the last `span` are still wanted when more are added."""

    def __init__(self, first: int, span: int) -> None:
        self._first, self._end, self._span = first, first, span
        self._slots = np.empty(1, object)

    def add(self, items: list[Any]) -> None:
        low, end = max(self._first, self._end - self._span), self._end + len(items)
        if end - low > len(self._slots):
            old, kept = self._slots, np.arange(low, self._end)
            self._slots = np.empty(1 << (end - low).bit_length(), object)  # A power of two, for masking.
            self._slots[kept & len(self._slots) - 1] = old[kept & len(old) - 1]
        new, start = np.fromiter(items, object, len(items)), self._end % len(self._slots)
        fitting = min(len(new), len(self._slots) - start)
        self._slots[start : start + fitting], self._slots[: len(new) - fitting] = new[:fitting], new[fitting:]
        self._end = end

    def take(self, indexes: Ints) -> list[Any]:
        places = indexes & len(self._slots) - 1
        items: list[Any] = self._slots.take(places).tolist()
        self._slots[places] = None
        return items

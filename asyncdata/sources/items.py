"""Anything with a length and indexing."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from asyncdata.core import checks
from asyncdata.core.calls import apply
from asyncdata.core.chunk import After, Chunk, Chunks, Json, Position
from asyncdata.core.context import Scope
from asyncdata.core.node import Inlet, Node
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pace import MOST_ITEMS
from asyncdata.core.pipeline import Pipeline
from asyncdata.core.randomness import permute
from asyncdata.core.window import Call

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_IN_MEMORY = (list, tuple, range, np.ndarray)
"""Indexing exactly these types runs no user code and cannot block."""


class Indexable(Protocol[T_co]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> T_co: ...


def items(data: Indexable[T], *, shuffle: bool = False, concurrency: int = 1) -> Pipeline[T]:
    """The items of a list, array, tensor or map-style dataset.

    Args:
        data: Anything with `len` and indexing from 0.
        shuffle: Give them in a new random order each epoch. It needs no memory.
        concurrency: The most lookups in flight. A dataset's `__getitem__` runs in threads.
    """
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"items needs len() and indexing. For a {type(data).__name__}, use asyncdata.stream.")
    return Pipeline(Node(_Items(data, bool(shuffle), checks.whole("items' concurrency", concurrency))))


@operator
class _Items(Operator):
    """A position is the number of items that the lane has given."""

    name = "items"
    data: Any
    shuffle: bool = False
    concurrency: int = 1

    def run(self, ctx: Scope, own: Json) -> Chunks:
        return self._copy(ctx, own) if type(self.data) in _IN_MEMORY else self._look_up(ctx, own)

    async def _copy(self, ctx: Scope, own: Json) -> Chunks:
        data = self.data
        async for indexes, after in deal(ctx, len(data), self.shuffle, own):
            if isinstance(indexes, range):
                yield Chunk(list(data[indexes.start : indexes.stop : indexes.step]), after)
            else:
                yield Chunk([data[index] for index in indexes], after)

    async def _look_up(self, ctx: Scope, own: Json) -> Chunks:
        indexes = Inlet(Node(_Items(range(len(self.data)), self.shuffle)), ctx, [own])
        call = Call(self, self.data.__getitem__, self.concurrency)
        async with aclosing(indexes), aclosing(apply(call, ctx, own, indexes)) as chunks:
            async for chunk in chunks:
                yield Chunk(chunk.items, partial(_own_part, chunk.after))

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"length": len(self.data), "shuffle": self.shuffle}

    def length(self, ctx: Scope) -> int:
        return len(range(ctx.lane, len(self.data), ctx.lanes))

    def remedy(self, more_workers: str) -> str:
        return f"raise its concurrency, or for pure Python {more_workers}"

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return True

    @property
    def random(self) -> bool:
        return self.shuffle


async def deal(
    ctx: Scope, size: int, shuffle: bool, given: int | None, step: int = MOST_ITEMS
) -> AsyncIterator[tuple[Sequence[int], After]]:
    """The lane's share of the indexes below `size`, after the first `given` of them."""
    share = range(ctx.lane, size, ctx.lanes)
    for start in range(given or 0, len(share), step):
        places = share[start : start + step]
        indexes: Sequence[int] = places
        if shuffle:
            indexes = permute(
                ctx.key("order"), size, np.arange(places.start, places.stop, places.step)
            ).tolist()
        yield indexes, partial(_position, start)
        await asyncio.sleep(0)  # Nothing else here waits, and other tasks need their turn.


def _position(start: int, k: int) -> Position:
    return [start + k]


def _own_part(after: After, k: int) -> Position:
    return after(k)[:1]

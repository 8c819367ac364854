"""Anything with a length and indexing."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from asyncdata import checks
from asyncdata.order.randomness import permute
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, Part, operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.segment import Seed
from asyncdata.runtime.executor import Step
from asyncdata.runtime.sizing import MOST_ITEMS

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
    source = _Items(data, bool(shuffle), checks.whole("items' concurrency", concurrency))
    if type(data) in _IN_MEMORY:
        return Pipeline(Node(source))
    return Pipeline(Node(_LookUp(whole=source), (Node(source),)))


@operator
class _Items(Operator):
    """A position is the number of items that the lane has given. For a dataset it gives only the indexes."""

    name = "items"
    kind = Kind.SOURCE
    data: Any
    shuffle: bool = False
    concurrency: int = 1

    async def run(self, ctx: RunContext, state: Json) -> Chunks:
        data = self.data if type(self.data) in _IN_MEMORY else range(len(self.data))
        async for indexes, after in deal(ctx, len(data), self.shuffle, state):
            if isinstance(indexes, range):
                yield Chunk(list(data[indexes.start : indexes.stop : indexes.step]), after)
            else:
                yield Chunk([data[index] for index in indexes], after)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"length": len(self.data), "shuffle": self.shuffle}

    def length(self, ctx: RunContext) -> int:
        return len(range(ctx.lane, len(self.data), ctx.lanes))

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return True

    @property
    def random(self) -> bool:
        return self.shuffle


@operator
class _LookUp(Part, Mapper):
    """A dataset's `__getitem__`, as the first stage of a segment."""

    name = "items"
    kind = Kind.TRANSPARENT
    ordered = needs_cores = True
    on_error = "raise"
    whole: _Items = field(kw_only=True)

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        return Step(id(self), self.name, self.whole.data.__getitem__, self.whole.concurrency)


async def deal(
    ctx: RunContext, size: int, shuffle: bool, given: int | None, step: int = MOST_ITEMS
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

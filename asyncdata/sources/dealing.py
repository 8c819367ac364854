"""A lane's share of the places of a counted source."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial

import numpy as np

from asyncdata.order.randomness import permute
from asyncdata.pipeline.chunks import After, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.runtime.sizing import MOST_ITEMS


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

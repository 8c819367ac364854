"""Keeps the ranks of a group on the same step, and lets each see the whole job's place."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from asyncdata.errors import Error, StateError
from asyncdata.loader.distributed.peers import Peers
from asyncdata.loader.lanes import OpenLane
from asyncdata.loader.merge import join_lanes
from asyncdata.loader.state import EpochPosition
from asyncdata.order.dealer import Dealer
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.runtime.threads import Threads

UNEVEN = (
    "The ranks may run out of batches at different steps, so Loader needs uneven=. 'repeat' gives earlier "
    "batches again until all are done, 'stop' ends with the first rank, and 'allow' lets each end alone. "
    "Or pass steps_per_epoch."
)

log = logging.getLogger("asyncdata")


@dataclass(slots=True)
class Repeated(Chunk):
    """A batch that only keeps its rank in step."""


async def synchronized(
    own: Chunks,
    open_lane: OpenLane,
    place: EpochPosition,
    dealer: Dealer,
    uneven: str | None,
    peers: Peers,
    threads: Threads,
) -> Chunks:
    """One chunk for each step. A step is given only once every rank has published its place after it."""
    rank, size = dealer.rank, dealer.world_size
    ended, fresh = dict.fromkeys(dealer.mine), place.at is None
    spares = _spares(open_lane, dealer.lanes, place.fillers.get(rank))
    async with aclosing(_singly(own)) as batches, aclosing(spares):
        while True:
            found = await anext(batches, None)
            batch, at = found or (None, ended)
            lanes, filler = list(at.items()), None
            turn, having = await peers.exchange(threads, [lanes, None], bool(found))
            if having < size and not (having and uneven == "repeat"):
                peers.finish()
                _check_ending(having, size, uneven, fresh)
                return
            if having < size:
                if not found:
                    batch, filler = await anext(spares)
                turn, _ = await peers.exchange(threads, [lanes, filler], True)
            fillers = {} if found else {rank: filler}
            after = replace(place, at=at, fillers=fillers, join=partial(_join, dealer, peers, turn))
            yield (Chunk if found else Repeated)([batch], {1: after}.__getitem__)
            fresh = False


def _check_ending(having: int, size: int, uneven: str | None, fresh: bool) -> None:
    if having and uneven is None:
        raise Error(UNEVEN)
    if fresh and uneven == "stop":
        raise Error(
            f"Only {having} of {size} ranks have a first batch, so uneven='stop' would deliver nothing. "
            "Use more data, smaller batches or uneven='repeat'."
        )
    if having:
        log.info("uneven='stop' ends the epoch while %d of %d ranks have batches left.", having, size)


async def _singly(chunks: Chunks) -> AsyncGenerator[tuple[Any, Json], None]:
    async with aclosing(chunks):
        async for chunk in chunks:
            for k, item in enumerate(chunk.items, 1):
                yield item, chunk.after(k)


async def _spares(open_lane: OpenLane, lanes: int, start: Json) -> AsyncGenerator[tuple[Any, Json], None]:
    """The first lane that has batches, over and over."""
    lane, position = start or (0, None)
    while lane < lanes:
        empty = position is None
        async with aclosing(_singly(open_lane(lane, position, None))) as batches:
            async for batch, after in batches:
                empty = False
                yield batch, [lane, after]
        lane, position = lane + empty, None
    raise Error("There is no batch to repeat: the lanes are empty when they are run again.")


def _join(dealer: Dealer, peers: Peers, turn: int, place: EpochPosition) -> EpochPosition:
    lines = peers.lines(turn)
    if len(lines) != place.world_size:
        raise StateError("The other ranks' places are no longer known. Use state_dict(local=True).")
    at = join_lanes(dealer, {rank: dict(lanes) for rank, (lanes, _) in lines.items()})
    fillers = {rank: filler for rank, (_, filler) in lines.items() if filler}
    return replace(place, at=at, fillers=fillers, rank=None, join=None)

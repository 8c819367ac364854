"""Keeps the ranks of a group on the same terms and step, and lets each see the whole job's position."""

import hashlib
import json
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from asyncdata.errors import Error, brief, redact
from asyncdata.loader.distributed.exchange import Exchange, Steps
from asyncdata.loader.lanes import OpenLane
from asyncdata.loader.state import EpochPosition, State, difference, digests
from asyncdata.loader.state_merging import join_lanes
from asyncdata.order.dealer import Dealer, as_ended
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import differ
from asyncdata.pipeline.source_info import snapshot_in

UNEVEN = (
    "The ranks may run out of batches at different steps, so Loader needs uneven=. 'repeat' gives earlier "
    "batches again until all are done, 'stop' ends with the first rank, and 'allow' lets each end alone. "
    "Or pass steps_per_epoch."
)

log = logging.getLogger("asyncdata")

_ADVICE = {
    "tables' versions": "A commit may have come between their starts. Start again, or pass version=.",
    "seed": "Give every rank the same seed. Each still gets its own samples.",
    "epoch": "Load the state, and call set_epoch, on every rank. Join local states with merge_states first.",
    "step": "Load the same state on every rank.",
    "global step": "Load the same state on every rank.",
    "global_batch": "Give every rank the same, and the same batch sizes.",
    "position": "Load the same state on every rank.",
    "lanes": "Give every rank the same workers and lanes, and load the same state.",
    "files": "Every rank must see the same files.",
}


@dataclass(slots=True)
class Repeated(Chunk):
    """A batch that only keeps its rank in step."""


async def synchronized(
    own: Chunks,
    open_lane: OpenLane,
    position: EpochPosition,
    dealer: Dealer,
    uneven: str | None,
    exchange: Exchange,
) -> Chunks:
    """One chunk for each step. A step is given only once every rank has published its position after it."""
    fresh = position.at is None
    last = position

    async def own_steps() -> Steps:
        nonlocal last
        async with aclosing(_singly(own)) as batches:
            async for batch, at in batches:
                yield batch, (last := replace(position, at=at, fillers={}))

    padding = _filler_steps(open_lane, lambda: last, dealer) if uneven == "repeat" else None
    steps = exchange.steps(own_steps(), padding, partial(join_lanes, dealer))
    async with aclosing(steps):
        async for batch, after in steps:
            yield (Repeated if after.fillers else Chunk)([batch], {1: after}.__getitem__)
            fresh = False
    _check_ending(exchange.having, dealer.world_size, uneven, fresh)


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


async def _filler_steps(open_lane: OpenLane, last: Callable[[], EpochPosition], dealer: Dealer) -> Steps:
    """The first lane that has batches, over and over. `last` gives the position after the rank's own."""
    start = last()
    ended = replace(start, at={lane: as_ended((start.at or {}).get(lane)) for lane in dealer.mine})
    lane, position = start.fillers.get(dealer.rank) or (0, None)
    while lane < dealer.lanes:
        empty = position is None
        async with aclosing(_singly(open_lane(lane, position, None))) as batches:
            async for batch, after in batches:
                empty = False
                yield batch, replace(ended, fillers={dealer.rank: [lane, after]})
        lane, position = lane + empty, None
    raise Error("There is no batch to repeat: the lanes are empty when they are run again.")


def handshake(state: State, uneven: str | None, steps_per_epoch: int | None, prefetch: int) -> Json:
    position = state.position
    apart = uneven == "allow" and position.global_batch  # Each rank may have come to a step of its own.
    whole = position.at if position.rank is None and not apart else None
    whole = whole and {lane: each or None for lane, each in whole.items()}
    terms = {
        "seed": state.seed,
        "uneven": uneven,
        "steps_per_epoch": steps_per_epoch,
        "global_batch": position.global_batch and [position.global_batch, state.batch_sizes],
        "epoch": state.epoch,
        "global step": None if apart else [state.global_step, position.turn, position.within],
        "step": None if uneven == "allow" else state.step,
        "steps to skip": state.skip,
        "lanes": position.lanes,
        "position": whole and hashlib.blake2b(json.dumps(sorted(whole.items())).encode()).hexdigest()[:12],
        "tables' versions": [each.get("version") for each in map(snapshot_in, position.data) if each],
        # Ranks may each have a copy of the files, made at another time or in another place.
        "files": [{name: data[name] for name in ("count", "bytes", "hash")} for data in position.data],
        "rounds in which added files join": [[at for at, _ in d.get("earlier", ())] for d in position.data],
    }
    return {"pipeline": state.pipeline, "terms": terms, "digests": digests(position), "prefetch": prefetch}


def failure_text(rank: int, error: BaseException) -> str:
    return f"Rank {rank} has failed with {type(error).__name__}: {redact(str(error))[:500]}"


def compare_terms(handshakes: dict[int, Json]) -> int | str:
    """The most that any rank runs ahead, or what is wrong. A rank that has failed sends text."""
    for _, theirs in sorted(handshakes.items()):
        if isinstance(theirs, str):
            return theirs
    ours = handshakes[0]
    for rank, theirs in sorted(handshakes.items()):
        if found := difference(theirs["pipeline"], ours["pipeline"], f"on rank {rank}", "on rank 0"):
            return f"The ranks disagree on the pipeline: {found}."
        for name, value in ours["terms"].items():
            if (other := theirs["terms"][name]) != value:
                return (
                    f"The ranks disagree on the {name}: {brief(other)} on rank {rank}, and {brief(value)} on "
                    f"rank 0. {_ADVICE.get(name, 'Give every rank the same.')}"
                )
        if differ(theirs["digests"], ours["digests"]):
            return (
                f"The ranks disagree on the data: rank {rank} has other contents than rank 0, or another "
                "order. Give every rank the same data, and sort what comes from a set or a folder's listing."
            )
    return int(max(theirs["prefetch"] for theirs in handshakes.values()))

"""Joins the states of single ranks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, count
from typing import Any

from asyncdata.errors import StateError
from asyncdata.loader.state import LaneStates, State, added_up, difference, digests
from asyncdata.loader.state_format import decode, encode
from asyncdata.order.dealer import Dealer, LaneState
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import differ


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Join the local states of all ranks, in any order, into one that loads on any number of ranks.

    Raises:
        StateError: A rank is missing, or the states are not from one moment of one job.
    """
    if isinstance(states, Mapping):
        raise TypeError("merge_states takes a list of states, one from each rank.")
    if not (parts := [decode(state) for state in states]):
        raise StateError("There are no states to merge.")
    if parts[0].position.global_batch:  # Ranks give equally many steps, but not always as many batches.
        most = max(part.step for part in parts)
        parts = _unfinished([replace(part, step=most) for part in parts])
    if parts[0].position.rank is None and all(_place(part) == _place(parts[0]) for part in parts):
        return encode(parts[0])
    parts = _by_rank(parts)
    # A rank that has finished the epoch has counted its lanes, and the merged state has no counts of those.
    given = added_up([min(parts, key=lambda part: part.epoch).given, *(part.own for part in parts)])
    parts = [replace(part, given=given, own={}) for part in parts]
    first = min(parts, key=lambda part: (part.epoch, part.position.at is None))
    for rank, part in enumerate(parts):
        _check_alike(first, part, rank)
    if first.position.global_batch:
        return encode(_joined_steps(first, parts))
    dealer = Dealer(first.position.lanes or 1, len(parts), pooled=first.position.pooled)
    ranks = {}
    for rank, part in enumerate(parts):
        unbegun = [0, None] if part.epoch == first.epoch else None
        mine = replace(dealer, rank=rank).mine
        ranks[rank] = {lane: unbegun if part.position.at is None else part.position.at[lane] for lane in mine}
    at = join_lanes(dealer, ranks)
    fillers = {rank: filler for part in parts for rank, filler in part.position.fillers.items()}
    begun = first.position.at is not None or any(part.epoch > first.epoch for part in parts)
    taken = None if first.taken is None else max(part.taken or 0 for part in parts)
    merged = replace(first, step=max(part.step for part in parts), taken=taken)
    merged = replace(merged, strayed=any(part.strayed for part in parts))
    return encode(merged.with_position(at=at if begun else None, fillers=fillers, rank=None))


def _place(state: State) -> State:
    """Under `global_batch` the step tells the place. Positions may differ in what a rank has read ahead."""
    at = state.position.at
    return state.with_position(at=dict.fromkeys(at)) if at and state.position.global_batch else state


def _unfinished(parts: list[State]) -> list[State]:
    """Of whole states, without those of ranks that had no batch in the epoch's last step, and moved on."""
    first = min(parts, key=lambda part: part.epoch)
    if any(part.position.rank is not None for part in parts):
        return parts
    moved_on = first.pipeline, first.seed, first.steps, first.epoch + 1, None
    return [p for p in parts if (p.pipeline, p.seed, p.steps, p.epoch, p.position.at) != moved_on]


def _joined_steps(first: State, parts: list[State]) -> State:
    """Under `global_batch`, all ranks stand at the same place, but for those whose lanes ended before it."""
    position, going = first.position, [part for part in parts if part.epoch == first.epoch]
    places = {
        (part.position.turn, part.position.within, part.position.global_batch)
        for part in going
        if position.at
    }
    # After epoch 0, `global_step` tells nothing: a rank has not counted the steps after the end of its lanes.
    if len(places) > 1 or (
        position.at and not first.epoch and any(part.steps > first.steps for part in parts)
    ):
        raise StateError("The states were saved at different steps, or with another global_batch.")
    at = None
    if position.at is not None:
        known = [(part.position.at or {}).items() for part in going]
        at = dict.fromkeys(range(position.lanes or 1)) | dict(chain.from_iterable(known))
    return replace(first, global_step=max(part.steps for part in parts)).with_position(at=at, rank=None)


def join_lanes(dealer: Dealer, ranks: Mapping[int, LaneStates]) -> LaneStates:
    """The states of all lanes, from those of each rank's."""
    by_lane: defaultdict[int, dict[int, LaneState]] = defaultdict(dict)
    for rank, states in sorted(ranks.items()):
        for lane, state in states.items():
            by_lane[lane][rank] = state
    try:
        return {lane: dealer.join(lane, states) for lane, states in by_lane.items()}
    except ValueError as error:
        raise StateError(f"The ranks that share lane {error} saved on different steps.") from None


def _by_rank(states: list[State]) -> list[State]:
    sizes = {state.position.world_size or 1 for state in states}
    if len(sizes) > 1:
        raise StateError(f"The states are from jobs of different world sizes: {sorted(sizes)}.")
    known: dict[int | None, State] = {}
    for state in states:
        if state.position.rank is None:
            raise StateError("One of the states is of a whole job, and is not the same as the others.")
        if known.setdefault(state.position.rank, state) != state:
            raise StateError(f"There are two different states of rank {state.position.rank}.")
    if (missing := next(rank for rank in count() if rank not in known)) < max(sizes):
        raise StateError(f"The state of rank {missing} of {max(sizes)} is missing.")
    return [known[rank] for rank in range(max(sizes))]


def _check_alike(first: State, part: State, rank: int) -> None:
    if found := difference(part.pipeline, first.pipeline, f"on rank {rank}", "on another"):
        raise StateError(f"The states are from different pipelines: {found}.")
    finished = part.epoch == first.epoch + 1 and part.position.at is None
    pairs: dict[str, tuple[Json, Json]] = {"seed": (part.seed, first.seed)}
    if not finished:
        pairs |= {
            "epoch": (part.epoch, first.epoch),
            "lanes": (part.position.lanes or 0, first.position.lanes or 0),
            "steps to skip": (part.skip, first.skip),
            "dealing": (part.position.pooled, first.position.pooled),
        }
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise StateError(
                f"The states differ in their {name}: {theirs} on rank {rank}, and {ours} on another."
            )
    if part.position.at is not None and _hashes(part) != _hashes(first):
        raise StateError(f"Rank {rank} read other files than another rank did.")
    if part.position.at is not None and differ(digests(part.position), digests(first.position)):
        raise StateError(f"Rank {rank} read other data than another rank did, or in another order.")


def _hashes(state: State) -> list[str]:
    return [data["hash"] for data in state.position.data or ()]

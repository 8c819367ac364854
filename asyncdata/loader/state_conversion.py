"""Loading a state that was saved with another `global_batch`, or without one."""

from dataclasses import replace

from asyncdata.errors import StateError
from asyncdata.loader.distributed.ranks import Ranks
from asyncdata.loader.settings import Settings
from asyncdata.loader.state import EpochPosition, State, batch_sizes
from asyncdata.loader.work import InputCount
from asyncdata.order.dealer import LaneState
from asyncdata.pipeline.chunks import Position
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node

_BETWEEN = "Save when loader.step_done is true."
_MOVED = "The state was saved after seek or set_epoch and before any batch, so it needs the same"


def converted(state: State, node: Node, settings: Settings) -> State:
    """The state, for a loader with these settings."""
    position, size, sizes = state.position, settings.global_batch, batch_sizes(node)
    if position.within and (position.global_batch, state.batch_sizes) != (size, sizes):
        raise StateError(
            f"The state was saved within a step, with global_batch={position.global_batch} and batches of "
            f"{state.batch_sizes}, and needs the same. {_BETWEEN}"
        )
    other_steps = position.global_batch != size or (not size and state.batch_sizes not in (None, sizes))
    if state.skip and other_steps and (size or position.global_batch or state.taken is None):
        raise StateError(f"{_MOVED} global_batch, or without one the same batch size.")
    state = replace(state, strayed=state.strayed or (other_steps and state.step > 0))
    if bool(size) == bool(position.global_batch):
        return state.with_position(global_batch=size)
    if position.at is None:
        position = EpochPosition(data=position.data, global_batch=size)
    elif position.rank is not None:
        raise StateError("To add or remove global_batch, join the ranks' states with merge_states first.")
    elif position.counts_batches:
        raise StateError(
            "The state's ranks had come unequally far in a lane that they shared. Add global_batch with a "
            "state from the end of an epoch."
        )
    elif size and any(each and _stages_with_gaps(node, each[1]) > 1 for each in position.at.values()):
        raise StateError(
            "The state was saved while samples overtook each other after a skip, which global_batch counts "
            "differently. Add it with a state from the end of an epoch."
        )
    else:
        batch = (state.batch_sizes or sizes or [1])[-1]
        at = {
            lane: _recounted(each, batch, bool(size), settings.repeats) for lane, each in position.at.items()
        }
        position = replace(position, at=at, fillers={}, pooled=False, global_batch=size, turn=0)
    return replace(state, position=position, global_step=0 if size else None)


def _stages_with_gaps(node: Node, position: Position) -> int:
    state, *inputs = node.parts(position)
    own = isinstance(node.operator, Mapper) and bool(InputCount.of(state).gaps)
    return own + sum(map(_stages_with_gaps, node.inputs, inputs))


def _recounted(state: LaneState, batch: int, in_samples: bool, repeats: bool) -> LaneState:
    if not state:
        return state
    given, position = state[:2]
    if repeats and position and isinstance(position[0], list):  # Later rounds' starts have the other shape.
        position = [position[0][0], *position[1:]]
    return [given * batch if in_samples else given // batch, position]


def check_within(state: State, ranks: Ranks) -> None:
    """Raise if the state says how far the ranks of another world size have come."""
    position = state.position
    if position.world_size in (None, ranks.world_size):
        return
    if position.within:
        raise StateError(
            f"The state was saved within a step on {position.world_size} ranks, and needs as many. {_BETWEEN}"
        )
    if state.skip and state.taken is None and not position.global_batch:
        raise StateError(f"{_MOVED} world size, {position.world_size}.")

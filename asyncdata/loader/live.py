"""What a run does about live sources, whose items come only once."""

from dataclasses import replace

from asyncdata.errors import Error, StateError
from asyncdata.loader.state import State
from asyncdata.pipeline.node import Node


def without_passing_over(node: Node, state: State) -> State:
    """The state to run from. Steps that were delivered or left out must not use up fresh items."""
    if not (node.live and (state.skip or state.position.within)):
        return state
    if node.only_live:
        return replace(state, skip=0).with_position(within=0)
    if state.skip:
        refuse_seek(node)
    raise StateError(
        "The state was saved within a step, which would have to be read again, and a live stream cannot be. "
        "Save when loader.step_done is true."
    )


def refuse_seek(node: Node) -> None:
    if node.live:
        raise Error(
            "Passing over steps, as seek and set_epoch do, would throw away the fresh items of a live "
            "stream. To go on from a step, load a state that was saved there."
        )


def refuse_fillers(node: Node) -> None:
    if node.live and not node.endless:
        raise Error(
            "A rank that runs out would fill its steps with fresh items of a live stream, which nobody "
            "would then train on. Pass steps_per_epoch, or uneven='stop' or 'allow'."
        )

"""Counting an epoch's batches without reading them."""

from collections.abc import Mapping
from dataclasses import replace

from asyncdata.core.context import Scope, Survey
from asyncdata.core.node import Node
from asyncdata.core.operator import Operator
from asyncdata.core.surveys import Surveys
from asyncdata.loader.lockstep import UNEVEN
from asyncdata.loader.schedule import Schedule
from asyncdata.loader.state import Place, State


def epoch_length(node: Node, surveys: Surveys, state: State, schedule: Schedule, uneven: str | None) -> int:
    ctx = Scope(state.seed, state.epoch, lanes=schedule.lanes, surveys=_OnDemand(surveys, state))
    if (lengths := _lane_lengths(node, ctx)) is None:
        why = "has no end" if node.endless else "has a length that only reading it could tell"
        raise TypeError(f"{node!r} {why}. For passes of a known length, pass steps_per_epoch.")
    steps = schedule.steps(lengths)
    if uneven is None and min(steps) < max(steps):
        raise TypeError(UNEVEN)
    return steps[schedule.rank] if uneven == "allow" else max(steps) if uneven == "repeat" else min(steps)


def ends_evenly(node: Node, ctx: Scope, schedule: Schedule, place: Place) -> bool:
    """Whether it is certain that all ranks have equally many batches left."""
    if (lengths := _lane_lengths(node, ctx)) is None:
        return node.endless
    if place.at is not None and place.rank is None:
        left = ((length, place.at[lane]) for lane, length in enumerate(lengths))
        lengths = [length - reached[0] if reached else 0 for length, reached in left]
    return len(set(schedule.steps(lengths))) == 1


def _lane_lengths(node: Node, ctx: Scope) -> list[int] | None:
    lengths = []
    for lane in range(ctx.lanes):
        if (length := node.length(replace(ctx, lane=lane))) is None:
            return None
        lengths.append(length)
    return lengths


class _OnDemand(dict[Operator, Survey]):
    """Lists files only if the length turns out to depend on them."""

    def __init__(self, surveys: Surveys, state: State) -> None:
        self._surveys, self._state = surveys, state

    def __missing__(self, operator: Operator) -> Survey:
        self.update(self._made())
        return self[operator]

    def _made(self) -> Mapping[Operator, Survey]:
        self._surveys.make_now()
        return self._surveys.matching(self._state.place.data)

"""Counting an epoch's batches without reading them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from asyncdata.core.context import Scope, Survey
from asyncdata.core.host import Host
from asyncdata.core.node import Node
from asyncdata.core.operator import Operator
from asyncdata.core.surveys import Surveys
from asyncdata.loader.state import State


def lane_lengths(node: Node, surveys: Surveys, state: State, lanes: int) -> list[int]:
    ctx = Scope(state.seed, state.epoch, lanes=lanes, surveys=_OnDemand(surveys, state))
    lengths = []
    for lane in range(lanes):
        if (length := node.length(replace(ctx, lane=lane))) is None:
            why = "has no end" if node.endless else "has a length that only reading it could tell"
            raise TypeError(f"{node!r} {why}. For passes of a known length, pass steps_per_epoch.")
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
        if not self._surveys.complete:
            host = Host()
            try:
                host.call(partial(self._surveys.make, host.resources))
            finally:
                host.close()
        return self._surveys.matching(self._state.place.data)

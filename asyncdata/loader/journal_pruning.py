"""Dropping the entries of a journal that lie before every state that is kept."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from asyncdata.errors import StateError
from asyncdata.journal.database import FILE, Database, Scope
from asyncdata.loader.cut import Cut
from asyncdata.loader.state import State, difference, fingerprint_of, restated
from asyncdata.loader.state_format import decode
from asyncdata.pipeline.chunks import Json, Position
from asyncdata.pipeline.context import differ
from asyncdata.pipeline.mapper import parts_of
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.stages.map import Map
from asyncdata.stages.mix import Mix
from asyncdata.stages.repeat import Repeat


def prune_journal(pipeline: Pipeline[Any], keep: Iterable[Mapping[str, Any]]) -> int:
    """Drop the entries of a pipeline's journals that no resume from a kept state needs, and count them.

    It may be called while loaders run. Entries of other pipelines in the same folder stay, and so do
    those of seeds that no kept state has.

    Args:
        pipeline: The one with the `journal=` stages.
        keep: The states that may still be loaded. The oldest of each seed is enough. With none, the
            entries of all seeds go.
    """
    node = node_of(pipeline)
    if not (stages := list(_reopenings(node, None))):
        raise ValueError(f"No stage has a journal in {node!r}.")
    states = [decode(saved) for saved in ([keep] if isinstance(keep, Mapping) else keep)]
    needs = [(state, list(_needs(node, state))) for state in states]
    dropped = 0
    for stage in stages:
        if not os.path.exists(os.path.join(stage.folder, FILE)):
            continue
        with closing(Database(stage.folder)) as database, database.reporting():
            stored = _stored_name(database, node, stage, states)
            for scope in database.scopes():
                if scope.stage != stored:
                    continue
                firsts = [_first_needed(scope, stage, *need) for need in needs if need[0].seed == scope.seed]
                if firsts or not needs:
                    dropped += database.drop(scope, min(firsts, default=math.inf))
    return dropped


def _stored_name(database: Database, root: Node, stage: "_Reopening", states: list[State]) -> str | None:
    """Of the stage in this pipeline. The states' listings show whether they are of another one."""
    names = partial(stage.node.operator.journal_names, stage.node, stage.branch)
    own = database.stage_named(names(lambda source: None))
    for state in states:
        listings: dict[Operator, Json] = dict(zip(root.listers(), state.position.data or (), strict=False))
        saved = database.stage_named(names(listings.get))
        ours = root.contents()
        if (own and saved != own) or differ(ours, state.position.contents or ()):
            raise StateError(f"The state is from another pipeline: {stage.node!r} has other data.")
        own = own or saved  # The files have moved, and no loader has run since.
    return own


class _Reopening(NamedTuple):
    """Where a resume opens a stage with a journal, in one lane."""

    node: Node
    folder: str
    branch: tuple[str, ...]
    rounds: tuple[int, ...]
    mark: int
    of_all_lanes: bool = False
    """`mark` is a place already."""


def _needs(node: Node, state: State) -> Iterator[_Reopening]:
    position, repeated = state.position, state.taken is not None
    root = Node(Repeat(), (node,)) if repeated else node
    if found := difference(restated(state, root).pipeline, fingerprint_of(root), "in the state"):
        raise StateError(f"The state is from another pipeline: {found}.")
    if position.rank is not None:
        raise StateError(
            f"This is the local state of rank {position.rank}, and does not say which entries the other "
            "ranks need. Join the states of all ranks with asyncdata.merge_states."
        )
    lanes = [None] if position.at is None else [lane[1] for lane in position.at.values() if lane]
    cut = Cut(root, repeated) if position.global_batch else None
    for at in [*lanes, *(filler[1] for filler in position.fillers.values())]:
        for each in _reopenings(root, at):
            if cut and each.node in (*cut.on_samples, *cut.on_batches):  # These count on through the rounds.
                each = each._replace(rounds=(), of_all_lanes=each.node in cut.on_batches)
            yield each


def _reopenings(
    node: Node, position: Position, branch: tuple[str, ...] = (), rounds: tuple[int, ...] = ()
) -> Iterator[_Reopening]:
    stage, (state, *inputs) = node.operator, node.parts(position)
    if isinstance(stage, Map) and stage.journal:
        yield _Reopening(node, stage.journal, branch, rounds, parts_of(state)[0])
    for number, (source, at) in enumerate(zip(node.inputs, inputs, strict=True)):
        inner = rounds
        if isinstance(stage, Repeat):
            inner = (*rounds, _round(state))
        elif isinstance(stage, Mix):
            inner = (*rounds, _round(state and state[number] and state[number][3]))
        yield from _reopenings(source, at, (*branch, *stage.branches[number : number + 1]), inner)


def _round(state: Json) -> int:
    return int(state[0] if isinstance(state, list) else state or 0)


def _first_needed(scope: Scope, stage: _Reopening, state: State, reopenings: list[_Reopening]) -> float:
    """The lane that is furthest behind decides for all, since stages such as `take` exchange lanes."""
    epoch = state.epoch if state.taken is None else 0
    if scope.epoch < epoch:
        return math.inf
    if scope.epoch > epoch:
        return 0
    first = math.inf
    for each in reopenings:
        if (each.node, each.branch) != (stage.node, stage.branch):
            continue
        if scope.rounds > each.rounds or len(scope.rounds) != len(each.rounds):
            return 0
        if scope.rounds == each.rounds:
            first = min(first, each.mark * (1 if each.of_all_lanes else scope.lanes))
    return first

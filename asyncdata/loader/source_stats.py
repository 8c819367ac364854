"""Adds up what the sources of mixtures have given, over lanes and epochs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from asyncdata.loader.state import EpochPosition, State, Totals, added_up
from asyncdata.order.dealer import Dealer, Ended, LaneState, reach_of
from asyncdata.order.steps import StepPlan
from asyncdata.pipeline.chunks import Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.counts import counting_on, counts_at
from asyncdata.pipeline.node import Node
from asyncdata.stages.repeat import Repeat


@dataclass(frozen=True)
class SourceStats:
    """One source of a `mix`: what the delivered batches have drawn on, across epochs and resumes.

    Attributes:
        source: Its name or number in the mixture. Within another `mix`, `concat` or `zip`, that one's name
            and a slash come first.
        items: How many it has given.
        tokens: Their `size`, or else their ids after `tokenize` or from a token file, or else None.
        epochs: Its items over its length. Where only reading could tell that, its completed passes, in an
            average lane.
    """

    source: str
    items: int
    tokens: int | None
    epochs: float


def source_stats(root: Node, state: State, infos: Mapping[Any, Any]) -> tuple[SourceStats, ...]:
    totals = added_up([state.given, state.own, _of_epoch(root, state.position, ended=False)])
    found = []
    for names, mixture in zip(_names(root), root.mixtures, strict=True):
        for name, source in zip(names, mixture.inputs, strict=True):
            items, tokens, passes = totals.get(name) or (0, 0, 0.0)
            length = items and _length(source, RunContext(state.seed, infos=infos))
            epochs = items / length if length else round(passes, 6)
            found.append(SourceStats(name, round(items), round(tokens) or None, epochs))
    return tuple(found)


def after_epoch(root: Node, state: State, last: EpochPosition, ended: bool) -> State:
    """The state with another epoch among the earlier ones. `ended` says that it was not left early."""
    totals = _of_epoch(root, last, ended)
    if last.rank is None:
        return replace(state, given=added_up([state.given, totals]))
    return replace(state, own=added_up([state.own, totals]))


def only_counts(root: Node, lane: LaneState) -> LaneState:
    """What a saved state keeps of a lane: of one that has ended, no more than its counts."""
    if not isinstance(lane, Ended):
        return lane
    return Ended(lane.given, counting_on(root, lane.position)) if root.mixtures else None


def _of_epoch(root: Node, position: EpochPosition, ended: bool) -> Totals:
    lanes, names, parts = position.lanes or 1, list(_names(root)), []
    for number, lane in (position.at or {}).items():
        if lane is None or not _is_own(position, number):
            continue
        at: Position = lane.position if isinstance(lane, Ended) else (reach_of(lane) or lane)[1]
        counts = counts_at(root, counting_on(root, at) if ended or not lane else at)
        for mine, (_, split, sources, _) in zip(names, counts, strict=True):
            share = (split or lanes) / lanes  # Before a `take` or `zip`, each lane may run the whole mixture.
            rows = ([items * share, tokens * share, passes / lanes] for items, tokens, passes, _ in sources)
            parts.append(dict(zip(mine, rows, strict=True)))
    return added_up(parts)


def _is_own(position: EpochPosition, lane: int) -> bool:
    """Of the ranks that share a lane, the first counts it."""
    if position.rank is None:
        return True
    lanes, size = position.lanes or 1, position.world_size or 1
    if position.global_batch:
        return StepPlan(position.global_batch, 1, lanes, size, position.rank).is_first(lane)
    return Dealer(lanes, size, position.rank, position.pooled).is_first(lane)


def _names(node: Node, path: tuple[str, ...] = ()) -> Iterator[list[str]]:
    """Of the sources of each of `node.mixtures`."""
    branches = node.operator.branches
    for number, source in enumerate(node.inputs):
        yield from _names(source, (*path, *branches[number : number + 1]))
    if node.mixtures and node.mixtures[-1] is node:
        yield ["/".join([*path, name]) for name in branches]


def _length(source: Node, ctx: RunContext) -> int | None:
    """Of one pass."""
    while isinstance(source.operator, Repeat) or (source.inputs and source.operator.kind.one_to_one):
        [source] = source.inputs
    with suppress(KeyError):  # It needs a listing that has not been made.
        return source.length(ctx)
    return None

"""Counting an epoch's batches without reading them."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NoReturn

from asyncdata.loader.added_files import resumed_infos
from asyncdata.loader.cut import Cut
from asyncdata.loader.distributed.step_sync import UNEVEN
from asyncdata.loader.rank_steps import StepPosition
from asyncdata.loader.settings import Settings
from asyncdata.loader.state import EpochPosition, State
from asyncdata.loader.step_endings import epoch_extent, remaining
from asyncdata.order.dealer import Dealer
from asyncdata.pipeline.context import RunContext, SourceInfo
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.loop import LoopThread


def epoch_length(node: Node, infos: SourceInfos, state: State, dealer: Dealer, uneven: str | None) -> int:
    ctx = RunContext(state.seed, state.epoch, lanes=dealer.lanes, infos=_OnDemand(node, None, infos, state))
    if (lengths := _lane_lengths(node, ctx)) is None:
        _refuse_length(node)
    steps = dealer.steps(lengths)
    if uneven is None and min(steps) < max(steps):
        raise TypeError(UNEVEN)
    return steps[dealer.rank] if uneven == "allow" else max(steps) if uneven == "repeat" else min(steps)


def step_length(node: Node, infos: SourceInfos, state: State, settings: Settings) -> int:
    """The same under `global_batch`."""
    cut, ranks = settings.cut(node), settings.ranks.find()
    assert cut
    plan = settings.plan(cut, state.position, ranks)
    ending = settings.step_ending(cut, plan, ranks)
    if settings.steps_per_epoch:
        return epoch_extent(plan, ending, settings.steps_per_epoch, [])[1]
    if node.endless or not cut.counted or (cut.skips and ending == "allow"):
        _refuse_length(node)
    ctx = RunContext(state.seed, state.epoch, lanes=plan.lanes, infos=_OnDemand(node, cut, infos, state))
    return epoch_extent(plan, ending, *remaining(cut, ctx, StepPosition(plan, settings.repeats)))[1]


def _refuse_length(node: Node) -> NoReturn:
    why = "has no end" if node.endless else "has a length that only reading it could tell"
    raise TypeError(f"{node!r} {why}. For passes of a known length, pass steps_per_epoch.")


def ends_evenly(node: Node, ctx: RunContext, dealer: Dealer, position: EpochPosition) -> bool:
    """Whether it is certain that all ranks have equally many batches left."""
    if (lengths := _lane_lengths(node, ctx)) is None:
        return node.endless
    return len(set(dealer.steps(lengths, position.at if position.rank is None else None))) == 1


def _lane_lengths(node: Node, ctx: RunContext) -> list[int] | None:
    lengths = []
    for lane in range(ctx.lanes):
        if (length := node.length(replace(ctx, lane=lane))) is None:
            return None
        lengths.append(length)
    return lengths


class _OnDemand(dict[Operator, SourceInfo]):
    """Lists files only if the length turns out to depend on them."""

    def __init__(self, node: Node, cut: Cut | None, infos: SourceInfos, state: State) -> None:
        self._node, self._cut, self._infos, self._state = node, cut, infos, state

    def __missing__(self, operator: Operator) -> SourceInfo:
        self.update(self._made())
        return self[operator]

    def _made(self) -> Mapping[Operator, SourceInfo]:
        self._infos.make_now(summaries=self._state.position.data)
        infos = self._infos.matching(self._state.position.data)
        if all(info is self._infos.whole[source] for source, info in infos.items()):
            return infos
        with closing(LoopThread()) as loop:  # Files have been added, and may join within this epoch.
            return loop.call(
                partial(resumed_infos, self._node, self._cut, self._state, self._infos, loop.resources)
            )

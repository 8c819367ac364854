"""Chooses the round in which the files that a resume finds added join.

Lanes divide a round's files among them, so all must have the same files in it. It is therefore the first
round that no lane has drawn on. That follows from the job's state alone, and ranks need not talk.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from asyncdata.errors import warn
from asyncdata.loader.cut import Cut
from asyncdata.loader.state import State
from asyncdata.loader.work import InputCount
from asyncdata.pipeline.chunks import Json, Position, StartPosition
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.growth import Growth, Round, RoundReached
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import Meters
from asyncdata.stages.concat_zip import Concat
from asyncdata.stages.mix import Mix
from asyncdata.stages.repeat import Repeat, in_round

log = logging.getLogger("asyncdata")


class _Stand(NamedTuple):
    """Where one stage of one lane stands."""

    node: Node
    ctx: RunContext
    position: Position
    ahead: int = 0
    """How many outputs beyond its position must stay the same, as some have been delivered."""
    passed: Round | None = None
    """Set if it has ended: the round of the `concat` that has gone on to a later input."""


async def resumed_infos(
    node: Node,
    cut: Cut | None,
    state: State,
    sources: SourceInfos,
    resources: Resources,
    meters: Meters | None = None,
) -> Mapping[Operator, Any]:
    """The data of each source in each round, from the state's on."""
    position, repeated = state.position, _repeated(node)
    ctx = RunContext(
        state.seed,
        state.epoch if state.taken is None else 0,
        lanes=position.lanes or 1,
        all_tokens=position.all_tokens,
        resources=resources,
    )
    data = position.data
    if any("earlier" in summary for summary in data or ()) and (stands := _stands(node, cut, ctx, state)):
        data = [_still_needed(*pair, stands) for pair in zip(node.listers(), data, strict=True)]
    infos: dict[Operator, Any] = dict(await sources.confirmed(resources, data, meters))
    grown = [source for source in repeated if _growth(infos[source]).latest is not sources.whole[source]]
    if grown and position.rank is not None:
        warn(
            f"The files that are newer than the state stay out of {grown[0]!r}, as a local state does not "
            "tell in which round the other ranks are. Join the states of all ranks with merge_states."
        )
    if not (grown and (stands := _stands(node, cut, ctx, state))):
        return infos
    joins = {source: round for source in grown if (round := _next_round(source, infos[source], stands))}
    for stand in stands:
        replays = stand.ahead and not stand.node.live  # Opening a live stream would use up its items.
        if replays and any(source in joins for source in _repeated(stand.node)):
            await _put_off(joins, stand, infos)
    for source, round in joins.items():
        log.info("The files that were added to %r join in round %s.", source, ".".join(map(str, round)))
        infos[source] = _joined(infos[source], round, sources.whole[source])
    return infos


def _repeated(node: Node) -> list[Operator]:
    """The sources of files that it reads again and again."""
    repeating = (each for each in node.nodes() if each.operator.kind is Kind.REPEATING)
    return list(dict.fromkeys(source for each in repeating for source in each.listers()))


def _stands(node: Node, cut: Cut | None, ctx: RunContext, state: State) -> list[_Stand]:
    """Of all stages in all lanes, or none if some lane is unknown or has no round left."""
    position = state.position
    at = position.at or {0: [0, None]}
    if position.rank is not None:
        return []
    stands: list[_Stand] = []
    for number, lane in sorted(at.items()):
        spans = lane[3] if lane and lane[2:] else []
        if lane is None or any(stop is None for _, stop, _ in spans):
            return []
        if cut:
            counts, start = cut.split(lane[0], lane[1])
            step = -(-(position.global_batch or 0) // ctx.lanes) if position.within else 0
            ahead = max([step, *map(_settled_ahead, counts)])
            stands += _walk(_Stand(cut.order, replace(ctx, lane=number, replayed=True), start, ahead))
        else:
            ahead = max((stop - lane[0] for _, stop, _ in spans), default=0)
            stands += _walk(_Stand(node, replace(ctx, lane=number, shared=bool(spans)), lane[1], ahead))
    return stands


def _settled_ahead(count: InputCount) -> int:
    return max(count.gaps, default=count.start - 1) + 1 - count.start


def _walk(stand: _Stand) -> Iterator[_Stand]:
    """A stage and all before it, each with the context in which a run would open it."""
    node, ctx, position, ahead, passed = stand
    stage: Any = node.operator
    state, *starts = node.parts(position)
    # A mapper's state names the inputs that it relies on. Others have read them by their next output.
    replays = position and stage.kind.replays and not isinstance(stage, Mapper)
    yield stand._replace(ahead=max(ahead, 1)) if replays else stand
    ahead = _settled_ahead(InputCount.of(state)) if isinstance(stage, Mapper) else 0
    for number, upstream in enumerate(node.upstreams(ctx, StartPosition(position))):
        inner, ended = upstream.ctx, passed
        if isinstance(stage, Repeat | Mix):
            round = state and (state[number][3] if isinstance(stage, Mix) else state)
            inner = in_round(inner, round[0] if isinstance(round, list) else round or 0, inner.lane)
        elif isinstance(stage, Concat) and number < (state or 0):
            ended = ctx.rounds
        elif stage.name in ("take", "skip", "deal") and state:
            lane = stage.numbers[ctx.lane :: ctx.lanes].start % ctx.lanes
            inner = replace(inner, lane=lane) if state[1] else replace(inner, lane=0, lanes=1)
        yield from _walk(_Stand(upstream.node, inner, starts[number], ahead, ended))


def _still_needed(source: Operator, summary: Json, stands: list[_Stand]) -> Json:
    """A summary without the listings of rounds that all lanes have left."""
    oldest = min(stand.ctx.rounds for stand in stands if stand.node.operator is source)
    earlier = [entry for entry in summary.get("earlier", ()) if oldest < tuple(entry[0])]
    return {**summary, "earlier": earlier}


def _next_round(source: Operator, info: Any, stands: list[_Stand]) -> Round | None:
    """The first one after those that positions name, if there can be one."""
    mine = [stand for stand in stands if stand.node.operator is source and stand.ctx.rounds]
    rounds = [stand.ctx.rounds if stand.passed is None else stand.passed for stand in mine]
    if not all(rounds):
        return None
    return max([*(_after(round, 1) for round in rounds), *(until for until, _ in _growth(info).earlier)])


async def _put_off(joins: dict[Operator, Round], stand: _Stand, infos: Mapping[Operator, Any]) -> None:
    """Move `joins` beyond the rounds that a stage needs for its next outputs.

    Only running it tells which those are. How far it reads ahead depends on timing. But an error comes after
    all the items before it, so whether those rounds suffice does not.
    """
    stride = 1
    while True:
        limited = {source: _joined(infos[source], round, None) for source, round in joins.items()}
        ctx = replace(stand.ctx, infos={**infos, **limited}, demand=Demand(()), dry=True)
        try:
            left = stand.ahead
            async with aclosing(stand.node.open(ctx, stand.position)) as chunks:
                while left > 0 and (chunk := await anext(chunks, None)):
                    left -= len(chunk.items)
            return
        except RoundReached as reached:
            joins[reached.source] = _after(reached.round, stride)
            stride *= 2  # A buffer may hold thousands of rounds of a small source.


def _after(round: Round, stride: int) -> Round:
    return (*round[:-1], round[-1] + stride)


def _growth(info: Any) -> Growth:
    return info if isinstance(info, Growth) else Growth((), info)


def _joined(info: Any, round: Round, latest: Any) -> Growth:
    """`info` up to a round, and from then on `latest`."""
    earlier, before = _growth(info).earlier, _growth(info).latest
    assert before is not None
    return Growth(earlier if earlier and earlier[-1][0] == round else (*earlier, (round, before)), latest)

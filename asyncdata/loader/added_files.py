"""Chooses the round in which the files that a resume finds added join.

Lanes divide a round's files among them, so all must have the same files in it. It is therefore the first
round that no lane has drawn on. That follows from the job's state alone, and ranks need not talk.
No stage is run for it: a position that relies on later input says how far. See `Node.rounds`.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from asyncdata.errors import warn
from asyncdata.loader.cut import Cut
from asyncdata.loader.state import EpochPosition, State
from asyncdata.order.dealer import reach_of
from asyncdata.pipeline.chunks import Json, Position
from asyncdata.pipeline.growth import Growth, Round, furthest
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Lister, Operator
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import Meters
from asyncdata.stages.mix import Mix
from asyncdata.stages.repeat import Repeat

log = logging.getLogger("asyncdata")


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
    data, lanes = position.data, _lanes(position)
    if lanes and any("earlier" in summary for summary in data or ()):
        opened = [each for lane in lanes for each in _reopenings(node, lane[1])]
        data = [_still_needed(*pair, opened) for pair in zip(node.listers(), data, strict=True)]
    infos: dict[Operator, Any] = dict(await sources.confirmed(resources, data, meters))
    for source in dict.fromkeys(node.listers()):
        if _growth(infos[source]).latest is sources.whole[source]:
            continue
        newer = f"{source!r} has files that are newer than the state."
        if source in repeated and position.rank is not None:
            warn(
                f"{newer} They stay out of this epoch's rounds, as a local state does not tell in which "
                "round the other ranks are. Join the states of all ranks with merge_states."
            )
        elif source not in repeated:
            warn(f"{newer} They join in the next epoch.")
        elif round := _next_round(
            source, infos[source], node, [_relied_on(node, cut, position, x) for x in lanes]
        ):
            warn(f"{newer} They join in round {'.'.join(map(str, round))}.")
            infos[source] = _joined(infos[source], round, sources.whole[source])
        else:
            warn(f"{newer} They join in the next epoch, or once a later state is resumed.")
            log.info("The state names no round of %r that is free for the added files.", source)
    return infos


def _repeated(node: Node) -> list[Operator]:
    """The sources of files that it reads again and again."""
    repeating = (each for each in node.nodes() if each.operator.kind is Kind.REPEATING)
    return [source for each in repeating for source in each.listers()]


def _lanes(position: EpochPosition) -> list[list[Any]]:
    """The states of all lanes, or none if some lane is unknown or has no round left."""
    lanes = list((position.at or {0: [0, None]}).values())
    if position.rank is not None or any(
        not lane or any(stop is None for stop in _stops(lane)) for lane in lanes
    ):
        return []
    return [lane for lane in lanes if lane]


def _stops(lane: list[Any]) -> list[Any]:
    """Where the batches end that ranks have delivered beyond a lane's position."""
    return [stop for _, stop, _ in lane[3]] if lane[2:] else []


def _relied_on(node: Node, cut: Cut | None, position: EpochPosition, lane: list[Any]) -> list[Round]:
    """What `Node.rounds` gives for all that a lane has delivered."""
    unknown: list[Round] = [()] * len(node.listers())
    places, reach, stops = [lane[:2]], reach_of(lane), _stops(lane)
    if stops or (cut and position.within):
        if not reach or reach[0] < max(stops, default=0):
            return unknown
        places.append(reach)
    if not cut:
        return furthest(*(node.rounds(at) for _, at in places))
    splits = [cut.split(*place) for place in places]
    if any(count.gaps for counts, _ in splits for count in counts):
        return unknown
    return furthest(*(cut.order.rounds(at) for _, at in splits))


def _reopenings(node: Node, position: Position, rounds: Round = ()) -> Iterator[tuple[Operator, Round]]:
    """Each source of files, with the round in which a run would open it."""
    stage, (state, *starts) = node.operator, node.parts(position)
    if isinstance(stage, Lister):
        yield stage, rounds
    for number, (source, start) in enumerate(zip(node.inputs, starts, strict=True)):
        inner = rounds
        if isinstance(stage, Repeat | Mix):
            round = state and (state[number][3] if isinstance(stage, Mix) else state)
            inner = (*rounds, round[0] if isinstance(round, list) else round or 0)
        yield from _reopenings(source, start, inner)


def _still_needed(source: Operator, summary: Json, opened: list[tuple[Operator, Round]]) -> Json:
    """A summary without the listings of rounds that all lanes have left."""
    oldest = min(round for each, round in opened if each is source)
    earlier = [entry for entry in summary.get("earlier", ()) if oldest < tuple(entry[0])]
    return {**summary, "earlier": earlier}


def _next_round(source: Operator, info: Any, node: Node, lanes: list[list[Round]]) -> Round | None:
    """The first one after those that the lanes rely on, if there can be one."""
    in_rounds = [each is source and bool(round) for each, round in _reopenings(node, None)]
    rounds = [round for lane in lanes for round, mine in zip(lane, in_rounds, strict=True) if mine]
    if not (rounds and all(rounds)):
        return None
    following = [(*round[:-1], round[-1] + 1) for round in rounds]
    return max([*following, *(until for until, _ in _growth(info).earlier)])


def _growth(info: Any) -> Growth:
    return info if isinstance(info, Growth) else Growth((), info)


def _joined(info: Any, round: Round, latest: Any) -> Growth:
    """`info` up to a round, and from then on `latest`."""
    earlier, before = _growth(info).earlier, _growth(info).latest
    return Growth(earlier if earlier and earlier[-1][0] == round else (*earlier, (round, before)), latest)

"""A source whose data grows from one round to a later one, because a resume has found files added."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext, SourceInfo
from asyncdata.pipeline.operator import Operator

Round: TypeAlias = tuple[int, ...]
"""As in `Context.rounds`. A lane goes through them in the order in which tuples compare."""


def furthest(*lists: Sequence[Sequence[int]]) -> list[Round]:
    """For each source, the latest of its rounds. One that is cut short stands for all that begin so."""
    return [tuple(max(rounds, key=lambda round: (*round, math.inf))) for rounds in zip(*lists, strict=True)]


@dataclass(frozen=True, eq=False)
class Growth:
    """Stands for a source's `SourceInfo`. Its summary is the latest one's, with the others as "earlier"."""

    earlier: tuple[tuple[Round, SourceInfo], ...]
    """Each with the first round in which it no longer holds."""
    latest: SourceInfo

    def summary(self) -> Json:
        earlier = [[list(until), info.summary()] for until, info in self.earlier]
        return self.latest.summary() | {"earlier": earlier}


def info_in_round(ctx: RunContext, source: Operator) -> Any:
    """The `SourceInfo` that holds in the context's round."""
    if not isinstance(info := ctx.infos[source], Growth):
        return info
    return next((each for until, each in info.earlier if ctx.rounds < until), info.latest)


def steady_until(ctx: RunContext, sources: list[Any], number: int) -> float:
    """For a stage that repeats these sources: the first round after `number` that may have other data."""
    depth, infos = len(ctx.rounds), [ctx.infos[source] for source in sources]
    changes = [until for info in infos if isinstance(info, Growth) for until, _ in info.earlier]
    rounds = [at[depth] + n for at in changes if at[:depth] == ctx.rounds and at[depth:] for n in (0, 1)]
    return min((each for each in rounds if each > number), default=math.inf)


def steady_from(ctx: RunContext, sources: list[Any]) -> int:
    """For a stage that repeats these sources: its first round from which their data stays the same."""
    depth, infos = len(ctx.rounds), [ctx.infos[source] for source in sources]
    changes = [until for info in infos if isinstance(info, Growth) for until, _ in info.earlier]
    return max((at[depth] + 1 for at in changes if at[:depth] == ctx.rounds and at[depth:]), default=0)

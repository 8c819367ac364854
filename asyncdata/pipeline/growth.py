"""A source whose data grows from one round to a later one, because a resume has found files added."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext, SourceInfo
from asyncdata.pipeline.operator import Operator

Round: TypeAlias = tuple[int, ...]
"""As in `Context.rounds`. A lane goes through them in the order in which tuples compare."""


class RoundReached(Exception):
    """A source was opened in a round whose data is still undecided."""

    def __init__(self, source: Operator, round: Round) -> None:
        super().__init__()
        self.source, self.round = source, round


@dataclass(frozen=True, eq=False)
class Growth:
    """Stands for a source's `SourceInfo`. Its summary is the latest one's, with the others as "earlier"."""

    earlier: tuple[tuple[Round, SourceInfo], ...]
    """Each with the first round in which it no longer holds."""
    latest: SourceInfo | None
    """None while it is undecided."""

    def summary(self) -> Json:
        assert self.latest is not None
        earlier = [[list(until), info.summary()] for until, info in self.earlier]
        return self.latest.summary() | {"earlier": earlier}


def info_in_round(ctx: RunContext, source: Operator) -> Any:
    """The `SourceInfo` that holds in the context's round."""
    if not isinstance(info := ctx.infos[source], Growth):
        return info
    found = next((each for until, each in info.earlier if ctx.rounds < until), info.latest)
    if found is None:
        raise RoundReached(source, ctx.rounds)
    return found


def steady_from(ctx: RunContext, sources: list[Any]) -> int:
    """For a stage that repeats these sources: its first round from which their data stays the same."""
    depth, infos = len(ctx.rounds), [ctx.infos[source] for source in sources]
    changes = [until for info in infos if isinstance(info, Growth) for until, _ in info.earlier]
    return max((at[depth] + 1 for at in changes if at[:depth] == ctx.rounds and at[depth:]), default=0)

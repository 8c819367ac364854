"""Reading the whole job's stream in every lane, for stages that count or pair its items."""

from dataclasses import replace

from asyncdata.core.context import Scope
from asyncdata.core.node import Inlet
from asyncdata.core.operator import Operator
from asyncdata.core.wording import warn


def unsplit(ctx: Scope) -> Scope:
    return replace(ctx, lane=0, lanes=1, shared=ctx.shared or ctx.lanes > 1)


def open_unsplit(stage: Operator, source: Inlet) -> None:
    lanes = source.ctx.lanes
    costly = [operator for operator in source.node.operators() if operator.costly]
    if lanes > 1 and costly:
        warn(
            f"{stage!r} counts over the whole job, so each of the {lanes} lanes repeats the work of "
            f"{costly[-1]!r}. Where you can, put it earlier in the pipeline."
        )
    source.ctx = unsplit(source.ctx)

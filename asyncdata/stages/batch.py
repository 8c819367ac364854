"""Items into lists."""

from contextlib import aclosing
from typing import Any, TypeVar

from asyncdata import checks
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.node import Node, Upstream, at
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Pipeline, Stage
from asyncdata.pipeline.segment import Batcher

T = TypeVar("T")


class Gathering(Stage[Any, list[Any]]):
    """A stage that gives lists of its input's items. It exists for type checkers."""

    def __call__(self, source: Pipeline[T], /) -> Pipeline[list[T]]:
        return super().__call__(source)


def batch(size: int, *, drop_last: bool = False) -> Gathering:
    """Gather items into lists of `size`. A lane's last list may be shorter, unless `drop_last` drops it."""
    return Gathering(_Batch(checks.whole("batch's size", size), bool(drop_last)))


@operator
class _Batch(Batcher):
    name = "batch"

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        count = 0
        async with aclosing(self.batches(source)) as lists:
            async for batches in lists:
                ends = range(count + len(batches[0]), source.count + 1, self.size)[: len(batches)]
                count = ends[-1]
                yield source.output(batches, at(ends))
                del batches

    def demand(self, ctx: RunContext) -> Demand:
        demand = ctx.demand
        return Demand(demand.kept, demand.span * self.size, rows=self.size if demand.stacked else 0)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"size": self.size, "drop_last": self.drop_last} if replayed else {}

    def length(self, ctx: RunContext, source: Node) -> int | None:
        if (count := source.length(ctx)) is None:
            return None
        return count // self.size if self.drop_last else -(-count // self.size)

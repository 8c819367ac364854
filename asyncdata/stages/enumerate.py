"""Numbering items."""

from typing import Any, TypeVar

from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Upstream, at
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Pipeline, Stage

T = TypeVar("T")


class Numbering(Stage[Any, tuple[int, Any]]):
    """A stage that gives its input's items with numbers. It exists for type checkers."""

    def __call__(self, source: Pipeline[T], /) -> Pipeline[tuple[int, T]]:
        return super().__call__(source)


def enumerate() -> Numbering:
    """Give `(n, item)`. The numbers are unique over the job in each epoch, and consecutive with one lane."""
    return Numbering(Enumerate())


@operator
class Enumerate(Operator):
    name = "enumerate"
    kind = Kind.ONE_TO_ONE

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        source.count_from(state or 0)
        async for items in source:
            counts = range(source.count - len(items) + 1, source.count + 1)
            numbers = range((counts[0] - 1) * ctx.lanes + ctx.lane, source.count * ctx.lanes, ctx.lanes)
            yield source.output(list(zip(numbers, items, strict=True)), at(counts, counts))

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return state

"""Numbering items."""

from typing import Any, TypeVar

from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.node import Inlet, at
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Pipeline, Stage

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
    one_to_one = True

    async def run(self, ctx: Scope, own: Json, source: Inlet) -> Chunks:
        source.count_from(own or 0)
        async for items in source:
            counts = range(source.count - len(items) + 1, source.count + 1)
            numbers = range((counts[0] - 1) * ctx.lanes + ctx.lane, source.count * ctx.lanes, ctx.lanes)
            yield source.output(list(zip(numbers, items, strict=True)), at(counts, counts))

    def carry(self, own: Json, before: Json, changed: bool) -> Json:
        return own

"""Items into lists."""

from typing import Any, TypeVar

from asyncdata import checks
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node, Upstream, at
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Pipeline, Stage

T = TypeVar("T")


class Gathering(Stage[Any, list[Any]]):
    """A stage that gives lists of its input's items. It exists for type checkers."""

    def __call__(self, source: Pipeline[T], /) -> Pipeline[list[T]]:
        return super().__call__(source)


def batch(size: int, *, drop_last: bool = False) -> Gathering:
    """Gather items into lists of `size`. A lane's last list may be shorter, unless `drop_last` drops it."""
    return Gathering(_Batch(checks.whole("batch's size", size), bool(drop_last)))


@operator
class _Batch(Operator):
    name = "batch"
    kind = Kind.REGROUPING
    size: int
    drop_last: bool = False

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        size = self.size
        held: list[Any] = []
        async for items in source:
            held += items
            if ends := range(source.count - len(held) + size, source.count + 1, size):
                batches = [held[i * size : (i + 1) * size] for i in range(len(ends))]
                del held[: len(ends) * size]
                yield source.output(batches, at(ends))
        if held and not self.drop_last:
            yield source.output([held], at([source.count]))

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"size": self.size, "drop_last": self.drop_last} if replayed else {}

    def length(self, ctx: RunContext, source: Node) -> int | None:
        if (count := source.length(ctx)) is None:
            return None
        return count // self.size if self.drop_last else -(-count // self.size)

"""Running ahead of the consumer."""

from collections.abc import Sequence

from asyncdata.core import checks
from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.node import Inlet, Node
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Keeping


def prefetch(count: int) -> Keeping:
    """Keep the earlier stages running until `count` items wait here."""
    return Keeping(_Prefetch(checks.whole("prefetch's count", count, least=0)))


@operator
class _Prefetch(Operator):
    name = "prefetch"
    transparent = True
    count: int

    async def run(self, ctx: Scope, own: Json, source: Inlet) -> Chunks:
        source.run_ahead(self.count)
        while chunk := await source.read():
            yield chunk

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return inputs[0]

    def length(self, ctx: Scope, source: Node) -> int | None:
        return source.length(ctx)

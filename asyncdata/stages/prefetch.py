"""Running ahead of the consumer."""

from asyncdata.core import checks
from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.node import Inlet
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Keeping


def prefetch(count: int) -> Keeping:
    """Keep the earlier stages running until `count` items wait here."""
    return Keeping(Prefetch(checks.whole("prefetch's count", count, least=0)))


@operator
class Prefetch(Operator):
    name = "prefetch"
    transparent = one_to_one = True
    count: int

    async def run(self, ctx: Scope, own: Json, source: Inlet) -> Chunks:
        source.run_ahead(self.count)
        while chunk := await source.read():
            yield chunk

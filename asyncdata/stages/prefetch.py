"""Running ahead of the consumer."""

from asyncdata import checks
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Keeping
from asyncdata.pipeline.upstream import Upstream


def prefetch(count: int) -> Keeping:
    """Keep the earlier stages running until `count` items wait here."""
    return Keeping(Prefetch(checks.whole("prefetch's count", count, least=0)))


@operator
class Prefetch(Operator):
    name = "prefetch"
    kind = Kind.TRANSPARENT
    count: int

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        if source.quota:
            source.quota.follow(lambda outputs: outputs, ahead=self.count)
        source.run_ahead(self.count)
        while chunk := await source.read():
            yield chunk

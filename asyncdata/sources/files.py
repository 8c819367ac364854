"""Files as items."""

from collections.abc import Mapping, Sequence
from typing import Any

from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.sources.items import deal
from asyncdata.sources.listed import Listed, Origins, Urls, check_access
from asyncdata.storage import File, Transfer, check_urls

_STEP = 512


def files(
    urls: Urls,
    *,
    shuffle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> Pipeline[File]:
    """A `File` for each object, without reading it. `fetch` downloads them.

    Args:
        urls: A path, URL, folder, glob or brace range, or a list of them.
        shuffle: Give them in a new random order each epoch, instead of name order.
        storage_options: Credentials and endpoints, spelled as in fsspec.
        transfer: How bytes are moved.
    """
    options = check_access("files", storage_options, transfer)
    return Pipeline(Node(_Files(check_urls(urls), options, transfer, bool(shuffle))))


@operator
class _Files(Listed):
    name = "files"
    shuffle: bool = False

    async def run(self, ctx: RunContext, state: Json) -> Chunks:
        listing, origins = self.listing(ctx), Origins.of(ctx.resources)
        async for indexes, after in deal(ctx, len(listing), self.shuffle, state, _STEP):
            found = listing.take(indexes)
            if self.storage_options or self.transfer:
                origins.add((file.url for file in found), self.storage(ctx.resources))
            yield Chunk(found, after)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"shuffle": self.shuffle}

    def length(self, ctx: RunContext) -> int:
        return len(range(ctx.lane, len(self.listing(ctx)), ctx.lanes))

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return True

    @property
    def random(self) -> bool:
        return self.shuffle

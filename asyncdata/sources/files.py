"""Files as items, and what all sources that list files have in common."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from asyncdata.errors import redact
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.growth import info_in_round
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Lister, operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.supply import FirstLanes, Supply
from asyncdata.runtime.loop import Resources
from asyncdata.sources.dealing import deal
from asyncdata.sources.manifests import find_files
from asyncdata.storage import (
    File,
    Listing,
    Storage,
    Transfer,
    absolute,
    check_urls,
    origin_of,
    public_url,
)
from asyncdata.storage.file import SavedVersion, handed_out
from asyncdata.storage.open_options import OpenOptions
from asyncdata.storage.options import check_access as check_access

Urls: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_STEP = 512


@operator
class FileSource(Lister):
    urls: tuple[str, ...]
    storage_options: dict[str, Any] | None = None
    transfer: Transfer | None = None

    async def source_info(self, resources: Resources) -> Listing:
        return await find_files(self, resources)

    async def sample(self, resources: Resources, info: Listing) -> None:
        if info.content is None:
            info.content = await asyncio.gather(*map(self.storage(resources).digest, info.samples()))

    def storage(self, resources: Resources) -> Storage:
        return Storage.of(resources, self.storage_options, self.transfer)

    def hand_out(self, files: Iterable[File]) -> list[File]:
        """Files for samples: they show no secret, and `open` with this source's options."""
        return handed_out(files, OpenOptions.of(self.storage_options, self.transfer))

    def listing(self, ctx: RunContext) -> Listing:
        listing: Listing = info_in_round(ctx, self)
        return listing


class ListedBuckets:
    """How each bucket was reached when it was listed, so that `fetch` need not be told again."""

    def __init__(self) -> None:
        self._storages: dict[str, Storage] = {}
        self._manifests: dict[str, Storage] = {}

    @classmethod
    def of(cls, resources: Resources) -> "ListedBuckets":
        return resources.shared(cls, cls)

    def add(self, urls: Iterable[str], storage: Storage) -> None:
        self._storages.update(dict.fromkeys(map(origin_of, urls), storage))

    def add_manifest(self, url: str, storage: Storage) -> None:
        """If `url` is a manifest, its files are reached in this way, wherever they lie."""
        self._manifests[public_url(absolute(url))] = storage

    def find(self, file: File, default: Storage) -> Storage:
        if isinstance(file.version, SavedVersion) and file.version.manifest in self._manifests:
            return self._manifests[file.version.manifest]
        return self._storages.get(origin_of(file.url), default) if self._storages else default


@display.arguments.register
def _arguments(stage: FileSource) -> dict[str, Any]:
    return {
        **display.field_values(stage),
        "urls": redact(stage.urls[0]) if len(stage.urls) == 1 else list(map(redact, stage.urls)),
    }


def files(
    urls: Urls,
    *,
    shuffle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> Pipeline[File]:
    """A `File` for each object, without reading it. `fetch` downloads them.

    Args:
        urls: A path, URL, folder, glob or brace range, a list of them, or a manifest.
        shuffle: Give them in a new random order each epoch, instead of name order.
        storage_options: Credentials and endpoints, spelled as in fsspec.
        transfer: How bytes are moved.
    """
    options = check_access("files", storage_options, transfer, urls := check_urls(urls))
    return Pipeline(Node(Files(urls, options, transfer, bool(shuffle))))


@operator
class Files(FileSource):
    name = "files"
    shuffle: bool = False

    async def run(self, ctx: RunContext, state: Json) -> Chunks:
        listing, buckets = self.listing(ctx), ListedBuckets.of(ctx.resources)
        async for indexes, after in deal(ctx, len(listing), self.shuffle, state, _STEP):
            found = listing.take(indexes)
            if self.storage_options or self.transfer:
                buckets.add((file.url for file in found), self.storage(ctx.resources))
            origins: list[Origin] | None = None
            if ctx.origins:
                origins = [((public_url(file.url), 0),) for file in found]
            yield Chunk(self.hand_out(found), after, origins)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"shuffle": self.shuffle}

    def length(self, ctx: RunContext) -> int:
        return len(range(ctx.lane, len(self.listing(ctx)), ctx.lanes))

    async def supply(self, ctx: RunContext) -> Supply:
        return FirstLanes(len(self.listing(ctx)))

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return True

    @property
    def random(self) -> bool:
        return self.shuffle

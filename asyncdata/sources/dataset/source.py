"""The source that asks the layouts, and reads what they find as `read` would."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from asyncdata import checks
from asyncdata.errors import FormatError, StateError, StorageError, brief, redact
from asyncdata.formats import Format, check_format
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.skip import ErrorBudget, OnError, skips
from asyncdata.pipeline.supply import FirstLanes, Supply
from asyncdata.runtime.loop import Resources
from asyncdata.sources.dataset import delta, folder_metadata, folders, hub, mds, saved
from asyncdata.sources.dataset.folder_samples import lane_samples, samples_of
from asyncdata.sources.dataset.layout import Data, Request, Root
from asyncdata.sources.files import ListedBuckets, check_access
from asyncdata.sources.kept_files import keep_bytes
from asyncdata.sources.partitions import partitioned
from asyncdata.sources.read import Read, check_order, pipeline_of
from asyncdata.storage import Listing, Transfer, absolute, check_urls
from asyncdata.storage.file import folder_of
from asyncdata.storage.listing import Layout
from asyncdata.storage.patterns import is_glob

LAYOUTS: list[Callable[[Request], Awaitable[Data | None]]] = [
    delta.find,
    saved.find,
    mds.find,  # Last, since it lists the folder to find splits.
]


def dataset(
    url: str | os.PathLike[str],
    *,
    config: str | None = None,
    split: str | None = None,
    version: int | None = None,
    format: str | Format | Callable[..., Iterable[Any]] | None = None,
    shuffle: bool = False,
    block_size: int | str | None = None,
    shuffle_files: bool = False,
    interleave: int | None = None,
    on_error: OnError = "raise",
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> Pipeline[Any]:
    """The samples of a published data set, whose own manifest tells which files count and how to read them.

    Args:
        url: Its folder on any store, or a repository such as "hf://datasets/owner/name@revision". Or the
            `metadata` file of a folder of media, for only the files that it names.
        config: One of a repository's configs. The default is the card's default, or the only one.
        split: One of its splits. The default is the only one.
        version: Of a Delta table. The default is a loaded state's, or else the latest at the start.
        format: In place of the one that the data set implies, as in `Parquet(columns=["text"])`.
        shuffle: As for `read`.
        block_size: As for `read`.
        shuffle_files: As for `read`.
        interleave: As for `read`.
        on_error: As for `read`.
        storage_options: Credentials and endpoints, spelled as in fsspec.
        transfer: How bytes are moved.
    """
    order = check_order("dataset", shuffle, block_size, shuffle_files, interleave, on_error)
    urls = check_names("dataset", url, config, split)
    options = check_access("dataset", storage_options, transfer, urls)
    source = Dataset(
        urls,
        options,
        transfer,
        check_format(format),
        config=config,
        split=split,
        version=check_version("dataset", version),
        **order,
    )
    return pipeline_of(source, source.shuffle)


def check_names(stage: str, url: Any, config: Any, split: Any) -> tuple[str, ...]:
    if isinstance(url, Pipeline):
        raise TypeError(f"{stage} needs a URL, not a pipeline. Write {stage}(url, config=..., split=...).")
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"{stage} needs the one folder of a data set, not {brief(url)}. For files, use read.")
    for name, value in ("config", config), ("split", split):
        if not isinstance(value, str | None):
            raise TypeError(f"{stage}'s {name} must be a name, not {brief(value)}.")
    return check_urls(url)


def check_version(stage: str, version: Any) -> int | None:
    return None if version is None else checks.whole(f"{stage}'s version", version, 0)


@operator
class Dataset(Read):
    name = "dataset"
    config: str | None = None
    split: str | None = None
    version: int | None = None

    async def source_info(self, resources: Resources) -> Listing:
        return await self.find(resources)

    async def source_info_at(self, resources: Resources, snapshot: Json) -> Listing:
        try:
            return await self.find(resources, snapshot)
        except (FormatError, StorageError) as error:
            raise StateError(
                f"The state was saved with version {snapshot.get('version')} of {self!r}: {error} To begin "
                "again on another version, name it with version=, and load with strict=False."
            ) from None

    async def find(self, resources: Resources, pinned: Json = None) -> Listing:
        try:
            return await self.ask_layouts(self.root(resources), pinned)
        except StorageError:
            if not self._metadata:
                await self._refuse_files(resources)
            raise

    def root(self, resources: Resources) -> Root:
        url = folder_of(absolute(self.urls[0])) if self._metadata else self.urls[0]
        return Root(url, self.storage(resources), resources.threads)

    @property
    def _metadata(self) -> str | None:
        name = os.path.basename(self.urls[0])
        return name if name.lower() in folder_metadata.NAMES else None

    @property
    def takes_latest(self) -> bool:
        return self.version is None

    async def ask_layouts(self, root: Root, pinned: Json = None) -> Listing:
        request = Request(
            root,
            self.config,
            self.split,
            self.format,
            self.storage_options,
            pinned,
            skips(self),
            self.version,
            self._metadata,
        )
        for layout in [folders.by_metadata] if self._metadata else LAYOUTS:
            if data := await layout(request):
                break
        else:
            data = await hub.find(request)
        if self.version is not None and "table" not in data.identity:
            raise FormatError(f"{root.shown} is not a Delta table, so it has no version={self.version}.")
        listing = await root.threads.run(data.files.select, range(len(data.files)))
        if data.format_of is None and data.samples is None:
            listing = await root.threads.run(partitioned, listing, [root.url], self.format)
        listing.layout = Layout(data.identity, data.format_of, data.samples)
        listing.gzipped = root.storage.gzipped
        return listing

    async def _refuse_files(self, resources: Resources) -> None:
        """Raises if the URL stands for files, and so is no folder."""
        url = self.urls[0]
        with suppress(StorageError):
            if is_glob(url) or "{" in url:
                found = not await self.root(resources).files()
            else:
                found = not url.endswith("/") and bool(await self.storage(resources).stat(absolute(url)))
            if found:
                raise FormatError(
                    f"dataset needs a data set's folder, and {redact(url)} is none. For a file or a glob, "
                    "use read."
                )

    def run(self, ctx: RunContext, state: Json) -> Chunks:
        if not (samples := samples_of(listing := self.listing(ctx))):
            return super().run(ctx, state)
        if self.storage_options or self.transfer:  # A later `fetch` may download the videos.
            ListedBuckets.of(ctx.resources).add(self.urls, self.storage(ctx.resources))
        return lane_samples(ctx, state, listing, samples, self, ErrorBudget(ctx, self, self.on_error))

    def length(self, ctx: RunContext) -> int | None:
        samples = None if skips(self) else samples_of(self.listing(ctx))
        return len(range(ctx.lane, samples.count(self.listing(ctx)), ctx.lanes)) if samples else None

    async def supply(self, ctx: RunContext) -> Supply | None:
        if not (samples := samples_of(listing := self.listing(ctx))):
            return await super().supply(ctx)
        await keep_bytes(ctx, listing, self.storage(ctx.resources))
        return FirstLanes(samples.count(listing))

    def extent(self, ctx: RunContext, state: Json) -> tuple[int, int]:
        if not (samples := samples_of(listing := self.listing(ctx))):
            return super().extent(ctx, state)
        total = listing.summary()["bytes"]
        return total * (state or 0) // samples.count(listing), total // ctx.lanes

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {**super().describe(replayed), "config": self.config, "split": self.split}

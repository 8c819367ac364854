"""The source that asks the layouts, and reads what they find as `read` would."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from asyncdata.errors import FormatError, StateError, StorageError, brief
from asyncdata.formats import Format, check_format
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.skip import OnError
from asyncdata.runtime.loop import Resources
from asyncdata.sources.dataset import hub
from asyncdata.sources.dataset.layout import Data, Request, Root
from asyncdata.sources.files import check_access
from asyncdata.sources.read import Read, check_order, pipeline_of
from asyncdata.storage import Listing, Transfer, check_urls
from asyncdata.storage.listing import Layout

LAYOUTS: list[Callable[[Request], Awaitable[Data | None]]] = [
    # A Delta table, MDS, save_to_disk; the Hub's takes whatever is left.
]


def dataset(
    url: str | os.PathLike[str],
    *,
    config: str | None = None,
    split: str | None = None,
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
        url: Its folder on any store, or a repository such as "hf://datasets/owner/name@revision".
        config: One of a repository's configs. The default is the card's default, or the only one.
        split: One of its splits. The default is the only one.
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
    source = Dataset(urls, options, transfer, check_format(format), config=config, split=split, **order)
    return pipeline_of(source, source.shuffle)


def check_names(stage: str, url: Any, config: Any, split: Any) -> tuple[str, ...]:
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"{stage} needs the one folder of a data set, not {brief(url)}. For files, use read.")
    for name, value in ("config", config), ("split", split):
        if not isinstance(value, str | None):
            raise TypeError(f"{stage}'s {name} must be a name, not {brief(value)}.")
    return check_urls(url)


@operator
class Dataset(Read):
    name = "dataset"
    config: str | None = None
    split: str | None = None

    async def source_info(self, resources: Resources) -> Listing:
        return await self.find(resources)

    async def find(self, resources: Resources, pinned: Json = None) -> Listing:
        root = Root(self.urls[0], self.storage(resources), resources.threads)
        request = Request(root, self.config, self.split, self.format, self.storage_options, pinned)
        for layout in LAYOUTS:
            if data := await layout(request):
                break
        else:
            data = await hub.find(request)
        listing = await resources.threads.run(data.files.select, range(len(data.files)))
        listing.layout = Layout(data.identity, data.format_of, [])
        return listing

    async def recall(self, resources: Resources, info: Listing, summary: Json) -> None:
        saved = summary.get("layout") if isinstance(summary, dict) else None
        if info.layout and isinstance(saved, dict) and not info.as_of(saved):
            try:
                then = await self.find(resources, saved)
            except (FormatError, StorageError) as error:
                raise StateError(
                    f"The state does not fit {self!r}, whose data has changed: {error}"
                ) from None
            then.layout = then.layout and then.layout._replace(earlier=info.layout.earlier)
            info.layout.earlier.append(then)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {**super().describe(replayed), "config": self.config, "split": self.split}

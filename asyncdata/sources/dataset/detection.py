"""For `Records`, whose URL may be a data set or only files."""

import re

from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.operator import operator
from asyncdata.runtime.loop import Resources
from asyncdata.sources.dataset import folders
from asyncdata.sources.dataset.card import CARD, read_configs
from asyncdata.sources.dataset.layout import Root
from asyncdata.sources.dataset.saved import SPLITS, STATE
from asyncdata.sources.dataset.source import Dataset
from asyncdata.sources.manifests import find_files
from asyncdata.storage import Listing

_TELLING = re.compile(
    rf"(?P<card>\A{re.escape(CARD)})\Z|(?P<splits>\A{re.escape(SPLITS)})\Z|(?P<state>\A{re.escape(STATE)})\Z"
    r"|(?:\A|/)(?:(?P<index>index\.json)|(?P<metadata>metadata\.(?:csv|jsonl|parquet)))\Z"
    r"|\.(?:(?P<mds>mds(?:\.\w+)?)|(?P<arrow>arrow)|(?P<parquet>parquet)"
    rf"|(?P<media>(?i:{'|'.join(folders.EXTENSIONS)})))\Z"
)
_MANIFESTS = ({"splits"}, {"state", "arrow"}, {"index", "mds"}, {"metadata", "media"})


@operator
class DatasetOrFiles(Dataset):
    """The listing tells which, so that plain files cost hardly a request more."""

    async def find(self, resources: Resources, pinned: Json = None) -> Listing:
        if pinned:
            return await super().find(resources, pinned)
        listing, root = await find_files(self, resources), self.root(resources)
        if listing.facts or self._metadata or [each.root for each in listing.expansions] != [root.url]:
            return listing
        root.note_files(listing)
        return (
            await self.ask_layouts(root) if await _has_manifest(root, listing, bool(self.format)) else listing
        )


async def _has_manifest(root: Root, listing: Listing, has_format: bool) -> bool:
    """A format asks for plain files, which those of a Delta table never are."""

    def look() -> set[str | None]:
        return {found.lastgroup for name in root.names(listing) if (found := _TELLING.search(name))}

    seen = await root.threads.run(look)
    if not has_format and (
        any(needed <= seen for needed in _MANIFESTS) or ("card" in seen and await read_configs(root))
    ):
        return True
    return "parquet" in seen and await root.has_folder("_delta_log")

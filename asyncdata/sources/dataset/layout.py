"""What a layout is asked, and what it answers."""

import hashlib
import json
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import numpy as np

from asyncdata.errors import FormatError, StorageError, brief, redact
from asyncdata.formats import Format
from asyncdata.pipeline.chunks import Json
from asyncdata.runtime.signals import gather
from asyncdata.runtime.threads import Threads
from asyncdata.sources.dataset.folder_samples import Samples
from asyncdata.sources.group_listing import listed_once
from asyncdata.storage import File, Listing, Storage, absolute
from asyncdata.storage.backends.base import FileInfo, Query
from asyncdata.storage.file import as_folder
from asyncdata.storage.listing import FileTable
from asyncdata.storage.search import Unlistable

MOST_MANIFEST_BYTES = 64 << 20
_FEW, _LOOKUPS_AT_ONCE = 8, 32


class Root:
    """A data set's folder. Names are paths below it, and never globs. Each look is made once.

    Attributes:
        url: It ends in a slash.
        shown: The URL for messages.
    """

    def __init__(self, url: str, storage: Storage, threads: Threads) -> None:
        self.url, self.storage, self.threads = as_folder(absolute(url)), storage, threads
        self.shown = redact(self.url)
        self._infos: dict[str, FileInfo | None] = {}
        self._listings: dict[str, Listing] = {}

    def inside(self, name: str) -> str:
        """A manifest's name for a file, in its plain form. A manifest is data, so it may not lead outside."""
        plain = posixpath.normpath(name)
        if "://" in name or "\0" in name or plain.partition("/")[0] in ("", ".."):
            raise FormatError(f"{self.shown} names {brief(redact(name))}, which is not a path inside it.")
        return "" if plain == "." else plain

    async def info(self, name: str) -> FileInfo | None:
        """The file of this name, if there is one."""
        if name not in self._infos:
            try:
                self._infos[name] = await self.storage.stat(self.url + self.inside(name))
            except Unlistable:  # Some policies deny what does not exist.
                self._infos[name] = None
        return self._infos[name]

    def has_seen(self, name: str) -> bool:
        return self._infos.get(name) is not None

    def note_files(self, listing: Listing) -> None:
        """The whole folder's, if it has been listed already."""
        self._listings[""] = listing

    async def has_folder(self, name: str) -> bool:
        """Whether files lie directly in this folder, which may be a hidden one."""
        with suppress(Unlistable):
            async with aclosing(
                self.storage.scan(Query(f"{self.url}{self.inside(name)}/", depth=1))
            ) as pages:
                async for page in pages:
                    if page:
                        return True
        return False

    async def read(self, name: str, most: int = MOST_MANIFEST_BYTES) -> bytes | None:
        """The bytes of a manifest, if there is one."""
        if (info := await self.info(name)) is None:
            return None
        file = File(info.url, name, info.size, info.version)
        if (info.size or 0) > most or len(data := await self.storage.get_range(file, 0, most + 1)) > most:
            raise FormatError(f"{self.shown}{name} has more than {most:,} bytes, the limit for such a file.")
        return bytes(data)

    async def json(self, name: str, most: int = MOST_MANIFEST_BYTES) -> Any:
        """What a JSON file holds, or None if there is none."""
        if (data := await self.read(name, most)) is None:
            return None
        try:
            return await self.threads.run(json.loads, data)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{self.shown}{name} is not valid JSON: {error}.") from None

    async def files(self, folder: str = "") -> Listing:
        """All that are not hidden, at any depth, in name order. There may be none."""
        if (folder := self.inside(folder)) not in self._listings:
            url = as_folder(self.url + folder)
            self._listings[folder] = await listed_once(self.storage, [url], self.threads, literal=True)
        return self._listings[folder]

    def names(self, listing: Listing) -> list[str]:
        """Those of a listing's files. For many, call it in a thread."""
        return [url[len(self.url) :] for urls in listing.urls(range(len(listing))) for url in urls]

    async def named(self, names: Sequence[str]) -> Listing:
        """These files in this order, with the store's sizes and versions. Each must exist, and come once."""
        names = [self.inside(name) for name in names]
        if len(set(names)) < len(names):
            raise FormatError(f"{self.shown} names a file twice, which would repeat its samples.")
        found: dict[str, FileInfo | None] = {}
        if len(names) > _FEW:
            with suppress(Unlistable):  # The web has no listings.
                listing = await self.files(posixpath.commonpath(names))
                found |= await self.threads.run(self.infos, listing)
        waiting = (name for name in names if name not in found)

        async def look() -> None:
            for name in waiting:
                if (info := await self.storage.stat(self.url + name)) is None:
                    raise StorageError(f"{self.shown} names {brief(name)}, but there is no such file.")
                found[name] = info

        await gather(look() for _ in range(_LOOKUPS_AT_ONCE))
        return await self.threads.run(self.listing, filter(None, map(found.get, names)))

    def listing(self, files: Iterable[FileInfo]) -> Listing:
        """Of files in the folder whose sizes a manifest tells, in this order. It makes no request."""
        table = FileTable()
        if page := list(files):
            table.add(page)
        return Listing(table, np.arange(len(table)), self.url)

    def infos(self, listing: Listing) -> dict[str, FileInfo]:
        """A listing's files by name. For many, call it in a thread."""
        timed = zip(listing, listing.times().tolist(), strict=True)
        return {f.url[len(self.url) :]: FileInfo(f.url, f.size, f.version, time) for f, time in timed}


class Request(NamedTuple):
    root: Root
    config: str | None = None
    split: str | None = None
    format: Format | None = None
    """The user's, such as `Parquet(columns=...)`."""
    storage_options: Mapping[str, Any] | None = None
    pinned: Json = None
    """The `identity` in a loaded state, where it is not today's. It is unchecked, like all of a state."""
    skips: bool = False
    """Whether the reader passes over damaged samples."""
    version: int | None = None
    """The user's. It goes before `pinned`."""
    metadata: str | None = None
    """The `metadata` file that the user has named, whose rows are all that counts."""


class Data(NamedTuple):
    files: Listing
    identity: dict[str, Json]
    """With the layout's name under "layout"."""
    format_of: Callable[[str], Format] | None = None
    """By a file's URL. Without it, the user's format or else each extension tells, as for `read`."""
    samples: Samples | None = None
    """For files that are not parsed, but are parts of samples."""


def fingerprint(value: Any) -> str:
    """A short stand-in for bytes or JSON in an identity."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=repr).encode()
    return hashlib.blake2b(data, digest_size=8).hexdigest()

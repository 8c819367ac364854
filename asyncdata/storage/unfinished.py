"""Keeps readers from the shards of a write that is unfinished.

A scan of a folder shows the records in it at no cost. Where a search would not pass them, they are looked for
at the same time. A listing is no snapshot, though: it may see the shards before a commit, and the records
after it. So one that shows signs of a recent write counts only if the next one agrees with it.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, cast

from asyncdata.errors import StorageError, redact
from asyncdata.runtime.metrics import Meter, retrying
from asyncdata.runtime.signals import gather, stop
from asyncdata.storage.backends.base import FileInfo, Query
from asyncdata.storage.file import File, folder_of, is_local, origin_of, scheme_of
from asyncdata.storage.listing import Listing
from asyncdata.storage.patterns import is_hidden
from asyncdata.storage.search import Unlistable
from asyncdata.storage.shard_names import PREFIX, UNFINISHED
from asyncdata.storage.write_record import WriteRecord, decode_record, unfinished

if TYPE_CHECKING:
    from asyncdata.storage.storage import Storage

RECENT = 900.0
"""For so many seconds a record may be of a write that ended during a search. S3 refuses a worse clock."""
_TICK = 0.02
"""How far a local file's time may lag behind the clock."""
_PATIENCE = 2.0
"""For so many seconds an error waits for what would explain it."""
_MOST_SEARCHES = 6
_LOOKS_AT_ONCE = 32
_MOST_RETRIES = 7
"""After so many, a store that serves files is taken to be one that cannot list them."""
_UNSEARCHED = ("http", "https", "hf")
"""The web has no listings, and the Hub would list a whole folder, against a rate limit."""


async def finished_listing(storage: "Storage", search: Callable[["Storage"], Awaitable[Listing]]) -> Listing:
    """What `search` finds through `storage`, unless that includes shards of an unfinished write."""
    before: tuple[object, object] | None = None
    for searches in range(1, _MOST_SEARCHES + 1):
        observer, began = _Observer(storage), time.time()
        try:
            listing = await search(cast("Storage", observer))
            await observer.wait()
        except StorageError as error:
            with suppress(StorageError):
                await observer.wait(_PATIENCE)
            for folder, record in await _load_unfinished(storage, observer.records):
                raise StorageError(f"{error} {unfinished(record, folder)}") from None
            raise
        finally:
            await observer.close()
        if before is None and observer.is_settled(began):
            return listing
        files = _by_folder(listing, set(map(folder_of, observer.records)))
        pending = await _load_unfinished(storage, observer.records)
        for folder, record in pending:
            if record.partial and any(map(record.names.is_shard, files.get(folder, ()))):
                raise StorageError(unfinished(record, folder))
        # A record that has gone may have been that of a commit, and then the listing is from its midst.
        gone = len(pending) < sum(url.endswith(UNFINISHED) for url in observer.records)
        now = files, {url: info for url, info in observer.records.items() if not url.endswith(UNFINISHED)}
        # If other writes keep ending in these folders, it is enough that the files have stayed the same.
        if before and files == before[0] and ((now == before and not gone) or searches == _MOST_SEARCHES):
            return listing
        before = now
    raise StorageError(
        f"The files in {redact(folder_of(listing[0].url))} keep changing while they are listed, "
        "so a write there is unfinished. Wait for it."
    )


async def listing_with_records(
    storage: "Storage", search: Callable[["Storage"], Awaitable[Listing]]
) -> tuple[Listing, list[str]]:
    """What `search` finds, and the URLs of the records beside it, for a reader that judges those itself."""
    observer = _Observer(storage)
    try:
        listing = await search(cast("Storage", observer))
        await observer.wait()
    finally:
        await observer.close()
    return listing, sorted(observer.records)


async def explain_change(storage: "Storage", url: str) -> str:
    """A sentence on the write, if any, that has replaced or removed a file since it was listed."""
    if PREFIX in url:  # It is a record itself.
        return ""
    with suppress(StorageError, TimeoutError):
        found = await asyncio.wait_for(_look(storage, folder_of(url)), _PATIENCE)
        records = {info.url: info for info in found}
        for folder, record in await _load_unfinished(storage, records):
            if record.names.is_shard(url[len(folder) :]):
                return " " + unfinished(record, folder)
        if any(info.modified > time.time() - RECENT for info in records.values()):
            return " A write to its folder was unfinished or had not begun then. Read the folder anew."
    return ""


class _Observer:
    """Stands in for the storage during one search, and notes the records beside what is searched."""

    def __init__(self, storage: "Storage") -> None:
        self._storage = storage
        self.records: dict[str, FileInfo] = {}
        self._newest = 0.0
        self._looks: dict[str, tuple[asyncio.Task[None], Meter]] = {}
        self._slots = asyncio.Semaphore(_LOOKS_AT_ONCE)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    async def scan(self, query: Query, after: str = "") -> AsyncGenerator[list[FileInfo], None]:
        async with aclosing(self._pages(query, after)) as pages:
            async for page in pages:
                self.records.update((info.url, info) for info in _records(page))
                self._note_times(page)
                yield page

    async def stat(self, url: str) -> FileInfo | None:
        if not is_hidden(url[len(folder_of(url)) :]):
            self._look_in(folder_of(url))
        if info := await self._storage.stat(url):
            self._note_times([info])
        return info

    def is_settled(self, began: float) -> bool:
        """Whether no write can have been under way since the search `began`."""
        return self._newest < began and not any(
            url.endswith(UNFINISHED) or info.modified > began - RECENT for url, info in self.records.items()
        )

    async def wait(self, patience: float = math.inf) -> None:
        """For the looks, unless they keep failing after the search's own requests have been answered."""
        deadline = time.monotonic() + patience
        for look, meter in self._looks.values():
            most = meter.retries + _MOST_RETRIES
            while not look.done():
                if meter.retries >= most or time.monotonic() > deadline:
                    return
                await asyncio.wait([look], timeout=0.1)
            look.result()

    async def close(self) -> None:
        await stop(look for look, _ in self._looks.values())

    async def _pages(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        """A stem leaves the records out. Where keys come in order, one scan from them on may give both."""
        folder, stem, depth = query
        if stem and not is_hidden(stem) and not after:
            origin, start = origin_of(folder), folder + stem
            ordered = scheme_of(origin) in ("s3", "s3a", "gs", "gcs") and not origin.endswith("--x-s3")
            if ordered and depth == 1 and stem > PREFIX:
                with suppress(Unlistable):  # A policy may cover the stem alone.
                    wider = self._storage.scan(Query(folder, "", depth), folder + PREFIX)
                    async with aclosing(wider):
                        last = ""
                        async for page in wider:
                            yield page
                            urls = [last, *(info.url for info in page)]
                            if (last := urls[-1]) < start or urls != sorted(urls):
                                break  # The stem is far off, or this server keeps no order.
                            if not last.startswith(start):
                                return
                        else:
                            return
            self._look_in(folder)
        async with aclosing(self._storage.scan(query, after)) as pages:
            async for page in pages:
                yield page

    def _note_times(self, page: list[FileInfo]) -> None:
        if page:
            lag = _TICK if is_local(page[0].url) else 0.0
            self._newest = max(self._newest, max(info.modified for info in page) + lag)

    def _look_in(self, folder: str) -> None:
        async def look(meter: Meter) -> None:
            retrying.set(meter)
            async with self._slots:
                found = await _look(self._storage, folder)
            self.records.update((info.url, info) for info in found)

        if folder not in self._looks:
            self._looks[folder] = asyncio.create_task(look(meter := Meter())), meter


async def _look(storage: "Storage", folder: str) -> list[FileInfo]:
    """The records in a folder, as far as it can be listed."""
    found: list[FileInfo] = []
    if scheme_of(folder) not in _UNSEARCHED:
        with suppress(Unlistable):
            async with aclosing(storage.scan(Query(folder, PREFIX, depth=1))) as pages:
                async for page in pages:
                    found += (info for info in _records(page) if folder_of(info.url) == folder)
    return found


def _records(page: list[FileInfo]) -> list[FileInfo]:
    mark = "/" + PREFIX
    return [info for info in page if mark in info.url and info.url.endswith(".json")]


async def _load_unfinished(storage: "Storage", records: Iterable[str]) -> list[tuple[str, WriteRecord]]:
    """With their folders, and without those that have gone since they were listed."""
    urls = sorted(url for url in records if url.endswith(UNFINISHED))
    slots = asyncio.Semaphore(_LOOKS_AT_ONCE)

    async def load(url: str) -> WriteRecord | None:
        async with slots:
            return await load_record(storage, url)

    loaded = await gather(map(load, urls))
    return [(folder_of(url), record) for url, record in zip(urls, loaded, strict=True) if record]


async def load_record(storage: "Storage", url: str) -> WriteRecord | None:
    """The record at `url`, if there is one. Its writer may replace or remove it meanwhile."""
    attempts = _MOST_SEARCHES
    while True:
        try:
            data = await storage._get(File(url))  # Past the disk cache.
            break
        except StorageError:
            if await storage.stat(url) is None:
                return None
            if not (attempts := attempts - 1):
                raise
    return decode_record(data, url)


def _by_folder(listing: Listing, folders: set[str]) -> dict[str, dict[str, File]]:
    files: dict[str, dict[str, File]] = {}
    for file in listing if folders else ():
        if (folder := folder_of(file.url)) in folders:
            files.setdefault(folder, {})[file.url[len(folder) :]] = file
    return files

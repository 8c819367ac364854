"""Numbers the records of a listing.

The numbering is itself kept as an index, whose borders are the records before each file. So a start reads
one index, however many files there are.
"""

import asyncio
import hashlib
import os
import tempfile
import zlib
from array import array
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from asyncdata.errors import StateError, StorageError, redact
from asyncdata.formats import Format
from asyncdata.formats.access import access_for, is_users_code, lookup_cost
from asyncdata.formats.base import without_query
from asyncdata.formats.choice import is_medium
from asyncdata.formats.index import KEY_BYTES, BadIndex
from asyncdata.formats.megatron import Megatron
from asyncdata.pipeline.context import differ
from asyncdata.pipeline.source_info import snapshot_in
from asyncdata.runtime.loop import Resources
from asyncdata.sources.dataset.folder_samples import samples_of
from asyncdata.sources.index_folder import IndexFolder, is_index_file
from asyncdata.sources.indexing import IndexedFile, Indexer
from asyncdata.sources.partitions import partitioned
from asyncdata.sources.read import Read
from asyncdata.sources.token_files import format_in, unopened
from asyncdata.storage import File, Listing, is_local, origin_of, public_url


class Catalog:
    """It does not change once it is made, and belongs to no loop or process.

    Attributes:
        loose: Whether records are whole files, which need no index.
        starts: The number of each file's first record, and then the count of all. Loose files need none.
        content: A digest of the files' names and sizes and of their indexes. It survives a move.
        sampled: A digest for each of the listing's `samples`, or None where this store gives none.
        costly: What a lookup costs, where that is much more than the record.
    """

    def __init__(self, read: Read, listing: Listing, loose: bool) -> None:
        self.read, self.listing, self.loose = read, listing, loose
        self.samples = samples_of(listing)
        self.starts = np.zeros(1, np.int64)
        self.content = ""
        self.sampled: list[str | None] = []
        self._real_versions = b""
        self._change_times = array("q")
        self.costly: str | None = None
        self.folder: IndexFolder
        self._places = [listing.root] if getattr(listing.table, "url", None) else read.urls
        self._remote = not all(map(is_local, self._places))
        self._keys = bytearray()
        self._key = b""
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    async def open(
        cls, read: Read, index: str | None, expected: Any, resources: Resources, snapshot: Any = None
    ) -> "Catalog":
        """`expected` is the `pin` of a catalog that this one must equal, and `snapshot` a table's version."""
        storage, run = read.storage(resources), resources.threads.run
        listing = await read.find(resources, expected[0].get("layout") if expected else snapshot)
        if snapshot and snapshot != snapshot_in(listing.summary()):
            raise StorageError(f"{redact(read.urls[0])} has been replaced by another table.")
        if not listing.layout:
            listing = await read.data_files(await run(_without_indexes, listing), resources)
        if expected:
            try:
                # Without a place it leaves the versions alone, which are compared more strictly below.
                listing = await run(listing.matching, expected[0] | {"place": ""})
            except StateError as error:
                raise StorageError(
                    f"A copy of Records cannot find the files of its original: {error}"
                ) from None
        media = read.format is None and not listing.layout and await run(_are_media, listing)
        catalog = cls(read, listing, media or samples_of(listing) is not None)
        catalog._real_versions, content = await run(_digest_versions, listing), ""
        if not catalog.loose:
            if not listing.layout:
                await read.check_listing(listing, resources)
                await run(partitioned, listing, read.urls, read.format)
            origins = await run(lambda: {origin_of(file.url): file for file in listing})
            endpoints = {
                origin: await storage.endpoint(file)
                for origin, file in origins.items()
                if not is_local(file.url)
            }
            await run(catalog._identify, index, endpoints)
            async with aclosing(Indexer(read, catalog.folder, resources)) as indexer:
                content = str(await catalog._number(indexer, resources))
        described = f"{listing.summary()['hash']} {read.format and read.format.describe()} {content}"
        if listing.layout:
            described += f" {listing.layout.identity}"
        catalog.content = hashlib.blake2b(described.encode(), digest_size=6).hexdigest()
        catalog.sampled = await asyncio.gather(*map(storage.digest, listing.samples()))
        if expected and (differ(expected[1], catalog.sampled) or expected[2:] != catalog.pin[2:]):
            raise StorageError(
                f"The files of {redact(read.urls[0])} have changed since Records first listed them. "
                "Make a new one."
            )
        return catalog

    def __len__(self) -> int:
        if self.samples:
            return self.samples.count(self.listing)
        return len(self.listing) if self.loose else int(self.starts[-1])

    @property
    def pin(self) -> tuple[Any, ...]:
        """What a copy in another process needs to find the same files."""
        return self.listing.summary(), self.sampled, self._real_versions, len(self), self.content

    @property
    def snapshot(self) -> Any:
        """For a table that keeps its versions: which one this is."""
        return self.listing.layout and snapshot_in(self.listing.summary())

    @property
    def has_local_files(self) -> bool:
        return any(map(is_local, self._places))

    @property
    def is_temporary(self) -> bool:
        return self._temporary is not None

    @property
    def versions(self) -> str | None:
        """For files in a store: digests of their folder and of their versions."""
        summary = self.listing.summary()
        return f"{summary['place']}:{summary['versions']}" if self._remote else None

    def indexed(self, number: int) -> IndexedFile:
        file = self.listing[number]
        return IndexedFile(file, self._format(file), self.key(number), self._beside(file))

    def key(self, number: int) -> bytes:
        return bytes(self._keys[number * KEY_BYTES : (number + 1) * KEY_BYTES])

    def touched(self, number: int) -> IndexedFile | None:
        """A local file whose time of last change has moved, under a key for its present state."""
        then = self._change_times[number]
        if not then or (now := _change_time(self.listing[number].url)) in (0, then):
            return None
        return replace(self.indexed(number), key=_digest(self.key(number) + str(now).encode()))

    def discard(self, number: int) -> None:
        """Drop a file's index, and the numbering that rests on it."""
        self.folder.discard(self.key(number))
        self.folder.discard(self._key)

    def _format(self, file: File) -> Format:
        return format_in(self.listing, file.url, self.read.format, unopened)

    def _beside(self, file: File) -> File | None:
        return self.listing.token_files.indexes.get(file.url)

    def _identify(self, index: str | None, endpoints: dict[str, str | None]) -> None:
        """Refuse what has no random access, and give each file its key."""
        options: dict[int, tuple[Format, str]] = {}
        lasting = None not in endpoints.values()
        for file in self.listing:
            if isinstance(format := self._format(file), Megatron):
                format = format.tokens
            if id(format) not in options:
                access_for(file.url, format)
                options[id(format)] = format, "" if is_users_code(format) else repr(format)
                self.costly = self.costly or lookup_cost(format)
            if file.size is None:
                raise StorageError(
                    f"Records cannot read {redact(file.url)} by ranges, as its size is unknown. Use read, or "
                    "copy it to a store that tells sizes."
                )
            described = options[id(format)][1]
            lasting = lasting and bool(described and file.version)
            if index_file := self._beside(file):
                lasting = lasting and bool(index_file.version)
                touched = _change_time(index_file.url) if is_local(index_file.url) else 0
                described += repr((index_file.version, index_file.size, touched))
            self._change_times.append(changed := _change_time(file.url) if is_local(file.url) else 0)
            place = changed if is_local(file.url) else endpoints[origin_of(file.url)]
            self._keys += _digest(
                repr((public_url(file.url), place, file.version, file.size, described)).encode()
            )
        self._key = _digest(bytes(self._keys))
        if not lasting:  # Nothing would tell a later run that a file, or the user's code, has changed.
            self._temporary = tempfile.TemporaryDirectory(prefix="asyncdata-", ignore_cleanup_errors=True)
        self.folder = IndexFolder(self._temporary.name if self._temporary else index)

    async def _number(self, indexer: Indexer, resources: Resources) -> int:
        """Set `starts`, and give a checksum of the files' contents."""
        run = resources.threads.run
        if await indexer.find(self._key):
            with suppress(BadIndex):
                return await run(self._load)
        numbers = range(len(self.listing))
        headers = await run(lambda: [self.folder.header(self.key(number)) for number in numbers])
        missing = await run(lambda: [self.indexed(number) for number in numbers if not headers[number]])
        made = iter(await indexer.make(missing) if missing else ())
        complete = (header or next(made) for header in headers)
        found = np.array([(header.records, header.content) for header in complete], "<i8").reshape(-1, 2)
        self.starts, content = np.append(0, found[:, 0].cumsum()), zlib.crc32(found.tobytes())
        with suppress(StorageError):  # The folder may be another's, and complete.
            await run(indexer.save, self._key, self.starts.tolist(), content)
        return content

    def _load(self) -> int:
        with self.folder.open(self._key) as index:
            self.starts = np.array(index.borders(range(len(self.listing) + 1)))
            return index.header.content


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()


def facts_for_records(listing: Listing) -> dict[str, Any]:
    """What a manifest keeps, so that opening a catalog of loose files takes no pass over them."""
    return {
        "has_indexes": _without_indexes(listing) is not listing,
        "media": _are_media(listing),
        "versions": _digest_versions(listing).hex(),
    }


def _digest_versions(listing: Listing) -> bytes:
    """A listing's summary leaves out those of local files."""
    if "versions" in listing.facts:
        return bytes.fromhex(listing.facts["versions"])
    digest = hashlib.blake2b(digest_size=KEY_BYTES)
    for file in listing:
        digest.update(repr(file.version).encode())
    return digest.digest()


def _without_indexes(listing: Listing) -> Listing:
    if not listing.facts.get("has_indexes", True):
        return listing
    found = {url for urls in listing.urls(range(len(listing))) for url in urls if is_index_file(url)}
    return listing.without(found) if found else listing


def _change_time(path: str) -> int:
    """A copy can keep the size and the time of writing that make a local file's version, but not this."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:  # Reading it says why.
        return 0


def _are_media(listing: Listing) -> bool:
    if "media" in listing.facts:
        return bool(listing.facts["media"])
    return len(listing) > 0 and all(is_medium(without_query(file.url).rpartition(".")[2]) for file in listing)

"""Which files have arrived under a prefix, in an order that does not depend on when anyone looked."""

import asyncio
import re
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from asyncdata.errors import StorageError, redact
from asyncdata.runtime.signals import gather
from asyncdata.runtime.threads import Threads
from asyncdata.storage.file import File, absolute, as_folder, folder_of, is_local
from asyncdata.storage.listing import Listing
from asyncdata.storage.shard_names import UNFINISHED, ShardNames
from asyncdata.storage.storage import Storage
from asyncdata.storage.unfinished import load_record
from asyncdata.storage.write_record import WriteRecord

Key: TypeAlias = tuple[tuple[str | int, ...], str]

_SETTLING = 2.0
"""The most seconds for which a new local file must stay as it is. It may still be being copied."""
_LOADS_AT_ONCE = 32
_DIGITS = re.compile(r"([0-9]+)")


def key_of(order_name: str) -> Key:
    """Sorts by name, with numbers by their value."""
    parts = _DIGITS.split(order_name)
    return tuple(int(part) if place % 2 else part for place, part in enumerate(parts)), order_name


class Arrival(NamedTuple):
    key: Key
    """Of its name below the prefix. In the shards of a write on several ranks, the number comes first."""
    file: File
    modified: float


class Look(NamedTuple):
    began: float
    """By the monotonic clock."""
    files: list[Arrival]
    """In order."""
    ready: int
    """So many of them are complete, and have no file still to come before them."""
    awaited: str | None
    """The write that holds the others back, if any."""
    gzipped: frozenset[str]


class Arrivals:
    """Looks under one folder or glob, at most once in `every` seconds, for all lanes of a process.

    A listing is no snapshot: it may show a file, and miss one that came just before. So a file is ready only
    once two listings in a row have shown it. The second then has all that came earlier.
    """

    def __init__(
        self,
        storage: Storage,
        threads: Threads,
        url: str,
        every: float,
        check: Callable[[Listing], Awaitable[None]],
    ) -> None:
        """`check` may refuse a listing that has new files."""
        self._storage, self._threads, self._check = storage, threads, check
        self._url, self._every = url, every
        wild = re.search(r"[*?\[{]", url)
        self.root = as_folder(absolute((folder_of(url[: wild.start()]) or ".") if wild else url))
        self._lock = asyncio.Lock()
        self._last: Look | None = None
        self._finished: set[str] = set()
        """The records of finished writes that have been loaded."""
        self._ranked: dict[str, dict[str, ShardNames]] = {}
        """By folder and pattern, the names of all writes on several ranks that have been seen."""

    async def first(self) -> Look:
        """A look that begins no sooner than now."""
        now = time.monotonic()
        await asyncio.sleep(0)  # Lanes that open together share it.
        return await self._since(now)

    async def current(self, known: Look) -> Look:
        """`known`, unless the next look is due."""
        return await self.next(known) if time.monotonic() >= known.began + self._every else known

    async def next(self, known: Look) -> Look:
        if self._last is known:
            await asyncio.sleep(known.began + self._every - time.monotonic())
        async with self._lock:
            return await self._look() if self._last is None or self._last is known else self._last

    async def _since(self, moment: float) -> Look:
        async with self._lock:
            return self._last if self._last and self._last.began >= moment else await self._look()

    async def _look(self) -> Look:
        last = self._last
        listing, look = await self._list()
        known = last.files[: last.ready] if last else []
        if look.files[: look.ready] != known[: look.ready] or look.ready > len(known):
            if is_local(self.root):
                settling = min(self._every, _SETTLING)
                newest = max(arrival.modified for arrival in look.files[: look.ready])
                await asyncio.sleep(min(settling, newest + settling - time.time()))
            before, (listing, look) = look, await self._list()
            same = {arrival.file for arrival in before.files[: before.ready]}
            new = (place for place, arrival in enumerate(look.files) if arrival.file not in same)
            look = look._replace(ready=min(look.ready, next(new, look.ready)))
            await self._check(listing)
        self._last = look
        return look

    async def _list(self) -> tuple[Listing, Look]:
        began = time.monotonic()
        while True:
            listing, urls = await self._storage.list_so_far(self._url)
            if (writes := await self._load([url for url in urls if url not in self._finished])) is not None:
                return listing, await self._threads.run(self._ordered, began, listing, writes)
            await asyncio.sleep(min(self._every, _SETTLING))

    async def _load(self, urls: list[str]) -> list[tuple[str, WriteRecord]] | None:
        """The unfinished writes with their folders, or None if one has ended since it was listed."""
        slots = asyncio.Semaphore(_LOADS_AT_ONCE)

        async def load(url: str) -> WriteRecord | None:
            async with slots:
                return await load_record(self._storage, url)

        writes = []
        for url, record in zip(urls, await gather(map(load, urls)), strict=True):
            if record is None:
                return None
            if record.names.ranked and record.names.numbered:
                self._ranked.setdefault(folder_of(url), {})[record.pattern] = record.names
            if url.endswith(UNFINISHED):
                writes.append((folder_of(url), record))
            else:
                self._finished.add(url)
        return writes

    def _ordered(self, began: float, listing: Listing, writes: list[tuple[str, WriteRecord]]) -> Look:
        files = []
        for file, modified in zip(listing, listing.times().tolist(), strict=True):
            if not file.url.startswith(self.root):
                raise StorageError(
                    f"{redact(file.url)} is one file, and watch looks for new files, not for new records in "
                    "one. Name its folder, or a glob."
                )
            if file.size != 0:  # An empty one has no records, or has only just been created.
                named = File(file.url, file.url[len(self.root) :], file.size, file.version)
                files.append(Arrival(self._key(file.url), named, modified))
        files.sort(key=lambda arrival: arrival.key)
        awaited = min(self._awaited(writes, files), default=None)
        ready = bisect_left(files, awaited[0], key=lambda arrival: arrival.key) if awaited else len(files)
        return Look(began, files, ready, awaited and awaited[1], listing.gzipped)

    def _key(self, url: str) -> Key:
        folder = folder_of(url)
        for names in self._ranked.get(folder, {}).values():
            if place := names.place_of(url[len(folder) :]):
                url = f"{folder}{names.pattern.partition('{')[0]}{place[1]}/{place[0]}/{url[len(folder) :]}"
                break
        return key_of(url[len(self.root) :])

    def _awaited(
        self, writes: list[tuple[str, WriteRecord]], files: list[Arrival]
    ) -> Iterator[tuple[Key, str]]:
        """The shards that unfinished writes have yet to make or replace, with what to say of them."""
        by_names: dict[tuple[str, str], list[WriteRecord]] = {}
        for folder, record in writes:
            by_names.setdefault((folder, record.pattern), []).append(record)
        for (folder, pattern), records in by_names.items():
            names, write = records[0].names, redact(folder + pattern)
            beside = (each.file.url[len(folder) :] for each in files if folder_of(each.file.url) == folder)
            if not (places := list(filter(None, map(names.place_of, beside)))):
                continue  # The prefix may leave all of its shards out.
            if any(part.overwrite for record in records for part in record.ranks):
                yield self._key(folder + names.shard(0, 0)), f"the overwrite of {write} to finish"
            elif names.ranked:
                for rank, number in _next_shards(records, places).items():
                    key = self._key(folder + names.shard(rank, number))
                    yield key, f"rank {rank} of the write to {write}"


def _next_shards(records: list[WriteRecord], places: list[tuple[int, int]]) -> Mapping[int, int]:
    """The number of the next shard of each rank that has not ended. A record lags behind the shards."""
    numbers = dict.fromkeys(range(max(record.world_size for record in records)), 0)
    for rank, number in places:
        if rank in numbers:
            numbers[rank] = max(numbers[rank], number + 1)
    for part in (part for record in records for part in record.ranks):
        if part.done.ended:
            numbers.pop(part.rank, None)
        elif part.rank in numbers:
            numbers[part.rank] = max(numbers[part.rank], part.done.shards)
    return numbers

"""One rank lists a bucket, and the others of its process group take the listing from the group's store.

It is no collective call. Whoever asks first lists, and nobody waits but for a rank that is at work on the
same URLs at the same endpoint, for the same loader. So any rank may ask alone. If the lister or the store
fails, each rank lists by itself, and so meets the error itself.

One key holds the `_Offer`. The listing follows in pieces, as a manifest.
"""

import asyncio
import hashlib
import json
import os
import re
import secrets
import socket
import time
import weakref
import zlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asyncdata.errors import Error
from asyncdata.pipeline.source_info import Asker, asker
from asyncdata.runtime.signals import stop
from asyncdata.runtime.threads import Threads
from asyncdata.runtime.torch_hooks import imported
from asyncdata.storage import File, Listing, Storage, origin_of, public_url, scheme_of
from asyncdata.storage.manifest import ManifestTable, MappedListing, write_manifest
from asyncdata.storage.shared_listing import unnamed_file

T = TypeVar("T")

_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "http", "https")
"""With any other, a URL may mean other files on each machine."""
_LOOPBACK = re.compile(r"localhost|\b127\.|\[::1\]|\b0\.0\.0\.0")
_PIECE = 4 << 20
"""A TCPStore takes values of up to 8 MiB."""
_HEARTBEAT, _PATIENCE, _LEAVE_SECONDS = 2.0, 30.0, 3.0
_ABSENT = b"-"

_forked = False
"""Whether this process has inherited a group, whose connections are its parent's."""


class _Offer(NamedTuple):
    name: str
    beats: int = 0
    pieces: int = 0
    finished: float | None = None

    def encode(self) -> bytes:
        return json.dumps(self).encode()


def default_group() -> Any:
    distributed = imported("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.group.WORLD if distributed.get_world_size() > 1 else None
    return None


def _note_fork() -> None:
    global _forked
    with suppress(AttributeError):  # Another thread was importing torch.
        _forked = _forked or default_group() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


async def listed_once(
    storage: Storage, urls: Sequence[str], threads: Threads, literal: bool = False
) -> Listing:
    """What `storage.list` gives, on this rank or on another."""
    who, search = asker.get(), partial(storage.list_literally if literal else storage.list, urls)
    group = who.group() if who and not _forked else None
    if who is None or group is None or not (key := await _key(storage, urls)):
        return await search()
    slot = _Slot(group, f"{key}{'-literal' * literal}/{who.number}", threads)
    try:
        found = await slot.take_or_claim(who.since)
    except Error:
        found = None
    if isinstance(found, _Offer):
        return await slot.list_for_all(found, search, who)
    return await search() if found is None else found


async def _key(storage: Storage, urls: Sequence[str]) -> str | None:
    """What ranks have in common if they would find the same files, or None if this listing stays here."""
    if any(scheme_of(url) not in _SCHEMES or public_url(url) != url for url in urls):
        return None
    try:
        places = [(o, await storage.endpoint(File(o + "/"))) for o in dict.fromkeys(map(origin_of, urls))]
    except Error:  # Listing says it better.
        return None
    if any(endpoint is None for _, endpoint in places):
        return None
    machine = socket.gethostname() if _LOOPBACK.search(repr(places)) else ""
    digest = hashlib.blake2b(json.dumps([urls, places, machine]).encode(), digest_size=16)
    return f"asyncdata/listing/{digest.hexdigest()}"


class _Slot:
    """The keys for one set of URLs."""

    def __init__(self, group: Any, key: str, threads: Threads) -> None:
        from asyncdata.loader.distributed.store import StoreConnections  # The loader is built on the sources.

        self._connections, self._key, self._threads = StoreConnections.of(group), key, threads
        self._others: int = group.size() - 1
        self._pid = os.getpid()

    async def take_or_claim(self, since: float) -> Listing | _Offer | None:
        """Another rank's listing, or else this rank's offer to list, or None if the lister has given up.

        A listing that was finished before the asker existed is an earlier loader's, and may be out of date.
        """
        mine, expected = _Offer(secrets.token_hex(8)), b""
        seen, changed, pause = None, 0.0, 0.005
        while True:
            offer = await self._call(self._swap, expected, mine.encode())
            if offer == mine:
                if seen:
                    await self._call(self._remove_pieces, seen)
                return mine
            awaited = seen is not None and seen.finished is None
            if offer is None and awaited:
                return None
            if offer and offer.finished is not None and (awaited or offer.finished >= since):
                return await self._take(offer)
            if offer != seen:
                seen, changed = offer, time.monotonic()
            if offer is None:
                expected = b""
            elif offer.finished is not None or time.monotonic() - changed > _PATIENCE:
                expected = offer.encode()
            else:
                expected = _ABSENT  # It matches nothing, so this only looks.
                await asyncio.sleep(pause := min(1.5 * pause, 1.0))

    async def list_for_all(
        self, offer: _Offer, search: Callable[[], Awaitable[Listing]], who: Asker
    ) -> Listing:
        async def beat() -> None:
            with suppress(Error):
                while True:
                    await asyncio.sleep(_HEARTBEAT)
                    await self._call(self._renew, offer.name)

        pieces: list[None] = []
        heart = asyncio.create_task(beat())
        try:
            listing = await search()
            try:
                await self._publish(offer.name, listing, pieces)
            except (Error, OSError):
                await self._threads.run(self._withdraw, offer.name, pieces)
        except BaseException:
            self._withdraw(offer.name, pieces)  # Without a wait on the loop, which may be closing.
            raise
        finally:
            await stop([heart])
        withdraw = weakref.finalize(listing, self._withdraw, offer.name, pieces)
        withdraw.atexit = False
        who.offers.append(withdraw)
        return listing

    async def _publish(self, name: str, listing: Listing, pieces: list[None]) -> None:
        run = self._threads.run
        with unnamed_file() as file:
            await run(write_manifest, file, listing)
            file.seek(0)
            while piece := await run(lambda: (data := file.read(_PIECE)) and zlib.compress(data, 1)):
                pieces.append(None)
                key = self._part(name, len(pieces) - 1)
                await self._call(lambda store, *entry: store.set(*entry), key, piece)
        if not await self._call(self._renew, name, len(pieces)):
            raise Error("Another rank has taken over.")

    async def _take(self, offer: _Offer) -> Listing | None:
        """None if it is withdrawn meanwhile."""
        file, run = unnamed_file(), self._threads.run
        try:
            for number in range(offer.pieces):
                piece = await self._call(_get, self._part(offer.name, number))
                await run(lambda data: file.write(zlib.decompress(data)), piece)
            await self._call(self._count_taker, offer)
            file.seek(0)
            if offer.pieces == 1:  # Not worth two descriptors.
                with file:
                    return MappedListing(ManifestTable(file.read(), None))
            return MappedListing(ManifestTable(file, None))
        except BaseException as error:
            file.close()
            if isinstance(error, zlib.error | OSError):
                return None
            raise

    async def _call(self, fn: Callable[..., T], *args: Any) -> T:
        connections = self._connections
        return await self._threads.run(connections.within, _PATIENCE, lambda: fn(connections.shared(), *args))

    def _withdraw(self, name: str, pieces: list[None]) -> None:
        if self._pid == os.getpid():
            offer, connections = _Offer(name, pieces=len(pieces)), self._connections
            with suppress(Error):
                connections.within(_LEAVE_SECONDS, lambda: self._remove(connections.shared(), offer))

    # What follows calls the store.

    def _swap(self, store: Any, expected: bytes, new: bytes) -> _Offer | None:
        """The offer that holds afterwards. For a key that is absent, a store answers with `expected`."""
        text = store.compare_set(self._key, expected, new)
        return None if text == expected else _Offer(*json.loads(text))

    def _renew(self, store: Any, name: str, pieces: int = 0) -> bool:
        """Show a sign of life, or with `pieces` finish. False if the offer is no longer this rank's."""
        while (old := self._swap(store, _ABSENT, _ABSENT)) and old.name == name and old.finished is None:
            new = _Offer(name, old.beats + 1, pieces, time.time() if pieces else None)
            if self._swap(store, old.encode(), new.encode()) == new:
                return True
        return False

    def _count_taker(self, store: Any, offer: _Offer) -> None:
        last = store.add(self._part(offer.name, "taken"), 1) >= self._others
        if last or self._swap(store, _ABSENT, _ABSENT) != offer:
            self._remove(store, offer)

    def _remove(self, store: Any, offer: _Offer) -> None:
        if (now := self._swap(store, _ABSENT, _ABSENT)) and now.name == offer.name:
            store.delete_key(self._key)
        self._remove_pieces(store, offer)

    def _remove_pieces(self, store: Any, offer: _Offer) -> None:
        for part in (*range(offer.pieces), "taken"):
            store.delete_key(self._part(offer.name, part))

    def _part(self, name: str, part: object) -> str:
        return f"{self._key}/{name}/{part}"


def _get(store: Any, key: str) -> bytes:
    """Unlike `get`, it does not wait for a key that has been deleted."""
    return bytes(store.compare_set(key, _ABSENT, _ABSENT))

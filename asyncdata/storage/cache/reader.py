"""Reads through the cache. Only bytes that were asked for are downloaded, whether or not they can be kept."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial

from asyncdata.errors import Fatal, StorageError, redact
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.threads import Threads
from asyncdata.storage.cache.claims import Claimant, Claims
from asyncdata.storage.cache.entries import BLOCK, Extent, Span, blocks, gaps, leading, name_of
from asyncdata.storage.cache.folder import DISK_FULL, CacheFolder
from asyncdata.storage.file import File
from asyncdata.storage.transfer import Transfer

Fetch = Callable[[File, int, int | None], AsyncGenerator[memoryview, None]]

_MOST_AT_ONCE = 16 * BLOCK
_WORTH_A_REQUEST = 256 << 10
"""Fewer cached bytes than this between two gaps are downloaded with them, to save a request."""

log = logging.getLogger("asyncdata")


class _BadCacheDir(StorageError, Fatal):
    """`cache_dir` cannot be made."""


class DiskCache:
    """The disk cache as one loop sees it. A file without a version goes past it, as no change would show.

    Where a file's size is unknown, `marks_ends` says after a download whether its end is surely the file's.
    """

    def __init__(self, path: str, limit: int | None, patience: float, threads: Threads) -> None:
        self._folder = CacheFolder(path, limit, patience)
        self._claims = Claims(f"{self._folder.path}/claims")
        self._patience, self._threads = patience, threads
        self._made = self._warned = False
        self._admitting = True
        """Whether the last download was kept. If not, waiting for another's is unlikely to save one."""

    @classmethod
    def of(cls, resources: Resources, transfer: Transfer) -> "DiskCache | None":
        """The one cache for these settings, which closes with `resources`. None without a `cache_dir`."""
        if transfer.cache_dir is None:
            return None
        limit = None if transfer.cache_size is None else int(transfer.cache_size)
        settings = (str(transfer.cache_dir), limit, transfer.stall_timeout)

        def make() -> DiskCache:
            cache = cls(*settings, resources.threads)
            resources.on_close(partial(resources.threads.run, cache._claims.close))
            return cache

        return resources.shared((cls, settings), make)

    def read(
        self,
        file: File,
        start: int,
        stop: int | None,
        fetch: Fetch,
        marks_ends: Callable[[], bool] = lambda: True,
    ) -> AsyncGenerator[memoryview, None]:
        """The bytes from `start` up to `stop` or the file's end. `fetch` gives those that are not on disk."""
        if file.version is None:
            return fetch(file, start, stop)
        if file.size is None:
            return self._read_unsized(file, start, stop, fetch, marks_ends)
        return self._read(file, start, file.size if stop is None else min(stop, file.size), fetch)

    async def get(
        self,
        file: File,
        fetch: Callable[[File], Awaitable[bytes]],
        marks_ends: Callable[[], bool] = lambda: True,
        fetch_part: Fetch | None = None,
    ) -> bytes:
        """All of a file's bytes. `fetch` gives them, or `fetch_part` the rest if some are on disk."""
        if file.version is None:
            return await fetch(file)
        whole: bytes | None = None

        async def sliced(file: File, start: int, stop: int | None) -> AsyncGenerator[memoryview, None]:
            nonlocal whole
            whole = await fetch(file) if whole is None else whole
            yield memoryview(whole)[start:stop]

        def part(file: File, start: int, stop: int | None) -> AsyncGenerator[memoryview, None]:
            return (fetch_part if fetch_part and (start, stop) != (0, file.size) else sliced)(
                file, start, stop
            )

        if file.size is not None:
            return b"".join(await self._gather(file, 0, file.size, part))
        async with aclosing(self._read_unsized(file, 0, None, sliced, marks_ends)) as pieces:
            return b"".join([piece async for piece in pieces])

    async def _read(
        self, file: File, start: int, stop: int, fetch: Fetch
    ) -> AsyncGenerator[memoryview, None]:
        for at in range(start, stop, _MOST_AT_ONCE):
            # No claim is held while the caller pauses.
            pieces = await self._gather(file, at, min(stop, at + _MOST_AT_ONCE), fetch)
            while pieces:
                yield pieces.pop(0)

    async def _gather(self, file: File, start: int, stop: int, fetch: Fetch) -> list[memoryview]:
        """Wait while anybody else is downloading a part of the range, and then download what is missing."""
        found: list[Extent] = []
        deadline, pause = time.monotonic() + self._patience, 0.002
        while missing := gaps(found, start, stop):
            claimant, mine = Claimant(), None
            try:
                more, mine = await self._threads.run(self._look, file, missing, claimant)
                found += more
                if mine or time.monotonic() >= deadline:
                    for first, last in gaps(found, start, stop, _WORTH_A_REQUEST):
                        async with aclosing(self._download(file, first, last, fetch)) as arriving:
                            found += [extent async for extent in arriving]
                    break
            finally:
                if claimant.spans or mine is None:
                    self._threads.submit(self._claims.release, claimant)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)
        return list(leading(found, start, stop))

    async def _read_unsized(
        self, file: File, start: int, stop: int | None, fetch: Fetch, marks_ends: Callable[[], bool]
    ) -> AsyncGenerator[memoryview, None]:
        """A final extent marks the end. From the first byte that is missing, the rest is one request."""
        at, end = start, sys.maxsize if stop is None else stop
        while at < end:
            edge = min(end, at - at % BLOCK + BLOCK)
            found = await self._threads.run(self._load, file, [(at, edge)])
            for piece in leading(found, at, edge):
                at += len(piece)
                yield piece
            if any(extent.final and extent.stop <= at for extent in found):
                return
            if at < edge:
                break
        else:
            return
        # The file may end exactly here, and servers refuse a range that begins at the end.
        async with aclosing(self._download(file, max(start, at - 1), stop, fetch, marks_ends)) as arriving:
            async for extent in arriving:
                if piece := extent.within(at, end).data:
                    yield piece

    async def _download(
        self,
        file: File,
        at: int,
        stop: int | None,
        fetch: Fetch,
        marks_ends: Callable[[], bool] = lambda: True,
    ) -> AsyncGenerator[Extent, None]:
        """Fetch a range with one request, and offer it to the folder block by block."""
        parts: list[memoryview] = []
        first = at
        async with aclosing(fetch(file, at, stop)) as pieces:
            async for piece in pieces:
                while piece:
                    parts.append(piece[: BLOCK - at % BLOCK])
                    piece, at = piece[len(parts[-1]) :], at + len(parts[-1])
                    if at % BLOCK == 0:
                        yield await self._threads.run(self._keep, file, first, parts, False)
                        first, parts = at, []
        if file.size is not None and at != stop:
            raise StorageError(f"Cannot read {redact(file.url)}: the reply ended at byte {at:,}.")
        if at != stop and not marks_ends():  # Kept, it would say that the file ends here.
            yield Extent(first, memoryview(b"".join(parts)))
        elif parts or at != stop:
            yield await self._threads.run(self._keep, file, first, parts, at != stop)

    # What follows runs in threads.

    def _look(self, file: File, spans: list[Span], claimant: Claimant) -> tuple[list[Extent], bool]:
        """What is on disk of `spans`, and whether the rest, if any, is for `claimant` to download."""
        found = self._load(file, spans)
        missing = [gap for span in spans for gap in gaps(found, *span)]
        if not missing or not self._admitting:
            return found, True
        wanted = [(name, span) for gap in missing for name, _, span in blocks(file, *gap)]
        if not self._claims.take(claimant, wanted):
            return found, False
        return found + self._load(file, missing), True  # It may have arrived just now.

    def _load(self, file: File, spans: list[Span]) -> list[Extent]:
        if not self._made:
            self._make()
        return [
            extent._replace(start=at + extent.start)
            for span in spans
            for name, at, within in blocks(file, *span)
            for extent in self._folder.load(name, *within)
        ]

    def _make(self) -> None:
        try:
            self._folder.make()
        except OSError as error:
            if error.errno not in DISK_FULL:
                problem = f"Cannot make {self._folder.path} for Transfer's cache_dir: {error.strerror}."
                raise _BadCacheDir(problem) from None
        self._made = True

    def _keep(self, file: File, start: int, parts: list[memoryview], final: bool) -> Extent:
        data = memoryview(b"".join(parts))
        try:
            self._admitting = self._folder.store(name_of(file, start), Extent(start % BLOCK, data, final))
        except OSError as error:
            self._admitting = False
            level, self._warned = logging.DEBUG if self._warned else logging.WARNING, True
            text = "Cannot add to the cache in %s: %s. Reading goes on, and downloads what is not there."
            log.log(level, text, self._folder.path, error.strerror or error)
        return Extent(start, data, final)

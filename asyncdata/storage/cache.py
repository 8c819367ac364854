"""Downloads kept on disk, in blocks with fixed edges, so that any later range can be served from them."""

import asyncio
import errno
import hashlib
import json
import logging
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import partial
from itertools import count, groupby

from asyncdata.errors import Fatal, StorageError, redact
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.threads import Threads
from asyncdata.storage.cache_claims import Claims, Holder
from asyncdata.storage.cache_folder import Folder
from asyncdata.storage.file import File
from asyncdata.storage.transfer import Transfer

Fetch = Callable[[File, int, int | None], AsyncGenerator[memoryview, None]]

BLOCK = 1 << 20
_BLOCKS_AT_ONCE = 16
_LAYOUT = "asyncdata-1"
"""The cache's own folder within `cache_dir`. Nothing outside it is ever touched."""
_PASSWORD = re.compile(r"^([^/]*//[^/:@]*):[^/]*@")

log = logging.getLogger("asyncdata")


class _Unusable(StorageError, Fatal):
    """`cache_dir` cannot be made."""


class Cache:
    """The disk cache as one loop sees it. A file without a version goes past it, as no change would show."""

    def __init__(self, path: str, limit: int | None, patience: float, threads: Threads) -> None:
        self._folder = Folder(f"{path}/{_LAYOUT}", limit, patience)
        self._claims = Claims(f"{self._folder.path}/claims")
        self._patience, self._threads = patience, threads
        self._made = self._warned = False

    @classmethod
    def of(cls, resources: Resources, transfer: Transfer) -> "Cache | None":
        """The one cache for these settings, which closes with `resources`. None without a `cache_dir`."""
        if transfer.cache_dir is None:
            return None
        limit = None if transfer.cache_size is None else int(transfer.cache_size)
        settings = (str(transfer.cache_dir), limit, transfer.stall_timeout)

        def make() -> Cache:
            cache = cls(*settings, resources.threads)
            resources.on_close(partial(resources.threads.run, cache._claims.close))
            return cache

        return resources.shared((cls, settings), make)

    def read(
        self, file: File, start: int, stop: int | None, fetch: Fetch
    ) -> AsyncGenerator[memoryview, None]:
        """The bytes from `start` up to `stop` or the file's end. `fetch` gives those that are not on disk."""
        if file.version is None:
            return fetch(file, start, stop)
        if file.size is None:
            return self._read_unsized(file, start, stop, fetch)
        return self._read(file, start, file.size if stop is None else min(stop, file.size), fetch)

    async def get(self, file: File, fetch: Callable[[File], Awaitable[bytes]]) -> bytes:
        """All of a file's bytes. `fetch` is called once if any of them are not on disk."""
        if file.version is None:
            return await fetch(file)
        whole: bytes | None = None

        async def part(file: File, start: int, stop: int | None) -> AsyncGenerator[memoryview, None]:
            nonlocal whole
            whole = await fetch(file) if whole is None else whole
            yield memoryview(whole)[start:stop]

        async with aclosing(self.read(file, 0, None, part)) as pieces:
            return b"".join([piece async for piece in pieces])

    async def _read(
        self, file: File, start: int, stop: int, fetch: Fetch
    ) -> AsyncGenerator[memoryview, None]:
        numbers = range(start // BLOCK, -(-stop // BLOCK)) if start < stop else range(0)
        for first in range(0, len(numbers), _BLOCKS_AT_ONCE):
            wanted = numbers[first : first + _BLOCKS_AT_ONCE]
            blocks = await self._gather(file, wanted, fetch)  # No claim is held while the caller pauses.
            for number in wanted:
                yield _within(blocks.pop(number), number, start, stop)

    async def _gather(self, file: File, wanted: range, fetch: Fetch) -> dict[int, memoryview]:
        """Download the blocks that nobody else is downloading, and only then wait for the others."""
        blocks: dict[int, memoryview] = {}
        deadline, pause = time.monotonic() + self._patience, 0.002
        while missing := [number for number in wanted if number not in blocks]:
            holder, found = Holder(), None
            try:
                found, mine = await self._threads.run(self._look, file, missing, holder)
                blocks.update(found)
                if time.monotonic() >= deadline:
                    mine = [number for number in missing if number not in found]
                for run in _runs(mine):
                    async with aclosing(self._download(file, run[0], run[-1] + 1, fetch)) as arriving:
                        blocks.update({number: block async for number, block in arriving})
            finally:
                if holder.names or found is None:
                    self._threads.submit(self._claims.release, holder)
            if not found and not mine:
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.05)
        return blocks

    async def _read_unsized(
        self, file: File, start: int, stop: int | None, fetch: Fetch
    ) -> AsyncGenerator[memoryview, None]:
        """A short block marks the end. From the first block that is missing, the rest is one request."""
        if stop is not None and start >= stop:
            return
        first, last = start // BLOCK, None if stop is None else -(-stop // BLOCK)
        for number in count(first):
            if number == last:
                return
            if (block := await self._threads.run(self._load, file, number)) is None:
                break
            if piece := _within(block, number, start, stop):
                yield piece
            if len(block) < BLOCK:
                return
        # The file may end exactly here, and servers refuse a range that begins at the end.
        async with aclosing(self._download(file, max(first, number - 1), last, fetch)) as arriving:
            async for arrived, block in arriving:
                if arrived >= number and (piece := _within(block, arrived, start, stop)):
                    yield piece

    async def _download(
        self, file: File, number: int, last: int | None, fetch: Fetch
    ) -> AsyncGenerator[tuple[int, memoryview], None]:
        """Fetch and keep the blocks from `number` up to `last`, with one request."""
        stop = None if last is None else last * BLOCK
        if stop is not None and file.size is not None:
            stop = min(stop, file.size)
        parts: list[memoryview] = []
        held = 0
        async with aclosing(fetch(file, number * BLOCK, stop)) as pieces:
            async for piece in pieces:
                while piece:
                    parts.append(piece[: BLOCK - held])
                    piece, held = piece[BLOCK - held :], held + len(parts[-1])
                    if held == BLOCK:
                        yield number, await self._threads.run(self._keep, file, number, parts)
                        number, parts, held = number + 1, [], 0
        if file.size is not None and (end := number * BLOCK + held) != stop:
            raise StorageError(f"Cannot read {redact(file.url)}: the reply ended at byte {end:,}.")
        if held or (file.size is None and number != last):
            yield number, await self._threads.run(self._keep, file, number, parts)

    # What follows runs in threads.

    def _look(
        self, file: File, numbers: list[int], holder: Holder
    ) -> tuple[dict[int, memoryview], list[int]]:
        """The blocks that are on disk, and those that `holder` is to download."""
        found, mine = {}, []
        for number in numbers:
            block = self._load(file, number)
            claimed = block is None and self._claims.take(holder, _name(file, number))
            if claimed and (block := self._load(file, number)) is None:  # It may have arrived just now.
                mine.append(number)
            if block is not None:
                found[number] = block
        return found, mine

    def _load(self, file: File, number: int) -> memoryview | None:
        if not self._made:
            self._make()
        return self._folder.load(_name(file, number), BLOCK)

    def _make(self) -> None:
        try:
            self._folder.make()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                problem = f"Cannot make {self._folder.path} for Transfer's cache_dir: {error.strerror}."
                raise _Unusable(problem) from None
        self._made = True

    def _keep(self, file: File, number: int, parts: list[memoryview]) -> memoryview:
        block = b"".join(parts)
        try:
            self._folder.store(_name(file, number), block)
        except OSError as error:
            level, self._warned = logging.DEBUG if self._warned else logging.WARNING, True
            text = "Cannot add to the cache in %s: %s. Reading goes on, and downloads what is not there."
            log.log(level, text, self._folder.path, error.strerror or error)
        return memoryview(block)


def _name(file: File, number: int) -> str:
    identity = [_PASSWORD.sub(r"\1@", file.url), file.version, file.size, number]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:40]


def _within(block: memoryview, number: int, start: int, stop: int | None) -> memoryview:
    at = number * BLOCK
    return block[max(0, start - at) : None if stop is None else stop - at]


def _runs(numbers: list[int]) -> Iterator[list[int]]:
    """Each stretch of consecutive numbers."""
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        yield [number for _, number in run]

"""Downloads kept on disk, in blocks with fixed edges, so that any later range can be served from them.

The names, checksums and ledger are a stored format, which later releases must still open.
"""

import asyncio
import errno
import hashlib
import json
import logging
import os
import random
import re
import shutil
import struct
import sys
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby

from isal.isal_zlib import crc32

from asyncdata.errors import Fatal, StorageError, redact
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.threads import Threads
from asyncdata.storage.file import File
from asyncdata.storage.transfer import Transfer

if sys.platform != "win32":  # There, only the cache is unusable.
    import fcntl

Fetch = Callable[[File, int, int | None], AsyncGenerator[memoryview, None]]

BLOCK = 1 << 20
_BLOCKS_AT_ONCE = 16
_LAYOUT = "asyncdata-2"
"""The cache's own folder within `cache_dir`. Nothing but it and `_EARLIER` is ever touched."""
_EARLIER = "asyncdata-1"
"""Its entries tell neither their endpoint nor whether a reply was whole. They only wait to be evicted."""
_PASSWORD = re.compile(r"^([^/]*//[^/:@]*):[^/]*@")

_SUBFOLDERS = 256
_LEDGER = struct.Struct(f"<{2 * _SUBFOLDERS}Q")
"""The bytes in each of its own subfolders, and then in each of the earlier layout's."""
_CHECKSUM_BYTES = 4
_PAGE = 4096
_EVICTED_AT_ONCE = 16
"""One in so many of a subfolder's entries."""

log = logging.getLogger("asyncdata")


class _BadCacheDir(StorageError, Fatal):
    """`cache_dir` cannot be made."""


class DiskCache:
    """The disk cache as one loop sees it. A file without a version goes past it, as no change would show.

    Where a file's size is unknown, `marks_ends` says after a download whether its end is surely the file's.
    """

    def __init__(self, path: str, limit: int | None, patience: float, threads: Threads) -> None:
        self._folder = _CacheFolder(f"{path}/{_LAYOUT}", f"{path}/{_EARLIER}", limit, patience)
        self._claims = _Claims(f"{self._folder.path}/claims")
        self._patience, self._threads = patience, threads
        self._made = self._warned = False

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
    ) -> bytes:
        """All of a file's bytes. `fetch` is called once if any of them are not on disk."""
        if file.version is None:
            return await fetch(file)
        whole: bytes | None = None

        async def part(file: File, start: int, stop: int | None) -> AsyncGenerator[memoryview, None]:
            nonlocal whole
            whole = await fetch(file) if whole is None else whole
            yield memoryview(whole)[start:stop]

        async with aclosing(self.read(file, 0, None, part, marks_ends)) as pieces:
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
            claimant, found = _Claimant(), None
            try:
                found, mine = await self._threads.run(self._look, file, missing, claimant)
                blocks.update(found)
                if time.monotonic() >= deadline:
                    mine = [number for number in missing if number not in found]
                for run in _runs(mine):
                    async with aclosing(self._download(file, run[0], run[-1] + 1, fetch)) as arriving:
                        blocks.update({number: block async for number, block in arriving})
            finally:
                if claimant.names or found is None:
                    self._threads.submit(self._claims.release, claimant)
            if not found and not mine:
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.05)
        return blocks

    async def _read_unsized(
        self, file: File, start: int, stop: int | None, fetch: Fetch, marks_ends: Callable[[], bool]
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
        async with aclosing(
            self._download(file, max(first, number - 1), last, fetch, marks_ends)
        ) as arriving:
            async for arrived, block in arriving:
                if arrived >= number and (piece := _within(block, arrived, start, stop)):
                    yield piece

    async def _download(
        self,
        file: File,
        number: int,
        last: int | None,
        fetch: Fetch,
        marks_ends: Callable[[], bool] = lambda: True,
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
        if file.size is None and not marks_ends():  # Kept, a short block would say that the file ends here.
            yield number, memoryview(b"".join(parts))
        elif held or (file.size is None and number != last):
            yield number, await self._threads.run(self._keep, file, number, parts)

    # What follows runs in threads.

    def _look(
        self, file: File, numbers: list[int], claimant: "_Claimant"
    ) -> tuple[dict[int, memoryview], list[int]]:
        """The blocks that are on disk, and those that `claimant` is to download."""
        found, mine = {}, []
        for number in numbers:
            block = self._load(file, number)
            claimed = block is None and self._claims.take(claimant, _name(file, number))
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
                raise _BadCacheDir(problem) from None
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


class _CacheFolder:
    """A bounded folder of checksummed entries, which many processes use at once. Every call blocks.

    An entry's name is a hash in hexadecimal. It counts only if its checksum holds, so a write may stop
    anywhere. Entries are spread over subfolders, and a ledger has each one's bytes. Room is booked there
    before it is used, so a kill can only leave a figure too high. Each eviction counts its subfolder anew.
    """

    def __init__(self, path: str, earlier: str, limit: int | None, patience: float) -> None:
        self.path, self._earlier, self._limit, self._patience = path, earlier, limit, patience
        self._mutex = threading.Lock()
        self._jammed = False
        self._random = random.Random()

    def make(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)

    def load(self, name: str, most: int) -> memoryview | None:
        """The entry, if it is there and sound."""
        try:
            with open(self._place(name), "rb", buffering=0) as entry:
                stored = entry.read(min(os.fstat(entry.fileno()).st_size, most + _CHECKSUM_BYTES))
                with suppress(OSError):
                    os.utime(entry.fileno())
        except OSError:
            return None
        return _verified(name, stored)

    def store(self, name: str, data: bytes) -> None:
        place, size = self._place(name), len(data) + _CHECKSUM_BYTES
        try:
            with ExitStack() as stack:
                with self._ledger() as ledger:
                    if not self._book(ledger, int(name[:2], 16), _cost(size)):
                        return
                    os.makedirs(os.path.dirname(place), 0o700, exist_ok=True)
                    entry = stack.enter_context(open(_open_shared(place), "wb"))
                    entry.truncate(size)  # From now on, whoever counts the subfolder sees all of it.
                entry.write(data)
                entry.write(_checksum(name, data))
        except OSError:
            with suppress(OSError):
                os.unlink(place)
            raise

    def _place(self, name: str) -> str:
        return f"{self.path}/{name[:2]}/{name[2:]}"

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        with self._mutex:
            self.make()  # The user may delete the folder at any time.
            ledger = _open_shared(f"{self.path}/ledger")
            try:
                self._lock(ledger)
                yield ledger
            finally:
                with suppress(OSError):
                    fcntl.flock(ledger, fcntl.LOCK_UN)  # Closing is not enough after a fork.
                os.close(ledger)

    def _lock(self, ledger: int) -> None:
        """A process that was stopped while it had the ledger is waited for once, not for every entry."""
        deadline = time.monotonic() + (0 if self._jammed else self._patience)
        while True:
            try:
                fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._jammed = False
                return
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self._jammed = True
                    raise TimeoutError("another process keeps it locked") from None
                time.sleep(0.001)

    def _book(self, ledger: int, subfolder: int, cost: int) -> bool:
        saved = _verified("ledger", os.pread(ledger, _LEDGER.size + _CHECKSUM_BYTES, 0))
        if saved is not None and len(saved) == _LEDGER.size:
            used = list(_LEDGER.unpack(saved))
        else:
            used = [sum(cost for _, cost, _ in self._entries(each)) for each in range(2 * _SUBFOLDERS)]
        while not (fits := sum(used) + cost <= self._room(sum(used))) and any(used):
            first = _SUBFOLDERS if any(used[_SUBFOLDERS:]) else 0
            (chosen,) = self._random.choices(range(first, len(used)), used[first:])
            used[chosen] = self._evict(chosen, used[chosen])
        used[subfolder] += cost if fits else 0
        figures = _LEDGER.pack(*used)
        os.pwrite(ledger, figures + _checksum("ledger", figures), 0)
        return fits

    def _room(self, used: int) -> int:
        return self._limit or (shutil.disk_usage(self.path).free + used) // 2

    def _evict(self, subfolder: int, booked: int) -> int:
        """Remove the least recently used entries, unless a recount makes room. Return the bytes left."""
        entries = sorted(self._entries(subfolder))
        used = sum(cost for _, cost, _ in entries)
        if used >= booked:
            for _, cost, place in entries[: 1 + len(entries) // _EVICTED_AT_ONCE]:
                with suppress(FileNotFoundError):
                    os.unlink(place)
                used -= cost
        return used

    def _entries(self, subfolder: int) -> Iterator[tuple[int, int, str]]:
        path = f"{self.path if subfolder < _SUBFOLDERS else self._earlier}/{subfolder % _SUBFOLDERS:02x}"
        with suppress(FileNotFoundError, PermissionError), os.scandir(path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        yield status.st_mtime_ns, _cost(status.st_size), entry.path


def _open_shared(path: str) -> int:
    """Open or create a file, leaving what other processes put in it."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _cost(size: int) -> int:
    return max(_PAGE, size + -size % _PAGE)


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    """It covers the name too, so that one entry cannot pass for another."""
    return crc32(data, crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")


def _verified(name: str, stored: bytes) -> memoryview | None:
    data = memoryview(stored)[:-_CHECKSUM_BYTES]
    return data if stored[-_CHECKSUM_BYTES:] == _checksum(name, data) else None


@dataclass
class _Claimant:
    """The claims of one download. A thread may still ask for more after the download was cancelled."""

    names: list[str] = field(default_factory=list)
    ended: bool = False


class _Claims:
    """Who is downloading which entry. Every call blocks.

    A claim is a lock on one byte of an empty file, so any number need one descriptor, and they end with their
    process. They only save downloads: the cache is sound without them.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._mutex = threading.Lock()
        self._held: set[str] = set()  # The system does not keep a process from its own locks.
        self._descriptor: int | None = None

    def take(self, claimant: _Claimant, name: str) -> bool:
        """Whether `claimant` should download the entry, since nobody else is."""
        with self._mutex:
            if claimant.ended or name in self._held:
                return False
            try:
                if self._descriptor is None:
                    self._descriptor = _open_shared(self._path)
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte(name))
            except (BlockingIOError, PermissionError):
                if self._descriptor is not None:
                    return False
            except OSError:  # The disk is full, or has no locks.
                pass
            self._held.add(name)
            claimant.names.append(name)
            return True

    def release(self, claimant: _Claimant) -> None:
        with self._mutex:
            claimant.ended = True
            for name in claimant.names:
                self._held.remove(name)
                if self._descriptor is not None:
                    with suppress(OSError):
                        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _byte(name))

    def close(self) -> None:
        with self._mutex:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None


def _byte(name: str) -> int:
    return int(name[:15], 16)

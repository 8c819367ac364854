"""Finds the indexes of files, and makes those that are missing."""

import asyncio
import logging
import random
import time
import zlib
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, TypeVar

from asyncdata.errors import StorageError, blame, redact
from asyncdata.formats import Format, Tar
from asyncdata.formats.access import TarAccess, access_for
from asyncdata.formats.index import BadIndex, IndexHeader, IndexReader, IndexWriter
from asyncdata.formats.megatron import Megatron
from asyncdata.formats.placeholders import HEAD_BYTES, refuse_placeholder
from asyncdata.formats.tar_indexes import index_urls, verified_borders
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import Meter
from asyncdata.runtime.signals import gather, stop
from asyncdata.sources.file_reader import FetchingSource
from asyncdata.sources.index_folder import HEARTBEAT, IndexFolder, LocalClaims, RemoteFolder, name_of
from asyncdata.sources.read import Read
from asyncdata.storage import File, Storage, Transfer, public_url
from asyncdata.storage.read_ahead import ReadAhead

T = TypeVar("T")

log = logging.getLogger("asyncdata")

_SCANS = 16
_MEMORY = 128 << 20
_HEAD = 8 << 10
_REPORT_SECONDS = 5.0


@dataclass(frozen=True)
class IndexedFile:
    file: File
    format: Format
    key: bytes
    """It stands for all that the index depends on."""
    beside: File | None = None
    """Megatron's index of it."""


class Indexer:
    """Use it from the loop of `resources`, and close it."""

    def __init__(self, read: Read, folder: IndexFolder, resources: Resources) -> None:
        self._folder, self._threads = folder, resources.threads
        self._storage = read.storage(resources)
        transfer = replace(read.transfer or Transfer(), cache_dir=None, cache_size=None)
        self._uncached = Storage.of(resources, read.storage_options, transfer)
        self._ahead = ReadAhead(self._storage, _MEMORY, _SCANS, Meter())
        self._local = LocalClaims(folder)
        self._remote = RemoteFolder(folder.url, read.storage_options or {}, transfer) if folder.url else None

    async def aclose(self) -> None:
        await self._ahead.aclose()
        self._local.close()
        if self._remote:
            await self._threads.run(self._remote.close)

    async def find(self, key: bytes) -> IndexHeader | None:
        """The header of an index, which is then on this machine."""
        header = await self._threads.run(self._folder.header, key)
        if header or not self._folder.url or not (file := await self._stat(self._folder.url + name_of(key))):
            return header
        # A store that refuses is heard of again when the claim is made.
        with suppress(BadIndex, StorageError):
            await self._threads.run(self._download, key, FetchingSource(file, self._ahead))
        return await self._threads.run(self._folder.header, key)

    async def make(self, files: Sequence[IndexedFile]) -> list[IndexHeader]:
        """The headers of the files' indexes. Those that others are making are waited for."""
        headers: dict[int, IndexHeader] = {}
        waiting = deque(range(len(files)))
        waiting.rotate(random.SystemRandom().randrange(len(files) or 1))  # Ranks begin at different files.
        due: dict[int, float] = {}
        reported = began = time.monotonic()

        async def work() -> None:
            while waiting:
                await asyncio.sleep(due.pop(number := waiting.popleft(), 0) - time.monotonic())
                if header := await self.find(files[number].key) or await self._claim_and_scan(files[number]):
                    headers[number] = header
                else:
                    due[number] = time.monotonic() + (0.5 if self._remote else 0.05)
                    waiting.append(number)
                report()

        def report() -> None:
            nonlocal reported
            if (now := time.monotonic()) - reported > _REPORT_SECONDS:
                reported = now
                # A long wait must not look like a hang, so this is shown unless logging is set up otherwise.
                log.warning(
                    "Indexing: %s of %s files after %.0f s.",
                    f"{len(headers):,}",
                    f"{len(files):,}",
                    now - began,
                )

        log.info(
            "Indexing %s files into %s.", f"{len(files):,}", redact(self._folder.url or self._folder.path)
        )
        await _beside(gather(work() for _ in range(min(_SCANS, len(files)))), report)
        log.info("Indexed %s files in %.1f s.", f"{len(files):,}", time.monotonic() - began)
        return [headers[number] for number in range(len(files))]

    def save(self, key: bytes, borders: Sequence[int], content: int) -> None:
        """Keep an index that is not a file's. It blocks."""
        with self._folder.writing(key) as output:
            writer = IndexWriter(output, key)
            writer.add(borders)
            writer.finish(borders[-1], content, b"")
            self._publish(key, output)

    async def _claim_and_scan(self, indexed: IndexedFile) -> IndexHeader | None:
        key, claims, run = indexed.key, self._remote or self._local, self._threads.run
        if self._remote:
            claim = await self._stat(f"{self._folder.url}{name_of(key, 'claim')}")
            taken = await run(self._remote.take, key, claim and (claim.version or ""))
        else:
            taken = await run(self._local.take, key)
        if not taken:
            return None
        renewal = None

        def renew() -> None:
            nonlocal renewal
            if not renewal or renewal.done():
                renewal = self._threads.submit(claims.renew, key)

        try:
            # Whoever had the claim before may have finished just now.
            return await self.find(key) or await _beside(self._index(indexed), renew)
        finally:
            if renewal:
                await run(renewal.result)
            await run(claims.release, key)

    async def _index(self, indexed: IndexedFile) -> IndexHeader:
        file, format = indexed.file, indexed.format
        try:
            beside = index_urls(file.url) if type(format) is Tar and format.group else []
            head, foreign = await asyncio.gather(self._storage.get_range(file, 0, _HEAD), self._get(beside))
            refuse_placeholder(public_url(file.url), bytes(head[:HEAD_BYTES]), format)
            return await self._threads.run(self._scan, indexed, bytes(head), foreign)
        except Exception as error:
            blame(error, f"Records, indexing {redact(file.url)}")
            raise

    async def _get(self, urls: Iterable[str]) -> list[bytes]:
        """Those of some files that can be had."""
        found = []
        for file in filter(None, await gather(map(self._stat, urls))):
            with suppress(StorageError):
                found.append(await self._uncached.get(file))
        return found

    async def _stat(self, url: str) -> File | None:
        try:
            info = await self._uncached.stat(url)
        except StorageError:  # Some policies deny what does not exist.
            return None
        return info and File(info.url, "", info.size, info.version)

    # What follows runs in threads.

    def _scan(self, indexed: IndexedFile, head: bytes, foreign: list[bytes]) -> IndexHeader:
        key, format = indexed.key, indexed.format
        source, content = FetchingSource(indexed.file, self._ahead, head), zlib.crc32(head)
        if indexed.beside and isinstance(format, Megatron):
            format = replace(format, index=FetchingSource(indexed.beside, self._ahead))
        access = access_for(source.url, format)

        def add(borders: Sequence[int]) -> None:
            nonlocal content
            data = writer.add(borders)
            if access is not TarAccess:  # Other tools put an archive's borders elsewhere.
                content = zlib.crc32(data, content)

        with self._folder.writing(key) as output:
            writer = IndexWriter(output, key)
            tried = (verified_borders(format, source, each) for each in foreign if isinstance(format, Tar))
            if borders := next(filter(None, tried), None):
                add(borders)
                count, notes = len(borders) - 1, b""
            else:
                with self._threads.turns.taken() if format.takes_turns else nullcontext():
                    count, notes = access.scan(format, source, add)
            header = writer.finish(count, content, notes)
            self._publish(key, output)
        return header

    def _publish(self, key: bytes, output: IO[bytes]) -> None:
        if self._remote:
            self._remote.upload(key, output)

    def _download(self, key: bytes, source: FetchingSource) -> None:
        with self._folder.writing(key) as output:
            output.writelines(source.pieces())
            output.flush()
            with closing(IndexReader(output.name, key)) as index:
                index.verify()


async def _beside(work: Coroutine[Any, Any, T], tick: Callable[[], None]) -> T:
    """The result of `work`. Until then, `tick` is called at each heartbeat."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=HEARTBEAT))[0]:
            tick()
        return task.result()
    finally:
        await stop([task])

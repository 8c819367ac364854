"""Listing and reading through any back end, with retries and pinned versions."""

import asyncio
import copy
import hashlib
import os
import re
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from asyncdata.errors import StorageError, redact
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import retrying
from asyncdata.runtime.signals import gather
from asyncdata.storage import pauses
from asyncdata.storage.backends import BackendPool
from asyncdata.storage.backends.base import (
    CURABLE,
    Access,
    Backend,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    Reply,
    check_version,
    describe,
    is_shortage,
)
from asyncdata.storage.cache import DiskCache
from asyncdata.storage.descriptors import Connections, none_left
from asyncdata.storage.file import File, SavedVersion, is_local, origin_of
from asyncdata.storage.listing import Listing
from asyncdata.storage.manifest import MAGIC
from asyncdata.storage.retry import Retry, Throttle, Watchdog, place
from asyncdata.storage.search import Search, Unlistable
from asyncdata.storage.transfer import Transfer
from asyncdata.storage.turn import Turn
from asyncdata.storage.unfinished import explain_change, finished_listing, listing_with_records

_SMALL = 8 << 20
"""A file up to this size is first asked for in one piece."""
_KEPT_AT_ONCE = 64
_DIGEST_SECONDS = 10.0
_MOST_ORIGINS = 1024
"""For how many hosts the pace is remembered. A list of URLs may name millions."""

_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|auth|cookie|connection_string", re.IGNORECASE)
_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
    "HF_TOKEN",
)
_INNER_SECRET = re.compile(r"(?:AccountKey=|\bsig=|Bearer |Basic )([^;&\s]+)", re.IGNORECASE)
"""The part of a connection string, a signature or a header that may be quoted by itself."""
_SHORTEST_SECRET = 8
"""Anything shorter is a placeholder such as "anon", which may well be part of an ordinary word."""


class Storage:
    """Every store, as reached with one set of options. Use it from its own loop only."""

    def __init__(self, access: Access, cache: DiskCache | None, connections: Connections) -> None:
        self._connections = connections
        self._access, self._cache = access, cache
        self._backends = BackendPool(access)
        self._reached: set[str] = set()
        self._unframed: set[str] = set()
        """The origins that have marked the end of a file only by closing."""
        self._throttles: dict[str, Throttle] = {}
        self._watchdog = Watchdog()
        self._kept: dict[tuple[str, str | None], bytes] = {}
        self._is_tentative = False

    @classmethod
    def of(
        cls,
        resources: Resources,
        options: Mapping[str, Any] | None = None,
        transfer: Transfer | None = None,
        html: bool | None = None,
    ) -> "Storage":
        """The one storage for these options, which closes with `resources`."""
        access = Access(dict(options or {}), transfer or Transfer(), resources.threads, html)
        known: list[Storage] = resources.shared(cls, list)  # Options need not be hashable.
        for storage in known:
            if storage._access == access:
                return storage
        connections = resources.shared(Connections, Connections)
        known.append(storage := cls(access, DiskCache.of(resources, access.transfer), connections))
        resources.on_close(storage._aclose)
        return storage

    @property
    def has_cache(self) -> bool:
        return self._cache is not None

    def tentative(self) -> "Storage":
        """For bytes that may never be wanted: it tries each request once, and logs no wait or fault."""
        storage = copy.copy(self)
        storage._is_tentative, storage._watchdog = True, Watchdog()
        storage._watchdog.close()
        return storage

    async def wait_for(self, read: asyncio.Task[None], file: File, at: int) -> None:
        """Wait for a tentative read whose bytes are now wanted, so that a long wait is logged."""
        ticket = self._watchdog.begin("read", file.url, at)
        try:
            await asyncio.wait([read])
        finally:
            self._watchdog.end(ticket)

    async def get(self, file: File | str) -> bytes:
        """All of a file's bytes."""
        if isinstance(file, str):
            file = File(file)
        if self._kept and (data := self._kept.get((file.url, file.version))) is not None:
            return data
        if self._cache is None or is_local(file.url):
            return await self._get(file)
        if file.version is None:  # Without one, the cache could not tell that it has been replaced.
            with suppress(StorageError):  # A signed URL allows only GET.
                if entry := await self.stat(file.url):
                    file = replace(file, size=entry.size, version=entry.version)
        known = await self._as_cached(file)
        marks_ends = partial(self._marks_ends, file.url)
        return await self._cache.get(
            known, lambda _: self._get(file), marks_ends, lambda _, at, end: self._read(file, at, end)
        )

    async def keep(self, files: Sequence[File]) -> list[bytes] | None:
        """Download listed files, and answer for them from memory from now on. None if one cannot be had."""

        async def keep(file: File) -> bytes | None:
            async with slots:
                with suppress(StorageError):  # If the file is needed, reading it reports that.
                    self._kept[file.url, file.version] = await self.get(file)
            return self._kept.get((file.url, file.version))

        slots = asyncio.Semaphore(_KEPT_AT_ONCE)
        found = [data for data in await gather(map(keep, files)) if data is not None]
        return found if len(found) == len(files) else None

    async def _as_cached(self, file: File) -> File:
        """`file` as the cache knows it. A version means something only at the endpoint that gave it."""
        if file.version is None:
            return file
        endpoint = await self.endpoint(file)
        return replace(file, version=None if endpoint is None else f"{endpoint}\0{file.version}")

    async def endpoint(self, file: File) -> str | None:
        """What tells a file's server from others that know its URL, if anything. It may hold secrets."""
        retry = self._retry()
        while True:
            try:
                return (await self._backends.connect(file.url)).endpoint()
            except Exception as error:
                await self._recover(error, None, retry, file, "read")

    def _marks_ends(self, url: str) -> bool:
        return origin_of(url) not in self._unframed

    async def _get(self, file: File) -> bytes:
        size, origin = file.size, origin_of(file.url)
        backend, retry = self._backends.ready.get(origin), None
        if backend is not None and backend.gets_whole and (size is None or 0 < size <= _SMALL):
            ticket = self._watchdog.begin("read", file.url)
            try:
                with self._turn(backend, file.url) as turn:
                    data = await self._throttle(origin).send("get", partial(backend.get, file), turn)
                if size is not None and len(data) != size:
                    raise Fault(FaultKind.PASSING, f"{len(data):,} bytes arrived instead of {size:,}")
                self._reached.add(origin)
                return data
            except Exception as error:
                retry = self._retry()
                await self._recover(error, backend, retry, file, "read")
            finally:
                self._watchdog.end(ticket)
        async with aclosing(self._read(file, 0, None, retry, eager=True)) as pieces:
            return b"".join([piece async for piece in pieces])

    def read(self, file: File, start: int = 0, stop: int | None = None) -> AsyncGenerator[memoryview, None]:
        """The bytes from `start` up to `stop` or the file's end, all from the version that was listed."""
        if self._kept and (data := self._kept.get((file.url, file.version))) is not None:
            return _one_piece(memoryview(data)[start:stop])
        if self._cache is None or is_local(file.url):
            return self._read(file, start, stop)
        return self._read_cached(self._cache, file, start, stop)

    async def _read_cached(
        self, cache: DiskCache, file: File, start: int, stop: int | None
    ) -> AsyncGenerator[memoryview, None]:
        def fetch(_: File, at: int, end: int | None) -> AsyncGenerator[memoryview, None]:
            return self._read(file, at, end)

        known, marks_ends = await self._as_cached(file), partial(self._marks_ends, file.url)
        async with aclosing(cache.read(known, start, stop, fetch, marks_ends)) as pieces:
            async for piece in pieces:
                yield piece

    async def get_range(self, file: File, start: int, stop: int) -> memoryview:
        """All of a range at once. If it comes in one piece, it is not copied."""
        async with aclosing(self.read(file, start, stop)) as stream:
            pieces = [piece async for piece in stream]
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    async def digest(self, ranges: Sequence[tuple[File, int, int]]) -> str | None:
        """A hash of some small ranges, or None if there are none or they cannot be had soon."""
        try:
            found = await asyncio.wait_for(gather(self.get_range(*each) for each in ranges), _DIGEST_SECONDS)
        except (StorageError, TimeoutError):  # If the file is needed, reading it reports that.
            return None
        return hashlib.blake2b(b"".join(found), digest_size=4).hexdigest() if found else None

    async def is_manifest(self, file: File) -> bool:
        async with aclosing(self._read(file, 0, len(MAGIC), eager=True)) as pieces:
            return b"".join([piece async for piece in pieces]) == MAGIC

    async def scan(self, query: Query, after: str = "") -> AsyncGenerator[list[FileInfo], None]:
        """Pages of files, which may leave out those up to `after`. After a fault, some may come again."""
        retry, most = self._retry(), ""
        while True:
            backend, ticket = None, self._watchdog.begin("list", query.folder)
            try:
                backend = await self._backends.connect(query.folder)
                async with aclosing(backend.scan(query, after)) as pages:
                    while True:
                        with self._turn(backend, query.folder) as turn:
                            await turn.wait()
                            if (page := await anext(pages, None)) is None:
                                return
                        self._watchdog.end(ticket)
                        self._reached.add(origin_of(query.folder))
                        if page and (after := page[-1].url) > most:
                            most = after
                            retry.progress()
                        yield page
                        ticket = self._watchdog.begin("list", query.folder)
            except Exception as error:
                await self._recover(error, backend, retry, File(query.folder), "list")
            finally:
                self._watchdog.end(ticket)

    async def stat(self, url: str) -> FileInfo | None:
        """The file with exactly this URL, if there is one."""
        retry = self._retry()
        while True:
            backend, ticket = None, self._watchdog.begin("list", url)
            try:
                backend = await self._backends.connect(url)
                with self._turn(backend, url) as turn:
                    entry = await self._throttle(origin_of(url)).send(
                        "stat", partial(backend.stat, url), turn
                    )
                self._reached.add(origin_of(url))
                return entry
            except Exception as error:
                if backend and _diagnose(error, backend).kind is FaultKind.MISSING:
                    return None
                await self._recover(error, backend, retry, File(url), "list")
            finally:
                self._watchdog.end(ticket)

    async def _read(
        self, file: File, at: int, stop: int | None, retry: Retry | None = None, eager: bool = False
    ) -> AsyncGenerator[memoryview, None]:
        """`eager` says that the caller takes each piece at once, as all do where the size is known."""
        eager = eager or file.size is not None
        retry, origin = retry or self._retry(), origin_of(file.url)
        began, wary = at, retry.failures > 0
        while (end := _earlier(stop, file.size)) is None or at < end:
            backend, ticket = None, self._watchdog.begin("read", file.url, at)
            asked_at = at
            try:
                backend = await self._backends.connect(file.url)
                async with AsyncExitStack() as stack:
                    turn = stack.enter_context(self._turn(backend, file.url))
                    reply = await self._throttle(origin).send(
                        "open", partial(_open, stack, backend, file, at, end, wary), turn
                    )
                    if not eager:  # Readers that pause must not starve the one that is waited for.
                        turn.end()
                    self._reached.add(origin)
                    if reply.unframed and file.size is None:
                        self._unframed.add(origin)
                    file = _pin(file, reply)
                    end = _earlier(stop, file.size)
                    async for piece in reply.pieces:
                        if end is not None and at + len(piece) > end:
                            raise Fault(FaultKind.REFUSED, "the server sent more than the range asked for")
                        if piece:
                            at += len(piece)
                            retry.progress()
                            self._watchdog.end(ticket)
                            yield memoryview(piece)
                            ticket = self._watchdog.begin("read", file.url, at)
                        if pauses.current and reply.piecewise and at != end:
                            await pauses.wait(backend.store(file.url))
                if end is None and not (reply.open_ended and at > asked_at):
                    return
                if end is not None and at < end:
                    raise Fault(FaultKind.PASSING, f"the reply ended {end - at:,} bytes early")
            except Exception as error:
                if at > began and file.version is None and file.size is None:  # Nothing would show a change.
                    retry = Retry(0)
                wary = True
                await self._recover(error, backend, retry, file, "read", at)
            finally:
                self._watchdog.end(ticket)

    def _turn(self, backend: Backend, url: str) -> Turn:
        return Turn(self._connections, backend, url, self._copy_failed)

    def _copy_failed(self, error: Exception, backend: Backend, url: str) -> None:
        self._heed(_diagnose(error, backend), backend, url)

    def _throttle(self, origin: str) -> Throttle:
        if origin not in self._throttles:
            if len(self._throttles) >= _MOST_ORIGINS:
                del self._throttles[next(iter(self._throttles))]
            self._throttles[origin] = Throttle(hedged=not is_local(origin + "/"))
        return self._throttles[origin]

    async def _aclose(self) -> None:
        self._watchdog.close()
        for throttle in self._throttles.values():
            throttle.close()
        await self._backends.aclose()

    def _retry(self) -> Retry:
        return Retry(self._access.transfer.retry_for)

    async def _recover(
        self, error: Exception, backend: Backend | None, retry: Retry, file: File, verb: str, at: int = 0
    ) -> None:
        """Return when the request should be made again, and otherwise raise."""
        if isinstance(error, ImportError):  # It says what to install.
            raise error
        fault, origin = _diagnose(error, backend), origin_of(file.url)
        if self._is_tentative:
            self._heed(fault, backend, file.url)
            raise StorageError(self._explain(fault, file, verb, at)) from None
        if self._backends.adapt(file.url, backend, fault):
            return
        self._heed(fault, backend, file.url)
        listed = file.version is not None
        if await retry.pause(fault, listed or origin in self._reached):
            if meter := retrying.get():
                meter.retries += 1
            self._watchdog.say(f"{self._explain(fault, file, verb, at)} Trying again.", retry.elapsed)
            return
        text = self._explain(fault, file, verb, at)
        if retry.failures > 1 and fault.kind in CURABLE:
            text += f" Gave up after {retry.failures} attempts in {retry.elapsed:.0f} s."
        if (fault.wait or 0) > (most := self._access.transfer.retry_for):
            text += f" It asks for a pause of {fault.wait:.0f} s, beyond Transfer(retry_for={most:g})."
        if listed and fault.kind in (FaultKind.MISSING, FaultKind.CHANGED):
            text += await explain_change(self, file.url)
            if isinstance(file.version, SavedVersion):
                text += (
                    f" The manifest {redact(file.version.manifest)} is out of date. Make it again with "
                    "`asyncdata index URL --manifest PATH`."
                )
        refused = verb == "list" and fault.kind in (FaultKind.DENIED, FaultKind.REFUSED)
        # The client's own error is left out, since it may quote credentials.
        raise (Unlistable if refused else StorageError)(text) from None

    def _heed(self, fault: Fault, backend: Backend | None, url: str) -> None:
        """Hold other requests back, as far as `fault` calls for."""
        if fault.kind is FaultKind.EXHAUSTED:
            self._connections.ran_out()
        elif fault.kind is FaultKind.BUSY:
            self._throttle(origin_of(url)).refused()
            if backend and fault.wait and fault.wait <= self._access.transfer.retry_for:
                pauses.begin(backend.store(url), fault.wait)

    def _explain(self, fault: Fault, file: File, verb: str, at: int) -> str:
        gone = fault.kind is FaultKind.MISSING and file.version is not None
        reason = "it was deleted or replaced after it was listed" if gone else fault.kind.value
        detail = f" ({scrub(fault.detail, self._access.options)})" if fault.detail else ""
        return f"Cannot {verb} {place(file.url, at)}: {reason}{detail}."

    async def list(self, urls: Sequence[str]) -> Listing:
        """The files that paths, URLs, folders, globs and brace ranges stand for."""
        return await finished_listing(self, partial(self._find, urls, False))

    async def list_literally(self, urls: Sequence[str]) -> Listing:
        """No character is special, and a name may stand for no file."""
        return await finished_listing(self, partial(self._find, urls, True, literal=True))

    async def list_so_far(self, url: str) -> tuple[Listing, Sequence[str]]:
        """Also of no files, or of an unfinished write's. With it come the URLs of the writes' records."""
        return await listing_with_records(self, partial(self._find, [url], True))

    async def _find(
        self, urls: Sequence[str], optional: bool, through: "Storage", literal: bool = False
    ) -> Listing:
        what = redact(urls[0]) + (f" and {len(urls) - 1:,} more" if len(urls) > 1 else "")
        search = Search(through, self._watchdog.listing_progress(what), optional)
        await search.find(urls, literal)
        await search.set_manifests_aside()
        listing = await self._access.threads.run(search.listing)
        listing.gzipped = self.gzipped
        return listing

    @property
    def gzipped(self) -> frozenset[str]:
        """The URLs that have been seen to have `Content-Encoding: gzip`."""
        return frozenset(self._access.gzipped)


async def _one_piece(data: memoryview) -> AsyncGenerator[memoryview, None]:
    if data:
        yield data


async def _open(
    stack: AsyncExitStack, backend: Backend, file: File, at: int, end: int | None, wary: bool
) -> Reply:
    """A reply that closes with `stack`, even if it is a copy that came second."""
    return await stack.enter_async_context(backend.open(file, at, end, wary))


def _diagnose(error: Exception, backend: Backend | None) -> Fault:
    if is_shortage(error):
        return Fault(FaultKind.EXHAUSTED)
    if isinstance(error, Fault):
        return error
    if isinstance(error, StorageError):
        return Fault(FaultKind.REFUSED, str(error))
    fault = backend.diagnose(error) if backend else Fault(FaultKind.REFUSED, describe(error))
    return Fault(FaultKind.EXHAUSTED) if fault.kind is FaultKind.UNREACHABLE and none_left() else fault


def _earlier(stop: int | None, size: int | None) -> int | None:
    return size if stop is None else stop if size is None else min(stop, size)


def _pin(file: File, reply: Reply) -> File:
    """`file` with what a reply tells about it."""
    check_version(file, reply.version)
    if file.size is not None and reply.size is not None and file.size != reply.size:
        raise Fault(FaultKind.CHANGED, f"it had {file.size:,} bytes, and has {reply.size:,}")
    size = reply.size if file.size is None else file.size
    return replace(file, size=size, version=file.version or reply.version)


def scrub(text: str, options: Mapping[str, Any]) -> str:
    """`text` without the credentials that are in `options`, in the environment or in its URLs."""
    secrets = [*_secrets(options, False), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    secrets += [inner for secret in secrets for inner in _INNER_SECRET.findall(secret)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "...").replace(repr(secret)[1:-1], "...")
    return redact(text)


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _secrets(part, secret or _SECRET_NAME.search(str(name)) is not None)
    elif secret and isinstance(value, str):
        yield value

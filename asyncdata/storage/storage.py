"""Listing and reading through any back end, with retries and pinned versions."""

import logging
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from asyncdata.errors import StorageError, redact
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import retrying
from asyncdata.storage.backends.base import Access, Backend, Entry, Query, Reply, check_version
from asyncdata.storage.backends.choice import Backends
from asyncdata.storage.cache import Cache
from asyncdata.storage.faults import CURABLE, Fault, Kind, describe
from asyncdata.storage.file import File
from asyncdata.storage.finder import Finder, Unlistable
from asyncdata.storage.listing import Listing
from asyncdata.storage.retry import Retry
from asyncdata.storage.secrets import scrub
from asyncdata.storage.traffic import Traffic
from asyncdata.storage.transfer import Transfer
from asyncdata.storage.urls import is_local, origin_of
from asyncdata.storage.waits import Waits, place

_SMALL = 8 << 20
"""A file up to this size is first asked for in one piece."""
WARN_AFTER = 10.0
_MOST_ORIGINS = 1024
"""For how many hosts the pace is remembered. A list of URLs may name millions."""


class Storage:
    """Every store, as reached with one set of options. Use it from its own loop only."""

    def __init__(self, access: Access, cache: Cache | None = None) -> None:
        self._access, self._cache = access, cache
        self._backends = Backends(access)
        self._reached: set[str] = set()
        self._traffic: dict[str, Traffic] = {}
        self._waits = Waits(WARN_AFTER)

    @classmethod
    def of(
        cls, resources: Resources, options: Mapping[str, Any] | None = None, transfer: Transfer | None = None
    ) -> "Storage":
        """The one storage for these options, which closes with `resources`."""
        access = Access(dict(options or {}), transfer or Transfer(), resources.threads)
        known: list[Storage] = resources.shared(cls, list)  # Options need not be hashable.
        for storage in known:
            if storage._access == access:
                return storage
        known.append(storage := cls(access, Cache.of(resources, access.transfer)))
        resources.on_close(storage._aclose)
        return storage

    async def get(self, file: File | str) -> bytes:
        """All of a file's bytes."""
        if isinstance(file, str):
            file = File(file)
        if self._cache is None or is_local(file.url):
            return await self._get(file)
        if file.version is None:  # Without one, the cache could not tell that it has been replaced.
            with suppress(StorageError):  # A signed URL allows only GET.
                if entry := await self.stat(file.url):
                    file = replace(file, size=entry.size, version=entry.version)
        return await self._cache.get(file, self._get)

    async def _get(self, file: File) -> bytes:
        size, origin = file.size, origin_of(file.url)
        backend, retry = self._backends.ready.get(origin), None
        if backend is not None and backend.gets_whole and (size is None or 0 < size <= _SMALL):
            ticket = self._waits.begin("read", file.url)
            try:
                data = await self._to(origin).send("get", partial(backend.get, file))
                if size is not None and len(data) != size:
                    raise Fault(Kind.PASSING, f"{len(data):,} bytes arrived instead of {size:,}")
                self._reached.add(origin)
                return data
            except Exception as error:
                retry = self._retry()
                await self._recover(error, backend, retry, file, "read")
            finally:
                self._waits.end(ticket)
        async with aclosing(self._read(file, 0, None, retry)) as pieces:
            return b"".join([piece async for piece in pieces])

    def read(self, file: File, start: int = 0, stop: int | None = None) -> AsyncGenerator[memoryview, None]:
        """The bytes from `start` up to `stop` or the file's end, all from the version that was listed."""
        if self._cache is None or is_local(file.url):
            return self._read(file, start, stop)
        return self._cache.read(file, start, stop, self._read)

    async def scan(self, query: Query, after: str = "") -> AsyncGenerator[list[Entry], None]:
        """Pages of files, which may leave out those up to `after`. After a fault, some may come again."""
        retry, most = self._retry(), ""
        while True:
            backend, ticket = None, self._waits.begin("list", query.folder)
            try:
                backend = await self._backends.connect(query.folder)
                async with aclosing(backend.scan(query, after)) as pages:
                    async for page in pages:
                        self._waits.end(ticket)
                        self._reached.add(origin_of(query.folder))
                        if page and (after := page[-1].url) > most:
                            most = after
                            retry.progress()
                        yield page
                        ticket = self._waits.begin("list", query.folder)
                return
            except Exception as error:
                await self._recover(error, backend, retry, File(query.folder), "list")
            finally:
                self._waits.end(ticket)

    async def stat(self, url: str) -> Entry | None:
        """The file with exactly this URL, if there is one."""
        retry = self._retry()
        while True:
            backend, ticket = None, self._waits.begin("list", url)
            try:
                backend = await self._backends.connect(url)
                entry = await self._to(origin_of(url)).send("stat", partial(backend.stat, url))
                self._reached.add(origin_of(url))
                return entry
            except Exception as error:
                if backend and _diagnose(error, backend).kind is Kind.MISSING:
                    return None
                await self._recover(error, backend, retry, File(url), "list")
            finally:
                self._waits.end(ticket)

    async def _read(
        self, file: File, at: int, stop: int | None, retry: Retry | None = None
    ) -> AsyncGenerator[memoryview, None]:
        retry, origin = retry or self._retry(), origin_of(file.url)
        began, wary = at, retry.failures > 0
        while (end := _earlier(stop, file.size)) is None or at < end:
            backend, ticket = None, self._waits.begin("read", file.url, at)
            asked_at = at
            try:
                backend = await self._backends.connect(file.url)
                async with AsyncExitStack() as stack:
                    reply = await self._to(origin).send(
                        "open", partial(_open, stack, backend, file, at, end, wary)
                    )
                    self._reached.add(origin)
                    file = _pin(file, reply)
                    end = _earlier(stop, file.size)
                    async for piece in reply.pieces:
                        if end is not None and at + len(piece) > end:
                            raise Fault(Kind.REFUSED, "the server sent more than the range asked for")
                        if piece:
                            at += len(piece)
                            retry.progress()
                            self._waits.end(ticket)
                            yield memoryview(piece)
                            ticket = self._waits.begin("read", file.url, at)
                if end is None and not (reply.open_ended and at > asked_at):
                    return
                if end is not None and at < end:
                    raise Fault(Kind.PASSING, f"the reply ended {end - at:,} bytes early")
            except Exception as error:
                if at > began and file.version is None and file.size is None:  # Nothing would show a change.
                    retry = Retry(0)
                wary = True
                await self._recover(error, backend, retry, file, "read", at)
            finally:
                self._waits.end(ticket)

    def _to(self, origin: str) -> Traffic:
        if origin not in self._traffic:
            if len(self._traffic) >= _MOST_ORIGINS:
                del self._traffic[next(iter(self._traffic))]
            self._traffic[origin] = Traffic(hedged=not is_local(origin + "/"))
        return self._traffic[origin]

    async def _aclose(self) -> None:
        self._waits.close()
        for traffic in self._traffic.values():
            traffic.close()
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
        if self._backends.adapt(file.url, backend, fault):
            return
        if fault.kind is Kind.BUSY:
            self._to(origin).throttle.refused()
        listed = file.version is not None
        if await retry.pause(fault, listed or origin in self._reached):
            if meter := retrying.get():
                meter.retries += 1
            self._waits.say(f"{self._explain(fault, file, verb, at)} Trying again.", retry.elapsed)
            return
        text = self._explain(fault, file, verb, at)
        if retry.failures > 1 and fault.kind in CURABLE:
            text += f" Gave up after {retry.failures} attempts in {retry.elapsed:.0f} s."
        refused = verb == "list" and fault.kind in (Kind.DENIED, Kind.REFUSED)
        # The client's own error is left out, since it may quote credentials.
        raise (Unlistable if refused else StorageError)(text) from None

    def _explain(self, fault: Fault, file: File, verb: str, at: int) -> str:
        gone = fault.kind is Kind.MISSING and file.version is not None
        reason = "it was deleted or replaced after it was listed" if gone else fault.kind.value
        detail = f" ({scrub(fault.detail, self._access.options)})" if fault.detail else ""
        return f"Cannot {verb} {place(file.url, at)}: {reason}{detail}."

    async def list(self, urls: Sequence[str]) -> Listing:
        """The files that paths, URLs, folders, globs and brace ranges stand for."""
        began = said = time.monotonic()

        def progress(count: int) -> None:
            nonlocal said
            if (now := time.monotonic()) - said >= self._waits.long:
                said, what = now, redact(urls[0]) + (f" and {len(urls) - 1:,} more" if len(urls) > 1 else "")
                text = f"Still listing {what}: {count:,} files after {now - began:.0f} s."
                self._waits.say(text, now - began, logging.INFO)

        finder = Finder(self, progress)
        await finder.find(urls)
        return await self._access.threads.run(finder.listing)


async def _open(
    stack: AsyncExitStack, backend: Backend, file: File, at: int, end: int | None, wary: bool
) -> Reply:
    """A reply that closes with `stack`, even if it is a copy that came second."""
    return await stack.enter_async_context(backend.open(file, at, end, wary))


def _diagnose(error: Exception, backend: Backend | None) -> Fault:
    if isinstance(error, Fault):
        return error
    return backend.diagnose(error) if backend else Fault(Kind.REFUSED, describe(error))


def _earlier(stop: int | None, size: int | None) -> int | None:
    return size if stop is None else stop if size is None else min(stop, size)


def _pin(file: File, reply: Reply) -> File:
    """`file` with what a reply tells about it."""
    check_version(file, reply.version)
    if file.size is not None and reply.size is not None and file.size != reply.size:
        raise Fault(Kind.CHANGED, f"it had {file.size:,} bytes, and has {reply.size:,}")
    size = reply.size if file.size is None else file.size
    return replace(file, size=size, version=file.version or reply.version)

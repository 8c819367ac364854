"""Listing and reading through any back end, with retries and pinned versions."""

import logging
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from asyncdata.core.errors import StorageError, redact
from asyncdata.core.resources import Resources
from asyncdata.storage.backends.base import Access, Backend, Entry, Query, Reply, check_version
from asyncdata.storage.backends.choice import Backends
from asyncdata.storage.faults import CURABLE, Fault, Kind, describe
from asyncdata.storage.file import File
from asyncdata.storage.finder import Unlistable, find
from asyncdata.storage.listing import Listing
from asyncdata.storage.retry import Retry
from asyncdata.storage.secrets import scrub
from asyncdata.storage.transfer import Transfer
from asyncdata.storage.urls import origin_of

_SMALL = 8 << 20
"""A file up to this size is first asked for in one piece."""
WARN_AFTER = 10.0
_WARN_EVERY = 60.0

log = logging.getLogger("asyncdata")


class Storage:
    """Every store, as reached with one set of options. Use it from its own loop only."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._backends = Backends(access)
        self._reached: set[str] = set()
        self._quiet_until = 0.0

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
        known.append(storage := cls(access))
        resources.on_close(storage._backends.aclose)
        return storage

    async def get(self, file: File | str) -> bytes:
        """All of a file's bytes."""
        if isinstance(file, str):
            file = File(file)
        size, origin = file.size, origin_of(file.url)
        backend, retry = self._backends.ready.get(origin), None
        if backend is not None and backend.gets_whole and (size is None or 0 < size <= _SMALL):
            try:
                data = await backend.get(file)
                if size is not None and len(data) != size:
                    raise Fault(Kind.PASSING, f"{len(data):,} bytes arrived instead of {size:,}")
                self._reached.add(origin)
                return data
            except Exception as error:
                retry = self._retry()
                await self._recover(error, backend, retry, file, "read")
        async with aclosing(self._read(file, 0, None, retry or self._retry())) as pieces:
            return b"".join([piece async for piece in pieces])

    def read(self, file: File, start: int = 0, stop: int | None = None) -> AsyncGenerator[memoryview, None]:
        """The bytes from `start` up to `stop` or the file's end, all from the version that was listed."""
        return self._read(file, start, stop, self._retry())

    async def scan(self, query: Query) -> AsyncGenerator[list[Entry], None]:
        """Pages of files. After a fault, some may come again."""
        retry, most, after = self._retry(), "", ""
        while True:
            backend = None
            try:
                backend = await self._backends.connect(query.folder)
                async with aclosing(backend.scan(query, after)) as pages:
                    async for page in pages:
                        self._reached.add(origin_of(query.folder))
                        if page and (after := page[-1].url) > most:
                            most = after
                            retry.progress()
                        yield page
                return
            except Exception as error:
                await self._recover(error, backend, retry, File(query.folder), "list")

    async def stat(self, url: str) -> Entry | None:
        """The file with exactly this URL, if there is one."""
        retry = self._retry()
        while True:
            backend = None
            try:
                backend = await self._backends.connect(url)
                entry = await backend.stat(url)
                self._reached.add(origin_of(url))
                return entry
            except Exception as error:
                if backend and _diagnose(error, backend).kind is Kind.MISSING:
                    return None
                await self._recover(error, backend, retry, File(url), "list")

    async def _read(
        self, file: File, at: int, stop: int | None, retry: Retry
    ) -> AsyncGenerator[memoryview, None]:
        began, wary = at, retry.failures > 0
        while (end := _earlier(stop, file.size)) is None or at < end:
            backend = None
            try:
                backend = await self._backends.connect(file.url)
                async with backend.open(file, at, end, wary) as reply:
                    self._reached.add(origin_of(file.url))
                    file = _pin(file, reply)
                    end = _earlier(stop, file.size)
                    async for piece in reply.pieces:
                        if end is not None and at + len(piece) > end:
                            raise Fault(Kind.REFUSED, "the server sent more than the range asked for")
                        if piece:
                            at += len(piece)
                            retry.progress()
                            yield memoryview(piece)
                if end is None:
                    return
                if at < end:
                    raise Fault(Kind.PASSING, f"the reply ended {end - at:,} bytes early")
            except Exception as error:
                if at > began and file.version is None and file.size is None:  # Nothing would show a change.
                    retry = Retry(0)
                wary = True
                await self._recover(error, backend, retry, file, "read", at)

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
        listed = file.version is not None
        if await retry.pause(fault, listed or origin in self._reached):
            self._note(f"{self._explain(fault, file, verb, at)} Trying again.", retry)
            return
        text = self._explain(fault, file, verb, at)
        if retry.failures > 1 and fault.kind in CURABLE:
            text += f" Gave up after {retry.failures} attempts in {retry.elapsed:.0f} s."
        refused = verb == "list" and fault.kind in (Kind.DENIED, Kind.REFUSED)
        # The client's own error is left out, since it may quote credentials.
        raise (Unlistable if refused else StorageError)(text) from None

    def _explain(self, fault: Fault, file: File, verb: str, at: int) -> str:
        place = redact(file.url) + (f" at byte {at:,}" if at else "")
        gone = fault.kind is Kind.MISSING and file.version is not None
        reason = "it was deleted or replaced after it was listed" if gone else fault.kind.value
        detail = f" ({scrub(fault.detail, self._access.options)})" if fault.detail else ""
        return f"Cannot {verb} {place}: {reason}{detail}."

    def _note(self, text: str, retry: Retry) -> None:
        """A lasting fault is worth a warning, but not one from each request."""
        loud = retry.elapsed >= WARN_AFTER and time.monotonic() >= self._quiet_until
        if loud:
            self._quiet_until = time.monotonic() + _WARN_EVERY
        log.log(logging.WARNING if loud else logging.DEBUG, "%s", text)

    async def list(self, urls: Sequence[str]) -> Listing:
        """The files that paths, URLs, folders, globs and brace ranges stand for."""
        return await self._access.threads.run(Listing, *await find(self, urls))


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

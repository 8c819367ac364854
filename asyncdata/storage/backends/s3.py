"""S3 through obstore, where a request costs a fraction of the CPU time that it does in s3fs.

What obstore cannot do is raised as `UNSUPPORTED`, which hands the bucket to `s3_fsspec`.
"""

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from datetime import timedelta
from heapq import merge
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import S3Store

from asyncdata.storage.backends.base import (
    GARBLED,
    Access,
    Backend,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    Reply,
    check_version,
    describe,
    folder_entry,
    from_builtin,
    from_status,
    ranged,
)
from asyncdata.storage.backends.s3_settings import UNTRUSTED, S3Settings, from_botocore
from asyncdata.storage.descriptors import close_pool, pool_size
from asyncdata.storage.file import File

_PAGE = 1000
_LOOKS = 64
_PIECE = 1 << 20
_MOST_AT_ONCE = 5 << 20
"""A range up to this size comes in one piece, which saves a copy and most hand-overs between threads."""
_SLOW, _SLOW_FOR = 2.0, 60.0
"""After such a range took so many seconds, progress is shown piece by piece for so long."""
_ODD_KEY = "a key has an empty, '.' or '..' part or a control character"
_PLAIN = re.compile(r"[A-Za-z0-9_=./-]*")
_ASK_EVERY = 2.0
"""For so many seconds after a refusal without `Retry-After`, no other is looked into."""
_ELSEWHERE = re.compile("BareRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraintException")


class ObstoreS3(Backend):
    """No local variable may refer to `_store`, or an error's traceback would keep its connections open."""

    gets_whole = True
    _located = False
    """Until a request is redirected, the region that is set is taken on trust, which saves a request."""

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        self._bucket = origin.partition("://")[2]
        if self._bucket.endswith("--x-s3") or not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII):
            raise Fault(FaultKind.UNSUPPORTED, "it is not an ordinary bucket")
        try:
            self._settings = S3Settings(self._bucket, access.options, access.connect_timeout)
            if self._located:
                self._settings.locate()
        except Exception as error:
            raise from_botocore(error) from None
        self._config: dict[str, Any] = {}
        self._slow_until = 0.0
        self._asking, self._ask_at, self._busy_until = asyncio.Lock(), 0.0, 0.0
        self.renew()

    async def aclose(self) -> None:
        close_pool(self)
        self.__dict__.pop("_store", None)  # Its connections close when the last reference goes.

    def endpoint(self) -> str:
        return self._settings.endpoint

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        try:
            async with aclosing(self._pages(query, after)) as pages:
                async for page in pages:
                    yield page
        except exceptions.GenericError as error:
            await self._raise_wait(error, "")
            raise

    async def _pages(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        await self.refresh()
        folder = self.key(query.folder)
        if folder.startswith("/") or folder.endswith("//"):
            raise Fault(FaultKind.UNSUPPORTED, _ODD_KEY)
        if query.depth == 1 and not (query.stem or after):
            # obstore can leave out subfolders or give pages, not both. The first page tells which matters.
            first: Any = await anext(aiter(obstore.list(self._store, folder or None, chunk_size=_PAGE)), [])
            whole, folders = len(first) < _PAGE, []
            if not whole and any("/" in meta["path"][len(folder) :] for meta in first):
                level = await obstore.list_with_delimiter_async(self._store, folder or None)
                first, whole = level["objects"], True
                folders = [folder_entry(f"{self.origin}/{prefix}") for prefix in level["common_prefixes"]]
            yield list(merge(await self._files(first), folders))
            if whole:
                return
            after = f"{self.origin}/{first[-1]['path']}"
        # obstore lists whole folders only, so begin just before the stem and stop after it.
        start = folder + query.stem
        offset = _plain(self.key(after) or (start[:-1] if query.stem else ""))
        async for page in obstore.list(self._store, folder or None, offset=offset or None, chunk_size=_PAGE):
            yield await self._files(page)
            if page and page[-1]["path"][: len(start)] > start:
                return

    async def stat(self, url: str) -> FileInfo:
        await self.refresh()
        try:
            return self._entry(await obstore.head_async(self._store, self.key(url)))
        except exceptions.GenericError as error:
            await self._raise_wait(error, self.key(url))
            raise

    async def get(self, file: File) -> bytes:
        await self.refresh()
        options: Any = {"if_match": file.version} if file.version else None
        reply = await self._request(self._path(file.url), options)
        if file.version:  # obstore builds `meta` anew at each look.
            check_version(file, reply.meta["e_tag"])
        return (await reply.bytes_async()).to_bytes()

    @asynccontextmanager
    async def open(self, file: File, start: int, stop: int | None, wary: bool) -> AsyncGenerator[Reply, None]:
        options: Any = {"if_match": file.version} if file.version else {}
        await self.refresh()
        path, reply = self._path(file.url), None
        if start or stop is not None:
            span = {"offset": start} if stop is None else (start, stop)
            try:
                reply = await self._request(path, options | {"range": span})
            except exceptions.BaseError as error:
                if "non-partial response" not in str(error):  # The server ignores ranges.
                    raise
        whole = reply is None
        if reply is None:
            reply = await self._request(path, options)
        meta = reply.meta
        small = not whole and stop is not None and stop - start <= _MOST_AT_ONCE
        if small and not wary and time.monotonic() >= self._slow_until:
            async with aclosing(self._at_once(reply)) as pieces:
                yield Reply(meta["size"], meta["e_tag"], pieces)
            return
        sent = Reply(meta["size"], meta["e_tag"], reply.stream(min_chunk_size=1 if wary else _PIECE))
        yield ranged(sent, None, start, stop) if whole else sent

    async def _request(self, path: str, options: Any) -> "obstore.GetResult":
        try:
            return await obstore.get_async(self._store, path, options=options)
        except exceptions.GenericError as error:
            await self._raise_wait(error, path)
            raise

    async def _raise_wait(self, error: Exception, key: str) -> None:
        """Raise a refusal with its `Retry-After`, if it has one.

        obstore shows no headers, so botocore asks again, once for all the requests that are refused together.
        """
        if not (self.access.transfer.retry_for and re.search(r"status(?: code)?: (429|503)", str(error))):
            return
        async with self._asking:
            if time.monotonic() >= self._ask_at:
                wait = await self.access.threads.run(self._settings.ask_wait, key)
                self._busy_until = time.monotonic() + (wait or 0)
                self._ask_at = self._busy_until + (0 if wait else _ASK_EVERY)
        if (left := self._busy_until - time.monotonic()) > 0:
            raise Fault(FaultKind.BUSY, self.diagnose(error).detail, wait=left) from None

    async def _at_once(self, reply: Any) -> AsyncGenerator[Any, None]:
        began = time.monotonic()
        data = await reply.bytes_async()
        if (now := time.monotonic()) - began > _SLOW:
            self._slow_until = now + _SLOW_FOR
        yield data

    def diagnose(self, error: Exception) -> Fault:
        text = str(error)
        odd = re.search("Could not parse path|invalid path", text, re.IGNORECASE)
        if odd or isinstance(error, exceptions.InvalidPathError):
            return Fault(FaultKind.UNSUPPORTED, _ODD_KEY)
        if _ELSEWHERE.search(text):
            return Fault(FaultKind.ELSEWHERE)
        if status := re.search(r"status(?: code)?: (\d{3})", text):
            code = re.search(r"<Code>(\w+)</Code>", text)
            if not self._located and self._may_be_elsewhere(int(status[1]), code is not None):
                return Fault(FaultKind.ELSEWHERE)
            return from_status(int(status[1]), code[1] if code else "")
        if "Too many open files" in text:
            return Fault(FaultKind.EXHAUSTED)
        if reason := re.search(r"(?:InvalidCertificate\(|invalid peer certificate: )[\s(]*(\w+)", text):
            return Fault(FaultKind.REFUSED, UNTRUSTED.format(reason[1]))
        if not isinstance(error, exceptions.GenericError):
            return from_builtin(error)
        if re.search(r"kind: Connect\b|\bConnect,", text):
            return Fault(FaultKind.UNREACHABLE, f"no connection to {self._settings.endpoint}")
        if "invalid list response" in text:
            return Fault(FaultKind.PASSING, GARBLED)
        if re.search("TimedOut|kind: Timeout", text):
            return from_builtin(TimeoutError())
        return Fault(
            FaultKind.PASSING if re.search("HttpError|reqwest", text) else FaultKind.REFUSED, describe(error)
        )

    def _may_be_elsewhere(self, status: int, explained: bool) -> bool:
        """Whether a refusal may be a redirect that obstore cannot show.

        The reply to a HEAD has no body to explain it. And Amazon's global host sends requests for a new
        bucket on to another host, where obstore goes without its signature.
        """
        if status == 403:
            return self._settings.endpoint == "https://s3.amazonaws.com"
        return status == 400 and not explained

    def _path(self, url: str) -> str:
        key = url[len(self.origin) + 1 :]
        # obstore would strip a slash at either end, and read another object.
        if not key or key[0] == "/" or key[-1] == "/":
            raise Fault(FaultKind.UNSUPPORTED, _ODD_KEY)
        return key

    def _entry(self, meta: Any) -> FileInfo:
        return FileInfo(
            f"{self.origin}/{meta['path']}", meta["size"], meta["e_tag"], meta["last_modified"].timestamp()
        )

    async def _files(self, page: Any) -> list[FileInfo]:
        """A page without its folder markers. obstore shows the marker "d/" as an empty file "d"."""
        entries = [self._entry(meta) for meta in page]
        empty, markers = [entry for entry in entries if not entry.size], set[FileInfo]()
        for start in range(0, len(empty), _LOOKS):
            some = empty[start : start + _LOOKS]
            looks = await asyncio.gather(*(self.stat(entry.url) for entry in some), return_exceptions=True)
            for entry, look in zip(some, looks, strict=True):
                if isinstance(look, exceptions.PermissionDeniedError):  # How some policies say "no such key".
                    raise Fault(FaultKind.UNSUPPORTED, "a folder marker cannot be told from an empty file")
                if isinstance(look, FileNotFoundError) or (isinstance(look, FileInfo) and look.size):
                    markers.add(entry)
                elif isinstance(look, BaseException):
                    raise look
        return [entry for entry in entries if entry not in markers] if markers else entries

    def renew(self) -> None:
        """Renewing here, not in a callback, keeps obstore's threads from ever waiting for Python code."""
        config: Any = self._settings.config()
        if config != self._config:
            client: Any = {
                "allow_http": True,
                "connect_timeout": timedelta(seconds=self.access.connect_timeout),
                "pool_max_idle_per_host": str(pool_size(self)),
                "read_timeout": timedelta(seconds=self.access.transfer.stall_timeout),
                "timeout": timedelta(days=365),  # It would include the time that a body waits for its reader.
            }
            if self._settings.certificates:
                client["root_certificate"] = self._settings.certificates
            self._store = S3Store(
                self._bucket, config=config, client_options=client, retry_config={"max_retries": 0}
            )
            self._config = config


class LocatedS3(ObstoreS3):
    """For a bucket that turned out to be in another region, which obstore does not find by itself."""

    _located = True


def _plain(key: str) -> str:
    """The start of `key` that obstore passes on unchanged as an offset."""
    match = _PLAIN.match(key)
    return match[0].rstrip("/.") if match else ""

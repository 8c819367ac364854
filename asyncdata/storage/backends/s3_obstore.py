"""S3 through obstore, where a request costs a fraction of the CPU time that it does in s3fs."""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from datetime import timedelta
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import S3Store

from asyncdata.storage.backends.base import Access, Backend, Entry, Query, Reply, check_version, ranged
from asyncdata.storage.backends.s3_direct import Direct
from asyncdata.storage.backends.s3_settings import Settings
from asyncdata.storage.faults import GARBLED, Fault, Kind, describe, from_builtin, from_status
from asyncdata.storage.file import File

RENEW_SECONDS = 60.0
_PAGE = 1000
_LOOKS = 64
_PIECE = 1 << 20
_MOST_AT_ONCE = 5 << 20
"""A range up to this size comes in one piece, which saves a copy and most hand-overs between threads."""
_SLOW, _SLOW_FOR = 2.0, 60.0
"""After such a range took so many seconds, progress is shown piece by piece for so long."""
_ODD_KEY = "a key has an empty, '.' or '..' part or a control character"
_PLAIN = re.compile(r"[A-Za-z0-9_=./-]*")


class ObstoreS3(Backend):
    """No local variable may refer to `_store`, or an error's traceback would keep its connections open."""

    gets_whole = True

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        self._bucket = origin.partition("://")[2]
        if self._bucket.endswith("--x-s3") or not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII):
            raise Fault(Kind.UNSUPPORTED, "it is not an ordinary bucket")
        self._settings = Settings(access.options)
        self._locate()
        self._config: dict[str, Any] = {}
        self._renewing = asyncio.Lock()
        self._direct: Direct | None = None
        self._wants_direct = access.transfer.engine == "auto"
        self._slow_until = 0.0
        self._renew()

    def _locate(self) -> None:
        """The region that is set is taken on trust, which saves a request."""

    async def aclose(self) -> None:
        self.__dict__.pop("_store", None)  # Its connections close when the last reference goes.
        if self._direct:
            await self._direct.aclose()

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[Entry], None]:
        await self._refresh()
        folder = self.key(query.folder)
        if folder.startswith("/") or folder.endswith("//"):
            raise Fault(Kind.UNSUPPORTED, _ODD_KEY)
        if query.depth == 1 and not (query.stem or after):
            # obstore can leave out subfolders or give pages, not both. The first page tells which matters.
            first: Any = await anext(aiter(obstore.list(self._store, folder or None, chunk_size=_PAGE)), [])
            whole = len(first) < _PAGE
            if not whole and any("/" in meta["path"][len(folder) :] for meta in first):
                first, whole = (
                    (await obstore.list_with_delimiter_async(self._store, folder or None))["objects"],
                    True,
                )
            yield await self._files(first)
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

    async def stat(self, url: str) -> Entry:
        await self._refresh()
        return self._entry(await obstore.head_async(self._store, self.key(url)))

    async def get(self, file: File) -> bytes:
        await self._refresh()
        if self._wants_direct:
            await self._make_direct()
        key, direct = self._path(file.url), self._direct
        if direct and (data := await direct.get(key, file)) is not None:
            return data
        options: Any = {"if_match": file.version} if file.version else None
        reply = await obstore.get_async(self._store, key, options=options)
        check_version(file, reply.meta["e_tag"])
        if direct:
            direct.heard_of(reply.meta["size"])
        return (await reply.bytes_async()).to_bytes()

    @asynccontextmanager
    async def open(self, file: File, start: int, stop: int | None, wary: bool) -> AsyncGenerator[Reply, None]:
        options: Any = {"if_match": file.version} if file.version else {}
        await self._refresh()
        path, reply = self._path(file.url), None
        if start or stop is not None:
            span = {"offset": start} if stop is None else (start, stop)
            try:
                reply = await obstore.get_async(self._store, path, options=options | {"range": span})
            except exceptions.BaseError as error:
                if "non-partial response" not in str(error):  # The server ignores ranges.
                    raise
        whole = reply is None
        if reply is None:
            reply = await obstore.get_async(self._store, path, options=options)
        meta = reply.meta
        small = not whole and stop is not None and stop - start <= _MOST_AT_ONCE
        if small and not wary and time.monotonic() >= self._slow_until:
            async with aclosing(self._at_once(reply)) as pieces:
                yield Reply(meta["size"], meta["e_tag"], pieces)
            return
        sent = Reply(meta["size"], meta["e_tag"], reply.stream(min_chunk_size=1 if wary else _PIECE))
        yield ranged(sent, None, start, stop) if whole else sent

    async def _at_once(self, reply: Any) -> AsyncGenerator[Any, None]:
        began = time.monotonic()
        data = await reply.bytes_async()
        if (now := time.monotonic()) - began > _SLOW:
            self._slow_until = now + _SLOW_FOR
        yield data

    def diagnose(self, error: Exception) -> Fault:
        text = str(error)
        if isinstance(error, exceptions.InvalidPathError) or re.search(
            "Could not parse path|invalid path", text, re.I
        ):
            return Fault(Kind.UNSUPPORTED, _ODD_KEY)
        if "BareRedirect" in text or "AuthorizationHeaderMalformed" in text:
            return Fault(Kind.ELSEWHERE)
        if status := re.search(r"status(?: code)?: (\d{3})", text):
            code = re.search(r"<Code>(\w+)</Code>", text)
            return from_status(int(status[1]), code[1] if code else "")
        if not isinstance(error, exceptions.GenericError):
            return from_builtin(error)
        if re.search(r"kind: Connect\b|\bConnect,", text):
            return Fault(Kind.UNREACHABLE, f"no connection to {self._settings.endpoint or 'Amazon S3'}")
        if "invalid list response" in text:
            return Fault(Kind.PASSING, GARBLED)
        if re.search("TimedOut|kind: Timeout", text):
            return from_builtin(TimeoutError())
        return Fault(Kind.PASSING if re.search("HttpError|reqwest", text) else Kind.REFUSED, describe(error))

    def _path(self, url: str) -> str:
        key = url[len(self.origin) + 1 :]
        if (
            not key or key[0] == "/" or key[-1] == "/"
        ):  # obstore would strip the slash, and read another object.
            raise Fault(Kind.UNSUPPORTED, _ODD_KEY)
        return key

    def _entry(self, meta: Any) -> Entry:
        return Entry(
            f"{self.origin}/{meta['path']}", meta["size"], meta["e_tag"], meta["last_modified"].timestamp()
        )

    async def _files(self, page: Any) -> list[Entry]:
        """A page without its folder markers. obstore shows the marker "d/" as an empty file "d"."""
        entries = [self._entry(meta) for meta in page]
        empty, markers = [entry for entry in entries if not entry.size], set[Entry]()
        for start in range(0, len(empty), _LOOKS):
            some = empty[start : start + _LOOKS]
            looks = await asyncio.gather(*(self.stat(entry.url) for entry in some), return_exceptions=True)
            for entry, look in zip(some, looks, strict=True):
                if isinstance(look, exceptions.PermissionDeniedError):  # How some policies say "no such key".
                    raise Fault(Kind.UNSUPPORTED, "a folder marker cannot be told from an empty file")
                if isinstance(look, FileNotFoundError) or (isinstance(look, Entry) and look.size):
                    markers.add(entry)
                elif isinstance(look, BaseException):
                    raise look
        return [entry for entry in entries if entry not in markers] if markers else entries

    async def _make_direct(self) -> None:
        """Only when it is first wanted, as loading the certificates takes a while."""
        async with self._renewing:
            if self._wants_direct:
                given = self._bucket, self._config, self._settings.certificates, self.access
                self._direct = await self.access.threads.run(Direct.where_possible, *given)
                self._wants_direct = False

    async def _refresh(self) -> None:
        if time.monotonic() >= self._due:
            async with self._renewing:
                if time.monotonic() >= self._due:
                    async with asyncio.timeout(self.access.transfer.stall_timeout):
                        await self.access.threads.run(self._renew)

    def _renew(self) -> None:
        """Renewing here, not in a callback, keeps obstore's threads from ever waiting for Python code."""
        config: Any = self._settings.config()
        if config != self._config:
            client: Any = {
                "allow_http": True,
                "connect_timeout": timedelta(seconds=self.access.connect_timeout),
                "read_timeout": timedelta(seconds=self.access.transfer.stall_timeout),
                "timeout": timedelta(days=365),  # It would include the time that a body waits for its reader.
            }
            if self._settings.certificates:
                client["root_certificate"] = self._settings.certificates
            self._store = S3Store(
                self._bucket, config=config, client_options=client, retry_config={"max_retries": 0}
            )
            self._config = config
            if self._direct:
                self._direct.configure(config)
        self._due = time.monotonic() + RENEW_SECONDS if self._settings.renewable else math.inf


class LocatedS3(ObstoreS3):
    """For a bucket that turned out to be in another region, which obstore does not find by itself."""

    def _locate(self) -> None:
        self._settings.locate(self._bucket, self.access.connect_timeout)


def _plain(key: str) -> str:
    """The start of `key` that obstore passes on unchanged as an offset."""
    match = _PLAIN.match(key)
    return match[0].rstrip("/.") if match else ""

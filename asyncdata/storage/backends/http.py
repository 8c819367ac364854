"""Web servers. One back end serves every host."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import Any, ClassVar
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import proxy_bypass

import aiohttp
from aiohttp import ClientResponse
from aiohttp.client_proto import ResponseHandler
from aiohttp.helpers import proxies_from_env
from yarl import URL

from asyncdata.storage.backends.base import (
    GARBLED,
    Access,
    Backend,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    Reply,
    bad_certificate,
    byte_range,
    describe,
    from_builtin,
    from_status,
    ranged,
    retry_after,
)
from asyncdata.storage.descriptors import connection_limit
from asyncdata.storage.file import File, origin_of

MOST_UNRANGED = 16 << 20
"""Without ranges, a larger file is listed without its size, so that it is read in a single request."""
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_AS_WRITTEN = "%/:=&?+!$,;'@()*[]"
_UNLISTABLE = (
    "there is no such file, and a web server's folders cannot be listed; name each file, as in {000..127}.tar"
)

_DATA_FILE = re.compile(
    r"\.(?:tar|tgz|tzst|tbz2|txz|zip|gz|gzip|zstd?|bz2|xz|lz4|jsonl?|ndjson|txt|[ct]sv|parquet|parq|pq|arrows?"
    r"|feather|ipc|tfrec(?:ords?)?|np[yz]|bin|idx|pth?|safetensors|h5|hdf5|cls|pdf|jpe?g|png|gif|webp|avif|bmp"
    r"|tiff?|dcm|wav|flac|mp[34]|m4a|ogg|opus|avi|mkv|mov|webm)(?:-\d+-of-\d+)?$",
    re.IGNORECASE,
)
_PAGE_NAME = re.compile(r"\.(?:[sx]?html?|xml)$", re.IGNORECASE)
_PAGE_TYPES = ("text/html", "application/xhtml+xml")
_PAGE_START = re.compile(rb"<(?:!doctype|!--|\?xml|(?:html|head|body|meta|title|script|form|div|h1)\b)", re.I)
_PAGE_HEAD = 512

MOST_IDLE = 256
_GZIP_START = b"\x1f"


class _Protocol(ResponseHandler):
    """Where only closing ends a body, aiohttp would take a reset for that end too."""

    def connection_lost(self, exc: BaseException | None) -> None:
        if exc and self._payload and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError("the connection broke within the reply"))
        super().connection_lost(exc)


class _Connector(aiohttp.TCPConnector):
    """aiohttp's limit counts only connections in use, and those kept for many hosts exhaust descriptors."""

    idle: ClassVar[dict[int, int]] = {}
    """How many each connector of the process kept when it last looked."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit=limit)
        self._most_idle = connection_limit() // 2
        self._factory: Any = partial(_Protocol, loop=self._loop)

    def _release(self, key: Any, protocol: Any, *, should_close: bool = False) -> None:
        own = sum(map(len, self._conns.values()))
        if not self.closed:
            self.idle[id(self)] = own
        # Each may keep a few regardless, or the first to come could keep all for good.
        crowded = sum(list(self.idle.values())) >= self._most_idle
        full = own >= MOST_IDLE or (crowded and own * len(self.idle) ** 2 >= self._most_idle)
        super()._release(key, protocol, should_close=should_close or full)


class Http(Backend):
    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        options = {**access.options.get("client_kwargs", {}), **access.options}
        self._given = dict(options.get("headers") or {})
        self._settings = {name: options[name] for name in ("ssl", "proxy") if options.get(name) is not None}
        self.session_options: dict[str, Any] = {}
        self.proxies = {
            scheme: found.proxy.with_user(login.login).with_password(login.password)
            if (login := found.proxy_auth)
            else found.proxy
            for scheme, found in proxies_from_env().items()
        }
        self._bypasses = lru_cache(maxsize=1024)(proxy_bypass)

    async def start(self) -> None:
        stall = self.access.transfer.stall_timeout
        options: dict[str, Any] = {
            "cookie_jar": aiohttp.DummyCookieJar(),
            **self.session_options,
            "trust_env": False,  # Along with proxies, it would send every host the passwords of netrc.
            # Callers bound their requests. A limit here would let paused readers starve the one awaited.
            "connector": _Connector(limit=0),
            "timeout": aiohttp.ClientTimeout(sock_connect=self.access.connect_timeout, sock_read=stall),
            "auto_decompress": False,
        }
        self.session = aiohttp.ClientSession(**options)

    async def aclose(self) -> None:
        _Connector.idle.pop(id(self.session.connector), None)
        await self.session.close()

    def settings(self, url: URL) -> dict[str, Any]:
        """The arguments of a request, with the environment's proxy unless the options name one."""
        if url.scheme not in self.proxies or self._bypasses(f"{url.host}:{url.port}"):
            return self._settings
        return {"proxy": self.proxies[url.scheme], **self._settings}

    def store(self, url: str) -> Hashable:
        return origin_of(url).lower()

    def endpoint(self) -> str:
        """A URL names its host, but headers and a proxy can choose among that host's sites and accounts."""
        return repr([sorted(self._given.items()), str(self._settings.get("proxy"))])

    def diagnose(self, error: Exception) -> Fault:
        if isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError):
            return Fault(FaultKind.REFUSED, "the URL is malformed")
        if untrusted := bad_certificate(error):
            return untrusted
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return Fault(FaultKind.UNREACHABLE, describe(error))
        if isinstance(error, aiohttp.ClientResponseError):  # Its text quotes the URL.
            return Fault(FaultKind.PASSING, "the reply is not valid HTTP, or a proxy refused the request")
        if isinstance(error, aiohttp.ClientError) and not isinstance(error, TimeoutError):
            return Fault(FaultKind.PASSING, describe(error))
        return from_builtin(error)

    def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        raise Fault(FaultKind.REFUSED, _UNLISTABLE)

    async def stat(self, url: str) -> FileInfo | None:
        async with self._open(File(url), 0, 1) as (reply, response):  # Signed URLs do not allow HEAD.
            size, is_ranged = reply.size, response.status == 206
            labelled = response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")
            # A body that is left unread costs the connection.
            first = await anext(reply.pieces, b"") if is_ranged or labelled else b""
            self.note_encoding(url, labelled and first == _GZIP_START)
            if (
                not is_ranged
                and size
                and size > MOST_UNRANGED
                and response.headers.get("Accept-Ranges") != "bytes"
            ):
                size = None
            return FileInfo(url, size, reply.version, 0.0)

    @asynccontextmanager
    async def open(self, file: File, start: int, stop: int | None, wary: bool) -> AsyncGenerator[Reply, None]:
        async with self._open(file, start, stop) as (reply, _):
            if reply.size is not None or not start:
                yield reply
            elif first := await anext(reply.pieces, b""):
                async with aclosing(_chain(first, reply.pieces)) as pieces:
                    yield reply._replace(pieces=pieces)
            else:  # Only now is it known that the file has ended, and was not cut short.
                yield reply._replace(size=start)

    @asynccontextmanager
    async def _open(
        self, file: File, start: int, stop: int | None
    ) -> AsyncGenerator[tuple[Reply, ClientResponse], None]:
        url = file.url
        async with self.download(file, range_header(start, stop)) as hops, AsyncExitStack() as stack:
            response, version = hops[-1], self.version(hops)
            if response.status != 416:
                body: AsyncIterator[bytes] = response.content.iter_any()
                if self._may_be_page(url, response):
                    if self.access.html is False and len(hops) > 1:
                        raise _page_instead(hops)
                    if _DATA_FILE.search(urlsplit(url).path) and (response.status != 206 or not start):
                        head = await _head_of_data(hops)
                        body = await stack.enter_async_context(aclosing(_chain(head, body)))
                if _is_unframed(response) and response.status != 206:
                    whole = self._checked_end(url, version, body, start)
                    body = await stack.enter_async_context(aclosing(whole))
                yield reply_of(response, version, start, stop, body), response
                return
            total = response.headers.get("Content-Range", "").partition("/")[2]
            size = int(total) if total.isdecimal() else start
            if size > start:
                raise from_status(response.status)
            yield Reply(size, None, _nothing()), response  # Any ETag here may be the error page's.

    def _may_be_page(self, url: str, response: ClientResponse) -> bool:
        """Whether HTML is announced, and the user has not asked for it."""
        if response.content_type not in _PAGE_TYPES or self.access.html:
            return False
        wanted = any(name.lower() == "accept" and "html" in value for name, value in self._given.items())
        return not wanted and not _PAGE_NAME.search(urlsplit(url).path)

    async def _checked_end(
        self, url: str, version: str | None, body: AsyncIterator[bytes], least: int
    ) -> AsyncGenerator[bytes, None]:
        """A body that ends by closing, and then a fault if anything shows that it was cut."""
        count = 0
        async for piece in body:
            count += len(piece)
            yield piece
        with suppress(Fault, aiohttp.ClientError, TimeoutError):  # A link may serve only once.
            again = await self.stat(url)  # The reply to a range may tell the length.
            if again and again.size and again.version == version:
                least = max(least, again.size)
        if count < least:
            raise Fault(FaultKind.PASSING, f"the connection was closed after {count:,} bytes, before the end")

    def note_encoding(self, url: str, gzipped: bool) -> None:
        if gzipped:
            self.access.gzipped.add(url)
        else:
            self.access.gzipped.discard(url)

    def download(
        self, file: File, headers: dict[str, str]
    ) -> AbstractAsyncContextManager[list[ClientResponse]]:
        """The request for a file's bytes."""
        return self.request(file.url, headers, self._given)

    def version(self, hops: Sequence[ClientResponse]) -> str | None:
        headers = hops[-1].headers
        return headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified")

    def refusal(self, response: ClientResponse) -> Fault:
        fault = from_status(response.status, response.headers.get("X-Error-Code", ""))
        if fault.kind is FaultKind.BUSY:
            fault.wait = retry_after(response.headers)
        return fault

    @asynccontextmanager
    async def request(
        self,
        url: str,
        headers: dict[str, str],
        private: dict[str, str],
        redirects: Sequence[ClientResponse] = (),
    ) -> AsyncGenerator[list[ClientResponse], None]:
        """The redirects and the final response. Only the first host is sent the `private` headers.

        It goes on from the `redirects` of an earlier request, if there are any.
        """
        hops, first = list(redirects), _parse(url)
        while len(hops) <= _MOST_REDIRECTS:
            target = _parse(hops[-1].headers["Location"], str(hops[-1].url)) if hops else first
            sent = {**(private if _trusted(first, target) else {}), "Accept-Encoding": "identity", **headers}
            if hops:
                _add_cookies(sent, hops, target)
            async with self.session.get(
                target, headers=sent, allow_redirects=False, **self.settings(target)
            ) as response:
                hops.append(response)
                if response.status in (200, 203, 206) or (response.status == 416 and "Range" in sent):
                    yield hops
                    return
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise self.refusal(response)
        raise Fault(FaultKind.REFUSED, f"it redirects more than {_MOST_REDIRECTS} times")


async def json_of(response: ClientResponse) -> Any:
    try:
        return json.loads(await response.read())
    except ValueError:
        raise Fault(FaultKind.PASSING, GARBLED) from None


def range_header(start: int, stop: int | None) -> dict[str, str]:
    return {"Range": span} if (span := byte_range(start, stop)) else {}


def reply_of(
    response: ClientResponse,
    version: str | None,
    start: int,
    stop: int | None,
    body: AsyncIterator[bytes] | None = None,
) -> Reply:
    span = response.headers.get("Content-Range", "") if response.status == 206 else None
    pieces = body or response.content.iter_any()
    sent = Reply(response.content_length, version, pieces, unframed=_is_unframed(response))
    return ranged(sent, span, start, stop)


def _is_unframed(response: ClientResponse) -> bool:
    chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
    return response.content_length is None and not chunked


async def _head_of_data(hops: Sequence[ClientResponse]) -> bytes:
    """The first bytes of a reply that is labelled as HTML, as some servers label anything. A page raises."""
    head = b""
    while len(head) < _PAGE_HEAD and (piece := await hops[-1].content.readany()):
        head += piece
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n")
    if _PAGE_START.match(text) or (len(hops) > 1 and text.startswith(b"<")):
        raise _page_instead(hops)
    return head


def _page_instead(hops: Sequence[ClientResponse]) -> Fault:
    after = f", after a redirect to {hops[-1].url.host}" if len(hops) > 1 else ""
    return Fault(
        FaultKind.REFUSED,
        f"the server sent an HTML page instead of the file{after}; it may be a sign-in page, so check "
        "the link and the credentials; to accept such a reply, send the header 'Accept': 'text/html'",
    )


def _parse(url: str, base: str = "") -> URL:
    """Escapes stay as they are written, or a signature would no longer fit."""
    try:
        parts = urlsplit(urljoin(base, url))
        rest = quote(parts.path + (f"?{parts.query}" if parts.query else ""), _AS_WRITTEN)
        return URL(str(URL(f"{parts.scheme}://{parts.netloc}")) + rest, encoded=True)
    except ValueError:  # Its text may quote a password.
        raise Fault(FaultKind.REFUSED, "the URL is malformed") from None


def _add_cookies(headers: dict[str, str], hops: Sequence[ClientResponse], target: URL) -> None:
    """The cookies that these redirects have set for `target`. None outlasts its request."""
    if not any(hop.cookies for hop in hops):
        return
    jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)  # "Unsafe" admits hosts that are IP addresses.
    for hop in hops:
        jar.update_cookies(hop.cookies, hop.url)
    if cookies := jar.filter_cookies(target):
        name = next((name for name in headers if name.lower() == "cookie"), "Cookie")
        given = (pair.strip() for pair in headers.get(name, "").split(";"))
        kept = [pair for pair in given if pair and pair.partition("=")[0] not in cookies]
        headers[name] = "; ".join([*kept, *(f"{key}={each.value}" for key, each in cookies.items())])


def _trusted(first: URL, then: URL) -> bool:
    return (first.scheme, first.host, first.port) == (then.scheme, then.host, then.port)


async def _chain(first: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    yield first
    async for piece in rest:
        yield piece


async def _nothing() -> AsyncIterator[bytes]:
    yield b""

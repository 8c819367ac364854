"""Whole replies to GET requests, over connections that are kept open.

It understands only the plainest reply, which states its length. That makes a request several times cheaper
than in a general client. It is a shortcut: its caller needs another way for every other reply.
"""

import asyncio
import re
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, cast

from asyncdata.storage.backends.base import Access

MOST_BYTES = 1 << 20
"""The longest body. Larger ones would hold up the loop."""
_RESOLVED_FOR = 5.0
_MOST_HEAD = 64 << 10
_MOST_IDLE = 15.0
"""Servers and the routers before them forget an idle connection, and not all of them say so."""
_STATUS = re.compile(rb"HTTP/1\.1 ([2-5]\d\d)[ \r]")
_FIELDS = re.compile(
    rb"\r\n(content-length|etag|connection|transfer-encoding|content-range):[ \t]*([^\r]*)", re.IGNORECASE
)


class Unusual(Exception):
    """No connection could be made, or the reply is not of the plainest kind."""


class Answer(NamedTuple):
    status: int
    etag: str | None
    body: bytes


class Connections:
    """To one server. A request raises `TimeoutError` once it has heard nothing for `stall_timeout`."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, access: Access) -> None:
        self._host, self._port, self._tls, self._access = host, port, tls, access
        self._addresses: deque[str] = deque()
        self._fallbacks: list[str] = []
        self._resolving, self._resolve_at = asyncio.Lock(), 0.0
        self._open: set[_Connection] = set()
        self._idle: list[_Connection] = []

    async def ask(self, request: bytes) -> Answer:
        connection = self._reuse() or await self._connect()
        try:
            answer = await connection.ask(request)
        except BaseException:
            connection.abort()  # The rest of this reply must not be taken for the next.
            raise
        self._idle.append(connection)
        return answer

    async def aclose(self) -> None:
        for connection in list(self._open):
            connection.abort()
        self._idle.clear()
        await asyncio.sleep(0)  # Sockets close at the loop's next turn.

    def _reuse(self) -> "_Connection | None":
        while self._idle:
            if (connection := self._idle.pop()).usable:
                return connection
            connection.abort()
        return None

    async def _connect(self) -> "_Connection":
        def make() -> _Connection:
            return _Connection(self._access.transfer.stall_timeout, self._open.add, self._open.discard)

        connect, name = asyncio.get_running_loop().create_connection, self._host if self._tls else None
        with suppress(OSError):
            async with asyncio.timeout(self._access.connect_timeout):
                for address in await self._resolve():
                    with suppress(OSError):
                        return (
                            await connect(make, address, self._port, ssl=self._tls, server_hostname=name)
                        )[1]
        raise Unusual

    async def _resolve(self) -> list[str]:
        """The addresses, with another of the preferred family first each time.

        The loop itself would ask in threads that outlive the loader.
        """
        async with self._resolving:
            if monotonic() >= self._resolve_at:
                question = self._host, self._port, socket.AF_UNSPEC, socket.SOCK_STREAM
                found = await self._access.threads.run(socket.getaddrinfo, *question)
                self._addresses = deque(str(entry[4][0]) for entry in found if entry[0] == found[0][0])
                self._fallbacks = [str(entry[4][0]) for entry in found if entry[0] != found[0][0]]
                self._resolve_at = monotonic() + _RESOLVED_FOR
        addresses = [*self._addresses, *self._fallbacks]
        self._addresses.rotate(-1)
        return addresses


class _Connection(asyncio.Protocol):
    def __init__(
        self,
        stall_timeout: float,
        opened: Callable[["_Connection"], None],
        closed: Callable[["_Connection"], None],
    ) -> None:
        self._stall_timeout, self._opened, self._closed = stall_timeout, opened, closed
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._heard = monotonic()
        self._waiter: asyncio.Future[Answer] | None = None
        self._head: tuple[int, dict[bytes, bytes]] | None = None
        self._parts: list[bytes] = []
        self._missing = 0

    @property
    def usable(self) -> bool:
        return not self._transport.is_closing() and monotonic() - self._heard < _MOST_IDLE

    def ask(self, request: bytes) -> asyncio.Future[Answer]:
        waiter = self._waiter = self._loop.create_future()
        self._heard = monotonic()
        if self._timer is None:  # One timer serves many requests.
            self._timer = self._loop.call_later(self._stall_timeout, self._look)
        if self._transport.is_closing():
            self.abort(ConnectionError("the server closed the connection"))
        else:
            self._transport.write(request)
        return waiter

    def abort(self, error: Exception | None = None) -> None:
        waiter, self._waiter, self._parts = self._waiter, None, []
        if waiter and not waiter.done():
            waiter.set_exception(error or ConnectionError("the connection was closed"))
        if self._timer:
            self._timer.cancel()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._opened(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._closed(self)
        self.abort(ConnectionError("the connection was lost before the end of the reply"))

    def data_received(self, data: bytes) -> None:
        self._heard = monotonic()
        try:
            self._take(data)
        except Unusual as error:
            self.abort(error)

    def _take(self, data: bytes) -> None:
        if self._waiter is None or self._waiter.done():
            raise Unusual
        if self._head is None:
            data = self._parts.pop() + data if self._parts else data
            if (end := data.find(b"\r\n\r\n")) < 0 and len(data) < _MOST_HEAD:
                self._parts.append(data)
                return
            self._head = _parse_head(data, end)
            data, self._missing = data[end + 4 :], int(self._head[1][b"content-length"])
        self._parts.append(data)
        self._missing -= len(data)
        if self._missing < 0:
            raise Unusual
        if not self._missing:
            status, fields = self._head
            etag = fields[b"etag"].decode("latin-1").strip() if b"etag" in fields else None
            self._waiter.set_result(Answer(status, etag, b"".join(self._parts)))
            self._waiter, self._head, self._parts = None, None, []
            if b"close" in fields.get(b"connection", b"").lower():
                self.abort()

    def _look(self) -> None:
        self._timer = None
        if self._waiter and (left := self._heard + self._stall_timeout - monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._look)
        elif self._waiter:
            self.abort(TimeoutError())


def _parse_head(data: bytes, end: int) -> tuple[int, dict[bytes, bytes]]:
    found = _FIELDS.findall(data, 0, max(end, 0))
    status, fields = _STATUS.match(data), {name.lower(): value for name, value in found}
    length = fields.get(b"content-length", b"")
    if not (status and len(fields) == len(found) and length.isdigit() and len(length) < 19):
        raise Unusual
    if int(length) > MOST_BYTES or b"transfer-encoding" in fields or b"content-range" in fields:
        raise Unusual
    return int(status[1]), fields

"""The base of back ends that make their own HTTP requests."""

import json
from typing import Any
from urllib.request import getproxies

import aiohttp

from asyncdata.storage.backends.base import Backend, Reply, byte_range, ranged
from asyncdata.storage.faults import GARBLED, Fault, Kind, describe, from_builtin

MOST_IDLE = 256


class _Connector(aiohttp.TCPConnector):
    """aiohttp's limit counts only connections in use, and those kept for many hosts exhaust descriptors."""

    def _release(self, key: Any, protocol: Any, *, should_close: bool = False) -> None:
        full = sum(map(len, self._conns.values())) >= MOST_IDLE
        super()._release(key, protocol, should_close=should_close or full)


class Web(Backend):
    def session_options(self) -> dict[str, Any]:
        return {}

    async def start(self) -> None:
        stall = self.access.transfer.stall_timeout
        options: dict[str, Any] = {
            "trust_env": bool({"http", "https"} & getproxies().keys()),  # It costs a visit to a thread.
            "cookie_jar": aiohttp.DummyCookieJar(),
            **self.session_options(),
            # Callers bound their requests. A limit here would let paused readers starve the one awaited.
            "connector": _Connector(limit=0),
            "timeout": aiohttp.ClientTimeout(sock_connect=self.access.connect_timeout, sock_read=stall),
            "auto_decompress": False,
        }
        self.session = aiohttp.ClientSession(**options)

    async def aclose(self) -> None:
        await self.session.close()

    def diagnose(self, error: Exception) -> Fault:
        if isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError):
            return Fault(Kind.REFUSED, "the URL is malformed")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return Fault(Kind.REFUSED, describe(error.certificate_error))
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return Fault(Kind.UNREACHABLE, describe(error))
        if isinstance(error, aiohttp.ClientResponseError):  # Its text quotes the URL.
            return Fault(Kind.PASSING, "the reply is not valid HTTP, or a proxy refused the request")
        if isinstance(error, aiohttp.ClientError) and not isinstance(error, TimeoutError):
            return Fault(Kind.PASSING, describe(error))
        return from_builtin(error)


async def json_of(response: aiohttp.ClientResponse) -> Any:
    try:
        return json.loads(await response.read())
    except ValueError:
        raise Fault(Kind.PASSING, GARBLED) from None


def range_header(start: int, stop: int | None) -> dict[str, str]:
    return {"Range": span} if (span := byte_range(start, stop)) else {}


def reply_of(response: aiohttp.ClientResponse, version: str | None, start: int, stop: int | None) -> Reply:
    span = response.headers.get("Content-Range", "") if response.status == 206 else None
    return ranged(Reply(response.content_length, version, response.content.iter_any()), span, start, stop)

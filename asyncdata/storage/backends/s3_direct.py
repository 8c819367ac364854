"""A shortcut for small objects in S3: a request on the loop itself, with no hand-over between threads.

In obstore, each object wakes the loop twice from other threads, which takes most of its CPU time. Whatever
the shortcut is not sure of, it leaves to obstore.
"""

import os
import re
import ssl
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

import obstore
from obstore.store import S3Store

from asyncdata.storage.backends.base import Access, check_version
from asyncdata.storage.backends.plain_http import MOST_BYTES, Connections, Unusual
from asyncdata.storage.backends.s3_signing import Signer
from asyncdata.storage.faults import from_status
from asyncdata.storage.file import File

_OTHER_SETTINGS = re.compile(r"AWS_.*(PROXY|SSE|ENCRYPTION|EXPRESS|CERT)", re.IGNORECASE)
"""What obstore would find in the environment and honour."""
_SAFE_PATH = re.compile(r"[\w./-]+", re.ASCII)
_ODD_PATH = re.compile(r"//|/\.\.?(?:/|$)|[\0-\x1f\x7f\ud800-\udfff]")
_ETAG = re.compile(r"[!-~]+")
_CODE = re.compile(rb"<Code>(\w+)</Code>")
_MOST_MISSES, _REST = 16, 60.0
"""After so many requests in a row that it had to leave to obstore, it rests for so many seconds."""


class Direct:
    def __init__(
        self, address: SplitResult, tls: ssl.SSLContext | None, config: Mapping[str, Any], access: Access
    ) -> None:
        self._connections = Connections(
            address.hostname or "", address.port or (443 if tls else 80), tls, access
        )
        self._host, self._folder = address.netloc, address.path
        self.configure(config)
        self._last_size = 0
        self._misses, self._rests_until = 0, 0.0

    @classmethod
    def where_possible(
        cls, bucket: str, config: Mapping[str, Any], certificates: bytes | None, access: Access
    ) -> "Direct | None":
        """`config` is obstore's. It may block."""
        if any(map(_OTHER_SETTINGS.match, os.environ)):
            return None
        address = _address(bucket, config)
        if not _SAFE_PATH.fullmatch(address.netloc.replace(":", "") + address.path) or _has_proxy(address):
            return None
        tls = ssl.create_default_context() if address.scheme == "https" else None
        if tls and certificates:
            tls.load_verify_locations(cadata=certificates.decode("ascii", "ignore"))
        return cls(address, tls, config, access)

    def configure(self, config: Mapping[str, Any]) -> None:
        self._signer = Signer(self._host, config)

    async def get(self, key: str, file: File) -> bytes | None:
        """The object, or None if obstore must be asked."""
        path = self._folder + key
        if (file.size or self._last_size) > MOST_BYTES or time.monotonic() < self._rests_until:
            return None
        if _ODD_PATH.search(path) or (file.version and not _ETAG.fullmatch(file.version)):
            return None
        path = path if _SAFE_PATH.fullmatch(path) else quote(path)
        try:
            status, etag, body = await self._connections.ask(
                self._signer.request(path, file.version, time.time())
            )
        except Unusual:
            status = 0
        if status in (404, 408, 412, 429) or status >= 500:
            raise from_status(status, code[1].decode() if (code := _CODE.search(body)) else "")
        if status != 200:
            self._misses += 1
            if self._misses >= _MOST_MISSES:
                self._misses, self._rests_until = 0, time.monotonic() + _REST
            return None
        check_version(file, etag)
        self._misses, self._last_size = 0, len(body)
        return body

    def heard_of(self, size: int) -> None:
        """An object of unknown size is taken to be as large as the last."""
        self._last_size = size

    async def aclose(self) -> None:
        await self._connections.aclose()


def _address(bucket: str, config: Mapping[str, Any]) -> SplitResult:
    """Where obstore looks for the bucket's keys, which its environment has a say in. It makes no request."""
    signing: Any = {**config, "access_key_id": "-", "secret_access_key": "-", "skip_signature": False}
    address = urlsplit(obstore.sign(S3Store(bucket, config=signing), "GET", "key", timedelta(minutes=1)))
    return address._replace(path=address.path.removesuffix("key"))


def _has_proxy(address: SplitResult) -> bool:
    if not any(name.lower() in ("all_proxy", f"{address.scheme}_proxy") for name in os.environ):
        return False
    from urllib.request import proxy_bypass

    return not proxy_bypass(address.netloc)

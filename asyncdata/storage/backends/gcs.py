"""Google Cloud Storage through gcsfs."""

import re
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from heapq import merge
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from asyncdata.errors import require
from asyncdata.storage.backends.base import (
    Access,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    Reply,
    bad_certificate,
    causes,
    describe,
    folder_entry,
    is_shortage,
)
from asyncdata.storage.backends.http import Http, json_of, range_header, reply_of
from asyncdata.storage.file import File

_FIELDS = "nextPageToken,prefixes,items(name,size,generation,updated,contentEncoding)"
_ANONYMOUS = "the request was anonymous, as it is whenever gcsfs finds no credentials"
_REJECTED = re.compile(
    r"invalid_(?:grant|client|scope|request|target)|(?:unauthorized|disabled|deleted)_client|access_denied"
    r"|PERMISSION_DENIED|Reauthentication|necessary fields"
)
"""How OAuth and google-auth say that asking again for a token is of no use."""


class Gcs(Http):
    """gcsfs supplies credentials and addresses. Its own requests retry for long, and cannot stream."""

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        core = require("gcsfs.core", "gcs", "Reading gs://")
        with _getting_token():
            self._fs = core.GCSFileSystem(
                **{**access.options, "asynchronous": True, "skip_instance_cache": True}
            )
        self._objects = f"b/{quote(origin.partition('://')[2], safe='')}/o"
        self._headers: dict[str, str] = {}
        self.session_options = dict(self._fs.session_kwargs)
        if "proxy" in self.session_options or self.session_options.get("trust_env") is False:
            self.proxies = {}

    def endpoint(self) -> str:
        return str(self._fs._location)

    def store(self, url: str) -> Hashable:
        return self.endpoint(), self.origin

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        request = {
            "prefix": self.key(query.folder) + query.stem,
            "startOffset": self.key(after),
            "fields": _FIELDS,
        }
        if query.depth == 1:
            request["delimiter"] = "/"
        while True:
            async with self._request(self._fs.base + self._objects, request) as response:
                page = await json_of(response)
            files = [self._entry(row) for row in page.get("items", ()) if not row["name"].endswith("/")]
            folders = [folder_entry(f"{self.origin}/{prefix}") for prefix in page.get("prefixes") or ()]
            yield list(merge(files, folders)) if folders else files
            if not page.get("nextPageToken"):
                return
            request["pageToken"] = page["nextPageToken"]

    async def stat(self, url: str) -> FileInfo | None:
        async with self._request(self._fs.base + self._object(url), {}) as response:
            row = await json_of(response)
        return self._entry(row) if "size" in row else None

    @asynccontextmanager
    async def open(self, file: File, start: int, stop: int | None, wary: bool) -> AsyncGenerator[Reply, None]:
        url = f"{self._fs._location}/download/storage/v1/{self._object(file.url)}"
        # Accepting gzip gets the bytes as stored. Otherwise GCS would decompress them and ignore the range.
        headers = {"Accept-Encoding": "gzip", **range_header(start, stop)}
        async with self._request(url, {"alt": "media", "generation": file.version}, headers) as response:
            version = response.headers.get("X-Goog-Generation")
            if version is None and (entry := await self.stat(file.url)):  # Emulators ignore generations.
                version = entry.version
            yield reply_of(response, version, start, stop)

    def renew(self) -> None:
        """gcsfs refreshes a token minutes before it expires."""
        headers = {"Accept-Encoding": "identity"}
        with _getting_token():
            self._fs.credentials.apply(headers)
        self._headers = headers

    @asynccontextmanager
    async def _request(
        self, url: str, query: dict[str, Any], headers: dict[str, Any] | None = None
    ) -> AsyncGenerator[aiohttp.ClientResponse, None]:
        await self.refresh()
        headers = {name: value for name, value in {**self._headers, **(headers or {})}.items() if value}
        params = self._fs._get_params({name: value for name, value in query.items() if value})
        async with self.session.get(
            url, params=params, headers=headers, **self.settings(URL(url))
        ) as response:
            if response.status >= 300:
                fault = self.refusal(response)
                if fault.kind is FaultKind.DENIED and self._fs.credentials.credentials is None:
                    fault.detail += f"; {_ANONYMOUS}"
                elif response.status == 401:
                    fault = Fault(FaultKind.EXPIRED, fault.detail)
                raise fault
            yield response

    def _object(self, url: str) -> str:
        return f"{self._objects}/{quote(self.key(url), safe='')}"

    def _entry(self, row: dict[str, Any]) -> FileInfo:
        modified = datetime.fromisoformat(row["updated"]).timestamp() if "updated" in row else 0.0
        url = f"{self.origin}/{row['name']}"
        self.note_encoding(url, row.get("contentEncoding") == "gzip")
        return FileInfo(url, int(row["size"]), str(row["generation"]), modified)


@contextmanager
def _getting_token() -> Iterator[None]:
    """Tell a bad moment of the token service from bad credentials. gcsfs reports both as a 401."""
    try:
        yield
    except Exception as error:
        own = [each for each in causes(error) if type(each).__name__ in ("RefreshError", "TransportError")]
        if not own or is_shortage(error):
            raise
        if _REJECTED.search(str(own[0])):
            kind = FaultKind.DENIED
        else:
            kind = FaultKind.BUSY if getattr(own[0], "retryable", False) else FaultKind.PASSING
        fault = Fault(kind, f"the token could not be refreshed: {describe(own[0])}")
        raise bad_certificate(error) or fault from None

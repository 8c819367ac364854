"""Any other filesystem that fsspec knows, through its blocking interface."""

import json
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Any

import fsspec

from asyncdata.storage.backends.base import (
    Access,
    BlockingBackend,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    causes,
    folder_entry,
    from_builtin,
    from_status,
    retry_after,
)

_VERSIONS = ("etag", "ETag", "generation", "blob_id", "mtime", "last_modified", "created")
_TIMES = ("mtime", "last_modified", "created")
_ADDRESSES = ("host", "port", "endpoint", "endpoint_url", "url", "base_url")
"""Where filesystems keep an address that they have found in the environment."""


class AnyFsspec(BlockingBackend):
    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        options = {"skip_instance_cache": True, "use_listings_cache": False, **access.options}
        self._fs = fsspec.core.url_to_fs(origin, **options)[0]

    def endpoint(self) -> str | None:
        """Any option may choose the server or the account, so all of them count."""
        found = [value for name in _ADDRESSES if isinstance(value := getattr(self._fs, name, 0), str | int)]
        try:
            return json.dumps([self._fs.storage_options, found], sort_keys=True)
        except (TypeError, ValueError):  # An object, such as a client, does not say where it leads.
            return None

    def diagnose(self, error: Exception) -> Fault:
        """Filesystems on top of aiohttp, requests or httpx pass on their errors, which hold the reply."""
        for cause in causes(error):
            reply = getattr(cause, "response", cause)
            status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
            if isinstance(status, int) and (fault := from_status(status)).kind is FaultKind.BUSY:
                fault.wait = retry_after(getattr(reply, "headers", None) or {})
                return fault
        return from_builtin(error)

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        folders = [query]
        while folders:
            folder, stem, depth = folders.pop()
            page = []
            for name, info in await self.call(self._children, folder):
                if not name.startswith(stem):
                    continue
                if info["type"] != "directory":
                    page.append(_entry(folder + name, info))
                elif depth == 1:
                    page.append(folder_entry(folder + name))
                else:
                    folders.append(Query(f"{folder}{name}/", "", depth and depth - 1))
            yield page

    def stat_blocking(self, url: str) -> FileInfo | None:
        info = self._fs.info(url)
        return None if info["type"] == "directory" else _entry(url, info)

    def read_blocking(self, url: str, start: int, stop: int) -> tuple[bytes, FileInfo]:
        before = _entry(url, self._fs.info(url))
        if before.size is None:
            raise Fault(
                FaultKind.REFUSED, "the store does not tell its size, so a cut could pass for its end"
            )
        stop = min(stop, before.size)
        data = bytes(self._fs.cat_file(url, start=start, end=stop)) if start < stop else b""
        if len(data) == before.size:  # It may have ignored the range.
            data = data[start:stop]
        if len(data) > max(0, stop - start):
            raise Fault(FaultKind.REFUSED, "the store sent more than the range asked for")
        if _entry(url, self._fs.info(url)) != before:
            raise Fault(FaultKind.CHANGED)
        return data, before

    def _children(self, folder: str) -> list[tuple[str, dict[str, Any]]]:
        own = self._fs._strip_protocol(folder).strip("/")
        try:
            infos = [info for info in self._fs.ls(folder, detail=True) if info["name"].strip("/") != own]
        except FileNotFoundError:
            return []
        return [(info["name"].rstrip("/").rpartition("/")[2], info) for info in infos]


def _entry(url: str, info: dict[str, Any]) -> FileInfo:
    version, time = (next((info[key] for key in keys if info.get(key)), None) for keys in (_VERSIONS, _TIMES))
    version, time = (value.timestamp() if isinstance(value, datetime) else value for value in (version, time))
    return FileInfo(
        url,
        info.get("size"),
        str(version) if version else None,
        time if isinstance(time, int | float) else 0.0,
    )

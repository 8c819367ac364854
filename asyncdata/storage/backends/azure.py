"""Azure Blob Storage through adlfs."""

import inspect
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import aiohttp

from asyncdata.errors import require
from asyncdata.storage.backends.base import (
    Access,
    Backend,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    Reply,
    bad_certificate,
    describe,
    folder_entry,
    from_builtin,
    from_status,
    in_pieces,
    retry_after,
)
from asyncdata.storage.file import File


class Azure(Backend):
    """adlfs makes the client from the options. Requests go to that client, as adlfs mangles "#" and "?"."""

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        kind = require("adlfs", "azure", "Reading from Azure").AzureBlobFileSystem
        self._errors = require("azure.core.exceptions", "azure", "Reading from Azure")
        options = {**kind._get_kwargs_from_urls(origin), **access.options}
        # With asynchronous=True, adlfs's finalizer would raise at exit. The client binds to no loop yet.
        self._fs = kind(**{**options, "asynchronous": False, "skip_instance_cache": True})
        self._container = self._fs.service_client.get_container_client(
            origin.partition("://")[2].partition("@")[0]
        )
        self._once = {
            "retry_total": 0,
            "connection_timeout": access.connect_timeout,
            "read_timeout": access.transfer.stall_timeout,
        }

    async def aclose(self) -> None:
        await self._fs.service_client.close()
        credential = self._fs.credential
        own = credential is not self.access.options.get("credential")
        if own and inspect.iscoroutinefunction(getattr(credential, "close", None)):
            await credential.close()

    def endpoint(self) -> str:
        return str(self._container.url).partition("?")[0]  # The account's address, without a SAS token.

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        lister = self._container.walk_blobs if query.depth == 1 else self._container.list_blobs
        prefix = self.key(query.folder) + query.stem
        async for page in lister(
            name_starts_with=prefix or None, include=["metadata"], **self._once
        ).by_page():
            blobs = [(f"{self.origin}/{blob.name}", blob) async for blob in page]
            folders = [folder_entry(url) for url, _ in blobs if query.depth == 1 and url.endswith("/")]
            yield [*folders, *(_entry(url, blob) for url, blob in blobs if _is_file(blob))]

    async def stat(self, url: str) -> FileInfo | None:
        blob = await self._container.get_blob_client(self.key(url)).get_blob_properties(**self._once)
        return _entry(url, blob) if _is_file(blob) else None

    def open(
        self, file: File, start: int, stop: int | None, wary: bool
    ) -> AbstractAsyncContextManager[Reply]:
        return in_pieces(partial(self._take, file.url), start, stop)

    def diagnose(self, error: Exception) -> Fault:
        errors = self._errors
        if isinstance(error, errors.HttpResponseError) and (error.status_code or 0) >= 300:
            code = getattr(error, "error_code", None) or ""
            fault = from_status(error.status_code, getattr(code, "value", code))
            if fault.kind is FaultKind.BUSY and error.response is not None:
                fault.wait = retry_after(error.response.headers)
            return fault
        if untrusted := bad_certificate(error):
            return untrusted
        if isinstance(error, errors.ClientAuthenticationError):
            return Fault(FaultKind.DENIED, f"{describe(error)}; for a public container, pass 'anon': True")
        if isinstance(error, errors.ServiceRequestError):
            return Fault(FaultKind.UNREACHABLE, describe(error))
        if isinstance(error, errors.AzureError | aiohttp.ClientError):
            return Fault(FaultKind.PASSING, describe(error))
        return from_builtin(error)

    async def _take(self, url: str, start: int, stop: int) -> tuple[bytes, FileInfo]:
        """One piece, and what the blob was then. The client holds each reply whole."""
        try:
            reply = await self._container.download_blob(
                self.key(url), start, stop - start, decompress=False, **self._once
            )
        except self._errors.HttpResponseError as error:
            if error.status_code != 416 or not (entry := await self.stat(url)):
                raise
            return b"", entry
        size = int(reply.properties.content_range.rpartition("/")[2])
        return await reply.readall(), FileInfo(url, size, reply.properties.etag.strip('"'), 0.0)


def _is_file(blob: Any) -> bool:
    """An account with a hierarchical namespace shows each folder as an empty blob."""
    if blob.name.endswith("/"):
        return False
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return "true" not in (marks.get("hdi_isfolder"), marks.get("is_directory"))


def _entry(url: str, blob: Any) -> FileInfo:
    return FileInfo(url, blob.size, blob.etag.strip('"'), blob.last_modified.timestamp())

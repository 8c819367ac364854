"""Shards on S3. Requests go to s3fs's client, below its retries and its reading of "?" in a key."""

import asyncio
import contextlib
import math
import mimetypes
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import IO, Any

from asyncdata.errors import StorageError
from asyncdata.runtime.signals import gather
from asyncdata.storage import origin_of
from asyncdata.storage.backends.base import Backend, Fault, FaultKind
from asyncdata.storage.backends.s3_fsspec import FsspecS3
from asyncdata.writing.destinations import Destination, NameTaken

PART = 16 << 20
COPY_PART = 1 << 30
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_PATIENCE = 20
"""A request may take this many times `stall_timeout`, since nothing shows how much of a body has gone."""
_MISSING = ("NoSuchKey", "NoSuchUpload")


class S3Destination(Destination):
    _conditional = True

    def move(self, old: str, new: str) -> None:
        self._run(partial(self._copy, old, new))
        self.remove(old)

    def remove(self, name: str) -> None:
        self._run(partial(self._request, "delete_object", name, "remove"))

    def abort_uploads(self, ours: Callable[[str], bool]) -> None:
        self._run(partial(self._abort_all, ours))

    def _put(self, spool: IO[bytes], name: str, replace: bool) -> None:
        self._run(partial(self._upload, spool.name, name, replace))

    async def _upload(self, path: str, name: str, replace: bool) -> None:
        size, threads = os.path.getsize(path), self._loop.resources.threads

        async def send_part(start: int, stop: int, **part: Any) -> Any:
            data = await threads.run(_read, path, start, stop)
            return await self._request("upload_part", name, Body=data, **part)

        finish = partial(self._request, name=name) if replace else partial(self._create, path, name)
        if size > PART:
            await self._in_parts(name, size, PART, send_part, finish)
        else:
            data = await threads.run(_read, path, 0, size)
            await finish("put_object", Body=data, ContentType=_content_type(name))

    async def _create(self, path: str, name: str, method: str, **request: Any) -> bool:
        """Make the request that shows an object, on condition that there is none."""
        if self._conditional:
            try:
                return bool(await self._request(method, name, IfNoneMatch="*", **request))
            except _Unconditional:
                self._conditional = False
            except NameTaken as error:
                if error.args == (True,) and await self._holds(name, path):
                    return True
                raise
        if await self._storage.stat(self.folder + name):
            raise NameTaken
        return bool(await self._request(method, name, **request))

    async def _copy(self, old: str, new: str) -> None:
        if not (info := await self._storage.stat(self.folder + old)):
            return
        source = {"Bucket": origin_of(self.folder).partition("://")[2], "Key": self._key(old)}

        async def copy_part(start: int, stop: int, **part: Any) -> Any:
            span = f"bytes={start}-{stop - 1}"
            reply = await self._request(
                "upload_part_copy", new, CopySource=source, CopySourceRange=span, **part
            )
            return reply and reply["CopyPartResult"]

        if info.size and info.size > COPY_PART:
            try:
                await self._in_parts(new, info.size, COPY_PART, copy_part, partial(self._request, name=new))
            except StorageError:
                if await self._storage.stat(info.url):  # Otherwise another rank has moved it.
                    raise
        else:
            own = {"MetadataDirective": "REPLACE", "ContentType": _content_type(new)}
            await self._request("copy_object", new, CopySource=source, **own)

    async def _in_parts(
        self,
        name: str,
        size: int,
        least: int,
        send: Callable[..., Awaitable[Any]],
        finish: Callable[..., Awaitable[Any]],
    ) -> None:
        step, slots = max(least, math.ceil(size / _MOST_PARTS)), asyncio.Semaphore(_PARTS_AT_ONCE)
        aborted = StorageError(f"Cannot write {self.folder + name}: its upload was aborted by someone else.")
        upload = None

        async def part(number: int, start: int) -> dict[str, Any]:
            async with slots:
                if reply := await send(start, min(size, start + step), UploadId=upload, PartNumber=number):
                    return {"PartNumber": number, "ETag": reply["ETag"]}
            raise aborted

        try:
            begun = await self._request("create_multipart_upload", name, ContentType=_content_type(name))
            upload = begun["UploadId"]
            parts = await gather(part(*each) for each in enumerate(range(0, size, step), 1))
            if not await finish(
                "complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts}
            ):
                info = await self._storage.stat(self.folder + name)  # The first reply may have been lost.
                if not info or info.size != size:
                    raise aborted
        except BaseException:
            with contextlib.suppress(StorageError, TimeoutError):  # The store may be down. A rerun clears it.
                async with asyncio.timeout(self._transfer.stall_timeout):
                    if upload:
                        await self._request("abort_multipart_upload", name, UploadId=upload)
                    else:
                        await self._abort_all(name.__eq__)
            raise

    async def _abort_all(self, ours: Callable[[str], bool]) -> None:
        prefix = self._key("")
        request = {"Prefix": prefix, "Delimiter": "/"}
        with contextlib.suppress(StorageError):  # Writing does not need the right to list uploads.
            while page := await self._request("list_multipart_uploads", "", **request):
                for upload in page.get("Uploads", ()):
                    if ours(name := upload["Key"][len(prefix) :]):
                        await self._request("abort_multipart_upload", name, UploadId=upload["UploadId"])
                if not page.get("IsTruncated"):
                    return
                request |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    async def _request(self, method: str, name: str, verb: str = "write", **request: Any) -> Any:
        """The reply, or None if the object or upload that it needs is missing.

        Raises:
            NameTaken: The condition failed. Its argument tells whether an earlier attempt may be why.
        """
        attempts = 0

        async def attempt(backend: Backend) -> Any:
            nonlocal attempts
            attempts += 1
            assert isinstance(backend, FsspecS3)
            try:
                async with asyncio.timeout(_PATIENCE * self._transfer.stall_timeout):
                    return await backend._call(method, Key=self._key(name) if name else None, **request)
            except Exception as error:
                code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
                if code in _MISSING:
                    return None
                if code == "ConditionalRequestConflict":
                    raise Fault(FaultKind.PASSING, code) from None
                if "IfNoneMatch" in request and code == "NotImplemented":
                    raise _Unconditional from None
                if "IfNoneMatch" in request and backend.diagnose(error).kind is FaultKind.CHANGED:
                    raise NameTaken(attempts > 1) from None
                raise

        return await self._storage.retried(verb, self.folder + name, attempt)

    def _key(self, name: str) -> str:
        return self.folder[len(origin_of(self.folder)) + 1 :] + name


class _Unconditional(NameTaken):
    """The store cannot tell whether the name is taken, as it has no conditional puts."""


def _read(path: str, start: int, stop: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(stop - start)


def _content_type(name: str) -> str:
    return mimetypes.guess_type(name)[0] or "application/octet-stream"

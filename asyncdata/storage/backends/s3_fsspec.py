"""S3 through s3fs, for what obstore cannot do. It is apart from `s3`, as it is slow to import."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from heapq import merge
from typing import Any

import aiohttp
import fsspec
import s3fs
from botocore.config import Config

from asyncdata.storage.backends.base import (
    GARBLED,
    Access,
    Backend,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    Reply,
    byte_range,
    describe,
    folder_entry,
    ranged,
)
from asyncdata.storage.backends.s3_settings import follow_opt_in_regions, from_botocore
from asyncdata.storage.descriptors import close_pool, pool_size
from asyncdata.storage.file import File

_CONNECTIONS = 256
_PIECE = 1 << 20


class FsspecS3(Backend):
    """s3fs makes the client from the options. Requests go to that client, below s3fs's retries and cache."""

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        self._bucket = origin.partition("://")[2]
        options = {**fsspec.config.conf.get("s3", {}), **access.options}
        config = {
            "max_pool_connections": min(_CONNECTIONS, pool_size(self)),
            "connect_timeout": access.connect_timeout,
            "read_timeout": access.transfer.stall_timeout,
            **(options.get("config_kwargs") or {}),
            "retries": {"total_max_attempts": 1},
        }
        if "response_checksum_validation" in Config.OPTION_DEFAULTS:  # Before 1.36, botocore checks none.
            config.setdefault("response_checksum_validation", "when_required")
        own = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        self._fs = s3fs.S3FileSystem(**{**options, **own})
        self._client: Any = None

    async def start(self) -> None:
        try:
            await self._fs.set_session()  # It looks for credentials.
            self._client = await self._fs.get_s3(self._bucket)
        except Exception as error:
            raise self.diagnose(error) from None
        follow_opt_in_regions(self._client)

    async def aclose(self) -> None:
        close_pool(self)
        if creator := getattr(self._fs, "_s3creator", None):
            await creator.__aexit__(None, None, None)

    def endpoint(self) -> str:
        return str(self._client.meta.endpoint_url).rstrip("/")

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        request = {"Prefix": self.key(query.folder) + query.stem}
        if self._bucket.endswith("--x-s3"):  # Directory buckets list whole folders only, in no order.
            request = {"Prefix": self.key(query.folder)}
        elif after:
            request["StartAfter"] = self.key(after)
        if query.depth == 1:
            request["Delimiter"] = "/"
        while True:
            page = await self._call("list_objects_v2", **request)
            if not page.keys() & {"IsTruncated", "KeyCount", "Name", "Contents"}:  # It would read as the end.
                raise Fault(FaultKind.PASSING, GARBLED)
            files = [
                FileInfo(f"{self.origin}/{row['Key']}", row["Size"], row.get("ETag"), _time(row))
                for row in page.get("Contents", ())
                if not row["Key"].endswith("/")
            ]
            folders = [
                folder_entry(f"{self.origin}/{row['Prefix']}") for row in page.get("CommonPrefixes", ())
            ]
            yield list(merge(files, folders)) if folders else files
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    async def stat(self, url: str) -> FileInfo:
        head = await self._call("head_object", Key=self.key(url))
        return FileInfo(url, head["ContentLength"], head.get("ETag"), _time(head))

    @asynccontextmanager
    async def open(self, file: File, start: int, stop: int | None, wary: bool) -> AsyncGenerator[Reply, None]:
        key, span = self.key(file.url), byte_range(start, stop)
        reply = await self._call("get_object", Key=key, Range=span, IfMatch=file.version)
        async with reply["Body"], aclosing(_pieces(reply["Body"])) as pieces:
            sent = Reply(reply.get("ContentLength"), reply.get("ETag"), pieces)
            yield ranged(sent, reply.get("ContentRange"), start, stop)

    def diagnose(self, error: Exception) -> Fault:
        fault = from_botocore(error)
        if isinstance(error, aiohttp.ClientError) and fault.kind is not FaultKind.EXHAUSTED:
            return Fault(FaultKind.PASSING, describe(error))  # aiobotocore lets those of a body through.
        return fault

    async def _call(self, name: str, **request: Any) -> Any:
        method = getattr(self._client, name)
        request = {key: value for key, value in request.items() if value is not None}
        return await method(
            **self._fs._get_s3_method_kwargs(method, self._fs.req_kw, Bucket=self._bucket, **request)
        )


async def _pieces(body: Any) -> AsyncGenerator[bytes, None]:
    while piece := await body.read(_PIECE):
        yield piece


def _time(row: dict[str, Any]) -> float:
    return float(row["LastModified"].timestamp()) if "LastModified" in row else 0.0

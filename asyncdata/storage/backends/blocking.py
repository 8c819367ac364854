"""The base of back ends whose calls block."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from aiofiles.ospath import wrap  # type: ignore[attr-defined]  # Its stubs leave it out.

from asyncdata.storage.backends.base import Access, Backend, Entry, Reply
from asyncdata.storage.faults import Fault, Kind
from asyncdata.storage.file import File

T = TypeVar("T")

_THREADS = 16


class Blocking(Backend):
    """Each call opens, reads and closes in one visit to a thread, so a cancelled one leaves nothing open."""

    piece = 4 << 20

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        self._slots = asyncio.Semaphore(_THREADS)

    @abstractmethod
    def look(self, url: str) -> Entry | None:
        """Like `stat`."""

    @abstractmethod
    def take(self, url: str, start: int, stop: int | None) -> tuple[bytes, Entry]:
        """A range, and what the file was once it had been read."""

    async def call(self, fn: Callable[..., T], *args: Any) -> T:
        async with self._slots, asyncio.timeout(self.access.transfer.stall_timeout):
            result: T = await wrap(fn)(*args, executor=self.access.threads)
            return result

    async def stat(self, url: str) -> Entry | None:
        return await self.call(self.look, url)

    @asynccontextmanager
    async def open(self, file: File, start: int, stop: int | None, wary: bool) -> AsyncGenerator[Reply, None]:
        async def take(at: int) -> tuple[bytes, Entry]:
            return await self.call(self.take, file.url, at, min(at + self.piece, stop or at + self.piece))

        async def pieces(data: bytes, at: int) -> AsyncGenerator[bytes, None]:
            while data:
                yield data
                at += len(data)
                if at in (stop, first.size):
                    return
                data, entry = await take(at)
                if entry != first:
                    raise Fault(Kind.CHANGED)

        data, first = await take(start)
        async with aclosing(pieces(data, start)) as rest:
            del data
            yield Reply(first.size, first.version, rest)

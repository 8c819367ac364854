"""What a back end must do."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncdata.runtime.threads import Threads
from asyncdata.storage.faults import Fault, Kind, from_builtin
from asyncdata.storage.file import File
from asyncdata.storage.transfer import Transfer

CONNECT_SECONDS = 5.0
_SPAN = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    """What a back end is made from."""

    options: dict[str, Any] = field(repr=False)
    transfer: Transfer
    threads: Threads

    @property
    def connect_timeout(self) -> float:
        return min(CONNECT_SECONDS, self.transfer.stall_timeout)


class Entry(NamedTuple):
    url: str
    size: int | None
    version: str | None
    modified: float


class Query(NamedTuple):
    """The files in `folder` whose path there begins with `stem` and has up to `depth` names."""

    folder: str
    stem: str = ""
    depth: int | None = None


class Reply(NamedTuple):
    """The bytes of a range, with the size and version of the whole file where the store tells them."""

    size: int | None
    version: str | None
    pieces: AsyncIterator[bytes]
    open_ended: bool = False
    """It is some range of a file of unknown size, so its end need not be the file's."""


class Backend(ABC):
    """Single attempts at one bucket or host. Each raises once it has heard nothing for `stall_timeout`."""

    gets_whole = False
    """Whether `get` is cheaper than reading through `open`."""

    def __init__(self, origin: str, access: Access) -> None:
        """Runs in a thread, so it may block."""
        self.origin, self.access = origin, access

    async def start(self) -> None:  # noqa: B027
        """Make what belongs to the event loop."""

    async def aclose(self) -> None:  # noqa: B027
        """Close every connection."""

    @abstractmethod
    def scan(self, query: Query, after: str) -> AsyncGenerator[list[Entry], None]:
        """Pages with the files of `query`, and perhaps others.

        `after` is the last URL of a scan that failed. A store that lists in order may go on from there.
        """

    @abstractmethod
    async def stat(self, url: str) -> Entry | None:
        """The file at `url`. If there is none, return None or raise an error that means `MISSING`."""

    @abstractmethod
    def open(
        self, file: File, start: int, stop: int | None, wary: bool
    ) -> AbstractAsyncContextManager[Reply]:
        """Request a range of `file.version`. `wary` asks for no buffering, since a fault loses the buffer."""

    async def get(self, file: File) -> bytes:
        """The whole of `file.version`."""
        async with self.open(file, 0, None, False) as reply:
            return b"".join([piece async for piece in reply.pieces])

    def diagnose(self, error: Exception) -> Fault:
        return from_builtin(error)

    def key(self, url: str) -> str:
        return url[len(self.origin) + 1 :]


def check_version(file: File, served: str | None) -> None:
    """Not every server honours a request's conditions, or quotes a version in the same way each time."""
    if file.version != served and file.version and served and file.version.strip('"') != served.strip('"'):
        raise Fault(Kind.CHANGED)


def byte_range(start: int, stop: int | None) -> str | None:
    """The value of a Range header. The whole file needs none, and an empty file allows none."""
    return None if start == 0 and stop is None else f"bytes={start}-{'' if stop is None else stop - 1}"


def ranged(reply: Reply, content_range: str | None, start: int, stop: int | None) -> Reply:
    """The range that was asked for, out of `reply`. One without a Content-Range is the whole file."""
    if content_range is None:
        whole = start == 0 and stop in (None, reply.size)
        return reply if whole else reply._replace(pieces=_Trimmed(reply.pieces, 0, start, stop))
    if not (span := _SPAN.fullmatch(content_range.strip())) or int(span[1]) > start:
        raise Fault(Kind.REFUSED, "the server sent another range than the one asked for")
    exact = int(span[1]) == start and (stop is None or int(span[2]) < stop)
    pieces = reply.pieces if exact else _Trimmed(reply.pieces, int(span[1]), start, stop)
    return Reply(None if span[3] == "*" else int(span[3]), reply.version, pieces, span[3] == "*")


class _Trimmed(AsyncIterator[bytes]):
    """The bytes from `start` to `stop`, of pieces that begin `at`. No generator, so it needs no closing."""

    def __init__(self, pieces: AsyncIterator[bytes], at: int, start: int, stop: int | None) -> None:
        self._pieces, self._at, self._start, self._stop = pieces, at, start, stop

    async def __anext__(self) -> bytes:
        while self._stop is None or self._at < self._stop:
            piece, at = await anext(self._pieces), self._at
            self._at += len(piece)
            if self._at > self._start:
                return piece[max(0, self._start - at) : None if self._stop is None else self._stop - at]
        raise StopAsyncIteration

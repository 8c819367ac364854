"""What a back end must do, and what can go wrong, in the same terms for every store."""

import asyncio
import enum
import errno
import re
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Hashable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asyncdata.runtime.threads import Threads
from asyncdata.storage.file import File, origin_of
from asyncdata.storage.transfer import Transfer

T = TypeVar("T")

CONNECT_SECONDS = 5.0
RENEW_SECONDS = 30.0
_PIECE = 4 << 20
_THREADS = 16
_SECONDS = re.compile(r"\d+(?:\.\d+)?", re.ASCII)
_PARAMETER = re.compile(r";\s*(\w+)\s*=\s*(\d+)", re.ASCII)
_SHORTAGE = re.compile(r"\[Errno 2[34]\]|\(os error 2[34]\)|Os \{\s*code: 2[34],")
_SPAN = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.ASCII | re.IGNORECASE)


class FaultKind(enum.Enum):
    MISSING = "it does not exist"
    DENIED = "access is denied"
    EXPIRED = "access is denied, because the credentials have expired and no new ones were found"
    CHANGED = "it was changed or replaced after it was listed or opened"
    REFUSED = "the request failed"
    UNSUPPORTED = "obstore cannot do this, but Transfer(engine='fsspec') can"
    ELSEWHERE = "the bucket is in another region"
    BUSY = "the server is busy or failing"
    UNREACHABLE = "the server cannot be reached"
    PASSING = "the transfer keeps failing"
    EXHAUSTED = "this machine has run out of file descriptors; close other files, or raise `ulimit -n`"


CURABLE = (FaultKind.BUSY, FaultKind.UNREACHABLE, FaultKind.PASSING, FaultKind.EXHAUSTED)
"""The faults that waiting may cure."""


class Fault(Exception):
    """A failed request. Its detail may hold secrets, so it never leaves this package as it is.

    Attributes:
        wait: For how many seconds the server has asked to be sent no requests, if it has.
    """

    def __init__(self, kind: FaultKind, detail: str = "", wait: float | None = None) -> None:
        super().__init__(kind.value)
        self.kind, self.detail, self.wait = kind, detail, wait


GARBLED = "the reply is cut short or garbled"
NO_CREDENTIALS = "no AWS credentials were found; for a public bucket, pass storage_options={'anon': True}"

_BY_STATUS = {
    **dict.fromkeys((401, 403), FaultKind.DENIED),
    **dict.fromkeys((404, 410), FaultKind.MISSING),
    **dict.fromkeys((412, 416), FaultKind.CHANGED),
    **dict.fromkeys((408, 429), FaultKind.BUSY),
    501: FaultKind.REFUSED,
}
_BY_CODE = {"RequestTimeout": FaultKind.BUSY, "InvalidToken": FaultKind.DENIED}
_BY_CODE |= dict.fromkeys(("ExpiredToken", "TokenRefreshRequired"), FaultKind.EXPIRED)


def from_status(status: int, code: str = "") -> Fault:
    """The meaning of an HTTP status, and of the store's own name for the error."""
    otherwise = FaultKind.BUSY if status >= 500 else FaultKind.REFUSED
    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, otherwise)
    detail = f"HTTP {status} {code}".strip()
    return Fault(kind, f"there is no such bucket: {detail}" if code == "NoSuchBucket" else detail)


def retry_after(headers: Mapping[str, Any]) -> float | None:
    """The seconds for which a refusal's `Retry-After` or `RateLimit` asks to wait, if either does."""
    named = {name.lower(): str(value).strip() for name, value in headers.items()}
    waits = []
    if _SECONDS.fullmatch(after := named.get("retry-after", "")):
        waits.append(float(after))
    elif (until := _timestamp(after)) is not None:  # By the server's clock, which may not agree with ours.
        waits.append(until - (_timestamp(named.get("date", "")) or time.time()))
    for policy in named.get("ratelimit", "").split(","):  # As in: "resolvers";r=0;t=55
        numbers = dict(_PARAMETER.findall(policy))
        if numbers.get("r") == "0" and "t" in numbers:
            waits.append(float(numbers["t"]))
    return max(0.0, *waits) if waits else None


def _timestamp(date: str) -> float | None:
    try:
        return mktime_tz(parts) if (parts := parsedate_tz(date)) else None
    except (ValueError, OverflowError):
        return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and those that clients have wrapped in it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def is_shortage(error: BaseException) -> bool:
    """Whether descriptors have run out. Some clients keep only the text of the system's error."""
    return any(
        getattr(cause, "errno", None) in (errno.EMFILE, errno.ENFILE) or _SHORTAGE.search(str(cause))
        for cause in causes(error)
    )


def bad_certificate(error: BaseException) -> Fault | None:
    """The fault, if `error` comes of a certificate that could not be verified. Waiting does not cure it."""
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            reason = f"certificate verify failed: {cause.verify_message}"
            return Fault(
                FaultKind.REFUSED,
                f"{reason}; SSL_CERT_FILE names the authorities to trust",
            )
    return None


def from_builtin(error: BaseException) -> Fault:
    """The meaning of an error that no back end knows better."""
    if is_shortage(error):
        return Fault(FaultKind.EXHAUSTED)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Fault(FaultKind.MISSING)
    if isinstance(error, PermissionError):
        return Fault(FaultKind.DENIED)
    if isinstance(error, TimeoutError):
        return Fault(FaultKind.PASSING, "nothing arrived within stall_timeout")
    kind = FaultKind.PASSING if isinstance(error, ConnectionError) else FaultKind.REFUSED
    return Fault(kind, describe(error))


def describe(error: BaseException) -> str:
    """An error's type and first line. Later lines and XML bodies can echo a request's signature."""
    line = re.split(r"\n|<\?xml|<Error>", str(error), maxsplit=1)[0].strip()
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


@dataclass(frozen=True)
class Access:
    """What a back end is made from."""

    options: dict[str, Any] = field(repr=False)
    transfer: Transfer
    threads: Threads
    html: bool | None = None
    """Whether the reader expects web pages. None leaves that to each URL's name."""
    gzipped: set[str] = field(default_factory=set, compare=False, repr=False)
    """Where back ends note the files that they have found to have `Content-Encoding: gzip`."""

    @property
    def connect_timeout(self) -> float:
        return min(CONNECT_SECONDS, self.transfer.stall_timeout)


class FileInfo(NamedTuple):
    """What a store tells about a file."""

    url: str
    size: int | None
    version: str | None
    modified: float


def folder_entry(url: str) -> FileInfo:
    """A folder whose files a scan leaves out. Only such URLs end in a slash."""
    return FileInfo(url.removesuffix("/") + "/", None, None, 0.0)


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
    unframed: bool = False
    """Only the closing of its connection marks its end, so a cut may look the same."""
    piecewise: bool = False
    """Each piece is a request of its own."""


class Backend(ABC):
    """Single attempts at one bucket or host. Each raises once it has heard nothing for `stall_timeout`."""

    gets_whole = False
    """Whether `get` is cheaper than reading through `open`."""

    def __init__(self, origin: str, access: Access) -> None:
        """Runs in a thread, so it may block."""
        self.origin, self.access = origin, access
        self._renewing, self._renew_at = asyncio.Lock(), 0.0

    async def start(self) -> None:  # noqa: B027
        """Make what belongs to the event loop."""

    async def aclose(self) -> None:  # noqa: B027
        """Close every connection."""

    def endpoint(self) -> str | None:
        """What tells its server from others that know the same URLs, or None to go past the cache.

        Ask the client where it sends requests, as options, the environment and profiles all have a say.
        The answer may hold secrets. The disk cache hashes it.
        """
        return None

    def store(self, url: str) -> Hashable:
        """What a pause applies to, when the reply to a request for `url` asks for one."""
        return self.endpoint(), origin_of(url)

    @abstractmethod
    def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        """Pages with the files of `query`, and perhaps others.

        A folder at the query's depth comes as an entry too, unless its files do.
        `after` is the last URL of a scan that failed. A store that lists in order may go on from there.
        """

    @abstractmethod
    async def stat(self, url: str) -> FileInfo | None:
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

    def renew(self) -> None:  # noqa: B027
        """Load the credentials, so that they hold for some minutes. Runs in a thread, so it may block."""

    async def refresh(self) -> None:
        """Call `renew` if that is due. A back end that has one awaits this before its requests."""
        if time.monotonic() >= self._renew_at:
            async with self._renewing:
                if time.monotonic() >= self._renew_at:
                    async with asyncio.timeout(self.access.transfer.stall_timeout):
                        await self.access.threads.run(self.renew)
                    self._renew_at = time.monotonic() + RENEW_SECONDS

    def key(self, url: str) -> str:
        return url[len(self.origin) + 1 :]


class BlockingBackend(Backend):
    """A back end whose calls block.

    Each call opens, reads and closes in one visit to a thread, so a cancelled one leaves nothing open.
    """

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        self._slots = asyncio.Semaphore(_THREADS)

    @abstractmethod
    def stat_blocking(self, url: str) -> FileInfo | None:
        """Like `stat`."""

    @abstractmethod
    def read_blocking(self, url: str, start: int, stop: int) -> tuple[bytes, FileInfo]:
        """A range, and what the file was once it had been read."""

    async def call(self, fn: Callable[..., T], *args: Any) -> T:
        async with self._slots, asyncio.timeout(self.access.transfer.stall_timeout):
            return await self.access.threads.run(fn, *args)

    async def stat(self, url: str) -> FileInfo | None:
        return await self.call(self.stat_blocking, url)

    def open(
        self, file: File, start: int, stop: int | None, wary: bool
    ) -> AbstractAsyncContextManager[Reply]:
        return in_pieces(partial(self.call, self.read_blocking, file.url), start, stop)


def check_version(file: File, served: str | None) -> None:
    """Not every server honours a request's conditions, or quotes a version in the same way each time."""
    if file.version != served and file.version and served and file.version.strip('"') != served.strip('"'):
        raise Fault(FaultKind.CHANGED)


def byte_range(start: int, stop: int | None) -> str | None:
    """The value of a Range header. The whole file needs none, and an empty file allows none."""
    return None if start == 0 and stop is None else f"bytes={start}-{'' if stop is None else stop - 1}"


def ranged(reply: Reply, content_range: str | None, start: int, stop: int | None) -> Reply:
    """The range that was asked for, out of `reply`. One without a Content-Range is the whole file."""
    if content_range is None:
        whole = start == 0 and stop in (None, reply.size)
        return reply if whole else reply._replace(pieces=_Trimmed(reply.pieces, 0, start, stop))
    if not (span := _SPAN.fullmatch(content_range.strip())) or int(span[1]) > start:
        raise Fault(FaultKind.REFUSED, "the server sent another range than the one asked for")
    exact = int(span[1]) == start and (stop is None or int(span[2]) < stop)
    pieces = reply.pieces if exact else _Trimmed(reply.pieces, int(span[1]), start, stop)
    size = None if span[3] == "*" else int(span[3])
    return reply._replace(size=size, pieces=pieces, open_ended=size is None)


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


@asynccontextmanager
async def in_pieces(
    take: Callable[[int, int], Awaitable[tuple[bytes, FileInfo]]], start: int, stop: int | None
) -> AsyncGenerator[Reply, None]:
    """A range from a client that cannot stream. `take` gives a piece, and what the file was then."""

    def take_from(at: int) -> Awaitable[tuple[bytes, FileInfo]]:
        return take(at, at + _PIECE if stop is None else min(at + _PIECE, stop))

    async def pieces(data: bytes, at: int) -> AsyncGenerator[bytes, None]:
        while data:
            yield data
            at += len(data)
            if at in (stop, first.size):
                return
            data, now = await take_from(at)
            if now != first:
                raise Fault(FaultKind.CHANGED)

    data, first = await take_from(start)
    async with aclosing(pieces(data, start)) as rest:
        del data
        yield Reply(first.size, first.version, rest, piecewise=True)

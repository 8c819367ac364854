"""What can go wrong with a request, in the same terms for every store."""

import enum
import re
from collections.abc import Iterator


class Kind(enum.Enum):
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


CURABLE = (Kind.BUSY, Kind.UNREACHABLE, Kind.PASSING)
"""The faults that waiting may cure."""


class Fault(Exception):
    """A failed request. Its detail may hold secrets, so it never leaves this package as it is."""

    def __init__(self, kind: Kind, detail: str = "") -> None:
        super().__init__(kind.value)
        self.kind, self.detail = kind, detail


GARBLED = "the reply is cut short or garbled"

_KINDS = {401: Kind.DENIED, 403: Kind.DENIED, 404: Kind.MISSING, 410: Kind.MISSING}
_KINDS |= {412: Kind.CHANGED, 416: Kind.CHANGED, 408: Kind.BUSY, 429: Kind.BUSY, 501: Kind.REFUSED}
_CODES = {"RequestTimeout": Kind.BUSY, "InvalidToken": Kind.DENIED}
_CODES |= {"ExpiredToken": Kind.EXPIRED, "TokenRefreshRequired": Kind.EXPIRED}


def from_status(status: int, code: str = "") -> Fault:
    """The meaning of an HTTP status, and of the store's own name for the error."""
    kind = _CODES.get(code) or _KINDS.get(status, Kind.BUSY if status >= 500 else Kind.REFUSED)
    detail = f"HTTP {status} {code}".strip()
    return Fault(kind, f"there is no such bucket: {detail}" if code == "NoSuchBucket" else detail)


def from_builtin(error: BaseException) -> Fault:
    """The meaning of an error that no back end knows better."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Fault(Kind.MISSING)
    if isinstance(error, PermissionError):
        return Fault(Kind.DENIED)
    if isinstance(error, TimeoutError):
        return Fault(Kind.PASSING, "nothing arrived within stall_timeout")
    return Fault(Kind.PASSING if isinstance(error, ConnectionError) else Kind.REFUSED, describe(error))


def describe(error: BaseException) -> str:
    """An error's type and first line. Later lines and XML bodies can echo a request's signature."""
    line = re.split(r"\n|<\?xml|<Error>", str(error), maxsplit=1)[0].strip()
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__

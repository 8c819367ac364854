"""How much a format may decode at once, so that the open files of a `read` stay within `memory`."""

from contextvars import ContextVar
from typing import Protocol


class Allowance(Protocol):
    """What whoever runs a format has room for. It is in the context, since formats wrap their sources."""

    step: int
    """The bytes to turn into one chunk of records. It changes as their size is learned."""
    decoder_bytes: int | None
    """The most for one call of a decoder to give, or None if the calls must keep their usual size."""
    cache_bytes: int
    """The most for an open file to keep of what it has read."""

    def hold(self, url: str, size: int, what: str) -> None:
        """Hear of bytes that an open file holds, however small the step."""


allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def step_bytes(usual: int) -> int:
    """The bytes to turn into one chunk. No record and no error may depend on it."""
    return min(usual, room.step) if (room := allowance.get()) else usual


def decoder_bytes(usual: int) -> int:
    """The output to ask of a decoder which loses all that of a call that fails."""
    return min(usual, room.decoder_bytes or usual) if (room := allowance.get()) else usual


def cache_bytes(usual: int) -> int:
    """The bytes to keep for a parser that seeks."""
    return min(usual, room.cache_bytes) if (room := allowance.get()) else usual


def hold(url: str, size: int, what: str) -> None:
    """Tell what cannot be read in smaller steps, such as "a row group"."""
    if room := allowance.get():
        room.hold(url, size, what)

"""The contract between a file's bytes and its records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from asyncdata.errors import FormatError, redact


class Source(Protocol):
    """One version of one file. Whoever provides it does the I/O; a format only asks."""

    @property
    def url(self) -> str: ...

    @property
    def size(self) -> int | None:
        """The number of bytes, where that is known before they are read."""

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """The bytes of a range, in non-empty pieces of any size."""


class Records(NamedTuple):
    """Some consecutive records, at least one, and the cursor after each."""

    items: list[Any]
    cursors: Sequence[int]


class Format(ABC):
    """Turns bytes into records. It is immutable, and `records` runs in a thread."""

    @abstractmethod
    def describe(self) -> str:
        """The name, and the options that cursors and records depend on. It goes into saved states."""

    @abstractmethod
    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        """The records after `cursor`, which is 0 or came with an earlier record.

        Damage that spoils one record is yielded in its place. Damage that spoils the rest of the file
        is raised, after the sound records before it. Neither depends on how the bytes were cut.
        """

    def first_byte(self, cursor: int) -> int | None:
        """Where `records` will read from to the end of the file, so that fetching can start early.

        A few bytes at the head of the file may be asked for before that.
        """
        return cursor

    @property
    def tail_bytes(self) -> int:
        """How much of the file's end it reads first, if it begins there."""
        return 0

    @property
    def takes_turns(self) -> bool:
        """Whether it runs no user code, and does its long work without the GIL under `core.turns.aside`."""
        return False

    @property
    def splittable(self) -> bool:
        """Whether a file can be entered at any byte, with `between`."""
        return False

    def between(
        self, source: Source, start: int, stop: int, cursor: int | None = None
    ) -> Iterator[Records | FormatError]:
        """Like `records`, for the records whose first byte lies in `[start, stop)`.

        Ranges that partition a file give each record and each damage once. `cursor` came with an earlier
        record of the same range.
        """
        raise NotImplementedError(f"{self.describe()} files cannot be entered midway")

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        """The main range that `between` will ask for, before clipping to the file's size, if any.

        A few bytes at the head of the file may be asked for before it, and the end of a long record after.
        """
        return None


class Ready:
    """The records that a parser has completed and not yet handed over."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.cursors: list[int] = []

    def flush(self) -> Iterator[Records]:
        if self.items:
            yield self._take()

    def _take(self) -> Records:
        records = Records(self.items, self.cursors)
        self.items, self.cursors = [], []
        return records


def damage(source: Source, offset: int, problem: str, line: int | None = None) -> FormatError:
    """An error that names the file and the place."""
    place = f"byte {offset}" if line is None else f"line {line}, byte {offset}"
    if getattr(source, "decompressed", False):
        place += " after decompression"
    return FormatError(f"{redact(source.url)}, {place}: {problem}")


def is_built_in(format: Format) -> bool:
    """False for a user's subclass, whose methods may do anything."""
    return type(format).__module__.startswith("asyncdata.")


def check_limits(format: Format, *names: str) -> None:
    """Make sure that these options of a format are positive integers."""
    for name in names:
        value = getattr(format, name)
        if isinstance(value, bool) or not isinstance(value, int):
            raise TypeError(f"{type(format).__name__}({name}=...) must be an integer, not {value!r}")
        if value < 1:
            raise ValueError(f"{type(format).__name__}({name}=...) must be at least 1, not {value}")

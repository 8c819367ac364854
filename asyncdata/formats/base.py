"""The contract between a file's bytes and its records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from asyncdata.core.errors import FormatError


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
        """Where `records` will read from to the end of the file, so that fetching can start early."""
        return cursor

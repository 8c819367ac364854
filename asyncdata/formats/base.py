"""The contract between a file's bytes and its records."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from asyncdata.errors import Fatal, FormatError, redact

_Index = TypeVar("_Index")
_Note = TypeVar("_Note")

Blanks: TypeAlias = Literal["anywhere", "at_end", "nowhere"]
"""Where a blank line may be passed over. A `Source` may say so as its `blanks`."""


class Source(Protocol):
    """One version of one file. Whoever provides it does the I/O; a format only asks."""

    @property
    def url(self) -> str: ...

    @property
    def size(self) -> int | None:
        """The number of bytes, where that is known before they are read."""

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """The bytes of a range, in non-empty pieces of any size."""


class RecordChunk(NamedTuple):
    """Some consecutive records, at least one, and the cursor after each."""

    items: list[Any]
    cursors: Sequence[int]
    starts: Sequence[Any] = ()
    """Rising offsets, or arrays of them. A record begins at the last one before its cursor."""

    def places(self) -> list[int]:
        """Where each record begins. Without `starts`, one less than its cursor: its number."""
        if not self.starts:
            return [int(cursor) - 1 for cursor in self.cursors]
        starts = np.hstack(self.starts)
        return list(starts[np.searchsorted(starts, self.cursors) - 1].tolist())


Parsed = Iterator[RecordChunk | FormatError]
"""What a format yields: records, and an error in the place of each damaged one."""


class Format(ABC):
    """Turns bytes into records. It is immutable, and `records` runs in a thread."""

    @abstractmethod
    def describe(self) -> str:
        """The name, and the options that cursors and records depend on. It goes into saved states."""

    @abstractmethod
    def records(self, source: Source, cursor: int = 0) -> Parsed:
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
    def head_bytes(self) -> int:
        """The most that it reads first of a file of known size, if that is not all from `first_byte` on."""
        return 0

    @property
    def tail_bytes(self) -> int:
        """How much of the file's end it reads first, if it begins there."""
        return 0

    @property
    def takes_turns(self) -> bool:
        """Whether it runs no user code, and does long work without the GIL, under `without_turn`."""
        return False

    @property
    def needs_own_thread(self) -> bool:
        """Whether it runs user code, which may be bound to its thread, or wait for anything."""
        return not is_built_in(self)

    @property
    def splittable(self) -> bool:
        """Whether a file can be entered at any byte, with `between`."""
        return False

    def between(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        """Like `records`, for the records whose first byte lies in `[start, stop)`.

        Ranges that partition a file give each record and each damage once. `cursor` came with an earlier
        record of the same range.
        """
        raise NotImplementedError(f"{self.describe()} files cannot be entered midway")

    def homes(self, source: Source) -> Callable[[int, int], int]:
        """From a record's cursor and place, the byte that a range must hold for `between` to give it."""
        raise NotImplementedError(f"{self.describe()} files do not tell which range has a record")

    def block_homes(self, source: Source) -> Callable[[int, int], int]:
        """The same for `block`."""
        return self.homes(source)

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        """The main range that `between` will ask for, before clipping to the file's size, if any.

        A few bytes at the head of the file may be asked for before it, and the end of a long record after.
        """
        return None

    @property
    def blocks(self) -> Literal["bytes", "members", "groups"] | None:
        """What a block of `read(shuffle=True)` consists of, or None if files are read whole.

        With "bytes", cursors are offsets and the block's own bytes are fetched for it. Otherwise the file has
        an index, and `block_ranges` tells. "groups" are runs of records that can only be fetched together.
        """
        return "bytes" if self.splittable else None

    def block(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        """Like `between`, by any rule that gives each record to one range, and fetches little beside it."""
        return self.between(source, start, stop, cursor)

    def block_needs_head(self, source: Source, start: int, stop: int) -> bool:
        """Whether `block` will ask for the file's first bytes too. No I/O."""
        return self.splittable and start > 0

    def block_ranges(
        self, source: Source, start: int, stop: int, cursor: int | None
    ) -> list[tuple[int, int]] | None:
        """The first ranges that `block` will ask for, or None until the file's index is `known`. No I/O."""
        return None

    def count_groups(self, source: Source) -> int:
        return 1


def can_enter(format: Format) -> bool:
    """Whether it has blocks, and those do not go round the `records` of a user's subclass."""
    kind = type(format)
    records, *entries = (
        each.__module__.startswith("asyncdata.") for each in (kind.records, kind.between, kind.block)
    )
    return format.blocks is not None and (records or not all(entries))


def learn(source: Source, name: str, make: Callable[[], _Note], weigh: Callable[[_Note], int]) -> _Note:
    """What `make` gives, which the blocks of a file share. `weigh` tells about how many bytes it holds."""
    shared = getattr(source, "learn", None)
    note: _Note = shared(name, make, weigh) if shared else make()
    return note


def known(source: Source, name: str) -> Any:
    """What `learn` would give at once, or else None."""
    return shared(name) if (shared := getattr(source, "known", None)) else None


def read_header(start: int, read: Callable[[], _Note]) -> _Note | None:
    """What all ranges of a file need first. None if it is damaged, which the range at byte 0 reports."""
    try:
        return read()
    except FormatError as error:
        if start and not isinstance(error, Fatal):
            return None
        raise


def owned_groups(count: int, size: int, start: int, stop: int) -> range:
    """A block's groups, if each stands for the middle of an equal stretch of the file."""
    first, end = ((2 * count * min(edge, size) + size - 1) // (2 * size) for edge in (start, stop))
    return range(first, end)


class IndexedFormat(Format, Generic[_Index]):
    """A format that reads its index first, and can then give any part of a file with `between`."""

    @abstractmethod
    def _index(self, source: Source) -> _Index:
        """What it takes to read any part of the file, or a `FormatError`."""

    @abstractmethod
    def _part(self, source: Source, index: _Index, start: int, stop: int, cursor: int | None) -> Parsed:
        """What `between` gives."""

    def between(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        try:
            index = self._index(source)
        except FormatError:
            if start:  # The range that begins the file reports it.
                return
            raise
        yield from self._part(source, index, start, stop, cursor)

    def first_byte(self, cursor: int) -> None:
        return None

    @property
    def splittable(self) -> bool:
        return True

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        return self.between(source, 0, sys.maxsize, cursor)


class ChunkBuilder:
    """The records that a parser has completed and not yet handed over. `chunked` is simpler, but slower."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.cursors: list[int] = []
        self.starts: list[Any] = []

    def flush(self) -> Iterator[RecordChunk]:
        if self.items:
            yield self._take()

    def _take(self) -> RecordChunk:
        records = RecordChunk(self.items, self.cursors, self.starts)
        self.items, self.cursors, self.starts = [], [], []
        return records


OneByOne = Iterator[tuple[Any, int] | tuple[Any, int, int] | FormatError | None]
"""Each record with its cursor and perhaps its start, or the error in its place.

None ends a chunk, as before a wait for bytes.
"""


def chunked(records: OneByOne) -> Parsed:
    """Gather records into chunks. Those before an error come first, whether it is yielded or raised."""
    ready = ChunkBuilder()
    try:
        for record in records:
            if isinstance(record, tuple):
                ready.items.append(record[0])
                ready.cursors.append(record[1])
                ready.starts += record[2:]
                continue
            yield from ready.flush()
            if record:
                yield record
    except Exception:
        yield from ready.flush()
        raise
    yield from ready.flush()


class Unreadable(FormatError, Fatal):
    """The file is not damaged, but is not the data or has two meanings. So `Skip` does not pass over it."""


def damage(source: Source, offset: int, problem: str, line: int | None = None) -> FormatError:
    """An error that names the file and the place."""
    place = f"byte {offset}" if line is None else f"line {line}, byte {offset}"
    if getattr(source, "decompressed", False):
        place += " after decompression"
    return FormatError(f"{redact(source.url)}, {place}: {problem}")


def unreadable(source: Source, problem: str) -> Unreadable:
    return Unreadable(f"{redact(source.url)}, byte 0: {problem}")


class BlankLines:
    """Refuses a blank line that would shift the records after it against those of another file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.allowed: Blanks = getattr(source, "blanks", "anywhere")
        self.error: FormatError | None = None
        """What to raise if another record comes."""

    def pass_over(self, offset: int, line: int | None) -> None:
        if self.allowed == "anywhere" or self.error:
            return
        problem = (
            "the line is blank and gives no record, so zip would pair the later ones wrongly. Read text with "
            "format=Lines(keep_blank=True) on every side and filter after zip, or remove the line. If it "
            "stands for no item, pass aligned=False to zip, which also loads the states that were saved "
            "without it."
        )
        self.error = damage(self._source, offset, problem, line)
        if self.allowed == "nowhere":
            raise self.error


def without_query(url: str) -> str:
    """Anywhere but on the web, "?" and "#" are ordinary characters of a name."""
    return re.split("[?#]", url)[0] if url.lower().startswith(("http://", "https://")) else url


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

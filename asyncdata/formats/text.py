"""What formats with one record per line share: finding lines, and entering a file midway."""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Ready, Records, Source, check_limits, damage, is_built_in
from asyncdata.formats.encoding import BARE_CR, BOM, UTF8, Encoding, Offsets, encoding_of, unreadable
from asyncdata.formats.feed import Feed, close_pieces

BLANK: Any = object()
"""Stands for a line that gives no record."""

_HEAD = 4  # bytes that tell the encoding
_WINDOW = 2 << 20
_STEP = 16 << 10  # how far to look at once for the end of one line
_OVERHANG = 64 << 10  # asked for beyond a range, in the hope that its last line ends there


@dataclass(frozen=True, kw_only=True)
class LineFormat(Format):
    """A format whose records are lines, which end at LF or CRLF."""

    name: ClassVar[str]
    max_record_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes")

    @abstractmethod
    def parse(self, line: str) -> Any:
        """The record of a line without its ending, or `BLANK`. A `ValueError` says what is wrong."""

    @abstractmethod
    def parse_many(self, data: memoryview, ends: Offsets) -> tuple[list[Any], Offsets] | None:
        """A shortcut for whole UTF-8 lines: their records and where those end, or None if in any doubt."""

    @property
    def splittable(self) -> bool:
        return True

    @property
    def takes_turns(self) -> bool:
        return is_built_in(self)

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        with closing(Feed(_pieces_to_the_end(source, cursor), cursor)) as feed:
            yield from self._read(source, feed, 0, sys.maxsize, cursor)

    def between(
        self, source: Source, start: int, stop: int, cursor: int | None = None
    ) -> Iterator[Records | FormatError]:
        if span := self.first_range(start, stop, cursor):
            with closing(Feed(_pieces_on_demand(source, *span), span[0])) as feed:
                yield from self._read(source, feed, start, stop, cursor or 0)

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        if (cursor or start) >= stop:
            return None
        # Whether a line begins at `start` shows in the character before it, which may take two bytes.
        return cursor or max(0, start - 2), stop + _OVERHANG

    def _read(
        self, source: Source, feed: Feed, start: int, stop: int, cursor: int
    ) -> Iterator[Records | FormatError]:
        from_top = not start and not cursor
        head = _head(source) if feed.offset else bytes(feed.peek(_HEAD, at_least=_HEAD))
        if problem := unreadable(head, self.name):
            if from_top:  # this damage lies at byte 0, so other ranges keep quiet
                raise damage(source, 0, problem)
            return
        encoding = encoding_of(head)
        if from_top:
            feed.skip_to(len(encoding.bom))
            stop = max(stop, feed.offset + 1)  # the mark counts as part of the first line
        elif not cursor:
            width = encoding.unit.itemsize
            feed.skip_to(start + -start % width - width)
            for _ in _rest_of_line(feed, encoding):
                if feed.offset >= stop:
                    return
        yield from LineReader(self, source, feed, encoding, 1 if from_top else None).read(stop)


class LineReader:
    """Reads on from the beginning of a line."""

    def __init__(
        self, format: LineFormat, source: Source, feed: Feed, encoding: Encoding, line: int | None
    ) -> None:
        self._format = format
        self._source = source
        self._feed = feed
        self._encoding = encoding
        self._line = line  # the number of the next line, where known
        self._ready = Ready()

    def read(self, stop: int) -> Iterator[Records | FormatError]:
        """The lines that begin before `stop`. Only the first line of each round may wait for pieces."""
        while self._feed.offset < stop and self._feed.peek(1):
            yield from self._next_line()
            if self._feed.offset < stop:
                yield from self._lines_at_hand(stop)
            yield from self._ready.flush()

    def _next_line(self) -> Iterator[Records | FormatError]:
        offset = self._feed.offset
        parts = []
        rest = _rest_of_line(self._feed, self._encoding)
        for part in rest:
            parts.append(part)
            if self._feed.offset - offset > self._format.max_record_bytes:
                parts.clear()
                yield self._too_long(offset)  # at once, for the line may never end
                for _ in rest:
                    pass
                self._count(1)
                return
        data = b"".join(parts)
        parts.clear()
        yield from self._parse(data, offset)

    def _lines_at_hand(self, stop: int) -> Iterator[Records | FormatError]:
        base = self._feed.offset
        view = self._feed.at_hand(_WINDOW)
        ends = self._encoding.line_ends(view)
        ends = ends[: ends.searchsorted(stop - base) + 1]
        if not len(ends):
            return
        view = view[: int(ends[-1])]
        self._feed.skip_to(base + len(view))

        limit = self._format.max_record_bytes
        within_limit = len(view) <= limit or np.diff(ends, prepend=0).max() <= limit
        if (
            within_limit
            and self._encoding.name == UTF8.name
            and (many := self._format.parse_many(view, ends))
        ):
            self._ready.items += many[0]
            self._ready.cursors += (many[1] + base).tolist()
            self._count(len(ends))
            return
        start = 0
        for end in ends.tolist():
            yield from self._parse(view[start:end], base + start)
            start = end

    def _parse(self, data: bytes | memoryview, offset: int) -> Iterator[Records | FormatError]:
        record = self._record(data, offset)
        self._count(1)
        if isinstance(record, FormatError):
            yield from self._ready.flush()
            yield record
        elif record is not BLANK:
            self._ready.items.append(record)
            self._ready.cursors.append(offset + len(data))

    def _record(self, data: bytes | memoryview, offset: int) -> Any:
        """One line's record, `BLANK`, or the error that takes its place."""
        if len(data) > self._format.max_record_bytes:
            return self._too_long(offset)
        try:
            text = str(data, self._encoding.name)
        except UnicodeDecodeError as error:
            problem = f"the line is {self._encoding.complaint(error, offset)}"
            return damage(self._source, offset, problem, self._line)
        text = text.removeprefix(BOM)
        ended = text.endswith("\n")
        if self._line == 1 and not ended and "\r" in text:
            return damage(self._source, offset, BARE_CR, self._line)
        try:
            return self._format.parse(text[:-1].removesuffix("\r") if ended else text)
        except ValueError as error:
            hint = "" if ended else " The file ends within this line, so it may be cut short."
            return damage(self._source, offset, f"{error}{hint}", self._line)

    def _too_long(self, offset: int) -> FormatError:
        limit = f"{type(self._format).__name__}(max_record_bytes={self._format.max_record_bytes})"
        return damage(self._source, offset, f"the line is longer than {limit}.", self._line)

    def _count(self, lines: int) -> None:
        if self._line is not None:
            self._line += lines


def _rest_of_line(feed: Feed, encoding: Encoding) -> Iterator[memoryview]:
    """Move past the next LF, or to the end of the file, yielding the bytes on the way."""
    width = encoding.unit.itemsize
    while view := feed.peek(_STEP, at_least=width):
        ends = encoding.line_ends(view)
        if len(ends):
            yield from feed.parts(int(ends[0]))
            return
        yield from feed.parts(max(width, len(view) - len(view) % width))


def _head(source: Source) -> bytes:
    with closing(Feed(source.pieces(0, _clip(source, _HEAD)))) as feed:
        return feed.take(_HEAD)


def _pieces_to_the_end(source: Source, start: int) -> Iterator[memoryview]:
    """Put off asking for the range until it is read, which is after the head of the file."""
    yield from source.pieces(start)


def _pieces_on_demand(source: Source, start: int, stop: int) -> Iterator[memoryview]:
    """The bytes of a range and then, for as long as they are wanted, of ever longer ranges after it."""
    step = _OVERHANG
    while start < (stop := _clip(source, stop)):
        pieces = source.pieces(start, stop)
        try:
            for piece in pieces:
                start += len(piece)
                yield piece
        finally:
            close_pieces(pieces)
        if start < stop:
            return
        step *= 2
        stop += step


def _clip(source: Source, offset: int) -> int:
    return offset if source.size is None else min(offset, source.size)

"""Plain lines, and what the text formats share: encodings, finding lines, and entering a file midway."""

import codecs
import gc
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError
from asyncdata.formats.base import (
    BlankLines,
    ChunkBuilder,
    Format,
    Parsed,
    Source,
    check_limits,
    damage,
    is_built_in,
)
from asyncdata.formats.compression import MAGIC_BYTES, ZIP_MAGIC, hidden_compression
from asyncdata.formats.streams import ByteStream, close_pieces
from asyncdata.runtime.loop import beside_callers_loop

Offsets = NDArray[np.intp]

BOM = "\ufeff"
"""Dropped from the start of any line, where joining files leaves it."""

BARE_CR = "the file holds a bare CR and no LF. Convert its line endings to LF or CRLF."
LF, CR = b"\n\r"
_WIDE_WITHOUT_BOM = re.compile(rb"[^\0]\0[^\0]\0|\0[^\0]\0[^\0]")


BLANK: Any = object()
"""Stands for a line that gives no record."""

MOST_MEMORY = 256 << 20
"""What a record may take once it is parsed, unless `max_record_bytes` is more."""

LIGHT = MOST_MEMORY >> 7
"""No record of fewer bytes can take that much, so it is not weighed."""

_HEAD = 4  # bytes that tell the encoding
_WINDOW = 2 << 20
_STEP = 16 << 10  # how far to look at once for the end of one line
_OVERHANG = 64 << 10  # asked for beyond a range, in the hope that its last line ends there


class Encoding(NamedTuple):
    """Cursors are byte offsets, so lines are found among the code units, and only then decoded.

    The `utf-8-sig` and `utf-16` codecs cannot begin midway through a file, so we look up its mark.
    """

    name: str
    bom: bytes
    unit: np.dtype[Any]

    def units(self, view: bytes | bytearray | memoryview) -> NDArray[Any]:
        """The whole code units."""
        return np.frombuffer(view, self.unit, len(view) // self.unit.itemsize)

    def line_ends(self, view: bytes | memoryview) -> Offsets:
        """The offset after each LF."""
        ends: Offsets = ((self.units(view) == LF).nonzero()[0] + 1) * self.unit.itemsize
        return ends

    def text_bytes(self, data: bytes | bytearray | memoryview) -> int:
        """The size of the `str`, in which every character is as wide as the widest."""
        units = self.units(data)
        top = int(units.max(initial=0))
        if self.unit.itemsize == 2:
            return len(units) * (4 if top >= 0xD800 else 2 if top > 0xFF else 1)
        if top < 0x80:
            return len(units)
        windows = (units[at : at + _WINDOW] for at in range(0, len(units), _WINDOW))
        characters = sum(int(np.count_nonzero(window >> 6 != 2)) for window in windows)
        return characters * (4 if top >= 0xF0 else 2 if top >= 0xC4 else 1)

    def complaint(self, error: UnicodeDecodeError, offset: int) -> str:
        """What is wrong with text that begins at `offset`."""
        return (
            f"not valid {self.name} ({error.reason} at byte {offset + error.start})."
            " If the file has another encoding, convert it to UTF-8."
        )


UTF8 = Encoding("UTF-8", b"", np.dtype("u1"))
ENCODINGS = (
    UTF8._replace(bom=codecs.BOM_UTF8),
    Encoding("UTF-16-LE", codecs.BOM_UTF16_LE, np.dtype("<u2")),
    Encoding("UTF-16-BE", codecs.BOM_UTF16_BE, np.dtype(">u2")),
    UTF8,
)


def _encoding_of(source: Source, head: bytes, format: str) -> Encoding:
    """UTF-8, unless a byte order mark says UTF-16. What would be misread as one of those is refused."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        raise damage(source, 0, "the text is UTF-32. Convert it to UTF-8.")
    if _WIDE_WITHOUT_BOM.match(head):
        raise damage(source, 0, "the text looks like UTF-16 without a byte order mark. Convert it to UTF-8.")
    if problem := hidden_compression(head, format):
        raise damage(source, 0, problem)
    if head.startswith(ZIP_MAGIC):
        problem = f"this is a zip archive. If it holds such text, pass format='{format}.zip'."
        raise damage(source, 0, f"{problem} Save a spreadsheet as CSV.")
    return next(encoding for encoding in ENCODINGS if head.startswith(encoding.bom))


class TextHead(NamedTuple):
    """The first bytes of a file. They are the same wherever reading resumes."""

    data: bytes
    encoding: Encoding
    whole: bool  # nothing follows them
    error: FormatError | None  # what kept them from being more


@contextmanager
def open_text(source: Source, cursor: int, size: int, format: str) -> Iterator[tuple[TextHead, ByteStream]]:
    """Up to `size` bytes of the head, and a stream that stands at `cursor`."""
    size = max(size, MAGIC_BYTES)
    one_pass = not cursor or getattr(source, "decompressed", False)
    stop = None if one_pass else size + 1 if source.size is None else min(size + 1, source.size)
    with closing(ByteStream(source.pieces(0, stop))) as first:
        held, error = bytearray(), None
        try:
            for part in first.parts(size + 1):
                held += part
        except FormatError as failure:  # the records before it are still due
            error = failure
        data = bytes(held)
        head = TextHead(
            data[:size], _encoding_of(source, data, format), len(data) <= size and not error, error
        )
        if one_pass:
            stream = ByteStream(_raising(error)) if error else first
            stream.offset = len(data)
            stream.put_back(data)
            stream.skip_to(cursor)
            yield head, stream
            return
    with closing(ByteStream(source.pieces(cursor), cursor)) as stream:
        yield head, stream


def _raising(error: FormatError) -> Iterator[memoryview]:
    yield from ()
    raise error


@dataclass(frozen=True, kw_only=True)
class LineFormat(Format):
    """A format whose records are lines, which end at LF or CRLF."""

    name: ClassVar[str]
    max_record_bytes: int = MOST_MEMORY

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes")

    @abstractmethod
    def parse(self, line: str) -> Any:
        """The record of a line without its ending, or `BLANK`. A `ValueError` says what is wrong."""

    @abstractmethod
    def parse_many(self, data: memoryview, ends: Offsets) -> tuple[list[Any], Offsets] | None:
        """A shortcut for whole UTF-8 lines: their records and where those end, or None if in any doubt."""

    def outweighs(self, data: bytes | bytearray, encoding: Encoding, limit: int) -> bool:
        """Whether a record that begins with `data` would take more than `limit` bytes of memory."""
        return encoding.text_bytes(data) > limit

    def excess(self, data: bytes | bytearray, encoding: Encoding) -> str | None:
        """What to say of a record that begins with `data`, if it would take too much memory."""
        limit = max(self.max_record_bytes, MOST_MEMORY)
        if len(data) < LIGHT or not self.outweighs(data, encoding, limit):
            return None
        return f"would take more memory once parsed than {type(self).__name__}(max_record_bytes={limit})."

    @property
    def splittable(self) -> bool:
        return True

    @property
    def takes_turns(self) -> bool:
        return is_built_in(self)

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        with closing(ByteStream(_pieces_to_the_end(source, cursor), cursor)) as stream:
            yield from self._read(source, stream, 0, sys.maxsize, cursor)

    def between(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        if span := self.first_range(start, stop, cursor):
            with closing(ByteStream(_pieces_on_demand(source, *span), span[0])) as stream:
                yield from self._read(source, stream, start, stop, cursor or 0)

    def homes(self, source: Source) -> Callable[[int, int], int]:
        top = len(_encoding_of(source, _head(source), self.name).bom)  # It is part of the first line.
        return lambda cursor, place: place if place > top else 0

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        if (cursor or start) >= stop:
            return None
        # Whether a line begins at `start` shows in the character before it, which may take two bytes.
        return cursor or max(0, start - 2), stop + _OVERHANG

    def _read(self, source: Source, stream: ByteStream, start: int, stop: int, cursor: int) -> Parsed:
        from_top = not start and not cursor
        head = _head(source) if stream.offset else bytes(stream.peek(_HEAD, at_least=_HEAD))
        try:
            encoding = _encoding_of(source, head, self.name)
        except FormatError:
            if from_top:  # this damage lies at byte 0, so other ranges keep quiet
                raise
            return
        if from_top:
            stream.skip_to(len(encoding.bom))
            stop = max(stop, stream.offset + 1)  # the mark counts as part of the first line
        elif not cursor:
            width = encoding.unit.itemsize
            stream.skip_to(start + -start % width - width)
            for _ in rest_of_line(stream, encoding):
                if stream.offset >= stop:
                    return
        yield from LineReader(self, source, stream, encoding, 1 if from_top else None).read(stop)


@dataclass(frozen=True, kw_only=True)
class Lines(LineFormat):
    """Each line as a `str`, without its LF or CRLF.

    Args:
        keep_blank: Also give the lines that are empty or only white space.
        html: Accept a file that begins like an HTML page, which is otherwise taken for a failed download.
        max_record_bytes: The longest line, with its ending. Beyond the default, also the memory it may take.
    """

    name = "lines"
    keep_blank: bool = False
    html: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.keep_blank, bool):
            raise TypeError(f"Lines(keep_blank=...) must be True or False, not {self.keep_blank!r}")

    def describe(self) -> str:
        return "lines(keep_blank=True)" if self.keep_blank else "lines"

    def parse(self, line: str) -> Any:
        return line if self.keep_blank or line.strip() else BLANK

    def parse_many(self, data: memoryview, ends: Offsets) -> tuple[list[Any], Offsets] | None:
        try:
            text = str(data, "utf-8")
        except UnicodeDecodeError:
            return None
        if BOM in text:
            text = text.removeprefix(BOM).replace("\n" + BOM, "\n")
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        del lines[-1]
        if self.keep_blank:
            return lines, ends
        kept = bytes(map(bool, map(str.strip, lines)))
        return list(compress(lines, kept)), ends[np.frombuffer(kept, np.bool_)]


class LineReader:
    """Reads on from the beginning of a line."""

    def __init__(
        self, format: LineFormat, source: Source, stream: ByteStream, encoding: Encoding, line: int | None
    ) -> None:
        self._format = format
        self._source = source
        self._stream = stream
        self._encoding = encoding
        self._line = line  # the number of the next line, where known
        self._is_brief = beside_callers_loop.get()
        self._window = _STEP if self._is_brief else _WINDOW
        self._ready = ChunkBuilder()
        self._blanks = BlankLines(source)

    def read(self, stop: int) -> Parsed:
        """The lines that begin before `stop`. Only the first line of each round may wait for pieces."""
        while self._stream.offset < stop and self._stream.peek(1):
            yield from self._next_line()
            if self._stream.offset < stop:
                yield from self._lines_at_hand(stop)
            yield from self._ready.flush()

    def _next_line(self) -> Parsed:
        offset = self._stream.offset
        data, weigh_at, error = bytearray(), LIGHT, None
        rest = rest_of_line(self._stream, self._encoding)
        for part in rest:
            data += part
            if len(data) > self._format.max_record_bytes:
                error = self._too_long(offset)
            elif len(data) >= weigh_at:
                error, weigh_at = self._too_heavy(data, offset), 2 * weigh_at
            if error:
                break
        if error := error or self._too_heavy(data, offset):
            data.clear()
            yield error  # at once, for the line may never end
            for _ in rest:
                pass
            self._count(1)
        else:
            yield from self._parse(memoryview(data), offset)

    def _lines_at_hand(self, stop: int) -> Parsed:
        base = self._stream.offset
        view, ends = lines_at_hand(self._stream, self._encoding, stop, self._window)
        if not len(ends):
            self._window = min(_WINDOW, 2 * self._window)
            return
        limit = self._format.max_record_bytes
        within_limit = len(view) <= limit or np.diff(ends, prepend=0).max() <= limit
        if (
            within_limit
            and self._encoding.name == UTF8.name
            and (many := self._format.parse_many(view, ends))
            and (self._blanks.allowed == "anywhere" or (len(many[0]) == len(ends) and not self._blanks.error))
        ):
            self._ready.items += many[0]
            self._ready.cursors += (many[1] + base).tolist()
            self._ready.starts += base, ends + base
            self._count(len(ends))
            if self._is_brief and many[0]:
                self._window = min(_WINDOW, len(view) // len(ends) * _brief_count(many[0][0]))
            return
        start = 0
        for end in ends.tolist():
            yield from self._parse(view[start:end], base + start)
            start = end

    def _parse(self, data: bytes | memoryview, offset: int) -> Parsed:
        record, line = self._record(data, offset), self._line
        self._count(1)
        if isinstance(record, FormatError):
            yield from self._ready.flush()
            yield record
        elif record is BLANK:
            if self._blanks.allowed != "anywhere":
                yield from self._ready.flush()
                self._blanks.pass_over(offset, line)
        elif self._blanks.error:
            raise self._blanks.error
        else:
            self._ready.items.append(record)
            self._ready.cursors.append(offset + len(data))
            self._ready.starts.append(offset)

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
            text = text[:-1].removesuffix("\r") if ended else text
            return self._format.parse(text)
        except ValueError as error:
            hint = "" if ended else " The file ends within this line, so it may be cut short."
            return damage(self._source, offset, f"{error}{hint}", self._line)

    def _too_long(self, offset: int) -> FormatError:
        limit = f"{type(self._format).__name__}(max_record_bytes={self._format.max_record_bytes})"
        return damage(self._source, offset, f"the line is longer than {limit}.", self._line)

    def _too_heavy(self, data: bytearray, offset: int) -> FormatError | None:
        excess = self._format.excess(data, self._encoding)
        return damage(self._source, offset, f"the line {excess}", self._line) if excess else None

    def _count(self, lines: int) -> None:
        if self._line is not None:
            self._line += lines


def rest_of_line(stream: ByteStream, encoding: Encoding) -> Iterator[memoryview]:
    """Move past the next LF, or to the end of the file, yielding the bytes on the way."""
    width = encoding.unit.itemsize
    while view := stream.peek(_STEP, at_least=width):
        ends = encoding.line_ends(view)
        if len(ends):
            yield from stream.parts(int(ends[0]))
            return
        yield from stream.parts(max(width, len(view) - len(view) % width))


def _brief_count(record: Any) -> int:
    """How many such records to parse at once beside an event loop, which must wait for the GIL meanwhile.

    The collector runs when some hundred more containers have been made than freed, and its full runs take
    longest of all. They are rare if records that it tracks are made about as evenly as they are freed.
    """
    return 128 if gc.is_tracked(record) else 1024


def lines_at_hand(
    stream: ByteStream, encoding: Encoding, stop: int, window: int = _WINDOW
) -> tuple[memoryview, Offsets]:
    """Move past some whole lines that begin before `stop`, without waiting. Gives them, and their ends."""
    view = stream.at_hand(window)
    ends = encoding.line_ends(view)
    ends = ends[: ends.searchsorted(stop - stream.offset) + 1]
    view = view[: int(ends[-1]) if len(ends) else 0]
    stream.skip_to(stream.offset + len(view))
    return view, ends


def _head(source: Source) -> bytes:
    with closing(ByteStream(source.pieces(0, _clip(source, _HEAD)))) as stream:
        return stream.take(_HEAD)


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

"""How each format gives a record by its number.

A file's index holds its *borders*, the offsets or cursors between its records, unless the file's own layout
tells them, and *notes*: what the format learns at the file's head or end. With those, a record is the
parse of one range.
"""

import json
import sys
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np

from asyncdata.errors import FormatError, redact
from asyncdata.formats.arrow import Arrow, IpcMessage, rows_of
from asyncdata.formats.base import Format, Parsed, RecordChunk, Source, chunked, is_built_in
from asyncdata.formats.compression import Compressed
from asyncdata.formats.csv import Columns, Csv, Table, find_table
from asyncdata.formats.csv_rows import Dialect, Row, split_rows
from asyncdata.formats.custom import Parser
from asyncdata.formats.json import HEAD, Json, ValueReader, find_opening
from asyncdata.formats.mds import Columns as MdsColumns
from asyncdata.formats.mds import Mds, wrong_end
from asyncdata.formats.megatron import Megatron, cut_documents
from asyncdata.formats.npy import ArrayFormat
from asyncdata.formats.parquet import Parquet
from asyncdata.formats.streams import ByteStream, RandomAccess
from asyncdata.formats.tar import Tar
from asyncdata.formats.tar_members import BLOCK
from asyncdata.formats.text import ENCODINGS, LineFormat, LineReader, open_text
from asyncdata.formats.tfrecord import TFRecord
from asyncdata.formats.tokens import Tokens
from asyncdata.formats.zip import TAIL_BYTES, Zip, ZipDirectory
from asyncdata.formats.zipped import Zipped
from asyncdata.runtime.functions import finishing

AddBorders = Callable[[Sequence[int]], None]

_END_MARKER = bytes(2 * BLOCK)


class NotAtHand(Exception):
    """A format has asked for bytes that would take a request."""


class HeldSource:
    """A file of which the bytes from `start` on are in memory. `rest` gives any others."""

    def __init__(
        self, url: str, size: int, start: int = 0, data: bytes | memoryview = b"", rest: Source | None = None
    ) -> None:
        self.url, self.size = url, size
        self._start, self._data, self._rest = start, memoryview(data), rest

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        stop = self.size if stop is None else min(stop, self.size)
        if start >= self._start and (held := self._data[start - self._start : max(0, stop - self._start)]):
            yield held
            start += len(held)
        if start < stop:
            if self._rest is None:
                raise NotAtHand
            yield from self._rest.pieces(start, stop)


def sound(parsed: Parsed) -> Generator[RecordChunk, None, None]:
    """The records, up to the first damage, which is raised."""
    with finishing(parsed):
        for found in parsed:
            if isinstance(found, FormatError):
                raise found
            yield found


class RecordAccess:
    """The way into one file, made from its index's notes. This one resumes at a cursor, as all can."""

    by_offset: ClassVar[bool] = False
    """Whether borders are offsets in the file."""
    is_quick = True
    """Whether few bytes take little time to parse."""
    needs_neighbours = False
    """Whether borders are unproven, so that a lookup must also parse the record on either side."""

    def __init__(self, format: Any, source: HeldSource, notes: bytes) -> None:
        self._format = format

    @classmethod
    def scan(cls, format: Any, source: Source, add: AddBorders) -> tuple[int, bytes]:
        """Pass the borders to `add`, if they are needed, and give the number of records and the notes."""
        return _add_borders(format.records(source), add, None if cls.by_offset else 0), b""

    def span(self, number: int, before: int, after: int) -> tuple[int, int] | None:
        """The bytes of the record between two borders, or None if it takes `onward` to reach it."""
        return (before, after) if self.by_offset else None

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        """The records between some borders, from their spans' bytes."""
        raise NotImplementedError

    def onward(self, source: Source, number: int, before: int) -> Parsed:
        """The records from one on, at least to the end of its block."""
        parsed: Parsed = self._format.records(source, before)
        return parsed

    def place(self, number: int, before: int, after: int) -> int:
        """As `RecordChunk.places` gives it."""
        return before if self.by_offset else after - 1

    def block(self, number: int) -> int:
        """Reading on to a record of the same block is cheaper than beginning anew."""
        return 0


def _add_borders(parsed: Parsed, add: AddBorders, first: int | None = None) -> int:
    """They are `first` and the cursors. Without it, they are the records' starts and the last one's end."""
    count = end = 0
    if first is not None:
        add([first])
    for found in sound(parsed):
        add(found.places() if first is None else found.cursors)
        count, end = count + len(found.items), found.cursors[-1]
        del found
    if first is None:
        add([end])
    return count


def _stream(start: int, *parts: bytes | memoryview) -> ByteStream:
    return ByteStream(map(memoryview, filter(None, parts)), start)


def _notes(*values: Any) -> bytes:
    return json.dumps(values).encode()


class TarAccess(RecordAccess):
    """The notes say where links lead, unless another tool's index stood in for the scan."""

    by_offset = True

    def __init__(self, format: Tar, source: HeldSource, notes: bytes) -> None:
        # A range may end in an archive's own marker and padding, to which `parse` adds a marker.
        self._format = replace(format, max_padding_bytes=sys.maxsize)
        self._links = {link: (start, size) for link, start, size in json.loads(notes)} if notes else None
        self.needs_neighbours = not notes

    @classmethod
    def scan(cls, format: Tar, source: Source, add: AddBorders) -> tuple[int, bytes]:
        links = format.links(source)
        count = _add_borders(format.read(source, ByteStream(links.pieces(0)), links), add)
        return count, _notes(*links.places())

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        links = self._format.links(source, self._links)
        parsed: Parsed = self._format.read(source, _stream(start, data, _END_MARKER), links)
        return parsed


class _TFRecordAccess(RecordAccess):
    by_offset = True

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        return self.onward(HeldSource(source.url, start + len(data), start, data), 0, start)


class _TextAccess(RecordAccess):
    """Lines, and JSON values over many lines. The notes are the encoding and the JSON's opening bracket."""

    by_offset = True

    def __init__(self, format: LineFormat, source: HeldSource, notes: bytes) -> None:
        encoding, self._opening = json.loads(notes)
        self._format, self._encoding = format, ENCODINGS[encoding]

    @classmethod
    def scan(cls, format: LineFormat, source: Source, add: AddBorders) -> tuple[int, bytes]:
        with open_text(source, 0, HEAD, format.name) as (head, _):
            start, opening = find_opening(source, head) if isinstance(format, Json) else (0, None)
        count = _add_borders(format.records(source), add, start if opening else None)
        return count, _notes(ENCODINGS.index(head.encoding), opening)

    def place(self, number: int, before: int, after: int) -> int:
        return before + (self._encoding.unit.itemsize if self._opening == "[" else 0)

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        encoding, array = self._encoding, self._opening == "["
        if not self._opening:
            return LineReader(self._format, source, _stream(start, data), encoding, None).read(sys.maxsize)
        skipped = encoding.unit.itemsize * array  # An element's border is the bracket or comma before it.
        stream = _stream(start + skipped, data[skipped:], ("]" * array).encode(encoding.name))
        return chunked(ValueReader(self._format, source, stream, encoding, array, resumed=False).read())


class _CsvAccess(RecordAccess):
    """The notes are the encoding, the dialect, and the first rows, which decide the columns."""

    by_offset = True

    def __init__(self, format: Csv, source: HeldSource, notes: bytes) -> None:
        encoding, dialect, rows = json.loads(notes)
        self._format, self._encoding, self._dialect = format, ENCODINGS[encoding], Dialect(*dialect)
        self._columns = Columns(format, source, Table(self._dialect, [Row(*row) for row in rows], None))

    @classmethod
    def scan(cls, format: Csv, source: Source, add: AddBorders) -> tuple[int, bytes]:
        with open_text(source, 0, format.max_header_bytes, format.name) as (head, stream):
            if (table := find_table(format, source, head)) is None:
                return 0, b""
            count = _add_borders(format.read(source, head, stream, table, numbered=True), add)
        return count, _notes(ENCODINGS.index(head.encoding), table.dialect, table.rows)

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        limit = self._format.max_record_bytes
        rows = split_rows(_stream(start, data), self._encoding, self._dialect, limit, 1)
        return chunked(self._columns.records(rows, numbered=False))


class _ArrayAccess(RecordAccess):
    """Rows are of one size, so there are no borders. The notes are the file's header."""

    def __init__(self, format: ArrayFormat, source: HeldSource, notes: bytes) -> None:
        self._format = format
        self._header, self._stride = format.open(source, _stream(0, notes))
        self._start, self._end = len(notes), source.size
        self._size = self._stride + format.shared_bytes(self._header)

    @classmethod
    def scan(cls, format: ArrayFormat, source: Source, add: AddBorders) -> tuple[int, bytes]:
        with closing(ByteStream(source.pieces())) as stream:
            header, stride = format.open(source, stream)
        size, start = source.size or 0, header.start if header else 0
        format.check_size(source, header, size)
        count, rest = divmod(max(0, size - start - format.shared_bytes(header)), stride)
        has_tail = rest > 0 and isinstance(format, Tokens) and format.tail == "keep"
        return count + has_tail, b"".join(source.pieces(0, start))

    def span(self, number: int, before: int, after: int) -> tuple[int, int] | None:
        start = self._start + number * self._stride
        return (
            None if self._header and self._header.by_column else (start, min(start + self._size, self._end))
        )

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        parsed: Parsed = self._format.cut(source, self._header, start, data)
        return parsed

    def place(self, number: int, before: int, after: int) -> int:
        return self._start + number * self._stride

    def onward(self, source: Source, number: int, before: int) -> Parsed:
        return super().onward(source, number, self._start + number * self._stride)


class _MegatronWindowAccess(_ArrayAccess):
    """The notes are the type, and on the next line an array's."""

    def __init__(self, format: Megatron, source: HeldSource, notes: bytes) -> None:
        dtype, _, header = notes.partition(b"\n")
        super().__init__(replace(format.tokens, dtype=dtype.decode() or None), source, header)

    @classmethod
    def scan(cls, format: Any, source: Source, add: AddBorders) -> tuple[int, bytes]:
        count, header = super().scan(tokens := format.typed(source), source, add)
        return count, ("" if tokens.dtype is None else tokens.dtype.str).encode() + b"\n" + header


class _MegatronDocumentAccess(RecordAccess):
    """The borders come from the `.idx` alone. The notes are the type."""

    by_offset = True

    def __init__(self, format: Megatron, source: HeldSource, notes: bytes) -> None:
        self._dtype = np.dtype(notes.decode())

    @classmethod
    def scan(cls, format: Megatron, source: Source, add: AddBorders) -> tuple[int, bytes]:
        count = 0
        add([0])
        for borders in format.documents(source).borders(0, source.size or 0):
            longest = int(np.diff(borders).argmax())
            if error := format.too_large(source, *borders[longest : longest + 2].tolist()):
                raise error
            add(borders[1:].tolist())
            count += len(borders) - 1
        return count, format.typed(source).dtype.str.encode()

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        return cut_documents(source, self._dtype, list(borders), data)


class _MdsAccess(RecordAccess):
    """The borders are the shard's own offsets, and the notes its settings.

    No scan has seen the samples. So it is not `by_offset`, which would blame the index for their damage.
    """

    def __init__(self, format: Mds, source: HeldSource, notes: bytes) -> None:
        self._columns = MdsColumns(source, json.loads(notes))

    @classmethod
    def scan(cls, format: Mds, source: Source, add: AddBorders) -> tuple[int, bytes]:
        header = format.header(source)
        borders: Any = header.offsets(source, 0, header.count)
        if borders[-1] != source.size:
            raise wrong_end(source, borders, source.size or 0)
        if header.count:
            longest = int(np.diff(borders).argmax())
            if error := format.too_large(source, longest, *borders[longest : longest + 2].tolist()):
                raise error
        add(borders)
        return header.count, header.settings

    def span(self, number: int, before: int, after: int) -> tuple[int, int]:
        return before, after

    def place(self, number: int, before: int, after: int) -> int:
        return before

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        return self._columns.cut(source, list(borders), data, None)


class _ZipAccess(RecordAccess):
    """Borders count members. The notes are the end of the file, from the directory on."""

    is_quick = False  # A member may inflate to any size.

    def __init__(self, format: Zip, source: HeldSource, notes: bytes) -> None:
        self._format = format
        # What lies before the directory is asked for with it, and never looked at.
        tail = notes.rjust(min(TAIL_BYTES, source.size), b"\0")
        self._directory = self._open(
            format, HeldSource(source.url, source.size, source.size - len(tail), tail)
        )

    @classmethod
    def scan(cls, format: Zip, source: Source, add: AddBorders) -> tuple[int, bytes]:
        directory = cls._open(format, source)
        everything = range(len(directory))
        if format.group and format.strict:
            format.check_neighbours(source, directory)
        if stray := next(format.strays(source, directory, everything), None):
            raise stray
        samples = groupby(format.members(directory, everything), itemgetter(2 if format.group else 0))
        if not (ends := [max(member[0] for member in members) + 1 for _, members in samples]):
            return super().scan(format, source, add)  # It says why there are none.
        add([0, *ends])
        return len(ends), b"".join(source.pieces(int(directory.offsets[-1])))

    def span(self, number: int, before: int, after: int) -> tuple[int, int]:
        return int(self._directory.offsets[before]), int(self._directory.offsets[after])

    def place(self, number: int, before: int, after: int) -> int:
        return min(int(member[0]) for member in self._format.members(self._directory, range(before, after)))

    def parse(self, source: Source, borders: Sequence[int], start: int, data: bytes | memoryview) -> Parsed:
        members = range(borders[0], borders[-1])
        return chunked(self._format.read(source, _stream(start, data), self._directory, members))

    @staticmethod
    def _open(format: Zip, source: Source) -> ZipDirectory:
        file = RandomAccess(source, format.max_held_bytes, "max_held_bytes")
        return ZipDirectory(source, file, format.max_directory_bytes)


class _ParquetAccess(RecordAccess):
    """The notes are where each row group ends. The footer is read again for each block."""

    def __init__(self, format: Parquet, source: HeldSource, notes: bytes) -> None:
        self._format, self._ends = format, json.loads(notes)

    @classmethod
    def scan(cls, format: Parquet, source: Source, add: AddBorders) -> tuple[int, bytes]:
        ends = format.group_ends(source)
        return max(ends, default=0), _notes(*ends)

    def onward(self, source: Source, number: int, before: int) -> Parsed:
        return super().onward(source, number, number)

    def block(self, number: int) -> int:
        return bisect_right(self._ends, number)


class _ArrowAccess(RecordAccess):
    """The notes are the schema, and for each later message its range, its first row and its count of rows."""

    def __init__(self, format: Arrow, source: HeldSource, notes: bytes) -> None:
        schema, *self._messages = json.loads(notes)
        self._format, self._schema = format, IpcMessage(0, bytes.fromhex(schema), b"")
        self._ends = [first + (rows or 0) for _, _, first, rows in self._messages]

    @classmethod
    def scan(cls, format: Arrow, source: Source, add: AddBorders) -> tuple[int, bytes]:
        notes: list[Any] = []
        count = 0

        def noted() -> Generator[IpcMessage, None, None]:
            nonlocal count
            with closing(format.messages(source)) as messages:
                for message in messages:
                    rows, size = rows_of(message), 8 + len(message.metadata) + len(message.body)
                    place = message.offset, message.offset + size, count, rows
                    notes.append(place if notes else message.metadata.hex())
                    count += rows or 0
                    yield message

        for _ in sound(format.read(source, noted(), 0, sys.maxsize)):  # It checks all, and makes no rows.
            pass
        return count, _notes(*notes)

    def onward(self, source: Source, number: int, before: int) -> Parsed:
        *earlier, batch = self._messages[: self.block(number) + 1]
        dictionaries = [message for message in earlier if message[3] is None]

        def needed() -> Generator[IpcMessage, None, None]:
            yield self._schema
            for start, stop, _, _ in [*dictionaries, batch]:
                if message := self._format.message(source, ByteStream(source.pieces(start, stop), start)):
                    yield message

        parsed: Parsed = self._format.read(source, needed(), batch[2], number)
        return parsed

    def block(self, number: int) -> int:
        return bisect_right(self._ends, number)


_ACCESSES: dict[type, type[RecordAccess]] = {
    Tar: TarAccess,
    LineFormat: _TextAccess,
    Csv: _CsvAccess,
    TFRecord: _TFRecordAccess,
    ArrayFormat: _ArrayAccess,
    Mds: _MdsAccess,
    Zip: _ZipAccess,
    Parquet: _ParquetAccess,
    Arrow: _ArrowAccess,
}


def access_for(url: str, format: Format) -> type[RecordAccess]:
    if isinstance(format, Compressed | Zipped):
        raise FormatError(
            f"{redact(url)} is compressed as a whole, so Records cannot reach a record without all those "
            "before it. Decompress the files, or use read(urls, shuffle=True) with shuffle."
        )
    if isinstance(format, Megatron):
        return _MegatronWindowAccess if format.tokens.length else _MegatronDocumentAccess
    if isinstance(format, Parquet) and (format.filters or format.batch_rows):
        raise FormatError(
            f"Records numbers all the rows of {redact(url)} one by one, so it takes neither filters nor "
            "batch_rows. Use read(urls, Parquet(...), shuffle=True), or leave those out and put filter or "
            "batch after items."
        )
    known = (access for kind, access in _ACCESSES.items() if isinstance(format, kind))
    return RecordAccess if is_users_code(format) else next(known, RecordAccess)


def is_users_code(format: Format) -> bool:
    return isinstance(format, Parser) or not is_built_in(format)


def lookup_cost(format: Format) -> str | None:
    """What one record may cost, if that is much more than its own bytes."""
    costs = {Parquet: "row group", Arrow: "record batch", Parser: "file"}
    return next((cost for kind, cost in costs.items() if isinstance(format, kind)), None)

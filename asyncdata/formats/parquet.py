"""Parquet. Only the footer and the chosen columns are fetched, and pyarrow decodes them from memory."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats.arrow import check_columns, choose_columns, decoding, pyarrow, rows_of
from asyncdata.formats.base import IndexedFormat, Parsed, RecordChunk, Source, check_limits, damage
from asyncdata.formats.streams import RandomAccess

_MAGIC = b"PAR1"
_TAIL = 32 << 10
_GROUPS_AHEAD = 16

_GAP = 16 << 10
"""Columns this close together are fetched in one range."""
_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 4096

# The numbers of the footer's fields: in the file, a row group, a column chunk, and its details.
_GROUPS = 4
_COLUMNS, _ROWS = 1, 3
_DETAILS = 3
_DECODED, _STORED, _DATA_PAGE, _DICTIONARY_PAGE = 6, 7, 9, 11

# Thrift's compact protocol.
_MOST_DEPTH = 32
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class _RowGroup(NamedTuple):
    number: int
    rows: range
    spans: list[tuple[int, int]]
    """The ranges that hold the chosen columns."""
    step: int
    """The rows to decode at once."""

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)


class _Footer(NamedTuple):
    file: RandomAccess
    held: "_SparseFile"
    reader: Any
    names: list[str]
    leaves: list[int]
    groups: list[_RowGroup]


@dataclass(frozen=True, kw_only=True)
class Parquet(IndexedFormat[_Footer]):
    """A dict for each row.

    Args:
        columns: The columns to read. The others are not fetched.
        max_group_bytes: The most that the chosen columns of one row group may take up in the file, since
            they are held while their rows are read.
        max_footer_bytes: The largest footer.
    """

    columns: Sequence[str] | None = None
    max_group_bytes: int = 4 << 30
    max_footer_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_group_bytes", "max_footer_bytes")
        check_columns(self)

    def describe(self) -> str:
        return "parquet"

    @property
    def tail_bytes(self) -> int:
        return _TAIL

    def _index(self, source: Source) -> _Footer:
        file = RandomAccess(source, self.max_group_bytes, "max_group_bytes")
        with decoding(source, max(0, file.size - 8), "the footer"):
            return self._open(source, file, _SparseFile(file.size))

    def _part(self, source: Source, index: _Footer, start: int, stop: int, cursor: int | None) -> Parsed:
        """A range of bytes stands for the same share of the rows, so even one row group can be shared."""
        file, groups = index.file, index.groups
        total = groups[-1].rows.stop if groups else 0
        first, end = total * start // file.size, total * min(stop, file.size) // file.size
        wanted = range(cursor or first, end)
        groups = [
            group for group in groups if max(group.rows.start, wanted.start) < min(group.rows.stop, end)
        ]
        for place, group in enumerate(groups):
            coming = groups[place + _GROUPS_AHEAD - 1 if place else 0 : place + _GROUPS_AHEAD]
            file.expect(span for each in coming if each.size <= self.max_group_bytes for span in each.spans)
            try:
                yield from self._read(source, index, group, wanted)
            except FormatError as error:
                yield error

    def _open(self, source: Source, file: RandomAccess, held: "_SparseFile") -> _Footer:
        parquet = pyarrow("pyarrow.parquet")  # The first import takes as long as the tail's request.
        tail = file.read(max(0, file.size - _TAIL), file.size)
        if tail[-4:] != _MAGIC or len(tail) < 12:
            problem = "it is encrypted" if tail[-4:] == b"PARE" else "it is cut short, or is not Parquet"
            raise damage(source, file.size, f"the file does not end in a plain Parquet footer: {problem}.")
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if length > min(self.max_footer_bytes, file.size - 4):
            limit = f"the file or Parquet(max_footer_bytes={self.max_footer_bytes})"
            raise damage(source, file.size - 8, f"a footer of {length} bytes is larger than {limit}.")
        if length > len(tail):
            tail = file.read(file.size - length, file.size - len(tail)) + tail
        metadata = parquet.read_metadata(pyarrow().BufferReader(_MAGIC + tail[-length:]))
        reader = parquet.ParquetFile(
            held, metadata=metadata, pre_buffer=False, page_checksum_verification=True
        )
        names = choose_columns(source, file.size - length, reader.schema_arrow.names, self.columns)
        leaves = [i for i, path in enumerate(reader.reader.column_paths) if path[0] in names]
        groups = _row_groups(tail[-length:], leaves, file.size)
        if (groups[-1].rows.stop if groups else 0) != metadata.num_rows:
            raise ValueError("its row groups do not add up to its count of rows")
        return _Footer(file, held, reader, names, leaves, groups)

    def _read(self, source: Source, index: _Footer, group: _RowGroup, wanted: range) -> Iterator[RecordChunk]:
        file, held, reader, names, leaves, _ = index
        offset, row = group.spans[0][0] if group.spans else 0, group.rows.start
        if group.size > self.max_group_bytes:
            limit = f"Parquet(max_group_bytes={self.max_group_bytes})"
            raise damage(
                source, offset, f"row group {group.number} has {group.size} bytes, which is over {limit}."
            )
        held.parts = []
        held.parts = [(start, _joined(file.pieces(start, stop))) for start, stop in group.spans]
        with decoding(source, offset, f"row group {group.number}"):
            batches = reader.reader.iter_batches(group.step, [group.number], leaves, use_threads=False)
            for batch in batches:
                yield from rows_of(batch, names, row, range(wanted.start, min(wanted.stop, group.rows.stop)))
                if (row := row + len(batch)) >= wanted.stop:
                    return
            if row != group.rows.stop:
                raise ValueError(f"it has {row - group.rows.start} rows instead of {len(group.rows)}")


def _joined(pieces: Iterator[memoryview]) -> memoryview:
    """NumPy copies without the GIL."""
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data


class _SparseFile(io.RawIOBase):
    """A file of which only some parts are there."""

    def __init__(self, size: int) -> None:
        self.parts: list[tuple[int, memoryview]] = []
        self._size, self._at = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read_buffer(self, size: int) -> Any:
        start, data = self.parts[bisect_right(self.parts, self._at, key=lambda part: part[0]) - 1]
        if not start <= self._at <= self._at + size <= start + len(data):
            raise ValueError("it points outside its columns")
        self._at += size
        return pyarrow().py_buffer(data).slice(self._at - size - start, size)

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size))


def _row_groups(footer: bytes, leaves: list[int], file_size: int) -> list[_RowGroup]:
    """pyarrow could tell where they lie too, but its accessors abort the process on some corrupt footers."""
    groups, first = [], 0
    for number, fields in enumerate(_ThriftReader(footer).value(_STRUCT, 0)[_GROUPS]):
        if (count := fields[_ROWS]) < 0:
            raise ValueError(f"row group {number} has {count} rows")
        chunks = [fields[_COLUMNS][leaf][_DETAILS] for leaf in leaves] if count else []
        spans: list[tuple[int, int]] = []
        for start, size in sorted((_start(chunk), chunk[_STORED]) for chunk in chunks):
            if not 0 <= start < start + size <= file_size:
                raise ValueError(f"row group {number} lies outside the file")
            stop = min(start + size + 100, file_size)  # pyarrow reads so much more from some old writers.
            if spans and start <= spans[-1][1] + _GAP:
                start, stop = spans[-1][0], max(stop, spans.pop()[1])
            spans.append((start, stop))
        decoded = max(1, sum(chunk[_DECODED] for chunk in chunks))
        step = max(1, min(_BATCH_ROWS, count * _BATCH_BYTES // decoded))
        groups.append(_RowGroup(number, range(first, first + count), spans, step))
        first += count
    return groups


def _start(chunk: dict[int, Any]) -> int:
    return int(min(chunk.get(_DICTIONARY_PAGE) or chunk[_DATA_PAGE], chunk[_DATA_PAGE]))


class _ThriftReader:
    """Enough of Thrift to check a footer, since a corrupt one must raise and never reach pyarrow's accessors.

    A struct is a dict of fields by number. Only integers, lists and structs are kept.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def value(self, kind: int, depth: int) -> Any:
        if _I16 <= kind <= _I64:
            return ((number := self._number()) >> 1) ^ -(number & 1)
        if depth > _MOST_DEPTH:
            raise ValueError("it is nested too deeply")
        if kind == _STRUCT:
            fields, field = {}, 0
            while head := self._byte():
                field = field + (head >> 4) if head >> 4 else self.value(_I16, depth)
                if head & 15 > _FALSE:  # A flag has no bytes of its own.
                    fields[field] = self.value(head & 15, depth + 1)
            return fields
        if kind in (_LIST, _SET):
            head = self._byte()
            count = self._number() if head >> 4 == 15 else head >> 4
            return [self.value(head & 15, depth + 1) for _ in range(count)]
        if not _TRUE <= kind <= _BINARY:
            raise ValueError(f"it has a field of the unknown type {kind}")
        size = self._number() if kind == _BINARY else 8 if kind == _DOUBLE else 1
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it ends within a field")
        return None

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _number(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            number |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                return number
        raise ValueError("it has a number without an end")

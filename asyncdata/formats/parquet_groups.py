"""Where a Parquet file's row groups lie, which belong to a range, and how their bytes are held."""

import io
import mmap
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.base import owned_groups
from asyncdata.formats.streams import RandomAccess
from asyncdata.formats.thrift import STRUCT, ThriftReader
from asyncdata.runtime.buffers import Bytes

_GAP = 8 << 10
"""Columns this close together are fetched in one range, as pyarrow has it."""

# The numbers of the footer's fields: in the file, a row group, a column chunk, and its details.
_GROUPS = 4
_COLUMNS, _ROWS = 1, 3
_DETAILS = 3
_CODEC, _VALUES, _STORED, _DATA_PAGE, _DICTIONARY_PAGE = 4, 5, 7, 9, 11
_TYPE, _STATISTICS, _SIZES = 1, 12, 16
_BOUNDS = 1, 2, 5, 6
_STRING_BYTES, _REPETITIONS, _DEFINITIONS = 1, 2, 3
_TYPES = "BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"
_WIDTHS = 1, 4, 8, 12, 4, 8, 0, 0


class RowGroup(NamedTuple):
    number: int
    rows: range
    spans: list[tuple[int, int]]
    """The ranges that hold the chosen columns."""
    chunks: list[tuple[int, int, int]]
    """Each chosen leaf's offset, codec and count of values."""

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)


def row_groups(footer: bytes, chosen: list[int], filtered: dict[int, Any], file_size: int) -> list[RowGroup]:
    """pyarrow could tell where they lie too, but its accessors abort the process on some corrupt footers.

    `filtered` has the leaves whose statistics it is going to look at, by number.
    """
    groups, first = [], 0
    for number, fields in enumerate(ThriftReader(footer).value(STRUCT, 0)[_GROUPS]):
        if (count := fields[_ROWS]) < 0:
            raise ValueError(f"row group {number} has {count} rows")
        if not count and any(column.get(_DETAILS, {}).get(_VALUES) for column in fields[_COLUMNS]):
            raise ValueError(f"row group {number} has values but no rows")
        for leaf, column in filtered.items():
            _check_statistics(fields[_COLUMNS][leaf][_DETAILS], column)
        chunks = [fields[_COLUMNS][leaf][_DETAILS] for leaf in chosen] if count else []
        spans: list[tuple[int, int]] = []
        for start, size in sorted((_start(chunk), chunk[_STORED]) for chunk in chunks):
            if not 0 <= start < start + size <= file_size:
                raise ValueError(f"row group {number} lies outside the file")
            stop = min(start + size + 100, file_size)  # pyarrow reads so much more from some old writers.
            if spans and start <= spans[-1][1] + _GAP:
                start, stop = spans[-1][0], max(stop, spans.pop()[1])
            spans.append((start, stop))
        places = [(_start(chunk), chunk[_CODEC], chunk[_VALUES]) for chunk in chunks]
        groups.append(RowGroup(number, range(first, first + count), spans, places))
        first += count
    return groups


def _check_statistics(chunk: dict[int, Any], leaf: Any) -> None:
    """Raise for those on which pyarrow would abort."""
    kind, bounds, sizes = _TYPES.index(leaf.physical_type), chunk.get(_STATISTICS, {}), chunk.get(_SIZES, {})
    width = _WIDTHS[kind] or (leaf.length if leaf.physical_type != "BYTE_ARRAY" else 0)
    levels = {_REPETITIONS: leaf.max_repetition_level, _DEFINITIONS: leaf.max_definition_level}
    if (
        chunk[_TYPE] != kind
        or any(len(bounds[each]) < width for each in _BOUNDS if each in bounds)
        or any(len(sizes.get(each, ())) not in (0, most + 1) for each, most in levels.items())
        or (_STRING_BYTES in sizes and leaf.physical_type != "BYTE_ARRAY")
    ):
        raise ValueError(f"the statistics of column {leaf.path!r} do not fit its type")


def _start(chunk: dict[int, Any]) -> int:
    return int(min(chunk.get(_DICTIONARY_PAGE) or chunk[_DATA_PAGE], chunk[_DATA_PAGE]))


def owned(groups: list[RowGroup], size: int, start: int, stop: int, cursor: int | None) -> list[RowGroup]:
    """Those of a block that have rows left."""
    numbers = owned_groups(len(groups), size, start, stop)
    return [
        each for each in groups[numbers.start : numbers.stop] if each.rows and each.rows.stop > (cursor or 0)
    ]


def row_at(groups: list[RowGroup], rank: int) -> int:
    """The number in the file of the row that has so many before it in these groups, or else their end."""
    for group in groups:
        if rank < len(group.rows):
            return group.rows[rank]
        rank -= len(group.rows)
    return groups[-1].rows.stop if groups else 0


def _room(size: int, briefly: bool) -> Bytes:
    """malloc would keep what is freed, in an arena for each thread, whereas a mapping goes back at once."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8) if briefly else np.empty(size, np.uint8)


def joined(pieces: Iterator[memoryview], size: int, briefly: bool) -> memoryview:
    """NumPy copies without the GIL. Each piece is let go of at once, so nothing is held twice."""
    at, whole = 0, np.empty(0, np.uint8)
    for piece in pieces:
        part = np.frombuffer(piece, np.uint8)
        if not at:
            whole = part if len(part) == size else _room(size, briefly)
        if whole is not part:
            whole[at : at + len(piece)] = part
        at += len(piece)
    return whole[:at].data


class SparseFile(io.RawIOBase):
    """A file of which only some parts are there. Without any, it reads from `whole`."""

    def __init__(self, size: int) -> None:
        self.parts: list[tuple[int, memoryview]] = []
        self.whole: RandomAccess | None = None
        self.failure: Exception | None = None
        self._size, self._at = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def rest(self, offset: int) -> memoryview:
        """What is there from `offset` on."""
        start, data = self.parts[bisect_right(self.parts, offset, key=lambda part: part[0]) - 1]
        return data[offset - start if offset >= start else len(data) :]

    def read_buffer(self, size: int) -> Any:
        data = self._read_again(self.whole, size) if self.whole and not self.parts else self.rest(self._at)
        if not 0 <= size <= len(data):
            raise ValueError("it points outside its columns")
        self._at += size
        return pyarrow().py_buffer(data[:size])

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size))

    def _read_again(self, whole: RandomAccess, size: int) -> memoryview:
        try:
            return memoryview(whole.read(self._at, self._at + size))
        except Exception as error:
            self.failure = error
            raise

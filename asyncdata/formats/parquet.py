"""Parquet. Only the footer and the chosen columns are fetched, and pyarrow decodes them from memory."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats.arrow_rows import check_columns, choose, decoding, pyarrow, rows_of
from asyncdata.formats.base import Records, Source, check_limits, damage
from asyncdata.formats.parquet_groups import Group, groups_of
from asyncdata.formats.ranges import Indexed, Ranges

_MAGIC = b"PAR1"
_TAIL = 32 << 10
_GROUPS_AHEAD = 16


class _Index(NamedTuple):
    file: Ranges
    held: "_Held"
    reader: Any
    names: list[str]
    groups: list[Group]


@dataclass(frozen=True, kw_only=True)
class Parquet(Indexed[_Index]):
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

    def _index(self, source: Source) -> _Index:
        file = Ranges(source, self.max_group_bytes, "max_group_bytes")
        with decoding(source, max(0, file.size - 8), "the footer"):
            return self._open(source, file, _Held(file.size))

    def _part(
        self, source: Source, index: _Index, start: int, stop: int, cursor: int | None
    ) -> Iterator[Records | FormatError]:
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

    def _open(self, source: Source, file: Ranges, held: "_Held") -> _Index:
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
        names = choose(source, file.size - length, reader.schema_arrow.names, self.columns)
        leaves = [i for i, path in enumerate(reader.reader.column_paths) if path[0] in names]
        groups = groups_of(tail[-length:], leaves, file.size)
        if (groups[-1].rows.stop if groups else 0) != metadata.num_rows:
            raise ValueError("its row groups do not add up to its count of rows")
        return _Index(file, held, reader, names, groups)

    def _read(self, source: Source, index: _Index, group: Group, wanted: range) -> Iterator[Records]:
        file, held, reader, names, _ = index
        offset, row = group.spans[0][0] if group.spans else 0, group.rows.start
        if group.size > self.max_group_bytes:
            limit = f"Parquet(max_group_bytes={self.max_group_bytes})"
            raise damage(
                source, offset, f"row group {group.number} has {group.size} bytes, which is over {limit}."
            )
        held.parts = []
        held.parts = [(start, _joined(file.pieces(start, stop))) for start, stop in group.spans]
        with decoding(source, offset, f"row group {group.number}"):
            batches = reader.reader.iter_batches(group.step, [group.number], group.leaves, use_threads=False)
            for batch in batches:
                yield from rows_of(batch, names, row, range(wanted.start, min(wanted.stop, group.rows.stop)))
                if (row := row + len(batch)) >= wanted.stop:
                    return
            if row != group.rows.stop:
                raise ValueError(f"it has {row - group.rows.start} rows instead of {len(group.rows)}")


def _joined(pieces: Iterator[memoryview]) -> memoryview:
    """NumPy copies without the GIL."""
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data


class _Held(io.RawIOBase):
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

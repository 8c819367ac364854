"""Parquet. Only the footer and the chosen columns are fetched, and pyarrow decodes them from memory."""

import base64
import io
import mmap
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncdata.errors import Fatal, FormatError
from asyncdata.formats.allowance import hold, step_bytes
from asyncdata.formats.arrow_rows import RowMaker, check_columns, choose_columns, decoding, leaves
from asyncdata.formats.arrow_sizes import MemoryLimit, integers, pyarrow, valid
from asyncdata.formats.base import (
    IndexedFormat,
    Parsed,
    Source,
    check_limits,
    damage,
    known,
    learn,
    owned_groups,
)
from asyncdata.formats.parquet_pages import ColumnChunk, OverLimit, rows_at_once
from asyncdata.formats.streams import RandomAccess
from asyncdata.formats.thrift import STRUCT, ThriftReader
from asyncdata.runtime.buffers import Bytes

_MAGIC = b"PAR1"
_TAIL = 32 << 10
_GROUPS_AHEAD = 16
_PARSED = 8
"""About how many times its size a footer takes up in pyarrow."""

_SMALL_STEP = 1 << 20
"""Below this, memory is short. pyarrow's own allocator, which keeps tens of MiB for each thread, is avoided.
A local row group is let go of once it is checked, and read again page by page, through a buffer."""
_BUFFER = 64 << 10
_RELEASE_EVERY = 8
_GAP = 16 << 10
"""Columns this close together are fetched in one range."""
_LAST_MICROSECOND = (2**63 - 1) // 1000
"""The last that can be counted in nanoseconds, in the year 2262."""

# The numbers of the footer's fields: in the file, a row group, a column chunk, and its details.
_GROUPS = 4
_COLUMNS, _ROWS = 1, 3
_DETAILS = 3
_CODEC, _VALUES, _STORED, _DATA_PAGE, _DICTIONARY_PAGE = 4, 5, 7, 9, 11


class _OldPyarrow(FormatError, Fatal):
    """The file is sound, and `Skip` would leave out every one like it."""


class _RowGroup(NamedTuple):
    number: int
    rows: range
    spans: list[tuple[int, int]]
    """The ranges that hold the chosen columns."""
    chunks: list[tuple[int, int, int]]
    """Each chosen leaf's offset, codec and count of values."""

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)


class _Footer(NamedTuple):
    file: RandomAccess
    held: "_SparseFile"
    reader: Any
    in_microseconds: Any
    """A second reader, if there are INT96 timestamps."""
    maker: RowMaker
    leaves: dict[int, Any]
    """The chosen leaves of the schema, by number."""
    groups: list[_RowGroup]


@dataclass(frozen=True, kw_only=True)
class Parquet(IndexedFormat[_Footer]):
    """A dict for each row.

    Args:
        columns: The columns to read. The others are not fetched.
        max_group_bytes: The most that the chosen columns of one row group may take up in the file, since
            they are held while their rows are read.
        max_footer_bytes: The largest footer.
        max_decoded_bytes: The most that a page, or one row, may take up in memory, if that is over 32 times
            the size of its row group in the file.
    """

    columns: Sequence[str] | None = None
    max_group_bytes: int = 4 << 30
    max_footer_bytes: int = 256 << 20
    max_decoded_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_group_bytes", "max_footer_bytes", "max_decoded_bytes")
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

    def group_ends(self, source: Source) -> list[int]:
        """The number of rows up to the end of each row group."""
        return [group.rows.stop for group in self._index(source).groups]

    def homes(self, source: Source) -> Callable[[int, int], int]:
        index = self._index(source)
        return lambda cursor, place: (cursor * index.file.size - 1) // index.groups[-1].rows.stop

    def _part(self, source: Source, index: _Footer, start: int, stop: int, cursor: int | None) -> Parsed:
        """A range of bytes stands for the same share of the rows, so even one row group can be shared."""
        file, groups = index.file, index.groups
        total = groups[-1].rows.stop if groups else 0
        first, end = total * start // file.size, total * min(stop, file.size) // file.size
        return self._rows(source, index, groups, range(cursor or first, end))

    @property
    def blocks(self) -> Literal["groups"]:
        return "groups"

    def count_groups(self, source: Source) -> int:
        return len(self._index(source).groups)

    def block(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        if start and self.block_ranges(source, start, stop, cursor) == []:
            return
        try:
            index = self._index(source)
        except FormatError as error:
            if start and not isinstance(error, Fatal):  # The block that begins the file reports it.
                return
            raise
        if groups := _owned(index.groups, index.file.size, start, stop, cursor):
            wanted = range(cursor or groups[0].rows.start, groups[-1].rows.stop)
            yield from self._rows(source, index, groups, wanted)

    def block_ranges(
        self, source: Source, start: int, stop: int, cursor: int | None
    ) -> list[tuple[int, int]] | None:
        if (groups := known(source, "groups")) is None:
            return None
        if not (groups := _owned(groups, source.size or 0, start, stop, cursor)):
            return []
        # None, since an empty list would say that the block has no rows.
        return [span for span in groups[0].spans if groups[0].size <= self.max_group_bytes] or None

    def _rows(self, source: Source, index: _Footer, groups: list[_RowGroup], wanted: range) -> Parsed:
        file, end = index.file, wanted.stop
        groups = [
            group for group in groups if max(group.rows.start, wanted.start) < min(group.rows.stop, end)
        ]
        for place, group in enumerate(groups):
            coming = groups[place + _GROUPS_AHEAD - 1 if place else 0 : place + _GROUPS_AHEAD]
            file.expect(span for each in coming if each.size <= self.max_group_bytes for span in each.spans)
            try:
                yield from self._read(source, index, group, wanted)
            except FormatError as error:
                if index.held.failure:  # Whatever pyarrow has made of it, it is not damage.
                    raise index.held.failure from None
                # The range with the group's last row decodes all of it, and so meets the same damage.
                error.reported_elsewhere = end < group.rows.stop
                yield error

    def _metadata(self, source: Source, file: RandomAccess) -> tuple[bytes, Any]:
        """The footer's bytes, and what pyarrow makes of them."""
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
        return tail[-length:], parquet.read_metadata(pyarrow().BufferReader(_MAGIC + tail[-length:]))

    def _open(self, source: Source, file: RandomAccess, held: "_SparseFile") -> _Footer:
        footer, metadata = learn(
            source, "footer", partial(self._metadata, source, file), lambda made: _PARSED * len(made[0])
        )
        parquet, length = pyarrow("pyarrow.parquet"), len(footer)
        options = {"metadata": metadata, "pre_buffer": False, "page_checksum_verification": True}
        if step_bytes(_SMALL_STEP) < _SMALL_STEP:
            if "memory_pool" in signature(parquet.ParquetFile).parameters:
                options["memory_pool"] = pyarrow().system_memory_pool()
            if getattr(source, "is_local", False):
                options["buffer_size"], held.whole = _BUFFER, file
        reader = parquet.ParquetFile(held, **options)
        schema = reader.schema_arrow
        names = choose_columns(source, file.size - length, schema.names, self.columns)
        _check_maps(source, file.size - length, metadata, names)
        paths = reader.reader.column_paths
        chosen = {i: reader.schema.column(i) for i, path in enumerate(paths) if path[0] in names}
        second = None
        if any(leaf.physical_type == "INT96" for leaf in chosen.values()):
            second = parquet.ParquetFile(held, coerce_int96_timestamp_unit="us", **options)
        # The footer's own total of rows is not used: some writers get it wrong. Each group's is checked.
        groups = learn(
            source, "groups", partial(_row_groups, footer, list(chosen), file.size), lambda _: 2 * length
        )
        return _Footer(file, held, reader, second, RowMaker(source, schema, names), chosen, groups)

    def _read(self, source: Source, index: _Footer, group: _RowGroup, wanted: range) -> Parsed:
        file, held = index.file, index.held
        offset, row = group.spans[0][0] if group.spans else 0, group.rows.start
        if group.size > self.max_group_bytes:
            option = f"Parquet(max_group_bytes={self.max_group_bytes})"
            raise damage(
                source, offset, f"row group {group.number} has {group.size} bytes, which is over {option}."
            )
        held.parts = []
        buffers = _BUFFER * len(group.chunks)
        again = held.whole is not None and group.size > 2 * buffers
        for start, stop in group.spans:
            held.parts.append((start, _joined(file.pieces(start, stop), _room(stop - start, briefly=again))))
        limit = MemoryLimit("Parquet", self.max_decoded_bytes, group.size)
        with decoding(source, offset, f"row group {group.number}"):
            chunks = [
                ColumnChunk(leaf, held.rest(start), codec, values, len(group.rows))
                for leaf, (start, codec, values) in zip(index.leaves.values(), group.chunks, strict=True)
            ]
            try:
                step = rows_at_once(chunks, len(group.rows), limit.allowed)
            except OverLimit as error:
                raise damage(source, offset, limit.refusal(*error.args)) from None
            pages = sum(
                chunk.largest_page + chunk.usual * step // max(1, len(group.rows)) for chunk in chunks
            )
            del chunks
            if again:
                held.parts = []
            hold(source.url, (buffers if again else group.size) + pages, "a row group")
            rows = range(wanted.start, min(wanted.stop, group.rows.stop))
            for number, batch in enumerate(_batches(source, index, group, step), 1):
                if again and not number % _RELEASE_EVERY:  # Pages still use pyarrow's own allocator.
                    pyarrow().default_memory_pool().release_unused()
                yield from index.maker.rows(batch, row, rows, offset, limit)
                if (row := row + len(batch)) >= wanted.stop:
                    return
            if row != group.rows.stop:
                raise ValueError(f"it has {row - group.rows.start} rows instead of {len(group.rows)}")


def _owned(groups: list[_RowGroup], size: int, start: int, stop: int, cursor: int | None) -> list[_RowGroup]:
    """Those of a block that have rows left."""
    numbers = owned_groups(len(groups), size, start, stop)
    return [
        each for each in groups[numbers.start : numbers.stop] if each.rows and each.rows.stop > (cursor or 0)
    ]


def _check_maps(source: Source, offset: int, metadata: Any, names: Sequence[str]) -> None:
    """Before 24, pyarrow does not apply the writer's Arrow schema within a map, and gives bare values."""
    pa = pyarrow()
    if int(pa.__version__.partition(".")[0]) >= 24:
        return
    if not (stored := (metadata.metadata or {}).get(b"ARROW:schema")):
        return
    for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))):
        if field.name in names and _loses_type(field, in_map=False):
            problem = (
                f"column {field.name!r} has a duration, time zone or extension type within a map, which "
                f"pyarrow {pa.__version__} loses. Install pyarrow 24 or later, or leave it out with columns=."
            )
            raise _OldPyarrow(*damage(source, offset, problem).args)


def _loses_type(field: Any, in_map: bool) -> bool:
    pa, kind = pyarrow(), field.type
    extension = b"ARROW:extension:name" in (field.metadata or {})
    if isinstance(kind, pa.BaseExtensionType):
        extension, kind = True, kind.storage_type
    if isinstance(kind, pa.DictionaryType):
        kind = kind.value_type
    if in_map and (extension or pa.types.is_duration(kind) or getattr(kind, "tz", None) not in (None, "UTC")):
        return True
    return any(_loses_type(kind.field(i), in_map or pa.types.is_map(kind)) for i in range(kind.num_fields))


def _batches(source: Source, index: _Footer, group: _RowGroup, step: int) -> Iterator[Any]:
    """INT96 wraps around outside the years 1677 to 2262 in nanoseconds, so it is read in both units."""

    def decode(reader: Any, chosen: list[int]) -> Any:
        return reader.reader.iter_batches(step, [group.number], chosen, use_threads=False)

    batches = decode(index.reader, list(index.leaves))
    if not index.in_microseconds:
        yield from batches
        return
    paths = index.reader.reader.column_paths
    names = {paths[i][0] for i, leaf in index.leaves.items() if leaf.physical_type == "INT96"}
    others = decode(index.in_microseconds, [i for i in index.leaves if paths[i][0] in names])
    for batch, other in zip(batches, others, strict=True):
        for name in names:
            wraps = has_nanoseconds = False
            for fine, coarse in zip(leaves(batch.column(name)), leaves(other.column(name)), strict=True):
                if fine.type != coarse.type:
                    ns, us = (integers(each, np.int64)[valid(each)] for each in (fine, coarse))
                    wraps |= bool((abs(us) >= _LAST_MICROSECOND).any())
                    has_nanoseconds |= bool((ns != us * 1000).any())
            if wraps and has_nanoseconds:
                problem = (
                    f"column {name!r} has INT96 timestamps with nanoseconds, and some outside the years 1677 "
                    "to 2262. No one type holds both. Store it as another type, or leave it out "
                    "with columns=."
                )
                raise damage(source, group.spans[0][0], problem)
            if wraps:
                batch = batch.set_column(batch.schema.get_field_index(name), name, other.column(name))
        yield batch


def _room(size: int, briefly: bool) -> Bytes:
    """malloc would keep what is freed, in an arena for each thread, whereas a mapping goes back at once."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8) if briefly else np.empty(size, np.uint8)


def _joined(pieces: Iterator[memoryview], whole: Bytes) -> memoryview:
    """NumPy copies without the GIL. Each piece is let go of at once, so nothing is held twice."""
    at = 0
    for piece in pieces:
        whole[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
        at += len(piece)
    return whole[:at].data


class _SparseFile(io.RawIOBase):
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


def _row_groups(footer: bytes, chosen: list[int], file_size: int) -> list[_RowGroup]:
    """pyarrow could tell where they lie too, but its accessors abort the process on some corrupt footers."""
    groups, first = [], 0
    for number, fields in enumerate(ThriftReader(footer).value(STRUCT, 0)[_GROUPS]):
        if (count := fields[_ROWS]) < 0:
            raise ValueError(f"row group {number} has {count} rows")
        if not count and any(column.get(_DETAILS, {}).get(_VALUES) for column in fields[_COLUMNS]):
            raise ValueError(f"row group {number} has values but no rows")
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
        groups.append(_RowGroup(number, range(first, first + count), spans, places))
        first += count
    return groups


def _start(chunk: dict[int, Any]) -> int:
    return int(min(chunk.get(_DICTIONARY_PAGE) or chunk[_DATA_PAGE], chunk[_DATA_PAGE]))

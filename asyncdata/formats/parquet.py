"""Parquet. Only the footer and the chosen columns are fetched, and pyarrow decodes them from memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import accumulate, islice
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError, redact
from asyncdata.formats.allowance import hold, step_bytes
from asyncdata.formats.arrow_arrays import RunMaker, from_numbers
from asyncdata.formats.arrow_rows import RowMaker, check_columns, decoding, leaves, reason
from asyncdata.formats.arrow_sizes import MemoryLimit, integers, pyarrow, valid
from asyncdata.formats.base import (
    IndexedFormat,
    Parsed,
    Source,
    Unreadable,
    check_limits,
    damage,
    known,
    learn,
    read_header,
)
from asyncdata.formats.hive import Partitioning
from asyncdata.formats.parquet_columns import check_maps, choose_leaves
from asyncdata.formats.parquet_filters import RowFilter
from asyncdata.formats.parquet_groups import RowGroup, SparseFile, joined, owned, row_at, row_groups
from asyncdata.formats.parquet_pages import ColumnChunk, OverLimit, rows_at_once
from asyncdata.formats.streams import RandomAccess
from asyncdata.formats.table_schema import Fit, TableSchema
from asyncdata.order.randomness import derive

_MAGIC = b"PAR1"
_TAIL = 32 << 10
_GROUPS_AHEAD = 16
_PARSED = 8
"""About how many times its size a footer takes up in pyarrow."""

_SMALL_STEP = 1 << 20
"""Below this, memory is short. A local row group is let go of once it is checked, and read again page by
page, through a buffer."""
_BUFFER = 64 << 10
_RELEASE_EVERY = 8
_LAST_MICROSECOND = (2**63 - 1) // 1000
"""The last that can be counted in nanoseconds, in the year 2262."""


class _Footer(NamedTuple):
    file: RandomAccess
    held: "SparseFile"
    reader: Any
    in_microseconds: Any
    """A second reader, if there are INT96 timestamps."""
    maker: RowMaker
    names: list[str]
    leaves: dict[int, Any]
    """The leaves of the schema that are fetched, by number."""
    chosen: list[int]
    filtered: list[int]
    """Those that make up the rows, and those that the filter looks at."""
    partition: dict[str, Any]
    """The columns that only the file's folders have."""
    groups: list[RowGroup]
    """Those that the filter rules out have no rows."""
    fit: Fit | None
    """Set if the file is one of a table's."""


@dataclass(frozen=True, kw_only=True)
class Parquet(IndexedFormat[_Footer]):
    """A dict for each row, or for each batch of rows. Folders such as `lang=en/` are columns too.

    Args:
        columns: The columns to read, or parts of them such as "meta.score". The others are not fetched.
        filters: Keep only the rows that pass these filters, written as for pyarrow, such as
            `[("score", ">", 0.9)]`. Files and row groups that cannot have any are not fetched.
        batch_rows: Give a dict of NumPy arrays for so many rows at a time. `read(shuffle=True)` then
            shuffles the rows too.
        max_group_bytes: The most that the chosen columns of one row group may take up in the file, since
            they are held while their rows are read.
        max_footer_bytes: The largest footer.
        max_decoded_bytes: The most that a page, or one row, may take up in memory, if that is over 32 times
            the size of its row group in the file.
    """

    columns: Sequence[str] | None = None
    filters: Any = None
    batch_rows: int | None = None
    max_group_bytes: int = 4 << 30
    max_footer_bytes: int = 256 << 20
    max_decoded_bytes: int = 256 << 20
    _partitioning: ClassVar[Partitioning | TableSchema | None] = None
    """Whoever has listed the files sets it on a copy."""

    def __post_init__(self) -> None:
        check_limits(self, "max_group_bytes", "max_footer_bytes", "max_decoded_bytes")
        check_columns(self)
        if self.batch_rows is not None:
            check_limits(self, "batch_rows")
        if not isinstance(self.filters, RowFilter | None):
            object.__setattr__(self, "filters", RowFilter(self.filters))

    def describe(self) -> str:
        options = [f"filters={self.filters.digest}"] if self.filters else []
        if self.batch_rows:  # The rows' size, and so their order, depends on the columns.
            columns = self.columns and f"{derive(sorted(self.columns)) >> 32:08x}"
            options.append(f"batch_rows={self.batch_rows}, columns={columns}")
        return f"parquet({', '.join(options)})" if options else "parquet"

    @property
    def tail_bytes(self) -> int:
        return _TAIL

    def _index(self, source: Source) -> _Footer:
        file = RandomAccess(source, self.max_group_bytes, "max_group_bytes")
        with decoding(source, max(0, file.size - 8), "the footer"):
            return self._open(source, file, SparseFile(file.size))

    def group_ends(self, source: Source) -> list[int]:
        """The number of rows up to the end of each row group."""
        return [group.rows.stop for group in self._index(source).groups]

    def homes(self, source: Source) -> Callable[[int, int], int]:
        if self.batch_rows:  # A range's border cuts a run of rows in two.
            return super().homes(source)
        index = self._index(source)
        starts = [group.rows.start for group in index.groups]
        before = list(accumulate((len(group.rows) for group in index.groups), initial=0))

        def home(cursor: int, place: int) -> int:
            number = bisect_right(starts, cursor - 1) - 1
            return ((before[number] + cursor - starts[number]) * index.file.size - 1) // before[-1]

        return home

    def _part(self, source: Source, index: _Footer, start: int, stop: int, cursor: int | None) -> Parsed:
        """A range of bytes stands for the same share of the rows, so even one row group can be shared.

        Row groups that the filter rules out do not count, as they would leave some ranges with nothing.
        """
        size, groups = index.file.size, index.groups
        total = sum(len(group.rows) for group in groups)
        first, end = (row_at(groups, total * min(edge, size) // size) for edge in (start, stop))
        return self._rows(source, index, groups, range(cursor or first, end))

    @property
    def blocks(self) -> Literal["groups"]:
        return "groups"

    def count_groups(self, source: Source) -> int:
        return len(self._index(source).groups)

    def block(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        if start and self.block_ranges(source, start, stop, cursor) == []:
            return
        if (index := read_header(start, lambda: self._index(source))) is None:
            return
        if groups := owned(index.groups, index.file.size, start, stop, cursor):
            wanted = range(cursor or groups[0].rows.start, groups[-1].rows.stop)
            yield from self._rows(source, index, groups, wanted)

    def block_ranges(
        self, source: Source, start: int, stop: int, cursor: int | None
    ) -> list[tuple[int, int]] | None:
        if (groups := known(source, "groups")) is None:
            return None
        if not (groups := owned(groups, source.size or 0, start, stop, cursor)):
            return []
        # None, since an empty list would say that the block has no rows.
        return [span for span in groups[0].spans if groups[0].size <= self.max_group_bytes] or None

    def _rows(self, source: Source, index: _Footer, groups: list[RowGroup], wanted: range) -> Parsed:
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

    def _open(self, source: Source, file: RandomAccess, held: "SparseFile") -> _Footer:
        footer, metadata = learn(
            source, "footer", partial(self._metadata, source, file), lambda made: _PARSED * len(made[0])
        )
        parquet, length = pyarrow("pyarrow.parquet"), len(footer)
        options = {"metadata": metadata, "pre_buffer": False, "page_checksum_verification": True}
        if "memory_pool" in signature(parquet.ParquetFile).parameters:
            # pyarrow's own allocator has the kernel clear tens of MiB for each thread, and keeps them.
            options["memory_pool"] = pyarrow().system_memory_pool()
        if step_bytes(_SMALL_STEP) < _SMALL_STEP and getattr(source, "is_local", False):
            options["buffer_size"], held.whole = _BUFFER, file
        reader = parquet.ParquetFile(held, **options)
        schema, paths, columns = reader.schema_arrow, reader.reader.column_paths, self.columns
        fit = None
        if isinstance(self._partitioning, TableSchema):
            fit = self._partitioning.fit(source, file.size - length, schema, self.columns)
            folders, columns = fit.constants, fit.columns
        else:
            folders = self._partitioning.values(source.url) if self._partitioning else {}
        partition = {name: value for name, value in folders.items() if name not in schema.names}
        for name, value in partition.items():
            schema = schema.append(pyarrow().field(name, value.type))
        names, chosen = choose_leaves(source, file.size - length, schema.names, paths, columns)
        check_maps(source, file.size - length, metadata, names)
        needed = self.filters.paths if self.filters else ()
        if fit:
            names, needed = fit.names, [path[:1] if path[0] in fit.changed else path for path in needed]
        filtered = [i for i, path in enumerate(paths) if any(tuple(path[: len(p)]) == p for p in needed)]
        fetched = {i: reader.schema.column(i) for i in sorted({*chosen, *filtered})}
        second = None
        if any(fetched[i].physical_type == "INT96" for i in chosen):
            second = parquet.ParquetFile(held, coerce_int96_timestamp_unit="us", **options)

        def find_groups() -> list[RowGroup]:
            # The footer's own total of rows is not used: some writers get it wrong. Each group's is checked.
            groups = row_groups(footer, list(fetched), {i: fetched[i] for i in filtered}, file.size)
            if not self.filters:
                return groups
            with _filtering(source, whole := fit.schema if fit else schema):
                self.filters.check(whole)
            kept = self.filters.kept_groups(_MAGIC + footer, whole, partition)
            return [each if each.number in kept else each._replace(rows=each.rows[:0]) for each in groups]

        groups = learn(source, "groups", find_groups, lambda _: 2 * length)
        maker = RowMaker(source, fit.chosen if fit else schema, names)
        return _Footer(
            file, held, reader, second, maker, names, fetched, chosen, filtered, partition, groups, fit
        )

    def _read(self, source: Source, index: _Footer, group: RowGroup, wanted: range) -> Parsed:
        file, held = index.file, index.held
        offset = group.spans[0][0] if group.spans else 0
        if group.size > self.max_group_bytes:
            option = f"Parquet(max_group_bytes={self.max_group_bytes})"
            raise damage(
                source, offset, f"row group {group.number} has {group.size} bytes, which is over {option}."
            )
        held.parts = []
        buffers = _BUFFER * len(group.chunks)
        again = held.whole is not None and group.size > 2 * buffers
        for start, stop in group.spans:
            held.parts.append((start, joined(file.pieces(start, stop), stop - start, briefly=again)))
        limit = MemoryLimit("Parquet", self.max_decoded_bytes, group.size)
        with decoding(source, offset, f"row group {group.number}"):
            chunks = [
                ColumnChunk(leaf, held.rest(start), codec, values, len(group.rows))
                for leaf, (start, codec, values) in zip(index.leaves.values(), group.chunks, strict=True)
            ]
            try:
                step = rows_at_once(chunks, len(group.rows), limit.allowed, bool(self.batch_rows))
            except OverLimit as error:
                raise damage(source, offset, limit.refusal(*error.args)) from None
            pages = sum(
                chunk.largest_page + chunk.usual * step // max(1, len(group.rows)) for chunk in chunks
            )
            decoded = sum(chunk.usual for chunk in chunks)
            del chunks
            if again:
                held.parts = []
            hold(source.url, (buffers if again else group.size) + pages, "a row group")
            row, rows = (
                group.rows.start,
                range(max(wanted.start, group.rows.start), min(wanted.stop, group.rows.stop)),
            )
            kept = self._kept_rows(source, index, group, step) if self.filters else None
            if kept is not None and not kept.any():
                return
            runs = self.batch_rows and RunMaker(source.url, group.rows, rows, decoded, self.batch_rows)
            for number, batch in enumerate(_batches(source, index, group, step, bool(runs)), 1):
                if again and not number % _RELEASE_EVERY:  # Pages still use pyarrow's own allocator.
                    pyarrow().default_memory_pool().release_unused()
                batch, first, row = _with_partition(batch, index.partition), row, row + len(batch)
                if index.fit:
                    batch = index.fit.cast(batch, index.fit.chosen)
                if kept is None and not runs:
                    yield from index.maker.rows(batch, first, rows, offset, limit)
                else:
                    batch.validate(full=True)
                    start = min(max(first, rows.start), row)
                    numbers = np.arange(start, min(row, rows.stop))
                    if kept is None:
                        batch = batch.slice(start - first, len(numbers))
                    else:
                        numbers = numbers[kept[numbers - group.rows.start]]
                        batch = batch.take(from_numbers(numbers - first))
                    if runs:
                        yield from runs.add(_plain(batch.select(index.names)), numbers, row)
                    else:
                        yield from index.maker.some(batch, (numbers + 1).tolist(), offset, limit)
                if row >= wanted.stop:
                    return
            _check_count(row - group.rows.start, group)

    def _kept_rows(self, source: Source, index: _Footer, group: RowGroup, step: int) -> NDArray[np.bool_]:
        """The filter's leaves are decoded apart, as a chosen column may be another part of the same one."""
        masks = [np.zeros(0, bool)]
        for batch in index.reader.reader.iter_batches(
            step, [group.number], index.filtered, use_threads=False
        ):
            batch.validate(full=True)
            batch = _with_partition(batch, index.partition)
            if index.fit:
                batch = index.fit.cast(batch, index.fit.schema)
            with _filtering(source, index.reader.schema_arrow):
                masks.append(self.filters.kept_rows(batch))
        _check_count(len(kept := np.concatenate(masks)), group)
        return kept


@contextmanager
def _filtering(source: Source, schema: Any) -> Iterator[None]:
    """A filter that fails is no damage, for which `Skip` would leave out every file."""
    try:
        yield
    except MemoryError:
        raise
    except (pyarrow().ArrowException, TypeError) as error:
        columns = ", ".join(f"{field.name} ({field.type})" for field in islice(schema, 100))
        raise Unreadable(
            f"{redact(source.url)}: the filter cannot be applied ({reason(error)}). The columns are: "
            f"{columns}. A filter names a nested one as pyarrow.compute.field('meta', 'score')."
        ) from None


def _check_count(count: int, group: RowGroup) -> None:
    if count != len(group.rows):
        raise ValueError(f"it has {count} rows instead of {len(group.rows)}")


def _with_partition(batch: Any, partition: dict[str, Any]) -> Any:
    for name, value in partition.items():
        batch = batch.append_column(name, pyarrow().repeat(value, len(batch)))
    return batch


def _plain(batch: Any) -> Any:
    """Without what differs among files of the same types: dictionaries, and a ban on nulls."""
    pa, fields = pyarrow(), list(batch.schema)
    if all(field.nullable and not isinstance(field.type, pa.DictionaryType) for field in fields):
        return batch
    columns = batch.columns
    for place, field in enumerate(fields):
        if isinstance(field.type, pa.DictionaryType):
            columns[place] = columns[place].dictionary_decode()
        fields[place] = field.with_type(columns[place].type).with_nullable(True)
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def _batches(source: Source, index: _Footer, group: RowGroup, step: int, one_type: bool) -> Iterator[Any]:
    """INT96 wraps around outside the years 1677 to 2262 in nanoseconds, so it is read in both units.

    With `one_type`, it is always given in microseconds.
    """

    def decode(reader: Any, chosen: list[int]) -> Any:
        return reader.reader.iter_batches(step, [group.number], chosen, use_threads=False)

    batches = decode(index.reader, index.chosen)
    if not index.in_microseconds:
        yield from batches
        return
    paths = index.reader.reader.column_paths
    names = {paths[i][0] for i in index.chosen if index.leaves[i].physical_type == "INT96"}
    others = decode(index.in_microseconds, [i for i in index.chosen if paths[i][0] in names])
    for batch, other in zip(batches, others, strict=True):
        for name in names:
            wraps = has_nanoseconds = False
            for fine, coarse in zip(leaves(batch.column(name)), leaves(other.column(name)), strict=True):
                if fine.type != coarse.type:
                    ns, us = (integers(each, np.int64)[valid(each)] for each in (fine, coarse))
                    wraps |= bool((abs(us) >= _LAST_MICROSECOND).any())
                    has_nanoseconds |= bool((ns != us * 1000).any())
            if one_type and has_nanoseconds and not wraps:
                raise Unreadable(
                    f"{redact(source.url)}: column {name!r} has INT96 timestamps with nanoseconds, and "
                    "batch_rows gives those in microseconds. Store it as another type, or leave it out "
                    "with columns=."
                )
            if wraps and has_nanoseconds:
                problem = (
                    f"column {name!r} has INT96 timestamps with nanoseconds, and some outside the years 1677 "
                    "to 2262. No one type holds both. Store it as another type, or leave it out "
                    "with columns=."
                )
                raise damage(source, group.spans[0][0], problem)
            if wraps or one_type:
                batch = batch.set_column(batch.schema.get_field_index(name), name, other.column(name))
        yield batch

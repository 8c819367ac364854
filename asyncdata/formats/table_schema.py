"""A table whose log has the schema and the partitions' values, and whose files may be older than both."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from asyncdata.errors import redact
from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.base import Source, Unreadable
from asyncdata.formats.parquet_columns import choose_leaves


class TableSchema:
    """It takes the place of a `Partitioning`.

    Args:
        partitions: Each file's values of the partition columns, as a pyarrow table.
        urls: The public URL of each row's file.
    """

    def __init__(self, schema: Any, partitions: Any, urls: Sequence[str]) -> None:
        self.schema = pyarrow().schema(map(_nullable, schema))
        self._partitions, self._rows = partitions, {url: row for row, url in enumerate(urls)}

    def values(self, url: str) -> dict[str, Any]:
        """A file's partition columns, as pyarrow's scalars."""
        return {name: self._partitions[name][self._rows[url]] for name in self._partitions.column_names}

    def fit(self, source: Source, offset: int, stored: Any, columns: Sequence[str] | None) -> "Fit":
        """For a file with the schema `stored`."""
        pa, parquet = pyarrow(), pyarrow("pyarrow.parquet")
        if other := next(_other_spellings(pa.struct(stored), pa.struct(self.schema)), None):
            raise Unreadable(
                f"{redact(source.url)}: its column {other!r} has other capitals than in the table's schema. "
                "Rewrite the file."
            )
        lacking = {f.name: pa.nulls(1, f.type)[0] for f in self.schema if f.name not in stored.names}
        constants = lacking | {k: v for k, v in self.values(source.url).items() if k in lacking}
        # An empty file of the table tells what a choice of nested columns leaves of their types.
        parquet.write_table(pa.Table.from_batches([], self.schema), empty := pa.BufferOutputStream())
        reader = parquet.ParquetFile(pa.BufferReader(empty.getvalue())).reader
        names, leaves = choose_leaves(source, offset, self.schema.names, reader.column_paths, columns)
        chosen = reader.read_all(leaves, use_threads=False).schema
        changed = {
            f.name for f in self.schema if f.name not in lacking and stored.field(f.name).type != f.type
        }
        whole = [name for name in names if name in changed or name in lacking]
        inside = tuple(f"{name}." for name in whole)
        parts = [name for name in columns or names if name in names or not name.startswith(inside)]
        return Fit(constants, names, [*parts, *whole], changed, self.schema, chosen)


class Fit(NamedTuple):
    constants: dict[str, Any]
    """The columns that the file lacks."""
    names: list[str]
    columns: list[str]
    """What to choose in the file."""
    changed: set[str]
    """The columns that have another type in the file. They are fetched whole."""
    schema: Any
    chosen: Any
    """The table's schema, and that of the rows."""

    def cast(self, batch: Any, schema: Any) -> Any:
        """Gives the changed and the lacking columns their types in `schema`."""
        for place, name in enumerate(batch.schema.names):
            if name in schema.names and (name in self.changed or name in self.constants):
                batch = batch.set_column(place, name, _cast(batch.column(place), schema.field(name).type))
        return batch


def _cast(array: Any, kind: Any) -> Any:
    """Older versions of pyarrow cannot themselves add fields to a struct, or reorder them."""
    pa, stored = pyarrow(), array.type
    if stored == kind:
        return array
    if isinstance(kind, pa.StructType) and isinstance(stored, pa.StructType):
        fields = [
            _cast(array.field(f.name), f.type) if f.name in _names(stored) else pa.nulls(len(array), f.type)
            for f in kind
        ]
        mask = array.is_null() if array.null_count else None  # pyarrow 18 aborts if a map's entries have one.
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=mask)
    if isinstance(stored, pa.LargeListType | pa.FixedSizeListType):
        return _cast(array.cast(pa.list_(stored.value_field)), kind)
    if isinstance(kind, pa.ListType | pa.MapType) and type(stored) is type(kind):
        children = [_cast(array.values, kind.field(0).type)]
        return pa.Array.from_buffers(kind, len(array), array.buffers()[:2], -1, array.offset, children)
    return array.cast(kind)


def _names(kind: Any) -> list[str]:
    return [kind.field(number).name for number in range(kind.num_fields)]


def _other_spellings(stored: Any, kind: Any) -> Iterator[str]:
    """Some writers ignore case. Such a column must not pass for one that was added later."""
    if isinstance(stored, pyarrow().StructType) and isinstance(kind, pyarrow().StructType):
        wanted = {field.name.lower(): field for field in kind}
        for field in stored:
            if (same := wanted.get(field.name.lower())) is not None:
                if same.name not in _names(stored):
                    yield field.name
                yield from _other_spellings(field.type, same.type)
    elif stored.num_fields == kind.num_fields == 1:
        yield from _other_spellings(stored.field(0).type, kind.field(0).type)


def _nullable(field: Any) -> Any:
    """Files seldom agree with their table on that."""
    pa, kind = pyarrow(), field.type
    if isinstance(kind, pa.StructType):
        kind = pa.struct(map(_nullable, kind))
    elif isinstance(kind, pa.MapType):
        kind = pa.map_(_nullable(kind.key_field).type, _nullable(kind.item_field).type)
    elif isinstance(kind, pa.ListType):
        kind = pa.list_(_nullable(kind.value_field))
    return pa.field(field.name, kind)

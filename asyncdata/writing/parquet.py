"""The Parquet encoder: dicts as rows, with one schema for all shards."""

import math
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import IO, Any

import msgspec
import numpy as np
from isal.isal_zlib import crc32

from asyncdata.errors import FormatError, brief, require
from asyncdata.writing.encoders import Encoder, unwritable

_GROUP_BYTES = 32 << 20
_GROUP_ROWS = 10_000
_SCALARS = frozenset((int, float, bool, type(None)))
_ADVICE = "The first samples set the columns and their types, unless write is given schema="


class ParquetEncoder(Encoder):
    def __init__(self, schema: Any) -> None:
        self._arrow = require("pyarrow", "parquet", "Writing Parquet files")
        self._parquet = require("pyarrow.parquet", "parquet", "Writing Parquet files")
        if not isinstance(schema, self._arrow.Schema | None):
            raise TypeError(f"write's schema must be a pyarrow.Schema, not {brief(schema)}.")
        self._schema: Any = schema
        self._rounds = schema is not None
        """Whoever asks for a float32 column wants its values rounded."""
        self._advice = f". {_ADVICE}" if schema is None else ""
        self._refusals = (self._arrow.ArrowException, TypeError, ValueError, OverflowError)
        self._writer: Any = None
        self._rows: list[dict[str, Any]] = []
        self._held = self._written = 0

    def encode(self, sample: Any, index: int) -> tuple[tuple[Any, int], int]:
        if not isinstance(sample, Mapping) or not sample:
            raise TypeError("a Parquet row is a dict from column names to values")
        record = _copy(sample)
        return record, record[1]

    def checksum(self, record: tuple[Any, int], before: int) -> int:
        try:
            return crc32(msgspec.msgpack.encode(record[0], enc_hook=_comparable), before)
        except (OverflowError, TypeError, ValueError):
            return crc32(ascii(record[0]).encode(), before)

    def schema(self) -> bytes:
        return bytes(self._schema.serialize())

    def resume(self, samples: int, schema: bytes | None) -> None:
        self._written = samples
        if schema and self._schema is None:
            self._schema = self._arrow.ipc.read_schema(self._arrow.py_buffer(schema))

    def begin(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, record: tuple[Any, int]) -> None:
        self._rows.append(record[0])
        self._held += record[1]
        if self._held >= _GROUP_BYTES or len(self._rows) >= _GROUP_ROWS:
            self._flush()

    def end(self) -> None:
        if self._rows:
            self._flush()
        self.abandon()

    def abandon(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _flush(self) -> None:
        try:
            table = self._table(self._rows)
        except self._refusals as error:
            raise self._culprit(error) from None
        self._schema = table.schema
        try:
            self._writer = self._writer or self._parquet.ParquetWriter(
                self._file, self._schema, compression="zstd", write_page_checksum=True
            )
            self._writer.write_table(table)
        except (self._arrow.ArrowNotImplementedError, self._arrow.ArrowInvalid) as error:
            raise FormatError(f"Cannot write the samples from {self._written:,} on: {error}") from None
        self._written += len(self._rows)
        self._rows, self._held = [], 0

    def _table(self, rows: list[dict[str, Any]]) -> Any:
        names = list(dict.fromkeys(name for row in rows for name in row))
        if self._schema is not None:
            if new := set(names).difference(self._schema.names):
                raise ValueError(f"there is no column {brief(min(new))}")
            names = self._schema.names
        columns = []
        for number, name in enumerate(names):
            values = [row.get(name) for row in rows]
            field = None if self._schema is None else self._schema.field(number)
            try:
                columns.append(column := self._arrow.array(values, field and field.type))
                self._check(values, column.type)
                if field and column.null_count and not field.nullable:
                    raise ValueError("a value is required")
            except self._refusals as error:
                raise ValueError(f"in column {brief(name)}, {str(error).rstrip('.')}") from None
        return self._arrow.table(columns, schema=self._schema, names=None if self._schema else names)

    def _check(self, values: Any, kind: Any) -> None:
        """Refuse what pyarrow would change without a word."""
        types = self._arrow.types
        if types.is_integer(kind):
            if not _integers(values):
                for value in values:
                    if value is not None and (isinstance(value, bool | np.bool_) or value != int(value)):
                        raise ValueError(f"{brief(value)} is not a whole number")
        elif types.is_floating(kind):
            self._check_floats(values, kind)
        elif types.is_dictionary(kind):
            self._check(values, kind.value_type)
        elif types.is_temporal(kind) or types.is_decimal(kind) or types.is_boolean(kind):
            self._check_returned(values, kind)
        elif wanted := self._python_type(kind):
            for value in values:
                if value is not None and not wanted(value):
                    raise ValueError(f"{brief(value)} would change as a {kind}")
        elif types.is_map(kind):
            for pairs in (list(dict(value).items()) for value in values if value is not None):
                self._check([key for key, _ in pairs], kind.key_type)
                self._check([item for _, item in pairs], kind.item_type)
        elif types.is_struct(kind):
            present = [value for value in values if isinstance(value, dict)]
            if new := {name for value in present for name in value} - {field.name for field in kind}:
                raise ValueError(f"there is no field {brief(min(new))}")
            for field in kind:
                self._check([value.get(field.name) for value in present], field.type)
        elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            for value in values:
                if isinstance(value, str | bytes | dict | set):
                    raise ValueError(f"{brief(value)} is not a list")
                if value is not None:
                    self._check(value, kind.value_type)

    def _python_type(self, kind: Any) -> Callable[[Any], bool] | None:
        """The test for values that a column of this type keeps as they are."""
        types = self._arrow.types
        if types.is_string(kind) or types.is_large_string(kind):
            return lambda value: isinstance(value, str)
        if types.is_binary(kind) or types.is_large_binary(kind):
            return lambda value: isinstance(value, bytes)
        return None

    def _check_floats(self, values: Any, kind: Any) -> None:
        dtype = np.dtype(f"float{kind.bit_width}")
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            if values.itemsize <= dtype.itemsize:
                return
        elif set(map(type, values)) <= {
            dtype.type,
            type(None),
            float if kind.bit_width == 64 else dtype.type,
        }:
            return
        given = [
            value.item() if isinstance(value, np.generic) else value for value in values if value is not None
        ]
        with np.errstate(over="ignore"):
            kept = np.array(given, dtype).tolist()
        for value, stored in zip(given, kept, strict=True):
            rounded = self._rounds and isinstance(value, float) and math.isfinite(stored)
            if isinstance(value, bool) or (value != stored and not rounded and not math.isnan(stored)):
                raise ValueError(f"{brief(value)} would change as a {kind}")

    def _check_returned(self, values: Any, kind: Any) -> None:
        """Units, time zones and scales are too many to foresee, so see what comes back."""
        if self._arrow.types.is_boolean(kind) and set(map(type, values)) <= {bool, np.bool_, type(None)}:
            return
        column = self._arrow.array(values, kind)
        for value, scalar in zip(values, column, strict=True):
            if isinstance(value, np.datetime64 | np.timedelta64):
                same = np.isnat(value) or value == self._arrow.array([scalar], kind).to_numpy(False)[0]
            else:
                same = value is None or _same(value, scalar.as_py())
            if not same:
                raise ValueError(f"{brief(value)} would change as a {kind}")

    def _culprit(self, error: Exception) -> FormatError:
        """Find the first row with which the rows do not make a table."""
        good, bad = 0, len(self._rows)
        while bad - good > 1:
            try:
                self._table(self._rows[: (middle := (good + bad) // 2)])
                good = middle
            except self._refusals as earlier:
                bad, error = middle, earlier
        return unwritable(self._written + good, self._rows[good], f"{error}{self._advice}")


def _same(given: Any, kept: Any) -> bool:
    if isinstance(given, datetime) and isinstance(kept, datetime) and given.tzinfo and kept.tzinfo:
        return not given - kept.astimezone(UTC)  # `==` is false for the hour that a zone has twice.
    return bool(given == kept)


def _comparable(value: Any) -> bytes | str:
    return value.tobytes() if isinstance(value, np.ndarray | np.generic) else repr(value)


def _integers(values: Any) -> bool:
    """Whether their types alone show that they are whole."""
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "iu"
    return set(map(type, values)) <= {int, type(None)}


def _copy(value: Any) -> tuple[Any, int]:
    """`value` as pyarrow takes it, and about how many bytes it has."""
    if isinstance(value, str):
        return value, 4 + (len(value) if value.isascii() else len(value.encode()))
    if isinstance(value, bytes | bytearray | memoryview):
        return (data := bytes(value)), 4 + len(data)
    if isinstance(value, Mapping):
        for name in value:
            if not isinstance(name, str):
                raise TypeError(f"Parquet's names are text, unlike {brief(name)}")
        parts, size = _copy(list(value.values()))
        return dict(zip(value, parts, strict=True)), size
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        if np.ma.is_masked(value):
            return _copy(value.tolist())
        array = np.asarray(value).copy()
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array, array.nbytes
        return _copy(
            list(array) if array.ndim > 1 or (array.ndim and array.dtype.kind in "mM") else array.tolist()
        )
    if isinstance(value, list | tuple):
        kind = tuple if isinstance(value, tuple) else list
        if _SCALARS.issuperset(map(type, value)):
            return kind(value), 8 * len(value)
        pairs = [_copy(part) for part in value]
        return kind(part for part, _ in pairs), sum(size for _, size in pairs)
    return value, 8

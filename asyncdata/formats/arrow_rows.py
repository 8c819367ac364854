"""What Arrow and Parquet share: choosing columns, and making Python rows of them in bounded steps."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from asyncdata.errors import Error, Fatal, FormatError
from asyncdata.formats.allowance import step_bytes
from asyncdata.formats.arrow_sizes import MemoryLimit, elements, integers, pyarrow, python_size, valid
from asyncdata.formats.arrow_tensors import reshaper
from asyncdata.formats.base import Parsed, RecordChunk, Source, damage

_STEP_BYTES = 8 << 20
_STEP_ROWS = 4096

_FAILURES = (OSError, ValueError, ArithmeticError, LookupError, TypeError, AttributeError, struct.error)
_NOT_A_TIME = np.iinfo(np.int64).min


class _NoColumn(FormatError, Fatal):
    """Probably a misspelling, for which `Skip` would leave out every file."""


def check_columns(format: Any) -> None:
    """Turn a frozen format's `columns` into a tuple of names."""
    if (columns := format.columns) is not None:
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        if not (names and all(isinstance(name, str) for name in names)):
            raise TypeError(f"{type(format).__name__}(columns=...) must be a list of names, not {columns!r}")
        object.__setattr__(format, "columns", tuple(dict.fromkeys(names)))


def choose_columns(
    source: Source, offset: int, present: Sequence[str], wanted: Sequence[str] | None
) -> list[str]:
    counts = Counter(present)
    for name in wanted or present:
        if not counts[name]:
            names = ", ".join(map(repr, present[:100]))
            raise _NoColumn(
                *damage(source, offset, f"there is no column {name!r}. The columns are: {names}.").args
            )
        if counts[name] > 1:
            raise damage(source, offset, f"two columns are named {name!r}. Leave them out with columns=.")
    return list(wanted or present)


@contextmanager
def decoding(source: Source, offset: int, what: str) -> Iterator[None]:
    """Report as damage whatever pyarrow makes of bad bytes. A lack of memory is not damage."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except pyarrow().ArrowNotImplementedError as error:
        raise damage(
            source, offset, f"{what} has something that pyarrow cannot read ({reason(error)})."
        ) from None
    except (pyarrow().ArrowException, *_FAILURES) as error:
        raise damage(source, offset, f"{what} is corrupt or cut short ({reason(error)}).") from None


def reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


class RowMaker:
    """Makes the rows of one file. A cursor is a count of rows."""

    def __init__(self, source: Source, schema: Any, names: Sequence[str]) -> None:
        self._source, self._names = source, names
        self._with_nanoseconds = {name for name in names if "[ns" in str(schema.field(name).type)}
        self._reshapers = {}
        for name in names:
            try:
                self._reshapers[name] = reshaper(schema.field(name))
            except _FAILURES as error:
                problem = f"column {name!r} cannot be read: {reason(error)}. Leave it out with columns=."
                raise damage(source, 0, problem) from None

    def rows(self, batch: Any, first: int, wanted: range, offset: int, limit: MemoryLimit) -> Parsed:
        """The `wanted` rows of a batch that lies at `offset`, and whose first has the number `first`."""
        batch.validate(full=True)
        start, stop = max(first, wanted.start), min(wanted.stop, first + len(batch))
        if start < stop:
            yield from self.some(
                batch.slice(start - first, stop - start), range(start + 1, stop + 1), offset, limit
            )

    def some(self, batch: Any, cursors: Sequence[int], offset: int, limit: MemoryLimit) -> Parsed:
        """All rows of a valid batch, which need not be neighbours in the file."""
        for start in range(0, len(batch), _STEP_ROWS):
            yield from self._step(
                batch.slice(start, _STEP_ROWS), cursors[start : start + _STEP_ROWS], offset, limit
            )

    def _step(self, part: Any, cursors: Sequence[int], offset: int, limit: MemoryLimit) -> Parsed:
        """Rows that are too large together, or of which one cannot be made, are taken in smaller parts."""
        sizes = {name: python_size(part.column(name)) for name in self._names}
        first = cursors[0] - 1
        count, size, most = len(part), sum(sizes.values()), step_bytes(_STEP_BYTES)
        if size > (min(most, limit.allowed) if count > 1 else limit.allowed):
            largest = max(sizes, key=sizes.__getitem__)
            made: list[Any] | str = limit.refusal(f"row {first}, with its column {largest!r},", size)
        else:
            made = self._make(part, first)
        if isinstance(made, list):
            yield RecordChunk(made, cursors)
        elif count == 1:
            yield damage(self._source, offset, made)
        else:
            step = max(1, count // max(2, size // most + 1))
            for start in range(0, count, step):
                yield from self._step(part.slice(start, step), cursors[start : start + step], offset, limit)

    def _make(self, part: Any, first: int) -> list[dict[str, Any]] | str:
        rows: list[dict[str, Any]] = [{} for _ in range(len(part))]
        for name in self._names:
            column = part.column(name)
            try:
                values = column.to_pylist()  # to_numpy would import pandas.
                if name in self._with_nanoseconds:
                    check_nanoseconds(column)
                if reshape := self._reshapers[name]:
                    values = list(map(reshape, values))
            except MemoryError:
                raise
            except (pyarrow().ArrowException, *_FAILURES) as error:
                return (
                    f"row {first} has a value in column {name!r}, of type {str(column.type)[:200]}, "
                    f"that Python cannot hold ({reason(error)}). Store it as another type, or leave it "
                    "out with columns=."
                )
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        return rows


def check_nanoseconds(column: Any) -> None:
    """Raise for the values that `to_pylist` changes without a word."""
    for leaf in leaves(column):
        if getattr(leaf.type, "unit", None) == "ns":
            numbers = integers(leaf, np.int64)[valid(leaf)]
            if isinstance(leaf.type, pyarrow().Time64Type) and (numbers % 1000).any():
                raise ValueError("datetime.time has no nanoseconds")
            if (numbers == _NOT_A_TIME).any():
                raise ValueError("pandas takes the lowest number for NaT")


def leaves(array: Any) -> Iterator[Any]:
    """The flat arrays of the values that a slice shows."""
    pa, kind = pyarrow(), array.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaves(array.storage)
    elif isinstance(kind, pa.DictionaryType):
        yield from leaves(array.dictionary_decode())
    elif isinstance(kind, pa.RunEndEncodedType):
        yield from leaves(array.values.slice(array.find_physical_offset(), array.find_physical_length()))
    elif isinstance(kind, pa.UnionType):
        for value in array:
            if value.is_valid:
                yield from leaves(pa.repeat(value.value, 1))
    elif isinstance(kind, pa.StructType):
        for index in range(kind.num_fields):
            yield from leaves(array.field(index))
    elif isinstance(kind, pa.MapType):
        yield from leaves(elements(array))
    elif kind.num_fields:
        yield from leaves(array.flatten())
    else:
        yield array

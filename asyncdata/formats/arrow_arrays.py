"""Arrow's columns as writable NumPy arrays in their own types, and the runs of rows that become those."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.formats.arrow_rows import check_nanoseconds
from asyncdata.formats.arrow_sizes import elements, integers, pyarrow, valid
from asyncdata.formats.arrow_tensors import reshaper
from asyncdata.formats.base import Parsed, RecordChunk
from asyncdata.order.randomness import Ints

_RUN_BYTES = 1 << 20
_RUNS_IN_GROUP = 16
"""Lanes that share a row group are dealt its runs, so a small one needs several too."""


@dataclass
class RowRun:
    """Neighbouring rows of one file, which `read` makes batches of."""

    table: Any
    url: str
    numbers: Ints
    """Each row's number in the file."""
    row_bytes: int
    """About what a row takes up. It follows from the file alone, since orders depend on it."""

    @property
    def nbytes(self) -> int:
        return len(self.numbers) * self.row_bytes


class RunMaker:
    """Cuts one row group into runs, whose borders do not depend on how many rows are decoded at once.

    A run's cursor is its border, whether or not a filter has kept the row before that.
    """

    def __init__(self, url: str, group: range, wanted: range, size: int, batch_rows: int) -> None:
        """`size` is about what the group decodes to."""
        self._url, self._row_bytes = url, max(8, size // len(group))
        step = max(1, min(_RUN_BYTES // self._row_bytes, max(batch_rows, len(group) // _RUNS_IN_GROUP)))
        first = wanted.start + step - (wanted.start - group.start) % step
        self._borders: Iterator[int] = iter(range(first, wanted.stop + step, step))
        self._stop, self._border = wanted.stop, min(next(self._borders), wanted.stop)
        self._batches: list[Any] = []
        self._numbers: list[Ints] = []

    def add(self, batch: Any, numbers: Ints, decoded: int) -> Parsed:
        """The runs that these rows complete, now that all before `decoded` have been seen."""
        runs, cursors, start = [], [], 0
        while start < len(numbers) or (self._batches and self._border <= decoded):
            if start < (stop := int(numbers.searchsorted(self._border))):
                self._batches.append(batch.slice(start, stop - start))
                self._numbers.append(numbers[start:stop])
                start = stop
            if self._border > decoded:
                break
            if self._batches:
                table = pyarrow().Table.from_batches(self._batches)
                runs.append(RowRun(table, self._url, np.concatenate(self._numbers), self._row_bytes))
                cursors.append(self._border)
                self._batches, self._numbers = [], []
            self._border = min(next(self._borders, self._stop), self._stop)
        if runs:
            yield RecordChunk(runs, cursors)


def from_numbers(numbers: Ints) -> Any:
    """`pyarrow.array` would import pandas."""
    pa = pyarrow()
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def to_arrays(column: Any, field: Any, size: int) -> list[Any]:
    """`to_array` for each `size` rows of a chunked column. Plain numbers are copied only once."""
    starts, column = range(0, len(column), size), pyarrow().concat_arrays(column.chunks)
    if not column.null_count and (dtype := _dtype(column.type)) is not None:
        whole = np.require(_view(column, dtype), requirements="W")
        return [whole[start : start + size] for start in starts]
    return [to_array(column.slice(start, size), field) for start in starts]


def to_array(array: Any, field: Any = None) -> Any:
    """A null is NaN or NaT if the type has that, and otherwise None in an array of objects."""
    pa, kind = pyarrow(), array.type
    if (dtype := _dtype(kind)) is not None:
        return _with_nulls(_view(array, dtype).copy(), array)
    if pa.types.is_boolean(kind):
        return _with_nulls(_view(array.cast(pa.uint8()), np.dtype(bool)).copy(), array)
    if pa.types.is_date32(kind):
        return _with_nulls(integers(array, np.int32).view("M8[D]"), array)
    if isinstance(kind, pa.DictionaryType):
        return to_array(array.dictionary_decode())
    if isinstance(kind, pa.StructType) and not _is_extension(field):
        return {each.name: to_array(values, each) for each, values in zip(kind, array.flatten(), strict=True)}
    if isinstance(kind, pa.FixedShapeTensorType) and not array.null_count:
        tensors = to_array(elements(array.storage)).reshape(len(array), *kind.shape)
        return (
            tensors.transpose(0, *(axis + 1 for axis in kind.permutation)).copy()
            if kind.permutation
            else tensors
        )
    if _is_list(kind) and not _is_extension(field) and _holds_numbers(kind):
        return _lists(array)
    if "[ns" in str(kind):
        check_nanoseconds(array)
    values = array.to_pylist()
    reshape = reshaper(field or pa.field("", kind))
    return np.fromiter(map(reshape, values) if reshape else values, object, len(array))


@lru_cache(maxsize=256)
def _primitive(name: str) -> np.dtype[Any] | None:
    kind, _, unit = name.partition(",")[0].removesuffix("]").partition("[")
    if kind in ("timestamp", "duration", "date64"):
        return np.dtype(f"{'m' if kind == 'duration' else 'M'}8[{unit}]")
    if kind.removeprefix("u") in ("int8", "int16", "int32", "int64"):
        return np.dtype(kind)
    return np.dtype(code) if (code := {"halffloat": "f2", "float": "f4", "double": "f8"}.get(kind)) else None


def _dtype(kind: Any) -> np.dtype[Any] | None:
    """NumPy's type with the same bytes, if there is one. Not all of pyarrow's types can be hashed."""
    return _primitive(str(kind))


def _view(array: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _with_nulls(values: NDArray[Any], array: Any) -> NDArray[Any]:
    if array.null_count:
        values = values if values.dtype.kind in "fmM" else values.astype(object)
        values[~valid(array)] = None  # NumPy makes NaN or NaT of it.
    return values


def _is_extension(field: Any) -> bool:
    return field is not None and b"ARROW:extension:name" in (field.metadata or {})


def _is_list(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _holds_numbers(kind: Any) -> bool:
    while _is_list(kind):
        kind = kind.value_type
    return _dtype(kind) is not None or bool(pyarrow().types.is_boolean(kind))


def _lists(array: Any) -> NDArray[Any]:
    """Lists of a fixed size make another axis. Others are an array of arrays, which share their memory."""
    flat, size = elements(array), getattr(array.type, "list_size", None)
    if size is not None and not array.null_count:
        values: NDArray[Any] = to_array(flat)
        return values.reshape(len(array), size, *values.shape[1:])
    if size is None:
        offsets = integers(array.offsets) if len(array) else np.zeros(1, np.int64)
        borders = (offsets - offsets[0]).tolist()
    else:
        borders = (np.arange(len(array) + 1) * size).tolist()
    if flat.null_count:  # Only the rows that have a null become objects.
        rows = (to_array(flat[part]) for part in map(slice, borders, borders[1:]))
        lists = np.fromiter(rows, object, len(array))
    else:
        lists = np.fromiter(
            map(to_array(flat).__getitem__, map(slice, borders, borders[1:])), object, len(array)
        )
    return _with_nulls(lists, array)

"""How much memory Arrow data will take, worked out before it is spent."""

import sys
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import require
from asyncdata.runtime.garbage import long_lived

ORDINARY_RATIO = 32
"""Data that grows less than this when decoded is as large as its file shows, and needs no limit."""

# About what Python needs for a value, a list and a dict.
_VALUE, _LIST, _DICT = 32, 64, 192

Numbers = NDArray[np.int64]


class MemoryLimit(NamedTuple):
    """What may be decoded at once from `stored` bytes of a file."""

    format: str
    max_decoded_bytes: int
    stored: int

    @property
    def allowed(self) -> int:
        return max(self.max_decoded_bytes, ORDINARY_RATIO * self.stored)

    def refusal(self, what: str, size: int) -> str:
        return (
            f"{what} would take about {size} bytes in memory, from {self.stored} in the file, which is over "
            f"{self.format}(max_decoded_bytes={self.max_decoded_bytes}). Raise that if there is room."
        )


def pyarrow(module: str = "pyarrow") -> Any:
    with nullcontext() if module in sys.modules else long_lived():
        return require(module, "parquet", "Reading Parquet and Arrow files")


def integers(array: Any, dtype: Any = None) -> Numbers:
    """An array's numbers, with anything in the place of a null. `to_numpy` would import pandas."""
    if not len(array):
        return np.zeros(0, np.int64)
    kind = np.dtype(dtype or str(array.type))
    return np.frombuffer(array.buffers()[1], kind, len(array), array.offset * kind.itemsize).astype(np.int64)


def valid(array: Any) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.ones(len(array), bool)
    skip = array.offset % 8
    bits = np.frombuffer(array.buffers()[0], np.uint8, (skip + len(array) + 7) // 8, array.offset // 8)
    return np.unpackbits(bits, bitorder="little")[skip : skip + len(array)].astype(bool)


def elements(array: Any) -> Any:
    """The values in a slice of lists or maps. `flatten` would copy them, and `values` ignores the slice."""
    if size := getattr(array.type, "list_size", None):
        return array.values.slice(array.offset * size, len(array) * size)
    if size == 0 or not len(array):
        return array.values.slice(0, 0)
    offsets = integers(array.offsets)
    return array.values.slice(int(offsets[0]), int(offsets[-1] - offsets[0]))


def python_size(array: Any) -> int:
    """About what `to_pylist` would take. Unlike `nbytes`, it counts a shared value each time it is used."""
    pa, kind, count = pyarrow(), array.type, len(array)
    if not count:
        return 0
    if isinstance(kind, pa.BaseExtensionType):
        return python_size(array.storage)
    if isinstance(kind, pa.DictionaryType):
        indices = integers(array.indices)[valid(array.indices)]
        return count * _VALUE + _repeated(array.dictionary, indices, np.ones_like(indices))
    if not kind.num_fields and not isinstance(kind, pa.StructType):
        lengths = _lengths(array)
        width = 0 if lengths is not None or pa.types.is_null(kind) else kind.bit_width // 8
        return count * max(_VALUE, width) + (0 if lengths is None else int(lengths.sum()))
    if isinstance(kind, pa.RunEndEncodedType):
        first, runs = array.find_physical_offset(), array.find_physical_length()
        ends = np.minimum(integers(array.run_ends.slice(first, runs)) - array.offset, count)
        return _repeated(array.values, np.arange(first, first + runs), np.diff(ends, prepend=0))
    if isinstance(kind, pa.DenseUnionType):
        _, codes, offsets = array.buffers()[:3]
        codes = np.frombuffer(codes, np.int8, count, array.offset)
        offsets = np.frombuffer(offsets, np.int32, count, 4 * array.offset).astype(np.int64)
        chosen = [offsets[codes == code] for code in kind.type_codes]
        return sum(_repeated(array.field(i), each, np.ones_like(each)) for i, each in enumerate(chosen))
    if isinstance(kind, pa.StructType | pa.UnionType):
        return count * _DICT + sum(python_size(array.field(i)) for i in range(kind.num_fields))
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        ranges = zip(integers(array.offsets).tolist(), integers(array.sizes).tolist(), strict=True)
        return count * _LIST + sum(python_size(array.values.slice(*each)) for each in ranges)
    return count * _LIST + python_size(elements(array))


def _repeated(values: Any, indices: Numbers, times: Numbers) -> int:
    """The size of some of the values, each taken so many times. Floats do not wrap around."""
    if not len(indices):
        return 0
    kind = values.type
    if (sizes := _lengths(values, indices)) is not None:
        return int(((sizes + _VALUE) * times.astype(float)).sum())
    if pyarrow().types.is_primitive(kind):
        return int(times.sum(dtype=float)) * _VALUE
    distinct, places = np.unique(indices, return_inverse=True)
    each = np.array([python_size(values.slice(index, 1)) for index in distinct.tolist()], float)
    return int((each[places] * times).sum())


def _lengths(array: Any, indices: Numbers | slice = slice(None)) -> Numbers | None:
    """The lengths of some strings or bytes, or None for another type."""
    name, count = str(array.type), len(array)
    if name in ("string_view", "binary_view"):
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * count, 16 * array.offset)[::4]
        return np.where(valid(array)[indices], lengths[indices], 0).astype(np.int64)
    if name.removeprefix("large_") not in ("string", "binary"):
        return None
    width = 8 if name.startswith("large_") else 4
    offsets = np.frombuffer(array.buffers()[1], f"i{width}", count + 1, width * array.offset)
    return np.asarray(offsets[1:][indices] - offsets[:-1][indices], np.int64)

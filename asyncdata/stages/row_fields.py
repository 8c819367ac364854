"""The fields of a row, which is a dict, or a tuple or list by number, and its token ids."""

import struct
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from asyncdata.errors import Error, brief
from asyncdata.order.randomness import Ints

_INT64 = np.dtype(np.int64)
_WORTH_THE_GIL = 1 << 19
"""A copy of so many bytes takes long enough to let other threads run. See `joined`."""


class MissingField(Error, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


def get_field(row: Any, field: Any) -> Any:
    if type(row) is dict or isinstance(row, Mapping):  # The first test is several times quicker.
        if field in row:
            return row[field]
        present = ", ".join(map(brief, list(row)[:50])) or "none"
        raise MissingField(f"There is no field {field!r}. The row's fields are: {present}.")
    if isinstance(row, tuple | list) and isinstance(field, int):
        if -len(row) <= field < len(row):
            return row[field]
        raise MissingField(f"There is no field {field}. The row has {len(row)} fields, numbered from 0.")
    raise TypeError(f"Expected a row with the field {field!r}, not the {type(row).__name__} {brief(row)}.")


def with_field(row: Any, field: Any, value: Any) -> Any:
    """A copy of the row. A number just past a tuple's end adds a field."""
    if isinstance(row, Mapping):
        return {**row, field: value}
    if isinstance(row, tuple | list) and field == len(row):
        return (*row, value) if isinstance(row, tuple) else [*row, value]
    get_field(row, field)
    values = list(row)
    values[field] = value
    return values if isinstance(row, list) else getattr(row, "_make", tuple)(values)


def token_ids(item: Any) -> Any:
    """A sequence of ids, or that of a row."""
    return get_field(item, "input_ids") if isinstance(item, Mapping) else item


def token_count(item: Any) -> int:
    """`len`, except that the number of a row's fields is never what is meant."""
    if isinstance(item, tuple) and any(isinstance(part, Sized) for part in item):
        raise TypeError("len would count this row's fields. Give a function that measures it.")
    return len(token_ids(item))


def id_array(ids: Any) -> Ints:
    if type(ids) is list and ids and type(ids[0]) is int:
        with suppress(struct.error):  # Quicker than NumPy, which first looks for the type.
            return np.frombuffer(bytearray(struct.pack(f"{len(ids)}q", *ids)), _INT64)
    if isinstance(ids, str):
        raise TypeError("Expected token ids, not text. Put tokenize before this stage.")
    array = np.frombuffer(ids, np.uint8) if isinstance(ids, bytes) else np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"Token ids must be one sequence of whole numbers, not {brief(ids)}.")
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and int(array.max()) >> 63:
        raise ValueError(f"The token id {array.max()} does not fit int64.")
    return array.astype(np.int64, copy=False)


def are_id_arrays(items: list[Any]) -> bool:
    """Whether `id_array` would give each as it is."""
    return all(type(item) is np.ndarray and item.dtype is _INT64 and item.ndim == 1 for item in items)


def joined(arrays: Iterable[NDArray[Any]], dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """Arrays of this type, end to end. The result is read-only.

    This copies through bytes, which keeps the GIL. NumPy lets go of it for each copy of over 500
    numbers, and getting it back from the other stages costs more than the copy.
    """
    parts: Any = list(arrays)
    try:
        return np.frombuffer(b"".join(parts), dtype)
    except TypeError:  # One has gaps between its numbers.
        return np.frombuffer(b"".join([array.tobytes() for array in parts]), dtype)


def copied_rows(table: Ints, together: int) -> list[Ints]:
    """Copies of its rows, with one allocation for so many. A row in a shuffle keeps all of that alive."""
    rows: list[Ints] = []
    view, width = table.data, table.shape[1]
    for start in range(0, len(table), together):
        some = view[start : start + together]
        if some.nbytes >= _WORTH_THE_GIL:
            rows.extend(np.array(some))
        elif len(some) > 1:
            rows.extend(np.ndarray((len(some), width), _INT64, bytearray(some)))
        else:
            rows.append(np.ndarray(width, _INT64, bytearray(some)))
    return rows

"""Data in memory, read by row position: sequences, arrays, tables and their columns.

A table's own indexing takes labels or gives columns. Its library is never imported here.
"""

from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from asyncdata.errors import brief

Reader = Callable[[Any, Sequence[int]], list[Any]]


def is_a(value: Any, package: str, *names: str) -> bool:
    """Whether it is an instance of one of these classes of a package, which need not be installed."""
    return any(
        base.__name__ in names and base.__module__.partition(".")[0] == package
        for base in type(value).__mro__
    )


def is_frame(data: Any) -> bool:
    return (
        is_a(data, "pandas", "DataFrame")
        or is_a(data, "polars", "DataFrame")
        or is_a(data, "pyarrow", "Table", "RecordBatch")
    )


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) or is_a(data, "torch", "Tensor")


def reader(data: Any) -> Reader | None:
    """What gives the rows at some positions, or None for a dataset, whose lookups may block."""
    if type(data) in (list, tuple, range, np.ndarray):
        return by_index
    if is_a(data, "pandas", "DataFrame"):
        return _pandas_rows
    if is_a(data, "pandas", "Series"):
        return _pandas_values
    if is_a(data, "polars", "DataFrame"):
        return lambda frame, indexes: list(frame[list(indexes), :].to_dicts())
    if is_a(data, "polars", "Series"):
        return lambda series, indexes: list(series.gather(list(indexes)).to_list())
    if is_a(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return _arrow_rows
    return _dict_rows if _has_names(data) else None


def has_labels(data: Any) -> bool:
    """Whether it is a pandas column whose own indexing does not go by position."""
    return is_a(data, "pandas", "Series") and not np.array_equal(data.index, np.arange(len(data)))


def row_count(data: Any) -> int:
    return len(next(iter(data.values())) if _has_names(data) else data)


def check_columns(data: Any) -> None:
    """Refuse a table whose rows cannot be dicts, and a mapping that is no table."""
    if is_frame(data):
        names = list(data.schema.names if hasattr(data, "num_columns") else data.columns)
        if len(set(names)) < len(names) or (len(data) and not names):
            raise ValueError(f"items needs a table with columns of different names, not {brief(names)}.")
    elif _has_names(data):
        if not (isinstance(data, dict | UserDict) and all(map(_is_column, data.values()))):
            raise TypeError(
                "items reads a mapping only if it is a dict of columns, such as lists or arrays. For its "
                "entries, pass list(data.values()) or list(data.items())."
            )
        if len(lengths := {len(column) for column in data.values()}) > 1:
            raise ValueError(
                f"items reads a dict as columns, but these have from {min(lengths):,} to {max(lengths):,} "
                "rows. For its entries, pass list(data.values()) or list(data.items())."
            )


def by_index(data: Any, indexes: Sequence[int]) -> list[Any]:
    if isinstance(indexes, range):
        return list(data[indexes.start : indexes.stop : indexes.step])
    return [data[index] for index in indexes]


def _has_names(data: Any) -> bool:
    return isinstance(data, Mapping) and not isinstance(next(iter(data), 0), Integral)


def _is_column(data: Any) -> bool:
    return not isinstance(data, Mapping) and (is_array(data) or reader(data) is not None)


def _dict_rows(table: Mapping[Any, Any], indexes: Sequence[int]) -> list[Any]:
    columns = [(reader(column) or by_index)(column, indexes) for column in table.values()]
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def _pandas_rows(frame: Any, indexes: Sequence[int]) -> list[Any]:
    part = frame.iloc[list(indexes)]
    rows: list[Any] = part.to_dict("records")
    for name, column in part.items():
        for place in _nulls(column):
            rows[place][name] = None
    return rows


def _pandas_values(series: Any, indexes: Sequence[int]) -> list[Any]:
    values = list((part := series.iloc[list(indexes)]).array)
    for place in _nulls(part):
        values[place] = None
    return values


def _nulls(column: Any) -> list[int]:
    """Where it lacks a value, which pandas may give as a float although the column has none."""
    return [] if column.dtype.kind in "fc" else list(np.flatnonzero(column.isna()).tolist())


def _arrow_rows(data: Any, indexes: Sequence[int]) -> list[Any]:
    if isinstance(indexes, range) and indexes.step == 1:
        return list(data.slice(indexes.start, len(indexes)).to_pylist())
    # `take` would first join all of a column's chunks, and lacks some types.
    return [data.slice(index, 1).to_pylist()[0] for index in indexes]

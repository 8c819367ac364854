"""The fields of a row: a dict, or a tuple or list by number."""

from collections.abc import Mapping, Sized
from typing import Any

from asyncdata.errors import Error, brief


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

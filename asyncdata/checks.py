"""Argument checks, made when a stage is built."""

import json
import math
import operator
import re
from collections.abc import Collection, Hashable, Iterable
from numbers import Real
from typing import Any

from asyncdata.errors import brief


def whole(what: str, value: Any, least: int | None = 1) -> int:
    """`value` as a plain int, which JSON can hold."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be a whole number, not {brief(value)}.")
    if least is not None and value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}.")
    return operator.index(value)


def positive(what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {brief(value)}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{what} must be above zero and finite, not {value}.")
    return float(value)


def function(what: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{what} must be a function, not {brief(value)}.")


def key(what: str, value: Any) -> Any:
    if callable(value) or not isinstance(value, Hashable):
        raise TypeError(f"{what} must be one name or number, not {brief(value)}.")
    return value


def shares(what: str, values: Any) -> tuple[float, ...]:
    """Weights, of which some may be zero."""
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{what} must be a list or a dict of numbers, not {brief(values)}.")
    weights = list(values.tolist() if hasattr(values, "tolist") else values)
    for weight in weights:
        if not isinstance(weight, Real):
            raise TypeError(f"{what} must be numbers, not {brief(weight)}.")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"{what} must be finite and not negative, but one is {weight}.")
    if not any(weights):
        raise ValueError(f"{what} must not all be zero, as in {brief(weights)}.")
    return tuple(map(float, weights))


def choice(what: str, value: Any, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {brief(value)}.")


def json_text(what: str, value: Any) -> str:
    """`value` as JSON, which is refused if it would not come back the same."""
    try:
        text = json.dumps(value, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be a JSON value, not {brief(value)}: {error}") from None
    if _has_other_keys(value):
        raise TypeError(f"{what} must have str keys only, as JSON would change {brief(value)}.")
    return text


def _has_other_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return any(not isinstance(key, str) or _has_other_keys(part) for key, part in value.items())
    return isinstance(value, list | tuple) and any(map(_has_other_keys, value))


def byte_count(what: str, value: Any) -> int:
    """A number of bytes, given as a number or as text such as "256MiB"."""
    if not isinstance(value, str):
        return whole(what, value)
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    if not match:
        raise ValueError(f"{what} must be a size such as '256MiB' or '2GB', not {brief(value)}.")
    number, prefix, binary = match.groups()
    return whole(what, int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")))

"""Argument checks, made when a stage is built."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

from asyncdata.core.wording import brief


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


def choice(what: str, value: Any, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {brief(value)}.")

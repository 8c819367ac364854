"""The part of a filter that statistics can be trusted with.

A row group's least and greatest values leave out NaN, and do not tell 0.0 from -0.0. pyarrow takes them
for the whole truth. So it gets a looser filter, of tests that NaN fails and that treat both zeros alike.
"""

import operator
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from asyncdata.formats.arrow_sizes import pyarrow

Path = tuple[str, ...]

_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class Term(NamedTuple):
    """A call of a function, or else a column or a constant."""

    function: str | None = None
    arguments: tuple["Term", ...] = ()
    path: Path = ()
    constant: Any = None
    """For a call, its options."""


def parse(steps: Iterator[tuple[str, str]], constants: Any) -> Term:
    """From Arrow's serial form of an expression."""
    calls: list[list[Term]] = [[]]
    options = None
    for kind, value in steps:
        if kind == "call":
            calls.append([])
        elif kind == "options":
            options = constants.column(int(value))[0]
        elif kind == "end":
            term, options = Term(value, tuple(calls.pop()), constant=options), None
            calls[-1].append(term)
        elif kind == "literal":
            calls[-1].append(Term(constant=constants.column(int(value))[0]))
        elif kind == "field_ref":
            calls[-1].append(Term(path=(value,)))
        else:
            calls[-1].append(Term(path=tuple(name for _, name in islice(steps, int(value)))))
    return calls[0][0]


def has_floats(schema: Any, path: Path) -> bool:
    kind = pyarrow().struct(schema)
    for name in path:
        kind = kind.field(name).type
    while inner := getattr(kind, "storage_type", None) or getattr(kind, "value_type", None):
        kind = inner
    return bool(pyarrow().types.is_floating(kind))


def loosened(term: Term, floats: set[Path], verdict: bool = True) -> Any:
    """An expression that holds for each row of which `term` gives that verdict, and maybe for others."""
    compute, name = pyarrow("pyarrow.compute"), term.function
    if name == "invert":
        return loosened(term.arguments[0], floats, not verdict)
    if name in ("and_kleene", "or_kleene"):
        left, right = (loosened(each, floats, verdict) for each in term.arguments)
        return left & right if (name == "and_kleene") == verdict else left | right
    if (test := _test(term, floats, verdict)) is None:
        return compute.scalar(True)
    return test if verdict else ~test


def _test(term: Term, floats: set[Path], verdict: bool) -> Any:
    """The term as an expression, if it is a plain test of one column that statistics can decide."""
    compute, name = pyarrow("pyarrow.compute"), term.function
    paths = [each.path for each in term.arguments if each.path]
    if len(paths) != 1 or any(each.function for each in term.arguments):
        return None
    column, is_float = compute.field(*paths[0]), paths[0] in floats
    if name in _COMPARISONS:
        sides = (column if each.path else compute.scalar(each.constant) for each in term.arguments)
        return None if is_float and verdict == (name == "not_equal") else _COMPARISONS[name](*sides)
    if name == "is_valid":
        return column.is_valid()
    if name == "is_null" and not (term.constant and term.constant["nan_is_null"].as_py()):
        return column.is_null()
    if name == "is_in" and not (values := term.constant["value_set"].values).null_count:
        if is_float and not (verdict and all(each == each and each != 0 for each in values.to_pylist())):
            return None
        return column.isin(values)
    return None

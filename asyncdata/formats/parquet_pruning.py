"""The part of a filter that statistics can be trusted with.

A row group's least and greatest values leave out NaN, and do not tell 0.0 from -0.0. pyarrow takes them
for the whole truth. So it gets a looser filter, whose tests of floats fail NaN and treat both zeros alike.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from asyncdata.formats.arrow_sizes import pyarrow

Path = tuple[str, ...]
Step = tuple[str, str]
"""Of Arrow's serial form of an expression. A call's arguments and options lie between "call" and "end"."""

_LOGIC = ("invert", "and_kleene", "or_kleene")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def paths_in(steps: list[Step]) -> list[Path]:
    paths, rest = list[Path](), iter(steps)
    for kind, value in rest:
        if kind == "field_ref":
            paths.append((value,))
        elif kind == "nested_field_ref":
            paths.append(tuple(name for _, name in islice(rest, int(value))))
    return paths


def has_floats(schema: Any, path: Path) -> bool:
    kind = pyarrow().struct(schema)
    for name in path:
        kind = kind.field(name).type
    while inner := getattr(kind, "storage_type", None) or getattr(kind, "value_type", None):
        kind = inner
    return bool(pyarrow().types.is_floating(kind))


def loosened(steps: list[Step], constants: Any, floats: set[Path]) -> Any:
    """The expression, with each test that statistics cannot decide taken to come out in the row's favour."""
    kept, rest, verdict = list[Step](), iter(steps), True
    for step in rest:
        if step[0] in ("call", "end") and step[1] in _LOGIC:
            verdict ^= step[1] == "invert"
            kept.append(step)
            continue
        test = _term(step, rest)
        is_safe = floats.isdisjoint(paths_in(test)) or _is_decided(test, constants, verdict)
        kept += test if is_safe else [("literal", str(constants.num_columns + verdict))]
    pa = pyarrow()
    columns = [*constants.columns, pa.array([False]), pa.array([True])]
    table, serial = pa.table(columns, [""] * len(columns)), pa.BufferOutputStream()
    with pa.ipc.new_file(serial, table.schema.with_metadata(pa.KeyValueMetadata(kept))) as writer:
        writer.write(table)
    load, _ = pyarrow("pyarrow.compute").scalar(True).__reduce__()
    return load(serial.getvalue())


def _term(first: Step, rest: Iterator[Step]) -> list[Step]:
    """The steps of one call, column or constant."""
    steps, depth = [first], int(first[0] == "call")
    if first[0] == "nested_field_ref":
        steps += islice(rest, int(first[1]))
    while depth:
        steps.append(step := next(rest))
        depth += (step[0] == "call") - (step[0] == "end")
    return steps


def _is_decided(test: list[Step], constants: Any, verdict: bool) -> bool:
    """Whether it is a plain test of one column of floats, for which statistics can rule out that verdict."""
    name, rest = test[0][1], iter(test[1:-1] if test[0][0] == "call" else ())
    parts = [_term(step, rest) for step in rest]
    columns = [each for each in parts if paths_in(each)]
    if len(columns) != 1 or columns[0][0][0] == "call":
        return False
    if name in _COMPARISONS:
        return verdict != (name == "not_equal")
    if name not in ("is_null", "is_in"):
        return name == "is_valid"
    kind, value = test[-2]
    options = constants.column(int(value))[0].as_py() if kind == "options" else {}
    if name == "is_null":
        return not options.get("nan_is_null")
    return verdict and all(each and each == each for each in options["value_set"])

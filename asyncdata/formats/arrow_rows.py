"""What Parquet and Arrow files share: choosing columns, and making Python rows of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from asyncdata.errors import Error, Fatal, FormatError, require
from asyncdata.formats.base import Records, Source, damage

_STEP_BYTES = 3 << 20
_STEP_ROWS = 4096


class _NoColumn(FormatError, Fatal):
    """Probably a misspelling, for which `Skip` would leave out every file."""


def pyarrow(module: str = "pyarrow") -> Any:
    return require(module, "parquet", "Reading Parquet and Arrow files")


def check_columns(format: Any) -> None:
    """Turn a frozen format's `columns` into a tuple of names."""
    if (columns := format.columns) is not None:
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        if not (names and all(isinstance(name, str) for name in names)):
            raise TypeError(f"{type(format).__name__}(columns=...) must be a list of names, not {columns!r}")
        object.__setattr__(format, "columns", tuple(dict.fromkeys(names)))


def choose(source: Source, offset: int, present: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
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
    """Report as damage whatever pyarrow makes of bad bytes."""
    try:
        yield
    except Error:
        raise
    except (
        pyarrow().ArrowException,
        OSError,
        ValueError,
        OverflowError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        reason = " ".join(str(error).split())[:300]
        raise damage(
            source, offset, f"{what} is corrupt, cut short or has a value that Python cannot hold ({reason})."
        ) from None


def rows_of(batch: Any, names: Sequence[str], first: int, wanted: range) -> Iterator[Records]:
    """The `wanted` rows of a batch whose first has the number `first`. A cursor is a count of rows."""
    batch.validate(full=True)
    step = max(1, min(_STEP_ROWS, len(batch) * _STEP_BYTES // max(batch.nbytes, 1)))
    stop = min(wanted.stop, first + len(batch))
    for start in range(max(first, wanted.start), stop, step):
        part = batch.slice(start - first, min(step, stop - start))
        rows: list[dict[str, Any]] = [{} for _ in range(len(part))]
        for name in names:
            values = part.column(name).to_pylist()  # to_numpy would import pandas.
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        yield Records(rows, range(start + 1, start + len(part) + 1))

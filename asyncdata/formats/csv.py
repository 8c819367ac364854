"""CSV and TSV."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Ready, Records, Source, check_limits, damage
from asyncdata.formats.csv_layout import DELIMITERS, Layout, find_layout
from asyncdata.formats.csv_rows import Unfinished, rows
from asyncdata.formats.head import open_text

_MISSING = frozenset({"", "na", "n/a", "null", "none"})
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_CONVERTERS: dict[type, Callable[[str], Any]] = {int: int, float: float, bool: _TRUTHS.__getitem__}


@dataclass(frozen=True, kw_only=True)
class Csv(Format):
    """Each row as a dict of strings, or as a tuple with `header=False`.

    Args:
        delimiter: What separates cells. None finds a comma, semicolon, tab or bar in each file.
        header: Whether the first row names the columns, or the names for a file without such a row.
        types: `int`, `float`, `bool` or `str` for some columns, by name or, with `header=False`, by index.
        quote: What encloses a cell that holds delimiters or line endings. None if cells are never quoted.
        skip_lines: How many lines come before the table. None leaves out what is plainly a title.
        max_record_bytes: The longest row, with its ending.
        max_header_bytes: How far into the file the first row must end.
    """

    delimiter: str | None = None
    header: bool | Sequence[str] = True
    types: Mapping[Any, type] | None = field(default=None, hash=False)
    quote: str | None = '"'
    skip_lines: int | None = None
    max_record_bytes: int = 64 << 20
    max_header_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_header_bytes")
        for name, mark in ("delimiter", self.delimiter), ("quote", self.quote):
            if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in "\r\n"):
                raise ValueError(f"Csv({name}=...) must be None or one character within a line, not {mark!r}")
        if self.quote is not None and self.quote == self.delimiter:
            raise ValueError("Csv(delimiter=..., quote=...) must be different characters")
        if self.skip_lines is not None and (type(self.skip_lines) is not int or self.skip_lines < 0):
            raise ValueError(f"Csv(skip_lines=...) must be None or a count, not {self.skip_lines!r}")
        if not isinstance(names := self.header, bool):
            if not isinstance(names, list | tuple) or {type(name) for name in names} != {str}:
                raise TypeError(f"Csv(header=...) must be True, False or a list of names, not {names!r}")
            if len(set(names)) < len(names):
                raise ValueError(f"Csv(header=...) repeats a name: {names!r}")
            object.__setattr__(self, "header", tuple(names))
        if self.types is not None:
            key, example = (str, "'id'") if self.header else (int, "0")
            if not isinstance(self.types, Mapping) or not all(
                type(column) is key and kind in (str, *_CONVERTERS) for column, kind in self.types.items()
            ):
                raise TypeError(
                    f"Csv(types=...) must map columns to int, float, bool or str, as in {{{example}: int}},"
                    f" not {self.types!r}"
                )
            object.__setattr__(self, "types", dict(sorted(self.types.items())))

    def describe(self) -> str:
        options = {name: getattr(self, name) for name in ("delimiter", "header", "quote", "skip_lines")}
        changed = [f"{name}={value!r}" for name, value in options.items() if value != getattr(Csv, name)]
        if self.types:
            changed.append(f"types={ {column: kind.__name__ for column, kind in self.types.items()} }")
        return f"csv({', '.join(changed)})" if changed else "csv"

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        name = "tsv" if self.delimiter == "\t" else "csv"
        with open_text(source, cursor, self.max_header_bytes, name) as (head, feed):
            if (layout := find_layout(self, source, head)) is None:
                return
            columns = _Columns(self, source, layout)
            feed.skip_to(layout.start)

            def fault(start: int, line: int, problem: str) -> FormatError:
                return damage(source, start, problem, None if cursor else layout.lines + line + 1)

            ready, width = Ready(), columns.width
            try:
                for row in rows(
                    feed, head.encoding, layout.delimiter, self.quote, self.max_record_bytes, width
                ):
                    if row is None:
                        yield from ready.flush()
                        continue
                    start, end, line, cells, problem = row
                    if not problem:
                        if not cells or (len(cells) == 1 < width and cells[0].isspace()):
                            continue
                        try:
                            ready.items.append(columns.record(cells))
                            ready.cursors.append(end)
                            continue
                        except ValueError as error:
                            problem = str(error)
                    yield from ready.flush()
                    yield fault(start, line, problem)
            except Unfinished as rest:
                yield from ready.flush()
                problem = (
                    f"the row is longer than Csv(max_record_bytes={self.max_record_bytes})."
                    if rest.too_long
                    else "the file ends within a quoted cell, so it may be cut short."
                )
                hint = " If quotes are ordinary text, pass Csv(quote=None)." if self.quote else ""
                raise fault(rest.start, rest.line, problem + hint) from None


@dataclass(frozen=True, kw_only=True)
class Tsv(Csv):
    """What the name "tsv" stands for. Its tab is only presumed, so a header that belies it is refused."""

    delimiter: str | None = "\t"


class _Columns:
    """Makes records of one file's rows."""

    def __init__(self, format: Csv, source: Source, layout: Layout) -> None:
        first = layout.first
        self._delimiter = layout.delimiter
        self._names = first.cells if format.header is True else format.header or None
        keys: Sequence[Any] = self._names or range(len(first.cells))
        self.width = len(keys)
        if isinstance(format, Tsv) and self.width == 1 and (others := set(first.cells[0]) & set(DELIMITERS)):
            problem = (
                f"the header has no tab between cells. Pass Csv(delimiter={min(others)!r}) or, if the table"
                " has one column, Csv(delimiter='\\t')."
            )
            raise damage(source, first.start, problem)
        if repeated := [name for name, count in Counter(keys).items() if count > 1]:
            problem = (
                f"the header has more than one column named {reprlib.repr(repeated[0])}. Name the columns"
                " with Csv(header=[...], skip_lines=...), or pass Csv(header=False) if this row is data."
            )
            raise damage(source, first.start, problem)
        types = format.types or {}
        if unknown := [column for column in types if column not in keys]:
            problem = f"Csv(types=...) names {unknown[0]!r}, but the columns are {reprlib.repr(list(keys))}."
            raise damage(source, first.start, problem)
        self._typed = [
            (keys.index(column), column, kind) for column, kind in types.items() if kind is not str
        ]

    def record(self, cells: list[Any]) -> Any:
        if len(cells) != self.width:
            found = "more" if len(cells) > self.width else len(cells)
            raise ValueError(
                f"the table has {self.width} column(s) separated by {self._delimiter!r}, and this row has"
                f" {found}. If the row is sound, pass Csv(delimiter=...), or Csv(skip_lines=...) for lines"
                " above the table."
            )
        for index, column, kind in self._typed:
            text = cells[index].strip().lower()
            try:
                cells[index] = None if text in _MISSING else _CONVERTERS[kind](text)
            except (KeyError, ValueError):
                value = reprlib.repr(cells[index])
                raise ValueError(
                    f"column {column!r} holds {value}, which is no {kind.__name__}, as Csv(types=...) asks."
                ) from None
        return dict(zip(self._names, cells, strict=False)) if self._names else tuple(cells)

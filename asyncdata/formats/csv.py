"""CSV and TSV: finds the table in a file, and makes records of its rows."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from asyncdata.formats.base import (
    BlankLines,
    Format,
    OneByOne,
    Parsed,
    Source,
    Unreadable,
    check_limits,
    chunked,
    damage,
)
from asyncdata.formats.csv_header import MISSING, count_titles, datum_in_header, is_plainly_title
from asyncdata.formats.csv_rows import AUTO, Dialect, Row, split_rows
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.text import BARE_CR, CR, TextHead, open_text

_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_CONVERTERS: dict[type, Callable[[str], Any]] = {int: int, float: float, bool: _TRUTHS.__getitem__}

_DELIMITERS = ",;\t|"
_OFTEN_UNQUOTED = "\t|"
"""Writers choose these so as to need no quotes. With the others, RFC 4180 is trusted."""

_REPEATED_HEADER = (
    "the row repeats the header, as where files were joined. Pass Csv(header=True) to get it as a record,"
    " which filter can drop."
)
_EMPTY_CELLS = (
    "the row has only empty cells. Pass Csv(keep_blank=False) to leave out such rows, or Csv(keep_blank=True)"
    " if they are records whose values are missing."
)

_SAMPLE_ROWS = 32
_CHUNK_BYTES = 256 << 10


@dataclass(frozen=True, kw_only=True)
class Csv(Format):
    """Each row as a dict of strings, or as a tuple with `header=False`.

    Args:
        delimiter: What separates cells. None finds a comma, semicolon, tab or bar in each file.
        header: Whether the first row names the columns, or the names for a file without such a row. None is
            True, but refuses a first row that looks like data.
        types: `int`, `float`, `bool` or `str` for some columns, by name or, with `header=False`, by index.
        quote: What encloses a cell that holds delimiters or line endings. None if cells are never quoted.
            "auto" is the double quote, but refuses one that may be text and would join rows.
        escape: What stands before a quote within a quoted cell. None if only doubling is used. "auto" takes
            a backslash, as Spark writes it, where rows cannot be read without.
        skip_lines: How many lines come before the table. None leaves out what is plainly a title.
        keep_blank: Whether a row of several empty cells is a record. None refuses one.
        html: Accept a file that begins like an HTML page, which is otherwise taken for a failed download.
        max_record_bytes: The longest row, with its ending.
        max_header_bytes: How far into the file the first row must end.
    """

    delimiter: str | None = None
    header: bool | Sequence[str] | None = None
    types: Mapping[Any, type] | None = field(default=None, hash=False)
    quote: str | None = AUTO
    escape: str | None = AUTO
    skip_lines: int | None = None
    keep_blank: bool | None = None
    html: bool = False
    max_record_bytes: int = 64 << 20
    max_header_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_header_bytes")
        escape = None if self.escape == AUTO else self.escape
        marks = {"delimiter": self.delimiter, "quote": self._quote, "escape": escape}
        for name, mark in marks.items():
            if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in "\r\n"):
                raise ValueError(f"Csv({name}=...) must be None or one character within a line, not {mark!r}")
        if len(given := [mark for mark in marks.values() if mark]) > len(set(given)):
            raise ValueError("Csv(delimiter=..., quote=..., escape=...) must be different characters")
        if self.skip_lines is not None and (type(self.skip_lines) is not int or self.skip_lines < 0):
            raise ValueError(f"Csv(skip_lines=...) must be None or a count, not {self.skip_lines!r}")
        if not isinstance(self.keep_blank, bool | None):
            raise TypeError(f"Csv(keep_blank=...) must be True, False or None, not {self.keep_blank!r}")
        if not isinstance(names := self.header, bool | None):
            if not isinstance(names, list | tuple) or {type(name) for name in names} != {str}:
                raise TypeError(f"Csv(header=...) must be True, False or a list of names, not {names!r}")
            if len(set(names)) < len(names):
                raise ValueError(f"Csv(header=...) repeats a name: {names!r}")
            object.__setattr__(self, "header", tuple(names))
        if self.types is not None:
            key, example = (str, "'id'") if self.header is not False else (int, "0")
            if not isinstance(self.types, Mapping) or not all(
                type(column) is key and kind in (str, *_CONVERTERS) for column, kind in self.types.items()
            ):
                raise TypeError(
                    f"Csv(types=...) must map columns to int, float, bool or str, as in {{{example}: int}},"
                    f" not {self.types!r}"
                )
            object.__setattr__(self, "types", dict(sorted(self.types.items())))

    def describe(self) -> str:
        # Each option's value and its usual one. To confirm a default moves no row.
        options = {
            "delimiter": (self.delimiter, None),
            "header": (self._has_header or self.header, True),
            "quote": (self._quote, '"'),
            "escape": (self.escape or AUTO, AUTO),
            "skip_lines": (self.skip_lines, None),
            "keep_blank": (self.keep_blank is not False, True),
        }
        changed = [f"{name}={value!r}" for name, (value, usual) in options.items() if value != usual]
        if self.types:
            changed.append(f"types={ {column: kind.__name__ for column, kind in self.types.items()} }")
        return f"csv({', '.join(changed)})" if changed else "csv"

    @property
    def name(self) -> str:
        return "tsv" if self.delimiter == "\t" else "csv"

    @property
    def _has_header(self) -> bool:
        return self.header is None or self.header is True

    @property
    def _quote(self) -> str | None:
        return '"' if self.quote == AUTO else self.quote

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        with open_text(source, cursor, self.max_header_bytes, self.name) as (head, stream):
            if (table := find_table(self, source, head)) is not None:
                yield from self.read(source, head, stream, table, numbered=not cursor)

    def read(
        self, source: Source, head: TextHead, stream: ByteStream, table: "Table", numbered: bool
    ) -> Parsed:
        """The records below the header, from where the stream stands."""
        first = table.rows[0]
        columns = Columns(self, source, table)
        stream.skip_to((first.end or 0) if self._has_header else first.start)
        line = len(head.encoding.line_ends(head.data[: stream.offset])) + 1
        rows = split_rows(stream, head.encoding, table.dialect, self.max_record_bytes, line)
        return chunked(columns.records(rows, numbered))


@dataclass(frozen=True, kw_only=True)
class Tsv(Csv):
    """What the name "tsv" stands for. Its tab is only presumed, so a header that belies it is refused."""

    delimiter: str | None = "\t"


class Columns:
    """Makes records of one file's rows."""

    def __init__(self, format: Csv, source: Source, table: "Table") -> None:
        first = table.rows[0]
        self._source = source
        self._delimiter = table.dialect.delimiter
        self._doubts_quotes = format.quote == AUTO and self._delimiter in _OFTEN_UNQUOTED
        given = None if isinstance(format.header, bool) else format.header
        self._names = first.cells if format._has_header else given
        keys: Sequence[Any] = self._names or range(len(first.cells))
        self._width = len(keys)
        self._header = first.cells if format.header is None and self._width > 1 else None
        self._padding = _padding(format, table.rows)
        is_sheet = len(self._padding) > 1  # One with unused columns has unused rows too.
        self._keep_blank = False if is_sheet and format.keep_blank is None else format.keep_blank
        if (
            isinstance(format, Tsv)
            and self._width == 1
            and (others := set(first.cells[0]) & set(_DELIMITERS))
        ):
            problem = (
                f"the header has no tab between cells. Pass Csv(delimiter={min(others)!r}) or, if the table"
                " has one column, Csv(delimiter='\\t')."
            )
            raise damage(source, first.start, problem)
        if repeated := [name for name, count in Counter(self._named(keys)).items() if count > 1]:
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

    def _named(self, cells: Sequence[Any]) -> list[Any]:
        return [cell for index, cell in enumerate(cells) if index not in self._padding]

    def records(self, rows: Iterator[Row], numbered: bool) -> OneByOne:
        """Errors name a line only if `numbered`, since a resume cannot tell its number."""
        chunk_end, blanks = 0, BlankLines(self._source)
        for start, end, line, cells, problem, joins_rows in rows:
            if joins_rows and self._doubts_quotes:
                raise _ambiguity(self._source, start, self._stray_quote(), line if numbered else None)
            if end is None:
                raise damage(self._source, start, str(problem), line if numbered else None)
            if start >= chunk_end:
                chunk_end = start + _CHUNK_BYTES
                yield None
            if not problem and (
                not cells
                or (len(cells) == 1 < self._width and cells[0].isspace())
                or (not cells[0] and self._is_separator(cells, start, line if numbered else None))
            ):
                blanks.pass_over(start, line if numbered else None)
                continue
            if blanks.error:
                raise blanks.error
            if cells == self._header:
                raise _ambiguity(self._source, start, _REPEATED_HEADER, line if numbered else None)
            try:
                if problem:
                    raise ValueError(problem)
                yield self._record(cells), end, start
            except ValueError as error:
                yield damage(self._source, start, str(error), line if numbered else None)

    def _is_separator(self, cells: list[str], start: int, line: int | None) -> bool:
        if len(cells) == 1 or any(cells) or self._keep_blank:
            return False
        if self._keep_blank is None:
            raise _ambiguity(self._source, start, _EMPTY_CELLS, line)
        return True

    def _stray_quote(self) -> str:
        csv = f"Csv(delimiter={self._delimiter!r}, quote="
        return (
            "a quote opens a cell that runs over several lines, which also look like rows of their own. If"
            f" quotes are ordinary text, pass {csv}None). If they enclose cells, pass {csv}'\"')."
        )

    def _record(self, cells: list[Any]) -> Any:
        if self._padding and self._padding.issuperset(range(len(cells), self._width)):
            cells += [""] * (self._width - len(cells))
        if len(cells) != self._width:
            found = "more" if len(cells) > self._width else len(cells)
            raise ValueError(
                f"the table has {self._width} column(s) separated by {self._delimiter!r}, and this row has"
                f" {found}. If the row is sound, pass Csv(delimiter=...), or Csv(skip_lines=...) for lines"
                " above the table."
            )
        for index, column, kind in self._typed:
            text = cells[index].strip().lower()
            try:
                cells[index] = None if text in MISSING else _CONVERTERS[kind](text)
            except (KeyError, ValueError):
                value = reprlib.repr(cells[index])
                raise ValueError(
                    f"column {column!r} holds {value}, which is no {kind.__name__}, as Csv(types=...) asks."
                ) from None
        if self._padding:
            return self._without_padding(cells)
        return dict(zip(self._names, cells, strict=False)) if self._names else tuple(cells)

    def _without_padding(self, cells: list[Any]) -> dict[str, Any]:
        if filled := [index for index in self._padding if cells[index].strip()]:
            raise ValueError(
                f"column {min(filled) + 1} has no name, but holds {reprlib.repr(cells[min(filled)])}."
                " Name every column with Csv(header=[...], skip_lines=...)."
            )
        return dict(self._named(list(zip(self._names or (), cells, strict=True))))


def _padding(format: Csv, rows: list[Row]) -> frozenset[int]:
    """The columns without a name or values, which a spreadsheet adds for cells that were once in use."""
    names = rows[0].cells
    unnamed = [index for index, name in enumerate(names) if not name.strip()]
    if not format._has_header or len(unnamed) == len(names) or (format.header and len(unnamed) == 1):
        return frozenset()
    return frozenset(
        index for index in unnamed if not any("".join(row.cells[index : index + 1]).strip() for row in rows)
    )


class Table(NamedTuple):
    """The first rows of a file, as one delimiter would have them."""

    dialect: Dialect
    rows: list[Row]
    title: Row | None
    """The last row that was left out above the table."""

    def merit(self) -> tuple[float, int]:
        """The share of rows that are as wide as the first, and how early that comes."""
        first, *others = self.rows
        alike = sum(not row.problem and len(row.cells) == len(first.cells) for row in others)
        return alike / max(len(others), 1), -first.start


def find_table(format: Csv, source: Source, head: TextHead) -> Table | None:
    """Choose the delimiter and the first row. None for a file without rows."""
    ends = head.encoding.line_ends(head.data).tolist()
    if not ends and CR in head.encoding.units(head.data)[: None if head.whole else -1]:
        raise damage(source, 0, BARE_CR, 1)
    stop = len(head.data) if head.whole else max(ends, default=0)
    start = [len(head.encoding.bom), *ends, stop][min(format.skip_lines or 0, len(ends) + 1)]

    delimiters = format.delimiter or [
        each for each in _DELIMITERS if each not in (format._quote, format.escape)
    ]
    tables = [_sample(format, head, start, stop, delimiter) for delimiter in delimiters]
    split = [
        each for each in tables if each.rows and not each.rows[0].problem and len(each.rows[0].cells) > 1
    ]
    merit = max((table.merit() for table in split), default=None)
    best, *rivals = [table for table in split if table.merit() == merit] or tables[:1]
    if not best.rows:
        if head.whole:
            return None
        limit = f"Csv(max_header_bytes={format.max_header_bytes})"
        raise head.error or damage(source, start, f"the first row does not end within {limit}.")
    first = best.rows[0]
    if rivals:
        choices = " or ".join(f"Csv(delimiter={table.dialect.delimiter!r})" for table in [best, *rivals])
        raise _ambiguity(source, first.start, f"more than one delimiter fits. Pass {choices}.", first.line)
    if first.problem:
        raise damage(source, first.start, first.problem, first.line)
    if first.cells[0].startswith("```"):
        raise damage(source, first.start, "this is a Markdown code fence. Remove this line.", first.line)
    _check_header(format, source, best)
    width = len(format.header if isinstance(format.header, tuple) else first.cells)
    dialect = _with_escape(format, head, first.start, stop, best.dialect._replace(width=width))
    return best._replace(dialect=dialect)


def _sample(format: Csv, head: TextHead, start: int, stop: int, delimiter: str) -> Table:
    dialect = Dialect(delimiter, format._quote, format.escape, format.max_header_bytes)
    rows = list(islice(_head_rows(format, head, start, stop, dialect), _SAMPLE_ROWS))
    if rows and rows[-1].end is None:
        unfinished = rows.pop()
        if head.whole and not rows:
            rows = [unfinished._replace(problem="the first row has a quote that never closes.")]
    titles = count_titles(rows) if format._has_header and format.skip_lines is None else 0
    return Table(dialect, rows[titles:], rows[titles - 1] if titles else None)


def _head_rows(format: Csv, head: TextHead, start: int, stop: int, dialect: Dialect) -> Iterator[Row]:
    text = memoryview(head.data)[start:stop]
    stream, line = ByteStream(iter([text] if text else []), start), (format.skip_lines or 0) + 1
    return (row for row in split_rows(stream, head.encoding, dialect, len(text), line) if not _is_blank(row))


def _with_escape(format: Csv, head: TextHead, start: int, stop: int, dialect: Dialect) -> Dialect:
    """If backslashes mend every row of the head that is broken without them, they hold for the whole file."""

    def broken(escape: str | None) -> Iterator[bool]:
        for row in _head_rows(format, head, start, stop, dialect._replace(escape=escape)):
            yield head.whole if row.end is None else bool(row.problem) or len(row.cells) != dialect.width

    if dialect.escape != AUTO or f"\\{dialect.quote}".encode(head.encoding.name) not in head.data:
        return dialect
    return dialect._replace(escape="\\") if any(broken(None)) and not any(broken("\\")) else dialect


def _check_header(format: Csv, source: Source, table: Table) -> None:
    """Refuse to guess, where data could become the header."""
    title, first = table.title, table.rows[0]
    if title and (keeping := _title_as_header(format, table)):
        problem = (
            f"this may be a title or the header. If it is the header, pass Csv({keeping}). If it is a title"
            f" above the header, pass Csv(skip_lines={title.line})."
        )
        raise _ambiguity(source, title.start, problem, title.line)
    if format.header is None and not format.types and (datum := datum_in_header(table.rows)):
        problem = (
            f"the first row looks like data and not like a header, as it holds {reprlib.repr(datum)}."
            " If it is data, pass Csv(header=False), or name the columns with Csv(header=[...]). If it is the"
            " header, pass Csv(header=True)."
        )
        raise _ambiguity(source, first.start, problem, first.line)


def _title_as_header(format: Csv, table: Table) -> str | None:
    """The options that make a header of the title, if the file also makes sense under it."""
    title, first, delimiter = table.title, table.rows[0], table.dialect.delimiter
    if not title or first.line > title.line + 1 or title.cells[0] == "sep=":
        return None
    if is_plainly_title(title, table.rows, delimiter):
        return None
    name, width = title.cells[0], len(first.cells)
    if len(title.cells) == width and name.strip() and (width == 2 or len(name.split()) == 1):
        return "skip_lines=0" if format.delimiter is None else f"delimiter={delimiter!r}, skip_lines=0"
    if format.delimiter is not None or len(title.cells) > 1 or set(name) & set(_DELIMITERS):
        return None
    # One column, whose cells all hold a delimiter. Without a better one, cells are split at commas.
    text = "".join(cell for row in table.rows for cell in row.cells) + delimiter
    absent = next((each for each in _DELIMITERS if each not in text), "\x1f")
    return "skip_lines=0" if absent == "," else f"delimiter={absent!r}, skip_lines=0"


def _ambiguity(source: Source, offset: int, problem: str, line: int | None) -> Unreadable:
    return Unreadable(*damage(source, offset, problem, line).args)


def _is_blank(row: Row) -> bool:
    return not row.problem and (not row.cells or (len(row.cells) == 1 and row.cells[0].isspace()))

"""CSV and TSV. Python's `csv` reader splits the rows; this finds the table, and where each row ends."""

import importlib.util
import re
import reprlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

from asyncdata.formats.base import BlankLines, Format, OneByOne, Parsed, Source, check_limits, chunked, damage
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.text import (
    BARE_CR,
    BOM,
    CR,
    Encoding,
    TextHead,
    lines_at_hand,
    open_text,
    rest_of_line,
)

_MISSING = frozenset({"", "na", "n/a", "null", "none"})
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_CONVERTERS: dict[type, Callable[[str], Any]] = {int: int, float: float, bool: _TRUTHS.__getitem__}

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 32
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_CHUNK_BYTES = 256 << 10
_LONG_ROW = 1 << 20
_ESCAPE = "\ud800"
"""Put before a bare CR, at which `csv` would end the row. No decoded text holds half a surrogate pair."""


class _UnfinishedRow(Exception):
    """Stops the `csv` reader within a row."""


class _Row(NamedTuple):
    start: int
    end: int | None  # None if it has none, within the limit or at all. No row follows it.
    line: int  # the number of its first line
    cells: list[str]
    problem: str | None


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

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        name = "tsv" if self.delimiter == "\t" else "csv"
        with open_text(source, cursor, self.max_header_bytes, name) as (head, stream):
            if (table := _find_table(self, source, head)) is None:
                return
            first = table.rows[0]
            columns = _Columns(self, source, table.delimiter, first)
            stream.skip_to((first.end or 0) if self.header is True else first.start)
            line = len(head.encoding.line_ends(head.data[: stream.offset])) + 1
            rows = _rows(stream, head.encoding, table.delimiter, self, self.max_record_bytes, line)
            yield from chunked(columns.records(rows, numbered=not cursor))


@dataclass(frozen=True, kw_only=True)
class Tsv(Csv):
    """What the name "tsv" stands for. Its tab is only presumed, so a header that belies it is refused."""

    delimiter: str | None = "\t"


class _Columns:
    """Makes records of one file's rows."""

    def __init__(self, format: Csv, source: Source, delimiter: str, first: _Row) -> None:
        self._source = source
        self._delimiter = delimiter
        self._names = first.cells if format.header is True else format.header or None
        keys: Sequence[Any] = self._names or range(len(first.cells))
        self._width = len(keys)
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

    def records(self, rows: Iterator[_Row], numbered: bool) -> OneByOne:
        """Errors name a line only if `numbered`, since a resume cannot tell its number."""
        chunk_end, blanks = 0, BlankLines(self._source)
        for start, end, line, cells, problem in rows:
            if end is None:
                raise damage(self._source, start, str(problem), line if numbered else None)
            if start >= chunk_end:
                chunk_end = start + _CHUNK_BYTES
                yield None
            if not problem and (not cells or (len(cells) == 1 < self._width and cells[0].isspace())):
                blanks.pass_over(start, line if numbered else None)
                continue
            if blanks.error:
                raise blanks.error
            try:
                if problem:
                    raise ValueError(problem)
                yield self._record(cells), end
            except ValueError as error:
                yield damage(self._source, start, str(error), line if numbered else None)

    def _record(self, cells: list[Any]) -> Any:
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
                cells[index] = None if text in _MISSING else _CONVERTERS[kind](text)
            except (KeyError, ValueError):
                value = reprlib.repr(cells[index])
                raise ValueError(
                    f"column {column!r} holds {value}, which is no {kind.__name__}, as Csv(types=...) asks."
                ) from None
        return dict(zip(self._names, cells, strict=False)) if self._names else tuple(cells)


class _Table(NamedTuple):
    """The first rows of a file, as one delimiter would have them."""

    delimiter: str
    rows: list[_Row]
    title: _Row | None
    """The last row that was left out above the table."""

    def merit(self) -> tuple[float, int]:
        """The share of rows that are as wide as the first, and how early that comes."""
        first, *others = self.rows
        alike = sum(not row.problem and len(row.cells) == len(first.cells) for row in others)
        return alike / max(len(others), 1), -first.start


def _find_table(format: Csv, source: Source, head: TextHead) -> _Table | None:
    """Choose the delimiter and the first row. None for a file without rows."""
    ends = head.encoding.line_ends(head.data).tolist()
    if not ends and CR in head.encoding.units(head.data)[: None if head.whole else -1]:
        raise damage(source, 0, BARE_CR, 1)
    stop = len(head.data) if head.whole else max(ends, default=0)
    start = [len(head.encoding.bom), *ends, stop][min(format.skip_lines or 0, len(ends) + 1)]

    delimiters = format.delimiter or [each for each in _DELIMITERS if each != format.quote]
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
        choices = " or ".join(f"Csv(delimiter={table.delimiter!r})" for table in [best, *rivals])
        raise damage(source, first.start, f"more than one delimiter fits. Pass {choices}.", first.line)
    if first.problem:
        raise damage(source, first.start, first.problem, first.line)
    if (title := best.title) and _may_be_the_header(format, best):
        problem = (
            f"this may be a title or the header. Pass Csv(skip_lines={title.line}), or else skip_lines=0."
        )
        raise damage(source, title.start, problem, title.line)
    return best


def _sample(format: Csv, head: TextHead, start: int, stop: int, delimiter: str) -> _Table:
    text = memoryview(head.data)[start:stop]
    stream, line = ByteStream(iter([text] if text else []), start), (format.skip_lines or 0) + 1
    found = _rows(stream, head.encoding, delimiter, format, len(text), line)
    rows = list(islice((row for row in found if not _is_blank(row)), _SAMPLE_ROWS))
    if rows and rows[-1].end is None:
        unfinished = rows.pop()
        if head.whole and not rows:
            rows = [unfinished._replace(problem="the first row has a quote that never closes.")]
    titles = _titles(rows) if format.header is True and format.skip_lines is None else 0
    return _Table(delimiter, rows[titles:], rows[titles - 1] if titles else None)


def _may_be_the_header(format: Csv, table: _Table) -> bool:
    """Whether the title is one word right above rows of text, and the file also makes sense under it."""
    title, (first, *others) = table.title, table.rows
    if not title or len(title.cells[0].split()) != 1 or first.line > title.line + 1:
        return False
    one_column = format.delimiter is None and table.delimiter != ","
    numbers = any(_NUMBER.fullmatch(cell) for row in others for cell in row.cells)
    return not numbers and (one_column or len(title.cells) == len(first.cells))


def _is_blank(row: _Row) -> bool:
    return not row.problem and (not row.cells or (len(row.cells) == 1 and row.cells[0].isspace()))


def _titles(table: list[_Row]) -> int:
    """How many rows with nothing beyond their first cell stand above what is plainly a table."""
    count = next((i for i, row in enumerate(table) if row.problem or any(row.cells[1:])), 0)
    rest = table[count:]
    if len(rest) < max(count, 2) or any(row.problem or len(row.cells) != len(rest[0].cells) for row in rest):
        return 0
    return 0 if any(_NUMBER.fullmatch(cell) for cell in rest[0].cells) else count


def _rows(
    stream: ByteStream, encoding: Encoding, delimiter: str, format: Csv, max_bytes: int, line: int
) -> Iterator[_Row]:
    """The rows from the stream's offset on, where line number `line` begins. An empty line has no cells."""
    start = end = stream.offset
    quote, delimiters = format.quote, 0
    problem: str | None = None
    text = ""  # of the latest line
    advice = " If quotes are ordinary text, pass Csv(quote=None)." if quote else ""

    def lines() -> Iterator[str]:
        """The reader takes no line beyond its row, so `end` is where that row ends."""
        nonlocal end, problem, text, delimiters
        for data in _lines(stream, encoding, max_bytes):
            if end + len(data) - start > max_bytes:
                raise _UnfinishedRow(f"the row is longer than Csv(max_record_bytes={max_bytes}).")
            try:
                text = str(data, encoding.name)
            except UnicodeDecodeError as error:
                problem = problem or f"the row is {encoding.complaint(error, end)}"
                text = str(data, encoding.name, "replace")  # only to find the row's end
            if end == start:
                text = text.removeprefix(BOM)
            if "\r" in text and "\r" in (body := text.removesuffix("\n").removesuffix("\r")):
                text = body.replace("\r", _ESCAPE + "\r") + (text[len(body) :] or "\n")
            if end + len(data) - start > _LONG_ROW:  # Each cell takes some 60 bytes, however short it is.
                count, stand_in = _skim(text, delimiter, quote, within_quotes=end > start)
                if (delimiters := delimiters + count) > format.max_header_bytes:
                    text, problem = stand_in, problem or "the row has more cells than the table has columns."
            end += len(data)
            yield text
        if end > start:
            raise _UnfinishedRow("the file ends within a quoted cell, so it may be cut short.")

    csv, first_line = _private_csv(), line
    quoting = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=delimiter, quotechar=quote, quoting=quoting, escapechar=_ESCAPE, strict=True
    )
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:  # The reader goes on at the next line.
            cure = "Double the quotes within a quoted cell." + advice
            if f"{quote}{_ESCAPE}" in text:
                cure = "A bare CR does not end a line. Convert the file's line endings to LF or CRLF."
            cells, problem = [], problem or f"a closing quote is not followed by {delimiter!r}. {cure}"
        except _UnfinishedRow as error:
            yield _Row(start, None, line, [], f"{error}{advice}")
            return
        yield _Row(start, end, line, cells, problem)
        start, line, problem, delimiters = end, first_line + reader.line_num, None, 0


def _skim(line: str, delimiter: str, quote: str | None, within_quotes: bool) -> tuple[int, str]:
    """How many cells end in a line, and a short line that leaves the reader within quotes if this does."""
    if quote is None:
        return line.count(delimiter), "\n"
    opening, d, q = quote * within_quotes, re.escape(delimiter), re.escape(quote)
    count, unclosed = line.count(delimiter), False
    for cell in re.finditer(f"(?<![^{d}]){q}(?:[^{q}]++|{q}{q})*+({q}?)", opening + line):
        count, unclosed = count - cell[0].count(delimiter), not cell[1]
    return count, opening + (delimiter + quote if unclosed else "\n")


def _lines(stream: ByteStream, encoding: Encoding, max_bytes: int) -> Iterator[bytearray | memoryview]:
    """Each line with its ending. One that passes `max_bytes` is given unfinished."""
    while stream.peek(1):
        line = bytearray()
        for part in rest_of_line(stream, encoding):
            line += part
            if len(line) > max_bytes:
                break
        yield line
        view, ends = lines_at_hand(stream, encoding, sys.maxsize)
        for start, end in pairwise([0, *ends.tolist()]):
            yield view[start:end]


@cache
def _private_csv() -> Any:
    """An instance of the module behind `csv`, without a limit on cells.

    `csv.field_size_limit` belongs to the module, so raising it there would change the user's readers too.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module

"""Finding a table's delimiter and first row in the head of its file."""

import re
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from asyncdata.formats.base import Source, damage
from asyncdata.formats.csv_rows import Row, Unfinished, rows
from asyncdata.formats.encoding import BARE_CR, CR
from asyncdata.formats.feed import Feed
from asyncdata.formats.head import Head

if TYPE_CHECKING:
    from asyncdata.formats.csv import Csv

DELIMITERS = ",;\t|"
_SAMPLE = 32  # rows
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")


class Layout(NamedTuple):
    delimiter: str
    first: Row  # the header, if there is one
    lines: int  # how many come before the data
    start: int  # of the data


class _Reading(NamedTuple):
    """The head, as one delimiter would have it."""

    delimiter: str
    table: list[Row]
    title: Row | None
    """The last row that was left out above the table."""

    def merit(self) -> tuple[float, int]:
        """The share of rows that are as wide as the first, and how early that comes."""
        first, *others = self.table
        alike = sum(not row.problem and len(row.cells) == len(first.cells) for row in others)
        return alike / max(len(others), 1), -first.start


def find_layout(format: "Csv", source: Source, head: Head) -> Layout | None:
    """None for a file without rows."""
    ends = head.encoding.line_ends(head.data).tolist()
    if not ends and CR in head.encoding.units(head.data)[: None if head.whole else -1]:
        raise damage(source, 0, BARE_CR, 1)
    stop = len(head.data) if head.whole else max(ends, default=0)
    skipped = format.skip_lines or 0
    start = [len(head.encoding.bom), *ends, stop][min(skipped, len(ends) + 1)]
    text = memoryview(head.data)[start:stop]

    readings = [_read(format, head, text, start, delimiter) for delimiter in format.delimiter or DELIMITERS]
    tables = [r for r in readings if r.table and not r.table[0].problem and len(r.table[0].cells) > 1]
    merit = max((reading.merit() for reading in tables), default=None)
    best, *rivals = [reading for reading in tables if reading.merit() == merit] or readings[:1]
    if not best.table:
        if head.whole:
            return None
        limit = f"Csv(max_header_bytes={format.max_header_bytes})"
        raise head.error or damage(source, start, f"the first row does not end within {limit}.")
    first = best.table[0]
    line = skipped + first.line + 1
    if rivals:
        choices = " or ".join(f"Csv(delimiter={reading.delimiter!r})" for reading in [best, *rivals])
        raise damage(source, first.start, f"more than one delimiter fits. Pass {choices}.", line)
    if first.problem:
        raise damage(source, first.start, first.problem, line)
    if best.title and _may_be_the_header(format, best):
        problem = f"this may be a title or the header. Pass Csv(skip_lines={line - 1}), or else skip_lines=0."
        raise damage(source, best.title.start, problem, line - 1)
    begin = first.end if format.header is True else first.start
    return Layout(best.delimiter, first, sum(end <= begin for end in ends), begin)


def _read(format: "Csv", head: Head, text: memoryview, start: int, delimiter: str) -> _Reading:
    found = rows(
        Feed(iter([text] if text else []), start),
        head.encoding,
        delimiter,
        format.quote,
        len(text),
        len(text),
    )
    table: list[Row] = []
    try:
        for row in islice((row for row in found if row and not _is_blank(row)), _SAMPLE):
            table.append(row)
    except Unfinished as row:
        if head.whole and not table:
            table.append(
                Row(row.start, row.start, row.line, [], "the first row has a quote that never closes.")
            )
    titles = _titles(table) if format.header is True and format.skip_lines is None else 0
    return _Reading(delimiter, table[titles:], table[titles - 1] if titles else None)


def _may_be_the_header(format: "Csv", reading: _Reading) -> bool:
    """Whether the title is one word right above rows of text, and the file also makes sense under it."""
    title, (first, *others) = reading.title, reading.table
    if not title or len(title.cells[0].split()) != 1 or first.line > title.line + 1:
        return False
    one_column = format.delimiter is None and reading.delimiter != ","
    numbers = any(_NUMBER.fullmatch(cell) for row in others for cell in row.cells)
    return not numbers and (one_column or len(title.cells) == len(first.cells))


def _is_blank(row: Row) -> bool:
    return not row.problem and (not row.cells or (len(row.cells) == 1 and row.cells[0].isspace()))


def _titles(table: list[Row]) -> int:
    """How many rows with nothing beyond their first cell stand above what is plainly a table."""
    count = next((i for i, row in enumerate(table) if row.problem or any(row.cells[1:])), 0)
    rest = table[count:]
    if len(rest) < max(count, 2) or any(row.problem or len(row.cells) != len(rest[0].cells) for row in rest):
        return 0
    return 0 if any(_NUMBER.fullmatch(cell) for cell in rest[0].cells) else count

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
    if format.header is True and format.skip_lines is None:
        table = table[_titles(table) :]
    return _Reading(delimiter, table)


def _is_blank(row: Row) -> bool:
    return not row.problem and (not row.cells or (len(row.cells) == 1 and row.cells[0].isspace()))


def _titles(table: list[Row]) -> int:
    """How many rows with nothing beyond their first cell stand above what is plainly a table."""
    count = next((i for i, row in enumerate(table) if row.problem or any(row.cells[1:])), 0)
    rest = table[count:]
    if len(rest) < max(count, 2) or any(row.problem or len(row.cells) != len(rest[0].cells) for row in rest):
        return 0
    return 0 if any(_NUMBER.fullmatch(cell) for cell in rest[0].cells) else count

"""What a table's first rows say about which of them is the header."""

import re
from itertools import pairwise

from asyncdata.formats.csv_rows import Row

MISSING = frozenset({"", "na", "n/a", "null", "none"})

_NUMBER = re.compile(r"\s*[-+]?\.?\d[\d.,]*(?:[eE][-+]?\d+)?\s*")
_YEAR = re.compile(r"(?:1[89]|20)\d\d")
_DIGITS = re.compile(r"\d+")
_URL = re.compile(r"\w+://")


def count_titles(table: list[Row]) -> int:
    """How many rows with nothing beyond their first cell stand above what is plainly a table."""
    count = next((i for i, row in enumerate(table) if row.problem or any(row.cells[1:])), 0)
    rest = table[count:]
    if len(rest) < max(count, 2) or any(row.problem or len(row.cells) != len(rest[0].cells) for row in rest):
        return 0
    return 0 if any(_NUMBER.fullmatch(cell) for cell in rest[0].cells) else count


def heads_numbers(rows: list[Row]) -> bool:
    """Whether the first row has a word above a column of numbers, which marks it as a header."""
    for name, *cells in _columns(rows):
        values = [cell for cell in cells if not _is_missing(cell)]
        is_word = not _is_missing(name) and not _NUMBER.fullmatch(name) and name.lower() not in ("nan", "?")
        if is_word and values and all(map(_NUMBER.fullmatch, values)):
            return True
    return False


def datum_in_header(rows: list[Row]) -> str | None:
    """A cell of the first row that looks like those below it, unless that row is plainly a header."""
    if heads_numbers(rows) or _has_numbered_columns(rows):
        return None
    columns = _columns([rows[0], *(row for row in rows[1:] if row.cells != rows[0].cells)])
    for name, *cells in columns:
        if _NUMBER.fullmatch(name):
            if not cells or any(map(_NUMBER.fullmatch, cells)):
                return name
        elif (
            name.strip() and _shape(name) in map(_shape, cells) and (len(columns) > 1 or _shape(name) != name)
        ):
            return name
    return None


def _has_numbered_columns(rows: list[Row]) -> bool:
    """Whether columns are named after years, or from 0 as pandas does, above cells that are not like that."""
    numbered = [column for column in _columns(rows) if _NUMBER.fullmatch(column[0])]
    names = [column[0] for column in numbered]
    cells = [cell for column in numbered for cell in column[1:]]
    if len(names) < 2 or not cells:
        return False
    if all(map(_YEAR.fullmatch, names)):
        return all(a < b for a, b in pairwise(names)) and not all(map(_YEAR.fullmatch, cells))
    from_zero = names == list(map(str, range(len(names))))
    return from_zero and (not rows[0].cells[0] or len(names) > 2 or not all(map(str.isdigit, cells)))


def _columns(rows: list[Row]) -> list[tuple[str, ...]]:
    """Of the sound rows that are as wide as the first."""
    width = len(rows[0].cells)
    return list(zip(*(row.cells for row in rows if len(row.cells) == width and not row.problem), strict=True))


def _is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def _shape(cell: str) -> str:
    """What dates, numbered files or URLs have in common."""
    return "://" if _URL.match(cell) else _DIGITS.sub("#", cell)

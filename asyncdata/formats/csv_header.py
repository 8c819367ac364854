"""What a table's first rows say about which of them is the header."""

import re
from itertools import pairwise

from asyncdata.formats.csv_rows import Row

MISSING = frozenset({"", "na", "n/a", "null", "none"})

_NUMBER = re.compile(r"\s*[-+]?(?:\.?\d[\d.,]*(?:e[-+]?\d+)?|inf|infinity|nan)\s*", re.IGNORECASE)
_NO_VALUE = re.compile(r"[-\u2013\u2014.?*_\s]+|#[A-Z/0]+[!?]|#N/A")
"""What people and spreadsheets put where a number is lacking."""
_YEAR = re.compile(r"(?:1[89]|20)\d\d")
_DIGITS = re.compile(r"\d+")
_URL = re.compile(r"\w+://")
_USUAL_NAME = re.compile(
    r"(?:.*[ _])?(?:answer|caption|category|city|class|code|company|content|country|date|description|entity"
    r"|file|filename|id|image|index|indicator|input|item|key|label|language|lemma|metric|month|name|output"
    r"|path|product|prompt|query|question|region|response|sentence|source|species|state|tag|target|term|text"
    r"|title|token|translation|type|url|value|word|year)s?",
    re.IGNORECASE,
)
"""Where the shape of the rows leaves it open, such a name speaks for a header."""
_MANY = 4


def count_titles(table: list[Row]) -> int:
    """How many rows with nothing beyond their first cell stand above what is plainly a table."""
    count = next((i for i, row in enumerate(table) if row.problem or any(row.cells[1:])), 0)
    rest = table[count:]
    if len(rest) < max(count, 2) or any(row.problem or len(row.cells) != len(rest[0].cells) for row in rest):
        return 0
    return 0 if any(_NUMBER.fullmatch(cell) for cell in rest[0].cells) else count


def _numbers_below_words(rows: list[Row]) -> int:
    """How many numbers are in columns of nothing else that begin with a word, which marks a header."""
    count = 0
    for name, *cells in _columns(rows):
        values = [cell for cell in cells if not _is_missing(cell)]
        if not _is_missing(name) and not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, values)):
            count += len(values)
    return count


def is_plainly_title(title: Row, rows: list[Row], delimiter: str) -> bool:
    """Whether the row right above a table cannot well be the header of one column that holds those rows."""
    numbers = _numbers_below_words(rows)
    # A writer of one column would have quoted its commas. It leaves other delimiters as they are.
    if delimiter == "," or len(title.cells) > 1 or any("," in cell for row in rows for cell in row.cells):
        return numbers > 0
    names = [name for name in rows[0].cells if _USUAL_NAME.fullmatch(name)]
    return numbers >= (1 if names else _MANY)


def datum_in_header(rows: list[Row]) -> str | None:
    """A cell of the first row that looks like those below it, unless that row is plainly a header."""
    if _numbers_below_words(rows):
        return None
    has_usual_name = any(map(_USUAL_NAME.fullmatch, rows[0].cells))
    is_numbered = _has_numbered_columns(rows, has_usual_name)
    columns = _columns([rows[0], *(row for row in rows[1:] if row.cells != rows[0].cells)])
    for name, *cells in columns:
        if _NUMBER.fullmatch(name):
            if not is_numbered and (not cells or any(map(_NUMBER.fullmatch, cells))):
                return name
        elif _shape(name) != name:
            if _shape(name) in map(_shape, cells):
                return name
        elif name.strip() and name in cells and len(columns) > 1:
            # A label comes again and again. Among free text, a column's name may turn up by chance.
            is_free_text = len(set(cells)) == len(cells) > 2 * _MANY
            if not (
                _USUAL_NAME.fullmatch(name) or is_free_text or (has_usual_name and cells.count(name) == 1)
            ):
                return name
    return None


def _has_numbered_columns(rows: list[Row], has_usual_name: bool) -> bool:
    """Whether columns are named after years, or from 0 as pandas does, above cells that are not like that."""
    numbered = [column for column in _columns(rows) if _NUMBER.fullmatch(column[0])]
    names = [column[0] for column in numbered]
    cells = [cell for column in numbered for cell in column[1:]]
    if not cells:
        return False
    if all(map(_YEAR.fullmatch, names)):
        rising = len(names) > 1 and all(a < b for a, b in pairwise(names))
        return (rising or has_usual_name) and not all(map(_YEAR.fullmatch, cells))
    if len(names) < 2 or names != list(map(str, range(len(names)))):
        return False
    if not rows[0].cells[0] or len(names) > 2:
        return True
    return (has_usual_name or len(rows[0].cells) == 2) and not all(map(str.isdigit, cells))


def _columns(rows: list[Row]) -> list[tuple[str, ...]]:
    """Of the sound rows that are as wide as the first."""
    width = len(rows[0].cells)
    return list(zip(*(row.cells for row in rows if len(row.cells) == width and not row.problem), strict=True))


def _is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING or _NO_VALUE.fullmatch(cell) is not None


def _shape(cell: str) -> str:
    """What dates, numbered files or URLs have in common."""
    return "://" if _URL.match(cell) else _DIGITS.sub("#", cell)

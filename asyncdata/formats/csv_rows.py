"""Splits text into rows. Python's `csv` reader finds the cells; this finds where each row ends."""

import importlib.util
import io
import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from asyncdata.formats.streams import ByteStream
from asyncdata.formats.text import BOM, Encoding, lines_at_hand, rest_of_line

AUTO = "auto"

_LONG_ROW = 1 << 20
_ESCAPE = "\ud800"
"""Put before a bare CR, at which `csv` would end the row. No decoded text holds half a surrogate pair."""


class _UnfinishedRow(Exception):
    """Stops the `csv` reader within a row."""


class Dialect(NamedTuple):
    delimiter: str
    quote: str | None
    escape: str | None
    """`AUTO` tries a backslash in each row that cannot be read without."""
    max_cells: int
    width: int | None = None
    """Of the table, once that is known."""


class Row(NamedTuple):
    start: int
    end: int | None  # None if it has none, within the limit or at all. No row follows it.
    line: int  # the number of its first line
    cells: list[str]
    problem: str | None
    joins_rows: bool = False
    """It has several lines, of which the first and the last would be whole rows if quotes were text."""


def split_rows(
    stream: ByteStream, encoding: Encoding, dialect: Dialect, max_bytes: int, line: int
) -> Iterator[Row]:
    """The rows from the stream's offset on, where line number `line` begins. An empty line has no cells."""
    delimiter, quote, _, max_cells, width = dialect
    usual = escape = None if dialect.escape == AUTO or not quote else dialect.escape
    start = end = stream.offset
    delimiters = 0
    problem: str | None = None
    first = text = ""  # of the row's first line, and of its latest
    first_data: bytearray | memoryview = bytearray()
    more_data = bytearray()
    supplies = [_lines(stream, encoding, max_bytes)]  # The lines of a row that is read again lie on top.
    advice = " If quotes are ordinary text, pass Csv(quote=None)." if quote else ""

    def lines() -> Iterator[str]:
        """The reader takes no line beyond its row, so `end` is where that row ends."""
        nonlocal end, problem, first, text, first_data, more_data, delimiters
        while supplies:
            for data in supplies[-1]:
                if end == start:
                    first_data = data
                else:
                    more_data += data
                if end + len(data) - start > max_bytes:
                    raise _UnfinishedRow(f"the row is longer than Csv(max_record_bytes={max_bytes}).")
                try:
                    text = str(data, encoding.name)
                except UnicodeDecodeError as error:
                    problem = problem or f"the row is {encoding.complaint(error, end)}"
                    text = str(data, encoding.name, "replace")  # only to find the row's end
                if end == start:
                    first = text = text.removeprefix(BOM)
                if escape and quote and escape in text:
                    text = _unescape(text, delimiter, quote, escape, within_quotes=end > start)
                if "\r" in text and "\r" in (body := text.removesuffix("\n").removesuffix("\r")):
                    text = body.replace("\r", _ESCAPE + "\r") + (text[len(body) :] or "\n")
                if end + len(data) - start > _LONG_ROW:  # Each cell takes some 60 bytes, however short it is.
                    count, stand_in = _skim(text, delimiter, quote, within_quotes=end > start)
                    if (delimiters := delimiters + count) > max_cells:
                        problem = problem or "the row has more cells than the table has columns."
                        text = stand_in
                end += len(data)
                yield text
            supplies.pop()
        if end > start:
            raise _UnfinishedRow("the file ends within a quoted cell, so it may be cut short.")

    csv = _private_csv()
    quoting = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    options = {"delimiter": delimiter, "quotechar": quote, "quoting": quoting, "escapechar": _ESCAPE}
    reader, first_line = csv.reader(lines(), strict=True, **options), line
    retries: list[str | None] | None = None  # The escapes yet to try, once a row has failed.
    while True:
        finished = True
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
            cells, problem, finished = [], f"{error}{advice}", False
        if (problem or (width and len(cells) != width)) and quote and dialect.escape == AUTO:
            data = b"".join([first_data, more_data])
            if retries is None and f"\\{quote}".encode(encoding.name) in data:
                retries = [None, "\\"]  # If a backslash does not help, the row is spoilt as it was without.
            if retries:
                supplies.append(_lines(ByteStream(iter([memoryview(data)])), encoding, max_bytes))
                escape, end, problem, delimiters, more_data = retries.pop(), start, None, 0, bytearray()
                reader, first_line = csv.reader(lines(), strict=True, **options), line
                continue
        joins_rows = False
        if more_data:
            joins_rows, more_data = (
                first.count(delimiter) + 1 == width == text.count(delimiter) + 1,
                bytearray(),
            )
        # `Row(...)` would cost a call in Python for each row.
        yield tuple.__new__(Row, (start, end if finished else None, line, cells, problem, joins_rows))
        if not finished:
            return
        start, line, problem, delimiters = end, first_line + reader.line_num, None, 0
        escape, retries = usual, None


def _unescape(line: str, delimiter: str, quote: str, escape: str, within_quotes: bool) -> str:
    """The line as RFC 4180 spells it. Like Spark, this escapes only quotes and, between those, itself."""
    opening, (d, q, e) = quote * within_quotes, map(re.escape, (delimiter, quote, escape))
    line, result, done = opening + line, io.StringIO(newline=""), 0
    for found in re.finditer(f"(?s)(?<![^{d}]){q}(?:[^{q}{e}]++|{e}.|{q}{q})*+|{e}{q}", line):
        if found[0] == escape + quote:
            spelt = _ESCAPE + quote
        else:
            spelt = found[0].replace(2 * escape, _ESCAPE).replace(escape + quote, 2 * quote)
            spelt = spelt.replace(_ESCAPE, escape)
        result.write(line[done : found.start()] + spelt)
        done = found.end()
    return (result.getvalue() + line[done:])[len(opening) :]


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

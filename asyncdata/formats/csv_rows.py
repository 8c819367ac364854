"""Cutting delimited text into rows of cells.

The `csv` module tells no offsets, and its limit on a cell's length is one setting for the whole process.
"""

import io
from collections.abc import Iterator
from typing import NamedTuple

from asyncdata.formats.encoding import BOM, Encoding
from asyncdata.formats.feed import Feed

_WINDOW = 256 << 10


class Row(NamedTuple):
    start: int
    end: int
    line: int  # how many lines came before it
    cells: list[str]
    problem: str | None


class Unfinished(Exception):
    """A row has no end, within the limit or at all."""

    def __init__(self, start: int, line: int, too_long: bool) -> None:
        self.start, self.line, self.too_long = start, line, too_long


def rows(
    feed: Feed, encoding: Encoding, delimiter: str, quote: str | None, max_bytes: int, max_cells: int
) -> Iterator[Row | None]:
    """The rows, and None before each wait for bytes. An empty line has no cells.

    A row with more than `max_cells` is cut down to one more than that.
    """
    start = offset = feed.offset
    first = number = 0
    splitter = _Splitter(delimiter, quote or '"', max_cells)
    for lines in _lines(feed, encoding, max_bytes):
        for data in lines:
            if offset + len(data) - start > max_bytes:
                raise Unfinished(start, first, too_long=True)
            try:
                line = str(data, encoding.name)
            except UnicodeDecodeError as error:
                splitter.problem = splitter.problem or f"the row is {encoding.complaint(error, offset)}"
                line = str(data, encoding.name, "replace")
            offset += len(data)
            number += 1
            if splitter.open is None:
                line = line.removeprefix(BOM)
            text = line.removesuffix("\n").removesuffix("\r")
            if splitter.open is None and (quote is None or quote not in text):
                cells = text.split(delimiter, max_cells) if text else []
            elif splitter.add(text, line[len(text) :]):
                cells, splitter.cells = splitter.cells, []
            else:
                continue
            yield Row(start, offset, first, cells, splitter.problem)
            start, first, splitter.problem = offset, number, None
        yield None
    if splitter.open is not None:
        raise Unfinished(start, first, too_long=False)


class _Splitter:
    """The row in the making. A quote opens a cell only as its first character, as in RFC 4180."""

    def __init__(self, delimiter: str, quote: str, max_cells: int) -> None:
        self._delimiter, self._quote, self._max_cells = delimiter, quote, max_cells
        self.cells: list[str] = []
        self.open: io.StringIO | None = None  # a quoted cell that goes on in the next line
        self.problem: str | None = None

    def add(self, text: str, ending: str) -> bool:
        """Take a line, and say whether it ends the row."""
        delimiter, quote, cells, at = self._delimiter, self._quote, self.cells, 0
        doubled, opening = quote * 2, delimiter + quote
        while True:
            del cells[self._max_cells + 1 :]
            if self.open is None:
                if not text.startswith(quote, at):
                    stop = text.find(opening, at)
                    cells += text[at : stop if stop >= 0 else None].split(delimiter, self._max_cells)
                    if stop < 0:
                        return True
                    at = stop + 1
                at += 1
            stop = text.find(quote, at)
            while stop >= 0 and text.startswith(doubled, stop):
                stop = text.find(quote, stop + 2)
            if stop < 0:
                self.open = self.open or io.StringIO(newline="")
                self.open.write(text[at:].replace(doubled, quote) + ending)
                return False
            cell = text[at:stop].replace(doubled, quote)
            if self.open is not None:
                cell, self.open = self.open.getvalue() + cell, None
            cells.append(cell)
            if stop + 1 == len(text):
                return True
            if text[stop + 1] != delimiter:
                self.problem = self.problem or (
                    f"a closing quote is followed by {text[stop + 1]!r}, not by {delimiter!r}. Double the"
                    " quotes within a quoted cell or, if quotes are ordinary text, pass Csv(quote=None)."
                )
                return True
            at = stop + 2


def _lines(feed: Feed, encoding: Encoding, max_bytes: int) -> Iterator[list[bytes]]:
    """The lines at hand, with their endings. One that passes `max_bytes` is given unfinished."""
    width = encoding.unit.itemsize
    held = bytearray()
    while view := feed.peek(_WINDOW, at_least=width):
        data = feed.take(max(width, len(view) - len(view) % width))
        ends = encoding.line_ends(data).tolist()
        lines = [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        if lines:
            lines[0], held = bytes(held) + lines[0], bytearray(data[ends[-1] :])
        else:
            held += data
        if len(held) > max_bytes:
            lines.append(bytes(held))
            held.clear()
        yield lines
    if held:
        yield [bytes(held)]

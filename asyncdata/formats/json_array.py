"""What `.json` files hold: an array, JSON Lines, or objects over many lines."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Ready, Records, Source, damage
from asyncdata.formats.encoding import UTF8, Encoding
from asyncdata.formats.feed import Feed
from asyncdata.formats.head import Head, open_text
from asyncdata.formats.json_structure import Structure
from asyncdata.formats.jsonl import Jsonl
from asyncdata.formats.text import LineReader

_HEAD = 64 << 10
_WINDOW = 256 << 10
_SPACE = " \t\r\n"
_MORE = "more text follows the array. If each line is one record, pass format='jsonl'."


@dataclass(frozen=True, kw_only=True)
class Json(Jsonl):
    """Each element of the array that a file holds or, without one, each top-level value.

    Args:
        max_record_bytes: The longest record, with the white space around it.
        max_depth: The deepest nesting within a record. Python's recursion limit applies too.
    """

    name = "json"
    between = Format.between

    def describe(self) -> str:
        return "json"

    @property
    def splittable(self) -> bool:
        return False

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        with open_text(source, cursor, _HEAD, self.name) as (head, feed):
            encoding = head.encoding
            start, opening = _opening(source, head)
            if opening is None:
                feed.skip_to(len(encoding.bom))
                yield from LineReader(self, source, feed, encoding, None if cursor else 1).read(sys.maxsize)
                return
            array = opening == "["
            feed.skip_to(start + array * encoding.unit.itemsize)
            yield from _Values(self, source, feed, encoding, array, resumed=bool(cursor)).read()


def _opening(source: Source, head: Head) -> tuple[int, str | None]:
    """The place and the bracket with which the text begins. There is no bracket for JSON Lines."""
    bom, width = len(head.encoding.bom), head.encoding.unit.itemsize
    text = str(head.data[bom:], head.encoding.name, "replace")
    body = text.lstrip(_SPACE)
    start = bom + (len(text) - len(body)) * width
    if not body and not head.whole:
        raise head.error or damage(source, 0, f"the file begins with {_HEAD} bytes of white space.")
    if body.startswith(("#", "//", "/*", "```")):
        raise damage(source, start, "JSON has no comments or Markdown code fences. Remove this line.")
    line, _, rest = body.partition("\n")
    closed = len(Structure().borders(UTF8.units(line.encode()), commas=False))
    if body.startswith("["):
        if closed and line.rstrip().endswith("]") and rest.lstrip().startswith("["):
            raise damage(source, start, _MORE)
        return start, "["
    # A first line that is longer than the head is taken for a whole value.
    return start, "{" if body.startswith("{") and not closed and "\n" in body else None


class _Values:
    """Reads the elements of an array, or objects that follow one another.

    An element's cursor is at the comma or bracket after it. An object's cursor is after its brace.
    """

    def __init__(
        self, format: Json, source: Source, feed: Feed, encoding: Encoding, array: bool, resumed: bool
    ) -> None:
        self._format = format
        self._source = source
        self._feed = feed
        self._encoding = encoding
        self._array = array
        self._first = not resumed
        self._start = feed.offset  # of the value in the making
        self._held = bytearray()
        self._done = array and resumed  # that value was given or refused already
        self._ready = Ready()

    def read(self) -> Iterator[Records | FormatError]:
        try:
            for output in self._scan():
                yield from self._ready.flush()
                if output:
                    yield output
        except FormatError:
            yield from self._ready.flush()
            raise

    def _scan(self) -> Iterator[FormatError | None]:
        """Fill `_ready`. Yields each spoilt value, and None before each wait for bytes."""
        feed, width, structure = self._feed, self._encoding.unit.itemsize, Structure(int(self._array))
        while data := self._next_units():
            base, at = feed.offset - len(data), 0
            units = self._encoding.units(data)
            for index in structure.borders(units, commas=self._array).tolist():
                after = (index + 1) * width
                end = after - width * self._array
                mark = chr(units[index])
                if error := self._finish(data[at:end], base + end, mark):
                    yield error
                self._start, self._done, self._first, at = base + after, False, False, after
                if self._array and mark != ",":
                    if mark != "]":
                        raise damage(self._source, base + end, "the array is closed by a brace.")
                    yield None
                    feed.put_back(data[after:])
                    self._expect_the_end()
                    return
            yield self._hold(data[at:])
        if self._array or structure.depth or str(self._held, self._encoding.name, "replace").strip(_SPACE):
            problem = f"the file ends within the JSON that begins at byte {self._start}. It may be cut short."
            raise damage(self._source, feed.offset, problem)

    def _next_units(self) -> bytes:
        width = self._encoding.unit.itemsize
        size = len(self._feed.peek(_WINDOW, at_least=width))
        return self._feed.take(max(width, size - size % width))

    def _hold(self, data: bytes) -> FormatError | None:
        if self._done:
            return None
        self._held += data
        if len(self._held) <= (limit := self._format.max_record_bytes):
            return None
        self._held.clear()
        self._done = True
        return damage(self._source, self._start, f"the value is longer than Json(max_record_bytes={limit}).")

    def _finish(self, data: bytes, cursor: int, mark: str) -> FormatError | None:
        if (refusal := self._hold(data)) or self._done:
            return refusal
        try:
            text = str(self._held, self._encoding.name)
            if self._first and mark == "]" and not text.strip(_SPACE):
                return None
            self._ready.items.append(self._format._value(text))
        except UnicodeDecodeError as error:
            problem = f"the value is {self._encoding.complaint(error, self._start)}"
            return damage(self._source, self._start, problem)
        except json.JSONDecodeError as error:
            # Where the next value begins is now in doubt, and text within a string could pass for one.
            fault = self._start + len(error.doc[: error.pos].encode(self._encoding.name))
            reason = error.msg.removesuffix(" at") if error.doc.strip(_SPACE) else "a comma too many"
            raise damage(self._source, fault, f"this is not valid JSON ({reason}).") from None
        except ValueError as error:
            return damage(self._source, self._start, str(error))
        finally:
            self._held = bytearray()
        self._ready.cursors.append(cursor)
        return None

    def _expect_the_end(self) -> None:
        while data := self._next_units():
            text = str(data, self._encoding.name, "replace")
            if rest := text.lstrip(_SPACE):
                space = (len(text) - len(rest)) * self._encoding.unit.itemsize
                raise damage(self._source, self._feed.offset - len(data) + space, _MORE)

"""JSON Lines, and what else `.json` files hold: an array, or objects over many lines."""

import json
import re
import sys
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, OneByOne, Parsed, Source, check_limits, chunked, damage
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.text import (
    BLANK,
    CR,
    LIGHT,
    MOST_MEMORY,
    UTF8,
    Encoding,
    LineFormat,
    LineReader,
    Offsets,
    TextHead,
    open_text,
)

if TYPE_CHECKING:
    import msgspec

# Setting this bit turns square brackets into curly ones, and no other byte into either.
_CURLY = 0x20
_OPEN, _CLOSE, _QUOTE, _COMMA, _BACKSLASH = b'{}",\\'
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'[]{}"')
_TRAILING_COMMA = re.compile(r",\s*(?:[]}]|$)")

# About what CPython spends on the container, the entry, the number or the string that a mark stands for.
_WEIGHTS = {ord("{"): 64, ord("["): 64, ord(":"): 64, ord(","): 32, ord('"'): 16}

HEAD = 64 << 10
_WINDOW = 256 << 10
_SPACE = " \t\r\n"
_MORE = "more text follows the array. If each line is one record, pass format='jsonl'."


@dataclass(frozen=True, kw_only=True)
class Jsonl(LineFormat):
    """The JSON value on each line that is not blank.

    Args:
        max_record_bytes: The longest line, with its ending. Beyond the default, also the memory it may take.
        max_depth: The deepest nesting of arrays and objects. Python's recursion limit applies too.
    """

    name = "jsonl"
    max_depth: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limits(self, "max_depth")

    def describe(self) -> str:
        return "jsonl"

    def parse(self, line: str) -> Any:
        if not line or line.isspace():
            return BLANK
        try:
            return self._value(line)
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" at")
            raise ValueError(
                f"the line is not valid JSON ({reason} at column {error.colno}). {_advice(line, error.pos)}"
            ) from None

    def outweighs(self, data: bytes | bytearray, encoding: Encoding, limit: int) -> bool:
        room, scanner, units = limit - encoding.text_bytes(data), _BracketScanner(), encoding.units(data)
        for start in range(0, len(units), _WINDOW):
            if (room := room - scanner.weight(units[start : start + _WINDOW])) < 0:
                return True
        return False

    def _value(self, text: str) -> Any:
        """Raises `JSONDecodeError` for bad syntax, and another `ValueError` beyond a limit."""
        limit = self.max_depth
        if len(text) > limit and text.count("[") + text.count("{") > limit and _depth(text.encode()) > limit:
            raise ValueError(f"the JSON is nested deeper than {type(self).__name__}(max_depth={limit}).")
        try:
            return _decoder().decode(text)
        except _refusals():
            pass
        # msgspec refuses some things that Python's json writes: NaN, Infinity and lone surrogates.
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("the JSON is nested deeper than Python's recursion limit allows.") from None

    def parse_many(self, data: memoryview, ends: Offsets) -> tuple[list[Any], Offsets] | None:
        array = np.frombuffer(data, np.uint8)
        starts = np.concatenate(([0], ends[:-1]))
        if self._too_deep(data, starts, ends):
            return None
        # `decode_lines` takes any white space for a separator, so it accepts two values on a line, or one
        # on two. But no value can hold a closing bracket followed by an opening one. So if every line lies
        # between brackets, each has at least one value to itself, and the count shows if any has more.
        last = np.maximum(ends - 2, 0)
        last -= array[last] == CR
        bracketed = (array[starts] | _CURLY == _OPEN) & (array[last] | _CURLY == _CLOSE)
        try:
            if bracketed.all():
                values = _decoder().decode_lines(data)
                return (values, ends) if len(values) == len(ends) else None
            filled = last >= starts
            decode, starts, ends = _decoder().decode, starts[filled], ends[filled]
            return [decode(data[a:b]) for a, b in zip(starts.tolist(), ends.tolist(), strict=True)], ends
        except _refusals():
            return None

    def _too_deep(self, data: memoryview, starts: Offsets, ends: Offsets) -> bool:
        if (ends - starts).max() <= self.max_depth:
            return False
        folded = np.frombuffer(data, np.uint8) | _CURLY
        (opening,) = np.equal(folded, _OPEN, out=folded.view(np.bool_)).nonzero()
        suspects = np.diff(opening.searchsorted(ends), prepend=0) > self.max_depth
        spans = zip(starts[suspects].tolist(), ends[suspects].tolist(), strict=True)
        return any(_depth(bytes(data[start:end])) > self.max_depth for start, end in spans)


def load_json(data: bytes) -> Any:
    """`json.loads`, unless the value would take too much memory."""
    # In UTF-16, each mark has its byte too.
    if len(data) >= LIGHT and Jsonl().outweighs(data, UTF8, MOST_MEMORY):
        raise ValueError(
            f"the JSON would take more than the limit of {MOST_MEMORY} bytes of memory once parsed."
            " decode(json=json.loads) has no limit."
        )
    return json.loads(data)


def _advice(line: str, fault: int) -> str:
    if "\r" in line:
        return "Lines must end at LF or CRLF, and this one holds a bare CR."
    if line.strip() in ("[", "{"):
        return "This looks like one JSON document over many lines. Pass format='json'."
    if line.lstrip().startswith(("#", "//", "/*")):
        return "JSON has no comments. Remove this line."
    if line.lstrip().startswith("```"):
        return "This is a Markdown code fence. Remove this line."
    # The fault is put at the comma or at the bracket after it, depending on the version of Python.
    if _TRAILING_COMMA.match(line, fault) or _TRAILING_COMMA.match(line, len(line[:fault].rstrip()) - 1):
        return "Remove the trailing comma."
    return "Each line must hold exactly one whole value."


def _depth(line: bytes) -> int:
    """How deeply brackets nest outside strings."""
    unescaped = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8) | _CURLY
    marks = marks[~np.logical_xor.accumulate(marks == _QUOTE)]
    steps = (marks == _OPEN).view(np.int8) - (marks == _CLOSE).view(np.int8)
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


@cache
def _decoder() -> "msgspec.json.Decoder[Any]":
    """Six times as fast as `json`. orjson is a little faster still, but loses big integers."""
    import msgspec

    return msgspec.json.Decoder()


def _refusals() -> tuple[type[Exception], ...]:
    import msgspec

    return msgspec.DecodeError, ValueError, RecursionError


@dataclass(frozen=True, kw_only=True)
class Json(Jsonl):
    """Each element of the array that a file holds or, without one, each top-level value.

    Args:
        max_record_bytes: The longest record, with the white space around it. Beyond the default, also the
            memory it may take.
        max_depth: The deepest nesting within a record. Python's recursion limit applies too.
    """

    name = "json"
    between = Format.between

    def describe(self) -> str:
        return "json"

    @property
    def splittable(self) -> bool:
        return False

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        with open_text(source, cursor, HEAD, self.name) as (head, stream):
            encoding = head.encoding
            start, opening = find_opening(source, head)
            if opening is None:
                stream.skip_to(len(encoding.bom))
                yield from LineReader(self, source, stream, encoding, None if cursor else 1).read(sys.maxsize)
                return
            array = opening == "["
            stream.skip_to(start + array * encoding.unit.itemsize)
            yield from chunked(
                ValueReader(self, source, stream, encoding, array, resumed=bool(cursor)).read()
            )


def find_opening(source: Source, head: TextHead) -> tuple[int, str | None]:
    """The place and the bracket with which the text begins. There is no bracket for JSON Lines."""
    bom, width = len(head.encoding.bom), head.encoding.unit.itemsize
    text = str(head.data[bom:], head.encoding.name, "replace")
    body = text.lstrip(_SPACE)
    start = bom + (len(text) - len(body)) * width
    if not body and not head.whole:
        raise head.error or damage(source, 0, f"the file begins with {HEAD} bytes of white space.")
    if body.startswith(("#", "//", "/*", "```")):
        raise damage(source, start, "JSON has no comments or Markdown code fences. Remove this line.")
    line, _, rest = body.partition("\n")
    closed = len(_BracketScanner().borders(UTF8.units(line.encode()), commas=False))
    if body.startswith("["):
        if closed and line.rstrip().endswith("]") and rest.lstrip().startswith("["):
            raise damage(source, start, _MORE)
        return start, "["
    # A first line that is longer than the head is taken for a whole value.
    return start, "{" if body.startswith("{") and not closed and "\n" in body else None


class ValueReader:
    """Reads the elements of an array, or objects that follow one another.

    An element's cursor is at the comma or bracket after it. An object's cursor is after its brace.
    """

    def __init__(
        self, format: Json, source: Source, stream: ByteStream, encoding: Encoding, array: bool, resumed: bool
    ) -> None:
        self._format = format
        self._source = source
        self._stream = stream
        self._encoding = encoding
        self._array = array
        self._first = not resumed
        self._start = stream.offset  # of the value in the making
        self._held = bytearray()
        self._weigh_at = LIGHT
        self._done = array and resumed  # that value was given or refused already

    def read(self) -> OneByOne:
        stream, width, scanner = self._stream, self._encoding.unit.itemsize, _BracketScanner(int(self._array))
        while data := self._next_units():
            base, at = stream.offset - len(data), 0
            units = self._encoding.units(data)
            for index in scanner.borders(units, commas=self._array).tolist():
                after = (index + 1) * width
                end = after - width * self._array
                mark = chr(units[index])
                if record := self._finish(data[at:end], base + end, mark):
                    yield record
                self._start, self._done, self._first, at = base + after, False, False, after
                if self._array and mark != ",":
                    if mark != "]":
                        raise damage(self._source, base + end, "the array is closed by a brace.")
                    yield None
                    stream.put_back(data[after:])
                    self._expect_the_end()
                    return
            yield self._hold(data[at:])
        if self._array or scanner.depth or str(self._held, self._encoding.name, "replace").strip(_SPACE):
            problem = f"the file ends within the JSON that begins at byte {self._start}. It may be cut short."
            raise damage(self._source, stream.offset, problem)

    def _next_units(self) -> bytes:
        width = self._encoding.unit.itemsize
        size = len(self._stream.peek(_WINDOW, at_least=width))
        return self._stream.take(max(width, size - size % width))

    def _hold(self, data: bytes, last: bool = False) -> FormatError | None:
        if self._done:
            return None
        self._held += data
        size, excess = len(self._held), None
        if size > (limit := self._format.max_record_bytes):
            excess = f"is longer than Json(max_record_bytes={limit})."
        elif size >= LIGHT and (last or size >= self._weigh_at):
            excess = self._format.excess(self._held, self._encoding)
            self._weigh_at = LIGHT if last or excess else 2 * size
        if not excess:
            return None
        self._held.clear()
        self._done = True
        return damage(self._source, self._start, f"the value {excess}")

    def _finish(self, data: bytes, cursor: int, mark: str) -> tuple[Any, int, int] | FormatError | None:
        """The value that ends with `data`, or its error. None if it was given or refused already."""
        if (refusal := self._hold(data, True)) or self._done:
            return refusal
        try:
            text = str(self._held, self._encoding.name)
            if self._first and mark == "]" and not text.strip(_SPACE):
                return None
            return self._format._value(text), cursor, self._start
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

    def _expect_the_end(self) -> None:
        while data := self._next_units():
            text = str(data, self._encoding.name, "replace")
            if rest := text.lstrip(_SPACE):
                space = (len(text) - len(rest)) * self._encoding.unit.itemsize
                raise damage(self._source, self._stream.offset - len(data) + space, _MORE)


class _BracketScanner:
    """Follows brackets and commas through pieces of any size. It begins within `depth` brackets."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self._quoted = False
        self._escaped = False

    def borders(self, units: NDArray[Any], commas: bool) -> Offsets:
        """Move over some code units. Which close the outermost bracket, or are commas directly within it?"""
        folded = units | _CURLY
        wanted = (folded == _OPEN) | (folded == _CLOSE) | (units == _QUOTE)
        if commas:
            wanted |= units == _COMMA
        wanted[self._escapes(units)] = False
        places: Offsets = wanted.nonzero()[0]
        if not len(places):
            return places
        marks = folded[places]
        quoted = np.logical_xor.accumulate(marks == _QUOTE) ^ self._quoted
        closes = (marks == _CLOSE) & ~quoted
        steps = ((marks == _OPEN) & ~quoted).view(np.int8) - closes.view(np.int8)
        depths = steps.cumsum(dtype=np.int64) + self.depth
        self._quoted, self.depth = bool(quoted[-1]), int(depths[-1])
        borders: Offsets = places[(closes & (depths <= 0)) | ((marks == _COMMA) & ~quoted & (depths == 1))]
        return borders

    def weight(self, units: NDArray[Any]) -> int:
        """Move over some code units, minding only strings. About what their values take, text aside."""
        quotes = units == _QUOTE
        quotes[self._escapes(units)] = False
        quoted = np.logical_xor.accumulate(quotes) ^ self._quoted
        self._quoted = bool(quoted[-1])
        marks = units[quotes | ~quoted]
        return sum(weight * int(np.count_nonzero(marks == mark)) for mark, weight in _WEIGHTS.items())

    def _escapes(self, units: NDArray[Any]) -> Offsets:
        """The units that follow an odd number of backslashes."""
        (slashes,) = (units == _BACKSLASH).nonzero()
        if self._escaped:
            slashes = np.concatenate(([-1], slashes))
        runs = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-3) > 1, slashes, -1))
        escaped: Offsets = slashes[(slashes - runs) % 2 == 0] + 1
        self._escaped = bool(len(escaped) and escaped[-1] == len(units))
        return escaped[:-1] if self._escaped else escaped

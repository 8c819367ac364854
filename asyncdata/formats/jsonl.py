"""JSON Lines."""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncdata.formats.base import check_limits
from asyncdata.formats.encoding import CR, Offsets
from asyncdata.formats.text import BLANK, LineFormat

if TYPE_CHECKING:
    import msgspec

# Setting this bit turns square brackets into curly ones, and no other byte into either.
_CURLY = 0x20
_OPEN, _CLOSE, _QUOTE = b'{}"'
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'[]{}"')
_TRAILING_COMMA = re.compile(r",\s*(?:[]}]|$)")


@dataclass(frozen=True, kw_only=True)
class Jsonl(LineFormat):
    """The JSON value on each line that is not blank.

    Args:
        max_record_bytes: The longest line, with its ending.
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
        (opening,) = (np.frombuffer(data, np.uint8) | _CURLY == _OPEN).nonzero()
        suspects = np.diff(opening.searchsorted(ends), prepend=0) > self.max_depth
        spans = zip(starts[suspects].tolist(), ends[suspects].tolist(), strict=True)
        return any(_depth(bytes(data[start:end])) > self.max_depth for start, end in spans)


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
    import msgspec

    return msgspec.json.Decoder()


def _refusals() -> tuple[type[Exception], ...]:
    import msgspec

    return msgspec.DecodeError, ValueError, RecursionError

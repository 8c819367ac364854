"""Telling the encoding of a text file from its first bytes."""

import codecs
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.formats.magic import hidden_compression

Offsets = NDArray[np.intp]

BOM = "\ufeff"
"""Dropped from the start of any line, where joining files leaves it."""

BARE_CR = "the file holds a bare CR and no LF. Convert its line endings to LF or CRLF."
LF, CR = b"\n\r"
_WIDE_WITHOUT_BOM = re.compile(rb"[^\0]\0[^\0]\0|\0[^\0]\0[^\0]")


class Encoding(NamedTuple):
    name: str
    bom: bytes
    unit: np.dtype[Any]

    def units(self, view: bytes | memoryview) -> NDArray[Any]:
        """The whole code units."""
        return np.frombuffer(view, self.unit, len(view) // self.unit.itemsize)

    def line_ends(self, view: bytes | memoryview) -> Offsets:
        """The offset after each LF."""
        ends: Offsets = ((self.units(view) == LF).nonzero()[0] + 1) * self.unit.itemsize
        return ends

    def complaint(self, error: UnicodeDecodeError, offset: int) -> str:
        """What is wrong with text that begins at `offset`."""
        return (
            f"not valid {self.name} ({error.reason} at byte {offset + error.start})."
            " If the file has another encoding, convert it to UTF-8."
        )


UTF8 = Encoding("UTF-8", b"", np.dtype("u1"))
_ENCODINGS = (
    UTF8._replace(bom=codecs.BOM_UTF8),
    Encoding("UTF-16-LE", codecs.BOM_UTF16_LE, np.dtype("<u2")),
    Encoding("UTF-16-BE", codecs.BOM_UTF16_BE, np.dtype(">u2")),
    UTF8,
)


def encoding_of(head: bytes) -> Encoding:
    return next(encoding for encoding in _ENCODINGS if head.startswith(encoding.bom))


def unreadable(head: bytes, format: str) -> str | None:
    """What to tell the user, if a file's first bytes show that it is not text in a known encoding."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "the text is UTF-32. Convert it to UTF-8."
    if _WIDE_WITHOUT_BOM.match(head):
        return "the text looks like UTF-16 without a byte order mark. Convert it to UTF-8."
    return hidden_compression(head, format)

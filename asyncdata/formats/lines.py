"""Plain text, a line at a time."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from asyncdata.formats.encoding import BOM, Offsets
from asyncdata.formats.text import BLANK, LineFormat


@dataclass(frozen=True, kw_only=True)
class Lines(LineFormat):
    """Each line as a `str`, without its LF or CRLF.

    Args:
        keep_blank: Also give the lines that are empty or only white space.
        max_record_bytes: The longest line, with its ending.
    """

    name = "lines"
    keep_blank: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.keep_blank, bool):
            raise TypeError(f"Lines(keep_blank=...) must be True or False, not {self.keep_blank!r}")

    def describe(self) -> str:
        return "lines(keep_blank=True)" if self.keep_blank else "lines"

    def parse(self, line: str) -> Any:
        return line if self.keep_blank or line.strip() else BLANK

    def parse_many(self, data: memoryview, ends: Offsets) -> tuple[list[Any], Offsets] | None:
        try:
            text = str(data, "utf-8")
        except UnicodeDecodeError:
            return None
        if BOM in text:
            text = text.removeprefix(BOM).replace("\n" + BOM, "\n")
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        del lines[-1]
        if self.keep_blank:
            return lines, ends
        kept = bytes(map(bool, map(str.strip, lines)))
        return list(compress(lines, kept)), ends[np.frombuffer(kept, np.bool_)]

"""What the command prints."""

import json
import sys
import time
from typing import Any

from asyncdata.errors import brief, printable


class Output:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._reported = time.monotonic()

    def show(self, data: Any, text: str) -> None:
        """One result: a line of JSON, or lines for people."""
        print(_json(data) if self._as_json else "\n".join(map(printable, text.split("\n"))))

    def progress(self, text: str) -> None:
        if time.monotonic() - self._reported > (2 if sys.stderr.isatty() else 15):
            self._reported = time.monotonic()
            print(text, file=sys.stderr)


def _json(data: Any) -> str:
    """What JSON lacks, such as bytes and NaN, becomes text."""
    return json.dumps(json.loads(json.dumps(data, default=brief), parse_constant=str))

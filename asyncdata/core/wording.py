"""How arguments and samples appear in reprs and errors: short, and without secrets."""

import reprlib
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from asyncdata.core.errors import redact

_NOTE = "Raised in "


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 120, 120

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, partial):  # Its bound arguments may be secrets.
            return f"partial({self.repr1(x.func, level)}, ...)"
        if callable(x) and isinstance(name := getattr(x, "__name__", None), str):
            return name
        if isinstance(x, bytes | bytearray | memoryview):
            return f"<{len(x):,} bytes>"
        # Redact first: shortening could cut a URL so that its password is no longer recognised.
        return super().repr1(redact(x) if isinstance(x, str) else x, level)

    def repr_instance(self, x: Any, level: int) -> str:
        try:
            text = " ".join(redact(repr(x)).split())
        except Exception:
            text = ""
        return text if 0 < len(text) <= self.maxother else f"<{type(x).__name__}>"


brief = _Brief().repr


def name_sample(sample: Any) -> str:
    if isinstance(sample, Mapping) and "__key__" in sample:
        return f"{brief(sample['__key__'])} of {brief(sample.get('__url__'))}"
    return brief(sample)


def blame(error: BaseException, place: str) -> None:
    """Note where an error arose, unless an earlier stage has."""
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_NOTE}{place}.")


def warn(message: str) -> None:
    warnings.warn(f"asyncdata: {message}", stacklevel=2)


def printable(text: str) -> str:
    """`text` without anything that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

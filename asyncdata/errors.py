"""The library's own errors, and how samples and arguments appear in them: short, and without secrets."""

import importlib
import re
import reprlib
import warnings
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any


class Error(Exception):
    """The base of every error that asyncdata raises on its own account."""


class StorageError(Error):
    """A file could not be listed or read."""


class FormatError(Error):
    """A file's bytes are not what its format says."""


class StateError(Error):
    """A saved state is damaged, or does not fit this loader."""


class WorkerError(Error):
    """A worker process died or could not be given its work."""


class Fatal(Error):
    """It is not one sample's fault, so neither `Skip` nor `retries` applies."""


_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_WEB = re.compile("https?://", re.IGNORECASE)
_QUERY = re.compile(r"(\bhttps?://[^\s?'\"]*)\?[^\s'\"]*", re.IGNORECASE)


def redact(text: str) -> str:
    """Remove the passwords and signed query strings from every URL in `text`."""
    if _WEB.match(text):  # It begins with one URL, which may hold spaces and quotes.
        address, mark, _ = re.sub(r"(?<=://)[^/]*@", "", text, count=1).partition("?")
        text = address + "?..." * bool(mark)
    return _QUERY.sub(r"\1?...", _USER_INFO.sub("", text))


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name is None or error.name.partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {module}. Install it with: pip install 'asyncdata[{extra}]'",
            name=package,
        ) from None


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

"""The library's own errors, and how samples and arguments appear in them: short, and without secrets."""

import importlib
import re
import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from operator import attrgetter, itemgetter
from types import FunctionType, ModuleType
from typing import Any


class Error(Exception):
    """The base of every error that asyncdata raises on its own account."""


class StorageError(Error):
    """A file could not be listed or read."""


class FormatError(Error):
    """A file's bytes are not what its format says."""

    reported_elsewhere = False
    """Several lanes meet this damage, and a `Skip` counts it in another one."""


class StateError(Error):
    """A saved state is damaged, or does not fit this loader."""


class WorkerError(Error):
    """A worker process died or could not be given its work."""


class Fatal(Error):
    """It is not one sample's fault, so neither `Skip` nor `retries` applies."""


class SkippedBefore(Error):
    """Stands for a failure that a journal has kept, so every `Skip` applies."""


_SCHEME = re.compile(r"[a-z][\w+.:-]*://", re.IGNORECASE)
_WEB = re.compile("https?://", re.IGNORECASE)
_CONTAINER = r"(?:(?<=az://)|(?<=abfs://)|(?<=abfss://))[\w$-]+@[^/@]*(?:/|$)"
"""What stands before the account in one of Azure's URLs is no secret."""
_SLASHED = r"[^/\s:@\[]*:(?!\d*(?:[/?#:]|$))[^\s@'\"]*/[^\s@'\"]*@"
"""A password with a slash, as AWS's secrets have. A port is none."""
_USER_INFO = re.compile(rf"(?<=://)(?!{_CONTAINER})(?:[^/\s]*@|{_SLASHED})")
_FIRST_USER_INFO = re.compile(rf"(?!{_CONTAINER})(?:[^/]*@|{_SLASHED})")
QUERY = re.compile(r"\?(?=[\w.%&-]+=)")
"""Anywhere but on the web, a "?" that no parameter follows is a wildcard or part of a name."""
_QUERIES = re.compile(
    rf"(\bhttps?://[^\s?'\"]*+(?=\?)|://[^\s'\"]{{0,4096}}?(?={QUERY.pattern}))\?[^\s'\"]*", re.IGNORECASE
)


def is_web(url: str) -> bool:
    return _WEB.match(url) is not None


def without_password(url: str) -> str:
    """One URL, which may hold spaces and quotes, without its user and password."""
    if (scheme := _SCHEME.match(url)) and (found := _FIRST_USER_INFO.match(url, scheme.end())):
        url = scheme[0] + url[found.end() :]
    return _USER_INFO.sub("", url) if "::" in url else url


def redact(text: str) -> str:
    """Remove the passwords and query strings from every URL in `text`, whatever its scheme."""
    if is_web(text):  # It begins with one URL, which may hold spaces and quotes.
        address, mark, _ = without_password(text).partition("?")
        text = address + "?..." * bool(mark)
    elif _SCHEME.match(text):
        text = without_password(text)
    return _QUERIES.sub(r"\1?...", _USER_INFO.sub("", text))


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
_VALUE_PACKAGES = ("datetime", "decimal", "fractions", "numpy", "pathlib", "uuid")
_VALUES = (type(None), int, float, complex, str, bytes, range, type, FunctionType, attrgetter, itemgetter)


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_plain(value: Any, depth: int = 4) -> bool:
    """Whether its repr is sure to show nothing of a user's object, whose fields may hold keys."""
    package = _package(value)
    if type(value) in (list, tuple, set, frozenset, dict):
        parts = [*value, *value.values()] if type(value) is dict else value
    elif package == "asyncdata":
        parts = [getattr(value, each.name) for each in fields(value)] if is_dataclass(value) else []
    elif package == "torch":
        return type(value).__name__ in ("Tensor", "Size", "dtype", "device")
    elif package in _VALUE_PACKAGES:
        return not getattr(getattr(value, "dtype", None), "hasobject", False)
    else:
        return isinstance(value, _VALUES)
    return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)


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
            text = " ".join(redact(self._describe(x, level)).split())
        except Exception:
            text = ""
        return text if 0 < len(text) <= self.maxother else f"<{type(x).__name__}>"

    def _describe(self, x: Any, level: int) -> str:
        name = type(x).__name__
        if isinstance(x, Enum):
            return f"{name}.{x.name}"
        if _is_plain(x):
            return repr(x)
        if _package(x) == "asyncdata" and is_dataclass(x) and level > 0:  # It holds something of the user's.
            shown = (f"{f.name}={self.repr1(getattr(x, f.name), level - 1)}" for f in fields(x) if f.repr)
            return f"{name}({', '.join(shown)})"
        return f"{name}(...)" if callable(x) else ""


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

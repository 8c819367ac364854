"""The library's own errors, and the helpers that word them."""

import importlib
import re
from types import ModuleType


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

"""Brace ranges, globs, and the names that a folder leaves out."""

import fnmatch
import math
import re
from glob import escape
from itertools import product

from asyncdata.errors import StorageError, redact
from asyncdata.storage.file import absolute, as_folder, folder_of, origin_of, scheme_of

_MOST_NAMES = 10_000_000
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_WILD = re.compile(r"[*?]|\[[!^]?+[^/][^/\]]*\]")
_HIDDEN = re.compile(
    r"(?:^|/)(?:\.|_(?:SUCCESS|metadata|common_metadata|temporary|delta_log|(?:started|committed)_\d+)(?:/|$))"
    r"|_\$folder\$$"
)


def expand(url: str) -> list[str]:
    """The URLs that `{000..127}` and `{train,test}` stand for, in the order written."""
    parts = _BRACES.split(url)
    if len(parts) == 1:
        return parts
    choices = [_choices(part) if place % 2 else ([part], 0) for place, part in enumerate(parts)]
    if math.prod(len(values[: _MOST_NAMES + 1]) for values, _ in choices) > _MOST_NAMES:
        raise StorageError(f"{redact(url)} stands for over {_MOST_NAMES:,} names. Use a folder or a glob.")
    spelled = ([str(value).zfill(width) for value in values] for values, width in choices)
    names = map("".join, product(*spelled))
    return (
        list(dict.fromkeys(name for outer in names for name in expand(outer))) if _nested(parts) else [*names]
    )


def _nested(parts: list[str]) -> bool:
    return any("{" in part for part in parts[::2])


def _choices(text: str) -> tuple[list[str] | range, int]:
    """The values in one pair of braces, and the width to pad them to."""
    if "," in text:
        return text.split(","), 0
    first, last = ends = text.split("..")
    padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    step = 1 if int(first) <= int(last) else -1
    return range(int(first), int(last) + step, step), max(map(len, ends)) if padded else 0


def is_hidden(name: str) -> bool:
    """Whether a path below a folder is a dot file or a job's marker, or lies in such a folder."""
    return _HIDDEN.search(name) is not None


def is_glob(url: str) -> bool:
    return _WILD.search(url, len(origin_of(url))) is not None and scheme_of(url) not in ("http", "https")


def readings(url: str) -> list["Glob"]:
    """What a pattern may mean: its brackets are part of names, then classes from the last one back."""
    classes = [wild.start() for wild in _WILD.finditer(url, len(origin_of(url))) if wild[0][0] == "["]
    return [Glob(url, start) for start in [len(url), *reversed(classes)]]


class Glob:
    """`*`, `?` and `[a-z]` match within one name, and `**` matches any number of folders.

    Attributes:
        wild: Whether it stands for more than one name.
        folder: Where every match lies.
        stem: How every match's path below `folder` begins.
        depth: How many names that path has, or None for any number.
    """

    def __init__(self, url: str, classes: int = 0) -> None:
        """Brackets before the place `classes` stand for themselves."""
        wilds = _WILD.finditer(url, len(origin_of(url)))
        first = next((w.start() for w in wilds if w[0][0] != "[" or w.start() >= classes), None)
        self.wild, fixed = first is not None, url[:first]
        folder = folder_of(fixed)
        self.folder = as_folder(absolute(folder or "."))
        self.stem = fixed[len(folder) :]

        def spell(wild: re.Match[str]) -> str:
            if wild[0][0] != "[":
                return wild[0]
            literal = len(folder) + wild.start() < classes
            return escape(wild[0]) if literal else re.sub(r"^\[\^", "[!", wild[0])

        rest = _WILD.sub(spell, url[len(folder) :])
        self._parts = [*rest.rstrip("/").split("/"), *(["**"] if url.endswith("/") else [])]
        self.depth = None if "**" in self._parts else len(self._parts)
        self._tests = [re.compile(fnmatch.translate(part)).match for part in self._parts]

    def matches(self, name: str) -> bool:
        """Whether a path below `folder` matches. As in a shell, a hidden name must be asked for."""
        return self._match(name.split("/"), 0)

    def _match(self, names: list[str], place: int) -> bool:
        if not names or place == len(self._parts):
            return not names and place == len(self._parts)
        part = self._parts[place]
        if part == "**" and self._match(names, place + 1):
            return True
        if is_hidden(names[0]) and not part.startswith((".", "_")):
            return False
        if part == "**":
            return self._match(names[1:], place) or self._match(names[1:], place + 1)
        return self._tests[place](names[0]) is not None and self._match(names[1:], place + 1)

"""Brace ranges, globs, and the names that a folder leaves out."""

import fnmatch
import math
import re
from collections.abc import Callable, Sequence
from glob import escape
from itertools import chain, product

from asyncdata.errors import StorageError, redact
from asyncdata.storage.file import absolute, as_folder, folder_of, origin_of, scheme_of

_MOST_NAMES = 10_000_000
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_WILD = re.compile(r"[*?]|\[[!^]?+[^/][^/\]]*\]")
_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")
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


def without_extension(pattern: str) -> str:
    """A glob without its last extension, and a compression after that: "*.en" for "*.en.tar.gz"."""
    return re.sub(r"(?i)\.[a-z]\w*(?:\.(?:gz|gzip|zst|zstd|bz2|xz|lz4))?$", "", pattern)


def readings(url: str) -> list["Glob"]:
    """What a pattern may mean: its brackets are part of names, then classes from the last one back."""
    classes = [wild.start() for wild in _WILD.finditer(url, len(origin_of(url))) if wild[0][0] == "["]
    return [Glob(url, start) for start in [len(url), *reversed(classes)]]


class Glob:
    """`*`, `?` and `[a-z]` match within one name, and `**` matches any number of folders.

    Spark saves a table as a folder with a file's name, such as "feb.parquet". It matches as its files.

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
        parts = [*rest.rstrip("/").split("/"), *(["**"] if url.endswith("/") else [])]
        self.depth = None if any("**" in part for part in parts) else len(parts)
        self._ways = [
            [(part, re.compile(fnmatch.translate(part)).match) for part in chain.from_iterable(way)]
            for way in product(*map(_crossings, parts))
        ]
        self._has_extension = _EXTENSION.search(parts[-1]) is not None

    def matches(self, name: str) -> bool:
        """Whether a path below `folder` matches. As in a shell, a hidden name must be asked for."""
        names = name.split("/")
        if self._matches(names):
            return True
        return any(
            self.is_table("/".join(names[:at]))
            and not is_hidden("/".join(names[at:]))
            and self._is_part(names[-1], names[at - 1])
            for at in range(1, len(names))
        )

    def is_table(self, folder: str) -> bool:
        """Whether a folder below `folder` matches, and is named like a file."""
        return _EXTENSION.search(folder) is not None and self._matches(folder.split("/"))

    def _is_part(self, name: str, table: str) -> bool:
        signs = name.startswith("part-") + ("." not in name) + self._has_extension
        return signs > 1 or table.rpartition(".")[2] in name.split(".")[1:]

    def _matches(self, names: list[str]) -> bool:
        return any(_match(names, way) for way in self._ways)


def _crossings(part: str) -> list[list[str]]:
    """The names that a part may stand for. "a**z" is "a*z" or "a*/**/*z"."""
    before, stars, after = part.partition("**")
    if not stars or part == "**":
        return [[part]]
    rests = _crossings("*" + after.lstrip("*"))
    return [
        way for first, *rest in rests for way in ([before + first, *rest], [before + "*", "**", first, *rest])
    ]


def _match(names: list[str], parts: Sequence[tuple[str, Callable[[str], object]]]) -> bool:
    if not names or not parts:
        return not names and not parts
    part, test = parts[0]
    if part == "**" and _match(names, parts[1:]):
        return True
    if is_hidden(names[0]) and not part.startswith((".", "_")):
        return False
    if part == "**":
        return _match(names[1:], parts) or _match(names[1:], parts[1:])
    return test(names[0]) is not None and _match(names[1:], parts[1:])

"""The rows of a folder's `metadata` files, each with the files that it names."""

import hashlib
import pickle
import posixpath
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from asyncdata.errors import FormatError, brief, redact
from asyncdata.formats import Format, format_for
from asyncdata.formats.base import Unreadable
from asyncdata.formats.csv_header import MISSING
from asyncdata.formats.placeholders import HEAD_BYTES, refuse_placeholder
from asyncdata.sources.dataset.folder_tree import kind_of
from asyncdata.sources.kept_records import BytesSource
from asyncdata.storage import Listing, public_url
from asyncdata.storage.file import folder_of

NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_FILE_COLUMN = re.compile(r"(?:(.+)_)?file_name(s?)", re.DOTALL)
_ROOTED = re.compile(r"/|[a-zA-Z]:/|\.\.(?:/|\Z)")
_EXTENSION = re.compile(r"\.\w{2,4}\Z")
_WHOLE = r"[-+]?(?:0|[1-9][0-9]{0,17})"
_TYPES: dict[Callable[[str], Any], re.Pattern[str]] = {
    int: re.compile(_WHOLE),
    float: re.compile(rf"(?:{_WHOLE}(?:\.[0-9]*)?|[-+]?\.[0-9]+)(?:e[-+]?[0-9]{{1,2}})?|[-+]?inf|nan"),
    "true".__eq__: re.compile("true|false"),
}
"""What a column of a CSV file becomes if all of its values fit. "007" is a name, and not a number."""
_PARSERS = list(_TYPES)


class Rows:
    """Each is held as bytes, which takes a fraction of the memory and gives every reader a copy.

    A row that is damaged, or names a missing file, raises. With `keep_damage` it is held as that error.
    """

    def __init__(self, files: int, field: str, format: Format | None, keep_damage: bool) -> None:
        self.field = field
        """What `file_name` becomes: the kind of its first file, and the given one only if that is unknown."""
        self._is_decided, self._format, self._keep_damage = False, format, keep_damage
        self._data, self._ends = bytearray(), array("q", [0])
        self._types: dict[str, list[int]] = {}
        self.used = np.zeros(files, bool)
        """Whether a row names each file of the listing."""
        self.attached = np.zeros(files, bool)
        """Whether each is named in any column of any split's rows, but not as a row's first file."""
        self.leading = np.zeros(files, bool)
        """Whether each is the first file of a row that is not wanted."""
        self._damaged, self._widest = 0, 1
        self._places = np.zeros(0, np.int64)
        self.digest = ""
        self.splits: dict[str | None, int] = {}
        """A number for each value of the column `split`. None is for rows without one."""
        self._split_of = array("i")
        self._kept: Any = None

    def __len__(self) -> int:
        return len(self._split_of if self._kept is None else self._kept)

    @property
    def unknown(self) -> int:
        """How many files the damaged rows may stand for."""
        return self._damaged * self._widest

    def keep_splits(self, values: list[str]) -> None:
        """Damaged rows stay too, as their split is not known."""
        self._kept = np.flatnonzero(np.isin(self._split_of, [-1, *map(self.splits.__getitem__, values)]))

    def finish(self) -> list[int]:
        """The places of the files that are used. `row` takes the listing of only those."""
        self._places = self.used.cumsum() - 1
        return list(np.flatnonzero(self.used).tolist())

    def row(self, index: int, listing: Listing) -> dict[str, Any] | FormatError:
        index = index if self._kept is None else int(self._kept[index])
        # These bytes were made by `add`, and are never stored.
        is_csv, fields, row = pickle.loads(self._data[self._ends[index] : self._ends[index + 1]])
        if isinstance(row, str):
            return FormatError(row)
        for name, value in row.items():
            if name in fields:
                row[name] = self._files(value, listing)
            elif is_csv:
                row[name] = self._typed(name, value)
        sample: dict[str, Any] = row
        return sample

    def _files(self, places: Any, listing: Listing) -> Any:
        if isinstance(places, list):
            return [self._files(place, listing) for place in places]
        return None if places is None else listing[int(self._places[places])]

    def _typed(self, column: str, text: str) -> Any:
        if not (fitting := self._types.get(column)):
            return text or None
        return None if (text := text.strip().lower()) in MISSING else _PARSERS[fitting[0]](text)

    def infers_types(self, name: str) -> bool:
        return name.lower().endswith(".csv") and not getattr(self._format, "types", None)

    def add_types(self, url: str, data: bytes) -> None:
        """Of another split's CSV file, so that a column has one type in all. Its damage is not this one's."""
        with suppress(FormatError):
            for row in _parsed(url, data, self._format):
                if isinstance(row, dict):
                    self._narrow_types(row)

    def _narrow_types(self, row: dict[str, str]) -> None:
        for column, text in row.items():
            fitting = self._types.get(column, range(len(_PARSERS)))
            if fitting and (text := text.strip().lower()) not in MISSING:
                self._types[column] = [n for n in fitting if _TYPES[_PARSERS[n]].fullmatch(text)]

    def add(
        self,
        url: str,
        name: str,
        data: bytes,
        place_of: Callable[[str], int | None],
        wanted: Callable[[str], bool],
    ) -> None:
        """Keep the rows whose first file is `wanted`. Both functions take a name in the listing."""
        self.digest = hashlib.blake2b(
            f"{self.digest} {name} ".encode(errors="surrogatepass") + data, digest_size=6
        ).hexdigest()
        folder, is_csv = folder_of(name), self.infers_types(name)
        for number, found in enumerate(_parsed(url, data, self._format), 1):
            row: tuple[list[str], dict[str, Any] | str] | None = None
            if not isinstance(found, FormatError):
                try:
                    row = self._resolved(found, folder, is_csv, place_of, wanted)
                except ValueError as error:
                    found = FormatError(f"{redact(url)}, row {number}: {error}")
            if isinstance(found, FormatError):
                if not self._keep_damage or isinstance(found, Unreadable):
                    raise found
                row, self._damaged = ([], str(found)), self._damaged + 1
            if row is not None:
                self._data += pickle.dumps((is_csv, *row))
                self._ends.append(len(self._data))
                self._split_of.append(-1 if isinstance(row[1], str) else self._split_number(row[1]))

    def _split_number(self, row: dict[str, Any]) -> int:
        value = row.get("split", row.get("Split"))
        name = (value.strip() or None) if isinstance(value, str) else None
        return self.splits.setdefault(name, len(self.splits))

    def _resolved(
        self,
        row: Any,
        folder: str,
        is_csv: bool,
        place_of: Callable[[str], int | None],
        wanted: Callable[[str], bool],
    ) -> tuple[list[str], dict[str, Any]] | None:
        """The fields that hold files, and the row with places in the listing for their names."""
        if not isinstance(row, dict):
            raise ValueError(f"it must be an object with a file_name, not {brief(row)}.")
        sample: dict[str, Any] = {}
        files: dict[str, tuple[bool, list[str | None]]] = {}
        for column, value in row.items():
            if found := _FILE_COLUMN.fullmatch(column):
                if not (found[1] or self._is_decided) and (paths := [*_paths([value])]):
                    self.field, self._is_decided = kind_of(paths[-1]) or self.field, True
                if (field := found[1] or self.field + found[2]) in row or field in files:
                    raise ValueError(f"the column {column!r} becomes {field!r}, which the row has already.")
                if (many := bool(found[2]) and value is not None) and not isinstance(value, list):
                    raise ValueError(f"{column!r} must be a list, in JSONL or Parquet, not {brief(value)}.")
                files[field] = many, [_name(folder, column, each) for each in (value if many else [value])]
                column = field
            sample[column] = value
        if not files:
            raise ValueError(f"it has no column 'file_name' or '*_file_name', but {brief(list(row))}.")
        if not (first := next((name for _, names in files.values() for name in names if name), None)):
            raise ValueError("it names no file.")
        if is_csv:
            self._narrow_types(row)
        named = {name for _, names in files.values() for name in names if name}
        mentioned = {
            start + posixpath.normpath(path.replace("\\", "/"))
            for path in _paths([value for field, value in sample.items() if field not in files])
            for start in (folder, "")
        }
        attached = [place for name in (named | mentioned) - {first} if (place := place_of(name)) is not None]
        for at in attached:
            self.attached[at] = True
        self._widest = max(self._widest, 1 + len(attached))
        if not wanted(first):
            if (place := place_of(first)) is not None:
                self.leading[place] = True
            return None
        for field, (many, names) in files.items():
            places = [place_of(name) if name else None for name in names]
            for name, place in zip(names, places, strict=True):
                if place is not None:
                    self.used[place] = True
                elif name:
                    raise ValueError(f"there is no file {brief(name.removeprefix(folder))} in its folder.")
            sample[field] = places if many else places[0]
        return list(files), sample


def _paths(values: list[Any]) -> Iterator[str]:
    """The texts at any depth that end like a file's name. It empties the list."""
    while values:
        if isinstance(value := values.pop(), str):
            if _EXTENSION.search(value[-5:]):
                yield value
        elif isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value


def _name(folder: str, column: str, value: Any) -> str | None:
    if value is None or value == "":
        return None
    if not isinstance(value, str):
        raise ValueError(f"{column!r} must hold a path, not {brief(value)}.")
    if "://" in value or _ROOTED.match(path := posixpath.normpath(value.replace("\\", "/"))):
        raise ValueError(f"{column!r} must be a path within this file's folder, not {brief(redact(value))}.")
    return folder + path


def _parsed(url: str, data: bytes, given: Format | None) -> Iterator[Any]:
    """Its rows, with an error in place of each damaged one."""
    source, format = BytesSource(public_url(url), data), format_for(url, given)
    refuse_placeholder(source.url, data[:HEAD_BYTES], format)
    for found in format.records(source):
        yield from [found] if isinstance(found, FormatError) else found.items

"""Hive's partitions: folders such as `lang=en/`, which stand for columns that their files leave out."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.base import without_query

_NULL = "__HIVE_DEFAULT_PARTITION__"


class Partitioning(NamedTuple):
    depth: int
    """So many parts of each file's public URL do not count."""
    types: tuple[tuple[str, str], ...] | None = None
    """Each column's name and type. Without them, a file has those of its own folders, as strings."""

    def texts(self, url: str) -> dict[str, str | None]:
        pairs = (name.partition("=") for name in without_query(url).split("/")[self.depth : -1])
        return {
            unquote(key): None if text == _NULL else unquote(text)
            for key, sign, text in pairs
            if sign and key
        }

    def values(self, url: str) -> dict[str, Any]:
        """A file's columns, as pyarrow's scalars."""
        pa, texts = pyarrow(), self.texts(url)
        types = dict.fromkeys(texts, "string") if self.types is None else dict(self.types)
        return {name: pa.scalar(texts.get(name), pa.string()).cast(kind) for name, kind in types.items()}

    def typed(self, urls: Iterable[str]) -> "Partitioning":
        """By pyarrow's rule: a column is of int32 if all its values are, and otherwise of strings."""
        found: dict[str, set[str | None]] = {}
        for url in urls:
            for name, text in self.texts(url).items():
                found.setdefault(name, set()).add(text)
        return self._replace(types=tuple((name, _type_of(texts - {None})) for name, texts in found.items()))


def _type_of(texts: set[str | None]) -> str:
    pa = pyarrow()
    try:
        pa.array(texts, pa.string()).cast(pa.int32())
    except pa.ArrowInvalid:
        return "string"
    return "int32" if texts else "string"

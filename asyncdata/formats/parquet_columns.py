"""Which leaves of a Parquet schema the chosen columns stand for, and whether pyarrow reads them rightly."""

import base64
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from asyncdata.errors import Fatal, FormatError
from asyncdata.formats.arrow_rows import choose_columns
from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.base import Source, damage


class _OldPyarrow(FormatError, Fatal):
    """The file is sound, and `Skip` would leave out every one like it."""


def choose_leaves(
    source: Source, offset: int, present: Sequence[str], paths: list[list[str]], wanted: Sequence[str] | None
) -> tuple[list[str], list[int]]:
    """The columns of a row, and the numbers of their leaves. A column's own name goes before a nested one."""
    whole = {name for name in wanted or present if name in present}
    leaves = {leaf for leaf, path in enumerate(paths) if path[0] in whole}
    names = []
    for name in wanted or present:
        nested = [] if name in whole else [leaf for leaf, path in enumerate(paths) if name in _names(path)]
        leaves.update(nested)
        names.append(paths[nested[0]][0] if nested else name)
    return choose_columns(source, offset, present, list(dict.fromkeys(names))), sorted(leaves)


def _names(path: list[str]) -> set[str]:
    """Those of a leaf and all above it, with and without the two levels that Parquet has for each list."""
    short = [
        name
        for before, name, after in zip(["", *path], path, [*path[1:], ""], strict=False)
        if not (before and _is_list(name, after)) and not _is_list(before, name)
    ]
    return {name for each in (path, short) for name in accumulate(each, "{}.{}".format)}


def _is_list(outer: str, inner: str) -> bool:
    return outer == "list" and inner in ("element", "item")


def check_maps(source: Source, offset: int, metadata: Any, names: Sequence[str]) -> None:
    """Before 24, pyarrow does not apply the writer's Arrow schema within a map, and gives bare values."""
    pa = pyarrow()
    if int(pa.__version__.partition(".")[0]) >= 24:
        return
    if not (stored := (metadata.metadata or {}).get(b"ARROW:schema")):
        return
    for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))):
        if field.name in names and _loses_type(field, in_map=False):
            problem = (
                f"column {field.name!r} has a duration, time zone or extension type within a map, which "
                f"pyarrow {pa.__version__} loses. Install pyarrow 24 or later, or leave it out with columns=."
            )
            raise _OldPyarrow(*damage(source, offset, problem).args)


def _loses_type(field: Any, in_map: bool) -> bool:
    pa, kind = pyarrow(), field.type
    extension = b"ARROW:extension:name" in (field.metadata or {})
    if isinstance(kind, pa.BaseExtensionType):
        extension, kind = True, kind.storage_type
    if isinstance(kind, pa.DictionaryType):
        kind = kind.value_type
    if in_map and (extension or pa.types.is_duration(kind) or getattr(kind, "tz", None) not in (None, "UTC")):
        return True
    return any(_loses_type(kind.field(i), in_map or pa.types.is_map(kind)) for i in range(kind.num_fields))

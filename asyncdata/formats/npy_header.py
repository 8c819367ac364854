"""The header of a `.npy` file. It is parsed as a literal, and never run."""

import ast
import math
import re
from typing import Any, NamedTuple

import numpy as np

from asyncdata.formats.base import Source, damage
from asyncdata.formats.feed import Feed

MAGIC = b"\x93NUMPY"

_VERSIONS = {b"\1\0": (2, "latin-1"), b"\2\0": (4, "latin-1"), b"\3\0": (4, "utf-8")}
_PLAIN_TYPE = re.compile(r"[<>|=]?(?:[biufcSUVO][0-9]*|[mM]8(?:\[(?:[1-9][0-9]*)?[a-zA-Z]+\])?)")
_PYTHON_2_LONG = re.compile(r"(?<=[0-9])L(?=[,)])")
_MOST_AXES = 32


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    by_column: bool
    """Whether the data is in Fortran order, and that makes a difference."""
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def read_header(source: Source, feed: Feed, owner: str, limit: int) -> Header | None:
    """Move past the header, if the file begins like a `.npy` file."""
    if feed.peek(len(MAGIC), at_least=len(MAGIC)) != MAGIC:
        return None

    def take(size: int) -> bytes:
        if len(data := feed.take(size)) < size:
            raise damage(source, feed.offset, "the file is cut short within its .npy header.")
        return data

    if (version := take(len(MAGIC) + 2)[-2:]) not in _VERSIONS:
        raise damage(source, len(MAGIC), f"version {version[0]}.{version[1]} of .npy is unknown.")
    width, encoding = _VERSIONS[version]
    if (size := int.from_bytes(take(width), "little")) > limit:
        raise damage(source, 0, f"a header of {size} bytes is over {owner}(max_header_bytes={limit}).")
    text = take(size)
    try:
        header = _parse(text.decode(encoding), feed.offset)
    except (ValueError, TypeError, LookupError, SyntaxError, OverflowError, RecursionError, MemoryError):
        raise damage(source, 0, "the .npy header is corrupt.") from None
    if header.dtype.hasobject:
        raise damage(source, 0, "the array holds pickled Python objects, which are never loaded.")
    return header


def _parse(text: str, start: int) -> Header:
    fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text))
    descr, shape, fortran = fields["descr"], fields["shape"], fields["fortran_order"]
    if not (type(shape) is tuple and len(shape) <= _MOST_AXES and type(fortran) is bool and _is_plain(descr)):
        raise ValueError
    if not all(type(length) is int and 0 <= length < 1 << 63 for length in shape):
        raise ValueError
    by_column = fortran and sum(length > 1 for length in shape) > 1
    return Header(np.lib.format.descr_to_dtype(descr), shape, by_column, start)


def _is_plain(descr: Any) -> bool:
    """Whether a type is spelt as `np.save` spells it. NumPy's parser of types takes much more."""
    if type(descr) is str:
        return bool(_PLAIN_TYPE.fullmatch(descr))
    return type(descr) is list and all(_is_plain(field[1]) for field in descr)

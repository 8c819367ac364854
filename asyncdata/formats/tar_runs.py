"""A shortcut through tar archives: many ordinary members, decoded at once.

It reports nothing. It stops before whatever is unusual or damaged, and leaves that to the general walk.
"""

import struct
from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.formats.member_names import Split
from asyncdata.formats.tar_headers import (
    BLOCK,
    CHECKSUM,
    FILE,
    FOLDER,
    LONG_NAME,
    MAGIC,
    NAME_LENGTH,
    PAX,
    PREFIX,
    SIZE,
    TYPE,
    header_name,
    only_times,
    parse_extension,
)

Numbers = NDArray[np.int64]
Blocks = NDArray[np.uint8]

_MIN_HEADERS = 16  # fewer do not repay the fixed cost of the array operations
_USTAR = int.from_bytes(b"usta", "little")
_EIGHTS = 8 ** np.arange(10, -1, -1, dtype=np.int64)
_ZERO, _SPACE = b"0 "


def ordinary_run(
    view: memoryview, base: int, max_header_bytes: int, split: Split
) -> tuple[Iterable[Any], int]:
    """The ordinary files at the start of `view`, as the walk would give them, and the bytes they take up."""
    count = len(view) // BLOCK
    if count < _MIN_HEADERS:
        return (), 0
    (found,) = (np.ndarray(count, "<u4", view, MAGIC, (BLOCK,)) == _USTAR).nonzero()
    if len(found) < _MIN_HEADERS:
        return (), 0
    headers = np.frombuffer(view, np.uint8, count * BLOCK).reshape(count, BLOCK).take(found, axis=0)
    sizes, valid = _decode(headers)
    kinds = headers[:, TYPE]
    starts = (found + 1) * BLOCK
    ends = starts + sizes + -sizes % BLOCK
    extension = ((kinds == PAX) | (kinds == LONG_NAME)) & (sizes <= max_header_bytes)
    ordinary = (kinds == FILE) | extension | ((kinds == FOLDER) & (sizes == 0))

    rows = _chain(starts - BLOCK, ends, valid & ordinary & (ends <= len(view)))
    (whole,) = (~extension[rows]).nonzero()
    if not len(whole):
        return (), 0
    rows = rows[: whole[-1] + 1]  # an extended header stays with its member
    sizes, kinds, starts, ends = sizes[rows], kinds[rows], starts[rows], ends[rows]

    contents = _contents(view, starts, sizes)
    files = rows[kinds == FILE]
    names = _names(headers, files)
    if len(whole) < len(rows) and not _apply_extensions(names, kinds, contents):
        return (), 0
    keys, extensions = split(names)
    if len(keys) != len(names):  # some name has leftovers behind its NUL
        return (), 0
    is_file = kinds == FILE
    places = (starts[is_file] + base).tolist(), (ends[is_file] + base).tolist()
    return zip(keys, extensions, compress(contents, is_file.tolist()), *places, strict=True), int(ends[-1])


def _decode(headers: Blocks) -> tuple[Numbers, NDArray[np.bool_]]:
    """Each block's size field, and whether it and the checksum are sound and written the usual way."""
    size = headers[:, SIZE : SIZE + 11] - np.uint8(_ZERO)
    checksum = headers[:, CHECKSUM : CHECKSUM + 6] - np.uint8(_ZERO)
    valid = (size.max(axis=1) < 8) & (checksum.max(axis=1) < 8)
    valid &= headers[:, SIZE + 11] | _SPACE == _SPACE
    # Most writers end the checksum with NUL and a space, and some with a seventh digit and NUL.
    seventh = headers[:, CHECKSUM + 6] - np.uint8(_ZERO)
    has_seventh = (seventh < 8) & (headers[:, CHECKSUM + 7] == 0)
    valid &= has_seventh | (headers[:, CHECKSUM + 6] == 0)
    stated = checksum @ _EIGHTS[-6:]
    headers[:, CHECKSUM:TYPE] = _SPACE
    valid &= headers.sum(axis=1, dtype=np.uint32) == np.where(has_seventh, stated * 8 + seventh, stated)
    return size @ _EIGHTS, valid


def _chain(offsets: Numbers, ends: Numbers, usable: NDArray[np.bool_]) -> Numbers:
    """The rows reached from offset 0 by going from each member's end to the next header.

    A file's content may look like headers, as a nested archive does. No such row is ever reached.
    """
    (rows,) = usable.nonzero()
    offsets, ends = offsets[rows], ends[rows]
    if len(rows) and offsets[0] == 0 and (offsets[1:] == ends[:-1]).all():
        return rows
    reached, expected = [], 0
    for row, offset, end in zip(rows.tolist(), offsets.tolist(), ends.tolist(), strict=True):
        if offset == expected:
            reached.append(row)
            expected = end
    return np.array(reached, np.int64)


def _contents(view: memoryview, starts: Numbers, sizes: Numbers) -> tuple[bytes, ...]:
    """Copy ranges out of `view`. One struct does it in half the time of a slice each."""
    layout = np.empty((len(starts), 2), np.int64)
    layout[:, 0], layout[:, 1] = starts, sizes
    layout[1:, 0] -= (starts + sizes)[:-1]
    return struct.Struct(b"%dx%ds" * len(starts) % tuple(layout.ravel().tolist())).unpack_from(view)


def _names(headers: Blocks, rows: Numbers) -> list[bytes]:
    names: list[bytes] = headers[rows, :NAME_LENGTH].view(f"S{NAME_LENGTH}").ravel().tolist()
    for index in headers[rows, PREFIX].nonzero()[0].tolist():
        names[index] = header_name(headers[rows[index]].tobytes())
    return names


def _apply_extensions(names: list[bytes], kinds: Blocks, contents: tuple[bytes, ...]) -> bool:
    """Put in the long names, and say whether the extended headers ask for nothing more."""
    is_extension = (kinds == PAX) | (kinds == LONG_NAME)
    if LONG_NAME not in kinds and all(map(only_times, compress(contents, is_extension.tolist()))):
        return True
    index, long_name = 0, None
    for kind, data in zip(kinds.tolist(), contents, strict=True):
        if kind in (FILE, FOLDER):
            if kind == FILE and long_name is not None:
                names[index] = long_name
            index, long_name = index + (kind == FILE), None
        elif kind == LONG_NAME or not only_times(data):
            try:
                name, size = parse_extension(kind, data)
            except ValueError:
                return False
            if size is not None:
                return False
            long_name = long_name if name is None else name
    return True

"""The directory at the end of a zip archive, which says where its members lie."""

import struct
from array import array
from typing import NamedTuple

import numpy as np

from asyncdata.formats.base import Source, damage
from asyncdata.formats.ranges import Ranges

TAIL = 128 << 10
"""More than the end records and the longest comment."""

_END = struct.Struct("<4sHHHHIIH")
_END_64 = struct.Struct("<4s12xIIQQQQ")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4sxB2xHH4xIIIHHH4xII")
_EXTRA = struct.Struct("<HH")
_WIDE, _ZIP64 = 0xFFFFFFFF, 1
_DOS, _UNIX = 0, 3
_ENCRYPTED = 1
_LINK = 0o12


class Entry(NamedTuple):
    stored_name: bytes
    offset: int
    method: int
    crc: int
    packed: int
    size: int
    flags: int
    system: int
    attributes: int

    @property
    def name(self) -> bytes:
        """In UTF-8, which many writers use without saying so."""
        name = self.stored_name.partition(b"\0")[0]
        try:
            name.decode()
        except UnicodeDecodeError:
            name = name.decode("cp437").encode()
        return name.replace(b"\\", b"/") if self.system == _DOS else name

    @property
    def encrypted(self) -> bool:
        return bool(self.flags & _ENCRYPTED)

    @property
    def is_link(self) -> bool:
        return self.system == _UNIX and self.attributes >> 28 == _LINK


class Directory:
    """The entries in the order of their data. They are kept as bytes, and decoded when asked for."""

    def __init__(self, source: Source, file: Ranges, limit: int) -> None:
        tail_start = max(0, file.size - TAIL)
        tail = file.read(tail_start, file.size)
        start, size, count = _locate(source, tail, tail_start)
        if size > limit:
            raise damage(
                source, start, f"a directory of {size} bytes is over Zip(max_directory_bytes={limit})."
            )
        front = file.read(start, tail_start) if start < tail_start else b""
        self._data = front + tail[max(0, start - tail_start) : start + size - tail_start]
        places, offsets, at = array("q"), array("q"), 0
        try:
            while at < size:
                entry, end = self._parse(at)
                if entry.offset >= start:
                    raise ValueError
                places.append(at)
                offsets.append(entry.offset)
                at = end
            if at != size or (len(places) - count) % 0x10000:  # Some writers let the count wrap around.
                raise ValueError
        except (ValueError, struct.error):
            raise damage(source, start + min(at, size), "the zip directory is corrupt.") from None
        order = np.argsort(offsets, kind="stable")
        self._places = np.array(places)[order]
        self.offsets = np.append(np.array(offsets)[order], start)
        """Where each member begins, and then the directory."""

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Entry:
        return self._parse(int(self._places[index]))[0]

    def _parse(self, at: int) -> tuple[Entry, int]:
        fields = _ENTRY.unpack_from(self._data, at)
        magic, system, flags, method, crc, packed, size, named, extra, comment, attributes, offset = fields
        if magic != b"PK\1\2":
            raise ValueError
        at += _ENTRY.size + named
        if _WIDE in (size, packed, offset):
            size, packed, offset = _widen(self._data[at : at + extra], [size, packed, offset])
        entry = Entry(
            self._data[at - named : at], offset, method, crc, packed, size, flags, system, attributes
        )
        return entry, at + extra + comment


def _widen(extra: bytes, values: list[int]) -> list[int]:
    """Replace the values that did not fit by those of the zip64 field."""
    at = 0
    while (field := _EXTRA.unpack_from(extra, at))[0] != _ZIP64:
        at += _EXTRA.size + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(_WIDE)}Q", extra, at + _EXTRA.size))
    return [next(wide) if value == _WIDE else value for value in values]


def _locate(source: Source, tail: bytes, tail_start: int) -> tuple[int, int, int]:
    """The directory's offset, size and number of entries."""
    at, padding = max(0, len(tail) - _END.size + 4), len(tail.rstrip(b"\0"))
    while (at := tail.rfind(b"PK\5\6", 0, at)) >= 0:
        _, disk, _, _, count, size, start, comment = _END.unpack_from(tail, at)
        if padding <= at + _END.size + comment <= len(tail):
            break
    else:
        problem = "the file does not end in a zip directory: it is cut short, or is not a zip archive."
        raise damage(source, tail_start + len(tail), problem)
    wide = at - _LOCATOR_BYTES - _END_64.size
    if wide >= 0 and tail.startswith(b"PK\6\6", wide) and tail.startswith(b"PK\6\7", at - _LOCATOR_BYTES):
        at = wide
        _, disk, _, _, count, size, start = _END_64.unpack_from(tail, at)
    if disk:
        raise damage(source, tail_start + at, "this is one part of a split archive, which cannot be read.")
    # Such a directory may belong to a nested archive, or to the last of several that were joined.
    if start + size != tail_start + at:
        problem = (
            "the zip directory is not where it should be: the file is corrupt, or has other data in front."
        )
        raise damage(source, tail_start + at, problem)
    return start, size, count

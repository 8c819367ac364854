"""The file that holds an index, in format 1. All numbers are little-endian.

| Part | Content |
| --- | --- |
| Header, 64 bytes | Magic; key; u64 counts of records, borders and notes; u32 CRCs of data, notes, header |
| Borders | A flat array of u64 |
| Checksums | A u32 for each page of 512 borders: the CRC of the key, the page's number and the page |
| Notes | What the format must know to parse a record alone, such as a table's columns |

A read checks only the pages that it uses. Nothing is mapped, since a mapped file that is cut kills a process.
"""

import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple

import numpy as np

_MAGIC = b"ADINDEX\1"
_HEADER = struct.Struct("<8s20sQQQII")
_HEADER_BYTES = _HEADER.size + 4
KEY_BYTES = 20
_PAGE = 512
_PAGE_BYTES = 8 * _PAGE


class BadIndex(Exception):
    """An index is missing, damaged, or that of something else."""


class IndexHeader(NamedTuple):
    records: int
    borders: int
    notes_bytes: int
    content: int
    """A checksum of some of the data, which stays when that is moved."""
    notes_crc: int

    @property
    def checksums_at(self) -> int:
        return _HEADER_BYTES + 8 * self.borders

    @property
    def notes_at(self) -> int:
        return self.checksums_at + 4 * -(-self.borders // _PAGE)


def _checksum(key: bytes, number: int, page: bytes | bytearray) -> bytes:
    return zlib.crc32(page, zlib.crc32(key + number.to_bytes(8, "little"))).to_bytes(4, "little")


class IndexWriter:
    """Writes borders as they come, so that a file of any size needs little memory."""

    def __init__(self, file: IO[bytes], key: bytes) -> None:
        self._file, self._key = file, key
        self._pending, self._checksums = bytearray(), bytearray()
        self._borders = 0
        file.write(bytes(_HEADER_BYTES))

    def add(self, borders: Sequence[int]) -> bytes:
        """Gives them as they are stored."""
        self._pending += (data := np.asarray(borders, "<u8").tobytes())
        self._borders += len(borders)
        self._write(len(self._pending) - len(self._pending) % _PAGE_BYTES)
        return data

    def finish(self, records: int, content: int, notes: bytes) -> IndexHeader:
        self._write(len(self._pending))
        self._file.write(self._checksums + notes)
        fields = IndexHeader(records, self._borders, len(notes), content, zlib.crc32(notes))
        header = _HEADER.pack(_MAGIC, self._key, *fields)
        self._file.seek(0)
        self._file.write(header + zlib.crc32(header).to_bytes(4, "little"))
        self._file.flush()
        return fields

    def _write(self, size: int) -> None:
        for start in range(0, size, _PAGE_BYTES):
            page = self._pending[start : start + _PAGE_BYTES]
            self._checksums += _checksum(self._key, len(self._checksums) // 4, page)
            self._file.write(page)
        del self._pending[:size]


class IndexReader:
    """An open index, whose header has been checked. Anything that is wrong with it raises `BadIndex`."""

    def __init__(self, path: str, key: bytes) -> None:
        self._key = key
        self._page: tuple[int, tuple[int, ...] | memoryview] = -1, ()
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            raise BadIndex from None
        try:
            data = self._read(0, _HEADER_BYTES)
            magic, found, *fields = _HEADER.unpack_from(data)
            if (magic, found) != (_MAGIC, key) or zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
                raise BadIndex
            self.header = IndexHeader(*fields)
            if os.fstat(self._descriptor).st_size != self.header.notes_at + self.header.notes_bytes:
                raise BadIndex
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)

    def notes(self) -> bytes:
        notes = self._read(self.header.notes_at, self.header.notes_bytes)
        if zlib.crc32(notes) != self.header.notes_crc:
            raise BadIndex
        return notes

    def borders(self, places: Iterable[int]) -> list[int]:
        """Those at some places, which are quickest in rising order."""
        return [self._load(place // _PAGE)[place % _PAGE] for place in places]

    def verify(self) -> None:
        """Check all of it."""
        self.notes()
        self.borders(range(0, self.header.borders, _PAGE))

    def _load(self, number: int) -> Sequence[int]:
        if self._page[0] != number:
            size = min(_PAGE, self.header.borders - number * _PAGE)
            page = self._read(_HEADER_BYTES + number * _PAGE_BYTES, 8 * size)
            if _checksum(self._key, number, page) != self._read(self.header.checksums_at + 4 * number, 4):
                raise BadIndex
            self._page = number, np.frombuffer(page, "<u8").astype(np.uint64, copy=False).data
        return self._page[1]

    def _read(self, start: int, size: int) -> bytes:
        if len(data := os.pread(self._descriptor, size, start) if size else b"") < size:
            raise BadIndex
        return data

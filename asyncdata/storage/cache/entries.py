"""What an entry of the cache is called, and what it holds. Nothing here does I/O.

A file is cut into blocks with fixed edges, so that any range knows where to look. A block's entry holds
the extents of it that were downloaded, in the order of their arrival. Each counts only if its checksum holds,
so a write may stop anywhere.
"""

import hashlib
import json
import re
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from isal.isal_zlib import crc32

from asyncdata.storage.file import File

BLOCK = 1 << 20
HEADER = struct.Struct("<II?I")
"""Before each extent: its start in the block, its length, whether the file ends with it, and a checksum."""
_PASSWORD = re.compile(r"^([^/]*//[^/:@]*):[^/]*@")

Span = tuple[int, int]


class Extent(NamedTuple):
    """Consecutive bytes. `final` marks the end of a file whose size is not known otherwise."""

    start: int
    data: memoryview
    final: bool = False

    @property
    def stop(self) -> int:
        return self.start + len(self.data)

    def within(self, start: int, stop: int) -> "Extent":
        start = max(start, self.start)
        data = self.data[start - self.start : max(start, stop) - self.start]
        return Extent(start, data, self.final and stop >= self.stop)


def blocks(file: File, start: int, stop: int) -> Iterator[tuple[str, int, Span]]:
    """For each block of a range: its entry's name, its offset in the file, and the range within it."""
    for at in range(start - start % BLOCK, stop, BLOCK):
        yield name_of(file, at), at, (max(0, start - at), min(BLOCK, stop - at))


def name_of(file: File, offset: int) -> str:
    identity = [_PASSWORD.sub(r"\1@", file.url), file.version, file.size, offset // BLOCK]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:40]


def header(name: str, extent: Extent) -> bytes:
    return HEADER.pack(extent.start, len(extent.data), extent.final, _checksum(name, extent))


def parse(name: str, stored: bytes, start: int, stop: int) -> tuple[list[Extent], int]:
    """The extents that overlap a range or end the file, and how many bytes precede any damage noticed."""
    found, at, view = [], 0, memoryview(stored)
    while (body := at + HEADER.size) <= len(stored):
        first, length, final, checksum = HEADER.unpack_from(stored, at)
        if not (length or final) or first + length > BLOCK or body + length > len(stored):
            break
        if final or (first < stop and start < first + length):
            extent = Extent(first, view[body : body + length], final)
            if checksum != _checksum(name, extent):
                break
            found.append(extent)
        at = body + length
    return found, at


def _checksum(name: str, extent: Extent) -> int:
    """It covers the name and the place too, so that one extent cannot pass for another."""
    return crc32(extent.data, crc32(f"{name} {extent.start} {extent.final:d}".encode()))


def gaps(extents: Iterable[Extent], start: int, stop: int, bridge: int = 0) -> list[Span]:
    """What `extents` leave out of a range. Gaps that are less than `bridge` bytes apart count as one."""
    found: list[Span] = []
    for first, last in [*sorted((each.start, each.stop) for each in extents), (stop, stop)]:
        if start < (end := min(first, stop)):
            found.append((found.pop()[0] if found and start - found[-1][1] < bridge else start, end))
        start = max(start, last)
    return found


def leading(extents: Iterable[Extent], start: int, stop: int) -> Iterator[memoryview]:
    """The bytes of a range, up to the first that `extents` leave out."""
    for extent in sorted(extents, key=lambda each: each.start):
        if extent.start <= start and (data := extent.within(start, stop).data):
            start += len(data)
            yield data

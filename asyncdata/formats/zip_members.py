"""The content of one member of a zip archive."""

import struct
import zlib
from collections.abc import Callable

from asyncdata.formats.feed import Feed
from asyncdata.formats.zip_directory import Entry

_LOCAL = struct.Struct("<4s22xHH")
_LZMA = struct.Struct("<4xBI")


class Spoilt(Exception):
    """What is wrong with a member, to follow its name."""


def content(feed: Feed, entry: Entry, stop: int) -> bytes:
    """Read a member that must end by `stop`, so that no bytes can serve two members."""
    if entry.is_link:
        raise Spoilt("is a symbolic link, with no data of its own. Pack it without --symlinks.")
    if entry.encrypted:
        raise Spoilt("is encrypted, which cannot be read.")
    if entry.method not in _METHODS:
        raise Spoilt(f"is compressed by method {entry.method}. Use stored, deflate, bzip2 or LZMA.")
    feed.skip_to(entry.offset)
    if len(local := feed.take(min(_LOCAL.size, stop - entry.offset))) < _LOCAL.size:
        raise Spoilt("is corrupt: it overlaps what follows it.")
    magic, named, extra = _LOCAL.unpack(local)
    if feed.offset + named + extra + entry.packed > stop:
        raise Spoilt("is corrupt: it overlaps what follows it.")
    if magic != b"PK\3\4" or feed.take(named) != entry.stored_name:
        raise Spoilt("is corrupt: its header does not match the directory.")
    feed.skip_to(feed.offset + extra)
    data = _METHODS[entry.method](feed.take(entry.packed), entry.size)
    if data is None or len(data) != entry.size or zlib.crc32(data) != entry.crc:
        raise Spoilt("is corrupt: its data does not match its size and checksum.")
    return data


# Each stops at about the stated size, whatever the data would inflate to.


def _deflate(data: bytes, size: int) -> bytes | None:
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1)
    except zlib.error:
        return None


def _bzip2(data: bytes, size: int) -> bytes | None:
    import bz2

    try:
        return bz2.BZ2Decompressor().decompress(data, size + 1)
    except OSError:
        return None


def _lzma(data: bytes, size: int) -> bytes | None:
    import lzma

    try:
        bits, window = _LZMA.unpack_from(data)
        options = {
            "lc": bits % 9,
            "lp": bits // 9 % 5,
            "pb": bits // 45,
            "dict_size": min(window, size + 4096),
        }
        decoder = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, **options}])
        return decoder.decompress(data[_LZMA.size :], size)  # The data need not mark its own end.
    except (lzma.LZMAError, struct.error):
        return None


_METHODS: dict[int, Callable[[bytes, int], bytes | None]] = {
    0: lambda data, size: data,
    8: _deflate,
    12: _bzip2,
    14: _lzma,
}

"""Gzip (RFC 1952)."""

import struct
from collections.abc import Iterator
from contextlib import closing

from asyncdata.core.errors import FormatError
from asyncdata.formats.base import Source, damage
from asyncdata.formats.compressed import Compressed
from asyncdata.formats.feed import Feed
from asyncdata.formats.magic import GZIP

# The inflater loses the output of a call that fails. So the size of each call depends only on the place in
# the file, never on the pieces. Calls start small, since whatever follows a member's end gets copied.
_FIRST_INPUT = 16 << 10
_MAX_INPUT = 512 << 10
_MAX_OUTPUT = 2 << 20
_MIN_PIECE = 256 << 10
_SCAN = 4096

_DEFLATE = 8
_HEADER_CRC, _EXTRA, _NAME, _COMMENT, _RESERVED = 2, 4, 8, 16, 0xE0


class Gzipped(Compressed):
    """Another format, gzipped. Needed only for files whose names do not end in `.gz`."""

    extension = "gz"

    def decompress(self, source: Source) -> Iterator[memoryview]:
        # Some writers make a member of each line, which must not become a piece each.
        held: list[bytes] = []
        size = 0
        with closing(Feed(source.pieces())) as feed:
            try:
                for data in _members(source, feed):
                    held.append(data)
                    size += len(data)
                    if size >= _MIN_PIECE:
                        piece, held, size = b"".join(held), [], 0
                        yield memoryview(piece)
            except FormatError:
                if held:
                    yield memoryview(b"".join(held))
                raise
        if held:
            yield memoryview(b"".join(held))


def _members(source: Source, feed: Feed) -> Iterator[bytes]:
    while True:
        _skip_header(source, feed)
        yield from _inflate(source, feed)
        while (view := feed.peek(_SCAN)) and view[0] == 0:
            feed.skip_to(feed.offset + len(view) - len(bytes(view).lstrip(b"\0")))
        if not view:
            return


def _skip_header(source: Source, feed: Feed) -> None:
    start = feed.offset
    if not GZIP.startswith(feed.peek(2, at_least=2)):
        if start:
            raise damage(source, start, "the gzip data is followed by something else.")
        raise damage(source, 0, "this is not gzip data. If it was decompressed, take .gz off its name.")
    method, flags = _take(source, feed, 10)[2:4]
    if method != _DEFLATE or flags & _RESERVED:
        raise damage(source, start, "the gzip header is corrupt.")
    if flags & _EXTRA:
        _take(source, feed, int.from_bytes(_take(source, feed, 2), "little"))
    for text_field in (_NAME, _COMMENT):
        if flags & text_field:
            while (view := feed.peek(_SCAN)) and view[0] != 0:
                feed.skip_to(feed.offset + len(bytes(view).partition(b"\0")[0]))
            _take(source, feed, 1)
    if flags & _HEADER_CRC:
        _take(source, feed, 2)


def _inflate(source: Source, feed: Feed) -> Iterator[bytes]:
    """The content of the member whose header was just read, checked against its trailer."""
    from isal import igzip_lib

    inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP_NO_HDR)
    start, step, size, data = feed.offset, _FIRST_INPUT, 0, b""
    while not inflater.eof:
        block = b""
        # After a full output there may be more to come, even though all input was consumed.
        if inflater.needs_input and len(data) < _MAX_OUTPUT:
            start, block, step = feed.offset, feed.take(step), min(4 * step, _MAX_INPUT)
            if not block:
                raise _cut(source, feed)
        try:
            data = inflater.decompress(block, _MAX_OUTPUT)
        except igzip_lib.IsalError as error:  # type: ignore[misc]  # its stub calls the class an instance
            problem = f"the gzip data is corrupt at or before byte {feed.offset} ({error})."
            raise damage(source, start, problem) from None
        if data:
            size += len(data)
            yield data
    feed.put_back(inflater.unused_data)
    if _take(source, feed, 8) != struct.pack("<II", inflater.crc, size % 2**32):
        problem = "the gzip checksum does not match, so the content before this point is corrupt."
        raise damage(source, feed.offset - 8, problem)


def _take(source: Source, feed: Feed, size: int) -> bytes:
    data = feed.take(size)
    if len(data) < size:
        raise _cut(source, feed)
    return data


def _cut(source: Source, feed: Feed) -> FormatError:
    return damage(source, feed.offset, "the file is cut short: its gzip data does not end here.")

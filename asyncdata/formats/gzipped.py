"""Gzip (RFC 1952)."""

import struct
from collections.abc import Iterator

from asyncdata.formats.base import Source, damage
from asyncdata.formats.compressed import Compressed, skip_zeros
from asyncdata.formats.feed import Feed
from asyncdata.formats.magic import GZIP

_SCAN = 4096
_DEFLATE = 8
_HEADER_CRC, _EXTRA, _NAME, _COMMENT, _RESERVED = 2, 4, 8, 16, 0xE0


class Gzipped(Compressed):
    """Another format, gzipped. Needed only for files whose names do not end in `.gz`."""

    codec = "gzip"
    extension = "gz"

    def member(self, source: Source, feed: Feed) -> Iterator[bytes]:
        from isal import igzip_lib

        self._skip_header(source, feed)
        inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP_NO_HDR)
        size = 0
        for data in self._decode(source, feed, inflater, igzip_lib.IsalError):
            size += len(data)
            yield data
        if self._take(source, feed, 8) != struct.pack("<II", inflater.crc, size % 2**32):
            problem = "the gzip checksum does not match, so the content before this point is corrupt."
            raise damage(source, feed.offset - 8, problem)
        skip_zeros(feed)

    def _skip_header(self, source: Source, feed: Feed) -> None:
        start = feed.offset
        self._expect(source, feed, GZIP)
        method, flags = self._take(source, feed, 10)[2:4]
        if method != _DEFLATE or flags & _RESERVED:
            raise damage(source, start, "the gzip header is corrupt.")
        if flags & _EXTRA:
            self._take(source, feed, int.from_bytes(self._take(source, feed, 2), "little"))
        for text_field in (_NAME, _COMMENT):
            if flags & text_field:
                while (view := feed.peek(_SCAN)) and view[0] != 0:
                    feed.skip_to(feed.offset + len(bytes(view).partition(b"\0")[0]))
                self._take(source, feed, 1)
        if flags & _HEADER_CRC:
            self._take(source, feed, 2)

    def _take(self, source: Source, feed: Feed, size: int) -> bytes:
        data = feed.take(size)
        if len(data) < size:
            raise self._cut(source, feed)
        return data

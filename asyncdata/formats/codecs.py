"""Zstandard, bzip2, xz and LZ4. Each is needed by name only for files without its extension."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from asyncdata.errors import require
from asyncdata.formats.base import Source, check_limits
from asyncdata.formats.compressed import Compressed, skip_zeros
from asyncdata.formats.feed import Feed

# Zstandard and LZ4 share these frames, which hold such things as an index and no content.
_SKIPPABLE = tuple(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60))
_XZ_OVERHEAD = 1 << 20  # what its decoder needs beside the window


@dataclass(frozen=True)
class _Windowed(Compressed):
    """A codec whose files say how much memory the decoder must set aside."""

    max_window_bytes: int = field(default=128 << 20, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limits(self, "max_window_bytes")

    def _refusal(self, error: Exception, offset: int) -> str:
        if "memory" not in str(error).lower():
            return super()._refusal(error, offset)
        limit = f"asyncdata.formats.{type(self).__name__}(..., max_window_bytes={self.max_window_bytes})"
        return f"the {self.codec} data needs a larger window than {limit} allows."


class Zstd(_Windowed):
    """Another format, compressed with Zstandard.

    Args:
        max_window_bytes: The largest window, rounded down to a power of two. `zstd --long=31` needs 2 GiB.
    """

    codec = "zstd"
    extension = "zst"

    def member(self, source: Source, feed: Feed) -> Iterator[bytes]:
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = require(module, "zstd", "Reading zstd data")
        self._expect(source, feed, b"\x28\xb5\x2f\xfd", *_SKIPPABLE)
        window = zstd.DecompressionParameter.window_log_max
        least, most = window.bounds()
        options = {window: min(max(self.max_window_bytes.bit_length() - 1, least), most)}
        yield from self._decode(source, feed, zstd.ZstdDecompressor(options=options), zstd.ZstdError)


class Xz(_Windowed):
    """Another format, compressed with xz.

    Args:
        max_window_bytes: The largest dictionary. `xz -9` needs 64 MiB.
    """

    codec = extension = "xz"

    def member(self, source: Source, feed: Feed) -> Iterator[bytes]:
        import lzma

        self._expect(source, feed, b"\xfd7zXZ\0")
        limit = min(self.max_window_bytes + _XZ_OVERHEAD, sys.maxsize)
        yield from self._decode(source, feed, lzma.LZMADecompressor(lzma.FORMAT_XZ, limit), lzma.LZMAError)
        skip_zeros(feed)


class Bz2(Compressed):
    """Another format, compressed with bzip2."""

    codec = "bzip2"
    extension = "bz2"

    def member(self, source: Source, feed: Feed) -> Iterator[bytes]:
        import bz2

        self._expect(source, feed, b"BZh")
        yield from self._decode(source, feed, bz2.BZ2Decompressor(), OSError)


class Lz4(Compressed):
    """Another format, in LZ4 frames."""

    codec = extension = "lz4"

    def member(self, source: Source, feed: Feed) -> Iterator[bytes]:
        frame = require("lz4.frame", "lz4", "Reading lz4 data")
        self._expect(source, feed, b"\x04\x22\x4d\x18", *_SKIPPABLE)
        yield from self._decode(source, feed, frame.LZ4FrameDecompressor(), RuntimeError)

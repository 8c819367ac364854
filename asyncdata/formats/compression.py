"""Formats inside gzip, Zstandard, xz, bzip2 or LZ4.

A file's extension picks the codec, so users name one only for other files, or to set its limit.
"""

import re
import struct
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from asyncdata.errors import FormatError, require
from asyncdata.formats.allowance import decoder_bytes, hold, step_bytes
from asyncdata.formats.base import BlankLines, Blanks, Format, Parsed, Source, check_limits, damage
from asyncdata.formats.streams import ByteStream
from asyncdata.runtime.threads import without_turn

# A decoder loses the output of a call that fails. So the size of each call depends only on the place in
# the file, never on the pieces. Calls start small, since whatever follows a member's end gets copied.
# They are smaller throughout where memory is short and no `Skip` goes on after the damage.
_FIRST_INPUT = 16 << 10
_MAX_INPUT = 512 << 10
_MAX_OUTPUT = 2 << 20
_MIN_PIECE = 256 << 10
_SCAN = 4096
_USUAL_RATIO = 8  # A small file does not fill a decoder's buffers.

# In a gzip header (RFC 1952): the method, and the flags.
_DEFLATE = 8
_HEADER_CRC, _EXTRA, _NAME, _COMMENT, _RESERVED = 2, 4, 8, 16, 0xE0

# Zstandard and LZ4 share these frames, which hold such things as an index and no content.
_SKIPPABLE = tuple(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60))
_XZ_OVERHEAD = 1 << 20  # what its decoder needs beside the window

_GZIP = b"\x1f\x8b"

# Each codec's name, extension and first bytes. Only bzip2's could begin UTF-8 text, so more of them count.
_MAGIC = (
    ("gzip", "gz", re.escape(_GZIP)),
    ("zstd", "zst", rb"\x28\xb5\x2f\xfd"),
    ("xz", "xz", rb"\xfd7zX"),
    ("lz4", "lz4", rb"\x04\x22\x4d\x18"),
    ("bzip2", "bz2", rb"BZh[1-9]1AY&SY"),
)
MAGIC_BYTES = 10
ZIP_MAGIC = b"PK\3\4"


@dataclass(frozen=True)
class Compressed(Format):
    """Cursors count decompressed bytes, so a resume decompresses from the start but parses only the rest."""

    inner: Format
    codec: ClassVar[str]
    extension: ClassVar[str]
    decoder_size: ClassVar[int] = 128 << 10
    """About what a decoder holds for a file that was written with the tool's defaults."""

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Format):
            raise TypeError(f"{type(self).__name__} takes a format such as Jsonl(), not {self.inner!r}")

    @abstractmethod
    def member(self, source: Source, stream: ByteStream) -> Iterator[bytes]:
        """The content of the next member or frame. The stream is left after it and its padding."""

    def decompress(self, source: Source) -> Iterator[memoryview]:
        """The content, in bounded pieces. How much precedes an error depends on the file alone."""
        # Some writers make a member of each line, which must not become a piece each.
        held, least = bytearray(), decoder_bytes(_MIN_PIECE)
        size = self.decoder_size + decoder_bytes(_MAX_OUTPUT) * 5 // 4
        hold(source.url, min(size, _USUAL_RATIO * (source.size or size)), f"its {self.codec} decoder")
        with closing(ByteStream(source.pieces())) as stream:
            try:
                while not stream.offset or stream.peek(1):
                    for data in self.member(source, stream):
                        if not held and len(data) >= least:
                            yield memoryview(data)
                            continue
                        held += data
                        if len(held) >= least:
                            piece, held = bytes(held), bytearray()
                            yield memoryview(piece)
            except FormatError:
                if held:
                    yield memoryview(bytes(held))
                raise
        if held:
            yield memoryview(bytes(held))

    def describe(self) -> str:
        return f"{self.inner.describe()}.{self.extension}"

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        pieces = partial(self.decompress, source)
        with closing(Decompressed(source.url, BlankLines(source).allowed, pieces)) as content:
            yield from self.inner.records(content, cursor)

    @property
    def takes_turns(self) -> bool:
        return self.inner.takes_turns

    @property
    def needs_own_thread(self) -> bool:
        return super().needs_own_thread or self.inner.needs_own_thread

    def first_byte(self, cursor: int) -> int:
        return 0

    def _decode(self, source: Source, stream: ByteStream, decoder: Any, failure: Any) -> Iterator[bytes]:
        """Run a decoder with the interface of `bz2.BZ2Decompressor` to its end. It raises `failure`."""
        start, step, data = stream.offset, _FIRST_INPUT, b""
        most_output = decoder_bytes(_MAX_OUTPUT)
        most_input = _MAX_INPUT * most_output // _MAX_OUTPUT
        while not decoder.eof:
            block: bytes | memoryview = b""
            # After a full output there may be more to come, even though all input was consumed.
            if decoder.needs_input and len(data) < most_output:
                start, block, step = stream.offset, stream.peek(step, step), min(4 * step, most_input)
                if not block:
                    raise self._cut(source, stream)
                stream.skip_to(start + len(block))
            try:
                # Tiny members are not worth giving up the turn.
                with without_turn() if len(block) != _FIRST_INPUT else nullcontext():
                    data = decoder.decompress(block, most_output)
            except failure as error:
                raise damage(source, start, self._refusal(error, stream.offset)) from None
            if data:
                yield data
        stream.put_back(decoder.unused_data or b"")

    def _refusal(self, error: Exception, offset: int) -> str:
        return f"the {self.codec} data is corrupt at or before byte {offset} ({error})."

    def _expect(self, source: Source, stream: ByteStream, *magics: bytes) -> None:
        """Make sure that a member begins here, as far as there are bytes."""
        size = len(magics[0])
        found = bytes(stream.peek(size, at_least=size))
        if any(magic.startswith(found) for magic in magics):
            return
        if stream.offset:
            raise damage(source, stream.offset, f"the {self.codec} data is followed by something else.")
        problem = (
            f"this is not {self.codec} data. If it was decompressed, take .{self.extension} off its name."
        )
        raise damage(source, 0, problem)

    def _cut(self, source: Source, stream: ByteStream) -> FormatError:
        return damage(
            source, stream.offset, f"the file is cut short: its {self.codec} data does not end here."
        )


def _skip_zeros(stream: ByteStream) -> None:
    while (view := stream.peek(_SCAN)) and view[0] == 0:
        stream.skip_to(stream.offset + len(view) - len(bytes(view).lstrip(b"\0")))


class Decompressed:
    """The content as a source. Ranges asked for in rising order, one at a time, share one pass."""

    size = None
    decompressed = True

    def __init__(self, url: str, blanks: Blanks, content: Callable[[], Iterator[memoryview]]) -> None:
        self.url, self.blanks = url, blanks
        self._content = content
        self._stream = ByteStream(content())

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        if start < self._stream.offset:
            self._stream.close()
            self._stream = ByteStream(self._content())
        self._stream.skip_to(start)
        left = sys.maxsize if stop is None else stop - start
        while left > 0 and (piece := next(self._stream.parts(step_bytes(left)), None)):
            left -= len(piece)
            yield piece

    def close(self) -> None:
        self._stream.close()


class Gzipped(Compressed):
    """Another format, gzipped. Needed only for files whose names do not end in `.gz`."""

    codec = "gzip"
    extension = "gz"

    def member(self, source: Source, stream: ByteStream) -> Iterator[bytes]:
        from isal import igzip_lib  # It inflates twice as fast as zlib, and a little faster than zlib-ng.

        self._skip_header(source, stream)
        inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP_NO_HDR)
        size = 0
        for data in self._decode(source, stream, inflater, igzip_lib.IsalError):
            size += len(data)
            yield data
        if self._take(source, stream, 8) != struct.pack("<II", inflater.crc, size % 2**32):
            problem = "the gzip checksum does not match, so the content before this point is corrupt."
            raise damage(source, stream.offset - 8, problem)
        _skip_zeros(stream)

    def _skip_header(self, source: Source, stream: ByteStream) -> None:
        """ISA-L's own parser refuses a sound header whose optional fields are split between two calls."""
        start = stream.offset
        self._expect(source, stream, _GZIP)
        method, flags = self._take(source, stream, 10)[2:4]
        if method != _DEFLATE or flags & _RESERVED:
            raise damage(source, start, "the gzip header is corrupt.")
        if flags & _EXTRA:
            self._take(source, stream, int.from_bytes(self._take(source, stream, 2), "little"))
        for text_field in (_NAME, _COMMENT):
            if flags & text_field:
                while (view := stream.peek(_SCAN)) and view[0] != 0:
                    stream.skip_to(stream.offset + len(bytes(view).partition(b"\0")[0]))
                self._take(source, stream, 1)
        if flags & _HEADER_CRC:
            self._take(source, stream, 2)

    def _take(self, source: Source, stream: ByteStream, size: int) -> bytes:
        data = stream.take(size)
        if len(data) < size:
            raise self._cut(source, stream)
        return data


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
    decoder_size = 5 << 19

    def member(self, source: Source, stream: ByteStream) -> Iterator[bytes]:
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = require(module, "zstd", "Reading zstd data")
        self._expect(source, stream, b"\x28\xb5\x2f\xfd", *_SKIPPABLE)
        window = zstd.DecompressionParameter.window_log_max
        least, most = window.bounds()
        options = {window: min(max(self.max_window_bytes.bit_length() - 1, least), most)}
        yield from self._decode(source, stream, zstd.ZstdDecompressor(options=options), zstd.ZstdError)


class Xz(_Windowed):
    """Another format, compressed with xz.

    Args:
        max_window_bytes: The largest dictionary. `xz -9` needs 64 MiB.
    """

    codec = extension = "xz"
    decoder_size = 8 << 20

    def member(self, source: Source, stream: ByteStream) -> Iterator[bytes]:
        import lzma

        self._expect(source, stream, b"\xfd7zXZ\0")
        limit = min(self.max_window_bytes + _XZ_OVERHEAD, sys.maxsize)
        yield from self._decode(source, stream, lzma.LZMADecompressor(lzma.FORMAT_XZ, limit), lzma.LZMAError)
        _skip_zeros(stream)


class Bz2(Compressed):
    """Another format, compressed with bzip2."""

    codec = "bzip2"
    extension = "bz2"
    decoder_size = 7 << 19

    def member(self, source: Source, stream: ByteStream) -> Iterator[bytes]:
        import bz2

        self._expect(source, stream, b"BZh")
        yield from self._decode(source, stream, bz2.BZ2Decompressor(), OSError)


class Lz4(Compressed):
    """Another format, in LZ4 frames."""

    codec = extension = "lz4"

    def member(self, source: Source, stream: ByteStream) -> Iterator[bytes]:
        frame = require("lz4.frame", "lz4", "Reading lz4 data")
        self._expect(source, stream, b"\x04\x22\x4d\x18", *_SKIPPABLE)
        yield from self._decode(source, stream, frame.LZ4FrameDecompressor(), RuntimeError)


CODECS: dict[str, type[Compressed]] = {
    "gz": Gzipped,
    "gzip": Gzipped,
    "zst": Zstd,
    "zstd": Zstd,
    "bz2": Bz2,
    "xz": Xz,
    "lz4": Lz4,
}
"""By extension."""


def hidden_compression(head: bytes, format: str) -> str | None:
    """What to tell the user, if a file's first bytes, up to `MAGIC_BYTES`, show that it is compressed."""
    for codec, extension, magic in _MAGIC:
        if re.match(magic, head):
            return (
                f"this is {codec} data. If the file's name does not end in .{extension},"
                f" pass format='{format}.{extension}'."
            )
    return None

"""Brotli and raw Snappy, which only MDS shards are read in.

Neither has a magic number, and in other names their extensions mean other things: a language, Parquet's
pages, or Hadoop's frames.
"""

import io
from collections.abc import Iterator
from typing import Any

from asyncdata.errors import require
from asyncdata.formats.allowance import hold
from asyncdata.formats.base import Source, damage, unreadable
from asyncdata.formats.compression import CODECS, Compressed
from asyncdata.formats.streams import ByteStream
from asyncdata.runtime.threads import without_turn

_PIECE = 256 << 10
_MOST_HELD = 1 << 30
_SNAPPY_RATIO = 22
"""Three bytes copy at most 64."""


class _StreamFile(io.RawIOBase):
    """It keeps a failure of the store, which must not pass for corrupt data."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.take(size)
        except BaseException as error:
            self.failure = error
            raise


class Brotli(Compressed):
    codec = "Brotli"
    extension = "br"
    decoder_size = 5 << 20

    def member(self, source: Source, stream: ByteStream) -> Iterator[bytes]:
        arrow = require("pyarrow", "mds", "Reading Brotli data")
        if not stream.peek(1):
            raise self._cut(source, stream)
        file = _StreamFile(stream)
        with arrow.CompressedInputStream(arrow.PythonFile(file, "r"), "brotli") as content:
            try:
                while data := content.read(_PIECE):
                    yield data
            except (OSError, arrow.ArrowInvalid) as error:
                raise file.failure or damage(source, 0, self._refusal(error, stream.offset)) from None


class Snappy(Compressed):
    """One block, whose copies may reach back to its start. So it is held whole."""

    codec = "Snappy"
    extension = "snappy"

    def member(self, source: Source, stream: ByteStream) -> Iterator[Any]:
        arrow = require("pyarrow", "mds", "Reading Snappy data")
        size = 0
        for place, byte in enumerate(stream.peek(5, at_least=5)):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                break
        if size > _MOST_HELD:
            problem = f"Snappy data is held whole, and its {size:,} bytes are over the limit of 1 GiB."
            raise unreadable(source, f"{problem} Write smaller shards, or use zstd.")
        data = stream.take(32 + size + size // 6)  # No block is longer.
        if not data or size > _SNAPPY_RATIO * len(data):
            raise self._cut(source, stream)
        hold(source.url, size, "its whole content")
        try:
            with without_turn():
                content = memoryview(arrow.decompress(data, size, "snappy")).cast("B")
        except (OSError, arrow.ArrowInvalid) as error:
            raise damage(source, 0, self._refusal(error, stream.offset)) from None
        del data
        for start in range(0, size, _PIECE):
            yield content[start : start + _PIECE]


MDS_CODECS = CODECS | {"br": Brotli, "snappy": Snappy}
"""By extension."""

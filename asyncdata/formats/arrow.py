"""Arrow IPC, as a stream or as a file (Feather version 2), read from front to back."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from asyncdata.errors import FormatError
from asyncdata.formats.arrow_rows import check_columns, choose, decoding, pyarrow, rows_of
from asyncdata.formats.base import Format, Records, Source, check_limits, damage
from asyncdata.formats.feed import Feed

_MAGIC = b"ARROW1"
_END = bytes(4)


@dataclass(frozen=True, kw_only=True)
class Arrow(Format):
    """A dict for each row. A resume reads the file again from its start, but makes no rows of that part.

    Args:
        columns: The columns to give. All are fetched.
        max_batch_bytes: The most that one record batch may take up in the file.
    """

    columns: Sequence[str] | None = None
    max_batch_bytes: int = 2 << 30

    def __post_init__(self) -> None:
        check_limits(self, "max_batch_bytes")
        check_columns(self)

    def describe(self) -> str:
        return "arrow"

    def first_byte(self, cursor: int) -> int:
        return 0

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        with closing(Feed(source.pieces())) as feed:
            if is_file := feed.peek(len(_MAGIC), at_least=len(_MAGIC)) == _MAGIC:
                feed.skip_to(8)
                while feed.peek(8, at_least=8) == bytes(8):  # Some writers align further.
                    feed.skip_to(feed.offset + 8)
            stream, row = _Stream(source, feed, self.max_batch_bytes), 0
            with decoding(source, 0, "the Arrow schema"):
                reader = pyarrow("pyarrow.ipc").open_stream(stream)
                names = choose(source, 0, reader.schema.names, self.columns)
            while True:
                with decoding(source, feed.offset, "a record batch"):
                    if (batch := next(iter(reader), None)) is None:
                        break
                    yield from rows_of(batch, names, row, range(cursor, sys.maxsize))
                row += len(batch)
            _check_end(source, feed, stream.last, is_file)


def _check_end(source: Source, feed: Feed, last: bytes, is_file: bool) -> None:
    end, tail = feed.offset, b""
    for part in feed.parts(sys.maxsize):
        tail = (tail + part[-len(_MAGIC) :])[-len(_MAGIC) :]
    if last != _END or (is_file and tail != _MAGIC):
        raise damage(source, feed.offset, "the file is cut short: it lacks the end marker of Arrow data.")
    if tail and not is_file:
        raise damage(source, end, "the Arrow stream is followed by something else.")


class _Stream(io.RawIOBase):
    def __init__(self, source: Source, feed: Feed, limit: int) -> None:
        self._source, self._feed, self._limit = source, feed, limit
        self.last = b""
        """What was read last, if it could be the end marker. pyarrow takes a file's end for one too."""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size > self._limit:
            problem = (
                f"a message of {size} bytes is over Arrow(max_batch_bytes={self._limit}), or is not Arrow."
            )
            raise damage(self._source, self._feed.offset, problem)
        data = self._feed.take(size)
        self.last = data if size == len(_END) else b""
        return data

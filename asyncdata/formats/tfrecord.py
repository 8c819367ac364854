"""TFRecord: records framed by their length and two checksums."""

import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from asyncdata.errors import FormatError, require
from asyncdata.formats.base import Format, Ready, Records, Source, check_limits, damage
from asyncdata.formats.feed import Feed
from asyncdata.formats.magic import hidden_compression
from asyncdata.formats.tfrecord_example import parse_example

_HEADER = struct.Struct("<QI")
_CHECKSUM = 4
_CUT = "the file is cut short within a record."


@dataclass(frozen=True, kw_only=True)
class TFRecord(Format):
    """A dict for each `tf.train.Example`, with a list of bytes or an int64 or float32 array per feature.

    Args:
        raw: Give each record's bytes instead.
        max_record_bytes: The largest record.
    """

    raw: bool = False
    max_record_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes")

    def describe(self) -> str:
        return "tfrecord(raw)" if self.raw else "tfrecord"

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        crc = require("google_crc32c", "tfrecord", "Reading TFRecord files").value
        ready = Ready()
        with closing(Feed(source.pieces(cursor), cursor)) as feed:
            while True:
                offset = feed.offset
                if len(feed.at_hand(_HEADER.size)) < _HEADER.size:
                    yield from ready.flush()
                if not (header := feed.take(_HEADER.size)):
                    return
                if (size := _size(header, crc)) is None:
                    yield from ready.flush()
                    raise _not_a_header(source, offset, header)
                if size > self.max_record_bytes:
                    yield from ready.flush()
                    limit = f"TFRecord(max_record_bytes={self.max_record_bytes})"
                    yield damage(source, offset, f"a record of {size} bytes is over {limit}.")
                    if not feed.skip_to(feed.offset + size + _CHECKSUM):
                        raise damage(source, feed.offset, _CUT)
                    continue
                if len(feed.at_hand(size + _CHECKSUM)) < size + _CHECKSUM:
                    yield from ready.flush()
                data, checksum = feed.take(size), feed.take(_CHECKSUM)
                if len(checksum) < _CHECKSUM:
                    raise damage(source, feed.offset, _CUT)
                try:
                    if _masked(crc(data)) != int.from_bytes(checksum, "little"):
                        raise ValueError("the record is corrupt: its checksum does not match.")
                    ready.items.append(data if self.raw else parse_example(data))
                    ready.cursors.append(feed.offset)
                except ValueError as error:
                    yield from ready.flush()
                    yield damage(source, offset, str(error))


def _size(header: bytes, crc: Callable[[bytes], int]) -> int | None:
    if len(header) < _HEADER.size:
        return None
    size, checksum = _HEADER.unpack(header)
    return int(size) if _masked(crc(header[:8])) == checksum else None


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _not_a_header(source: Source, offset: int, header: bytes) -> FormatError:
    if len(header) < _HEADER.size:
        return damage(source, offset + len(header), _CUT)
    if offset:
        return damage(source, offset, "the file is corrupt: the checksum of a length does not match.")
    problem = "this is not a TFRecord file, or its first length is corrupt."
    return damage(source, 0, hidden_compression(header, "tfrecord") or problem)

"""TFRecord: records framed by their length and two checksums, and the `tf.train.Example` in each."""

import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError, require
from asyncdata.formats.base import Format, OneByOne, Parsed, Source, check_limits, chunked, damage
from asyncdata.formats.compression import hidden_compression
from asyncdata.formats.streams import ByteStream

_HEADER = struct.Struct("<QI")
_CHECKSUM = 4
_CUT = "the file is cut short within a record."

# Protobuf's wire format. A tag is a field's number times eight, plus its wire type.
# The first three hold bytes or a message.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
_ONE_INTEGER, _ONE_FLOAT = 0x08, 0x0D
_BYTES, _FLOATS, _INTEGERS = _FIRST, _SECOND, _THIRD
_LIST_TAGS = {_BYTES: (_FIRST,), _FLOATS: (_FIRST, _ONE_FLOAT), _INTEGERS: (_FIRST, _ONE_INTEGER)}

_LONGEST_VARINT = 10
_FEW_BYTES = 64  # fewer do not repay the fixed cost of the array operations
_MANY_BYTES = 1 << 20  # The operations take 25 times as much memory.
_VALUE_BYTES, _FEATURE_BYTES = 64, 256  # about what Python needs beside their contents
_CONTINUING = bytes(range(0x80, 0x100))


@dataclass(frozen=True, kw_only=True)
class TFRecord(Format):
    """A dict for each `tf.train.Example`, with a list of bytes or an int64 or float32 array per feature.

    Args:
        raw: Give each record's bytes instead.
        max_record_bytes: The largest record, as stored and as decoded.
    """

    raw: bool = False
    max_record_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes")

    def describe(self) -> str:
        return "tfrecord(raw)" if self.raw else "tfrecord"

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        with closing(ByteStream(source.pieces(cursor), cursor)) as stream:
            yield from chunked(self._read(source, stream))

    def _read(self, source: Source, stream: ByteStream) -> OneByOne:
        crc = require("google_crc32c", "tfrecord", "Reading TFRecord files").value
        while True:
            offset = stream.offset
            if len(stream.at_hand(_HEADER.size)) < _HEADER.size:
                yield None
            if not (header := stream.take(_HEADER.size)):
                return
            if (size := _size(header, crc)) is None:
                raise _not_a_header(source, offset, header)
            if size > self.max_record_bytes:
                limit = f"TFRecord(max_record_bytes={self.max_record_bytes})"
                yield damage(source, offset, f"a record of {size} bytes is over {limit}.")
                if not stream.skip_to(stream.offset + size + _CHECKSUM):
                    raise damage(source, stream.offset, _CUT)
                continue
            if len(stream.at_hand(size + _CHECKSUM)) < size + _CHECKSUM:
                yield None
            data, checksum = stream.take(size), stream.take(_CHECKSUM)
            if len(checksum) < _CHECKSUM:
                raise damage(source, stream.offset, _CUT)
            try:
                if _masked(crc(data)) != int.from_bytes(checksum, "little"):
                    raise ValueError("the record is corrupt: its checksum does not match.")
                yield data if self.raw else _parse_example(data, self.max_record_bytes), stream.offset, offset
            except ValueError as error:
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


class _Budget:
    """What is left for the objects that a record becomes, which may be far larger than its bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self.left = limit, max(limit, _MANY_BYTES)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise OverflowError(f"the decoded record is over TFRecord(max_record_bytes={self._limit}).")


def _parse_example(data: bytes, limit: int) -> dict[str, Any]:
    """The features by name, or a `ValueError`. An unknown field is refused, since it would be lost."""
    example, budget = {}, _Budget(limit)
    try:
        for _, features in _fields(data, (_FIRST,)):
            for _, entry in _fields(features, (_FIRST,)):
                name, feature = b"", b""
                for tag, value in _fields(entry, (_FIRST, _SECOND)):
                    name, feature = (value, feature) if tag == _FIRST else (name, feature + value)
                example[name.decode()] = _feature(feature, budget)
    except OverflowError as error:
        raise ValueError(str(error)) from None
    except (ValueError, IndexError):
        raise ValueError(
            "the record is not a tf.train.Example. TFRecord(raw=True) gives its bytes."
        ) from None
    return example


def _feature(data: bytes, budget: _Budget) -> Any:
    budget.spend(_FEATURE_BYTES)
    kind, values = _BYTES, list[bytes]()
    for tag, message in _fields(data, (_BYTES, _FLOATS, _INTEGERS)):
        if tag != kind:  # The last kind wins.
            kind, values = tag, []
        counted = len(values)
        fields = _fields(message, _LIST_TAGS[kind])
        values += [value for _, value in islice(fields, budget.left // _VALUE_BYTES + 1)]
        budget.spend((len(values) - counted) * _VALUE_BYTES)
    if kind == _BYTES:
        return values
    if kind == _FLOATS:
        return np.frombuffer(b"".join(values), "<f4").astype(np.float32)
    packed = b"".join(values)
    if len(packed) > _MANY_BYTES:
        return _many_integers(packed, budget)
    budget.spend((integers := _integers(packed)).nbytes)
    return integers


def _fields(data: bytes, tags: tuple[int, ...]) -> Iterator[tuple[int, bytes]]:
    """Each field's tag and bytes. A single number comes as a packed list of one would."""
    at, end = 0, len(data)
    while at < end:
        if (tag := data[at]) not in tags:
            raise ValueError
        start = at + 1
        if tag == _ONE_INTEGER:
            at = _varint(data, start)[1]
        elif tag == _ONE_FLOAT:
            at = start + 4
        else:
            size, start = (data[start], start + 1) if data[start] < 0x80 else _varint(data, start)
            at = start + size
        if at > end:
            raise ValueError
        yield tag, data[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for place in range(_LONGEST_VARINT):
        byte = data[at + place]
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value & 0xFFFFFFFFFFFFFFFF, at + place + 1
    raise ValueError


def _many_integers(data: bytes, budget: _Budget) -> NDArray[np.int64]:
    parts, at = [], 0
    while at < len(data):
        if not (part := data[at : at + _MANY_BYTES].rstrip(_CONTINUING)):
            raise ValueError
        parts.append(_integers(part))
        budget.spend(parts[-1].nbytes)
        at += len(part)
    return np.concatenate(parts)


def _integers(data: bytes) -> NDArray[np.int64]:
    if len(data) < _FEW_BYTES:
        few, at = [], 0
        while at < len(data):
            value, at = _varint(data, at)
            few.append(value - (value >> 63 << 64))
        return np.array(few, np.int64)
    if data[-1] >= 0x80:
        raise ValueError
    digits = np.frombuffer(data, np.uint8)
    (lasts,) = (digits < 0x80).nonzero()
    lengths = np.diff(lasts, prepend=-1)
    if (longest := int(lengths.max())) > _LONGEST_VARINT:
        raise ValueError
    values = digits[lasts].astype(np.int64)
    for back in range(1, longest):  # The last digit is the highest.
        (longer,) = (lengths > back).nonzero()
        values[longer] = values[longer] << 7 | digits[lasts[longer] - back] & 0x7F
    return values

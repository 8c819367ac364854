"""Arrays whose records all have one size, so that a file can be entered anywhere: `.npy` rows, for one."""

import ast
import io
import math
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, descr_to_dtype

from asyncdata.formats.base import (
    Format,
    Parsed,
    RecordChunk,
    Source,
    check_limits,
    damage,
    learn,
    read_header,
)
from asyncdata.formats.compression import MAGIC_BYTES
from asyncdata.formats.streams import ByteStream

_VERSIONS = {b"\1\0": (2, "latin-1"), b"\2\0": (4, "latin-1"), b"\3\0": (4, "utf-8")}
_PLAIN_TYPE = re.compile(r"[<>|=]?(?:[biufcSUVO][0-9]*|[mM]8(?:\[(?:[1-9][0-9]*)?[a-zA-Z]+\])?)")
_PYTHON_2_LONG = re.compile(r"(?<=[0-9])L(?=[,)])")
_MOST_AXES = 32
# The beginnings of zip, gzip, Zstandard, xz, LZ4 and bzip2 data, at such length that ids hardly spell them.
_PACKED = re.compile(
    rb"PK\x03\x04.\0|\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|\xfd7zXZ\0|\x04\x22\x4d\x18[\x40-\x7f]|BZh.1AY&SY",
    re.DOTALL,
)

_HEAD = 4096
_STEP_BYTES, _STEP_RECORDS = 1 << 20, 4096
_ENDLESS = sys.maxsize


class ArrayHeader(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    by_column: bool
    """Whether the data is in Fortran order, and that makes a difference."""
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def _read_header(source: Source, stream: ByteStream, owner: str, limit: int) -> ArrayHeader | None:
    """Move past the header, if the file begins like a `.npy` file."""
    if bytes(stream.peek(len(MAGIC_PREFIX), at_least=len(MAGIC_PREFIX))) != MAGIC_PREFIX:
        return None

    def take(size: int) -> bytes:
        if len(data := stream.take(size)) < size:
            raise damage(source, stream.offset, "the file is cut short within its .npy header.")
        return data

    if (version := take(len(MAGIC_PREFIX) + 2)[-2:]) not in _VERSIONS:
        raise damage(source, len(MAGIC_PREFIX), f"version {version[0]}.{version[1]} of .npy is unknown.")
    width, encoding = _VERSIONS[version]
    if (size := int.from_bytes(take(width), "little")) > limit:
        raise damage(source, 0, f"a header of {size} bytes is over {owner}(max_header_bytes={limit}).")
    text = take(size)
    try:
        header = _parse_header(text.decode(encoding), stream.offset)
    except (ValueError, TypeError, LookupError, SyntaxError, OverflowError, RecursionError, MemoryError):
        raise damage(source, 0, "the .npy header is corrupt.") from None
    if header.dtype.hasobject:
        raise damage(source, 0, "the array holds pickled Python objects, which are never loaded.")
    return header


def load_array(data: bytes) -> Any:
    """A whole `.npy` file. NumPy trusts the header, and would set aside whatever memory that asks for."""
    source = _Held(data)
    header = _read_header(source, ByteStream(source.pieces()), "Npy", Npy.max_header_bytes)
    if header and header.end > len(data):
        raise damage(source, len(data), f"the file is cut short: its array has the shape {header.shape}.")
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


class _Held:
    """A source in memory."""

    url = "the .npy data"

    def __init__(self, data: bytes) -> None:
        self.size, self._data = len(data), memoryview(data)

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        return filter(None, [self._data[start:stop]])


def _parse_header(text: str, start: int) -> ArrayHeader:
    """A header is a literal, and is never run.

    NumPy's `read_array_header_*` build the dtype before it can be checked, and some, such as "M8[s/0]", kill
    the process. They also lack version 3.0, and take negative lengths.
    """
    fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text))
    descr, shape, fortran = fields["descr"], fields["shape"], fields["fortran_order"]
    if not (type(shape) is tuple and len(shape) <= _MOST_AXES and type(fortran) is bool and _is_plain(descr)):
        raise ValueError
    if not all(type(length) is int and 0 <= length < 1 << 63 for length in shape):
        raise ValueError
    by_column = fortran and sum(length > 1 for length in shape) > 1
    return ArrayHeader(descr_to_dtype(descr), shape, by_column, start)


def _is_plain(descr: Any) -> bool:
    """Whether a type is spelt as `np.save` spells it. NumPy's parser of types takes much more."""
    if type(descr) is str:
        return bool(_PLAIN_TYPE.fullmatch(descr))
    return type(descr) is list and all(_is_plain(field[1]) for field in descr)


class ArrayFormat(Format):
    """A cursor is the offset where a record ends, or where the next begins if they overlap."""

    max_header_bytes: int
    max_record_bytes: int

    @abstractmethod
    def _stride(self, source: Source, header: ArrayHeader | None) -> int:
        """The bytes from one record to the next, or a `FormatError`. A file of bare values has no header."""

    def shared_bytes(self, header: ArrayHeader | None) -> int:
        """How far a record reaches into the next."""
        return 0

    def _header(self, source: Source, stream: ByteStream) -> ArrayHeader | None:
        return _read_header(source, stream, type(self).__name__, self.max_header_bytes)

    @abstractmethod
    def cut(self, source: Source, header: ArrayHeader | None, offset: int, data: bytes) -> Parsed:
        """The records in bytes that begin with one, and end with one or with the array."""

    def check_size(self, source: Source, header: ArrayHeader | None, size: int) -> None:
        if header and size < header.end:
            raise damage(source, size, f"the file is cut short: its array has the shape {header.shape}.")
        if header and size > header.end:
            problem = "the array is followed by something else. Save one array to a file."
            raise damage(source, header.end, problem)

    @property
    def splittable(self) -> bool:
        return True

    def homes(self, source: Source) -> Callable[[int, int], int]:
        with closing(ByteStream(source.pieces())) as stream:
            header, stride = self.open(source, stream)
        origin = header.start if header else 0
        return lambda cursor, place: cursor - 1 - (cursor - 1 - origin) % stride

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        return (begin, stop) if (begin := cursor or start) < stop else None

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        return self.between(source, 0, _ENDLESS, cursor)

    def between(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        """The range that begins the file reports a bad header, and the one that ends it a bad length."""
        begin = cursor or start
        is_last = stop >= (_ENDLESS if source.size is None else source.size)
        with ExitStack() as stack:
            whole = begin == 0 and is_last
            stream = stack.enter_context(
                closing(ByteStream(two_ranges(source, 0, _ENDLESS if whole else _HEAD)))
            )
            if (opened := read_header(start, lambda: self.open(source, stream))) is None:
                return
            header, stride = opened
            origin, end = (header.start, header.end) if header else (0, _ENDLESS)
            first = max(begin, origin) + (origin - max(begin, origin)) % stride
            stop_of_last = min(stop + (origin - stop) % stride, end)
            if header and header.by_column:
                table = learn(
                    source, "rows", lambda: list(_by_row(header, stream.take(end - origin))), lambda _: end
                )
                rows = ByteStream(iter(table), origin)
            else:
                if not whole:
                    stream.close()
                    pieces = two_ranges(source, begin, stop, stop_of_last + self.shared_bytes(header))
                    stream = stack.enter_context(closing(ByteStream(pieces, begin)))
                rows = stream
            if first < stop_of_last and rows.skip_to(first):
                yield from self._strides(source, header, stride, rows, stop_of_last)
            if is_last:
                if source.size is None:
                    stream.skip_to(end + 1)
                self.check_size(source, header, stream.offset if source.size is None else source.size)

    def open(self, source: Source, stream: ByteStream) -> tuple[ArrayHeader | None, int]:
        name = type(self).__name__
        header = self._header(source, stream)
        if header is None and _PACKED.match(bytes(stream.peek(MAGIC_BYTES, at_least=MAGIC_BYTES))):
            problem = (
                "this is compressed data or a zip archive, such as a .npz or .pt file, and not a .npy file or"
                " bare values. Unpack it, or end its name in its compression's extension."
            )
            raise damage(source, 0, problem)
        stride = self._stride(source, header)
        limit = f"{name}(max_record_bytes={self.max_record_bytes})"
        if (size := stride + self.shared_bytes(header)) > self.max_record_bytes:
            raise damage(source, 0, f"a record of {size} bytes is over {limit}.")
        if header and header.by_column and header.end - header.start > self.max_record_bytes:
            problem = f"an array in Fortran order must be held whole, and this is over {limit}."
            raise damage(source, 0, f"{problem} Save np.ascontiguousarray(array) instead.")
        return header, stride

    def _strides(
        self, source: Source, header: ArrayHeader | None, stride: int, stream: ByteStream, stop: int
    ) -> Parsed:
        """The records that begin before `stop`."""
        shared, end = self.shared_bytes(header), header.end if header else _ENDLESS
        stop, data = min(stop + shared, end), stream.take(min(shared, end - stream.offset))
        if len(data) < shared:
            return
        while left := max(0, stop - stream.offset):
            count = min(len(stream.peek(min(_STEP_BYTES, left))) // stride, _STEP_RECORDS)
            offset, size = stream.offset - shared, min(max(count, 1) * stride, left)
            data = data[len(data) - shared :] + stream.take(size)
            if len(data) < shared + size:  # Only bare values may end anywhere.
                if header is None:
                    yield from self.cut(source, header, offset, data)
                return
            yield from self.cut(source, header, offset, data)


def two_ranges(source: Source, start: int, middle: int, stop: int = _ENDLESS) -> Iterator[memoryview]:
    """Up to `middle`, and then with another request, made only if need be, up to `stop`."""
    for first, last in (start, middle), (max(start, middle), stop):
        if first < min(last, _ENDLESS if source.size is None else source.size):
            yield from source.pieces(first, None if last >= _ENDLESS else last)


def _by_row(header: ArrayHeader, data: bytes) -> Iterator[memoryview]:
    if data and len(data) == header.end - header.start:
        values = np.frombuffer(data, f"V{header.dtype.itemsize}")
        yield memoryview(values.reshape(header.shape, order="F").tobytes())


@dataclass(frozen=True, kw_only=True)
class Npy(ArrayFormat):
    """`array[i]` for each `i`, with memory of its own and in this machine's byte order.

    Args:
        max_record_bytes: The largest row, and the largest array in Fortran order, which is held whole.
        max_header_bytes: The largest header.
    """

    max_record_bytes: int = 1 << 30
    max_header_bytes: int = 64 << 10

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_header_bytes")

    def describe(self) -> str:
        return "npy"

    def _stride(self, source: Source, header: ArrayHeader | None) -> int:
        if header is None:
            problem = (
                "this is not a .npy file, or it is cut short. For bare values, use Tokens(dtype, length)."
            )
            raise damage(source, 0, problem)
        stride = math.prod(header.shape[1:]) * header.dtype.itemsize
        if not header.shape or (header.shape[0] and not stride):
            raise damage(source, 0, f"an array of the shape {header.shape} has no rows with data.")
        return max(stride, 1)

    def cut(self, source: Source, header: ArrayHeader | None, offset: int, data: bytes) -> Parsed:
        stride = self._stride(source, header)
        assert header
        dtype = header.dtype.newbyteorder("=")
        table = np.frombuffer(data, header.dtype).astype(dtype, copy=False).reshape(-1, *header.shape[1:])
        broken: list[int] = []
        if dtype.kind == "U":  # Python cannot make strings of these.
            points = table.view(np.uint32).reshape(len(table), -1)
            broken = (points.max(axis=1) > sys.maxunicode).nonzero()[0].tolist()
        are_views = table.ndim > 1 or dtype.kind == "V"  # One in a shuffle would keep all the others' memory.
        for first, stop in zip([0, *(row + 1 for row in broken)], [*broken, len(table)], strict=True):
            if rows := [row.copy() for row in table[first:stop]] if are_views else list(table[first:stop]):
                borders = range(offset + first * stride, offset + stop * stride + 1, stride)
                yield RecordChunk(rows, borders[1:], [borders])
            if stop < len(table):
                yield damage(source, offset + stop * stride, "the row is corrupt: its text is not Unicode.")

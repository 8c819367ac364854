"""Mosaic's MDS shards: a count, the samples' offsets, the columns as JSON, and the samples.

A cursor is an offset. The offsets of small samples outweigh a block, so a range reads only pages of them.
"""

import json
import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from asyncdata.errors import FormatError, brief
from asyncdata.formats.allowance import hold
from asyncdata.formats.base import (
    Format,
    Parsed,
    RecordChunk,
    Source,
    check_limits,
    damage,
    learn,
    read_header,
    unreadable,
)
from asyncdata.formats.compression import MAGIC_BYTES, hidden_compression
from asyncdata.formats.mds_values import Decoder, find_decoder
from asyncdata.formats.megatron import PAGE, Offsets, PagedColumn
from asyncdata.formats.npy import two_ranges
from asyncdata.formats.streams import ByteStream

_HEAD = 4096
_MOST_SETTINGS_BYTES = 4 << 20
_MOST_SAMPLES = 1 << 26
_STEP_BYTES = 1 << 20
_BAD_VALUE = (ValueError, IndexError, ArithmeticError, RecursionError, struct.error)


class Columns:
    """Turns a shard's samples into dicts. `settings` are those of its header, or its entry in the index."""

    def __init__(self, source: Source, settings: Any) -> None:
        match settings:
            case {"column_names": [*names], "column_encodings": [*encodings], "column_sizes": [*sizes]} if (
                0 < len(names) == len(encodings) == len(sizes)
                and all(isinstance(each, str) for each in names + encodings)
                and len(set(names)) == len(names)
            ):
                self._columns = [_column(source, *each) for each in zip(names, encodings, sizes, strict=True)]
            case _:
                raise damage(source, 0, "the settings of an MDS shard's columns are corrupt.")
        self._sizes = struct.Struct(f"<{sizes.count(None)}I")
        self._least = self._sizes.size + sum(size or 0 for _, _, size in self._columns)

    def cut(self, source: Source, borders: list[int], data: bytes | memoryview, first: int | None) -> Parsed:
        """The samples between some borders. `first` is the number of the first, if that is known."""
        view, base, begun = memoryview(data), borders[0], 0
        columns, least, head, unpack = self._columns, self._least, self._sizes.size, self._sizes.unpack_from
        items: list[Any] = []
        for place, (start, stop) in enumerate(pairwise(borders)):
            at, name = start - base, None
            try:
                if stop - start < least or least + sum(sizes := unpack(view, at)) != stop - start:
                    raise ValueError(f"the sizes of its columns do not add up to its {stop - start:,} bytes")
                sample, variable, at = {}, iter(sizes), at + head
                for name, decode, size in columns:
                    end = at + (size or next(variable))
                    sample[name], at = decode(view[at:end]), end
                items.append(sample)
            except _BAD_VALUE as error:
                if items:
                    yield RecordChunk(items, borders[begun + 1 : place + 1], borders[begun:place])
                items, begun = [], place + 1
                which = "the sample" if first is None else f"sample {first + place}"
                where = "" if name is None else f" in the column {brief(name)}"
                yield damage(source, start, f"{which} cannot be read{where}: {str(error)[:200].rstrip('.')}.")
        if items:
            yield RecordChunk(items, borders[begun + 1 :], borders[begun:-1])


def _column(source: Source, name: str, encoding: str, size: Any) -> tuple[str, Decoder, int | None]:
    what = f"the column {brief(name)} has the encoding {brief(encoding)}"
    if encoding == "pkl":
        problem = "A pickle can run any code, so it is never read. Write that column as json or ndarray."
        raise unreadable(source, f"{what}. {problem}")
    if (found := find_decoder(name, encoding)) is None:
        raise unreadable(source, f"{what}, which is unknown.")
    if size != found[1] or size == 0:
        raise damage(source, 0, f"{what}, whose values cannot have the size {brief(size)}.")
    return name, *found


def _header_size(source: Source, head: bytes) -> int:
    if len(head) < 8:
        raise damage(source, len(head), "the shard is cut short before its first sample.")
    count, first = struct.unpack_from("<II", head)
    if not 0 < first - 8 - 4 * count <= _MOST_SETTINGS_BYTES:
        problem = "this is not an MDS shard, or its head is corrupt."
        raise damage(source, 0, hidden_compression(head, "mds") or problem)
    if count > _MOST_SAMPLES:
        raise unreadable(source, f"the shard has {count:,} samples, and the limit is {_MOST_SAMPLES:,}.")
    return int(first)


class Header:
    """All that precedes the samples. What `head` lacks of it is fetched when it is needed."""

    def __init__(self, source: Source, head: bytes) -> None:
        self._head, self.size = head, _header_size(source, head)
        self.count = int.from_bytes(head[:4], "little")
        self.settings = self._read(source, at := 8 + 4 * self.count, self.size)
        try:
            settings = json.loads(self.settings)
        except (ValueError, RecursionError):
            raise damage(source, at, "this is not an MDS shard, or its settings are corrupt.") from None
        self.columns = Columns(source, settings)

    def offsets(self, source: Source, first: int, last: int) -> Offsets:
        """Where the samples from `first` to `last` begin. The one after all others begins at the end."""
        offsets = np.frombuffer(self._read(source, 4 + 4 * first, 8 + 4 * last), "<u4")
        if len(wrong := ((offsets[1:] <= offsets[:-1]) | (offsets[:-1] < self.size)).nonzero()[0]):
            number = first + int(wrong[0])
            problem = f"the shard is corrupt: the offsets of sample {number} are out of order."
            raise damage(source, 4 + 4 * number, problem)
        return offsets

    def within(self, source: Source, start: int, stop: int) -> tuple[int, Offsets]:
        """The number of the first sample that begins in a range, and the borders of all that do."""

        def load(number: int) -> Offsets:
            edges = number * PAGE, min((number + 1) * PAGE, self.count)
            return learn(source, f"page {number}", lambda: self.offsets(source, *edges), lambda p: p.nbytes)

        size = source.size or 0
        column = PagedColumn(self.count + 1, size, load)
        first = min(column.search(start), self.count) if start > self.size else 0
        last = min(column.search(stop), self.count) if stop < size else self.count
        if last < first:
            raise damage(source, start, f"the shard is corrupt: sample {first} lies before sample {last}.")
        if last // PAGE - first // PAGE > 1:
            return first, self.offsets(source, first, last)
        return first, column.at(np.arange(first, last + 1))

    def _read(self, source: Source, start: int, stop: int) -> bytes:
        data = self._head[start:stop]
        if start + len(data) < min(stop, source.size or 0):
            data += b"".join(source.pieces(start + len(data), stop))
        if len(data) < stop - start:
            raise damage(source, source.size or len(self._head), "the shard is cut short before sample 0.")
        return data


@dataclass(frozen=True, kw_only=True)
class Mds(Format):
    """A dict for each sample of a shard of Mosaic Streaming's. A pickled column is refused.

    Args:
        max_record_bytes: The largest sample.
    """

    max_record_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes")

    def describe(self) -> str:
        return "mds"

    @property
    def splittable(self) -> bool:
        return True

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        return (cursor or start, stop) if (cursor or start) < stop else None

    def homes(self, source: Source) -> Callable[[int, int], int]:
        return lambda cursor, place: place

    def header(self, source: Source, head: bytes | None = None) -> Header:
        def read() -> Header:
            return Header(source, b"".join(source.pieces(0, _HEAD)) if head is None else head)

        return learn(source, "header", read, lambda header: _HEAD + 8 * len(header.settings))

    def whole(self, source: Source) -> Iterator[Any]:
        """The pieces of a shard that is read from end to end."""
        return source.pieces()

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        begin = 0 if source.size is None else cursor
        with closing(ByteStream(source.pieces(begin) if begin else self.whole(source), begin)) as stream:
            head = None
            if not begin:
                head = stream.take(_header_size(source, bytes(stream.peek(MAGIC_BYTES, MAGIC_BYTES))))
            header = self.header(source, head)
            borders = header.offsets(source, 0, header.count)
            hold(source.url, 2 * borders.nbytes, "its samples' offsets")
            yield from self._read(source, header, stream, 0, borders, cursor)
            if stream.peek(1):
                raise wrong_end(source, borders, stream.offset + 1)

    def between(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        if (header := read_header(start, lambda: self.header(source))) is None:
            return
        size, begin = source.size or 0, cursor or start
        if start >= (stop := min(stop, size)):
            return
        first, borders = header.within(source, start, stop)
        if len(borders) > 1 and (borders[0] <= size or not first):  # Else an earlier range meets the cut.
            with closing(ByteStream(two_ranges(source, begin, stop, int(borders[-1])), begin)) as stream:
                yield from self._read(source, header, stream, first, borders, cursor or 0)
        if stop == size and borders[-1] < size:
            raise wrong_end(source, borders, size)

    def _read(
        self, source: Source, header: Header, stream: ByteStream, first: int, borders: Offsets, cursor: int
    ) -> Parsed:
        """As many samples at a time as are at hand, and at least one."""
        done = _count_below(borders, cursor)
        while done < len(borders) - 1:
            stream.skip_to(start := int(borders[done]))
            reach = start + len(stream.peek(min(_STEP_BYTES, self.max_record_bytes)))
            some = borders[done : max(done + 2, _count_below(borders, reach + 1))].tolist()
            if error := self.too_large(source, first + done, start, some[1]):
                data, is_whole = memoryview(b""), stream.skip_to(some[1])
            else:
                data = stream.peek(some[-1] - start, at_least=some[-1] - start)
                is_whole = stream.skip_to(some[-1])
            if not is_whole:
                raise wrong_end(source, borders, stream.offset, first)
            yield from [error] if error else header.columns.cut(source, some, data, first + done)
            done += len(some) - 1

    def too_large(self, source: Source, number: int, start: int, stop: int) -> FormatError | None:
        if stop - start <= self.max_record_bytes:
            return None
        limit = f"asyncdata.formats.Mds(max_record_bytes={self.max_record_bytes})"
        return damage(source, start, f"sample {number} has {stop - start:,} bytes, which is over {limit}.")


def _count_below(borders: Offsets, offset: int) -> int:
    """With a key of another type, NumPy would convert all of the borders for each search."""
    return len(borders) if offset >> 32 else int(borders.searchsorted(borders.dtype.type(offset)))


def wrong_end(source: Source, borders: Offsets, size: int, first: int = 0) -> FormatError:
    """For a shard that does not end where its last sample does."""
    if size > (end := int(borders[-1])):
        return damage(source, end, "the shard's last sample is followed by something else.")
    number = first + max(0, _count_below(borders, size + 1) - 1)
    return damage(source, size, f"the shard is cut short within sample {number}.")

"""How many rows of a Parquet row group can be decoded at once, judged by its pages.

Sizes in the footer are those of encoded data, in which a few bytes may stand for a long dictionary entry many
times over, or for a list of billions. The page headers give a bound. Where that is too wide to be of use,
the indices, the dictionary, the shared prefixes or the lists' lengths are looked into.
"""

import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from asyncdata.formats.allowance import decoder_bytes
from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.thrift import STRUCT, ThriftReader

_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 4096
_SMALL_BATCH = 1 << 20
"""Each open file holds several batches, and memory that is touched for the first time is slow."""
_ARRAY_BYTES, _ARRAY_ROWS = 16 << 20, 1 << 17
"""Rows that stay in arrays cost so little that the time for each batch would outweigh them."""
_SLOW_RATIO = 32
"""Batches that are so many times smaller than usual cost more time than a closer look."""

# The numbers of a page header's fields, of the kinds of page, and of the fields in their details.
_KIND, _SIZE, _STORED = 1, 2, 3
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_VALUES, _ENCODING, _V2_ENCODING, _LEVELS_ENCODING, _V2_LEVELS_SIZE = 1, 2, 4, 4, 6
_DEFINITIONS_ENCODING, _V2_DEFINITIONS_SIZE = 3, 5

_RLE, _LENGTHS_FIRST, _PREFIXED, _INDICES = 3, 6, 7, (2, 8)  # encodings
_CODECS = {1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4_raw", 6: "zstd", 7: "lz4_raw"}
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT96": 16}
_LEVEL_BYTES = 4
_LENGTH = struct.Struct("<I")
_PACKED_STEP = 256
_MOST_INDICES = 1 << 16


class OverLimit(Exception):
    """What is too large, and its size."""


class _Page(NamedTuple):
    kind: int
    size: int
    data: memoryview
    details: dict[int, int]


class ColumnChunk:
    """The pages of one leaf column in one row group, and bounds on what they decode to."""

    def __init__(self, leaf: Any, data: memoryview, codec: int, values: int, rows: int) -> None:
        self.name: str = leaf.path
        self._codec, self._depth = codec, leaf.max_repetition_level
        self._optional = bool(leaf.max_definition_level)
        self._width = _LEVEL_BYTES + max(leaf.length or 0, _WIDTHS.get(leaf.physical_type, 8))
        self._pages = list(_pages(data, values))
        self._values = sum(page.details[_VALUES] for page in self._pages if page.kind != _DICTIONARY)
        if self._values < rows or (self._values > rows and not self._depth):
            raise ValueError(f"column {self.name!r} has {self._values} values for {rows} rows")
        self._longest_row = self._values - rows + 1
        self.largest_page = max(page.size for page in self._pages)

        # Strings: the bytes that are written out, and the values that refer to a dictionary or a prefix.
        self._written = self._longest_written = self._referring = self._longest_entry = 0
        self._dictionary: _Page | None = None
        self._prefixed: list[_Page] = []
        self._indexed: list[_Page] = []
        self._all_referred = sys.maxsize
        self.usual = self._values * self._width
        """About what all of it decodes to. States with `batch_rows` depend on how it is worked out."""
        for page in self._pages if leaf.physical_type == "BYTE_ARRAY" else ():
            self._count_strings(page)

    def _count_strings(self, page: _Page) -> None:
        count, encoding = (
            page.details[_VALUES],
            page.details[_V2_ENCODING if page.kind == _DATA_V2 else _ENCODING],
        )
        if page.kind == _DICTIONARY:
            self._dictionary, self._longest_entry = page, page.size
        elif encoding in _INDICES and (entries := self._dictionary):
            self._referring += count
            self._indexed.append(page)
            self.usual += count * entries.size // max(1, entries.details[_VALUES])
        else:
            self._written += page.size * (count if encoding == _PREFIXED else 1)
            self._prefixed += [page] if encoding == _PREFIXED else []
            self._longest_written = max(self._longest_written, page.size)
            self.usual += page.size
            if encoding in (_LENGTHS_FIRST, _PREFIXED):  # All of a page's lengths are decoded at once.
                self.largest_page = max(self.largest_page, page.size + 8 * count)

    def most(self, rows: int) -> int:
        """The most that so many consecutive rows can decode to."""
        values = min(self._values, rows * self._longest_row)
        referred = min(min(values, self._referring) * self._longest_entry, self._all_referred)
        return values * self._width + referred + min(self._written, values * self._longest_written)

    def count_uses(self) -> None:
        """Narrow the bound for a dictionary of mostly distinct values, without decompressing it.

        Writers begin a column of texts with one, which is then much of its bytes.
        """
        entries = self._dictionary
        if not entries or self._referring > min(2 * entries.details[_VALUES], _MOST_INDICES):
            return
        with suppress(LookupError, ValueError, struct.error):  # pyarrow will report any damage.
            uses = 0
            for page in self._indexed:
                if (data := self._after_levels(page)) is None:
                    return
                uses += _most_uses(data, page.details[_VALUES])
            self._all_referred = uses * entries.size

    def look_closer(self, allowed: int) -> None:
        """Narrow the bounds. They stay as they are for a page that only pyarrow can decompress."""
        if self._dictionary and (data := self._content(self._dictionary)) is not None:
            at = longest = 0
            for _ in range(self._dictionary.details[_VALUES]):
                (length,) = _LENGTH.unpack_from(data, at)
                at, longest = at + 4 + length, max(longest, length)
            self._longest_entry = min(self._longest_entry, longest)
        for page in self._prefixed:
            if (data := self._after_levels(page)) is not None:
                count = page.details[_VALUES]
                self._written += page.size + _sum_of_deltas(data, count) - page.size * count
        if self._depth and self.most(_BATCH_ROWS) > allowed // _SLOW_RATIO:
            self._longest_row = min(self._longest_row, self._longest_list(allowed // self._width))

    def _longest_list(self, enough: int) -> int:
        """At least the most values in one row. A repetition level of 0 begins a row."""
        longest = current = 0
        for page in self._pages:
            if page.kind == _DICTIONARY:
                continue
            for count, begins, only_begins in self._levels(page):
                current += 0 if only_begins else count
                longest = max(longest, current + 1)
                current = 0 if only_begins else count if begins else current
                if longest > enough:
                    return longest
        return longest

    def _levels(self, page: _Page) -> Iterator[tuple[int, bool, bool]]:
        """Stretches of repetition levels: how many there are, and whether any and all of them are 0."""
        left, width = page.details[_VALUES], self._depth.bit_length()
        if page.kind == _DATA_V2:
            data = page.data[: page.details[_V2_LEVELS_SIZE]]
        elif page.details[_LEVELS_ENCODING] == _RLE and (content := self._content(page)) is not None:
            data = content[4 : 4 + _LENGTH.unpack_from(content)[0]]
        else:
            yield left, False, False
            return
        reader = ThriftReader(data)  # Runs begin with the same kind of number.
        lowest = sum(1 << place * width for place in range(_PACKED_STEP))  # the lowest bit of each level
        while left > 0:
            count, packed = divmod(reader.number(), 2)
            if not packed:
                zero = not data[reader.at]
                reader.at += (width + 7) // 8
                if count:
                    yield min(count, left), zero, zero
                left -= count
                continue
            stop = reader.at + count * width
            for at in range(reader.at, min(stop, len(data)), _PACKED_STEP * width // 8):
                part = data[at : min(stop, at + _PACKED_STEP * width // 8)]
                if (some := min(left, len(part) * 8 // width)) <= 0:
                    break
                bits, nonzero = int.from_bytes(part, "little"), 0
                for shift in range(width):
                    nonzero |= bits >> shift
                yield some, bool(~nonzero & lowest & (1 << some * width) - 1), False
                left -= some
            reader.at = stop

    def _after_levels(self, page: _Page) -> memoryview | None:
        if page.kind == _DATA_V2:
            levels = page.details[_V2_LEVELS_SIZE] + page.details[_V2_DEFINITIONS_SIZE]
            rest = page._replace(size=page.size - levels, data=page.data[levels:])
            return self._content(rest) or (rest.data if rest.size == len(rest.data) else None)
        data = self._content(page)
        for present, encoding in (self._depth, _LEVELS_ENCODING), (self._optional, _DEFINITIONS_ENCODING):
            if present and data is not None:
                data = data[4 + _LENGTH.unpack_from(data)[0] :] if page.details[encoding] == _RLE else None
        return data

    def _content(self, page: _Page) -> memoryview | None:
        if not self._codec:
            return page.data
        try:
            return memoryview(pyarrow().decompress(page.data, page.size, _CODECS[self._codec])).cast("B")
        except (KeyError, OSError):  # Hadoop's own framing of LZ4, or damage that pyarrow will report
            return None


def _most_uses(data: memoryview, left: int) -> int:
    """At least how often the commonest occurs, among up to `left` dictionary indices."""
    width, reader, packed, repeated = data[0], ThriftReader(data), bytearray(), 0
    reader.at = 1
    while left > 0 and reader.at < len(data):
        count, is_packed = divmod(reader.number(), 2)
        if not (count and 0 < width <= 32):
            raise ValueError("the indices are not in the usual runs")
        if is_packed:  # in groups of eight
            count = min(count, (left + 7) // 8)
            packed += data[reader.at : reader.at + count * width]
            reader.at, left = reader.at + count * width, left - 8 * count
        else:
            repeated += min(count, left)
            reader.at, left = reader.at + (width + 7) // 8, left - count
    if not packed:
        return repeated
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    indices = np.einsum("ij,j", bits[: len(bits) // width * width].reshape(-1, width), 1 << np.arange(width))
    return repeated + int(np.unique(indices, return_counts=True)[1].max(initial=0))


def _sum_of_deltas(data: memoryview, most: int) -> int:
    """The sum of up to `most` lengths in the encoding DELTA_BINARY_PACKED, as prefixes have."""
    reader = ThriftReader(data)
    block, parts, count = reader.number(), reader.number(), reader.number()
    if not 0 < parts <= block or count > most:
        raise ValueError("a page's lengths have an impossible header")
    total = length = reader.signed()
    left = count - 1
    while left > 0:
        least = reader.signed()
        widths, reader.at = data[reader.at : reader.at + parts], reader.at + parts
        for width in widths:
            if (some := min(left, block // parts)) <= 0:
                break
            start, reader.at = reader.at, reader.at + block // parts * width // 8
            bits, mask = int.from_bytes(data[start : reader.at], "little"), (1 << width) - 1
            for place in range(some):
                length = (length + least + (bits >> place * width & mask)) & 0xFFFFFFFF
                total += length
            left -= some
    return max(0, total)


def _pages(data: memoryview, values: int) -> Iterator[_Page]:
    reader = ThriftReader(data)
    while values > 0:
        header = reader.value(STRUCT, 0)
        kind, size, stored = header[_KIND], header[_SIZE], header[_STORED]
        start, reader.at = reader.at, reader.at + stored
        if size < 0 or not start <= reader.at <= len(data):
            raise ValueError("a page lies outside its column")
        if kind in _DETAILS:
            count = (details := header[_DETAILS[kind]])[_VALUES]
            if count < 0 or (kind == _DICTIONARY and count > 8 * max(size, stored)):
                raise ValueError(f"a page of {size} bytes claims {count} values")
            values -= 0 if kind == _DICTIONARY else count
            yield _Page(kind, size, data[start : reader.at], details)


def rows_at_once(chunks: list[ColumnChunk], rows: int, allowed: int, as_arrays: bool = False) -> int:
    """The rows of a batch that is usually a few MiB and never over `allowed`, or else `OverLimit`."""
    if (size := sum(chunk.largest_page for chunk in chunks)) > allowed:
        raise OverLimit(f"a page of column {max(chunks, key=lambda chunk: chunk.largest_page).name!r}", size)

    def fits(step: int) -> bool:
        # A batch grows by doubling, and the one before it may still be held.
        return sum(chunk.most(step) for chunk in chunks) <= allowed // 2

    decoded = sum(chunk.usual for chunk in chunks)
    most, size_at_once = (_ARRAY_ROWS, _ARRAY_BYTES) if as_arrays else (_BATCH_ROWS, _BATCH_BYTES)
    step = max(1, min(most, rows * size_at_once // max(1, decoded)))
    is_slow, room = not fits(max(1, step // _SLOW_RATIO)), decoder_bytes(sys.maxsize)
    # Without a bound on `room`, a `Skip` may go on after damage, and the step decides which rows it loses.
    if room < sys.maxsize:
        room = room if as_arrays else min(room, _SMALL_BATCH)
        for chunk in () if fits(step) else chunks:
            chunk.count_uses()
    if is_slow and not fits(step):
        for chunk in chunks:
            chunk.look_closer(allowed)
    if (size := sum(chunk.most(1) for chunk in chunks)) > allowed:
        raise OverLimit(
            f"a row, with its column {max(chunks, key=lambda chunk: chunk.most(1)).name!r},", size
        )
    while step > 1 and not fits(step):
        step //= 2
    return max(1, min(step, rows * room // max(1, decoded)))

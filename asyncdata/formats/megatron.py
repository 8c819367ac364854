"""Megatron's pairs of files: bare tokens in a `.bin`, and their type and documents in an `.idx`.

An index may have gigabytes, and every lane and block needs a little of it. So it is read by pages.
"""

import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Parsed, Source, damage, learn, read_header, unreadable
from asyncdata.formats.npy import two_ranges
from asyncdata.formats.placeholders import HEAD_BYTES, refuse_pointer
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.tokens import MEGATRON_MAGIC, Tokens, id_records

_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
PAGE = 8192
_GUESSES = 4
"""Entries rise about evenly, so a search guesses so often before it halves."""
_STEP_BYTES = 1 << 20

Offsets = NDArray[np.int64]


class _IndexHeader(NamedTuple):
    dtype: np.dtype[Any]
    sequences: int
    bounds: int
    """One more than the documents."""
    end: int
    """The size of the `.bin`."""


def _values(index: Source, dtype: str, start: int, count: int) -> Offsets:
    stop = start + count * np.dtype(dtype).itemsize
    if len(data := b"".join(index.pieces(start, stop)) if count else b"") < stop - start:
        raise damage(index, start + len(data), "Megatron's index is cut short.")
    return np.frombuffer(data, dtype).astype(np.int64)


def _read_header(index: Source) -> _IndexHeader | None:
    """None for an index of some other kind."""
    head = b"".join(index.pieces(0, HEAD_BYTES))
    if not head.startswith(MEGATRON_MAGIC):
        refuse_pointer(index.url, head)
        return None
    if len(head) < _HEADER.size:
        raise damage(index, len(head), "Megatron's index is cut short.")
    _, version, code, sequences, bounds = _HEADER.unpack_from(head)
    if version != 1:
        raise unreadable(index, f"version {version} of Megatron's index is unknown.")
    if code not in _TYPES:
        raise unreadable(index, f"Megatron's type {code} is not one of token ids.")
    size = _HEADER.size + 12 * sequences + 8 * bounds
    if index.size not in (None, size, size + sequences):  # Multimodal data has a byte for each sequence.
        problem = f"Megatron's index is cut short or corrupt: its header calls for {size:,} bytes."
        raise damage(index, min(size, index.size or 0), problem)
    dtype, end = np.dtype(_TYPES[code]), 0
    if sequences:
        [length] = _values(index, "<i4", _HEADER.size + 4 * (sequences - 1), 1).tolist()
        [start] = _values(index, "<i8", _HEADER.size + 12 * sequences - 8, 1).tolist()
        end = start + length * dtype.itemsize
    return _IndexHeader(dtype, sequences, bounds, end)


class PagedColumn:
    """Numbers that never fall, from 0 to `last`. A page also has the next one's first, as `load` gives it."""

    def __init__(self, size: int, last: int, load: Callable[[int], Offsets]) -> None:
        self.pages, self._last = max(1, -(-(size - 1) // PAGE)), last
        self.page = lru_cache(4)(load)

    def at(self, places: Offsets) -> Offsets:
        """Those at rising places."""
        pages = np.minimum(places // PAGE, self.pages - 1)
        found = [self.page(n)[places[pages == n] - n * PAGE] for n in np.unique(pages).tolist()]
        return np.concatenate(found)

    def search(self, value: int) -> int:
        """A place of the least entry that is not below a value up to `last`."""
        low, high, below, above = 0, self.pages - 1, 0, self._last
        for tries in count():
            guess = low + (high - low + 1) * (value - below) // (above - below + 1)
            number = min(max(guess, low), high) if tries < _GUESSES else (low + high) // 2
            page = self.page(number)
            if low == high or page[0] <= value <= page[-1]:
                break
            if value < page[0]:
                high, above = max(low, number - 1), int(page[0])
            else:
                low, below = min(high, number + 1), int(page[-1])
        return number * PAGE + int(page.searchsorted(value))


class _Documents:
    """Where the documents of a `.bin` lie. Each page is checked as it is read."""

    def __init__(self, source: Source, index: Source, header: _IndexHeader) -> None:
        self._index, self._header = index, header

        def shared(name: str, load: Callable[[int], Offsets]) -> Callable[[int], Offsets]:
            return lambda n: learn(source, f"{name} {n}", lambda: load(n), lambda page: page.nbytes)

        self._starts = PagedColumn(header.sequences + 1, header.end, shared("starts", self._load_starts))
        self._bounds = PagedColumn(header.bounds, header.sequences, shared("bounds", self._load_bounds))

    def _load_starts(self, number: int) -> Offsets:
        """The sequences' offsets, and after those the end."""
        header, first = self._header, number * PAGE
        at, left = _HEADER.size + 4 * header.sequences + 8 * first, header.sequences - first
        lengths = _values(self._index, "<i4", _HEADER.size + 4 * first, min(PAGE, left))
        page = np.append(_values(self._index, "<i8", at, min(PAGE + 1, left)), header.end)[: PAGE + 1]
        if (
            (lengths < 0).any()
            or (np.diff(page) != lengths * header.dtype.itemsize).any()
            or not 0 <= page[0] <= page[-1] <= header.end
            or (page[0] and not number)
        ):
            raise damage(self._index, at, "Megatron's index is corrupt: its offsets and lengths disagree.")
        return page

    def _load_bounds(self, number: int) -> Offsets:
        """The numbers of the sequences that begin documents, and after those the count of all."""
        header, first = self._header, number * PAGE
        at = _HEADER.size + 12 * header.sequences + 8 * first
        page = _values(self._index, "<i8", at, min(PAGE + 1, header.bounds - first))
        if (
            not len(page)
            or (np.diff(page, prepend=0, append=header.sequences) < 0).any()
            or (page[0] and not number)
            or (first + len(page) == header.bounds and page[-1] != header.sequences)
        ):
            problem = "the documents of Megatron's index do not cover its sequences. Windows need none"
            raise damage(self._index, at, f"{problem}: pass Tokens(length=...).")
        return page

    def _first(self, offset: int) -> int:
        return self._bounds.search(self._starts.search(min(offset, self._header.end)))

    def next_border(self, offset: int) -> int:
        """The first at or after an offset, or else the end."""
        return int(self._starts.at(self._bounds.at(np.array([self._first(offset)])))[0])

    def borders(self, start: int, stop: int) -> Iterator[Offsets]:
        """From one border to another, in runs that share their ends. Empty documents leave no trace."""
        for number in range(self._first(start) // PAGE, self._bounds.pages):
            found = np.unique(self._starts.at(self._bounds.page(number)))
            if len(some := found[(found >= start) & (found <= stop)]) > 1:
                yield some
            if found[-1] >= stop:
                return


@dataclass(frozen=True)
class Megatron(Format):
    """`Tokens`, for a `.bin` file that has an `.idx` beside it. A cursor is an offset in the former."""

    tokens: Tokens
    index: Source

    def describe(self) -> str:
        return self.tokens.describe()

    @property
    def splittable(self) -> bool:
        return True

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        return self.tokens.first_range(start, stop, cursor)

    def homes(self, source: Source) -> Callable[[int, int], int]:
        return self.typed(source).homes(source) if self.tokens.length else lambda cursor, place: place

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        return self.between(source, 0, sys.maxsize, cursor)

    def between(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        if (tokens := read_header(start, lambda: self.typed(source))) is None:
            return
        if tokens.length:
            yield from tokens.between(source, start, stop, cursor)
            return
        documents, begin = self.documents(source), cursor or start
        if (first := documents.next_border(begin)) >= (last := documents.next_border(stop)):
            return
        with closing(ByteStream(two_ranges(source, begin, stop, last), begin)) as stream:
            stream.skip_to(first)
            for borders in documents.borders(first, last):
                yield from self._read(source, tokens.dtype, stream, borders)

    def typed(self, source: Source) -> Tokens:
        """`tokens`, with the type that the index tells."""
        header = self._header(source)
        return replace(self.tokens, dtype=header.dtype) if header else self.tokens

    def documents(self, source: Source) -> _Documents:
        if (header := self._header(source)) is None:
            problem = "this is not Megatron's index, so no documents are known."
            raise unreadable(self.index, f"{problem} For windows of ids, pass Tokens(dtype, length).")
        return _Documents(source, self.index, header)

    def _header(self, source: Source) -> _IndexHeader | None:
        if header := learn(source, "index", lambda: _read_header(self.index), lambda _: 0):
            self.tokens.check_type(source, header.dtype, "its .idx file")
            if source.size is not None and source.size != header.end:
                problem = f"the file is cut short, or its .idx is another's: that has {header.end:,} bytes."
                raise damage(source, min(source.size, header.end), problem)
        return header

    def _read(self, source: Source, dtype: np.dtype[Any], stream: ByteStream, borders: Offsets) -> Parsed:
        """As many documents at a time as are at hand, and at least one."""
        while len(borders) > 1:
            reach = stream.offset + len(stream.peek(_STEP_BYTES))
            reach = min(reach, stream.offset + self.tokens.max_record_bytes)
            some = borders[: max(2, int(borders.searchsorted(reach, "right")))].tolist()
            borders = borders[len(some) - 1 :]
            if error := self.too_large(source, some[0], some[1]):
                yield error
                stream.skip_to(some[1])
            elif len(data := stream.take(some[-1] - some[0])) < some[-1] - some[0]:
                raise damage(source, stream.offset, "the file is cut short: its .idx counts more tokens.")
            else:
                yield from cut_documents(source, dtype, some, data)

    def too_large(self, source: Source, start: int, stop: int) -> FormatError | None:
        limit = self.tokens.max_record_bytes
        problem = f"a document of {stop - start} bytes is over Tokens(max_record_bytes={limit})."
        return damage(source, start, problem) if stop - start > limit else None


def cut_documents(
    source: Source, dtype: np.dtype[Any], borders: list[int], data: bytes | memoryview
) -> Parsed:
    ids, edges = np.frombuffer(data, dtype), [(at - borders[0]) // dtype.itemsize for at in borders]
    return id_records(source, [ids[start:stop] for start, stop in pairwise(edges)], borders)

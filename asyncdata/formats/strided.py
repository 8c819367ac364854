"""Arrays whose records all have one size, so that a file can be entered anywhere."""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Records, Source, damage
from asyncdata.formats.feed import Feed
from asyncdata.formats.npy_header import Header, read_header

_HEAD = 4096
_STEP_BYTES, _STEP_RECORDS = 1 << 20, 4096
_ENDLESS = sys.maxsize


class Layout(NamedTuple):
    header: Header | None
    """None for a file of bare values."""
    stride: int
    unit: int
    """The bytes of one value."""


class Strided(Format):
    """A cursor is the offset where a record ends."""

    max_header_bytes: int
    max_record_bytes: int

    @abstractmethod
    def _layout(self, source: Source, header: Header | None) -> Layout:
        """How to cut this file up, or a `FormatError`."""

    @abstractmethod
    def _cut(
        self, source: Source, layout: Layout, offset: int, data: bytes
    ) -> Iterator[Records | FormatError]:
        """The records in some whole strides, or in what the array has after the last of those."""

    @property
    def splittable(self) -> bool:
        return True

    def first_range(self, start: int, stop: int, cursor: int | None = None) -> tuple[int, int] | None:
        return (begin, stop) if (begin := cursor or start) < stop else None

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        return self.between(source, 0, _ENDLESS, cursor)

    def between(
        self, source: Source, start: int, stop: int, cursor: int | None = None
    ) -> Iterator[Records | FormatError]:
        """The range that begins the file reports a bad header, and the one that ends it a bad length."""
        begin = cursor or start
        is_last = stop >= (_ENDLESS if source.size is None else source.size)
        with ExitStack() as stack:
            whole = begin == 0 and is_last
            feed = stack.enter_context(closing(Feed(_joined(source, 0, _ENDLESS if whole else _HEAD))))
            try:
                layout = self._open(source, feed)
            except FormatError:
                if start:
                    return
                raise
            header, stride = layout.header, layout.stride
            origin, end = (header.start, header.end) if header else (0, _ENDLESS)
            first = max(begin, origin) + (origin - max(begin, origin)) % stride
            stop_of_last = min(stop + (origin - stop) % stride, end)
            if header and header.by_column:
                rows = Feed(_by_row(header, feed.take(end - origin)), origin)
            else:
                if not whole:
                    feed.close()
                    pieces = _joined(source, begin, stop, stop_of_last)
                    feed = stack.enter_context(closing(Feed(pieces, begin)))
                rows = feed
            if first < stop_of_last and rows.skip_to(first):
                yield from self._strides(source, layout, rows, stop_of_last)
            if is_last:
                if source.size is None:
                    feed.skip_to(end + 1)
                _check_size(source, layout, feed.offset if source.size is None else source.size)

    def _open(self, source: Source, feed: Feed) -> Layout:
        name = type(self).__name__
        layout = self._layout(source, header := read_header(source, feed, name, self.max_header_bytes))
        limit = f"{name}(max_record_bytes={self.max_record_bytes})"
        if layout.stride > self.max_record_bytes:
            raise damage(source, 0, f"a record of {layout.stride} bytes is over {limit}.")
        if header and header.by_column and header.end - header.start > self.max_record_bytes:
            problem = f"an array in Fortran order must be held whole, and this is over {limit}."
            raise damage(source, 0, f"{problem} Save np.ascontiguousarray(array) instead.")
        return layout

    def _strides(
        self, source: Source, layout: Layout, feed: Feed, stop: int
    ) -> Iterator[Records | FormatError]:
        while (offset := feed.offset) < stop:
            count = min(len(feed.peek(min(_STEP_BYTES, stop - offset))) // layout.stride, _STEP_RECORDS)
            size = min(max(count, 1) * layout.stride, stop - offset)
            data = feed.take(size)
            if len(data) < size:  # Only bare values may end anywhere.
                if layout.header is None and len(data) >= layout.unit:
                    yield from self._cut(source, layout, offset, data[: len(data) - len(data) % layout.unit])
                return
            yield from self._cut(source, layout, offset, data)


def _joined(source: Source, start: int, middle: int, stop: int = _ENDLESS) -> Iterator[memoryview]:
    """Up to `middle`, and then with another request, made only if need be, up to `stop`."""
    for first, last in (start, middle), (max(start, middle), stop):
        if first < min(last, _ENDLESS if source.size is None else source.size):
            yield from source.pieces(first, None if last >= _ENDLESS else last)


def _by_row(header: Header, data: bytes) -> Iterator[memoryview]:
    if data and len(data) == header.end - header.start:
        values = np.frombuffer(data, f"V{header.dtype.itemsize}")
        yield memoryview(values.reshape(header.shape, order="F").tobytes())


def _check_size(source: Source, layout: Layout, size: int) -> None:
    if (header := layout.header) is None:
        if size % layout.unit:
            raise damage(source, size, "the file is cut short within a value, or has another dtype.")
    elif size < header.end:
        raise damage(source, size, f"the file is cut short: its array has the shape {header.shape}.")
    elif size > header.end:
        raise damage(source, header.end, "the array is followed by something else. Save one array to a file.")

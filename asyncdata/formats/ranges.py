"""Random access to a file, for formats that keep an index at their end."""

import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Records, Source, damage

_Index = TypeVar("_Index")


class Indexed(Format, Generic[_Index]):
    """A format that reads its index first, and can then give any part of a file with `between`."""

    @abstractmethod
    def _index(self, source: Source) -> _Index:
        """What it takes to read any part of the file, or a `FormatError`."""

    @abstractmethod
    def _part(
        self, source: Source, index: _Index, start: int, stop: int, cursor: int | None
    ) -> Iterator[Records | FormatError]:
        """What `between` gives."""

    def between(
        self, source: Source, start: int, stop: int, cursor: int | None = None
    ) -> Iterator[Records | FormatError]:
        try:
            index = self._index(source)
        except FormatError:
            if start:  # The range that begins the file reports it.
                return
            raise
        yield from self._part(source, index, start, stop, cursor)

    def first_byte(self, cursor: int) -> None:
        return None

    @property
    def splittable(self) -> bool:
        return True

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        return self.between(source, 0, sys.maxsize, cursor)


class Ranges:
    """A file of unknown size, such as a compressed one, is held whole, up to `limit` bytes."""

    def __init__(self, source: Source, limit: int, option: str) -> None:
        self._source = source
        self._whole: bytearray | None = None
        if source.size is None:
            self._whole = bytearray()
            for piece in source.pieces():
                self._whole += piece
                if len(self._whole) > limit:
                    problem = f"a file of unknown size must be held whole, and this is over {option}={limit}."
                    raise damage(source, limit, problem)
        self.size = source.size or len(self._whole or b"")

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Say which ranges will be read next, exactly and in order, so that they are fetched ahead."""
        if self._whole is None and (expect := getattr(self._source, "expect", None)):
            expect(list(ranges))

    def pieces(self, start: int, stop: int) -> Iterator[memoryview]:
        if self._whole is None:
            yield from self._source.pieces(start, stop)
        elif piece := memoryview(self._whole)[start:stop]:
            yield piece

    def read(self, start: int, stop: int) -> bytes:
        if self._whole is None:
            return b"".join(self._source.pieces(start, stop))
        return bytes(memoryview(self._whole)[start:stop])

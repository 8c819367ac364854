"""A format inside a compressed stream, whatever the codec."""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

from asyncdata.core.errors import FormatError
from asyncdata.formats.base import Format, Records, Source
from asyncdata.formats.feed import Feed


@dataclass(frozen=True)
class Compressed(Format):
    """Cursors count decompressed bytes, so a resume decompresses from the start but parses only the rest."""

    inner: Format
    extension: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Format):
            raise TypeError(f"{type(self).__name__} takes a format such as Jsonl(), not {self.inner!r}")

    @abstractmethod
    def decompress(self, source: Source) -> Iterator[memoryview]:
        """The content, in bounded pieces. How much precedes an error depends on the file alone."""

    def describe(self) -> str:
        return f"{self.inner.describe()}.{self.extension}"

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        with closing(_Decompressed(source, self)) as content:
            yield from self.inner.records(content, cursor)

    def first_byte(self, cursor: int) -> int:
        return 0


class _Decompressed:
    """The content as a source. Ranges asked for in rising order, one at a time, share one pass."""

    size = None
    decompressed = True

    def __init__(self, source: Source, codec: Compressed) -> None:
        self.url = source.url
        self._source = source
        self._codec = codec
        self._feed = Feed(codec.decompress(source))

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        if start < self._feed.offset:
            self._feed.close()
            self._feed = Feed(self._codec.decompress(self._source))
        self._feed.skip_to(start)
        yield from self._feed.parts(sys.maxsize if stop is None else stop - start)

    def close(self) -> None:
        self._feed.close()

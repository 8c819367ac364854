"""A format inside a compressed stream, whatever the codec."""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Records, Source, damage
from asyncdata.formats.feed import Feed
from asyncdata.runtime.threads import aside

# A decoder loses the output of a call that fails. So the size of each call depends only on the place in
# the file, never on the pieces. Calls start small, since whatever follows a member's end gets copied.
_FIRST_INPUT = 16 << 10
_MAX_INPUT = 512 << 10
_MAX_OUTPUT = 2 << 20
_MIN_PIECE = 256 << 10
_SCAN = 4096


@dataclass(frozen=True)
class Compressed(Format):
    """Cursors count decompressed bytes, so a resume decompresses from the start but parses only the rest."""

    inner: Format
    codec: ClassVar[str]
    extension: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Format):
            raise TypeError(f"{type(self).__name__} takes a format such as Jsonl(), not {self.inner!r}")

    @abstractmethod
    def member(self, source: Source, feed: Feed) -> Iterator[bytes]:
        """The content of the member or frame at the feed, which is left after it and its padding."""

    def decompress(self, source: Source) -> Iterator[memoryview]:
        """The content, in bounded pieces. How much precedes an error depends on the file alone."""
        # Some writers make a member of each line, which must not become a piece each.
        held = bytearray()
        with closing(Feed(source.pieces())) as feed:
            try:
                while not feed.offset or feed.peek(1):
                    for data in self.member(source, feed):
                        if not held and len(data) >= _MIN_PIECE:
                            yield memoryview(data)
                            continue
                        held += data
                        if len(held) >= _MIN_PIECE:
                            piece, held = bytes(held), bytearray()
                            yield memoryview(piece)
            except FormatError:
                if held:
                    yield memoryview(bytes(held))
                raise
        if held:
            yield memoryview(bytes(held))

    def describe(self) -> str:
        return f"{self.inner.describe()}.{self.extension}"

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        with closing(_Decompressed(source, self)) as content:
            yield from self.inner.records(content, cursor)

    @property
    def takes_turns(self) -> bool:
        return self.inner.takes_turns

    def first_byte(self, cursor: int) -> int:
        return 0

    def _decode(self, source: Source, feed: Feed, decoder: Any, failure: Any) -> Iterator[bytes]:
        """Run a decoder with the interface of `bz2.BZ2Decompressor` to its end. It raises `failure`."""
        start, step, data = feed.offset, _FIRST_INPUT, b""
        while not decoder.eof:
            block = b""
            # After a full output there may be more to come, even though all input was consumed.
            if decoder.needs_input and len(data) < _MAX_OUTPUT:
                start, block, step = feed.offset, feed.take(step), min(4 * step, _MAX_INPUT)
                if not block:
                    raise self._cut(source, feed)
            try:
                with (
                    aside() if len(block) != _FIRST_INPUT else nullcontext()
                ):  # Tiny members are not worth it.
                    data = decoder.decompress(block, _MAX_OUTPUT)
            except failure as error:
                raise damage(source, start, self._refusal(error, feed.offset)) from None
            if data:
                yield data
        feed.put_back(decoder.unused_data or b"")

    def _refusal(self, error: Exception, offset: int) -> str:
        return f"the {self.codec} data is corrupt at or before byte {offset} ({error})."

    def _expect(self, source: Source, feed: Feed, *magics: bytes) -> None:
        """Make sure that a member begins here, as far as there are bytes."""
        size = len(magics[0])
        found = bytes(feed.peek(size, at_least=size))
        if any(magic.startswith(found) for magic in magics):
            return
        if feed.offset:
            raise damage(source, feed.offset, f"the {self.codec} data is followed by something else.")
        problem = (
            f"this is not {self.codec} data. If it was decompressed, take .{self.extension} off its name."
        )
        raise damage(source, 0, problem)

    def _cut(self, source: Source, feed: Feed) -> FormatError:
        return damage(source, feed.offset, f"the file is cut short: its {self.codec} data does not end here.")


def skip_zeros(feed: Feed) -> None:
    while (view := feed.peek(_SCAN)) and view[0] == 0:
        feed.skip_to(feed.offset + len(view) - len(bytes(view).lstrip(b"\0")))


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

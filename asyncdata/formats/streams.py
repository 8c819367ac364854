"""The two ways in which formats read a `Source`: forward through its pieces, or by ranges."""

from collections.abc import Generator, Iterable, Iterator

from asyncdata.formats.allowance import hold
from asyncdata.formats.base import Source, damage

_NOTHING = memoryview(b"")


class ByteStream:
    """Reads forward through pieces of any size, copying only what crosses their borders.

    It asks for a piece only when it must.
    """

    def __init__(self, pieces: Iterator[memoryview], offset: int = 0) -> None:
        self.offset = offset
        self._pieces = pieces
        self._held: list[memoryview] = []  # the next bytes are in the last one

    def at_hand(self, limit: int) -> memoryview:
        """Some of the next bytes, without moving on. Empty if that would take another piece."""
        return self._held[-1][:limit] if self._held else _NOTHING

    def peek(self, limit: int, at_least: int = 1) -> memoryview:
        """Some of the next bytes, without moving on. Fewer than `at_least` only at the end."""
        if self._fill() and len(self._held[-1]) < at_least:
            self.put_back(self.take(at_least))
        return self.at_hand(limit)

    def take(self, size: int) -> bytes:
        """The next `size` bytes, or fewer at the end."""
        return b"".join(self.parts(size))

    def skip_to(self, offset: int) -> bool:
        """Move on to `offset`, and say whether the stream reaches that far."""
        for _ in self.parts(offset - self.offset):
            pass
        return self.offset >= offset

    def parts(self, size: int) -> Iterator[memoryview]:
        """Move on by `size` bytes, or to the end, yielding them as they lie."""
        while size > 0 and self._fill():
            part = self._held.pop()
            if len(part) > size:
                self._held.append(part[size:])
                part = part[:size]
            size -= len(part)
            self.offset += len(part)
            yield part

    def put_back(self, data: bytes) -> None:
        """Undo the taking of these bytes."""
        if data:
            self._held.append(memoryview(data))
            self.offset -= len(data)

    def close(self) -> None:
        self._held.clear()
        close_pieces(self._pieces)

    def _fill(self) -> bool:
        if not self._held and (piece := next(self._pieces, None)) is not None:
            self._held.append(piece)
        return bool(self._held)


def close_pieces(pieces: Iterator[memoryview]) -> None:
    """Release a range now: the traceback of an error could keep it open for long."""
    if isinstance(pieces, Generator):
        pieces.close()


class RandomAccess:
    """Reads any range. A file of unknown size, such as a compressed one, is held whole, up to `limit`."""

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
            hold(source.url, len(self._whole), "its whole content")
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

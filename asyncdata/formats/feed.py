"""Reading forward through pieces of any size, copying only what crosses their borders."""

from collections.abc import Generator, Iterator

_NOTHING = memoryview(b"")


class Feed:
    """A stream of pieces, and the offset reached in it. It asks for a piece only when it must."""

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

"""Enters a tar archive at any offset.

Headers lie at multiples of 512 bytes and have a checksum, so the first one after a border can be found. Its
sample may have begun before the border. So the *cut* for a border is where the next sample begins, and a
block has the samples between the cuts for its two borders. Saved states depend on this rule.

A cut is a guess, since the content of a member can look like headers. But the block before it comes along the
true chain of headers, and raises unless that ends exactly at the cut, and between two keys. It also raises
for anything else that looks like a header beyond its border, where other blocks begin. That may be
late or on another rank, so `tar_nesting` has each block check its own guess too.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from asyncdata.errors import FormatError
from asyncdata.formats.base import Source, Unreadable, damage
from asyncdata.formats.streams import ByteStream, close_pieces
from asyncdata.formats.tar_members import (
    BLOCK,
    CHECKSUM,
    EMPTY,
    EXTENSIONS,
    LINKS,
    LISTINGS,
    NAME_LENGTH,
    NOTES,
    PAX,
    TYPE,
    Member,
    MemberReader,
    NoContent,
    SplitNames,
    parse_extension,
    parse_header,
)

_HEADERS = 4 << 10
"""Asked for after a member: enough for the next headers, and for a label between them."""
_SCAN, _MOST_SCAN = 128 << 10, 16 << 20
AT_ONCE = 4 << 20
_MOST_HELD = 256 << 20
_DIGIT = re.compile(rb"[0-7]")


class _Cut(NamedTuple):
    offset: int
    key: str | None = None
    """That of the sample which begins there."""


class _HeldBytes:
    """Keeps what was fetched in the search for a cut, so that parsing need not fetch it again."""

    def __init__(self, source: Source, size: int, start: int, stop: int) -> None:
        self._source, self._size = source, size
        self._starts: list[int] = []
        self._held: list[memoryview] = []
        self._next, self._stop = start, min(stop, size)
        self._pieces = source.pieces(start, self._stop)

    def view(self, offset: int, until: int) -> memoryview:
        """Some bytes from `offset` on. If they take a request, that goes up to `until`."""
        while True:
            at = bisect_right(self._starts, offset)
            if at and (view := self._held[at - 1][offset - self._starts[at - 1] :]):
                return view
            if not self._next <= offset < self._stop:
                close_pieces(self._pieces)
                self._next, self._stop = offset, min(until, self._size, *self._starts[at : at + 1])
                self._pieces = self._source.pieces(offset, self._stop)
            if (piece := next(self._pieces, None)) is None:
                raise damage(self._source, self._next, "the file is shorter than its listed size.")
            if self._starts and self._next - self._starts[0] > _MOST_HELD:
                self.forget(self._next - _MOST_HELD)
            at = bisect_right(self._starts, self._next)
            self._starts.insert(at, self._next)
            self._held.insert(at, piece)
            self._next += len(piece)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer only at the end of the file."""
        data, stop = b"", min(offset + size, self._size)
        while (at := offset + len(data)) < stop:
            data += self.view(at, stop + _HEADERS)[: stop - at]
        return data

    def forget(self, before: int) -> None:
        stale = max(0, bisect_right(self._starts, before) - 1)
        del self._starts[:stale], self._held[:stale]

    def close(self) -> None:
        close_pieces(self._pieces)


class TarBlock:
    """The bytes between the cuts for two borders."""

    def __init__(
        self,
        source: Source,
        edges: tuple[int, int],
        cursor: int | None,
        split: SplitNames,
        grouped: bool,
        max_header_bytes: int,
    ) -> None:
        assert source.size is not None
        self.size, self.edges = source.size, edges
        self._source, self._cursor, (self._start, self._stop) = source, cursor, edges
        self._split, self._grouped, self._max_header_bytes = split, grouped, max_header_bytes
        first = max(0, min(cursor or self._start, self._stop) - BLOCK)
        self._bytes = _HeldBytes(source, self.size, first, getattr(source, "fetched_until", self._stop))
        self._walked: set[int] = set()
        self.end = _Cut(self.size)
        """Known once `pieces` has passed the border."""

    def begin(self) -> int | None:
        """Where its samples begin, or None if it has none."""
        if self._cursor or not self._start:
            return self._cursor or 0
        if (header := self._find_header(self._start, self._stop)) is None:
            return None
        return offset if (offset := self._cut(header).offset) < self.size else None

    def pieces(self, offset: int) -> Iterator[memoryview]:
        border = self.size if self._stop >= self.size else max(0, self._stop - BLOCK)
        if border - offset <= AT_ONCE:  # With its end known first, a small block is parsed in one go.
            border = offset
        yield from self._between(offset, border)
        # If it has jumped over the border, the owner of that member checks that no header hides in it.
        later = [at for at in self._walked if at >= self._stop] if offset >= self._stop else []
        header = self._find_header(min(later, default=self._stop), self.size)
        self.end = self._cut(header)
        if self.end.offset < offset:
            raise self.misled()
        if header is not None and not self._walked.issuperset(
            self._headers(max(header, offset), self.end.offset, True)
        ):
            raise self.misled()
        yield from self._between(max(offset, border), self.end.offset)

    def misled(self, offset: int | None = None) -> FormatError:
        problem = (
            "the archive cannot be entered here, as a member holds what looks like tar headers, such as "
            "another tar archive. Blocks of it may have been taken for samples. Read it with "
            "shuffle_files=True instead of shuffle=True, or with items(Records(urls), shuffle=True). "
            "To watch for such archives on several lanes, compress them."
        )
        return Unreadable(*damage(self._source, self._stop if offset is None else offset, problem).args)

    def close(self) -> None:
        self._bytes.close()

    def _between(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop:
            piece = self._bytes.view(start, stop)[: stop - start]
            self._bytes.forget(start)
            start += len(piece)
            yield piece

    def _find_header(self, start: int, stop: int) -> int | None:
        return next(self._headers(start, stop, False), None)

    def _headers(self, start: int, stop: int, all_needed: bool) -> Iterator[int]:
        """The blocks that begin in this range and could be headers."""
        offset, stop = start + -start % BLOCK, min(stop, self.size - BLOCK + 1)
        while offset < stop:
            step = stop if all_needed else min(max(_SCAN // 4, (offset - start) // 4), _MOST_SCAN)
            view = self._bytes.view(offset, min(offset + step, stop + -stop % BLOCK))[:_SCAN]
            data = view if len(view) >= BLOCK else self._bytes.read(offset, BLOCK)
            count = min(len(data) // BLOCK, -((offset - stop) // BLOCK))
            # A checksum has octal digits here, and then a space or NUL. NumPy would let go of the GIL.
            for digit in _DIGIT.finditer(bytes(data[CHECKSUM + 4 : count * BLOCK : BLOCK])):
                at = digit.start() * BLOCK
                if data[at + TYPE - 1] in b" \0" and (
                    offset + at in self._walked or parse_header(bytes(data[at : at + BLOCK]))
                ):
                    yield offset + at
            offset += count * BLOCK

    def _cut(self, header: int | None) -> _Cut:
        """Where a sample ends that has a member at or after this header."""
        while header is not None:
            if isinstance(found := self._walk(header), _Cut):
                return found
            header = self._find_header(found + BLOCK, self.size)
        return _Cut(self.size)

    def _walk(self, offset: int) -> _Cut | int:
        """The cut after a header, or else where its chain breaks off, at an end marker or at damage."""
        read, passed, current = self._bytes.read, offset, None
        # The first member's true name may be in an extended header before the border. PAX data ends in a
        # line feed, and GNU tar fills the name field if it has more to say.
        doubtful = read(offset - BLOCK, BLOCK).rstrip(b"\0").endswith(b"\n")
        is_first, has_pax = True, False
        long: dict[str, Any] = {}
        while len(block := read(offset, BLOCK)) == BLOCK and (header := parse_header(block)):
            self._walked.add(offset)
            kind, start = header.kind, offset + BLOCK
            if kind in EXTENSIONS:
                if header.size > self._max_header_bytes:
                    break
                try:
                    long |= parse_extension(kind, read(start, header.size))
                except ValueError:
                    break
                has_pax |= kind == PAX
            elif kind not in NOTES:
                header, long = header._replace(**long), {}
            size = 0 if kind in LINKS or kind in EMPTY else header.size
            offset = start + size + -size % BLOCK
            if kind in EXTENSIONS or kind in NOTES:
                continue
            doubtful |= kind in LINKS or (not has_pax and 0 not in block[: NAME_LENGTH - 1])
            is_known, is_first = not (is_first and doubtful), False
            if kind in EMPTY or kind in LISTINGS:
                continue
            (key,), (extension,) = self._split([header.name])
            if is_known and key is not None and extension is not None:
                if current is not None and (key != current or not self._grouped):
                    return _Cut(passed, key if self._grouped else None)
                current = key
            passed = offset
        return offset


class BlockMembers(MemberReader):
    """Ends at a block's cut as if at an end marker, if the chain of headers bears that cut out."""

    def __init__(
        self,
        block: TarBlock,
        source: Source,
        stream: ByteStream,
        split: SplitNames,
        max_header_bytes: int,
        max_padding_bytes: int | None,
    ) -> None:
        self._key: str | None = None

        def noting(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
            keys, extensions = split(names)
            latest = zip(reversed(keys), reversed(extensions), strict=True)
            self._key = next((key for key, extension in latest if extension is not None), self._key)
            return keys, extensions

        super().__init__(source, stream, noting, max_header_bytes, max_padding_bytes)
        self._block, self.limits = block, (max_header_bytes, max_padding_bytes)
        self.has_joint = False
        """Whether it has passed an end marker with more data behind it."""
        self.may_end_twice = False
        """Whether it has passed the file's last zeros, and they have room for two end markers."""

    @property
    def offset(self) -> int:
        return self._stream.offset

    def _end(self, offset: int, last: bool = False) -> list[Member]:
        self.has_joint |= not last
        self.may_end_twice = last and self._zeros >= 4
        return super()._end(offset, last)

    def members(self) -> Iterator[Iterable[Member] | None]:
        """Nothing is waited for at the cut, so the last sample joins the chunk before it."""
        for run in super().members():
            if run is not None or self._stream.offset < self._block.end.offset:
                yield run

    def _finish(self, rest: memoryview) -> Iterator[Iterable[Member]]:
        end, key = self._block.end
        if end >= self._block.size:
            yield from super()._finish(rest)
        elif rest or self._zeros or self._long or (key is not None and key == self._key):
            raise self._block.misled()
        else:
            yield [("", "", NoContent.END_OF_ARCHIVE, end, end)]

    def _cut(self, offset: int) -> FormatError:
        return super()._cut(offset) if self._block.end.offset >= self._block.size else self._block.misled()

"""Parses one block of a file, with a single request where it can."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from asyncdata.errors import FormatError
from asyncdata.formats import Format, RecordChunk
from asyncdata.formats.base import Blanks, Parsed
from asyncdata.formats.placeholders import HEAD_BYTES
from asyncdata.formats.streams import ByteStream
from asyncdata.pipeline.chunks import Json
from asyncdata.runtime.functions import finishing
from asyncdata.runtime.signals import Signal
from asyncdata.sources.file_reader import FileReader, in_steps
from asyncdata.sources.parsers import Parsers
from asyncdata.storage import File
from asyncdata.storage.read_ahead import RangeStream, ReadAhead

T = TypeVar("T")

_HEAD = 4096
"""What formats ask for of a file's head, before they read elsewhere."""
_BEHIND = 512
"""How far before its border a block may look."""
_LEAST_OVERHANG = 6 << 10
_ENTRY_BYTES = 512


class FileNotes:
    """What the blocks of one lane have learned of their files, such as footers. No record depends on it.

    Attributes:
        overhang: The furthest that a block's records have reached beyond it.
        keys: For the check that the files of each sample are neighbours.
    """

    def __init__(self, room: int, on_learned: Callable[[], None]) -> None:
        self.overhang: int | None = None
        self.keys: dict[int, frozenset[int]] = {}
        self._room, self._on_learned = room, on_learned
        self._notes: OrderedDict[tuple[str, str], tuple[Any, int]] = OrderedDict()
        self._making: set[tuple[str, str]] = set()
        self._lock, self._change = threading.Lock(), Signal()

    def known(self, url: str, name: str) -> Any:
        return self._notes.get((url, name), (None, 0))[0]

    def learn(self, url: str, name: str, make: Callable[[], T], weigh: Callable[[T], int]) -> T:
        """One thread makes a note while the others wait. The least recently used make room for it."""
        key = url, name
        while True:
            with self._lock:
                if key in self._notes:
                    self._notes.move_to_end(key)
                    note: T = self._notes[key][0]
                    return note
                if key not in self._making:
                    self._making.add(key)
                    break
            self._change.block_until(lambda: key not in self._making)
        try:
            note = make()
            weight = weigh(note) + _ENTRY_BYTES
            with self._lock:
                self._room -= weight
                while self._room < 0 and len(self._notes) > 1:
                    self._room += self._notes.popitem(last=False)[1][1]
                self._notes[key] = note, weight
        finally:
            self._making.discard(key)
            self._change.notify()
        self._on_learned()
        return note


class WholeFiles:
    """Small files that a lane fetches once, and cuts their blocks from."""

    def __init__(self, ahead: ReadAhead) -> None:
        self._ahead = ahead
        self._contents = FileNotes(sys.maxsize, lambda: None)  # The caller knows that all of them fit.
        self._streams: dict[str, RangeStream | None] = {}

    def expect(self, file: File) -> None:
        if file.url not in self._streams:
            self._streams[file.url] = stream = RangeStream(file, 0, None)
            self._ahead.add(stream)

    def pieces(self, file: File, start: int, stop: int | None) -> Iterator[memoryview]:
        def fetch() -> bytes:
            early, self._streams[file.url] = self._streams[file.url], None
            return b"".join(self._ahead.pieces(early or RangeStream(file, 0, None), added=bool(early)))

        if piece := memoryview(self._contents.learn(file.url, "content", fetch, len))[start:stop]:
            yield piece


class BlockReader(FileReader):
    """A `FileReader` for the records that a block owns. With a `part`, they are dealt out among lanes.

    Attributes:
        fetched_until: The end of the block's one request, which includes a guess at its last record's rest.
        is_in_memory: Whether the rest of the file costs no request.
    """

    def __init__(
        self,
        file: File,
        edges: tuple[int, int],
        part: tuple[int, int] | None,
        format: Format,
        mark: Json,
        ahead: ReadAhead,
        blanks: Blanks,
        origins: bool,
        notes: FileNotes,
        is_first: bool,
        whole: WholeFiles | None = None,
    ) -> None:
        """`is_first` says that no other block of the file is open, which would fetch its head or its tail."""
        self._edges, self._notes, self._is_first = edges, notes, is_first
        self._whole, self.is_in_memory = whole, bool(whole)
        self._cursor: int | None = mark[0] if part and mark else mark
        self.keys_seen, self.fetched_until = notes.keys, edges[1]
        self._window: ByteStream | None = None
        self._planned, self._planning = bool(whole), threading.Lock()
        super().__init__(file, part, format, mark, ahead, blanks, origins)
        start, stop = edges
        self._dealt_bytes, self.is_dealt, self.seen = (
            stop - start,
            bool(part),
            mark[1] if part and mark else 0,
        )
        self.share = part[1] - part[0] if part else stop - start
        # A whole group is the share of some lane, whatever the size of the block that owns it.
        self.needed = stop - start
        self._window_start = stop
        if format.blocks == "bytes":
            # A second request costs more time than a fifth of a block, but bytes are not free either.
            most = max((stop - start) // 5, _LEAST_OVERHANG // 4)
            overhang = most if notes.overhang is None else min(notes.overhang + _LEAST_OVERHANG, most)
            self._window_start = max(0, min(self._cursor or start, stop) - _BEHIND)
            self.fetched_until = min(stop + overhang, file.size or 0)
        self.plan()

    def plan(self) -> bool:
        """Have its bytes fetched, as soon as it is known which they are. Says whether that is settled."""
        with self._planning:
            if not (self._planned or self._closed):
                ranges = [(self._window_start, self.fetched_until)]
                if self._format.blocks != "bytes":
                    if (found := self._format.block_ranges(self, *self._edges, self._cursor)) is None:
                        return False
                    ranges = found
                self._planned = True
                self.expect(ranges)
        return True

    def expect(self, ranges: list[tuple[int, int]]) -> None:
        if not self._whole:
            needed = self.needed
            super().expect(ranges)
            self.needed = needed

    def known(self, name: str) -> Any:
        return self._notes.known(self._file.url, name)

    def learn(self, name: str, make: Callable[[], T], weigh: Callable[[T], int]) -> T:
        return self._notes.learn(self._file.url, name, make, weigh)

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        stop = self.size or 0 if stop is None else min(stop, self.size or 0)
        if self._format.blocks != "bytes":
            yield from super().pieces(start, stop)
            return
        if not start:
            if self._window is None and not self._window_start and self.fetched_until >= _HEAD:
                self._head = bytes(self._open_window().peek(_HEAD, at_least=_HEAD))
            self._check_head()
            if stop <= len(self._head or b""):
                yield from filter(None, [memoryview(self._head or b"")[:stop]])
                return
        while self._window_start <= start < min(stop, self.fetched_until):
            window = self._window or self._open_window()
            if window.offset > start or not window.skip_to(start):
                break
            if (piece := next(window.parts(stop - start), None)) is None:
                break
            start += len(piece)
            yield piece
        if start < stop:
            yield from in_steps(self._fetch(start, stop))

    def _fetch(self, start: int, stop: int | None) -> Iterator[memoryview]:
        return self._whole.pieces(self._file, start, stop) if self._whole else super()._fetch(start, stop)

    def _open_window(self) -> ByteStream:
        pieces = in_steps(self._fetch(self._window_start, self.fetched_until))
        self._window = ByteStream(pieces, self._window_start)
        return self._window

    def _check_head(self) -> None:
        if self._head is None:
            self._head = self.learn("head", lambda: b"".join(self._fetch(0, _HEAD)), len)
        self._head, head = self._head[:HEAD_BYTES], self._head
        super()._check_head()
        self._head = head

    def _explained(self, records: Parsed) -> Parsed:
        """That a later block has no records needs no explanation."""
        return records if self._edges[0] else super()._explained(records)

    def _first_stream(self) -> RangeStream | None:
        if self._whole or not (self._is_first and self.size):
            return None
        if tail := self._format.tail_bytes:
            is_known = self._format.block_ranges(self, *self._edges, self._cursor) is not None
            return None if is_known else RangeStream(self._file, max(0, self.size - tail), None)
        needs_head = self._format.block_needs_head(self, *self._edges) and self.known("head") is None
        return RangeStream(self._file, 0, _HEAD) if needs_head else None

    def _fits(self, parsers: Parsers) -> bool:
        is_small = self.fetched_until - self._window_start <= parsers.step
        return self._format.blocks == "bytes" and is_small

    def _open(self) -> tuple[Parsed, Callable[[RecordChunk], Any]]:
        with self._planning:  # From here on the format asks for what it needs.
            self._planned = True
        return self._records(), self._mine if self._part else self._all

    def _records(self) -> Parsed:
        last = 0
        try:
            with finishing(records := self._format.block(self, *self._edges, self._cursor)):
                for found in records:
                    last = last if isinstance(found, FormatError) else int(found.cursors[-1])
                    yield found
                    del found
            if self._window:  # The read-ahead grows only by ranges that are used up.
                self._window.skip_to(self.fetched_until + 1)
        finally:
            if self._window:
                self._window.close()
        if last and self._format.blocks == "bytes":
            self._notes.overhang = max(self._notes.overhang or 0, last - self._edges[1])

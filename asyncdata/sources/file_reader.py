"""Parses a lane's part of one file, a chunk ahead of its reader.

Between chunks the parser is a paused generator, which needs no thread. Only users' code must keep one.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from contextvars import copy_context
from typing import Any, TypeAlias

from asyncdata.errors import FormatError
from asyncdata.formats import Format, RecordChunk
from asyncdata.formats.allowance import allowance, step_bytes
from asyncdata.formats.base import Blanks, IndexedFormat, Parsed
from asyncdata.formats.placeholders import HEAD_BYTES, refuse_placeholder
from asyncdata.formats.streams import ByteStream
from asyncdata.order.shares import dealt
from asyncdata.pipeline.chunks import Json, Origin
from asyncdata.runtime.functions import finishing
from asyncdata.runtime.signals import Signal
from asyncdata.sources.parsers import Parsers
from asyncdata.storage import File, public_url
from asyncdata.storage.file import is_local
from asyncdata.storage.read_ahead import RangeStream, ReadAhead

Found: TypeAlias = tuple[list[Any], Sequence[Json], list[Origin]]
"""Records, their marks, and their origins if those are asked for."""

_LEAST_HEAD = 64 << 10
_AT_ONCE = 2
"""A small block is parsed on for so many chunks, since that mostly finds its end and saves a hand-over."""


class FileReader:
    """The records of one span. It is also the `Source` that their format reads from.

    A mark says where a record ends: the format's cursor, or `[cursor, records so far]` in a file whose
    records are dealt out among lanes.
    """

    def __init__(
        self,
        file: File,
        part: tuple[int, int] | None,
        format: Format,
        mark: Json,
        ahead: ReadAhead,
        blanks: Blanks,
        origins: bool = False,
    ) -> None:
        self._wants_origins = origins
        self.url, self.size, self.blanks = public_url(file.url), file.size, blanks
        self.is_local = is_local(file.url)
        self._file, self._part, self._format, self._start, self._ahead = file, part, format, mark, ahead
        self.share = part[1] - part[0] if part else file.size or 0
        """The bytes that the span stands for."""
        self.is_dealt = bool(part) and file.size is not None and not format.splittable
        self.needed = (
            file.size or 0 if self.is_dealt else 0 if isinstance(format, IndexedFormat) else self.share
        )
        """The bytes that it must fetch for them, as far as is known yet."""
        self._dealt_bytes = file.size or 0
        self.counted = 0
        """How many of those a `SpanMeter` has counted."""
        self.seen: int = mark[1] if self.is_dealt and mark else 0
        """The sound records so far of a file that is dealt out, with those of other lanes."""
        self._damaged = 0
        """The damaged records since the last sound one."""
        self._parsed: deque[Found | BaseException | None] = deque()
        self._change = Signal()
        self._started = self._closed = self._is_parsing = self._has_thread = self._at_once = False
        self._lock = threading.Lock()
        self._head: bytes | None = None
        self.head_bytes = min(format.head_bytes, max(_LEAST_HEAD, ahead.file_share // 4))
        """Requested at once. A parser that seeks must have room to keep them, or it fetches them again."""
        self._expected: dict[tuple[int, int | None], RangeStream] = {}
        if first := self._first_stream():
            self._expected[first.start, first.end] = first
            ahead.add(first)

    def start(self, parsers: Parsers) -> None:
        if self._started:
            return
        self._started, self._parsers, self._found = True, parsers, self._kept()
        self._context = copy_context()
        self._context.run(allowance.set, parsers)
        must = self._format.needs_own_thread
        self._at_once = not must and self._fits(parsers)
        self._has_thread = not self._at_once and parsers.run_alone(self._parse_in_own_thread, must)
        self._go_on()

    @property
    def format(self) -> Format:
        return self._format

    @property
    def parsed(self) -> bool:
        """Whether its parser has finished."""
        return bool(self._parsed) and self._parsed[-1] is None

    @property
    def has_ended(self) -> bool:
        """Whether nothing is left to `take` but the end."""
        return bool(self._parsed) and self._parsed[0] is None

    def peek(self) -> bool:
        """Whether the next thing to `take` is records, and is at hand."""
        return bool(self._parsed) and isinstance(self._parsed[0], tuple)

    async def wait(self) -> None:
        self._parsers.shared_threads.hurry(self._parse)
        await self._change.until(lambda: self._parsed)

    def take(self) -> Found | BaseException | None:
        """Records with their marks, or an error, or None at the end."""
        parsed = self._parsed.popleft()
        self._change.notify()
        if parsed is not None:
            self._go_on()
        return parsed

    def close(self) -> None:
        with self._lock:
            is_paused = self._started and not (self._is_parsing or self._closed)
            self._closed = True
        if is_paused and not self._has_thread:  # Otherwise its thread does that.
            self._finish()
        self._change.notify()
        for stream in self._expected.copy().values():
            self._ahead.drop(stream)

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        pieces = self._fetch(start, stop) if start or self._head is not None else self._from_the_top(stop)
        return in_steps(pieces)

    def expect(self, ranges: list[tuple[int, int]]) -> None:
        """Fetch ranges that the format is going to ask for."""
        streams = [RangeStream(self._file, *edges) for edges in ranges if edges not in self._expected]
        self._expected.update({(stream.start, stream.end): stream for stream in streams})
        if isinstance(self._format, IndexedFormat):
            self.needed += sum(stop - start for start, stop in ranges)
        self._ahead.announce(streams)

    def forget(self, edges: tuple[int, int]) -> None:
        """Give up an expected range."""
        if stream := self._expected.pop(edges, None):
            self._ahead.dismiss(stream)

    def _fetch(self, start: int, stop: int | None) -> Iterator[memoryview]:
        stream = RangeStream(self._file, start, stop)
        early = self._expected.pop((stream.start, stream.end), None)
        return self._ahead.pieces(early or stream, added=bool(early))

    def _from_the_top(self, stop: int | None) -> Iterator[memoryview]:
        """Look at the head as it passes. A format that could misread a placeholder always asks for it."""
        with closing(
            ByteStream(self._fetch(0, self._head_end if stop is not None and stop < HEAD_BYTES else stop))
        ) as stream:
            self._head = bytes(stream.peek(HEAD_BYTES, at_least=HEAD_BYTES))
            self._check_head()
            yield from stream.parts(sys.maxsize if stop is None else stop)

    @property
    def _head_end(self) -> int | None:
        """A file of unknown size may end within the head, which a server would answer with a short range."""
        return None if self.size is None else HEAD_BYTES

    def _check_head(self) -> None:
        if self._head is None:
            with closing(ByteStream(self._fetch(0, self._head_end))) as stream:
                self._head = stream.take(HEAD_BYTES)
        refuse_placeholder(self.url, self._head, self._format)

    def _explained(self, records: Parsed) -> Parsed:
        """Other formats may not ask for the head. It costs a request, so it waits until they find nothing."""
        sound = self._start is not None
        with finishing(records):
            try:
                for found in records:
                    sound = sound or not isinstance(found, FormatError)
                    if not sound:
                        self._check_head()
                    yield found
                    del found
            except FormatError:
                if not sound:
                    self._check_head()
                raise
        if not sound or self._head is not None:  # A range leaves errors in the head to the file's first.
            self._check_head()

    def _first_stream(self) -> RangeStream | None:
        """The bytes that the format is going to ask for, so that they can be fetched before it starts."""
        if (tail := self._format.tail_bytes) and self.size is not None:
            return RangeStream(self._file, max(0, self.size - tail), None)
        if self.head_bytes and self.size is not None:
            return RangeStream(self._file, 0, self.head_bytes)
        if self._part and self._format.splittable:
            edges = self._format.first_range(*self._part, self._start)
            return edges and RangeStream(self._file, *edges)
        start = self._format.first_byte((self._start[0] if self._part else self._start) if self._start else 0)
        return None if start is None else RangeStream(self._file, start, None)

    def _fits(self, parsers: Parsers) -> bool:
        """Whether it is worth a try to parse all of it in one turn."""
        return False

    def _parse_in_own_thread(self) -> None:
        try:
            while self._parse():
                self._change.block_until(lambda: not self._parsed or self._closed)
        finally:
            self._finish()

    def _parse(self) -> bool:
        """Parse up to the next thing to `take`, and say whether more may follow."""
        found: list[Found | BaseException | None] = []
        try:
            with self._parsers.threads.turns.taken() if self._format.takes_turns else nullcontext():
                while not found or (
                    self._at_once and len(found) <= _AT_ONCE and isinstance(found[-1], tuple)
                ):
                    found.append(None if self._closed else self._context.run(next, self._found, None))
        except BaseException as error:
            found += [self._assigned(error) if isinstance(error, FormatError) else error, None]
        goes_on = found[-1] is not None
        with self._lock:
            # First, since whoever takes the chunk has the next one parsed.
            self._is_parsing, is_closed = False, self._closed
            if not is_closed:
                self._parsed.extend(found)
        if is_closed:
            self._finish()
        self._change.notify()
        return goes_on and not is_closed

    def _go_on(self) -> None:
        if not (self._has_thread or self._parsed or self._closed):
            self._is_parsing = True
            self._parsers.shared_threads.submit(self._parse)

    def _finish(self) -> None:
        with suppress(Exception):  # Nobody is left to hear of it.
            self._context.run(self._found.close)

    def _kept(self) -> Generator[Found | FormatError, None, None]:
        records, keep = self._open()
        with finishing(records := self._explained(records)):
            for found in records:
                if isinstance(found, FormatError):
                    yield self._assigned(found)
                    continue
                self._parsers.record(self.url, found.items)
                # The list lets go of the records, which this frame would hold while it is paused.
                kept = [keep(found)]
                del found
                if kept[0][0]:
                    yield kept.pop()
                elif self._closed:
                    return

    def _assigned(self, error: FormatError) -> FormatError:
        """Damage is dealt out as records are. It takes no number, as marks count only the sound ones."""
        if self.is_dealt and self._part:
            error.reported_elsewhere = not len(
                dealt(self.seen + self._damaged, 1, self._part, self._dealt_bytes)
            )
            self._damaged += 1
        return error

    def _open(self) -> tuple[Iterator[RecordChunk | FormatError], Callable[[RecordChunk], Found]]:
        part, size = self._part, self.size
        if part is None or size is None:
            return self._format.records(self, self._start or 0), self._all
        if self._format.splittable:
            return self._format.between(self, *part, self._start), self._all
        return self._format.records(self, self._start[0] if self._start else 0), self._mine

    def _mine(self, found: RecordChunk) -> Found:
        """The lane's records, of those that other lanes parse too."""
        assert self._part
        first, self.seen, self._damaged = self.seen, self.seen + len(found.items), 0
        places = dealt(first, len(found.items), self._part, self._dealt_bytes).tolist()
        items, cursors, origins = self._all(found)
        marks = [[int(cursors[i]), first + i + 1] for i in places]
        return [items[i] for i in places], marks, origins and [origins[i] for i in places]

    def _all(self, found: RecordChunk) -> Found:
        places = found.places() if self._wants_origins else ()
        return found.items, found.cursors, [((self.url, place),) for place in places]


class FetchingSource:
    """A file for a thread that may block. Its first bytes may be at hand."""

    def __init__(self, file: File, ahead: ReadAhead, head: bytes = b"") -> None:
        self.url, self.size = public_url(file.url), file.size
        self._file, self._ahead, self._head = file, ahead, memoryview(head)

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        if held := self._head[start:stop]:
            yield held
        yield from self._ahead.pieces(RangeStream(self._file, start + len(held), stop), added=False)


def in_steps(pieces: Iterator[memoryview]) -> Iterator[memoryview]:
    """A format ends its chunk where a piece ends, so smaller pieces make smaller chunks."""
    with finishing(pieces):
        for piece in pieces:
            while len(piece) > (step := step_bytes(len(piece))):
                yield piece[:step]
                piece = piece[step:]
            yield piece

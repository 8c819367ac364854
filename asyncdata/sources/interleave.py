"""Takes the records of several open files in turn.

A span is a lane's part of one file. The state is `[spans opened, [[span, mark], ...]]`, with the open spans
in the order of their turns.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from asyncdata.errors import FormatError, blame, redact
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin, Position, PositionLog
from asyncdata.pipeline.skip import ErrorBudget
from asyncdata.sources.file_reader import FileReader
from asyncdata.sources.parsers import Parsers
from asyncdata.sources.span_meter import SpanMeter

UPCOMING = 48
"""How many files may be fetched ahead of the open ones, if they are small enough to fit."""


class _Slot:
    """An open span, and its records that are at hand."""

    def __init__(self, span: int, mark: Json, reader: FileReader) -> None:
        self.span, self.mark, self.reader = span, mark, reader
        self.items: list[Any] = []
        self.marks: Sequence[Json] = ()
        self.origins: list[Origin] = []
        self.passed = 0
        """How many of its file's records it has passed."""

    def fill(self) -> bool:
        """Says whether it has records, or could take some without waiting."""
        if not self.items and self.reader.peek():
            self.items, self.marks, self.origins = self.reader.take()  # type: ignore[misc]
        return bool(self.items)

    def give(self, count: int) -> tuple[list[Any], tuple[int, Json, Sequence[Json]]]:
        """The next records, and what it takes to tell the slot's mark after any of them."""
        items, track = self.items[:count], (self.span, self.mark, self.marks[:count])
        if count:
            self.mark, self.marks = self.marks[count - 1], self.marks[count:]
            self.passed = self.mark[1] if self.reader.is_dealt else self.passed + count
            del self.items[:count], self.origins[:count]
        return items, track


class Interleave:
    """Takes one record from each open file in turn, and opens the next file when one ends."""

    def __init__(
        self,
        spans: int,
        width: int,
        state: Json,
        open: Callable[[int, Json], FileReader],
        opened: Callable[[], None],
        parsers: Parsers,
        budget: ErrorBudget,
        meter: SpanMeter,
    ) -> None:
        self._spans, self._open, self._on_opened = spans, open, opened
        self._parsers, self._budget, self._meter = parsers, budget, meter
        first = min(width, spans)
        state = state or (first, [(span, None) for span in range(first)])
        self._opened: int = state[0]
        self._first: list[tuple[int, Json]] = state[1]
        self._slots: deque[_Slot] = deque()
        self._upcoming: deque[FileReader] = deque()

    async def chunks(self) -> Chunks:
        slots = self._slots
        try:
            slots.extend(_Slot(span, mark, self._reader(span, mark)) for span, mark in self._first)
            self._look_ahead()
            while slots:
                if slots[0].items:
                    yield self._rounds()
                else:
                    await self._refill(slots[0])
            self._meter.finish()
        finally:
            for reader in [*(slot.reader for slot in slots), *self._upcoming]:
                reader.close()
            self._parsers.close()

    def _reader(self, span: int, mark: Json) -> FileReader:
        self._meter.opened(reader := self._open(span, mark))
        return reader

    def _rounds(self) -> Chunk:
        """Goes on past the ends of spans, as each chunk costs time in every later stage."""
        slots, rounds = self._slots, [self._round()]
        while len(rounds) < len(slots) and not slots[0].items and slots[0].reader.has_ended:
            self._open_next()
            if not (slots and slots[0].fill()):
                break
            rounds.append(self._round())
        if len(rounds) == 1:
            return rounds[0]
        log = PositionLog(0, lambda: None)
        chunk = Chunk([], rounds[0].after, rounds[0].origins and [])
        for each in rounds:
            log.add(each)
            chunk.items += each.items
            if chunk.origins is not None:
                chunk.origins += each.origins or ()
        chunk.after = log.span(1, log.count)
        return chunk

    def _round(self) -> Chunk:
        """As many turns as the records at hand allow."""
        slots, width = self._slots, len(self._slots)
        for slot in slots:
            slot.fill()
        total = min(len(slot.items) * width + turn for turn, slot in enumerate(slots))
        items: list[Any] = [None] * total
        origins: list[Origin] | None = [()] * total if slots[0].origins else None
        tracks = []
        for turn, slot in enumerate(slots):
            count = len(range(turn, total, width))
            if origins:
                origins[turn::width] = slot.origins[:count]
            before = slot.passed
            items[turn::width], track = slot.give(count)
            self._meter.count_places(before, slot.passed, count)
            self._meter.count_bytes(slot.reader)
            tracks.append(track)
        slots.rotate(-total)
        self._meter.count_chunk(total, width)
        self._budget.counts.seen += total
        self._budget.passed(total)
        return Chunk(items, partial(_position, self._opened, tracks), origins)

    async def _refill(self, slot: _Slot) -> None:
        await slot.reader.wait()
        parsed = slot.reader.take()
        if isinstance(parsed, tuple):
            slot.items, slot.marks, slot.origins = parsed
        elif isinstance(parsed, FormatError):  # Only damage is skipped: unlike a network fault, it recurs.
            if parsed.reported_elsewhere:
                self._budget.pass_over(parsed)
            else:
                self._budget.counts.seen += 1
                await self._budget.skip(parsed, f"a damaged part of {redact(slot.reader.url)}")
        elif parsed:
            blame(parsed, f"read, on {redact(slot.reader.url)}")
            raise parsed
        else:
            self._open_next()

    def _open_next(self) -> None:
        """In the place of the span whose turn it is, which has ended."""
        reader = self._slots.popleft().reader
        reader.close()
        if reader.seen:  # Not all has failed, though other lanes may have got the sound records.
            self._budget.passed(1)
        if self._upcoming:
            self._slots.appendleft(_Slot(self._opened, None, self._upcoming.popleft()))
            self._opened += 1
            self._look_ahead()

    def _look_ahead(self) -> None:
        upcoming = self._upcoming
        for span in range(self._opened + len(upcoming), min(self._opened + UPCOMING, self._spans)):
            upcoming.append(self._reader(span, None))
        self._on_opened()
        for slot in self._slots:
            slot.reader.start(self._parsers)
        # Their first records are then ready when files end, which files of one size do together.
        for reader in islice(upcoming, 1 + sum(slot.reader.parsed for slot in self._slots)):
            reader.start(self._parsers)


def _position(opened: int, tracks: list[tuple[int, Json, Sequence[Json]]], k: int) -> Position:
    width, slots = len(tracks), []
    for turn, (span, mark, marks) in enumerate(tracks):
        given = len(range(turn, k, width))
        mark = marks[given - 1] if given else mark
        slots.append([span, mark if mark is None or isinstance(mark, list) else int(mark)])
    return [[opened, slots[k % width :] + slots[: k % width]]]

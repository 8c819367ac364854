"""The records of many files.

A span is a lane's part of one file. The state is `[spans opened, [[span, mark], ...]]`, with the open spans
in the order of their turns.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from asyncdata import checks
from asyncdata.errors import FormatError, blame, is_web, redact
from asyncdata.formats import Format, check_format, format_for
from asyncdata.formats.base import Blanks
from asyncdata.formats.choice import decoded, settles
from asyncdata.formats.placeholders import accepts_html
from asyncdata.order.randomness import permute
from asyncdata.order.shares import Share, share
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Downloader, operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.skip import ErrorBudget, OnError, check_on_error
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.threads import Threads
from asyncdata.sources.file_reader import FileReader
from asyncdata.sources.files import FileSource, Urls, check_access
from asyncdata.sources.layouts import check_layouts
from asyncdata.storage import Listing, Storage, Transfer, check_urls
from asyncdata.storage.read_ahead import ReadAhead

_SHUFFLED_INTERLEAVE = 8

_UPCOMING = 48
"""How many files may be fetched ahead of the open ones, if they are small enough to fit."""


def read(
    urls: Urls,
    format: str | Format | Callable[..., Iterable[Any]] | None = None,
    *,
    shuffle_files: bool = False,
    interleave: int | None = None,
    on_error: OnError = "raise",
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> Pipeline[Any]:
    """The records of many files, which are fetched ahead in ranges.

    Args:
        urls: A path, URL, folder, glob or brace range, or a list of them.
        format: A name such as "jsonl", a format object, or a function from a binary file to its
            records. By default each file's extension tells it.
        shuffle_files: Read the files in a new random order each epoch, instead of name order.
        interleave: Take records from this many files in turn. The default is 8 with `shuffle_files`, else 1.
        on_error: A `Skip` passes over a damaged record, or the damaged rest of a file. A file that cannot
            be fetched always raises.
        storage_options: Credentials and endpoints, spelled as in fsspec.
        transfer: How bytes are moved.
    """
    if interleave is not None:
        interleave = checks.whole("read's interleave", interleave)
    check_on_error("read", on_error)
    options = check_access("read", storage_options, transfer, urls := check_urls(urls))
    source = Read(urls, options, transfer, check_format(format), bool(shuffle_files), interleave, on_error)
    return Pipeline(Node(source))


@operator
class Read(FileSource, Downloader):
    name = "read"
    format: Format | None = None
    shuffle_files: bool = False
    interleave: int | None = None
    on_error: OnError = "raise"

    async def source_info(self, resources: Resources) -> Listing:
        listing = await super().source_info(resources)
        await self.check_listing(listing, resources)
        return listing

    async def check_listing(self, listing: Listing, resources: Resources) -> None:
        await check_layouts(listing, self.format, self.storage(resources), resources.threads)
        if self.format is None:  # A stray file must not stop the job hours later.
            await resources.threads.run(_check_formats, listing)

    def storage(self, resources: Resources) -> Storage:
        html = accepts_html(self.format) if any(map(is_web, self.urls)) else None
        return Storage.of(resources, self.storage_options, self.transfer, html)

    async def run(self, ctx: RunContext, state: Json) -> Chunks:
        listing = self.listing(ctx)
        spans = self._share(ctx)
        # Half of the memory is left for the records that the bytes turn into.
        ahead = ReadAhead(self.storage(ctx.resources), ctx.memory // 2, self._width, ctx.meter)
        blanks: Blanks = "anywhere" if not ctx.aligned else "at_end" if len(listing) == 1 else "nowhere"

        def open(place: int, mark: Json) -> FileReader:
            index, part = spans[place]
            file = listing[index]
            return FileReader(
                file, part, self._format_of(file.url, listing), mark, ahead, blanks, ctx.origins
            )

        budget = ErrorBudget(ctx, self, self.on_error)
        turns = Interleave(len(spans), self._width, state, open, ahead.top_up, ctx.resources.threads, budget)
        async with aclosing(ahead), aclosing(turns.chunks()) as chunks:
            async for chunk in chunks:
                yield chunk
        budget.finish(whole=state is None)

    def describe(self, replayed: bool) -> dict[str, Json]:
        format = self.format and self.format.describe()
        return {"format": format, "shuffle_files": self.shuffle_files, "interleave": self._width}

    def restate(self, saved: dict[str, Json], may_renumber: bool) -> dict[str, Json]:
        if self.format and "format" in saved and settles(self.format, saved["format"], may_renumber):
            return {**saved, "format": self.format.describe()}
        return saved

    def extent(self, ctx: RunContext, state: Json) -> tuple[int, int]:
        """For a progress bar: about how many bytes of a lane's files it has passed, and their total."""
        listing, spans = self.listing(ctx), self._share(ctx)
        sizes = np.maximum(listing.sizes, 0)
        for file, (start, stop) in spans.parts.items():
            sizes[file] = stop - start
        opened, slots = state or (0, [])
        done = int(sizes[spans.files[:opened]].sum())
        for place, mark in slots:
            file, part = spans[place]
            is_offset = (
                isinstance(mark, int) and self._format_of(listing[file].url, listing).first_byte(mark) == mark
            )
            done -= max(0, int(sizes[file]) - (mark - (part[0] if part else 0) if is_offset else 0))
        return done, int(sizes[spans.files].sum())

    def _format_of(self, url: str, listing: Listing) -> Format:
        format = format_for(url, self.format)
        return decoded(url, format) if url in listing.gzipped else format

    def _share(self, ctx: RunContext) -> Share:
        order = np.arange(len(listing := self.listing(ctx)))
        if self.shuffle_files:
            order = permute(ctx.key("order"), len(order), order)
        return share(listing.sizes, order, ctx.lane, ctx.lanes)

    @property
    def random(self) -> bool:
        return self.shuffle_files

    @property
    def _width(self) -> int:
        return self.interleave or (_SHUFFLED_INTERLEAVE if self.shuffle_files else 1)


def _check_formats(listing: Listing) -> None:
    endings = {file.url.rpartition("/")[2].partition(".")[2]: file.url for file in listing}
    for url in endings.values():
        format_for(url, None)


class _Slot:
    """An open span, and its records that are at hand."""

    def __init__(self, span: int, mark: Json, reader: FileReader) -> None:
        self.span, self.mark, self.reader = span, mark, reader
        self.items: list[Any] = []
        self.marks: Sequence[Json] = ()
        self.origins: list[Origin] = []

    def give(self, count: int) -> tuple[list[Any], tuple[int, Json, Sequence[Json]]]:
        """The next records, and what it takes to tell the slot's mark after any of them."""
        items, track = self.items[:count], (self.span, self.mark, self.marks[:count])
        if count:
            self.mark, self.marks = self.marks[count - 1], self.marks[count:]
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
        threads: Threads,
        budget: ErrorBudget,
    ) -> None:
        self._spans, self._open, self._on_opened = spans, open, opened
        self._threads, self._budget = threads, budget
        first = min(width, spans)
        state = state or (first, [(span, None) for span in range(first)])
        self._opened: int = state[0]
        self._first: list[tuple[int, Json]] = state[1]
        self._slots: deque[_Slot] = deque()
        self._upcoming: deque[FileReader] = deque()

    async def chunks(self) -> Chunks:
        slots = self._slots
        try:
            slots.extend(_Slot(span, mark, self._open(span, mark)) for span, mark in self._first)
            self._look_ahead()
            while slots:
                if slots[0].items:
                    yield self._round()
                else:
                    await self._refill(slots[0])
        finally:
            for reader in [*(slot.reader for slot in slots), *self._upcoming]:
                reader.close()

    def _round(self) -> Chunk:
        """As many turns as the records at hand allow."""
        slots, width = self._slots, len(self._slots)
        for slot in slots:
            if not slot.items and slot.reader.peek():
                slot.items, slot.marks, slot.origins = slot.reader.take()  # type: ignore[misc]
        total = min(len(slot.items) * width + turn for turn, slot in enumerate(slots))
        items: list[Any] = [None] * total
        origins: list[Origin] | None = [()] * total if slots[0].origins else None
        tracks = []
        for turn, slot in enumerate(slots):
            count = len(range(turn, total, width))
            if origins:
                origins[turn::width] = slot.origins[:count]
            items[turn::width], track = slot.give(count)
            tracks.append(track)
        slots.rotate(-total)
        self._budget.counts.seen += total
        self._budget.passed(total)
        return Chunk(items, partial(_position, self._opened, tracks), origins)

    async def _refill(self, slot: _Slot) -> None:
        await slot.reader.wait()
        parsed = slot.reader.take()
        if isinstance(parsed, tuple):
            slot.items, slot.marks, slot.origins = parsed
        elif isinstance(parsed, FormatError):  # Only damage is skipped: unlike a network fault, it recurs.
            self._budget.counts.seen += 1
            await self._budget.skip(parsed, f"a damaged part of {redact(slot.reader.url)}")
        elif parsed:
            blame(parsed, f"read, on {redact(slot.reader.url)}")
            raise parsed
        else:
            self._slots.popleft().reader.close()
            if self._upcoming:
                self._slots.appendleft(_Slot(self._opened, None, self._upcoming.popleft()))
                self._opened += 1
                self._look_ahead()

    def _look_ahead(self) -> None:
        upcoming = self._upcoming
        for span in range(self._opened + len(upcoming), min(self._opened + _UPCOMING, self._spans)):
            upcoming.append(self._open(span, None))
        self._on_opened()
        for slot in self._slots:
            slot.reader.start(self._threads)
        # Their first records are then ready when files end, which files of one size do together.
        for reader in islice(upcoming, 1 + sum(slot.reader.parsed for slot in self._slots)):
            reader.start(self._threads)


def _position(opened: int, tracks: list[tuple[int, Json, Sequence[Json]]], k: int) -> Position:
    width, slots = len(tracks), []
    for turn, (span, mark, marks) in enumerate(tracks):
        given = len(range(turn, k, width))
        mark = marks[given - 1] if given else mark
        slots.append([span, mark if mark is None or isinstance(mark, list) else int(mark)])
    return [[opened, slots[k % width :] + slots[: k % width]]]

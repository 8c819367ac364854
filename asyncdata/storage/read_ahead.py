"""Fetches ranges of files on the loop, ahead of the threads that parse them, within `memory`."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from asyncdata.runtime.metrics import Meter, retrying
from asyncdata.runtime.signals import Signal, running_loop, stop
from asyncdata.storage.file import File, is_local
from asyncdata.storage.storage import Storage

_FIRST_WINDOW = 16 << 20
MOST_WINDOW = 192 << 20
_RANGES_PER_WINDOW = 12
_LEAST_RANGE, _MOST_RANGE = 64 << 10, 4 << 20
"""Parsers are fed no more than a range at once."""


class Abandoned(Exception):
    """Raised in a parser's thread when nobody wants its bytes any more."""


class _Range:
    def __init__(self, size: int) -> None:
        self.size = size
        self.pieces: deque[memoryview] = deque()
        self.ended = False
        self.error: BaseException | None = None
        self.task: asyncio.Task[None] | None = None


class RangeStream:
    """Consecutive bytes of a file. The loop adds ranges at one end, and one thread uses them at the other."""

    def __init__(self, file: File, start: int, end: int | None) -> None:
        self.file, self.start = file, start
        self.end = end if file.size is None else min(file.size, file.size if end is None else end)
        self.requested: float = start
        self.held = 0
        self.ranges: deque[_Range] = deque()
        self.closed = False
        self.change = Signal()

    @property
    def unrequested(self) -> bool:
        return self.requested < (math.inf if self.end is None else self.end)


class ReadAhead:
    """Keeps a window of bytes requested for one reader, spread evenly over its next `width` files.

    The window grows with the bytes used, so that a short look or a resume fetches little. Once its ranges
    have their full size it grows fast only while they come late, as each new byte costs page faults.
    """

    def __init__(self, storage: Storage, memory: int, width: int, meter: Meter) -> None:
        self._storage, self._memory, self._width, self._meter = storage, memory, width, meter
        self._loop = asyncio.get_running_loop()
        self._streams: set[RangeStream] = set()
        self._unrequested: dict[str, deque[RangeStream]] = {}  # By file, in the order of need.
        self._held_for: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._held = self._growth = 0
        self._most = min(MOST_WINDOW, memory)
        self._calls: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._closed = self._is_woken = self._is_tentative = False
        self._early: dict[tuple[File, int, int | None], deque[_Range]] = {}
        """What was requested before the pass began, by file and edges, until such a stream asks for it."""
        self.received = 0

    def tentative(self, most: int) -> "ReadAhead":
        """One that fetches up to `most` bytes for a pass that may never be run. See `take_over`."""
        ahead = ReadAhead(self._storage.tentative(), self._memory, self._width, Meter())
        ahead._is_tentative, ahead._most, ahead._growth = True, min(most, self._most), most
        return ahead

    def take_over(self, early: "ReadAhead") -> None:
        """Use the ranges that a tentative one has requested.

        The window still begins small, so that new downloads do not slow the parsing of those.
        """
        self._early = {(stream.file, stream.start, stream.end): stream.ranges for stream in early._streams}
        self._held = sum(part.size for parts in self._early.values() for part in parts)
        for task in early._tasks:
            self._own(task)
        early._closed = True
        early._streams.clear()
        early._unrequested.clear()

    @property
    def file_share(self) -> int:
        """The memory for each open file, and for the one that is begun before another ends."""
        return self._memory // (self._width + 1)

    def add(self, stream: RangeStream, urgent: bool = False) -> None:
        if self._closed or stream.closed or (self._is_tentative and not _is_worth_keeping(stream.file)):
            self.drop(stream)
            return
        self._streams.add(stream)
        if self._early and stream.requested == stream.start:
            for early in self._early.pop((stream.file, stream.start, stream.end), ()):
                self._held -= early.size
                self._request(stream, early)
        if stream.unrequested:
            streams = self._unrequested.setdefault(stream.file.url, deque())
            streams.insert(0 if urgent else len(streams), stream)
            if urgent:
                self._unrequested = {stream.file.url: streams, **self._unrequested}

    def announce(self, streams: list[RangeStream]) -> None:
        """Add streams from a parser's thread."""
        for stream in streams:
            self._tell(self.add, stream)
        self._tell(self.top_up)

    def dismiss(self, stream: RangeStream) -> None:
        """Drop a stream from a parser's thread."""
        self._tell(self.drop, stream)

    def top_up(self) -> None:
        while self._unrequested and self._held + self._range_size() <= self._window():
            url = min(islice(self._unrequested, self._width), key=self._held_for.__getitem__)
            self._request(self._unrequested[url][0])

    def drop(self, stream: RangeStream) -> None:
        stream.closed = True
        self._streams.discard(stream)
        self._withdraw(stream)
        self._hold(stream, -stream.held)
        for part in list(stream.ranges):
            if part.task and not part.task.cancelling():
                part.task.cancel()
        stream.change.notify()

    async def aclose(self) -> None:
        self._closed = True
        self._early.clear()
        for stream in list(self._streams):
            self.drop(stream)
        await stop(self._tasks)

    def pieces(self, stream: RangeStream, added: bool) -> Iterator[memoryview]:
        """The stream's bytes, for a thread that may block."""
        if not added:
            self._tell(self.add, stream, True)
        try:
            offset: float = stream.start
            while offset < (math.inf if stream.end is None else stream.end):
                is_late = not (stream.ranges and stream.ranges[0].ended)
                if not stream.ranges:
                    self._tell(self._hurry, stream)
                self._block(stream, lambda: stream.ranges)
                part = stream.ranges[0]
                yield from self._drain(stream, part)
                offset += math.inf if stream.file.size is None else part.size
                self._tell(self._release, stream, stream.ranges.popleft().size, is_late)
        finally:
            self._tell(self.drop, stream)

    def _drain(self, stream: RangeStream, part: _Range) -> Iterator[memoryview]:
        while True:
            self._block(stream, lambda: part.pieces or part.ended)
            if not part.pieces:
                break
            piece = part.pieces.popleft()
            stream.change.notify()
            for start in range(0, len(piece), _MOST_RANGE):
                yield piece[start : start + _MOST_RANGE]
        if part.error:
            raise part.error

    def _block(self, stream: RangeStream, condition: Callable[[], object]) -> None:
        stream.change.block_until(lambda: condition() or stream.closed or self._closed)
        if stream.closed or self._closed:
            raise Abandoned

    def _tell(self, fn: Callable[..., None], *args: Any) -> None:
        """Calls that follow one another share a wake-up of the loop, as each costs the caller the GIL."""
        self._calls.append((fn, args))
        if not self._is_woken:
            self._is_woken = True
            call_soon = (
                self._loop.call_soon if running_loop() is self._loop else self._loop.call_soon_threadsafe
            )
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                call_soon(self._make_calls)

    def _make_calls(self) -> None:
        self._is_woken = False
        while self._calls:
            fn, args = self._calls.popleft()
            fn(*args)

    def _window(self) -> int:
        return min(_FIRST_WINDOW + self._growth, self._most)

    def _range_size(self) -> int:
        ranges = max(_RANGES_PER_WINDOW, self._width)  # Each open file gets one, whatever the window holds.
        return min(max(_LEAST_RANGE, self._window() // ranges), _MOST_RANGE)

    def _hurry(self, stream: RangeStream) -> None:
        """A range that a thread is waiting for never waits for room."""
        if stream in self._streams and stream.unrequested and not stream.ranges:
            self._request(stream)
        self.top_up()

    def _release(self, stream: RangeStream, size: int, was_late: bool) -> None:
        if not stream.closed:
            self._hold(stream, -size)
            is_narrow = self._range_size() < _MOST_RANGE
            self._growth += 2 * size if was_late or is_narrow else size // 16
            while self._early:  # The first files have been opened, so nothing will ask for the rest.
                self._held -= sum(part.size for part in self._early.popitem()[1])
            self.top_up()

    def _hold(self, stream: RangeStream, size: int) -> None:
        stream.held += size
        self._held += size
        self._held_for[stream.file.url] += size
        if not self._held_for[stream.file.url]:
            del self._held_for[stream.file.url]

    def _withdraw(self, stream: RangeStream) -> None:
        streams = self._unrequested.get(stream.file.url)
        if streams and stream in streams:
            streams.remove(stream)
            if not streams:
                del self._unrequested[stream.file.url]

    def _request(self, stream: RangeStream, early: _Range | None = None) -> None:
        start, size = int(stream.requested), early.size if early else self._range_size()
        if stream.file.size is None or stream.end is None:  # One request, which pauses when it is far ahead.
            end, stream.requested = stream.end, math.inf
        else:
            size = min(size, stream.end - start)
            end = stream.requested = start + size
        if not stream.unrequested:
            self._withdraw(stream)
        self._hold(stream, size)
        part = _Range(size)
        part.task = asyncio.create_task(self._fetch(stream, part, start, end, early))
        self._own(part.task)
        stream.ranges.append(part)
        stream.change.notify()

    def _own(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read(
        self, file: File, start: int, end: int | None, early: _Range
    ) -> AsyncGenerator[memoryview, None]:
        """An early range's bytes. If it has failed, the request is made again, and may then raise."""
        if early.task:
            await self._storage.wait_for(early.task, file, start)
        if early.ended and not early.error:
            while early.pieces:
                yield early.pieces.popleft()
            return
        early.pieces.clear()
        async with contextlib.aclosing(self._storage.read(file, start, end)) as pieces:
            async for piece in pieces:
                yield piece

    async def _fetch(
        self, stream: RangeStream, part: _Range, start: int, end: int | None, early: _Range | None
    ) -> None:
        retrying.set(self._meter)
        read = partial(self._read, early=early) if early else self._storage.read
        try:
            async with contextlib.aclosing(read(stream.file, start, end)) as pieces:
                async for piece in pieces:
                    self._meter.bytes += len(piece)
                    self.received += len(piece)
                    part.pieces.append(piece)
                    stream.change.notify()
                    if stream.file.size is None:
                        await stream.change.until(lambda: sum(map(len, list(part.pieces))) < part.size)
        except asyncio.CancelledError:
            part.error = Abandoned()
            raise
        except Exception as error:
            part.error = error
        finally:
            part.ended, part.task = True, None
            stream.change.notify()


def _is_worth_keeping(file: File) -> bool:
    """Without a version, a change would not show. A local file has no wait to save."""
    return file.version is not None and file.size is not None and not is_local(file.url)

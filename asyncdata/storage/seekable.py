"""A seekable file over ranges: which to fetch, how far ahead, and which to keep. It does no I/O itself."""

import io
from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol

from asyncdata.storage.read_ahead import MOST_WINDOW

CAPACITY = 32 << 20
"""The bytes that a file keeps for a second look, and also those that it requests ahead."""
BLOCK = 8 << 10
_MOST_RANGE = 4 << 20
_NEAR = 1 << 20
"""A longer jump is never part of a run."""
_MOST_RUNS = 64


class Download(Protocol):
    """A range that is on its way, in non-empty pieces."""

    def __next__(self) -> memoryview: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class _Run:
    """Reads that follow one another, whatever else is read in between."""

    start: int
    end: int
    due: int = 0
    """When it gets this far, more is requested."""


class BlockCache:
    """Any bytes of a file, each fetched once for as long as there is room.

    A file such as HDF5 is read in several runs at once. Each has its own read-ahead, a part of its length so
    far. So a short look costs little more than its bytes, and a seek disturbs nothing.

    Args:
        fetch: Begins a download.
        capacity: The most bytes to keep. Until the first seek, little is kept.
        head: How many bytes to request at once, for a reader that is expected to go straight through. Until
            it seeks, it then gets a wide read-ahead, whose memory `fetch` must bound.
    """

    def __init__(
        self, size: int, fetch: Callable[[int, int], Download], capacity: int = CAPACITY, head: int = 0
    ) -> None:
        self._size, self._fetch, self._capacity, self._head = size, fetch, capacity, head
        self._starts: list[int] = []
        """Of the blocks and the downloads, which never overlap."""
        self._blocks: OrderedDict[int, memoryview] = OrderedDict()
        self._downloads: OrderedDict[int, tuple[int, Download]] = OrderedDict()
        """By the next byte of each, its end. Like the blocks, they are in the order of their last use."""
        self._runs = [_Run(0, 0)]
        self._expected: list[tuple[int, int]] = []
        self._held = self._awaited = self._requested = 0
        self._room, self._has_sought = max(capacity, head), False

    def readinto(self, offset: int, view: memoryview) -> int:
        """Fill `view`, or as much of it as the file has."""
        at, stop = offset, min(offset + len(view), self._size)
        if at >= stop:
            return 0
        if self._head and not self._requested:
            self._begin(0, min(self._head, self._size))
        run = self._run_at(offset)
        while at < stop:
            run.end = max(run.end, at)
            if (start := self._holder(at)) is None or start not in self._blocks or at >= run.due:
                self._plan(run, at, stop)
                start = self._receive(at)
            self._blocks.move_to_end(start)
            part = self._blocks[start][at - start : stop - start]
            view[at - offset : at - offset + len(part)] = part
            at += len(part)
        run.end = max(run.end, stop)
        return stop - offset

    def expect(self, ranges: list[tuple[int, int]]) -> None:
        """Request the ranges that will be read next, as far as they fit, instead of guessing at them."""
        self._expected, room = [], self._capacity // 2
        for start, stop in ranges:
            if (stop := min(stop, self._size, start + room)) > start >= 0:
                self._request(start, stop, least=0, needed=stop)
                self._expected.append((start, stop))
                room -= stop - start

    def close(self) -> None:
        while self._downloads:
            self._withdraw(next(iter(self._downloads))).close()
        self._blocks.clear()
        self._starts.clear()

    @property
    def _is_straight(self) -> bool:
        return bool(self._head) and not self._has_sought

    def _run_at(self, offset: int) -> _Run:
        for place, run in enumerate(self._runs):
            near = _NEAR if self._is_straight else min(_NEAR, 2 * BLOCK + (run.end - run.start) // 4)
            if max(run.start, run.end - near) <= offset <= run.end + near:
                del self._runs[place]
                break
        else:
            run = _Run(offset, offset)
        if not self._has_sought and (self._runs or offset < run.end):
            self._has_sought, self._room = True, max(self._room, self._awaited)
        self._runs[:] = run, *self._runs[: _MOST_RUNS - 1]
        return run

    def _window(self, run: _Run) -> int:
        if any(start <= run.end <= stop for start, stop in self._expected):
            return 0
        length = run.end - run.start
        if self._is_straight:
            return min(self._head + 2 * length, MOST_WINDOW)
        # Runs share the room by their lengths, so that all use up their shares in about the same time.
        share = self._capacity * length // (1 + sum(each.end - each.start for each in self._runs))
        return min(int(length * min(2, 0.25 + length / (4 << 20))), share * 3 // 4)

    def _plan(self, run: _Run, at: int, stop: int) -> None:
        """Request what is missing of a read, and of the window after it."""
        holder = self._holder(at)
        if self._is_straight:  # What it has skipped would take up the source's memory.
            for start in [start for start, (end, _) in self._downloads.items() if end <= at]:
                self._withdraw(start).close()
        elif holder is not None and holder in self._downloads and at - holder > self._capacity // 2:
            self._withdraw(holder).close()  # What lies on the way there would not fit.
            holder = None
        needed = min(stop, at + max(self._capacity // 2, BLOCK))
        if holder is not None and needed <= run.due:
            return
        window, first, grain = self._window(run), at, BLOCK
        if holder is None:
            # A file that fits is never fetched twice, so many small looks may as well be fewer large ones.
            grain = max(BLOCK, self._requested // 32) if self._size <= self._capacity else BLOCK
            first -= at % grain
        last = min(needed + window + -(needed + window) % grain, self._size)
        run.due = at + max(window // 4, BLOCK)
        wanted = self._request(first, last, least=window // 8, needed=needed)
        for start in [start for start in self._downloads if start not in wanted]:
            if self._awaited > self._room and not self._is_straight:
                self._withdraw(start).close()

    def _request(self, at: int, last: int, least: int, needed: int) -> set[int]:
        """Begin downloads for the gaps of a range, and return the starts of all that lie in it."""
        wanted = set()
        while at < last:
            if (start := self._holder(at)) is None:
                later = bisect_right(self._starts, at)
                edge = self._starts[later] if later < len(self._starts) else self._size
                if at >= needed and last < edge and last - at < min(least, _MOST_RANGE):
                    break  # It can wait until it is worth a request.
                self._begin(start := at, min(last, edge, at + _MOST_RANGE))
            if start in self._downloads:
                self._downloads.move_to_end(start)
                wanted.add(start)
            at = self._end_of(start)
        return wanted

    def _begin(self, start: int, stop: int) -> None:
        self._await(start, stop, self._fetch(start, stop))
        self._requested += stop - start

    def _receive(self, at: int) -> int:
        """The start of the block that has this byte, once it has arrived."""
        while (start := self._holder(at)) not in self._blocks:
            assert start is not None
            stop, download = self._end_of(start), self._withdraw(start)
            try:
                if (piece := next(download, None)) is None:
                    raise EOFError(f"the file ends at byte {start:,}, and not at {self._size:,}")
                if start + len(piece) == stop:
                    next(download, None)  # It may still fail, and only its end frees its connection.
            except BaseException:
                download.close()
                raise
            if start + len(piece) < stop:
                self._await(start + len(piece), stop, download)
            else:
                download.close()
            self._keep(start, piece)
        assert start is not None
        return start

    def _keep(self, start: int, piece: memoryview) -> None:
        self._held += len(piece)
        most = self._capacity if self._has_sought else self._capacity // 32
        while self._held > most and self._blocks:
            oldest, block = self._blocks.popitem(last=False)
            del self._starts[bisect_right(self._starts, oldest) - 1]
            self._held -= len(block)
        self._blocks[start] = piece
        insort(self._starts, start)

    def _await(self, start: int, stop: int, download: Download) -> None:
        self._downloads[start] = stop, download
        insort(self._starts, start)
        self._awaited += stop - start

    def _withdraw(self, start: int) -> Download:
        del self._starts[bisect_right(self._starts, start) - 1]
        stop, download = self._downloads.pop(start)
        self._awaited -= stop - start
        return download

    def _holder(self, at: int) -> int | None:
        """The start of the block or download that has this byte."""
        place = bisect_right(self._starts, at)
        return self._starts[place - 1] if place and at < self._end_of(self._starts[place - 1]) else None

    def _end_of(self, start: int) -> int:
        return start + len(self._blocks[start]) if start in self._blocks else self._downloads[start][0]


class Content(Protocol):
    def readinto(self, offset: int, view: memoryview) -> int: ...

    def close(self) -> None: ...


class RawFile(io.RawIOBase):
    """A read is short only at the end, so that no reader can tell how the bytes were cut."""

    mode = "rb"

    def __init__(self, name: str, size: int | None, content: Content) -> None:
        self.name, self.size, self.offset = name, size, 0
        self._failure: Exception | None = None
        self._content = content

    @property
    def failure(self) -> Exception | None:
        """Why a read has failed, which a library in between may have hidden. Later reads raise it too.

        Each is a copy. A traceback leads to that library's objects, and those back here in C, where the
        collector cannot follow. HDF5 would then crash at the exit, as it closes what is left.
        """
        return copy(self._failure)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.size is not None

    def tell(self) -> int:
        return self.offset

    def seek(self, offset: int, whence: int = 0) -> int:
        if (offset := offset + (0, self.offset, self.size or 0)[whence]) < 0:
            raise OSError("cannot seek to before the start of the file")
        self.offset = offset
        return offset

    def expect(self, ranges: list[tuple[int, int]]) -> None:
        if isinstance(self._content, BlockCache):
            self._content.expect(ranges)

    def readall(self) -> bytes:
        if self.size is None:
            return super().readall()
        self.readinto(rest := bytearray(max(0, self.size - self.offset)))
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        if failure := self.failure:
            raise failure
        try:
            count = self._content.readinto(self.offset, memoryview(buffer).cast("B"))
        except Exception as error:
            self._failure = copy(error)
            raise
        self.offset += count
        return count

    def close(self) -> None:
        self._content.close()
        super().close()

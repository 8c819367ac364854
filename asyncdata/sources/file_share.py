"""A lane's files as `order.shares.share` gives them, without arrays of all the files."""

from bisect import bisect_left, bisect_right
from functools import cached_property

import numpy as np

from asyncdata.order.randomness import Ints, permute
from asyncdata.order.shares import Span
from asyncdata.storage import Listing

_STEP = 1 << 14


class FileShare:
    """One lane's spans, in reading order. `key` shuffles the files.

    Only several lanes of shuffled files need a pass over the sizes, to find where the lane's bytes lie.
    """

    def __init__(self, listing: Listing, key: int | None, lane: int, lanes: int) -> None:
        self._listing, self._key = listing, key
        self._places: range | Ints = range(len(listing))
        self._ahead = -1, np.empty(0, np.int64)
        self.parts: dict[int, tuple[int, int]] = {}
        if lanes == 1:
            return
        total = listing.summary()["bytes"]
        low, high = total * lane // lanes, total * (lane + 1) // lanes
        edges, empty = self._search(low, high) if key is None else self._scan(low, high)
        self._places = range(edges[0][0], edges[1][0] + 1) if low < high else range(0)
        for place, end in edges if low < high else ():
            [file] = self._files_at(np.array([place])).tolist()
            start = end - (listing[file].size or 0)
            if start < low or end > high:
                self.parts[file] = max(low - start, 0), min(high, end) - start
        if len(empty):
            run = np.arange(self._places.start, self._places.stop)
            sized = np.setdiff1d(run, empty, assume_unique=True)
            self._places = np.insert(sized, sized.searchsorted(mine := empty[lane::lanes]), mine)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, place: int) -> Span:
        step, within = divmod(range(len(self))[place], _STEP)
        if (ahead := self._ahead)[0] != step:
            ahead = self._ahead = step, self._files_at(self._places[step * _STEP : (step + 1) * _STEP])
        file = int(ahead[1][within])
        return Span(file, self.parts.get(file))

    @cached_property
    def files(self) -> Ints:
        return self._files_at(self._places)

    def _files_at(self, places: range | Ints) -> Ints:
        found = np.arange(places.start, places.stop) if isinstance(places, range) else places
        return found if self._key is None else permute(self._key, len(self._listing), found)

    def _search(self, low: int, high: int) -> tuple[list[tuple[int, int]], Ints]:
        """Place and end of the files with the lane's first and last byte, and the empty ones' places."""
        end, places = self._listing.end, range(len(self._listing))
        edges = [bisect_right(places, low, key=end), bisect_left(places, high, key=end)] if low < high else []
        return [(place, end(place)) for place in edges], self._listing.empty

    def _scan(self, low: int, high: int) -> tuple[list[tuple[int, int]], Ints]:
        """The same in shuffled order."""
        listing, sizes = self._listing, self._listing.sizes
        edges, empty, passed = [], [np.empty(0, np.int64)], 0
        for start in range(0, len(listing), _STEP):
            some = sizes[self._files_at(range(start, min(start + _STEP, len(listing))))]
            ends = passed + np.maximum(some, 0).cumsum()
            for byte in (low, high - 1):
                if passed <= byte < ends[-1]:
                    at = int(ends.searchsorted(byte, "right"))
                    edges.append((start + at, int(ends[at])))
            empty.append(start + np.flatnonzero(some <= 0))
            if (passed := int(ends[-1])) >= high and not len(listing.empty):
                break
        return edges, np.concatenate(empty)

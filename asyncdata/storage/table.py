"""Many entries in little memory."""

import heapq
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from asyncdata.storage.backends.base import Entry
from asyncdata.storage.urls import common_start, folder_of

Rows = NDArray[np.int64]

STEP = 4096


class _Texts:
    """Many strings in one buffer, which saves some 60 bytes each."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array("q", [0])

    def extend(self, texts: Iterable[str]) -> None:
        parts = [text.encode("utf-8", "surrogatepass") for text in texts]
        self._ends.extend(islice(accumulate(map(len, parts), initial=len(self._data)), 1, None))
        self._data += b"".join(parts)

    def __getitem__(self, row: int) -> str:
        return self._data[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogatepass")

    def take(self, rows: Rows) -> list[str]:
        data, ends = self._data, np.frombuffer(self._ends, np.int64)
        spans = zip(ends[rows].tolist(), ends[rows + 1].tolist(), strict=True)
        return [data[start:end].decode("utf-8", "surrogatepass") for start, end in spans]


class Table:
    """Entries by row, in the order they were added. The start that a page's URLs share is kept once."""

    def __init__(self) -> None:
        self._starts: list[str] = []
        self._start_of = array("i")
        self._rests, self._versions = _Texts(), _Texts()
        self._sizes, self._times = array("q"), array("d")

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, page: Sequence[Entry]) -> range:
        """Keep some entries, and give their rows."""
        first, urls = len(self), [entry.url for entry in page]
        start = folder_of(urls[0]) if len(urls) == 1 else common_start(urls)
        if self._starts[-1:] != [start]:
            self._starts.append(start)
        self._start_of.extend([len(self._starts) - 1] * len(page))
        self._rests.extend(url[len(start) :] for url in urls)
        self._versions.extend(entry.version or "" for entry in page)
        self._sizes.extend([-1 if entry.size is None else entry.size for entry in page])
        self._times.extend([entry.modified for entry in page])
        return range(first, len(self))

    def url(self, row: int) -> str:
        return self._starts[self._start_of[row]] + self._rests[row]

    def urls(self, rows: Rows) -> list[str]:
        starts, places = self._starts, np.frombuffer(self._start_of, np.intc)[rows].tolist()
        return [starts[place] + rest for place, rest in zip(places, self._rests.take(rows), strict=True)]

    def versions(self, rows: Rows) -> list[str]:
        """Empty where unknown."""
        return self._versions.take(rows)

    def sizes(self, rows: Rows) -> NDArray[np.int64]:
        """-1 where unknown."""
        return np.frombuffer(self._sizes, np.int64)[rows]

    def times(self, rows: Rows) -> NDArray[np.float64]:
        return np.frombuffer(self._times, np.float64)[rows]

    def merge(self, runs: Sequence[range]) -> Iterator[int]:
        """The rows of sorted runs in the order of their URLs, with each URL once."""
        tangle: list[range] = []
        reach = ""
        for run in sorted(runs, key=lambda run: self.url(run[0])):
            if self.url(run[0]) > reach:
                yield from self._untangle(tangle)
                tangle = []
            tangle.append(run)
            reach = max(reach, self.url(run[-1]))
        yield from self._untangle(tangle)

    def _untangle(self, runs: list[range]) -> Iterator[int]:
        if len(runs) == 1:
            yield from runs[0]
            return
        last = None
        for url, row in heapq.merge(*(zip(map(self.url, run), run, strict=True) for run in runs)):
            if url != last:
                last = url
                yield row


def steps(rows: Rows) -> Iterator[Rows]:
    """A few rows at a time, so that their strings never all exist at once."""
    return (rows[start : start + STEP] for start in range(0, len(rows), STEP))

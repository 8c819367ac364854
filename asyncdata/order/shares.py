"""Which bytes of which files a lane reads, and which items stand for all.

It is pure, and saved states depend on it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.order.randomness import Ints

_GOLDEN = 0x9E3779B97F4A7C15


class Span(NamedTuple):
    """A lane's part of one file."""

    file: int
    part: tuple[int, int] | None
    """The lane's bytes of a file that it shares with others, or None for the whole file."""


@dataclass(frozen=True)
class Share:
    """One lane's spans, in reading order."""

    files: Ints
    parts: dict[int, tuple[int, int]]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, place: int) -> Span:
        file = int(self.files[place])
        return Span(file, self.parts.get(file))


def share(sizes: Ints, order: Ints, lane: int, lanes: int) -> Share:
    """Lay the files end to end in `order`, and give the lane its equal run of the bytes.

    A file of unknown size (-1), or without bytes, goes to one lane whole.
    """
    sizes = sizes[order]
    lengths = np.maximum(sizes, 0)
    ends = np.cumsum(lengths)
    starts = ends - lengths
    total = int(lengths.sum())
    low, high = total * lane // lanes, total * (lane + 1) // lanes
    chosen = np.minimum(ends, high) > np.maximum(starts, low)
    parts = {
        int(order[i]): (max(low - int(starts[i]), 0), min(high, int(ends[i])) - int(starts[i]))
        for i in np.flatnonzero(chosen & ((starts < low) | (ends > high)))
    }
    chosen[np.flatnonzero(sizes <= 0)[lane::lanes]] = True
    return Share(order[chosen], parts)


def dealt(first: int, count: int, part: tuple[int, int], size: int) -> NDArray[np.intp]:
    """Which of `count` records, numbered from `first`, go to the lane with this part of their file.

    This shares a file that cannot be entered midway. Each record stands for a point in the file, a golden
    ratio further on than the one before, which spreads any run of records evenly over any parts.
    """
    points = (np.arange(first, first + count, dtype=np.uint64) * np.uint64(_GOLDEN)) >> np.uint64(2)
    low, high = (np.uint64((edge << 62) // size) for edge in part)
    return np.flatnonzero((points >= low) & (points < high))


def dealt_home(number: int, size: int) -> int:
    """The byte of its file that a part must hold to be `dealt` the record of this number."""
    point = (number * _GOLDEN % (1 << 64)) >> 2
    return ((point + 1) * size - 1) >> 62


def spread(size: int, most: int = 16) -> list[int]:
    """Up to `most` indexes below `size`, evenly from the first to the last."""
    count = min(size, most)
    return [n * (size - 1) // max(1, count - 1) for n in range(count)]

"""Which blocks of which files a lane reads, and in what order. It is pure, and saved states depend on it."""

from typing import NamedTuple

import numpy as np

from asyncdata.order.randomness import Ints, derive, permute
from asyncdata.order.shares import share

_LARGEST, _SMALLER, _SMALLEST = 1792 << 10, 640 << 10, 4 << 10
_FEWEST = 320
"""A batch of 256 from so many blocks of sorted photos has three quarters of a full shuffle's classes."""
_PAGE = 256
"""So many places are worked out at once."""
_RUN, _STEP = 32, 1 << 15
"""The files whose blocks are summed up, and those that are counted at once."""


def default_size(total: int, lanes: int) -> int:
    """The size of a block, for so many bytes of data.

    Smaller blocks mix better, but each costs a request, and a sample or so that its neighbour fetches too.
    So they shrink only so far for a lane that would have few, and further only if all the data is small.
    """
    for_lane = min(max(total // (lanes * _FEWEST), _SMALLER), _LARGEST)
    return max(min(for_lane, total // _FEWEST), _SMALLEST)


class Block(NamedTuple):
    file: int
    edges: tuple[int, int] | None
    """Its bytes, or None for a file that cannot be entered midway."""
    part: tuple[int, int] | None
    """The lane's bytes of a block or file that it shares with others."""


class BlockTable:
    """Numbers the blocks of all files. Those of one file are equal, and as near to the size as can be."""

    def __init__(self, sizes: Ints, block_sizes: Ints) -> None:
        """A file without bytes, or whose block size is 0, has no blocks. One block size may stand for all.

        It keeps a number only for each run of files, since there may be a hundred million.
        """
        self.sizes, self._block_sizes = sizes, block_sizes
        whole, totals = [np.zeros(0, np.int64)], [np.zeros(1, np.int64)]
        for start in range(0, len(sizes), _STEP):
            counts = self._counts(slice(start, start + _STEP))
            whole.append(start + np.flatnonzero(counts == 0))
            totals.append(np.add.reduceat(counts, np.arange(0, len(counts), _RUN)))
        self.whole, self._firsts = np.concatenate(whole), np.concatenate(totals).cumsum()

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _counts(self, files: slice | Ints) -> Ints:
        sizes = self.sizes[files]
        block = self._block_sizes[0 if len(self._block_sizes) == 1 else files]
        counts: Ints = np.maximum((sizes + block // 2) // np.maximum(block, 1), 1)
        return counts * ((sizes > 0) & (block > 0))

    def blocks(self, numbers: Ints) -> list[Block]:
        runs = self._firsts.searchsorted(numbers, "right") - 1
        # The last run is filled up with the last file, and no number reaches those copies.
        files = np.minimum(runs[:, None] * _RUN + np.arange(_RUN), len(self.sizes) - 1)
        counts = self._counts(files)
        ends = self._firsts[runs, None] + counts.cumsum(axis=1)
        at = np.arange(len(numbers)), (ends <= numbers[:, None]).sum(axis=1)
        columns = files[at], self.sizes[files[at]], numbers - (ends - counts)[at], counts[at]
        return [
            Block(file, (size * n // count, size * (n + 1) // count), None)
            for file, size, n, count in zip(*(column.tolist() for column in columns), strict=True)
        ]


class LaneBlocks:
    """One lane's blocks, by their place in its order.

    The permuted blocks are dealt in turn. Those that are too few for another turn are divided by their bytes,
    and so are the files without blocks. So lanes are about equal, however few the blocks.
    """

    def __init__(self, table: BlockTable, key: int, lane: int, lanes: int) -> None:
        self._table, self._key, self._lane, self._lanes = table, key, lane, lanes
        self._turns = len(table) // lanes
        left = table.blocks(permute(key, len(table), np.arange(self._turns * lanes, len(table))))
        lengths = np.array(
            [stop - start for _, edges, _ in left if edges for start, stop in [edges]], np.int64
        )
        spans = share(lengths, np.arange(len(left)), lane, lanes)
        self._left = [left[spans[n].file]._replace(part=spans[n].part) for n in range(len(spans))]
        whole = table.whole[permute(key, len(table.whole), np.arange(len(table.whole)))]
        self._whole = share(table.sizes, whole, lane, lanes)
        self._first, self._page = 0, list[Block]()

    def __len__(self) -> int:
        return self._turns + len(self._left) + len(self._whole)

    def __getitem__(self, place: int) -> Block:
        if not 0 <= place - self._first < len(self._page):
            places = np.arange(place, min(place + _PAGE, len(self)))
            # A second permutation spreads the three kinds over the epoch.
            numbers = permute(derive(self._key, self._lane), len(self), places)
            turns = numbers[numbers < self._turns] * self._lanes + self._lane
            dealt = iter(self._table.blocks(permute(self._key, len(self._table), turns)))
            self._first = place
            self._page = [
                next(dealt) if n < 0 else self._divided(n) for n in (numbers - self._turns).tolist()
            ]
        return self._page[place - self._first]

    def _divided(self, number: int) -> Block:
        if number < len(self._left):
            return self._left[number]
        file, part = self._whole[number - len(self._left)]
        return Block(file, None, part)

"""Which documents share a block. A state counts the blocks, so this rule is a part of its format."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

_TRIES = 48
"""How many pairs are tried for the end of a block."""


def best_fit(sizes: Sequence[int], length: int, begun: int = 0) -> list[list[int]]:
    """The indexes of the sizes in each block. The last block has what was left over.

    The first `begun` documents begin the first block. Each block takes the longest documents that fit, and
    ends with two instead of one where those fit better.
    """
    waiting = sorted(range(begun, len(sizes)), key=sizes.__getitem__)
    ascending = [sizes[index] for index in waiting]
    blocks, block, room = [], list(range(begun)), length - sum(sizes[:begun])
    while block or waiting:
        while fitting := bisect_right(ascending, room):
            for place in _next(ascending, fitting, room) if block else [fitting - 1]:
                room -= ascending.pop(place)
                block.append(waiting.pop(place))
        blocks.append(block)
        block, room = [], length
    return blocks


def _next(ascending: list[int], fitting: int, room: int) -> tuple[int, ...]:
    """The places of the documents to add, last first."""
    longest = ascending[fitting - 1]
    best: tuple[int, ...] = (fitting - 1,)
    if longest == room or 2 * longest < room:
        return best
    # From the middle outwards, which saves the shortest documents for the smallest gaps.
    high = min(bisect_left(ascending, room / 2), fitting - 1)
    low, gap = high - 1, room - longest
    for _ in range(_TRIES):
        if low < 0 or high >= fitting or not gap:
            break
        if (left := room - ascending[low] - ascending[high]) < 0:
            low -= 1
        else:
            if left < gap:
                best, gap = (high, low), left
            high += 1
    return best

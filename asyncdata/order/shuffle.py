"""The order of a sliding shuffle. It is pure, and saved states depend on it.

With a buffer of N, item i draws a key: from [N, 2N) for the first N items, and from [i, i + 2N) after
that. Items leave in order of (key, i), as soon as no later item can come before them. So about N are held,
and whatever has not left yet lies less than 2N before the last key delivered. A position is that
(key, i), with the input's position at that earlier place.
"""

from typing import Any

import numpy as np

from asyncdata.order.randomness import Ints, draw

_LEAST_PLAN = 16_384


class ShuffleOrder:
    """The order in which indexes leave. It does not depend on the items, so it is worked out in bulk."""

    def __init__(self, seed: int, buffer: int, last_key: int, last_index: int) -> None:
        self.last_key, self._last_index = last_key, last_index
        self._seed, self._buffer = seed, buffer
        self._planned = max(last_key, buffer)  # The keys below this are planned, or never occur.
        self._keys = self._indexes = np.empty(0, np.int64)

    def due(self, arrived: int) -> tuple[Ints, Ints]:
        """The keys and indexes that leave once this many items have arrived."""
        if arrived >= self._planned:
            low, high = self._planned, arrived + max(self._buffer, _LEAST_PLAN)
            indexes = np.arange(reopen_at(self._buffer, low), high)
            keys = self._key(indexes)
            keys, indexes = _sorted(keys, indexes, (keys >= low) & (keys < high) & ~self._left(keys, indexes))
            self._keys = np.concatenate([self._keys, keys])
            self._indexes = np.concatenate([self._indexes, indexes])
            self._planned = high
        cut = int(np.searchsorted(self._keys, arrived, "right"))
        if cut and self._indexes[cut - 1] == arrived:  # The very next item may draw its own index.
            cut -= 1
        due = self._keys[:cut], self._indexes[:cut]
        self._keys, self._indexes = self._keys[cut:], self._indexes[cut:]
        return due

    def rest(self, total: int) -> tuple[Ints, Ints]:
        """Those that are not yet due when the input ends."""
        indexes = np.arange(reopen_at(self._buffer, total), total)
        keys = self._key(indexes)
        return _sorted(keys, indexes, (keys > total) & ~self._left(keys, indexes))

    def delivered(self, indexes: Ints) -> Ints:
        """Those that had left before the resume."""
        return indexes.compress(self._left(self._key(indexes), indexes))

    def _key(self, indexes: Ints) -> Ints:
        n = self._buffer
        offsets = (draw(self._seed, indexes) % np.uint64(2 * n)).astype(np.int64)
        return np.where(indexes < n, n + offsets // 2, indexes + offsets)

    def _left(self, keys: Ints, indexes: Ints) -> Any:
        return (keys < self.last_key) | ((keys == self.last_key) & (indexes <= self._last_index))


def _sorted(keys: Ints, indexes: Ints, chosen: Any) -> tuple[Ints, Ints]:
    """The chosen keys and their rising indexes, in their order of leaving."""
    keys, indexes = keys[chosen], indexes[chosen]
    bits = len(keys).bit_length()
    if len(keys) and int(keys.max()) >> (63 - bits):
        order = np.argsort(keys, kind="stable")
    else:  # Sorting plain numbers is several times faster, so each key carries its place in its low bits.
        order = np.sort(keys << bits | np.arange(len(keys))) & (1 << bits) - 1
    return keys[order], indexes[order]


def reopen_at(buffer: int, key: int) -> int:
    """The first index that can draw `key` or more."""
    return max(0, key - 2 * buffer + 1)


def locate(buffer: int, keys: Ints, indexes: Ints, k: int) -> tuple[list[int], int]:
    key = int(keys[k - 1])
    return [key, int(indexes[k - 1])], reopen_at(buffer, key)

"""A sliding shuffle that resumes from two numbers.

With a buffer of N, item i draws a key: from [N, 2N) for the first N items, and from [i, i + 2N) after
that. Items leave in order of (key, i), as soon as no later item can come before them. So about N are held,
and whatever has not left yet lies less than 2N before the last key delivered. A position is that
(key, i), with the input's position at that earlier place.
"""

from functools import partial
from typing import Any

import numpy as np

from asyncdata.core import checks
from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.node import Inlet, Node, at
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Keeping
from asyncdata.core.randomness import Ints, draw

_LEAST_PLAN = 16_384
_MOST_BUFFER = 1 << 60  # Keys are 64-bit integers.


def shuffle(buffer: int) -> Keeping:
    """Shuffle within a sliding window of about `buffer` items per lane, anew in each epoch.

    A resume reads up to twice `buffer` items again. `shuffle(0)` changes nothing.
    """
    return Keeping(_Shuffle(min(checks.whole("shuffle's buffer", buffer, least=0), _MOST_BUFFER)))


@operator
class _Shuffle(Operator):
    name = "shuffle"
    buffer: int

    async def run(self, ctx: Scope, own: Json, source: Inlet) -> Chunks:
        if not self.buffer:
            async for items in source:
                yield source.output(items, at(range(source.count - len(items) + 1, source.count + 1)))
            return
        plan = _Plan(ctx.key("shuffle", source.node.draws, ctx.lane), self.buffer, *(own or (0, -1)))
        source.count_from(_reopen_at(self.buffer, plan.last_key))
        held = _Ring(source.count, 2 * self.buffer)

        def release(keys: Ints, indexes: Ints) -> Any:
            return source.output(held.take(indexes), partial(_locate, self.buffer, keys, indexes))

        step = 1
        async for items in source:
            first, step = source.count - len(items), max(step, len(items))
            held.add(items)
            if first <= plan.last_key:
                held.take(plan.delivered(np.arange(first, source.count)))
            keys, indexes = plan.due(source.count)
            if len(keys):
                yield release(keys, indexes)
        keys, indexes = plan.rest(source.count)
        for start in range(0, len(keys), step):
            yield release(keys[start : start + step], indexes[start : start + step])

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"buffer": self.buffer}

    def length(self, ctx: Scope, source: Node) -> int | None:
        return source.length(ctx)

    @property
    def replays(self) -> bool:
        return self.buffer > 0

    @property
    def random(self) -> bool:
        return self.buffer > 0


class _Ring:
    """Items by index, of which only the last `span` are still wanted when more are added."""

    def __init__(self, first: int, span: int) -> None:
        self._first, self._end, self._span = first, first, span
        self._slots = np.empty(1, object)

    def add(self, items: list[Any]) -> None:
        low, end = max(self._first, self._end - self._span), self._end + len(items)
        if end - low > len(self._slots):
            old, kept = self._slots, np.arange(low, self._end)
            self._slots = np.empty(1 << (end - low).bit_length(), object)  # A power of two, for masking.
            self._slots[kept & len(self._slots) - 1] = old[kept & len(old) - 1]
        new, start = np.fromiter(items, object, len(items)), self._end % len(self._slots)
        fitting = min(len(new), len(self._slots) - start)
        self._slots[start : start + fitting], self._slots[: len(new) - fitting] = new[:fitting], new[fitting:]
        self._end = end

    def take(self, indexes: Ints) -> list[Any]:
        places = indexes & len(self._slots) - 1
        items: list[Any] = self._slots.take(places).tolist()
        self._slots[places] = None
        return items


class _Plan:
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
            indexes = np.arange(_reopen_at(self._buffer, low), high)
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
        indexes = np.arange(_reopen_at(self._buffer, total), total)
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


def _reopen_at(buffer: int, key: int) -> int:
    """The first index that can draw `key` or more."""
    return max(0, key - 2 * buffer + 1)


def _locate(buffer: int, keys: Ints, indexes: Ints, k: int) -> tuple[Json, int]:
    key = int(keys[k - 1])
    return [key, int(indexes[k - 1])], _reopen_at(buffer, key)

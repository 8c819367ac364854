"""The order of a mixture by items, at any place, without walking up to it. It is pure.

Source i gives its item number g at the time (g + u) / weight, with a random u below 1, or without weights at
the time g. Items come in the order of their times, and then of their sources.
"""

import math
from collections.abc import Sequence

import numpy as np

from asyncdata.order.randomness import Ints, draw, uniform

ENDLESS = 1 << 62


class Clocks:
    """Each source goes on with its item number `given`, and has so many `left`."""

    def __init__(
        self, weights: Sequence[float] | None, keys: Sequence[int], given: Sequence[int], left: Sequence[int]
    ) -> None:
        self._random, self._weights = weights is not None, weights or [1.0] * len(keys)
        self._keys, self._given, self._left = keys, given, left
        self._drawn = [i for i, weight in enumerate(self._weights) if weight and left[i]]
        self.length = min(ENDLESS, sum(left[i] for i in self._drawn))

    def time(self, source: int, count: int) -> float:
        """When a source gives its next item, after so many."""
        number = self._given[source] + count
        return (number + self._random * uniform(self._keys[source], number)) / self._weights[source]

    def before(self, time: float, source: int = 0) -> list[int]:
        """How many items each source gives before `source` has a turn at `time`."""
        counts = [0] * len(self._keys)
        for i in self._drawn:
            count = min(self._left[i], max(0, math.floor(time * self._weights[i]) - self._given[i] - 1))
            while count < self._left[i] and (self.time(i, count), i) < (time, source):
                count += 1
            counts[i] = count
        return counts

    def counts(self, place: int) -> list[int]:
        """How many of the first so many items each source gives."""
        counts = self._near(place)
        for _ in range(place - sum(counts)):
            alive = (i for i in self._drawn if counts[i] < self._left[i])
            counts[min(alive, key=lambda i: self.time(i, counts[i]))] += 1
        return counts

    def at(self, places: Ints) -> tuple[Ints, Ints]:
        """The source of each of some rising places, and the item's count in it."""
        far = np.flatnonzero(np.diff(places) > 256 * len(self._drawn)) + 1
        sources, counts = zip(*map(self._merged, np.split(places, far)), strict=True)
        return np.concatenate(sources), np.concatenate(counts)

    def _merged(self, places: Ints) -> tuple[Ints, Ints]:
        lows, highs = self._near(int(places[0])), self.counts(int(places[-1]) + 1)
        counts = [np.arange(lows[i], highs[i]) for i in self._drawn]
        times = []
        for i, some in zip(self._drawn, counts, strict=True):
            numbers = some + self._given[i]
            parts = (draw(self._keys[i], numbers) >> np.uint64(11)) / (1 << 53) if self._random else 0
            times.append((numbers + parts) / self._weights[i])
        order = np.argsort(np.concatenate(times), kind="stable")[places - sum(lows)]
        return np.repeat(self._drawn, list(map(len, counts)))[order], np.concatenate(counts)[order]

    def _near(self, place: int) -> list[int]:
        """The counts at a place that is at most two items a source before this one."""
        target, total, time, rate = place - len(self._drawn), 0.0, 0.0, 0.0
        if target <= 0:
            return [0] * len(self._keys)
        # Without the random parts, each source gives items evenly from its start to its end.
        changes = [(self._given[i] / self._weights[i], self._weights[i]) for i in self._drawn]
        changes += [
            ((self._given[i] + self._left[i]) / self._weights[i], -self._weights[i]) for i in self._drawn
        ]
        for moment, change in sorted(changes):
            if total + rate * (moment - time) >= target:
                break
            total, time, rate = total + rate * (moment - time), moment, rate + change
        time += (target - total) / rate
        while sum(counts := self.before(time)) > place:  # Rounding has gone too far.
            time -= 1 / rate
        return counts

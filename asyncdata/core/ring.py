"""Holding a window of items, to be taken out by index in bulk."""

from typing import Any

import numpy as np

from asyncdata.core.randomness import Ints


class Ring:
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

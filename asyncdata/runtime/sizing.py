"""How many items to work on at once: many when they are quick and small, few otherwise."""

import time
from collections.abc import Sequence
from itertools import islice
from typing import Any

MOST_ITEMS = 4096
MOST_BYTES = 16 << 20
LINGER = 0.01
"""How long a finished item may wait for company, so that a thread hop serves many."""


class ChunkSizer:
    """Keeps `size` near a few lingers' worth of items, within the bounds above for each process.

    It starts small and grows with what has been used, so that a short look at a pipeline costs little.

    Args:
        batch: So many items are used together. A slow training loop does not make the size smaller than
            that, since each chunk wakes threads that take the GIL from its step.
    """

    def __init__(self, least: int = 1, processes: int = 1, linger: float = LINGER, batch: int = 1) -> None:
        self.linger, self.most_bytes, self._batch = linger, MOST_BYTES, batch
        self.size = self._least = least
        self._processes = processes
        self._seen = 0
        self._input_bytes = 0
        self._items = self._seconds = 0.0
        """Sums in which the latest chunks count most."""
        self._last = time.monotonic()

    def expect(self, inputs: Sequence[Any]) -> None:
        """Hear of inputs before they are worked on."""
        self._input_bytes = weigh(inputs[0])

    def record(self, outputs: Sequence[Any]) -> None:
        now = time.monotonic()
        self._items = self._items / 2 + len(outputs)
        self._seconds = self._seconds / 2 + now - self._last
        self._last = now
        self._seen += len(outputs)
        timely = max(self._batch, 4 * self.linger * self._items / max(self._seconds, 1e-6))
        last = weigh(outputs[-1]) if len(outputs) > 1 else 0
        light = self.most_bytes // max(weigh(outputs[0]), last, self._input_bytes)
        self.size = max(
            self._least, int(min(timely, self._seen // 4, self._processes * min(light, MOST_ITEMS)))
        )


def weigh(item: Any, depth: int = 4, most: int = 4) -> int:
    """A quick guess at the bytes that an item holds, from `most` items of a long list, and few of theirs."""
    if isinstance(item, bytes | str | bytearray):
        return 64 + len(item)
    if isinstance(item, list | tuple | dict):
        if not (item and depth):
            return 64
        alike = isinstance(item, list) and len(item) > 8  # The fields of a row are not.
        parts = list(islice(item.values() if isinstance(item, dict) else item, most if alike else 64))
        inner = 4 if alike else most
        return 64 + sum(weigh(part, depth - 1, inner) for part in parts) * len(item) // len(parts)
    if item is None or isinstance(item, int | float):
        return 32
    try:
        if isinstance(size := getattr(item, "nbytes", None), int):  # Arrays and tensors.
            return 64 + size
        if hasattr(item, "getbands"):  # PIL images.
            return 64 + int(item.width * item.height * 4)
        names = getattr(item, "__dict__", None) or getattr(item, "__slots__", ())
        return weigh(tuple(getattr(item, name, None) for name in islice(names, 64)), depth, most)
    except Exception:  # A user's property may do anything, and a guess is not worth an error.
        return 64

"""Which records went into each item, kept by count as positions are."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import final

from asyncdata.pipeline.chunks import Origin


def flattened(origins: Iterable[Origin]) -> tuple[tuple[str | None, int], ...]:
    """Of one item that is made of several: each of their records, once."""
    return tuple(dict.fromkeys(chain.from_iterable(map(records_of, origins))))


def listed(origins: Iterable[Origin]) -> Origin:
    """Of a batch: the records of each sample."""
    return list(map(records_of, origins))


def records_of(origin: Origin) -> tuple[tuple[str | None, int], ...]:
    return origin if isinstance(origin, tuple) else flattened(origin)


@final
class OriginLog:
    """The origins of the inputs that a stage has read and may still use. An index is a count of inputs."""

    def __init__(self, count: int) -> None:
        self._first = self._used = count
        self._origins: list[Origin] = []
        self._kept = count

    def add(self, origins: Iterable[Origin]) -> None:
        self._origins += origins

    def __getitem__(self, index: int) -> Origin:
        assert index >= self._first, "The stage has promised not to use this input again."
        return self._origins[index - self._first]

    def at(self, indexes: Iterable[int]) -> list[Origin]:
        return [self[index] for index in indexes]

    def between(self, start: int, stop: int) -> list[Origin]:
        """From `start`, or the first that is not forgotten, to `stop`, or the last that has been read."""
        return self._origins[max(start, self._kept) - self._first : max(0, stop - self._first)]

    def runs(self, counts: Sequence[int], reaches: Sequence[int]) -> list[list[Origin]]:
        """For each output, the inputs from the previous one's count to its reach, or else the last one."""
        starts, self._used = [self._used, *counts[:-1]], counts[-1]
        return [self.between(min(start, stop - 1), stop) for start, stop in zip(starts, reaches, strict=True)]

    def forget(self, before: int) -> None:
        """The input just before this count stays, as another output may come of it."""
        self._kept = max(self._kept, before - 1)
        if (stale := self._kept - self._first) * 2 >= len(self._origins):  # As in `PositionLog`.
            del self._origins[:stale]
            self._first = self._kept

"""How many outputs a stage may make, in a run that works only as far ahead as it is asked to."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from asyncdata.runtime.signals import Signal

_UNCAPPED = sys.maxsize


class Quota:
    """Counts are from where the stage was opened. Any thread may read it.

    A stage's reader asks for outputs as it needs them, or has the quota follow its own, or both.
    """

    def __init__(self, reader: Quota | None = None) -> None:
        self.changed: Signal = reader.changed if reader else Signal()
        """One for the whole lane, as a change at its end reaches up to its sources."""
        self.given = 0
        self.cap = _UNCAPPED
        """The reader will never use more."""
        self._reader, self._asked, self._ahead = reader, 0, 0
        self._inputs_for: Callable[[int], int] | None = None

    def follow(self, inputs_for: Callable[[int], int], ahead: int = 0) -> None:
        """Allow what the reader needs for its own quota, and for `ahead` more outputs."""
        self._inputs_for, self._ahead = inputs_for, ahead
        self.changed.notify()

    def ask(self, count: int) -> None:
        """Allow at least `count` outputs in all."""
        if count > self._asked:
            self._asked = count
            self.changed.notify()

    @property
    def limit(self) -> int:
        if not (self._reader and self._inputs_for):
            return self._asked
        return max(self._asked, self._inputs_for(min(self._reader.limit + self._ahead, self._reader.most)))

    @property
    def most(self) -> int:
        """What `limit` will never pass, unless a later stage drops items or asks for more."""
        most = self.cap
        if self._reader and self._inputs_for:
            most = self._inputs_for(self._reader.most)
        elif self._reader and most == _UNCAPPED and self._reader.most < _UNCAPPED // 2:
            most = 0  # The pass will end, and the reader cannot tell how many inputs it needs until then.
        return max(self._asked, most)

    @property
    def missing(self) -> int:
        return max(0, self.limit - self.given)

    async def allows(self, count: int) -> None:
        """Wait until `count` outputs are allowed."""
        await self.changed.until(lambda: self.limit >= count)

    async def admitted(self, lists: AsyncIterator[list[Any]]) -> AsyncGenerator[list[Any], None]:
        """The stage's outputs, each only once it is allowed, however many it makes at a time."""
        count = 0
        async for items in lists:
            first = count
            while count < first + len(items):
                await self.allows(count + 1)
                start, count = count, min(self.limit, first + len(items))
                yield items[start - first : count - first]
            del items

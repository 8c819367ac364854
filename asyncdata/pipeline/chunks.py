"""Chunks carry items between stages, and say lazily where each item leaves the stream."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

Json: TypeAlias = Any

Position: TypeAlias = Any
"""JSON: `None` at the start, otherwise a stage's state followed by the position of each input."""

After: TypeAlias = Callable[[int], Position]
Mark: TypeAlias = Callable[[], Position]


@dataclass(slots=True)
class Chunk:
    """At least one item. `after(k)` is the position once the first `k` of them, from 1, are used.

    `after` may be called much later and from any thread. It must not keep an item alive.
    """

    items: list[Any]
    after: After


Chunks: TypeAlias = AsyncGenerator[Chunk, None]


class PositionLog:
    """The positions that a stream has passed, by the number of items read."""

    def __init__(self, count: int, first: Mark) -> None:
        self.count = count
        self._starts = [count - 1]
        self._afters: list[After] = [lambda _: first()]

    def add(self, chunk: Chunk) -> None:
        self._starts.append(self.count)
        self._afters.append(chunk.after)
        self.count += len(chunk.items)

    def span(self, low: int, high: int) -> After:
        """The positions from count `low` to count `high`, which stay valid when the log moves on."""
        first, last = bisect_left(self._starts, low) - 1, bisect_left(self._starts, high)
        return partial(_look_up, self._starts[first:last], self._afters[first:last])

    def clear(self) -> None:
        self._starts, self._afters = [], []

    def forget(self, before: int) -> None:
        stale = bisect_left(self._starts, before) - 1
        if stale * 2 >= len(self._starts):  # Waiting for half keeps the cost per chunk constant.
            del self._starts[:stale], self._afters[:stale]


def _look_up(starts: list[int], afters: list[After], count: int) -> Position:
    index = bisect_left(starts, count) - 1
    return afters[index](count - starts[index])


class Origin:
    """The position at which a stage was opened. Call it to get that.

    A replay must repeat the skips made since its starting point. Positions after an item look them up when
    they are asked for, and this does the same for the position before the first item. Only those
    who may still reopen here refer to it, since it keeps a record of everything since.
    """

    def __init__(self, position: Position) -> None:
        self.position = position
        self.state: Callable[[], Json] | None = None
        """Gives the stage's state, if that can change."""
        self.inputs: list[Origin] = []
        self.transparent = False

    def follow(self, other: "Origin") -> None:
        """Give what `other` gives, for an input whose items are known without opening it."""
        self.transparent, self.inputs = True, [other]

    def __call__(self) -> Position:
        inputs = [origin() for origin in self.inputs]
        if self.transparent and inputs:
            return inputs[0]
        if not self.state and all(
            now is origin.position for now, origin in zip(inputs, self.inputs, strict=True)
        ):
            return self.position
        return [self.state() if self.state else self.position and self.position[0], *inputs]

"""In which rounds of a repeated input a lane has anything.

With more lanes than records, most of a lane's rounds are empty. Knowing which, it need not open them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.order.randomness import Ints
from asyncdata.pipeline.chunks import Origin, Position
from asyncdata.pipeline.context import RunContext


class WholeRounds(NamedTuple):
    """What a source would give in several rounds."""

    items: list[Any]
    origins: list[Origin]
    ends: list[int]
    """For each round, the number of items up to its end."""
    after: Callable[[int, int], Position]
    """The position after so many of all the items, which are so many of their round's."""


class Supply(ABC):
    """Its methods take the repeating stage's context, and the round and lane of each opening."""

    @abstractmethod
    def occupied(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> NDArray[np.bool_]:
        """False only for an opening that would give nothing."""

    async def whole_rounds(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> WholeRounds | None:
        """As many of the first of these occupied rounds as a source can give without being opened."""
        return None


@dataclass(frozen=True)
class FirstLanes(Supply):
    """Of items that are dealt in turn, so that a lane beyond their `count` gets none."""

    count: int

    def occupied(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> NDArray[np.bool_]:
        return lanes < self.count


@dataclass(frozen=True)
class FromInputs(Supply):
    """Of a stage that gives nothing unless one of its inputs does."""

    inputs: Sequence[Supply]

    def occupied(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = np.any([each.occupied(ctx, rounds, lanes) for each in self.inputs], axis=0)
        return found

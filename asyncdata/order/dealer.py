"""Which lanes a rank runs, and which of their batches it keeps. It is pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Ranks and lanes fall into as many classes as the greatest common divisor of their numbers.

    All ranks of a class run all its lanes. Each step they draw one batch per rank, always from the live
    lane that has given fewest, lowest first, and each keeps its own.
    """

    lanes: int = 1
    world_size: int = 1
    rank: int = 0

    @property
    def classes(self) -> int:
        return math.gcd(self.lanes, self.world_size)

    @property
    def mine(self) -> range:
        return range(self.rank % self.classes, self.lanes, self.classes)

    @property
    def draws(self) -> int:
        """The batches drawn in a step, which is also the number of ranks that compute each."""
        return self.world_size // self.classes

    @property
    def kept(self) -> int:
        """Which of a step's draws is this rank's."""
        return self.rank // self.classes

    def steps(self, lengths: Sequence[int]) -> list[int]:
        """The number of batches of each rank, from that of each lane."""
        classes, draws = self.classes, self.draws
        totals = [sum(lengths[first::classes]) for first in range(classes)]
        return [len(range(rank // classes, totals[rank % classes], draws)) for rank in range(self.world_size)]

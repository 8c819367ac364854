"""Which lane fills which place of a global batch, and which rank delivers it. It is pure.

In turn t, place j of G comes from lane (j * L + t % L) // G, and rank r takes the r-th of W nearly equal runs
of places. So the lanes alone decide a step, and a rank reads only neighbouring lanes.

Saved states depend on that rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from asyncdata.order.randomness import Ints


@dataclass(frozen=True)
class StepPlan:
    size: int
    """The places of a step."""
    batch_size: int = 1
    lanes: int = 1
    world_size: int = 1
    rank: int = 0

    @cached_property
    def batches(self) -> int:
        """How many batches each rank cuts its run into."""
        return -(-self.size // (self.world_size * self.batch_size))

    @cached_property
    def edges(self) -> Ints:
        """By rank: the first place of each of its batches, and then the end of its run."""
        runs = -(-np.arange(self.world_size + 1) * self.size // self.world_size)
        return runs[:-1, None] - (-np.arange(self.batches + 1) * np.diff(runs)[:, None] // self.batches)

    @cached_property
    def cuts(self) -> list[int]:
        """This rank's `edges`."""
        return list(self.edges[self.rank].tolist())

    @property
    def mine(self) -> range:
        """The lanes that fill this rank's run in some turn."""
        first, stop = self.cuts[0], self.cuts[-1]
        return range(first * self.lanes // self.size, (stop * self.lanes - 1) // self.size + 1)

    @property
    def has_empty_batches(self) -> bool:
        """Whether some rank's run is too short for one sample in each batch."""
        return self.size // self.world_size < self.batches

    def is_shared(self, lane: int) -> bool:
        """Whether some of a lane's samples fall to another rank."""
        first, stop = self.cuts[0] * self.lanes, self.cuts[-1] * self.lanes
        return not first <= lane * self.size <= stop - self.size

    def is_first(self, lane: int) -> bool:
        """Whether no lower rank runs one of this rank's lanes."""
        return self.cuts[0] * self.lanes <= lane * self.size

    def places(self, lane: int, turn: int) -> range:
        phase = turn % self.lanes
        return range(*(-((phase - each * self.size) // self.lanes) for each in (lane, lane + 1)))

    def given(self, lane: int, turns: int) -> int:
        """The places of a lane in the first so many turns."""
        cycles, phases = divmod(turns, self.lanes)

        def before(product: int) -> int:  # How many of the numbers below it have one of those phases.
            return product // self.lanes * phases + min(product % self.lanes, phases)

        return cycles * self.size + before((lane + 1) * self.size) - before(lane * self.size)

    def counts(self, filled: Mapping[int, range]) -> Ints:
        """By rank and batch, the samples of a step in which each lane fills these places."""
        below = sum((self.edges - each.start).clip(0, len(each)) for each in filled.values())
        return np.diff(below + 0 * self.edges)

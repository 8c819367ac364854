"""The weights of a mixture over time. It is pure, and saved states depend on it.

Amounts are the job's. A lane has come to one when what it has given, times the number of lanes, is as much.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple


class Phase(NamedTuple):
    start: int
    weights: tuple[float, ...]


def phases_of(pairs: Iterable[tuple[int, Iterable[float]]]) -> tuple[Phase, ...]:
    """From rising amounts with their weights. The same weights again begin no phase."""
    phases: list[Phase] = []
    for start, weights in pairs:
        phase = Phase(start, tuple(weights))
        if not phases or phases[-1].weights != phase.weights:
            phases.append(phase)
    return tuple(phases)


def index_at(phases: Sequence[Phase], amount: int) -> int:
    """Of the phase that gives the next item."""
    return bisect_right(phases, amount, key=attrgetter("start")) - 1


def end_of(phases: Sequence[Phase], index: int, lanes: int) -> float:
    """How much a lane has given when a phase is over."""
    return -(-phases[index + 1].start // lanes) if index + 1 < len(phases) else math.inf


def awaited(phases: Sequence[Phase], index: int) -> list[int]:
    """The sources that have a weight in this phase or a later one."""
    return [i for i in range(len(phases[0].weights)) if any(phase.weights[i] for phase in phases[index:])]


def spliced(earlier: Sequence[Phase], amount: int, later: Sequence[Phase]) -> tuple[Phase, ...]:
    """One schedule before an amount, and another from there on. A phase begins there in any case."""
    index = index_at(later, amount)
    before = (phase for phase in earlier if phase.start < amount)
    return (*before, Phase(amount, later[index].weights), *later[index + 1 :])


def first_difference(one: Sequence[Phase], other: Sequence[Phase]) -> int | None:
    """The amount from which two schedules differ."""
    pairs = (pair for pair in zip_longest(one, other) if pair[0] != pair[1])
    return min((phase.start for phase in next(pairs, ()) if phase), default=None)

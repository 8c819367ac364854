"""Which rank delivers which batch of which lane, and when. It is pure, and saved states depend on it.

Ranks and lanes fall into as many classes as the greatest common divisor of their numbers. In a class of G
ranks and L lanes, rank j's place in turn t comes from lane (j * L + t % L) // G. So in each cycle of L turns
a lane gives G batches, and a rank reads only neighbouring lanes. The lanes that it has to itself take their
places in rotation. A rank closes up over places whose lane has ended, without the others' knowing.

A lane's state is None or `Ended` once it has ended, and otherwise `[given, position]` or, where ranks share
lanes or have done so, `[given, position, start, ahead]`:

- `position` follows its first `given` batches;
- its first cycle on this world size begins with batch `start`;
- `ahead` has the later batches that some rank has delivered already, as `[first, stop or None, step]`.

If batches beyond `given` have been delivered, `[count, position]` of the furthest may follow, as its reach.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from asyncdata.order.randomness import Ints


@dataclass(frozen=True)
class Ended:
    """A lane that has ended. It is false, like None, and keeps a position only for what that has counted."""

    given: int
    position: Any

    def __bool__(self) -> Literal[False]:
        return False


LaneState: TypeAlias = list[Any] | Ended | None

_ENDLESS = 1 << 62
_MOST_SEARCHED = 1 << 14
"""Any `start` is right, and the first batch that is due is merely the most even."""


@dataclass(frozen=True)
class Hand:
    """One rank's batches of one lane. `k in hand` asks about the k-th from `given` on, counted from 0."""

    given: int
    start: int
    ahead: tuple[range, ...]
    period: int
    turns: Mapping[int, int]
    """By number within a cycle, for the rank's own batches: the turn within that cycle."""
    cycle: int
    """The turns of a cycle."""
    reach: list[Any] | None = None

    def __contains__(self, k: object) -> bool:
        assert isinstance(k, int)
        return (self.given + k - self.start) % self.period in self.turns and not self.is_ahead(self.given + k)

    @property
    def is_whole(self) -> bool:
        return len(self.turns) == self.period and not self.ahead

    def is_ahead(self, number: int) -> bool:
        return any(number in each for each in self.ahead)

    def following(self, number: int) -> int:
        """The first batch from this one on that falls to the rank, whether it is `ahead` or not."""
        while (number - self.start) % self.period not in self.turns:
            number += 1
        return number

    def turn(self, number: int) -> int:
        cycles, within = divmod(number - self.start, self.period)
        return cycles * self.cycle + self.turns[within]

    def state(self, given: int, position: Any) -> LaneState:
        return (
            _state(given, position, self.start, self.ahead, self.reach)
            if self.start or self.ahead
            else [given, position]
        )


@dataclass(frozen=True)
class Dealer:
    lanes: int = 1
    world_size: int = 1
    rank: int = 0
    pooled: bool = False
    """Instead, all ranks of a class run all its lanes, fewest batches first, and keep every G-th batch."""

    @property
    def classes(self) -> int:
        return math.gcd(self.lanes, self.world_size)

    @property
    def class_size(self) -> int:
        """The ranks of a class. With more than one, they share lanes."""
        return self.world_size // self.classes

    @property
    def mine(self) -> range:
        """The lanes that this rank runs."""
        lanes, size = range(self.rank % self.classes, self.lanes, self.classes), self.class_size
        first = self.rank // self.classes * len(lanes)
        return lanes if self.pooled else lanes[first // size : (first + len(lanes) - 1) // size + 1]

    @property
    def repetition(self) -> float:
        """How many ranks run an average lane."""
        return self.class_size if self.pooled else 1 + (self.world_size - self.classes) / self.lanes

    def is_first(self, lane: int) -> bool:
        """Whether no lower rank runs one of this rank's lanes."""
        place = self.rank // self.classes * (self.lanes // self.classes)
        return place <= (0 if self.pooled else lane // self.classes * self.class_size)

    def hand(self, lane: int, state: Sequence[Any]) -> Hand:
        given, start, ahead = _parts(state)
        cycle, size = self.lanes // self.classes, self.class_size
        if self.pooled:
            return Hand(given, start, ahead, 1, {0: lane // self.classes}, cycle, reach_of(state))
        ranks, turns = self._places(lane)
        if (ranks == self.rank).all():
            first = self.rank // self.classes * cycle
            alone = range(-(-first // size), (first + cycle) // size)
            turns = (
                alone.start * size - first + alone.index(lane // self.classes) + len(alone) * np.arange(size)
            )
        own = np.flatnonzero(ranks == self.rank)
        return Hand(
            given,
            start,
            ahead,
            size,
            dict(zip(own.tolist(), turns[own].tolist(), strict=True)),
            cycle,
            reach_of(state),
        )

    def restart(self, state: LaneState) -> LaneState:
        """A lane's state from another world size, with a cycle beginning where it stands."""
        if not state:
            return state
        given, _, ahead = _parts(state)
        due = (n for n in range(given, given + _MOST_SEARCHED) if not any(n in each for each in ahead))
        return _state(given, state[1], next(due, given) if self.class_size > 1 else 0, ahead, reach_of(state))

    def join(self, lane: int, states: Mapping[int, LaneState]) -> LaneState:
        """One state of a lane for the whole job, from that of each rank that runs it.

        Raises:
            ValueError: They are pooled, and do not agree.
        """
        if self.pooled and len({state[0] if state else None for state in states.values()}) > 1:
            raise ValueError(lane)
        live = sorted((state for state in states.values() if state), key=lambda state: int(state[0]))
        if not live or self.pooled or len(states) == 1:
            return live[0] if live else _last_ended(states.values())
        _, start, ahead = _parts(live[0])
        size, reached = (
            self.class_size,
            {rank: state[0] if state else _ENDLESS for rank, state in states.items()},
        )
        limits = np.array([reached[rank] for rank in self._places(lane)[0].tolist()])
        numbers = start + np.arange(size)
        due = (limits + (numbers - limits) % size).min()  # The first batch that no rank has delivered.
        given, position = [state for state in live if state[0] <= due][-1][:2]
        firsts = given + (numbers - given) % size
        later = zip(firsts[firsts < limits].tolist(), limits[firsts < limits].tolist(), strict=True)
        reach = max([live[-1][:2], *filter(None, map(reach_of, live))], key=lambda each: int(each[0]))
        spans = [*ahead, *(range(first, stop, size) for first, stop in later)]
        return _state(given, position, start, spans, reach)

    def steps(self, lengths: Sequence[int], states: Mapping[int, LaneState] | None = None) -> list[int]:
        """The number of batches that each rank has left, from the length of each lane."""
        size, classes = self.class_size, self.classes
        steps = np.zeros(self.world_size, np.int64)
        for lane, length in enumerate(lengths):
            if not (state := [0, None] if states is None else states[lane]):
                continue
            given, start, ahead = _parts(state)
            numbers = start + np.arange(size)
            counts = (length - numbers + size - 1) // size - (given - numbers + size - 1) // size
            for number in {n for each in ahead for n in range(each.start, min(each.stop, length), each.step)}:
                counts[(number - start) % size] -= 1
            np.add.at(
                steps,
                lane % classes if self.pooled else self._places(lane)[0],
                counts.sum() if self.pooled else counts,
            )
        if self.pooled:
            return [
                len(range(rank // classes, steps[rank % classes], size)) for rank in range(self.world_size)
            ]
        return list(steps.tolist())

    def _places(self, lane: int) -> tuple[Ints, Ints]:
        """The rank and the turn of each of a lane's batches in one cycle."""
        size, classes = self.class_size, self.classes
        places, turns = np.divmod(lane // classes * size + np.arange(size), self.lanes // classes)
        order = np.argsort(turns, kind="stable")
        return places[order] * classes + lane % classes, turns[order]


def as_ended(state: LaneState) -> LaneState:
    """A lane that has no batch after this state."""
    return Ended(*(reach_of(state) or state)[:2]) if state else state


def _last_ended(states: Iterable[LaneState]) -> LaneState:
    return max((state for state in states if isinstance(state, Ended)), key=lambda x: x.given, default=None)


def lane_as_json(state: LaneState) -> Any:
    return {"given": state.given, "position": state.position} if isinstance(state, Ended) else state


def lane_from_json(saved: Any) -> LaneState:
    return Ended(saved["given"], saved["position"]) if isinstance(saved, dict) else saved


def reach_of(state: Sequence[Any]) -> list[Any] | None:
    return state[4] if state[4:] else None


def _parts(state: Sequence[Any]) -> tuple[int, int, tuple[range, ...]]:
    start, ahead = state[2:4] or (0, ())
    return (
        state[0],
        start,
        tuple(range(first, _ENDLESS if stop is None else stop, step) for first, stop, step in ahead),
    )


def _state(
    given: int, position: Any, start: int, ahead: Iterable[range], reach: list[Any] | None
) -> LaneState:
    stops: dict[tuple[int, int], int] = {}
    for each in ahead:
        if later := each[len(range(each.start, given, each.step)) :]:
            stops[later.start, later.step] = max(each.stop, stops.get((later.start, later.step), 0))
    spelled = [
        [first, None if stop == _ENDLESS else stop, step] for (first, step), stop in sorted(stops.items())
    ]
    if spelled and reach:
        return [given, position, start, spelled, reach]
    return [given, position, start, spelled] if start or spelled else [given, position]

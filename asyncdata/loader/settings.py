"""A loader's checked arguments, and what follows from them for one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncdata.errors import StateError
from asyncdata.loader.distributed.ranks import RankOptions, Ranks
from asyncdata.loader.state import EpochPosition
from asyncdata.order.dealer import Schedule

_MANY_MORE = 4


@dataclass(frozen=True, kw_only=True)
class Settings:
    workers: int
    prefetch: int
    steps_per_epoch: int | None
    uneven: str | None
    lanes: int | None
    ranks: RankOptions
    memory: int
    pin_memory: bool
    device: Any
    worker_init: Callable[[int], object] | None
    timeout: float | None

    def schedule(self, place: EpochPosition, ranks: Ranks) -> Schedule:
        lanes = place.lanes
        if lanes is None or (place.at is None and lanes % ranks.world_size):  # Nothing binds it yet.
            lanes = self.lanes or ranks.world_size * max(1, self.workers)
        return Schedule(lanes, ranks.world_size, ranks.rank)

    def ending(self, ranks: Ranks) -> str | None:
        """What `uneven` comes to."""
        return self.uneven if ranks.group else "allow"


def check_place(place: EpochPosition, ranks: Ranks) -> None:
    if (
        place.rank is None
        or place.at is None
        or (place.rank, place.world_size) == (ranks.rank, ranks.world_size)
    ):
        return
    raise StateError(
        f"This is the local state of rank {place.rank} of {place.world_size}, and lacks lanes that rank "
        f"{ranks.rank} of {ranks.world_size} needs. Load each rank's own state, or join them all with "
        "asyncdata.merge_states."
    )


def cost(schedule: Schedule, place: EpochPosition) -> str | None:
    """What this number of lanes costs on this world size, if it is worth saying."""
    lanes, size, now = schedule.lanes, schedule.world_size, len(schedule.mine)
    before = len(Schedule(lanes, place.world_size or size).mine)
    if schedule.draws == 1 and now < _MANY_MORE * before:
        return None
    sizes = [
        n
        for n in range(1, lanes + 1)
        if not lanes % n and (schedule.draws > 1 or lanes < _MANY_MORE * before * n)
    ]
    nearest = ", ".join(map(str, sorted(sorted(sizes, key=lambda n: abs(n - size))[:6])))
    work = f"each batch is read and computed by {schedule.draws} ranks, and " if schedule.draws > 1 else ""
    return (
        f"With {lanes} lanes on {size} ranks, {work}each rank holds the buffers of {now} lanes. "
        f"These world sizes avoid that: {nearest}. A state keeps its lanes until its epoch ends."
    )

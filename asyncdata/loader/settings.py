"""A loader's checked arguments, and what follows from them for one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncdata.errors import StateError
from asyncdata.loader.distributed.ranks import RankOptions, Ranks
from asyncdata.loader.state import EpochPosition
from asyncdata.order.dealer import Dealer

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

    def dealer(self, place: EpochPosition, ranks: Ranks) -> Dealer:
        lanes = place.lanes
        if lanes is None or (place.at is None and lanes % ranks.world_size):  # Nothing binds it yet.
            lanes = self.lanes or ranks.world_size
        pooled = place.pooled and (lanes, ranks.world_size) == (place.lanes, place.world_size)
        return Dealer(lanes, ranks.world_size, ranks.rank, pooled)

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


def cost(dealer: Dealer, place: EpochPosition) -> str | None:
    """What this number of lanes costs on this world size, if it is worth saying."""
    lanes, size, now = dealer.lanes, dealer.world_size, len(dealer.mine)
    before = len(Dealer(lanes, place.world_size or size).mine)
    if dealer.class_size == 1 and now < _MANY_MORE * before:
        return None
    sizes = [
        n
        for n in range(1, lanes + 1)
        if not lanes % n and (dealer.class_size > 1 or lanes < _MANY_MORE * before * n)
    ]
    nearest = ", ".join(map(str, sorted(sorted(sizes, key=lambda n: abs(n - size))[:6])))
    work = f"the data is read {dealer.repetition:.3g} times, and " if dealer.class_size > 1 else ""
    return (
        f"With {lanes} lanes on {size} ranks, {work}this rank holds the buffers of {now} lanes. "
        f"These world sizes avoid that: {nearest}. A state keeps its lanes until its epoch ends."
    )

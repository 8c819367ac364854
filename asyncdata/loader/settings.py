"""A loader's checked arguments, and what they come to for a pipeline, a position and some ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncdata.loader.cut import Cut
from asyncdata.loader.distributed.ranks import RankOptions, Ranks
from asyncdata.loader.rank_steps import knows_all
from asyncdata.loader.state import EpochPosition, State, batch_sizes, fingerprint_of
from asyncdata.loader.step_endings import PADDED
from asyncdata.order.dealer import Dealer
from asyncdata.order.steps import StepPlan
from asyncdata.pipeline.node import Node

_USUAL_LANES = 64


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
    global_batch: int | None
    origins: bool
    repeats: bool
    """The pipeline's last stage is the loader's own `repeat`, for `steps_per_epoch`."""
    padded: bool = False
    """Under `global_batch`, a trainer needs equally many batches in each step."""
    _cuts: dict[Node, Cut] = field(default_factory=dict, init=False, repr=False, compare=False)

    def first_state(self, node: Node, seed: int) -> State:
        taken, global_step = 0 if self.steps_per_epoch else None, 0 if self.global_batch else None
        return State(
            fingerprint_of(node), seed, taken=taken, batch_sizes=batch_sizes(node), global_step=global_step
        )

    def dealer(self, position: EpochPosition, ranks: Ranks) -> Dealer:
        lanes = position.lanes
        if lanes is None or (position.at is None and lanes % ranks.world_size):  # Nothing binds it yet.
            lanes = self.lanes or ranks.world_size
        pooled = position.pooled and (lanes, ranks.world_size) == (position.lanes, position.world_size)
        return Dealer(lanes, ranks.world_size, ranks.rank, pooled)

    def ending(self, ranks: Ranks) -> str | None:
        """What `uneven` comes to."""
        return self.uneven if ranks.group else "allow"

    def cut(self, node: Node) -> Cut | None:
        return self._cuts.setdefault(node, Cut(node, self.repeats)) if self.global_batch else None

    def plan(self, cut: Cut, position: EpochPosition, ranks: Ranks) -> StepPlan:
        assert self.global_batch
        if self.global_batch < ranks.world_size:
            raise ValueError(
                f"global_batch={self.global_batch} is less than the world size, {ranks.world_size}, so some "
                "ranks would never have a sample."
            )
        lanes = position.lanes or self.lanes or 1
        return StepPlan(self.global_batch, cut.batcher.size, lanes, ranks.world_size, ranks.rank)

    def step_ending(self, cut: Cut, plan: StepPlan, ranks: Ranks) -> str | None:
        """What `uneven` comes to under `global_batch`. Ranks that follow all lanes need no group for it."""
        ending = self.uneven if ranks.group else self.uneven or "allow"
        if plan.world_size == 1:
            ending = "repeat" if self.padded or self.uneven == "repeat" else "allow"
        elif not (ranks.group or knows_all(cut, plan)):
            ending = "allow"
        return PADDED if self.padded and ending == "repeat" else ending

    def check_steps(self, node: Node) -> None:
        """Raise unless the pipeline can fill global batches."""
        if not (cut := self.cut(node)):
            return
        assert self.global_batch
        if cut.batcher.timeout:
            raise ValueError(
                "With global_batch every step has the same samples, and batch's timeout would let timing "
                "decide them. Leave out one of the two."
            )
        if not (cut.counted or self.lanes):
            lanes = max(n for n in range(1, _USUAL_LANES + 1) if not self.global_batch % n)
            lanes = max(lanes, min(self.global_batch, 8))
            raise ValueError(
                f"With global_batch, {cut.order!r} needs lanes=, since only reading it tells its samples' "
                "places. The lanes decide the sequence, so keep their number for good. The most ranks that "
                f"you will use is a good one, such as lanes={lanes}. items(Records(...)) needs none."
            )
        if cut.batcher.drop_last and (self.lanes or 1) > 1 and not node.endless:
            raise ValueError(
                "With global_batch, drop_last would end the epoch with the shortest of several lanes, and "
                "drop many steps' samples. For steps that are all full, pass steps_per_epoch, or use "
                "items(Records(...)) on one lane."
            )
        if self.ranks.world_size:
            self.plan(cut, EpochPosition(), Ranks(0, self.ranks.world_size))

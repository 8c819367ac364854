"""Which epoch and step a loader is at, and where its next pass starts. It is pure."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from asyncdata.errors import Error, StateError, warn
from asyncdata.loader.source_stats import after_epoch
from asyncdata.loader.state import EpochPosition, State
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.node import Node

Delivered: TypeAlias = tuple[Callable[[int], EpochPosition], int, int, int]
"""A chunk's `after`, the `k` of the last batch from it, and the batches and whole steps since the start."""


class EpochCounter:
    """One thread changes it. Any thread or signal handler may read it.

    Args:
        steps: The loader's `steps_per_epoch`, with which each pass goes on where the one before stopped.
        node: The pipeline, if what its mixtures give is to be added up over the epochs.
    """

    def __init__(
        self, start: State, steps: int | None, loaded: bool = False, node: Node | None = None
    ) -> None:
        self.now: tuple[State, Delivered | None] = start, None
        """Where the pass started, and its last batch. One assignment changes both, so it is never torn."""
        self.unanswered = False
        """A batch was asked for and not delivered, as after an error, a timeout or Ctrl-C."""
        self.jumped = False
        """The next batch is not the one that follows the last in the same run."""
        self.data: Json = None
        """The summaries of the whole listings, once they are made."""
        self._steps, self._loaded, self._node = steps, loaded, node
        self._chosen: int | None = None
        self._behind = False
        """The caller counts epochs from before the loaded state, which must not rewind an endless stream."""

    @property
    def start(self) -> State:
        return self.now[0]

    @property
    def delivered(self) -> int:
        return last[2] if (last := self.now[1]) else 0

    @property
    def step(self) -> int:
        start, last = self.now
        return start.step + (last[2] if last else 0)

    @property
    def steps(self) -> int:
        """The whole steps of this pass."""
        return last[3] if (last := self.now[1]) else 0

    @property
    def global_step(self) -> int:
        start, last = self.now
        return start.steps + (last[3] if last else 0)

    @property
    def is_midway(self) -> bool:
        """Whether the next batch is any but the data's first."""
        start, last = self.now
        return bool(last) or start.position.at is not None

    def state(self, local: bool = False) -> State:
        start, last = self.now
        if not last:
            return start
        after, k, delivered, steps = last
        return replace(
            start,
            step=start.step + delivered,
            taken=None if start.taken is None else start.taken + steps,
            global_step=None if start.global_step is None else start.global_step + steps,
            skip=0 if delivered or steps else start.skip,
            position=after(k) if local else after(k).whole(),
        )

    def widest(self) -> State:
        """The job's state, or this rank's if the others' positions cannot be had."""
        try:
            return self.state()
        except Error:
            return self.state(local=True)

    def settle(self) -> None:
        """Work the position out now, so that it no longer depends on the run that it came from."""
        if self.now[1]:
            local = self.state(local=True).position
            position = replace(local, join=partial(_given, local.whole()))
            self.now = self.start, ({1: position}.__getitem__, 1, self.delivered, self.steps)

    def check_next_pass(self) -> None:
        if self._may_be_a_look:
            epoch = self.start.epoch
            raise StateError(
                f"One batch has been taken since a state of epoch {epoch} was loaded, and a new pass would "
                "leave out the rest of that epoch. To go on with it, load the state again, or keep the first "
                f"iterator. To move on to the next epoch, call set_epoch({epoch + 1})."
            )

    def begin(self) -> None:
        """A pass starts. It ends the one before, unless that was interrupted."""
        if self.unanswered and self._chosen in (None, self.start.epoch):
            self._chosen = None
        elif self.delivered:
            self._move(ended=True, early=True)
        elif self._chosen is not None:
            self._move(ended=bool(self.start.taken), early=self.is_midway)

    def end(self) -> None:
        """The pass has given its last batch."""
        self._move(ended=True, early=False)

    def choose(self, epoch: int, live: bool) -> None:
        """Choose the epoch of the next pass. `live` says that a pass is under way."""
        present, unbegun = self.start.epoch, self._loaded and not self.delivered
        behind = (unbegun or self._behind) and epoch < present + bool(self.delivered)
        self._behind = behind and bool(self._steps)
        if behind:
            warn(f"set_epoch({epoch}) is ignored, as a loaded state has led to epoch {present}.")
        if behind or (unbegun and epoch == present):
            return
        self._chosen = epoch
        if not (live or self._may_be_a_look):
            self.begin()

    @property
    def _may_be_a_look(self) -> bool:
        """Looking at one batch after a load cannot be told from a `break`, unless `set_epoch` says which."""
        start, chosen = self.start, self._chosen
        if (
            not self._loaded
            or self.delivered != 1
            or self.unanswered
            or (start.taken or 0) + 1 == self._steps
        ):
            return False
        restarts = chosen == start.epoch and start.position.at is None
        return chosen is None or not (chosen > start.epoch or restarts)

    def _move(self, ended: bool, early: bool) -> None:
        """To the start of the chosen epoch, or else of the next."""
        (start, last), delivered, steps = self.now, self.delivered, self.steps
        following = start.epoch + ended
        epoch = following if self._chosen is None else self._chosen
        if self._steps and epoch >= following:
            skip = (0 if delivered or steps else start.skip) + (epoch - following) * self._steps
            position, last = start.position, last and (last[0], last[1], 0, 0)
        else:
            if self._node and self._node.mixtures and not self._steps:
                start = after_epoch(self._node, start, self.widest().position, ended=not early)
            skip, position, last = epoch * (self._steps or 0), EpochPosition(data=self.data), None
        self.jumped |= not self._steps or epoch != following
        self._loaded = self.unanswered = False
        self._chosen, step = None, start.step + delivered
        early = (start.taken or 0) + steps not in (0, self._steps) if self._steps else early
        start = replace(
            start,
            global_step=None if start.global_step is None else start.global_step + steps,
            strayed=start.strayed or early or epoch != following,
        )
        self.now = (
            replace(start, epoch=epoch, step=step, taken=start.taken and 0, skip=skip, position=position),
            last,
        )


def _given(whole: EpochPosition, local: EpochPosition) -> EpochPosition:
    return whole

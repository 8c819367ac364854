"""Which epoch and step a loader is at, and where its next pass starts. It is pure."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from asyncdata.errors import warn
from asyncdata.loader.state import EpochPosition, State
from asyncdata.pipeline.chunks import Json

Delivered: TypeAlias = tuple[Callable[[int], EpochPosition], int, int]
"""A chunk's `after`, the `k` of the last batch delivered from it, and the batches of this pass."""


class EpochCounter:
    def __init__(self, start: State, loaded: bool = False) -> None:
        self.start = start
        self.last: Delivered | None = None
        """Set in one assignment for each batch, so that an interrupt never finds it half changed."""
        self.data: Json = None
        """The summaries of the whole listings, once they are made."""
        self._continuous = start.taken is not None  # Each pass goes on where the one before stopped.
        self._loaded = loaded
        self._chosen: int | None = None

    @property
    def delivered(self) -> int:
        return self.last[2] if self.last else 0

    @property
    def step(self) -> int:
        return self.start.step + self.delivered

    def state(self, local: bool = False) -> State:
        if not self.last:
            return self.start
        after, k, delivered = self.last
        position = after(k) if local else after(k).whole()
        taken = None if self.start.taken is None else self.start.taken + delivered
        return replace(self.start, step=self.start.step + delivered, taken=taken, position=position)

    def settle(self) -> None:
        """Work the position out now, so that it no longer depends on the run that it came from."""
        if self.last:
            local = self.state(local=True).position
            position = replace(local, join=partial(_given, local.whole()))
            self.last = ({1: position}.__getitem__, 1, self.delivered)

    def begin(self) -> None:
        """A pass starts."""
        if self.delivered:
            if self._loaded and not self._continuous:
                warn(
                    f"The rest of epoch {self.start.epoch}, which a state restored, is left out: a new pass "
                    "starts a new epoch. To go on, keep the iterator, or load the state again."
                )
            self.end()
        elif self._chosen is not None:
            self.start, self._chosen = replace(self.start, epoch=self._chosen), None

    def end(self) -> None:
        """The pass is over."""
        start, last = self.start, self.last
        epoch = start.epoch + 1 if self._chosen is None else self._chosen
        if self._continuous:
            position, last = start.position, last and (last[0], last[1], 0)
        else:
            position, last = EpochPosition(data=self.data), None
        self.start, self.last = (
            replace(start, epoch=epoch, step=self.step, taken=start.taken and 0, position=position),
            last,
        )
        self._loaded, self._chosen = False, None

    def choose(self, epoch: int, live: bool) -> None:
        """Choose the epoch of the next pass. `live` says that a pass is under way."""
        if self._loaded and not self.delivered:
            if epoch != self.start.epoch:
                warn(f"set_epoch({epoch}) is ignored, as a state from epoch {self.start.epoch} is loaded.")
            return
        self._chosen = epoch
        if not live:
            self.begin()


def _given(whole: EpochPosition, local: EpochPosition) -> EpochPosition:
    return whole

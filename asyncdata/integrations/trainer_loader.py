"""A loader for trainers, which read ahead, and never ask for the batch after an epoch's last."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from asyncdata.errors import brief
from asyncdata.loader.loader import Loader, engine_of

T = TypeVar("T")


_END: Any = object()


class TrainerLoader(Generic[T]):
    """Its state names the last batch trained on, and after an epoch's last batch, the next epoch."""

    def __init__(self, loader: Loader[T]) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"Expected an asyncdata.Loader, not {brief(loader)}.")
        self.loader = loader
        self._given: deque[Snapshot] = deque()
        self._trained: Snapshot | None = None

    @property
    def repeated(self) -> bool:
        """Whether the batch in training is an earlier one again, under `uneven="repeat"`."""
        return bool(self._trained and self._trained.repeated)

    def state_dict(self) -> dict[str, str]:
        return (self._trained or self.loader).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._trained = None

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        loader = self.loader
        if self._trained:  # The rest of an abandoned pass has not been trained on.
            self._trained.return_to()
        self._given.clear()
        self._trained = Snapshot(loader)
        batches = iter(loader)
        if (batch := next(batches, _END)) is _END and self._trained.is_midway:
            batch = next(batches := iter(loader), _END)
        while batch is not _END:
            mark, following = Snapshot(loader), next(batches, _END)
            if following is _END:
                mark.end_epoch()
            self._given.append(mark)
            self._on_given()
            yield batch
            batch = following

    def _on_given(self) -> None:
        self._on_trained()

    def _on_trained(self, last: bool = False) -> None:
        self._trained = self._given.popleft()
        if last:
            self._trained.end_epoch()


class Snapshot:
    """A position of a loader that stays valid when it reads on. Nothing is worked out before it is saved."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._engine = loader, engine_of(loader)
        self._epochs = copy.copy(self._engine.epochs)
        self.repeated = loader.repeated
        self._engine.has_snapshots = True

    @property
    def is_midway(self) -> bool:
        return self._epochs.is_midway

    def state_dict(self) -> dict[str, str]:
        return self._engine.save(self._epochs, local=False)

    def end_epoch(self) -> None:
        """Move on to the start of the next epoch, unless that is where it is."""
        if self._epochs.delivered:
            self._epochs.data = self._engine.infos.summaries(self._engine.infos.whole)
            self._epochs.end()

    def return_to(self) -> None:
        """Make the loader's next pass go on from here."""
        loader, mine = self._loader, self._epochs
        if mine.delivered or (loader.step, loader.epoch) != (mine.step, mine.start.epoch):
            self._engine.load(mine.state(), "its trainer has left it")

"""A loader for trainers, which read ahead, and never ask for the batch after an epoch's last."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from asyncdata.errors import Error, StateError, brief
from asyncdata.loader.delivery import Origins
from asyncdata.loader.loader import Loader, engine_of
from asyncdata.loader.state_format import decode
from asyncdata.order.steps import StepPlan

T = TypeVar("T")


_END: Any = object()


class TrainerLoader(Generic[T]):
    """Its state names the last batch trained on, and after an epoch's last batch, the next epoch.

    Trainers do not save accumulated gradients. So under `global_batch` it names the last whole step.
    """

    def __init__(self, loader: Loader[T]) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"Expected an asyncdata.Loader, not {brief(loader)}.")
        self.loader = loader
        self._given: deque[Snapshot] = deque()
        self._trained: Snapshot | None = None
        self._before_step: Snapshot | None = None
        self._current: Snapshot | None = None
        """That of the batch in training. A trainer may take all of a step's batches before it begins."""
        engine = engine_of(loader)
        self.global_batch = engine.settings.global_batch
        if self.global_batch and not engine.settings.padded:
            loader.close()  # A run keeps the settings with which it starts.
            engine.settings = replace(engine.settings, padded=True)

    @property
    def repeated(self) -> bool:
        """Whether the batch in training is an earlier one again, under `uneven="repeat"`."""
        return bool(self._current and self._current.repeated)

    @property
    def share(self) -> float:
        """`Loader.share`, of the batch in training. Under `global_batch` the adapter applies it."""
        return (self._current or self.loader).share

    @property
    def step_done(self) -> bool:
        """`Loader.step_done`, of the batch in training."""
        return (self._current or self.loader).step_done

    @property
    def origins(self) -> Origins:
        """`Loader.origins`, of the batch in training."""
        ahead = self.loader.origins  # It raises if they are not kept.
        return self._current.origins if self._current else ahead

    def state_dict(self) -> dict[str, str]:
        return (self._stepped() or self.loader).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._trained = self._before_step = self._current = None

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        loader, plan = self.loader, self._plan()
        if stepped := self._stepped():  # The rest of an abandoned pass has not been trained on.
            stepped.return_to()
        self._given.clear()
        self._trained = Snapshot(loader)
        if not self._trained.step_done:
            raise StateError("A trainer cannot begin within a step. Save when loader.step_done is true.")
        given = 0
        batches = iter(loader)
        if (batch := next(batches, _END)) is _END and self._trained.is_midway:
            batch = next(batches := iter(loader), _END)
        while batch is not _END:
            given += 1
            if plan and loader.step_done and given % plan.batches:
                raise Error(
                    f"No rank has a sample for some of this step's {plan.batches} batches, and a trainer "
                    "needs them all. Make the loader with uneven='repeat', whose fillers count for nothing."
                )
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
        self._before_step = self._stepped()
        self._trained = self._current = self._given.popleft()
        if last:
            self._trained.end_epoch()

    def _stepped(self) -> "Snapshot | None":
        """The place after the last whole step."""
        return self._before_step if self._trained and not self._trained.step_done else self._trained

    def _plan(self) -> StepPlan | None:
        """That of `global_batch`, on the ranks that there are by now."""
        engine = engine_of(self.loader)
        settings = engine.settings
        if not (cut := settings.cut(engine.node)):
            return None
        plan = settings.plan(cut, engine.epochs.start.position, ranks := settings.ranks.find())
        if settings.step_ending(cut, plan, ranks) == "allow":
            raise Error(
                "With global_batch, a trainer needs equally many batches on all ranks. Make the loader with "
                "uneven='repeat', in a process group."
            )
        return plan

    def _accumulation(self, name: str, asked: int) -> int:
        """What the trainer's option `name` must be. Its default is 1."""
        if not (plan := self._plan()):
            return asked
        if asked not in (1, plan.batches):
            raise ValueError(
                f"{name}={asked} conflicts with global_batch={plan.size}, which is {plan.batches} batches of "
                f"at most {plan.batch_size} on each of {plan.world_size} ranks. Leave {name} out."
            )
        return plan.batches

    def _check_epoch_length(self, state: Mapping[str, Any], advice: str) -> None:
        """Raise if the trainer's count of steps would put the end of the epoch in the wrong place."""
        saved = decode(state).position.global_batch
        if saved == self.global_batch or (
            saved and self.global_batch and engine_of(self.loader).settings.steps_per_epoch
        ):
            return
        try:
            len(self)
        except TypeError:
            return
        raise StateError(
            f"The checkpoint was made with global_batch={saved}, and with global_batch={self.global_batch} "
            f"the trainer would miscount the epoch's steps. {advice}"
        )


class Snapshot:
    """A position of a loader that stays valid when it reads on. Nothing is worked out before it is saved."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._engine = loader, engine_of(loader)
        self._epochs = copy.copy(self._engine.epochs)
        self.repeated, self.share, self.step_done = loader.repeated, loader.share, loader.step_done
        settings = self._engine.settings
        self.origins = loader.origins if settings.origins else []
        self.weight = self.share * settings.ranks.find().world_size
        """What the batch's mean loss counts for, where the ranks' gradients are averaged."""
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

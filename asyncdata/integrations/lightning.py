"""Lightning."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from asyncdata.errors import Error, StateError, require
from asyncdata.integrations.trainer_loader import Snapshot, TrainerLoader
from asyncdata.loader import Loader

T = TypeVar("T")

if TYPE_CHECKING:

    class Callback: ...
else:
    Callback = require("lightning.pytorch", "lightning", "The Lightning adapter").Callback


class LightningLoader(TrainerLoader[T], Callback):
    """Both the training data and a callback: `Trainer(callbacks=[data]).fit(model, data)`.

    Lightning itself restores a loader from some checkpoints only, and reads one batch ahead.
    """

    def __init__(self, loader: Loader[T]) -> None:
        super().__init__(loader)
        self._trainer: Any = None
        self._unfinished: Snapshot | None = None
        """The place before a step that is under way."""
        self._restored: Mapping[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return "asyncdata"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not hasattr(getattr(trainer.fit_loop, "epoch_loop", None), "reset_restart_stage"):
            raise Error(
                "This version of Lightning lacks epoch_loop.reset_restart_stage, which asyncdata needs."
            )
        self._trainer, self._restored = trainer, None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if self.state_key not in checkpoint["callbacks"]:
            raise StateError(
                "The checkpoint has no loader state. To start the data anew, load only its weights."
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state != self._restored:  # Lightning may bring it again as a loader's state, and later.
            super().load_state_dict(state)
            self._restored = state

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._restored is None and trainer.ckpt_path:
            raise StateError(
                "The checkpoint has no loader state. To start the data anew, load only its weights."
            )
        fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        epochs, batches = fit.epoch_progress, loop.batch_progress
        over = batches.is_last_batch or batches.current.ready >= trainer.num_training_batches
        if over and epochs.total.processed == epochs.total.started:
            # The epoch is counted as over, yet Lightning may go on counting its batches. It would then cut
            # the next epoch short, or not count it as started.
            if epochs.total.completed < epochs.total.processed:
                epochs.increment_completed()
            if loop.restarted_on_train_batch_end:
                batches.increment_completed()
            batches.reset_on_run()
            loop.reset_restart_stage()
            fit.reset_restart_stage()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not self._given:
            raise Error("Give this LightningLoader to Trainer.fit as the training data too, not its loader.")
        self._unfinished = self._trained
        self._on_trained(last=batch_idx + 1 >= trainer.num_training_batches)

    def on_train_batch_end(self, *arguments: Any) -> None:
        self._unfinished = None

    def on_exception(self, *arguments: Any) -> None:
        self._trained, self._unfinished = self._unfinished or self._trained, None

    def __iter__(self) -> Iterator[T]:
        if self._trainer is None:
            raise Error(
                "A LightningLoader must be among the Trainer's callbacks too, or a resume would go wrong."
            )
        return super().__iter__()

    def _on_given(self) -> None:
        """It has not been trained on yet."""

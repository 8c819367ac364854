"""transformers' `Trainer`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncdata.errors import Error, StateError, require
from asyncdata.integrations.trainer_loader import TrainerLoader

_FILE = "asyncdata_state.json"
_HOOKS = (
    "get_train_dataloader",
    "get_resumed_dataloader",
    "_save_rng_state",
    "_load_optimizer_and_scheduler",
)

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = require("transformers", "transformers", "The transformers adapter").Trainer


class Trainer(_Base):  # type: ignore[misc]
    """transformers' `Trainer`, for an `asyncdata.Loader` of whole batches as its `train_dataset`.

    Checkpoints hold the loader's state, so a resume replays nothing.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if missing := [hook for hook in _HOOKS if not hasattr(_Base, hook)]:
            raise Error(
                f"This version of transformers lacks Trainer.{missing[0]}, which asyncdata needs. Use 5.27."
            )
        super().__init__(*args, **kwargs)
        if self.args.ignore_data_skip:
            raise Error(
                "Leave ignore_data_skip off: nothing is replayed, and it would miscount the epoch's steps."
            )
        self._batches: TrainerLoader[Any] = TrainerLoader(self.train_dataset)

    def get_train_dataloader(self) -> Any:
        if self._batches.loader is not self.train_dataset:
            self._batches = TrainerLoader(self.train_dataset)
        return self._batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save:
            Path(output_dir, _FILE).write_text(json.dumps(self._batches.state_dict()), encoding="utf-8")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            try:
                state = json.loads(Path(checkpoint, _FILE).read_bytes())
            except (OSError, ValueError) as error:
                raise StateError(
                    f"{checkpoint} has no usable loader state ({error}). "
                    "To start the data anew, load only its weights."
                ) from None
            self._batches.load_state_dict(state)
        super()._load_optimizer_and_scheduler(checkpoint)

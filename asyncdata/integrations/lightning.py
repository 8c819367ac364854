"""Lightning."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from asyncdata.errors import Error, StateError, require
from asyncdata.integrations.evaluation import check_loader, evaluation_pass
from asyncdata.integrations.trainer_loader import Snapshot, TrainerLoader
from asyncdata.loader import Loader
from asyncdata.loader.misuse import lightning_loop
from asyncdata.loader.state_format import KEY, decode

T = TypeVar("T")


def _packages() -> list[ModuleType]:
    """Lightning is published under two names, and either or both may be installed."""
    packages = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ModuleNotFoundError):
            packages.append(import_module(name))
    return packages or [require("lightning.pytorch", "lightning", "The Lightning adapter")]


if TYPE_CHECKING:

    class Callback: ...
else:

    class Callback(*(package.Callback for package in _packages())):
        """Each package's Trainer takes only its own callbacks."""


_NO_STATE = "The checkpoint has no loader state. To start the data anew, load only its weights."
_BATCHES = "asyncdata_batches_per_step"


class LightningLoader(TrainerLoader[T], Callback):
    """Both the training data and a callback: `Trainer(callbacks=[data]).fit(model, data)`.

    Lightning itself restores a loader from some checkpoints only, and reads one batch ahead.

    Under `global_batch` it sets `accumulate_grad_batches`, and weights each batch's mean loss by its `share`.
    """

    def __init__(self, loader: Loader[T]) -> None:
        super().__init__(loader)
        self._trainer: Any = None
        self._unfinished: Snapshot | None = None
        """The place before a step that is under way."""
        self._restored: Mapping[str, Any] | None = None
        self._batches_per_step: int | None = None
        """Under `global_batch`."""

    @property
    def state_key(self) -> str:
        return "asyncdata"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not hasattr(getattr(trainer.fit_loop, "epoch_loop", None), "reset_restart_stage"):
            raise Error(
                "This version of Lightning lacks epoch_loop.reset_restart_stage, which asyncdata needs."
            )
        self._trainer, self._restored = trainer, None
        if stage == "fit" and (plan := self._plan()):
            self._batches_per_step = plan.batches
            self._set_accumulation(trainer, pl_module)

    def _set_accumulation(self, trainer: Any, pl_module: Any) -> None:
        if pl_module.automatic_optimization:
            asked = trainer.accumulate_grad_batches
            trainer.accumulate_grad_batches = self._accumulation("accumulate_grad_batches", asked)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._batches_per_step:
            checkpoint[_BATCHES] = self._batches_per_step

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if (state := checkpoint["callbacks"].get(self.state_key)) is None:
            self.load_state_dict(state := _state_of_bare_loader(checkpoint))
        if (saved := decode(state)).position.at is not None or saved.taken:
            self._check_epoch_length(state, "Change it with a checkpoint from the end of an epoch.")
        if self._batches_per_step:
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            _recount(progress, checkpoint.get(_BATCHES, 1), self._batches_per_step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state != self._restored:  # Lightning may bring it again as a loader's state, and later.
            super().load_state_dict(state)
            self._restored = state

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._restored is None and trainer.ckpt_path:
            raise StateError(_NO_STATE)
        per_step, limit = self._batches_per_step, trainer.num_training_batches
        if per_step and limit % per_step > 0 and not trainer.fast_dev_run:
            raise ValueError(
                f"limit_train_batches ends the epoch after {limit} batches, within a step of {per_step}. "
                "Give the loader steps_per_epoch instead."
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
        self._set_accumulation(trainer, pl_module)  # A GradientAccumulationScheduler may have changed it.
        self._unfinished = self._trained
        self._on_trained(last=batch_idx + 1 >= trainer.num_training_batches)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self.global_batch and self._current and trainer.training:
            # Lightning has divided the loss by the accumulation, and gives no way to replace it.
            weight = self._current.weight * trainer.accumulate_grad_batches
            loss.register_hook(lambda gradient: gradient * weight)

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


def _recount(progress: dict[str, Any], before: int, now: int) -> None:
    """Turn a checkpoint's counts from steps of `before` batches into steps of `now`.

    Like the loader's state, they go back to the start of an unfinished step.
    """
    current = progress["current"]
    unfinished = current["processed"] % before
    if rewound := unfinished or current["ready"] > current["processed"]:
        progress["is_last_batch"] = False
    for counts in (progress["total"], current):
        processed = (counts["processed"] - unfinished) // before * now
        # By this lag Lightning knows a checkpoint from on_train_batch_end.
        lag = 0 if rewound else counts["processed"] - counts["completed"]
        counts.update(ready=processed, started=processed, processed=processed, completed=processed - lag)


def _state_of_bare_loader(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """What Lightning has saved of a `Loader` that was its training data, if that is exact."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    states = loop.get("state_dict", {}).get("combined_loader", [])
    if len(states) != 1 or KEY not in states[0]:
        raise StateError(_NO_STATE)
    state: Mapping[str, Any] = states[0]
    given, trained = decode(state).step, loop["epoch_loop.batch_progress"]["total"]["processed"]
    if given != trained:
        raise StateError(
            f"The checkpoint is of a bare Loader that had given {given} batches, of which {trained} were "
            "trained on. Use one from the end of an epoch, or load only its weights to start the data anew."
        )
    return state


class LightningEvalLoader(Generic[T]):
    """Validation, test or prediction data in which each sample counts once, on any number of ranks.

    Whatever the loader's `uneven`, a rank that runs out takes repeated batches until all are done, as the
    model and its metrics may make collective calls. What `self.log` and the module's torchmetrics take in
    from those is undone. A prediction repeats nothing.
    """

    def __init__(self, loader: Loader[T]) -> None:
        check_loader(loader)
        self.loader = loader
        self.repeated = False
        """Whether the batch in `validation_step` or `test_step` only keeps this rank in step."""
        self._given: deque[bool] = deque()
        """Whether each batch that Lightning has read ahead is repeated."""

    def __iter__(self) -> Iterator[T]:
        loop = lightning_loop(sys._getframe().f_back)
        if loop and loop is loop.trainer.predict_loop:
            return (batch for batch, _ in evaluation_pass(self.loader, in_step=False))
        if not hasattr(loop, "_evaluation_step"):
            raise Error(
                "A LightningEvalLoader must itself be a Trainer's validation, test or prediction data. "
                "Train on a LightningLoader."
            )
        # No callback comes after all the others and the module's own hooks, any of which may log.
        loop._evaluation_step = partial(_evaluation_step, loop)
        return self._batches()

    def _batches(self) -> Iterator[T]:
        self._given.clear()
        for batch, repeated in evaluation_pass(self.loader):
            self._given.append(repeated)
            yield batch


def _evaluation_step(
    loop: Any, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any
) -> None:
    """Lightning's own step, after which the metrics forget a repeated batch."""
    step = partial(type(loop)._evaluation_step, loop, batch, batch_idx, dataloader_idx, dataloader_iter)
    loaders = loop._combined_loader.flattened
    mixed = dataloader_iter is not None or (len(loaders) > 1 and not loop._is_sequential)
    if mixed and any(isinstance(each, LightningEvalLoader) for each in loaders):
        raise Error(
            "Each step must take one batch of a LightningEvalLoader. Use neither dataloader_iter, nor "
            "a CombinedLoader in another mode than 'sequential'."
        )
    if not isinstance(data := loaders[dataloader_idx], LightningEvalLoader):
        step()
        return
    data.repeated = data._given.popleft()
    with _metrics_unchanged(loop.trainer) if data.repeated else nullcontext():
        step()
    data.repeated = False
    for metric in loop.trainer._results.values():
        if hasattr(metric, "cumulated_batch_size"):
            # Lightning averages this count over the ranks, and would round an integer down.
            metric.cumulated_batch_size = metric.cumulated_batch_size.float()


@contextmanager
def _metrics_unchanged(trainer: Any) -> Iterator[None]:
    """Metrics that are first logged meanwhile stay, but empty: every rank must have each, to reduce it."""
    before = {id(metric): (metric.update_count, _copied(metric.metric_state)) for metric in _metrics(trainer)}
    yield
    for metric in _metrics(trainer):
        updates, state = before.get(id(metric)) or (0, _copied(metric._defaults))
        if metric.update_count != updates:
            for name, value in state.items():
                setattr(metric, name, value)


def _metrics(trainer: Any) -> list[Any]:
    """The module's torchmetrics, and those in which Lightning keeps what `self.log` is given."""
    found = [*trainer._results.values(), *trainer.lightning_module.modules()]
    return [each for each in found if isinstance(each, sys.modules["torchmetrics"].Metric)]


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value[:] if isinstance(value, list) else value.clone() for name, value in state.items()}

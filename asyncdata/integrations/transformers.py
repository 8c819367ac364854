"""transformers' `Trainer`."""

import copy
import json
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from asyncdata.errors import Error, StateError, brief, require
from asyncdata.integrations.evaluation import check_loader, evaluation_pass, group_of
from asyncdata.integrations.trainer_loader import Snapshot, TrainerLoader
from asyncdata.loader import Loader
from asyncdata.loader.delivery import Origins

_FILE = "asyncdata_state.json"
_HOOKS = ("get_train_dataloader", "_save_rng_state", "_load_optimizer_and_scheduler")
_LABELS = ("labels", "shift_labels")
_IGNORED = -100

_transformers = require("transformers", "transformers", "The transformers adapter")
_accelerate = require("accelerate", "transformers", "The transformers adapter")
torch = require("torch", "transformers", "The transformers adapter")
_Base: Any = _transformers.Trainer


@cache
def _never_skip_our_batches() -> None:
    """Releases without `get_resumed_dataloader` call accelerate directly. Other loaders still reach it."""
    module: Any = sys.modules[_Base.__module__]
    skip = module.skip_first_batches

    def skip_first_batches(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return dataloader if isinstance(dataloader, TrainerLoader) else skip(dataloader, *args, **kwargs)

    module.skip_first_batches = skip_first_batches


class Trainer(_Base):  # type: ignore[misc]
    """transformers' `Trainer`, for an `asyncdata.Loader` of whole batches as its `train_dataset`.

    Checkpoints hold the loader's state, so a resume replays nothing. `eval_dataset`, `evaluate` and `predict`
    take loaders too, and count each sample once on any number of ranks.

    Under `global_batch` it sets `gradient_accumulation_steps`, and weights each batch's mean loss by its
    `share`. A loss that is divided by `num_items_in_batch` stays so, over the step's real batches.
    """

    args: Any
    compute_loss: Callable[..., Any]
    training_step: Callable[..., Any]
    gather_function: Callable[[Any], Any]
    prediction_step: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if missing := [hook for hook in _HOOKS if not hasattr(_Base, hook)]:
            raise Error(
                f"This version of transformers lacks Trainer.{missing[0]}, which asyncdata needs. Use 5.27."
            )
        if not hasattr(_Base, "get_resumed_dataloader"):
            _never_skip_our_batches()
        super().__init__(*args, **kwargs)
        if self.args.ignore_data_skip:
            raise Error(
                "Leave ignore_data_skip off: nothing is replayed, and it would miscount the epoch's steps."
            )
        self._batches: Any = None
        self._asked_accumulation = self.args.gradient_accumulation_steps
        self._waiting: deque[Snapshot] = deque()
        """For each batch of the step that has yet to be trained on."""
        if self.train_dataset is not None:
            self._batches = TrainerLoader(self.train_dataset)
            if self._batches.global_batch:
                self.args = copy.copy(self.args)  # The caller's may serve again, with another batch size.
                self._set_accumulation()
        # Wrapped and not overridden, as a subclass's own need not call the base's.
        self.training_step = partial(self._weighted_step, self.training_step)
        data = self.eval_dataset
        for each in data.values() if isinstance(data, dict) else [data]:
            if isinstance(each, Loader):
                check_loader(each)

    @property
    def share(self) -> float:
        """`Loader.share`, of the batch in training."""
        return float(self._batches.share)

    @property
    def step_done(self) -> bool:
        """`Loader.step_done`, of the batch in training."""
        return bool(self._batches.step_done)

    @property
    def origins(self) -> Origins:
        """`Loader.origins`, of the batch in training."""
        return list(self._batches.origins)

    def get_train_dataloader(self) -> Any:
        if not self._batches or self._batches.loader is not self.train_dataset:
            self._batches = TrainerLoader(self.train_dataset)
        if self._batches.global_batch:
            self._set_accumulation()
        return self._batches

    def _set_accumulation(self) -> None:
        name = "gradient_accumulation_steps"
        setattr(self.args, name, self._batches._accumulation(name, self._asked_accumulation))

    def get_total_train_batch_size(self, args: Any) -> Any:
        return (self._batches and self._batches.global_batch) or super().get_total_train_batch_size(args)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """A step's batches, and the number of their labels."""
        self._waiting.clear()
        batches, counted, weighted = [], [], self._batches and self._batches.global_batch
        for batch in islice(epoch_iterator, num_batches):
            if given := self._batches and self._batches._current:
                self._waiting.append(given)
            batches.append(batch)
            counted.append(_without_labels(batch) if weighted and given and given.repeated else batch)
        _, labels = super().get_batch_samples(iter(counted), num_batches, device)
        if weighted and torch.is_tensor(labels):
            labels = labels.clamp(min=1)  # A step may have nothing but fillers.
        return batches, labels

    def _weighted_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        if not self._waiting:
            return step(model, inputs, num_items_in_batch)
        current = self._batches._current = self._waiting.popleft()
        if not self._batches.global_batch:
            return step(model, inputs, num_items_in_batch)
        compute, weight = self.compute_loss, self._weight(current, num_items_in_batch is not None)

        def weighted(*args: Any, **kwargs: Any) -> Any:
            loss = compute(*args, **kwargs)
            return (loss[0] * weight, *loss[1:]) if isinstance(loss, tuple) else loss * weight

        self.compute_loss = weighted
        try:
            return step(model, inputs, num_items_in_batch)
        finally:
            self.compute_loss = compute

    def _weight(self, batch: Snapshot, labels_counted: bool) -> float:
        """By which to multiply what `compute_loss` gives."""
        declared = getattr(self, "loss_is_scaled_for_ga", None)
        if labels_counted and declared is not False:  # The loss is its part of the step's already.
            if self.args.world_size > 1 and not self.args.average_tokens_across_devices:
                raise ValueError(
                    "With global_batch, set average_tokens_across_devices=True. Otherwise each rank divides "
                    "by its own tokens, and a step depends on the number of ranks."
                )
            return float(not batch.repeated)
        divided = declared is not None or self.compute_loss_func is None
        return batch.weight * (int(self.current_gradient_accumulation_steps) if divided else 1)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return data if isinstance(data, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Loader) else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        evaluation, gradient_state = (
            _Evaluation(dataloader, self.args.device),
            self.accelerator.gradient_state,
        )
        before = self.gather_function, self.args.average_tokens_across_devices
        step = self.prediction_step
        # Wrapped and not overridden, as a subclass's own need not call the base's.
        self.gather_function, self.prediction_step = evaluation.gather, partial(evaluation.predict, step)
        self.args.average_tokens_across_devices = False  # It would count the tokens of repeated batches.
        gradient_state._add_dataloader(evaluation)  # `batch_eval_metrics` asks it for the last batch.
        try:
            output = super().evaluation_loop(evaluation, *args, **kwargs)
        finally:
            gradient_state._remove_dataloader(evaluation)
            self.prediction_step = step
            self.gather_function, self.args.average_tokens_across_devices = before
        return output._replace(num_samples=evaluation.samples)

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
            self._batches._check_epoch_length(state, "Keep it, or begin a new run from the weights.")
            self._batches.load_state_dict(state)
        super()._load_optimizer_and_scheduler(checkpoint)


def _without_labels(batch: Any) -> Any:
    ignored = {
        name: torch.full_like(batch[name], _IGNORED) for name in _LABELS if torch.is_tensor(batch.get(name))
    }
    return {**batch, **ignored}


class _Evaluation:
    """One pass of `evaluation_loop`, whose own gathering needs batches of one size, and keeps them all."""

    def __init__(self, loader: Loader[Any], device: Any) -> None:
        check_loader(loader)
        self._loader, self._device, self._group = loader, device, group_of(loader)
        self.samples = 0
        """Of all ranks, so far."""
        self.end_of_dataloader = False
        self.remainder = -1
        """accelerate would cut the last batch down to so many samples."""
        self._size, self._repeated, self._loss_is_next = 0, False, False

    def __iter__(self) -> Iterator[Any]:
        for current, following in pairwise(chain(evaluation_pass(self._loader), [None])):
            assert current
            (batch, self._repeated), self.end_of_dataloader = current, following is None
            if (size := _transformers.trainer_pt_utils.find_batch_size(batch)) is None:
                raise Error(f"Expected batches of tensors, as from batch() | collate(), not {brief(batch)}.")
            self._size = size
            self.samples += sum(self._counts(size))
            yield batch

    def predict(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss, *others = step(*args, **kwargs)
        self._loss_is_next = loss is not None
        return loss, *others

    def gather(self, tensors: Any) -> Any:
        """The rows of all ranks for this step, less those of repeated batches."""
        if self._loss_is_next:  # It comes once for each sample of the arguments' batch size, not of ours.
            self._loss_is_next, tensors = False, tensors[:1].repeat(self._size)
        if not self._group:
            return tensors
        return _accelerate.utils.recursively_apply(self._gather_rows, tensors, error_on_other_type=True)

    def _gather_rows(self, tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        counts = self._counts(len(tensor))
        padded = tensor.new_zeros((max(counts), *tensor.shape[1:]))
        if not self._repeated:
            padded[: len(tensor)] = tensor
        return torch.cat([part[:count] for part, count in zip(self._of_ranks(padded), counts, strict=True)])

    def _counts(self, rows: int) -> list[int]:
        count = torch.tensor([0 if self._repeated else rows], device=self._device)
        return [int(each) for each in self._of_ranks(count)]

    def _of_ranks(self, tensor: Any) -> list[Any]:
        if not self._group:
            return [tensor]
        parts = [torch.empty_like(tensor) for _ in range(self._group.size())]
        torch.distributed.all_gather(parts, tensor, self._group)
        return parts

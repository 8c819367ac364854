"""Adapters for trainers. Each module imports its own trainer, and `as_dataset` only when it is called."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from asyncdata.errors import require
from asyncdata.pipeline.pipeline import Pipeline

T = TypeVar("T")

if TYPE_CHECKING:
    from asyncdata.integrations.torch_dataset import Dataset


def as_dataset(
    pipeline: Pipeline[T], *, column_names: Sequence[str] | None = None, **loader_options: Any
) -> "Dataset[T]":
    """An `IterableDataset`, for torch's `DataLoader` and torchdata's `StatefulDataLoader`.

    Args:
        pipeline: What to run. If it makes batches, give the `DataLoader` `batch_size=None`.
        column_names: Kept as an attribute, for code that asks a dataset for it.
        loader_options: Those of `Loader`.
    """
    require("torch", "torch", "as_dataset()")
    from asyncdata.integrations.torch_dataset import Dataset

    return Dataset(pipeline, None if column_names is None else list(column_names), loader_options)

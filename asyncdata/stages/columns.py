"""What stages do with the dicts of arrays that `Parquet(batch_rows=)` gives."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from asyncdata.errors import require
from asyncdata.pipeline.node import Node
from asyncdata.sources.row_batches import RowBatches

_MAY_SPLIT = ("flat_map", "unbatch", "stage", "pack")


def has_unshuffled_rows(node: Node) -> bool:
    """Whether its items hold batches of rows in their files' order."""
    if isinstance(stage := node.operator, RowBatches):
        return not stage.shuffle
    return stage.name not in _MAY_SPLIT and any(map(has_unshuffled_rows, node.inputs))


def tensors_of(collate: Callable[[Any], Any], batch: Any) -> Any:
    """`collate` takes a list of samples, which a `map` or another input of a mixture may have made."""
    if isinstance(batch, list):
        return collate(batch)
    return _converted(require("torch", "torch", "collate()"), batch)


def _converted(torch: Any, value: Any) -> Any:
    """As in a batch of samples, strings and a field with a None are lists. torch has no type for times."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            return torch.from_numpy(value if value.flags.carray else value.copy())
        if value.dtype.kind != "O":
            return value
        rows = value.tolist()
        if np.ndarray not in set(map(type, rows)):
            return rows
        rows = [_converted(torch, row) for row in rows]
        alike = all(torch.is_tensor(row) and row.shape == rows[0].shape for row in rows)
        return torch.stack(rows) if alike else rows
    if isinstance(value, Mapping):
        return {name: _converted(torch, each) for name, each in value.items()}
    return tuple(_converted(torch, each) for each in value) if type(value) is tuple else value

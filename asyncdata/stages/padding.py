"""Collating sequences of different lengths."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncdata.errors import brief, require
from asyncdata.order.randomness import Ints
from asyncdata.stages.collate import default_collate
from asyncdata.stages.rows import get_field, token_ids

IGNORED = -100
"""The label that torch's and transformers' losses leave out."""

_PER_TOKEN = {"labels": IGNORED, "attention_mask": 0, "position_ids": 0, "token_type_ids": 0}


def pad_collate(samples: Sequence[Any], pad: int = 0) -> dict[str, Any]:
    """For `collate`: pad id sequences, or rows with `input_ids`, on the right to the longest.

    It gives `input_ids`, `attention_mask` and `labels` as int64 tensors. Labels are the rows' own, or else
    the ids, and -100 on padding. Rows' other fields are collated as usual. For another `pad`, pass
    `functools.partial(pad_collate, pad=...)`.
    """
    ids = [token_ids(sample) for sample in samples]
    batch = {
        "input_ids": _padded(ids, pad),
        "attention_mask": _padded([[1] * len(each) for each in ids], 0),
        "labels": _padded(ids, IGNORED),
    }
    for name in samples[0] if isinstance(samples[0], Mapping) else ():
        values = [get_field(sample, name) for sample in samples]
        if name in _PER_TOKEN and (isinstance(values[0], list | tuple) or getattr(values[0], "ndim", False)):
            batch[name] = _padded(values, _PER_TOKEN[name])
        elif name != "input_ids":
            batch[name] = default_collate(values)
    return batch


def _padded(rows: Sequence[Any], value: int) -> Any:
    table = np.full((len(rows), max(map(len, rows))), value, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = id_array(row)
    return require("torch", "torch", "pad_collate()").from_numpy(table)


def id_array(ids: Any) -> Ints:
    if isinstance(ids, str):
        raise TypeError("Expected token ids, not text. Put tokenize before this stage.")
    array = np.frombuffer(ids, np.uint8) if isinstance(ids, bytes) else np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"Token ids must be one sequence of whole numbers, not {brief(ids)}.")
    return array.astype(np.int64, copy=False)

"""Documents into one row without padding, for variable-length attention."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncdata.errors import require
from asyncdata.order.randomness import Ints
from asyncdata.stages.masks import IGNORED, attended, labelled
from asyncdata.stages.row_fields import id_array


def varlen_collate(samples: Sequence[Any]) -> dict[str, Any]:
    """For `collate`: join blocks from `pack`, id sequences or rows with `input_ids` into one row.

    It gives the arguments with which a causal model of transformers keeps the documents apart: `input_ids`,
    `labels` and `position_ids` of shape (1, tokens), `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q`,
    `max_length_k` and `use_cache=False`. A document begins with each sample, and wherever a sample's
    `position_ids` are 0. Its first label is -100. Masks count as in `pack`, and other fields are dropped.
    """
    if not isinstance(samples, list | tuple):
        raise TypeError(f"varlen_collate takes lists, not a {type(samples).__name__}. Put batch(size) first.")
    torch = require("torch", "torch", "varlen_collate()")
    documents = [labelled(sample) for sample in samples]
    if not any(len(ids) for ids, _ in documents):
        raise ValueError("The batch has no tokens. Filter out empty documents.")
    ids, labels = map(np.concatenate, zip(*documents, strict=True))
    positions = np.concatenate(
        [_positions(sample, len(each)) for sample, (each, _) in zip(samples, documents, strict=True)]
    )
    starts = np.flatnonzero(positions == 0)
    labels[starts] = IGNORED
    edges = np.append(starts, len(ids)).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {
        "input_ids": torch.from_numpy(ids[None]),
        "labels": torch.from_numpy(labels[None]),
        "position_ids": torch.from_numpy(positions[None]),
        "cu_seq_lens_q": torch.from_numpy(edges),
        "cu_seq_lens_k": torch.from_numpy(edges.copy()),
        "max_length_q": longest,
        "max_length_k": longest,
        # With a cache, or an attention_mask, sdpa and eager attention let documents see each other.
        "use_cache": False,
    }


def _positions(sample: Any, length: int) -> Ints:
    if not isinstance(sample, Mapping) or sample.get("position_ids") is None:
        return np.arange(length, dtype=np.int64)
    positions, count = id_array(sample["position_ids"]), len(sample["input_ids"])
    if len(positions) == count and (real := attended(sample, count)) is not None:
        positions = positions[real]
    if len(positions) != length or ((positions != 0) & (np.diff(positions, prepend=-1) != 1)).any():
        raise ValueError("position_ids must have a number for each token, and count from 0 in each document.")
    return positions

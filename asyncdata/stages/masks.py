"""Which of a row's tokens are real and which are learned, as its masks and labels say."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import brief
from asyncdata.order.randomness import Ints
from asyncdata.stages.row_fields import get_field, id_array, token_ids

Flags: TypeAlias = NDArray[np.bool_]

IGNORED = -100
"""The label that torch's and transformers' losses leave out."""

_MASKED = "action assistant assistant_tokens completion label labels loss response target train"
LOSS_MASKS = frozenset(f"{name}_{ending}" for name in _MASKED.split() for ending in ("mask", "masks"))
"""The fields in which trainers write 1 for a token that is learned, and 0 for one that is not."""

CHAT_MASK = "assistant_masks"
"""The one that comes from a chat template."""

_WEIGHTS = frozenset({"loss_weight", "loss_weights", "token_weights"})
_LABELS = frozenset({"label", "label_ids", "targets", "target_ids"})
_UNRELATED = frozenset({"special_tokens_mask", "global_attention_mask"})


def chat_mask_of(field: Hashable) -> str:
    """The name of the assistant's mask for the ids in this field."""
    return CHAT_MASK if field == "input_ids" else f"{str(field).removesuffix('_input_ids')}_{CHAT_MASK}"


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def is_token_mask(name: Any, value: Any, length: int) -> bool:
    """Whether a field is called a mask, and has one number for each of so many tokens."""
    if not (isinstance(name, str) and "mask" in name.lower() and is_sequence(value) and len(value) == length):
        return False
    return not length or (np.ndim(value[0]) == 0 and np.asarray(value).dtype.kind in "biuf")


def _weighs_tokens(name: Any, value: Any, length: int) -> bool:
    """Whether a field that is not called a mask says, for each token, that some are not to be learned."""
    if name not in _WEIGHTS | _LABELS or not (is_sequence(value) and len(value) == length):
        return False
    return bool(np.any(np.asarray(value) != 1) if name in _WEIGHTS else np.any(np.asarray(value) == IGNORED))


def attended(row: Mapping[Any, Any], length: int) -> Flags | None:
    """Which tokens are not padding, if the row says."""
    mask = row.get("attention_mask")
    return None if mask is None else _per_token("attention_mask", mask, length).astype(np.bool_)


def labels_of(row: Mapping[Any, Any], ids: Ints, mask: Hashable = None) -> Ints:
    """The row's own labels, or else its ids, with `IGNORED` wherever one of its masks says so.

    `mask` names the only loss mask that counts.
    """
    has_own = is_sequence(row.get("labels"))
    labels = id_array(row["labels"]) if has_own else ids
    # Other labels, such as a translation, have their padding elsewhere.
    if (real := attended(row, len(ids))) is not None and (not has_own or are_ids(labels, ids)):
        labels = np.where(real, labels, IGNORED)
    if mask is not None:
        value = get_field(row, mask)
        return labels if value is None or mask == "labels" else _masked(labels, mask, value)
    for name, value in row.items():
        if name in LOSS_MASKS and value is not None:
            labels = _masked(labels, name, value)
        elif name in ("input_ids", "attention_mask") or name in _UNRELATED or has_own:
            continue
        elif (is_token_mask(name, value, len(ids)) and not _is_of_another_field(row, name)) or _weighs_tokens(
            name, value, len(ids)
        ):
            raise ValueError(
                f"The field {name!r} may mark the tokens to learn, or those to leave out. Give the row a "
                "'loss_mask' in its place, with 1 for those to learn, or its own 'labels', or remove "
                f"the field. pack also takes mask={name!r}."
            )
    return labels


def _is_of_another_field(row: Mapping[Any, Any], name: str) -> bool:
    """As `chosen_attention_mask` is, which only by chance has the length of `input_ids`."""
    if name.endswith(CHAT_MASK):  # Ids that were moved or copied to `input_ids` must not lose their mask.
        return any(
            chat_mask_of(key) == name
            and is_sequence(ids)
            and len(ids) == len(row[name])
            and not np.array_equal(ids, token_ids(row))
            for key, ids in row.items()
        )
    stem = name.removesuffix("_attention_mask")
    return stem != name and any(key != name and str(key).startswith(stem) for key in row)


def _masked(labels: Ints, name: Any, value: Any) -> Ints:
    mask = _per_token(name, value, len(labels))
    learned = mask.astype(np.bool_)
    if np.count_nonzero(mask != learned):
        raise ValueError(f"{name} must be 0 or 1 for each token, not {brief(value)}.")
    return np.where(learned, labels, IGNORED)


def labelled(item: Any, mask: Hashable = None, keep_padding: bool = False) -> tuple[Ints, Ints]:
    """The ids and labels of a document that is to be joined to others. They may be the same array."""
    if type(item) is np.ndarray or not isinstance(item, Mapping):
        ids = id_array(item)
        if mask is not None:
            raise TypeError(
                f"mask={mask!r} needs rows with that field, not ids alone. Pass into='input_ids' to tokenize."
            )
        return ids, ids
    ids = id_array(token_ids(item))
    if is_sequence(own := item.get("labels", 0)) and len(own) != len(ids) and IGNORED not in own:
        item, own = {**item, "labels": None}, None  # They describe the whole document, as its topics do.
    labels = labels_of(item, ids, mask)
    if is_sequence(own) and not are_ids(labels, ids):
        raise ValueError(
            "Packing labels every token with itself or -100, and would lose this row's own labels. "
            "Remove them."
        )
    if not keep_padding and (real := attended(item, len(ids))) is not None:
        return ids[real], labels[real]
    return ids, labels


def are_ids(labels: Ints, ids: Ints) -> bool:
    """Whether each token is its own label, or is ignored."""
    return labels.shape == ids.shape and bool(((labels == ids) | (labels == IGNORED)).all())


def _per_token(name: str, value: Any, length: int) -> NDArray[Any]:
    mask = _as_array(value)
    if mask.shape != (length,) or mask.dtype.kind not in "biuf":
        raise ValueError(f"{name} must have one number for each of the {length} tokens, not {brief(value)}.")
    return mask


def _as_array(mask: Any) -> NDArray[Any]:
    if type(mask) is list:
        with suppress(TypeError, ValueError):  # Several times quicker than NumPy, for small whole numbers.
            return np.frombuffer(bytearray(mask), np.uint8)
    return np.asarray(mask)

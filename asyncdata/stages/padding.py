"""Lists of samples into tensors, with each ragged field padded to its longest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncdata.errors import brief, require
from asyncdata.stages.collate import columns, default_collate, has_only_numbers
from asyncdata.stages.masks import IGNORED, LOSS_MASKS, is_sequence, labels_of
from asyncdata.stages.row_fields import MissingField, id_array

_LABELS = ("labels", "label_ids")
_TOKENS = ("ids", "tokens", "chosen", "rejected", "prompt", "completion", "response")
_PER_TOKEN = ("position_ids", "token_type_ids")
"""Like the two above, these are the endings of fields' names."""
_SIGNALS = ("int8", "uint8", "int16")
"""The types of sound and pixels."""


def pad_collate(samples: Sequence[Any], pad: int = 0, *, lengths: bool | Mapping[Any, int] = False) -> Any:
    """For `collate`: pad each field of numbers at its end, along every axis, to the longest in the batch.

    Id sequences, and rows with `input_ids`, give `input_ids`, `attention_mask` and `labels` as int64 tensors.
    Labels are the rows' own, or else the ids, and -100 on padding and where a mask such as `assistant_masks`
    is 0. A field such as `chosen_input_ids` gains a `chosen_attention_mask`. Fields that hold no sequences of
    numbers are collated as usual. Pass options with `functools.partial`.

    Args:
        samples: Dicts or tuples, which may be nested, or arrays.
        pad: Fills token ids: whole numbers in a field whose name ends in `ids`, `tokens`, `chosen`,
            `rejected`, `prompt`, `completion` or `response`. Those in one that ends in `labels` are filled
            with -100. Both become int64. All others, such as masks and waveforms, get 0 and keep their type.
            A tuple's parts count as its field does. Without a name, whole numbers are ids, unless their type
            is that of sound or pixels: int16, int8 or uint8.
        lengths: True adds `<field>_lengths` for each padded field: each sample's length, or its shape if it
            has several axes. A dict such as `{"mel": -1}` names the fields, and the axis to measure. A
            tuple's lengths follow its fields.
    """
    if not isinstance(samples, list | tuple):
        raise TypeError(
            f"pad_collate takes lists, not a {type(samples).__name__}. Put batch(size) before it."
        )
    if not isinstance(lengths, bool | Mapping):
        raise TypeError(f"lengths must be True, False or a dict of fields and axes, not {brief(lengths)}.")
    padder = _Padder(pad, lengths)
    if any(isinstance(sample, Mapping) for sample in samples) or all(map(_is_ids, samples)):
        if any(_type_of(sample) in _SIGNALS and len(sample) and sample.min() < 0 for sample in samples):
            raise ValueError(
                "Bare arrays of whole numbers are token ids, but these have negative values. "
                "If they are sound, put each in a dict, as in {'wave': samples}."
            )
        batch: Any = padder.rows(
            [each if isinstance(each, Mapping) else {"input_ids": each} for each in samples]
        )
    elif all(isinstance(sample, tuple) for sample in samples) or not all(map(_is_numeric, samples)):
        batch = padder.tuples(samples)
    else:
        batch = padder.tuples([(sample,) for sample in samples])
        batch = batch if lengths else batch[0]
    if isinstance(lengths, Mapping) and (missing := lengths.keys() - padder.measured):
        raise MissingField(f"lengths names {missing.pop()!r}, which is no field with sequences of numbers.")
    return batch


class _Padder:
    def __init__(self, pad: int, lengths: bool | Mapping[Any, int]) -> None:
        self._torch = require("torch", "torch", "pad_collate()")
        self._pad, self._lengths = pad, lengths
        self.measured: set[Any] = set()

    def rows(self, rows: Sequence[Any]) -> dict[Any, Any]:
        fields, batch = columns(rows), {}
        own = set(fields)
        if "input_ids" in fields:
            fields = _with_labels(rows, fields)
        for name, values in fields.items():
            batch[name], lengths = self._field(name, values, name, measure=name in own)
            if lengths is not None:
                if f"{name}_lengths" in fields:
                    raise ValueError(f"The rows have a field '{name}_lengths' already. Rename or remove it.")
                batch[f"{name}_lengths"] = lengths
            mask = str(name).removesuffix("input_ids") + "attention_mask"
            if _ends(name, ("_input_ids",)) and mask not in fields and getattr(batch[name], "ndim", 0) == 2:
                batch[mask] = self._padded(mask, [np.ones(len(each), np.int64) for each in values], mask)
        return batch

    def tuples(self, rows: Sequence[Any], name: Any = None) -> list[Any]:
        if not all(isinstance(row, tuple | list) and len(row) == len(rows[0]) for row in rows):
            what = "samples" if name is None else f"values of the field {name!r}"
            hint = " Put tokenize before this stage." if isinstance(rows[0], str) else ""
            raise TypeError(
                f"The {what} must be numbers, or have the same parts, unlike {brief(rows)}.{hint}"
            )
        names = getattr(rows[0], "_fields", range(len(rows[0])))
        found = [
            self._field(part, values, part if isinstance(part, str) else _unnamed(name, values))
            for part, values in zip(names, map(list, zip(*rows, strict=True)), strict=True)
        ]
        return [batch for batch, _ in found] + [lengths for _, lengths in found if lengths is not None]

    def _field(self, name: Any, values: list[Any], kind: Any, measure: bool = True) -> tuple[Any, Any]:
        """The batch of a field, and its lengths if wanted. The name `kind` picks its filler."""
        if all(isinstance(value, Mapping) for value in values):
            return self.rows(values), None
        # Lists that are all empty could be of anything, and tuples are mostly a sample's parts.
        unclear = all(type(value) is tuple or (type(value) is list and not value) for value in values)
        if all(map(_is_numeric, values)) and (not unclear or _is_known(name)):
            arrays = [self._array(name, value, kind) for value in values]
            return self._padded(name, arrays, kind), self._measure(name, arrays) if measure else None
        if all(isinstance(value, tuple | list) and any(map(_is_array, value)) for value in values):
            return self.tuples(values, name), None
        return default_collate([{name: value} for value in values])[name], None

    def _names(self, name: Any) -> bool:
        return self._lengths if isinstance(self._lengths, bool) else name in self._lengths

    def _measure(self, name: Any, arrays: list[Any]) -> Any:
        if not self._names(name):
            return None
        self.measured.add(name)
        axes = max(array.ndim for array in arrays)
        shapes = self._torch.tensor([_shape(array, axes) for array in arrays], dtype=self._torch.int64)
        if isinstance(self._lengths, bool):
            return shapes[:, 0] if axes == 1 else shapes
        if not -axes <= (axis := self._lengths[name]) < axes:
            raise ValueError(f"lengths names axis {axis} of the field {name!r}, which has {axes}.")
        return shapes[:, axis].contiguous()

    def _array(self, name: Any, value: Any, kind: Any) -> Any:
        if _is_array(value):
            return value
        try:
            array = np.asarray(value)
        except ValueError:  # Its own lists are ragged.
            return self._padded(name, [self._array(name, part, kind) for part in value], kind).numpy()
        if array.dtype.kind in "fO" and array.size and self._filler(kind) is not None:
            numbers = np.asarray(value, object).ravel()
            if all(type(number) is int for number in numbers):  # NumPy found no whole type for them.
                raise ValueError(f"The token id {max(numbers, key=abs)} does not fit int64.")
        return array

    def _padded(self, name: Any, arrays: list[Any], kind: Any) -> Any:
        torch = self._torch
        if self._filler(kind) is not None:
            arrays = [_signed(array) if _type_of(array) == "uint64" else array for array in arrays]
        if not all(map(torch.is_tensor, arrays)):  # NumPy lacks some of torch's types, such as bfloat16.
            arrays = list(map(np.asarray, arrays))
        filled = [array for array in arrays if 0 not in array.shape]
        if len({array.ndim for array in filled}) > 1:
            shapes = brief([tuple(array.shape) for array in arrays])
            raise ValueError(f"The field {name!r} must have as many axes in every sample, not {shapes}.")
        axes = max(array.ndim for array in filled or arrays)
        shape = (len(arrays), *map(max, zip(*(_shape(array, axes) for array in arrays), strict=True)))
        types = {array.dtype for array in filled or arrays}  # An empty list says nothing of the type.
        if torch.is_tensor(arrays[0]):
            dtype = types.pop()
            for other in types:
                dtype = torch.promote_types(dtype, other)
            whole = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
            filler = self._filler(kind) if whole else None
            table = arrays[0].new_full(shape, filler or 0, dtype=dtype if filler is None else torch.int64)
        else:
            dtype = np.result_type(*types)
            filler = self._filler(kind) if dtype.kind in "iu" or not filled else None
            table = np.full(shape, filler or 0, dtype if filler is None else np.int64)
        for line, array in zip(table, arrays, strict=True):
            if 0 not in array.shape:
                line[tuple(map(slice, array.shape))] = array
        return torch.as_tensor(table)

    def _filler(self, name: Any) -> int | None:
        """For whole numbers that a model takes as int64."""
        if _ends(name, _LABELS):
            return IGNORED
        if _ends(name, (*_PER_TOKEN, "attention_mask")):
            return 0
        return self._pad if _ends(name, _TOKENS) else None


def _with_labels(rows: Sequence[Any], fields: dict[Any, list[Any]]) -> dict[Any, list[Any]]:
    """The fields of rows with `input_ids`, with what a language model needs."""
    ids = list(map(id_array, fields["input_ids"]))
    labels = list(map(labels_of, rows, ids))
    own = fields.get("labels", [])
    if not any(map(is_sequence, own)) and any(value is not None for value in own):
        labels = own  # Each labels its whole row.
    found: dict[Any, list[Any]] = {"input_ids": ids, "attention_mask": [None] * len(ids), "labels": labels}
    found |= {name: values for name, values in fields.items() if name not in ("input_ids", "labels")}
    for name in found.keys() & {"attention_mask", *LOSS_MASKS}:  # A null stands for no mask.
        found[name] = [
            np.ones(len(each), np.int64) if mask is None else np.asarray(mask).astype(np.int64)
            for mask, each in zip(found[name], ids, strict=True)
        ]
    return found


def _unnamed(field: Any, values: list[Any]) -> Any:
    """The name that picks the filler for a part of a tuple."""
    if isinstance(field, str):
        return field
    is_ids = _type_of(values[0]) not in _SIGNALS and all(map(_is_numeric, values))
    return "ids" if is_ids and any(map(len, values)) else None


def _type_of(value: Any) -> str | None:
    """Named alike for NumPy and torch."""
    return str(value.dtype).removeprefix("torch.") if _is_array(value) else None


def _signed(ids: Any) -> Any:
    return id_array(np.asarray(ids).ravel()).reshape(ids.shape)


def _ends(name: Any, endings: tuple[str, ...]) -> bool:
    return isinstance(name, str) and name.endswith(endings)


def _is_known(name: Any) -> bool:
    """Whether its name says that it holds numbers, whatever a batch has."""
    return _ends(name, ("ids", "mask", "masks", *_LABELS))


def _shape(array: Any, axes: int) -> tuple[int, ...]:
    return tuple(array.shape) if array.ndim == axes else (0,) * axes


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _is_numeric(value: Any) -> bool:
    """Whether it is an array of numbers, or a list of them, which may be nested or empty."""
    if isinstance(value, list | tuple):
        return has_only_numbers(list(value))
    return _is_array(value) and getattr(value.dtype, "kind", "f") in "biufc"


def _is_ids(sample: Any) -> bool:
    try:
        id_array(sample)
    except (TypeError, ValueError):
        return False
    return True

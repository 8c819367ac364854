"""Lists of samples into tensors."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain
from typing import Any, Unpack, overload

import numpy as np

from asyncdata.errors import brief, require
from asyncdata.pipeline import display
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.type_variables import Out
from asyncdata.runtime.buffers import LEAST_POOLED, BufferPool, Bytes, address_of
from asyncdata.runtime.executor import Step
from asyncdata.runtime.pickling import FutureTensor, is_plain_tensor
from asyncdata.runtime.seeds import Seed
from asyncdata.sources.row_batches import RowBatches
from asyncdata.stages.columns import tensors_of
from asyncdata.stages.map import Map, Options
from asyncdata.stages.row_fields import MissingField

_NUMBERS = (int, float, np.number, np.bool_)
_SCALARS: dict[type, type] = {int: np.int64, float: np.float64, bool: np.bool_}
_TORCH_DTYPES = frozenset(map(np.dtype, ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]))


@overload
def collate(fn: None = None, **options: Unpack[Options]) -> Stage[Any, Any]: ...
@overload
def collate(fn: Callable[[Any], Out], **options: Unpack[Options]) -> Stage[Any, Out]: ...
@overload
def collate(fn: Callable[[Any, Any], Out], **options: Unpack[Options]) -> Stage[Any, Out]: ...
def collate(fn: Callable[..., Any] | None = None, **options: Unpack[Options]) -> Stage[Any, Any]:
    """Turn each list of samples into one batch, with `fn` or else much as torch's `default_collate` does.

    Dicts must all have the same fields. A field with a None stays a list. A field that holds a list of
    numbers or strings is one value, with the batch as its first axis. After `Parquet(batch_rows=)`, it
    turns the arrays of each item into tensors.
    """
    if fn is None and options.get("resource"):
        raise TypeError("collate's resource is for a function of your own, and it has been given none.")
    return Stage(_Collate.checked(default_collate if fn is None else fn, options))


def default_collate(samples: Any, buffers: BufferPool | None = None) -> Any:
    """With `buffers`, large tensors lie in its memory."""
    if not isinstance(samples, list | tuple):
        raise TypeError(f"collate takes lists, not a {type(samples).__name__}. Put batch(size) before it.")
    torch = require("torch", "torch", "collate()")
    module = torch.utils.data._utils.collate  # torch documents this as the way to extend it.
    rules = dict(module.default_collate_fn_map)
    rules.setdefault(dict, rules.setdefault(Mapping, partial(_collate_rows, torch)))
    if buffers is not None:
        rules[np.ndarray] = partial(_stack_arrays, torch, buffers, rules[np.ndarray])
        rules[torch.Tensor] = partial(_stack_tensors, torch, buffers, rules[torch.Tensor])
    return module.collate(samples, collate_fn_map=rules)


class _NeedsTorch(Exception):
    pass


def _collate_for_parent(samples: Any, buffers: BufferPool) -> Any:
    """Spares a worker the import of torch, which takes seconds and hundreds of MB, where the data is plain.

    Once torch is there, users' code may have added rules to it.
    """
    if type(samples) is list and samples and "torch" not in sys.modules:
        with suppress(_NeedsTorch, OverflowError, MissingField):
            return _planned(samples, buffers)()
    return default_collate(samples, buffers)


def _planned(values: Sequence[Any], buffers: BufferPool) -> Callable[[], Any]:
    """What gives the result of `default_collate`, with `FutureTensor`s. Nothing is copied before its call."""
    first, *others = values
    kind = type(first)
    if any(type(value) is not kind for value in others):
        raise _NeedsTorch
    if kind in (str, bytes):
        return lambda: values
    if kind in _SCALARS:
        return partial(FutureTensor, np.array(values, _SCALARS[kind]))
    if kind is np.ndarray and first.dtype in _TORCH_DTYPES and first.size and _are_alike(values):
        return lambda: FutureTensor(_stacked(buffers, values))
    if kind is dict:
        fields = {name: _planned(column, buffers) for name, column in columns(values).items()}
        return lambda: {name: make() for name, make in fields.items()}
    if kind is tuple and all(len(value) == len(first) for value in others):
        parts = [_planned(part, buffers) for part in zip(*values, strict=True)]
        return lambda: [make() for make in parts]
    raise _NeedsTorch


def _collate_rows(torch: Any, rows: Sequence[Any], **rules: Any) -> Any:
    batch = {}
    for name, values in columns(rows).items():
        types = set(map(type, values))
        if type(None) in types:
            batch[name] = values
        elif list in types and not _holds_arrays(leaves := _leaf_types(values)):
            numeric = leaves and all(issubclass(leaf, _NUMBERS) for leaf in leaves)
            batch[name] = _table(torch, name, values, leaves) if numeric else values
        else:
            batch[name] = torch.utils.data._utils.collate.collate(values, **rules)
    if type(rows[0]) is dict or not isinstance(rows[0], MutableMapping):
        return batch
    alike = copy.copy(rows[0])  # Its class may have methods, such as `to`.
    alike.update(batch)
    return alike


def columns(rows: Sequence[Any]) -> dict[Any, list[Any]]:
    """The values of each field, which every row must have."""
    names = rows[0].keys()
    for row in rows:
        if type(row) is not dict and not isinstance(row, Mapping):
            raise TypeError(f"A dict cannot be collated with the {type(row).__name__} {brief(row)}.")
        if row.keys() != names:
            odd = next(name for name in [*row, *names] if (name in row) != (name in names))
            raise MissingField(
                f"Only some samples of the batch have the field {odd!r}. "
                "Give it to all of them, as None if need be, or remove it."
            )
    return {name: [row[name] for row in rows] for name in names}


def _leaf_types(values: list[Any]) -> set[type]:
    """The types of all that is in these lists, at any depth. A dict counts, and so do its values."""
    types = set(map(type, values))
    if types == {list}:
        types = set(map(type, chain.from_iterable(values)))
        if types.isdisjoint((list, tuple, dict)):  # The usual case, without a copy.
            return types
    inner = [
        each.values() if type(each) is dict else each for each in values if type(each) in (list, tuple, dict)
    ]
    leaves = set(map(type, values)) - {list, tuple}
    return leaves | _leaf_types(list(chain.from_iterable(inner))) if inner else leaves


def has_only_numbers(values: list[Any]) -> bool:
    """At any depth. An empty list has."""
    return all(issubclass(leaf, _NUMBERS) for leaf in _leaf_types([values]))


def _holds_arrays(types: set[type]) -> bool:
    return any(hasattr(each, "shape") and not issubclass(each, np.generic) for each in types)


def _table(torch: Any, name: Any, lists: list[Any], leaves: set[type]) -> Any:
    try:
        return torch.from_numpy(np.array(lists, np.int64 if leaves == {int} else None))
    except ValueError:
        raise RuntimeError(  # As torch does for arrays.
            f"The lists in the field {name!r} must be of equal size to make a tensor. "
            "Pad them, as collate(pad_collate) does, or give collate a function."
        ) from None


def _stack_arrays(
    torch: Any, buffers: BufferPool, usual: Callable[..., Any], arrays: Sequence[Any], **rules: Any
) -> Any:
    if arrays[0].dtype.kind not in "biufc" or not _are_alike(arrays):
        return usual(arrays, **rules)
    stacked = _stacked(buffers, arrays)
    tensor = torch.from_numpy(stacked)
    if not (buffers.pinned and stacked.size):
        return tensor
    pinned = _as_tensor(torch, buffers, stacked.reshape(-1).view(np.uint8))
    return pinned.view(tensor.dtype).view(tensor.shape)


def _are_alike(arrays: Sequence[Any]) -> bool:
    first = arrays[0]
    return all(type(a) is np.ndarray and a.shape == first.shape and a.dtype == first.dtype for a in arrays)


def _stacked(buffers: BufferPool, arrays: Sequence[Any]) -> Any:
    first = arrays[0]
    shape, size = (len(arrays), *first.shape), len(arrays) * first.nbytes
    if (memory := _end_to_end(buffers, arrays)) is None:
        if size < LEAST_POOLED:
            # NumPy would let go of the GIL for each small copy, which costs more than the copy.
            joined = bytearray().join([array.tobytes() for array in arrays])
            return np.ndarray(shape, first.dtype, joined)
        memory = buffers.take(size)
        np.stack(arrays, out=memory.view(first.dtype).reshape(shape))
    return memory.view(first.dtype).reshape(shape)


def _stack_tensors(
    torch: Any, buffers: BufferPool, usual: Callable[..., Any], tensors: Sequence[Any], **rules: Any
) -> Any:
    first = tensors[0]
    size = len(tensors) * first.nbytes if is_plain_tensor(torch, first) else 0
    alike = (
        is_plain_tensor(torch, t) and t.shape == first.shape and t.dtype == first.dtype and t.is_contiguous()
        for t in tensors
    )
    if size < LEAST_POOLED or not all(alike):
        return usual(tensors, **rules)
    out = _as_tensor(torch, buffers, buffers.take(size)).view(first.dtype).view(len(tensors), *first.shape)
    return torch.stack(tensors, out=out)


def _end_to_end(buffers: BufferPool, arrays: Sequence[Any]) -> Bytes | None:
    """Their memory, if a decoder has written them one after another into a buffer of their own."""
    start, step = address_of(arrays[0]), arrays[0].nbytes
    found = buffers.find(start, step * len(arrays))
    if not (found and found.lease.holds_rows):
        return None
    if any(address_of(array) != start + n * step or not array.flags.carray for n, array in enumerate(arrays)):
        return None
    found.lease.holds_rows = False  # Another field of the same arrays must get memory of its own.
    return np.asarray(found.lease)[found.offset : found.offset + step * len(arrays)]


def _as_tensor(torch: Any, buffers: BufferPool, memory: Bytes) -> Any:
    """A view of the pinned tensor if there is one, so that torch knows of copies in flight."""
    found = buffers.find(address_of(memory), len(memory))
    if found and found.lease.tensor is not None:
        return found.lease.tensor[found.offset : found.offset + len(memory)]
    return torch.from_numpy(memory)


@cache
def _has_torch() -> bool:
    """If not, `default_collate` says what to install."""
    return "torch" in sys.modules or bool(find_spec("torch"))


@operator
class _Collate(Map):
    name = "collate"
    fn: Callable[..., Any]
    takes_columns: bool = field(default=False, repr=False)
    """Whether a dict is a whole batch. Elsewhere it is a sample that no `batch` has come after."""

    def following(self, source: Node) -> Map:
        if self.fn is default_collate and any(isinstance(each, RowBatches) for each in source.operators()):
            return Map.following(replace(self, takes_columns=True), source)
        return super().following(source)

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if self.takes_columns:
            return self.step_of(partial(tensors_of, default_collate), ctx, seed)
        if self.fn is default_collate and self.executor == "thread":
            is_last = ctx.resources.last_stage == id(self) and not self.has_call_options
            fn = _collate_for_parent if is_last and _has_torch() else default_collate
            return self.step_of(partial(fn, buffers=ctx.resources.buffers), ctx, seed)
        return super().step(ctx, seed)

    @property
    def users_code(self) -> object:
        return None if self.fn is default_collate else super().users_code

    def demand(self, ctx: RunContext) -> Demand:
        return replace(super().demand(ctx), stacked=self.fn is default_collate)

    @property
    def needs_cores(self) -> bool:
        """Sending samples to a helper would take as long as stacking them."""
        return self.fn is not default_collate and super().needs_cores


@display.arguments.register
def _arguments(stage: _Collate) -> dict[str, Any]:
    return {
        name: value for name, value in display.field_values(stage).items() if value is not default_collate
    }

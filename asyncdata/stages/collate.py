"""Lists of samples into tensors, as they are or padded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack, overload

import numpy as np

from asyncdata.errors import require
from asyncdata.pipeline import display
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.segment import Seed
from asyncdata.runtime.buffers import LEAST_POOLED, BufferPool, Bytes, address_of
from asyncdata.runtime.executor import Step
from asyncdata.runtime.pickling import is_plain_tensor
from asyncdata.stages.map import Map, Options
from asyncdata.stages.row_fields import get_field, id_array, token_ids

T = TypeVar("T")
U = TypeVar("U")


IGNORED = -100
"""The label that torch's and transformers' losses leave out."""

_PER_TOKEN = {"labels": IGNORED, "attention_mask": 0, "position_ids": 0, "token_type_ids": 0}


@overload
def collate(fn: None = None, **options: Unpack[Options]) -> Stage[Any, Any]: ...
@overload
def collate(fn: Callable[[T], U], **options: Unpack[Options]) -> Stage[T, U]: ...
def collate(fn: Callable[[Any], Any] | None = None, **options: Unpack[Options]) -> Stage[Any, Any]:
    """Turn each list of samples into one batch, with `fn` or else torch's `default_collate`."""
    return Stage(_Collate.checked(default_collate if fn is None else fn, options))


def default_collate(samples: Any, buffers: BufferPool | None = None) -> Any:
    """With `buffers`, large tensors lie in its memory."""
    if not isinstance(samples, list | tuple):
        raise TypeError(f"collate takes lists, not a {type(samples).__name__}. Put batch(size) before it.")
    torch = require("torch", "torch", "collate()")
    if buffers is None:
        return torch.utils.data.default_collate(samples)
    module = torch.utils.data._utils.collate  # torch documents this as the way to extend it.
    rules = dict(module.default_collate_fn_map)
    rules[np.ndarray] = partial(_stack_arrays, torch, buffers, rules[np.ndarray])
    rules[torch.Tensor] = partial(_stack_tensors, torch, buffers, rules[torch.Tensor])
    return module.collate(samples, collate_fn_map=rules)


def _stack_arrays(
    torch: Any, buffers: BufferPool, usual: Callable[..., Any], arrays: Sequence[Any], **rules: Any
) -> Any:
    first = arrays[0]
    alike = (type(a) is np.ndarray and a.shape == first.shape and a.dtype == first.dtype for a in arrays)
    if first.dtype.kind not in "biufc" or not all(alike):
        return usual(arrays, **rules)
    shape, size = (len(arrays), *first.shape), len(arrays) * first.nbytes
    if (memory := _end_to_end(buffers, arrays)) is None:
        if size < LEAST_POOLED:
            # NumPy would let go of the GIL for each small copy, which costs more than the copy.
            joined = bytearray().join([array.tobytes() for array in arrays])
            return torch.from_numpy(np.ndarray(shape, first.dtype, joined))
        memory = buffers.take(size)
        np.stack(arrays, out=memory.view(first.dtype).reshape(shape))
    dtype = torch.from_numpy(np.empty(0, first.dtype)).dtype
    return _as_tensor(torch, buffers, memory).view(dtype).view(shape)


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


@operator
class _Collate(Map):
    name = "collate"
    fn: Callable[..., Any]

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if self.fn is default_collate and self.executor == "thread":
            return self.step_of(partial(default_collate, buffers=ctx.resources.buffers), ctx, seed)
        return super().step(ctx, seed)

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

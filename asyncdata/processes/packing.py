"""Pickling between a process and the children that it started. Data and states are never unpickled."""

import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import cloudpickle

_LEAST_APART = 16 << 10
"""An array of this size or more travels beside the pickle, without being copied into it."""


def pack(message: Any) -> list[memoryview]:
    """The pickle, and then the large buffers that it refers to."""
    buffers: list[memoryview] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LEAST_APART:
            buffers.append(raw)
        return raw.nbytes < _LEAST_APART

    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=keep_inside).dump(message)
    return [file.getbuffer(), *buffers]


def unpack(parts: Sequence[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def portable(error: BaseException) -> BaseException:
    """`error` in a form that arrives with its type and traceback. Only a child may call this."""
    from tblib import pickling_support

    def stand_in(cls: type[BaseException], text: str) -> BaseException:
        plain = cls.__new__(cls)
        plain.args, plain.__notes__ = (text,), list(getattr(error, "__notes__", ()))
        return plain.with_traceback(error.__traceback__)

    for whole in (True, False):
        try:
            pickling_support.install(candidate := error if whole else stand_in(type(error), str(error)))
            str(unpack(pack(candidate)))
        except Exception:  # It holds something that cannot be pickled, or cannot be built again.
            continue
        return candidate
    pickling_support.install(last := stand_in(RuntimeError, f"{type(error).__name__}: {error}"))
    return last


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) is getattr(torch, "Tensor", None) and _is_plain(torch, value):
            # torch's own pickles are slow, and hold all of a view's storage.
            order = sorted(range(value.ndim), key=lambda axis: -value.stride(axis))
            dense = value.permute(order).contiguous()
            data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()  # type: ignore[union-attr]
            return _tensor, (data, dense.dtype, tuple(dense.shape), order)
        return super().reducer_override(value)


def _is_plain(torch: Any, tensor: Any) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor)
    lazy = tensor.is_conj() or tensor.is_neg()
    return bool(tensor.is_cpu and tensor.layout == torch.strided and not (special or lazy) and tensor.numel())


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], order: list[int]) -> Any:
    import torch

    dense = torch.from_numpy(data).view(dtype).reshape(shape)
    return dense.permute([order.index(axis) for axis in range(len(order))])

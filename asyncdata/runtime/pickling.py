"""Pickling between a process and the children that it started. Data and states are never unpickled."""

import contextlib
import marshal
import os
import pickle
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from asyncdata.runtime.buffers import LEAST_POOLED, BufferPool
from asyncdata.runtime.torch_hooks import imported

_LEAST_APART = 16 << 10
"""An array of this size or more travels beside the pickle, without being copied into it."""

_GLOBAL_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}
"""Their modules and names, by the names of their types."""

_Tag: TypeAlias = tuple[int, int]
"""Names a class that was sent by value: the sender's process, and the class's id there."""

_tagged: WeakValueDictionary[_Tag, type] = WeakValueDictionary()
_from_parent: WeakKeyDictionary[type, _Tag] = WeakKeyDictionary()
_top_level: set[type] = set()
"""These must outlive a notebook's next definition of their name. Closures keep the others."""


class Confidential(ABC):
    """Its ordinary pickle, which may be saved anywhere, leaves out secrets that a child needs."""

    @abstractmethod
    def in_full(self) -> tuple[Any, ...]:
        """Like `__reduce__`, with the secrets."""


@dataclass(frozen=True)
class FutureTensor:
    """An array in a worker that has not imported torch. It arrives in the parent as a tensor."""

    array: NDArray[Any]

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


def pack(
    message: Any,
    *,
    from_child: bool = False,
    between_stages: bool = False,
    long: bool = False,
    pool: BufferPool | None = None,
) -> list[memoryview]:
    """The pickle, and then the large buffers that it refers to.

    With `from_child`, a class that came from the parent travels as a reference. By value, it would take
    its methods' globals along in every message, and overwrite the parent's own class with them.

    `between_stages` refuses what a later stage would find changed: a sentinel, or an open image file.

    With `long`, other threads run meanwhile, even if the message is one list of plain values.

    A large pickle is put together in `pool`, if there is one, from where it is sent without another copy.
    """
    buffers: list[memoryview] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LEAST_APART:
            buffers.append(raw)
        return raw.nbytes < _LEAST_APART

    def write(piece: Any) -> None:
        pieces.append(piece)  # The GIL changes hands only in Python code.

    pieces: list[Any] = []  # Long bytes come as they are. A growing file would copy them to new pages.
    file: Any = SimpleNamespace(write=write if long else pieces.append)
    pickler = Pickler(file, protocol=5, buffer_callback=keep_inside)
    pickler.from_child, pickler.between_stages = from_child, between_stages
    pickler.dump(message)
    return [_joined(pieces, pool), *buffers]


def _joined(pieces: list[Any], pool: BufferPool | None) -> memoryview:
    if not pool or (size := sum(map(len, pieces))) < LEAST_POOLED:
        return memoryview(b"".join(pieces))
    whole, offset = pool.take(size).data, 0
    for piece in pieces:
        whole[offset : offset + len(piece)] = piece
        offset += len(piece)
    return whole


def parcel(value: Any) -> list[Any]:
    """Users' code and data, packed to travel within a message. The receiver chooses when to `unpack` it."""
    # A PickleBuffer round a memoryview would crash the garbage collector, in an error's traceback.
    return [np.frombuffer(part, np.uint8) for part in pack(value, long=True)]


def global_name(value: object) -> str | None:
    """Where it is found, if it is the global generator of Python, NumPy or torch."""
    place = _GLOBAL_GENERATORS.get(type(value).__name__)
    return ":".join(place) if place and getattr(sys.modules.get(place[0]), place[1], None) is value else None


def unpack(parts: Sequence[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def portable(error: BaseException) -> BaseException:
    """`error` in a form that arrives with its type and traceback. Only a child may call this."""
    return _portable(error, [])


def _portable(error: BaseException, above: list[int]) -> BaseException:
    from tblib import pickling_support

    text, above, cls = _text(error), [*above, id(error)], type(error)

    def dressed(copy: BaseException) -> BaseException:
        vars(copy).update({name: _or_repr(value) for name, value in vars(error).items()})
        for name in ("__cause__", "__context__"):
            if (link := getattr(error, name)) is not None and id(link) not in above:
                setattr(copy, name, _portable(link, above))
        copy.__suppress_context__ = error.__suppress_context__
        return copy.with_traceback(error.__traceback__)

    def rebuilt(cls: type[BaseException], *args: Any) -> BaseException:
        if isinstance(error, BaseExceptionGroup):
            args = error.message, [_portable(member, above) for member in error.exceptions]
        copy = cls.__new__(cls, *args)
        copy.args = args
        return dressed(copy)

    def worded() -> BaseException:
        """For a class whose text depends on what was left behind."""
        names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        plain = {"__init__": BaseException.__init__, "__reduce__": BaseException.__reduce__}
        return rebuilt(type(cls.__name__, (cls,), {**names, **plain, "__str__": lambda _: text}), text)

    makers: list[Callable[[], BaseException]] = [
        lambda: error,
        lambda: rebuilt(cls, *map(_or_repr, error.args)),
        worded,
    ]
    for make in makers:
        with contextlib.suppress(Exception):  # It holds what cannot be pickled, or cannot be built again.
            pickling_support.install(candidate := make())
            if _text(unpack(pack(candidate, from_child=True))) == text:
                return candidate
    last = RuntimeError(f"{cls.__name__}: {text}").with_traceback(error.__traceback__)
    pickling_support.install(last)
    return last


def _text(value: object, show: Callable[[object], str] = str) -> str:
    try:
        return show(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _or_repr(value: Any) -> Any:
    try:
        unpack(pack(value, from_child=True))
    except Exception:
        return _text(value, repr)
    return value


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    from_child = between_stages = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, CodeType):  # cloudpickle may drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if Confidential in type(value).__mro__:
            return value.in_full()
        if name := global_name(value):  # `from random import random` is a method of it.
            return pkgutil.resolve_name, (name,)
        if self.between_stages:
            image_file = getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())
            if type(value) is object or isinstance(value, image_file):
                raise pickle.PicklingError(f"a copy of this {type(value).__name__} would not be the same")
        elif type(value) is FutureTensor:
            return _from_numpy, (value.array,)
        torch = imported("torch")
        if torch and is_plain_tensor(torch, value):
            # torch's own pickles are slow, and hold all of a view's storage.
            order = sorted(range(value.ndim), key=lambda axis: -value.stride(axis))
            dense = value.permute(order).contiguous()
            data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
            return _tensor, (data, dense.dtype, tuple(dense.shape), order)
        return super().reducer_override(value)

    def _reduce_class(self, cls: type) -> Any:
        if self.from_child and cls in _from_parent:
            return _known_class, (_from_parent[cls],)
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) == 2:  # It can be imported, or is built in.
            return reduced
        tag = os.getpid(), id(cls)
        _tagged[tag] = cls
        if not self.from_child and "<locals>" not in cls.__qualname__:
            _top_level.add(cls)
        return _new_class, (tag, *reduced[:2]), *reduced[2:]


def _new_class(tag: _Tag, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    cls = make(*arguments)
    if tag[0] == os.getppid():
        _tagged[tag], _from_parent[cls] = cls, tag
    return cls


def _known_class(tag: _Tag) -> type:
    return _tagged[tag]


def is_plain_tensor(torch: Any, tensor: Any) -> bool:
    """Whether it is a tensor that is nothing but its numbers, in this process's memory."""
    if type(tensor) is not getattr(torch, "Tensor", None):
        return False
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor)
    lazy = tensor.is_conj() or tensor.is_neg()
    return bool(tensor.is_cpu and tensor.layout == torch.strided and not (special or lazy) and tensor.numel())


def _from_numpy(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], order: list[int]) -> Any:
    import torch

    dense = torch.from_numpy(data).view(dtype).reshape(shape)
    return dense.permute([order.index(axis) for axis in range(len(order))])

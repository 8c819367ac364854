"""Results as bytes, and digests of inputs. Both are part of the journal's format.

A value is MessagePack. None, booleans, floats, bytes, text and integers of 64 bits stand for themselves.
Anything else is an array that begins with the name of its kind.
"""

import dataclasses
import hashlib
import sys
from collections.abc import Callable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec
import numpy as np

_PLAIN = frozenset({type(None), bool, float, bytes})
_ARRAY_KINDS = "biufcmMSU"
_KNOWN_BY_TEXT = (PurePath, date, time, timedelta, Decimal, Fraction, UUID, complex, range)


def encode(result: Any) -> bytes:
    """Raises `TypeError` for a result that would not come back as it is."""
    return msgspec.msgpack.encode(_tree(result, _refuse))


def decode(data: bytes) -> Any:
    return _value(msgspec.msgpack.decode(data))


def digest(item: Any) -> bytes:
    """Of all of an input. Raises `TypeError` for one that another process could not know again."""
    return hashlib.sha256(msgspec.msgpack.encode(_tree(item, _likeness))).digest()[:16]


def _tree(value: Any, other: Callable[[Any], Any]) -> Any:
    """`other` gives the tree of whatever cannot be stored."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is str:
        try:
            value.encode()
        except UnicodeEncodeError:  # JSON may hold half of a surrogate pair.
            return ["str", value.encode(errors="surrogatepass")]
        return value
    if kind is int:
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if kind in (list, tuple):
        return [kind.__name__, *[_tree(part, other) for part in value]]
    if kind is dict and other is _refuse:
        return ["dict", *[_tree(part, other) for pair in value.items() for part in pair]]
    if kind is bytearray:
        return ["bytearray", value]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(value)
        return ["array" if kind is np.ndarray else "scalar", array.dtype.str, array.shape, array.tobytes()]
    if _is_plain_tensor(value):
        torch = sys.modules["torch"]
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes()
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), data]
    return other(value)


def _is_plain_tensor(value: Any) -> bool:
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return False
    special = value.requires_grad or value.is_quantized or value.is_nested
    return value.device.type == "cpu" and str(value.layout) == "torch.strided" and not special


def _refuse(value: Any) -> Any:
    name = type(value).__name__
    if type(value) is np.ndarray:
        name += f" of {value.dtype}"
    elif name == "Tensor":
        name += " that is not dense, detached and on the CPU"
    raise TypeError(f"it holds a value of type {name}")


def _likeness(value: Any) -> Any:
    """An input need not be made again, so more kinds will do, and the order of keys does not count."""
    name = type(value).__name__
    if isinstance(value, Mapping):
        return ["dict", *sorted(msgspec.msgpack.encode(_tree(pair, _likeness)) for pair in value.items())]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(map(digest, value))]
    parts: Any
    if isinstance(value, Enum):
        parts = value.value
    elif base := next((each for each in (str, bytes, int, float, list, tuple) if isinstance(value, each)), 0):
        parts = str.__str__(value) if base is str else base(value)  # type: ignore[operator]
    elif isinstance(value, _KNOWN_BY_TEXT):
        parts = str(value)
    elif isinstance(value, memoryview):
        parts = value.format, value.shape, value.tobytes()
    elif isinstance(value, np.ndarray | np.void):
        parts = str(value.dtype), value.shape, value.tolist()
    elif hasattr(value, "requires_grad"):  # Tensors.
        parts = str(value.dtype), value.tolist()
    elif hasattr(value, "getbands"):  # PIL images.
        parts = value.mode, value.size, value.getpalette(), value.tobytes()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, msgspec.Struct):
        parts = msgspec.structs.asdict(value)
    elif hasattr(value, "model_dump"):  # Pydantic's models.
        parts = value.model_dump()
    elif name == "SimpleNamespace":
        parts = vars(value)
    else:
        _refuse(value)
    return ["object", name, _tree(parts, _likeness)]


def _value(tree: Any) -> Any:
    match tree:
        case ["list", *parts]:
            return list(map(_value, parts))
        case ["dict", *parts]:
            return dict(zip(map(_value, parts[::2]), map(_value, parts[1::2]), strict=True))
        case ["tuple", *parts]:
            return tuple(map(_value, parts))
        case ["str", data]:
            return data.decode(errors="surrogatepass")
        case ["int", text]:
            return int(text, 16)
        case ["bytearray", data]:
            return bytearray(data)
        case ["array" | "scalar" as kind, str(dtype), shape, data] if np.dtype(dtype).kind in _ARRAY_KINDS:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case ["tensor", dtype, shape, data]:
            import torch

            flat = torch.empty(len(data), dtype=torch.uint8, device="cpu")
            flat.numpy()[:] = np.frombuffer(data, np.uint8)
            return flat.view(vars(torch)[dtype]).reshape(shape)
        case list() | dict():
            raise ValueError("it is of no known kind")
    return tree

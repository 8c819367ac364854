"""Copies of samples, so that a stage may change one in place, and a source may refill one."""

import array
import copy
import sys
from collections import UserDict, UserList, deque
from collections.abc import Collection
from dataclasses import dataclass, is_dataclass
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np

from asyncdata.sources.tables import is_a

IMMUTABLE = frozenset({str, bytes, int, float, complex, bool, type(None), *np.sctypeDict.values()}) - {
    np.void,  # A row of a structured array is a view of it.
    np.object_,
}

_ALONE = next(map(sys.getrefcount, [object()]))
"""The count of a value that only its container refers to. Through `map` no variable adds to it."""


def all_immutable(values: Collection[Any]) -> bool:
    return IMMUTABLE.issuperset(map(type, values))


def _are_flat_rows(values: list[Any]) -> bool:
    parts = chain.from_iterable(map(dict.values, values))
    return set(map(type, values)) == {dict} and IMMUTABLE.issuperset(map(type, parts))


@dataclass(frozen=True)
class Copier:
    """Copies the containers and arrays that something else still refers to, at any depth.

    `deepcopy` is slow, copies all of a view's storage, and fails on handles such as files and locks.
    """

    everything: bool = False
    """Copy read-only arrays and objects of unknown types too."""

    def unshared(self, values: list[Any]) -> list[Any]:
        """The values, with copies in place of all that is referred to from outside this list."""
        if len(values) > 1 and _are_flat_rows(values):  # The usual chunk, with no Python for each row.
            return list(map(dict.copy, values))
        try:
            return self._parts(values, kept=self.everything) or values
        except RecursionError:  # A value contains itself.
            return copy.deepcopy(values)

    def _parts(self, parts: Collection[Any], kept: bool) -> list[Any] | None:
        """What a container should hold instead, or None if it can keep its parts."""
        if all_immutable(parts):
            return None
        if kept:
            new = [self._value(part, True) for part in parts]
        else:
            counts = list(map(sys.getrefcount, parts))
            new = [self._value(part, count > _ALONE) for part, count in zip(parts, counts, strict=True)]
        return None if all(map(is_, new, parts)) else new

    def _value(self, value: Any, kept: bool) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if kind is dict:
            if parts := self._parts(value.values(), kept):
                return dict(zip(value, parts, strict=True))
            return value.copy() if kept else value
        if kind is list:
            return self._parts(value, kept) or (value.copy() if kept else value)
        if kind is tuple:
            return tuple(self._parts(value, kept) or value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy() if self._may_change(value, kept) else value
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return value.clone() if kept or _shares_storage(value) else value
        return copy.deepcopy(value) if self.everything else self._rarer(value, kept)

    def _rarer(self, value: Any, kept: bool) -> Any:
        if isinstance(value, np.ndarray):
            if not self._may_change(value, kept or value.dtype.hasobject):
                return value
            new = value.copy()
            for index in range(new.size if new.dtype == object else 0):
                new.flat[index] = self._value(new.flat[index], True)
            return new
        if isinstance(value, np.void):
            return value.copy()
        if isinstance(value, memoryview):
            return value if value.readonly else np.array(value).data
        if isinstance(value, tuple) and hasattr(value, "_make"):
            parts = self._parts(value, kept)
            return value._make(parts) if parts else value
        if isinstance(value, dict | list | deque):
            is_dict = isinstance(value, dict)
            parts = self._parts(value.values() if isinstance(value, dict) else value, kept)
            mutable = copy.copy(value) if kept or parts else value
            for key, part in zip(value if is_dict else range(len(value)), parts or (), strict=False):
                mutable[key] = part
            return mutable
        if isinstance(value, UserDict | UserList | SimpleNamespace) or _is_record(value):
            return self._record(value, kept)
        return copy.copy(value) if kept and _is_flat(value) else value

    def _record(self, value: Any, kept: bool) -> Any:
        names = list(getattr(value, "__dict__", None) or getattr(value, "__dataclass_fields__", ()))
        # A field in a slot is counted once more here, so it is copied even if it is fresh.
        held = vars(value).values() if hasattr(value, "__dict__") else [getattr(value, n) for n in names]
        parts = self._parts(held, kept)
        frozen = is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
        new = copy.copy(value) if parts or (kept and not frozen) else value
        for name, part in zip(names, parts or (), strict=False):
            object.__setattr__(new, name, part)
        return new

    def _may_change(self, value: np.ndarray[Any, Any], kept: bool) -> bool:
        return self.everything or (value.flags.writeable and (kept or _shares_base(value)))


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _is_flat(value: Any) -> bool:
    """Whether it can be changed, and `copy.copy` gives one that is independent of it."""
    if isinstance(value, set | bytearray | array.array) or is_a(value, "pandas", "DataFrame", "Series"):
        return True
    # Not an image's open file, which a copy would decode.
    return type(value) is getattr(sys.modules.get("PIL.Image"), "Image", None)


def _shares_base(view: np.ndarray[Any, Any]) -> bool:
    if view.base is None:
        return False
    if not (isinstance(view.base, np.ndarray) and view.base.flags.owndata):
        return True
    return next(map(sys.getrefcount, [view.base])) > _ALONE + 1


def _shares_storage(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return True
    storage = tensor.untyped_storage()
    # Memory that is borrowed, as from NumPy, cannot be resized. `tensor` and `storage` are two users.
    return bool(not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > 2)


def as_given(held: list[Any]) -> Any:
    """The one item in a list, which holds the reader's only reference, safe from a generator's refilling."""
    return held[0] if type(held[0]) in IMMUTABLE else Copier().unshared(held)[0]

"""Tells which of the things that another process has copies of must be sent again."""

import dis
import marshal
import pickle
from collections import deque
from collections.abc import Collection, Container, Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from isal import isal_zlib

from asyncdata.runtime.pickling import Pickler
from asyncdata.runtime.references import codes, reachable

_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray)


def checksum(value: object, apart: Container[int] = ()) -> int:
    """Changes when a copy of `value` would, leaving out the objects whose ids are in `apart`."""
    file = _Checksum()
    pickler = _StablePickler(file, protocol=5)
    pickler.root, pickler.apart = value, apart
    pickler.dump(value)
    return file.value


class _Checksum:
    """A file that keeps nothing. As `write` is Python code, other threads run during a long pickle."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = isal_zlib.crc32(pickle.PickleBuffer(data).raw(), self.value)


class _StablePickler(Pickler):
    """Leaves out what the interpreter changes by itself. Its pickles cannot be loaded."""

    root: object
    apart: Container[int]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.apart and value is not self.root:
            return tuple, ()
        if isinstance(value, CodeType):  # Later versions of the format depend on reference counts.
            return bytes, (marshal.dumps(value, 2),)
        reduced = super().reducer_override(value)
        if isinstance(value, type | FunctionType) and reduced is not NotImplemented and len(reduced) > 2:
            for state in reduced[2]:
                if isinstance(state, dict):
                    state.pop("__slotnames__", None)
                    state.pop("__annotations__", None)
                    state.pop("_cloudpickle_submodules", None)
        return reduced


def entangled(parts: Sequence[object], changed: Collection[int]) -> set[int]:
    """The numbers of the changed parts, and of all that share an object or a variable with those.

    They must be copied together, or what one of them sets up in a worker would not reach the others.
    """
    stops = set(map(id, parts))
    reached = [list(reachable(part, stops)) for part in parts]
    assigned = {variable for values in reached for variable in _variables(values, "STORE_GLOBAL")}
    holdings = [
        {id(value) for value in values if _is_mutable(value)} | (_variables(values, "_GLOBAL") & assigned)
        for values in reached
    ]
    found, queue = set(changed), list(changed)
    while queue:
        held = holdings[queue.pop()]
        queue += (more := {number for number, other in enumerate(holdings) if held & other} - found)
        found |= more
    return found


def _is_mutable(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, _MUTABLE) or bool(kind.__dictoffset__) or bool(getattr(kind, "__slots__", ()))


def _variables(values: list[Any], operation: str) -> set[Hashable]:
    """The globals that the functions among `values` use, in instructions whose names end so."""
    return {
        (id(value.__globals__), instruction.argval)
        for value in values
        if type(value) is FunctionType
        for code in codes(value.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(operation)
    }

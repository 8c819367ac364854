"""What a user's function or dataset refers to: through attributes, closures and the globals that it names."""

import gc
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterator
from enum import Enum
from logging import Logger
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_MOST_OBJECTS = 100_000
_MOST_MEMBERS = 1000
"""A longer container is data, and is not looked into."""

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_ATOMS = (str, bytes, int, float, type(None), CodeType, FrameType, ModuleType, Logger, Enum)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def reachable(root: object, stops: Container[int] = ()) -> Iterator[Any]:
    """The objects that `root` leads to, nearest first, but none beyond those whose ids are in `stops`.

    Libraries' functions and classes are left out, as they lead everywhere.
    """
    seen, queue = {id(root): root}, deque([root])
    while queue and len(seen) < _MOST_OBJECTS:
        yield (value := queue.popleft())
        for found in _referents(value) if value is root or id(value) not in stops else ():
            if id(found) not in seen and not _is_fixed(found):
                seen[id(found)] = found
                queue.append(found)
    yield from queue


def codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def _referents(value: Any) -> list[Any]:
    kind = type(value)  # `isinstance` would run a proxy's code.
    if kind is FunctionType:
        found = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if _is_users(value.__globals__):
            names = [name for code in codes(value.__code__) for name in code.co_names]
            found += (named := [value.__globals__.get(name) for name in names])
            for module in named:
                if type(module) is ModuleType and _is_users(vars(module)):
                    found += map(vars(module).get, names)
        return found
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__]
    if any(issubclass(kind, each) and each.__len__(value) > _MOST_MEMBERS for each in _CONTAINERS):
        return []
    return gc.get_referents(value)


def _is_fixed(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType:  # A library's closure may wrap a user's function.
        return not (value.__closure__ or _is_users(value.__globals__))
    if issubclass(kind, type):
        module = sys.modules.get(value.__module__)
        return issubclass(value, Enum) or (module is not None and not _is_users(vars(module)))
    return issubclass(kind, _ATOMS) or (kind is dict and "__builtins__" in value)


def _is_users(namespace: dict[str, Any]) -> bool:
    name = str(namespace.get("__name__"))
    if name.partition(".")[0] in ("asyncdata", *sys.builtin_module_names):
        return False
    return name == "__main__" or not str(namespace.get("__file__")).startswith(_INSTALLED)

"""Lets a worker seed torch without importing it, and answer `get_worker_info` as a `DataLoader`'s would."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any


def imported(name: str) -> Any:
    """The module, or None until it is whole. Another thread, such as `collate`'s, may be importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def when_imported(name: str, then: Callable[[Any], None]) -> None:
    """Call `then` with a module: now, or at the end of its import, before anything else can use it."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, then))


class _ImportWatcher:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then = name, then
        self._finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._then(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def answer_worker_info(torch: Any, describe: Callable[[], dict[str, Any] | None]) -> None:
    """Make `get_worker_info` give the fields that `describe` gives, if any.

    Lanes have split the data already. So an iterator, which asks in order to take its share, is told that it
    is alone. torch itself is told nothing, or its collate would fill /dev/shm.
    """
    module = torch.utils.data._utils.worker
    original = module.get_worker_info

    def get_worker_info() -> Any:
        caller = sys._getframe(1)
        if original() or _package(caller) in ("torch", "asyncdata") or not (fields := describe()):
            return original()
        return module.WorkerInfo(**fields | ({"id": 0, "num_workers": 1} if _is_iterating(caller) else {}))

    module.get_worker_info = torch.utils.data.get_worker_info = get_worker_info


def _is_iterating(frame: FrameType | None) -> bool:
    while frame and _package(frame) != "asyncdata":
        if frame.f_code.co_name == "__iter__" or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return True
        frame = frame.f_back
    return False


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]

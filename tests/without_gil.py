"""A pytest plugin for the nox session `freethreaded`, whose environment has no torch.

A test fails if the GIL is on when it ends. One that needs an absent package is reported as skipped.
"""

import sys
from collections.abc import Generator
from typing import Any

import pytest

_ABSENT = ("torch", "tokenizers", "lz4", "google_crc32c")
"""The tests that use tokenizers need torch too. The last two have no wheel for this Python."""


def _absent(error: BaseException | None) -> str | None:
    return error.name if isinstance(error, ModuleNotFoundError) and error.name in _ABSENT else None


class _Module(pytest.Module):
    def collect(self) -> Any:
        try:
            return super().collect()
        except self.CollectError as error:
            if name := _absent(error.__cause__):
                pytest.skip(f"It needs {name}.", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path: Any, parent: pytest.Collector) -> pytest.Module:
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if name := _absent(error):
            pytest.skip(f"It needs {name}.")
        raise
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        pytest.fail("The GIL is on. Either this Python has one, or an import switched it on.")

"""`collate` and `pack` import torch in a thread of their own, while the loop and other stages go on."""

import importlib.machinery
import importlib.util
import sys

import pytest

import asyncdata as ad
from asyncdata.runtime import cores


@pytest.mark.parametrize("name", ["torch.distributed", "torch.utils.data"])
def test_a_module_that_is_being_imported_is_left_alone(name, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a\nb\n")
    found = []

    class Midway(importlib.machinery.SourceFileLoader):
        def exec_module(self, module):
            module.is_available = lambda: True
            with ad.Loader(ad.read(tmp_path / "a.txt")) as loader:
                loader.load_state_dict(loader.state_dict())
                found.extend([*loader, cores.rank_cores() > 0])

    class Finder:
        def find_spec(self, wanted, *_):
            return importlib.util.spec_from_loader(name, Midway(name, "none.py")) if wanted == name else None

    real = importlib.import_module(name)
    parent, _, child = name.rpartition(".")
    monkeypatch.setattr(sys.modules[parent], child, real)  # So that both are put back.
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [Finder(), *sys.meta_path])
    importlib.import_module(name)
    assert found == ["a", "b", True]

"""States that were saved while a lane opened every round, empty or not."""

import json
from itertools import islice
from pathlib import Path

import pytest
from small_cases import cases

import asyncdata as ad

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["repeat", "mix"])
def test_the_next_samples_are_the_same(name, monkeypatch):
    monkeypatch.chdir(HERE)
    saved = json.loads((HERE / "saved_states/small-1/states.json").read_text())[name]
    with ad.Loader(cases()[name], rank=5, world_size=101) as loader:
        loader.load_state_dict(saved["state"])
        assert list(islice(loader, len(saved["next"]))) == saved["next"]

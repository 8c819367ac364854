"""States that were saved within shuffled blocks."""

import json
from itertools import islice
from pathlib import Path

import pytest
from block_cases import cases

import asyncdata as ad

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", cases())
def test_the_next_samples_are_the_same(name, monkeypatch):
    monkeypatch.chdir(HERE)
    saved = json.loads((HERE / "saved_states/blocks-1/states.json").read_text())[name]
    with ad.Loader(cases()[name], seed=3, lanes=2) as loader:
        loader.load_state_dict(saved["state"])
        assert list(islice(loader, 40)) == saved["next"]

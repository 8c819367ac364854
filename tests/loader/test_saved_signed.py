"""States that were saved while samples still held their URLs' secrets, and `fetch` trusted every row."""

import json
from pathlib import Path

import pytest
from signed_cases import cases

import asyncdata as ad

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["rows", "files", "list"])
def test_the_rest_of_the_epoch_is_the_same(name):
    saved = json.loads((HERE / "saved_states/signed-1/states.json").read_text())[name]
    with ad.Loader(cases(trust=HERE)[name]) as loader:
        loader.load_state_dict(saved["state"])
        assert list(loader) == saved["rest"]

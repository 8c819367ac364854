"""States that were saved under a filter, within batches of rows, and before partitions were columns."""

import json
from itertools import islice
from pathlib import Path

import pytest
from table_cases import FOLDER, cases

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore:.*have been written since")  # A checkout renews the times.

HERE = Path(__file__).parent
SAVED = json.loads((HERE / "saved_states/tables-1/states.json").read_text())


@pytest.mark.parametrize("name", ["filters", "batches", "shuffled batches"])
def test_the_next_samples_are_the_same(name, monkeypatch):
    monkeypatch.chdir(HERE)
    with ad.Loader(cases()[name], seed=3) as loader:
        loader.load_state_dict(SAVED[name]["state"])
        assert list(islice(loader, 8)) == SAVED[name]["next"]


def test_a_state_from_before_partitions_goes_on(monkeypatch):
    monkeypatch.chdir(HERE)
    with ad.Loader(ad.read(FOLDER), seed=3) as loader:
        loader.load_state_dict(SAVED["0.1.0"]["state"])
        assert [(row["id"], row["lang"]) for row in islice(loader, 8)] == [
            (n, "de") for n in SAVED["0.1.0"]["next"]
        ]

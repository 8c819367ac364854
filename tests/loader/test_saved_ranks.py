"""States of format version 2 from several ranks, with and without `global_batch`."""

import json
from itertools import chain

import pytest
from rank_cases import RANKS, cases
from saved_epochs import as_json, write_files

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")

SAVED = {path.stem: json.loads(path.read_text()) for path in sorted(RANKS.iterdir())}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    made = cases(write_files(tmp_path_factory.mktemp("files")))
    assert made.keys() == SAVED.keys()
    return made


def rest(case, states):
    pipeline, options, *_ = case
    found = []
    for rank, state in enumerate(states):
        with ad.Loader(pipeline, rank=rank, world_size=len(states), **options) as loader:
            loader.load_state_dict(state)
            found.append(as_json(loader))
    return found


def samples(ranks):
    return sorted(chain(*chain(*ranks)))


@pytest.mark.parametrize("name", SAVED)
def test_each_rank_gets_its_recorded_batches(name, made):
    saved = SAVED[name]
    assert all(saved["rest"])
    assert rest(made[name], saved["local"]) == saved["rest"]
    assert rest(made[name], [saved["whole"]] * len(saved["local"])) == saved["rest"]


@pytest.mark.parametrize("name", SAVED)
def test_another_world_size_gets_each_remaining_sample_once(name, made):
    saved = SAVED[name]
    if "within-a-step" in name:
        with pytest.raises(ad.StateError, match="step"):
            rest(made[name], [saved["whole"]] * 4)
    else:
        assert samples(rest(made[name], [saved["whole"]] * 4)) == samples(saved["rest"])

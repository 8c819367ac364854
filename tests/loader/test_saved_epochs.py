"""States of format version 1 give the whole rest of their epoch, on any world size.

Never change `saved_states/epochs-1/`. These tests leave open which rank gets which batch on another world
size, the order of later epochs, the default number of lanes, and the format of newly saved states.
"""

import json
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import pytest
from pacing import slowly
from saved_epochs import EPOCHS, as_json, cases, write_files

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")

NAMES = sorted({*cases(Path("files")), *(path.stem for path in EPOCHS.iterdir())})
ORDERED = [name for name in NAMES if name != "after-the-loop"]
UNBEGUN = {"before-first-batch", "after-the-loop"}
"""No lane has begun, so a loader may choose its own lanes, which cut the samples into other batches."""


class Saved:
    def __init__(self, name, pipeline):
        self.name, self.pipeline = name, pipeline
        saved = json.loads((EPOCHS / f"{name}.json").read_text())
        self.epoch, self.whole, self.local, self.rest = map(saved.get, ["epoch", "whole", "local", "rest"])
        self.size = len(self.rest)

    def run(self, states, most=None, **options):
        """On a rank for each state: up to `most` batches of the saved epoch, and the state after them."""
        batches, after = [], []
        for rank, state in enumerate(states):
            with ad.Loader(self.pipeline, rank=rank, world_size=len(states), **options) as loader:
                loader.load_state_dict(state)
                batches.append(as_json(islice(loader, most)) if loader.epoch == self.epoch else [])
                after.append(loader.state_dict())
        return batches, after

    def tally(self, *runs):
        batches = [batch for ranks in runs for rank in ranks for batch in rank]
        return Counter(map(json.dumps, chain(*batches) if self.name in UNBEGUN else batches))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return cases(write_files(tmp_path_factory.mktemp("files")))


@pytest.fixture
def saved(name, made):
    return Saved(name, made[name].pipeline)


def sizes(name):
    """Three world sizes for a case: one up to 9, one up to 5, and one up to 3."""
    number = sum(name.encode())
    return 1 + number % 9, 1 + number % 5, 1 + number // 9 % 3


@pytest.mark.parametrize("name", ORDERED)
def test_each_rank_gets_its_recorded_batches(saved):
    assert saved.run([saved.whole] * saved.size)[0] == saved.rest, "from the whole state"
    assert saved.run(saved.local)[0] == saved.rest, "from the local states"
    if (merged := ad.merge_states(saved.local)) != saved.whole:
        assert saved.run([merged] * saved.size)[0] == saved.rest, "from their merger"


@pytest.mark.parametrize(("name", "workers"), [("workers", 2), ("workers-on-2", 1)])
def test_workers_change_no_recorded_batch(saved, workers):
    assert saved.run(saved.local, workers=workers)[0] == saved.rest


@pytest.mark.parametrize("which", ["one", *slowly(["all"])])
@pytest.mark.parametrize("name", NAMES)
def test_any_world_size_gets_each_remaining_batch_once(saved, which):
    for size in range(1, 10) if which == "all" else sizes(saved.name)[:1]:
        state = saved.whole if size % 2 else ad.merge_states(saved.local[::-1])
        assert saved.tally(saved.run([state] * size)[0]) == saved.tally(saved.rest), f"on {size} ranks"


@pytest.mark.parametrize("name", [*ORDERED[::2], *slowly(ORDERED[1::2])])
def test_a_state_saved_after_the_resume_gives_the_same_rest(saved):
    """Some cases save again before any new batch."""
    steps = min([len(saved.name) % 4, *(len(batches) for batches in saved.rest if batches)])
    first, local = saved.run(saved.local, steps)
    assert first == [batches[:steps] for batches in saved.rest]
    then = [batches[steps:] for batches in saved.rest]
    assert saved.run([ad.merge_states(local)] * saved.size)[0] == then


@pytest.mark.parametrize("name", [*NAMES[::2], *slowly(NAMES[1::2])])
def test_a_state_saved_after_a_resize_gives_each_remaining_batch_once(saved):
    _, between, last = sizes(saved.name)
    first, local = saved.run([saved.whole] * between, 1)
    then, _ = saved.run([ad.merge_states(local)] * last)
    assert saved.tally(first, then) == saved.tally(saved.rest)


@pytest.mark.parametrize(
    "name", ["after-last-batch", "after-the-loop", "late-3-lanes-on-2", "resized-8-to-7"]
)
def test_the_next_epoch_has_every_sample_once(saved):
    samples = []
    for rank, state in enumerate(saved.local):
        with ad.Loader(saved.pipeline, rank=rank, world_size=saved.size) as loader:
            loader.load_state_dict(state)
            assert loader.epoch == saved.epoch
            list(loader)
            assert loader.epoch == saved.epoch + 1
            samples += chain(*loader)
    assert sorted(samples) == sorted(chain(*saved.pipeline))

"""States of mixtures: from 0.1.0, with plain weights, and from the first release with schedules."""

import json
from itertools import islice
from pathlib import Path

import pytest
from mixture_cases import cases

import asyncdata as ad


def resumed(folder, name, weights, count=40):
    saved = json.loads((Path(__file__).parent / "saved_states" / folder / "states.json").read_text())[name]
    pipeline, options, _ = cases(weights)[name]
    with ad.Loader(pipeline, **options) as loader:
        loader.load_state_dict(saved["state"])
        loader.load_state_dict(loader.state_dict())
        return [" ".join(batch) for batch in islice(loader, count)], saved["next"]


@pytest.mark.parametrize("name", cases([1, 1]))
def test_the_next_batches_are_the_same(name):
    for folder, weights in [
        ("mixtures-1", [3, 1]),
        ("schedules-1", ad.Schedule({0: [3, 1], 25: [1, 0], 35: [1, 2], 330: [1, 1]})),
    ]:
        found, expected = resumed(folder, name, weights)
        assert found == expected


@pytest.mark.parametrize("name", ["plain", "shuffled"])
def test_plain_weights_go_on_as_a_schedule(name):
    schedule = ad.Schedule({0: [3, 1], 90: [0, 1]})
    pipeline, options, done = cases(schedule)[name]
    with ad.Loader(pipeline, **options) as loader:
        unbroken = [" ".join(batch) for batch in islice(loader, done, done + 40)]
    assert resumed("mixtures-1", name, schedule)[0] == unbroken


def test_sizes_count_from_the_start_of_the_data():
    found, before = resumed("mixtures-1", "sized", ad.Schedule({0: [3, 1], 300: [0, 1]}))
    assert found[:8] == before[:8]
    assert "a" not in found[-1]


@pytest.mark.parametrize(("name", "amount"), [("plain", 39), ("shuffled", 50), ("sized", 140)])
def test_an_edit_within_what_was_given_or_held_is_refused(name, amount):
    with pytest.raises(ad.StateError, match="has reached"):
        resumed("mixtures-1", name, ad.Schedule({0: [3, 1], amount: [0, 1]}), 1)


def test_a_later_round_says_what_amounts_count_from():
    with pytest.warns(UserWarning, match="count from the start of that round"):
        found, before = resumed("mixtures-1", "rounds", ad.Schedule({0: [3, 1], 28: [0, 1]}), 4)
    assert found[:2] == before[:2]
    assert "a" not in found[2] + found[3]

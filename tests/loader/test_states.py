"""What a state holds, and what it loads into."""

import json
import os
import subprocess
import sys

import pytest
from resuming import walk

import asyncdata as ad


def numbers(buffer=10, size=4, concurrency=1, length=60):
    return (
        ad.items(range(length)) | ad.shuffle(buffer) | ad.map(abs, concurrency=concurrency) | ad.batch(size)
    )


@pytest.fixture
def saved():
    """The batches of an epoch, and the state after three of them."""
    batches, states = walk(ad.Loader(numbers()))
    return batches, states[3]


def test_it_survives_torch_load_with_weights_only(saved, tmp_path):
    import torch

    batches, state = saved
    torch.save({"loader": state}, tmp_path / "checkpoint.pt")
    loader = ad.Loader(numbers())
    loader.load_state_dict(torch.load(tmp_path / "checkpoint.pt", weights_only=True)["loader"])
    assert list(loader) == batches[3:]


def test_tuning_and_the_final_batch_size_may_change(saved):
    batches, state = saved
    loader = ad.Loader(numbers(size=7, concurrency=3) | ad.prefetch(5), prefetch=0, memory="1MiB")
    loader.load_state_dict(state)
    assert [n for batch in loader for n in batch] == [n for batch in batches[3:] for n in batch]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (numbers(buffer=11), "shuffle's buffer is 10 in the state, and 11 here"),
        (numbers(length=61), "items's length is 60 in the state, and 61 here"),
        (
            ad.items(range(60)) | ad.batch(4),
            r"items \| shuffle \| map \| batch in the state, and items \| batch",
        ),
    ],
)
def test_another_pipelines_state_is_refused_with_the_difference(saved, other, message):
    with pytest.raises(ad.StateError, match=message):
        ad.Loader(other).load_state_dict(saved[1])


def test_a_batch_size_that_a_later_stage_counts_may_not_change():
    state = ad.Loader(numbers(size=4) | ad.shuffle(3)).state_dict()
    with pytest.raises(ad.StateError, match="batch's size is 4"):
        ad.Loader(numbers(size=5) | ad.shuffle(3)).load_state_dict(state)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-9], "cut short"),
        (lambda text: text.replace('"step":3', '"step":4'), "edited"),
        (lambda text: text.replace('"version":1', '"version":99'), "Upgrade"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: None, "Expected a dict from"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(saved, spoil, message):
    batches, state = saved
    loader = ad.Loader(numbers())
    running = iter(loader)
    next(running)
    with pytest.raises(ad.StateError, match=message):
        loader.load_state_dict({"asyncdata": spoil(state["asyncdata"])})
    assert list(running) == batches[1:]


SCRIPT = """
import asyncio, json, sys
import asyncdata as ad

words = ad.items([f"word {n}" for n in range(50)], shuffle=True) | ad.shuffle(8) | ad.batch(3)
loader = ad.Loader(words, seed=3)
if state := json.load(sys.stdin):
    loader.load_state_dict(state)

async def collect():
    return [(batch, loader.state_dict()) async for batch in loader]

use_async = sys.argv[1] == "async"
print(json.dumps(asyncio.run(collect()) if use_async else [(batch, loader.state_dict()) for batch in loader]))
"""


def test_for_and_async_for_resume_each_other_under_other_hash_seeds():
    def run(style, hash_seed, state=None):
        env = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
        command = [sys.executable, "-c", SCRIPT, style]
        return json.loads(subprocess.check_output(command, input=json.dumps(state), text=True, env=env))

    whole = run("sync", 1)
    assert run("async", 2) == whole
    assert run("async", 3, whole[4][1]) == run("sync", 4, whole[4][1]) == whole[5:]

"""What a state holds, and what it loads into."""

import hashlib
import json
import os
import random
import subprocess
import sys

import pytest
from resuming import check_every_save_point, walk
from samples import jsonl_of

import asyncdata as ad
from asyncdata.cli import main
from asyncdata.loader.state_format import MOST_TEXT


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


@pytest.fixture
def midway(tmp_path):
    """A pipeline with branches and files, its batches on three lanes, and the text of a state among them."""
    (tmp_path / "rows.jsonl").write_bytes(jsonl_of(range(100, 130)))
    pipeline = ad.mix([ad.read(tmp_path / "rows.jsonl"), ad.items(range(30))]) | ad.shuffle(2) | ad.batch(4)
    with ad.Loader(pipeline, lanes=3) as loader:
        batches, states = walk(loader)
    return pipeline, batches, states[7]["asyncdata"]


@pytest.fixture
def refused(midway, tmp_path, capsys):
    """Checks that every reader refuses a text, and at the end that the loader has not noticed."""
    pipeline, batches, sound = midway

    def check(text, message=None, command=True):
        state = {"asyncdata": text}
        for strict in (True, False):
            with pytest.raises(ad.StateError, match=message):
                loader.load_state_dict(state, strict)
        with pytest.raises(ad.StateError, match=message) as caught:
            ad.merge_states([{"asyncdata": sound}, state])
        if command:
            (path := tmp_path / "state.json").write_text(json.dumps(state))
            assert main(["state", str(path)]) == 2
            assert capsys.readouterr() == ("", f"asyncdata: {caught.value}\n")

    with ad.Loader(pipeline, lanes=3) as loader:
        next(running := iter(loader))
        before = loader.state_dict()
        yield check
        assert loader.state_dict() == before
        assert list(running) == batches[1:]


def sealed(fields):
    """The text of these fields, with the checksum that fits them."""
    fields = {name: value for name, value in fields.items() if name != "checksum"}
    checksum = hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=6).hexdigest()
    return json.dumps({**fields, "checksum": checksum})


def test_every_cut_is_refused(midway, refused):
    text = midway[2]
    for cut in range(len(text)):
        refused(text[:cut], "cut short", command=cut % 40 == 0)
        refused(text[cut + 1 :], "damaged", command=False)


def test_an_edit_of_one_character_is_refused(midway, refused):
    text, rng = midway[2], random.Random(0)
    for place, old in enumerate(text):
        new = rng.choice([each for each in '0123456789aeEn"{}[],:.-\\\0é\ud800' if each != old])
        for edit in ("", new, old + new):
            if edit[1:] + text[place + 1 : place + 2] == "-0" and old in ",:[":  # That is the same number.
                continue
            refused(text[:place] + edit + text[place + 1 :], command=place % 40 == 0)


@pytest.mark.slow
def test_an_oversized_state_is_refused_unread(refused, tmp_path, capsys):
    refused(" " * (MOST_TEXT + 1), "the limit is 268,435,456", command=False)
    with (path := tmp_path / "large.json").open("wb") as file:
        file.truncate(2 * MOST_TEXT + 1)
    assert main(["state", str(path)]) == 2
    assert "too large" in capsys.readouterr().err


def test_what_is_no_state_is_refused(midway, refused):
    for value in (None, 1, json.loads(midway[2])):
        refused(value, "Expected a dict from")
    for text in ("[]", "{}", "null", '"version"', "9" * 5000, "[" * 100_000, '{"a":' * 100_000):
        refused(text, "damaged")


def test_a_fingerprint_too_deep_to_compare_is_refused(midway, refused):
    fields = json.loads(midway[2]) | {"at": None}
    for _ in range(600):
        fields["pipeline"] = ["map", {}, fields["pipeline"]]
    refused(sealed(fields), "damaged")


def test_only_a_later_version_asks_for_an_upgrade(midway, refused):
    fields = json.loads(midway[2])
    for version in (0, -1, True, "1", "2", 1.0, 1.5, None, [2]):
        refused(sealed(fields | {"version": version}), "is not a format version")
    for text in (sealed(fields | {"version": 3}), '{"version": 3, "shares": []}'):
        refused(text, "version 3, .* Upgrade asyncdata")


GONE = object()
WRONG = {
    "seed": [GONE, None, "0", 0.5, True],
    "epoch": [GONE, None, -1, 1.0],
    "step": [GONE, None, -1, True],
    "taken": [GONE, -1, "3"],
    "lanes": [GONE, None, 0, 2, 4, 10**18, 10**30, "3"],
    "world_size": [GONE, None, 0, 1.0],
    "rank": [GONE, -1, 1, False],
    "pipeline": [GONE, None, [], "batch", ["batch"], ["batch", {}], {"0": "batch"}],
    "pipeline 0": [None, 1],
    "pipeline 1": [None, []],
    "pipeline 2 2 1 branches": [GONE, None, "01", ["0"], [0, 1]],
    "pipeline 2 2 3": [GONE, None, ["items", 3]],
    "data": [GONE, [], {}, "x", [None], [{}]],
    "data 0 hash": [GONE, 1],
    "data 0 count": [GONE, -1, "1"],
    "data 0 bytes": [None, -1],
    "at": [GONE, {}, [], 0],
    "at 1": [
        GONE,
        [],
        0,
        [1],
        [1, None, None],
        {"0": 1, "1": None},
        [1, None, -1, []],
        [1, None, 0, 0],
        [1, None, 0, [[0, 5, 1]]],
        [1, None, 0, [[2, 5, 0]]],
        [1, None, 0, [[2, "5", 1]]],
        [1, None, 0, [[2]]],
    ],
    "pooled": [GONE, None, 0],
    "batch_sizes": [GONE, 4, [0], [None]],
    "at 3": [None],
    "at -1": [None],
    "at 01": [None],
    "at 1 0": [None, -1, "2"],
    "at 1 1": [0, "ab", [], [None], [None, None, None]],
    "at 1 1 1 1": [[None, None], [None, None, 5], [None, [0, 0], None]],
    "fillers": [GONE, None, []],
    "fillers x": [[0, None]],
    "fillers 0": [None, [], [3, None], [0, [None]]],
}


@pytest.mark.parametrize("path", WRONG)
@pytest.mark.quick_cases(7)
def test_an_edit_with_a_new_checksum_is_refused_if_no_loader_saves_it(midway, refused, path):
    for value in WRONG[path]:
        holder = fields = json.loads(midway[2])
        *way, last = path.split()
        for key in way:
            holder = holder[int(key) if isinstance(holder, list) else key]
        last = int(last) if isinstance(holder, list) else last
        if value is GONE:
            del holder[last]
        else:
            holder[last] = value
        refused(sealed(fields), "The state is damaged: (?!.*checksum)")


def test_a_local_state_needs_its_own_lanes_only(midway, refused):
    pipeline, _, text = midway
    fields = json.loads(text) | {"world_size": 3, "rank": 1}
    refused(sealed(fields | {"at": {"0": None, "2": None}}), "lane 1 of 3 is missing")
    with ad.Loader(pipeline, rank=1, world_size=3) as loader:
        loader.load_state_dict({"asyncdata": sealed(fields | {"at": {"1": None}})})
        assert list(loader) == []


@pytest.mark.filterwarnings("ignore:asyncdata")
def test_a_stages_arguments_may_have_any_name():
    @ad.stage
    async def passing(items, listed, branches):
        async for item in items:
            yield item
            items.save(None)

    pipeline = ad.items(range(3)) | passing(listed=1, branches=2)
    assert check_every_save_point(pipeline) == [0, 1, 2]
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(walk(loader)[1][1], strict=False)
        assert list(loader) == [1, 2]


def test_an_own_part_that_cannot_be_carried_is_refused():
    def mixed(weight):
        return ad.mix([ad.items(range(3))] * 2, [1, weight], until="each_once")

    fields = json.loads(walk(ad.Loader(mixed(1)))[1][1]["asyncdata"])
    fields["at"]["0"][1][0] = 7
    with pytest.raises(ad.StateError, match="not what its stage saves"):
        ad.Loader(mixed(2)).load_state_dict({"asyncdata": sealed(fields)}, strict=False)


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


@pytest.mark.slow
def test_for_and_async_for_resume_each_other_under_other_hash_seeds():
    def run(style, hash_seed, state=None):
        env = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
        command = [sys.executable, "-c", SCRIPT, style]
        return json.loads(subprocess.check_output(command, input=json.dumps(state), text=True, env=env))

    whole = run("sync", 1)
    assert run("async", 2) == whole
    assert run("async", 3, whole[4][1]) == run("sync", 4, whole[4][1]) == whole[5:]

"""`group`, `split`, `cache`, `enumerate`, looking at a pipeline, and the recipes of the migration page."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from resuming import check_every_save_point, on_ranks, walk

import asyncdata as ad

NUMBERS = ad.items(range(6))


def test_group_gives_full_groups_at_once_and_the_oldest_when_the_buffer_fills():
    words = ad.items(["a1", "b1", "b2", "c1", "d1", "a2"])
    assert list(words | ad.group(lambda word: word[0], 2, buffer=4)) == [
        ("b", ["b1", "b2"]), ("a", ["a1", "a2"]), ("c", ["c1"]), ("d", ["d1"])
    ]  # fmt: skip
    assert [key for key, _ in words | ad.group(lambda word: word[0], buffer=3)] == list("abcda")


def test_a_group_that_never_fills_does_not_pin_the_resume_to_the_start():
    read = []
    pipeline = (
        ad.items(range(1, 5000))
        | ad.map(lambda n: read.append(n) or n)
        | ad.group(lambda n: n // 2, 2, buffer=9)
    )
    with ad.Loader(pipeline) as loader:
        groups, states = walk(loader)
        assert groups.index((0, [1])) == 512
        for done in (511, 512, 513, 2000):
            loader.load_state_dict(states[done])
            read.clear()
            assert list(loader) == groups[done:]
    assert min(read) > 3900


@pytest.mark.parametrize("key", [None, lambda n: f"id{n}", lambda n: (np.int64(n), b"x")])
def test_a_split_is_disjoint_across_epochs_seeds_and_lanes(key):
    parts = ad.split({"train": 8, "none": 0, "test": 2}, key=key, by_place=not key)
    found = {}
    for name, part in parts.items():
        pipeline = ad.items(range(3000)) | part | ad.shuffle(9)
        found[name] = sorted(pipeline)
        assert sorted(itertools.chain(*on_ranks(pipeline, 3, seed=5)[0])) == found[name]
    assert sorted(found["train"] + found["test"]) == list(range(3000))
    assert len(found["test"]) == pytest.approx(600, abs=70)
    assert (
        list(ad.items(range(3000)) | ad.split([8, 2], key=key, by_place=not key, seed=1)[1]) != found["test"]
    )


@pytest.mark.parametrize("stage", [ad.shuffle(3), ad.repeat(2), ad.map(str, on_error=ad.Skip())])
def test_a_split_by_place_is_refused_where_places_move(stage):
    with pytest.raises(ValueError, match="Pass key="):
        NUMBERS | stage | ad.split([1, 1], by_place=True)[0]


def test_a_key_without_a_stable_hash_is_refused():
    with pytest.raises(TypeError, match=r"(?s)split's key must give.*on item 0"):
        list(NUMBERS | ad.split([1, 1], key=lambda n: object())[0])


def test_cache_keeps_only_a_complete_pass_and_gives_copies():
    calls = Counter()

    def load(n):
        calls[n] += 1
        return {"values": torch.tensor([n])}

    pipeline = (
        ad.items(range(3000)) | ad.map(load) | ad.cache() | ad.map(lambda row: int(row["values"].add_(1)))
    )
    with ad.Loader(pipeline, lanes=2) as loader:
        next(iter(loader))
        assert list(loader) == list(range(1, 3001))
        calls.clear()
        assert list(loader) == list(loader) == list(range(1, 3001))
    assert not calls


def test_a_state_from_a_cached_pass_needs_no_cache():
    with ad.Loader(NUMBERS | ad.cache() | ad.shuffle(2)) as loader:
        list(loader)
        items, states = walk(loader)
    resumed = ad.Loader(NUMBERS | ad.shuffle(2))
    resumed.load_state_dict(states[4])
    assert list(resumed) == items[4:]


@pytest.mark.parametrize("stage", [ad.shuffle(2), ad.random_map(max), ad.repeat()])
def test_cache_is_refused_after_random_or_endless_stages(stage):
    with pytest.raises(ValueError, match="cache cannot follow"):
        NUMBERS | stage | ad.cache()


def test_enumerate_is_unique_over_the_job():
    pipeline = ad.items(range(20)) | ad.filter(lambda n: n % 3) | ad.enumerate()
    assert [n for n, _ in pipeline] == list(range(13))
    assert len({n for pairs in on_ranks(pipeline, 3)[0] for n, _ in pairs}) == 13


CODE = (
    "mix({'a': items(range(0, 6)) | shuffle(2), "
    "'b': zip(items(range(0, 2)), items(range(0, 2)), shortest=True)}, "
    "weights=[1.0, 3.0], until='forever', size=len) | group(len, size=2) | split([1.0, 1.0], key=str)[0] "
    "| decode(cls=int) | bucket(9, length=max) | pack(8, eos=0) | take(5, every=2, shuffled=True)"
)


def test_a_repr_is_the_code_that_builds_the_pipeline():
    assert repr(eval(CODE, dict(vars(ad)))) == CODE


def test_walk_gives_each_source_and_stage_without_secrets():
    pipeline = ad.concat(ad.read("s3://b/", storage_options={"secret": "hush"}), NUMBERS) | ad.pack(8)
    steps = list(pipeline.walk())
    assert [step.name for step in steps] == ["read", "items", "concat", "pack"]
    assert steps[3].arguments["length"] == 8
    assert "hush" not in repr(steps)


@pytest.mark.parametrize(
    ("stage", "wanted"),
    [
        (ad.map(range) | ad.filter(len) | ad.take(2) | ad.unbatch(), [0, 0, 1]),
        (
            ad.batch(2) | ad.batch(2) | ad.unbatch() | ad.unbatch() | ad.batch(4, drop_last=True),
            [[0, 1, 2, 3]],
        ),
        (ad.skip(1) | ad.take(every=2), [1, 3, 5]),
        (ad.take(2) | ad.flat_map(lambda n: [n] * 2), [0, 0, 1, 1]),
        (ad.batch(4) | ad.map(lambda batch: batch[::-1]) | ad.unbatch(), [3, 2, 1, 0, 5, 4]),
        (ad.batch(4) | ad.collate(sum), [6, 9]),
        (
            ad.take(1) | ad.map(lambda n: {"id": n}) | ad.map("xy".__getitem__, field="id", into="v"),
            [{"id": 0, "v": "x"}],
        ),
        (ad.group(lambda n: n // 4, 4) | ad.filter(lambda pair: len(pair[1]) == 4), [(0, [0, 1, 2, 3])]),
        (ad.shuffle(0) | ad.take(), list(range(6))),
    ],
    ids=repr,
)
def test_datapipes_recipes(stage, wanted):
    assert check_every_save_point(NUMBERS | stage) == wanted


def test_a_custom_sampler_drives_a_dataset():
    sampler = torch.utils.data.BatchSampler(range(3), 2, drop_last=False)
    assert check_every_save_point(ad.stream(sampler) | ad.unbatch() | ad.map("abc".__getitem__)) == list(
        "abc"
    )


def lazily(elements, size=2, fn=None):
    return ad.stream(elements) | ad.batch(size) | ad.collate(fn)


def test_lazy_tensors_are_stacked_in_order_with_a_short_last_batch():
    tensors = [torch.full((1, 2), n) for n in range(3)]
    assert [batch.shape for batch in lazily(tensors)] == [(2, 1, 2), (1, 1, 2)]
    assert [batch.tolist() for batch in lazily(tensors, fn=torch.cat)] == [[[0, 0], [1, 1]], [[2, 2]]]
    assert list(lazily([])) == []


def test_lazy_lists_are_batched_position_by_position_and_on_demand():
    class Endless:
        def __iter__(self):
            return ([torch.full((3,), n), torch.tensor(n)] for n in itertools.count())

        def __len__(self):
            raise AssertionError("The source is never measured.")

    [(inputs, labels)] = lazily(Endless()).peek(1)
    assert (inputs.shape, labels.tolist()) == ((2, 3), [0, 1])


@pytest.mark.parametrize("elements", [[torch.ones(2), torch.ones(3)], [[torch.ones(1)], [torch.ones(1)] * 2]])
def test_unequal_shapes_and_lengths_are_errors_that_name_the_batch(elements):
    with pytest.raises(RuntimeError, match=r"(?s)equal size.*Raised in collate\(\), on item 0"):
        list(lazily(elements))


def test_one_cache_stage_keeps_two_branches_apart():
    cached = ad.map(int) | ad.cache()
    loader = ad.Loader(ad.concat(ad.items([1]) | cached, ad.items([2]) | cached))
    assert list(loader) == list(loader) == [1, 2]


def test_group_compares_tensors_by_value():
    assert list(NUMBERS | ad.group(lambda n: (torch.tensor([1]), "a"))) == [(((1,), "a"), list(range(6)))]


def test_a_split_by_place_after_a_stream_warns():
    with pytest.warns(UserWarning, match="same order in every pass"):
        ad.stream(range(3)) | ad.split([1, 1], by_place=True)[0]

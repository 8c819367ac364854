"""The digests by which a state knows its data."""

from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from resuming import check_every_save_point

import asyncdata as ad
from asyncdata.sources.digest import digest


def content(data, **options):
    return next(ad.items(data, **options)._node.operators()).content()


def test_a_digest_never_changes():
    """Saved states hold these."""
    row = {"a": [1, 2.5, None, b"x"], "b": {"x", "y"}, "c": np.arange(6).reshape(2, 3), "d": "s3://b/k?s=1"}
    assert digest([row, "x" * 10_000, range(10**12)]) == "6e1933c74bc1"


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        np.array,
        torch.tensor,
        lambda numbers: pa.table({"n": numbers}),
        lambda numbers: [{"text": f"a b/c {n}"} for n in numbers],
        lambda numbers: [f"/data/{n}.jpg" for n in numbers],
        lambda numbers: [np.full((9, 9), n, "f4").T for n in numbers],
    ],
)
def test_content_tells_orders_apart(make):
    numbers = list(range(100))
    assert content(make(numbers)) == content(make(numbers)) != content(make(numbers[::-1]))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({0, 8}, {8, 0}),
        ("/old disk/a.jpg", Path("new/a.jpg")),
        ("https://one/a.jpg?sig=1/2", "s3://two/x/a.jpg"),
    ],
)
def test_what_does_not_count(one, other):
    assert content([one]) == content([other])


def test_no_code_of_the_user_runs():
    def fail(*_):
        raise AssertionError

    names = ["__repr__", "__str__", "__len__", "__iter__", "__getitem__", "__getattribute__"]
    values = [
        type("Own", (base,), dict.fromkeys(names, fail))() for base in (object, str, list, dict, set, int)
    ]
    assert len(digest(values)) == 12
    assert content(type("Dataset", (), {"__len__": lambda _: 3, "__getitem__": fail})()) is None


def test_huge_and_endless_values_are_cheap():
    loop = []
    loop += [loop] * 100
    huge = [loop, np.broadcast_to(0, (10**6, 10**6)), torch.zeros(1).expand(10**6, 10**6), 1 << 10**6]
    assert len(digest(huge)) == 12


def test_a_sampler_is_part_of_the_content():
    assert content("abc", sampler=[0, 1]) != content("abc", sampler=[1, 0])


def saved_after(pipeline, count, **options):
    with ad.Loader(pipeline, **options) as loader:
        batches = iter(loader)
        list(islice(batches, count))
        return loader.state_dict()


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("changed", [0, 1, 16])
def test_a_stream_that_replays_differently_raises_before_any_item(changed, lanes):
    rows = list(range(100))
    pipeline = ad.stream(lambda: iter(rows), split="deal")
    state = saved_after(pipeline, 30, lanes=lanes)
    rows[changed] = -1
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(state)
        with pytest.raises(ad.StateError, match="not those that it gave") as caught:
            next(iter(loader))
    assert "stream(" in str(caught.value) + "".join(getattr(caught.value, "__notes__", []))


def test_a_stream_that_replays_differently_goes_on_without_strict():
    state = saved_after(ad.stream(range(100)), 30)
    with ad.Loader(ad.stream(range(1, 101))) as loader:
        loader.load_state_dict(state, strict=False)
        assert list(loader) == list(range(31, 101))


@pytest.mark.slow
def test_a_later_edit_is_not_in_a_streams_digest():
    def stamp(row):
        row["by"] = np.random.random()
        return row["n"]

    pipeline = ad.stream(lambda: ({"n": n} for n in range(20)), split="deal") | ad.map(stamp) | ad.shuffle(4)
    assert sorted(check_every_save_point(pipeline, lanes=2)) == list(range(20))

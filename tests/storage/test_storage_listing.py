"""A listing as a sequence, and as something that a saved state recognises."""

import json
import pickle

import pytest
from storage_harness import listing_of

import asyncdata as ad
from asyncdata.storage.backends.base import FileInfo

FILES = {"x/b": 2, "x/d": 4, "x/é": 5}


def make(root="s3://one/data/", files=FILES, version="v", times=None):
    times = times or {}
    return listing_of(
        [FileInfo(root + n, files[n], version, times.get(n, 1.8e9)) for n in sorted(files)], root
    )


def saved(listing):
    return json.loads(json.dumps(listing.summary()))


def test_it_is_a_sequence_that_pickles():
    listing = pickle.loads(pickle.dumps(make(files={**FILES, "z": None})))
    assert listing[-2] == listing[2] == ad.File("s3://one/data/x/é", "x/é", 5, "v")
    assert listing.take([3, 0]) == [listing[3], listing[0]] and listing.take([]) == []
    assert list(listing) == listing[:] and listing[3].size is None
    assert listing.sizes.tolist() == [2, 4, 5, -1]
    with pytest.raises(IndexError):
        listing[4]


def test_a_summary_is_small_and_names_nothing():
    def signed(token):
        return listing_of([FileInfo(f"https://me:{token}@host/a.tar?sig={token}", 1, None, 0)], "")

    assert signed("secret").summary() == signed("renewed").summary()
    assert "secret" not in repr(signed("secret")[0])
    assert len(json.dumps(make().summary(), separators=(",", ":"))) < 130


@pytest.mark.parametrize("root", ["s3://two/data/", "s3://one/copy/", "gs://one/data/", "/data/"])
def test_moved_files_match(root):
    moved = make(root, version="other", times=dict.fromkeys(FILES, 1.9e9))
    assert moved.matching(saved(make())) is moved


def test_versions_count_in_the_same_bucket_but_not_on_disk():
    with pytest.raises(ad.StateError, match="replaced"):
        make(version="w").matching(saved(make()))
    touched = make("/data/", version="w")
    assert touched.matching(saved(make("/data/"))) is touched


@pytest.mark.parametrize(
    ("root", "times"),
    [
        ("s3://one/data/", {"a": 1.9e9, "x/c": 1.9e9}),
        ("s3://one/data/", {"y": 1.8e9}),
        ("/copy/", {**dict.fromkeys(FILES, 1.9e9), "a": 2e9}),
        ("/copy/", {"y": 1.0}),
    ],
    ids=["newer", "in the same second", "newer than a copy", "last in a copy"],
)
def test_added_files_are_left_out(root, times):
    grown = make(root, {**dict.fromkeys(times, 9), **FILES}, times=times)
    kept = grown.matching(saved(make()))
    assert list(kept) == list(make(root))
    assert list(grown.matching(saved(kept))) == list(kept)


@pytest.mark.parametrize(
    ("files", "now"),
    [
        ({"x/b": 2}, "1 file of 2 bytes"),
        ({**FILES, "x/d": 1000}, "3 files of 1,007 bytes"),
        ({"x/b": 2, "x/c": 4, "x/é": 5}, "3 files of 11 bytes, with other names"),
        ({**FILES, "x/d": 5, "y": 1}, "4 files of 13 bytes"),
    ],
)
def test_other_changes_are_refused_with_both_counts(files, now):
    with pytest.raises(ad.StateError, match=f"were 3 files of 11 bytes, and there are {now}"):
        make(files=files).matching(saved(make()))


@pytest.mark.parametrize("summary", [None, [], {}, {**make().summary(), "count": "3"}])
def test_a_damaged_summary_is_refused(summary):
    with pytest.raises(ad.StateError, match="damaged"):
        make().matching(summary)

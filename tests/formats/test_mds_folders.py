import hashlib
import json
import sys

import pytest
import xxhash
from mds_shards import COMPRESS, numbered, put_index, put_shard, rows
from servers import Folder

import asyncdata as ad
from asyncdata.testing import check_resume


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "data")


def ids(samples):
    return [sample["id"] for sample in samples]


@pytest.mark.quick_cases(1)
def test_the_index_decides_the_shards_and_their_order(store, tmp_path):
    names = ["z/shard.00000.mds", "a*{1,2}/shard.00000.mds", "shard.00001.mds"]
    entries = [
        put_shard(store.put, name, range(9 * n, 9 * n + 9), folder="d/") for n, name in enumerate(names)
    ]
    put_index(store.put, [*entries, put_shard(store.put, "empty.mds", [], folder="d/")], "d/")
    put_index(store.put, [put_shard(store.put, "shard.00007.mds", [99], folder="d/z/")], "d/z/")
    assert list(ad.dataset(store.url("d"), **store.options)) == rows(range(27))
    assert list(ad.Records(store.url("d"), index=tmp_path / "index", **store.options)) == rows(range(27))


def test_compressed_shards_are_read_once_from_whichever_copy_is_there(folder):
    codecs = [*COMPRESS, "zstd:7", "gz:9"]
    entries = [put_shard(folder.put, f"{n}.mds", [2 * n, 2 * n + 1], codec) for n, codec in enumerate(codecs)]
    put_index(folder.put, entries)
    folder.put("5.mds", numbered([10, 11]))
    folder.put("6.mds", numbered([12, 13]))
    folder.delete("6.mds.gz")
    assert ids(ad.dataset(folder.url())) == list(range(14))
    assert sorted(ids(ad.dataset(folder.url(), shuffle=True, block_size=100))) == list(range(14))


def test_splits(folder, tmp_path):
    for split, numbers in ("train", range(5)), ("en/val", range(5, 8)):
        put_index(
            folder.put, [put_shard(folder.put, "shard.00000.mds", numbers, folder=f"{split}/")], f"{split}/"
        )
        if split == "train":
            assert ids(ad.dataset(folder.url())) == list(numbers)
        assert ids(ad.dataset(folder.url(), split=split)) == list(numbers)
        assert ids(ad.Records(folder.url(), split=split, index=tmp_path / "index")) == list(numbers)
    for url, options, message in [
        ("", {}, "several splits.*'en/val', 'train'"),
        ("", {"split": "test"}, "no split 'test'.*'en/val', 'train'"),
        ("train", {"split": "train"}, "no splits"),
        ("train", {"split": "../en/val"}, "not a path inside"),
        ("train", {"config": "en"}, "no configs"),
        ("train", {"format": "jsonl"}, "leave format= out"),
    ]:
        with pytest.raises(ad.FormatError, match=message):
            list(ad.dataset(folder.url(url), **options))


def named(name):
    return {"raw_data": {"basename": name, "bytes": len(numbered([2, 3]))}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "csv"}, "format 'csv'"),
        ({"column_encodings": ["int", "pkl"]}, "index.json.*column 'text'.*pickle"),
        ({"compression": "lzo"}, "compression 'lzo'"),
        ({"compression": "gz"}, "entry for shard 1"),
        ({"samples": None}, "entry for shard 1"),
        ({"raw_data": {"basename": "1.mds", "bytes": 5}}, "1.mds has .* bytes, but .*index.json says 5"),
        (named("gone.mds"), "gone.mds', but there is no such file"),
        (named("./0.mds"), "twice"),
        *((named(name), "not a path inside") for name in ("../train/1.mds", "/1.mds", "file:///1.mds")),
    ],
)
def test_a_bad_entry_is_refused_before_any_sample(folder, change, message):
    first, second = (put_shard(folder.put, f"{n}.mds", [2 * n, 2 * n + 1], folder="train/") for n in range(2))
    put_index(folder.put, [first, second | change], "train/")
    with pytest.raises(ad.Error, match=message):
        next(iter(ad.dataset(folder.url(), split="train")))


@pytest.mark.parametrize("compression", [None, "gz"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 3}, "has 2 samples, but index.json says 3"),
        ({"column_names": ["a", "b"]}, "other columns"),
    ],
)
def test_a_shard_that_differs_from_its_entry(folder, compression, change, message):
    put_index(folder.put, [put_shard(folder.put, "0.mds", [0, 1], compression) | change])
    for shuffle in {}, {"shuffle": True, "block_size": 50}:
        with pytest.raises(ad.FormatError, match=f"0.mds.*{message}"):
            list(ad.dataset(folder.url(), on_error=ad.Skip(1), **shuffle))


@pytest.mark.parametrize("compression", [None, "snappy"])
def test_a_whole_shard_is_checked_against_its_hash(folder, compression):
    def read(hashed, **options):
        entry = put_shard(folder.put, "0.mds", [0, 1], compression)
        entry["raw_data"]["hashes"] = {"xxh64": "0", "sha1": hashlib.sha1(numbered(hashed)).hexdigest()}
        put_index(folder.put, [entry])
        return ids(ad.dataset(folder.url(), **options))

    assert read([0, 1]) == [0, 1]
    with pytest.raises(ad.FormatError, match=r"0\.mds.*sha1 is not that in index\.json"):
        read([7, 1])
    assert read([7, 1], on_error=ad.Skip(1)) == [0, 1]


@pytest.mark.parametrize("name", ["xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128", "sha3_256"])
def test_every_kind_of_hash_is_checked(folder, name):
    entry = put_shard(folder.put, "0.mds", [0, 1])
    digest = getattr(xxhash if name.startswith("xxh") else hashlib, name)
    entry["raw_data"]["hashes"] = {name: digest(numbered([0, 1])).hexdigest()}
    put_index(folder.put, [entry])
    assert ids(ad.dataset(folder.url())) == [0, 1]
    folder.put("0.mds", numbered([7, 1]))
    with pytest.raises(ad.FormatError, match=rf"0\.mds.*{name} is not that in index\.json"):
        list(ad.dataset(folder.url()))


def test_xxhash_is_needed_only_without_another_hash(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "xxhash", None)
    entry = put_shard(folder.put, "0.mds", [0, 1])
    hashes = entry["raw_data"]["hashes"] = {"xxh64": "0"}
    put_index(folder.put, [entry])
    with pytest.raises(ImportError, match=r"asyncdata\[mds\]"):
        list(ad.dataset(folder.url(), on_error=ad.Skip(1)))
    hashes["md5"] = hashlib.md5(numbered([0, 1])).hexdigest()
    put_index(folder.put, [entry])
    assert ids(ad.dataset(folder.url())) == [0, 1]


@pytest.mark.parametrize(("version", "message"), [(2, "names no shards"), (3, "not version 2")])
def test_an_index_with_nothing_to_read(folder, version, message):
    folder.put("index.json", json.dumps({"version": version, "shards": []}).encode())
    with pytest.raises(ad.FormatError, match=message):
        list(ad.dataset(folder.url()))


def test_a_cut_index_is_an_error(folder):
    put_index(folder.put, [put_shard(folder.put, "shard.00000.mds", [0])])
    folder.put("index.json", (folder.path / "index.json").read_bytes()[:-9])
    with pytest.raises(ad.FormatError, match=r"index\.json is not valid JSON"):
        list(ad.dataset(folder.url()))


@pytest.mark.slow
def test_resume_and_workers(folder):
    put_index(
        folder.put, [put_shard(folder.put, "b.mds", range(30)), put_shard(folder.put, "a.mds", [30], "br")]
    )
    pipeline = ad.dataset(folder.url(), shuffle=True, block_size=200)
    check_resume(pipeline | ad.batch(4), lanes=2)
    with ad.Loader(pipeline, workers=2, lanes=2) as loader:
        assert sorted(ids(loader)) == list(range(31))

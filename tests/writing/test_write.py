"""`write`: what it makes reads back, and nothing else is ever seen."""

import itertools
import os
import resource
import signal
import subprocess
import sys
import tarfile
import threading
import tracemalloc
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
import servers

import asyncdata as ad
from asyncdata import write

KINDS = ["tar", "jsonl", "parquet"]


def samples(n, text="sample"):
    return [{"__key__": f"{i:04}", "txt": f"{text} {i} é"} for i in range(n)]


def texts(urls, **options):
    values = [sample["txt"] for sample in ad.read(urls, shuffle_files=False, interleave=1, **options)]
    return [value.decode() if isinstance(value, bytes) else value for value in values]


def expected(n, text="sample"):
    return [sample["txt"] for sample in samples(n, text)]


def unrecorded(names):
    return sorted(name for name in names if not name.startswith(".asyncdata-"))


def failing(n):
    yield from samples(n, "new")
    raise KeyError("the source broke")


@pytest.fixture(params=["local", "s3", "gcs", "memory"])
def target(request, tmp_path):
    """A folder's URL, its options, and a function that gives every name in it."""
    if request.param in ("s3", "gcs"):
        bucket = request.getfixturevalue(request.param)
        url, options = bucket.url("a b/"), bucket.storage_options
    else:
        url, options = f"{tmp_path}/a b/" if request.param == "local" else f"memory://{uuid.uuid4()}/a b/", {}
    fs, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **options)
    return url, {"storage_options": options}, lambda: sorted(map(os.path.basename, fs.ls(path, detail=False)))


@pytest.mark.quick_cases(2)
def test_an_earlier_run_is_kept_or_wholly_replaced(target):
    folder, options, listed = target
    url = folder + "out-{:02}.tar"
    write(samples(1), folder + "out-notes.jsonl", **options)
    urls = write(ad.items(samples(5)), url, max_count=2, **options)
    assert urls == [url.format(n) for n in range(3)]
    before = listed()
    with pytest.raises(FileExistsError, match=r"out-00\.tar exists already, with 2 more.*overwrite=True"):
        write(samples(1), url, **options)
    with pytest.raises(KeyError, match="the source broke"):
        write(failing(3), url, max_count=2, overwrite=True, **options)
    with pytest.raises(ValueError, match="no samples"):
        write([], url, overwrite=True, **options)
    assert listed() == before
    assert texts(urls, **options) == expected(5)

    urls = write(ad.read(urls, shuffle_files=False, interleave=1, **options), url, overwrite=True, **options)
    assert unrecorded(listed()) == ["out-00.tar", "out-notes.jsonl"]
    assert texts(urls, **options) == expected(5)


@pytest.mark.parametrize(
    "kind", [*KINDS, "tgz", "NDJSON", *(f"jsonl.{codec}" for codec in ("gz", "zst", "bz2", "xz", "lz4"))]
)
def test_every_format_reads_back(tmp_path, kind):
    urls = write(samples(7), tmp_path / f"{{}}.{kind}", max_count=3)
    assert [len(texts(url)) for url in urls] == [3, 3, 1]
    assert texts(urls) == expected(7)


def test_webdataset_and_decode_read_back_every_kind_of_value(tmp_path):
    import webdataset

    image = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    key = "v1.0/" + "é" * 120
    sample = {"__key__": key, "__url__": "x", "seg.png": image, "jpg": image, "cls": np.int64(3)}
    sample |= {"json": {"a": [1, None]}, "npy": np.eye(2), "txt": "ü", "bin": b""}
    (url,) = write([sample, {"txt": "no key"}], tmp_path / "one.tar")
    theirs = webdataset.WebDataset(url, shardshuffle=False).decode("rgb8")
    for first, second in (list(theirs), list(ad.read(url) | ad.decode())):
        assert (first["__key__"], second["__key__"]) == (key, "000000001")
        assert [first[name] for name in ("cls", "json", "txt", "bin")] == [3, {"a": [1, None]}, "ü", b""]
        assert (first["seg.png"] == image).all() and (first["npy"] == np.eye(2)).all()
        assert first["jpg"].shape == image.shape


def test_pyarrow_reads_back(tmp_path):
    rows = [{"n": n, "ids": np.arange(n, dtype=np.int32), "meta": {"a": "\u2028\n"}} for n in range(1, 5)]
    plain = [{**row, "ids": row["ids"].tolist()} for row in rows]
    write(rows, tmp_path / "set/{}.parquet", max_count=3)
    table = pq.read_table(tmp_path / "set")
    assert table.to_pylist() == plain
    assert table.schema.field("ids").type.value_type == pa.int32()
    assert pyarrow.json.read_json(*write(rows, tmp_path / "a.jsonl.gz")).to_pylist() == plain


def test_json_values_read_back_equal(tmp_path):
    values = [None, "half \ud800", 2**70, float("inf"), [], {"a": {"b": [1.5]}}]
    assert list(ad.read(write(values, tmp_path / "a.jsonl"))) == values


def test_a_schema_settles_types(tmp_path):
    schema = pa.schema({"x": pa.float32(), "y": pa.string()})
    urls = write([{"x": 1}, {"x": 1.5, "y": "a"}], tmp_path / "{}.parquet", max_count=1, schema=schema)
    assert pq.read_table(urls).to_pylist() == [{"x": 1, "y": None}, {"x": 1.5, "y": "a"}]


@pytest.mark.parametrize("kind", KINDS)
def test_shards_are_cut_by_bytes(tmp_path, kind):
    sizes = [40_000, 3000, 3000, 3000, 3000, 3000]
    urls = write(({"txt": "x" * size} for size in sizes), tmp_path / f"{{}}.{kind}", max_bytes="12kB")
    assert [len(texts(url)) for url in urls] == [1, 3, 2]
    if kind != "parquet":  # Its metadata is not counted.
        assert all(os.path.getsize(url) <= 12_000 for url in urls[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_a_reused_sample_is_saved_as_it_was(tmp_path, kind):
    def source():
        sample = {}
        for sample["txt"] in "abc":
            yield sample

    assert texts(write(source(), tmp_path / f"a.{kind}")) == list("abc")


@pytest.mark.parametrize("kind", KINDS)
def test_memory_does_not_grow_with_the_shard(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("asyncdata.writing.parquet._GROUP_BYTES", 1 << 20)
    write(samples(1), tmp_path / f"imports.{kind}")
    tracemalloc.start()
    try:
        write(({"txt": str(n % 10) * 100_000} for n in range(200)), tmp_path / f"a.{kind}")
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", KINDS)
def test_only_complete_shards_are_seen_or_left(tmp_path, kind):
    def source():
        for n, sample in enumerate(samples(5)):
            assert len(list(tmp_path.glob("[!.]*"))) == n // 2
            yield sample
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(source(), tmp_path / f"{{}}.{kind}", max_count=2)
    assert unrecorded(os.listdir(tmp_path)) == [f"0.{kind}", f"1.{kind}"]
    with pytest.raises(ad.StorageError, match="unfinished"):
        texts(tmp_path)
    write(samples(5), tmp_path / f"{{}}.{kind}", max_count=2, resume=True)
    assert texts(tmp_path) == expected(5)


def test_a_kill_leaves_nothing_that_is_read_and_the_next_run_tidies_up(tmp_path):
    program = """if True:
        import os, sys
        from asyncdata import write
        samples = ({"txt": "a"} if n < 3 else os.kill(os.getpid(), 9) for n in range(4))
        write(samples, sys.argv[1], max_count=2)
    """
    url = tmp_path / "{}.tar"
    assert subprocess.run([sys.executable, "-c", program, url]).returncode == -signal.SIGKILL
    assert len(unrecorded(os.listdir(tmp_path))) == 2
    with pytest.raises(ad.StorageError, match="unfinished"):
        texts(tmp_path)
    write(samples(1), url, overwrite=True)
    assert unrecorded(os.listdir(tmp_path)) == ["0.tar"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_disk_that_refuses_leaves_nothing(tmp_path, kind):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(ad.StorageError, match=rf"Cannot write .*a\.{kind}.*too large"):
            write([{"txt": os.urandom(2 << 20).hex()}], tmp_path / f"a.{kind}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


def test_another_writers_shard_is_not_replaced(target):
    folder, options, listed = target

    def source():
        yield from samples(1)
        write(samples(2, "other"), folder + "a.jsonl", **options)

    with pytest.raises(FileExistsError, match="appeared meanwhile"):
        write(source(), folder + "a.jsonl", **options)
    assert listed() == ["a.jsonl"]
    assert texts(folder + "a.jsonl", **options) == expected(2, "other")


def test_a_refusal_names_the_place_and_no_credentials(faulty_s3, s3):
    faulty_s3.fail(403, None, on="any")
    with pytest.raises(ad.StorageError, match=f"Cannot write to {faulty_s3.url()}") as caught:
        write(samples(1), faulty_s3.url("a.tar"), storage_options=faulty_s3.storage_options)
    assert servers.KEY not in str(caught.value) and caught.value.__suppress_context__
    with pytest.raises(ad.StorageError, match=r"Cannot write to s3://missing/.*no such bucket"):
        write(samples(1), "s3://missing/a.tar", storage_options=s3.storage_options)


@pytest.mark.parametrize(
    ("kind", "good", "bad", "problem"),
    [
        ("tar", {"txt": ""}, "text", "is a dict"),
        ("tar", {"txt": ""}, {"__key__": "cat.1", "txt": ""}, "at the dot"),
        ("tar", {"txt": ""}, {"__key__": "../a", "txt": ""}, "relative path"),
        ("tar", {"txt": ""}, {"__key__": "/a", "txt": ""}, "relative path"),
        ("tar", {"txt": ""}, {"__key__": None, "txt": ""}, "str or a whole number"),
        ("tar", {"txt": ""}, {"__key__": "000000001", "txt": ""}, "join the two"),
        ("tar", {"txt": ""}, {"__key__": "a"}, "no contents"),
        ("tar", {"txt": ""}, {"txt": "", "TXT": ""}, "twice"),
        ("tar", {"txt": ""}, {"a/b": ""}, "extension"),
        ("tar", {"txt": ""}, {"label": 3}, "in 'label', 3 must be bytes or text"),
        ("tar", {"txt": ""}, {"cls": 1.5}, "whole number"),
        ("tar", {"txt": ""}, {"npy": [object()]}, "not an array"),
        ("tar", {"txt": ""}, {"png": np.zeros((3, 8, 8))}, "uint8"),
        ("jsonl", 1, {"a": b"x"}, "JSON cannot hold <1 bytes>"),
        ("jsonl", 1, [{1: 2}], "key 1"),
        ("parquet", {"a": 1}, [1], "is a dict"),
        ("parquet", {"a": 1}, {"a": "x"}, "column 'a'"),
        ("parquet", {"a": 1}, {"a": 1.5}, "column 'a'.*schema="),
        ("parquet", {"a": 1}, {"a": 2**70}, "column 'a'"),
        ("parquet", {"a": 1}, {"a": 1, "b": 2}, "no column 'b'"),
        ("parquet", {"a": None}, {"a": 1}, "column 'a'.*schema="),
        ("parquet", {"a": ["x"]}, {"a": "xyz"}, "column 'a'"),
        ("parquet", {"a": [1]}, {"a": np.array([1.5])}, "column 'a'"),
        ("parquet", {"a": [{"b": 1}]}, {"a": [{"b": 1, "c": 2}]}, "no field 'c'"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, kind, good, bad, problem):
    with pytest.raises(ad.FormatError, match=rf"Cannot write sample 2, .*{problem}"):
        write([good, good, bad, good], tmp_path / f"{{}}.{kind}", max_count=2)
    assert unrecorded(os.listdir(tmp_path)) == [f"0.{kind}"]


def test_the_bad_row_is_found_within_its_group(tmp_path):
    with pytest.raises(ad.FormatError, match="sample 37, "):
        write([{"a": "x" if n in (37, 60) else n} for n in range(99)], tmp_path / "a.parquet")


@pytest.mark.usefixtures("patient_close")
def test_a_failure_closes_the_pipeline(tmp_path):
    before = set(threading.enumerate())
    with pytest.raises(ad.FormatError) as caught:
        write(ad.stream(itertools.count), tmp_path / "a.tar")
    assert caught.traceback and set(threading.enumerate()) <= before


def test_the_same_samples_give_the_same_bytes(tmp_path):
    write(ad.Loader(ad.items(samples(3))), tmp_path / "a.tgz")
    write(samples(3), tmp_path / "b.gz", format="tar")
    assert (tmp_path / "a.tgz").read_bytes() == (tmp_path / "b.gz").read_bytes()
    with tarfile.open(tmp_path / "a.tgz") as archive:
        assert {member.mtime for member in archive} == {0}


def test_no_samples_make_no_shard(tmp_path):
    with pytest.warns(UserWarning, match="no samples"):
        assert write([], tmp_path / "{}.tar") == []
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("a.tar", {"max_count": 2}, "place for their number"),
        ("{}-{}.tar", {}, "number once"),
        ("{}/a.tar", {}, "number once"),
        ("{rank}{}.tar", {}, "rank apart"),
        ("{}.tar", {"resume": 1}, "True or False"),
        ("{0.real}.tar", {}, "number once"),
        ("a-%06d.tar", {}, "number once"),
        ("a/", {}, "must end in a name"),
        ("{}.csv", {}, "write makes"),
        ("{}.parquet.gz", {}, "write makes"),
        ("{}.tar", {"max_count": 0}, "at least 1"),
        ("{}.tar", {"max_bytes": "big"}, "must be a size"),
        ("{}.tar", {"overwrite": "no"}, "True or False"),
        ("{}.tar", {"schema": pa.schema([])}, "for Parquet"),
        ("{}.parquet", {"schema": {"a": int}}, "pyarrow.Schema"),
        ("{}.tar", {"pipeline": {"txt": "a"}}, "iterable of samples"),
        ("{}.tar", {"pipeline": ad.items([1]) | ad.repeat()}, "that ends"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_made(tmp_path, name, arguments, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        write(**{"pipeline": samples(1), "url": f"{tmp_path}/out/{name}", **arguments})
    assert not os.listdir(tmp_path)


def test_a_store_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"asyncdata\[gcs\]"):
        ad.write(ad.items([1]), "gs://bucket/part-{:05}.jsonl")

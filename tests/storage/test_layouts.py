"""Folders and globs give all of the data and nothing else, or say which files to name."""

import ast
import gzip
import io
import json
import re
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from storage_harness import names

import asyncdata as ad


def parquet(*numbers):
    sink = io.BytesIO()
    pq.write_table(pa.table({"n": numbers}), sink)
    return sink.getvalue()


def arrow(*numbers):
    sink, table = io.BytesIO(), pa.table({"n": numbers})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def tar(*numbers):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for number in numbers:
            info = tarfile.TarInfo(f"{number}.n")
            info.size = 1
            archive.addfile(info, io.BytesIO(str(number).encode()))
    return sink.getvalue()


def jsonl(*numbers):
    return "".join(json.dumps({"n": number}) + "\n" for number in numbers).encode()


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def numbers(urls, *format, **options):
    return [int(row["n"]) for row in ad.read(urls, *format, **options)]


@pytest.mark.quick_cases(2)
def test_a_glob_takes_in_a_folder_that_is_named_like_its_files(store):
    store.put("t/jan.parquet", parquet(3))
    store.put("t/feb.parquet/part-0.snappy.parquet", parquet(1))
    store.put("t/feb.parquet/z=1/part-1.snappy.parquet", parquet(2))
    for name in (
        "t/feb.parquet/_SUCCESS",
        "t/feb.parquet/.part-0.crc",
        "t/old/a.parquet",
        "t/v1.bak/part-0.parquet",
        "t/feb.parquet/notes.txt",
    ):
        store.put(name, b"not data")
    for pattern in ("t/*.parquet", "t/*", "t*/*.parquet", "t/[fj]*.parquet"):
        assert numbers(store.url(pattern), **store.options) == [1, 2, 3], pattern
    assert numbers(store.url("t/fe*.parquet"), **store.options) == [1, 2]


@pytest.mark.slow
def test_a_folder_among_many_files_is_found(s3):
    for number in range(1001):
        s3.put(f"t/a/{number}", b"x")
    s3.put("t/b.jsonl/part-0", jsonl(1))
    s3.put("t/c.jsonl", jsonl(2))
    assert numbers(s3.url("t/*.jsonl"), "jsonl", **s3.options) == [1, 2]


def test_two_stars_cross_folders_wherever_they_stand(tmp_path):
    every = ["a.jsonl", "ax/b.jsonl", "x/a.jsonl", "x/y/c.jsonl"]
    fill(tmp_path, dict.fromkeys([*every, "x/c.txt", ".git/d.jsonl"], b""))
    assert names(f"{tmp_path}/**.jsonl") == names(f"{tmp_path}/***.jsonl") == every
    assert names(f"{tmp_path}/a**.jsonl") == every[:2]
    assert names(f"{tmp_path}/x**/c.*") == ["x/c.txt", "x/y/c.jsonl"]
    assert names(f"{tmp_path}/**y**") == ["x/y/c.jsonl"]


@pytest.mark.parametrize("engine", ["obstore", "fsspec"])
@pytest.mark.quick_cases(1)
def test_an_empty_object_does_not_hide_the_folder_of_its_name(s3, engine):
    options = {**s3.options, "transfer": ad.Transfer(engine=engine)}
    for name in ("d", "d/sub", "d/t.jsonl", "d/u", "d/u/_SUCCESS", "e0", "e1", "e2", "e3", "e4"):
        s3.put(name, b"")
    for number, name in enumerate(["d/sub.jsonl", "d/sub/a.jsonl", "d/t.jsonl/part-0.jsonl", "e4/a.jsonl"]):
        s3.put(name, jsonl(number))
    assert numbers(s3.url("d"), **options) == [0, 1, 2]
    assert numbers(s3.url("d/*.jsonl"), **options) == [0, 2]
    assert names(s3.url("e{0..4}"), **options) == ["e0", "e1", "e2", "e3", "e4/a.jsonl"]


@pytest.mark.filterwarnings("ignore:.*newer than the state")
def test_a_state_that_counts_a_marker_as_a_file_loads(s3):
    s3.put("d/a", b"")
    s3.put("d/a/b.jsonl", jsonl(0, 1, 2))
    pipeline = ad.read(s3.url("d/"), "jsonl", **s3.options)
    with pytest.MonkeyPatch.context() as patch, ad.Loader(pipeline) as loader:
        patch.setattr("asyncdata.storage.search._folder_markers", lambda *given: [])
        next(iter(loader))
        state = loader.state_dict()
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(state)
        assert list(loader) == [{"n": 1}, {"n": 2}]


def test_one_of_several_extensions_is_enough(tmp_path):
    fill(
        tmp_path,
        dict.fromkeys(["train/a.png", "train/b.png.gz", "train/c_left.png", "x/a.en.txt", "x/a.1"], b""),
    )
    assert names(f"{tmp_path}/train/*.{{JPEG,png}}") == ["a.png", "c_left.png"]
    assert names(f"{tmp_path}/train/b*{{.png,.png.gz}}") == ["b.png.gz"]
    for pattern in (
        "train/*.{JPEG,gif}",
        "{train,val}/*.{JPEG,png}",
        "train/*_{left,right}.png",
        "*/*.{png,en}.txt",
        "*/*.{1..2}",
    ):
        with pytest.raises(ad.StorageError, match="No file matches"):
            names(f"{tmp_path}/{pattern}")
    with pytest.raises(ad.StorageError, match=r"No file matches .*JPEG"):
        names([f"{tmp_path}/train/*.png", f"{tmp_path}/train/*.JPEG"])


@pytest.mark.quick_cases(2)
def test_a_delta_table_is_refused_until_its_files_are_named(store):
    store.put("t/_delta_log/00000000000000000000.json", b"{}")
    store.put("t/day=1/old.parquet", parquet(0, 1))
    live = store.put("t/day=1/new.parquet", parquet(1))
    for pattern in ("t", "t/*/*.parquet", "t/day=1/", "**/*.parquet"):
        with pytest.raises(ad.FormatError, match=r"/t/ is a Delta table.*file_uris"):
            numbers(store.url(pattern), **store.options)
    assert numbers([live], **store.options) == [1]


@pytest.mark.parametrize(
    ("log", "kind"),
    [("metadata/00001-ab.metadata.json", "Iceberg"), ("data/.hoodie/hoodie.properties", "Hudi")],
)
def test_other_tables_with_a_log_are_refused(tmp_path, log, kind):
    fill(tmp_path, {"data/2020/01/a.parquet": parquet(0), "metadata/notes.txt": b""})
    assert numbers(tmp_path / "data") == [0]
    fill(tmp_path, {log: b"{}"})
    with pytest.raises(ad.FormatError, match=kind):
        numbers(tmp_path / "data")


SAVED = {"data-00000-of-00001.arrow": arrow(0, 1)}
TARS = {"00000.tar": tar(0), "00001.tar": tar(1)}


@pytest.mark.parametrize(
    ("files", "pattern", "format"),
    [
        ({**SAVED, "state.json": b"{}", "dataset_info.json": b"{}"}, "", None),
        ({**SAVED, "cache-6f1ab2c3d4e5f607.arrow": arrow(0, 1)}, "*.arrow", None),
        (
            {**TARS, "00000_stats.json": b"{}", "00000.parquet": parquet(0), "00001.parquet": parquet(1)},
            "",
            None,
        ),
        ({"0.json": jsonl(0), "1.json": jsonl(1), "dataset_info.json": b"{}"}, "*.json", None),
        ({**TARS, "10000.tar": tar(2), "00000_stats.json": b"{}"}, "0*", None),
        ({**TARS, "classes.txt": b"cat"}, "*", None),
        ({"part-0.parquet": parquet(0, 1), "columns.json": b"{}"}, "", None),
        ({"a.jsonl": jsonl(0), "b.jsonl": jsonl(1), "metadata.json": b"{}"}, "", None),
        ({"a.jsonl": jsonl(0, 1), "README.md": b"# Data"}, "", "jsonl"),
        ({"a.json": jsonl(0, 1), "dataset_info.json": b"{}"}, "*.json", "jsonl"),
    ],
)
def test_side_files_are_refused_with_a_pattern_for_the_data(tmp_path, files, pattern, format):
    fill(tmp_path, files)
    with pytest.raises(ad.FormatError, match="side files") as caught:
        numbers(f"{tmp_path}/{pattern}", format)
    assert numbers(ast.literal_eval(re.search(r"data's files: (.*)\.$", str(caught.value))[1]), format) == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    "name", ["{}-00000-of-00001.parquet", "{}/0000.parquet", "eval_set.{}.parquet", "en/{}1.parquet"]
)
def test_several_splits_are_refused_with_a_pattern_for_each(tmp_path, name):
    fill(tmp_path, {name.format("train"): parquet(0), name.format("test"): parquet(1), "README.md": b""})
    with pytest.raises(ad.FormatError, match="several splits") as caught:
        numbers(tmp_path)
    assert numbers(re.search(r"train: '(.*?)'", str(caught.value))[1]) == [0]
    assert numbers(f"{tmp_path}/" + name.format("{train,test}")) == [0, 1]
    assert len(names(tmp_path)) == 3


def test_a_split_of_the_hub_may_have_any_name(tmp_path):
    fill(tmp_path, {"extra-00000-of-00001.jsonl": jsonl(0), "more-00000-of-00001.jsonl": jsonl(1)})
    assert numbers(tmp_path) == [0, 1]
    fill(tmp_path, {"train-00000-of-00001.jsonl": jsonl(2)})
    with pytest.raises(ad.FormatError, match=r"several splits.*extra: "):
        numbers(tmp_path)


@pytest.mark.parametrize("pattern", ["", "a-*"])
def test_shards_of_two_uploads_are_refused(tmp_path, pattern):
    fill(tmp_path, {"a-0-of-3.jsonl": jsonl(0), "a-1-of-3.jsonl": jsonl(1)})
    assert numbers(f"{tmp_path}/{pattern}") == [0, 1]
    fill(tmp_path, {"a-0-of-1.jsonl": jsonl(2)})
    for source in ad.read, ad.Records:
        with pytest.raises(ad.FormatError, match=r"'a-0-of-1.jsonl' and 'a-0-of-3.jsonl'.*earlier upload"):
            list(source(f"{tmp_path}/{pattern}"))
    assert numbers([f"{tmp_path}/*-of-3.jsonl", f"{tmp_path}/*-of-1.jsonl"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("names", "are_stale"),
    [
        ("week_01_of_2023 week_01_of_2024", False),
        ("best-1-of-4 best-1-of-8", False),
        ("a-0-of-1.de a-0-of-2.en a-1-of-2.en", False),
        ("a-0-of-1-20240101 a-0-of-2-20240102 a-1-of-2-20240102", False),
        ("a-0-of-1-9rows a-0-of-2-4rows a-1-of-2-5rows", True),
        ("a-00001-of-00004 a-00001-of-00008", True),
        ("part1-of-2 part1-of-3 part2-of-2", True),
    ],
)
def test_only_totals_of_one_series_of_shards_must_agree(tmp_path, names, are_stale):
    fill(tmp_path, {f"{name}.jsonl": jsonl(n) for n, name in enumerate(names.split())})
    if are_stale:
        with pytest.raises(ad.FormatError, match="earlier upload"):
            numbers(tmp_path)
    else:
        assert numbers(tmp_path) == list(range(len(names.split())))


def test_a_file_beside_its_compressed_copy_is_refused(tmp_path):
    fill(tmp_path, {"a.jsonl": jsonl(0), "b.jsonl.gz": gzip.compress(jsonl(1))})
    assert numbers(tmp_path) == [0, 1]
    fill(tmp_path, {"b.jsonl": jsonl(1)})
    with pytest.raises(ad.FormatError, match="would come twice"):
        numbers(tmp_path)


@pytest.mark.parametrize(
    "stems",
    [
        ["car", "plane", "ship", "test", "train"],
        ["contest", "restrain", "trainer"],
        ["train_dev_0", "train_dev_1"],
        ["chat/train", "code-eval/train", "unit-test/train"],
        ["a", "index", "state"],
    ],
)
def test_ordinary_names_pass(tmp_path, stems):
    fill(tmp_path, {f"{stem}.json": jsonl(number) for number, stem in enumerate(stems)})
    assert numbers(tmp_path) == list(range(len(stems)))


def test_a_state_over_a_refused_folder_loads_once_the_same_files_are_named(tmp_path):
    fill(tmp_path, {"test-0.jsonl": jsonl(0, 1), "train-0.jsonl": jsonl(2, 3)})
    with pytest.MonkeyPatch.context() as patch, ad.Loader(ad.read(tmp_path)) as loader:
        patch.setattr("asyncdata.sources.layout_checks._splits", lambda shapes: {})
        next(iter(loader))
        state = loader.state_dict()
    with ad.Loader(ad.read([file.url for file in ad.files(tmp_path)])) as loader:
        loader.load_state_dict(state)
        assert [row["n"] for row in loader] == [1, 2, 3]

"""`dataset` on Hub repositories and `save_to_disk` folders. tests/slow compares it with `datasets`."""

import gzip
import io
import json
import pickle
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import servers
from resuming import check_every_save_point, on_ranks

import asyncdata as ad
from asyncdata.cli import main


def rows(*ids):
    return "".join(json.dumps({"n": n}) + "\n" for n in ids).encode()


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def arrow(*ids):
    table = pa.table({"n": ids, "other": ids})
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def card(*configs):
    return f"---\nlicense: mit\nconfigs: {json.dumps(configs)}\n---\n# Title\n".encode()


def state(*names, **more):
    return json.dumps({"_data_files": [{"filename": name} for name in names], **more}).encode()


def ids(samples):
    return [sample["n"] for sample in samples]


@pytest.fixture
def made(tmp_path):
    def make(files, name="set"):
        for path, data in files.items():
            (file := tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        return tmp_path / name

    return make


REPOSITORY = {
    "README.md": card(
        {
            "config_name": "en",
            "default": True,
            "data_files": [
                {"split": "train", "path": ["en/b-*", "en/**/a-?.jsonl", "en/b-0.jsonl"]},
                {"split": "held", "path": "en/held.jsonl"},
            ],
        },
        {"config_name": "de", "data_dir": "de"},
    ),
    "en/a-0.jsonl": rows(3, 4),
    "en/deep/a-1.jsonl": rows(5, 6, 7),
    "en/__pycache__/a-2.jsonl": rows(-1),
    "en/b-0.jsonl": rows(0, 1, 2),
    "en/held.jsonl": rows(8),
    "de/train.parquet": parquet(n=[10, 11, 12]),
    "de/dev.parquet": parquet(n=[13]),
}


@pytest.mark.quick_cases(1)
def test_a_card_tells_the_files_on_any_store(store):
    for name, data in REPOSITORY.items():
        store.put(name, data)
    for config, split, expected in [
        (None, "train", range(8)),
        ("en", "held", [8]),
        ("de", "validation", [13]),
    ]:
        options = {"config": config, "split": split, **store.options}
        assert ids(ad.dataset(store.url(), **options)) == list(expected)
        assert ids(ad.Records(store.url(), **options)) == list(expected)


def test_the_hub_is_asked_only_about_the_chosen_split(web_server):
    hub = servers.Hub(web_server)
    for name, data in REPOSITORY.items():
        hub.put(name, data)
    url = hub.url().rstrip("/") + "@main"
    assert ids(ad.dataset(url, split="train", **hub.options)) == list(range(8))
    listed = [each["path"] for each in hub.requests() if "/tree/" in each["path"]]
    assert "/_delta_log?" in listed.pop(0)  # One look tells that it is no Delta table.
    assert 0 < len(listed) <= 2
    assert all("/tree/main/en" in path for path in listed)


def test_the_hubs_own_copy_has_a_folder_for_each_config_and_split(web_server):
    hub = servers.Hub(web_server)
    for n, name in enumerate(["a/train", "b/train", "b/extra"]):
        hub.put(f"{name}/0000.parquet", parquet(n=[n]))
    url = hub.url().rstrip("/") + "@refs/convert/parquet"
    assert ids(ad.dataset(url, config="b", split="train", **hub.options)) == [1]
    with pytest.raises(ad.FormatError, match="several configs"):
        list(ad.dataset(url, split="train", **hub.options))


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["data/odd_one-00000-of-00001.jsonl", "data/test-00000-of-00001-ab.jsonl"], ["odd_one", "test"]),
        (["x/training_2/test.jsonl", "my val/a.jsonl"], ["train", "validation"]),
        (["a1train.jsonl", "x/eval_b.jsonl"], ["train", "test"]),
        (["contest.jsonl"], ["train"]),
    ],
)
def test_names_tell_the_splits(made, names, splits):
    others = {"README.md": b"---\nlicense: mit\n---\n", "test.py": b"", "dataset_infos.json": b"{}"}
    folder = made({name: rows(n) for n, name in enumerate(names)} | others, "a [b] {c,d}*")
    assert [ids(ad.dataset(folder, split=split)) for split in splits] == [[n] for n in range(len(names))]


def test_only_side_files_are_left_out(made):
    folder = made({"a.jsonl": rows(0), "b.json.gz": gzip.compress(rows(1)), "LICENSE.txt": b""})
    with pytest.warns(match="leaves out 'LICENSE.txt'"):
        assert ids(ad.dataset(folder)) == [0, 1]
    assert ids(ad.dataset(made({"train.jsonl": rows(0), "stats.json": b"{}"}, "other"))) == [0]


@pytest.mark.parametrize(
    ("names", "glob", "message"),
    [
        ("a.jsonl b.jsonl d.csv", None, "'d.csv' among its json"),
        ("train.jsonl more.jsonl", None, "'more.jsonl' in no split"),
        ("train.jsonl more.csv", None, "'more.csv' in no split"),
        ("eval-train.jsonl", None, "in several splits"),
        ("a-0-of-3.jsonl a-2-of-3.jsonl", None, "2 of 3 shards, and none like 'a-1-of-3"),
        ("x/a-0-of-2.jsonl x/a-1-of-2.jsonl y/a-0-of-2.jsonl", None, "'y/a-1-of-2"),
        ("data/train-00001-of-00002-ab.jsonl", "data/train-*", "train-00000-of-00002"),
        ("a-0-of-1.jsonl a-0-of-2.jsonl a-1-of-2.jsonl", None, "earlier upload"),
        ("a-0-of-1.jsonl a-0-of-2.jsonl a-1-of-2.jsonl", "a-*", "earlier upload"),
        ("a_0_of_1.jsonl a_0_of_2.jsonl a_1_of_2.jsonl", "a_*", "earlier upload"),
        ("a-0-of-1-0123456789abcdef.jsonl a-0-of-1-fedcba9876543210.jsonl", "a-*", "earlier upload"),
        ("a-0-of-1-0123456789abcdef.jsonl a-0-of-1.jsonl", None, "earlier upload"),
        ("a-0-of-1.jsonl a-0-of-1.jsonl.gz", "a-*", "earlier upload"),
        ("a-0-of-2.jsonl a-2-of-2.jsonl", None, "none like 'a-1-of-2"),
        ("a-0-of-9.jsonl", "a-[05]-*", "none like 'a-5-of-9"),
        ("x/a-0-of-2.jsonl y/a-0-of-2.jsonl z/a-1-of-2.jsonl", None, "none like '[xy]/a-1-of-2"),
        ("a-0-of-2.de.jsonl a-0-of-2.en.jsonl a-1-of-2.de.jsonl", None, "none like 'a-1-of-2.en"),
        ("a-0-of-1.de.jsonl a-0-of-1.en.jsonl", "a-*", None),
        ("a-0-of-1-20240101.jsonl a-0-of-1-20240102.jsonl", "a-*", None),
        ("a-0-of-2-100rows.jsonl a-1-of-2-7rows.jsonl", "a-*", None),
        ("a-0-of-2.jsonl a-1-of-2.jsonl a-0-of-1.jsonl", "a-*-of-2.*", None),
        ("a-0-of-1.jsonl a-0-of-2.jsonl", ["a-*-of-1.*", "a-0-of-2.*"], None),
        ("a-0-of-1.jsonl a-1-of-1.jsonl", None, None),
        ("a-1-of-2.jsonl a-2-of-2.jsonl", None, None),
        ("x/a-0-of-2.jsonl y/a-1-of-2.jsonl", None, None),
        ("a-0-of-9.jsonl a-1-of-9.jsonl", "a-[01]-*", None),
    ],
)
def test_no_file_is_lost_or_repeated(made, names, glob, message):
    files = {name: rows(n) for n, name in enumerate(names.split())}
    folder = made(files | ({"README.md": card({"config_name": "x", "data_files": glob})} if glob else {}))
    if message is None:
        assert ids(ad.dataset(folder)) == [0, 1]
    else:
        with pytest.raises(ad.FormatError, match=message):
            list(ad.dataset(folder, split="train"))


def test_features_leave_values_as_they_are(made):
    features = [{"name": "n", "dtype": {"class_label": {"names": {"0": "neg", "1": "pos"}}}}]
    info = {"features": features, "splits": [{"name": "train", "num_examples": 1}]}
    text = with_config(features=features)["README.md"].decode()
    text = text.replace("license: mit", f"dataset_info: {json.dumps(info)}")
    assert list(ad.dataset(made({"README.md": text.encode(), "a.csv": b"n\npos\n"}))) == [{"n": "pos"}]


def test_zipped_rows_and_partitions_are_read_as_rows(made):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", rows(1, 2))
    assert ids(ad.dataset(made({"a.jsonl.zip": file.getvalue()}))) == [1, 2]
    assert list(ad.dataset(made({"l=en/a.parquet": parquet(n=[1])}, "other"))) == [{"n": 1, "l": "en"}]


@pytest.mark.parametrize(
    ("name", "data", "options", "expected"),
    [
        ("a.csv", b"a,b;c\n1,2;x\n", {"sep": ";", "encoding": "UTF-8"}, [{"a,b": "1,2", "c": "x"}]),
        ("a.tsv", b'p\t"q\n', {"column_names": ["a", "b"], "quoting": 3}, [{"a": "p", "b": '"q'}]),
        (
            "a.csv",
            b"t\nx,y\np,q\n",
            {"names": ["a", "b"], "header": 0, "skiprows": 1},
            [{"a": "p", "b": "q"}],
        ),
        ("a.csv", b"p,q\n", {"header": None}, [("p", "q")]),
        ("a.json", b'{"v": 1, "d": [{"n": 1}, {"n": 2}]}', {"field": "d"}, [{"n": 1}, {"n": 2}]),
        ("a.json", b'{"d": {"n": [1, 2]}}', {"field": "d"}, [{"n": 1}, {"n": 2}]),
        ("a.txt", b"a\r\n\nb", {"sample_by": "line"}, [{"text": "a"}, {"text": ""}, {"text": "b"}]),
        ("a.parquet", parquet(n=[1], m=[2]), {"columns": ["m"], "description": "x"}, [{"m": 2}]),
    ],
    ids=range(8),
)
def test_reader_options_are_honoured(made, name, data, options, expected):
    folder = made({name: data, "README.md": card({"config_name": "x", "data_files": name, **options})})
    assert list(ad.dataset(folder)) == list(ad.Records(folder)) == expected


def test_the_users_format_keeps_the_cards_options(made):
    config = {"config_name": "x", "data_files": "*.parquet", "filters": [["n", ">", 1]]}
    folder = made({"a.parquet": parquet(n=[1, 2, 3], m=[0, 0, 0]), "README.md": card(config)})
    [batch] = ad.dataset(folder, format=ad.Parquet(columns=["n"], batch_rows=9))
    assert {name: list(values) for name, values in batch.items()} == {"n": [2, 3]}


def with_config(**more):
    return {"README.md": card({"config_name": "x", "data_files": "a.csv", **more}), "a.csv": b"n\n1\n"}


BOMB = "---\na0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFUSED = {
    "several splits. Pass split= with one of 'train', 'held'": REPOSITORY,
    "several configs. Pass config= with one of 'a', 'b'": {
        "README.md": card(*({"config_name": n} for n in "ab"))
    },
    "several default": {"README.md": card({"config_name": "default"}, {"config_name": "b", "default": True})},
    "two configs named": {"README.md": card({"config_name": "a"}, {"config_name": "a"})},
    "each with a config_name": {"README.md": card({"data_files": "a"})},
    "nrows=1": with_config(nrows=1),
    "sep='::'": with_config(sep="::"),
    "encoding='latin-1'": with_config(encoding="latin-1"),
    "'../other/.*not a path inside": with_config(data_files="../other/*.csv"),
    "'/other/a.csv.*not a path inside": with_config(data_files="/other/a.csv", data_dir="x"),
    "must be a glob": with_config(data_files=[{"split": "a"}]),
    "no file that matches": with_config(data_files="b*"),
    "no such file": with_config(data_files=["a.csv", "b.csv"]),
    "1,000,000 values": {"README.md": f"{BOMB}configs: *a40\n---\n".encode()},
    "100 levels": {"README.md": b"---\nconfigs: " + b"[" * 200 + b"]" * 200 + b"\n---\n"},
    "not valid": {"README.md": b"---\nconfigs: !!python/name:os.getcwd\n---\n"},
    "no line of `---`": {"README.md": b"---\nconfigs: []\n"},
    "script 'set.py'": {"set.py": b"", "a.jsonl": rows(1)},
    r"\.zip files.*format=": {"a.zip": b""},
    "no files of a known format": {"a.dat": b""},
    "side files": {"a-1.jsonl": rows(1), "a-2.jsonl": rows(2), "stats.json": b"{}"},
    "Hudi": {"a.parquet": parquet(n=[1]), ".hoodie/hoodie.properties": b"x"},
    "save may be unfinished": {"dataset_dict.json": b'{"splits": ["a"]}', "a/data.arrow": arrow(1)},
    "a file twice": {"state.json": state("a.arrow", "./a.arrow"), "a.arrow": arrow(1)},
    "'../a.arrow.*not a path inside": {"state.json": state("../a.arrow")},
}


@pytest.mark.quick_cases(12)
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused(made, message):
    pipeline = ad.dataset(made(REFUSED[message]))
    with pytest.raises((ad.FormatError, ad.StorageError), match=message):
        list(pipeline)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", ["no", "2020", "1.10"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_is_read_as_people_save_it(made, name, encoding):
    text = f"\r\n--- \r\nconfigs:\r\n- config_name: {name}\r\n  data_files: b.jsonl\r\n---"
    folder = made({"README.md": text.encode(encoding), "a.jsonl": rows(0), "b.jsonl": rows(1)})
    assert ids(ad.dataset(folder, config=name)) == [1]


def test_files_and_pipelines_are_told_where_to_go(made):
    folder = made({"a.jsonl": rows(0)})
    for url in folder / "a.jsonl", folder / "*.jsonl":
        with pytest.raises(ad.FormatError, match="use read"):
            list(ad.dataset(url))
    with pytest.raises(ad.StorageError, match="has no files"):
        list(ad.dataset(folder / "absent"))
    with pytest.raises(TypeError, match=r"Write Records\(url, config="):
        ad.Records(ad.dataset(folder))


SAVED = {
    "dataset_dict.json": b'{"splits": ["train", "test"]}',
    "train/state.json": state("data-00001-of-00002.arrow", "data-00000-of-00002.arrow"),
    "train/data-00000-of-00002.arrow": arrow(2, 3),
    "train/data-00001-of-00002.arrow": arrow(0, 1),
    "train/cache-12ab.arrow": arrow(9),
    "train/dataset_info.json": b"{}",
    "test/state.json": state("data-00000-of-00001.arrow", _format_columns=["n"]),
    "test/data-00000-of-00001.arrow": arrow(4),
}


@pytest.mark.quick_cases(1)
def test_a_saved_folder_gives_the_files_of_its_state(store_or_site):
    for name, data in SAVED.items():
        store_or_site.put(name, data)
    url, options = store_or_site.url, store_or_site.options
    assert ids(ad.dataset(url(), split="train", **options)) == [0, 1, 2, 3]
    assert list(ad.dataset(url("test"), **options)) == [{"n": 4}]


def test_records_finds_a_manifest_by_itself_and_pickles(made):
    records = ad.Records(made(SAVED) / "train")
    assert ids(records) == ids(pickle.loads(pickle.dumps(records))) == [0, 1, 2, 3]
    with pytest.raises(ad.FormatError, match="Pass split="):
        len(ad.Records(made(REPOSITORY, "other")))


@pytest.mark.parametrize(
    ("files", "part"),
    [
        (SAVED, "train"),
        (SAVED, ""),
        (REPOSITORY, ""),
        ({"index.json": b"{}", "shard.00000.mds.zstd": b""}, ""),
        ({"cat/a.jpg": b"x", "dog/b.jpg": b"x"}, ""),
        ({"a.parquet": b"x", "_delta_log/00.json": b"x"}, ""),
    ],
)
def test_reads_refusals_name_dataset(made, files, part):
    with pytest.raises(ad.FormatError, match=r"dataset[(.](?!json)"):
        list(ad.read(made(files) / part))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "block_size": 9}, {"shuffle_files": True}])
def test_it_resumes_and_splits_like_read(made, options):
    pipeline = ad.dataset(made(REPOSITORY), split="train", **options)
    assert sorted(ids(check_every_save_point(pipeline, lanes=2))) == list(range(8))
    first, second = on_ranks(pipeline, 2)[0]
    assert sorted(ids(first + second)) == list(range(8))
    assert sorted(ids((pipeline | ad.repeat(3)).peek(99))) == sorted([*range(8)] * 3)


@pytest.mark.slow
def test_workers_get_each_files_format_from_a_long_listing(made):
    folder = made({f"{n:04}.txt": b"%d\n" % n for n in range(4200)})
    with ad.Loader(ad.dataset(folder, shuffle=True), workers=2, lanes=2) as loader:
        assert sorted(int(row["text"]) for row in loader) == list(range(4200))


def test_a_state_minds_only_what_the_card_says_of_its_split(made):
    folder = made(with_config(sep=",") | {"a.csv": b"n;m\n1;2\n3;4\n"})
    with ad.Loader(ad.dataset(folder)) as loader:
        next(iter(loader))
        saved = loader.state_dict()

    def resumed(**options):
        (folder / "README.md").write_bytes(with_config(**options)["README.md"])
        with ad.Loader(ad.dataset(folder)) as loader:
            loader.load_state_dict(saved)
            return list(loader)

    assert resumed(sep=",", description="New words") == [{"n;m": "3;4"}]
    with pytest.raises(ad.StateError, match="manifest has changed"):
        resumed(sep=";")


def test_origins_stats_and_the_command(made, capsys):
    folder = made(REPOSITORY)
    with ad.Loader(ad.dataset(folder, split="held"), origins=True) as loader:
        next(iter(loader))
        assert f"{folder}/en/held.jsonl" in str(loader.origins)
        assert "dataset" in str(loader.stats())
    assert main(["peek", str(folder), "--split", "held", "--json"]) == 0
    assert main(["index", str(folder), "--config", "de", "--split", "train"]) == 0
    assert capsys.readouterr().out == '{"n": 8}\n3 records in 1 files\n'

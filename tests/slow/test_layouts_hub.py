"""`dataset` gives what `datasets` does, for folders that `datasets` has written."""

import importlib
import os

import numpy as np
import PIL.Image
import pytest

import asyncdata as ad

os.environ["HF_HUB_OFFLINE"] = "1"
datasets = importlib.import_module("datasets")  # It reads that variable when it is imported.


def table(first, count=5):
    numbers = range(first, first + count)
    return datasets.Dataset.from_dict(
        {"id": [f"n{n}" for n in numbers], "text": [f'a "{n}", b' for n in numbers]}
    )


def write(folder, names, **options):
    for n, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".txt":
            path.write_text(f"one {n}\n\n two\r\nthree")
        else:
            kind = {".jsonl": "json", ".tsv": "csv"}.get(path.suffix, path.suffix[1:])
            getattr(table(10 * n), f"to_{kind}")(path, **options)


def compare(folder, config=None):
    theirs = datasets.load_dataset(str(folder), config, cache_dir=str(folder.parent / "cache"))
    for split, rows in theirs.items():
        assert list(ad.dataset(folder, config=config, split=split)) == rows.to_list()
        assert list(ad.Records(folder, config=config, split=split)) == rows.to_list()
    with pytest.raises(ad.FormatError) as caught:
        list(ad.dataset(folder, config=config, split="absent"))
    assert f"It has {', '.join(repr(str(split)) for split in theirs)}." in str(caught.value)


@pytest.mark.filterwarnings("ignore:asyncdata")
@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet data/x_y-00000-of-00001.parquet",
        "a/train/test.jsonl a/train/b/c.jsonl dev-set/a.jsonl eval2/a.jsonl",
        "x_train.csv 2test.csv sub/valid-1.csv",
        "Train.jsonl Test.jsonl __skip/a.jsonl .hidden/a.jsonl _a/b.jsonl",
        "a.txt b.txt",
    ],
)
def test_by_names(tmp_path, names):
    write(tmp_path / "set", names.split())
    compare(tmp_path / "set")


CARD = """---
configs:
- config_name: one
  data_files: "a/*.jsonl"
- config_name: list
  default: true
  data_files: ["b/1.jsonl", "a/**"]
- config_name: splits
  data_dir: a
  data_files:
  - {split: train, path: ["**/[!1].jsonl"]}
  - {split: odd, path: ./1.jsonl}
- config_name: folder
  data_dir: c
---
"""


@pytest.mark.parametrize("config", [None, "one", "splits", "folder"])
def test_by_a_card(tmp_path, config):
    names = "a/0.jsonl a/1.jsonl a/x/2.jsonl b/1.jsonl c/train.jsonl c/test.jsonl"
    write(folder := tmp_path / "set", names.split())
    (folder / "README.md").write_text(CARD)
    compare(folder, config)


@pytest.mark.parametrize(
    ("name", "written", "options"),
    [
        ("a.csv", {"sep": ";"}, "sep: ';'"),
        ("a.tsv", {"sep": "\t", "header": False}, "column_names: [a, b]"),
        ("a.csv", {}, "names: [a, b], header: 0"),
        ("a.csv", {"quotechar": "'"}, 'quotechar: "\'", skiprows: 1'),
        ("a.json", {"orient": "table", "lines": False, "index": False}, "field: data"),
        ("a.parquet", {}, "columns: [text]"),
    ],
)
def test_reader_options(tmp_path, name, written, options):
    write(folder := tmp_path / "set", [name], **written)
    config = f"{{config_name: x, data_files: {name}, {options}}}"
    (folder / "README.md").write_text(f"---\nconfigs: [{config}]\n---\n")
    compare(folder)


def test_save_to_disk(tmp_path):
    whole = datasets.DatasetDict(
        train=table(0, 30).shuffle(seed=1), held=table(50).with_format(columns=["id"])
    )
    whole.save_to_disk(tmp_path, num_shards={"train": 12})
    loaded = datasets.load_from_disk(tmp_path)
    loaded["train"].map(lambda row: {"id": "mapped"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    for split in "train", "held":
        assert list(ad.dataset(tmp_path, split=split)) == list(loaded[split])
        assert list(ad.dataset(tmp_path / split)) == list(ad.Records(tmp_path / split)) == list(loaded[split])
    table(0).select([]).save_to_disk(empty := tmp_path / "empty")
    assert list(ad.dataset(empty)) == list(ad.dataset(empty, shuffle=True)) == []


def test_pictures_in_cells(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (3, 4, 5, 3), np.uint8)
    rows = datasets.Dataset.from_dict({"photo": [PIL.Image.fromarray(each) for each in pixels]})
    rows.to_parquet(tmp_path / "hub/train.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for name in "hub", "saved":
        found = [row["photo"] for row in ad.dataset(tmp_path / name) | ad.decode()]
        assert np.array_equal(found, pixels)

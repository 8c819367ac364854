"""Folders of media give the samples that `datasets` gives."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncdata as ad

ROWS = [{"file_name": "b.EXT", "n": 1, "text": "one"}, {"file_name": "./x/a.EXT", "n": 2, "text": None}]
PAIRS = [{"left_file_name": "b.EXT", "file_names": ["x/a.EXT", "b.EXT"]}]
CSV = 'file_name,n,x,ok,text\nb.EXT,1,0.5,True,"a, b"\nx/a.EXT,2,3,False,c\nb.EXT,3,1e3,True,d\n'
FOLDERS = {
    "classes": ("b/1.EXT a/1.EXT B/1.EXT a/2.EXT 10/1.EXT 9/1.EXT a/.3.EXT a/notes.txt __MACOSX/c/1.EXT", {}),
    "splits": ("train/b/1.EXT train/c/1.EXT val/a/1.EXT val/c/1.EXT test/c/1.EXT", {}),
    "split words": ("data/seg_train/a/1.EXT data/train2/b/1.EXT data/seg_test/b/1.EXT", {}),
    "one class": ("a/1.EXT a/2.EXT", {}),
    "depths": ("a/1.EXT b/c/1.EXT", {}),
    "named files": ("a/train_1.EXT b/train_2.EXT b/test_1.EXT", {}),
    "csv": ("b.EXT x/a.EXT logo.EXT", {"metadata.csv": CSV}),
    "jsonl": (
        "train/b.EXT train/x/a.EXT test/b.EXT",
        {"train/metadata.jsonl": ROWS, "test/metadata.jsonl": ROWS[:1]},
    ),
    "parquet": ("b.EXT x/a.EXT", {"metadata.parquet": ROWS}),
    "subfolders": ("p/b.EXT q/b.EXT", {"p/metadata.jsonl": ROWS[:1], "q/metadata.jsonl": ROWS[:1]}),
    "lists": ("b.EXT x/a.EXT", {"metadata.jsonl": PAIRS}),
}


def contents(value):
    if isinstance(value, dict) and "path" in value:
        if value["bytes"] is None:
            with open(value["path"], "rb") as file:
                return file.read()
        return value["bytes"]
    if isinstance(value, dict):
        return {name: contents(value[name]) for name in sorted(value)}
    return list(map(contents, value)) if isinstance(value, list) else value


@pytest.mark.filterwarnings("ignore:asyncdata")
@pytest.mark.parametrize(("builder", "extension"), [("imagefolder", "JPG"), ("audiofolder", "wav")])
@pytest.mark.parametrize("case", FOLDERS)
def test_the_samples_are_those_of_datasets(tmp_path, monkeypatch, case, builder, extension):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    # Its own way of keeping a sound's path needs a decoder.
    monkeypatch.setattr(datasets.Audio, "encode_example", lambda self, path: {"bytes": None, "path": path})
    (names, metadata), root = FOLDERS[case], tmp_path / "set"
    for name in names.replace("EXT", extension).split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    for name, rows in json.loads(json.dumps(metadata).replace("EXT", extension)).items():
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), root / name)
        else:
            (root / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    splits = datasets.load_dataset(builder, data_dir=str(root), cache_dir=str(tmp_path / "cache"))
    for split, theirs in splits.items():
        expected = sorted(map(repr, contents(theirs.data.to_pylist())))
        records = ad.Records(root, split=str(split))
        assert sorted(map(repr, contents(list(ad.dataset(root, split=str(split)))))) == expected
        assert sorted(map(repr, contents(list(records)))) == expected
        assert records.classes == getattr(theirs.features.get("label"), "names", [])

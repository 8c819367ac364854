"""Folders of pictures, sounds and videos."""

import asyncio
import io
import json
import pickle
import re
import warnings
from functools import partial

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncdata as ad
from asyncdata.storage import Storage
from asyncdata.testing import check_resume

pytestmark = pytest.mark.filterwarnings("error:asyncdata")


@pytest.fixture
def folder(tmp_path):
    """Makes files that hold their own names, unless contents are given."""

    def make(names="", contents=None):
        for name, data in ({name: name for name in names.split()} | (contents or {})).items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / "data"

    return make


def plain(value):
    if isinstance(value, dict) and "bytes" in value:
        assert value["bytes"].decode() == value["path"]
        return value["path"]
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def labels(url, split=None):
    return {plain(sample["image"]): sample.get("label") for sample in ad.dataset(url, split=split)}


def png(shade):
    PIL.Image.new("RGB", (9, 7), (shade,) * 3).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.quick_cases(1)
def test_one_line_gives_batches_of_images_and_labels(store):
    for number in range(12):
        store.put(f"pets/train/{'abc'[number % 3]}/{number}.PNG", png(number % 3))
    store.put("pets/val/c/0.png", png(2))
    source = ad.dataset(store.url("pets"), split="train", shuffle=True, **store.options)
    [batch] = source | ad.decode(image=ad.Image(4, crop="random")) | ad.batch(12) | ad.collate()
    assert list(batch) == ["image", "label"] and len(batch["image"]) == 12
    assert (
        batch["image"].reshape(12, -1)[:, 0].tolist()
        == batch["label"].tolist()
        != [0] * 4 + [1] * 4 + [2] * 4
    )
    [sample] = ad.dataset(store.url("pets"), split="validation", **store.options) | ad.decode()
    assert sample["image"].max() == sample["label"] == 2


def test_splits_share_their_numbers_and_strays_are_no_samples(folder):
    url = folder(
        "train/b/1.JPG train/c/1.jpg train/c/Thumbs.db train/c/.2.jpg train/c/notes.txt val/a/1.png "
        "val/c/1.png test/1.jpg __MACOSX/train/0/1.jpg "
        "train/__MACOSX/1.jpg train/.ipynb_checkpoints/1.jpg assets/0/1.png"
    )
    assert labels(url, "train") == {"train/b/1.JPG": 1, "train/c/1.jpg": 2}
    assert labels(url, "val") == labels(url, "validation") == {"val/a/1.png": 0, "val/c/1.png": 2}
    assert labels(url, "test") == {"test/1.jpg": None}
    assert ad.Records(url, split="train").classes == ["a", "b", "c"]
    with pytest.raises(ad.FormatError, match="'test', 'train', 'validation'"):
        labels(url)


@pytest.mark.parametrize(
    "names", ["car train", "bus car dev test train zebra zoo", "bullet_train freight_train"]
)
def test_a_class_may_have_the_name_of_a_split(folder, names):
    expected = {f"{name}/1.jpg": label for label, name in enumerate(names.split())}
    url = folder(" ".join(expected))
    assert labels(url) == labels(url, "all") == expected
    with pytest.raises(ad.FormatError, match="may be a class or a split"):
        labels(url, "train")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "train/car/1.jpg train/test/1.jpg test/train/1.jpg test/car/1.jpg",
            {"test/car/1.jpg": 0, "test/train/1.jpg": 2},
        ),
        ("x/seg_train/a/1.jpg x/Test2/b/1.jpg", {"x/Test2/b/1.jpg": 1}),
        ("train/1.jpg test/1.jpg", {"test/1.jpg": None}),
        ("train/a/1.jpg test/a/1.jpg", {"test/a/1.jpg": None}),
        ("a/train_1.jpg b/test_1.jpg", {"b/test_1.jpg": 1}),
    ],
)
def test_where_splits_are_found(folder, names, expected):
    assert labels(folder(names), "test") == expected


@pytest.mark.parametrize(
    ("names", "below", "split", "message", "expected"),
    [
        ("a/1.jpg b/c/1.jpg", "", None, "several depths", [None, None]),
        ("train/a/1.jpg train/b/1.jpg val/images/1.jpg", "", "val", "no class 'images'", [None]),
    ],
)
def test_doubts_are_told(folder, names, below, split, message, expected):
    with pytest.warns(UserWarning, match=message):
        assert [sample.get("label") for sample in ad.dataset(folder(names) / below, split=split)] == expected


@pytest.mark.parametrize(
    ("names", "stray"),
    [
        ("train/a/1.jpg train/b/1.jpg", "2.jpg"),
        ("train/a/1.jpg train/b/1.jpg README.md", "2.jpg"),
        ("train/a/1.jpg train/b/1.jpg", "cat.jpg"),
        ("x/train/a/1.jpg x/train/b/1.jpg README.md", "more/cat.jpg"),
    ],
)
def test_files_outside_the_splits_are_refused(folder, names, stray):
    url = folder(f"{names} {stray}")
    for source in ad.dataset, ad.Records:
        with pytest.raises(ad.FormatError, match=f"'{stray}'.* in no split") as caught:
            list(source(url, split="train"))
    own = re.search(r"name '(.*?)'", str(caught.value))[1]
    assert [sample["label"] for sample in ad.dataset(own, split="all")] == [0, 1]
    with pytest.warns(match="no labels"):
        assert stray in labels(url, "all")


def test_a_figure_above_the_classes_is_no_sample(folder):
    assert labels(folder("a/1.jpg b/1.jpg logo.png")) == {"a/1.jpg": 0, "b/1.jpg": 1}


@pytest.mark.parametrize(
    "names",
    [
        "cat.jpg dog.jpg more/fish.jpg",
        "cat.jpg figures/a.png assets/b.png",
        "scan1.jpg scan2.jpg a/1.jpg a/2.jpg b/1.jpg",
    ],
)
def test_samples_beside_the_readme_are_no_figures(folder, names):
    with pytest.warns(match="no labels"):
        assert set(labels(folder(f"{names} README.md"))) == set(names.split())


@pytest.mark.parametrize(
    ("names", "contents", "stray"),
    [
        ("train/1.jpg test_1.jpg test_2.jpg README.md", {}, "test_1.jpg"),
        ("train/1.jpg 2.jpg", {"README.md": "The best are train/1.jpg and 2.jpg of all."}, "2.jpg"),
        ("doc_a.jpg doc_b.jpg", {"metadata.csv": "file_name\ndoc_a.jpg\n"}, "doc_b.jpg"),
        ("1.wav 2.wav 3.mp4", {"metadata.csv": "file_name\n1.wav\n2.wav\n"}, "3.mp4"),
        ("train/1.wav train/2.wav 3.mp4", {"train/metadata.csv": "file_name\n1.wav\n2.wav\n"}, "3.mp4"),
        ("a/1.mp4 a/1.jpg b/1.mp4 b/1.jpg b/cover.jpg", {}, "a/1.mp4"),
    ],
)
def test_no_sample_passes_for_a_figure_or_a_still(folder, names, contents, stray):
    with pytest.raises(ad.FormatError, match=f"has '{stray}'"):
        list(ad.dataset(folder(names, contents)))


def test_the_rows_tell_their_kind_of_media(folder):
    url = folder("1.wav 1.jpg logo.png", {"metadata.csv": "file_name\n1.wav\n"})
    for named in url, url / "metadata.csv":
        assert plain(list(ad.dataset(named))) == [{"audio": "1.wav"}]


def test_a_row_outside_the_splits_is_refused(folder):
    url = folder("train/1.jpg logo.png", {"metadata.csv": "file_name\ntrain/1.jpg\nlogo.png\n"})
    with pytest.raises(ad.FormatError, match=r"'logo\.png'.* in no split"):
        labels(url, "train")
    assert list(labels(url, "all")) == ["train/1.jpg", "logo.png"]


def test_a_second_kind_of_media_among_the_samples_is_refused(folder):
    url = folder("a/1.wav a/cover.jpg b/1.wav b/2.wav b/2.mp4")
    assert [sample["label"] for sample in ad.dataset(url)] == [0, 1, 1]
    with pytest.raises(ad.FormatError, match=r"'b/3\.mp4'.* among its audio"):
        list(ad.dataset(folder("b/3.mp4")))
    (url / "c").mkdir()
    (url / "b/3.mp4").rename(url / "c/1.mp4")
    card = "---\nconfigs:\n- {config_name: default, data_files: '*/*.wav'}\n---\n"
    for readme in "", card.replace(".wav", ""):
        with pytest.raises(ad.FormatError, match=r"'c/1\.mp4'.* among its audio"):
            list(ad.dataset(folder("", {"README.md": readme})))
    assert [sample["label"] for sample in ad.dataset(folder("", {"README.md": card}))] == [0, 1, 1]


@pytest.mark.parametrize(
    ("names", "contents"),
    [
        ("train/1.jpg test/1.jpg README.md results.png", {}),
        ("x/train/1.jpg x/test/1.jpg assets/results.png", {}),
        ("train/1.jpg test/1.jpg 2.jpg", {"README.md": "![A cat](./2.jpg)"}),
        ("1.jpg README.md Logo.png", {"metadata.csv": "file_name\n1.jpg\n"}),
        ("x/1.jpg README.md results.png", {"x/metadata.csv": "file_name\n1.jpg\n"}),
        (
            "1.jpg",
            {
                "metadata.csv": "file_name\n1.jpg\n",
                "my results.png": "",
                "README.md": '<img src="https://hub.test/datasets/a/b/resolve/main/my%20results.png?raw=1">',
            },
        ),
        ("1.jpg m/1.jpg", {"metadata.csv": "file_name,mask\n1.jpg,m/1.jpg\n"}),
        ("1.jpg m/1.jpg", {"metadata.jsonl": jsonl({"file_name": "1.jpg", "m": [{"file_name": "m/1.jpg"}]})}),
        ("train/1.jpg train/m/1.jpg", {"train/metadata.csv": "file_name,mask\n1.jpg,train/m/1.jpg\n"}),
        (
            "x/train/1.jpg x/test/1.jpg m/1.jpg m/2.jpg",
            {"metadata.csv": "file_name,mask_file_name\nx/train/1.jpg,m/1.jpg\nx/test/1.jpg,m/2.jpg\n"},
        ),
    ],
)
def test_figures_and_masks_are_no_lost_samples(folder, names, contents):
    assert list(labels(folder(names, contents), "train")) == names.split()[:1]


@pytest.mark.parametrize("stray", ["2.jpg", "bird.jpg", "more/bird.jpg", "logo_2.jpg"])
@pytest.mark.parametrize("card", ["", "---\nconfigs:\n- {config_name: default, data_files: '**'}\n---\n"])
def test_a_file_without_a_row_is_refused_until_the_metadata_is_named(folder, stray, card):
    files = {"metadata.csv": "file_name\n1.jpg\nlogo_1.jpg\n", "README.md": card + "![](12.jpg)"}
    url = folder(f"1.jpg logo_1.jpg {stray}", files)
    for source in ad.dataset, ad.Records, partial(ad.dataset, on_error=ad.Skip()):
        with pytest.raises(ad.FormatError, match=f"'{stray}'.* without a row") as caught:
            list(source(url))
        named, split = re.search(r"name '(.*?)' with split='(.*?)'", str(caught.value)).groups()
        assert plain(list(source(named, split=split))) == [{"image": "1.jpg"}, {"image": "logo_1.jpg"}]


def test_the_way_out_suits_a_split_with_metadata_of_its_own(folder):
    url = folder("train/1.jpg test/1.jpg test/2.jpg", {"test/metadata.csv": "file_name,label\n2.jpg,5\n"})
    with pytest.raises(ad.FormatError, match=r"test/metadata\.csv' with split='all'"):
        labels(url, "test")
    [sample] = pickle.loads(pickle.dumps(ad.Records(url / "test/metadata.csv", split="all")))
    assert sample == {"image": {"bytes": b"test/2.jpg", "path": "2.jpg"}, "label": 5}
    assert list(ad.Records(url / "test/metadata.csv")) == [{"file_name": "2.jpg", "label": "5"}]


def test_a_skipped_row_accounts_for_its_own_file(folder):
    url = folder("1.jpg 2.jpg", {"metadata.csv": "file_name\n1.jpg\n2.jgp\n"})
    pipeline = ad.dataset(url, on_error=ad.Skip(callback=id))
    assert plain(list(pipeline)) == [{"image": "1.jpg"}]
    with pytest.raises(ad.FormatError, match="without a row"):
        list(ad.dataset(folder("3.jpg"), on_error=ad.Skip()))


def test_splits_never_disagree_about_a_number(folder):
    url = folder("train/a/1.jpg train/z/1.jpg val/a/1.jpg val/z/1.jpg")
    assert labels(url, "train") == {"train/a/1.jpg": 0, "train/z/1.jpg": 1}
    with pytest.raises(ad.FormatError, match="folder above"):
        list(ad.dataset(url / "val"))
    assert [sample["label"] for sample in ad.dataset(url / "val", split="all")] == [0, 1]


def test_a_column_tells_the_splits(folder):
    url = folder(
        "1.jpg 2.jpg 3.jpg", {"metadata.csv": "file_name,split\n1.jpg,val\n2.jpg,train\n3.jpg,val\n"}
    )
    assert list(labels(url, "train")) == ["2.jpg"]
    assert list(labels(url, "validation")) == ["1.jpg", "3.jpg"]
    assert [plain(each["image"]) for each in ad.Records(url, split="val")] == ["1.jpg", "3.jpg"]
    assert len(labels(url, "all")) == 3
    with pytest.raises(ad.FormatError, match="one of 'train', 'val'"):
        labels(url)
    folder("", {"metadata.csv": "file_name,split\n1.jpg,val\n2.jpg,train\n3.jpg,\n"})
    with pytest.raises(ad.FormatError, match="without a split"):
        labels(url, "train")


def test_a_column_may_not_contradict_the_folder(folder):
    url = folder("train/1.jpg test/1.jpg", {"train/metadata.csv": "file_name,split\n1.jpg,val\n"})
    with pytest.raises(ad.FormatError, match="rows whose split is 'val'"):
        labels(url, "train")


@pytest.mark.parametrize(
    "files",
    [
        {
            "train/metadata.csv": "file_name,label\n1.jpg,7\n",
            "test/metadata.csv": "file_name,label\n1.jpg,7b\n",
        },
        {"metadata.csv": "file_name,label\ntrain/1.jpg,7\ntest/1.jpg,7b\n"},
    ],
)
def test_a_column_has_one_type_in_all_splits(folder, files):
    assert labels(folder("train/1.jpg test/1.jpg", files), "train") == {"train/1.jpg": "7"}


@pytest.mark.parametrize(
    "names",
    [
        "car/1.jpg car/old/1.jpg train/1.jpg",
        "a/1.jpg b/1.jpg b/train/1.jpg",
        "car/1.jpg train/1.jpg train/old/1.jpg",
        "car/a/1.jpg train/a/1.jpg train/b/1.jpg",
    ],
)
def test_a_stray_subfolder_makes_no_split(folder, names):
    with pytest.raises(ad.FormatError, match="may be a class or a split"):
        labels(folder(names), "train")


def test_a_file_that_cannot_be_fetched_is_not_skipped(folder):
    url, seen = folder("1.jpg 2.jpg 3.jpg"), []
    pipeline = ad.dataset(url, on_error=ad.Skip())
    with ad.Loader(pipeline) as loader:
        assert len(list(loader)) == 3
        (url / "2.jpg").unlink()
        with pytest.raises(ad.StorageError, match=r"2\.jpg"):
            seen.extend(loader)
    assert plain(seen) == [{"image": "1.jpg"}]


def test_sounds_are_fetched_and_videos_are_not(folder):
    url = folder("sounds/a/1.wav films/a/1.mp4 films/b/1.mkv", {"sounds/b/1.FLAC": "b/1.FLAC"})
    assert plain(list(ad.dataset(url / "sounds"))[1]) == {"audio": "b/1.FLAC", "label": 1}
    last = list(ad.dataset(url / "films"))[1]
    assert (last["video"].url, last["video"].size, last["label"]) == (str(url / "films/b/1.mkv"), 13, 1)


@pytest.mark.quick_cases(1)
def test_a_video_opens_with_the_options_of_its_source(store):
    store.put("films/1.mp4", b"film")
    for source in ad.dataset, ad.Records:
        [sample] = source(store.url("films"), split="train", **store.options)
        with sample["video"].open() as file:
            assert file.read() == b"film"


def test_a_card_names_the_splits(folder):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n"
    card += "  - {split: fit, path: p/**}\n  - {split: check, path: q/**}\n---\n"
    url = folder("p/a/1.jpg p/b/1.jpg q/b/1.jpg r/0/1.jpg", {"README.md": card})
    assert labels(url, "check") == {"q/b/1.jpg": 1}
    folder("", {"q/metadata.csv": "file_name,label\nb/1.jpg,7\n"})
    assert labels(url, "check") == {"q/b/1.jpg": 7}


def test_pictures_beside_tables_are_not_the_data(folder):
    assert list(ad.dataset(folder("assets/1.png assets/2.png", {"train.jsonl": "1\n"}))) == [1]


@pytest.mark.parametrize(("start", "gap", "end"), [("", ",", "\n"), ("\ufeff", ";", "\r\n")])
def test_csv_columns_get_types(folder, start, gap, end):
    lines = [
        "file_name,n,x,ok,id,text",
        "./b.jpg,1,2,True,007,NA",
        "sub\\a.jpg,,.5,false,12,cat",
        "b.jpg,-3,1e3,TRUE,1,",
    ]
    url = folder("sub/a.jpg b.jpg", {"metadata.csv": start + end.join(lines).replace(",", gap)})
    assert repr(plain(list(ad.dataset(url)))) == repr(
        [
            {"image": "b.jpg", "n": 1, "x": 2.0, "ok": True, "id": "007", "text": "NA"},
            {"image": "sub/a.jpg", "n": None, "x": 0.5, "ok": False, "id": "12", "text": "cat"},
            {"image": "b.jpg", "n": -3, "x": 1000.0, "ok": True, "id": "1", "text": None},
        ]
    )


def test_a_format_is_for_the_metadata(folder):
    url = folder("1.jpg", {"metadata.csv": "file_name,n,id\n1.jpg,007,1\n"})
    samples = list(ad.dataset(url, format=ad.Csv(types={"n": int})))
    assert plain(samples) == [{"image": "1.jpg", "n": 7, "id": "1"}]


def test_rows_name_several_files_from_several_folders(folder):
    row = {
        "file_name": "1.jpg",
        "mask_file_name": None,
        "file_names": ["2.jpg", "1.jpg"],
        "v_file_names": ["2.jpg"],
    }
    url = folder(
        "train/a/1.jpg train/a/2.jpg train/b/1.jpg train/b/2.jpg test/1.jpg",
        {"train/a/metadata.jsonl": jsonl(row)},
    )
    pq.write_table(pa.Table.from_pylist([row]), url / "train/b/metadata.parquet")
    expected = [
        {"image": f"{at}1.jpg", "mask": None, "images": [f"{at}2.jpg", f"{at}1.jpg"], "v": [f"{at}2.jpg"]}
        for at in ("train/a/", "train/b/")
    ]
    records = pickle.loads(pickle.dumps(ad.Records(url, split="train")))
    assert plain(list(ad.dataset(url, split="train"))) == plain(list(records)) == expected
    assert records.origin(1) == (str(url / "train/b/1.jpg"), 0)
    assert labels(url, "test") == {"test/1.jpg": None}


def test_metadata_above_the_splits_is_divided_and_files_without_a_row_are_refused(folder):
    url = folder(
        "train/1.jpg test/1.jpg test/2.jpg",
        {"metadata.csv": "file_name,label\ntest/2.jpg,5\ntrain/1.jpg,6\n"},
    )
    assert labels(url, "train") == {"train/1.jpg": 6}
    with pytest.raises(ad.FormatError, match=r"'test/1\.jpg' without a row.*\.csv' with split='test'"):
        labels(url, "test")
    assert labels(url / "metadata.csv", "test") == {"test/2.jpg": 5}
    with pytest.raises(ad.StorageError, match=r"no file 'metadata\.jsonl'"):
        labels(url / "metadata.jsonl", "test")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *(
            ({"file_name": name}, "within")
            for name in ("/1.jpg", "a/../../1.jpg", "..\\1.jpg", "C:\\1.jpg", "file://1.jpg")
        ),
        ({"file_name": "2.jpg"}, "no file '2.jpg'"),
        ({"file_name": 1}, "must hold a path"),
        ({"file_name": None}, "names no file"),
        ({"file_names": "1.jpg"}, "must be a list"),
        ({"file_name": "1.jpg", "image": 1}, "has already"),
        ({"path": "1.jpg"}, "no column"),
    ],
)
def test_a_bad_row_stops_the_start_or_is_skipped(folder, row, message):
    sound = {"file_name": "1.jpg"}
    url, errors = folder("1.jpg", {"metadata.jsonl": jsonl(sound, row, sound)}), []
    with pytest.raises(ad.FormatError, match=f"metadata.jsonl, row 2: .*{message}"):
        next(iter(ad.dataset(url)))
    assert len(list(ad.dataset(url, on_error=ad.Skip(callback=errors.append)))) == 2
    assert len(errors) == 1


def many(folder, count=24):
    return folder(" ".join(f"train/{'abc'[n % 3]}/{n}.jpg" for n in range(count)) + " val/b/0.jpg")


@pytest.mark.slow
def test_resumes_are_exact(folder):
    check_resume(ad.dataset(many(folder, 7), split="train", shuffle=True))
    rows = jsonl(*({"file_name": f"{'abc'[n % 3]}/{n}.jpg"} for n in (0, 9, 1, 2, 10, 11, 3, 4, 5, 6, 12)))
    url = folder("", {"train/metadata.jsonl": rows})
    check_resume(ad.dataset(url, split="train", shuffle=True, on_error=ad.Skip()))


@pytest.mark.parametrize("lanes", [1, 3, 4])
def test_ranks_get_each_sample_once_and_fetch_only_their_own(folder, monkeypatch, lanes):
    url, fetched, get, seen = many(folder), [], Storage.get, []
    warnings.filterwarnings("ignore", ".*lanes on 2 ranks")
    monkeypatch.setattr(Storage, "get", lambda self, file: fetched.append(file) or get(self, file))
    for rank in range(2):
        pipeline = ad.dataset(url, split="train", shuffle=True) | ad.batch(2)
        with ad.Loader(pipeline, lanes=lanes, rank=rank, world_size=2, origins=True) as loader:
            assert len(loader) == 6
            for batch in loader:
                seen += (paths := [plain(sample["image"]) for sample in batch])
                assert all(str(url / path) in repr(loader.origins) for path in paths)
    assert len(fetched) == 24
    assert sorted(seen) == list(labels(url, "train"))


@pytest.mark.parametrize(("memory", "least", "most"), [("64MiB", 256, 256), ("1MiB", 20, 128)])
def test_many_files_are_in_flight_within_memory(folder, monkeypatch, memory, least, most):
    url, counts = folder("", {f"{n}.jpg": bytes(4096) for n in range(700)}), [0]
    reached, calls = asyncio.Event(), iter(range(700))

    async def get(self, file):
        counts.append(counts[-1] + 1)
        if counts[-1] >= least:
            reached.set()
        if next(calls) >= 400:  # The window begins small, and grows as calls end.
            await asyncio.wait_for(reached.wait(), 30)
        await asyncio.sleep(0.02)  # Any more that it allows would begin meanwhile.
        counts.append(counts[-1] - 1)
        return bytes(4096)

    monkeypatch.setattr(Storage, "get", get)
    with ad.Loader(ad.dataset(url, shuffle=True) | ad.batch(100), memory=memory, lanes=1) as loader:
        assert sum(map(len, loader)) == 700
        assert "weak" not in str(loader.stats())
    assert least <= max(counts) <= most


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ({}, lambda url: (url / "val/b").rename(url / "val/c")),
        ({}, lambda url: (url / "train/a").rename(url / "train/d")),
        (
            {"val/metadata.csv": "file_name,n\nb/0.jpg,1\nb/1.jpg,2\n"},
            lambda url: (url / "val/metadata.csv").write_text("file_name,n\nb/0.jpg,1\nb/1.jpg,3\n"),
        ),
    ],
)
@pytest.mark.parametrize("source", [ad.dataset, lambda url, split: ad.items(ad.Records(url, split=split))])
def test_other_labels_do_not_fit_a_state(folder, before, change, source):
    url = many(folder, 3)
    folder("val/b/1.jpg", before)
    with ad.Loader(source(url, split="val")) as loader:
        next(batches := iter(loader))
        state = loader.state_dict()
        del batches
    change(url)
    with ad.Loader(source(url, split="val")) as loader, pytest.raises(ad.StateError):
        loader.load_state_dict(state)
        list(loader)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_records_and_the_stream_serve_loaders(folder, workers):
    url = many(folder)
    expected = sorted(map(repr, ad.dataset(url, split="train")))
    for source, options in (
        (ad.items(ad.Records(url, split="train"), shuffle=True), {"global_batch": 8}),
        (ad.dataset(url, split="train", shuffle=True), {"lanes": 2}),
        (ad.dataset(url, split="train", shuffle=True), {"lanes": 2, "global_batch": 8}),
    ):
        with ad.Loader(source | ad.batch(4), workers=workers, **options) as loader:
            assert sorted(repr(sample) for batch in loader for sample in batch) == expected


def test_a_short_folder_repeats_in_more_lanes_than_it_has_files(folder):
    pipeline = ad.dataset(folder("a/1.jpg b/1.jpg"), shuffle=True) | ad.repeat(6)
    with ad.Loader(pipeline, lanes=4) as loader:
        assert sorted(sample["label"] for sample in loader) == [0] * 6 + [1] * 6

"""A saved listing in place of a URL."""

import gzip
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import asyncdata as ad
from asyncdata.cli import main
from asyncdata.order.randomness import permute
from asyncdata.order.shares import share
from asyncdata.sources.file_share import FileShare
from asyncdata.storage.backends.base import FileInfo
from asyncdata.storage.listing import FileTable, Listing
from asyncdata.storage.manifest import ManifestTable, write_manifest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "rows").mkdir()
    for n in range(5):
        (path / f"{n}.jsonl").write_text("".join(f"{10 * n + k}\n" for k in range(3 * n)))
    return path


def saved(url, path, options=None):
    assert main(["index", str(url), "--manifest", str(path), "--options", json.dumps(options or {})]) == 0
    return str(path)


def listing_of(root, sizes, name="{:06}.jpg"):
    table = FileTable()
    table.add([FileInfo(root + name.format(n), size, "v", 0.0) for n, size in enumerate(sizes)])
    return Listing(table, np.arange(len(sizes)), root)


def forged(path, listing):
    with open(path, "w+b") as output:
        write_manifest(output, listing)
    return str(path)


def test_it_gives_what_the_url_does_under_any_name_and_is_never_data(folder):
    files, rows = list(ad.files(folder)), list(ad.read(folder))
    manifest = saved(folder, folder / "9.jsonl")
    for url in (manifest, folder):
        assert list(ad.files(url)) == files
        assert list(ad.read(url)) == list(ad.Records(url)) == rows
    with pytest.raises(ad.StorageError, match="named in full and alone"):
        list(ad.files([manifest, folder / "1.jsonl"]))


@pytest.mark.parametrize(
    "source",
    [
        lambda url: ad.read(url, shuffle_files=True),
        lambda url: ad.files(url, shuffle=True),
        lambda url: ad.items(ad.Records(url), shuffle=True),
    ],
)
def test_a_state_loads_on_the_manifest_and_back(folder, tmp_path, source):
    urls = [folder, saved(folder, tmp_path / "list")]
    for before, after in (urls, urls[::-1]):
        with ad.Loader(source(before), lanes=3) as first, ad.Loader(source(after), lanes=3) as second:
            next(batches := iter(first))
            second.load_state_dict(first.state_dict())
            assert list(second) == list(batches)


def test_a_pickled_loader_opens_it_again(folder, tmp_path):
    loader = ad.Loader(ad.files(saved(folder, tmp_path / "list")))
    assert len(loader) == 5 and len(pickle.dumps(loader)) < 20_000
    assert list(pickle.loads(pickle.dumps(loader))) == list(ad.files(folder))


@pytest.mark.parametrize("change", [os.unlink, lambda path: path.write_text("1\n")])
def test_a_changed_file_says_to_make_it_again(folder, tmp_path, change):
    manifest = saved(folder, tmp_path / "list")
    change(folder / "3.jsonl")
    for data in (ad.read(manifest), ad.files(manifest) | ad.fetch(), ad.Records(manifest)):
        with pytest.raises(ad.StorageError, match=r"list is out of date\. Make it again"):
            list(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:30], "damaged"),
        (lambda data: data.replace(b"3.jsonl", b"4.jsonl"), "damaged"),
        (lambda data: data.replace(b'"count": 5', b'"count": 4'), "damaged"),
        (lambda data: data[:16] + b"\2" + data[17:], "format 2"),
    ],
)
def test_damage_and_newer_formats_are_refused(folder, tmp_path, spoil, message):
    path = Path(saved(folder, tmp_path / "list"))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ad.StorageError, match=message):
        list(ad.files(path))


def test_it_keeps_the_refusal_of_a_layout_and_overwrites_no_data(folder, tmp_path, capsys):
    (folder / "README.md").write_text("Rows.")
    manifest = saved(folder, tmp_path / "list")
    assert len(list(ad.files(manifest))) == 6
    with pytest.raises(ad.FormatError, match="side files"):
        list(ad.read(manifest))
    assert main(["index", str(folder), "--manifest", str(folder / "1.jsonl")]) == 2
    assert "is no manifest" in capsys.readouterr().err


def test_one_in_a_bucket_is_downloaded_once(s3, cache):
    for n in range(3):
        s3.put(f"photos/{n}.jpg", b"%d" % n)
    url = saved(s3.url("photos/"), s3.url("list.bin"), s3.storage_options)
    assert [blob.data for blob in ad.files(url, **s3.options) | ad.fetch()] == [b"0", b"1", b"2"]
    [copy] = cache.rglob("*.index")
    inode = copy.stat().st_ino
    assert ad.Records(url, **s3.options)[2].data == b"2"
    assert [path.stat().st_ino for path in cache.rglob("*.index")] == [inode]
    copy.write_bytes(copy.read_bytes().replace(b"0.jpg", b"7.jpg"))  # A damaged copy is a miss.
    assert [blob.data for blob in ad.files(url, **s3.options) | ad.fetch()] == [b"0", b"1", b"2"]


@pytest.mark.slow
def test_workers_fetch_with_the_options_of_a_local_manifest(s3, web_server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", web_server)
    for n in range(4):
        s3.put(f"{n}.jpg", b"%d" % n)
    manifest = saved(s3.url(), tmp_path / "list", s3.storage_options)
    pipeline = (
        ad.files(manifest, **s3.options) | ad.fetch() | ad.map(lambda blob: int(blob.data)) | ad.batch(2)
    )
    with ad.Loader(pipeline, global_batch=2, workers=2) as loader:
        assert list(loader) == [[0, 1], [2, 3]]


def test_names_lead_nowhere_else(site, folder, tmp_path):
    site.put("local.manifest", Path(saved(folder, tmp_path / "list")).read_bytes())
    with pytest.raises(ad.StorageError, match="only it does"):
        list(ad.files(site.url("local.manifest")))
    web = forged(tmp_path / "web", listing_of(site.url(), [1]))
    with pytest.raises(ad.StorageError, match="only it does"):
        list(ad.files(web, storage_options={"headers": {"Authorization": "Bearer dummy"}}))
    with pytest.raises(ad.StorageError, match="no one folder"):
        list(ad.files(forged(tmp_path / "open", listing_of("memory://a", [1]))))
    with pytest.raises(ad.StorageError, match="leads out"):
        list(ad.files(forged(tmp_path / "up", listing_of(f"{folder}/", [1], "../{}"))))


def test_rows_behind_a_local_manifest_are_remote(site, folder, tmp_path):
    site.put("a.jsonl", json.dumps({"url": str(folder / "1.jsonl")}).encode())
    with pytest.raises(ad.StorageError, match="trust="):
        list(ad.read(saved(site.url("a.jsonl"), tmp_path / "list")) | ad.fetch("url"))


def test_a_signed_url_is_not_saved(site, tmp_path, capsys):
    site.put("a.jsonl", b"1\n")
    assert main(["index", site.url("a.jsonl") + "?token=dummy", "--manifest", str(tmp_path / "list")]) == 2
    assert "may be a secret" in capsys.readouterr().err and not (tmp_path / "list").exists()


def test_a_start_reads_few_rows(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    for n in range(3000):
        (tmp_path / "photos" / f"{n}.jpg").write_bytes(b"x\n")
    manifest, rows, values = saved(tmp_path / "photos", tmp_path / "list"), [], ManifestTable.values

    def counted(table, name, some):
        rows.extend(some.tolist())
        return values(table, name, some)

    monkeypatch.setattr(ManifestTable, "values", counted)
    assert len(ad.Records(manifest)) == 3000
    for source in (ad.files(manifest, shuffle=True), ad.read(manifest, "lines")):
        with ad.Loader(source, rank=7, world_size=100) as loader:
            next(iter(loader))
    assert len(set(rows)) < 400


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="Elsewhere workers get copies.")
@pytest.mark.parametrize("mapped", ["asyncdata-listing", pytest.param("my.list", marks=pytest.mark.slow)])
def test_workers_map_one_copy(tmp_path, mapped):
    (url := tmp_path / "photos").mkdir()
    for n in range(4100):
        (url / f"{n}.jpg").touch()
    if mapped == "my.list":
        url = saved(url, tmp_path / mapped)

    async def inodes(file):
        lines = Path("/proc/self/maps").read_text().splitlines()
        return os.getpid(), *{line.split()[4] for line in lines if mapped in line}

    with ad.Loader(ad.files(url) | ad.take(4) | ad.map(inodes), workers=2, lanes=2) as loader:
        (one, inode), (other, same) = set(loader)
    assert one != other and inode == same


def test_lanes_get_the_shares_that_states_count_on(monkeypatch):
    monkeypatch.setattr("asyncdata.sources.file_share._STEP", 4)
    random = np.random.default_rng(0)
    for case in range(150):
        sizes = random.choice([-1, 0, 1, 2, 9, 40][case % 3 :], random.integers(1, 14))
        listing, key, lanes = listing_of("/a/", sizes.tolist()), case % 2 or None, int(random.integers(1, 9))
        order = permute(key, len(sizes), np.arange(len(sizes))) if key else np.arange(len(sizes))
        for lane in range(lanes):
            assert list(FileShare(listing, key, lane, lanes)) == list(share(sizes, order, lane, lanes))


def test_format_1_still_opens(tmp_path):
    frozen = Path(__file__).parent / "saved_manifests" / "format-1.manifest.gz"
    (path := tmp_path / "list").write_bytes(gzip.decompress(frozen.read_bytes()))
    assert [(file.url, file.size, file.version) for file in ad.files(path)] == [
        (f"/photos/é{n}.jpg", size, "v") for n, size in enumerate([3, 0, 5])
    ]
    assert len(ad.Records(path)) == 3


@pytest.mark.parametrize(("name", "kept"), [("a.manifest", 0), ("a.manifest", 10), ("a.list", None)])
def test_one_that_has_lost_its_start_is_not_data(folder, tmp_path, name, kept):
    data = Path(path := saved(folder, tmp_path / name)).read_bytes()
    Path(path).write_bytes(bytes(16) + data[16:] if kept is None else data[:kept])
    if kept is None:  # Its size alone could be any file's.
        assert len(list(ad.files(path))) == 1
        path = Path(path).rename(tmp_path / "a.manifest")
    with pytest.raises(ad.StorageError, match="damaged"):
        list(ad.files(path))


def test_it_is_not_made_again_from_itself(folder, tmp_path, capsys):
    path = saved(folder, tmp_path / "list")
    assert main(["index", path, "--manifest", path]) != 0
    assert "the data's own URL" in capsys.readouterr().err

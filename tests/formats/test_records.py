"""Random access gives what `read` gives, and never trusts a bad index."""

import gzip
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import asyncdata as ad
from asyncdata.cli import main
from asyncdata.formats.index import IndexReader
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.pipeline import node_of
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.loop import LoopThread
from asyncdata.sources import index_folder, indexing

SAVED = Path(__file__).parents[1] / "loader/saved_states/files"
ENDINGS = [
    "tar",
    "jsonl",
    "json",
    "txt",
    "csv",
    "tsv",
    "tfrecord",
    "npy",
    "zip",
    "parquet",
    "arrow",
    "arrows",
]
TOKENS = ad.Tokens("uint16", 7, tail="keep")


def tar(keys, size=700, link=False):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for key in keys:
            for name, data in (f"{key}.jpg", key.encode().ljust(size)), (f"{key}.cls", b"1"):
                (info := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(info, io.BytesIO(data))
        if link:
            info = tarfile.TarInfo("linked.jpg")
            info.type, info.linkname = tarfile.LNKTYPE, f"{keys[0]}.jpg"
            archive.addfile(info)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def shards(folder, count=3, each=20):
    for shard in range(count):
        (folder / f"{shard}.tar").write_bytes(tar([f"{shard}-{n}" for n in range(each)]))
    return str(folder / "*.tar")


@pytest.fixture
def scans(monkeypatch):
    names, scan = [], indexing.Indexer._scan

    def noted(self, indexed, *args):
        names.append(indexed.file.url.rpartition("/")[2])
        return scan(self, indexed, *args)

    monkeypatch.setattr(indexing.Indexer, "_scan", noted)
    return names


def origins_of(pipeline):
    async def gather():
        await (infos := SourceInfos(node_of(pipeline))).make(loop.resources)
        chunks = node_of(pipeline).open(RunContext(origins=True, resources=loop.resources, infos=infos.whole))
        return [origin async for chunk in chunks for origin in chunk.origins]

    with closing(LoopThread()) as loop:
        return loop.call(gather)


def assert_as_read(urls, format=None, **options):
    records, expected = ad.Records(urls, format, **options), list(ad.read(urls, format, **options))
    np.testing.assert_equal([records[i] for i in range(len(records))], expected)
    order = [-1, *np.random.default_rng(0).integers(len(expected), size=40)]
    np.testing.assert_equal(records.__getitems__(order), [expected[i] for i in order])
    np.testing.assert_equal(list(ad.items(records)), expected)
    reading = ad.read(urls, format, **options)
    assert [(records.origin(i),) for i in range(len(records))] == origins_of(reading)
    for index in len(expected), -len(expected) - 1:
        with pytest.raises(IndexError):
            records[index]


@pytest.mark.parametrize(
    ("ending", "format"),
    [
        *((each, None) for each in ENDINGS),
        ("tar", ad.Tar(group=False)),
        ("zip", ad.Zip(group=False)),
        ("bin", TOKENS),
        ("txt", lambda file: iter(file)),
    ],
)
def test_every_format_gives_what_read_gives(ending, format):
    assert_as_read(str(SAVED / f"[0-2].{ending}"), format)


ODD = {
    "joined.tar": tar(["a", "b" * 150]) + tar(["c"], 7700) + tar(["d"]),
    "links.tar": tar(["a", "b"], link=True),
    "wide.txt": "a\r\n\r\nbé\nc".encode("utf-16"),
    "marked.jsonl": '\n{"a": 1}\n\n[2]\n3'.encode("utf-8-sig"),
    "array.json": ' [1, {"a": "],"} ,\n[3]\n]\n'.encode("utf-16"),
    "objects.json": b'{\n"a": 1\n}\n{\n"a": 2}\n',
    "title.csv": b'Sales of the year\n\nname;text\nx;"a\nb"\n\ny;c',
    "columns.npy": npy(np.asfortranarray(np.arange(12).reshape(4, 3))),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_files_give_what_read_gives(tmp_path, name):
    (tmp_path / name).write_bytes(ODD[name])
    (tmp_path / "empty.csv").touch()
    assert_as_read([tmp_path / "empty.csv", tmp_path / name])


@pytest.mark.quick_cases(1)
def test_every_store_keeps_only_its_data(store):
    store.put("a.tar", tar(["a", "b", "c"]))
    assert_as_read(store.url("a.tar"), **store.options)
    assert [file.name for file in ad.files(store.url("*"), **store.options)] == ["a.tar"]


def test_pictures_are_one_record_each(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.JPG").write_text(name)
    assert list(ad.Records(tmp_path)) == list(ad.files(tmp_path) | ad.fetch())


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl.gz", gzip.compress(b"1\n"), "compressed as a whole.*shuffle=True"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS pointer"),
        ("a.jsonl", b"1\n{\n", "line 2"),
        ("a.tar", tar(["a"])[:1500], "cut short"),
        ("a.bin", b"12", "cannot tell the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, name, data, message):
    records = ad.Records(tmp_path / name)  # It looks at nothing yet.
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ad.FormatError, match=message):
        len(records)


def test_a_shuffle_of_row_groups_warns():
    with pytest.warns(UserWarning, match="row group.*shuffle=True"):
        list(ad.items(ad.Records(SAVED / "0.parquet"), shuffle=True))


def test_only_files_without_an_index_of_their_version_are_scanned(tmp_path, scans):
    urls = shards(tmp_path)
    assert len(ad.Records(tmp_path / "0.tar")) == 20
    old = ad.Records(urls)
    assert len(old) == len(ad.Records(urls)) == 60
    assert sorted(scans) == ["0.tar", "1.tar", "2.tar"]
    (tmp_path / "1.tar").write_bytes(tar(["new"]))
    with pytest.raises(ad.StorageError, match=r"replaced|changed"):
        old[20]
    with pytest.raises(ad.StorageError, match="changed"):
        pickle.loads(pickle.dumps(old))[0]
    assert ad.Records(urls)[20]["__key__"] == "new"
    assert scans[3:] == ["1.tar"]


def test_a_file_with_the_old_size_and_time_is_scanned_anew(tmp_path):
    (path := tmp_path / "a.txt").write_text("ab\ncd\n")
    before = path.stat()
    assert list(ad.Records(path)) == ["ab", "cd"]
    path.write_text("a\nb\nc\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(ad.Records(path)) == ["a", "b", "c"]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("harm", ["cut", "header", "border", "end", "foreign", "gone"])
def test_a_bad_index_is_made_anew(tmp_path, harm):
    urls, folder = shards(tmp_path), tmp_path / "indexes"
    len(opened := ad.Records(urls, index=folder))
    for records in opened, ad.Records(urls, index=folder):
        paths = sorted(folder.iterdir())
        contents = [bytearray(path.read_bytes()) for path in paths]
        for number, (path, data) in enumerate(zip(paths, contents, strict=True)):
            if harm in (flips := {"header": 28, "border": 73, "end": -1}):
                data[flips[harm]] ^= 2
            path.write_bytes({"cut": data[:-9], "foreign": contents[number - 1]}.get(harm, data))
            if harm == "gone":
                path.unlink()
        assert list(records) == list(ad.read(urls))


def test_format_1_still_opens():
    path = str(Path(__file__).parent / "saved_indexes/format-1.index")
    with closing(IndexReader(path, bytes(range(20)))) as index:
        assert (index.header.records, index.notes()) == (599, b"[3, null]")
        assert (
            index.borders(range(600)) == np.memmap(path, "<u8", "r", 64, 600).tolist() == [*range(0, 1800, 3)]
        )


@pytest.mark.parametrize("tool", ["dali", "energon", "stale", "halves"])
def test_other_tools_indexes_are_used_if_they_verify(tmp_path, monkeypatch, tool):
    urls = shards(tmp_path, count=1)
    with tarfile.open(
        fileobj=io.BytesIO(tar("abc", 9000) if tool == "stale" else Path(urls.replace("*", "0")).read_bytes())
    ) as archive:
        members = archive.getmembers()
    if tool == "dali":
        words = [f"{each.name[-3:]} {each.offset_data} {each.size} {each.name}" for each in members]
        (tmp_path / "0.idx").write_text(
            "\n".join(["v1.2 20", *map(" ".join, zip(words[::2], words[1::2], strict=True))])
        )
    else:
        offsets = [each.offset for each in members[:: 1 if tool == "halves" else 2]] + [
            members[-1].offset_data + 512
        ]
        (tmp_path / "0.tar.idx").write_bytes(struct.pack(f"<{len(offsets)}Q", *offsets))
    if tool in ("dali", "energon"):
        monkeypatch.setattr("asyncdata.formats.access.TarAccess.scan", None)
    assert_as_read(urls)


def test_several_share_one_scan(tmp_path, scans):
    urls = shards(tmp_path, count=24, each=2)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(len, [ad.Records(urls) for _ in range(3)])) == [48] * 3
    assert len(scans) == 24


@pytest.mark.slow
def test_an_index_url_serves_other_machines_and_outlives_a_dead_claimant(tmp_path, s3, scans, monkeypatch):
    urls, index = shards(tmp_path), s3.url("indexes")
    len(ad.Records(tmp_path / "0.tar", index=tmp_path / "names"))
    for path in (tmp_path / "names").iterdir():
        s3.put(f"indexes/{path.stem}.claim", b"dead")
    monkeypatch.setattr(index_folder, "PATIENCE", 0.1)
    for machine in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        assert list(ad.Records(urls, index=index, **s3.options)) == list(ad.read(urls))
    assert len(scans) == 1 + 3


def test_a_lookup_is_one_request_and_neighbours_merge(tmp_path, monkeypatch):
    records, ranges, read = ad.Records(shards(tmp_path)), [], ad.storage.Storage.read
    len(records)
    monkeypatch.setattr(ad.storage.Storage, "read", lambda *args: ranges.append(args[2:]) or read(*args))
    records.__getitems__([3, 9, 2, 4])
    assert sorted(ranges) == [(2 * 2560, 5 * 2560), (9 * 2560, 10 * 2560)]
    assert records.origin(29) == (str(tmp_path / "1.tar"), 9 * 2560)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_shuffle_resumes_after_a_move_and_notices_other_files(tmp_path, workers):
    def loader(folder):
        records = ad.Records(tmp_path / folder / "*.tar")
        return ad.Loader(
            ad.items(records, shuffle=True) | ad.map(lambda row: row["__key__"]), workers=workers
        )

    (tmp_path / "a").mkdir()
    shards(tmp_path / "a")
    with loader("a") as first:
        keys = iter(first)
        head, state, rest = [next(keys) for _ in range(25)], first.state_dict(), list(keys)
    assert len(set(head + rest)) == 60
    assert len(json.dumps(state)) < 1000
    (tmp_path / "a").rename(tmp_path / "b")
    with loader("b") as second:
        second.load_state_dict(state)
        assert list(second) == rest
    (tmp_path / "b/1.tar").write_bytes(tar([f"7-{n}" for n in range(20)]))
    with loader("b") as third, pytest.raises(ad.StateError):
        third.load_state_dict(state)
        list(third)


def test_a_state_notices_a_replaced_object(s3):
    def loader(name):
        return ad.Loader(ad.items(ad.Records(s3.url(name), **s3.options)))

    for name in "a/0.txt", "b/0.txt":
        s3.put(name, b"x" * 9000 + b"\na\n")
    with loader("a/0.txt") as first:
        next(iter(first))
        state = first.state_dict()
    with loader("b/0.txt") as moved:
        moved.load_state_dict(state)
        assert list(moved) == ["a"]
    s3.put("a/0.txt", b"x" * 9000 + b"\nb\n")
    with loader("a/0.txt") as replaced, pytest.raises(ad.StateError):
        replaced.load_state_dict(state)


def test_a_batch_sampler_gives_lists_of_unshared_records(tmp_path):
    [one, two] = ad.items(records := ad.Records(shards(tmp_path)), sampler=[[5, 5], [41]])
    assert (one, two) == ([records[5]] * 2, [records[41]])
    assert one[0] is not one[1]


def test_a_subclasss_own_lookup_is_never_passed_over(tmp_path):
    class Keys(ad.Records):
        def __getitem__(self, index):
            return super().__getitem__(index)["__key__"]

    keys = Keys(shards(tmp_path, count=1, each=2))
    assert list(keys) == keys.__getitems__([0, 1]) == list(ad.items(keys)) == ["0-0", "0-1"]


@pytest.mark.slow
def test_a_killed_scan_keeps_the_files_that_it_finished(tmp_path, scans):
    urls = shards(tmp_path)
    program = f"""
import os, asyncdata as ad
from asyncdata.sources import indexing
indexing._SCANS, scan, left = 1, indexing.Indexer._scan, [1, 1]
indexing.Indexer._scan = lambda *args: scan(*args) if left and left.pop() else os._exit(9)
len(ad.Records({urls!r}))
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert len(ad.Records(urls)) == 60
    assert len(scans) == 1


@pytest.mark.anyio
async def test_it_works_inside_a_running_loop(tmp_path):
    records = ad.Records(shards(tmp_path))
    assert records[-1] == [record async for record in ad.items(records)][-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_torchs_workers(s3, start):
    from torch.utils.data import DataLoader

    s3.put("a.tar", tar("abcdefgh"))
    records = ad.Records(s3.url("a.tar"), **s3.options)
    assert records[0]["__key__"] == "a"
    assert len(pickle.dumps(records)) < 2000
    loader = DataLoader(records, 3, shuffle=True, num_workers=2, multiprocessing_context=start, timeout=60)
    assert sorted(key for batch in loader for key in batch["__key__"]) == list("abcdefgh")


def test_the_command_indexes_ahead_of_time(tmp_path, scans, capsys):
    urls = shards(tmp_path)
    assert main(["index", urls, "--index", str(tmp_path / "indexes")]) == 0
    assert capsys.readouterr().out == "60 records in 3 files\n"
    assert len(list(ad.Records(urls, index=tmp_path / "indexes"))) == 60
    assert len(scans) == 3


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_global_batch_is_the_same_on_any_world(tmp_path, workers):
    records = ad.Records(shards(tmp_path))

    def steps(rank, world_size):
        pipeline = ad.items(records, shuffle=True) | ad.batch(12)
        place = {"rank": rank, "world_size": world_size, "uneven": "allow"}
        with ad.Loader(pipeline, global_batch=12, origins=True, workers=workers, **place) as loader:
            return [list(zip(batch, loader.origins, strict=True)) for batch in loader]

    alone = steps(0, 1)
    assert [one + other for one, other in zip(steps(0, 2), steps(1, 2), strict=True)] == alone
    by_origin = {records.origin(index): record for index, record in enumerate(records)}
    assert {origin: record for step in alone for record, [origin] in step} == by_origin

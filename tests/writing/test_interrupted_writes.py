"""A write that is killed, read meanwhile or run again loses nothing, and never shows a part of its rows."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import servers
from write_harness import Killed, before_each_change, failing_at, killed, read, rows, seen

import asyncdata as ad
from asyncdata.storage import unfinished
from asyncdata.storage.backends import local

slow = pytest.mark.slow
DISK_AND_S3 = ["local", pytest.param("s3", marks=[slow, pytest.mark.timeout(600)])]


@pytest.fixture
def place(request, tmp_path):
    return servers.Folder(tmp_path) if request.param == "local" else request.getfixturevalue("s3")


def names(place, folder):
    return sorted(file.name for file in ad.files(place.url(f"{folder}/.*"), **place.options))


def renewed(row):
    return {**row, "tag": "new"}


@pytest.mark.parametrize("place", DISK_AND_S3, indirect=True)
@pytest.mark.parametrize(
    ("size", "resume"),
    [(3, True), *(pytest.param(*case, marks=slow) for case in [(3, False), (1, True), (1, False)])],
)
def test_a_rewrite_in_place_survives_a_kill_at_each_step(place, size, resume):
    options, outcomes = place.options, set()
    for step in itertools.count():
        folder, url = place.url(f"{step}/"), place.url(f"{step}/{{}}.jsonl")
        ad.write(rows(6, "old"), url, max_count=2, **options)

        def job():
            change = (lambda row: {**row, "tag": {"old": "new"}[row["tag"]]}) if resume else renewed
            source = ad.read(folder, **options) | ad.map(change)  # noqa: B023
            ad.write(source, url, max_count=size, overwrite=True, resume=resume, **options)  # noqa: B023

        if not killed(step, job):
            break
        found = seen(folder, **options)
        outcomes.add(["unfinished", rows(6, "old"), rows(6)].index(found))
        job()
        assert read(folder, **options) == rows(6)
        assert len(names(place, step)) == 1
    assert {0, 1} <= outcomes


@pytest.mark.parametrize("place", DISK_AND_S3, indirect=True)
@pytest.mark.parametrize(
    ("kind", "again"),
    [("jsonl", "resume"), *(pytest.param("parquet", again, marks=slow) for again in ("resume", "overwrite"))],
)
def test_a_first_write_survives_a_kill_at_each_step(place, kind, again):
    options = {**place.options, "max_bytes": 45}  # Each shard is cut by a sample that is already drawn.
    for step in itertools.count():
        url = place.url(f"{step}/{{}}.{kind}")
        if not killed(step, lambda: ad.write(ad.items(rows(7)), url, **options)):  # noqa: B023
            break
        assert seen(place.url(f"{step}/"), **place.options) in (None, "unfinished", rows(7))
        urls = ad.write(ad.items(rows(7)), url, **options, **{again: True})
        assert read(urls, **place.options) == read(place.url(f"{step}/"), **place.options) == rows(7)
        assert len(names(place, step)) == 1
    assert step > 8


@pytest.mark.parametrize("place", DISK_AND_S3, indirect=True)
@pytest.mark.slow
def test_every_way_of_naming_shards_gives_old_rows_or_an_error(place):
    url, options, outcomes = place.url("set/part-{}.jsonl"), place.options, []
    ad.write(rows(6, "old"), url, max_count=1, **options)
    ad.write(rows(2, "other"), place.url("set/val-{}.txt"), format="jsonl", **options)
    spellings = ["set/part-*", "**/*.jsonl", "set/part-{0..5}.jsonl"]
    spellings = [*map(place.url, spellings), [url.format(n) for n in range(6)]]

    def look():
        outcomes.extend(seen(spelling, **options) for spelling in spellings)
        assert len(list(ad.files(place.url("set/val-*"), **options))) == 1

    with before_each_change(look):
        ad.write(rows(6), url, max_count=6, overwrite=True, **options)
    assert {[rows(6, "old"), "unfinished"].index(outcome) for outcome in outcomes} == {0, 1}


def test_a_failed_write_is_not_read_and_says_how_to_go_on(tmp_path):
    url, calls = tmp_path / "{}.jsonl", []
    with pytest.raises(KeyError):
        ad.write(ad.items(rows(100)) | ad.map(failing_at(25)), url, max_count=10)
    for source in ad.read(tmp_path), ad.files(tmp_path), ad.read(tmp_path / "1.jsonl"):
        with pytest.raises(ad.StorageError, match=r"unfinished.*resume=True.*overwrite=True"):
            list(source)
    with pytest.raises(FileExistsError, match="unfinished"):
        ad.write(rows(100), url, max_count=10)
    with pytest.raises(KeyError):  # It must not leave the 20 rows looking whole.
        ad.write(map(failing_at(5), rows(100)), url, max_count=2, overwrite=True)
    assert seen(tmp_path) == "unfinished"

    url = tmp_path / "b/{}.jsonl"
    with pytest.raises(KeyError):
        ad.write(ad.items(rows(100)) | ad.map(failing_at(25)), url, max_count=10)
    pipeline = ad.items(rows(100)) | ad.map(lambda row: calls.append(row["n"]) or row)
    for _ in range(2):
        assert len(ad.write(pipeline, url, max_count=10, resume=True)) == 10
        assert sorted(calls) == list(range(20, 100))
    assert read(tmp_path / "b") == rows(100)


@pytest.mark.parametrize(
    "change",
    [
        {"max_count": 3},
        {"pipeline": ad.items(rows(11)) | ad.map(dict)},
        {"pipeline": ad.items(rows(10, "other")) | ad.map(dict)},
        {"pipeline": rows(10)},
    ],
)
def test_another_write_is_not_resumed(tmp_path, change):
    arguments = {"url": tmp_path / "{}.jsonl", "max_count": 2, "resume": True}
    with pytest.raises(KeyError):
        ad.write(ad.items(rows(10)) | ad.map(failing_at(5)), **arguments)
    with pytest.raises(ad.StateError, match=r"another pipeline|other data"):
        ad.write(**{"pipeline": ad.items(rows(10)) | ad.map(dict), **arguments, **change})
    ad.write(ad.items(rows(10)) | ad.map(dict), **arguments)
    assert read(tmp_path) == rows(10)


def test_a_finished_write_of_other_data_is_not_taken_for_this_one(tmp_path):
    url = tmp_path / "{}.jsonl"
    ad.write(ad.items(rows(3, "old")), url, resume=True)
    with pytest.raises(FileExistsError, match="nothing to resume"):
        ad.write(ad.items(rows(3)), url, resume=True)
    ad.write(ad.items(rows(3)), url, resume=True, overwrite=True)
    assert read(tmp_path) == rows(3)
    os.unlink(tmp_path / "0.jsonl")
    ad.write(ad.items(rows(3)), url, resume=True)
    assert read(tmp_path) == rows(3)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_plain_iterable_must_give_the_same_samples_again(tmp_path, kind):
    arguments = {"url": tmp_path / f"{{}}.{kind}", "max_count": 2, "resume": True}
    with pytest.raises(KeyError):
        ad.write(map(failing_at(5), rows(10)), **arguments)
    for other in rows(3), [{"n": 0, "tag": "odd"}, *rows(10)[1:]]:
        with pytest.raises(ad.StateError, match="same 4 samples"):
            ad.write(other, **arguments)
    assert ad.write(iter(rows(10)), **arguments) == ad.write(rows(10), **arguments)
    assert read(tmp_path) == rows(10)
    with pytest.raises(ad.StateError, match="same 10 samples"):
        ad.write(rows(11), **arguments)


def test_a_resume_keeps_keys_and_the_inferred_schema(tmp_path):
    def pipeline(check):
        return ad.items(rows(4)) | ad.map(check) | ad.map(lambda row: {"txt": "a" if row["n"] < 2 else None})

    with pytest.raises(KeyError):
        ad.write(pipeline(failing_at(3)), tmp_path / "p/{}.parquet", max_count=2)
    first, second = ad.write(pipeline(dict), tmp_path / "p/{}.parquet", max_count=2, resume=True)
    assert pq.read_schema(first) == pq.read_schema(second)

    texts = ad.map(lambda row: {"txt": "a"})
    with pytest.raises(KeyError):
        ad.write(ad.items(rows(4)) | ad.map(failing_at(3)) | texts, tmp_path / "t/{}.tar", max_count=2)
    urls = ad.write(ad.items(rows(4)) | ad.map(dict) | texts, tmp_path / "t/{}.tar", max_count=2, resume=True)
    assert sorted(int(sample["__key__"]) for sample in ad.read(urls)) == [0, 1, 2, 3]


def test_a_loader_that_failed_is_written_from_its_start_again(tmp_path):
    checks = iter([failing_at(1)] * 2)
    loader = ad.Loader(ad.items(rows(5)) | ad.map(lambda row: next(checks, dict)(row), concurrency=1))
    with pytest.raises(KeyError):
        ad.write(loader, tmp_path / "{}.jsonl", resume=True)
    assert read(ad.write(loader, tmp_path / "{}.jsonl", resume=True)) == rows(5)


@slow
@pytest.mark.parametrize("workers", [0, 2])
def test_sigkill_and_resume_with_a_shuffle(tmp_path, workers):
    ad.write(rows(200), tmp_path / "{}.jsonl", max_count=20)
    (script := tmp_path / ".job.py").write_text(
        """
import os, sys, asyncdata as ad
from asyncdata.writing.transaction import Transaction

def store(self, *arguments, original=Transaction.store, calls=[]):
    original(self, *arguments)
    calls.append(1)
    if len(calls) == 5:
        os.kill(os.getpid(), 9)

if __name__ == "__main__":
    Transaction.store = store
    pipeline = ad.read(sys.argv[1]) | ad.shuffle(30) | ad.map(lambda row: {**row, "tag": row["tag"] + "!"})
    loader = ad.Loader(pipeline, workers=int(sys.argv[2]))
    ad.write(loader, sys.argv[1] + "/{}.jsonl", max_bytes=400, overwrite=True, resume=True)
"""
    )
    codes = []
    while 0 not in codes:
        assert read(tmp_path) == rows(200)
        codes.append(subprocess.run([sys.executable, script, tmp_path, str(workers)]).returncode)
        assert codes[-1] in (0, -signal.SIGKILL) and len(codes) < 6
    assert len(codes) > 2 and read(tmp_path) == rows(200, "new!")


def test_a_listing_that_spans_a_whole_overwrite(tmp_path, monkeypatch):
    """The names are those from before, and each file is looked at afterwards."""
    ad.write(rows(6, "old"), tmp_path / "{}.jsonl", max_count=3)
    for path in tmp_path.glob(".*"):  # As an earlier version wrote them.
        path.unlink()

    def late(child, original=local._file):
        monkeypatch.undo()
        ad.write(rows(6), tmp_path / "{}.jsonl", max_count=1, overwrite=True)
        return original(child)

    monkeypatch.setattr(local, "_file", late)
    assert read(tmp_path) == rows(6)


def test_a_reader_that_listed_before_hears_of_the_write(tmp_path):
    url = tmp_path / "{}.jsonl"
    ad.write(rows(6, "old"), url, max_count=3)
    files = list(ad.files(tmp_path))

    def kill_once_replaced():
        if b"new" in (tmp_path / "0.jsonl").read_bytes():
            raise Killed

    with pytest.raises(Killed), before_each_change(kill_once_replaced):
        ad.write(rows(6), url, max_count=2, overwrite=True)
    with pytest.raises(ad.StorageError, match=r"replaced.*unfinished"):
        list(ad.items(files) | ad.fetch())


@slow
@pytest.mark.parametrize("place", ["local", "s3"], indirect=True)
def test_readers_during_overwrites(place):
    url, options = place.url("set/part-{:03}.jsonl"), place.options
    ad.write(rows(60, "0"), url, max_count=6, **options)

    def overwrite():
        for run in range(1, 12):
            ad.write(rows(60, str(run)), url, max_count=(4, 12, 6)[run % 3], overwrite=True, **options)

    (writer := threading.Thread(target=overwrite)).start()
    try:
        for spelling in itertools.cycle(["set", "set/part-*"]):
            found = seen(place.url(spelling), **options)
            assert found == "unfinished" or found == rows(60, found[0]["tag"])
            if not writer.is_alive():
                break
    finally:
        writer.join()
    assert read(place.url("set"), **options) == rows(60, "11")


def test_an_unfinished_write_is_seen_on_s3_by_any_name(s3):
    folder = Path(__file__).parent / "saved_records/building"
    for path in folder.iterdir():
        s3.put(f"set/{path.name}", path.read_bytes())
    s3.put("set/other.jsonl", b'{"n":0}')
    for name in "set", "set/0*", "set/0.jsonl", "set/{0..9}.jsonl":
        assert seen(s3.url(name), **s3.options) == "unfinished"
    assert seen(s3.url("set/o*"), **s3.options) == [{"n": 0}]


def test_records_cost_a_tree_no_requests(faulty_s3, tmp_path, monkeypatch):
    ad.write(rows(1), tmp_path / "{}.jsonl")
    for folder, path in itertools.product(range(8), tmp_path.iterdir()):
        faulty_s3.put(f"{folder}/{path.name}", path.read_bytes())
    for recent, listings in (900, 2), (-10, 1):
        monkeypatch.setattr(unfinished, "RECENT", recent)
        assert len(list(ad.files(faulty_s3.url(), **faulty_s3.options))) == 8
        assert [request["on"] for request in faulty_s3.requests()] == ["list"] * listings


def test_hidden_shards_without_a_record_are_never_deleted(tmp_path):
    ad.write(rows(4), tmp_path / "{}.jsonl", max_count=2)
    (tmp_path / "1.jsonl").rename(only := tmp_path / ".1.jsonl.0123456789abcdef.part")
    with pytest.raises(FileExistsError, match=r"only copy of 1\.jsonl"):
        ad.write(ad.read(tmp_path), tmp_path / "{}.jsonl", overwrite=True)
    shutil.copy(only, tmp_path / "1.jsonl")
    ad.write(ad.read(tmp_path), tmp_path / "{}.jsonl", overwrite=True)
    assert read(tmp_path) == rows(4) and only.exists()


@pytest.mark.parametrize("case", ["building", "committing"])
def test_saved_records_of_version_1(tmp_path, case):
    folder = shutil.copytree(Path(__file__).parent / "saved_records" / case, tmp_path / case)
    assert seen(folder) == "unfinished"
    ad.write(ad.items(rows(5)), folder / "{}.jsonl", max_count=2, resume=True)
    assert read(folder) == rows(5)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"version":1', b'"version":2'), (b"{", b""), (b'"remove":[', b'"remove":["../x",')]
)
def test_a_record_that_makes_no_sense_is_refused(tmp_path, old, new):
    folder = shutil.copytree(Path(__file__).parent / "saved_records/committing", tmp_path / "set")
    (record,) = folder.glob("*.commit.*")
    record.write_bytes(record.read_bytes().replace(old, new, 1))
    assert seen(folder) == "unfinished"
    with pytest.raises(ad.StorageError, match="damaged or from a later version"):
        ad.write(rows(1), folder / "{}.jsonl", overwrite=True)

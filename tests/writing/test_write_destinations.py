"""Which files a write touches, and how it gets its bytes there."""

import asyncio
import os
import signal
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
import s3fs
from write_harness import read, rows

import asyncdata as ad
from asyncdata.storage.backends.s3_fsspec import FsspecS3


@pytest.fixture
def requests(monkeypatch):
    """Its `around` is awaited in place of each S3 request, with the request's name and a way to make it."""

    class Hook:
        async def around(self, name, send):
            return await send()

    def call(self, name, original=FsspecS3._call, **request):
        return hook.around(name, lambda: original(self, name, **request))

    hook = Hook()
    monkeypatch.setattr(FsspecS3, "_call", call)
    return hook


@pytest.fixture
def large(monkeypatch):
    """Rows that make a shard of two parts."""
    monkeypatch.setattr("asyncdata.writing.s3.PART", 5 << 20)
    monkeypatch.setattr("asyncdata.writing.s3.COPY_PART", 5 << 20)
    return rows(6, "x" * (1 << 20))


def client(s3):
    return s3fs.S3FileSystem(**s3.storage_options)


def uploads(s3):
    return [each["Key"] for each in client(s3).list_multipart_uploads(s3.bucket)]


def test_overwrite_removes_only_consecutive_names(tmp_path):
    others = ["part-20240131.jsonl", "part-0001.jsonl", "part-005.jsonl"]
    for name in others:
        (tmp_path / name).write_text("1\n")
    ad.write(rows(3), tmp_path / "part-{:03}.jsonl", max_count=1)
    ad.write(rows(1), tmp_path / "part-{:03}.jsonl", overwrite=True)
    assert {path.name for path in tmp_path.glob("p*")} == {"part-000.jsonl", *others}

    tenth = ad.write(rows(2), tmp_path / "part-10{:05}.jsonl", max_count=1)
    for _ in range(2):
        ad.write(rows(1), tmp_path / "part-1{:05}.jsonl", overwrite=True)
    assert read(tenth) == rows(2)


@pytest.mark.parametrize("name", ["{}.jsonl", "a.jsonl"])
def test_overwrite_keeps_permissions(tmp_path, name):
    (url,) = ad.write(rows(1), tmp_path / name)
    os.chmod(url, 0o400)
    urls = ad.write(rows(2), tmp_path / name, overwrite=True, max_count=1 if "{" in name else None)
    assert {stat.S_IMODE(os.stat(url).st_mode) for url in urls} == {0o400}


@pytest.mark.parametrize(
    "name",
    ["a?versionId=1-", *(pytest.param(name, marks=pytest.mark.slow) for name in ("#1 %41+[ab]*", "b?x=1/é"))],
)
@pytest.mark.parametrize("kind", ["s3", *(pytest.param(k, marks=pytest.mark.slow) for k in ("gcs", "local"))])
def test_a_name_is_text(request, tmp_path, kind, name):
    bucket = kind != "local" and request.getfixturevalue(kind)
    folder, options = (bucket.url(), bucket.options) if bucket else (f"{tmp_path}/", {})
    for count in 3, 2:
        urls = ad.write(rows(count), folder + name + "{}.jsonl", max_count=1, overwrite=True, **options)
    assert (
        [file.url for file in ad.files(folder, **options)]
        == urls
        == [f"{folder}{name}{n}.jsonl" for n in (0, 1)]
    )
    assert read(folder, **options) == rows(2)


@pytest.mark.parametrize("fault", [pytest.param("refused", marks=pytest.mark.slow), "reply lost"])
@pytest.mark.parametrize("parts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_request_is_retried(s3, requests, large, monkeypatch, fault, parts):
    monkeypatch.setattr("asyncdata.storage.retry.FIRST_PAUSE", 0.001)
    failed, samples = set(), large if parts else rows(2)

    async def around(name, send):
        if name.startswith(("get", "head", "list")):
            return await send()
        if (key := (name, asyncio.current_task())) in failed:
            failed.remove(key)
            return await send()
        failed.add(key)
        if fault == "reply lost":
            await send()
        raise aiohttp.ServerDisconnectedError

    requests.around = around
    for _ in range(2):
        urls = ad.write(samples, s3.url("{}.jsonl"), overwrite=True, **s3.options)
    assert read(urls, **s3.options) == samples and not uploads(s3)


def test_a_name_that_a_client_would_cut_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)  # So that nothing could be sent.
    with pytest.raises(ValueError, match="on Azure"):
        ad.write(rows(1), "az://container/a?versionid=1-{}.jsonl")


def test_transfer_says_for_how_long(s3, requests):
    async def around(name, send):
        if name == "put_object":
            raise aiohttp.ServerDisconnectedError
        return await send()

    requests.around = around
    with pytest.raises(ad.StorageError, match=r"Cannot write s3.*Gave up after"):
        ad.write(rows(1), s3.url("{}.jsonl"), **s3.using("auto", retry_for=0.1))


def test_a_put_is_conditional(s3, requests):
    async def around(name, send):
        if name == "put_object" and next(puts) == 1:  # Just after the record, and so after every check.
            s3.put("a.jsonl", b'{"n":7}\n')
        return await send()

    requests.around, puts = around, iter(range(9))
    with pytest.raises(FileExistsError, match="appeared meanwhile"):
        ad.write(rows(1), s3.url("a.jsonl"), **s3.options)
    assert read(s3.url(), **s3.options) == [{"n": 7}]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_writers_never_both_succeed(request, tmp_path, remote, overwrite):
    bucket = remote and request.getfixturevalue("s3")
    folder, options = (bucket.url(), bucket.options) if remote else (f"{tmp_path}/", {})
    if overwrite:
        ad.write(rows(4, "old"), folder + "{}.jsonl", max_count=1, **options)
    meeting = threading.Barrier(2)

    def samples(tag):
        meeting.wait(30)
        yield from rows(4, tag)

    def write(tag):
        source = samples(tag)
        try:
            ad.write(source, folder + "{}.jsonl", max_count=2, overwrite=overwrite, **options)
        except FileExistsError:
            next(source, None)  # The other waits for it, even if it was refused before it began.
            return None
        return tag

    with ThreadPoolExecutor(2) as pool:
        (winner,) = filter(None, pool.map(write, "ab"))
    assert read(folder, **options) == rows(4, winner)


@pytest.mark.parametrize("ending", [KeyboardInterrupt, pytest.param(ad.StorageError, marks=pytest.mark.slow)])
def test_no_upload_is_left_open(s3, requests, large, ending):
    async def around(name, send):
        if name != "upload_part":
            return await send()
        if ending is ad.StorageError:
            raise PermissionError
        if next(parts) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.Event().wait()

    requests.around, parts = around, iter(range(9))
    signal.siginterrupt(signal.SIGINT, False)  # As importing Polars leaves it.
    try:
        with pytest.raises(ending):
            ad.write(large, s3.url("{}.jsonl"), **s3.options)
    finally:
        signal.siginterrupt(signal.SIGINT, True)
    assert not uploads(s3)


def test_a_rerun_clears_the_uploads_of_a_kill(s3):
    for key in "0.jsonl", ".3.jsonl.0123456789abcdef.new", "other.jsonl":
        client(s3).call_s3("create_multipart_upload", Bucket=s3.bucket, Key=key)
    ad.write(rows(1), s3.url("{}.jsonl"), **s3.options)
    assert uploads(s3) == ["other.jsonl"]

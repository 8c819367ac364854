"""Arguments, patterns, and what is special about the local disk and other filesystems."""

import os
from pathlib import Path

import fsspec
import pytest
import servers
from storage_harness import DATA, fetched, listed, names, opened, read

import asyncdata as ad
from asyncdata.storage import scrub
from asyncdata.storage.backends import base

pytestmark = pytest.mark.anyio


def test_urls_may_be_paths_from_any_iterable(tmp_path):
    urls = [servers.Folder(tmp_path).put(name, b"") for name in "ba"]
    assert names(Path(urls[0])) == ["b"]
    assert names(url for url in [urls[0], Path(urls[1])]) == ["b", "a"]


@pytest.mark.parametrize("urls", [None, 3, b"a", [b"a"], [["a"]], {"a"}, {"train": "a"}, [], "", ["a", ""]])
def test_bad_urls_are_refused(urls):
    with pytest.raises((TypeError, ValueError), match=r"(?i)url"):
        ad.files(urls)


@pytest.mark.parametrize(
    "bad", [{"engine": "s3fs"}, {"retry_for": -1}, {"retry_for": "1"}, {"stall_timeout": 0}]
)
def test_a_bad_transfer_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        ad.Transfer(**bad)


@pytest.mark.parametrize(
    ("pattern", "expanded"),
    [
        ("{8..10}", "8 9 10"),
        ("{0..10}", " ".join(map(str, range(11)))),
        ("{008..10}", "008 009 010"),
        ("{a,b}-{1..2}", "a-1 a-2 b-1 b-2"),
        ("x{,.gz}", "x x.gz"),
        ("{a,b{1..2}}", "a b1 b2"),
        ("{x}{", "{x}{"),
    ],
)
def test_braces(pattern, expanded, tmp_path):
    for name in expanded.split():
        (tmp_path / name).touch()
    assert names(tmp_path / pattern) == expanded.split()


def test_a_vast_range_is_refused_before_it_is_spelled_out():
    with pytest.raises(ad.StorageError, match="stands for over"):
        listed("{0..99999999999999999999999}.tar")


def test_secrets_are_scrubbed():
    options = {"client_kwargs": {"aws_session_token": "from-options"}, "endpoint_url": "http://localhost"}
    text = f"from-options {servers.KEY} http://localhost/a?sig=1"
    assert scrub(text, options) == "... ... http://localhost/a?..."


def test_ways_to_spell_a_path(tmp_path, monkeypatch):
    folder = servers.Folder(tmp_path / "odd[1]")
    url = folder.put("d/a.txt", b"a")
    monkeypatch.chdir(folder.path)
    monkeypatch.setenv("HOME", str(folder.path))
    for spelling in ("d", ".", "./d/", "d/*.txt", "*/a.txt", "~/d", "d/../d/a.txt", f"file://{url}"):
        assert [file.url for file in listed(spelling)] == [url]
    for spelling in ("d/a.txt", "~/d/a.txt", f"file://{url}"):
        assert fetched(spelling) == [b"a"]


def test_links_and_pipes(tmp_path):
    folder = servers.Folder(tmp_path)
    folder.put("elsewhere/a", b"a")
    folder.put("d/b", b"b")
    for name, target in [("linked", "../elsewhere"), ("loop", "."), ("broken", "nowhere")]:
        (tmp_path / "d" / name).symlink_to(target)
    os.mkfifo(tmp_path / "d/pipe")
    assert names(folder.url("d")) == ["b", "broken", "linked/a"]
    for name, words in [("broken", "does not exist"), ("pipe", "regular file"), ("loop", "regular file")]:
        with pytest.raises(ad.StorageError, match=f"d/{name}: .*{words}"):
            fetched(folder.url(f"d/{name}"))


async def test_a_file_rewritten_within_one_read(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_PIECE", 1000)
    folder = servers.Folder(tmp_path)
    async with opened() as storage:
        (file,) = await storage.list([folder.put("a", DATA[:5000])])
        assert await read(storage, file, 500, 4500) == DATA[500:4500]
        with pytest.raises(ad.StorageError, match=r"at byte 1,000: .*replaced"):
            async for _ in storage.read(file):
                folder.put("a", DATA[1:5001])


async def test_another_fsspec_filesystem(tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{root}/d/a.bin": DATA, f"{root}/d/e/b.bin": b"", f"{root}/d/.hidden": b""})
    async with opened() as storage:
        assert names(f"{root}/d/*.bin") == ["a.bin"]
        file, empty = await storage.list([f"{root}/d"])
        assert await read(storage, file, 5, 50) == DATA[5:50] and await storage.get(empty.url) == b""
        memory.pipe(file.url, DATA[::-1])
        with pytest.raises(ad.StorageError, match="replaced"):
            await storage.get(file)
    memory.rm(root, recursive=True)
    with pytest.raises(ad.StorageError, match=r"s33://a/.*Protocol not known"):
        listed("s33://a/")

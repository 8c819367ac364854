"""Listings that are split, merged and held compactly, and brackets in patterns."""

import asyncio
import logging
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from bisect import bisect_right

import pytest
import servers
from storage_harness import listed, listing_of

import asyncdata as ad
from asyncdata.storage import listing, retry, search
from asyncdata.storage.backends.base import FileInfo

pytestmark = pytest.mark.anyio

ROOT = "s3://b/d/"
_rng = random.Random(0)
KEYS = {
    "counted": [f"img-{i:07}.jpg" for i in range(10_000)],
    "unpadded": [str(i) for i in range(10_000)],  # Some are named just as the points of a split.
    "hashed": [_rng.randbytes(8).hex() for _ in range(10_000)],
    "folders": [f"n{i // 130:04}/{_rng.randrange(10**9)}-{i}" for i in range(10_000)],
    "accented": [f"é {i:05}" for i in range(10_000)],
}


class Pages:
    """A store that lists 100 keys at a time."""

    def __init__(self, keys, seeks=True, arrange=list):
        self.urls, self.seeks, self.arrange = sorted(ROOT + key for key in keys), seeks, arrange
        self.requests = self.scans = self.most = 0

    async def scan(self, query, after=""):
        self.scans += 1
        self.most = max(self.most, self.scans)
        try:
            rest = self.arrange(self.urls[bisect_right(self.urls, after) if self.seeks else 0 :])
            for start in range(0, len(rest) or 1, 100):
                self.requests += 1
                for _ in range(20):
                    await asyncio.sleep(0)
                yield [
                    FileInfo(url, len(url), f'"{len(url):032}"', 1.8e9) for url in rest[start : start + 100]
                ]
        finally:
            self.scans -= 1

    async def listing(self):
        finder = search.Search(self, lambda count: None)
        await finder.find([ROOT])
        return finder.listing()


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(search, "_SPLIT_ABOVE", 300)


@pytest.mark.parametrize("kind", KEYS)
async def test_a_split_listing_has_each_file_once(kind):
    store = Pages(KEYS[kind])
    assert [file.url for file in await store.listing()] == store.urls
    assert store.most >= (1 if kind == "accented" else 4) and store.requests < 170


async def test_a_store_that_cannot_start_from_a_key():
    store = Pages(KEYS["counted"], seeks=False)
    assert [file.url for file in await store.listing()] == store.urls
    assert store.requests < 300


@pytest.mark.parametrize("orderly", [0, 700])
async def test_a_store_that_lists_in_no_order(orderly):
    def arrange(urls):
        return urls[:orderly] + random.Random(0).sample(urls[orderly:], len(urls[orderly:]))

    store = Pages(KEYS["hashed"][:4000], arrange=arrange)
    assert [file.url for file in await store.listing()] == store.urls


async def test_a_listing_never_holds_an_object_for_each_file(monkeypatch):
    monkeypatch.setattr(listing, "STEP", 100)
    store = Pages(f"photos/train/image-{i:030}.jpeg" for i in range(20_000))
    tracemalloc.start()
    try:
        found = await store.listing()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found) == 20_000 and peak < 20_000 * 170


def test_a_summary_does_not_depend_on_the_steps_it_is_made_in(monkeypatch):
    entries = [FileInfo(f"{ROOT}{i // 4}/{i}\udc80", i or None, f"v{i}", i) for i in range(10)]
    whole = listing_of(entries, ROOT).summary()
    monkeypatch.setattr(listing, "STEP", 3)
    assert listing_of(entries, ROOT).summary() == whole


def test_progress_is_logged(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(retry, "WARN_AFTER", 0)
    caplog.set_level(logging.INFO, "asyncdata")
    for i in range(1200):
        (tmp_path / str(i)).touch()
    listed(tmp_path)
    assert all(f"Still listing {tmp_path}: {count} files" in caplog.text for count in ("1,000", "1,200"))


ENDLESS = """
import itertools
import asyncdata as ad
from asyncdata.storage.backends.base import FileInfo
from asyncdata.storage.backends.local import Local

async def scan(self, query, after):
    for page in itertools.count():
        if page == 3:
            print("listing", flush=True)
        yield [FileInfo(f"{query.folder}{page}", 1, "v", 0)]

Local.scan = scan
try:
    list(ad.files("./"))
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_ends_a_listing():
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){ENDLESS}"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "listing\n"
            os.kill(child.pid, signal.SIGINT)
            assert child.communicate(timeout=30)[0] == "interrupted\n" and child.returncode == 0
        finally:
            child.kill()


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_brackets_are_a_class_unless_a_name_has_them(kind, tmp_path, request):
    store = servers.Folder(tmp_path) if kind == "local" else request.getfixturevalue("s3")
    for name in ["d/a", "d/b", "d/c", "d/[bc]", "e[1]/x1", "e[1]/x2", "e1/x1", "f/y[1]", "f/y1", "f/*[1]z"]:
        store.put(name, b"x")
    for pattern, found in {
        "d/[ab]": "d/a d/b",
        "d/[a-c]": "d/a d/b d/c",
        "d/[!a]": "d/b d/c",
        "d/[^a]": "d/b d/c",
        "d/[bc]": "d/[bc]",
        "e[1]": "e[1]/x1 e[1]/x2",
        "e[1]/*": "e[1]/x1 e[1]/x2",
        "e[1]/x[2-9]": "e[1]/x2",
        "e[12]/*": "e1/x1",
        "*/y[1]": "f/y[1]",
        "*/y[12]": "f/y1",
        "f/*[1]z": "f/*[1]z",
    }.items():
        urls = [file.url for file in listed(store.url(pattern), **store.options)]
        assert urls == [store.url(name) for name in found.split()], pattern
    with pytest.raises(ad.StorageError, match="No file matches"):
        listed(store.url("d/[xy]"), **store.options)

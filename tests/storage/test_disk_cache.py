"""The disk cache gives the right bytes whatever happens to it, and saves every download that it can."""

import asyncio
import contextlib
import fcntl
import itertools
import os
import random
import resource
import shutil
import sys
import threading
from dataclasses import replace
from subprocess import PIPE

import pytest

import asyncdata as ad
from asyncdata.runtime.loop import Resources
from asyncdata.storage.cache import BLOCK, DiskCache

pytestmark = pytest.mark.anyio

DATA = random.Random(0).randbytes(3 * BLOCK + 1000)
FILE = ad.File("s3://bucket/a", size=len(DATA), version="1")

PROGRAM = """
import asyncio, random, sys
import asyncdata as ad
from asyncdata.runtime.loop import Resources
from asyncdata.storage.cache import BLOCK, DiskCache

data = random.Random(0).randbytes(3 * BLOCK + 1000)

async def fetch(file, start, stop):
    yield memoryview(data)[:BLOCK]
    print("halfway", flush=True)
    sys.stdin.readline()
    yield memoryview(data)[BLOCK:]

async def main():
    cache = DiskCache.of(Resources(), ad.Transfer(cache_dir=sys.argv[1]))
    async for _ in cache.read(ad.File("s3://bucket/a", size=len(data), version="1"), 0, None, fetch):
        pass

asyncio.run(main())
"""


class Origin:
    """A store with one content, which counts the bytes that it sends."""

    def __init__(self, data=DATA):
        self.data, self.sent = data, 0

    async def read(self, file, start, stop):
        assert start < len(self.data) or not start, "416: range not satisfiable"
        view = memoryview(self.data)[start:stop]
        for at in range(0, len(view), 300_000):
            await asyncio.sleep(0)
            self.sent += len(piece := view[at : at + 300_000])
            yield piece

    async def get(self, file):
        self.sent += len(self.data)
        return self.data

    async def through(self, cache, file=FILE, start=0, stop=None):
        return b"".join([piece async for piece in cache.read(file, start, stop, self.read)])


@pytest.fixture
async def make(tmp_path):
    async with contextlib.AsyncExitStack() as stack:

        def make(**options):
            stack.push_async_callback((resources := Resources()).aclose)
            return DiskCache.of(
                resources, ad.Transfer(**{"cache_dir": tmp_path, "stall_timeout": 600, **options})
            )

        yield make


@pytest.fixture
async def other(tmp_path):
    """Another process, which has stored the first block of `FILE` and is downloading the rest."""
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PROGRAM, tmp_path, stdin=PIPE, stdout=PIPE
    )
    try:
        assert await child.stdout.readline() == b"halfway\n"
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate()


def entries(folder):
    return sorted(folder.glob("*/??/*"))


def used(folder):
    return sum(path.stat().st_size for path in entries(folder))


@pytest.mark.parametrize("size", [0, 1, BLOCK, 2 * BLOCK, len(DATA)])
@pytest.mark.parametrize("known", [True, False])
async def test_ranges_with_any_edges_are_downloaded_once(make, size, known):
    origin, file = Origin(DATA[:size]), replace(FILE, size=size if known else None)
    assert await origin.through(make(), file) == DATA[:size]
    cache = make()
    edges = [edge for edge in (0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK) if edge <= size]
    for start, stop in itertools.product(edges, [*edges, size + 5, None]):
        assert await origin.through(cache, file, start, stop) == DATA[:size][start:stop]
    assert await cache.get(file, origin.get) == DATA[:size]
    assert origin.sent == size


async def test_neighbouring_ranges_share_their_blocks(make, monkeypatch):
    monkeypatch.setattr("asyncdata.storage.cache.reader._MOST_AT_ONCE", 2 * BLOCK)
    origin, cache = Origin(), make()
    edges = [0, 10, 700_000, 3 * BLOCK + 1, len(DATA)]
    parts = await asyncio.gather(*(origin.through(cache, FILE, *span) for span in itertools.pairwise(edges)))
    assert b"".join(parts) == DATA
    assert origin.sent == len(DATA)


async def test_only_the_same_version_of_the_same_object_is_served(make):
    cache, small = make(), replace(FILE, size=3)
    files = [small, replace(small, version="2"), replace(small, url="s3://bucket/b")]
    for n, file in enumerate([*files, *[replace(small, version=None)] * 2]):
        assert await cache.get(file, Origin(b"%03d" % n).get) == b"%03d" % n
        assert await Origin(b"%03d" % n).through(cache, file) == b"%03d" % n
    assert await cache.get(small, Origin(b"new").get) == b"000"


async def test_nothing_of_a_url_reaches_the_disk(make, tmp_path):
    url = "https://me:hunter2@127.0.0.1/../../hunter2?sig=hunter2"
    await Origin().through(make(), replace(FILE, url=url, version="../hunter2"))
    assert os.listdir(tmp_path) == ["asyncdata-2"]
    for path in tmp_path.rglob("*"):
        assert "hunter2" not in path.name and not path.stat().st_mode & 0o077
        assert path.is_dir() or b"hunter2" not in path.read_bytes()


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "zeros", "grow", "swap", "delete"])
async def test_a_damaged_entry_is_downloaded_again(make, tmp_path, damage, known):
    origin, cache, file = Origin(DATA[: 2 * BLOCK]), make(), replace(FILE, size=2 * BLOCK if known else None)
    await origin.through(cache, file)
    paths = entries(tmp_path)
    for path, another in itertools.pairwise([*paths, paths[0]]):
        good = path.read_bytes()
        spoilt = {"flip": bytes([good[0] ^ 1]) + good[1:], "cut": good[:-1], "zeros": bytes(len(good))}
        spoilt |= {"swap": another.read_bytes(), "grow": b"x" + good}
        path.unlink() if damage == "delete" else path.write_bytes(spoilt.get(damage, b""))
        assert await origin.through(cache, file) == origin.data
        assert path.read_bytes() == good


async def test_the_bound_holds_for_all_users_and_spares_other_files(make, tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    caches, origin = [make(cache_size="5MiB") for _ in range(3)], Origin()
    for ledger in (None, b"", b"\xff" * 5000):
        if ledger is not None:
            (tmp_path / "asyncdata-2/ledger").write_bytes(ledger)
        reads = (origin.through(cache, replace(FILE, version=os.urandom(8).hex())) for cache in caches)
        assert await asyncio.gather(*reads) == [DATA] * 3
        assert 3 * BLOCK < used(tmp_path) <= 5 * BLOCK
    assert (tmp_path / "mine.txt").read_text() == "keep"


async def test_the_default_bound_is_half_of_the_room(make, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=5 * BLOCK - used(tmp_path)))
    assert await Origin().through(make()) == DATA
    assert BLOCK < used(tmp_path) <= 2.5 * BLOCK


async def test_the_folder_may_be_deleted_while_in_use(make, tmp_path):
    origin, cache = Origin(), make()
    await origin.through(cache)
    shutil.rmtree(tmp_path)
    assert [await origin.through(cache), await origin.through(cache)] == [DATA] * 2
    assert origin.sent == 2 * len(DATA)


async def test_a_disk_that_refuses_costs_one_warning(make, tmp_path, caplog):
    origin, cache = Origin(), make()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK, limits[1]))
    try:
        assert await origin.through(cache) == DATA
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caplog.text.count("Cannot add to the cache") == 1
    assert len(entries(tmp_path)) == 1
    assert await origin.through(cache) == DATA
    assert len(entries(tmp_path)) == 4


async def test_another_processs_download_is_waited_for(make, other):
    origin, cache = Origin(), make()
    reading = asyncio.create_task(origin.through(cache))
    assert not (await asyncio.wait([reading], timeout=0.1))[0]
    await other.communicate(b"\n")
    assert await reading == DATA
    assert origin.sent == 0


async def test_a_killed_process_is_not_waited_for(make, other):
    origin = Origin()
    reading = asyncio.create_task(origin.through(make()))
    other.kill()
    assert await reading == DATA
    assert origin.sent == len(DATA) - BLOCK
    await other.wait()


async def test_a_stuck_process_is_waited_for_no_longer_than_stall_timeout(make, other, tmp_path, caplog):
    with open(tmp_path / "asyncdata-2/ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert await Origin().through(make(stall_timeout=0.05)) == DATA
    assert "another process keeps it locked" in caplog.text


async def test_a_failed_cancelled_or_paused_read_holds_nobody_up(make):
    async def short(file, start, stop):
        yield memoryview(DATA)[start : start + 5]

    cache, origin = make(), Origin()
    with pytest.raises(ad.StorageError, match="ended at byte 5"):
        await anext(cache.read(FILE, 0, None, short))
    for steps in range(20):
        reading = asyncio.create_task(origin.through(cache, file := replace(FILE, version=f"v{steps}")))
        for _ in range(steps):
            await asyncio.sleep(0)
        reading.cancel()
        assert await origin.through(cache, file, 0, 5) == DATA[:5]
    async with contextlib.aclosing(cache.read(FILE, 0, None, origin.read)) as paused:
        await anext(paused)
        assert await origin.through(cache) == DATA


async def test_the_loop_does_no_disk_io(make, monkeypatch):
    threads = set()

    def watched(call):
        return lambda *args, **kwargs: threads.add(threading.current_thread()) or call(*args, **kwargs)

    with monkeypatch.context() as patch:
        for module, name in [(os, "open"), (os, "mkdir"), (os, "fstat"), (os, "scandir"), (fcntl, "lockf")]:
            patch.setattr(module, name, watched(getattr(module, name)))
        await Origin().through(cache := make(cache_size="2MiB"))
        await cache.get(FILE, Origin().get)
    assert threads and threading.current_thread() not in threads


async def test_a_cache_dir_that_cannot_be_made_is_an_error(make, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ad.StorageError, match="cache_dir: Not a directory"):
        await Origin().through(make(cache_dir=tmp_path / "file"))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"cache_size": "1GB"}, "needs a cache_dir"),
        ({"cache_dir": "a", "cache_size": 100}, "at least 2 MiB"),
        ({"cache_dir": "a", "cache_size": "lots"}, "must be a size"),
        ({"cache_dir": "s3://bucket/a"}, "on this machine"),
        ({"cache_dir": ""}, "on this machine"),
        ({"cache_dir": True}, "must be a path"),
    ],
)
def test_bad_settings_are_refused(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        ad.Transfer(**options)


def test_a_second_epoch_fetches_no_data_until_an_object_changes(faulty_s3, tmp_path):
    lines = [f"{n} {'x' * 999}" for n in range(2500)]
    url = faulty_s3.put("a.txt", "\n".join(lines).encode())
    pipeline = ad.read(url, **faulty_s3.using("auto", cache_dir=tmp_path))
    assert list(pipeline) == lines
    assert faulty_s3.requests("get")
    with ad.Loader(pipeline, memory="3MB", lanes=3) as loader:
        assert sorted(loader) == sorted(lines)
    assert not faulty_s3.requests("get")
    faulty_s3.put("a.txt", "\n".join(lines[::-1]).encode())
    assert list(pipeline) == lines[::-1]


def test_listed_loose_objects_are_fetched_once(faulty_s3, tmp_path):
    for n in range(3):
        faulty_s3.put(f"{n}.bin", b"%d" % n)
    pipeline = ad.files(faulty_s3.url(), **faulty_s3.using("auto", cache_dir=tmp_path)) | ad.fetch()
    for downloads in (3, 0):
        assert sorted(blob.data for blob in pipeline) == [b"0", b"1", b"2"]
        assert len(faulty_s3.requests("get")) == downloads


def test_an_unlisted_url_is_never_served_stale(s3, tmp_path):
    pipeline = ad.items([s3.url("a")]) | ad.fetch(**s3.using("auto", cache_dir=tmp_path))
    for data in (b"old", b"new"):
        s3.put("a", data)
        assert [blob.data for blob in pipeline] == [data]


def test_plain_urls_are_fetched_once_until_they_are_replaced(faulty_s3, tmp_path):
    faulty_s3.put("a", b"old")
    options = {**faulty_s3.options, "transfer": ad.Transfer(cache_dir=tmp_path)}
    pipeline = ad.items([faulty_s3.url("a")]) | ad.fetch(**options) | ad.map(lambda blob: blob.data)
    assert list(pipeline) == [b"old"]
    faulty_s3.requests()
    assert list(pipeline) == [b"old"]
    assert [request["on"] for request in faulty_s3.requests()] == ["head"]
    faulty_s3.put("a", b"new")
    assert list(pipeline) == [b"new"]

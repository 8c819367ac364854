"""Hedging, backing off and long waits."""

import asyncio
import contextlib
import io
import logging
import random
import tarfile
from collections import Counter

import pytest
from storage_harness import DATA, opened, read

import asyncdata as ad
from asyncdata.storage import retry
from asyncdata.storage.backends.base import Backend, Fault, FaultKind, Reply, from_status

pytestmark = pytest.mark.anyio


def shard(number):
    rng, out = random.Random(number), io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for i in range(5):
            header = tarfile.TarInfo(f"{number}-{i}.bin")
            header.size = 3000
            tar.addfile(header, io.BytesIO(rng.randbytes(3000)))
    return out.getvalue()


@pytest.mark.parametrize("engine", ["obstore", "fsspec"])
@pytest.mark.quick_cases(1)
def test_a_bad_network_gives_the_batches_of_a_clean_one(faulty_s3, engine, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.002)
    monkeypatch.setattr(retry, "FIRST_CONTACT", 60)
    monkeypatch.setattr(retry, "NEVER_LATE_BEFORE", 0.05)
    for number in range(12):
        faulty_s3.put(f"{number:02}.tar", shard(number))
    url, options = faulty_s3.url(), faulty_s3.using(engine, stall_timeout=1.5)
    for source, count in [
        (ad.read(url, shuffle_files=True, **options), 60),
        (ad.files(url, shuffle=True, **options) | ad.fetch(), 12),
    ]:
        runs = []
        for shares in [{503: 0}, {503: 0.2, "cut": 0.1, "stall": 0.05}]:
            faulty_s3.heal()
            faulty_s3.spoil(shares, seed=2403)  # Its first dozen draws hold each fault.
            with ad.Loader(source | ad.shuffle(8) | ad.batch(4), seed=0) as loader:
                runs.append(list(loader))
        assert runs[1] == runs[0] and sum(map(len, runs[0])) == count
        assert {request["fault"] for request in faulty_s3.requests()} == {None, 503, "cut", "stall"}


class Scripted(Backend):
    """Each request awaits `script(name, attempt)`, and then gives the file's name as its bytes."""

    gets_whole = True
    scan = stat = None

    def __init__(self, script):
        self.script, self.attempts, self.open_now = script, Counter(), 0

    @contextlib.asynccontextmanager
    async def open(self, file, start, stop, wary):
        async def pieces():
            yield name.encode()

        name = file.url.rpartition("/")[2]
        self.attempts[name] += 1
        self.open_now += 1
        try:
            await self.script(name, self.attempts[name])
            yield Reply(len(name), "v", pieces())
        finally:
            self.open_now -= 1


@contextlib.asynccontextmanager
async def scripted(script, way="get"):
    async def download(name):
        file = ad.File(f"s3://b/{name}")
        return (await (storage.get(file) if way == "get" else read(storage, file))).decode()

    async with opened() as storage, asyncio.timeout(30):
        backend = storage._backends.ready["s3://b"] = Scripted(script)
        yield download, backend


async def never():
    await asyncio.Event().wait()


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(retry, "NEVER_LATE_BEFORE", 0.005)
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.002)


@pytest.mark.parametrize("way", ["get", "read"])
async def test_stragglers_are_overtaken_by_copies(hasty, way):
    async def script(name, attempt):
        if attempt <= {"7": 1, "50": 2, "99": 1}.get(name, 0):
            await never()
        if (name, attempt) == ("99", 2):
            raise from_status(500)

    async def checked(name):
        result = await download(name)
        assert not asyncio.current_task().cancelling()
        return result

    names = list(map(str, range(200)))
    async with scripted(script, way) as (download, backend):
        assert await asyncio.gather(*map(checked, names)) == names
        assert {name: n for name, n in backend.attempts.items() if n > 1} == {"7": 2, "50": 3, "99": 3}
        assert backend.open_now == 0


async def test_copies_are_rationed_and_end_with_their_request(hasty):
    async def script(name, attempt):
        if name.startswith("late"):
            await never()

    async with scripted(script) as (download, backend):
        await asyncio.gather(*map(download, range(210)))
        tasks = [asyncio.create_task(download(f"late{i}")) for i in range(100)]
        while backend.open_now < 116:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)
        assert backend.open_now == 116
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks) and backend.open_now == 0


async def test_a_winning_copy_does_not_swallow_a_cancellation(hasty):
    async def script(name, attempt):
        if (name, attempt) == ("late", 1):
            try:
                await never()
            finally:
                task.cancel()

    async with scripted(script) as (download, _):
        await asyncio.gather(*map(download, range(50)))
        await asyncio.wait([task := asyncio.create_task(download("late"))])
        assert task.cancelled()


@pytest.mark.parametrize("way", ["get", "read"])
async def test_concurrency_falls_under_503s_and_recovers(hasty, way, monkeypatch):
    monkeypatch.setattr(retry, "NEVER_LATE_BEFORE", 60)
    capacity, serving, most = 8, 0, 0

    async def script(name, attempt):
        nonlocal serving, most
        if serving >= capacity:
            await asyncio.sleep(0)
            raise Fault(FaultKind.BUSY)
        serving += 1
        most = max(most, serving)
        for _ in range(5):
            await asyncio.sleep(0)
        serving -= 1

    async with scripted(script, way) as (download, backend):
        await asyncio.gather(*map(download, range(100)))
        backend.attempts.clear()
        await asyncio.gather(*map(download, range(1000)))
        assert 1000 < backend.attempts.total() < 1250
        capacity = 10**6
        await asyncio.gather(*map(download, range(1500)))
        assert most > 100


async def test_a_cancelled_waiter_keeps_no_place():
    async def hold():
        admitted.append(asyncio.current_task())
        await release.wait()

    async def send(count):
        tasks = [asyncio.create_task(throttle.send("get", hold)) for _ in range(count)]
        await asyncio.sleep(0)
        return tasks

    throttle, release, admitted = retry.Throttle(hedged=False), asyncio.Event(), []
    for _ in range(100):
        throttle.refused()
    holders, waiters = await send(retry.LEAST_LIMIT), await send(2)
    waiters[0].cancel()
    holders[0].cancel()
    await asyncio.sleep(0)
    waiters[1].cancel()  # It has just been given the place.
    await asyncio.wait(waiters)
    later = await send(2)
    assert admitted == [*holders, later[0]]
    release.set()
    await asyncio.wait([*holders, *later])


@pytest.mark.parametrize("wait", ["get", "body", "list"])
async def test_a_long_wait_says_what_it_is_for(faulty_s3, wait, caplog, monkeypatch):
    url = faulty_s3.put("d/a.bin", DATA)
    monkeypatch.setattr(retry, "WARN_AFTER", 0.05)
    async with opened(**faulty_s3.using("fsspec")) as storage, asyncio.timeout(20):
        (file,) = await storage.list([url])
        storage._watchdog._quiet_until = 0  # Connecting may itself have been a long wait.
        caplog.clear()
        caplog.set_level(logging.DEBUG, "asyncdata")
        faulty_s3.fail("stall", on="any", after=1000 if wait == "body" else None)
        job, words = {
            "get": (lambda: storage.get(file), f"read {url} after"),
            "body": (lambda: read(storage, file), f"read {url} at byte 1,000 after"),
            "list": (lambda: storage.list([faulty_s3.url("d/")]), f"list {faulty_s3.url('d/')} after"),
        }[wait]
        task = asyncio.create_task(job())
        while f"Still waiting to {words}" not in caplog.text:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1


async def test_the_cache_serves_remote_files_only(faulty_s3, tmp_path):
    (tmp_path / "local").write_bytes(DATA)
    urls = [str(tmp_path / "local"), faulty_s3.put("a", DATA), faulty_s3.put("b", DATA)]
    async with opened(**faulty_s3.using("obstore", cache_dir=tmp_path / "cache")) as storage:
        local, a, b = await storage.list(urls)
        assert await storage.get(local) == await read(storage, local) == DATA
        assert not (tmp_path / "cache").exists()
        for _ in range(2):
            assert await storage.get(a) == await read(storage, b) == DATA
    assert len(faulty_s3.requests("get")) == 2

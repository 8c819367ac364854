"""Retries, stalls and refusals, with both S3 engines."""

import asyncio
import logging
import socket
import traceback

import psutil
import pytest
import servers
from storage_harness import DATA, fetched, listed, names, opened, read

import asyncdata as ad
from asyncdata.storage import retry

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["obstore", "fsspec"])
def engine(request, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.002)
    monkeypatch.setattr(retry, "FIRST_CONTACT", 60)  # A busy machine may trip a short stall_timeout.
    return request.param


@pytest.mark.parametrize("fault", [503, 500, 429, "cut", "short", "stall"])
async def test_a_passing_fault_changes_nothing(faulty_s3, engine, fault):
    url = faulty_s3.put("a.bin", DATA)
    async with opened(**faulty_s3.using(engine, stall_timeout=0.2 if fault == "stall" else 30)) as storage:
        (file,) = await storage.list([url])
        faulty_s3.fail(fault)
        assert await read(storage, file, 10, 250_000) == DATA[10:250_000]
        faulty_s3.fail(fault, 2)
        assert await storage.get(file) == DATA
    assert sum(request["fault"] == fault for request in faulty_s3.requests()) == 3


@pytest.mark.parametrize("fault", [503, "cut", "stall"])
async def test_a_listing_is_retried(faulty_s3, engine, fault):
    faulty_s3.put("d/a.bin", b"a")
    async with opened(**faulty_s3.using(engine, stall_timeout=0.2 if fault == "stall" else 30)) as storage:
        await storage.list([faulty_s3.url("d/")])
        faulty_s3.fail(fault, 2, on="list")
        assert [file.name for file in await storage.list([faulty_s3.url("d/")])] == ["a.bin"]
    assert sum(request["fault"] == fault for request in faulty_s3.requests()) == 2


@pytest.mark.parametrize("fault", ["cut", "stall"])
async def test_a_read_goes_on_from_where_it_broke(faulty_s3, engine, fault):
    faulty_s3.put("a.bin", DATA[:3000])
    async with opened(**faulty_s3.using(engine, stall_timeout=0.2)) as storage:
        (file,) = await storage.list([faulty_s3.url()])
        faulty_s3.fail(fault, None, after=1000)
        assert await read(storage, file) == DATA[:3000]
    ranges = {request["range"] for request in faulty_s3.requests("get")}
    assert ranges == {"bytes=0-2999", "bytes=1000-2999", "bytes=2000-2999"}


async def test_an_unlisted_file_is_pinned_by_its_first_reply(faulty_s3, engine):
    url = faulty_s3.put("a.bin", DATA)
    faulty_s3.fail("cut", 2, after=1000)
    async with opened(**faulty_s3.using(engine)) as storage:
        with pytest.raises(ad.StorageError, match="replaced"):
            async for _ in storage.read(ad.File(url)):
                faulty_s3.put("a.bin", DATA[::-1])


async def test_a_server_that_ignores_if_match_is_caught(faulty_s3, engine):
    async with opened(**faulty_s3.using(engine)) as storage:
        (file,) = await storage.list([faulty_s3.put("a.bin", DATA)])
        faulty_s3.fail("unconditional", None)
        faulty_s3.put("a.bin", DATA[::-1])
        with pytest.raises(ad.StorageError, match="replaced"):
            await storage.get(file)
        with pytest.raises(ad.StorageError, match="replaced"):
            await read(storage, file, 10, 20)


async def test_a_range_is_cut_out_of_a_reply_that_ignores_it(faulty_s3, engine):
    async with opened(**faulty_s3.using(engine)) as storage:
        (file,) = await storage.list([faulty_s3.put("a.bin", DATA)])
        faulty_s3.fail("unranged", None)
        assert await read(storage, file, 10, 20) == DATA[10:20]


def test_only_one_layer_retries(faulty_s3, engine):
    url = faulty_s3.put("a.bin", DATA)
    faulty_s3.fail(503, None)
    with pytest.raises(ad.StorageError, match=r"a\.bin.*503 SlowDown"):
        fetched(url, **faulty_s3.using(engine, retry_for=0))
    assert len(faulty_s3.requests()) == 1


async def test_a_lasting_fault_warns_once_and_then_raises(faulty_s3, engine, caplog, monkeypatch):
    monkeypatch.setattr(retry, "WARN_AFTER", 0)
    url = faulty_s3.put("a.bin", DATA)
    faulty_s3.fail(503, None)
    async with opened(**faulty_s3.using(engine, retry_for=0.2)) as storage:
        errors = await asyncio.gather(*(storage.get(url) for _ in range(3)), return_exceptions=True)
    assert all(type(error) is ad.StorageError and "Gave up after" in str(error) for error in errors)
    assert [record.levelno for record in caplog.records if record.name == "asyncdata"] == [logging.WARNING]


async def test_denied_access_is_final_and_shows_no_credentials(faulty_s3, engine):
    url = faulty_s3.put("a.bin", DATA)
    faulty_s3.fail(403, None, on="any")
    async with opened(**faulty_s3.using(engine)) as storage:
        for attempt in (storage.get(url), storage.list([faulty_s3.url()]), storage.list([url])):
            with pytest.raises(ad.StorageError, match=f"{faulty_s3.bucket}.*access is denied") as caught:
                await attempt
            shown = "".join(traceback.format_exception(caught.value))
            assert servers.KEY not in shown and servers.SECRET not in shown
    assert len(faulty_s3.requests("get")) == 1


def test_a_missing_bucket(s3, engine):
    for url in ("s3://absent", "s3://absent/a.tar", "s3://absent/*.tar", "s3://absent/{0..9}.tar"):
        with pytest.raises(ad.StorageError, match=r"s3://absent.*no such bucket"):
            listed(url, **s3.using(engine))


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_a_dead_endpoint_is_not_retried_for_long(engine, listening, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_CONTACT", 0.05)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        address = f"127.0.0.1:{dead.getsockname()[1]}"
        options = {"endpoint_url": f"http://{address}"}
        transfer = ad.Transfer(engine, 10**6, 0.2 if listening else 30)
        words = "stall_timeout" if listening else f"cannot be reached.*{address}"
        with pytest.raises(ad.StorageError, match=f"s3://photos.*{words}"):
            listed("s3://photos/", storage_options=options, transfer=transfer)


async def test_a_server_that_has_answered_gets_all_of_retry_for(faulty_s3, engine, monkeypatch):
    url = faulty_s3.put("a.bin", b"a")
    async with opened(**faulty_s3.using(engine, stall_timeout=0.2)) as storage:
        await storage.get(url)  # On a busy machine, this first contact may itself time out.
        monkeypatch.setattr(retry, "FIRST_CONTACT", 0)
        async with opened(**faulty_s3.using(engine)) as new:
            faulty_s3.fail(503, 3)
            assert await new.get(url) == b"a"
        faulty_s3.fail("stall")
        assert await storage.get(url) == b"a"


def test_a_brace_range_costs_one_listing_or_no_right_to_list(faulty_s3, engine):
    for i in range(12):
        faulty_s3.put(f"x-{i:02}.tar", b"x")
    url, options = faulty_s3.url("x-{00..11}.tar"), faulty_s3.using(engine)
    listing = listed(url, **options)
    assert [request["on"] for request in faulty_s3.requests()] == ["list"]
    faulty_s3.fail(403, None, on="list")
    assert listed(url, **options) == listing


@pytest.mark.slow
def test_a_long_listing_goes_on_after_its_last_page(faulty_s3):
    wanted = [f"{i:04}" for i in range(1010)]
    for name in wanted:
        faulty_s3.put(f"d/{name}", b"x")
    for engine in ("obstore", "fsspec"):
        faulty_s3.fail(500, on="list", skip=1)
        assert names(faulty_s3.url("d/"), **faulty_s3.using(engine)) == wanted
        *_, last = requests = faulty_s3.requests("list")
        assert len(requests) == 3 and "start-after=d%2F0999" in last["path"]


@pytest.mark.parametrize("after", [0, 20, 39, None])
def test_a_listing_page_that_is_cut_inside_a_sound_reply_is_asked_for_again(faulty_s3, engine, after):
    for name in "abc":
        faulty_s3.put(f"d/{name}", b"x")
    faulty_s3.fail("short", on="list", after=after)
    assert names(faulty_s3.url("d/"), **faulty_s3.using(engine)) == ["a", "b", "c"]


async def test_an_error_that_lives_on_keeps_no_connection_open(faulty_s3):
    def connections():
        port = int(faulty_s3.endpoint.rpartition(":")[2])
        return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]

    url, before = faulty_s3.put("d/empty", b""), connections()
    faulty_s3.fail(403, None, on="any")
    async with opened(**faulty_s3.using("obstore")) as storage:
        calls = storage.list([faulty_s3.url("d/")]), read(storage, ad.File(url)), storage.get(url)
        errors = await asyncio.gather(*calls, return_exceptions=True)
    async with asyncio.timeout(20):
        while set(connections()) - set(before):
            await asyncio.sleep(0.01)
    assert all(isinstance(error, ad.StorageError) for error in errors)

"""Which client serves S3, with which credentials, and what it leaves behind."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest
from storage_harness import DATA, fetched, listed, opened, read

import asyncdata as ad
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.signals import stop
from asyncdata.storage import Storage
from asyncdata.storage.backends.s3_settings import S3Settings

pytestmark = pytest.mark.anyio


def clients(bucket):
    agents = [request["headers"]["user-agent"] for request in bucket.requests("get")]
    return {"s3fs" if "botocore" in agent.lower() else "obstore" for agent in agents}


def run(script, bucket):
    env = {**os.environ, **bucket.env, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-W", "ignore:This process", "-c", script, bucket.url()],
        env=env,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


async def test_both_engines_list_alike_without_folder_markers(s3):
    for name, data in [("d/", b""), ("d/a", b"a"), ("d/void/", b""), ("d/empty", b""), ("d/a/", b"")]:
        s3.put(name, data)
    for pattern in ("d", "d/*", "d/**"):
        listings = []
        for engine in ("obstore", "fsspec"):
            async with opened(**s3.using(engine)) as storage:
                listings.append(await storage.list([s3.url(pattern)]))
        one, other = listings
        assert [(file.name, file.size) for file in one] == [("a", 1), ("empty", 0)]
        assert list(one) == list(other) and one.summary() == other.summary()


def test_an_odd_key_goes_to_s3fs(faulty_s3):
    url = faulty_s3.put("d/a//b", b"odd")
    for look, target in [(listed, faulty_s3.url("d/")), (fetched, url)]:
        with pytest.raises(ad.StorageError, match=r"engine='fsspec'.*a key has an empty"):
            look(target, **faulty_s3.using("obstore"))
    assert [file.url for file in listed(faulty_s3.url("d/"), **faulty_s3.options)] == [url]
    assert fetched(*[url] * 5, **faulty_s3.options) == [b"odd"] * 5


@pytest.mark.parametrize(
    ("extra", "client"),
    [
        ({"requester_pays": True, "client_kwargs": {"region_name": "eu-west-1"}}, "obstore"),
        ({"requester_pays": True, "config_kwargs": {"s3": {"addressing_style": "path"}}}, "s3fs"),
    ],
)
async def test_options_choose_the_engine(faulty_s3, extra, client):
    url = faulty_s3.put("a", b"a")
    async with opened({**faulty_s3.storage_options, **extra}) as storage:
        assert await storage.get(url) == b"a"
        assert faulty_s3.requests()[0]["headers"]["x-amz-request-payer"] == "requester"
        await storage.get(url)
    assert clients(faulty_s3) == {client}


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN"])
def test_options_beat_the_environment(faulty_s3, s3_server, monkeypatch, variable):
    url = faulty_s3.put("a", b"a")
    monkeypatch.setenv(variable, s3_server)
    assert fetched(url, storage_options={**faulty_s3.storage_options, "key": "FROMOPTIONS"}) == [b"a"]
    (request,) = faulty_s3.requests()
    assert request["key"] == "FROMOPTIONS" and "x-amz-security-token" not in request["headers"]


@pytest.mark.parametrize("engine", ["obstore", "fsspec"])
def test_anonymous_and_absent_credentials(faulty_s3, monkeypatch, engine):
    url, where = faulty_s3.put("a", b"a"), {"endpoint_url": faulty_s3.endpoint}
    faulty_s3.fail(403)
    with pytest.raises(ad.StorageError, match="denied"):
        fetched(url, storage_options={**where, "anon": True}, transfer=ad.Transfer(engine))
    assert "authorization" not in faulty_s3.requests()[0]["headers"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ad.StorageError, match=r"no AWS credentials.*'anon': True"):
        listed(url, storage_options=where, transfer=ad.Transfer(engine))


def test_an_endpoint_in_the_aws_config_file_is_used(faulty_s3, tmp_path, monkeypatch):
    url = faulty_s3.put("a", b"a")
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {faulty_s3.endpoint}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    # Checked first, so that no request can go astray.
    assert S3Settings(faulty_s3.bucket, {}, 1).endpoint == faulty_s3.endpoint
    assert fetched(url) == [b"a"]
    assert clients(faulty_s3) == {"obstore"}


@pytest.mark.slow
def test_a_light_start_a_fork_and_a_quiet_exit(faulty_s3):
    faulty_s3.put("a", DATA)
    script = """if True:
    import asyncio, os, sys
    from asyncdata.runtime.loop import Resources
    from asyncdata.storage import Storage

    async def main():
        resources = Resources()
        storage = Storage.of(resources)
        (file,) = await storage.list(sys.argv[1:])
        tasks = [asyncio.create_task(storage.get(file)) for _ in range(8)]
        print(len(await tasks[0]), flush=True)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await resources.aclose()

    print("obstore" in sys.modules)
    asyncio.run(main())
    print(any(name in sys.modules for name in ("s3fs", "fsspec", "aiohttp")), flush=True)
    if not os.fork():
        asyncio.run(main())
        os._exit(0)
    os.wait()
    """
    assert run(script, faulty_s3) == ["False", str(len(DATA)), "False", str(len(DATA))]
    assert clients(faulty_s3) == {"obstore", "s3fs"}


async def check_nothing_is_left(options, use):
    def census():
        ports = {link.laddr for link in psutil.Process().net_connections("tcp")}
        # The threads of asyncio's default executor belong to the loop, and end with it.
        threads = [thread for thread in threading.enumerate() if not thread.name.startswith("asyncio_")]
        return {*threads, *asyncio.all_tasks(), *ports}

    before = census()
    async with opened(**options) as storage:
        await use(storage)
        assert census() - before
    for _ in range(1000):  # obstore closes its sockets from its own threads.
        if not census() - before:
            break
        await asyncio.sleep(0.01)
    assert census() - before == set()


async def test_closing_leaves_nothing(store_or_site):
    store = store_or_site

    async def use(storage):
        (file,) = await storage.list([store.put("a", DATA * 5)])
        async with aclosing(storage.read(file)) as pieces:
            await anext(pieces)

    await check_nothing_is_left(store.options, use)


@pytest.mark.parametrize("engine", ["obstore", "fsspec"])
async def test_cancelling_a_stalled_read_leaves_nothing(faulty_s3, engine):
    async def use(storage):
        (file,) = await storage.list([faulty_s3.put("a", DATA)])
        faulty_s3.fail("stall", after=10)
        faulty_s3.fail("stall")
        tasks, seen = [asyncio.create_task(job) for job in (storage.get(file), read(storage, file))], []
        while len(seen := seen + faulty_s3.requests("get")) < 2:
            await asyncio.sleep(0.01)
        await stop(tasks)
        assert all(task.cancelled() for task in tasks)
        await storage.get(file)

    await check_nothing_is_left(faulty_s3.using(engine), use)


async def test_equal_options_share_a_storage():
    resources = Resources()
    one = Storage.of(resources, {"client_kwargs": {"region_name": "a"}}, None)
    assert Storage.of(resources, {"client_kwargs": {"region_name": "a"}}, ad.Transfer()) is one
    assert Storage.of(resources, {"client_kwargs": {"region_name": "b"}}, None) is not one
    await resources.aclose()


def test_a_missing_extra_gives_its_install_command(gcs, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'asyncdata\[gcs\]'"):
        listed(gcs.url(), **gcs.options)


def test_a_missing_gcs_bucket(gcs):
    with pytest.raises(ad.StorageError, match=r"gs://absent/.*does not exist"):
        listed("gs://absent/*.tar", **gcs.options)

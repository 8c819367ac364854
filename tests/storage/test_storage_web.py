"""Web servers, and the Hugging Face Hub."""

import asyncio
import contextlib
import gzip
import traceback
from urllib.parse import quote

import psutil
import pytest
import servers
from resuming import walk
from samples import jsonl_of
from storage_harness import DATA, listed, names, opened, read
from web_server import TOKEN

import asyncdata as ad
from asyncdata.storage import retry
from asyncdata.storage.backends import base, http

pytestmark = pytest.mark.anyio

HABITS = ["plain", "unranged", "unranged+unsized", "unranged+unsized+unversioned"]
FLAKY = ["flaky", "flaky+unranged", "flaky+unranged+unsized"]
ROWS = [f"{n} {DATA[n * 50 : n * 50 + 50].hex()}" for n in range(3000)]
TEXT = "\n".join(ROWS).encode()


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.002)


def check_each_row_comes_once(url, **options):
    def loader():
        return ad.Loader(ad.read(url, **options) | ad.batch(1000), memory="256KiB")

    batches, states = walk(loader())
    assert [row for batch in batches for row in batch] == ROWS
    (resumed := loader()).load_state_dict(states[2])
    assert list(resumed) == batches[2:]


@pytest.mark.parametrize("habits", [*HABITS, *FLAKY])
def test_each_record_comes_once_from_any_server(web_server, habits):
    check_each_row_comes_once(servers.Site(web_server, habits).put("a b%é#.txt", TEXT))


@pytest.mark.parametrize("engine", ["obstore", "fsspec"])
def test_each_record_comes_once_from_a_bucket_that_ignores_ranges(faulty_s3, engine):
    faulty_s3.fail("unranged", None)
    check_each_row_comes_once(faulty_s3.put("a.txt", TEXT), **faulty_s3.using(engine))
    assert sum(request["range"] is not None for request in faulty_s3.requests("get")) > 2


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize("where", ["gzip", "gzip+unranged+unsized", "obstore", "fsspec", "gcs"])
@pytest.mark.quick_cases(4)
def test_an_object_labelled_as_gzip_gives_each_record_once(web_server, s3, where, name):
    data, site = gzip.compress(TEXT, 1), servers.Site(web_server, where)
    url, options = site.put(name, data), {}
    if where == "gcs":
        url = f"gs://{site.bucket}/{name}"
        options = {"storage_options": {"endpoint_url": web_server, "token": "anon", "project": "test"}}
    elif where in ("obstore", "fsspec"):
        url, options = s3.put(name, data, **{"Content-Encoding": "gzip"}), s3.using(where)
    if name == "a.txt" and where in ("obstore", "fsspec"):
        with pytest.raises(ad.FormatError, match=r"pass format='lines\.gz'"):
            next(iter(ad.read(url, **options)))
        options["format"] = "lines.gz"
    check_each_row_comes_once(url, **options)


def test_a_large_file_without_ranges_is_downloaded_once(web_server, monkeypatch):
    monkeypatch.setattr(http, "MOST_UNRANGED", 1000)
    site = servers.Site(web_server, "unranged")
    assert list(ad.Loader(ad.read(site.put("a.txt", TEXT)), memory="256KiB")) == ROWS
    assert [request.get("range") for request in site.requests()] == ["bytes=0-0", None]


async def test_a_cut_is_an_error_where_nothing_would_show_a_change(web_server):
    url = servers.Site(web_server, "flaky+unsized+unversioned").put("a.bin", DATA)
    async with opened() as storage:
        with pytest.raises(ad.StorageError, match=r"a\.bin at byte"):
            await read(storage, ad.File(url))


def test_brace_ranges_and_signed_urls(site):
    for n in range(6):
        site.put(f"{n}.jsonl", jsonl_of([n]))
    query = "?sig=a%2Fb%2Bc%3D&x=%7E"
    assert list(ad.read(site.url() + "{0..5}.jsonl" + query)) == list(range(6))
    assert {request["path"].partition(".jsonl")[2] for request in site.requests()} == {query}
    for name in ("", "*.jsonl", "{0..6}.jsonl"):
        with pytest.raises(ad.StorageError, match="no such file"):
            list(ad.read(site.url() + name))


async def test_headers_do_not_follow_a_redirect_to_another_host(site):
    url = site.put("a", b"a")
    async with opened({"headers": {"X-Api-Key": "mine"}, "secret": "for-s3"}) as storage:
        for target in (url, url.replace("127.0.0.1", "localhost")):
            assert await storage.get(f"{url}?to={quote(target)}") == b"a"
        seen = site.requests()
        with pytest.raises(ad.StorageError, match="redirects more than"):
            await storage.get(f"{url}?to=itself")
    assert [request.get("x-api-key") for request in seen] == ["mine", "mine", "mine", None]
    assert "for-s3" not in str(seen)


@pytest.mark.parametrize(
    ("habits", "spoil", "words"),
    [
        ("denied", "://user:hunter2@", "denied"),
        ("plain", "://user:hunter2@", "does not exist"),
        ("plain", "://user:hunter2@[", "malformed"),
    ],
)
def test_no_credential_reaches_an_error(web_server, habits, spoil, words):
    site = servers.Site(web_server, habits)
    url = site.put("a", b"a") + ("" if habits == "denied" else "b")
    urls = [url.replace("://", spoil) + "?sig=hunter2"]
    with pytest.raises(ad.StorageError, match=words) as caught:
        list(ad.items(urls) | ad.fetch())
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_many_hosts_share_a_bounded_number_of_connections(monkeypatch):
    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
            await reader.read()

    monkeypatch.setattr(http, "MOST_IDLE", 5)
    async with contextlib.AsyncExitStack() as stack:
        hosts = [
            await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1"))
            for _ in range(40)
        ]
        ports = [host.sockets[0].getsockname()[1] for host in hosts]
        async with opened() as storage:
            assert [await storage.get(f"http://127.0.0.1:{port}/a") for port in ports] == [b"hi"] * 40
            await asyncio.sleep(0)
            links = psutil.Process().net_connections("tcp")
            assert sum(link.raddr.port in ports for link in links if link.raddr) == 5


async def test_https_checks_the_certificate(tmp_path):
    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.0 200 OK\r\n\r\nhi")

    serving, trusting = servers.tls_contexts(tmp_path)
    async with await asyncio.start_server(answer, "127.0.0.1", ssl=serving) as host:
        url = f"https://127.0.0.1:{host.sockets[0].getsockname()[1]}/a"
        async with opened({"ssl": trusting}) as storage:
            assert await storage.get(url) == b"hi"
        with pytest.raises(ad.StorageError, match="certificate verify failed"):
            await asyncio.to_thread(listed, url)  # The server needs this loop.


def test_the_hub_s_own_client_lists_the_mock_alike(web_server):
    pytest.importorskip("huggingface_hub", minversion="1.0")
    from huggingface_hub import HfFileSystem, close_session

    repository = servers.Hub(web_server)
    for n in range(12):
        repository.put(f"d e/{n % 2}/{n:02}", DATA[: n * 200])
    fs = HfFileSystem(**repository.storage_options, skip_instance_cache=True)
    theirs = fs.find(repository.url("d e"), detail=True)
    close_session()
    ours = listed(repository.url("d e"), **repository.options)
    assert len(ours) == 12
    assert [(file.url, file.size, file.version) for file in ours] == [
        (f"hf://{name}", info["size"], info["lfs"].sha256 if info["lfs"] else info["blob_id"])
        for name, info in theirs.items()
    ]


async def test_hub_revisions_and_tokens(web_server, monkeypatch):
    repository = servers.Hub(web_server)
    url, root = repository.put("d/a", DATA), repository.url()[:-1]
    monkeypatch.setattr(base, "RENEW_SECONDS", 0)
    async with opened({"endpoint": web_server}) as storage:
        with pytest.raises(ad.StorageError, match=r"denied.*HF_TOKEN"):
            await storage.get(url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert await storage.get(url) == DATA
        assert [request.get("authorization") for request in repository.requests()[1:]] == [
            f"Bearer {TOKEN}",
            None,
        ]
        for revision in ("", "@main", "@refs/convert/parquet", "@refs%2Fconvert%2Fparquet"):
            assert names(root + revision, **repository.options) == ["d/a"]
        for bad, words in [(f"{root}@v9/d", "RevisionNotFound"), ("hf://datasets/lab", "OWNER/NAME")]:
            with pytest.raises(ad.StorageError, match=words):
                await storage.list([bad])

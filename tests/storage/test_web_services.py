"""Web servers, GCS and the Hub, against mocks of what the real services do."""

import asyncio
import contextlib
import gzip
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from storage_harness import DATA, fetched, opened, read

import asyncdata as ad
from asyncdata.storage import pauses, retry
from asyncdata.storage.backends.base import retry_after
from asyncdata.storage.turn import Turn
from asyncdata.testing import check_resume


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@contextlib.contextmanager
def serving(answer, tls=None):
    """`answer(request)` gives a status, headers and a body. Ranges of a 200 are served."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *arguments):
            pass

        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, headers, body = answer(self)
            if status == 200 and (span := self.headers["Range"]):
                first, last = span.removeprefix("bytes=").split("-")
                stop = min(int(last or len(body)) + 1, len(body))
                headers = {**headers, "Content-Range": f"bytes {first}-{stop - 1}/{len(body)}"}
                status, body = 206, body[int(first) : stop]
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

        def handle_error(self, *arguments):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After": "12"}, 12),
        ({"retry-after": "Tue, 01 Jan 2030 00:00:30 GMT", "Date": "Tue, 01 Jan 2030 00:00:00 GMT"}, 30),
        ({"Retry-After": "Mon, 01 Jan 2001 00:00:00 GMT"}, 0),
        ({"RateLimit": '"api";r=3;t=99, "resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"api";r=3;t=99', "Retry-After": "nan"}, None),
    ],
)
def test_the_wait_that_headers_ask_for(headers, wait):
    assert retry_after(headers) == wait


@pytest.mark.anyio
@pytest.mark.parametrize("store", ["web", "hub", pytest.param("gcs", marks=pytest.mark.slow)])
async def test_one_refusal_pauses_every_storage_of_the_process(store):
    times = []

    def answer(request):
        times.append(time.monotonic())
        if len(times) > 1:
            return 200, {"X-Goog-Generation": "1"}, b"x"
        return 429, {"RateLimit": '"resolvers";r=0;t=1'} if store == "hub" else {"Retry-After": "1"}, b""

    with serving(answer) as host:
        root, options = {
            "web": (host, {}),
            "hub": ("hf://datasets/lab/set", {"endpoint": host, "token": False}),
            "gcs": ("gs://lab", {"endpoint_url": host, "token": "anon", "project": "test"}),
        }[store]
        async with opened(options) as one, opened(options) as other:
            first = asyncio.create_task(one.get(f"{root}/a"))
            await until(lambda: pauses.current or first.done())
            assert await asyncio.gather(first, *(other.get(f"{root}/{n}") for n in range(7))) == [b"x"] * 8
    assert len(times) == 9
    assert times[1] - times[0] >= 1
    assert times[-1] - times[0] >= 1.25  # Not all at once.


def test_a_pause_beyond_retry_for_raises_at_once():
    with (
        serving(lambda _: (503, {"Retry-After": "3600"}, b"")) as host,
        pytest.raises(ad.StorageError, match=r"pause of 3600 s.*retry_for=300"),
    ):
        fetched(f"{host}/a")


@pytest.mark.anyio
async def test_ranges_share_a_hub_redirect_until_it_expires():
    resolves, tokens, now = [], [], {"signature": 1, "version": "v1"}

    def cdn(request):
        tokens.append(request.headers["Authorization"])
        return (200, {}, DATA) if request.path.endswith(f"={now['signature']}") else (403, {}, b"")

    def hub(request):
        resolves.append(request.headers["Authorization"])
        return 302, {"Location": f"{far}/blob?s={now['signature']}", "X-Linked-Etag": now["version"]}, b""

    file = ad.File("hf://datasets/lab/set/a.tar", size=len(DATA), version="v1")
    with serving(cdn) as far, serving(hub) as host:
        async with opened({"endpoint": host, "token": "hf_dummy"}) as storage:
            for count in (1, 2):
                now["signature"] = count
                ranges = (read(storage, file, at, at + 10_000) for at in range(0, len(DATA), 10_000))
                assert b"".join(await asyncio.gather(*ranges)) == DATA
                assert resolves == ["Bearer hf_dummy"] * count
            now.update(signature=3, version="v2")
            with pytest.raises(ad.StorageError, match="changed or replaced"):
                await read(storage, file, 0, 10)
    assert set(tokens) == {None}


@pytest.mark.parametrize("error", ["bad gateway", "invalid_grant"])
def test_a_failed_gcs_refresh_is_retried_unless_the_credentials_are_rejected(error):
    from google.oauth2.credentials import Credentials

    refreshes = []

    def answer(request):
        if request.path != "/token":
            return 200, {"X-Goog-Generation": "1"}, request.headers["Authorization"].encode()
        refreshes.append(error)
        if len(refreshes) == 1 or error == "invalid_grant":
            return 400 if error == "invalid_grant" else 502, {}, json.dumps({"error": error}).encode()
        return 200, {}, b'{"access_token": "new", "expires_in": 3600}'

    with serving(answer) as host:
        token = Credentials(None, "dummy", token_uri=f"{host}/token", client_id="a", client_secret="b")
        options = {"endpoint_url": host, "token": token, "project": "test"}
        if error == "invalid_grant":
            with pytest.raises(ad.StorageError, match=r"denied.*invalid_grant"):
                fetched("gs://lab/a", storage_options=options)
        else:
            assert fetched("gs://lab/a", storage_options=options) == [b"Bearer new"]


def test_a_proxy_variable_does_not_switch_on_netrc(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password dummy\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("no_proxy", "")
    with serving(
        lambda request: (200, {}, f"{request.path} {request.headers['Authorization']}".encode())
    ) as host:
        monkeypatch.setenv("http_proxy", host)
        assert fetched(f"{host}/a") == [f"{host}/a None".encode()]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert fetched(f"{host}/a", storage_options={"headers": {"Authorization": "own"}}) == [b"/a own"]


def test_a_redirect_s_cookies_go_to_its_own_host_alone():
    def answer(request):
        if request.path == "/end":
            return 200, {}, str(request.headers["Cookie"]).encode()
        to = "" if request.path == "/near" else host.replace("127.0.0.1", "localhost")
        return 302, {"Location": f"{to}/end", "Set-Cookie": "pass=a/b=; Path=/"}, b""

    with serving(answer) as host:
        options = {"headers": {"cookie": "own=1"}}
        found = fetched(f"{host}/near", f"{host}/far", f"{host}/end", storage_options=options, concurrency=1)
    assert found == [b"own=1; pass=a/b=", b"None", b"own=1"]


@pytest.mark.parametrize(
    ("name", "format", "compress"),
    [("a.txt", None, True), ("a.txt", "lines.gz", True), ("a.txt.gz", None, True), ("a.txt", None, False)],
)
def test_a_file_labelled_as_gzip_gives_its_rows_and_resumes(name, format, compress):
    rows = [f"row {n}" for n in range(6)]
    body = (gzip.compress if compress else bytes)("\n".join(rows).encode())
    with serving(lambda _: (200, {"Content-Encoding": "gzip", "ETag": '"1"'}, body)) as host:
        pipeline = ad.read(f"{host}/{name}", format)
        assert list(pipeline) == rows
        check_resume(pipeline)


def test_released_states_of_files_labelled_as_gzip_go_on():
    folder = Path(__file__).parents[1] / "loader/saved_states/labelled-gzip-1"
    body = (folder / "a.txt.gz").read_bytes()
    with serving(lambda _: (200, {"Content-Encoding": "gzip", "ETag": '"1"'}, body)) as host:
        for name, format, state in json.loads((folder / "states.json").read_text()):
            with ad.Loader(ad.read(f"{host}/{name}", format)) as loader:
                loader.load_state_dict(state)
                assert list(loader) == ["c", "d"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
def test_workers_read_each_row_of_a_file_labelled_as_gzip_once(name, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"n": f"row {n}"} for n in range(50)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=7)
    (tmp_path / "a.csv").write_text("n\n" + "".join(row["n"] + "\n" for row in rows))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    body = gzip.compress((tmp_path / name).read_bytes())
    with (
        serving(lambda _: (200, {"Content-Encoding": "gzip", "ETag": '"1"'}, body)) as host,
        ad.Loader(ad.read(f"{host}/{name}"), lanes=2, workers=1) as loader,
    ):
        assert sorted(row["n"] for row in loader) == sorted(row["n"] for row in rows)


@pytest.mark.slow
def test_an_azure_listing_waits_as_it_is_told():
    pytest.importorskip("adlfs")
    times = []

    def answer(request):
        times.append(time.monotonic())
        return (503, {"Retry-After": "1"}, b"") if len(times) == 1 else (403, {}, b"")

    with serving(answer) as host, pytest.raises(ad.StorageError, match="denied"):
        address = f"AccountName=lab;AccountKey=ZHVtbXk=;BlobEndpoint={host}/lab"
        list(ad.files("az://box/*.txt", storage_options={"connection_string": address}))
    assert times[1] - times[0] >= 1


@pytest.mark.anyio
async def test_no_hedged_copy_is_sent_during_a_pause(monkeypatch):
    paths, now, copy, considered = [], 0, Turn.copy, threading.Event()
    monkeypatch.setattr(retry, "NEVER_LATE_BEFORE", 0.05)
    monkeypatch.setattr(retry, "monotonic", lambda: now)
    monkeypatch.setattr(Turn, "copy", lambda *arguments: copy(*arguments) or considered.set())

    def answer(request):
        paths.append(request.path)
        if request.path == "/late":
            considered.wait(60)
        return (429, {"Retry-After": "60"}, b"") if request.path == "/refused" else (200, {}, b"x")

    with serving(answer) as host:
        async with opened() as storage:
            for _ in range(40):  # Hedging begins once it is known what is late.
                await storage.get(f"{host}/quick")
            late = asyncio.create_task(storage.get(f"{host}/late"))
            await until(lambda: "/late" in paths)
            refused = asyncio.create_task(storage.get(f"{host}/refused"))
            await until(lambda: pauses.current)
            now += 1
            assert await late == b"x"
            refused.cancel()
            await asyncio.wait([refused])
    assert considered.is_set() and paths.count("/late") == 1


@pytest.mark.slow
@pytest.mark.parametrize("store", ["web", "hub", "gcs"])
def test_an_untrusted_certificate_is_named(store, tmp_path):
    import ssl

    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with serving(lambda _: (200, {}, b""), tls) as host:
        url, options = {
            "web": (f"{host}/a", {}),
            "hub": ("hf://datasets/lab/set/a", {"endpoint": host, "token": False}),
            "gcs": ("gs://lab/a", {"endpoint_url": host, "token": "anon", "project": "test"}),
        }[store]
        with pytest.raises(ad.StorageError, match=r"certificate verify failed.*SSL_CERT_FILE"):
            fetched(url, storage_options=options)


FEW_DESCRIPTORS = """
import os, resource, sys
import asyncdata as ad

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
urls, never = [f"{sys.argv[1]}/{n}" for n in range(300)], ad.Transfer(retry_for=0)
pipeline = ad.items(urls) | ad.fetch(transfer=never)
pipeline = pipeline | ad.map(lambda blob: blob.url) | ad.fetch(transfer=never)
print(len(list(pipeline)))


def use_up(url, held=[]):
    try:
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return url


try:
    list(ad.items(urls[:1]) | ad.map(use_up) | ad.fetch(transfer=never))
except ad.StorageError as error:
    print(error)
"""


def test_stages_share_few_descriptors_and_a_shortage_is_named():
    with serving(lambda _: time.sleep(0.03) or (200, {}, b"x")) as host:
        done = subprocess.run([sys.executable, "-c", FEW_DESCRIPTORS, host], capture_output=True, text=True)
    assert done.stdout.startswith("300\n"), done.stderr
    assert "ulimit -n" in done.stdout

"""The shortcut for small S3 objects: its signatures, and what it makes of each kind of reply."""

import asyncio
import contextlib
import socket
import threading
import time
from datetime import UTC, datetime
from itertools import groupby

import botocore.auth
import pytest
import servers
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from storage_harness import opened

import asyncdata as ad
from asyncdata.storage.backends.s3_signing import Signer

BODY = b"0123456789" * 30
HEAD = b'HTTP/1.1 200 OK\r\nETag: "v1"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
PLAIN = HEAD + b"Content-Length: 300\r\n\r\n" + BODY
FILE = ad.File("s3://bucket/a", size=300, version='"v1"')


@pytest.mark.parametrize("extra", [{}, {"session_token": "a/b+c=", "request_payer": True}])
@pytest.mark.parametrize("path", ["/bucket/a.jpg", "/bucket/a%20b/%C3%A9%2B%25~"])
def test_the_signature_is_botocores(extra, path):
    signer = Signer(
        "host:9", {"region": "eu-north-1", "access_key_id": "id", "secret_access_key": "s", **extra}
    )
    for now in (time.time(), time.time() + 86_400):
        lines = signer.request(path, '"v1"', now).decode().split("\r\n")[1:-2]
        headers = dict(line.split(": ", 1) for line in lines)
        signed = {name: value for name, value in headers.items() if name.startswith("x-amz")}
        assert ("x-amz-security-token" in signed) == ("x-amz-request-payer" in signed) == bool(extra)
        request = AWSRequest("GET", f"http://host:9{path}", signed)
        request.context["timestamp"] = f"{datetime.fromtimestamp(now, UTC):%Y%m%dT%H%M%SZ}"
        auth = botocore.auth.S3SigV4Auth(Credentials("id", "s"), "s3", "eu-north-1")
        signature = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
        names = auth.signed_headers(auth.headers_to_sign(request))
        assert headers["authorization"] == (
            f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, SignedHeaders={names}, Signature={signature}"
        )


@contextlib.asynccontextmanager
async def scripted(*replies, tls=None, step=1 << 20):
    """A storage whose server gives these replies, then plain ones, and the client of each request."""
    replies, seen, writers = list(replies), [], []

    async def talk(reader, writer):
        writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                seen.append(
                    ("direct" if b"user-agent: asyncdata" in request else "obstore", writers.index(writer))
                )
                reply = replies.pop(0) if replies else PLAIN
                for start in range(0, len(reply), step):
                    writer.write(reply[start : start + step])
                    await asyncio.sleep(0)
                if b"Connection: close" in reply:
                    break
        writer.close()

    server = await asyncio.start_server(talk, "127.0.0.1", 0, ssl=tls)
    endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        async with opened({"endpoint_url": endpoint}, ad.Transfer(stall_timeout=1)) as storage:
            await storage._backends.connect(FILE.url)
            yield storage, seen
    finally:
        server.close()
        for writer in writers:
            writer.close()


@pytest.mark.anyio
@pytest.mark.parametrize("step", [1, 7, 1000])
async def test_one_connection_serves_many_replies_however_they_are_cut(step):
    async with scripted(step=step) as (storage, seen):
        assert [await storage.get(FILE) for _ in range(3)] == [BODY] * 3
    assert seen == [("direct", 0)] * 3


@pytest.mark.anyio
@pytest.mark.parametrize(
    "reply",
    [
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
        HEAD + b"Content-Length: 300\r\nTransfer-Encoding: chunked\r\n\r\n" + bytes(300),
        HEAD + b"Content-Length: 300\r\nContent-Length: 301\r\n\r\n" + bytes(300),
        HEAD + b"Content-Length: 300\r\n\r\n" + bytes(301),
        HEAD + b"Content-Length: 300\r\nContent-Range: bytes 1-300/400\r\n\r\n" + bytes(300),
        HEAD + b"Connection: close\r\n\r\n" + bytes(300),
        HEAD + b"Connection: close\r\nContent-Length: 300\r\n\r\n" + bytes(299),
        HEAD + b"Content-Length: 300\r\n\r\n" + bytes(299),
        HEAD + b"Content-Length: 2000000\r\n\r\n",
        HEAD + b"X: " + b"x" * 70_000,
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 307 Elsewhere\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n",
    ],
    ids=range(14),
)
async def test_no_other_reply_is_taken_for_the_object(reply):
    async with scripted(reply) as (storage, seen):
        assert [await storage.get(FILE) for _ in range(2)] == [BODY] * 2
    assert [client for client, _ in groupby(client for client, _ in seen)] == ["direct", "obstore", "direct"]


@pytest.mark.anyio
async def test_the_late_reply_to_a_cancelled_request_reaches_nobody():
    async with scripted(b"") as (storage, seen):
        task = asyncio.create_task(storage.get(FILE))
        while not seen:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        assert await storage.get(FILE) == BODY
    assert seen == [("direct", 0), ("direct", 1)]


@pytest.mark.anyio
async def test_another_version_is_an_error():
    async with scripted(PLAIN.replace(b"v1", b"v2")) as (storage, _):
        with pytest.raises(ad.StorageError, match="changed or replaced"):
            await storage.get(FILE)


@pytest.mark.anyio
async def test_a_server_that_keeps_refusing_it_is_left_to_obstore():
    async with scripted(*[b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n", PLAIN] * 16) as (storage, seen):
        assert [await storage.get(FILE) for _ in range(20)] == [BODY] * 20
    assert [client for client, _ in seen] == ["direct", "obstore"] * 16 + ["obstore"] * 4


@pytest.mark.anyio
@pytest.mark.parametrize("trusted", [True, False])
async def test_tls_needs_a_trusted_certificate(tmp_path, monkeypatch, trusted):
    serving, _ = servers.tls_contexts(tmp_path)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    if trusted:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "server.pem"))
    async with scripted(tls=serving) as (storage, seen):
        with contextlib.nullcontext() if trusted else pytest.raises(ad.StorageError):
            assert await storage.get(ad.File(FILE.url)) == BODY
    assert seen == [("direct", 0)] * trusted


def test_a_proxy_is_not_passed_by(faulty_s3, monkeypatch):
    """The proxy is the bucket's own server, which is sent whole URLs then."""
    url = faulty_s3.put("a", BODY)
    monkeypatch.setenv("http_proxy", faulty_s3.endpoint)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name)
    assert [blob.data for blob in ad.items([url] * 3) | ad.fetch(concurrency=1, **faulty_s3.options)] == [
        BODY
    ] * 3
    assert [request["path"].startswith("http://") for request in faulty_s3.requests("get")] == [True] * 3


@pytest.mark.anyio
@pytest.mark.parametrize("variable", ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
async def test_it_goes_where_obstore_goes_and_leaves_no_thread(faulty_s3, monkeypatch, variable):
    def only_loopback(host, *rest, look_up=socket.getaddrinfo):
        assert host in ("localhost", "127.0.0.1")
        return look_up(host, *rest)

    url, threads = faulty_s3.put("a", BODY), threading.enumerate()
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv(variable, faulty_s3.endpoint.replace("127.0.0.1", "localhost"))
    async with opened() as storage:
        assert [await storage.get(url) for _ in range(2)] == [BODY] * 2
    assert faulty_s3.requests("get")[-1]["headers"]["user-agent"] == "asyncdata"
    assert set(threading.enumerate()) <= set(threads)

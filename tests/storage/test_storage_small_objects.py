"""Small S3 objects, which are asked for in one piece, and what becomes of each kind of reply."""

import asyncio
import contextlib

import pytest
import servers
from storage_harness import opened

import asyncdata as ad
from asyncdata.storage import retry

BODY = b"0123456789" * 30
HEAD = b'HTTP/1.1 200 OK\r\nETag: "v1"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
PLAIN = HEAD + b"Content-Length: 300\r\n\r\n" + BODY
FILE = ad.File("s3://bucket/a", size=300, version='"v1"')


@contextlib.asynccontextmanager
async def scripted(*later, tls=None, step=1 << 20, stall_timeout=60):
    """A storage whose server gives these replies, then plain ones, and the connection of each request."""
    replies, seen, writers = [], [], []

    async def talk(reader, writer):
        writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while await reader.readuntil(b"\r\n\r\n"):
                seen.append(writers.index(writer))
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
        async with opened({"endpoint_url": endpoint}, ad.Transfer(stall_timeout=stall_timeout)) as storage:
            await storage.get(FILE.url)  # The first request to a bucket is read as a stream.
            seen.clear()
            replies += later
            yield storage, seen
    finally:
        server.close()
        for writer in writers:
            writer.close()


@pytest.mark.anyio
@pytest.mark.parametrize("step", [1, 7, 1000])
async def test_a_connection_serves_many_replies_however_they_are_cut(step):
    async with scripted(step=step) as (storage, seen):
        assert [await storage.get(FILE) for _ in range(12)] == [BODY] * 12
    # A connection returns to the pool a moment after its reply, so the next request may open another.
    assert len(set(seen)) < 12


@pytest.mark.anyio
@pytest.mark.parametrize(
    "reply",
    [
        HEAD + b"Content-Length: 299\r\n\r\n" + bytes(299),
        HEAD + b"Content-Length: 301\r\n\r\n" + bytes(301),
        HEAD + b"Content-Length: 300\r\nContent-Length: 301\r\n\r\n" + bytes(300),
        HEAD + b"Connection: close\r\nContent-Length: 300\r\n\r\n" + bytes(299),
        HEAD + b"Content-Length: 300\r\n\r\n" + bytes(299),
        HEAD + b"X: " + b"x" * 70_000,
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n",
    ],
    ids=["short", "long", "two lengths", "cut", "stalled", "endless head", "only 100", "busy"],
)
async def test_a_broken_reply_is_asked_for_again(reply, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_CONTACT", 60)  # A busy machine may trip a short stall_timeout.
    async with scripted(reply, stall_timeout=1) as (storage, seen):
        assert [await storage.get(FILE) for _ in range(2)] == [BODY] * 2
    assert len(seen) > 2


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (PLAIN.replace(b"v1", b"v2"), "changed or replaced"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", "Content-Length"),
        (HEAD + b"Connection: close\r\n\r\n" + bytes(300), "Content-Length"),
        (b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n", "access is denied"),
        (b"HTTP/1.1 404 No\r\nContent-Length: 0\r\n\r\n", "deleted or replaced"),
    ],
    ids=["another version", "chunked", "no length", "denied", "missing"],
)
async def test_a_reply_that_cannot_be_trusted_is_an_error(reply, words):
    async with scripted(reply) as (storage, _):
        with pytest.raises(ad.StorageError, match=f"s3://bucket/a: .*{words}"):
            await storage.get(FILE)


@pytest.mark.anyio
async def test_the_late_reply_to_a_cancelled_request_reaches_nobody():
    async with scripted(b"") as (storage, seen):
        task = asyncio.create_task(storage.get(FILE))
        while not seen:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        assert await storage.get(FILE) == BODY
    assert seen[0] not in seen[1:]


@pytest.mark.anyio
@pytest.mark.parametrize("trusted", [True, False])
async def test_tls_needs_a_trusted_certificate(tmp_path, monkeypatch, trusted):
    serving, _ = servers.tls_contexts(tmp_path)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    if trusted:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "server.pem"))
    with contextlib.nullcontext() if trusted else pytest.raises(ad.StorageError):
        async with scripted(tls=serving) as (storage, _):
            assert await storage.get(FILE) == BODY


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


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_the_endpoint_may_come_from_the_environment(s3, monkeypatch, variable):
    url = s3.put("a", BODY)
    monkeypatch.setenv(variable, s3.endpoint)
    monkeypatch.setenv("https_proxy", s3.endpoint)  # Were it ignored, no request could go astray.
    assert [blob.data for blob in ad.items([url] * 2) | ad.fetch(concurrency=1)] == [BODY] * 2

"""An S3 bucket on loopback, with a cloud's latency and bandwidth. It lists in pages and serves ranges.

It shares the cores with whatever is measured, so it spends little: plain callbacks, one timer and one write
for a small object, and `sendfile` for a large one. It runs on uvloop where that is installed.
"""

import asyncio
import multiprocessing
import os
import re
import ssl
import subprocess
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

LATENCY = 0.02
"""Seconds before each reply."""
BANDWIDTH = 90e6
"""Bytes a second, for each connection."""

SPAWN = multiprocessing.get_context("spawn")

_SLICE = 256 * 1024
_QUIET = 1.0
_PAGE = 1000
_RANGE = re.compile(r"\r\nrange: *bytes=(?:(\d+)-(\d*)|-(\d+))")
_IF_MATCH = re.compile(r'\r\nif-match: *"?([^"\r]*)')
_LAST = "\U0010ffff"


class Object(NamedTuple):
    """`content` is the path of a file, or the bytes themselves. `etag` is in lower case, without quotes."""

    size: int
    etag: str
    content: str | bytes


class Meter:
    """The bytes of objects that the server has sent. Child processes can share it."""

    def __init__(self) -> None:
        self._sent = SPAWN.Value("q", 0, lock=False)  # Only the server writes.

    @property
    def sent(self) -> int:
        return self._sent.value

    def add(self, count: int) -> None:
        self._sent.value += count

    def settle(self) -> int:
        """Wait until nothing is being sent, and give the count."""
        while True:
            before = self.sent
            time.sleep(_QUIET)
            if self.sent == before:
                return before


def serving(folder: Path, tls: bool = False) -> AbstractContextManager[Meter]:
    """Serve the files under `folder`, which must not change meanwhile."""
    objects = {}
    for file in filter(Path.is_file, folder.rglob("*")):
        stat = file.stat()
        key = file.relative_to(folder).as_posix()
        objects[key] = Object(stat.st_size, f"{stat.st_mtime_ns:x}", str(file))
    return serving_objects(objects, tls)


@contextmanager
def serving_objects(objects: dict[str, Object], tls: bool = False) -> Iterator[Meter]:
    """Serve from another process, and point the environment's S3 settings at it."""
    meter = Meter()
    receiver, sender = SPAWN.Pipe(duplex=False)
    with TemporaryDirectory() as folder:
        certificate = _certify(Path(folder)) if tls else None
        process = SPAWN.Process(target=_serve, args=(objects, meter, sender, certificate), daemon=True)
        process.start()
        sender.close()
        try:
            with _pointing_at(receiver.recv(), certificate):
                yield meter
        finally:
            process.terminate()
            process.join()


def _certify(folder: Path) -> Path:
    """A new certificate for 127.0.0.1. Its key lies beside it, with the suffix `.key`."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=benchmark "
        "-keyout server.key -out server.pem "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "server.pem"


def _pointing_at(port: int, certificate: Path | None) -> AbstractContextManager[object]:
    settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    settings.update(
        AWS_ENDPOINT_URL=f"{'https' if certificate else 'http'}://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
    )
    if certificate:  # The second is for the peers, whose obstore does not read the first.
        settings.update(AWS_CA_BUNDLE=str(certificate), SSL_CERT_FILE=str(certificate))
    return patch.dict(os.environ, settings, clear=True)


class _Bucket(NamedTuple):
    objects: dict[str, Object]
    keys: list[str]
    """Sorted."""


class _Reply(NamedTuple):
    """The bytes `head`, and then the part `span` of `content`."""

    head: bytes
    content: str | bytes = b""
    span: range = range(0)


def _serve(objects: dict[str, Object], meter: Meter, port: Connection, certificate: Path | None) -> None:
    bucket, tls = _Bucket(objects, sorted(objects)), None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def connect() -> _Connection:
        return _Connection(bucket, meter)

    async def listen() -> None:
        server = await asyncio.get_running_loop().create_server(
            connect, "127.0.0.1", 0, backlog=4096, ssl=tls
        )
        port.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    try:
        from uvloop import run
    except ImportError:
        from asyncio import run
    with suppress(KeyboardInterrupt):
        run(listen())


class _Connection(asyncio.Protocol):
    """Answers requests without bodies, from a client that waits for each reply before it asks again."""

    def __init__(self, bucket: _Bucket, meter: Meter) -> None:
        self._bucket, self._meter = bucket, meter
        self._loop = asyncio.get_running_loop()
        self._received = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._plain = transport.get_extra_info("sslcontext") is None  # `sendfile` would go around TLS.

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"\r\n\r\n" not in self._received:
            return
        reply, self._received = _answer(self._bucket, self._received.decode("latin-1")), b""
        if self._plain and isinstance(reply.content, str) and len(reply.span) > _SLICE:
            self._loop.call_later(LATENCY, self._send_paced, reply)
        else:
            self._loop.call_later(LATENCY + len(reply.span) / BANDWIDTH, self._send_whole, reply)

    def _send_whole(self, reply: _Reply) -> None:
        if self._transport.is_closing():  # A loader that closes hangs up on its read-ahead.
            return
        head, content, span = reply
        if isinstance(content, str):
            file = os.open(content, os.O_RDONLY)
            body = os.pread(file, len(span), span.start)
            os.close(file)
        else:
            body = content[span.start : span.stop]
        self._meter.add(len(body))
        self._transport.write(head + body)

    def _send_paced(self, reply: _Reply) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(reply.head)
        socket = self._transport.get_extra_info("socket").fileno()
        file, span, began = os.open(reply.content, os.O_RDONLY), reply.span, time.monotonic()

        def send_due(at: int) -> None:
            due = min(span.stop, span.start + int((time.monotonic() - began) * BANDWIDTH))
            try:
                if at < due and not (self._transport.is_closing() or self._transport.get_write_buffer_size()):
                    sent = os.sendfile(socket, file, at, due - at)
                    self._meter.add(sent)
                    at += sent
            except BlockingIOError:
                pass
            except OSError:
                self._transport.abort()
            if at == span.stop or self._transport.is_closing():
                os.close(file)
            else:
                self._loop.call_later(max(0.001, min(_SLICE, span.stop - at) / BANDWIDTH), send_due, at)

        send_due(span.start)


def _answer(bucket: _Bucket, request: str) -> _Reply:
    """_Reply to the head of a request. Every bucket's name means `bucket`, and no signature is checked."""
    method, target, headers = request.split(" ", 2)
    path, _, query = target.partition("?")
    key = unquote(path)[1:].partition("/")[2]
    if method not in ("GET", "HEAD"):
        reply = _error(405, "MethodNotAllowed")
    elif key:
        reply = _object(bucket.objects.get(key), headers.lower())
    else:
        reply = _xml(200, _listing(bucket, dict(parse_qsl(query))))
    return _Reply(b"".join(reply.head.partition(b"\r\n\r\n")[:2])) if method == "HEAD" else reply


def _object(found: Object | None, headers: str) -> _Reply:
    if found is None:
        return _error(404, "NoSuchKey")
    if (wanted := _IF_MATCH.search(headers)) and wanted[1] != found.etag:
        return _error(412, "PreconditionFailed")
    status, span = 200, range(found.size)
    lines = f'ETag: "{found.etag}"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
    if bounds := _RANGE.search(headers):
        first, last, tail = bounds.groups()
        if tail:
            span = span[max(0, found.size - int(tail)) :]
        else:
            span = span[int(first) : int(last) + 1 if last else None]
        if not span:
            return _error(416, "InvalidRange")
        status, lines = 206, f"{lines}Content-Range: bytes {span[0]}-{span[-1]}/{found.size}\r\n"
    return _Reply(_head(status, len(span), lines), found.content, span)


def _listing(bucket: _Bucket, query: dict[str, str]) -> str:
    keys, prefix, delimiter = bucket.keys, query.get("prefix", ""), query.get("delimiter")
    if "continuation-token" in query:
        at = int(query["continuation-token"])
    else:
        at = max(bisect_left(keys, prefix), bisect_right(keys, query.get("start-after", "")))
    end, room = bisect_left(keys, prefix + _LAST), min(_PAGE, int(query.get("max-keys", _PAGE)))
    objects, folders = [], []
    while at < end and len(objects) + len(folders) < room:
        key = keys[at]
        if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
            folder = key[: cut + len(delimiter)]
            folders.append(f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>")
            at = bisect_left(keys, folder + _LAST)
        else:
            size, etag, _ = bucket.objects[key]
            objects.append(
                f'<Contents><Key>{escape(key)}</Key><Size>{size}</Size><ETag>"{etag}"</ETag>'
                "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            )
            at += 1
    head = f"<KeyCount>{len(objects) + len(folders)}</KeyCount>"
    if at < end:
        head += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{at}</NextContinuationToken>"
    else:
        head += "<IsTruncated>false</IsTruncated>"
    return f"<ListBucketResult>{head}{''.join(objects + folders)}</ListBucketResult>"


def _error(status: int, code: str) -> _Reply:
    return _xml(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")


def _xml(status: int, text: str) -> _Reply:
    body = text.encode()
    return _Reply(_head(status, len(body), "Content-Type: application/xml\r\n") + body)


def _head(status: int, length: int, lines: str) -> bytes:
    return f"HTTP/1.1 {status} \r\n{lines}Content-Length: {length}\r\n\r\n".encode()

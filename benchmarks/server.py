"""A bucket on loopback, with a cloud's latency and bandwidth, counting what it sends.

It shares the cores with whatever is measured, so it spends little: plain callbacks, one timer and one write
for a small object, and `sendfile` for a large one. It runs on uvloop where that is installed.
"""

import asyncio
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

from benchmarks.s3_protocol import Bucket, Object, Reply, answer

LATENCY = 0.02
"""Seconds before each reply."""
BANDWIDTH = 90e6
"""Bytes a second, for each connection."""
LATE_BY = 1.0
"""Further seconds before a reply that is late."""

_SLICE = 256 * 1024
_QUIET = 1.0

SPAWN = multiprocessing.get_context("spawn")


class Meter:
    """The requests that the server has had, and the bytes of objects it has sent. Children can share it."""

    def __init__(self) -> None:
        self._sent = SPAWN.Value("q", 0, lock=False)  # Only the server writes.
        self.requests = SPAWN.Value("q", 0, lock=False)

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


def serving(folder: Path) -> AbstractContextManager[Meter]:
    """Serve the files under `folder`, which must not change meanwhile."""
    return serving_bucket(_Folder(folder))


@contextmanager
def serving_bucket(bucket: Bucket, late: float = 0) -> Iterator[Meter]:
    """Serve from another process, with the share `late` of reads late. The S3 settings point at it."""
    meter = Meter()
    receiver, sender = SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=_serve, args=(bucket, late, meter, sender), daemon=True)
    process.start()
    sender.close()
    try:
        with pointing_at(receiver.recv()):
            yield meter
    finally:
        process.terminate()
        process.join()


def pointing_at(port: int) -> AbstractContextManager[object]:
    """Point the environment's S3 settings at a port on loopback."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    settings.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
    )
    return patch.dict(os.environ, settings, clear=True)


class _Folder:
    def __init__(self, folder: Path) -> None:
        self._objects: dict[str, Object] = {}
        for file in folder.rglob("*"):
            if file.is_file():
                stat = file.stat()
                found = Object(stat.st_size, f"{stat.st_mtime_ns:x}", str(file))
                self._objects[file.relative_to(folder).as_posix()] = found
        self.keys = sorted(self._objects)

    def find(self, key: str) -> Object | None:
        return self._objects.get(key)


def _serve(bucket: Bucket, late: float, meter: Meter, port: Connection) -> None:
    dice = random.Random(0)

    def connect() -> _Connection:
        return _Connection(bucket, meter, lambda: dice.random() < late)

    async def listen() -> None:
        server = await asyncio.get_running_loop().create_server(connect, "127.0.0.1", 0, backlog=4096)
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

    def __init__(self, bucket: Bucket, meter: Meter, is_late: Callable[[], bool]) -> None:
        self._bucket, self._meter, self._is_late = bucket, meter, is_late
        self._loop = asyncio.get_running_loop()
        self._received = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"\r\n\r\n" not in self._received:
            return
        reply, self._received = answer(self._bucket, self._received.decode("latin-1")), b""
        self._meter.requests.value += 1
        wait = LATENCY + (LATE_BY if reply.span and self._is_late() else 0)
        if isinstance(reply.content, str) and len(reply.span) > _SLICE:
            self._loop.call_later(wait, self._send_paced, reply)
        else:
            self._loop.call_later(wait + len(reply.span) / BANDWIDTH, self._send_whole, reply)

    def _send_whole(self, reply: Reply) -> None:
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

    def _send_paced(self, reply: Reply) -> None:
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

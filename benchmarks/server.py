"""A folder served as a bucket on loopback, with a cloud's latency and bandwidth, counting what it sends."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

from benchmarks.s3_protocol import Reply, answer

LATENCY = 0.02
"""Seconds before each reply."""
BANDWIDTH = 90e6
"""Bytes a second, for each connection."""

_SLICE = 256 * 1024
_QUIET = 1.0

SPAWN = multiprocessing.get_context("spawn")


class Meter:
    """The bytes of objects that the server has sent. Child processes can share it."""

    def __init__(self) -> None:
        self._sent = SPAWN.Value("q", 0)

    @property
    def sent(self) -> int:
        return self._sent.value

    def add(self, count: int) -> None:
        with self._sent.get_lock():
            self._sent.value += count

    def settle(self) -> int:
        """Wait until nothing is being sent, and give the count."""
        while True:
            before = self.sent
            time.sleep(_QUIET)
            if self.sent == before:
                return before


@contextmanager
def serving(folder: Path) -> Iterator[Meter]:
    """Serve `folder` from a process of its own, and point the environment's S3 settings at it."""
    meter = Meter()
    receiver, sender = SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=_serve, args=(folder, meter, sender), daemon=True)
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


def _serve(folder: Path, meter: Meter, port: Connection) -> None:
    with _Server(("127.0.0.1", 0), _Handler) as server, suppress(KeyboardInterrupt):
        server.files = {file.name: file for file in folder.iterdir()}
        server.meter = meter
        port.send(server.server_port)
        server.serve_forever()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    files: dict[str, Path]
    meter: Meter


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # A loader that closes hangs up on its read-ahead.
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def do_HEAD(self) -> None:
        self._begin()

    def do_GET(self) -> None:
        reply = self._begin()
        if reply.file:
            self._pace(reply.file, reply.span)
        else:
            self.wfile.write(reply.text)

    def _begin(self) -> Reply:
        reply = answer(self.server.files, self.path, self.headers["Range"], self.headers["If-Match"])
        time.sleep(LATENCY)
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(reply.text or reply.span)))
        self.end_headers()
        return reply

    def _pace(self, path: Path, span: range) -> None:
        began = time.monotonic()
        with path.open("rb") as file:
            for start in span[::_SLICE]:
                stop = min(start + _SLICE, span.stop)
                time.sleep(max(0, began + (stop - span.start) / BANDWIDTH - time.monotonic()))
                self.server.meter.add(self.connection.sendfile(file, start, stop - start))

"""A bucket of made-up small objects on loopback. It costs little CPU time, and can answer late."""

import asyncio
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized
from urllib.parse import parse_qsl, urlsplit

from benchmarks.server import LATENCY, SPAWN, pointing_at

OBJECT_BYTES = 10_000
LATE_BY = 1.0
_PAGE = 1000
_ETAG = '"0123456789abcdef0123456789abcdef"'
_BODY = bytes(OBJECT_BYTES)


def key(number: int) -> str:
    """56 characters, with 1,300 objects to a folder. Keys sort as their numbers do."""
    return f"datasets/photos/train/n{number // 1300:08}/image-{number:013}.jpeg"


@contextmanager
def serving(count: int, late: float = 0) -> Iterator[Synchronized]:
    """Serve `count` objects from another process, with the share `late` of reads late. Counts requests."""
    requests = SPAWN.Value("q", 0, lock=False)
    receiver, sender = SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=_serve, args=(count, late, requests, sender), daemon=True)
    process.start()
    sender.close()
    try:
        with pointing_at(receiver.recv()):
            yield requests
    finally:
        process.terminate()
        process.join()


def _serve(count: int, late: float, requests: Synchronized, port: Connection) -> None:
    dice = random.Random(0)

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                url = urlsplit((await reader.readuntil(b"\r\n\r\n")).split(maxsplit=2)[1].decode())
                requests.value += 1
                await asyncio.sleep(LATENCY + (LATE_BY if not url.query and dice.random() < late else 0))
                body = _listing(count, dict(parse_qsl(url.query))) if url.query else _BODY
                head = f"HTTP/1.1 200 OK\r\nETag: {_ETAG}\r\nContent-Length: {len(body)}\r\n"
                writer.write(f"{head}Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\r\n".encode() + body)
        writer.close()

    async def run() -> None:
        server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=1024)
        port.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    with suppress(KeyboardInterrupt):
        asyncio.run(run())


def _listing(count: int, query: dict[str, str]) -> bytes:
    numbers, prefix = range(count), query.get("prefix", "")
    after = query.get("continuation-token") or query.get("start-after", "")
    start = max(bisect_left(numbers, prefix, key=key), bisect_right(numbers, after, key=key))
    end = bisect_left(numbers, prefix + "~", key=key)
    page = numbers[start : min(end, start + _PAGE)]
    rest = f"<Size>{OBJECT_BYTES}</Size><ETag>{_ETAG}</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>"
    text = "".join(f"<Contents><Key>{key(number)}</Key>{rest}</Contents>" for number in page)
    if more := page.stop < end:
        text += f"<NextContinuationToken>{key(page[-1])}</NextContinuationToken>"
    return (
        f"<ListBucketResult><IsTruncated>{str(more).lower()}</IsTruncated>{text}</ListBucketResult>".encode()
    )

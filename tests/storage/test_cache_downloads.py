"""What a cache saves and costs, as counted by a web server."""

import asyncio
import errno
import os
import random
import threading
from contextlib import aclosing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncdata as ad
from asyncdata.runtime.loop import Resources
from asyncdata.storage import Storage


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        data, asked = self.server.files[self.path], self.headers["Range"]
        first, _, last = (asked or "bytes=0-")[6:].partition("-")
        body = memoryview(data)[int(first) : int(last) + 1 if last else None]
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{len(data)}")
        for name, value in {"ETag": '"1"', "Accept-Ranges": "bytes", "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if asked != "bytes=0-0":  # That is a listing.
                self.server.sent.append(len(body))
            self.wfile.write(body)

    do_HEAD = do_GET


class Counting(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        """A client may hang up at any time."""

    def put(self, name, data):
        self.files[f"/{name}"] = data
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def shards(self, label, count, size):
        return [self.put(f"{label}{n}.txt", (b"%9999d\n" % n) * (size // 10_000)) for n in range(count)]

    def taken(self):
        """The bytes and the requests since the last call."""
        sent, self.sent = self.sent, []
        return sum(sent), len(sent)

    def cost(self, pipeline, epoch=0, **options):
        """Of one epoch in a new job."""
        with ad.Loader(pipeline, seed=epoch, **options) as loader:
            for _ in loader:
                pass
            loader.state_dict()
        return self.taken()


@pytest.fixture
def server():
    with Counting(("127.0.0.1", 0), Handler) as server:
        server.files, server.sent = {}, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def shards(urls, shuffled=False, **transfer):
    return ad.read(urls, shuffle_files=shuffled, transfer=ad.Transfer(**transfer))


def loose(urls, shuffled=False, **transfer):
    return ad.files(urls, shuffle=shuffled, transfer=ad.Transfer(**transfer)) | ad.fetch()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("share", [0.25, 0.5, 0.75])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("source", "count"), [(shards, 8), (loose, 8), (loose, 80)])
def test_hits_are_the_caches_share(server, tmp_path, source, count, shuffled, share, workers):
    urls, size = server.shards("a", count, 24_000_000 // count), int(24_000_000 * share)
    pipeline = source(urls, shuffled, cache_dir=tmp_path, cache_size=size)
    options = {"workers": workers, "lanes": workers or 1}
    server.cost(pipeline, **options)
    for epoch in (1, 2, 3):
        assert 24_000_000 - server.cost(pipeline, epoch, **options)[0] >= 0.9 * size
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= size


def limit_disk(monkeypatch, folder, room):
    """Let writes fail as on a disk of `room` bytes."""
    write = os.pwrite

    def limited(descriptor, data, at):
        if len(data) > 100_000 and sum(path.stat().st_size for path in folder.glob("*/??/*")) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data, at)

    monkeypatch.setattr(os, "pwrite", limited)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("trouble", ["failing", "full", "none"])
@pytest.mark.parametrize("kind", ["lines", "column"])
def test_a_cache_costs_no_more_than_none(server, tmp_path, monkeypatch, kind, trouble, lanes):
    urls, format = server.shards("a", 2, 5_000_000), None
    if kind == "column":
        table = pa.table({"n": range(800), "wide": [os.urandom(10_000) for _ in range(800)]})
        pq.write_table(table, sink := pa.BufferOutputStream(), row_group_size=100)
        urls, format = [server.put("a.parquet", sink.getvalue().to_pybytes())], ad.Parquet(columns=["n"])
    if trouble == "failing":
        limit_disk(monkeypatch, tmp_path, 0)
    transfer = ad.Transfer(cache_dir=tmp_path, cache_size="2MiB" if trouble == "full" else "1GB")
    size, requests = server.cost(ad.read(urls, format), lanes=lanes)
    for _ in range(2):
        cost = server.cost(ad.read(urls, format, transfer=transfer), lanes=lanes)
        assert cost[0] <= size and cost[1] <= requests
    assert trouble != "none" or cost == (0, 0)


@pytest.mark.parametrize("full", ["cache", "disk"])
def test_data_that_is_no_longer_read_gives_way(server, tmp_path, monkeypatch, full):
    transfer = {"cache_dir": tmp_path, "cache_size": 8_000_000 if full == "cache" else "1GB"}
    if full == "disk":
        limit_disk(monkeypatch, tmp_path, 8_000_000)
    server.cost(shards(server.shards("old", 2, 5_000_000), **transfer))
    new = shards(server.shards("new", 2, 3_000_000), True, **transfer)
    assert server.cost(new)[0] > 4_000_000
    # The policy's own tests pin the fourth epoch for whole blocks. Here pieces race for the last of the room,
    # and the rest of a block that was kept in part is noticed only once 3 MiB of it have been missed.
    assert any(server.cost(new, epoch)[0] <= 600_000 for epoch in range(1, 35))


def test_a_full_disk_gives_up_the_first_format_at_once(server, tmp_path, monkeypatch):
    (old := tmp_path / "asyncdata-1/a2").mkdir(parents=True)
    for n in range(4):
        (old / str(n)).write_bytes(bytes(1_000_000))
    limit_disk(monkeypatch, tmp_path, 4_000_000)
    pipeline = loose(server.shards("a", 1, 3_000_000), cache_dir=tmp_path, cache_size="1GB")
    server.cost(pipeline)
    assert server.cost(pipeline) == (0, 0)


@pytest.mark.anyio
@pytest.mark.parametrize("first", ["records", "sequence"])
async def test_small_reads_are_exact_and_serve_any_later_ranges(server, tmp_path, first):
    rng = random.Random(0)
    data = rng.randbytes(3_000_000)
    file = ad.File(server.put("a", data), size=len(data), version='"1"')
    edges = sorted(rng.sample(range(1, len(data)), 60))

    async def epoch(edges):
        async def read(start, stop):
            assert b"".join([piece async for piece in storage.read(file, start, stop)]) == data[start:stop]

        spans = list(zip([0, *edges], [*edges, len(data)], strict=True))
        await asyncio.gather(*(read(*span) for span in rng.sample(spans, len(spans))))
        return server.taken()

    async with aclosing(Resources()) as resources:
        storage = Storage.of(resources, transfer=ad.Transfer(cache_dir=tmp_path))
        assert await epoch(edges if first == "records" else []) == (
            len(data),
            61 if first == "records" else 1,
        )
        for later in (edges, sorted(rng.sample(edges, 20)), []):
            assert await epoch(later) == (0, 0)


@pytest.mark.slow
@pytest.mark.anyio
async def test_small_reads_in_a_new_order_hit_the_caches_share(server, tmp_path):
    file = ad.File(server.put("a", bytes(8_000_000)), size=8_000_000, version='"1"')
    async with aclosing(Resources()) as resources:
        storage = Storage.of(resources, transfer=ad.Transfer(cache_dir=tmp_path, cache_size=4_000_000))
        for epoch in range(5):
            for start in random.Random(epoch).sample(range(0, file.size, 40_000), 200):
                assert (
                    sum([len(piece) async for piece in storage.read(file, start, start + 40_000)]) == 40_000
                )
            assert file.size - server.taken()[0] >= 3_600_000 * bool(epoch)

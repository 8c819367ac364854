"""The bare transport, parser, decoder or tokenizer of each workload, with no pipeline around it.

What they make is dropped at once, so they give `range(n)` in the place of a batch of `n` samples.

A loader also pays for what these leave out: the listing and start-up, a dict or an array for each sample
under the GIL, copying images out of their ranges, page faults, and freeing rows that a shuffle has scattered.
"""

import asyncio
import io
import os
import queue
import random
import re
import tarfile
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from benchmarks.compare import work
from benchmarks.compare.corpus import BUCKET, Corpus

_SOCKETS = 512
_RANGES = 64
_RANGE_BYTES = 4 << 20
_INFLATE_BYTES = 256 << 10
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)

_Report = Callable[[int], None]


def sockets(corpus: Corpus) -> Iterator[range]:
    """Unsigned requests on connections that stay open, with no listing and no HTTP library."""
    address = urlsplit(os.environ["AWS_ENDPOINT_URL"])
    lines = (
        f"GET /{BUCKET}/{key} HTTP/1.1\r\nHost: {address.netloc}\r\n\r\n" for key in corpus.keys("loose")
    )
    requests = iter([line.encode() for line in lines])
    unreported = 0

    class Client(asyncio.Protocol):
        def __init__(self, report: _Report) -> None:
            self.report, self.missing = report, 0
            self.ended = asyncio.get_running_loop().create_future()

        def connection_made(self, transport: asyncio.Transport) -> None:
            self.transport = transport
            self.ask()

        def ask(self) -> None:
            if request := next(requests, None):
                self.transport.write(request)
            else:
                self.ended.set_result(None)

        def data_received(self, data: bytes) -> None:
            nonlocal unreported
            if not self.missing:
                if not data.startswith(b"HTTP/1.1 200"):
                    self.ended.set_exception(ConnectionError(f"The server said {data[:300]!r}"))
                    return
                self.missing = data.index(b"\r\n\r\n") + 4 + int(_LENGTH.search(data)[1])
            self.missing -= len(data)
            if not self.missing:
                unreported += 1
                self.ask()
                if unreported == 32 or self.ended.done():
                    self.report(unreported)
                    unreported = 0

    async def converse(report: _Report) -> None:
        loop = asyncio.get_running_loop()
        _, client = await loop.create_connection(partial(Client, report), address.hostname, address.port)
        await client.ended

    return _in_tasks(converse, _SOCKETS)


def ranges(corpus: Corpus, name: str) -> Iterator[range]:
    """obstore reads every shard in ranges. Each comes in one piece, its cheapest way, and is not parsed."""
    store, each = work.store(), corpus.samples_each(name)
    sizes = {key: (corpus.folder / key).stat().st_size for key in corpus.keys(name)}
    todo = ((key, start) for key, size in sizes.items() for start in range(0, size, _RANGE_BYTES))

    async def read(report: _Report) -> None:
        for key, start in todo:
            stop = min(start + _RANGE_BYTES, sizes[key])
            reply = await store.get_async(key, options={"range": (start, stop)})
            await reply.bytes_async()
            report(each * stop // sizes[key] - each * start // sizes[key])

    return _in_tasks(read, _RANGES)


def slicing(corpus: Corpus) -> Iterator[range]:
    """Samples are cut from a shard in memory, at places known beforehand. No parser does less."""
    path, *_ = paths = corpus.paths("small")
    data = path.read_bytes()
    with tarfile.open(path) as tar:
        members = tar.getmembers()
    keys = [slice(member.offset, member.offset + member.name.index(".")) for member in members[::2]]
    contents = [slice(member.offset_data, member.offset_data + member.size) for member in members]
    batches = list(work.in_lists(zip(keys, contents[::2], contents[1::2], strict=True)))

    def cut(places: list[tuple[slice, slice, slice]]) -> list[dict[str, Any]]:
        return [{"__key__": data[k].decode(), "bin": data[b], "cls": data[c]} for k, b, c in places]

    return (range(len(cut(places))) for _ in paths for places in batches)


def decoding(corpus: Corpus) -> Iterator[range]:
    """The workload's own `decode`, on JPEGs in memory."""
    path, *_ = paths = corpus.paths("images")
    with tarfile.open(path) as tar:
        samples = [{"jpg": tar.extractfile(member).read(), "cls": b"0"} for member in tar.getmembers()[::2]]

    def decode(some: list[dict[str, Any]], report: _Report) -> None:
        for sample in some:
            work.decode(sample)
        report(len(some))

    return _in_threads(decode, list(work.in_lists(samples * len(paths), 16)))


def inflating(corpus: Corpus) -> Iterator[range]:
    """ISA-L and msgspec, on files in memory."""

    def parse(data: bytes, report: _Report) -> None:
        for rows in _json_rows(data):
            report(len(rows))

    return _in_threads(parse, [path.read_bytes() for path in corpus.paths("jsonl")])


def making_rows(corpus: Corpus) -> Iterator[range]:
    """pyarrow on files in memory, with the rows built column by column."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def convert(data: bytes, report: _Report) -> None:
        for batch in pq.ParquetFile(pa.BufferReader(data)).iter_batches(1000, use_threads=False):
            ids, texts = (column.to_numpy(zero_copy_only=False).tolist() for column in batch.columns)
            report(len([{"id": number, "text": text} for number, text in zip(ids, texts, strict=True)]))

    files = [path.read_bytes() for path in corpus.paths("parquet")]
    pq.read_table(io.BytesIO(files[0]))["text"].chunk(0).to_numpy(zero_copy_only=False)  # Its late imports.
    return _in_threads(convert, files)


def encoding(corpus: Corpus) -> Iterator[range]:
    """`encode_batch` on texts in memory. The ids are counted, and never taken out."""
    tokenizer = work.tokenizer(corpus)
    files = (path.read_bytes() for path in corpus.paths("jsonl")[:8])
    texts = (row["text"] for data in files for rows in _json_rows(data) for row in rows)

    def encode(some: list[str], report: _Report) -> None:
        tokens = sum(map(len, tokenizer.encode_batch(some))) + len(some)
        report(round(tokens / work.BLOCK))

    return _in_threads(encode, list(work.in_lists(texts, 1000)))


def generators(corpus: Corpus) -> Iterator[list[int]]:
    """The builtin `map`, a generator that shuffles, and one that batches."""
    numbers = map(work.increment, range(corpus.scaled(work.INTEGERS)))
    draw = random.Random(0).random

    def shuffled() -> Iterator[int]:
        held = list(islice(numbers, work.SHUFFLE))
        size = len(held)
        for number in numbers:
            slot = int(draw() * size)
            out, held[slot] = held[slot], number
            yield out
        yield from held

    return work.in_lists(shuffled())


def _json_rows(data: bytes) -> Iterator[list[Any]]:
    from isal import isal_zlib
    from msgspec.json import Decoder

    inflater, parse, rest = isal_zlib.decompressobj(wbits=31), Decoder().decode_lines, b""
    for start in range(0, len(data), _INFLATE_BYTES):
        text = rest + inflater.decompress(memoryview(data)[start : start + _INFLATE_BYTES])
        end = text.rfind(b"\n") + 1
        rest = text[end:]
        yield parse(memoryview(text)[:end])


def _in_tasks(task: Callable[[_Report], Awaitable[None]], count: int) -> Iterator[range]:
    import uvloop

    async def run(report: _Report) -> None:
        await asyncio.gather(*(task(report) for _ in range(count)))

    return _in_threads(lambda main, report: uvloop.run(main(report)), [run])


def _in_threads(function: Callable[[Any, _Report], None], items: Iterable[Any]) -> Iterator[range]:
    """Share `items` among a thread for each core. `function` reports the samples that it finishes."""
    todo = iter(items)
    counts: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def drain() -> None:
        try:
            for item in todo:
                function(item, counts.put)
        finally:
            counts.put(None)

    for _ in range(work.CORES):
        threading.Thread(target=drain, daemon=True).start()
    for _ in range(work.CORES):
        yield from map(range, iter(counts.get, None))

"""Small files in every format, and a plain model of how `read` shares them among lanes."""

import gzip
import io
import json
import lzma
import random
import zipfile
from collections import deque
from functools import cache, partial
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
from model import Case
from samples import jsonl_of, tar_of, tfrecord_of

import asyncdata as ad
from asyncdata.order.randomness import permute

FOLDERS, LOOSE = 12, 11
FAULTS = {503: 0.04, 500: 0.01, "cut": 0.2, "short": 0.02, "stall": 0.003}
"""The share of requests that the server spoils in each way."""


class Shard(NamedTuple):
    name: str
    data: bytes
    ids: list[int]
    starts: list[int] | str
    """Each record's first byte, where a lane may enter the file there. Otherwise "rows" or "dealt"."""

    def part(self, low, high):
        """The ids for the lane that has these bytes."""
        size = len(self.data)
        if self.starts == "rows":
            return self.ids[len(self.ids) * low // size : len(self.ids) * high // size]
        if self.starts == "dealt":
            points = [n * 0x9E3779B97F4A7C15 % 2**64 >> 2 for n in range(len(self.ids))]
            low, high = (low << 62) // size, (high << 62) // size
        else:
            points = self.starts
        return [id for id, point in zip(self.ids, points, strict=True) if low <= point < high]


def _lines(lines):
    return b"".join(lines), [0, *accumulate(map(len, lines))][:-1]


def _table(ids, extension):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table, file = pa.table({"id": pa.array(ids, pa.int64())}), io.BytesIO()
    if extension == "parquet":
        pq.write_table(table, file, row_group_size=3)
        return file.getvalue(), "rows"
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 2)
    return file.getvalue(), "dealt"


def _zip(ids):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for id in ids:
            archive.writestr(zipfile.ZipInfo(f"{id}.id"), b"%d" % id)
    return file.getvalue(), [entry.header_offset for entry in archive.infolist()]


def _npy(ids):
    np.save(file := io.BytesIO(), np.array(ids, "<i8").reshape(-1, 1))
    return file.getvalue(), list(range(file.tell() - 8 * len(ids), file.tell(), 8))


def _tar(ids):
    return tar_of({f"{id}.{kind}": b"%d" % id for id in ids for kind in ("id", "txt")})


WRITERS = {
    "jsonl": lambda ids: _lines([jsonl_of([{"id": id, "pad": "x" * (id % 7 * 30)}]) for id in ids]),
    "txt": lambda ids: _lines([b"%d\r\n" % id for id in ids]),
    "jsonl.gz": lambda ids: (gzip.compress(jsonl_of(ids), mtime=0), "dealt"),
    "json": lambda ids: (json.dumps(ids).encode(), "dealt"),
    "csv": lambda ids: (b"id,other\n" + b"".join(b'%d,"a\nb"\n' % id for id in ids), "dealt"),
    "tar": lambda ids: (_tar(ids), "dealt"),
    "tar.xz": lambda ids: (lzma.compress(_tar(ids), preset=0), "dealt"),
    "tfrecord": lambda ids: (
        tfrecord_of(b"\n\r\n\x0b\n\x02id\x12\x05\x1a\x03\n\x01%c" % id for id in ids),
        "dealt",
    ),
    "parquet": lambda ids: _table(ids, "parquet"),
    "arrow": lambda ids: _table(ids, "arrow"),
    "zip": _zip,
    "npy": _npy,
}


@cache
def shards(folder):
    """Every format is the first of some folder. Ids are below 128, and so one byte in a TFRecord."""
    rng, ids = random.Random(folder), count()
    kinds = [list(WRITERS)[folder % len(WRITERS)], *rng.choices(list(WRITERS), k=rng.randint(0, 4))]
    found = []
    for number, kind in enumerate(kinds):
        some = [next(ids) for _ in range(rng.randint(0 if number else 4, 7))]
        data, starts = WRITERS[kind](some)
        found.append(Shard(f"{folder}/{number}.{kind}", data, some, starts))
    return found


def fill(put):
    for folder in range(FOLDERS):
        for shard in shards(folder):
            put(shard.name, shard.data)
    for number in range(LOOSE):
        put(f"loose/{number:02}", b"%d" % number + b" " * 999)


def identify(record):
    value = record["id"] if isinstance(record, dict) else record
    return int(value[0] if isinstance(value, np.ndarray) else value)


def _order(size, shuffled, ctx):
    return permute(ctx.key("order"), size, np.arange(size)).tolist() if shuffled else list(range(size))


def dealt(ids, shuffled, ctx):
    """A lane's part of `items` or `files`."""
    return [ids[n] for n in _order(len(ids), shuffled, ctx)[ctx.lane :: ctx.lanes]]


def _spans(files, ctx):
    """The ids of each file that the lane has bytes of. Files without bytes are dealt out."""
    total, start, empty = sum(len(file.data) for file in files), 0, count()
    low, high = total * ctx.lane // ctx.lanes, total * (ctx.lane + 1) // ctx.lanes
    for file in files:
        end = start + len(file.data)
        if max(low, start) < min(high, end):
            yield deque(file.part(max(low, start) - start, min(high, end) - start))
        elif start == end and next(empty) % ctx.lanes == ctx.lane:
            yield deque()
        start = end


def read_source(rng, root, options, folder=None, manifest=None):
    folder = rng.randrange(FOLDERS) if folder is None else folder
    shuffled, width = rng.random() < 0.6, rng.choice([1, 2, 8])
    files = shards(folder)

    def lane(ctx):
        waiting = deque(_spans([files[i] for i in _order(len(files), shuffled, ctx)], ctx))
        turns, ids = deque(waiting.popleft() for _ in range(min(width, len(waiting)))), []
        while turns:
            if span := turns.popleft():
                ids.append(span.popleft())
                turns.append(span)
            elif waiting:
                turns.appendleft(waiting.popleft())
        return ids

    source = ad.read(root + (manifest or f"{folder}/"), shuffle_files=shuffled, interleave=width, **options)
    return Case(source | ad.map(identify), lane, int(shuffled))


def _number_in(blob):
    assert blob.data.endswith(b" " * 999)
    return int(blob.data)


def fetch_source(rng, root, options):
    shuffled = rng.random() < 0.5
    source = ad.files(f"{root}loose/", shuffle=shuffled, **options) | ad.fetch(
        concurrency=rng.choice([1, 3, None])
    )
    return Case(source | ad.map(_number_in), partial(dealt, range(LOOSE), shuffled), int(shuffled))


def records_source(rng, root, options):
    indexable = [
        shard
        for folder in range(FOLDERS)
        for shard in shards(folder)
        if shard.name.partition(".")[2] in ("jsonl", "txt", "csv", "tar", "tfrecord", "parquet", "zip", "npy")
    ]
    files, shuffled = sorted(rng.sample(indexable, rng.randint(1, 4))), rng.random() < 0.7
    ids = [id for file in files for id in file.ids]
    records = ad.Records([root + file.name for file in files], **options)
    return Case(
        ad.items(records, shuffle=shuffled) | ad.map(identify), partial(dealt, ids, shuffled), int(shuffled)
    )

"""A small writer of MDS shards and their index. Values are given as their stored bytes."""

import bz2
import gzip
import json
import struct
import sys
from itertools import accumulate

import pyarrow as pa

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESS = {
    "zstd": zstd.compress,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "br": lambda data: pa.compress(data, "brotli", asbytes=True),
    "snappy": lambda data: pa.compress(data, "snappy", asbytes=True),
}
COLUMNS = [("id", "int", 8), ("text", "str", None)]


def settings(columns):
    names, encodings, sizes = map(list, zip(*columns, strict=True))
    return {"format": "mds", "column_names": names, "column_encodings": encodings, "column_sizes": sizes}


def shard(columns, samples):
    """`columns` are triples of a name, an encoding and a size."""
    stored = []
    for values in samples:
        sizes = [len(value) for value, column in zip(values, columns, strict=True) if column[2] is None]
        stored.append(struct.pack(f"<{len(sizes)}I", *sizes) + b"".join(values))
    text = json.dumps(settings(columns)).encode()
    offsets = accumulate(map(len, stored), initial=8 + 4 * len(stored) + len(text))
    return struct.pack(f"<{len(stored) + 2}I", len(stored), *offsets) + text + b"".join(stored)


def rows(numbers):
    return [{"id": n, "text": "é" * (n % 7)} for n in numbers]


def numbered(numbers):
    return shard(COLUMNS, [(struct.pack("<q", row["id"]), row["text"].encode()) for row in rows(numbers)])


def offsets(data):
    return list(struct.unpack_from(f"<{int.from_bytes(data[:4], 'little') + 1}I", data, 4))


def patched(data, at, number):
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


def put_shard(put, name, numbers, compression=None, folder=""):
    """Store a shard as Mosaic's writer does, and give its entry in the index."""
    data = numbered(numbers)
    entry = settings(COLUMNS) | {"samples": len(numbers), "compression": compression, "zip_data": None}
    entry["raw_data"] = {"basename": name, "bytes": len(data), "hashes": {}}
    if compression:
        codec = compression.partition(":")[0]
        name, data = f"{name}.{codec}", COMPRESS[codec](data)
        entry["zip_data"] = {"basename": name, "bytes": len(data), "hashes": {}}
    put(folder + name, data)
    return entry


def put_index(put, entries, folder=""):
    put(folder + "index.json", json.dumps({"version": 2, "shards": entries}).encode())

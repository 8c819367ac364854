"""Small binary files that stand for much data are read in bounded memory, or refused at a named limit."""

import gzip
import struct
import subprocess
import sys

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest
from format_harness import archive, clean, entry, read
from test_arrow_formats import parquet_of

import asyncdata as ad
from asyncdata.formats import parquet as parquet_format
from asyncdata.formats.parquet_pages import ColumnChunk

MIB = 1 << 20
PROGRAM = """
import itertools, re, resource, sys
import asyncdata as ad
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
try:
    print(sum(1 for _ in itertools.islice(ad.read(sys.argv[1]), 20_000)))
except ad.FormatError as error:
    print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def ipc(*columns, compression=None):
    batches = [pa.record_batch({"v": column}) for column in columns]
    options = pa.ipc.IpcWriteOptions(compression=compression, allow_64bit=True)
    with pa.ipc.new_file(file := pa.BufferOutputStream(), batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return file.getvalue().to_pybytes()


def parquet(column, **options):
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False, **options}
    return parquet_of(pa.table({"v": column}), 1 << 26, **options)


def repeated(count, size=MIB, others=0):
    words = pa.array(["x" * size, *map(str, range(others))])
    return pa.DictionaryArray.from_arrays(pa.array([0] * count + [*range(1, others + 1)], "int32"), words)


def one_list(values):
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def nulls(count):
    return pa.Array.from_buffers(pa.null(), count, [None])


def zeros(count, size):
    return pa.Array.from_buffers(
        pa.binary(size), count, [None, pa.py_buffer(np.zeros(count * size, np.uint8))]
    )


def views(count):
    view = struct.pack("<i4sii", MIB, b"xxxx", 0, 0)
    return pa.Array.from_buffers(
        pa.string_view(), count, [None, pa.py_buffer(view * count), pa.py_buffer(b"x" * MIB)]
    )


def field(tag, data):
    size, digits = len(data), []
    while size >= 0x80:
        size, digits = size >> 7, [*digits, size & 0x7F | 0x80]
    return bytes([tag, *digits, size]) + data


def tfrecord(kind, values):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    example = field(10, field(10, field(10, b"v") + field(18, field(kind, values))))
    return checked(struct.pack("<Q", len(example))) + checked(example)


DECODED = "max_decoded_bytes=268435456"
QUICK = {
    "dictionary.parquet": (lambda: parquet(repeated(600)), "600"),
    "zstd.arrow": (lambda: ipc(zeros(1000, MIB), compression="zstd"), DECODED),
}
SLOW = {
    "4000 rows.parquet": (lambda: parquet(repeated(4000)), "4000"),
    "skewed.parquet": (lambda: parquet(repeated(2000, MIB // 2, 9000)), "11000"),
    "prefixes.parquet": (
        lambda: parquet(
            pa.chunked_array([["x" * MIB]] * 1500), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
        ),
        "1500",
    ),
    "nulls.parquet": (lambda: parquet(nulls(60_000_000)), "20000"),
    "list.parquet": (lambda: parquet(one_list(pa.array(np.zeros(50_000_000, np.int8)))), DECODED),
    "list of entries.parquet": (lambda: parquet(one_list(repeated(4000))), DECODED),
    "masks.parquet": (
        lambda: parquet(pa.FixedSizeListArray.from_arrays(np.ones(40_960_000, np.int8), 2048)),
        "20000",
    ),
    "page.parquet": (lambda: parquet(zeros(300, MIB), use_dictionary=False, data_page_size=1 << 30), DECODED),
    "dictionary.arrow": (lambda: ipc(repeated(4000)), "4000"),
    "runs.arrow": (lambda: ipc(pa.RunEndEncodedArray.from_arrays([4000], ["x" * MIB])), "4000"),
    "long run.arrow": (lambda: ipc(pa.RunEndEncodedArray.from_arrays([2**40], [1])), "20000"),
    "views.arrow": (lambda: ipc(views(4000)), "4000"),
    "list views.arrow": (
        lambda: ipc(pa.ListViewArray.from_arrays([0] * 2000, [1] * 2000, ["x" * MIB])),
        "2000",
    ),
    "nulls.arrow": (lambda: ipc(nulls(2**40)), "20000"),
    "list.arrow": (lambda: ipc(one_list(nulls(2**33))), DECODED),
    "header.tar.gz": (
        lambda: gzip.compress(entry("k.a", type=b"x", size=4 << 30) + bytes(MIB)),
        "max_header_bytes",
    ),
    "member.tar.gz": (lambda: gzip.compress(entry("k.a", size=4 << 30) + bytes(MIB)), "max_record_bytes"),
    "members.tar.gz": (
        lambda: (
            gzip.compress(entry("0.a", bytes(MIB)) + entry("1.a", bytes(MIB))) * 700
            + gzip.compress(archive())
        ),
        "1400",
    ),
    "integers.tfrecord.gz": (
        lambda: gzip.compress(tfrecord(26, field(10, bytes(40 * MIB))), 1),
        "max_record_bytes",
    ),
    "strings.tfrecord.gz": (
        lambda: gzip.compress(tfrecord(10, b"\n\2ab" * (8 * MIB)), 1),
        "max_record_bytes",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
@pytest.mark.quick_cases(1)
def test_under_a_memory_cap(tmp_path, name):
    make, expected = (QUICK | SLOW)[name]
    (tmp_path / name).write_bytes(make())
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result, peak = done.stdout.splitlines()
    assert result == expected if expected.isdigit() else expected in result
    assert "corrupt" not in result
    assert int(peak) < 600 << 10


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (ad.Arrow, lambda: ipc(zeros(2, MIB), compression="zstd")),
        (ad.Arrow, lambda: ipc(repeated(2), compression="zstd")),
        (ad.Parquet, lambda: parquet(repeated(2))),
    ],
)
def test_the_limit_can_be_raised(kind, data):
    outcome = read(kind(max_decoded_bytes=MIB // 2), data())
    assert "max_decoded_bytes=524288" in (outcome.error or outcome.spoilt[0][1])
    assert [len(row["v"]) for row in clean(read(kind(max_decoded_bytes=3 * MIB), data()))] == [MIB] * 2


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "lz4", "zstd", "brotli"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_many_short_lists_are_told_from_one_long_one(compression, version):
    format, options = (
        ad.Parquet(max_decoded_bytes=200_000),
        {"compression": compression, "data_page_version": version},
    )
    short = [[[1] * 40] * (n % 4) for n in range(1000)]
    assert [row["v"] for row in clean(read(format, parquet(short, **options)))] == short
    outcome = read(format, parquet([[], [[1] * 60_000], []], **options))
    assert (outcome.items, "a row, with its column 'v." in outcome.spoilt[0][1]) == ([], True)


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_short_shared_prefixes_are_told_from_long_ones(compression, version):
    options = {"compression": compression, "data_page_version": version, "use_dictionary": False}
    options["column_encoding"], format = "DELTA_BYTE_ARRAY", ad.Parquet(max_decoded_bytes=2 * MIB)
    words = [[f"word {n * m}" for n in range(900)] for m in range(9)] + [None]
    assert [row["v"] for row in clean(read(format, parquet(words, **options)))] == words
    outcome = read(format, parquet([["x" * 20_000] * 300], **options))
    assert "a row, with its column 'v." in outcome.spoilt[0][1]


@pytest.mark.parametrize(("compression", "version"), [("none", "2.0"), ("snappy", "1.0"), ("zstd", "2.0")])
@pytest.mark.parametrize("uses", ["once", "in a run", "scattered"])
def test_distinct_texts_are_told_from_a_repeated_one(tmp_path, monkeypatch, compression, version, uses):
    long, short = "x" * 20_000, [str(n) for n in range(300)]
    texts = {
        "once": [long, None, *short],
        "in a run": [*short, None, *[long] * 200],
        "scattered": [text for n in range(150) for text in (short[n], long)],
    }[uses]
    (tmp_path / "a.parquet").write_bytes(parquet(texts, compression=compression, data_page_version=version))
    looks, sizes, look, batches = [], [], ColumnChunk.look_closer, parquet_format._batches
    monkeypatch.setattr(ColumnChunk, "look_closer", lambda *args: looks.append(look(*args)))
    monkeypatch.setattr(
        parquet_format, "_batches", lambda *args: (sizes.append(b.nbytes) or b for b in batches(*args))
    )
    rows = ad.read(tmp_path / "a.parquet", ad.Parquet(max_decoded_bytes=350_000))
    assert [row["v"] for row in rows] == texts
    assert max(sizes) < 350_000
    assert (not looks and len(sizes) == 1) == (uses == "once")


def test_many_integers_are_decoded_in_parts():
    (example,) = clean(read(ad.TFRecord(), tfrecord(26, field(10, b"\x81\x80\1" * 400_000))))
    assert example["v"].tolist() == [2**14 + 1] * 400_000

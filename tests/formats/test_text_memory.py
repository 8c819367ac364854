"""Small files that would parse to gigabytes, read under a cap on memory."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from format_harness import clean, read
from samples import tar_of

import asyncdata as ad

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The cap is on Linux's address space.")
slow = pytest.mark.slow

PROGRAM = """
import resource, sys
import asyncdata as ad
list(ad.items([1]) | ad.map(str))
with open("/proc/self/statm") as status:
    cap = int(status.read().split()[0]) * resource.getpagesize() + (int(sys.argv[3]) << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    print(sum(1 for _ in eval(sys.argv[2], {"ad": ad, "path": sys.argv[1]})), "records")
except ad.FormatError as error:
    print(error)
"""
MIB = 1 << 20


def capped(monkeypatch, path, pipeline="ad.read(path)", room=500):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # Each arena reserves 64 MiB of addresses.
    command = [sys.executable, "-c", PROGRAM, str(path), pipeline, str(room)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def gzipped(before, unit, after, mebibytes=240):
    block = gzip.compress(unit * (MIB // len(unit)))
    return gzip.compress(before) + block * mebibytes + gzip.compress(after)


@pytest.mark.parametrize(
    ("name", "before", "unit", "after"),
    [
        ("a.jsonl.gz", b"[", b"{},", b"{}]\n"),
        ("a.json.gz", b"[[", b"{},", b"{}]]"),
        pytest.param("a.jsonl", b"", b"{},", b"\n", marks=slow),
        pytest.param("a.json.gz", b'{"data": [', b"[],", b"0]}", marks=slow),
        pytest.param("a.json.gz", b'{\n"data": [', b'"ab",', b"0]}", marks=slow),
        pytest.param("a.jsonl.gz", b"[", b"0.5,", b"0]", marks=slow),
        pytest.param("a.txt.gz", "😀".encode(), b"a", b"\n", marks=slow),
        pytest.param("a.csv.gz", b"a,b\n", b"xy,", b"\n", marks=slow),
        pytest.param("a.csv.gz", b"", b"xy,", b"\n", marks=slow),
    ],
)
@pytest.mark.quick_cases(1)
def test_one_huge_record_is_refused(tmp_path, monkeypatch, name, before, unit, after):
    data = gzipped(before, unit, after)
    (tmp_path / name).write_bytes(data if name.endswith(".gz") else gzip.decompress(data))
    assert "_bytes=" in capped(monkeypatch, tmp_path / name)


@slow
def test_a_huge_json_member_is_not_decoded(tmp_path, monkeypatch):
    (tmp_path / "a.tar").write_bytes(tar_of({"a.json": b"[" + b"{}," * (80 * MIB) + b"{}]"}))
    said = capped(monkeypatch, tmp_path, "ad.read(path) | ad.decode()", room=900)
    assert "decode(json=json.loads) has no limit" in said


@slow
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zipped_member_of_any_size_is_streamed(tmp_path, monkeypatch, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive, archive.open("a.txt", "w") as member:
        for _ in range(600):
            member.write(b"a" * MIB + b"\n")
    assert capped(monkeypatch, tmp_path, "ad.read(path, 'lines')", room=300) == "600 records\n"


def test_a_heavy_value_spoils_only_itself_and_the_limit_can_be_raised():
    heavy = b"[" + b"[]," * 3_000_000 + b"0]"
    for format, data in (ad.Jsonl(), b"1\n%s\n2\n" % heavy), (ad.Json(), b"[1,%s,2]" % heavy):
        outcome = read(format, data, 3 * MIB)
        assert outcome.items == [1, 2]
        assert (
            f"more memory once parsed than {type(format).__name__}(max_record_bytes=" in outcome.spoilt[0][1]
        )
    with pytest.raises(ad.FormatError, match="has no limit"):
        list(ad.items([{"json": heavy}]) | ad.decode())
    zeros = b"[" + b"0," * 8_500_000 + b"0]"
    assert len(clean(read(ad.Jsonl(max_record_bytes=1 << 30), zeros))[0]) == 8_500_001
    assert not read(ad.Jsonl(), zeros).items


def test_brackets_within_a_string_weigh_nothing():
    text = '\\",{:[' * 1_500_000
    assert clean(read(ad.Jsonl(), json.dumps(text).encode())) == [text]


@pytest.mark.parametrize(
    ("descr", "shape", "problem"), [("<f8", (1 << 40,), "cut short"), ("<M8[s/0]", (1,), "corrupt")]
)
def test_an_array_is_not_decoded_on_its_headers_word(descr, shape, problem):
    out = io.BytesIO()
    np.lib.format.write_array_header_1_0(out, {"descr": descr, "fortran_order": False, "shape": shape})
    with pytest.raises(ad.FormatError, match=problem):
        list(ad.items([{"npy": out.getvalue() + bytes(8)}]) | ad.decode())

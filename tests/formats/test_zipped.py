"""Text and other formats inside zip archives."""

import gzip
import io
import zipfile

import numpy as np
import pytest
from format_harness import Memory, clean, drain, read
from resuming import check_every_save_point, on_ranks
from samples import jsonl_of
from test_placeholders import LFS

import asyncdata as ad
from asyncdata.formats import Zipped

METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
NOTES = {"d/": b"", "__MACOSX/d/._a": b"\0\5", "d/.DS_Store": b"\0", "README.md": b"# Rows\n"}


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return out.getvalue()


@pytest.mark.parametrize(
    ("format", "members", "rows"),
    [
        ("jsonl", {"a.jsonl": b"1\n2", "e.jsonl": b"", "b.json.gz": gzip.compress(b"3\n4\n")}, [1, 2, 3, 4]),
        ("json", {"a.json": b"[1, 2]", "b.json": b"[3]"}, [1, 2, 3]),
        ("csv", {"a.csv": b"n\n1\n2\n", "b.CSV": b"n\n3\n"}, [{"n": n} for n in "123"]),
        ("lines", {"./d/a.txt": b"a\nb", "d/b.txt": b"c\n"}, list("abc")),
    ],
)
def test_the_members_rows_are_read_and_resumed(tmp_path, format, members, rows):
    (path := tmp_path / f"rows.{format}.zip").write_bytes(zip_of(NOTES | members))
    assert check_every_save_point(ad.read(path, format)) == rows
    assert list(ad.read(path.rename(tmp_path / "download"), f"{format}.zip")) == rows


def test_lanes_share_an_archive(tmp_path):
    (tmp_path / "a.zip").write_bytes(zip_of({f"{n}.txt": b"%d\n%d\n" % (n, n + 10) for n in range(10)}))
    pipeline = ad.read(tmp_path, "lines")
    first, state = on_ranks(pipeline, 3, most=2, uneven="allow")
    rest, _ = on_ranks(pipeline, 3, state, uneven="allow")
    assert sorted(int(line) for lines in first + rest for line in lines) == list(range(20))


@pytest.mark.parametrize("method", METHODS)
def test_a_large_member_is_streamed_and_checked(method):
    lines = [f"{n:<999}" for n in range(2500)]
    data = zip_of({"a.txt": "\n".join(lines), "b.txt": "end"}, method)
    whole = read(Zipped(ad.Lines()), data, 70_001)
    assert clean(whole) == [*lines, "end"]
    assert clean(read(Zipped(ad.Lines()), data, cursor=whole.cursors[2400])) == [*lines[2401:], "end"]
    at = data.index(b"PK\1\2") + 16  # the checksum
    corrupt = read(Zipped(ad.Lines()), data[:at] + b"junk" + data[at + 4 :])
    assert "'a.txt' is corrupt" in corrupt.spoilt[0][1]
    assert corrupt.items[-1] == "end"


def test_many_members_take_one_request():
    source = Memory(zip_of({f"{n}.jsonl": jsonl_of([n]) for n in range(50)}))
    assert len(clean(drain(Zipped(ad.Jsonl()).records(source)))) == 50
    assert (len(source.asked), source.open) == (2, 0)


@pytest.mark.parametrize(
    ("members", "cause"),
    [({"a.txt": b"a", "b.jpg": b"b"}, "several kinds"), ({"a.txt": LFS}, "a.zip/a.txt, byte 0: .*Git LFS")],
)
def test_what_is_not_rows_is_refused(tmp_path, members, cause):
    (tmp_path / "a.zip").write_bytes(zip_of(members))
    with pytest.raises(ad.FormatError, match=cause):
        list(ad.read(tmp_path, "lines", on_error=ad.Skip()))


def test_without_such_a_format_an_archive_is_itself(tmp_path):
    (tmp_path / "rows.jsonl.zip").write_bytes(zip_of({"rows.jsonl": b"1\n"}))
    assert [sample["jsonl"] for sample in ad.read(tmp_path)] == [b"1\n"]
    assert list(ad.read(tmp_path, lambda file: zipfile.ZipFile(file).namelist())) == ["rows.jsonl"]


def test_an_archive_under_another_name_is_not_misread():
    assert "format='jsonl.zip'" in read(ad.Jsonl(), zip_of({"a.jsonl": b"1"})).error
    np.savez(out := io.BytesIO(), np.arange(9))
    for data in out.getvalue(), gzip.compress(bytes(99)):
        outcome = read(ad.Tokens("uint8", 2), data)
        assert (outcome.items, "compressed data or a zip archive" in outcome.error) == ([], True)

import gzip
import pickle

import pytest
from format_harness import Memory, archive, drain, entry

from asyncdata import Csv, FormatError, Json, Jsonl, Lines, Tar
from asyncdata.formats import Bz2, Gzipped, Lz4, Xz, Zstd, check_format, format_for


@pytest.mark.parametrize(
    ("url", "asked", "expected"),
    [
        ("s3://b/v1.txt/train.000.tar", None, Tar()),
        ("A.TAR.GZ", None, Gzipped(Tar())),
        ("a.Tgz", None, Gzipped(Tar())),
        ("a.JSONL", None, Jsonl()),
        ("a.ndjson.gzip", None, Gzipped(Jsonl())),
        ("what?#.txt", None, Lines()),
        ("https://host/a.txt.gz?name=b.tar#c", None, Gzipped(Lines())),
        ("a.json.gz", "jsonl", Gzipped(Jsonl())),
        ("a.jsonl", "lines", Lines()),
        ("a", "tar.gz", Gzipped(Tar())),
        ("A.CSV.BZ2", None, Bz2(Csv())),
        ("a.tsv.lz4", None, Lz4(check_format("tsv"))),
        ("c4-00001-of-01024.json.zst", None, Zstd(Json())),
        ("a.txz", None, Xz(Tar())),
        ("a.zst", Zstd(Jsonl(), max_window_bytes=2**31), Zstd(Jsonl(), max_window_bytes=2**31)),
        ("a.gz", "jsonl.gz", Gzipped(Jsonl())),
        ("a.gz", Lines(keep_blank=True), Gzipped(Lines(keep_blank=True))),
    ],
)
def test_the_format_of_a_file(url, asked, expected):
    assert pickle.loads(pickle.dumps(format_for(url, check_format(asked)))) == expected


@pytest.mark.parametrize("url", ["a.xml", "tar", "a.gz", "a.tar/b", "a.tar.br"])
def test_an_unknown_extension_names_the_file_and_the_option(url):
    with pytest.raises(FormatError, match=f"^{url}: .*format="):
        format_for(url, None)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: check_format("xml"), ValueError, "'jsonl'"),
        (lambda: check_format("a.tar"), ValueError, "Unknown format"),
        (lambda: check_format(Tar), TypeError, "parentheses"),
        (lambda: check_format(3), TypeError, "not 3"),
        (lambda: Gzipped("tar"), TypeError, "takes a format"),
        (lambda: Tar(max_padding_bytes=0), ValueError, "max_padding_bytes"),
        (lambda: Jsonl(max_depth=True), TypeError, "max_depth"),
        (lambda: Lines(max_record_bytes="1MB"), TypeError, "max_record_bytes"),
        (lambda: Lines(keep_blank="no"), TypeError, "keep_blank"),
    ],
)
def test_bad_arguments_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_descriptions_are_stable_and_leave_out_limits():
    formats = [Tar(max_record_bytes=9), Jsonl(max_depth=9), Lines(), Lines(keep_blank=True), Gzipped(Jsonl())]
    assert [(format.describe(), format.splittable) for format in formats] == [
        ("tar", False),
        ("jsonl", True),
        ("lines", True),
        ("lines(keep_blank=True)", True),
        ("jsonl.gz", False),
    ]


def test_errors_hold_no_credentials():
    url = "https://user:secret@host/a.bin?signature=secret"
    with pytest.raises(FormatError) as unknown:
        format_for(url, None)
    for message in str(unknown.value), drain(Tar().records(Memory(b"junk", url=url))).error:
        assert message.startswith("https://host/a.bin")
        assert "secret" not in message


@pytest.mark.parametrize(
    ("format", "data"),
    [
        (Tar(), archive(*(entry(f"{i}.a") for i in range(20)))),
        (Lines(), b"line\n" * 1000),
        (Gzipped(Lines()), gzip.compress(b"line\n" * 400_000, 0)),
    ],
    ids=["tar", "lines", "gzip"],
)
def test_closing_a_reader_releases_its_range(format, data):
    source = Memory(data, 2000)
    reader = format.records(source)
    next(reader)
    assert source.open == 1
    reader.close()
    assert source.open == 0

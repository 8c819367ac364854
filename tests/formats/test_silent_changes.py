"""Input that could be read or written wrongly without a word."""

import datetime
import http.server
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_harness import clean, read
from resuming import walk

import asyncdata as ad
from asyncdata.errors import redact


@pytest.mark.parametrize("text", [b"tags\nred|blue\ncat|dog\nup|down\n", b"name,\nalice,x\nbob,y\ncarl,z\n"])
def test_a_header_that_looks_like_a_title_is_not_dropped(text):
    assert "may be a title or the header" in read(ad.Csv(), text).error
    assert len(clean(read(ad.Csv(skip_lines=0), text))) == 3
    assert len(clean(read(ad.Csv(skip_lines=1), text))) == 2


def test_a_parser_may_not_reuse_its_buffer():
    def parse(file):
        buffer = bytearray(2)
        while file.readinto(buffer):
            yield buffer

    with pytest.raises(ad.Error, match="a new object each time"):
        read(ad.Parser(parse), bytes(8))


def test_a_misspelt_column_is_never_skipped(tmp_path):
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "a.parquet")
    with pytest.raises(ad.FormatError, match="no column 'txet'"):
        list(ad.read(tmp_path, ad.Parquet(columns=["txet"]), on_error=ad.Skip()))


NOON = datetime.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize(
    "values",
    [
        (NOON.date(), NOON),
        (NOON, NOON.replace(tzinfo=datetime.UTC)),
        (NOON, 5),
        (np.float32(1), 1e300),
        ("x", b"y"),
    ],
    ids=repr,
)
def test_parquet_refuses_a_value_that_would_change(tmp_path, values):
    with pytest.raises(ad.Error, match="in column 'v'"):
        ad.write(ad.items([{"v": value} for value in values]), f"{tmp_path}/{{}}.parquet", max_count=1)


def test_parquet_keeps_masks_and_times(tmp_path):
    row = {"masked": np.ma.array([1, 2], mask=[0, 1]), "times": np.array([NOON], "datetime64[ns]")}
    ad.write(ad.items([row]), f"{tmp_path}/{{}}.parquet")
    assert list(ad.read(tmp_path)) == [{"masked": [1, None], "times": [NOON]}]


def test_tar_refuses_a_name_that_readers_leave_out(tmp_path):
    with pytest.raises(ad.Error, match="metadata"):
        ad.write(ad.items([{"__key__": "__b", "x__": b"1"}]), f"{tmp_path}/{{}}.tar")


@pytest.mark.parametrize(
    "url", ["http://h/a b?sig=SECRET", "https://h/it's?x=a b&s=SECRET", "http://u:a SECRET@h/"]
)
def test_a_url_with_spaces_keeps_no_secret(url):
    assert "SECRET" not in redact(url)


class ShortRanges(http.server.BaseHTTPRequestHandler):
    """It answers a range with ten lines at most, and never tells the size."""

    body = b"".join(b"%03d\n" % n for n in range(100))

    def do_GET(self):
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        part = self.body[int(first) : int(last or 999) + 1][:40] if first else self.body
        self.send_response(200 if not first else 206 if part else 416)
        if first and part:
            self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/*")
        self.end_headers()
        self.wfile.write(part)

    def log_message(self, *arguments):
        pass


def test_a_resume_goes_on_past_a_short_range_of_unknown_total():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ShortRanges) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with ad.Loader(ad.read(f"http://127.0.0.1:{server.server_port}/a.txt")) as loader:
                lines, states = walk(loader)
                loader.load_state_dict(states[5])
                assert (len(lines), list(loader)) == (100, lines[5:])
        finally:
            server.shutdown()

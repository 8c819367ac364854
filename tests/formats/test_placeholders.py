"""Pointers and servers' pages that were saved in place of the data."""

import json

import pytest

import asyncdata as ad

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 123456\n"
PAGE = b"\n<!-- v2 -->\n<!DOCTYPE html>\n<html>\n" + b"<p>Please sign in.</p>\n" * 9000 + b"</html>\n"
KEY = b"SHA256E-s12--" + b"ab" * 32 + b".txt"
PLACEHOLDERS = {
    "Git LFS pointer": LFS,
    "git-annex pointer": b"/annex/objects/" + KEY + b"\n",
    "git annex get": b"../../.git/annex/objects/Xk/9p/" + KEY + b"/" + KEY,
    "HTML page": PAGE,
    "sign-in": b'\xef\xbb\xbf<HTML lang="en"><body>Sign in</body></HTML>',
    "AccessDenied": b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
}
FORMATS = ["lines", "csv", "tsv", "json", "jsonl", "npy", "tar", "zip", "parquet", "arrow", "tfrecord"]
FORMATS += ["jsonl.gz", "csv.zip", ad.Tokens("uint8", 2), ad.Parser(iter)]


@pytest.mark.parametrize("cause", PLACEHOLDERS)
def test_each_kind_is_named(tmp_path, cause):
    (tmp_path / "a.txt").write_bytes(PLACEHOLDERS[cause])
    with pytest.raises(ad.FormatError, match=f"a.txt, byte 0: .*{cause}"):
        list(ad.read(tmp_path))


@pytest.mark.parametrize("cause", ["Git LFS pointer", "HTML page"])
@pytest.mark.parametrize("format", FORMATS, ids=lambda format: str(format)[:8])
def test_no_format_lane_or_skip_gets_past_one(tmp_path, format, cause):
    (tmp_path / "data").write_bytes(PLACEHOLDERS[cause])
    pipeline = ad.read(tmp_path / "data", format, on_error=ad.Skip(1))
    for rank in range(3):
        with (
            ad.Loader(pipeline, rank=rank, world_size=3, uneven="allow") as loader,
            pytest.raises(ad.FormatError, match=cause),
        ):
            next(iter(loader))


@pytest.mark.parametrize("format", ["lines", "csv", ad.Tokens("uint8", 2)], ids=str)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_resume_does_not_get_past_one(tmp_path, monkeypatch, format, rank):
    (tmp_path / "data").write_bytes(PAGE)
    with ad.Loader(ad.read(tmp_path / "data", format), rank=rank, world_size=2, uneven="allow") as loader:
        with monkeypatch.context() as patch:
            patch.setattr("asyncdata.sources.file_reader.refuse_placeholder", lambda *_: None)
            next(iter(loader))
            state = json.loads(json.dumps(loader.state_dict()))
        loader.load_state_dict(state)
        with pytest.raises(ad.FormatError, match="HTML page"):
            next(iter(loader))


@pytest.mark.parametrize(
    "page",
    [
        "<script>go()</script>",
        "<title>Sign in</title>",
        "<head>",
        '<meta charset="utf-8">',
        '<a href="/in">Found</a>.',
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_page_needs_no_html_tag(tmp_path, name, page):
    (tmp_path / name).write_text(page + "\n")
    with pytest.raises(ad.FormatError, match="HTML page"):
        list(ad.read(tmp_path))


def test_markup_is_read_where_it_is_expected(tmp_path):
    lines = ["<html>", "<p>Hello</p>"]
    for name in "a.txt", "a.html":
        (tmp_path / name).write_text("\n".join(lines))
    assert list(ad.read(tmp_path / "a.html", "lines")) == lines
    assert list(ad.read(tmp_path / "a.txt", ad.Lines(html=True))) == lines
    assert list(ad.read(tmp_path / "a.txt", ad.Csv(html=True))) == [dict([lines])]
    assert list(ad.read(tmp_path / "a.txt", ad.Parser(iter, html=True))) == [b"<html>\n", b"<p>Hello</p>"]
    (tmp_path / "a.html").write_bytes(LFS)
    with pytest.raises(ad.FormatError, match="Git LFS"):
        list(ad.read(tmp_path / "a.html", ad.Lines(html=True)))


@pytest.mark.parametrize(
    "text", ["<doc id=1>\n<html>", "<header>\nb", "version 2\nb", "/annex/objects/a--b\n/annex/objects/c--d"]
)
def test_text_that_only_resembles_one_is_read(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert list(ad.read(tmp_path)) == text.split("\n")


def test_a_fetched_pointer_is_not_decoded(tmp_path):
    (tmp_path / "a.txt").write_bytes(LFS)
    with pytest.raises(ad.FormatError, match="Git LFS"):
        list(ad.files(tmp_path) | ad.fetch() | ad.decode(on_error=ad.Skip()))

"""A page, a cut reply or another endpoint's bytes never pass for a file, now or from the disk cache."""

import contextlib
import os
import shutil
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest

import asyncdata as ad

SAVED = Path(__file__).parents[1] / "loader/saved_states"
PAGE = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>\n"
HTML = {"Content-Type": "text/html; charset=utf-8"}
VERSION = {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}


@contextlib.contextmanager
def serving(answer):
    """`answer(request)` gives a status, headers and a body, which only closing ends unless they tell more."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body if self.command == "GET" else b"")
            if "X-Reset" in headers:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                os.close(self.connection.detach())

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def fetched(url, **options):
    [blob] = ad.items([url]) | ad.fetch(**options)
    return blob.data


def test_a_sign_in_page_is_no_data_file():
    def answer(request):
        if request.path.startswith("/login"):
            return 200, HTML, PAGE
        if request.path == "/mislabelled.txt":
            return 200, HTML, b"<s> a\nb\n"
        return 302, {"Location": "/login?state=hunter2"}, b""

    with serving(answer) as root:
        for name in ("a.txt", "a.csv?sig=1", "a.bin", "a.jpg", "login.txt"):
            for get in (fetched, lambda url: list(ad.read(url, "lines"))):
                with pytest.raises(ad.StorageError, match=r"HTML page.*sign-in") as caught:
                    get(f"{root}/{name}")
                assert "hunter2" not in str(caught.value)
        for name in ("", "a.html", "wiki/St._Louis", "wiki/Node.js"):
            assert fetched(f"{root}/{name}") == PAGE
        assert fetched(f"{root}/a.jpg", storage_options={"headers": {"Accept": "text/html"}}) == PAGE
        assert list(ad.read(f"{root}/mislabelled.txt")) == ["<s> a", "b"]


def test_read_takes_no_page_after_a_redirect_whatever_the_name():
    def answer(request):
        return (200, HTML, b"Sign in\n") if request.path == "/login" else (302, {"Location": "/login"}, b"")

    with serving(answer) as root:
        for name, format in ("download?id=1", "lines"), ("train.tokens", ad.Tokens("uint8", 2)):
            with pytest.raises(ad.StorageError, match=r"HTML page.*after a redirect"):
                list(ad.read(f"{root}/{name}", format, on_error=ad.Skip(1)))
        for asked in (
            ad.read(f"{root}/a.html", "lines"),
            ad.read(f"{root}/a", ad.Lines(html=True)),
            ad.read(f"{root}/a", "lines", storage_options={"headers": {"Accept": "text/html"}}),
        ):
            assert list(asked) == ["Sign in"]


@pytest.mark.parametrize("get", [fetched, lambda url, **options: "".join(ad.read(url, **options)).encode()])
def test_a_reply_that_ends_by_closing_is_not_kept_as_whole(tmp_path, get):
    body = b"abc"
    with serving(lambda request: (200, VERSION, body)) as root:
        assert get(f"{root}/a.txt", transfer=ad.Transfer(cache_dir=tmp_path)) == b"abc"
        body = b"abcdef"
        assert get(f"{root}/a.txt", transfer=ad.Transfer(cache_dir=tmp_path)) == b"abcdef"


def test_a_cut_that_can_be_detected_is_not_delivered():
    bodies = [b"abcdef", b"abc"]

    def answer(request):
        if request.path == "/reset":
            return 200, {"X-Reset": "1"}, b"abc"
        if request.headers["Range"] == "bytes=0-0":
            return 206, {**VERSION, "Content-Range": "bytes 0-0/6"}, b"a"
        return 200, VERSION, bodies.pop()

    with serving(answer) as root:
        assert fetched(f"{root}/a") == b"abcdef"
        with pytest.raises(ad.StorageError, match="keeps failing"):
            fetched(f"{root}/reset", transfer=ad.Transfer(retry_for=0))


@pytest.mark.parametrize(
    "way",
    [
        *["obstore option", "obstore variable", "fsspec option", "hub option"],
        *(pytest.param(way, marks=pytest.mark.slow) for way in ["fsspec variable", "auto profile"]),
    ],
)
def test_the_cache_keeps_endpoints_apart(tmp_path, monkeypatch, way):
    engine, setting = way.split()
    gets = []

    def store(body):
        def answer(request):
            gets.append(request.command == "GET" and request.headers["Range"] != "bytes=0-0")
            return 200, {**VERSION, "Content-Length": "3"}, body

        return serving(answer)

    def read_from(endpoint):
        url, options = "s3://bucket/a", {}
        if engine == "hub":
            url, options = "hf://datasets/a/b/c", {"endpoint": endpoint, "token": False}
        elif setting == "option":
            options = {"endpoint_url": endpoint}
        elif setting == "variable":
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        else:
            (config := tmp_path / "config").write_text(f"[default]\nendpoint_url = {endpoint}\n")
            monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
        transfer = ad.Transfer(engine.replace("hub", "auto"), cache_dir=tmp_path)
        return fetched(url, storage_options=options, transfer=transfer)

    with store(b"one") as one, store(b"two") as two:
        assert [read_from(each) for each in (one, two, one)] == [b"one", b"two", b"one"]
    assert sum(gets) == 2


class Fixed(fsspec.AbstractFileSystem):
    """A store whose URL, options and version never change, as an entry's name depends on them."""

    protocol = "fixed"
    data = b""

    def __init__(self, server, **options):
        super().__init__()

    def info(self, path, **options):
        return {"name": path, "type": "file", "size": len(self.data), "etag": "1"}

    def cat_file(self, path, start=None, end=None, **options):
        return self.data[start:end]


def through_cache(data, server="one", **transfer):
    fsspec.register_implementation("fixed", Fixed, clobber=True)
    Fixed.data = data
    return fetched("fixed://bucket/a", storage_options={"server": server}, transfer=ad.Transfer(**transfer))


def test_a_saved_cache_of_the_second_format_is_read_for_its_own_endpoint(tmp_path):
    shutil.copytree(SAVED / "cache-2", folder := tmp_path / "cache")
    assert through_cache(b"remote", cache_dir=folder) == b"cached"
    assert through_cache(b"remote", "two", cache_dir=folder) == b"remote"


def test_entries_of_the_first_format_are_evicted_first(tmp_path):
    shutil.copytree(SAVED / "cache", folder := tmp_path / "cache")
    for n in range(3):
        (folder / f"asyncdata-1/a2/{n}").write_bytes(bytes(1_000_000))
    for server in "abcd":
        through_cache(bytes(1_000_000), server, cache_dir=folder, cache_size="4MiB")
    assert len(list(folder.glob("asyncdata-2/??/*"))) == 4
    assert not list(folder.glob("asyncdata-1/??/?"))

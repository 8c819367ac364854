"""The benchmarks' figures mean something only if their server hands out the right bytes."""

import random
from pathlib import Path

import obstore
import pytest
from obstore.store import S3Store

import asyncdata as ad


def test_the_server_lists_in_pages_and_serves_ranges(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import s3_protocol, server

    large = random.Random(0).randbytes(3_000_000)
    objects = {"large.bin": large} | {f"many/{n:04} &.txt": b"%d" % n for n in range(s3_protocol.PAGE + 5)}
    (tmp_path / "many").mkdir()
    for key, data in objects.items():
        (tmp_path / key).write_bytes(data)

    with server.serving(tmp_path) as meter:
        with ad.Loader(ad.files("s3://any/") | ad.fetch()) as loader:
            blobs = [(blob.url, bytes(blob.data)) for blob in loader]
        assert blobs == [(f"s3://any/{key}", data) for key, data in objects.items()]
        assert meter.sent >= sum(map(len, objects.values()))

        store = S3Store("any", client_options={"allow_http": True})
        top = store.list_with_delimiter()
        assert [each["path"] for each in top["objects"]] == ["large.bin"]
        assert top["common_prefixes"] == ["many"]
        later = store.list("many", offset="many/1002 &.txt").collect()
        assert [each["path"] for each in later] == list(objects)[-2:]
        assert store.head("large.bin")["size"] == len(large)
        assert store.get_range("large.bin", start=7, end=1_000_000) == large[7:1_000_000]
        assert store.get("large.bin", options={"range": {"suffix": 9}}).bytes() == large[-9:]
        with pytest.raises(obstore.exceptions.PreconditionError):
            store.get("large.bin", options={"if_match": '"another"'})
        with pytest.raises(FileNotFoundError):
            store.head("absent")

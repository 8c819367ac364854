"""No password, signature or key reaches a sample, a repr, or a host that only the data names."""

import dataclasses
import io
import json
import pickle
import traceback
import zipfile
from collections import OrderedDict
from functools import partial
from inspect import signature
from types import SimpleNamespace
from urllib.parse import quote

import fsspec
import pytest
import servers
from samples import jsonl_of, tar_of

import asyncdata as ad
from asyncdata.errors import redact
from asyncdata.storage import public_url
from asyncdata.storage.trust import Trust

KEY = "hunter2"
HEADERS = {"headers": {"Authorization": f"Bearer {KEY}"}}


def signed(url):
    return url.replace("://", f"://me:{KEY}@") + f"?X-Amz-Date=1&X-Amz-Signature={KEY}"


def elsewhere(url):
    return url.replace("127.0.0.1", "localhost")


def rows_of(*urls):
    return jsonl_of([{"url": str(url)} for url in urls])


def test_archives_give_their_url_without_its_secrets(site, tmp_path):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a")
    urls = [site.put("a.tar", tar_of({"a.txt": b"a"})), site.put("a.zip", zipped.getvalue())]
    pipeline = ad.read(list(map(signed, urls)))
    assert [sample["__url__"] for sample in pipeline | ad.decode()] == urls
    for url, format in zip(urls, [ad.Tar(group=False), ad.Zip(group=False)], strict=True):
        assert [blob.url for blob in ad.read(signed(url), format)] == [f"{url}/a.txt"]
    ad.write(pipeline | ad.decode(), tmp_path / "{}.jsonl")
    assert [row["__url__"] for row in ad.read(tmp_path / "*.jsonl")] == urls
    assert KEY not in repr(list(pipeline.walk()))


def test_files_show_no_secret_and_can_still_be_fetched(site):
    url = site.put("a.txt", b"a")
    files = ad.files(signed(url))
    [file] = files
    assert (file.url, file.name) == (url, "a.txt")
    assert KEY not in json.dumps(dataclasses.asdict(file))
    site.requests()
    for source in (
        files,
        files | ad.map(lambda file: file.url),
        ad.items(pickle.loads(pickle.dumps([file]))),
    ):
        [blob] = source | ad.fetch()
        assert blob == ad.Blob(url, b"a") and KEY.encode() not in pickle.dumps(blob)
    assert all(KEY in request["path"] and "authorization" in request for request in site.requests())


def test_a_query_that_names_the_file_keeps_it_apart():
    one, two = (public_url(f"https://h/get?id={n}&k={KEY}&sig=1") for n in (1, 2))
    assert one != two and KEY not in one
    assert one == public_url(one) == public_url(f"https://h/get?id=1&k={KEY}&sig=2")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("az://c/a.tar?sv=1&sig=hunter2", "az://c/a.tar?..."),
        ("abfss://c@lab.dfs.core.windows.net/a?sig=hunter2", "abfss://c@lab.dfs.core.windows.net/a?..."),
        ("s3://key:hunter2@b/a", "s3://b/a"),
        ("s3://key:hun/ter2@b/a", "s3://b/a"),
        ("s3://b/a?.tar?sig=hunter2", "s3://b/a?.tar?..."),
        ("simplecache::sftp://me:hunter2@h/a", "simplecache::sftp://h/a"),
        ("https://hunter2@h:80/a?hunter2", "https://h:80/a?..."),
        *[
            (same, same)
            for same in [
                "s3://b/a?.tar",
                "s3://b/0?/day=1/a",
                "/data/me:a@b?c=d",
                "hf://datasets/a/b@v1/c",
                "http://h:80/a@2x.png",
                "http://[::1]:80/a@2x.png",
            ]
        ],
    ],
)
def test_urls_of_every_scheme_lose_only_their_secrets(url, shown):
    assert redact(f"Cannot read '{url}' now") == f"Cannot read '{shown}' now"
    assert repr(ad.read(url)) == f"read({shown!r})"
    assert "ter2" not in public_url(url)
    assert shown != url or public_url(url) == url


@dataclasses.dataclass
class Embed:
    api_key: str

    def __call__(self, item):
        return 1 // item

    def method(self, item):
        return self(item)


class Model(Embed):
    def __repr__(self):
        return f"Model(api_key={self.api_key!r})"


@dataclasses.dataclass
class Dataset:
    embed: Embed

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.embed(index)


@pytest.mark.parametrize("fn", [Embed(KEY), Model(KEY), Embed(KEY).method, partial(Embed(KEY))])
def test_a_callables_fields_are_never_shown(fn):
    with ad.Loader(pipeline := ad.items([1, 0]) | ad.map(fn)) as loader:
        with pytest.raises(ZeroDivisionError) as caught:
            list(loader)
        shown = [loader, loader.stats(), loader.stats().to_dict(), *traceback.format_exception(caught.value)]
    nested = [[fn], {"a": fn}, OrderedDict(a=fn), SimpleNamespace(a=fn), Dataset(fn)]
    shown += [ad.items([each]) for each in nested]
    shown += [pipeline._repr_html_(), list(pipeline.walk()), ad.items(Dataset(fn)), ad.decode(jpg=fn)]
    shown += [ad.map(str, on_error=ad.Skip(callback=fn)), ad.read("a", fn), ad.Parser(fn), ad.filter(fn)]
    assert KEY not in repr(shown)
    assert repr(ad.map(Embed(KEY))) == "map(Embed(...))"


def tokens_sent(site):
    return {
        (request["host"].partition(":")[0], "authorization" in request)
        for request in site.requests()
        if "/m.jsonl" not in request["path"]
    }


def test_headers_go_only_to_the_origins_that_the_user_named(site, tmp_path):
    url = site.put("a", b"a")
    rows = rows_of(url, elsewhere(url), f"{url}?to={quote(elsewhere(url))}")
    (local := tmp_path / "m.jsonl").write_bytes(rows)
    fetch = partial(ad.fetch, "url", storage_options=HEADERS)
    for pipeline in (
        ad.read(site.put("m.jsonl", rows)) | fetch(),
        ad.read(local) | (ad.map(dict) | fetch(trust=site.endpoint)),
        ad.items([site.url("m.jsonl")])
        | ad.fetch()
        | ad.flat_map(lambda blob: map(json.loads, blob.data.splitlines()))
        | fetch(),
    ):
        assert [row["data"] for row in pipeline] == [b"a"] * 3
        assert tokens_sent(site) == {("127.0.0.1", True), ("localhost", False)}
    for pipeline in (
        ad.items([url, elsewhere(url)]) | ad.fetch(storage_options=HEADERS),
        ad.read(local) | fetch(trust="http://") | ad.take(2),
    ):
        assert len(list(pipeline)) == 2
        assert {("127.0.0.1", True), ("localhost", True)} <= tokens_sent(site)


@pytest.mark.parametrize("source", [ad.items, ad.stream])
def test_a_list_of_rows_names_a_host_only_if_it_has_no_other(site, source):
    url = site.put("a", b"a")
    fetch = partial(ad.fetch, "url", storage_options=HEADERS)
    rows = source([{"url": url}, {"url": elsewhere(url)}])
    with pytest.raises(ad.StorageError, match="trust="):
        list(rows | fetch())
    assert not site.requests()
    assert len(list(rows | fetch(trust=site.endpoint))) == 2
    assert tokens_sent(site) == {("127.0.0.1", True), ("localhost", False)}
    assert len(list(source([{"url": url}, {"url": f"{url}?b"}]) | fetch())) == 2
    assert tokens_sent(site) == {("127.0.0.1", True)}


def test_rows_stay_remote_through_stream(site, tmp_path):
    (path := tmp_path / "a").write_bytes(b"a")
    (local := tmp_path / "m.jsonl").write_bytes(rows_of(path))
    rows = ad.read(url := site.put("m.jsonl", rows_of(path)))
    parsed = ad.items([url]) | ad.fetch() | ad.map(lambda blob: json.loads(blob.data))
    with ad.Loader(rows) as loader:
        for inner in rows, loader, ad.stream(rows), parsed:
            with pytest.raises(ad.StorageError, match="local file"):
                list(ad.stream(inner) | ad.fetch("url"))
    for pipeline in (
        ad.stream(rows) | ad.fetch("url", trust=tmp_path),
        ad.stream(ad.read(local)) | ad.fetch("url"),
    ):
        assert [row["data"] for row in pipeline] == [b"a"]


def test_headers_that_are_withheld_are_explained(web_server, tmp_path):
    site = servers.Site(web_server, "denied")
    (local := tmp_path / "m.jsonl").write_bytes(rows_of(site.put("a", b"a")))
    with pytest.raises(ad.StorageError, match=r"not the hosts.*trust="):
        list(ad.read(local) | ad.fetch("url", storage_options=HEADERS, on_error=ad.Skip(1)))
    assert not site.requests()
    with pytest.raises(ad.StorageError, match=r"denied.*headers were not sent.*trust="):
        list(ad.read(local) | ad.fetch("url", storage_options=HEADERS, trust=elsewhere(web_server)))


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("HTTPS://me:pw@Good.example:443/a", True),
        ("http://good.example/a", False),
        ("https://good.example:444/a", False),
        ("https://good.example@bad.example/a", False),
        ("https://bad.example?@good.example/a", False),
        ("https://bad.example#@good.example/a", False),
    ],
)
def test_an_origin_is_scheme_host_and_port(url, sent):
    assert ("headers" in Trust.of(["https://good.example/x"], []).options(url, HEADERS, True)) == sent


@pytest.mark.parametrize(
    ("url", "options", "remote"),
    [
        ("abfs://c@other.dfs.core.windows.net/a", {"sas_token": KEY}, False),
        ("abfs://c@other.dfs.core.windows.net/a", {}, False),
        ("sftp://other.example/a", {"password": KEY}, False),
        ("hf://datasets/a/b/c", {"token": KEY}, False),
        ("sftp://other.example/a", {}, True),
        ("simplecache::file:///a", {}, True),
        ("zip://a::file:///a.zip", {}, True),
    ],
)
def test_other_ways_that_only_the_data_names_are_refused(url, options, remote):
    with pytest.raises(ad.StorageError, match="only the data names"):
        Trust.of(["s3://lab/m.jsonl"], []).options(url, options, remote)
    assert Trust.of([url], []).options(url, options, remote) == options


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_remote_row_reads_no_local_file_unless_allowed(site, tmp_path, workers):
    (folder := tmp_path / "data").mkdir()
    for path in (inside := folder / "a", tmp_path / "data2"):
        path.write_bytes(b"a")

    def fetched(url, **options):
        pipeline = ad.read(site.put("m.jsonl", rows_of(url))) | ad.fetch("url", **options)
        with ad.Loader(pipeline, workers=workers) as loader:
            return [row["data"] for row in loader]

    for url in (inside, f"file://{inside}"):
        with pytest.raises(ad.StorageError, match=r"local file.*trust="):
            fetched(url)
        assert fetched(url, trust=folder) == [b"a"]
    for url in (tmp_path / "data2", f"{folder}/../data2"):
        with pytest.raises(ad.StorageError, match="local file"):
            fetched(url, trust=folder)


def test_rows_count_as_remote_once_they_may_come_from_a_download(site, tmp_path):
    (path := tmp_path / "a").write_bytes(b"a")
    (local := tmp_path / "m.jsonl").write_bytes(rows_of(path))
    parse = ad.fetch() | ad.map(lambda blob: json.loads(blob.data)) | ad.fetch("url")
    assert [row["data"] for row in ad.items([local]) | parse] == [b"a"]
    with pytest.raises(ad.StorageError, match="local file"):
        list(ad.items([url := site.put("m.jsonl", rows_of(path))]) | parse)
    assert len(list(ad.files([path, url]) | ad.fetch())) == 2


@pytest.mark.parametrize(
    ("url", "options", "meant"),
    [
        ("https://h/a", {"header": {}}, "headers"),
        ("https://h/a", {"client_kwargs": {"header": {}}}, "headers"),
        ("s3://b/a", {"endpoint": KEY}, "endpoint_url"),
        ("s3://b/a", {"s3": {"secrets": KEY}}, "secret"),
        ("gs://b/a", {"tokn": KEY}, "token"),
        ("az://b/a", {"sas_tokn": KEY}, "sas_token"),
        ("hf://datasets/a/b", {"Token": KEY}, "token"),
        ("ftp://h/a", {"pasword": KEY}, "password"),
        ("a", {"header": {}}, "headers"),
    ],
)
def test_a_misspelt_option_is_refused_at_once(url, options, meant):
    for make in (ad.read, ad.files):
        with pytest.raises(ValueError, match=f"did you mean '{meant}'") as caught:
            make(url, storage_options=options)
        assert KEY not in str(caught.value)


def test_fetch_and_write_refuse_unknown_options(tmp_path):
    with pytest.raises(ValueError, match="did you mean 'headers'"):
        ad.items(["a"]) | ad.fetch(storage_options={"header": {}})
    with pytest.raises(ValueError, match="'colour'"):
        ad.write(ad.items([1]), "memory://a/{}.jsonl", storage_options={"colour": 1})


def test_one_fetch_takes_options_for_several_stores(s3, site):
    hub = servers.Hub(site.endpoint)
    urls = [s3.put("a", b"a"), site.put("a", b"a"), hub.put("a", b"a")]
    flat = {**s3.storage_options, **HEADERS}
    assert len(list(ad.items(urls[:2]) | ad.fetch(storage_options=flat))) == 2
    with pytest.raises(ad.StorageError, match="under its scheme"):
        list(ad.items(urls[2:]) | ad.fetch(storage_options=flat | hub.storage_options))
    apart = {"s3": s3.storage_options, "hf": hub.storage_options, **HEADERS}
    assert len(list(ad.items(urls) | ad.fetch(storage_options=apart))) == 3
    assert tokens_sent(site) == {("127.0.0.1", True)}


def test_every_argument_of_the_real_clients_is_known():
    for protocol in ("s3", "gs"):
        kind = next(
            k for k in fsspec.get_filesystem_class(protocol).__mro__ if k.__module__.endswith(".core")
        )
        names = set(signature(kind.__init__).parameters) - {"self", "kwargs"}
        assert ad.files(f"{protocol}://b/a", storage_options=dict.fromkeys(names))

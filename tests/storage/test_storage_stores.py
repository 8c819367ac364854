"""What every store does alike."""

import pytest
from storage_harness import DATA, fetched, listed, names, opened, read

import asyncdata as ad

pytestmark = pytest.mark.anyio


@pytest.mark.quick_cases(3)
def test_folders_globs_braces_and_lists(store):
    shards = [f"d/x-{i:02}.tar" for i in range(8, 14)]
    hidden = ["d/_SUCCESS", "d/.x-01.tar", "d/.cache/x-01.tar", "d/_temporary/x-02.tar"]
    for name in [*shards, *hidden, "d/_id.jpg", "d/sub/y.tar", "d/sub.tar", "d2/z.tar", "d-.tar"]:
        store.put(name, name.encode())
    short = [name[2:] for name in shards]

    def found(*patterns):
        return names(map(store.url, patterns), **store.options)

    assert found("d") == found("d/") == ["_id.jpg", "sub.tar", "sub/y.tar", *short]
    assert found("d/*.tar") == ["sub.tar", *short]
    assert found("d/x-1[0-2].ta?") == short[2:5]
    assert found("d/**/*.tar") == ["sub.tar", "sub/y.tar", *short]
    assert found("d*/[sz]*.tar") == ["d/sub.tar", "d2/z.tar"]
    assert found("d/.x*") == [".x-01.tar"]
    assert found("d/x-{08..13}.tar") == short
    assert found("d/x-{13..08}.tar") == short[::-1]
    assert found("{d2,d/sub}/*.tar") == ["d2/z.tar", "d/sub/y.tar"]
    assert found("d2/z.tar", "d/_SUCCESS", "d/sub") == ["d2/z.tar", "d/_SUCCESS", "d/sub/y.tar"]
    assert len(found("")) == len(shards) + 5
    listing = listed(store.url("d/x-{08..13}.tar"), **store.options)
    assert [(file.url, file.size) for file in listing] == [(store.url(n), len(n)) for n in shards]


@pytest.mark.quick_cases(2)
def test_what_is_not_there_is_named(store):
    for i in (0, 1, 2, 3, 5, 6):
        store.put(f"d/{i}.tar", b"x")
    store.put("only/_SUCCESS", b"")
    for pattern, named in [("d/*.zip", None), ("e", None), ("only", None), ("d/{0..6}.tar", "d/4.tar")]:
        with pytest.raises(ad.StorageError) as caught:
            listed(store.url(pattern), **store.options)
        assert store.url(named or pattern) in str(caught.value)
    with pytest.raises(ad.StorageError, match=r"d/4\.tar: it does not exist"):
        fetched(store.url("d/4.tar"), **store.options)
    with pytest.raises(ad.StorageError, match=r"d/1\.tar is named 2 times"):
        listed([store.url("d"), store.url("d/1.tar")], **store.options)


async def test_ranges_and_whole_files(store_or_site):
    store = store_or_site
    url, empty = store.put("a.bin", DATA), store.put("empty.bin", b"")
    async with opened(**store.options) as storage:
        file, nothing = await storage.list([url, empty] if store.kind == "http" else [store.url()])
        for start, stop in [
            (0, None),
            (0, 1),
            (7, 70_000),
            (299_999, None),
            (5, 5),
            (9, 10**9),
            (10**6, None),
        ]:
            assert await read(storage, file, start, stop) == DATA[start:stop]
        assert await read(storage, ad.File(url), 100) == DATA[100:]
        for target, data in [(file, DATA), (url, DATA), (nothing, b""), (empty, b"")]:
            got = await storage.get(target)
            assert type(got) is bytes and got == data


@pytest.mark.quick_cases(3)
def test_awkward_names(store):
    awkward = sorted(
        ["a b+c.txt", "100%25.txt", "q#1.txt", "w?x=1.txt", "é/日本.txt", "[1].txt", "k=v/~x.txt", "{x}.txt"]
    )
    for name in awkward:
        store.put(f"é %/{name}", name.encode())
    files = listed(store.url("é %"), **store.options)
    assert [file.name for file in files] == awkward
    assert [data.decode() for data in fetched(*files, **store.options)] == awkward
    assert names([file.url for file in files], **store.options) == awkward
    assert names(store.url("é %/100%*"), **store.options) == ["100%25.txt"]


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:10], None], ids=["same size", "shorter", "deleted"])
async def test_a_replaced_file_is_refused(store_or_site, new):
    store = store_or_site
    async with opened(**store.options) as storage, opened(**store.options) as later:
        (file,) = await storage.list([store.put("a.bin", DATA)])
        assert await read(storage, file, 0, 1000) == DATA[:1000]
        store.delete("a.bin") if new is None else store.put("a.bin", new)
        if file.url.startswith("hf://"):  # The link that it has resolved leads to the listed version.
            assert await storage.get(file) == DATA
            storage = later
        with pytest.raises(ad.StorageError, match=r"a\.bin at byte 1,000: .*replaced"):
            await read(storage, file, 1000, 2000)
        with pytest.raises(ad.StorageError, match=r"a\.bin: .*replaced"):
            await storage.get(file)

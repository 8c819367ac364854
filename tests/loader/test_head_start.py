"""The next epoch's first bytes are fetched at the end of this one."""

import asyncio
import gc
import json
import logging
import random
import threading
import time
import weakref

import pytest
from servers import Site

import asyncdata as ad
from asyncdata.errors import StorageError
from asyncdata.formats import Jsonl
from asyncdata.sources import head_start
from asyncdata.storage import Storage, retry
from asyncdata.storage.read_ahead import ReadAhead

FILES, ROWS = 16, 4
ORDERS = [{}, {"shuffle_files": True}, {"shuffle": True, "block_size": "64KiB"}]


def shard(number, word="old"):
    """All have one size. A lane that began within a file would ask for its head as well."""
    pad = random.Random(number).randbytes(16_000).hex()
    rows = ({"id": 100 + number * ROWS + row, "word": word, "pad": pad} for row in range(ROWS))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def fill(store):
    return [store.put(f"{number:02}.jsonl", shard(number)) for number in range(FILES)]


TOTAL = sum(len(shard(number)) for number in range(FILES))


def ids(rows):
    return [row["id"] for row in rows]


def ranges(site):
    """The path, start and size of each range that has been asked for since the last call, but for probes."""
    asked = [(r["path"], *map(int, r["range"][6:].split("-"))) for r in site.requests() if "range" in r]
    return [(path, first, last + 1 - first) for path, first, last in asked if last - first >= 8192]


def size(asked):
    return sum(each[2] for each in asked)


@pytest.fixture
def early(monkeypatch):
    """Weak references to the tentative read-aheads. `settle()` waits for their requests."""

    class Made(list):
        def settle(self):
            deadline = time.monotonic() + 30
            while any((ahead := ref()) and (ahead._calls or ahead._tasks) for ref in self):
                assert time.monotonic() < deadline
                time.sleep(0.002)

    made, tentative = Made(), ReadAhead.tentative

    def noted(self, most):
        made.append(weakref.ref(ahead := tentative(self, most)))
        return ahead

    monkeypatch.setattr(ReadAhead, "tentative", noted)
    return made


@pytest.fixture
def generous(monkeypatch):
    """All of this small data may be fetched early."""
    monkeypatch.setattr(head_start, "_ONE_IN", 1)


def usual(pipeline, epoch, **options):
    with ad.Loader(pipeline, prefetch=0, **options) as loader:
        loader.set_epoch(epoch)
        return ids(loader)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("order", ORDERS)
def test_an_epoch_begins_without_the_server(site, early, generous, order, lanes):
    urls = fill(site)
    pipeline = ad.read(urls, **order) | ad.shuffle(4)
    expected = usual(pipeline, 1, lanes=lanes)
    with ad.Loader(pipeline, lanes=lanes) as loader:
        list(loader)
        early.settle()
        for number in range(FILES):
            site.delete(f"{number:02}.jsonl")
        rows = iter(loader)
        assert ids(next(rows) for _ in range(8)) == expected[:8]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("options", [{}, {"global_batch": 4, "lanes": 1}])
def test_blocks_of_larger_data_are_at_hand_too(site, early, generous, monkeypatch, options):
    urls = [site.put(f"{n}.txt", b"".join(b"%0999d\n" % (n * 256 + i) for i in range(256))) for n in range(4)]
    pipeline = ad.read(urls, shuffle=True, block_size="64KiB") | ad.batch(4)
    with ad.Loader(pipeline, memory="4MiB", **options) as loader:
        list(loader)
        early.settle()
        assert size(ranges(site)) > 2_000_000
        monkeypatch.setattr(head_start, "_ONE_IN", 1 << 60)
        assert sorted(int(line) for batch in loader for line in batch) == list(range(1024))
        late = ranges(site)  # The last range, about a twelfth of the window, may not have fitted.
        assert len(late) <= 1 and size(late) <= 90_000


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("order", ORDERS)
def test_little_is_fetched_for_an_epoch_that_may_not_come_and_none_of_it_twice(site, early, order):
    pipeline = ad.read(fill(site), **order)
    expected, alone = [usual(pipeline, epoch) for epoch in range(3)], size(ranges(site)) / 3
    with ad.Loader(pipeline) as loader:
        for passes in (1, 2, 3):
            assert ids(loader) == expected[passes - 1]
            early.settle()
            if passes == 1:
                assert alone * 1.05 < (first := size(ranges(site))) <= alone * 1.14
        assert first + size(ranges(site)) <= 3 * alone * 1.14


def test_it_stays_within_memory(site, early, generous):
    with ad.Loader(ad.read(fill(site)), memory="512KiB") as loader:
        list(loader)
        early.settle()
    assert 0 < size(ranges(site)) - TOTAL <= 256 << 10


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "case", ["plain", "prefetch=0", "live", "cache", "repeat", "own format", "no version"]
)
def test_who_fetches_nothing_early(site, web_server, early, generous, case):
    class Own(Jsonl):
        pass

    site = Site(web_server, "unversioned") if case == "no version" else site
    pipeline = ad.read(fill(site), Own() if case == "own format" else None)
    if case == "live":
        pipeline = ad.concat(pipeline, ad.stream(lambda: iter([{}]), live=True))
    pipeline = pipeline | {"cache": ad.cache(), "repeat": ad.repeat(1)}.get(case, ad.shuffle(0))
    with ad.Loader(pipeline, prefetch=0 if case == "prefetch=0" else 2) as loader:
        assert len(list(pipeline if case == "plain" else loader)) >= FILES * ROWS
        early.settle()
    assert size(ranges(site)) == TOTAL


def test_a_cache_that_is_too_small_fetches_nothing_early(site, tmp_path, early, generous):
    urls = [site.put(f"{n}.txt", b"%0999d\n" % n * 1000) for n in range(4)]
    with ad.Loader(ad.read(urls, transfer=ad.Transfer(cache_dir=tmp_path, cache_size="2MiB"))) as loader:
        assert len(list(loader)) == 4000
        early.settle()
    assert 3_900_000 < size(ranges(site)) <= 4_000_000  # A look at a head is not counted.


def test_no_function_is_called_before_its_pass(site, early, generous):
    calls = []

    def parse(file):
        calls.append("parse")
        yield from map(json.loads, file)

    with ad.Loader(ad.read(fill(site), parse) | ad.map(lambda row: calls.append("map") or row)) as loader:
        list(loader)
        early.settle()
        assert size(ranges(site)) > TOTAL
        assert (calls.count("parse"), calls.count("map")) == (FILES, FILES * ROWS)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("jump", ["set_epoch", "seek", "load"])
def test_a_jump_gives_what_it_would_without(site, early, generous, jump):
    pipeline = ad.read(fill(site), shuffle_files=True)
    expected = usual(pipeline, 5) if jump == "set_epoch" else usual(pipeline, 0)[10:]
    with ad.Loader(pipeline) as loader:
        states = [loader.state_dict() for _ in loader]
        early.settle()
        {
            "set_epoch": lambda: loader.set_epoch(5),
            "seek": lambda: loader.seek(10),
            "load": lambda: loader.load_state_dict(states[9]),
        }[jump]()
        rows = iter(loader)
        first = next(rows)
        assert not (ahead := early[0]()) or (ahead._closed and not ahead._held)
        assert ids([first, *rows]) == expected


def test_a_replaced_file_is_given_as_listed_or_raises(site, early):
    with ad.Loader(ad.read(fill(site))) as loader:
        list(loader)
        early.settle()
        for number in range(FILES):
            site.put(f"{number:02}.jsonl", shard(number, "new"))
        words = []
        with pytest.raises(StorageError, match=r"replaced|changed"):
            words.extend(row["word"] for row in loader)
        assert set(words) == {"old"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, 403, "cut"])
def test_a_failure_is_silent_and_tried_again_in_its_pass(faulty_s3, early, caplog, monkeypatch, fault):
    fill(faulty_s3)
    pipeline = ad.read(faulty_s3.url(), **faulty_s3.options)
    open_first = type(source := pipeline._node.operator)._open_first

    async def failing(*arguments):
        if len(early) == 1:
            faulty_s3.fail(fault, None)
            monkeypatch.setattr(retry, "WARN_AFTER", 0)
        await open_first(*arguments)

    monkeypatch.setattr(type(source), "_open_first", failing)
    with caplog.at_level(logging.DEBUG, "asyncdata"), ad.Loader(pipeline) as loader:
        expected = ids(loader)
        early.settle()
        failed = [(r["path"], r["range"]) for r in faulty_s3.requests("get") if r["fault"]]
        assert failed
        assert len(failed) == len(set(failed))
        assert not caplog.records
        faulty_s3.heal()
        assert ids(loader) == expected


@pytest.mark.slow
def test_a_pass_that_waits_for_it_says_so(site, early, caplog, monkeypatch):
    class Stalled:
        async def read(self, *arguments):
            for _ in range(1000):
                if "00.jsonl" in caplog.text:
                    break
                await asyncio.sleep(0.005)
            yield memoryview(b"")
            raise StorageError

    monkeypatch.setattr(Storage, "tentative", lambda self: Stalled())
    monkeypatch.setattr(retry, "WARN_AFTER", 1)
    with ad.Loader(ad.read(fill(site))) as loader:
        expected = ids(loader)
        assert ids(loader) == expected
    assert "00.jsonl" in caplog.text


@pytest.mark.anyio
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("how", ["closed", "dropped"])
@pytest.mark.usefixtures("patient_close")
async def test_the_loaders_end_cancels_it(site, early, how, monkeypatch):
    class Silent:
        async def read(self, *arguments):
            yield await asyncio.Event().wait()

    monkeypatch.setattr(Storage, "tentative", lambda self: Silent())
    before, threads = asyncio.all_tasks(), set(threading.enumerate())
    loader = ad.Loader(ad.read(fill(site)))
    assert len([row async for row in loader]) == FILES * ROWS
    tasks = set(early[0]()._tasks)
    if how == "closed":
        await loader.aclose()
    del loader
    await asyncio.wait_for(asyncio.gather(*asyncio.all_tasks() - before, return_exceptions=True), 30)
    gc.collect()
    assert tasks
    assert all(task.cancelled() for task in tasks)
    del tasks
    gc.collect()
    assert early[0]() is None
    assert not [thread for thread in set(threading.enumerate()) - threads if "asyncdata" in thread.name]


@pytest.mark.slow
def test_a_worker_keeps_it_for_the_next_pass(site):
    with ad.Loader(ad.read(fill(site), shuffle_files=True), workers=1) as loader:
        first, asked, deadline = ids(loader), [], time.monotonic() + 30
        while size(asked) <= TOTAL:
            assert time.monotonic() < deadline
            asked += ranges(site)
        assert sorted(ids(loader)) == sorted(first)
        asked += ranges(site)
    assert size(asked) <= 2 * TOTAL * 1.125

"""`read(watch=...)`: files as they arrive."""

import asyncio
import json
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

import asyncdata as ad
from asyncdata.storage import Storage
from tests.resuming import on_ranks, walk
from tests.servers import Folder

slow = pytest.mark.slow
SAVED = Path(__file__).parents[1] / "loader" / "saved_states" / "watch-1" / "state.json"


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def watched(store, pattern="in", **options):
    return ad.read(store.url(pattern), watch=0.01, **store.options, **options)


def put(store, *numbers):
    for n in numbers:
        store.put(f"in/{n}.jsonl", "".join(f"{row}\n" for row in rows(n)).encode())


def rows(*numbers):
    return [1000 + 6 * n + row for n in numbers for row in range(6)]


def some(iterator, most):
    return list(islice(iterator, most))


def state_after(pipeline, most, **options):
    with ad.Loader(pipeline, **options) as loader:
        return walk(loader, most)[1][-1]


def resumed(pipeline, state, most, **options):
    with ad.Loader(pipeline, **options) as loader:
        loader.load_state_dict(state)
        return some(loader, most)


@pytest.fixture
def looked(monkeypatch):
    """Waits until so many more listings have been made."""
    listed, original = threading.Semaphore(0), Storage.list_so_far

    async def counting(self, url):
        found = await original(self, url)
        listed.release()
        return found

    def wait(times=6):
        while listed.acquire(blocking=False):
            pass
        assert all(listed.acquire(timeout=60) for _ in range(times))

    monkeypatch.setattr(Storage, "list_so_far", counting)
    return wait


@pytest.mark.parametrize(
    "store",
    ["local", "s3-obstore", *(pytest.param(kind, marks=slow) for kind in ("s3-fsspec", "gcs", "memory"))],
    indirect=True,
)
def test_files_come_once_as_they_arrive_from_a_missing_prefix_on(store, looked):
    with ad.Loader(watched(store)) as loader, ThreadPoolExecutor(1) as pool:
        batches = iter(loader)
        first = pool.submit(some, batches, 12)
        looked(2)
        put(store, 8, 9)
        assert first.result() == rows(8, 9)
        store.delete("in/8.jsonl")
        put(store, 10)  # Numbers count by their value.
        assert some(batches, 4) == rows(10)[:4]
        state = loader.state_dict()
    put(store, 11)
    assert resumed(watched(store), state, 8) == rows(10, 11)[4:]


@pytest.mark.parametrize(
    "options",
    [
        {"lanes": 2},
        pytest.param({"lanes": 3, "workers": 2}, marks=slow),
        pytest.param({"lanes": 2, "global_batch": 2}, marks=slow),
        pytest.param({"steps_per_epoch": 100, "origins": True}, marks=slow),
    ],
)
def test_every_state_resumes_exactly_through_a_shuffle(folder, options):
    put(folder, *range(12))
    pipeline = watched(folder) | ad.shuffle(4) | ad.batch(2)
    with ad.Loader(pipeline, **options) as loader:
        batches, states = walk(loader, 10)
        for done, state in enumerate(states):
            loader.load_state_dict(state)
            assert walk(loader, 10 - done) == (batches[done:], states[done:])
    assert len({row for batch in batches for row in batch}) == 20


@pytest.mark.parametrize("options", [{}, pytest.param({"global_batch": 6}, marks=slow)])
def test_ranks_give_each_record_once_whatever_they_have_seen_and_on_any_world_size(folder, options):
    pipeline, options = watched(folder), {"lanes": 6, **options}
    put(folder, 0, 1)
    first, state = on_ranks(pipeline, 2, None, 6, **options)
    folder.delete("in/0.jsonl")
    put(folder, 2, 3)
    second, state = on_ranks(pipeline, 3, state, 4, **options)
    put(folder, 4)
    third, _ = on_ranks(pipeline, 1, state, 6, **options)
    assert sorted(row for rank in first + second + third for row in rank) == rows(*range(5))


def test_steps_per_epoch_goes_on_in_each_pass(folder):
    with ad.Loader(watched(folder), steps_per_epoch=6) as loader:
        for n in range(3):
            put(folder, n)
            assert (len(loader), list(loader)) == (6, rows(n))


def arrives_late(folder):
    put(folder, 2)


def is_replaced(folder):
    folder.put("in/.new", "".join(f"{row}\n" for row in rows(7)).encode())
    os.utime(folder.url("in/.new"), (4e9, 4e9))
    os.replace(folder.url("in/.new"), folder.url("in/1.jsonl"))


def grows(folder):
    with open(folder.url("in/3.jsonl"), "a") as file:
        file.write("1\n")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (arrives_late, r"2\.jsonl has arrived after .* Rename it"),
        (is_replaced, r"1\.jsonl has been changed or replaced"),
        (grows, r"3\.jsonl has been changed or replaced"),
    ],
)
def test_a_file_that_would_be_missed_is_named_in_the_run_and_in_a_resume(folder, fault, said):
    put(folder, 1, 3)
    with ad.Loader(watched(folder)) as loader:
        batches = iter(loader)
        assert some(batches, 12) == rows(1, 3)
        state = loader.state_dict()
        fault(folder)
        with pytest.raises(ad.StorageError, match=said):
            next(batches)
    with pytest.raises(ad.StateError, match=said):
        resumed(watched(folder), state, 1)
    folder.delete("in/" + said[0] + ".jsonl")  # The way out.
    put(folder, 4)
    assert resumed(watched(folder), state, 6) == rows(4)


def test_a_late_file_is_noticed_among_deletions(folder):
    put(folder, 1, 2, 3, 5)
    state = state_after(watched(folder), 24)
    folder.delete("in/1.jsonl")
    folder.delete("in/2.jsonl")
    put(folder, 4)
    os.utime(folder.url("in/4.jsonl"), (4e9, 4e9))
    with pytest.raises(ad.StateError, match=r"4\.jsonl has been changed .* or has arrived after"):
        resumed(watched(folder), state, 1)


def test_a_file_may_be_deleted_only_once_no_resume_needs_it(folder):
    put(folder, *range(8))
    plain, shuffled = watched(folder), watched(folder) | ad.shuffle(12)
    within, after, mixed = state_after(plain, 5), state_after(plain, 6), state_after(shuffled, 5)
    folder.delete("in/0.jsonl")
    assert resumed(plain, after, 6) == rows(1)
    with pytest.raises(ad.StateError, match=r"needs '0\.jsonl'"):
        resumed(plain, within, 1)
    with pytest.raises(ad.StateError, match=r"other records|needs '0\.jsonl'"):
        resumed(shuffled, mixed, 1)


def test_a_file_that_is_still_being_copied_waits(folder, monkeypatch):
    pieces, original = [b"4\n", b"3\n", b"2", b"1\n", b""], Storage.list_so_far

    async def copying(self, url):
        if pieces:
            with open(folder.url("in/1.jsonl"), "ab") as file:
                file.write(pieces.pop())
        return await original(self, url)

    put(folder, 0)
    monkeypatch.setattr(Storage, "list_so_far", copying)
    with ad.Loader(watched(folder)) as loader:
        assert some(loader, 9) == [*rows(0), 1, 23, 4]


def samples(numbers, then=None):
    yield from ({"n": n} for n in numbers)
    if then:
        raise then


def numbers_of(iterator, most):
    return [sample["n"] for sample in islice(iterator, most)]


def test_the_shards_of_an_unfinished_write_are_read_and_it_may_be_resumed(folder):
    url = folder.url("in/{}.jsonl")
    with pytest.raises(KeyError):
        ad.write(samples(range(23), KeyError()), url, max_count=2)
    with ad.Loader(watched(folder)) as loader:
        batches = iter(loader)
        assert numbers_of(batches, 22) == list(range(22))
        ad.write(samples(range(30)), url, max_count=2, resume=True)
        assert numbers_of(batches, 8) == list(range(22, 30))


def test_the_shards_of_several_ranks_come_by_number_whichever_rank_is_ahead(folder, monkeypatch, looked):
    def write(rank, numbers, then=None):
        with monkeypatch.context() as patch:
            patch.setenv("RANK", str(rank))
            patch.setenv("WORLD_SIZE", "2")
            ad.write(samples(numbers, then), folder.url("in/a-{rank}-{}.jsonl"), max_count=1, resume=True)

    write(1, range(10, 14))
    with ad.Loader(watched(folder), rank=0, world_size=1) as loader, ThreadPoolExecutor(1) as pool:
        batches = iter(loader)
        first = pool.submit(numbers_of, batches, 2)
        looked()
        with pytest.raises(KeyError):
            write(0, range(2), KeyError())
        assert first.result() == [0, 10]
        state = loader.state_dict()
        write(0, range(3))
        assert numbers_of(batches, 5) == [1, 11, 2, 12, 13]
    assert [sample["n"] for sample in resumed(watched(folder), state, 5)] == [1, 11, 2, 12, 13]


@pytest.mark.parametrize("fails", [False, True])
def test_an_overwrite_is_waited_for(folder, looked, fails):
    url = folder.url("in/{}.jsonl")
    ad.write(samples(range(4)), url, max_count=2)
    with ad.Loader(watched(folder)) as loader, ThreadPoolExecutor(1) as pool:
        reading = []

        def new():
            yield from samples(range(10, 13))
            reading.append(pool.submit(numbers_of, iter(loader), 4))
            looked()
            yield from samples([13], KeyError() if fails else None)

        try:
            ad.write(new(), url, max_count=2, overwrite=True)
        except KeyError:
            assert fails
        assert reading[0].result() == list(range(4) if fails else range(10, 14))


@pytest.mark.anyio
async def test_a_long_wait_is_told_and_can_be_cancelled(folder, monkeypatch):
    told, loop = asyncio.Queue(), asyncio.get_running_loop()
    handler = logging.Handler()
    handler.emit = lambda record: loop.call_soon_threadsafe(told.put_nowait, record.getMessage())
    monkeypatch.setattr(logging.getLogger("asyncdata"), "handlers", [handler])
    async with ad.Loader(ad.read(folder.url("in"), watch=3600)) as loader:
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        assert "watch=3600.0) is waiting for its first file" in await told.get()
        waiting.cancel()
        await asyncio.wait([waiting])
    assert waiting.cancelled()


@pytest.mark.parametrize(
    ("urls", "options", "said"),
    [
        ("in", {"shuffle_files": True}, r"shuffle\(n\)"),
        ("in", {"interleave": 2}, "interleave"),
        ("in", {"watch": 0}, "above zero"),
        ("in", {"watch": True}, "must be a number"),
        (["a", "b"], {}, "mix one read of each"),
        ("http://127.0.0.1/in", {}, "needs a bucket"),
    ],
)
def test_arguments_that_do_not_go_with_it_are_refused(urls, options, said):
    with pytest.raises((ValueError, TypeError), match=said):
        ad.read(urls, **{"watch": 1, **options})


@slow
@pytest.mark.parametrize("extension", ["tar", "parquet", "jsonl.gz"])
def test_lanes_share_files_of_any_format(folder, extension):
    written = ({"txt": str(n)} for n in range(400))
    ad.write(written, folder.url("in/{}." + extension), max_count=20)
    early = on_ranks(watched(folder), 2, None, 33)
    later, _ = on_ranks(watched(folder), 2, early[1], 100)
    found = [int(sample["txt"]) for rank in early[0] + later for sample in rank]
    assert len(set(found)) == len(found)
    assert set(found) >= set(range(200))


def test_a_damaged_record_raises_after_those_before_it_or_is_skipped(folder):
    folder.put("in/0.jsonl", b"1\n2\n{oops\n3\n")
    put(folder, 1)
    with ad.Loader(watched(folder)) as loader:
        batches = iter(loader)
        assert some(batches, 2) == [1, 2]
        with pytest.raises(ad.FormatError, match=r"0\.jsonl"):
            next(batches)
        state = loader.state_dict()
    assert resumed(watched(folder, on_error=ad.Skip()), state, 7) == [3, *rows(1)]


def test_strict_false_keeps_its_position(folder):
    put(folder, 0, 1)
    with ad.Loader(watched(folder) | ad.map(str)) as loader:
        loader.load_state_dict(state_after(watched(folder), 4), strict=False)
        assert some(loader, 8) == list(map(str, rows(0, 1)[4:]))


def test_it_has_no_end_and_is_for_folders(folder):
    put(folder, 0)
    with pytest.raises(TypeError, match="has no end"):
        len(ad.Loader(watched(folder)))
    assert list(watched(folder, "in/*.jsonl") | ad.repeat() | ad.take(6)) == rows(0)
    with pytest.raises(ad.StorageError, match="is one file"):
        watched(folder, "in/0.jsonl").peek(1)


def test_a_stored_state_loads_on_a_copy_of_the_files(folder):
    put(folder, 0, 1, 2)
    found = resumed(watched(folder), json.loads(SAVED.read_text()), 10)
    assert sorted(found) == [1007, 1008, 1010, 1011, 1012, 1013, 1014, 1015, 1016, 1017]

"""Workers give the batches that the loader's own process would."""

import asyncio
import logging
import os
import time
import warnings
from itertools import islice

import pytest
from resuming import walk
from samples import jsonl_of, tar_of
from worker_harness import run

import asyncdata as ad


@pytest.fixture
def pipeline(tmp_path):
    for shard, count in enumerate((10, 13, 0, 31)):
        members = {f"{shard}-{n}.txt": b"x" * 300 * n for n in range(count)}
        (tmp_path / f"{shard}.tar").write_bytes(tar_of(members))
    return (
        ad.read(tmp_path / "*.tar", shuffle_files=True)
        | ad.shuffle(6)
        | ad.filter(lambda sample: not sample["__key__"].endswith("7"))
        | ad.map(lambda sample: sample["__key__"], concurrency=3)
        | ad.batch(3)
    )


@pytest.mark.parametrize(("workers", "lanes"), [(1, 4), (3, 4), (3, 2), (3, None)])
@pytest.mark.quick_cases(1)
def test_workers_change_neither_batches_nor_states(pipeline, workers, lanes):
    with (
        ad.Loader(pipeline, lanes=lanes) as plain,
        ad.Loader(pipeline, lanes=lanes, workers=workers) as loader,
    ):
        epochs = [walk(plain), walk(plain)]
        assert [walk(loader), walk(loader)] == epochs
        batches, states = epochs[0]
        assert sum(map(len, batches)) == 49
        for done, state in enumerate(states):
            loader.load_state_dict(state)
            assert list(loader) == batches[done:]


@pytest.mark.slow
def test_a_state_resumes_with_another_number_of_workers(pipeline):
    with ad.Loader(pipeline) as loader:
        expected = list(loader)
    batches, state = [], None
    for workers, most in [(2, 3), (0, 4), (3, 5), (1, None)]:
        with ad.Loader(pipeline, workers=workers) as loader:
            if state:
                loader.load_state_dict(state)
            more, (*_, state) = walk(loader, most)
        batches += more
    assert batches == expected


@pytest.mark.anyio
async def test_workers_are_set_up_once_and_last_across_epochs(monkeypatch):
    def init(index):
        os.environ["SET_UP"] += str(index)

    monkeypatch.setenv("SET_UP", "")
    pipeline = ad.items(range(40)) | ad.map(lambda _: (os.environ["SET_UP"], os.getpid()))
    async with ad.Loader(pipeline, workers=2, worker_init=init) as loader:
        first = {item async for item in loader}
        async for _ in loader:
            break
        assert {item async for item in loader} == first
    assert sorted(index for index, _ in first) == ["0", "1"]
    assert len({os.getpid(), *(pid for _, pid in first)}) == 3


def test_an_abandoned_pass_cleans_up_before_the_next_begins():
    events = []

    @ad.stage
    async def noted(items):
        events.append("open")
        try:
            async for _ in items:
                items.save()
                yield list(events)
        finally:
            await asyncio.sleep(0.3)
            events.append("close")

    with ad.Loader(ad.items(range(10)) | ad.repeat() | noted(), workers=1) as loader:
        assert next(iter(loader)) == ["open"]
        assert next(iter(loader)) == ["open", "close", "open"]


def test_things_from_main_need_no_guard_and_come_back_as_themselves():
    run(
        """
        import collections, dataclasses, enum

        UNIT, connection = "m", None
        Pair = collections.namedtuple("Pair", "sample kind")
        Kind = enum.Enum("Kind", "EVEN ODD")

        @dataclasses.dataclass
        class Sample:
            value: int

            def label(self):
                return f"{self.value} {UNIT}", connection

        class Scale:
            def __call__(self, n):
                with connection:
                    return Sample(10 * n)

        def connect(index):
            global connection
            connection = threading.Lock()

        @ad.stage
        async def twice(items):
            async for item in items:
                yield item
                yield item
                items.save()

        pipeline = ad.items(range(4)) | twice() | ad.map(Scale()) | ad.map(lambda s: Pair(s, Kind.ODD))
        with ad.Loader(pipeline, workers=1, worker_init=connect) as loader:
            pairs = list(loader)
            assert pairs == [Pair(Sample(10 * (n // 2)), Kind.ODD) for n in range(8)]
            assert type(pairs[0]) is Pair
            UNIT = "cm"
            assert pairs[-1].sample.label() == ("30 cm", None)

            del pairs

            @dataclasses.dataclass
            class Sample:  # As when a notebook's cell is run again.
                value: int

            gc.collect()
            assert list(loader)[-1].sample == Sample(30)
        """
    )


def test_workers_see_a_long_command_line():
    run(
        "assert list(ad.Loader(ad.items([0]) | ad.map(lambda _: sys.argv), workers=1)) == [sys.argv]",
        *(f"shard-{n:030}.tar" for n in range(5000)),
    )


def test_workers_read_from_s3_without_listing_again(faulty_s3):
    for shard in range(4):
        faulty_s3.put(f"{shard}.jsonl", jsonl_of(range(10 * shard, 10 * shard + 10)))
    with ad.Loader(ad.read(faulty_s3.url("*.jsonl"), **faulty_s3.options), workers=2, lanes=2) as loader:
        assert [sorted(loader), sorted(loader)] == [list(range(40))] * 2
    assert len(faulty_s3.requests("list")) == 1


def test_logs_reach_the_parent(caplog):
    pipeline = ad.items([1, 0, 2]) | ad.map(lambda n: 2 // n, on_error=ad.Skip())
    with ad.Loader(pipeline, workers=1) as loader:
        assert list(loader) == [2, 1]
    [(name, level, text)] = caplog.record_tuples
    assert (name, level) == ("asyncdata", logging.WARNING)
    assert text.startswith("Worker 0: ") and "ZeroDivisionError" in text


@pytest.mark.parametrize("action", ["always", "error"])
def test_warnings_meet_the_parents_filters(action):
    @ad.stage
    async def forgetful(items):
        async for item in items:
            yield item

    with ad.Loader(ad.items(range(5)) | forgetful(), workers=1) as loader, warnings.catch_warnings():
        assert list(islice(loader, 2)) == [0, 1]
        loader.load_state_dict(loader.state_dict())
        warnings.simplefilter(action)
        with (pytest.raises if action == "error" else pytest.warns)(UserWarning, match="has not called save"):
            list(loader)


def test_a_slow_batch_times_out_and_can_still_be_had(tmp_path):
    def held(n):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return n

    with ad.Loader(ad.items([7]) | ad.map(held), workers=1, timeout=0.3) as loader:
        batches = iter(loader)
        with pytest.raises(ad.WorkerError, match=r"within 0\.3 seconds") as caught:
            next(batches)
        assert isinstance(caught.value, TimeoutError)
        (tmp_path / "go").touch()
        got = []
        while not got:
            try:
                got.append(next(batches))
            except TimeoutError:
                continue
        assert got == [7]

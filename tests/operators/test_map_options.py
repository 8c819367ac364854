"""Fields, random numbers, retries, deadlines, rates, processes and `decode`."""

import asyncio
import io
import os
import pickle
import random
import signal
import threading
import time
from collections import Counter, namedtuple
from functools import partial

import numpy as np
import psutil
import pytest
from PIL import Image
from resuming import check_every_save_point

import asyncdata as ad
from asyncdata.stages import call_wrappers

Pair = namedtuple("Pair", "left right")


async def double(n):
    return 2 * n


@pytest.mark.parametrize("fn", [double, lambda n: 2 * n, lambda n: double(n)])
def test_field_and_into_give_copies(fn):
    row = {"a": 1}
    assert list(ad.items([row]) | ad.map(fn, field="a")) == [{"a": 2}]
    assert list(ad.items([row]) | ad.map(fn, field="a", into="b")) == [{"a": 1, "b": 2}]
    assert row == {"a": 1}
    assert [pair.right for pair in ad.items([Pair(1, 2)]) | ad.map(fn, field=1)] == [4]


def test_the_other_mapping_stages_take_fields():
    rows = ad.items([{"n": 0}, {"n": 2}])
    assert list(rows | ad.map(len, into="size")) == [{"n": 0, "size": 1}, {"n": 2, "size": 1}]
    assert list(rows | ad.filter(bool, field="n")) == [{"n": 2}]
    assert list(rows | ad.flat_map(range, field="n", into="i")) == [{"n": 2, "i": 0}, {"n": 2, "i": 1}]


@pytest.mark.parametrize("stage", [ad.map(str, field="txet"), ad.fetch("txet")])
def test_a_missing_field_lists_those_present(stage):
    with pytest.raises(
        KeyError, match=r"no field 'txet'. The row's fields are: 'text', 'id'.\nRaised in .*item 0"
    ):
        list(ad.items([{"text": "", "id": 0}]) | stage)


def test_random_map_draws_anew_for_each_place_stage_source_epoch_and_round():
    roll = ad.random_map(lambda drawn, rng: [*drawn, rng.random()])
    source = ad.items([[]] * 6) | roll | roll
    loader = ad.Loader(ad.concat(source, source) | ad.repeat(2), lanes=2)
    drawn = [n for _ in range(2) for pair in loader for n in pair]
    assert len(set(drawn)) == len(drawn) == 96


def test_a_retry_draws_the_same_numbers():
    drawn = []

    async def once_unlucky(item, rng):
        drawn.append(rng.random())
        return 1 / (len(drawn) - 1)

    assert list(ad.items([0]) | ad.random_map(once_unlucky, retries=1)) == [1]
    assert drawn[0] == drawn[1]


def from_globals(item):
    import torch

    return random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.slow
def test_seed_globals_resumes_and_is_the_same_in_workers_and_processes():
    pipeline = ad.items(range(4)) | ad.map(from_globals, seed_globals=True, concurrency=2)
    drawn = check_every_save_point(pipeline, workers=1)
    assert len({n for triple in drawn for n in triple}) == 12
    assert list(ad.items(range(4)) | ad.map(from_globals, seed_globals=True, executor="process")) == drawn


def test_seed_globals_is_refused_in_the_training_process():
    with pytest.raises(ad.Error, match="workers"):
        list(ad.items([1]) | ad.map(from_globals, seed_globals=True))


def test_retries_are_counted_for_each_item():
    calls = Counter()

    def fails(times):
        calls[times] += 1
        return 1 // (calls[times] > times)

    assert list(ad.items([0, 2, 3]) | ad.map(fails, retries=2, on_error=ad.Skip())) == [1, 1]
    assert calls == {0: 1, 2: 3, 3: 3}


def test_an_async_call_is_cancelled_at_its_timeout():
    with pytest.raises(TimeoutError, match=r"(?s)timeout=0\.01.*on item 0"):
        list(ad.items([1000]) | ad.map(asyncio.sleep, timeout=0.01))


@pytest.fixture
def expire(monkeypatch):
    """Lets the `timeout=3600` of the latest call run out at once. Any thread may call it."""
    timeout, made = asyncio.timeout, []

    def noted(seconds):
        deadline = timeout(seconds)
        if seconds == 3600:
            made.append(partial(asyncio.get_running_loop().call_soon_threadsafe, deadline.reschedule, 0))
        return deadline

    monkeypatch.setattr(asyncio, "timeout", noted)
    return lambda: made[-1]()


def test_a_thread_that_timed_out_keeps_its_slot_until_it_returns(expire):
    go, returned = threading.Event(), threading.Event()

    def call(n):
        if n == 0:
            expire()
            go.wait()
            returned.set()
        return returned.is_set()

    skip = ad.Skip(callback=lambda error: threading.Timer(0.1, go.set).start())
    assert list(ad.items([0, 1]) | ad.map(call, timeout=3600, on_error=skip)) == [True]


def test_threads_that_never_return_are_an_error_and_no_skip(monkeypatch, expire):
    monkeypatch.setattr(call_wrappers, "_STUCK_SECONDS", 0.05)
    go = threading.Event()
    with pytest.raises(ad.Error, match="Every thread is stuck"):
        list(ad.items([0, 1]) | ad.map(lambda n: (expire(), go.wait()), timeout=3600, on_error=ad.Skip()))
    go.set()


def test_the_rate_holds_over_all_lanes():
    async def now(item):
        return time.monotonic()

    began = time.monotonic()
    starts = sorted(ad.Loader(ad.items(range(30)) | ad.map(now, concurrency=9, rate=100), lanes=3))
    assert all(start - began >= n / 100 - 0.003 for n, start in enumerate(starts))


def test_processes_take_lambdas_and_end_with_the_loader():
    with ad.Loader(
        ad.stream(range(8)) | ad.map(lambda n: (n, os.getpid()), executor="process", concurrency=2)
    ) as loader:
        numbers, processes = zip(*list(loader), *list(loader), strict=True)
    assert numbers == (*range(8), *range(8))
    assert len(set(processes) - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, processes))


@pytest.mark.slow
def test_a_process_is_replaced_after_a_timeout():
    pipeline = ad.items([1000, 0]) | ad.map(time.sleep, executor="process", timeout=2, on_error=ad.Skip())
    assert list(pipeline) == [None]


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda n: 1 / n, ZeroDivisionError, "on item 0"),
        (lambda n: os.kill(os.getpid(), signal.SIGKILL), ad.WorkerError, "SIGKILL"),
        (lambda n: (n for _ in "ab"), ad.WorkerError, "The result cannot be sent"),
        ((n for n in "ab").send, ad.WorkerError, "The function cannot be sent"),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_failure_in_a_process_is_named(fn, error, message):
    with pytest.raises(error, match=message):
        list(ad.items([0]) | ad.map(fn, executor="process", on_error=ad.Skip(errors=ad.Error)))


@pytest.mark.parametrize(
    "options",
    [
        {"retries": -1},
        {"timeout": 0},
        {"rate": "5"},
        {"executor": "ray"},
        {"field": ["a"]},
        {"concurrency": None},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"map's {next(iter(options))}"):
        ad.map(str, **options)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


PNG = saved(lambda file: Image.new("L", (3, 2), 7).save(file, "PNG"))


def test_decode_goes_by_extension_and_never_unpickles():
    npy, pickled = saved(lambda file: np.save(file, np.arange(2))), pickle.dumps([1])
    sample = {
        "__key__": "k",
        "seg.PNG": PNG,
        "json": b'\xef\xbb\xbf{"a": 1}',
        "txt": "é".encode("utf-16"),
        "cls": b"3\r\n",
        "npy": npy,
        "pkl": pickled,
    }
    [found] = ad.items([sample]) | ad.decode(concurrency=2)
    assert found.pop("seg.PNG").tolist() == [[[7] * 3] * 3] * 2
    assert found.pop("npy").tolist() == [0, 1]
    assert found == {"__key__": "k", "json": {"a": 1}, "txt": "é", "cls": 3, "pkl": pickled}
    [found] = ad.items([sample]) | ad.decode(pkl=pickle.loads, image=len, cls=None)
    assert (found["pkl"], found["seg.PNG"], found["cls"]) == ([1], len(PNG), b"3\r\n")
    assert list(ad.items([ad.Blob("s3://b/a.cls", b"4")]) | ad.decode()) == [4]


@pytest.mark.parametrize(
    ("name", "data"),
    [("jpg", PNG[:40]), ("cls", b"cat"), ("npy", saved(lambda file: np.save(file, np.array([{}]))))],
)
def test_decode_names_the_field_and_the_sample(name, data):
    with pytest.raises(ad.FormatError, match=f"(?s)'{name}' cannot be decoded.*'007' of 'a.tar'"):
        list(ad.items([{"__key__": "007", "__url__": "a.tar", name: data}]) | ad.decode())

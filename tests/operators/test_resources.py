"""`resource=`: opened once in a process, given to the function, and closed after its calls."""

import asyncio
import os
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial

import aiohttp
import anyio
import pytest

import asyncdata as ad


class Log(list):
    def __init__(self):
        self.closed = threading.Event()

    @contextmanager
    def plain(self):
        asyncio.get_running_loop()
        self.append("open")
        yield 10
        self.append("close")
        self.closed.set()

    @asynccontextmanager
    async def awaited(self):
        async with anyio.create_task_group():  # It must be left by the task that entered it.
            with self.plain() as value:
                yield value


def add(n, resource):
    return n + resource


async def add_later(n, resource):
    return n + resource


@pytest.mark.parametrize("kind", ["plain", "awaited"])
@pytest.mark.parametrize("fn", [add, add_later, lambda n, resource: add_later(n, resource)])
@pytest.mark.parametrize("options", [{"lanes": 3}, {"global_batch": 2}])
def test_it_is_opened_once_for_all_lanes_and_epochs(kind, fn, options):
    log = Log()
    stage = ad.map(fn, resource=getattr(log, kind), concurrency=3)
    with ad.Loader(ad.items(range(6)) | stage, **options) as loader:
        assert sorted(loader) == sorted(loader) == list(range(10, 16))
        assert log == ["open"]
    assert log == ["open", "close"]


def test_a_session_works_in_every_way_of_iterating():
    sessions = []

    async def is_usable(n, session):
        sessions.append(session)
        return not session.closed and session.connector._loop is asyncio.get_running_loop()

    pipeline = ad.items([0]) | ad.map(is_usable, resource=aiohttp.ClientSession, retries=1)

    async def main():
        async with ad.Loader(pipeline) as loader:
            return [x async for x in pipeline] + [x async for x in loader]

    assert pipeline.peek() + pipeline.peek() + list(pipeline) + asyncio.run(main()) == [True] * 5
    assert [session.closed for session in set(sessions)] == [True] * 5


def test_every_stage_passes_it_to_its_function():
    ten = {"resource": partial(nullcontext, 10)}
    two = ad.items([1, 2])

    async def both(n, resource):
        yield n
        yield resource

    assert list(two | ad.random_map(lambda n, rng, r: rng.integers(1) + r, **ten)) == [10, 10]
    assert list(two | ad.filter(lambda n, r: n + r == 12, **ten)) == [2]
    assert list(two | ad.flat_map(lambda n, r: [n, r], **ten)) == [1, 10, 2, 10]
    assert list(two | ad.flat_map(both, **ten)) == [1, 10, 2, 10]
    assert list(two | ad.batch(2) | ad.collate(lambda ns, r: sum(ns) + r, **ten)) == [13]
    assert list(two | ad.group(lambda n, r: r, **ten)) == [(10, [1, 2])]
    assert list(two | ad.bucket(10, length=lambda n, r: r, **ten)) == [[1], [2]]
    assert list(two | ad.split([1], key=add, **ten)[0]) == [1, 2]
    assert list(ad.mix([two], size=add, **ten)) == [1, 2]
    assert list(ad.items([{"a": 1}]) | ad.map(add, field="a", into="b", **ten)) == [{"a": 1, "b": 11}]
    rows = ad.items([{"bin": b"ab", "cls": b"3"}])
    assert list(rows | ad.decode(bin=lambda data, r: len(data) + r, **ten)) == [{"bin": 12, "cls": 3}]


@pytest.mark.parametrize("fn", [add, add_later])
def test_an_error_in_opening_is_never_skipped_or_retried(fn):
    attempts = []

    def connect():
        attempts.append(1)
        if len(attempts) == 1:
            raise ConnectionError("no route")
        return nullcontext(10)

    stage = ad.map(fn, resource=connect, on_error=ad.Skip(1.0), retries=2, concurrency=2)
    with ad.Loader(ad.items(range(3)) | stage) as loader:
        with pytest.raises(ad.Error, match=r"resource could not be opened.*no route") as caught:
            list(loader)
        assert f"map({fn.__name__}" in caught.value.__notes__[0] and len(attempts) == 1
        assert list(loader) == [10, 11, 12]


def test_what_gives_no_context_manager_is_refused():
    for given in (3, nullcontext(), Log().plain()):
        with pytest.raises(TypeError, match="class or function that gives a context manager"):
            ad.map(add, resource=given)
    with pytest.raises(ad.Error, match="must give a context manager"):
        list(ad.items([1]) | ad.map(add, resource=dict))
    for stage in (ad.decode, ad.collate, partial(ad.bucket, 5)):
        with pytest.raises(TypeError, match="of your own"):
            stage(resource=nullcontext)


def test_it_closes_when_the_loader_is_dropped_or_the_function_fails():
    log = Log()
    loader = ad.Loader(ad.items(range(100)) | ad.map(add, resource=log.awaited))
    assert next(iter(loader)) == 10
    del loader
    assert log.closed.wait(30)
    with pytest.raises(TypeError):
        list(ad.items([None]) | ad.map(add, resource=log.awaited))
    assert log == ["open", "close"] * 2


@pytest.mark.parametrize("abandoned", [False, True])
def test_it_closes_after_a_cancelled_call_has_cleaned_up(abandoned):
    log, kept = Log(), []

    async def main():
        started = asyncio.Event()

        async def stuck(n, resource):
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                for _ in range(20):
                    await asyncio.sleep(0)
                log.append("cleaned up")

        async def read():
            async with ad.Loader(ad.items([1]) | ad.map(stuck, resource=log.awaited)) as loader:
                return [x async for x in loader]

        kept.append(task := asyncio.create_task(read()))
        await started.wait()
        if not abandoned:  # Otherwise `asyncio.run` cancels all tasks at once.
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    assert log == ["open", "cleaned up", "close"]


def test_it_closes_after_a_call_in_a_thread():
    log, started = Log(), threading.Event()

    def slow(n, resource):
        if n:
            started.set()
            log.append(log.closed.wait(0.1))

    with ad.Loader(ad.items([0, 1]) | ad.map(slow, resource=log.plain)) as loader:
        next(batches := iter(loader))
        assert started.wait(30) and batches
    assert log == ["open", False, "close"]


def test_a_state_loads_with_and_without_it(tmp_path):
    with ad.Loader(ad.items(range(4)) | ad.map(lambda n: n + 10)) as loader:
        next(batches := iter(loader))
        state = loader.state_dict()
        assert next(batches) == 11
    with ad.Loader(ad.items(range(4)) | ad.map(add, resource=Log().plain, journal=tmp_path)) as loader:
        loader.load_state_dict(state)
        assert list(loader) == [11, 12, 13]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "options"),
    [({}, {"workers": 2}), ({}, {"workers": 2, "global_batch": 4}), ({"executor": "process"}, {})],
)
def test_each_process_opens_and_closes_its_own(tmp_path, stage, options):
    @contextmanager
    def marking():
        with open(tmp_path / str(os.getpid()), "a") as file:
            file.write("open ")
            yield os.getpid()
            file.write("close")

    pipeline = ad.items(range(40)) | ad.map(lambda n, pid: pid, resource=marking, **stage)
    with ad.Loader(pipeline, **options) as loader:
        pids = {*loader, *loader}
    assert len(pids) == options.get("workers", 1) and os.getpid() not in pids
    assert {int(path.name): path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        pids, "open close"
    )

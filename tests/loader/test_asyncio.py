"""Ordinary asyncio idioms lose nothing, leak nothing and never hang."""

import asyncio
import contextvars
import gc
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from pathlib import Path

import pytest

import asyncdata as ad
from asyncdata.runtime import background

ITERABLES = {"pipeline": lambda pipeline: pipeline, "loader": ad.Loader}
each_iterable = pytest.mark.parametrize("iterable", ITERABLES.values(), ids=ITERABLES)


def held_at(slow, gate, count=10):
    async def wait(n):
        if n == slow:
            await gate.wait()
        return n

    return ad.items(range(count)) | ad.map(wait)


async def give_up(items):
    """Cancel a wait for an item that cannot come, in a task of its own and in this one."""
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(items), 0.002)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.002):
            await anext(items)


async def no_task_is_left():
    async with asyncio.timeout(60):
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0.001)


@each_iterable
def test_a_cancelled_wait_loses_nothing(iterable):
    async def main():
        items = aiter(iterable(held_at(3, gate := asyncio.Event())))
        got = [await asyncio.create_task(anext(items)) for _ in range(3)]
        await give_up(items)
        gate.set()
        return got + [item async for item in items]

    assert asyncio.run(main()) == list(range(10))


@each_iterable
def test_a_wait_may_be_cancelled_at_any_turn_and_the_error_still_comes(iterable):
    async def main():
        items, got = aiter(iterable(ad.items(range(30)) | ad.map(lambda n: n + 0 // (20 - n)))), []
        for turns in itertools.cycle(range(8)):
            wait = asyncio.ensure_future(anext(items))
            for _ in range(turns):
                await asyncio.sleep(0)
            wait.cancel()
            await asyncio.wait([wait])
            if not wait.cancelled():
                if wait.exception():
                    return got, type(wait.exception())
                got.append(wait.result())

    assert asyncio.run(main()) == (list(range(20)), ZeroDivisionError)


def test_a_state_after_a_cancelled_wait_is_exact():
    async def main():
        pipeline = held_at(3, gate := asyncio.Event())
        async with ad.Loader(pipeline) as loader, ad.Loader(pipeline) as resumed:
            items = aiter(loader)
            got = [await anext(items) for _ in range(3)]
            await give_up(items)
            gate.set()
            resumed.load_state_dict(loader.state_dict())
            return got + [item async for item in resumed]

    assert asyncio.run(main()) == list(range(10))


@each_iterable
def test_tasks_may_share_an_iterator(iterable):
    async def main():
        items = aiter(iterable(held_at(None, None, 200)))

        async def drain():
            return [item async for item in items]

        return sorted(itertools.chain(*await asyncio.gather(drain(), drain(), drain())))

    assert asyncio.run(main()) == list(range(200))


@each_iterable
def test_closing_ends_a_pending_wait(iterable):
    async def main():
        items = aiter(iterable(held_at(1, asyncio.Event())))
        await anext(items)
        pending = asyncio.ensure_future(anext(items, "ended"))
        await asyncio.wait([pending], timeout=0.005)
        await items.aclose()
        assert await pending == "ended"
        del items  # It keeps its loader, which may go on with what it has taken.
        await no_task_is_left()

    asyncio.run(main())


@ad.stage
async def by_time(items):
    held = []
    while True:
        try:
            held.append(await asyncio.wait_for(anext(items), 0.01))
            if len(held) < 4:
                continue
        except TimeoutError:
            if not held:
                continue
        except StopAsyncIteration:
            break
        yield held
        held = []
        items.save()
    if held:
        yield held


@ad.stage
async def by_time_with_a_task(items):
    held, pending = [], None
    while True:
        pending = pending or asyncio.ensure_future(anext(items, None))
        if (await asyncio.wait([pending], timeout=0.01))[0]:
            if (item := pending.result()) is None:
                break
            held, pending = [*held, item], None
            if len(held) < 4:
                continue
        elif not held:
            continue
        yield held
        held = []
        items.save()
    if held:
        yield held


@pytest.mark.parametrize("stage", [by_time, by_time_with_a_task])
@pytest.mark.filterwarnings("ignore:.*has not called save")
def test_a_stage_that_batches_by_time_resumes_under_other_timing(stage):
    async def rest_of(state):
        async with ad.Loader(held_at(None, None, 14) | stage()) as loader:
            loader.load_state_dict(state)
            return [n async for batch in loader for n in batch]

    async def main():
        done, gate = [], asyncio.Event()
        pipeline = held_at(6, gate, 14) | stage()
        async with ad.Loader(pipeline) as loader:
            async for batch in loader:
                done += batch
                if done[-1] == 5:
                    gate.set()
                assert done + await rest_of(loader.state_dict()) == list(range(14))
        return done

    assert asyncio.run(main()) == list(range(14))


@pytest.mark.filterwarnings("ignore:.*has not called save")
@pytest.mark.parametrize(("name", "delivered"), [("released", 8), ("timed out", 6)])
def test_a_stages_saved_state_still_loads(name, delivered):
    states = json.loads((Path(__file__).parent / "saved_states/timed-stage-1/states.json").read_text())
    with ad.Loader(held_at(None, None, 14) | by_time()) as loader:
        loader.load_state_dict(states[name])
        assert [n for batch in loader for n in batch] == list(range(delivered, 14))


async def drain(queue):
    while (item := await queue.get()) is not None:
        yield item


@contextmanager
def loop_in_a_thread():
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@each_iterable
def test_for_refuses_to_wait_for_a_queue_of_the_loop_that_it_blocks(iterable):
    async def main():
        (queue := asyncio.Queue()).put_nowait(7)
        items = iter(iterable(ad.stream(lambda: drain(queue))))
        assert next(items) == 7
        with pytest.raises(ad.Error, match=r"is blocking.*async for"):
            next(items)

    asyncio.run(main())


def test_a_stream_may_wait_for_a_queue_of_its_own():
    async def source():
        queue = asyncio.Queue()
        for item in (1, None):
            asyncio.get_running_loop().call_soon(queue.put_nowait, item)
        async for item in drain(queue):
            yield item

    async def main():
        return list(ad.stream(source))

    assert asyncio.run(main()) == [1]


@each_iterable
@pytest.mark.parametrize("bound", [False, True])
def test_for_refuses_a_queue_of_a_loop_in_another_thread(iterable, bound):
    queue = asyncio.Queue()

    async def source():
        asyncio.get_running_loop().call_soon(other.call_soon_threadsafe, queue.put_nowait, 1)
        yield await queue.get()

    with loop_in_a_thread() as other:
        if bound:
            asyncio.run_coroutine_threadsafe(asyncio.wait_for(queue.get(), 0.01), other).exception()
            other.call_soon_threadsafe(queue.put_nowait, 0)
            assert asyncio.run_coroutine_threadsafe(queue.get(), other).result() == 0
        with pytest.raises(ad.Error, match="async for"):
            list(iterable(ad.stream(source)))


def test_a_connection_lasts_from_one_iteration_to_the_next():
    connection = []

    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()
        closed.set()

    async def ask(n):
        connection[:] = connection or await asyncio.open_connection(*server.sockets[0].getsockname())
        connection[1].write(b"%d\n" % n)
        return int(await connection[0].readline())

    async def hang_up(_):
        connection[1].close()
        await connection[1].wait_closed()

    pipeline, closed = ad.items(range(3)) | ad.map(ask, concurrency=1), threading.Event()
    with loop_in_a_thread() as other:
        server = asyncio.run_coroutine_threadsafe(asyncio.start_server(echo, "127.0.0.1"), other).result()
        assert pipeline.peek() == pipeline.peek() == [0]
        with ad.Loader(pipeline) as one, ad.Loader(pipeline) as another:
            assert list(one) == list(another) == list(pipeline) == [0, 1, 2]
        list(ad.items([0]) | ad.map(hang_up))
        closed.wait()
        other.call_soon_threadsafe(server.close)


def test_an_async_function_may_iterate_another_pipeline():
    async def total(n):
        return sum(ad.items(range(n)) | ad.map(lambda k: len(ad.items(range(k)).peek(k))))

    assert list(ad.items([3, 4]) | ad.map(total)) == [3, 6]
    started = iter(ad.Loader(ad.stream(itertools.count)))
    next(started)

    async def exhaust(_):
        return list(started)

    with pytest.raises(ad.Error, match="would block"):
        list(ad.items([0]) | ad.map(exhaust))


@each_iterable
@pytest.mark.parametrize("ending", ["break", "raise", "cancel", "cancel a wait", "time out", "failing stage"])
@pytest.mark.usefixtures("patient_close")
def test_dropping_releases_everything_without_a_garbage_collection(iterable, ending, tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n" * 50 + "0\n")

    async def stall(n):
        if not n and ending != "failing stage":
            if ending == "cancel a wait":
                stalled.set()
            await asyncio.Event().wait()
        return 1 / n

    async def handle():
        pipeline = ad.read(tmp_path / "a.jsonl") | ad.map(int, concurrency=2) | ad.map(stall)
        async with asyncio.timeout(None) as timeout:
            async for _ in iterable(pipeline):
                if ending == "break":
                    break
                if ending == "raise":
                    raise KeyError
                if ending == "cancel":
                    stalled.set()
                    await asyncio.Event().wait()
                if ending == "time out":
                    timeout.reschedule(asyncio.get_running_loop().time() + 0.01)

    async def main():
        task = asyncio.create_task(handle())
        if ending.startswith("cancel"):
            await stalled.wait()
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or ending == "break" or task.exception()
        await no_task_is_left()  # With the task still at hand, whose error has the frames of its wait.
        assert set(threading.enumerate()) <= before

    stalled, before = asyncio.Event(), set(threading.enumerate())
    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()


def test_a_loader_in_a_variable_is_released_with_its_cancelled_task():
    async def handle(waiting):
        loader = ad.Loader(held_at(1, asyncio.Event()))
        async for _ in loader:
            waiting.set()

    async def main():
        task = asyncio.create_task(handle(waiting := asyncio.Event()))
        await waiting.wait()
        task.cancel()
        del task
        await no_task_is_left()

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()


@each_iterable
def test_context_variables_reach_all_functions(iterable):
    request = contextvars.ContextVar("request")

    async def asynchronous(seen):
        return [*seen, request.get()]

    source = ad.stream(lambda: [[request.get()]])
    batches = iterable(source | ad.map(lambda seen: [*seen, request.get()]) | ad.map(asynchronous))

    async def main():
        for name in "ab":
            request.set(name)
            assert [item async for item in batches] == [[name] * 3]
        for name in "cd":
            request.set(name)
            assert list(batches) == [[name] * 3]

    asyncio.run(main())


def test_an_async_worker_init_is_awaited_on_the_workers_loop():
    async def init(number):
        await asyncio.sleep(0)
        asyncio.get_running_loop().number = number

    async def look(_):
        return asyncio.get_running_loop().number

    with ad.Loader(ad.items([1]) | ad.map(look), workers=1, worker_init=init) as loader:
        assert list(loader) == [0]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("look", "needed"),
    [
        (lambda p: p.peek(0), 0),
        (lambda p: p.peek(1), 1),
        (lambda p: asyncio.run(p.apeek(3)), 3),
        (lambda p: list(p | ad.take(1)), 1),
        (lambda p: list(ad.Loader(p | ad.take(5), lanes=2)), 5),
        (lambda p: list(p | ad.prefetch(9) | ad.enumerate() | ad.batch(4) | ad.map(len) | ad.take(2)), 8),
        (lambda p: (p | ad.map(str, ordered=False) | ad.skip(2) | ad.take(50)).peek(1), 3),
        (lambda p: (p | ad.map(str, ordered=False)).peek(2), 2),
    ],
)
def test_a_look_makes_no_more_calls_than_it_needs(look, needed, asynchronous):
    async def note(n):
        calls.append(n)

    calls = []
    look(ad.items(range(500)) | ad.map(note if asynchronous else calls.append, concurrency=32))
    assert sorted(calls) == list(range(needed))


def test_a_lenient_load_leaves_the_listing_to_the_first_wait(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n2\n3\n")
    source = ad.read(tmp_path / "*.jsonl")
    with ad.Loader(source) as loader:
        next(iter(loader))
        state = loader.state_dict()

    async def main():
        async with ad.Loader(source | ad.map(str)) as loader:
            (tmp_path / "a.jsonl").rename(tmp_path / "away")
            loader.load_state_dict(state, strict=False)
            with pytest.raises(ad.StorageError):
                await anext(aiter(loader))
            (tmp_path / "away").rename(tmp_path / "a.jsonl")
            loader.set_epoch(0)
            assert [item async for item in loader] == ["2", "3"]
            loader.load_state_dict(state, strict=False)
            loader.load_state_dict(loader.state_dict())
            assert [item async for item in loader] == ["2", "3"]

    asyncio.run(main())


@each_iterable
@pytest.mark.parametrize("through_anyio", [False, True])
@pytest.mark.usefixtures("patient_close")
def test_trio(iterable, through_anyio):
    anyio, trio, sniffio = map(pytest.importorskip, ["anyio", "trio", "sniffio"])
    gate, before = threading.Event(), set(threading.enumerate())

    async def on_asyncio(n):
        assert sniffio.current_async_library() == "asyncio"
        return n

    pipeline = ad.items(range(10)) | ad.map(lambda n: (n == 3 and gate.wait(), n)[1]) | ad.map(on_asyncio)

    async def main():
        assert await pipeline.apeek(2) == [0, 1]
        items = aiter(batches := iterable(pipeline))
        async with aclosing(items) if batches is pipeline else batches:
            got = [await anext(items) for _ in range(3)]
            with pytest.raises(trio.TooSlowError), trio.fail_after(0.005):
                await anext(items)
            gate.set()
            assert got + [item async for item in items] == list(range(10))
        with trio.CancelScope() as scope:
            async with ad.Loader(pipeline) as loader:
                async for _ in loader:
                    scope.cancel()
        assert set(threading.enumerate()) <= before

    anyio.run(main, backend="trio") if through_anyio else trio.run(main)


def test_a_clients_background_task_outlasts_an_iteration():
    class Client:
        task = None

        async def serve(self):
            while (request := await self.requests.get())[0] is not None:
                request[1].set_result(request[0])
            request[1].set_result(None)

        async def call(self, n):
            if not self.task:
                self.requests, self.task = asyncio.Queue(), asyncio.create_task(self.serve())
            self.requests.put_nowait((n, reply := asyncio.get_running_loop().create_future()))
            return await reply

    call = ad.map(Client().call, timeout=30)
    assert [(ad.items([n]) | call).peek() for n in (1, 2, None)] == [[1], [2], [None]]


def test_an_async_function_may_wait_for_a_thread_that_iterates(monkeypatch):
    async def nested(n):
        with ThreadPoolExecutor() as pool:
            return pool.submit(list, ad.items(range(n))).result()

    monkeypatch.setattr(background, "_ANSWER_SECONDS", 0.02)
    assert list(ad.items([2]) | ad.map(nested)) == [[0, 1]]


@pytest.mark.anyio
async def test_a_source_that_fills_its_own_queue_works_under_for_on_a_loop():
    class Crawler:
        def __init__(self):
            self.found = asyncio.Queue()

        async def crawl(self):
            for page in [0, 1, None]:
                await asyncio.sleep(0)
                self.found.put_nowait(page)

        async def __aiter__(self):
            self.task = asyncio.create_task(self.crawl())
            while (page := await self.found.get()) is not None:
                yield page

    assert list(ad.stream(Crawler())) == [0, 1]

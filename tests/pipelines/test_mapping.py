"""The calls that `map` and its relatives make."""

import asyncio
import threading
import time
import traceback
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from resuming import walk

import asyncdata as ad


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("n", [1, 3, 50])
def test_sync_calls_reach_the_concurrency_and_never_pass_it(n, ordered):
    together, slots = threading.Barrier(n, timeout=30), threading.Semaphore(n)

    def call(item):
        assert slots.acquire(blocking=False)
        if item < n:
            together.wait()
        threading.Event().wait(0.001)
        slots.release()
        return item

    assert sorted(ad.items(range(4 * n)) | ad.map(call, concurrency=n, ordered=ordered)) == list(range(4 * n))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("n", [1, 3, 500])
def test_async_calls_reach_the_concurrency_and_never_pass_it(n, ordered):
    flying, counts, together = set(), [], asyncio.Barrier(n)

    async def call(item):
        flying.add(item)
        counts.append(len(flying))
        if item < n:
            await together.wait()
        await asyncio.sleep(0.001)
        flying.remove(item)

    list(ad.items(range(4 * n)) | ad.map(call, concurrency=n, ordered=ordered))
    assert max(counts) == n


def test_a_blocking_function_does_not_stall_the_callers_loop():
    entered, released = threading.Event(), threading.Event()

    def blocking(item):
        entered.set()
        return released.wait(30)

    async def release():
        while not entered.is_set():
            await asyncio.sleep(0.001)
        released.set()

    async def main():
        task = asyncio.create_task(release())
        results = [result async for result in ad.Loader(ad.items([1]) | ad.map(blocking))]
        await task
        return results

    assert asyncio.run(main()) == [True]


def test_unordered_results_pass_a_slow_one():
    go = threading.Event()
    results = iter(ad.items(range(4)) | ad.map(lambda n: n or go.wait() * 9, concurrency=2, ordered=False))
    assert list(islice(results, 3)) == [1, 2, 3]
    go.set()
    assert list(results) == [9]


def test_a_result_does_not_wait_for_later_input():
    go = threading.Event()

    def slow():
        yield 1
        go.wait()

    assert next(iter(ad.Loader(ad.stream(slow) | ad.map(str), timeout=30))) == "1"
    go.set()


def test_a_lambda_may_return_a_coroutine():
    assert list(ad.items([1, 2]) | ad.map(lambda n: asyncio.sleep(0, n))) == [1, 2]
    assert list(ad.items([0, 2]) | ad.filter(lambda n: asyncio.sleep(0, n))) == [2]


def test_none_is_an_ordinary_sample():
    pipeline = ad.stream([None] * 3) | ad.map(lambda n: n) | ad.shuffle(2) | ad.prefetch(1)
    assert list(ad.Loader(pipeline)) == [None] * 3


def invert(n):
    return 1 / (n - 7)


def test_an_exception_keeps_its_type_and_traceback_and_follows_the_complete_batches():
    batches = []
    with pytest.raises(ZeroDivisionError) as caught:
        batches.extend(ad.items(range(20)) | ad.map(invert, concurrency=4) | ad.batch(3))
    assert len(batches) == 2
    assert traceback.extract_tb(caught.tb)[-1].name == "invert"
    assert caught.value.__notes__ == ["Raised in map(invert, concurrency=4), on item 7 of its input: 7."]


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
def test_an_exception_never_reads_as_the_end(error):
    def fail(n):
        raise error

    with pytest.raises(ad.Error, match=error.__name__):
        list(ad.items([1]) | ad.map(fail))


def test_skip_logs_and_reports_only_its_errors(caplog):
    seen = []
    skip = ad.Skip(errors=ZeroDivisionError, callback=seen.append)
    assert len(list(ad.items(range(10)) | ad.map(invert, on_error=skip))) == 9
    assert [type(error) for error in seen] == [ZeroDivisionError]
    assert "skipped item 7" in caplog.text
    with pytest.raises(TypeError):
        list(ad.items(["text"]) | ad.map(invert, on_error=skip))


def test_skip_gives_up_when_too_many_fail():
    with pytest.raises(ZeroDivisionError, match="Not skipped: 101 of"):
        list(ad.items([7] * 300) | ad.map(invert, on_error=ad.Skip()))


def flaky(bad, size=60, rounds=1):
    def call(n):
        if n in bad:
            raise OSError("a passing fault")
        return n

    @ad.stage
    async def with_round(items):
        items.save()
        async for n in items:
            yield n + size * items.context.rounds[0]
            items.save()

    source = ad.items(range(size)) | with_round() | ad.map(call, on_error=ad.Skip())
    return source | ad.prefetch(1) | ad.repeat(rounds) | ad.map(abs) | ad.shuffle(10)


@pytest.mark.parametrize(("size", "rounds"), [(60, 1), (5, 12)])
@pytest.mark.quick_cases(1)
def test_a_skip_that_does_not_recur_moves_nothing_in_a_shuffle(size, rounds):
    items, states = walk(ad.Loader(flaky({5, 22, 39, 40}, size, rounds)))
    for done, state in enumerate(states):
        loader = ad.Loader(flaky(set(), size, rounds))
        loader.load_state_dict(state)
        more, later = walk(loader, 1)
        loader.load_state_dict(later[-1])
        whole = items[:done] + more + list(loader)
        assert len(whole) == len(set(whole))
        assert set(whole) >= set(items)


def test_a_new_failure_in_what_a_shuffle_replays_is_refused():
    state = walk(ad.Loader(flaky(set())), 3)[1][-1]
    loader = ad.Loader(flaky({2}))
    loader.load_state_dict(state)
    with pytest.raises(ad.StateError, match="succeeded before"):
        list(loader)


def test_flat_map_streams_an_endless_generator():
    def forever(n):
        while True:
            yield n

    assert list(islice(ad.items([1]) | ad.flat_map(forever), 3000)) == [1] * 3000


def test_collate_makes_tensors():
    [batch] = ad.items([{"x": 1}, {"x": 2}]) | ad.batch(2) | ad.collate()
    assert batch["x"].tolist() == [1, 2]
    with pytest.raises(TypeError, match="Put batch"):
        list(ad.items([1]) | ad.collate())


def test_any_awaitable_result_is_awaited():
    class Later:
        def __init__(self, value):
            self.value = value

        def __await__(self):
            return asyncio.sleep(0, self.value).__await__()

    assert list(ad.items([0, 1]) | ad.filter(Later) | ad.map(Later)) == [1]


def test_large_outputs_of_a_generator_are_not_made_far_ahead():
    made = []

    def frames(video):
        for n in range(2000):
            made.append(n)
            yield {**dict.fromkeys("abcdefghi"), "frame": bytes(1 << 20)}

    (ad.items([1]) | ad.flat_map(frames)).peek(1)
    assert len(made) < 50


@pytest.mark.parametrize("side", [2, 300])
@pytest.mark.parametrize("kind", ["?", "u1", "i8", "f2", "c8"])
def test_collate_stacks_as_torch_does(side, kind):
    import torch

    grids = [(np.arange(side * side).reshape(side, side) % 5 + n).astype(kind) for n in range(4)]
    samples = (
        [
            {
                "array": a,
                "view": a.T,
                "tensor": torch.tensor(a),
                "one": a[0, 0],
                "mixed": a.astype("f4") if n else a.real,
            }
            for n, a in enumerate(grids)
        ]
        if kind != "c8"
        else grids
    )
    [batch] = ad.items(samples) | ad.batch(4) | ad.collate()
    torch.testing.assert_close(batch, torch.utils.data.default_collate(samples), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="equal size"):
        list(ad.items([grids[0], grids[1][1:]]) | ad.batch(2) | ad.collate())


def test_collate_never_gives_the_users_own_memory():
    data = np.zeros((4, 1 << 16))
    for batch in ad.items(data) | ad.batch(2) | ad.collate():
        batch += 1
    assert not data.any()


def test_stages_that_share_a_task_each_keep_their_concurrency_and_order():
    flying, most, order = Counter(), Counter(), []

    def stage(name, concurrency):
        together = threading.Barrier(concurrency, timeout=60)

        def call(n):
            with lock:
                flying[name] += 1
                most[name] = max(most[name], flying[name])
                order.extend([n] * (name == "single"))
            if n < concurrency:
                together.wait()
            time.sleep(0.001 if name == "single" else 0.01 + 0.01 * (n % 3))
            with lock:
                flying[name] -= 1
            return n

        return ad.map(call, concurrency=concurrency)

    lock = threading.Lock()
    assert list(ad.items(range(60)) | stage("four", 4) | stage("single", 1) | stage("two", 2)) == list(
        range(60)
    )
    assert (most, order) == ({"four": 4, "single": 1, "two": 2}, list(range(60)))


def test_a_stage_that_stands_in_several_segments_keeps_one_bound():
    alone = threading.Lock()

    def call(n):
        assert alone.acquire(blocking=False)
        time.sleep(0.001)
        alone.release()
        return n

    once, numbers = ad.map(call), ad.items(range(30))
    pipeline = ad.mix([numbers | once, numbers | once | ad.map(abs) | once, numbers | ad.map(abs) | once])
    assert sorted(pipeline) == sorted([*range(30)] * 3)


def test_the_items_before_a_blocked_call_pass_the_later_stages():
    go = threading.Event()
    pipeline = ad.items(range(5000)) | ad.map(lambda n: n if n != 3000 else go.wait() and n) | ad.map(abs)
    results = iter(ad.Loader(pipeline, timeout=30))
    assert list(islice(results, 3000)) == list(range(3000))
    go.set()
    assert list(results) == list(range(3000, 5000))


def refilling(count):
    row = np.zeros(1, int)
    for row[0] in range(count):
        yield row


async def refilling_async(count):
    for row in refilling(count):
        yield row


@ad.stage
async def refilling_stage(counts):
    async for count in counts:
        for row in refilling(count):
            yield row


@pytest.mark.parametrize(
    "stage",
    [
        ad.flat_map(refilling),
        ad.flat_map(refilling_async),
        ad.map(refilling) | ad.unbatch(),
        refilling_stage(),
    ],
    ids=repr,
)
def test_a_generator_may_refill_one_array(stage):
    assert [int(row[0]) for row in list(ad.items([2000]) | stage)] == list(range(2000))

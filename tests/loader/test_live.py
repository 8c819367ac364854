"""Sources whose items come only once, and runs that work no further ahead than they are asked to."""

import asyncio
import json
import queue
import threading
from itertools import chain, count, islice
from pathlib import Path

import pytest

import asyncdata as ad
from asyncdata.sources import stream
from asyncdata.testing import check_resume

STATES = json.loads((Path(__file__).parent / "saved_states/live-1/states.json").read_text())


class Feed:
    """Like a queue that is never empty, or that has `size` items and then none."""

    def __init__(self, first=0, size=None):
        self.first, self.size, self.taken = first, size, 0

    def take(self):
        self.taken += 1
        return self.first + self.taken - 1

    def plain(self):
        while True:
            yield self.take()

    async def drain(self):
        while self.taken != self.size:
            yield self.take()
        await asyncio.Event().wait()

    def live(self):
        return ad.stream(self.drain, live=True)


def same(item):
    return item


async def asame(item):
    return item


def flat(batches):
    return list(chain.from_iterable(batches))


def first(pipeline, steps, state=None, **options):
    """Some batches, and the state after them."""
    with ad.Loader(pipeline, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return list(islice(loader, steps)), loader.state_dict()


async def idle():
    """Lets everything on this loop go as far as it can."""
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.mark.parametrize("size", [None, 3])
def test_a_replay_of_a_queue_is_refused_at_its_first_item(size):
    _, state = first(ad.stream(Feed().drain) | ad.batch(4), 25)
    feed = Feed(5000, size)
    with pytest.raises(ad.StateError, match="live=True"):
        first(ad.stream(feed.drain) | ad.batch(4), 1, state)
    assert feed.taken == 1


def test_a_released_state_does_not_wait_for_ever_on_a_short_queue(monkeypatch):
    monkeypatch.setattr(stream, "_PATIENCE", 0.01)
    with pytest.raises(ad.StateError, match="live=True"):
        first(ad.stream(Feed(5000, 3).drain) | ad.batch(4), 1, STATES["released"])


@pytest.mark.parametrize("name", ["released", "replayed", "live"])
def test_saved_states_go_on_live_and_are_refused_on_a_queue_otherwise(name):
    assert first(Feed(5000).live() | ad.batch(4), 1, STATES[name])[0] == [[5000, 5001, 5002, 5003]]
    if name != "released":  # That has no digest.
        with pytest.raises(ad.StateError, match="live=True"):
            first(ad.stream(Feed(5000).drain) | ad.batch(4), 1, STATES[name])
    if name != "live":
        assert flat(first(ad.stream(range(200)) | ad.batch(4), 99, STATES[name])[0]) == [*range(100, 200)]


def test_a_released_state_with_a_shuffle_loads_into_a_live_stream():
    pipeline = ad.stream(range(5000, 5040), live=True) | ad.shuffle(16) | ad.batch(4)
    assert sorted(flat(first(pipeline, 99, STATES["released-shuffle"])[0])) == [*range(5000, 5040)]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("prefetch", "stages", "ahead"),
    [
        (0, ad.batch(4), 0),
        (2, ad.batch(4), 8),
        (0, ad.prefetch(5) | ad.batch(4), 5),
        (1, ad.batch(4) | ad.prefetch(2), 12),
        (0, ad.map(asame, concurrency=32) | ad.batch(4), 0),
        (2, ad.map(asame, concurrency=32) | ad.batch(4), 8 + 31),
        (2, ad.map(asame, concurrency=6, ordered=False) | ad.enumerate() | ad.batch(4), 8 + 5),
        (2, ad.map(asame, concurrency=32) | ad.take(22) | ad.batch(4), 2),
    ],
)
async def test_a_live_stream_takes_as_far_ahead_as_is_allowed(prefetch, stages, ahead):
    feed = Feed()
    async with ad.Loader(feed.live() | stages, prefetch=prefetch) as loader:
        batches = aiter(loader)
        for _ in range(5):
            await anext(batches)
        await idle()
        assert feed.taken == 20 + ahead


@pytest.mark.parametrize("chooses_epoch", [False, True])
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}, {"global_batch": 4, "lanes": 1}])
def test_a_new_loop_goes_on_with_what_was_taken_ahead(options, chooses_epoch):
    pipeline = ad.stream(Feed().plain, live=True) | ad.map(same, concurrency=4) | ad.batch(4)
    found = []
    with ad.Loader(pipeline, **options) as loader:
        for epoch, steps in [(0, 2), (1, 4), (5, 1), (6, 3)]:
            if chooses_epoch:
                loader.set_epoch(epoch)
            found += flat(islice(loader, steps))
    assert found == [*range(len(found))]
    assert len(found) >= 36


@pytest.mark.anyio
async def test_cancelled_waits_lose_nothing():
    items, waiting = asyncio.Queue(), asyncio.Event()

    async def drain():
        while True:
            waiting.set()
            yield await items.get()

    async with ad.Loader(ad.stream(drain, live=True) | ad.batch(2), prefetch=0) as loader:
        items.put_nowait(0)
        wait = asyncio.ensure_future(anext(aiter(loader)))
        await waiting.wait()
        wait.cancel()
        await asyncio.wait([wait])
        items.put_nowait(1)
        batches = aiter(loader)
        assert await anext(batches) == [0, 1]
        waiting.clear()
        wait = asyncio.ensure_future(anext(batches))
        await waiting.wait()
        wait.cancel()
    items.put_nowait(2)
    await idle()
    assert items.qsize() == 1


def test_what_a_thread_gets_after_its_pass_has_stopped_goes_to_the_next():
    items, waiting, left = queue.Queue(), threading.Event(), threading.Event()

    def drain():
        try:
            while True:
                if items.empty():
                    waiting.set()
                yield items.get()
        finally:
            left.set()

    items.put(0)
    with ad.Loader(ad.stream(drain, live=True)) as loader:
        assert next(iter(loader)) == 0
        waiting.wait()
        loader.close()
        items.put(1)
        left.wait()
        items.put(2)
        items.put(3)
        items.put(4)
        items.put(5)
        assert list(islice(loader, 2)) == [1, 2]


@ad.stage
async def pairs(items):
    async for item in items:
        yield item
        yield item


STAGES = {
    "shuffle": (ad.shuffle(8), list),
    "bucket": (ad.bucket(4, length=lambda _: 1, buffer=12), flat),
    "group": (ad.group(lambda n: n % 3, 4), lambda groups: flat(items for _, items in groups)),
    "flat_map": (ad.flat_map(lambda n: [n, n]), lambda found: found[::2]),
    "stage": (pairs(), lambda found: found[::2]),
    "unordered": (ad.map(asame, concurrency=4, ordered=False), list),
    "filter": (ad.filter(lambda n: n not in (1, 2)) | ad.shuffle(4), list),
    "unbatch": (ad.batch(4) | ad.unbatch(), list),
    "repeat": (ad.shuffle(4) | ad.repeat(1), list),
    "skip": (ad.skip(3), list),
}


@pytest.mark.parametrize("name", STAGES)
def test_a_resume_gives_every_fresh_item(name):
    stage, items_of = STAGES[name]
    _, state = first(Feed().live() | stage, 7)
    found, _ = first(ad.stream(range(5000, 5030), live=True) | stage, 999, state)
    assert sorted(items_of(found)) == [*range(5000, 5030)]


@pytest.mark.slow
def test_a_resume_gives_every_fresh_token():
    def packed(start):
        return ad.stream(lambda: ([n] * 3 for n in count(start)), live=True) | ad.pack(4)

    [block], _ = first(packed(5000), 1, first(packed(0), 2)[1])
    assert block["input_ids"].tolist() == [5000, 5000, 5000, 5001]


def test_counts_and_other_sources_go_on():
    def mixed(start):
        return (
            ad.mix([Feed(start).live(), ad.items(range(20)) | ad.shuffle(4)]) | ad.take(30) | ad.enumerate()
        )

    before, state = first(mixed(1000), 11)
    after, _ = first(mixed(5000), 99, state)
    numbers, items = zip(*before, *after, strict=True)
    assert numbers == tuple(range(30))
    kept, fresh = [n for n in items if n < 20], [n for n in items if n >= 5000]
    assert len(set(kept)) == len(kept) > 10
    assert fresh == [*range(5000, 5000 + len(fresh))]
    assert fresh


@pytest.mark.parametrize("steps", [2, 3])
def test_global_batches_resume_with_the_first_fresh_item(steps):
    options = {"global_batch": 8, "lanes": 1, "origins": True}
    _, state = first(Feed().live() | ad.shuffle(0) | ad.batch(4), steps, **options)
    found, _ = first(Feed(5000).live() | ad.shuffle(0) | ad.batch(4), 2, state, **options)
    assert flat(found) == [*range(5000, 5008)]


def test_lanes_may_take_turns_at_one_queue():
    feed = Feed()
    pipeline = ad.stream(lambda _: feed.drain(), split="self", live=True) | ad.batch(4)
    assert flat(first(pipeline, 7, lanes=3, prefetch=0)[0]) == [*range(28)]
    assert feed.taken == 28


def test_what_would_use_up_items_is_refused_before_it_takes_any():
    feed = Feed()
    live, own = feed.live(), ad.stream(lambda _: feed.drain(), split="self", live=True)
    for match, use in [
        ("split='self'", lambda: ad.stream(feed.drain, split="deal", live=True)),
        ("only one", lambda: ad.stream(feed.drain, stateful=True, live=True)),
        ("split='self'", lambda: first(live, 1, lanes=2)),
        ("throw away", lambda: first(live, 1, lanes=1, rank=0, world_size=2)),
        ("throw away", lambda: first(own | ad.take(9) | ad.skip(1), 1, lanes=2)),
        ("uneven='stop'", lambda: first(live, 1, lanes=1, global_batch=1, uneven="repeat")),
        ("load a state", lambda: ad.Loader(live).seek(3)),
        ("steps_per_epoch", lambda: len(ad.Loader(live))),
        ("items", lambda: check_resume(live)),
        ("fresh", lambda: live | ad.cache()),
        ("each input", lambda: ad.mix([live, ad.items([1])]) | ad.shuffle(4)),
    ]:
        with pytest.raises((ad.Error, ValueError, TypeError), match=match):
            use()
    assert feed.taken == 0


def test_peek_takes_only_what_it_gives():
    feed = Feed()
    assert (feed.live() | ad.map(asame, concurrency=32)).peek(3) == [0, 1, 2]
    assert feed.taken == 3


def source_of(kind, feed):
    return {
        "items": ad.items(range(999)),
        "stream": ad.stream(feed.drain),
        "live": feed.live(),
        "plain live": ad.stream(feed.plain, live=True),
    }[kind]


@pytest.mark.anyio
@pytest.mark.parametrize("options", [{}, {"global_batch": 8, "lanes": 1}, {"steps_per_epoch": 9}])
@pytest.mark.parametrize("kind", ["items", "stream", "live"])
async def test_without_prefetch_the_calls_of_one_batch_run_together_once_it_is_asked_for(kind, options):
    feed, started, together = Feed(), [], asyncio.Barrier(8)

    async def call(item):
        started.append(item)
        await together.wait()
        return item

    pipeline = source_of(kind, feed) | ad.map(call, concurrency=32) | ad.batch(8) | ad.map(asame)
    async with ad.Loader(pipeline, prefetch=0, **options) as loader:
        batches = aiter(loader)
        for end in (8, 16, 24):
            assert await anext(batches) == [*range(end - 8, end)]
            await idle()
            assert len(started) == end
            assert kind != "live" or feed.taken == end


@pytest.mark.parametrize("options", [{}, {"global_batch": 8, "lanes": 1}])
@pytest.mark.parametrize("kind", ["items", "plain live"])
def test_plain_calls_see_the_policy_of_their_own_step(kind, options):
    feed, step, together = Feed(), 0, threading.Barrier(8, timeout=60)

    def call(_):
        seen = step
        together.wait()
        return seen

    pipeline = source_of(kind, feed) | ad.map(call, concurrency=32) | ad.batch(8)
    with ad.Loader(pipeline, prefetch=0, **options) as loader:
        for batch in islice(loader, 4):
            assert batch == [step] * 8
            step += 1
    assert kind == "items" or feed.taken == 32


@pytest.mark.anyio
@pytest.mark.parametrize("dropping", ["filter", "skip"])
async def test_only_the_missing_calls_make_up_for_dropped_items(dropping):
    feed, started = Feed(), []

    async def call(item):
        started.append(item)
        return item if dropping == "filter" else item + 0 // (item % 3)

    async def kept(item):
        return item % 3

    if dropping == "filter":
        stages = ad.map(call, concurrency=32) | ad.filter(kept)
    else:
        stages = ad.map(call, concurrency=32, on_error=ad.Skip())
    async with ad.Loader(feed.live() | stages | ad.batch(8), prefetch=0) as loader:
        batches = aiter(loader)
        for end in (12, 24, 36):
            assert (await anext(batches))[-1] == end - 1
            await idle()
            assert len(started) == feed.taken == end


class Policy:
    """Reads the step from a file, and notes each call in another."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, item):
        (self.folder / f"call-{item}").touch()
        return int((self.folder / "step").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_workers_start_no_call_early(workers, tmp_path):
    (tmp_path / "step").write_text("0")
    pipeline = ad.stream(count, live=True) | ad.map(Policy(tmp_path), concurrency=32) | ad.batch(8)
    with ad.Loader(pipeline, prefetch=0, workers=workers) as loader:
        for step, batch in enumerate(islice(loader, 4)):
            assert batch == [step] * 8
            (tmp_path / "step").write_text(str(step + 1))
    assert len(list(tmp_path.glob("call-*"))) == 32


@pytest.mark.parametrize("name", sorted(STAGES.keys() - {"unordered"}))
def test_prefetch_changes_no_batch(name):
    pipeline = ad.items(range(40)) | ad.map(same, concurrency=3) | STAGES[name][0] | ad.batch(3)
    wanted, state = first(pipeline, 99, lanes=2)[0], first(pipeline, 2, lanes=2)[1]
    assert first(pipeline, 99, state, prefetch=0)[0] == wanted[2:]


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("later", [[], [1], [1, 2, 3]])
def test_the_next_pass_gets_what_a_blocking_get_takes_after_a_close(rebuilt, later):
    class Watched(queue.Queue):
        def get(self):
            if self.empty():
                waiting.set()
            return super().get()

    def build():
        return ad.stream(lambda: iter(rollouts.get, None), live=True)

    waiting, rollouts = threading.Event(), Watched()
    rollouts.put(0)
    with ad.Loader(pipeline := build()) as loader:
        assert next(iter(loader)) == 0
        waiting.wait()
    threading.Timer(0.05, lambda: list(map(rollouts.put, [*later, None]))).start()
    assert list(ad.Loader(build() if rebuilt else pipeline, timeout=30)) == later


@pytest.mark.anyio
@pytest.mark.parametrize(
    "stage",
    [ad.filter(lambda n: True), ad.filter(lambda n: True) | ad.batch(4), ad.batch(4, timeout=60)],
    ids=repr,
)
async def test_a_peek_takes_nothing_beyond_its_outputs(stage):
    pipeline = Feed().live() | stage
    found = [each for _ in range(3) for each in await pipeline.apeek()]
    found = flat(found) if isinstance(found[0], list) else found
    assert found == list(range(len(found)))


def test_a_pass_that_take_ends_loses_nothing_behind_a_stage_that_cannot_tell_its_needs():
    pipeline = Feed().live() | ad.map(asame, concurrency=32) | ad.flat_map(lambda n: [n]) | ad.take(10)
    with ad.Loader(pipeline) as loader:
        assert [n for _ in range(3) for n in loader] == list(range(30))


@pytest.mark.anyio
@pytest.mark.parametrize("cancelled", [False, True])
async def test_closing_an_iterator_during_a_wait_keeps_a_partial_batch(cancelled):
    async def drain():
        while (item := await rollouts.get()) is not None:
            rollouts.task_done()
            yield item

    rollouts = asyncio.Queue()
    list(map(rollouts.put_nowait, range(6)))
    async with ad.Loader(ad.stream(drain, live=True) | ad.batch(4)) as loader:
        batches = aiter(loader)
        assert await anext(batches) == [0, 1, 2, 3]
        pending = asyncio.ensure_future(anext(batches, None))
        await rollouts.join()
        await asyncio.sleep(0)
        if cancelled:
            pending.cancel()
        await batches.aclose()
        await asyncio.wait([pending])
        list(map(rollouts.put_nowait, [6, 7, None]))
        assert [batch async for batch in loader] == [[4, 5, 6, 7]]

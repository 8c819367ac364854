"""One exchange covers many steps: what that costs at the store, how far ranks run ahead, and their states."""

import threading
import time

import numpy as np
import pytest
import torch.distributed as dist
from group_checks import caught
from group_jobs import PATIENCE, Member, PlainGroup, ThreadJob

import asyncdata as ad
from asyncdata.loader.distributed.exchange import Exchange
from asyncdata.runtime.sizing import weigh

slow = pytest.mark.slow
STEPS = {"global_batch": 3, "lanes": 3}


class CountingStore:
    def __init__(self, store, calls):
        self.store, self.calls, self.timeout = store, calls, store.timeout

    def clone(self):
        return CountingStore(self.store, self.calls)

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *arguments))
            return getattr(self.store, name)(*arguments)

        return call


def run(work, size=3):
    """What `work(member, calls)` returns on each rank, where `calls` are the rank's own."""
    store = dist.HashStore()

    def counted(member):
        group = PlainGroup(CountingStore(store, calls := []), member.rank, size)
        return work(Member(group, member.meet), calls)

    results = ThreadJob(dist.HashStore()).run(size, counted)
    assert store.num_keys() == 0
    return results


@pytest.fixture
def catch_up(monkeypatch):
    """Stands for a training step so long that the loader gets as far ahead as it may. Returns how far."""
    exchanges, start = {}, Exchange.__init__

    def noted(self, peers, *arguments):
        start(self, peers, *arguments)
        exchanges[peers.rank] = self

    def wait(member):
        exchange, deadline = exchanges[member.rank], time.monotonic() + PATIENCE
        while exchange._has_room() and (exchange._own is None or exchange._made > exchange._own):
            if exchange._peers._quit:  # The end is agreed, so nothing more is made.
                break
            assert time.monotonic() < deadline
            time.sleep(0.0002)
        return len(exchange._held)

    monkeypatch.setattr(Exchange, "__init__", noted)
    return wait


def uneven_numbers(steps):
    """On three lanes, the first has half as many as the second, and the third a few less."""
    return (
        ad.items(range(3 * steps))
        | ad.filter(lambda n: n < (3 * steps // 2, 3 * steps, 3 * steps - 20)[n % 3])
        | ad.batch(1)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"uneven": "repeat"},
        {"uneven": "stop", **STEPS},
        pytest.param({"uneven": "stop"}, marks=slow),
        pytest.param({"uneven": "repeat", **STEPS}, marks=slow),
        pytest.param({"uneven": "repeat", "origins": True}, marks=slow),
        pytest.param({"steps_per_epoch": 400}, marks=slow),
        pytest.param({"steps_per_epoch": 400, **STEPS}, marks=slow),
    ],
    ids=str,
)
def test_a_loader_that_is_ahead_seldom_calls_the_store(options, catch_up):
    pipeline = uneven_numbers(800 if options.get("uneven") == "stop" else 400)

    def work(member, calls):
        with member.loader(pipeline, **options) as loader:
            for steps, _ in enumerate(loader, 1):
                if steps == 1:
                    calls.clear()  # How often a handshake looks depends on when the others come.
                catch_up(member)
                member.meet()
            return len(calls), steps

    calls, steps = zip(*run(work), strict=True)
    assert steps == (400, 400, 400)
    assert sum(calls) <= 0.25 * sum(steps)


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=slow)])
@pytest.mark.parametrize("options", [{}, pytest.param(STEPS, marks=slow)], ids=str)
def test_each_rank_saves_every_step_alone_though_they_hold_different_amounts(options, count, monkeypatch):
    monkeypatch.setattr("asyncdata.loader.distributed.peers.Peers._copies_lines", False)
    pipeline = uneven_numbers(count)

    def work(member, calls):
        memory = ("1GiB", 3000, 20_000)[member.rank]
        with member.loader(pipeline, uneven="repeat", memory=memory, **options) as loader:
            return [
                ([] if loader.repeated else batch, loader.state_dict(), loader.state_dict(local=True))
                for batch in loader
            ]

    everything, seen = sorted(n for batch in pipeline for n in batch), []
    for step, moment in enumerate(zip(*run(work), strict=True)):
        batches, wholes, parts = zip(*moment, strict=True)
        seen += [n for batch in batches for n in batch]
        assert wholes[0] == wholes[1] == wholes[2] == ad.merge_states(parts)
        if step % 13 == 0:
            with ad.Loader(pipeline, **options) as loader:
                loader.load_state_dict(wholes[0])
                assert sorted(seen + [n for batch in loader for n in batch]) == everything
    assert sorted(seen) == everything


def test_held_batches_stay_within_a_quarter_of_memory(catch_up):
    pipeline = ad.items(range(120)) | ad.map(lambda n: np.empty(1 << 20, np.uint8))

    def work(member, calls):
        with member.loader(pipeline, memory="32MiB") as loader:
            return max(catch_up(member) for _ in loader)

    assert all(held <= 8 for held in run(work))


def test_a_waiting_loop_gets_each_batch_as_soon_as_all_ranks_have_it():
    def work(member, calls):
        used = threading.Semaphore(0)

        def source(ctx):
            for n in range(10):
                yield n
                assert member.rank or used.acquire(timeout=PATIENCE)

        with member.loader(ad.stream(source, split="self"), uneven="stop") as loader:
            return [used.release() or n for n in loader]

    assert run(work) == [list(range(10))] * 3


def test_on_demand_no_batch_or_filler_is_made_ahead():
    def work(member, calls):
        made = []
        pipeline = ad.items(range(10)) | ad.map(made.append)
        with member.loader(pipeline, uneven="repeat", prefetch=0) as loader:
            counts = [member.meet() * 0 + len(made) for _ in loader]
        return [*counts, len(made)]

    assert run(work) == [[1, 2, 3, 4, 4]] * 3


@pytest.mark.parametrize("kind", [ValueError, SystemExit])
def test_a_failure_far_ahead_stops_all_ranks_at_its_step(kind):
    def load(n):
        if n == 3 * 150 + 1:
            raise kind("no")
        return n

    def work(member, calls):
        with member.loader(ad.items(range(900)) | ad.map(load)) as loader:
            with pytest.raises((ad.Error, kind)):
                list(loader)
            return loader.step, loader.state_dict()

    first, second, third = run(work)
    assert first == second == third
    assert first[0] == 150


@slow
def test_only_rank_0_reads_the_others_skips(monkeypatch):
    monkeypatch.setattr("asyncdata.loader.distributed.peers.Peers._copies_lines", False)

    def work(member, calls):
        bad = {500, *[700] * member.rank}
        stage = ad.map(lambda n: n // (n not in bad), on_error=ad.Skip())
        with member.loader(ad.items(range(900)) | stage | ad.batch(2), lanes=1, uneven="stop") as loader:
            error = caught(list, loader)
            return error, any(name == "compare_set" and "/lines/" in rest[0] for name, *rest in calls)

    with pytest.warns(match="lanes"):
        errors, reads = zip(*run(work), strict=True)
    assert all("item 700 of its input has failed in some of them only" in error for error in errors)
    assert reads == (True, False, False)


def test_ranks_on_rank_0s_terms_do_not_send_theirs():
    def work(member, calls):
        with member.loader(ad.items(range(3)), uneven="allow") as loader:
            list(loader)
        return [rest[1] for name, *rest in calls if name == "append"]

    assert run(work)[1:] == [["[1,null],"], ["[2,null],"]]


def test_a_held_batch_is_weighed_by_all_of_its_samples():
    batch = {"audio": [b""] * 15 + [bytes(1 << 20)]}
    assert weigh(batch, depth=6, most=16) > 1 << 20 > weigh(batch)

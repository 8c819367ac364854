"""Ranks as threads over a real store, which is cheap enough for many cases."""

import threading
from datetime import timedelta
from itertools import cycle

import group_checks as checks
import pytest
import torch.distributed as dist
from group_checks import caught, fresh, numbers
from group_jobs import PATIENCE, ThreadJob, tcp_store

import asyncdata as ad
from asyncdata.loader import run

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata. With .* lanes")

FILES = [f"{name}.{extension}" for name in checks.SHARDS for extension in ("tar", "jsonl")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checks.write_files(path := tmp_path_factory.mktemp("shards"))
    return path


@pytest.fixture(scope="module")
def lasting_job():
    """A new connection to a store can take seconds."""
    return ThreadJob()


@pytest.fixture
def job(lasting_job):
    """It also checks that the ranks leave no key behind."""
    before = keys_of(lasting_job.store)
    yield lasting_job
    assert not keys_of(lasting_job.store) - before


def keys_of(store):
    """torch 2.6 can only count them, so numbers stand for their names."""
    return set(store.list_keys() if hasattr(store, "list_keys") else range(store.num_keys()))


@pytest.mark.parametrize(("name", "size"), list(zip(["items", "scarce", "filter", *FILES], cycle([5, 4, 2]))))
def test_endings(job, folder, name, size):
    checks.check_endings(job, size, *checks.source(name, folder))


@pytest.mark.parametrize(("size", "lanes", "prefetch"), [(3, 2, 0), (4, 6, 1), (5, 1, 9), (6, 12, 2)])
def test_endings_with_other_lanes(job, folder, size, lanes, prefetch):
    checks.check_endings(job, size, *checks.source("filter", folder), lanes=lanes, prefetch=prefetch)


@pytest.mark.slow
def test_endings_with_workers(job, folder):
    checks.check_endings(job, 2, *checks.source("filter", folder), workers=2)


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.quick_cases(1)
def test_resizes(job, folder, size):
    for then in (1, 5):
        checks.check_resizes(job, [4, size, then], [3, 2], numbers(101), list(range(101)))
    checks.check_resizes(job, [4, size, 2], [1, 1], *checks.source("two.jsonl", folder))
    checks.check_resize_among_repeats(job, size, folder)
    checks.check_resizes_with_steps_per_epoch(job, size)


@pytest.mark.parametrize(
    "options",
    [
        {"uneven": "repeat"},
        {"uneven": "repeat", "lanes": 2, "prefetch": 0},
        {"uneven": "repeat", "lanes": 6},
        {"uneven": "stop"},
        {"steps_per_epoch": 5},
    ],
    ids=str,
)
@pytest.mark.quick_cases(2)
def test_every_state(job, folder, options):
    checks.check_every_state(job, 3, checks.source("filter", folder)[0], **options)


@pytest.mark.parametrize(
    "check",
    [
        checks.check_late_states,
        checks.check_validation_within_training,
        checks.check_async,
        checks.check_foreign_state,
        checks.check_failure,
    ],
)
def test_three_ranks(job, check):
    check(job, 3)


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize("check", [checks.check_leaving, checks.check_late_rank])
def test_one_rank_is_missing(job, check, odd):
    check(job, 3, odd)


def test_refusals(job, folder):
    for make, text in checks.refusals(folder).values():
        checks.check_refused(job, 3, make, text)


def test_len(job):
    def work(member):
        with pytest.raises(TypeError, match="needs uneven="):
            len(member.loader(numbers(13)))
        with pytest.raises(TypeError, match="only reading it"):
            len(member.loader(numbers(12) | ad.filter(bool), uneven="repeat"))
        with member.loader(numbers(12)) as even:
            assert len(even) == len(member.train(even)) == 2
        return [len(member.loader(numbers(13), uneven=uneven)) for uneven in ("repeat", "stop", "allow")]

    assert sorted(job.run(3, work)) == [[3, 2, 2], [3, 2, 2], [3, 2, 3]]


def test_steps_per_epoch_goes_on_across_passes_and_closing(job):
    def work(member):
        with member.loader(numbers(17), steps_per_epoch=12) as loader:
            whole = member.train(loader)
        with member.loader(numbers(17), steps_per_epoch=4) as loader:
            steps = member.train(loader) + member.train(loader)
            loader.close()
            assert steps + member.train(loader) == whole
            return loader.state_dict()["asyncdata"]

    assert len(set(job.run(3, work))) == 1


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("fault", ["files", "function"])
def test_a_rank_that_cannot_start_tells_the_others(job, folder, odd, fault):
    def work(member):
        broken = member.rank == odd
        lock = threading.Lock() if broken else None
        pipeline = ad.read(f"{folder}/{'absent' if broken and fault == 'files' else 'two'}/*.tar")
        pipeline |= ad.map(lambda _: bool(lock))
        with member.loader(pipeline, uneven="repeat", workers=int(broken), timeout=PATIENCE / 6) as loader:
            with pytest.raises(Exception) as error:
                next(iter(loader))
            return error.value

    errors = job.run(2, work)
    assert f"Rank {odd} has failed with {type(errors[odd]).__name__}" in str(errors[1 - odd])


def test_a_rank_that_comes_after_rank_0_gave_up_names_it(folder, monkeypatch):
    monkeypatch.setattr(run, "_START_FAILURE_SECONDS", 0.2)

    def work(member):
        pipeline = ad.read(f"{folder}/{'two' if member.rank else 'absent'}/*.tar")
        with member.loader(pipeline, uneven="repeat", timeout=0.5 if member.rank else None) as loader:
            batches = iter(loader)
            if not member.rank:
                with pytest.raises(ad.Error, match="No file matches"):
                    next(batches)
            member.meet()
            errors = (caught(next, batches) for _ in range(20 * member.rank))
            named = any("for rank 0." in error for error in errors)
            member.meet()
            return named

    assert ThreadJob(dist.HashStore()).run(2, work)[1]


@pytest.mark.parametrize("absent", [0, 1])
def test_the_groups_timeout_ends_the_wait_for_an_absent_rank(absent):
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=0.2))

    def work(member):
        if member.rank != absent:
            with member.loader(numbers(8)) as loader, pytest.raises(TimeoutError, match=f"for rank {absent}"):
                next(iter(loader))

    ThreadJob(store).run(2, work)


def test_a_rank_that_stalls_is_named(job):
    def work(member):
        with member.loader(numbers(99, 1), timeout=None if member.rank else 0.2, prefetch=0) as loader:
            batches = iter(loader)
            while caught(next, batches):
                pass
            error = None if member.rank else caught(next, batches)
            while error and "for rank 1, 2." not in error:
                assert error.startswith("Timeout: No batch came")
                error = caught(next, batches)
            member.meet()
            return error

    assert job.run(3, work)[0].startswith("Timeout: Rank 0 has waited")


@pytest.mark.parametrize("moment", ["greeting", "step"])
@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="torch 2.6 cannot copy a store")
def test_the_keys_of_a_killed_attempt_are_ignored(moment):
    """A copy of the store in the middle of a run is what killing the ranks would leave."""
    first, second = ThreadJob(dist.HashStore()), ThreadJob(dist.HashStore())

    def earlier(member):
        with member.loader(numbers(99), seed=7, uneven="stop", prefetch=0, timeout=0.2) as loader:
            batches = iter(loader)
            while moment == "step" and loader.step < 3:
                caught(next, batches)
            while moment == "greeting" and not member.rank and "for rank" not in caught(next, batches):
                pass
            member.meet()
            if not member.rank:
                for key in first.store.list_keys():
                    second.store.set(key, first.store.get(key))
            member.meet()

    first.run(3, earlier)
    assert any("lines" in key for key in second.store.list_keys())
    checks.check_late_rank(second, 3, 0)


def test_keys_do_not_pile_up(job):
    def work(member):
        counts = []
        with member.loader(ad.items(range(300)) | ad.filter(lambda n: n > 50), uneven="repeat") as loader:
            for most in (None, 1, 5, 1, 20, None):
                for step, _ in enumerate(loader, 1):
                    member.meet()
                    counts.append(job.store.num_keys())
                    if step == most:
                        break
        return max(counts)

    before = job.store.num_keys()
    assert max(job.run(3, work)) < before + 30


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="torch 2.6 has only one connection")
def test_later_passes_make_no_new_connections():
    class Counting(dist.PrefixStore):
        def clone(self):
            clones.append(super().clone())
            return clones[-1]

    class Group:
        def __init__(self, real):
            self.rank, self.size = real.rank, real.size
            self.get_group_store = lambda: Counting("counted", real.get_group_store())

    def work(member):
        with ad.Loader(numbers(8), group=Group(member.group)) as loader:
            return [step for _ in range(5) for step in member.train(loader)]

    clones = []
    assert len(fresh(ThreadJob(dist.HashStore()).run(2, work))) == 40
    assert len(clones) == 4


def test_a_rank_that_lags_still_gets_the_whole_state(job):
    def work(member):
        with member.loader(numbers(199), uneven="repeat", prefetch=20 * member.rank) as loader:
            return [loader.state_dict() for _ in loader]

    first, second = job.run(2, work)
    assert first == second
    assert len(first) == 50


@pytest.mark.parametrize("kind", ["without libuv", "file", "hash"])
def test_other_stores(kind, tmp_path):
    job = ThreadJob(
        {
            "without libuv": lambda: tcp_store(use_libuv=False),
            "file": lambda: dist.FileStore(str(tmp_path / "store")),
            "hash": dist.HashStore,
        }[kind]()
    )
    ranks, _ = checks.leg(job, 3, numbers(13), None, None, uneven="repeat", timeout=PATIENCE / 6)
    assert fresh(ranks) == list(range(13))
    checks.check_leaving(job, 3, 1)

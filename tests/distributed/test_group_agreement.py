"""Ranks of a group notice when they differ, and go on together after an error."""

import contextlib
import json
import sys
import threading

import pytest
import torch.distributed as dist
from group_jobs import ThreadJob

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")

NUMBERS = ad.items(range(200))


@pytest.fixture(params=["tcp", "file", "hash"])
def job(request, tmp_path):
    stores = {
        "tcp": lambda: None,
        "file": lambda: dist.FileStore(str(tmp_path / "s")),
        "hash": dist.HashStore,
    }
    return ThreadJob(stores[request.param]())


def errors_of(make, **options):
    def work(member):
        with member.loader(make(member.rank), **options) as loader, pytest.raises(ad.Error) as error:
            list(loader)
        return str(error.value)

    return ThreadJob(dist.HashStore()).run(2, work)


def test_items_in_another_order_on_one_rank_are_refused():
    names = [str(n) for n in range(1000)]
    errors = errors_of(lambda rank: ad.items(sorted(names) if rank else names))
    assert all("disagree on the data" in error for error in errors)


def test_files_with_other_contents_on_one_rank_are_refused(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "a.txt").write_text(f"{rank}\n" * 8)
    errors = errors_of(lambda rank: ad.read(tmp_path / str(rank)), uneven="stop")
    assert all("disagree on the data" in error for error in errors)


def skipping(bad):
    return NUMBERS | ad.map(lambda n: n // (n != bad), on_error=ad.Skip())


@pytest.mark.parametrize(("stage", "lanes"), [(ad.take(100), 2), (ad.batch(2), 1)], ids=["take", "one lane"])
@pytest.mark.parametrize("odd", [0, 1])
def test_ranks_that_skip_differently_raise(stage, lanes, odd):
    errors = errors_of(lambda rank: skipping(2 if rank == odd else None) | stage, uneven="stop", lanes=lanes)
    assert all("item 2 of its input has failed in some of them only" in error for error in errors)


def test_ranks_that_skip_alike_go_on():
    def work(member):
        with member.loader(skipping(2) | ad.take(6), uneven="stop") as loader:
            return list(loader)

    assert ThreadJob(dist.HashStore()).run(2, work) == [[0, 3, 5], [1, 4, 6]]


def test_after_one_ranks_error_all_go_on_with_the_same_step():
    def work(member):
        failures, seen = [ConnectionError()], []

        def load(n):
            if n == 51 and failures:
                raise failures.pop()
            return n

        with member.loader(NUMBERS | ad.map(load)) as loader:
            with pytest.raises((ConnectionError, ad.Error)):
                seen.extend(loader)
            return [*seen, *loader]

    assert ThreadJob(dist.HashStore()).run(2, work) == [list(range(rank, 200, 2)) for rank in range(2)]


def test_set_epoch_passes_over_the_same_steps_on_every_rank():
    def work(member):
        with member.loader(NUMBERS, steps_per_epoch=2) as loader:
            first = list(loader)
            loader.set_epoch(5)
            return first + list(loader)

    assert ThreadJob(dist.HashStore()).run(2, work) == [[0, 2, 20, 22], [1, 3, 21, 23]]


def test_a_save_that_the_end_of_the_epoch_overtakes_is_whole(job, monkeypatch):
    """The saver is held just before it asks the store, until all ranks have left and deleted their keys."""
    monkeypatch.setattr("asyncdata.loader.distributed.peers.Peers._copies_lines", False)

    def work(member):
        asking, ended, states = threading.Event(), threading.Event(), []

        def hold(frame, event, function):
            if event == "call" and frame.f_code.co_name == "_lines_within":
                asking.set()
                ended.wait()

        def save():
            sys.setprofile(hold)
            states.append(json.loads(loader.state_dict()["asyncdata"]))

        with member.loader(ad.items(range(20))) as loader:
            for _ in loader:
                if loader.step == 10:
                    (saver := threading.Thread(target=save, daemon=True)).start()
                    assert asking.wait(30)
            member.meet()
            ended.set()
            saver.join(30)
        return [(state["epoch"], state["step"], state["at"]) for state in states]

    assert job.run(2, work) == [[(1, 10, None)]] * 2


def test_under_allow_a_rank_goes_on_alone_after_an_error():
    def work(member):
        failures, seen = [ConnectionError()], []

        def load(n):
            if n == 50 and failures:
                raise failures.pop()
            return n

        with member.loader(NUMBERS | ad.map(load), uneven="allow", timeout=20) as loader:
            while loader.epoch < 2:
                with contextlib.suppress(ConnectionError):
                    seen.extend(loader)
        return seen

    assert ThreadJob(dist.HashStore()).run(2, work) == [2 * list(range(rank, 200, 2)) for rank in range(2)]


def test_ranks_that_find_a_dealt_stream_different_raise():
    errors = errors_of(lambda rank: ad.stream(lambda: range(rank, 99), split="deal"), uneven="stop")
    assert all("gives them different items" in error for error in errors)

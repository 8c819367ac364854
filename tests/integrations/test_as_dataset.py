"""torch's DataLoader and torchdata's StatefulDataLoader."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore")

PIPELINE = ad.items(range(9), shuffle=True) | ad.shuffle(2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        pytest.param(
            {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["alone", "forked", "spawned"],
)
def test_each_pass_is_the_next_epoch_with_each_sample_once(options):
    dataset = ad.as_dataset(PIPELINE, column_names=["n"], seed=3)
    batches = DataLoader(dataset, batch_size=None, **options)
    loader = ad.Loader(PIPELINE, seed=3, lanes=options.get("num_workers", 1))
    epochs = [list(loader), list(loader)]
    assert [list(batches), list(batches)] == epochs
    dataset.set_epoch(0)
    assert list(batches) == epochs[0]
    assert dataset.column_names == ["n"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [3, 9, None])
def test_a_stateful_dataloader_resumes_exactly(workers, stop):
    def make():
        return StatefulDataLoader(ad.as_dataset(PIPELINE), batch_size=None, num_workers=workers)

    unbroken = make()
    wanted = [n for _ in range(4) for n in unbroken]
    first, second = make(), make()
    seen = list(first) + list(islice(first, stop))
    second.load_state_dict(first.state_dict())
    while len(seen) < len(wanted):
        seen += list(second)
    assert seen == wanted


def test_workers_share_out_each_ranks_share(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        seen += DataLoader(ad.as_dataset(PIPELINE, uneven="allow"), batch_size=None, num_workers=2)
    assert sorted(seen) == list(range(9))
    with pytest.raises(ad.Error, match="cannot keep ranks in step"):
        list(DataLoader(ad.as_dataset(PIPELINE), num_workers=1))


def test_steps_per_epoch_is_refused_where_it_would_start_again():
    batches = DataLoader(ad.as_dataset(PIPELINE, steps_per_epoch=2), num_workers=1)
    assert len(list(batches)) == 2
    with pytest.raises(ad.Error, match="persistent_workers"):
        list(batches)


def test_a_plain_dataloaders_workers_neither_take_nor_give_a_state():
    dataset = ad.as_dataset(PIPELINE)
    state = dataset.state_dict()
    list(DataLoader(dataset, num_workers=1))
    with pytest.raises(ad.Error, match="through a StatefulDataLoader"):
        dataset.state_dict()
    dataset.load_state_dict(state)
    with pytest.raises(ad.Error, match="through a StatefulDataLoader"):
        list(DataLoader(dataset, num_workers=1))


def test_the_pass_after_an_error_goes_on():
    failures, seen = [ConnectionError()], []

    def load(n):
        if n == 5 and failures:
            raise failures.pop()
        return n

    batches = DataLoader(ad.as_dataset(ad.items(range(9)) | ad.map(load)), batch_size=None)
    with pytest.raises(ConnectionError):
        seen.extend(batches)
    assert [*seen, *batches] == list(batches) == list(range(9))


def test_after_a_load_a_later_epoch_is_honoured_and_a_look_loses_nothing():
    saved = ad.as_dataset(pipeline := ad.items(range(9)))
    batches = iter(saved)
    states = [saved.state_dict() for _ in batches]
    later, looked = ad.as_dataset(pipeline), ad.as_dataset(pipeline)
    later.load_state_dict(states[-1])
    later.set_epoch(1)
    assert list(later) == list(range(9))
    looked.load_state_dict(states[4])
    next(iter(looked))
    with pytest.raises(ad.StateError, match="load the state again"):
        list(looked)

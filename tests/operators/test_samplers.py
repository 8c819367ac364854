"""`items` with a sampler or weights."""

import json
import random
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from resuming import check_every_save_point, on_ranks, walk
from torch.utils import data as td

import asyncdata as ad

DATA = list(range(24))


class Custom:
    def __init__(self):
        self.indexes, self.epochs = list(DATA), []

    def __len__(self):
        return len(self.indexes)


class ByEpoch(Custom):
    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return iter(random.Random(self.epochs[-1]).sample(self.indexes, len(self)))


class OwnGenerator(Custom):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def __iter__(self):
        self.rng.shuffle(self.indexes)
        return iter(self.indexes)


class Global(Custom):
    def __iter__(self):
        print("shuffling")
        random.shuffle(self.indexes)
        np.random.shuffle(self.indexes)
        return (self.indexes[n] for n in torch.randperm(len(self)))


class Counting(Custom):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(self.indexes, len(self)))


ORDERS = {
    "random": lambda: {"sampler": td.RandomSampler(DATA)},
    "seeded": lambda: {"sampler": td.RandomSampler(DATA, generator=torch.Generator())},
    "subset": lambda: {"sampler": td.SubsetRandomSampler(DATA[::2])},
    "weighted": lambda: {"sampler": td.WeightedRandomSampler([1.0] * 24, 30)},
    "one replica": lambda: {"sampler": td.DistributedSampler(DATA, num_replicas=1, rank=0)},
    "by epoch": lambda: {"sampler": ByEpoch()},
    "own generator": lambda: {"sampler": OwnGenerator()},
    "weights": lambda: {"weights": np.arange(24)},
}


def global_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.filterwarnings("ignore:asyncdata. With 2 lanes")
@pytest.mark.parametrize("name", ORDERS)
def test_an_order_resumes_and_differs_by_epoch_round_and_seed(name):
    def make():
        return ad.items(DATA, **ORDERS[name]())

    before = global_states()
    first = check_every_save_point(make())
    with ad.Loader(make()) as loader:
        assert len(loader) == len(first) == len(ORDERS[name]().get("sampler", DATA))
        assert list(loader) == first != list(loader)
    rounds = list(make() | ad.repeat(2))
    assert rounds[: len(first)] != rounds[len(first) :]
    assert (list(ad.Loader(make(), seed=1)) == first) == (name in ("one replica", "by epoch"))
    begun, state = on_ranks(make(), 2, most=3)
    rest, _ = on_ranks(make(), 3, state)
    assert Counter(chain(*begun, *rest)) == Counter(first)
    assert global_states() == before


@pytest.mark.slow
def test_workers_share_one_order():
    pipeline = ad.items(range(1000), sampler=td.RandomSampler(range(1000)))
    with ad.Loader(pipeline, workers=2, lanes=2) as loader:
        got = list(loader)
    assert got == list(pipeline) and sorted(got) == list(range(1000))


@pytest.mark.slow
def test_a_sampler_of_the_global_generators_leaves_them_alone():
    before, sampler = global_states(), Global()
    with ad.Loader(ad.items(DATA, sampler=sampler), lanes=2) as loader:
        batches = iter(loader)
        first = [next(batches) for _ in range(5)]
        state, rest = loader.state_dict(), list(batches)
        assert global_states() == before
        random.random(), np.random.random(), torch.rand(1)
        loader.load_state_dict(state)
        assert list(loader) == rest
    assert sorted(first + rest) == DATA == sampler.indexes != first + rest


def test_set_epoch_is_called_once_an_epoch():
    sampler = ByEpoch()
    with ad.Loader(ad.items(DATA, sampler=sampler)) as loader:
        list(loader), list(loader)
    assert sampler.epochs == [0, 1]


def test_weights_give_their_shares():
    counts = Counter(n % 3 for n in ad.items(range(9000), weights=[0, 1, 3] * 3000))
    assert counts[0] == 0 and counts[1] == pytest.approx(2250, abs=150)


@pytest.mark.parametrize("indexes", [[3, 1, 3], np.array([3, 1, 3]), torch.tensor([3, 1, 3])])
def test_listed_indexes_are_a_fixed_order(indexes):
    assert list(ad.items("abcd", sampler=indexes) | ad.cache()) == ["d", "b", "d"]


class Many:
    def __init__(self):
        self.rows, self.groups = [[n] for n in range(500)], []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        raise AssertionError

    def __getitems__(self, indexes):
        self.groups.append(len(indexes))
        return [self.rows[index] for index in indexes]


def test_getitems_is_used_and_its_rows_are_copied():
    data = Many()
    rows = list(ad.items(td.Subset(data, range(500)), sampler=td.RandomSampler(data)))
    assert sorted(rows) == data.rows and max(data.groups) > 1
    assert not set(map(id, rows)) & set(map(id, data.rows))


def test_getitems_does_not_pass_over_a_subclass():
    class Negated(Many):
        def __getitem__(self, index):
            return -index

    assert list(ad.items(Negated(), sampler=[1, 2])) == [-1, -2]


@pytest.mark.parametrize("data", [Many(), Many().rows, td.Subset(Many().rows, range(500))])
def test_a_batch_sampler_gives_lists(data):
    sampler = td.BatchSampler(td.RandomSampler(range(10)), 4, drop_last=False)
    batches = check_every_save_point(ad.items(data, sampler=sampler))
    assert list(map(len, batches)) == [4, 4, 2]
    assert sorted(chain(*batches)) == [[n] for n in range(10)]


class Short(ByEpoch):
    def __iter__(self):
        return iter([0])


class Streaming(td.IterableDataset):
    __iter__ = DATA.__iter__
    __len__ = DATA.__len__
    __getitem__ = DATA.__getitem__


SPLIT = td.DistributedSampler(DATA, num_replicas=2, rank=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ad.stream(td.RandomSampler(DATA), split="deal"), r"items\(data, sampler="),
        (lambda: ad.stream(lambda: td.RandomSampler(DATA)), r"items\(data, sampler="),
        (lambda: ad.stream(lambda: iter(td.RandomSampler(DATA))), r"items\(data, sampler="),
        (lambda: ad.stream(td.DataLoader(DATA, shuffle=True), split="deal"), "same items everywhere"),
        (lambda: ad.items(DATA, sampler=SPLIT), "num_replicas=2"),
        (lambda: ad.items(DATA, sampler=td.BatchSampler(SPLIT, 2, False)), "num_replicas=2"),
        (lambda: ad.items(Streaming()), "split itself"),
        (lambda: ad.items(td.Subset(Streaming(), [0])), "split itself"),
        (lambda: ad.items(DATA, sampler=Counting()), "another order each time"),
        (lambda: ad.items(DATA, sampler=Short()), "is 24, but it gave 1"),
        (lambda: ad.items(DATA, sampler=iter(DATA)), "must have a len"),
        (lambda: ad.items(DATA, sampler=[0, -1]), "index -1"),
        (lambda: ad.items(DATA, sampler=[0.5]), "whole numbers"),
        (lambda: ad.items(DATA, sampler=np.arange(24) > 3), "mask"),
        (lambda: ad.items(DATA, sampler=DATA, shuffle=True), "only one of"),
        (lambda: ad.items(DATA, weights=[1]), "each of its 24"),
        (lambda: ad.items(DATA, weights=[-1] * 24), "not negative"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError, IndexError, ad.Error), match=message):
        pipeline = make()
        list(ad.Loader(pipeline, lanes=2 if "deal" in repr(pipeline) else 1))


def test_other_weights_are_another_pipeline():
    state = ad.Loader(ad.items(DATA, weights=[1] * 24)).state_dict()
    with pytest.raises(ad.StateError, match="weights"):
        ad.Loader(ad.items(DATA, weights=range(24))).load_state_dict(state)


@pytest.mark.parametrize("name", ["sampler", "stream", "rows"])
def test_states_of_version_1_load(name):
    data = [n * n for n in range(20)]
    pipeline = {
        "sampler": ad.stream(list(td.SequentialSampler(data)), split="deal") | ad.map(data.__getitem__),
        "stream": ad.stream(lambda: iter(data)),
        "rows": ad.items([{"n": n} for n in data]),
    }[name]
    states = json.loads((Path(__file__).parents[1] / "loader/saved_states/sources-1/states.json").read_text())
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(states[name])
        assert list(loader) == list(pipeline)[7:]


class Budgeted:
    """Batches whose number changes with the epoch."""

    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.batches = [list(range(start, 60, 3 + epoch)) for start in range(3 + epoch)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def test_a_samplers_length_may_change_with_the_epoch():
    with ad.Loader(ad.items(range(60), sampler=Budgeted())) as loader:
        for epoch in range(3):
            assert len(loader) == 3 + epoch
            batches, states = walk(loader)
            assert sorted(n for batch in batches for n in batch) == list(range(60))
    with ad.Loader(ad.items(range(60), sampler=Budgeted())) as loader:
        loader.load_state_dict(states[2])
        assert list(loader) == batches[2:]


def test_a_state_knows_the_sampler_as_it_stands():
    order = list(range(20))
    with ad.Loader(ad.items(range(20), sampler=order)) as loader:
        list(loader)
        order.reverse()
        state = walk(loader, 5)[1][-1]
    ad.Loader(ad.items(range(20), sampler=list(order))).load_state_dict(state)
    with pytest.raises(ad.StateError, match="other data"):
        ad.Loader(ad.items(range(20), sampler=sorted(order))).load_state_dict(state)

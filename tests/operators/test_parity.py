"""What users of DataPipes, DataLoader2, SwiftSyft and Oumi expect, where no operator's own tests show it."""

import os
import random
from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
import torch
from resuming import check_every_save_point, on_ranks

import asyncdata as ad

NUMBERS = ad.items(range(6))
DOCUMENTS = ad.items([[n] for n in range(1, 41)])


def ids(block):
    return block["input_ids"].tolist()


def test_columns_of_a_tuple_are_mapped_by_number_or_dropped_by_a_map():
    rows = ad.items([("a", 1, 2)])
    assert list(rows | ad.map(str.upper, field=0) | ad.map(lambda row: row[:2])) == [("A", 1)]


def test_branches_of_one_pipeline_are_independent():
    even, odd = (NUMBERS | ad.filter(lambda n, rest=rest: n % 2 == rest) for rest in (0, 1))
    assert check_every_save_point(ad.zip(even, odd, aligned=False)) == [(0, 1), (2, 3), (4, 5)]
    assert check_every_save_point(ad.zip(NUMBERS, NUMBERS)) == [(n, n) for n in range(6)]


def test_rows_become_columns():
    [columns] = ad.items([{"n": 1, "s": "a"}, {"n": 2, "s": "b"}]) | ad.batch(2) | ad.collate()
    assert (columns["n"].tolist(), columns["s"]) == ([1, 2], ["a", "b"])


def test_a_stage_sees_the_seed_epoch_and_lane_of_each_pass():
    @ad.stage
    async def where(items):
        async for _ in items:
            yield items.context.seed, items.context.epoch, items.context.lane, items.context.lanes
            items.save()

    with ad.Loader(NUMBERS | where(), seed=7, lanes=2) as loader:
        assert [set(loader), set(loader)] == [{(7, epoch, 0, 2), (7, epoch, 1, 2)} for epoch in (0, 1)]


def test_a_saved_seed_of_zero_replaces_the_loaders():
    pipeline = NUMBERS | ad.random_map(lambda n, rng: rng.random())
    with ad.Loader(pipeline, seed=0) as saved, ad.Loader(pipeline, seed=1) as resumed:
        resumed.load_state_dict(saved.state_dict())
        assert [list(resumed), list(resumed)] == [list(saved), list(saved)]


def test_a_source_that_cannot_be_copied_feeds_other_processes():
    source = ad.stream(n for n in range(6))
    results = list(source | ad.map(lambda n: (n, os.getpid()), executor="process", concurrency=2))
    assert [n for n, _ in results] == list(range(6))
    assert os.getpid() not in {pid for _, pid in results}


def test_eager_tensors_are_shuffled_with_their_labels():
    data = torch.utils.data.TensorDataset(torch.arange(20), -torch.arange(20))
    [(inputs, labels)] = ad.items(data, shuffle=True) | ad.batch(20) | ad.collate()
    assert inputs.tolist() != sorted(inputs.tolist()) == list(range(20))
    assert torch.equal(labels, -inputs)


class Formatter:
    def __call__(self, row):
        return row["q"] + row["a"]


@pytest.mark.parametrize("formatter", [Formatter(), partial(Formatter.__call__, None)])
def test_a_formatter_may_be_any_callable(formatter):
    texts = ad.items([{"q": "a", "a": "b", "input_ids": [0]}]) | ad.map(formatter)
    assert list(texts | ad.tokenize(str.encode) | ad.pack(2) | ad.map(ids)) == [[97, 98]]


def test_a_failure_before_pack_reaches_the_consumer_through_its_buffers():
    pipeline = NUMBERS | ad.map(lambda n: [1 // (3 - n)]) | ad.pack(1) | ad.shuffle(4) | ad.prefetch(4)
    with ad.Loader(pipeline) as loader, pytest.raises(ZeroDivisionError):
        list(loader)


def test_thousands_of_blocks_shuffle_whole_and_without_global_randomness():
    pipeline = ad.items([np.arange(6000)]) | ad.pack(2) | ad.shuffle(1024) | ad.prefetch(8) | ad.map(ids)
    before = random.getstate()
    blocks = list(pipeline)
    assert random.getstate() == before
    assert list(pipeline) == blocks != sorted(blocks) == [[n, n + 1] for n in range(0, 6000, 2)]


def test_leaving_early_leaves_no_stale_blocks_for_the_next_pass():
    with ad.Loader(DOCUMENTS | ad.pack(2) | ad.prefetch(8) | ad.map(ids)) as loader:
        assert list(islice(loader, 3)) == [[1, 2], [3, 4], [5, 6]]
        loader.set_epoch(1)
        assert list(loader) == [[n, n + 1] for n in range(1, 41, 2)]


def test_ranks_pack_different_documents_and_each_pads_once():
    ranks, _ = on_ranks(DOCUMENTS | ad.pack(3) | ad.map(lambda block: block["labels"].tolist()), 2)
    labels = [list(chain(*blocks)) for blocks in ranks]
    assert [each.index(-100) for each in labels] == [20, 20]
    assert sorted(chain(*labels)) == [-100, -100, *range(1, 41)]


def test_an_empty_endless_dataset_raises_before_pack():
    with pytest.raises(ad.Error, match="nothing to repeat"):
        (ad.items([]) | ad.repeat() | ad.pack(4, eos=0)).peek()

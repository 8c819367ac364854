"""A mixture's first steps, masks, and the shape of a batch."""

from collections import OrderedDict
from itertools import islice

import numpy as np
import pytest
import torch
from resuming import check_every_save_point

import asyncdata as ad

LANES = 64


def pages_and_books(weights):
    sources = [ad.items([np.full(size, is_book)] * 100 * LANES) for is_book, size in enumerate([100, 10_000])]
    return ad.mix(sources, weights, until="forever", size=len) | ad.pack(1000)


def book_shares(loader, steps):
    blocks = islice(loader, steps * LANES)
    return np.array([block["input_ids"].numpy().mean() for block in blocks]).reshape(steps, LANES).mean(1)


@pytest.mark.parametrize(("weights", "share"), [([90, 10], 0.1), (None, 0.5)])
@pytest.mark.slow
def test_long_documents_have_their_share_from_the_first_step(weights, share):
    with ad.Loader(pages_and_books(weights), lanes=LANES) as loader:
        found = book_shares(loader, 30)
    assert all(share / 2 < each < share * 2 for each in [found[0], *found.reshape(-1, 10).mean(1)])


@pytest.mark.slow
def test_long_documents_have_their_share_after_a_change_of_weights():
    with ad.Loader(pages_and_books([99, 1]), lanes=LANES) as loader:
        book_shares(loader, 3)
        state = loader.state_dict()
    with ad.Loader(pages_and_books([90, 10])) as loader:
        loader.load_state_dict(state, strict=False)
        found = book_shares(loader, 20)
    assert all(0.05 < each < 0.2 for each in (found[:10].mean(), found[10:].mean()))


def packed(rows, *args, **options):
    blocks = ad.items(rows) | ad.pack(*args, **options)
    return blocks | ad.map(lambda block: [block["input_ids"].tolist(), block["labels"].tolist()])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda mask: [bool(each) for each in mask]])
@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask", "loss_mask", "label_mask"])
def test_a_loss_mask_is_honoured(name, form):
    row = {"input_ids": [1, 2, 3, 4], name: form([0, 0, 1, 1])}
    assert list(packed([row], 4)) == [[[1, 2, 3, 4], [-100, -100, 3, 4]]]
    batch = ad.pad_collate([row, {"input_ids": [5], name: None}])
    assert batch["labels"].tolist() == [[-100, -100, 3, 4], [5, -100, -100, -100]]
    assert batch[name].tolist() == [[0, 0, 1, 1], [1, 0, 0, 0]]


def test_pack_carries_labels_and_leaves_out_padding_across_blocks_and_resumes():
    rows = [
        {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, 2, -100, -100, 5]},
        {"input_ids": [0, 6, 7, 0], "attention_mask": [0, 1, 1, 0], "loss_mask": [1, 1, 0, 1]},
        {"input_ids": [8], "labels": ["a topic", "another"]},
    ]
    assert check_every_save_point(packed(rows, 3, eos=9)) == [
        [[1, 2, 3], [-100, 2, -100]],
        [[4, 5, 9], [-100, 5, 9]],
        [[6, 7, 9], [6, -100, -100]],
        [[8, 9, 9], [8, 9, -100]],
    ]


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        ({}, [1, 2, -100, -100]),
        ({"labels": [-100, 2, 0, 0]}, [-100, 2, -100, -100]),
        ({"labels": [5, 6, 7, 8]}, [5, 6, 7, 8]),
    ],
)
def test_pad_collate_does_not_learn_a_rows_own_padding(labels, wanted):
    batch = ad.pad_collate([{"input_ids": [1, 2, 0, 0], "attention_mask": [1, 1, 0, 0], **labels}])
    assert batch["labels"].tolist() == [wanted]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize("use", [ad.pad_collate, lambda rows: list(packed(rows, 2))])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"mask": [True, False]}, "'mask' may mark"),
        ({"loss_mask": [1]}, "each of the 2 tokens"),
        ({"loss_mask": [1, 0.5]}, "must be 0 or 1"),
    ],
)
def test_an_unclear_mask_is_refused(use, mask, message):
    with pytest.raises(ValueError, match=message):
        use([{"input_ids": [1, 2], **mask}])


def collated(*samples):
    [batch] = ad.items(samples) | ad.batch(len(samples)) | ad.collate()
    return batch


@pytest.fixture(params=["flat", "nested"])
def field(request):
    """Collates values as a field of dicts."""
    if request.param == "flat":
        return lambda *values: collated(*({"x": value} for value in values))["x"]
    return lambda *values: collated(*((0, {"a": {"x": value}}) for value in values))[1]["a"]["x"]


def test_a_field_that_only_some_samples_have_raises(field):
    for rows in ({"x": 1}, {"x": 2, "y": 7}), ({"x": 2, "y": 7}, {"x": 1}):
        with pytest.raises(KeyError, match=r"Only some samples .* 'y'"):
            field(*rows)


@pytest.mark.parametrize(
    "values",
    [
        [None, "a"],
        [1, None],
        [{"a": 1}, None],
        [[1, None], [2, 3]],
        [["a", "b"], ["c", "d"]],
        [["a"], []],
        [[], []],
        [[{"role": "user"}], [{"role": "bot"}]],
    ],
)
def test_nulls_and_lists_of_text_stay_as_they_are(field, values):
    assert field(*values) == values


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([[1, 2, 3], [4, 5, 6]], torch.int64),
        ([[1, 2], [0.5, 1]], torch.float64),
        ([[True], [False]], torch.bool),
        ([[[1, 2]], [[3, 4]]], torch.int64),
    ],
)
def test_a_list_of_numbers_is_one_value(field, values, dtype):
    found = field(*values)
    assert (found.tolist(), found.dtype) == (values, dtype)


def test_lists_of_numbers_must_be_equally_long(field):
    with pytest.raises(RuntimeError, match="'x' must be of equal size"):
        field([1], [2, 3])


def test_samples_that_are_lists_and_lists_of_arrays_collate_as_in_torch(field):
    assert [each.tolist() for each in collated([1, 2], [3, 4])] == [[1, 3], [2, 4]]
    views = field([np.zeros(1), np.ones(2)], [np.zeros(1), np.ones(2)])
    assert [each.shape for each in views] == [(2, 1), (2, 2)]
    assert type(collated(OrderedDict(a=1))) is OrderedDict


@pytest.mark.parametrize("field", [{"label_ids": [-100, 2]}, {"loss_weights": [0.0, 1.0]}], ids=str)
def test_other_ways_to_leave_tokens_out_are_refused(field):
    with pytest.raises(ValueError, match="loss_mask"):
        list(ad.items([{"input_ids": [1, 2], **field}]) | ad.pack(2))


def test_tokenize_does_not_drop_a_mask():
    with pytest.raises(ValueError, match="into='input_ids'"):
        list(ad.items([{"text": "ab", "assistant_masks": [0, 1]}]) | ad.tokenize(str.encode))

"""`pad_collate` on fields other than `input_ids`."""

import numpy as np
import pytest
import torch

import asyncdata as ad


def test_pairs_get_their_own_fillers_and_masks():
    rows = [
        {
            "chosen_input_ids": [1, 2],
            "chosen_labels": [-100, 2],
            "rejected": [],
            "rejected_mask": [],
            "id": "a",
        },
        {"chosen_input_ids": [3], "chosen_labels": [3], "rejected": [4], "rejected_mask": [True], "id": "b"},
    ]
    batch = ad.pad_collate(rows, pad=9)
    assert batch.pop("id") == ["a", "b"]
    assert {name: (value.tolist(), value.dtype) for name, value in batch.items()} == {
        "chosen_input_ids": ([[1, 2], [3, 9]], torch.int64),
        "chosen_attention_mask": ([[1, 1], [1, 0]], torch.int64),
        "chosen_labels": ([[-100, 2], [3, -100]], torch.int64),
        "rejected": ([[9], [4]], torch.int64),
        "rejected_mask": ([[False], [True]], torch.bool),
    }


def test_nested_rows_are_padded_as_rows():
    batch = ad.pad_collate([{"chosen": {"input_ids": [1, 2]}}, {"chosen": {"input_ids": [3]}}])
    assert batch["chosen"]["labels"].tolist() == [[1, 2], [3, -100]]


def test_another_fields_mask_changes_no_label():
    row = {"input_ids": [1, 2], "rejected_input_ids": [3, 0], "rejected_attention_mask": [1, 0]}
    assert ad.pad_collate([row])["labels"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("ones", "dtype"),
    [
        (lambda *shape: np.ones(shape, np.float32), torch.float32),
        (lambda *shape: np.ones(shape, np.int16), torch.int16),
        (lambda *shape: torch.ones(shape, dtype=torch.bfloat16), torch.bfloat16),
    ],
)
def test_sound_is_padded_with_zeros_in_its_own_type(ones, dtype):
    rows = [
        {"wave": ones(n), "mel": ones(2, n), "frames": ones(n, 2), "labels": np.ones(n, np.uint8), "n": n}
        for n in (3, 1)
    ]
    batch = ad.pad_collate(rows, pad=9, lengths=True)
    assert {batch[name].dtype for name in ("wave", "mel", "frames")} == {dtype}
    assert batch["wave"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert batch["mel"][1].tolist() == batch["frames"][1].T.tolist() == [[1, 0, 0]] * 2
    assert batch["labels"][1].tolist() == [1, -100, -100]
    assert (batch["wave_lengths"].tolist(), batch["mel_lengths"].tolist()) == ([3, 1], [[2, 3], [2, 1]])
    named = ad.pad_collate(rows, lengths={"mel": -1})
    assert (named.keys() - rows[0].keys(), named["mel_lengths"].tolist()) == ({"mel_lengths"}, [3, 1])


def test_tuples_arrays_and_nested_lists_are_padded():
    waves, classes, lengths = ad.pad_collate([(np.ones(2), 7), (np.ones(1), 8)], lengths=True)
    assert (waves.tolist(), classes.tolist(), lengths.tolist()) == ([[1, 1], [1, 0]], [7, 8], [2, 1])
    assert ad.pad_collate([[0.5], [1.5, 2]]).tolist() == [[0.5, 0], [1.5, 2]]
    choices = ad.pad_collate([{"choice_ids": [[1], [2, 3]]}, {"choice_ids": [[4]]}], pad=9)
    assert choices["choice_ids"].tolist() == [[[1, 9], [2, 3]], [[4, 9], [9, 9]]]


@pytest.mark.parametrize(
    ("rows", "lengths", "message"),
    [
        ([{"x": np.ones(2)}, {"x": np.ones((2, 2))}], False, "'x' must have as many axes"),
        ([{"x": [1]}], {"y": 0}, "names 'y'"),
        ([{"x": [1]}], {"x": 1}, "axis 1"),
        ([{"x": [1], "x_lengths": 1}], True, "already"),
        (["text"], False, "tokenize"),
    ],
)
def test_what_cannot_be_padded_is_named(rows, lengths, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        ad.pad_collate(rows, lengths=lengths)


def test_ids_in_tuples_are_filled_with_pad_and_sound_is_not():
    rows = [([1] * n, np.ones(3 - n, np.uint16), torch.ones(n, dtype=torch.int16)) for n in (2, 1)]
    chosen, rejected, waves = ad.pad_collate(rows, pad=9)
    assert (chosen.tolist(), rejected.tolist()) == ([[1, 1], [1, 9]], [[1, 9], [1, 1]])
    assert (waves.tolist(), waves.dtype) == ([[1, 1], [1, 0]], torch.int16)
    named = ad.pad_collate([{"masks": (np.ones(n, int),), "ids": (np.ones(n, int),)} for n in (2, 1)], pad=9)
    assert (named["masks"][0][1].tolist(), named["ids"][0][1].tolist()) == ([1, 0], [1, 9])


def test_bare_sound_is_not_taken_for_ids():
    with pytest.raises(ValueError, match="wave"):
        ad.pad_collate([np.array([1, -2], np.int16)])
    assert ad.pad_collate([np.array([1, 2], np.int16)])["labels"].tolist() == [[1, 2]]


@pytest.mark.parametrize("ids", [np.array([2**63], np.uint64), [2**63], [-1, 2**63]], ids=repr)
def test_an_id_beyond_int64_raises(ids):
    for rows in ([{"chosen_ids": ids}, {"chosen_ids": [1]}], [{"chosen_ids": ids}], [(ids, 1)], [ids]):
        with pytest.raises(ValueError, match="does not fit int64"):
            ad.pad_collate(rows)


def test_another_chats_mask_changes_no_label_and_a_stray_one_is_refused():
    row = {"input_ids": [1, 2], "chosen_assistant_masks": [0, 1]}
    assert ad.pad_collate([row | {"chosen_input_ids": [3, 4]}])["labels"].tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="may mark"):
        ad.pad_collate([row | {"chosen_input_ids": [1, 2]}])

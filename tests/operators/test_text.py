"""`tokenize`, `pack`, `bucket` and padding."""

import hashlib
import json
import threading
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch
from resuming import check_every_save_point, walk

import asyncdata as ad
from asyncdata.stages.row_fields import copied_rows
from asyncdata.stages.tokenize import _PROBE

WORDS = ["[UNK]", "[CLS]", "one", "two", "three"]


def word_tokenizer(words=WORDS, lower=False):
    """It truncates and pads, which `tokenize` must switch off."""
    spec = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 3},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[UNK]",
        },
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"} if lower else None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[CLS]", 1], "cls": ["[CLS]", 1]},
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate(words)},
            "unk_token": "[UNK]",
        },
    }
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def lists(arrays):
    return [array.tolist() for array in arrays]


def blocks(documents, *args, field="input_ids", **options):
    return lists(block[field] for block in ad.items(documents) | ad.pack(*args, **options))


COMPILED = [lambda: word_tokenizer().compile()] if hasattr(tokenizers.Tokenizer, "compile") else []


@pytest.mark.parametrize("make", [word_tokenizer, *COMPILED])
def test_tokenize_neither_truncates_nor_pads(make):
    rows = ad.items([{"text": "one two three one"}, "two", {"text": ""}])
    assert lists(rows | ad.tokenize(make())) == [[1, 2, 3, 4, 2, 1], [1, 3, 1], [1, 1]]
    assert lists(rows | ad.tokenize(make(), special_tokens=False)) == [[2, 3, 4, 2], [3], []]


def test_tokenize_takes_a_transformers_tokenizer(tmp_path):
    transformers = pytest.importorskip("transformers", reason="the nox session `trainers` runs it")
    word_tokenizer().save(str(tmp_path / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    assert lists(ad.items(["one two three one", "two"]) | ad.tokenize(tokenizer)) == [
        [1, 2, 3, 4, 2, 1],
        [1, 3, 1],
    ]


def test_tokenize_takes_any_function_and_can_keep_the_row():
    [row] = ad.items([{"body": "ab", "id": 7}]) | ad.tokenize(str.encode, field="body", into="input_ids")
    assert {**row, "input_ids": row["input_ids"].tolist()} == {"body": "ab", "id": 7, "input_ids": [97, 98]}


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ({"body": "x", "id": 1}, KeyError, "no field 'text'. The row's fields are: 'body', 'id'"),
        ({"text": None}, TypeError, "Expected text, not the NoneType"),
        ({"text": ["one", "two"]}, TypeError, "Expected text, not the list"),
        (b"one", TypeError, "Decode it first"),
    ],
)
def test_a_bad_row_is_named_after_the_rows_before_it(row, error, message):
    rows, seen = ad.items(["one"] * 500 + [row] + ["two"] * 99), []
    with pytest.raises(error, match=message) as caught:
        seen.extend(rows | ad.tokenize(word_tokenizer()))
    assert len(seen) == 500
    assert caught.match(r"Raised in tokenize\(.*\), on item 500")
    assert len(list(rows | ad.tokenize(word_tokenizer(), on_error=ad.Skip()))) == 599


def test_the_digest_in_saved_states_is_that_of_the_vocabulary_as_json():
    words = [*WORDS, '"', "\\", "a, b", "\n", "é", "東", "\U0001f600", "\uffff"]
    state = ad.Loader(ad.items(["one"]) | ad.tokenize(word_tokenizer(words))).state_dict()
    [probe] = ad.items([_PROBE]) | ad.tokenize(word_tokenizer(words))
    text = json.dumps([sorted((word, n) for n, word in enumerate(words)), probe.tolist()])
    assert hashlib.blake2b(text.encode(), digest_size=8).hexdigest() in json.dumps(state)


@pytest.mark.parametrize("change", [{"words": [*WORDS, "four"]}, {"words": [*WORDS, "the"], "lower": True}])
def test_a_changed_tokenizer_is_refused_at_resume(change):
    def loader(**options):
        return ad.Loader(ad.items(["one"]) | ad.tokenize(word_tokenizer(**options)) | ad.pack(2))

    state = loader(words=[*WORDS, "the"]).state_dict()
    loader(words=[*WORDS, "the"]).load_state_dict(state)
    with pytest.raises(ad.StateError, match="tokenize's tokenizer"):
        loader(**change).load_state_dict(state)


@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, lambda ids: {"input_ids": np.array(ids, np.uint16)}]
)
def test_pack_joins_cuts_and_pads(form):
    documents = [form([1, 2, 3]), form([4, 5])]
    assert blocks(documents, 4, eos=9) == [[1, 2, 3, 9], [4, 5, 9, 9]]
    assert blocks(documents, 4, eos=9, field="labels") == [[1, 2, 3, 9], [4, 5, 9, -100]]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"eos": 0}, [[1, 2, 3, 0], [4, 5, 0, 0]]),
        ({}, [[1, 2, 3, 4], [5, 0, 0, 0]]),
        ({"eos": 9, "pad": 0}, [[1, 2, 3, 9], [4, 5, 9, 0]]),
        ({"eos": 9, "tail": "drop"}, [[1, 2, 3, 9]]),
    ],
)
def test_packs_options(options, wanted):
    assert blocks([[1, 2, 3], [4, 5]], 4, **options) == wanted


def test_a_lone_separator_or_nothing_makes_no_block():
    assert blocks([[1, 2]], 2, eos=9) == [[1, 2]]
    assert blocks([], 2, eos=9) == blocks([[]], 2) == []


def test_position_ids_restart_at_each_document_and_block():
    found = blocks([[1], [2, 3, 4], [5]], 4, eos=9, position_ids=True, field="position_ids")
    assert found == [[0, 1, 0, 1], [0, 1, 0, 1]]


def test_a_blocks_tensors_are_separate_and_int64():
    [block] = ad.items([np.array([1, 2], np.int32)]) | ad.pack(2)
    block["labels"][0] = -100
    assert block["input_ids"].tolist() == [1, 2]
    assert block["input_ids"].dtype == block["labels"].dtype == torch.int64


@pytest.mark.parametrize("size", [None, 3, 70])
def test_a_block_is_edited_and_saved_alone_and_keeps_no_more_than_a_batch_alive(size):
    ids = np.arange(150 * 1024)
    pipeline = ad.items([ids]) | ad.pack(1024, position_ids=True)
    blocks = [block for batch in pipeline | ad.batch(size) for block in batch] if size else list(pipeline)
    for number, block in enumerate(blocks):
        block["labels"] += number
        block["position_ids"] += number
        assert {tensor.untyped_storage().nbytes() for tensor in block.values()} == {8192}
    for number, (block, wanted) in enumerate(zip(blocks, ids.reshape(150, 1024), strict=True)):
        assert np.array_equal(block["input_ids"], wanted) and np.array_equal(block["labels"], wanted + number)
        assert np.array_equal(block["position_ids"], np.arange(1024) + number)
    for row in copied_rows(ids.reshape(150, 1024), size or 1):
        assert memoryview(row.base).nbytes <= (size or 1) * 8192


@pytest.mark.parametrize("stage", [ad.map, ad.tokenize])
def test_a_call_that_blocks_holds_up_no_earlier_block(stage):
    seen = threading.Event()

    def ids(text):
        assert text != "901" or seen.wait(60)
        return [int(text)]

    for block in ad.items(list(map(str, range(1000)))) | stage(ids) | ad.pack(1):
        if block["input_ids"].item() == 900:
            seen.set()
    assert seen.is_set()


def test_the_remainder_carries_into_the_next_round():
    pipeline = ad.items([[1, 2]]) | ad.repeat() | ad.pack(4, eos=9)
    assert lists(block["labels"] for block in pipeline.peek(2)) == [[1, 2, 9, 1], [2, 9, 1, 2]]


def test_a_resume_inside_a_document_of_50_blocks_is_exact():
    pipeline = (
        ad.items([[7], list(range(200)), [8]])
        | ad.pack(4, eos=0)
        | ad.map(lambda block: block["labels"].tolist())
    )
    assert len(check_every_save_point(pipeline)) == 51


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("text", "Put tokenize before"),
        ([1.5], "whole numbers"),
        ([[1]], "one sequence"),
        ({"ids": [1]}, "fields are: 'ids'"),
    ],
)
def test_pack_names_a_bad_document(document, message):
    with pytest.raises((TypeError, KeyError), match=message) as caught:
        blocks([[1], document], 4)
    assert caught.match(r"Raised in pack\(4\), on item 1")


def test_bucket_keeps_within_its_budget():
    items = ad.items(["aaaa", "b", "cc", "ddd", "e"])
    assert list(items | ad.bucket(6)) == [["b", "e", "cc"], ["ddd"], ["aaaa"]]
    assert list(items | ad.bucket(7, padded=False)) == [["b", "e", "cc", "ddd"], ["aaaa"]]
    with pytest.raises(ValueError, match=r"(?s)length 4 cannot fit.*bucket\(3\), on item 0"):
        list(items | ad.bucket(3))


def test_bucket_takes_tensors_as_lengths_and_asks_for_a_length():
    assert list(ad.items([0.5, 1, 0.25]) | ad.bucket(1.0, length=torch.tensor)) == [[0.25, 0.5], [1]]
    with pytest.raises(KeyError, match="Give bucket a length="):
        list(ad.items([{"audio": [0.0]}]) | ad.bucket(9))


def test_pad_collate_pads_a_bucket():
    rows = ad.items([{"input_ids": [1, 2, 3], "id": 0}, {"input_ids": [4], "id": 1}])
    [batch] = rows | ad.bucket(6) | ad.collate(partial(ad.pad_collate, pad=9))
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[4, 9, 9], [1, 2, 3]],
        "attention_mask": [[1, 0, 0], [1, 1, 1]],
        "labels": [[4, -100, -100], [1, 2, 3]],
        "id": [1, 0],
    }
    own = ad.pad_collate([{"input_ids": [1], "labels": [5]}, {"input_ids": [1, 2], "labels": [6, 7]}])
    assert own["labels"].tolist() == [[5, -100], [6, 7]]
    assert ad.pad_collate([{"input_ids": [1], "labels": 3}])["labels"].tolist() == [3]


def test_the_state_of_a_language_model_pipeline_stays_small():
    sources = [ad.items([f"{name} {n}" * 5 for n in range(500)], shuffle=True) for name in "abc"]
    text = ad.mix(sources, [3, 2, 1], until="forever") | ad.shuffle(100) | ad.tokenize(str.encode)
    _, states = walk(ad.Loader(text | ad.pack(64, eos=0) | ad.shuffle(100) | ad.batch(16)), 200)
    assert max(len(state["asyncdata"]) for state in states) < 1500


def test_what_would_be_lost_or_miscounted_is_refused():
    with pytest.raises(ValueError, match="own labels"):
        blocks([{"input_ids": [1, 2], "labels": [2, 3]}], 2)
    with pytest.raises(TypeError, match="count this row's fields"):
        list(ad.items([([1] * 50, 0)]) | ad.bucket(10))

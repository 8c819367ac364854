"""`pack(split=False)`, `pack(mask=)` and `varlen_collate`."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from resuming import check_every_save_point, on_ranks, walk

import asyncdata as ad

SAVED = Path(__file__).parents[1] / "loader/saved_states/whole-1/states.json"


def lists(block):
    return {name: tensor.tolist() for name, tensor in block.items()}


def ids(block):
    return block["input_ids"].tolist()


def document(n):
    """Some are empty."""
    return [n + 1] * (n * n % 11)


def blocks(size=40, length=16, **options):
    documents = ad.items(range(size)) | ad.map(document)
    return documents | ad.pack(length, split=False, **{"buffer": 7} | options) | ad.map(ids)


def check_whole(found, numbers):
    parts = [[token] * block.count(token) for block in found for token in set(block) - {0}]
    assert sorted(parts) == list(filter(None, map(document, numbers)))


def test_a_block_has_labels_and_positions_and_its_padding_stands_apart():
    rows = [
        {"input_ids": [1, 2, 3], "labels": [1, 2, -100]},
        {"input_ids": [0, 4, 5, 6], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 0, 1]},
    ]
    [block] = ad.items(rows) | ad.pack(10, split=False, eos=9, pad=7)
    assert {tensor.dtype for tensor in block.values()} == {torch.int64}
    assert lists(block) == {
        "input_ids": [1, 2, 3, 9, 4, 5, 6, 9, 7, 7],
        "labels": [-100, 2, -100, -100, -100, -100, 6, 9, -100, -100],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 3, 0, 1],
    }


@pytest.mark.parametrize(
    "options", [{}, {"buffer": 1}, {"buffer": 2, "length": 60}, {"buffer": 37}, {"buffer": 99}], ids=str
)
@pytest.mark.quick_cases(2)
def test_each_document_comes_whole_and_once_from_any_state(options):
    check_whole(check_every_save_point(blocks(**options)), range(40))


def test_only_the_last_block_is_dropped():
    kept, dropped = list(blocks()), check_every_save_point(blocks(tail="drop"))
    assert len(dropped) == len(kept) - 1
    assert all(block in kept for block in dropped)


@pytest.mark.parametrize(
    ("length", "draw"),
    [
        (2048, lambda rng: rng.lognormal(5.8, 0.8, 3000)),
        (1024, lambda rng: rng.lognormal(5.5, 0.9, 3000)),
        (2048, lambda rng: rng.uniform(300, 700, 3000)),
        (32768, lambda rng: rng.lognormal(4.5, 0.8, 20_000)),
    ],
)
@pytest.mark.quick_cases(1)
def test_blocks_are_full_and_the_state_is_small(length, draw):
    sizes = draw(np.random.default_rng(0)).clip(8, length).astype(int)
    documents = ad.items(sizes.tolist()) | ad.map(lambda size: np.ones(size, np.int64))
    with ad.Loader(documents | ad.pack(length, split=False)) as loader:
        found, states = walk(loader)
    assert sum(int(block["input_ids"].numpy().sum()) for block in found) == sizes.sum()
    assert sizes.sum() / len(found) / length > 0.98
    assert max(len(json.dumps(state)) for state in states) < 1200


def test_lengths_do_not_fall_through_a_window():
    sizes = np.random.default_rng(0).integers(1, 64, 400)
    packed = ad.items([[1] * size for size in sizes]) | ad.pack(64, split=False)
    longest = [int(block["position_ids"].max()) for block in packed]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.3


def test_an_overlong_document_raises_unless_it_is_to_be_cut_or_skipped():
    def packed(**options):
        documents = ad.items([[1, 1, 1], [2, 2, 2], [3, 3, 3, 3], [4]])
        return documents | ad.pack(4, split=False, eos=9, buffer=1, **options) | ad.map(ids)

    with ad.Loader(packed()) as loader:
        batches = iter(loader)
        assert next(batches) == [1, 1, 1, 9]
        state = loader.state_dict()
        with pytest.raises(ValueError, match=r"(?s)5 tokens, with its eos.*split=False\), on item 2"):
            list(batches)
    for overlong, middle in {"cut": [[3, 3, 3, 3]], "skip": []}.items():
        with ad.Loader(packed(overlong=overlong)) as loader:
            loader.load_state_dict(state)
            assert list(loader) == [[2, 2, 2, 9], *middle, [4, 9, 9, 9]]
    with pytest.raises(ValueError, match="is for split=False"):
        ad.pack(overlong="cut")


@pytest.mark.parametrize("split", [True, False])
def test_mask_names_the_field_that_counts(split):
    row = {"input_ids": [1, 2, 3], "mask": [0, 1, 0], "loss_mask": [0, 0, 1]}
    [block] = ad.items([row]) | ad.pack(3, split=split, mask="mask")
    assert block["labels"].tolist() == [-100, 2, -100]
    with pytest.raises(KeyError, match="no field 'keep'"):
        list(ad.items([row]) | ad.pack(3, split=split, mask="keep"))
    with pytest.raises(TypeError, match="not ids alone"):
        list(ad.items([[1]]) | ad.pack(3, split=split, mask="keep"))


def test_origins_name_the_documents_of_each_block():
    with ad.Loader(blocks(), origins=True) as loader:
        _, states = walk(loader)
        loader.load_state_dict(states[4])
        found = [({place + 1 for _, place in loader.origins[0]}, set(block) - {0}) for block in loader]
    assert found
    assert all(named == held for named, held in found)


def test_a_resume_gives_every_fresh_document_of_a_live_stream():
    def packed(numbers):
        return ad.stream(map(document, numbers), live=True) | ad.pack(16, split=False, buffer=7) | ad.map(ids)

    with ad.Loader(packed(count())) as loader:
        state = walk(loader, 4)[1][-1]
    with ad.Loader(packed(range(100, 130))) as loader:
        loader.load_state_dict(state)
        check_whole(loader, range(100, 130))


def test_a_global_batch_has_the_same_blocks_on_any_ranks():
    pipeline = blocks() | ad.repeat() | ad.batch(1)
    options = {"global_batch": 2, "lanes": 3, "steps_per_epoch": 6}
    [alone], _ = on_ranks(pipeline, 1, **options)
    before, state = on_ranks(pipeline, 2, most=3, **options)
    [after], _ = on_ranks(pipeline, 1, state, **options)
    assert [batch for step in zip(*before, strict=True) for batch in step] + after == alone


@pytest.mark.slow
def test_workers_change_no_block():
    assert check_every_save_point(blocks(20), workers=2) == list(blocks(20))


def test_added_files_leave_the_held_documents_as_they_are(tmp_path):
    def write(name, numbers):
        (tmp_path / name).write_text("".join(json.dumps({"input_ids": document(n)}) + "\n" for n in numbers))

    def packed():
        rows = ad.read(tmp_path / "*.jsonl") | ad.repeat(4)
        return ad.Loader(rows | ad.pack(16, split=False, buffer=7) | ad.map(ids))

    write("b.jsonl", range(10))
    with packed() as loader:
        before, states = walk(loader, 3)
    write("a.jsonl", [20])
    with packed() as loader, pytest.warns(match="join in round 2"):
        loader.load_state_dict(states[-1])
        after = list(loader)
    found = sorted(token for block in before + after for token in block if token)
    assert found == sorted(token for n in [*range(10)] * 4 + [20] * 2 for token in document(n))


def test_saved_states_give_the_same_blocks():
    saved = json.loads(SAVED.read_text())
    with ad.Loader(blocks(60, 24, buffer=20)) as loader:
        for done, state in saved["states"]:
            loader.load_state_dict(state)
            assert list(loader) == saved["blocks"][done:]


def test_varlen_collate_joins_blocks_and_rows():
    [block] = ad.items([[1, 2], [3]]) | ad.pack(4, split=False)
    row = {"input_ids": [0, 4, 5, 6], "attention_mask": [0, 1, 1, 1], "loss_mask": [1, 1, 0, 1], "id": "a"}
    batch = ad.varlen_collate([block, row, [], np.array([7, 8], np.uint16)])
    assert batch["cu_seq_lens_q"].dtype == batch["cu_seq_lens_k"].dtype == torch.int32
    assert {name: np.asarray(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 0, 4, 5, 6, 7, 8]],
        "labels": [[-100, 2, -100, -100, -100, -100, 6, -100, 8]],
        "position_ids": [[0, 1, 0, 0, 0, 1, 2, 0, 1]],
        "cu_seq_lens_q": [0, 2, 3, 4, 7, 9],
        "cu_seq_lens_k": [0, 2, 3, 4, 7, 9],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    with pytest.raises(ValueError, match="count from 0"):
        ad.varlen_collate([{"input_ids": [1, 2], "position_ids": [2, 3]}])


def test_messages_need_a_chat_template():
    with pytest.raises(TypeError, match="chat_template"):
        list(ad.items([{"messages": [{"role": "assistant", "content": "a"}]}]) | ad.tokenize(str.encode))

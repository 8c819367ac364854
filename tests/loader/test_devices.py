"""Batches on devices and in pinned memory."""

import dataclasses
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from resuming import check_every_save_point, walk
from torch.nn.utils.rnn import pack_sequence

import asyncdata as ad

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor


def test_a_batch_keeps_its_structure_on_another_device():
    one = torch.ones(1)
    batch = OrderedDict(pair=Pair(one, "text"), alone=[one], record=Record(one))
    [moved] = ad.Loader(ad.items([batch]), device="meta")
    assert (type(moved), type(moved["pair"]), type(moved["alone"])) == (OrderedDict, Pair, list)
    assert moved["pair"].left.is_meta and moved["alone"][0].is_meta and moved["record"].values.is_meta
    assert moved["pair"].right == "text"
    assert batch["alone"][0].is_cpu


def test_a_device_changes_no_state():
    pipeline = ad.items(range(9)) | ad.batch(2)
    assert walk(ad.Loader(pipeline, device="cpu")) == walk(ad.Loader(pipeline))
    check_every_save_point(pipeline, device="cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_cuda_is_refused_and_pinning_warns():
    with pytest.raises(ad.Error, match="finds 0 such devices"):
        ad.Loader(ad.items([]), device="cuda")
    with pytest.warns(UserWarning, match="no accelerator"):
        assert list(ad.Loader(ad.items([1]), pin_memory=True)) == [1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_arrive_on_the_gpu_or_pinned():
    pipeline = ad.items(range(64)) | ad.batch(8) | ad.collate()
    assert torch.cat(list(ad.Loader(pipeline, device="cuda"))).equal(torch.arange(64, device="cuda"))
    assert all(batch.is_pinned() for batch in ad.Loader(pipeline, pin_memory=True))


class Graph:
    def __init__(self, *steps):
        self.steps = steps

    def pin_memory(self):
        return Graph(*self.steps, "pinned")

    def to(self, device):
        return Graph(*self.steps, device.type)


def test_a_batchs_own_method_moves_it():
    batch = {"graph": Graph(), "packed": pack_sequence([torch.ones(2), torch.ones(1)])}
    [moved] = ad.Loader(ad.items([batch]), device="meta")
    assert moved["graph"].steps == ("meta",)
    assert moved["packed"].data.is_meta and moved["packed"].batch_sizes.is_cpu


@pytest.fixture
def accelerator(monkeypatch):
    """Pretends to have one. Gives a function that names it, and returns the tensors that count as pinned."""
    pinned, empty = [], torch.empty

    def allocate(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        pinned.extend([tensor] * pin_memory)
        return tensor

    def pin(tensor):
        if not any(tensor.untyped_storage()._cdata == each.untyped_storage()._cdata for each in pinned):
            pinned.append(tensor := tensor.clone())
        return tensor

    def pretend(name):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(name))
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
        return pinned

    return pretend


LARGE = ad.items(range(8)) | ad.map(lambda n: (np.full(1 << 16, n), torch.full([1 << 16], n))) | ad.batch(2)


@pytest.mark.parametrize(("name", "buffers", "steps"), [("xpu", 8, ("pinned",)), ("mps", 0, ())])
def test_batches_are_made_in_pinned_memory_and_not_copied_there(accelerator, name, buffers, steps):
    pinned = accelerator(name)
    batches = list(ad.Loader(LARGE | ad.collate(), pin_memory=True))
    assert [[part[:, -1].tolist() for part in batch] for batch in batches] == [
        [[n, n + 1]] * 2 for n in (0, 2, 4, 6)
    ]
    assert [tensor.dtype for tensor in pinned] == [torch.uint8] * buffers
    assert next(iter(ad.Loader(ad.items([Graph()]), pin_memory=True))).steps == steps


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_no_copy_in_flight_is_overwritten(workers, options):
    pipeline = ad.items(range(400)) | ad.map(lambda n: np.full(1 << 18, n)) | ad.batch(4) | ad.collate()
    totals = []
    for batch in ad.Loader(pipeline, workers=workers, **options):
        torch.cuda._sleep(10_000_000)
        totals.append(batch.to("cuda", non_blocking=True).sum(1) >> 18)
    assert torch.cat(totals).tolist() == list(range(400))

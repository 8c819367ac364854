"""What workers are spared before a batch arrives."""

import asyncio
import pickle
import sys
import threading
from collections import namedtuple

import numpy as np
import psutil
import pytest
import torch

import asyncdata as ad
from asyncdata.loader.workers import Workers, _in_messages
from asyncdata.pipeline.chunks import Chunk
from asyncdata.runtime.buffers import BufferPool, address_of
from asyncdata.runtime.pickling import pack, unpack
from asyncdata.stages.collate import _collate_for_parent, default_collate
from asyncdata.storage import Storage

Pair = namedtuple("Pair", "x y")


def described(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.shape, batch.stride(), batch.numpy().tobytes()
    if isinstance(batch, dict):
        return type(batch), [(name, described(value)) for name, value in batch.items()]
    return type(batch), list(map(described, batch)) if isinstance(batch, list | tuple) else batch


@pytest.mark.parametrize(
    "samples",
    [
        [1, -(2**63)],
        [0.1, float("nan")],
        [True, False],
        [("a", b"b", 1, ()), ("c", b"d", 2, ())],
        [{"a": {"b": (1, "x")}, "c": 0.5}, {"c": 1.5, "a": {"b": (2, "y")}}],
        *([np.arange(6).astype(kind).reshape(2, 3).T] * 2 for kind in ("?", "u1", "i4", "i8", "f2", "f8")),
        [np.array(1), np.array(2)],
        [np.full((400, 400), n, np.float32) for n in range(2)],
    ],
)
def test_plain_samples_are_collated_alike_without_torch(monkeypatch, samples):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        patch.setattr(sys.modules[default_collate.__module__], "default_collate", None)
        parts = pack(_collate_for_parent(samples, BufferPool()), from_child=True)
    assert described(unpack(parts)) == described(default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [],
        [1, 0.5],
        [1, True],
        [2**63],
        [{"a": None}],
        [{"a": [1]}],
        [{"a": 1}, {"b": 1}],
        [(1,), (1, 2)],
        [Pair(1, 2)],
        [np.float32(1)],
        [np.zeros(1), np.zeros(2)],
        [np.zeros(1, ">f4")],
    ],
)
def test_other_samples_are_left_to_torch(monkeypatch, samples):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        patch.setattr(sys.modules[default_collate.__module__], "default_collate", lambda *_: "left")
        assert _collate_for_parent(samples, BufferPool()) == "left"


def sample_maker():
    return lambda n: {"pixels": np.full((200, 200, 3), n, np.uint8), "cls": n, "name": str(n)}


@pytest.mark.parametrize("options", [{}, {"global_batch": 8, "steps_per_epoch": 5}])
@pytest.mark.quick_cases(1)
def test_no_worker_imports_torch_for_a_final_collate(options):
    pipeline = ad.items(range(30)) | ad.map(sample_maker()) | ad.batch(4) | ad.collate()
    with ad.Loader(pipeline, **options) as plain, ad.Loader(pipeline, workers=2, **options) as loader:
        before = set(psutil.Process().children())
        assert described(list(loader)) == described(list(plain))
        workers = set(psutil.Process().children()) - before
        assert len(workers) == 2
        assert not any("libtorch" in each.path for worker in workers for each in worker.memory_maps())


@pytest.mark.slow
def test_a_stage_after_collate_gets_tensors_even_if_the_same_collate_comes_last():
    collate = ad.collate()
    pipeline = ad.items(range(4)) | ad.batch(2) | collate | ad.map(lambda t: t.sum().item()) | ad.batch(2)
    with ad.Loader(pipeline | collate, workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [[1, 5]]


def test_workers_start_before_the_listing(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a\n")
    started, start, seen = threading.Event(), Workers.start, []

    def refuse(*_, **__):
        seen.append(started.is_set())
        raise ad.Error("No listing.")

    monkeypatch.setattr(Workers, "start", lambda *args: (start(*args), started.set()))
    monkeypatch.setattr(Storage, "list", refuse)
    with ad.Loader(ad.read(tmp_path), workers=1) as loader, pytest.raises(ad.Error, match="No listing"):
        next(iter(loader))
    assert seen == [True]


@pytest.mark.parametrize(("size", "lengths"), [(10, [5]), (3 << 19, [2, 2, 1]), (5 << 20, [1] * 5)])
def test_heavy_chunks_are_sent_in_parts_with_their_positions(size, lengths):
    async def chunks():
        yield Chunk([bytes([n]) * size for n in range(1, 6)], lambda k: k)

    async def parts():
        return [part async for part in _in_messages(chunks())]

    found = asyncio.run(parts())
    assert [len(part.items) for part in found] == lengths
    pairs = [(item[0], part.after(k)) for part in found for k, item in enumerate(part.items, 1)]
    assert pairs == [(n, n) for n in range(1, 6)]


def test_a_large_pickle_is_put_together_where_it_is_sent_from():
    message = [b"a" * 100_000, "é" * 100_000, bytearray(100_000), list(range(50_000))]
    [part] = pack(message, pool=(pool := BufferPool()))
    assert pool.find(address_of(np.asarray(part)), part.nbytes)
    assert pickle.loads(part) == message

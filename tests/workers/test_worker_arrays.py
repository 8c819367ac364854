"""Arrays and tensors come back whole, with or without shared memory."""

import errno
import os
import resource
import socket
import sys

import numpy as np
import pytest
from worker_harness import run

import asyncdata as ad
from asyncdata.runtime.connection import Wire

linux = pytest.mark.skipif(sys.platform != "linux", reason="Shared memory is used on Linux only.")


def is_shared(address):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:asyncdata" in line]
    return any(int(low, 16) <= address < int(high, 16) for low, high in spans)


def arrays(side):
    grid = np.arange(side * side).reshape(side, side)
    kinds = ["?", "u1", ">i4", "f2", "f8", "c8", "M8[s]", "U3", "O", "i1,f8"]
    views = [grid.T, grid[::2, 1::3], grid[::-1], grid[:0], np.array(2.5), np.float32(1.5)]
    return [*(grid.astype(kind) for kind in kinds), *views]


def tensors(side):
    import torch

    grid = torch.arange(2 * 3 * side * side).reshape(2, 3, side, side) % 100
    kinds = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float64, torch.complex64]
    return [
        *(grid.to(kind) for kind in kinds),
        grid.contiguous(memory_format=torch.channels_last),
        grid.permute(2, 0, 3, 1),
        grid[1, :, ::2, 1:],
        grid[1, 2, 3, 1],
        grid[1, 2, 3:4, 1],
        grid[0, 0, 0].expand(5, side),
        grid[:0],
        (grid * 1j).conj(),
        grid.float().requires_grad_(),
    ]


def test_arrays_keep_their_type_and_can_be_written():
    with ad.Loader(ad.items([4, 200]) | ad.map(arrays), workers=1) as loader:
        batches = list(loader)
    for side, batch in zip([4, 200], batches, strict=True):
        for got, expected in zip(batch, arrays(side), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
            assert type(got) is type(expected)
            assert got.flags.writeable == expected.flags.writeable
            assert got.flags.aligned
            assert got.flags.f_contiguous or not expected.flags.f_contiguous
        batch[1][...] = 0
        np.testing.assert_array_equal(batch[2], arrays(side)[2])


def test_tensors_keep_their_type_and_layout_and_torch_has_one_thread(monkeypatch):
    import torch

    def work(side):
        return tensors(side), sys.modules["torch"].get_num_threads(), os.environ["OPENBLAS_NUM_THREADS"]

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(name, "2")
    with ad.Loader(ad.items([4, 100]) | ad.map(work), workers=1) as loader:
        batches = list(loader)
    for side, (batch, *threads) in zip([4, 100], batches, strict=True):
        assert threads == [1, "1"]
        for got, expected in zip(batch, tensors(side), strict=True):
            torch.testing.assert_close(got, expected, rtol=0, atol=0)
            assert got.requires_grad == expected.requires_grad
        assert [got.stride() for got in batch[:8]] == [expected.stride() for expected in tensors(side)[:8]]
        assert not batch[1].zero_().any()


@linux
def test_hundreds_of_large_batches_can_be_held_with_few_descriptors():
    run(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))

        def mapped():
            with open("/proc/self/maps") as maps:
                return maps.read().count("memfd:asyncdata")

        def slowly(n):
            time.sleep(0.003)  # So that few share a message.
            return np.full(300_000, n % 251, np.uint8)

        with ad.Loader(ad.items(range(400)) | ad.map(slowly), workers=2) as loader:
            held = list(loader)
        assert all((held[n] == n % 251).all() for n in range(400))
        assert mapped() > 40, mapped()
        del held
        assert not mapped()
        """
    )


def refuse(*_):
    raise OSError(errno.ETOOMANYREFS, "Too many references")


LACKS = {
    "nothing": lambda _: None,
    "the call": lambda _: delattr(os, "memfd_create"),
    "room": lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16)),
    "descriptors in transit": lambda _: setattr(socket, "send_fds", refuse),
}


@linux
@pytest.mark.parametrize("lack", LACKS)
@pytest.mark.quick_cases(2)
def test_large_arrays_use_shared_memory_where_it_can_be_had(lack):
    pipeline = ad.items(range(5)) | ad.map(lambda n: np.arange(n, n + 500_000))
    with ad.Loader(pipeline, workers=1, worker_init=LACKS[lack]) as loader:
        batches = list(loader)
    np.testing.assert_array_equal(batches, [np.arange(n, n + 500_000) for n in range(5)])
    for batch in batches:
        assert batch.flags.writeable
        assert is_shared(batch.ctypes.data) == (lack == "nothing")


@linux
def test_releasing_a_batch_runs_no_code_that_could_swallow_a_ctrl_c():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Wire(theirs).send(np.zeros(100_000))
        batch = Wire(ours).receive()
    address, events = batch.ctypes.data, []
    assert is_shared(address)
    sys.setprofile(lambda frame, event, _: events.append(event))
    del batch
    sys.setprofile(None)
    assert "call" not in events
    assert not is_shared(address)


def test_a_message_that_is_cut_short_is_the_end_of_the_wire():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Wire(theirs).send(list(range(1000)))
        whole = ours.recv(1 << 16)
        theirs.sendall(whole + whole[:-1])
        wire = Wire(ours, alive=lambda: False)  # As if a fork of the sender held its end open.
        assert wire.receive() == list(range(1000))
        with pytest.raises(EOFError):
            wire.receive()


@linux
def test_a_forked_child_keeps_its_batch_when_the_parent_drops_it():
    run(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        pipeline = ad.items(range(200)) | ad.map(lambda n: np.full(3 << 20, n, "u1"))
        batches = iter(ad.Loader(pipeline, workers=1))
        batch, (reading, writing) = next(batches), os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            os._exit(int(batch.any()))
        del batch
        for _ in batches:
            pass
        os.write(writing, b".")
        assert os.waitpid(child, 0)[1] == 0
        """
    )

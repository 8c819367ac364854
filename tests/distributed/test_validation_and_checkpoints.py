"""A plain validation loop, and torch's distributed checkpoint, on real processes that run this file."""

import copy
import io
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_group_processes import start

import asyncdata as ad

pytestmark = pytest.mark.timeout(300)

NUMBERS = ad.items(range(30), shuffle=True) | ad.batch(2)
SAVERS = getattr(dcp.state_dict_saver, "AsyncCheckpointerType", None)
IN_A_PROCESS = [pytest.mark.slow, pytest.mark.skipif(not SAVERS, reason="torch 2.6 saves only in a thread")]


@pytest.mark.parametrize(
    ("check", "size"),
    [("validation", 3), ("checkpoints", 2), pytest.param("saving_process", 2, marks=IN_A_PROCESS)],
)
@pytest.mark.slow
def test_on_real_ranks(check, size, tmp_path):
    options = (
        f"--nproc-per-node={size} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    with ExitStack() as stack:
        process = start(stack, "-m", "torch.distributed.run", *options.split(), __file__, check, tmp_path)
        out, err = process.communicate()
    assert (process.returncode, out.count("finished")) == (0, size), err[-5000:]


def check_validation(folder):
    """The loop of docs/distributed.md. In the last two cases a rank has no batch."""
    model = torch.nn.Linear(1, 1)
    model.register_buffer("buffer", torch.zeros(1))  # DDP broadcasts it in a forward pass.
    model = torch.nn.parallel.DistributedDataParallel(model)
    for count, keep in [(100, lambda n: n % 3 == 0 or n < 20), (2, lambda n: True), (40, lambda n: n % 3)]:
        pipeline = ad.items(range(count)) | ad.filter(keep) | ad.batch(4) | ad.collate()
        wanted = [int(bool(keep(n))) for n in range(count)]
        with ad.Loader(pipeline, uneven="repeat") as loader:
            for _ in range(3):
                model(torch.ones(1)).backward()
                times = torch.zeros(count, dtype=torch.int64)
                with torch.no_grad():
                    for batch in loader:
                        model(batch[:, None].float())
                        if not loader.repeated:
                            times += torch.bincount(batch, minlength=count)
                dist.all_reduce(times)
                assert times.tolist() == wanted


class App:
    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"weight": torch.ones(1), "data": [self.loader.state_dict()]}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"][0])


def save_async(state, **options):
    dcp.async_save(state, **options).result()


def save_staged_by_writer(state, checkpoint_id):
    save_async(state, storage_writer=dcp.FileSystemWriter(checkpoint_id))


def check_checkpoints(folder, savers=(dcp.save, save_async, save_staged_by_writer)):
    rank = dist.get_rank()
    for number, save in enumerate(savers):
        for options in ({"uneven": "allow"}, {"rank": rank, "world_size": 2}):
            with ad.Loader(NUMBERS, **options) as loader:
                for _ in range(2):  # At the start of an epoch, and within it.
                    for value in (loader, App(loader), {"nested": {**loader.state_dict()}}):
                        with pytest.raises(dcp.CheckpointException, match="a key of its own"):
                            save({"app": value}, checkpoint_id=folder / "refused")
                    next(iter(loader))
        assert not list(folder.glob("refused/*"))

        for key, uneven in [(f"app{rank}", "allow"), ("app", "repeat")]:
            path = folder / f"{number}-{uneven}"
            with ad.Loader(NUMBERS, uneven=uneven) as loader:
                next(batches := iter(loader))
                save({key: App(loader)}, checkpoint_id=path)
                rest = list(batches)
            with ad.Loader(NUMBERS, uneven=uneven) as loader:
                dcp.load({key: App(loader)}, checkpoint_id=path)
                assert list(loader) == rest
            assert not any(b"asyncdata.loader" in file.read_bytes() for file in path.iterdir())

    with ad.Loader(NUMBERS, uneven="repeat") as loader:
        state = loader.state_dict(local=True)
    with pytest.raises(dcp.CheckpointException, match="a key of its own"):
        dcp.save({"loader": state}, checkpoint_id=folder / "refused")
    torch.save(copy.deepcopy(state), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded == json.loads(json.dumps(state)) == state
    assert (type(loaded), type(loaded["asyncdata"])) == (dict, str)


def check_saving_process(folder):
    def save(state, **options):
        save_async(state, async_checkpointer_type=SAVERS.PROCESS, **options)

    check_checkpoints(folder, [save])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[f"check_{sys.argv[1]}"](Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.write("finished\n")

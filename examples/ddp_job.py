"""One rank of a data-parallel job, with the model and pipeline of train.py.

    torchrun --standalone --nproc-per-node=2 examples/ddp_job.py 's3://my-bucket/train-*.tar' --classes 1000

ddp.py runs this script under torchrun, and ray_train.py runs `fit` on Ray Train.
"""

import argparse
import os
import signal
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed, nn

import asyncdata as ad
from train import CHECKPOINT_EVERY, batches, classifier, images_and_labels, save

STEPS = 100


def fit(
    url: str,
    saved: dict | None,
    keep: Callable[[dict | None], None],
    classes: int = 10,
    kill_at: int | None = None,
) -> None:
    """Train in the default process group, from the checkpoint `saved` if there is one.

    At each checkpoint every rank calls `keep`: rank 0 with the whole job's states, the others with None.
    Unless the job has resumed, its last rank dies of SIGKILL at step `kill_at`.
    """
    rank, last = distributed.get_rank(), distributed.get_world_size() - 1
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = classifier(classes)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    # The loader finds its rank in the process group. With "repeat", no rank leaves an all-reduce early.
    with ad.Loader(batches(url), seed=0, uneven="repeat") as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if saved:
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            if rank == 0:
                print(f"resumed after step {loader.step}", flush=True)

        while loader.step < STEPS:
            for batch in loader:
                images, labels = images_and_labels(batch)
                loss = nn.functional.cross_entropy(parallel(images), labels)
                optimizer.zero_grad()
                (0 * loss if loader.repeated else loss).backward()  # Each sample counts once in an epoch.
                optimizer.step()

                if loader.step == kill_at and rank == last and not saved:
                    os.kill(os.getpid(), signal.SIGKILL)
                if loader.step % CHECKPOINT_EVERY == 0 or loader.step == STEPS:
                    keep({name: part.state_dict() for name, part in parts.items()} if rank == 0 else None)
                    if rank == 0:
                        print(f"epoch {loader.epoch}  step {loader.step:3}  loss {loss:.6f}", flush=True)
                if loader.step == STEPS:
                    break
            if loader.step == 0:
                raise ValueError(f"{url} holds no samples.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="the shards: a path, URL, folder, glob or brace range")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill a rank at this step, once")
    options = parser.parse_args()
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    os.environ.setdefault("NO_GCE_CHECK", "true")

    def keep(states: dict | None) -> None:
        if states:
            save(states, options.checkpoint)

    distributed.init_process_group("gloo")
    saved = torch.load(options.checkpoint, weights_only=True) if options.checkpoint.exists() else None
    fit(options.url, saved, keep, options.classes, options.kill_at)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train on a full shuffle, with the same steps on any number of ranks. Run it again, on any, to resume.

    python examples/digits.py digits/
    torchrun --standalone --nproc-per-node=2 examples/global_batch.py digits/ --kill-at 10
    torchrun --standalone --nproc-per-node=3 examples/global_batch.py digits/

The model is that of train.py, in float64, so that runs can be compared closely.
"""

import argparse
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed, nn

import asyncdata as ad
from ddp import say
from train import SIDE, classifier, images_and_labels, save

GLOBAL_BATCH = 100
CHECKPOINT_EVERY = 4


def batches(url: str, index: str | None) -> ad.Pipeline:
    return (
        ad.items(ad.Records(url, index=index), shuffle=True)
        | ad.decode(image=ad.Image(SIDE, crop="random", scale=(0.8, 1.0)))
        | ad.batch(16)  # The most that a rank takes at once. A step has as many of these as it needs.
        | ad.collate()
    )


def train(
    url: str, index: str | None, checkpoint: Path, steps: int, classes: int, kill_at: int | None
) -> None:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = classifier(classes).double()
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    with ad.Loader(batches(url, index), seed=0, global_batch=GLOBAL_BATCH, uneven="repeat") as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if checkpoint.exists():
            for name, state in torch.load(checkpoint, weights_only=True).items():
                parts[name].load_state_dict(state)
            say(f"resumed after step {loader.global_step}")

        step_loss = torch.zeros((), dtype=torch.float64)
        while loader.global_step < steps:
            for batch in loader:
                images, labels = images_and_labels(batch)
                with nullcontext() if loader.step_done else parallel.no_sync():
                    loss = nn.functional.cross_entropy(parallel(images.double()), labels) * loader.share
                    (loss * ranks).backward()  # The shares add up over the ranks, and DDP takes their mean.
                step_loss += loss.detach()
                if not loader.step_done:
                    continue
                optimizer.step()
                optimizer.zero_grad()

                step = loader.global_step
                if step == kill_at and rank == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                if step % CHECKPOINT_EVERY == 0 or step == steps:
                    distributed.all_reduce(step_loss)
                    if rank == 0:
                        save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                    say(f"epoch {loader.epoch}  step {step:3}  loss {step_loss:.6f}  saved")
                step_loss.zero_()
                if step == steps:
                    break
            if loader.global_step == 0:
                raise ValueError(f"{url} holds no samples.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="the shards: a path, URL, folder, glob or brace range")
    parser.add_argument("--index", help="a folder for the shards' indexes, instead of your cache folder")
    parser.add_argument("--checkpoint", type=Path, default=Path("global_batch.pt"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="rank 0 dies of SIGKILL at this step")
    options = parser.parse_args()
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    distributed.init_process_group("gloo")
    train(**vars(options))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

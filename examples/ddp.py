"""Train on several ranks under torchrun, with the model and pipeline of train.py. Run it again to resume.

    python examples/digits.py digits/
    torchrun --standalone --nproc-per-node=2 examples/ddp.py digits/

Rank 0 alone writes the checkpoint, which loads on any number of ranks.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed, nn

import asyncdata as ad
from train import CHECKPOINT_EVERY, batches, classifier, images_and_labels, save


def fit(url: str, steps: int, classes: int, saved: dict | None, keep: Callable[[dict], None]) -> None:
    """Train in the default process group, from the checkpoint `saved` if there is one.

    At each checkpoint every rank calls `keep` with the whole job's states.
    """
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The thread count can change how sums are rounded.
    model = classifier(classes)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    # The loader finds its rank in the process group. With "repeat", no rank leaves an all-reduce early.
    with ad.Loader(batches(url), seed=0, uneven="repeat") as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if saved:
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            say(f"resumed after step {loader.step}")

        while loader.step < steps:
            for batch in loader:
                images, labels = images_and_labels(batch)
                loss = nn.functional.cross_entropy(parallel(images), labels)
                optimizer.zero_grad()
                (0 * loss if loader.repeated else loss).backward()  # Each sample counts once in an epoch.
                optimizer.step()

                if loader.step % CHECKPOINT_EVERY == 0 or loader.step == steps:
                    keep({name: part.state_dict() for name, part in parts.items()})
                    say(f"epoch {loader.epoch}  step {loader.step:3}  loss {loss:.6f}")
                if loader.step == steps:
                    break
            if loader.step == 0:
                raise ValueError(f"{url} holds no samples.")


def say(text: str) -> None:
    if distributed.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="the shards: a path, URL, folder, glob or brace range")
    parser.add_argument("--checkpoint", type=Path, default=Path("ddp.pt"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--classes", type=int, default=10)
    options = parser.parse_args()
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    os.environ.setdefault("NO_GCE_CHECK", "true")

    def keep(states: dict) -> None:
        if distributed.get_rank() == 0:
            save(states, options.checkpoint)

    distributed.init_process_group("gloo")
    saved = torch.load(options.checkpoint, weights_only=True) if options.checkpoint.exists() else None
    fit(options.url, options.steps, options.classes, saved, keep)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

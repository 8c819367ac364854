"""Train a small image classifier on WebDataset shards. Run it again to resume from its checkpoint.

    python examples/train.py 's3://my-bucket/train-{000..127}.tar' --classes 1000

Each sample needs an image (all jpg, jpeg, png or webp) and a class number (cls). Credentials come from the
usual variables and files. To use the role of a cloud machine instead, set AWS_EC2_METADATA_DISABLED=false
or NO_GCE_CHECK=false.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import asyncdata as ad

SIDE = 16
CHECKPOINT_EVERY = 25


def batches(url: str) -> ad.Pipeline:
    return (
        ad.read(url, shuffle=True)
        | ad.shuffle(1000)
        # Photographs would take Image(224, crop="random", flip=True). A digit must stay whole and unmirrored.
        | ad.decode(image=ad.Image(SIDE, crop="random", scale=(0.8, 1.0)))
        | ad.batch(32)
        | ad.collate()
    )


def images_and_labels(batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    kind = next((kind for kind in ("jpg", "jpeg", "png", "webp") if kind in batch), None)
    if kind is None or "cls" not in batch:
        sys.exit(f"A sample needs an image and a cls, but these have {sorted(batch)}.")
    return batch[kind].permute(0, 3, 1, 2) / 255, batch["cls"]


def classifier(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, kernel_size=4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (SIDE // 2) ** 2, classes),
    )


def train(url: str, checkpoint: Path, steps: int, classes: int, kill_at: int | None) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The thread count can change how sums are rounded.
    model = classifier(classes)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)

    with ad.Loader(batches(url), seed=0) as loader:
        # The loader is saved and restored just like the other two.
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if checkpoint.exists():
            for name, state in torch.load(checkpoint, weights_only=True).items():
                parts[name].load_state_dict(state)
            print(f"resumed after step {loader.step}", flush=True)

        while loader.step < steps:
            for batch in loader:
                images, labels = images_and_labels(batch)
                if labels.max() >= classes:
                    sys.exit(f"The data has class {labels.max()}. Give the number of classes with --classes.")
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

                if loader.step == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                if loader.step % CHECKPOINT_EVERY == 0 or loader.step == steps:
                    save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                    print(f"epoch {loader.epoch}  step {loader.step:3}  loss {loss:.6f}  saved", flush=True)
                if loader.step == steps:
                    break
            if loader.step == 0:
                sys.exit(f"{url} holds no samples.")


def save(states: dict, path: Path) -> None:
    """Write a checkpoint so that a crash at any moment leaves either the old one or the new one."""
    draft = path.with_name(path.name + ".partial")
    with draft.open("wb") as file:
        torch.save(states, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="the shards: a path, URL, folder, glob or brace range")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die of SIGKILL at this step")
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    try:
        train(**vars(parser.parse_args()))
    except ad.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()

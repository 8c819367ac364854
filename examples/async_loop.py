"""A custom training loop with `async for`, over loose images that a JSONL manifest lists.

The pipeline runs on this program's own event loop, beside its other tasks: here, one that reports
progress. The data comes from an S3 server that the example starts.
"""

import asyncio
import io
import json

import numpy as np
import torch
from PIL import Image
from torch import nn

import asyncdata as ad
import digits
import local_s3

IMAGES = 240
EPOCHS = 3


def decode(row: dict) -> tuple[torch.Tensor, int]:
    pixels = np.array(Image.open(io.BytesIO(row["png"])))
    return torch.from_numpy(pixels).flatten() / 255, row["label"]


async def report_progress(loader: ad.Loader) -> None:
    while True:
        await asyncio.sleep(1)
        print(f"  ... step {loader.step}", flush=True)


async def train(manifest: str) -> None:
    torch.manual_seed(0)
    model = nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def learn(images: torch.Tensor, labels: torch.Tensor) -> int:
        """Take one step, and count the images that the model got right before it."""
        scores = model(images)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
        return int((scores.argmax(1) == labels).sum())

    pipeline = (
        ad.read(manifest)
        | ad.shuffle(IMAGES)  # Before the download, so that the buffer holds rows and not images.
        | ad.fetch("url", into="png")
        | ad.map(decode)
        | ad.batch(16)
        | ad.collate()
    )
    async with ad.Loader(pipeline, seed=0) as loader:
        reporter = asyncio.create_task(report_progress(loader))
        try:
            for epoch in range(EPOCHS):
                seen = right = 0
                async for images, labels in loader:
                    # In a thread, the step leaves the loop free to download the next batches.
                    right += await asyncio.to_thread(learn, images, labels)
                    seen += len(labels)
                print(f"epoch {epoch}: {seen} images, {right / seen:.0%} right", flush=True)
        finally:
            reporter.cancel()


def loose_digits() -> dict[str, bytes]:
    objects, rows = {}, []
    for number, (png, label) in enumerate(digits.images()[:IMAGES]):
        key = f"images/{number:04}.png"
        objects[key] = png
        rows.append(json.dumps({"url": f"s3://digits/{key}", "label": label}))
    return objects | {"manifest.jsonl": "\n".join(rows).encode()}


if __name__ == "__main__":
    print(f"Data: {digits.CREDIT}")
    with local_s3.serving("digits", loose_digits()):
        asyncio.run(train("s3://digits/manifest.jsonl"))

"""ImageNet-style loading from a bucket, against torch's DataLoader with Pillow on bytes in memory."""

import io
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import PIL.Image

import asyncdata as ad
from benchmarks.server import serving
from benchmarks.shards import write_alike

BATCH, PER_SHARD, SHARDS, RUNS = 256, 1024, 8, 3


def rate(scale: float) -> Iterator[str]:
    photos, shards = make_photos(64) * (PER_SHARD // 64), max(1, round(SHARDS * scale))
    with tempfile.TemporaryDirectory() as folder:
        write_alike(Path(folder), "train", shards, "jpg", photos)
        with serving(Path(folder)):
            runs = [[batch_rate(_ours()), batch_rate(_torch(photos * shards))] for _ in range(RUNS)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    size = statistics.mean(map(len, photos))
    yield f"{ours:,.0f} JPEGs of {size / 1000:.0f} KB a second; torch {theirs:,.0f}"


def make_photos(count: int) -> list[bytes]:
    rng, photos = np.random.default_rng(0), []
    for _ in range(count):
        coarse = PIL.Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((500, 375))
        pixels = np.asarray(coarse) + rng.normal(0, 10, (375, 500, 1))
        PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            file := io.BytesIO(), "JPEG", quality=96
        )
        photos.append(file.getvalue())
    return photos


def batch_rate(batches: Iterable[object]) -> float:
    """Images a second, after the first two batches."""
    times = [time.perf_counter() for _ in batches]
    return (len(times) - 2) * BATCH / (times[-1] - times[1])


def _ours() -> ad.Loader:
    samples = ad.read("s3://photos/*.tar", shuffle_files=True) | ad.shuffle(1000)
    crops = samples | ad.decode(image=ad.Image(224, crop="random", flip=True))
    return ad.Loader(crops | ad.batch(BATCH) | ad.collate())


def _torch(photos: list[bytes]) -> Iterable[object]:
    from torch.utils.data import DataLoader

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return DataLoader(Crops(photos), BATCH, num_workers=cores)


class Crops:
    def __init__(self, photos: list[bytes]) -> None:
        self._photos = photos

    def __len__(self) -> int:
        return len(self._photos)

    def __getitem__(self, index: int) -> np.ndarray:
        image = PIL.Image.open(io.BytesIO(self._photos[index])).convert("RGB")
        image = image.resize((224, 224), PIL.Image.BILINEAR, _random_box(*image.size))
        return np.array(image.transpose(PIL.Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def _random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """A crop with the default `scale` and `ratio` of `Image`."""
    while True:
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down

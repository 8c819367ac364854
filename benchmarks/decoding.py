"""ImageNet-style loading from a bucket, against its decoder alone and torch's DataLoader on local bytes."""

import io
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image

import asyncdata as ad
from asyncdata.media.crops import random_box
from asyncdata.runtime.sizing import rank_cores
from benchmarks import server
from benchmarks.finding import Finding
from benchmarks.shards import tar_of

IMAGE = ad.Image(224, crop="random", flip=True)
BATCH, PER_SHARD, SHARDS, ROUNDS = 256, 1024, 8, 3


def measure(scale: float) -> Iterator[Finding]:
    photos, shards = _photos(64), max(1, round(SHARDS * scale))
    batches = shards * PER_SHARD // BATCH
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (first := folder / "0.tar").write_bytes(
            tar_of("jpg", ((n, photos[n % 64], n) for n in range(PER_SHARD)))
        )
        for shard in range(1, shards):
            (folder / f"{shard}.tar").hardlink_to(first)
        with server.serving(Path(name)):
            rounds = [
                [_rate(_ours()), _rate(_bare(photos, batches)), _rate(_torch(photos, batches))]
                for _ in range(ROUNDS)
            ]
    ours, bare, theirs = map(statistics.median, zip(*rounds, strict=True))
    yield Finding(
        f"Random crops of {statistics.mean(map(len, photos)) / 1000:.0f} KB JPEGs",
        f"{ours:,.0f} a second, {ours / bare:.0%} of bare threads' {bare:,.0f}; torch {theirs:,.0f}",
        "85% of bare threads",
        ours >= 0.85 * bare,
    )


def _photos(count: int) -> list[bytes]:
    rng, photos = np.random.default_rng(0), []
    for _ in range(count):
        coarse = PIL.Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((500, 375))
        pixels = np.asarray(coarse) + rng.normal(0, 10, (375, 500, 1))
        PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            file := io.BytesIO(), "JPEG", quality=96
        )
        photos.append(file.getvalue())
    return photos


def _rate(batches: Iterable[object]) -> float:
    """Images a second, after the first two batches."""
    times = [time.perf_counter() for _ in batches]
    return (len(times) - 2) * BATCH / (times[-1] - times[1])


def _ours() -> ad.Loader:
    samples = ad.read("s3://photos/*.tar", shuffle_files=True) | ad.shuffle(1000)
    return ad.Loader(samples | ad.decode(image=IMAGE) | ad.batch(BATCH) | ad.collate())


def _bare(photos: list[bytes], batches: int) -> Iterator[object]:
    def fill(number: int) -> None:
        for out, data in zip(np.empty((BATCH, *IMAGE.shape), np.uint8), itertools.cycle(photos)):
            IMAGE.decode(data, random.random, out)

    with ThreadPoolExecutor(rank_cores()) as pool:
        yield from pool.map(fill, range(batches))


def _with_pillow(data: bytes) -> np.ndarray:
    image = PIL.Image.open(io.BytesIO(data)).convert("RGB")
    image = image.resize(
        (224, 224), PIL.Image.BILINEAR, random_box(*image.size, IMAGE.scale, IMAGE.ratio, random.random)
    )
    return np.array(image.transpose(PIL.Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


class _Photos:
    def __init__(self, photos: list[bytes], count: int) -> None:
        self._photos, self._count = photos, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        return _with_pillow(self._photos[index % len(self._photos)])


def _torch(photos: list[bytes], batches: int) -> Iterable[object]:
    from torch.utils.data import DataLoader

    return DataLoader(_Photos(photos, batches * BATCH), BATCH, num_workers=rank_cores())

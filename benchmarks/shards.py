"""The tar shards that the benchmarks read."""

import random
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import asyncdata as ad
from benchmarks.server import Meter, serving

IMAGE_BYTES = 70_000
_IMAGE_SHARDS = 24


def write_tar(path: Path, extension: str, contents: Iterable[bytes], first: int = 0) -> None:
    """Write a sample with a class number for each of `contents`. Their keys count from `first`."""
    numbered = enumerate(contents, first)
    ad.write(({"__key__": f"{n:08}", extension: data, "cls": n % 1000} for n, data in numbered), path)


def write_alike(folder: Path, prefix: str, count: int, extension: str, contents: Iterable[bytes]) -> None:
    """Write `count` shards that are links to one file, which saves time and room."""
    first, *others = (folder / f"{prefix}-{number:05}.tar" for number in range(count))
    write_tar(first, extension, contents)
    for other in others:
        other.hardlink_to(first)


@dataclass(frozen=True)
class Images:
    """24,000 samples the size of photos, in batches of 256. `scale` shrinks shards, batches and buffers."""

    scale: float

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @property
    def steps(self) -> int:
        return -(-_IMAGE_SHARDS * self.scaled(1000) // self.scaled(256))

    def pipeline(self, buffer: int) -> ad.Pipeline:
        samples = ad.read("s3://images/*.tar", shuffle_files=True) | ad.shuffle(self.scaled(buffer))
        return samples | ad.batch(self.scaled(256))

    @contextmanager
    def serving(self) -> Iterator[Meter]:
        """Nothing decodes these images, so random bytes stand for them."""
        rng, each = random.Random(0), self.scaled(1000)
        with tempfile.TemporaryDirectory() as folder:
            for shard in range(_IMAGE_SHARDS):
                images = (rng.randbytes(round(IMAGE_BYTES * rng.uniform(0.8, 1.2))) for _ in range(each))
                write_tar(Path(folder, f"{shard:04}.tar"), "jpg", images, first=shard * each)
            with serving(Path(folder)) as meter:
                yield meter

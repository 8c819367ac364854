"""The images workload: WebDataset shards whose samples are the size of photos."""

import io
import random
import tarfile
from dataclasses import dataclass
from pathlib import Path

import asyncdata as ad

SHARDS = 24
IMAGE_BYTES = 70_000


@dataclass(frozen=True)
class Images:
    """24,000 samples in batches of 256. `scale` shrinks the shards, batches and buffers alike."""

    scale: float

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @property
    def per_shard(self) -> int:
        return self.scaled(1000)

    @property
    def samples(self) -> int:
        return SHARDS * self.per_shard

    @property
    def batch(self) -> int:
        return self.scaled(256)

    @property
    def steps(self) -> int:
        return -(-self.samples // self.batch)

    def pipeline(self, buffer: int) -> ad.Pipeline:
        return ad.read("s3://images/*.tar", shuffle_files=True) | ad.shuffle(buffer) | ad.batch(self.batch)

    def write(self, folder: Path) -> None:
        """Nothing here decodes an image, so random bytes stand for them."""
        rng = random.Random(0)
        for shard in range(SHARDS):
            with tarfile.open(folder / f"{shard:04}.tar", "w") as tar:
                for number in range(shard * self.per_shard, (shard + 1) * self.per_shard):
                    image = rng.randbytes(round(IMAGE_BYTES * rng.uniform(0.8, 1.2)))
                    for kind, data in {"jpg": image, "cls": b"%d" % rng.randrange(1000)}.items():
                        header = tarfile.TarInfo(f"{number:08}.{kind}")
                        header.size = len(data)
                        tar.addfile(header, io.BytesIO(data))

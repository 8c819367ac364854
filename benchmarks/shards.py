"""Many tar shards for the price of one: they are links to the same file."""

import random
import tarfile
from pathlib import Path


def write_alike(folder: Path, prefix: str, files: int, samples: int, size: int) -> None:
    """Write `files` shards of `samples` each. A sample is a class number and `size` random bytes."""
    rng = random.Random(0)
    with (first := folder / f"{prefix}-{0:05}.tar").open("wb") as file:
        for number in range(samples):
            for kind, data in {"bin": rng.randbytes(size), "cls": b"%d" % rng.randrange(1000)}.items():
                header = tarfile.TarInfo(f"{number:08}.{kind}")
                header.size = len(data)
                file.write(header.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % 512))
        file.write(bytes(1024))
    for shard in range(1, files):
        (folder / f"{prefix}-{shard:05}.tar").hardlink_to(first)

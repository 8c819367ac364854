"""Tar shards of samples with a class number."""

import random
import tarfile
from collections.abc import Iterable
from pathlib import Path


def tar_of(kind: str, samples: Iterable[tuple[int, bytes, int]]) -> bytes:
    """Each sample is its number, the bytes for the extension `kind`, and its class."""
    blocks = []
    for number, content, label in samples:
        for extension, data in {kind: content, "cls": b"%d" % label}.items():
            member = tarfile.TarInfo(f"{number:08}.{extension}")
            member.size = len(data)
            blocks += [member.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join([*blocks, bytes(2 * tarfile.BLOCKSIZE)])


def write_alike(folder: Path, prefix: str, files: int, samples: int, size: int) -> None:
    """Write `files` shards of `samples` with `size` random bytes each. They are links to the same file."""
    rng, first = random.Random(0), folder / f"{prefix}-{0:05}.tar"
    first.write_bytes(tar_of("bin", ((n, rng.randbytes(size), rng.randrange(1000)) for n in range(samples))))
    for shard in range(1, files):
        (folder / f"{prefix}-{shard:05}.tar").hardlink_to(first)

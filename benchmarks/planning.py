"""What a very large job costs each rank before its first byte, and the size of its state."""

import io
import random
import tarfile
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import asyncdata as ad
from asyncdata.loader.state_format import decode, encode
from asyncdata.order.dealer import Dealer
from asyncdata.order.randomness import permute
from asyncdata.order.shares import share
from benchmarks.finding import Finding

RANKS = 1024
FILES = 100_000


def measure(scale: float) -> Iterator[Finding]:
    ranks, files = max(2, round(RANKS * scale)), max(200, round(FILES * scale))
    sizes = np.random.default_rng(0).integers(50 << 20, 500 << 20, files)
    longest = max(_plan(sizes, ranks, rank) for rank in range(ranks))
    yield Finding(
        f"Planning for {ranks:,} ranks over {files:,} files",
        f"{1000 * longest:.1f} ms on the slowest rank",
        "under a second",
        longest < 1,
    )
    size = _state_size(ranks, files)
    yield Finding(f"The state of {ranks:,} ranks", f"{size:,} bytes", "under 1 MB", size < 1e6)


def _plan(sizes: np.ndarray, ranks: int, rank: int) -> float:
    began = time.perf_counter()
    for lane in Dealer(ranks, ranks, rank).mine:
        share(sizes, permute(0, len(sizes), np.arange(len(sizes))), lane, ranks)
    return time.perf_counter() - began


def _state_size(ranks: int, files: int) -> int:
    """One real rank's largest state, with its lane's position standing for every lane's."""
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        for file in range(-(-files // ranks) * 2):
            with tarfile.open(Path(name, f"{file:06}.tar"), "w") as tar:
                for number in range(rng.randrange(50, 150)):
                    header = tarfile.TarInfo(f"{number}.bin")
                    header.size = 10_000
                    tar.addfile(header, io.BytesIO(bytes(header.size)))
        pipeline = ad.read(f"{name}/*.tar", shuffle_files=True) | ad.shuffle(1000) | ad.batch(32)
        with ad.Loader(pipeline, rank=0, world_size=2) as loader:
            state = decode(max((loader.state_dict() for _ in loader), key=lambda s: len(s["asyncdata"])))
    at = dict.fromkeys(range(ranks), state.place.at[0])
    whole = replace(state.place, lanes=ranks, world_size=ranks, rank=None, at=at)
    return len(encode(replace(state, place=whole))["asyncdata"].encode())

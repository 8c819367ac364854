"""Speech-style loading from a bucket, against soundfile and soxr alone on bytes in memory."""

import io
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import soxr

import asyncdata as ad
from asyncdata.runtime.cores import rank_cores
from benchmarks.server import serving
from benchmarks.shards import write_alike

STORED_RATE, RATE, SECONDS = 44_100, 16_000, 10
BATCH, PER_SHARD, SHARDS, RUNS = 16, 128, 8, 3


def rate(scale: float) -> Iterator[str]:
    shards = max(1, round(SHARDS * scale))
    for extension in "wav", "flac", "mp3", "ogg":
        sounds = make_sounds(8, extension) * (PER_SHARD // 8)
        with tempfile.TemporaryDirectory() as folder:
            write_alike(Path(folder), "train", shards, extension, sounds)
            sources = ad.read("s3://sounds/*.tar"), ad.items([{extension: each} for each in sounds * shards])
            with serving(Path(folder)):
                runs = [
                    [
                        *(_speed(_ours(source, extension)) for source in sources),
                        _speed(_bare(sounds * shards)),
                    ]
                    for _ in range(RUNS)
                ]
        bucket, memory, bare = map(statistics.median, zip(*runs, strict=True))
        yield (
            f"{extension}: {bucket / bare:.0%} from the bucket and {memory / bare:.0%} from memory, "
            f"of the bare {bare:,.0f} s of sound a second"
        )


def make_sounds(count: int, extension: str) -> list[bytes]:
    rng, sounds = np.random.default_rng(0), []
    times = np.arange(SECONDS * STORED_RATE) / STORED_RATE
    for _ in range(count):
        tones = np.sin(2 * np.pi * np.outer(rng.uniform(100, 3000, 8), times)).mean(axis=0)
        samples = 0.8 * tones * np.sin(5 * times) + rng.normal(0, 0.003, len(times))
        soundfile.write(file := io.BytesIO(), samples, STORED_RATE, format=extension)
        sounds.append(file.getvalue())
    return sounds


def _speed(sounds: Iterable[np.ndarray]) -> float:
    """Seconds of sound a second, after the first two batches."""
    times = [time.perf_counter() for _ in sounds][2 * BATCH - 1 :]
    return (len(times) - 1) * SECONDS / (times[-1] - times[0])


def _ours(source: ad.Pipeline, extension: str) -> Iterator[np.ndarray]:
    for batch in source | ad.decode(audio=ad.Audio(RATE)) | ad.batch(BATCH):
        yield from (sample[extension] for sample in batch)


def _bare(sounds: list[bytes]) -> Iterator[np.ndarray]:
    def decode(data: bytes) -> np.ndarray:
        return soxr.resample(*soundfile.read(io.BytesIO(data), dtype="float32"), RATE, "HQ")

    with ThreadPoolExecutor(rank_cores()) as pool:
        yield from pool.map(decode, sounds)

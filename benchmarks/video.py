"""Random clips from videos in a bucket, against bare PyAV in threads on bytes in memory."""

import io
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np

import asyncdata as ad
from asyncdata.runtime.cores import rank_cores
from benchmarks.server import serving

VIDEOS, LENGTH, RATE, RUNS = 256, 60, 25, 3
FRAMES, SECONDS, SIZE = 16, 2, 224


def rate(scale: float) -> Iterator[str]:
    data, count = make_video(max(2 * SECONDS, round(LENGTH * scale))), max(4, round(VIDEOS * scale))
    clips = ad.decode(video=ad.Video(FRAMES, size=SIZE, seconds=SECONDS))
    with tempfile.TemporaryDirectory() as folder:
        (first := Path(folder, "0.mp4")).write_bytes(data)
        for number in range(1, count):
            os.link(first, first.with_stem(str(number)))
        with serving(Path(folder)) as meter:
            bucket = ad.files("s3://videos/*.mp4") | clips
            memory = ad.items([{"mp4": data}] * count) | clips
            runs = [[clip_rate(each) for each in (bucket, memory, _bare(data, count))] for _ in range(RUNS)]
            moved = meter.settle() / RUNS / count
    ours, in_memory, theirs = map(statistics.median, zip(*runs, strict=True))
    yield f"{ours:,.1f} clips a second from the bucket, {in_memory:,.1f} from memory; PyAV {theirs:,.1f}"
    yield f"{moved / 1e6:.2f} MB moved for a clip, {moved / len(data):.1%} of its file"


def make_video(seconds: int) -> bytes:
    """A pan over a texture at 640 by 360, with a key frame every 2 s."""
    coarse = np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)
    texture = av.VideoFrame.from_ndarray(coarse).reformat(640, 360).to_ndarray()
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        options = {"preset": "veryfast", "g": str(2 * RATE), "sc_threshold": "0"}
        stream = container.add_stream("libx264", RATE, options, width=640, height=360)
        for number in range(seconds * RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, 3 * number, axis=1))))
        container.mux(stream.encode())
    return file.getvalue()


def clip_rate(clips: Iterable[object]) -> float:
    start = time.perf_counter()
    return sum(1 for _ in clips) / (time.perf_counter() - start)


def _bare(data: bytes, count: int) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(rank_cores()) as pool:
        yield from pool.map(_clip, [data] * count)


def _clip(data: bytes) -> np.ndarray:
    with av.open(io.BytesIO(data), "r") as container:
        stream, scaler = container.streams.video[0], av.video.reformatter.VideoReformatter()
        stream.thread_count = 1
        start = random.randint(0, stream.frames - SECONDS * RATE)
        wanted = {start + int((part + 0.5) * SECONDS * RATE / FRAMES) for part in range(FRAMES)}
        container.seek(min(wanted) * av.time_base // RATE)
        frames = []
        for frame in container.decode(stream):
            if round(frame.time * RATE) in wanted:
                frames.append(scaler.reformat(frame, SIZE, SIZE, "rgb24", threads=1).to_ndarray())
                if len(frames) == FRAMES:
                    break
    return np.stack(frames)

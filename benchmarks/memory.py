"""How far a fresh process grows, beyond its size after `import asyncdata`."""

import gzip
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import asyncdata as ad
from benchmarks.server import SPAWN, Meter, Object, serving_objects
from benchmarks.shards import Images


def stalled(scale: float) -> Iterator[str]:
    """The loop stalls twice, so that read-ahead has all the time it wants."""
    images = Images(scale)
    with images.serving() as meter:
        grown = _growth(_consume, images, meter)
    yield f'{grown / 2**20:,.0f} MiB at the peak, with memory="256MiB"'


def listing(scale: float) -> Iterator[str]:
    """Keys have 56 characters and ETags 32, with 1,300 objects to a folder."""
    count = max(1, round(1_000_000 * scale))
    keys = (f"datasets/photos/train/n{n // 1300:08}/image-{n:013}.jpeg" for n in range(count))
    with serving_objects(dict.fromkeys(keys, Object(10_000, "0123456789abcdef" * 2, bytes(10_000)))):
        grown = _growth(_list, count)
    yield f"{grown / 1e6:.0f} MB at the peak, for {count:,} keys"


def open_files(scale: float) -> Iterator[str]:
    """Mixes of local sources with `shuffle_files`. Rows are 1 KB of text that compresses about fivefold."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    draw = np.random.default_rng(0)
    words = [draw.bytes(4).hex() for _ in range(300)]
    phrases = [" ".join(draw.choice(words, 12)) for _ in range(400)]
    picks = draw.integers(len(phrases), size=(max(300, round(32_000 * scale)), 10))
    rows = [{"text": " ".join(phrases[n] for n in row)} for row in picks]
    lines = [f"{json.dumps(row)}\n".encode() for row in rows]

    def parquet(group: int) -> bytes:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(rows), sink, compression="zstd", row_group_size=group)
        return bytes(sink.getvalue())

    cases = [
        ("Parquet files of one row group", 4, 8, "parquet", parquet(len(rows))),
        ("Parquet files of eight row groups", 4, 8, "parquet", parquet(len(rows) // 8)),
        ("gzip files", 40, 8, "jsonl.gz", gzip.compress(b"".join(lines), 1)),
        ("small files", max(2, round(1000 * scale)), 2, "jsonl", b"".join(lines[:300])),
    ]
    for what, sources, files, extension, content in cases:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(files):
                Path(folder, f"{number}.{extension}").write_bytes(content)
            threads = SPAWN.Value("i", 0)
            grown = _growth(_mix, folder, sources, threads)
        yield f"{grown / 1e6:,.0f} MB and {threads.value} threads, for {sources:,} sources of {files} {what}"


def _mix(folder: str, sources: int, threads: Any) -> None:
    mixed = ad.mix([ad.read(folder, shuffle_files=True) for _ in range(sources)])
    with ad.Loader(mixed | ad.batch(256), memory="64MiB") as loader:
        for _ in islice(loader, 300):
            threads.value = max(threads.value, threading.active_count())


def _consume(images: Images, meter: Meter) -> None:
    with ad.Loader(images.pipeline(1000), memory="256MiB") as loader:
        for _ in loader:
            if loader.step in (1, images.steps // 2):
                meter.settle()


def _list(count: int) -> None:
    with ad.Loader(ad.files("s3://loose/datasets/")) as loader:
        if len(loader) != count:
            raise AssertionError(f"{len(loader):,} keys were listed instead of {count:,}.")


def _growth(work: Callable[..., None], *arguments: Any) -> int:
    """The process is watched from outside, where its threads cannot delay a reading."""
    receiver, sender = SPAWN.Pipe(duplex=False)
    child = SPAWN.Process(target=_run, args=(sender, work, *arguments), daemon=True)
    child.start()
    sender.close()
    peak = start = receiver.recv()
    watched = psutil.Process(child.pid)
    while child.is_alive():
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.005)
    if child.exitcode:
        raise ChildProcessError(f"The measured process failed, with exit status {child.exitcode}.")
    return peak - start


def _run(start: Connection, work: Callable[..., None], *arguments: Any) -> None:
    start.send(psutil.Process().memory_info().rss)
    work(*arguments)

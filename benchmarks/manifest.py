"""How a fresh process starts on a manifest of very many files. The files themselves do not exist."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil

import asyncdata as ad
from asyncdata.storage.manifest import write_columns
from benchmarks.server import SPAWN

_SIZE, _STEP = 100_000, 1 << 20


def start(scale: float) -> Iterator[str]:
    """It takes 5.4 GB in the temporary folder."""
    count = max(1 << 12, round(100_000_000 * scale))
    with tempfile.TemporaryDirectory() as folder:
        _write(path := f"{folder}/photos.manifest", f"{folder}/photos/", count)
        for case in ("files", "Records"):
            with ProcessPoolExecutor(1, SPAWN) as fresh:
                seconds, grown = fresh.submit(_start, case, path, count).result()
            yield f"{case}: {seconds:.2f} s and {grown / 1e6:.0f} MB of anonymous memory, for {count:,} files"


def _write(path: str, root: str, count: int) -> None:
    def numbers(stop: int) -> Iterator[Any]:
        return (np.arange(first, min(first + _STEP, stop)) for first in range(0, stop, _STEP))

    def names(some: Any) -> Any:
        digits = (some[:, None] // 10 ** np.arange(8, -1, -1) % 10 + ord("0")).astype(np.uint8)
        return np.hstack([digits, np.tile(np.frombuffer(b".jpg", np.uint8), (len(some), 1))]).ravel()

    columns = {
        "names": map(names, numbers(count)),
        "name_borders": (13 * some for some in numbers(count + 1)),
        "versions": (np.full(len(some), ord("v")) for some in numbers(count)),
        "version_borders": numbers(count + 1),
        "sizes": (np.full(len(some), _SIZE) for some in numbers(count)),
        "ends": (_SIZE * (some + 1) for some in numbers(count)),
        "times": (np.zeros(len(some)) for some in numbers(count)),
        "empty": [],
        "markers": [],
    }
    summary = {"hash": "", "count": count, "bytes": count * _SIZE, "newest": 0, "place": "", "versions": ""}
    facts = {"has_indexes": False, "media": True, "versions": ""}
    header = {"root": root, "summary": summary, "expansions": [], "gzipped": [], "facts": facts}
    with open(path, "w+b") as output:
        write_columns(output, columns, header)


def _start(case: str, path: str, count: int) -> tuple[float, int]:
    """Up to a shuffled batch on one rank of 8,192, or to the length and the last record's origin."""

    def anonymous() -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    before, began = anonymous(), time.perf_counter()
    if case == "Records":
        (records := ad.Records(path)).origin(count - 1)
        assert len(records) == count
        return time.perf_counter() - began, anonymous() - before
    with ad.Loader(ad.files(path, shuffle=True) | ad.batch(256), rank=5, world_size=8192) as loader:
        next(iter(loader))
        return time.perf_counter() - began, anonymous() - before

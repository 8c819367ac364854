"""Parquet beside pyarrow: the bytes under a filter, and the rate from `batch_rows` to tensors."""

import io
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import asyncdata as ad
from benchmarks.server import serving

_FILTER = [("score", ">", 0.95)]


class _Counting(io.FileIO):
    count = 0

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        self.count += len(data)
        return data


def filtered(folder: Path, scale: float) -> Iterator[str]:
    rng, count = np.random.default_rng(0), max(100, round(100_000 * scale))
    texts = [rng.bytes(32).hex() for _ in range(count)]
    table = pa.table({"id": np.arange(count), "score": np.sort(rng.random(count)), "text": texts})
    pq.write_table(table, path := folder / "scores.parquet", row_group_size=count // 10)
    with _Counting(path) as file:
        rows = len(pq.read_table(file, filters=_FILTER))
    with serving(folder):
        for shuffle in False, True:
            pipeline = ad.read("s3://tables/scores.parquet", ad.Parquet(filters=_FILTER), shuffle=shuffle)
            with ad.Loader(pipeline) as loader:
                assert sum(1 for _ in loader) == rows
                fetched = loader.stats().stages[0].bytes
            yield (
                f"filtered, shuffle={shuffle}: {fetched / 1e6:.2f} of {path.stat().st_size / 1e6:.2f} MB, "
                f"{fetched / file.count:.2f} times pyarrow's"
            )


def _pyarrows(path: Path, size: int) -> Iterator[dict]:
    for batch in pq.ParquetFile(path).iter_batches(size):
        columns = zip(batch.schema.names, batch.columns, strict=True)
        yield {name: torch.from_numpy(column.to_numpy()) for name, column in columns}


def _ours(path: Path, size: int, shuffle: bool) -> Iterator[dict]:
    with ad.Loader(ad.read(path, ad.Parquet(batch_rows=size), shuffle=shuffle) | ad.collate()) as loader:
        yield from loader


def _rates(batches: Callable[[], Iterable[dict]]) -> tuple[float, float]:
    """Rows for each second of CPU time, and of the clock."""
    cpu, clock = time.process_time(), time.perf_counter()
    rows = sum(len(batch["f0"]) for batch in batches())
    return rows / (time.process_time() - cpu), rows / (time.perf_counter() - clock)


def to_tensors(folder: Path, scale: float) -> Iterator[str]:
    rng, count = np.random.default_rng(0), max(1000, round(2_000_000 * scale))
    table = pa.table({f"f{n}": rng.random(count, np.float32) for n in range(20)})
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # pyarrow's are not copied.
    for group, size in (100_000, 4096), (100_000, 256), (10_000, 1024), (1 << 20, 4096):
        pq.write_table(table, path := folder / "floats.parquet", row_group_size=group)
        ways = [partial(_pyarrows, path, size), *(partial(_ours, path, size, each) for each in (False, True))]
        rounds = [list(map(_rates, ways)) for _ in range(5)]
        theirs, *ours = (
            [*map(statistics.median, zip(*way, strict=True))] for way in zip(*rounds, strict=True)
        )
        for name, (cpu, clock) in zip(("in order", "shuffled"), ours, strict=True):
            yield (
                f"groups of {group:,}, batches of {size:,}, {name}: {cpu / 1e6:.1f} M rows a CPU second, "
                f"{cpu / theirs[0]:.0%} of pyarrow's, and {clock / theirs[1]:.0%} by the clock"
            )


def tables(scale: float) -> Iterator[str]:
    for measure in filtered, to_tensors:
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(Path(folder), scale)

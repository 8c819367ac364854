"""The time that agreeing on `uneven` adds to a step, with real ranks under gloo."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import asyncdata as ad
from benchmarks.finding import Finding
from benchmarks.server import SPAWN

RANKS = 2
RUNS = 5


def measure(scale: float) -> Iterator[Finding]:
    from torch import distributed, multiprocessing

    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    results = SPAWN.SimpleQueue()
    multiprocessing.spawn(_rank, (store.port, max(10, round(2000 * scale)), results), RANKS)
    millis = results.get()
    for uneven in ("repeat", "stop"):
        added = millis[uneven] - millis["allow"]
        yield Finding(
            f"Agreeing on uneven={uneven!r}, {RANKS} ranks",
            f"{millis[uneven]:.3f} ms a step, against {millis['allow']:.3f} ms without: {added:.3f} ms more",
            "under 1 ms more",
            added < 1,
        )


def _rank(rank: int, port: int, steps: int, results: Any) -> None:
    from torch import distributed

    store = distributed.TCPStore("127.0.0.1", port)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    runs = [{uneven: _step(uneven, steps) for uneven in ("allow", "repeat", "stop")} for _ in range(RUNS)]
    if not rank:
        results.put({uneven: statistics.median(run[uneven] for run in runs) for uneven in runs[0]})
    distributed.destroy_process_group()


def _step(uneven: str, steps: int) -> float:
    """The mean milliseconds of a step that does nothing but an all-reduce."""
    import torch

    # The filter keeps the loader from knowing that the ranks end together.
    pipeline = ad.items(range(8 * RANKS * steps)) | ad.filter(lambda _: True) | ad.batch(8)
    value, times = torch.zeros(1), []
    with ad.Loader(pipeline, uneven=uneven) as loader:
        for _ in loader:
            torch.distributed.all_reduce(value)
            times.append(time.perf_counter())
    return 1000 * (times[-1] - times[0]) / (steps - 1)

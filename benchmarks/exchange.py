"""What it costs to keep the ranks of a group in step, through a store that is some way off."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import asyncdata as ad

RANKS = 4
BATCHES = 4000
ROUND_TRIP = 0.0023
ROUND_TRIPS = {"set": 0, "append": 0, "get": 2, "multi_get": 2}
"""The calls of a TCPStore that do not take one. It waits for a key before it gets it."""


class DistantStore:
    """Notes each call, and delays it as the network would."""

    def __init__(self, store: Any, calls: list[str]) -> None:
        self._store, self._calls, self.timeout = store, calls, store.timeout

    def clone(self) -> "DistantStore":
        return DistantStore(self._store, self._calls)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._calls.append(name)
            result = getattr(self._store, name)(*arguments)
            time.sleep(ROUND_TRIP * ROUND_TRIPS.get(name, 1))
            return result

        return call


@dataclass(eq=False)
class Group:
    store: DistantStore
    number: int

    def rank(self) -> int:
        return self.number

    def size(self) -> int:
        return RANKS

    def get_group_store(self) -> DistantStore:
        return self.store


def iterate(batches: int, options: dict[str, Any], group: Group) -> int:
    pipeline = ad.items(range(8 * RANKS * batches)) | ad.filter(lambda n: True) | ad.batch(8)
    with ad.Loader(pipeline, group=group, **options) as loader:
        return sum(1 for _ in loader)


def exchange(scale: float) -> Iterator[str]:
    from torch.distributed import HashStore

    batches = max(10, int(BATCHES * scale))
    cases: list[tuple[int, dict[str, Any]]] = [
        (batches, {"uneven": "repeat"}),
        (batches, {"uneven": "stop"}),
        (batches, {"steps_per_epoch": batches}),
        (batches, {"uneven": "repeat", "global_batch": 8 * RANKS, "lanes": RANKS}),
        (batches // 10, {"uneven": "repeat", "prefetch": 0}),
    ]
    for count, options in cases:
        calls: list[str] = []
        store, began = DistantStore(HashStore(), calls), time.perf_counter()
        with ThreadPoolExecutor(RANKS) as pool:
            total = sum(pool.map(partial(iterate, count, options), [Group(store, n) for n in range(RANKS)]))
        rate = total / RANKS / (time.perf_counter() - began)
        yield f"{options}: {len(calls) / total:.3f} calls for each rank and batch, {rate:,.0f} batches/s"

"""The traffic on a group's store, with real loaders as the ranks and a store that counts."""

import asyncio
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import asyncdata as ad
from benchmarks.finding import Finding


class Traffic(NamedTuple):
    """`calls` and `bytes` are for one rank and step."""

    calls: float
    bytes: float
    most_keys: int
    keys_left: int


def measure(scale: float) -> Iterator[Finding]:
    few, many = max(20, round(50 * scale)), max(80, round(200 * scale))
    first = None
    for ranks in (4, max(8, round(32 * scale)), max(16, round(256 * scale))):
        short, long = (asyncio.run(_simulate(ranks, steps)) for steps in (few, many))
        first = first or long
        yield Finding(
            f"Store traffic, {ranks} ranks",
            f"{long.calls:.1f} calls and {long.bytes:,.0f} bytes for each rank and step; at most "
            f"{short.most_keys} keys in {few} steps and {long.most_keys} in {many}; {long.keys_left} left",
            "calls and bytes at most twice those of 4 ranks, no more keys in a longer run, and none left",
            long.calls <= 2 * first.calls
            and long.bytes <= 2 * first.bytes
            and long.most_keys <= short.most_keys + 3  # An exchange's keys may overlap with the next one's.
            and not long.keys_left,
        )


async def _simulate(ranks: int, steps: int) -> Traffic:
    store, together = _Store(), asyncio.Barrier(ranks)
    marks: list[tuple[int, int]] = []

    async def train(rank: int) -> None:
        pipeline = ad.items(range(4 * ranks * steps)) | ad.shuffle(16) | ad.batch(4)
        async with ad.Loader(pipeline, group=_Group(rank, ranks, store), uneven="repeat") as loader:
            async for _ in loader:
                if not await together.wait():  # It stands for the all-reduce.
                    marks.append((store.calls, store.bytes))

    await asyncio.gather(*map(train, range(ranks)))
    # The ends are left out: the greeting is paid once, and the loaders run ahead.
    calls, sent = (
        (late - early) / ranks / (steps - 10) for early, late in zip(marks[4], marks[-6], strict=True)
    )
    return Traffic(calls, sent, store.most_keys, store.num_keys())


class _Store:
    """Passes calls on to one of torch's stores, and counts them and the bytes of their keys and values."""

    timeout = timedelta(minutes=5)

    def __init__(self) -> None:
        from torch.distributed import HashStore

        self.calls = self.bytes = self.most_keys = 0
        self._inner, self._changed = HashStore(), threading.Condition()
        self.num_keys = self._inner.num_keys

    def clone(self) -> "_Store":
        return self

    def wait(self, keys: list[str], _: timedelta) -> None:
        with self._changed:
            self._count(*keys)
            self._changed.wait_for(lambda: self._inner.check(keys))

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            with self._changed:
                result = getattr(self._inner, name)(*arguments)
                self._count(*arguments, result)
                if name in ("set", "compare_set"):
                    self._changed.notify_all()
                return result

        return call

    def _count(self, *parts: Any) -> None:
        self.calls += 1
        self.bytes += sum(len(part if isinstance(part, bytes) else str(part)) for part in parts if part)
        self.most_keys = max(self.most_keys, self.num_keys())


@dataclass(eq=False)
class _Group:
    _rank: int
    _size: int
    _store: _Store

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def get_group_store(self) -> _Store:
        return self._store

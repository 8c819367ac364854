"""Anything with a length and indexing."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar, overload
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from asyncdata import checks
from asyncdata.errors import StateError, warn
from asyncdata.order.randomness import Ints, draw, order_keys, permute
from asyncdata.order.shares import spread
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin, shifted
from asyncdata.pipeline.context import RunContext, differ
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Downloader, Kind, Operator, Part, operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.source_info import snapshot_in
from asyncdata.pipeline.supply import FirstLanes, Supply, WholeRounds
from asyncdata.runtime.executor import Step
from asyncdata.runtime.functions import is_async
from asyncdata.runtime.seeds import Seed
from asyncdata.runtime.sizing import MOST_BYTES, MOST_ITEMS, ChunkSizer, weigh
from asyncdata.sources import map_style, tables
from asyncdata.sources.copies import Copier, all_immutable
from asyncdata.sources.dealing import deal
from asyncdata.sources.digest import digest, digest_together
from asyncdata.sources.kept_files import keep_bytes
from asyncdata.sources.records import (
    Records,
    RecordWindow,
    at_snapshot,
    catalog_of,
    is_records,
    read_records,
    settled_catalog,
    takes_latest,
)
from asyncdata.sources.samplers import Indexes, SeededSampler, is_fixed

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_ROUNDS_PER_EPOCH = 1000
_RECORD_TASKS = 8
"""Each reads its records concurrently. More would be shorter, and merge fewer neighbours."""


class Indexable(Protocol[T_co]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> T_co: ...


@overload
def items(
    data: Indexable[T],
    *,
    shuffle: bool = False,
    sampler: Iterable[int] | None = None,
    weights: Iterable[float] | None = None,
    concurrency: int = 1,
) -> Pipeline[T]: ...


@overload
def items(data: Indexable[T], *, sampler: Iterable[list[int]], concurrency: int = 1) -> Pipeline[list[T]]: ...


@overload
def items(
    data: Mapping[str, Any],
    *,
    shuffle: bool = False,
    sampler: Iterable[int] | None = None,
    weights: Iterable[float] | None = None,
    concurrency: int = 1,
) -> Pipeline[dict[str, Any]]: ...


def items(
    data: Any,
    *,
    shuffle: bool = False,
    sampler: Iterable[Any] | None = None,
    weights: Iterable[float] | None = None,
    concurrency: int = 1,
) -> Pipeline[Any]:
    """The items of a list, array, tensor or map-style dataset, or the rows of a table.

    Containers and arrays that `data` keeps are given as copies, so later stages may change them.

    Args:
        data: Anything with `len` and indexing from 0. A pandas, Arrow or Polars table, or a dict of columns,
            gives each row as a dict.
        shuffle: Give them in a new random order each epoch. It needs no memory.
        sampler: Gives the indexes of a whole epoch, for all ranks: a torch sampler, or a list. It is seeded
            from the loader's seed, and its `set_epoch` is called. With a batch sampler, each item is a list.
        weights: One for each item. An epoch is then as many draws by weight as there are items, with
            replacement.
        concurrency: The most lookups in flight. A dataset's `__getitem__` runs in threads. `Records`
            needs none: it reads ahead as far as `memory` allows.
    """
    map_style.check_map_style(data)
    tables.check_columns(data)
    if bool(shuffle) + (sampler is not None) + (weights is not None) > 1:
        raise ValueError("items takes only one of shuffle, sampler and weights, as each sets the order.")
    source = Items(
        data,
        bool(shuffle),
        None if sampler is None else SeededSampler.of(sampler),
        None if weights is None else _checked_weights(weights, tables.row_count(data)),
        checks.whole("items' concurrency", concurrency),
    )
    if tables.reader(data):
        return Pipeline(Node(source))
    look_up = _LookUpRecords if is_records(data) else _LookUp
    return Pipeline(Node(look_up(whole=source), (Node(source),)))


def _checked_weights(given: Any, size: int) -> NDArray[np.float64]:
    if isinstance(given, Mapping | Set):
        raise TypeError("items' weights must be a list or an array, with one number for each item.")
    weights = np.array(checks.shares("items' weights", given))
    if len(weights) != size:
        raise ValueError(f"items needs one weight for each of its {size:,} items, not {len(weights):,}.")
    return weights


@operator
class Items(Operator):
    """A position is the number of items that the lane has given. For a dataset it gives only the indexes."""

    name = "items"
    kind = Kind.SOURCE
    data: Any
    shuffle: bool = False
    sampler: SeededSampler | None = None
    weights: NDArray[np.float64] | None = None
    concurrency: int = 1

    async def run(self, ctx: RunContext, state: Json) -> Chunks:
        data, threads = self.data, ctx.resources.threads
        (pick, size), step = await self.picker(ctx), MOST_ITEMS
        if not (read := tables.reader(data)):
            data, read = range(len(data)), tables.by_index
        if type(data) is not range:
            step = await threads.run(_rows_per_chunk, read, data, ctx.memory)
        async for places, after in deal(ctx, size, self.shuffle, state, step):
            indexes = pick(places)
            origins = await threads.run(origins_of, self.data, indexes) if ctx.origins else None
            if isinstance(indexes[0], list):  # A batch sampler's are few for their rows.
                for k, batch in enumerate(indexes):
                    yield Chunk(
                        [await threads.run(copied_rows, read, data, batch)],
                        partial(shifted, after, k),
                        origins and [origins[k]],
                    )
            elif read is not tables.by_index:
                yield Chunk(await threads.run(copied_rows, read, data, indexes), after, origins)
            else:
                rows = read(data, indexes)
                if not (type(data) is range or all_immutable(rows)):
                    rows = await threads.run(Copier().unshared, rows)
                yield Chunk(rows, after, origins)

    def _open_records(self) -> None:
        catalog = settled_catalog(self.data)
        if (cost := catalog.costly) and self.random and len(catalog) > len(catalog.listing):
            warn(
                f"Each lookup in {self.data!r} reads a whole {cost}, so a random order is slow. Use "
                "read(urls, shuffle=True) with shuffle."
            )

    async def picker(self, ctx: RunContext) -> tuple[Callable[[Sequence[int]], Sequence[Any]], int]:
        """What gives the indexes at some places of the epoch, and the number of places."""
        if isinstance(self.data, Records):
            await ctx.resources.threads.run(self._open_records)
        size = tables.row_count(self.data)
        if self.sampler:
            order = await _sampled(ctx, self.sampler, size)
            return order.at, len(order.drawn.result())
        if self.weights is not None:
            edges = np.cumsum(self.weights / self.weights.max())
            return partial(_weighted, ctx.key("order"), edges / edges[-1]), size
        return lambda places: places, size

    def describe(self, replayed: bool) -> dict[str, Json]:
        described: dict[str, Json] = {"length": tables.row_count(self.data), "shuffle": self.shuffle}
        if self.sampler:
            described["sampler"] = True
        if self.weights is not None:
            described["weights"] = hashlib.blake2b(self.weights.astype("<f8").data, digest_size=6).hexdigest()
        if isinstance(self.data, Records) and (versions := catalog_of(self.data).versions):
            described["versions"] = versions
        if isinstance(self.data, Records):
            described["sampled_bytes"] = [*catalog_of(self.data).sampled]
            if snapshot := catalog_of(self.data).snapshot:
                described["layout"] = snapshot
        return described

    @property
    def takes_latest(self) -> bool:
        return isinstance(self.data, Records) and takes_latest(self.data)

    def reopened(self, saved: Sequence[Json]) -> AbstractContextManager[None]:
        if isinstance(self.data, Records) and (now := catalog_of(self.data).snapshot):
            for then in filter(None, map(snapshot_in, saved)):
                if then["table"] == now["table"]:  # A sampler or weights were made for the open version.
                    return at_snapshot(self.data, then, not self.sampler and self.weights is None)
        return super().reopened(saved)

    def restate(self, saved: dict[str, Json], may_renumber: bool) -> dict[str, Json]:
        """Files' versions say something only while the files lie in the same place."""
        if not isinstance(self.data, Records):
            return saved
        sampled, before = catalog_of(self.data).sampled, saved.get("sampled_bytes", [])
        if isinstance(before, list) and not differ(before, sampled):  # Not every store gives every sample.
            saved = saved | {"sampled_bytes": [*sampled]}
        then, now = saved.get("versions"), catalog_of(self.data).versions
        if then and now and then.partition(":")[0] == now.partition(":")[0]:
            return saved
        moved = {name: value for name, value in saved.items() if name != "versions"}
        return moved | ({"versions": now} if now else {})

    def content(self) -> str | None:
        read = tables.reader(self.data) or (tables.by_index if _is_plain_array(self.data) else None)
        rows = digest_together(read(self.data, spread(tables.row_count(self.data)))) if read else None
        rows = catalog_of(self.data).content if isinstance(self.data, Records) else rows
        return digest([rows, self.sampler.content()]) if self.sampler else rows

    def length(self, ctx: RunContext) -> int:
        sampled = self.sampler.length(ctx.key("order"), _sampler_epoch(ctx)) if self.sampler else None
        return len(range(ctx.lane, tables.row_count(self.data) if sampled is None else sampled, ctx.lanes))

    async def supply(self, ctx: RunContext) -> Supply | None:
        if self.sampler and self.random:  # Its rounds may differ in length.
            return None
        size = await ctx.resources.threads.run(self.length, replace(ctx, lane=0, lanes=1))
        plain = tables.reader(self.data) and not self.sampler and self.weights is None
        return _Rows(size, self) if plain else FirstLanes(size)

    def check_unconfirmed(self) -> None:
        if tables.has_labels(self.data):
            raise StateError(
                "The state is from a release that read this pandas column by label, and it is now read by "
                "position. To finish that epoch, use items(column.sort_index())."
            )

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return True

    @property
    def random(self) -> bool:
        if self.sampler:
            return not is_fixed(self.sampler.sampler)
        return self.shuffle or self.weights is not None


@dataclass(frozen=True)
class _Rows(FirstLanes):
    """Rows in memory, of which many short rounds are copied in one call."""

    source: Items

    async def whole_rounds(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> WholeRounds | None:
        return await ctx.resources.threads.run(self._copied, ctx, rounds.tolist(), lanes.tolist())

    def _copied(self, ctx: RunContext, rounds: list[int], lanes: list[int]) -> WholeRounds | None:
        data, read = self.source.data, tables.reader(self.source.data)
        assert read
        room, ends = _rows_per_chunk(read, data, ctx.memory), []
        indexes: list[int] = []
        for key, lane in zip(order_keys(ctx.seed, ctx.epoch, ctx.rounds, rounds), lanes, strict=True):
            places = range(lane, self.count, ctx.lanes)
            if len(indexes) + len(places) > room:
                break
            indexes += permute(key, self.count, np.array(places)).tolist() if self.source.shuffle else places
            ends.append(len(indexes))
        if not ends:
            return None
        origins = origins_of(data, indexes) if ctx.origins else []
        return WholeRounds(copied_rows(read, data, indexes), origins, ends, lambda _, given: [given])


@display.arguments.register
def _arguments_of_items(source: Items) -> dict[str, Any]:
    return {**display.field_values(source), "sampler": source.sampler and source.sampler.sampler}


@operator
class _LookUp(Part, Mapper):
    """A dataset's lookups, as the first stage of a segment."""

    name = "items"
    kind = Kind.TRANSPARENT
    ordered = needs_cores = True
    on_error = "raise"
    whole: Items = field(kw_only=True)

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        data = self.whole.data
        bulk = map_style.looks_up_many(data)
        fn = partial(map_style.look_up_many, data) if bulk else partial(map_style.look_up, data)
        if is_async(data.__getitem__):
            fn, bulk = partial(map_style.await_look_up, data), False
        return Step(id(self), self.name, fn, self.whole.concurrency, bulk=bulk)


@operator
class _LookUpRecords(_LookUp, Downloader):
    """Reads on the lane's own loop, and needs no other cores."""

    needs_cores = False

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        fn = partial(read_records, self.whole.data, ctx.resources, ctx.meter)
        return Step(id(self), self.name, fn, _RECORD_TASKS, bulk=True)

    async def supply(self, ctx: RunContext, source: Node) -> Supply | None:
        catalog = await ctx.resources.threads.run(catalog_of, self.whole.data)
        await keep_bytes(ctx, catalog.listing, catalog.read.storage(ctx.resources))
        return await super().supply(ctx, source)

    def sizer(self, ctx: RunContext) -> ChunkSizer:
        return RecordWindow(self.whole.data, ctx.memory // 2)


def origins_of(data: Any, indexes: Sequence[Any]) -> list[Origin]:
    """One for each index, or for each list of indexes from a batch sampler."""
    if len(indexes) and isinstance(indexes[0], list):
        return [origins_of(data, batch) for batch in indexes]
    if isinstance(data, Records):
        return [(data.origin(int(index)),) for index in indexes]
    return [((None, int(index)),) for index in indexes]


def _is_plain_array(data: Any) -> bool:
    """Another subclass may have its own indexing."""
    return tables.is_array(data) and type(data).__module__.partition(".")[0] in ("numpy", "torch")


def _rows_per_chunk(read: tables.Reader, data: Any, memory: int) -> int:
    """Rows become copies, so a chunk of large ones must be short. A lane holds several, of each source."""
    rows = read(data, spread(tables.row_count(data)))
    return max(1, min(MOST_ITEMS, min(MOST_BYTES, memory // 64) // max(map(weigh, rows), default=1)))


def copied_rows(read: tables.Reader, data: Any, indexes: Sequence[Any]) -> list[Any]:
    if len(indexes) and isinstance(indexes[0], list):  # From a batch sampler.
        return [copied_rows(read, data, batch) for batch in indexes]
    return Copier().unshared(read(data, indexes))


def _weighted(key: int, edges: NDArray[np.float64], places: Sequence[int]) -> list[int]:
    points = (draw(key, np.asarray(places)) >> np.uint64(11)) * 2.0**-53
    return list(np.searchsorted(edges, points, side="right").tolist())


@dataclass
class _SampledOrder:
    drawn: "Future[Indexes]"

    def at(self, places: Sequence[int]) -> Sequence[Any]:
        order = self.drawn.result()
        return tables.by_index(order, places) if isinstance(order, list) else order[places].tolist()


def _sampler_epoch(ctx: RunContext) -> int:
    epoch = ctx.epoch
    for number in ctx.rounds:  # A sampler that seeds itself must give a new order in each round too.
        epoch = (epoch * _ROUNDS_PER_EPOCH + number) % (1 << 31)
    return epoch


async def _sampled(ctx: RunContext, sampler: SeededSampler, size: int) -> _SampledOrder:
    """The sampler's order for this epoch and round. The lanes of a process share it while they use it."""
    key, epoch, threads = ctx.key("order"), _sampler_epoch(ctx), ctx.resources.threads
    orders: WeakValueDictionary[int, _SampledOrder]
    orders = ctx.resources.shared((_sampled, id(sampler)), WeakValueDictionary)
    order = orders.get(key)
    if order is None or (order.drawn.done() and order.drawn.exception()):
        order = orders[key] = _SampledOrder(threads.submit(sampler.order, key, epoch, size))
    await threads.run(order.drawn.result)  # Cancelling one lane must not cancel it for the others.
    return order

"""Items into lists, and lists back into items."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from itertools import accumulate, chain, groupby, pairwise
from time import monotonic
from typing import Any, TypeVar

import numpy as np

from asyncdata import checks
from asyncdata.errors import name_sample, warn
from asyncdata.pipeline.chunks import Chunks, Json, Origin
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import listed, records_of
from asyncdata.pipeline.pipeline import Pipeline, Stage
from asyncdata.pipeline.segment import Batcher
from asyncdata.pipeline.upstream import Upstream, at, within_next
from asyncdata.runtime.functions import pull
from asyncdata.sources.copies import as_given

T = TypeVar("T")


class Gathering(Stage[Any, list[Any]]):
    """A stage that gives lists of its input's items. It exists for type checkers."""

    def __call__(self, source: Pipeline[T], /) -> Pipeline[list[T]]:
        return super().__call__(source)


def batch(size: int, *, drop_last: bool = False, timeout: float | None = None) -> Gathering:
    """Gather items into lists of `size`. A lane's last list may be shorter, unless `drop_last` drops it.

    With `timeout`, a list also leaves short once its first item has waited so many seconds. As with
    `ordered=False`, that has no effect where a later stage or another rank needs the same lists again,
    and a warning says so.
    """
    if timeout is not None:
        timeout = checks.positive("batch's timeout", timeout)
        if drop_last:
            raise ValueError("batch's timeout gives short lists, and drop_last forbids them. Pass only one.")
    return Gathering(_Batch(checks.whole("batch's size", size), bool(drop_last), timeout))


@operator
class _Batch(Batcher):
    name = "batch"

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        count = lacking = 0
        if source.quota:
            source.quota.follow(lambda outputs: outputs * self.size - lacking)
        # Nothing replays the lists of a live stream.
        timeout = self.timeout if self._may_vary(ctx) or source.node.only_live else None
        if self.timeout and not (timeout or ctx.dry):
            warn(
                f"The timeout of {self!r} has no effect, as a later stage or another rank needs the same "
                "lists again. Put batch after stages such as shuffle, and give each rank its own lanes."
            )
        async with aclosing(self._timed(source, timeout) if timeout else self.batches(source)) as lists:
            async for batches in lists:
                ends = range(count + len(batches[0]), source.count + 1, self.size)[: len(batches)]
                lacking += self.size - len(batches[-1])
                log = source.origins
                origins = log and [listed(log.between(*edges)) for edges in pairwise([count, *ends])]
                count = ends[-1]
                yield source.output(batches, at(ends), origins=origins)
                del batches

    def _may_vary(self, ctx: RunContext) -> bool:
        """A later journal is no obstacle: a list that differs after a resume is a new call."""
        return not (ctx.replayed or ctx.shared or ctx.dry)

    async def _timed(self, source: Upstream, timeout: float) -> AsyncGenerator[list[list[Any]], None]:
        """Like `batches`. A short list comes alone."""
        size = self.size
        source.run_ahead(size)  # So that a slow reader alone makes no list short.
        held: list[Any] = []
        deadline = 0.0
        while True:
            if held and not await source.wait(deadline - monotonic()):
                yield [held]
                held = []
            if (items := await anext(source, None)) is None:
                break
            if not held or len(held) + len(items) >= size:
                deadline = monotonic() + timeout
            held += items
            if whole := len(held) - len(held) % size:
                batches = [held[start : start + size] for start in range(0, whole, size)]
                del held[:whole], items
                yield batches
                del batches
        if held:
            yield [held]

    def demand(self, ctx: RunContext) -> Demand:
        if self.timeout and self._may_vary(ctx):  # An item's number does not tell its list.
            return Demand()
        demand = ctx.demand
        rows, limit = self.size if demand.stacked else 0, demand.limit and demand.limit * self.size
        return Demand(demand.kept, demand.span * self.size, rows=rows, limit=limit)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"size": self.size, "drop_last": self.drop_last} if replayed else {}

    def length(self, ctx: RunContext, source: Node) -> int | None:
        if self.timeout or (count := source.length(ctx)) is None:
            return None
        return count // self.size if self.drop_last else -(-count // self.size)


class Flattening(Stage[Any, Any]):
    """A stage that gives the parts of its input's items. It exists for type checkers."""

    def __call__(self, source: Pipeline[Iterable[T]], /) -> Pipeline[T]:
        return super().__call__(source)


def unbatch() -> Flattening:
    """Give the items of each list, tuple, array or other iterable, one by one."""
    return Flattening(Unbatch())


@operator
class Unbatch(Operator):
    """Its state is how many items of the next list have been delivered."""

    name = "unbatch"
    kind = Kind.BUFFERING

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        delivered, count = state or 0, 0
        async for items in source:
            for in_memory, run in groupby(items, is_in_memory):
                if in_memory:
                    groups = list(run)
                    if flat := list(chain.from_iterable(groups))[delivered:]:
                        ends = [0, *accumulate(map(len, groups))]
                        locate = partial(_locate, count, ends, delivered)
                        origins = None
                        if log := source.origins:
                            parts = map(self._parts, log.between(count, source.count), map(len, groups))
                            origins = list(chain.from_iterable(parts))[delivered:]
                        yield source.output(flat, locate, within_next(locate), origins)
                    delivered, count = 0, count + len(groups)
                    continue
                for group in run:
                    async with aclosing(_stream(ctx, source, group, count, delivered)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                    delivered, count = 0, count + 1
            source.forget(count)

    def _parts(self, origin: Origin, size: int) -> list[Origin]:
        """The origins of the `size` items of one list."""
        return origin if isinstance(origin, list) and len(origin) == size else [records_of(origin)] * size

    def witness(self, state: Json) -> Json:
        return state


def is_in_memory(group: Any) -> bool:
    if isinstance(group, list | tuple):
        return True
    is_array = isinstance(group, np.ndarray) or type(group).__module__ == "torch"
    return is_array and bool(getattr(group, "ndim", 0))


def check_iterable(group: Any) -> None:
    if isinstance(group, Mapping | str | bytes) or not isinstance(group, Iterable | AsyncIterable):
        raise TypeError(f"Expected a list of items, not the {type(group).__name__} {name_sample(group)}.")


def _locate(count: int, ends: list[int], delivered: int, k: int) -> tuple[Json, int]:
    index = bisect_left(ends, delivered + k)
    if ends[index] == delivered + k:
        return 0, count + index
    return delivered + k - ends[index - 1], count + index - 1


async def _stream(ctx: RunContext, source: Upstream, group: Any, count: int, delivered: int) -> Chunks:
    """The items of one iterable, which may be slow or endless."""
    check_iterable(group)
    seen = 0
    lists = pull(
        group if isinstance(group, AsyncIterable) else lambda: group, ctx.resources.threads, as_given
    )
    async with aclosing(lists):
        async for items in lists:
            seen += len(items)
            if new := items[max(0, len(items) - (seen - delivered)) :]:
                locate = at([count] * len(new), range(seen - len(new) + 1, seen + 1))
                origins: list[Origin] | None = source.origins and [records_of(source.origins[count])] * len(
                    new
                )
                yield source.output(new, locate, within_next(locate), origins)

"""Gathering items by key."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, overload

from asyncdata import checks
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import flattened
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.type_variables import In, Out
from asyncdata.pipeline.upstream import Upstream
from asyncdata.runtime.functions import around
from asyncdata.stages.map import Measure, Resource, check_resource

_AGE_IN_BUFFERS, _LEAST_AGE = 16, 1024


@overload
def group(
    key: Callable[[In], Out], size: int | None = None, *, buffer: int = ..., resource: None = None
) -> Stage[In, tuple[Out, list[In]]]: ...
@overload
def group(
    key: Callable[[In, Any], Out], size: int | None = None, *, buffer: int = ..., resource: Resource
) -> Stage[In, tuple[Out, list[In]]]: ...
def group(
    key: Callable[..., Any],
    size: int | None = None,
    *,
    buffer: int = 10_000,
    resource: Resource | None = None,
) -> Stage[Any, Any]:
    """Give `(key, items)` for the items of a lane that have the same `key(item)`.

    Args:
        key: It must give something hashable.
        size: A group is given as soon as it has so many items.
        buffer: When so many items wait, the oldest group is given as it is. So is one that has waited for
            16 times as many inputs, and at least 1,024, which bounds what a resume reads again, and
            what `strict=False` may repeat.
        resource: As in `map`, for `key`.
    """
    check_resource("group's resource", resource)
    checks.function("group's key", key)
    whole = _Group(
        key,
        None if size is None else checks.whole("group's size", size),
        checks.whole("group's buffer", buffer),
    )
    return Stage(Measure(around(key, None, _hashable), resource=resource, whole=whole), whole)


def _hashable(item: Any, key: Any) -> Any:
    if getattr(key, "ndim", None) is not None and hasattr(key, "tolist"):  # A tensor hashes by its identity.
        key = key.tolist()
    if type(key) in (list, tuple):
        key = tuple(_hashable(item, part) for part in key)
    hash(key)
    return key


@operator
class _Group(Operator):
    """Its state is `[inputs read, the first index of each waiting group]`."""

    name = "group"
    kind = Kind.BUFFERING
    key: Callable[[Any], Any]
    size: int | None = None
    buffer: int = 10_000

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        seen, firsts = (state[0], _expand(state[1])) if state else (0, [])
        source.count_from(firsts[0] if firsts else seen)
        waiting, reopened = _Waiting(), set(firsts)
        age = max(_AGE_IN_BUFFERS * self.buffer, _LEAST_AGE)
        async for pairs in source:
            out = _Output(waiting)
            for index, (key, item) in enumerate(pairs, source.count - len(pairs)):
                if index >= seen or index in reopened or key in waiting.groups:
                    if source.origins:
                        waiting.origins.setdefault(key, []).append(source.origins[index])
                    if waiting.add(key, index, item) == 1:
                        out.firsts.append(index)
                    if len(waiting.groups[key][1]) == self.size:
                        out.release(key, index + 1)
                while (
                    index + 1 >= seen
                    and waiting.groups
                    and (waiting.held >= self.buffer or index - waiting.oldest >= age)
                ):
                    out.release(next(iter(waiting.groups)), index + 1)
            if out.items:
                yield out.chunk(source)
        out = _Output(waiting)
        for key in list(waiting.groups):
            out.release(key, source.count)
        if out.items:
            yield out.chunk(source)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"size": self.size, "buffer": self.buffer}


class _Waiting:
    def __init__(self) -> None:
        self.groups: OrderedDict[Any, tuple[int, list[Any]]] = OrderedDict()
        self.firsts: dict[int, None] = {}
        self.origins: dict[Any, list[Origin]] = {}
        """Of each group's items, if the context asks for them."""
        self.held = 0

    @property
    def oldest(self) -> int:
        return next(iter(self.groups.values()))[0]

    def add(self, key: Any, index: int, item: Any) -> int:
        """Return the size of the item's group."""
        first, items = self.groups.setdefault(key, (index, []))
        items.append(item)
        self.firsts[first] = None
        self.held += 1
        return len(items)

    def pop(self, key: Any) -> tuple[int, list[Any]]:
        first, items = self.groups.pop(key)
        del self.firsts[first]
        self.held -= len(items)
        return first, items


class _Output:
    """The groups that leave in one chunk, and what it takes to tell which were waiting after each."""

    def __init__(self, waiting: _Waiting) -> None:
        self.items: list[Any] = []
        self.firsts = list(waiting.firsts)
        self._origins: list[Origin] = []
        self._waiting = waiting
        self._events: list[tuple[int, int, int]] = []

    def release(self, key: Any, seen: int) -> None:
        first, items = self._waiting.pop(key)
        self.items.append((key, items))
        if self._waiting.origins:
            self._origins.append(flattened(self._waiting.origins.pop(key)))
        self._events.append((first, seen, self._waiting.oldest if self._waiting.groups else seen))

    def chunk(self, source: Upstream) -> Chunk:
        firsts, events = self.firsts, self._events
        return source.output(
            self.items,
            lambda k: (partial(_state, firsts, events, k), events[k - 1][2]),
            lambda k: events[k - 1][1],
            self._origins or None,
        )


def _state(firsts: list[int], events: list[tuple[int, int, int]], k: int) -> Json:
    gone, seen = {first for first, _, _ in events[:k]}, events[k - 1][1]
    return [seen, _contract([first for first in firsts if first < seen and first not in gone])]


def _contract(numbers: Sequence[int]) -> list[Json]:
    """The steps between rising numbers, with a run of equal ones as `[step, count]`."""
    runs = [(step, len(list(run))) for step, run in groupby(b - a for a, b in pairwise([0, *numbers]))]
    return [step if count == 1 else [step, count] for step, count in runs]


def _expand(runs: list[Json]) -> list[int]:
    return list(
        accumulate(step for run in runs for step in ([run[0]] * run[1] if isinstance(run, list) else [run]))
    )

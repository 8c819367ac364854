"""Several items, or none, for each item."""

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
)
from functools import partial
from itertools import chain, count
from typing import Any, TypeAlias, Unpack, overload

from asyncdata.pipeline.chunks import Origin
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Part, operator
from asyncdata.pipeline.origins import records_of
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.type_variables import In, Out
from asyncdata.runtime.executor import Step
from asyncdata.runtime.functions import afinishing, is_async
from asyncdata.runtime.seeds import Seed, seeder
from asyncdata.runtime.sizing import weigh
from asyncdata.sources.copies import as_given
from asyncdata.stages.batch import Unbatch, check_iterable, is_in_memory
from asyncdata.stages.map import CallOptions, FieldOptions, Map, Options, Resource

_Items: TypeAlias = Iterable[Out] | AsyncIterable[Out] | Awaitable[Iterable[Out]]

_HEAD_ITEMS = 1024
_HEAD_BYTES = 4 << 20


@overload
def flat_map(
    fn: Callable[[In], _Items[Out]], *, resource: None = None, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def flat_map(
    fn: Callable[[In, Any], _Items[Out]], *, resource: Resource, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def flat_map(
    fn: Callable[[Any], _Items[Any]], *, resource: None = None, **options: Unpack[FieldOptions]
) -> Stage[Any, Any]: ...
@overload
def flat_map(
    fn: Callable[[Any, Any], _Items[Any]], *, resource: Resource, **options: Unpack[FieldOptions]
) -> Stage[Any, Any]: ...
def flat_map(fn: Callable[..., Any], **options: Unpack[Options]) -> Stage[Any, Any]:
    """Give the items of each `fn(item)`. It takes the options of `map`, but always keeps order.

    `fn` returns an iterable or is a generator, sync or async. `concurrency` and `Skip` cover a generator's
    first 1,024 items, or 4 MiB of them. With a `journal`, all are read at once.
    """
    expand = _Expand.checked(fn, options)
    return Stage(expand, _Flatten(whole=expand))


@operator
class _Expand(Map):
    name = "flat_map"

    def function(self) -> Callable[..., Any]:
        fn, begin = self.fn, _read_all_async if self.journal else _begin_async

        async def awaiting(*args: Any) -> Any:
            return await begin(fn(*args))

        if is_async(fn) or inspect.isasyncgenfunction(fn):
            return awaiting
        if self.journal:
            return partial(_call, _read_any, fn)
        # Seeds and processes hold for the call alone, so there it must read all of a generator.
        return partial(_call, _read_all if self.seed_globals or self.executor == "process" else _begin, fn)

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        fn = self.function()
        if not self.seeds_items(ctx) or self.seed_globals or self.journal or is_async(fn):
            return self.step_of(fn, ctx, seed)
        return self.step_of(partial(_call, partial(_begin_seeded, id(self)), self.fn), ctx, seed)

    def finish(self) -> Callable[[Any, Any], Any] | None:
        put = super().finish()
        return put and partial(_rows, put)


@operator
class _Flatten(Part, Unbatch):
    def _parts(self, origin: Origin, size: int) -> list[Origin]:
        return [records_of(origin)] * size  # A function's results need not line up with a batch's samples.


def _call(read: Callable[[Any], Any], fn: Callable[..., Any], *args: Any) -> Any:
    return read(fn(*args))


def _read_all(group: Any) -> list[Any]:
    check_iterable(group)
    return list(group if is_in_memory(group) else _as_given(group))


def _read_any(group: Any) -> Any:
    is_late = inspect.isawaitable(group) or isinstance(group, AsyncIterable)
    return _read_all_async(group) if is_late else _read_all(group)


async def _read_all_async(group: Any) -> list[Any]:
    if inspect.isawaitable(group):
        group = await group
    if not isinstance(group, AsyncIterable):
        return _read_all(group)
    items = []
    async for item in group:
        item = [item]
        items.append(as_given(item))
    return items


def _as_given(group: Iterable[Any]) -> Iterator[Any]:
    for item in group:
        item = [item]
        yield as_given(item)


def _rows(put: Callable[[Any, Any], Any], row: Any, group: Any) -> Any:
    """A copy of the row for each value."""
    if is_in_memory(group):
        return [put(row, value) for value in group]
    if isinstance(group, AsyncIterable):
        return (put(row, value) async for value in group)
    return (put(row, value) for value in group)


class _Head:
    """The items of a generator that count as part of the call. The rest are read as they are needed."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._bytes = 0

    def fills(self, item: Any) -> bool:
        self.items.append(item)
        self._bytes += weigh(item)
        return len(self.items) == _HEAD_ITEMS or self._bytes >= _HEAD_BYTES


def _begin(group: Any) -> Any:
    if is_in_memory(group):
        return group
    if inspect.isawaitable(group) or isinstance(group, AsyncIterable):
        return _begin_async(group)
    check_iterable(group)
    head = _Head()
    for item in (rest := _as_given(group)):
        if head.fills(item):
            return chain(head.items, rest)
    return head.items


def _begin_seeded(stage: int, group: Any) -> Any:
    """What a generator gives after the call has ended is seeded too, a head at a time."""
    if isinstance(begun := _begin(group), chain):
        return _in_seeded_heads(stage, seeder.current_seed(), begun)
    return begun


def _in_seeded_heads(stage: int, key: int, group: Iterator[Any]) -> Iterator[Any]:
    for number in count():
        items, error = seeder.call_seeded(stage, (key, number), _next_head, group)
        yield from items
        if error:
            raise error
        if not items:
            return


def _next_head(group: Iterator[Any]) -> tuple[list[Any], Exception | None]:
    head = _Head()
    try:
        any(map(head.fills, group))
    except Exception as error:
        return head.items, error
    return head.items, None


async def _begin_async(group: Any) -> Any:
    if inspect.isawaitable(group):
        group = await group
    if not isinstance(group, AsyncIterable):
        check_iterable(group)
        return group
    head = _Head()
    async for item in (rest := aiter(group)):
        item = [item]
        if head.fills(as_given(item)):
            return _chain(head.items, rest)
    return head.items


async def _chain(head: list[Any], rest: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
    async with afinishing(rest):
        for item in head:
            yield item
        async for item in rest:
            yield item

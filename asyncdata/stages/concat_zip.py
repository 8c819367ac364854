"""Several pipelines one after another, or side by side."""

import builtins
from collections.abc import Iterator, Sequence
from dataclasses import field, fields, replace
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar, overload

from asyncdata.errors import StateError
from asyncdata.formats.choice import parquet_in
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Mark, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.counts import counting_on
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import records_of
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.pipeline.skip import skips
from asyncdata.pipeline.upstream import Upstream
from asyncdata.sources.read import Read
from asyncdata.sources.stream import Stream
from asyncdata.stages.map import Filter, Measure
from asyncdata.stages.take import Deal, shuffles

T = TypeVar("T")
U = TypeVar("U")


def concat(*pipelines: Pipeline[T]) -> Pipeline[T]:
    """The items of each pipeline in turn."""
    nodes = _nodes("concat", pipelines)
    if any(node.endless for node in nodes[:-1]):
        raise ValueError("concat would never get past an endless pipeline. Use mix, or take.")
    return Pipeline(Node(Concat(len(nodes)), nodes))


@overload
def zip(
    first: Pipeline[T], second: Pipeline[U], /, *, shortest: bool = False, aligned: bool = True
) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(
    *pipelines: Pipeline[Any], shortest: bool = False, aligned: bool = True
) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipelines: Pipeline[Any], shortest: bool = False, aligned: bool = True) -> Pipeline[tuple[Any, ...]]:
    """Tuples of the pipelines' items, paired over the whole job.

    Args:
        pipelines: The inputs. An endless one goes with finite ones of any length and order.
        shortest: End with the shortest input. Otherwise finite inputs must have the same length.
        aligned: Items belong together by their places in the data. So whatever drops or moves items on one
            side only is refused, be it a stage or a blank line. False pairs whatever comes.
    """
    whole, nodes = _Zip(len(pipelines), bool(shortest), bool(aligned)), _nodes("zip", pipelines)
    for sides in whole.partners(nodes):
        _check_aligned(sides, whole.shortest)
    return Pipeline(Node(Deal(whole=whole), (Node(whole, nodes),)))


def _nodes(name: str, pipelines: Sequence[Pipeline[Any]]) -> tuple[Node, ...]:
    if not pipelines:
        raise ValueError(f"{name} needs at least one pipeline.")
    return tuple(map(node_of, pipelines))


@operator
class _Combine(Operator):
    kind = Kind.COMBINING
    count: int = field(repr=False)

    @property
    def branches(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.count)))


@display.code.register
def _code(stage: _Combine, inputs: Sequence[str]) -> str:
    options = [
        f"{each.name}={not each.default}"
        for each in fields(stage)[1:]
        if getattr(stage, each.name) != each.default
    ]
    return f"{stage.name}({', '.join([*(inputs or ['...']), *options])})"


@operator
class Concat(_Combine):
    """Its state is the number of the input that it is at. Of those before, only mixtures' counts are kept."""

    name = "concat"

    async def run(self, ctx: RunContext, state: Json, *inputs: Upstream) -> Chunks:
        passed = [upstream.origin.position for upstream in inputs[: state or 0]]
        for number in range(state or 0, len(inputs)):
            later = [upstream.origin for upstream in inputs[number + 1 :]]
            source = inputs[number]
            last: Mark | None = source.origin if source.node.mixtures else None
            while chunk := await source.read():
                last = last and partial(chunk.after, len(chunk.items))
                yield Chunk(chunk.items, partial(_concat_position, passed, chunk.after, later), chunk.origins)
            passed = [*passed, last and counting_on(source.node, last())]

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        number = state and min(state, self.count - 1, [*before["branches"], None].index(None))
        if state and any(before["branches"][number:state]):
            raise StateError(
                "concat would go back to an input that has changed, and then through one that has not, and "
                "repeat its samples. Make the change with a state from the end of an epoch."
            )
        return number

    def has_passed(self, state: Json, number: int) -> bool:
        return bool(number < (state or 0))

    def length(self, ctx: RunContext, *inputs: Node) -> int | None:
        lengths = [node.length(ctx) for node in inputs]
        return None if None in lengths else sum(filter(None, lengths))


def _concat_position(passed: list[Position], after: After, later: Sequence[Mark], k: int) -> Position:
    return [len(passed), *passed, after(k), *(origin() for origin in later)]


@operator
class _Zip(_Combine):
    name = "zip"
    shortest: bool = False
    aligned: bool = True

    def partners(self, inputs: Sequence[Node]) -> list[list[Node]]:
        """The sets of inputs that must stay aligned: the finite ones, and the endless ones."""
        found = [[node for node in inputs if node.endless == endless] for endless in (False, True)]
        return [sides for sides in found if self.aligned and len(sides) > 1]

    async def run(self, ctx: RunContext, state: Json, *inputs: Upstream) -> Chunks:
        nodes = [upstream.node for upstream in inputs]
        self._check_lengths(replace(ctx, lane=0, lanes=1), nodes)
        for sides in self.partners(nodes):
            if len({tuple(node.listers()) for node in sides}) > 1:  # Or all lose the same blank lines.
                for upstream in inputs:
                    if upstream.node in sides:
                        upstream.ctx = replace(upstream.ctx, aligned=True)
        held: list[list[Any]] = [[] for _ in inputs]
        done = 0
        for upstream in inputs:
            upstream.run_ahead(1)
        while True:
            for items, upstream in builtins.zip(held, inputs, strict=True):
                items += [] if items else await anext(upstream, [])
            if not (count := min(map(len, held))):
                break
            spans = [upstream.span(done + 1, done + count) for upstream in inputs]
            origins = _zip_origins(inputs, done, count) if ctx.origins else None
            yield Chunk(list(builtins.zip(*held, strict=False)), partial(_zip_position, done, spans), origins)
            done += count
            for items, upstream in builtins.zip(held, inputs, strict=True):
                del items[:count]
                upstream.forget(done)
        for items, node in builtins.zip(held, nodes, strict=True):
            if items and not (node.endless or self.shortest):
                raise _unequal(f"{nodes[held.index([])]!r} has ended before {node!r}")

    def _check_lengths(self, ctx: RunContext, inputs: Sequence[Node]) -> None:
        """Where they are known, so that it does not take an epoch to find out."""
        finite = [] if self.shortest else [node for node in inputs if not node.endless]
        known = {length: node for node in finite if (length := node.length(ctx)) is not None}
        if len(known) > 1:
            raise _unequal(" and ".join(f"{node!r} has {length:,} items" for length, node in known.items()))

    def length(self, ctx: RunContext, *inputs: Node) -> int | None:
        lengths = [node.length(ctx) for node in inputs if not node.endless]
        return None if None in lengths or not lengths else min(length or 0 for length in lengths)

    def endless(self, inputs: Sequence[bool]) -> bool:
        return all(inputs)

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return all(inputs)


def _unequal(how: str) -> ValueError:
    return ValueError(
        f"zip's inputs differ in length: {how}. To leave out the rest, or for a stream that never ends, pass "
        "shortest=True, which also loads the states that were saved without it."
    )


def _check_aligned(sides: Sequence[Node], shortest: bool) -> None:
    by_side = sorted((list(_changes(side, shortest)) for side in sides), key=len, reverse=True)
    for changes in zip_longest(*by_side, fillvalue=(None, None)):
        if any(effect != changes[0][1] for _, effect in changes):
            raise ValueError(
                f"zip pairs items by their places, and {changes[0][0]!r} drops or moves items in a way that "
                "the other inputs need not share. Filter, skip failures and shuffle after zip. If the items "
                "do not belong together, pass aligned=False, which also loads the states that were saved "
                "without it."
            )


def _changes(node: Node, shortest: bool, path: tuple[str, ...] = ()) -> Iterator[tuple[Operator, object]]:
    """The stages that drop or move items, each with a value that is equal for stages that do so alike.

    Those that only count, as `skip` and `batch` do, say what they mean. A user's generator cannot be judged.
    """
    stage = node.operator
    for each, name in zip_longest(node.inputs, stage.branches):
        yield from _changes(each, shortest, (*path, name) if name else path)
    if skips(stage) or (stage.random and stage.branches):  # Each side has its own failures and draws.
        yield stage, object()
    elif isinstance(stage, Filter):
        yield stage, object() if stage.random else (stage.fn, stage.field, node.inputs)
    elif isinstance(stage, Measure):  # Its items' keys or lengths decide.
        yield stage.whole, (stage.whole, node.inputs)
    elif isinstance(stage, Read):
        if (parquet := parquet_in(stage.format)) and parquet.filters:
            yield stage, (stage.urls, parquet.filters)
        if parquet and parquet.batch_rows and (stage.random or (stage.interleave or 1) > 1):
            yield stage, parquet.describe()  # The order depends on the columns' size too.
        if stage.random or (stage.interleave or 1) > 1:  # The order depends on each file's count of records.
            yield stage, (stage.urls, stage.describe(False) | {"format": None}, path)
    elif shuffles(stage) and (shortest or isinstance(stage, Stream)):  # The order depends on the length.
        yield stage, object()
    elif shuffles(stage) or stage.name == "split":
        counting = [
            each for each in node.operators() if not each.kind.one_to_one and each.kind is not Kind.SOURCE
        ]
        earlier = [(each.name, each.describe(True)) for each in counting]
        sampler = getattr(stage, "sampler", None)
        draws = node.draws if node.inputs and stage.random else 0
        yield (
            stage,
            (stage.name, stage.describe(False), earlier, sampler and id(sampler.sampler), draws, path),
        )


def _zip_origins(inputs: Sequence[Upstream], done: int, count: int) -> list[Origin]:
    """Equal entries both stay, as two sources in memory have the same indexes."""
    sides = [each.origins.between(done, done + count) for each in inputs if each.origins]
    return [sum(map(records_of, row), ()) for row in builtins.zip(*sides, strict=True)]


def _zip_position(done: int, spans: Sequence[After], k: int) -> Position:
    return [None, *(span(done + k) for span in spans)]

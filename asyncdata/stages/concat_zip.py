"""Several pipelines one after another, or side by side."""

import builtins
from collections.abc import Sequence
from dataclasses import field
from functools import partial
from typing import Any, TypeVar, overload

from asyncdata.errors import warn
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Mark, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node, Upstream
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.stages.take import Deal

T = TypeVar("T")
U = TypeVar("U")


def concat(*pipelines: Pipeline[T]) -> Pipeline[T]:
    """The items of each pipeline in turn."""
    nodes = _nodes("concat", pipelines)
    if any(node.endless for node in nodes[:-1]):
        raise ValueError("concat would never get past an endless pipeline. Use mix, or take.")
    return Pipeline(Node(_Concat(len(nodes)), nodes))


@overload
def zip(first: Pipeline[T], second: Pipeline[U], /) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Tuples of the pipelines' items, paired over the whole job.

    It ends with the shortest, and warns if that leaves out items of one that is not endless.
    """
    whole = _Zip(len(pipelines))
    return Pipeline(Node(Deal(whole=whole), (Node(whole, _nodes("zip", pipelines)),)))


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
    return f"{stage.name}({', '.join(inputs) or '...'})"


@operator
class _Concat(_Combine):
    """Its state is the number of the input that it is at."""

    name = "concat"

    async def run(self, ctx: RunContext, state: Json, *inputs: Upstream) -> Chunks:
        for number in range(state or 0, len(inputs)):
            later = [upstream.origin for upstream in inputs[number + 1 :]]
            while chunk := await inputs[number].read():
                yield Chunk(chunk.items, partial(_concat_position, number, chunk.after, later))

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return state and min(state, self.count - 1, [*before["branches"], None].index(None))

    def length(self, ctx: RunContext, *inputs: Node) -> int | None:
        lengths = [node.length(ctx) for node in inputs]
        return None if None in lengths else sum(filter(None, lengths))


def _concat_position(number: int, after: After, later: Sequence[Mark], k: int) -> Position:
    return [number, *[None] * number, after(k), *(origin() for origin in later)]


@operator
class _Zip(_Combine):
    name = "zip"

    async def run(self, ctx: RunContext, state: Json, *inputs: Upstream) -> Chunks:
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
            yield Chunk(list(builtins.zip(*held, strict=False)), partial(_zip_position, done, spans))
            done += count
            for items, upstream in builtins.zip(held, inputs, strict=True):
                del items[:count]
                upstream.forget(done)
        for items, upstream in builtins.zip(held, inputs, strict=True):
            if items and not upstream.node.endless:
                warn(f"zip has ended with its shortest input, and leaves out the rest of {upstream.node!r}.")

    def length(self, ctx: RunContext, *inputs: Node) -> int | None:
        lengths = [node.length(ctx) for node in inputs if not node.endless]
        return None if None in lengths or not lengths else min(length or 0 for length in lengths)

    def endless(self, inputs: Sequence[bool]) -> bool:
        return all(inputs)

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return all(inputs)


def _zip_position(done: int, spans: Sequence[After], k: int) -> Position:
    return [None, *(span(done + k) for span in spans)]

"""The `|` language, and how a pipeline is iterated and drawn."""

from __future__ import annotations

import html
from collections.abc import Callable, Generator, Iterator
from contextlib import aclosing
from typing import Any, Generic, NamedTuple, TypeVar

from asyncdata import checks
from asyncdata.errors import brief
from asyncdata.pipeline import display
from asyncdata.pipeline.iteration import AsyncPipelineIterator, iterate
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator, Part

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)


_ROW = "display:flex;align-items:center;gap:.4em;flex-wrap:wrap"
_BRANCHES = (
    "display:flex;flex-direction:column;align-items:flex-end;gap:.4em;border-right:1px solid;padding:.3em"
)
_BOX = "border:1px solid;border-radius:.3em;padding:.2em .5em"


class StageInfo(NamedTuple):
    """A source or stage. The values of `storage_options` are left out of its arguments."""

    name: str
    arguments: dict[str, Any]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name!r}: {brief(value)}" for name, value in self.arguments.items())
        return f"StageInfo(name={self.name!r}, arguments={{{shown}}})"


class Pipeline(Generic[T_co]):
    """An immutable description of a stream of items. Building one does no I/O.

    Iterating it, with `for` or `async for`, gives one unsplit epoch with seed 0. A `Loader` adds epochs,
    ranks and saved states.
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    def __or__(self, stage: Callable[[Pipeline[T_co]], Pipeline[U]]) -> Pipeline[U]:
        if not isinstance(stage, Stage):
            raise _not_a_stage(stage)
        return stage(self)

    def __iter__(self) -> Generator[T_co, None, None]:
        return iterate(self._node)

    def __aiter__(self) -> AsyncPipelineIterator[T_co]:
        return AsyncPipelineIterator(self._node)

    def peek(self, n: int = 1) -> list[T_co]:
        """The first `n` items. One-to-one stages make no calls for later ones."""
        return list(iterate(self._node, checks.whole("peek's n", n, least=0)))

    async def apeek(self, n: int = 1) -> list[T_co]:
        """Like `peek`, on the caller's event loop."""
        limit = checks.whole("apeek's n", n, least=0)
        async with aclosing(AsyncPipelineIterator[T_co](self._node, limit)) as items:
            return [item async for item in items]

    def walk(self) -> Iterator[StageInfo]:
        """Each source and stage, after its inputs."""
        visible = (each for each in self._node.operators() if not isinstance(each, Part))
        return (StageInfo(display.title(each), display.arguments(each)) for each in visible)

    def __repr__(self) -> str:
        return repr(self._node)

    def _repr_html_(self) -> str:
        return diagram(self._node)


class Stage(Generic[T_contra, T_co]):
    """Turns a pipeline into another: `pipeline | stage`. Two stages joined with `|` are a stage."""

    def __init__(self, *operators: Operator) -> None:
        self._operators = operators

    def __call__(self, source: Pipeline[T_contra], /) -> Pipeline[T_co]:
        node = node_of(source)
        for operator in self._operators:
            operator.check(node)
            node = Node(operator.following(node), (node,))
        return Pipeline(node)

    def __or__(self, stage: Callable[[Pipeline[T_co]], Pipeline[U]]) -> Stage[T_contra, U]:
        if not isinstance(stage, Stage):
            raise _not_a_stage(stage)
        return Stage(*self._operators, *stage._operators)

    def __ror__(self, source: Pipeline[T_contra]) -> Pipeline[T_co]:
        return self(source)  # Only reached without a pipeline on the left, which this reports.

    def __repr__(self) -> str:
        return " | ".join(repr(operator) for operator in self._operators if not isinstance(operator, Part))


class Keeping(Stage[Any, Any]):
    """A stage whose items have the type of its input's. It exists for type checkers."""

    def __call__(self, source: Pipeline[T], /) -> Pipeline[T]:
        return super().__call__(source)


def node_of(pipeline: Pipeline[Any]) -> Node:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(
            f"Expected a pipeline, not {brief(pipeline)}. "
            "Start one with a source: asyncdata.read, dataset, files, stream, or items, as for a Records."
        )
    return pipeline._node


def _not_a_stage(value: Any) -> TypeError:
    hint = " Call it if it makes a stage, or wrap it in asyncdata.map(...)." if callable(value) else ""
    return TypeError(f"Only a stage can follow |, not {brief(value)}.{hint}")


def diagram(node: Node) -> str:
    return f'<div style="{_ROW}">{_chain(node)}</div>'


def _chain(node: Node) -> str:
    if isinstance(node.operator, Part):
        return _chain(node.inputs[0])
    box = f'<code style="{_BOX}">{html.escape(repr(node.operator))}</code>'
    if node.operator.branches:
        return f'<div style="{_BRANCHES}">{"".join(map(diagram, node.inputs))}</div>&rarr;{box}'
    return "&rarr;".join([*map(_chain, node.inputs), box])

"""Weighted mixtures.

Each source has a clock: what it has given, over its weight. The source whose clock is furthest behind
gives the next item, so that shares hold over any stretch and not only on average. A random part of one
item is added to each clock, which keeps the order from falling into a pattern.

Saved states depend on that rule, but not on where the clocks start, which they spell out.
"""

import heapq
import math
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple, TypeVar

from asyncdata import checks
from asyncdata.errors import Error, brief
from asyncdata.order.randomness import derive, uniform
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node, Upstream
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.runtime.functions import around
from asyncdata.stages.map import Measure, Resource, check_resource
from asyncdata.stages.repeat import Rounds, in_round, last_round
from asyncdata.stages.row_fields import token_count

T = TypeVar("T")

_UNTIL = ("each_once", "first_exhausted", "all_exhausted", "forever")


def mix(
    pipelines: Sequence[Pipeline[T]] | Mapping[str, Pipeline[T]],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    *,
    until: Literal["each_once", "first_exhausted", "all_exhausted", "forever"] | None = None,
    size: Callable[..., int] | None = None,
    resource: Resource | None = None,
) -> Pipeline[T]:
    """Interleave pipelines, in turn or by weight.

    Args:
        pipelines: A list, or a dict by name. Names let `load_state_dict(strict=False)` follow a source when
            the mixture changes.
        weights: Each one's share, in the same form. A pipeline of weight 0 is not read.
        until: When a lane ends, which must be given with weights. With "each_once" a source drops out at
            its end. "first_exhausted" ends with the first. With "all_exhausted" short sources start again
            until each has ended once, and with "forever" they always do.
        size: Measures an item, such as `len`, so that the weights count tokens instead of items.
        resource: As in `map`, for `size`. Each pipeline gets its own.
    """
    if check_resource("mix's resource", resource) and size in (None, len):
        raise TypeError("mix's resource is for a size= of your own, and it has been given none.")
    named = isinstance(pipelines, Mapping)
    if not isinstance(pipelines, Mapping | list | tuple):
        raise TypeError(f"mix takes a list or a dict of pipelines, not {brief(pipelines)}.")
    sources: dict[Any, Any] = dict(pipelines if isinstance(pipelines, Mapping) else enumerate(pipelines))
    if not sources:
        raise ValueError("mix needs at least one pipeline.")
    if weights is not None and until is None:
        raise ValueError(f"With weights, mix needs until=, one of {', '.join(map(repr, _UNTIL))}.")
    checks.choice("mix's until", until := until or "each_once", _UNTIL)
    whole = Mix(tuple(map(str, sources)), named, _in_order(weights, list(sources)), until, size)
    nodes = tuple(map(node_of, sources.values()))
    if size is not None:
        checks.function("mix's size", size)
        measure = around(token_count if size is len else size, None, _size)
        nodes = tuple(Node(Measure(measure, resource=resource, whole=whole), (node,)) for node in nodes)
    return Pipeline(Node(whole, nodes))


def _in_order(weights: Any, names: list[Any]) -> tuple[float, ...] | None:
    if weights is None:
        return None
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise ValueError(
                f"mix's weights are for {brief(list(weights))}, but its pipelines are {brief(names)}."
            )
        weights = [weights[name] for name in names]
    if len(shares := checks.shares("mix's weights", weights)) != len(names):
        raise ValueError(f"mix has {len(names)} pipelines, but {len(shares)} weights.")
    return shares


def _size(item: Any, size: Any) -> int:
    return max(1, checks.whole("An item's size", size, least=0))  # Or empty items would stop their clock.


class _Cursor(NamedTuple):
    """How far one source has come."""

    given: int
    last: int
    """The size of its last item, or 0 while its clock waits for the first item to set it."""
    ended: bool
    """Whether it has reached its end at least once."""
    after: After
    k: int

    def split(self) -> tuple[Json, Position]:
        round, position = self.after(self.k)
        return [self.given, self.last, self.ended, round], position


@operator
class Mix(Operator):
    """Its state has `[given, last size, ended, round]` for each source."""

    name = "mix"
    names: tuple[str, ...]
    named: bool
    weights: tuple[float, ...] | None
    until: str
    size: Callable[[Any], int] | None

    async def run(self, ctx: RunContext, state: Json, *inputs: Upstream) -> Chunks:
        state = state or [[*self._unset, False, None]] * len(inputs)
        rounds = [Rounds(upstream, mine[3]) for upstream, mine in zip(inputs, state, strict=True)]
        cursors = [
            _Cursor(mine[0], mine[1], mine[2], each.start(), 0)
            for mine, each in zip(state, rounds, strict=True)
        ]
        inputs[0].amend(partial(_state, list(cursors)))
        clock, drawn = self._clock(ctx), self._drawn
        turns = sorted(
            (clock(i, cursors[i]) if cursors[i].last else -math.inf, i)
            for i in drawn
            if self.repeats or not cursors[i].ended
        )
        for _, i in turns:
            inputs[i].run_ahead(1)
        at_hand: list[list[Any]] = [[] for _ in inputs]
        known: list[list[Origin]] = [[] for _ in inputs]  # The origins of the items at hand.
        peeked: dict[int, Chunk] = {}  # These wait for their turn, as a chunk has no position before an item.
        while turns:
            before, items, moves = list(cursors), [], []
            while (cursor := cursors[i := turns[0][1]]).k < len(at_hand[i]):
                item = at_hand[i][cursor.k]
                size, item = item if self.size else (1, item)
                cursors[i] = cursor = _Cursor(
                    cursor.given + size, size, cursor.ended, cursor.after, cursor.k + 1
                )
                heapq.heapreplace(turns, (clock(i, cursor), i))
                items.append(item)
                moves.append((i, cursor))
            if items:
                origins = [known[n][moved.k - 1] for n, moved in moves] if ctx.origins else None
                yield Chunk(items, partial(_position, before, moves), origins)
            if chunk := peeked.pop(i, None) or await rounds[i].read():
                if cursor.last:
                    at_hand[i], cursors[i] = chunk.items, cursor._replace(after=chunk.after, k=0)
                    known[i] = chunk.origins or []
                else:
                    peeked[i] = chunk
                    cursors[i] = self._start(ctx, clock, i, cursor._replace(last=chunk.items[0][0]))
                    heapq.heapreplace(turns, (clock(i, cursors[i]), i))
                continue
            cursors[i] = cursor._replace(ended=True)
            if self.until == "each_once":
                heapq.heappop(turns)
            elif not self.repeats or (self.until != "forever" and all(cursors[i].ended for i in drawn)):
                return
            elif await rounds[i].all_empty():
                raise Error(
                    f"The source {self.names[i]!r} is empty, so it cannot have its share: {inputs[i].node!r}."
                )
            else:
                await rounds[i].advance(run_ahead=True)

    def _clock(self, ctx: RunContext) -> Callable[[int, _Cursor], float]:
        if not (weights := self.weights):
            return lambda i, cursor: cursor.given
        keys = [ctx.key("mix", ctx.branch, name, ctx.lane) for name in self.names]
        return lambda i, cursor: (cursor.given + cursor.last * uniform(keys[i], cursor.given)) / weights[i]

    @property
    def _unset(self) -> list[int]:
        """`[given, last size]` before a source's first item."""
        return [0, 0 if self.size else 1]

    def _start(
        self, ctx: RunContext, clock: Callable[[int, _Cursor], float], i: int, cursor: _Cursor
    ) -> _Cursor:
        """Set a clock as if the source had been giving items like its first, of size `cursor.last`, for long.

        With all clocks at 0, every lane would begin with its longest item. Instead each stands at a random
        point between two items, and one source, drawn by weight, is just giving its own.
        """
        if not self.weights and ctx.lanes == 1:  # Without weights nothing is random, and only lanes differ.
            return cursor
        key, size = (ctx.key if self.weights else derive)("mix start", ctx.branch), cursor.last
        given = -int(size * uniform(derive(key, self.names[i]), ctx.lane))
        if clock(i, cursor._replace(given=given)) < 0:
            given += size
        edges = list(accumulate(self.weights or [1.0] * len(self.names)))
        point = (ctx.lane + uniform(key, 0)) / ctx.lanes  # Spread evenly, so that few lanes suffice.
        return cursor._replace(given=given - size if bisect(edges, point * edges[-1]) == i else given)

    @property
    def _drawn(self) -> list[int]:
        return [i for i in range(len(self.names)) if not self.weights or self.weights[i]]

    def round_of(self, state: Json, number: int) -> int:
        return last_round(state and state[number] and state[number][3])

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"weights": self.weights and list(self.weights), "until": self.until, "sized": bool(self.size)}

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        if state is None or not changed:
            return state
        # The clocks start again, or a new source would be given alone until it had caught up.
        known = dict(zip(before["branches"], state, strict=True))
        kept = [known.get(name, [0, 1, False, None])[2:] for name in self.names]
        return [
            [*self._unset, ended, round[0] if isinstance(round, list) else round] for ended, round in kept
        ]

    def length(self, ctx: RunContext, *inputs: Node) -> int | None:
        lengths = [inputs[i].length(in_round(ctx, 0, ctx.lane)) for i in self._drawn]
        return None if self.until != "each_once" or None in lengths else sum(filter(None, lengths))

    def endless(self, inputs: Sequence[bool]) -> bool:
        drawn = [inputs[i] for i in self._drawn]
        return self.until == "forever" or (all(drawn) if self.until == "first_exhausted" else any(drawn))

    @property
    def kind(self) -> Kind:
        return Kind.REPEATING if self.repeats else Kind.COMBINING

    @property
    def branches(self) -> tuple[str, ...]:
        return self.names

    @property
    def random(self) -> bool:
        return self.weights is not None

    @property
    def repeats(self) -> bool:
        return self.until in ("all_exhausted", "forever")


def _state(cursors: Sequence[_Cursor]) -> Json:
    return [cursor.split()[0] for cursor in cursors]


def _position(before: list[_Cursor], moves: list[tuple[int, _Cursor]], k: int) -> Position:
    moved = dict(moves[:k])
    states, positions = zip(*(moved.get(i, cursor).split() for i, cursor in enumerate(before)), strict=True)
    return [list(states), *positions]


@display.arguments.register
def _arguments(stage: Mix) -> dict[str, Any]:
    return {"weights": stage.weights and list(stage.weights), "until": stage.until, "size": stage.size}


@display.code.register
def _code(stage: Mix, inputs: Sequence[str]) -> str:
    pairs = zip(stage.names, inputs or ["..."] * len(stage.names), strict=True)
    listed = ", ".join(f"{name!r}: {text}" if stage.named else text for name, text in pairs)
    options = "".join(f", {name}={brief(value)}" for name, value in display.arguments(stage).items() if value)
    return f"mix({'{' + listed + '}' if stage.named else f'[{listed}]'}{options})"

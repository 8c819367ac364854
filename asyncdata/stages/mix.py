"""Weighted mixtures.

Each source has a clock: what it has given, over its weight. The source whose clock is furthest behind
gives the next item, so that shares hold over any stretch and not only on average. A random part of one
item is added to each clock, which keeps the order from falling into a pattern.

Saved states depend on that rule, but not on where the clocks start, which they spell out.

With each phase of a schedule, the clocks start again, and have other random numbers.
"""

import heapq
import math
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeVar

from asyncdata import checks
from asyncdata.errors import Error, brief
from asyncdata.order.phases import Phase, awaited, end_of, index_at, phases_of, spliced
from asyncdata.order.randomness import derive, uniform
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.pipeline.upstream import Upstream
from asyncdata.runtime.functions import around
from asyncdata.stages.map import Measure, Resource, check_resource
from asyncdata.stages.repeat import Repeat, Rounds, in_round, last_round
from asyncdata.stages.row_fields import token_count
from asyncdata.stages.schedule import Schedule, Weights, checked_phases
from asyncdata.stages.token_counts import token_counter

T = TypeVar("T")

_UNTIL = ("each_once", "first_exhausted", "all_exhausted", "forever")


def mix(
    pipelines: Sequence[Pipeline[T]] | Mapping[str, Pipeline[T]],
    weights: Weights | Schedule | None = None,
    *,
    until: Literal["each_once", "first_exhausted", "all_exhausted", "forever"] | None = None,
    size: Callable[..., int] | None = None,
    resource: Resource | None = None,
) -> Pipeline[T]:
    """Interleave pipelines, in turn or by weight.

    Args:
        pipelines: A list, or a dict by name. Names let `load_state_dict(strict=False)` follow a source when
            the mixture changes.
        weights: Each one's share, in the same form, or a `Schedule` of them. A pipeline is not read while its
            weight is 0.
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
    phases = checked_phases([1] * len(sources) if weights is None else weights, list(sources))
    whole = Mix(tuple(map(str, sources)), named, phases, weights is not None, until, size)
    nodes = tuple(map(node_of, sources.values()))
    if size is not None:
        checks.function("mix's size", size)
        measure = around(token_count if size is len else size, None, _size)
        nodes = tuple(Node(Measure(measure, resource=resource, whole=whole), (node,)) for node in nodes)
    return Pipeline(Node(whole, nodes))


def _size(item: Any, size: Any) -> int:
    return max(1, checks.whole("An item's size", size, least=0))  # Or empty items would stop their clock.


class _Cursor(NamedTuple):
    """How far one source has come."""

    given: int
    last: int
    """The size of its last item, or 0 while its clock waits for the first item to set it."""
    ended: bool
    """Whether it has reached its end at least once."""
    after: Callable[[int], tuple[Json, Position, int, int]]
    """After so many of its items at hand: its round, its position, and its items and tokens so far."""
    k: int


class Progress(NamedTuple):
    """The last part of a mixture's state. All but `since` are as in `pipeline.counts`."""

    since: int
    """The start of the phase for which the clocks are set."""
    amount: int
    lanes: int | None
    sources: list[list[int]]
    """`[items, tokens, passes before this opening]` for each."""
    held: Json = None

    def saved(self) -> list[Json]:
        return list(self if self.held and self.since < self.held[0] else self[:-1])


def split_state(state: Json, sources: int, sized: bool) -> tuple[list[Json], Progress]:
    """`[given, last size, ended, round]` for each source, and the rest."""
    state = state or [[*_unset(sized), False, None]] * sources
    if state[sources:]:
        return state[:sources], Progress(*state[sources])
    given = [max(0, mine[0]) for mine in state]  # An earlier release saved only clocks, which began at 0.
    return state, Progress(0, sum(given), None, [[0, n, 0] if sized else [n, 0, 0] for n in given])


def _unset(sized: bool) -> list[int]:
    """`[given, last size]` before a source's first item."""
    return [0, 0 if sized else 1]


def described_phases(arguments: Json) -> tuple[Phase, ...]:
    """Of a mixture with weights, from what `describe` has said."""
    return phases_of([(0, arguments["weights"]), *arguments.get("schedule", ())])


@operator
class Mix(Operator):
    """Its state has `[given, last size, ended, round]` for each source, and then its `Progress`."""

    name = "mix"
    names: tuple[str, ...]
    named: bool
    phases: tuple[Phase, ...]
    weighted: bool
    """Otherwise the one phase has equal weights, and the sources take turns."""
    until: str
    size: Callable[[Any], int] | None

    async def run(self, ctx: RunContext, state: Json, *inputs: Upstream) -> Chunks:
        entries, progress = self.split(state)
        progress, phases = progress._replace(lanes=ctx.lanes), self.phases_with(progress.held)
        rounds = [Rounds(upstream, mine[3]) for upstream, mine in zip(inputs, entries, strict=True)]
        totals = [(items, tokens) for items, tokens, _ in progress.sources]  # With the items at hand.
        cursors = [
            _Cursor(mine[0], mine[1], mine[2], partial(_reached, each.start(), items, [tokens]), 0)
            for mine, each, (items, tokens) in zip(entries, rounds, totals, strict=True)
        ]
        inputs[0].amend(partial(_state, progress, list(cursors)))
        counters = [itemgetter(0) if self.size else token_counter(upstream.node) for upstream in inputs]
        at_hand: list[list[Any]] = [[] for _ in inputs]
        known: list[list[Origin]] = [[] for _ in inputs]  # The origins of the items at hand.
        peeked: dict[int, Chunk] = {}  # These wait for their turn, as a chunk has no position before an item.
        opened: set[int] = set()
        while True:
            phase = phases[index := index_at(phases, progress.amount * ctx.lanes)]
            clock, needed = self._clock(ctx, phase), awaited(phases, index)
            drawn = [i for i, weight in enumerate(phase.weights) if weight]
            if phase.start > progress.since:
                if self.until == "all_exhausted" and all(cursors[i].ended for i in needed):
                    return
                progress, (given, last) = progress._replace(since=phase.start), _unset(bool(self.size))
                cursors = [cursor._replace(given=given, last=last) for cursor in cursors]
                for i in drawn if self.size else ():
                    if cursors[i].k < len(at_hand[i]):  # The others are set by the first item that comes.
                        first = cursors[i]._replace(last=at_hand[i][cursors[i].k][0])
                        cursors[i] = self._start(ctx, phase, clock, i, first)
            turns = sorted(
                (clock(i, cursors[i]) if cursors[i].last else -math.inf, i)
                for i in drawn
                if self.repeats or not cursors[i].ended
            )
            for _, i in turns:
                if i not in opened:
                    opened.add(i)
                    inputs[i].run_ahead(1)
            most, amount = end_of(phases, index, ctx.lanes), progress.amount
            while turns:
                before, items, moves = list(cursors), [], []
                while amount < most and (cursor := cursors[i := turns[0][1]]).k < len(at_hand[i]):
                    item = at_hand[i][cursor.k]
                    size, item = item if self.size else (1, item)
                    cursors[i] = cursor = _Cursor(
                        cursor.given + size, size, cursor.ended, cursor.after, cursor.k + 1
                    )
                    heapq.heapreplace(turns, (clock(i, cursor), i))
                    items.append(item)
                    moves.append((i, cursor))
                    amount += size
                if items:
                    origins = [known[n][moved.k - 1] for n, moved in moves] if ctx.origins else None
                    yield Chunk(items, partial(_position, progress, before, moves), origins)
                    progress = progress._replace(amount=amount)
                if amount >= most:
                    break
                if chunk := peeked.pop(i, None) or await rounds[i].read():
                    if cursor.last:
                        (count, tokens), counter = totals[i], counters[i]
                        sums = list(accumulate(map(counter, chunk.items) if counter else (), initial=tokens))
                        totals[i] = count + len(chunk.items), sums[-1]
                        cursors[i] = cursor._replace(after=partial(_reached, chunk.after, count, sums), k=0)
                        at_hand[i], known[i] = chunk.items, chunk.origins or []
                    else:
                        peeked[i] = chunk
                        cursors[i] = self._start(
                            ctx, phase, clock, i, cursor._replace(last=chunk.items[0][0])
                        )
                        heapq.heapreplace(turns, (clock(i, cursors[i]), i))
                    continue
                cursors[i] = cursor._replace(ended=True)
                if self.until == "each_once":
                    heapq.heappop(turns)
                elif not self.repeats or (self.until != "forever" and all(cursors[i].ended for i in needed)):
                    return
                elif await rounds[i].all_empty():
                    raise Error(
                        f"The source {self.names[i]!r} is empty, so it cannot have its share: "
                        f"{inputs[i].node!r}."
                    )
                else:
                    await rounds[i].advance(run_ahead=True)
            if not turns:
                self.check_end(ctx, phase, [i for i in needed if not cursors[i].ended])
                return

    def check_end(self, ctx: RunContext, phase: Phase, unfinished: list[int]) -> None:
        """For a lane that ends. Others may come to a later phase, and give only their part of a source."""
        waiting = [self.names[i] for i in unfinished if not phase.weights[i]]
        if waiting and self.until == "each_once" and ctx.lanes > 1 and not ctx.rounds:
            raise Error(
                f"Lane {ctx.lane} has run out before the schedule gives {waiting[0]!r} a weight, so its "
                "part of that source would be lost. Let that phase begin earlier, or give the source a small "
                "weight before it."
            )

    def split(self, state: Json) -> tuple[list[Json], Progress]:
        return split_state(state, len(self.names), bool(self.size))

    def phases_with(self, held: Json) -> tuple[Phase, ...]:
        if not held:
            return self.phases
        return spliced([Phase(start, tuple(weights)) for start, weights in held[1]], held[0], self.phases)

    def keys(self, ctx: RunContext, phase: Phase) -> list[int]:
        """Of the sources' random numbers."""
        return [ctx.key("mix", ctx.branch, name, ctx.lane, *_label(phase)) for name in self.names]

    def _clock(self, ctx: RunContext, phase: Phase) -> Callable[[int, _Cursor], float]:
        if not self.weighted:
            return lambda i, cursor: cursor.given
        keys, weights = self.keys(ctx, phase), phase.weights
        return lambda i, cursor: (cursor.given + cursor.last * uniform(keys[i], cursor.given)) / weights[i]

    def _start(
        self, ctx: RunContext, phase: Phase, clock: Callable[[int, _Cursor], float], i: int, cursor: _Cursor
    ) -> _Cursor:
        """Set a clock as if the source had been giving items like its first, of size `cursor.last`, for long.

        With all clocks at 0, every lane would begin with its longest item. Instead each stands at a random
        point between two items, and one source, drawn by weight, is just giving its own.
        """
        if not self.weighted and ctx.lanes == 1:  # Without weights nothing is random, and only lanes differ.
            return cursor
        key, size = (
            (ctx.key if self.weighted else derive)("mix start", ctx.branch, *_label(phase)),
            cursor.last,
        )
        given = -int(size * uniform(derive(key, self.names[i]), ctx.lane))
        if clock(i, cursor._replace(given=given)) < 0:
            given += size
        edges = list(accumulate(phase.weights))
        point = (ctx.lane + uniform(key, 0)) / ctx.lanes  # Spread evenly, so that few lanes suffice.
        return cursor._replace(given=given - size if bisect(edges, point * edges[-1]) == i else given)

    @property
    def _drawn(self) -> list[list[int]]:
        """The sources of each phase."""
        return [[i for i, weight in enumerate(phase.weights) if weight] for phase in self.phases]

    @property
    def gives_each_once(self) -> bool:
        """Whether it gives all items of the same sources, wherever the phases begin."""
        first, *later = self._drawn
        return self.until == "each_once" and all(drawn == first for drawn in later)

    def round_of(self, state: Json, number: int) -> int:
        return last_round(state and state[number] and state[number][3])

    def describe(self, replayed: bool) -> dict[str, Json]:
        first, *later = self.phases
        described = {"weights": list(first.weights) if self.weighted else None, "until": self.until}
        return {**described, "sized": bool(self.size), **({"schedule": _listed(later)} if later else {})}

    def counts(self, state: Json, inputs: Sequence[Node], positions: Sequence[Json]) -> Json:
        entries, (since, amount, lanes, sources, held) = self.split(state)
        phases = self.phases_with(held)
        weights, rows = phases[index_at(phases, since)].weights, []
        begun = self.until in ("each_once", "all_exhausted") and any(mine[3] is not None for mine in entries)
        for i, ((_, _, ended, round), (items, tokens, passes)) in enumerate(
            zip(entries, sources, strict=True)
        ):
            done, times = _repeats(inputs[i], positions[i])
            passes += _round_number(round) * times + (times if ended and not self.repeats else done)
            rows.append([items, tokens, passes, int(begun and bool(weights[i]) and not ended)])
        return [amount, lanes, rows, held]

    def counting_on(self, state: Json, counts: Json) -> Json:
        amount, lanes, sources, held = counts
        held = held if held and amount * (lanes or 1) < held[0] else None
        return [*self.split(state)[0], Progress(0, amount, lanes, sources, held).saved()]

    def holding(self, state: Json, before: Sequence[Phase], amount: int) -> Json:
        """A state that was saved with other weights, and keeps those up to an amount."""
        entries, progress = self.split(state)
        earlier = replace(self, phases=tuple(before)).phases_with(progress.held)
        held = [amount, _listed(phase for phase in earlier if phase.start < amount)]
        return [*entries, progress._replace(held=held).saved()]

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        if state is None or not changed:
            return state
        # The clocks start again, or a new source would be given alone until it had caught up.
        entries, progress = split_state(state, len(before["branches"]), before["sized"])
        known = dict(zip(before["branches"], zip(entries, progress.sources, strict=True), strict=True))
        kept = [known.get(name, ([0, 1, False, None], [0, 0, 0])) for name in self.names]
        return [
            *(
                [*_unset(bool(self.size)), ended, round and _round_number(round)]
                for (_, _, ended, round), _ in kept
            ),
            Progress(0, progress.amount, progress.lanes, [counts for _, counts in kept]).saved(),
        ]

    def length(self, ctx: RunContext, *inputs: Node) -> int | None:
        lengths = [inputs[i].length(in_round(ctx, 0, ctx.lane)) for i in self._drawn[0]]
        return None if not self.gives_each_once or None in lengths else sum(filter(None, lengths))

    def endless(self, inputs: Sequence[bool]) -> bool:
        phases = self._drawn[-1:] if self.until == "all_exhausted" else self._drawn
        lasts = all if self.until == "first_exhausted" else any
        return self.until == "forever" or all(lasts(inputs[i] for i in drawn) for drawn in phases)

    @property
    def kind(self) -> Kind:
        return Kind.REPEATING if self.repeats else Kind.COMBINING

    @property
    def branches(self) -> tuple[str, ...]:
        return self.names

    @property
    def random(self) -> bool:
        return self.weighted

    @property
    def repeats(self) -> bool:
        return self.until in ("all_exhausted", "forever")


def _label(phase: Phase) -> list[int]:
    """What a phase adds to random keys. Short phases would otherwise all favour the same sources."""
    return [phase.start] if phase.start else []


def _listed(phases: Iterable[Phase]) -> list[Json]:
    return [[start, list(weights)] for start, weights in phases]


def _round_number(state: Json) -> int:
    return int(state[0] if isinstance(state, list) else state or 0)


def _repeats(node: Node, position: Position) -> tuple[int, int]:
    """The rounds that a source has completed in a `repeat` of its own, and of how many."""
    while len(node.inputs) == 1:
        state, position = node.parts(position)
        if isinstance(node.operator, Repeat):
            return _round_number(state), node.operator.times or 1
        [node] = node.inputs
    return 0, 1


def _reached(after: After, items: int, tokens: list[int], k: int) -> tuple[Json, Position, int, int]:
    """`tokens` has the sum after each item, or only the first if they are not counted."""
    round, position = after(k)
    return round, position, items + k, tokens[min(k, len(tokens) - 1)]


def _joined(progress: Progress, cursors: Sequence[_Cursor]) -> Position:
    entries, positions, sources = [], [], []
    for cursor, (_, _, passes) in zip(cursors, progress.sources, strict=True):
        round, position, items, tokens = cursor.after(cursor.k)
        entries.append([cursor.given, cursor.last, cursor.ended, round])
        positions.append(position)
        sources.append([items, tokens, passes])
    return [[*entries, progress._replace(sources=sources).saved()], *positions]


def _state(progress: Progress, cursors: Sequence[_Cursor]) -> Json:
    return _joined(progress, cursors)[0]


def _position(
    progress: Progress, before: list[_Cursor], moves: list[tuple[int, _Cursor]], k: int
) -> Position:
    moved = dict(moves[:k])
    amount = progress.amount + sum(cursor.given - before[i].given for i, cursor in moved.items())
    return _joined(
        progress._replace(amount=amount), [moved.get(i, cursor) for i, cursor in enumerate(before)]
    )


@display.arguments.register
def _arguments(stage: Mix) -> dict[str, Any]:
    weights = Schedule(dict(stage.phases)) if stage.phases[1:] else list(stage.phases[0].weights)
    return {"weights": weights if stage.weighted else None, "until": stage.until, "size": stage.size}


@display.code.register
def _code(stage: Mix, inputs: Sequence[str]) -> str:
    pairs = zip(stage.names, inputs or ["..."] * len(stage.names), strict=True)
    listed = ", ".join(f"{name!r}: {text}" if stage.named else text for name, text in pairs)
    options = "".join(f", {name}={brief(value)}" for name, value in display.arguments(stage).items() if value)
    return f"mix({'{' + listed + '}' if stage.named else f'[{listed}]'}{options})"

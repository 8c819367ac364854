"""What the mixtures of a pipeline have given in a lane, as a position tells it.

A schedule and the stats of sources rest on that. A mixture's **counts** are JSON:
`[amount, lanes, sources, held]`.

- `amount` is what it has given in this lane, through all rounds, in items or units of its `size`.
- `lanes` is the number of lanes that it runs in, or None if the position does not say.
- `sources` has `[items, tokens, passes, ending]` for each. `ending` is 1 if the end of the mixture would
  complete another pass.
- `held` is None, or `[amount, phases]` for weights that `strict=False` has replaced. Those hold up to that
  amount of the job's, because later stages replay what they chose.

A stage that replays records the first three at its reach, as it does `rounds`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from asyncdata.pipeline.chunks import Json, Position

if TYPE_CHECKING:
    from asyncdata.pipeline.node import Node


def counts_at(node: Node, position: Position) -> list[Json]:
    """For each of `node.mixtures`: the counts of all that the outputs before a position have drawn on."""
    if not node.mixtures:
        return []
    state, *starts = node.parts(position)
    found = [counts for pair in zip(node.inputs, starts, strict=True) for counts in counts_at(*pair)]
    if node.mixtures[-1] is node:
        return [*found, node.operator.counts(state, node.inputs, starts)]
    return furthest(found, node.recorded(position, "counts"))


def furthest(counts: list[Json], recorded: list[Json] | None) -> list[Json]:
    pairs = zip(counts, recorded or counts, strict=True)
    return [[*later[:3], own[3]] if later[0] > own[0] else own for own, later in pairs]


def record(node: Node, position: Position) -> list[Json]:
    return [counts[:3] for counts in counts_at(node, position)]


def counting_on(node: Node, last: Position, start: Position = None) -> Position:
    """`start`, with the counts of a run that has ended after the position `last`."""
    changes = []
    for mixture, counts in zip(node.mixtures, counts_at(node, last), strict=True):
        ended = not may_cut_short(node, mixture)
        sources = [[items, tokens, passes + ending * ended] for items, tokens, passes, ending in counts[2]]
        changes.append(partial(mixture.operator.counting_on, counts=[*counts[:2], sources, counts[3]]))
    return with_states(node, start, changes)


def extended(node: Node, start: Position, first: Position, second: Position, times: int) -> Position:
    """The start of a round, with what was counted between two other such starts added so many times."""
    changes = []
    for mixture, own, low, high in zip(
        node.mixtures, *(counts_at(node, at) for at in (start, first, second)), strict=True
    ):
        sources = [
            [a + times * (c - b) for a, b, c in zip(*rows, strict=True)][:3]
            for rows in zip(own[2], low[2], high[2], strict=True)
        ]
        counts = [own[0] + times * (high[0] - low[0]), high[1], sources, None]
        changes.append(partial(mixture.operator.counting_on, counts=counts))
    return with_states(node, None, changes)


def later_stages(node: Node, mixture: Node) -> Iterator[Node]:
    """Those between one of its mixtures and a node's output."""
    return (each for each in node.nodes() if each is not mixture and mixture in each.mixtures)


def may_cut_short(node: Node, mixture: Node) -> bool:
    return any(each.operator.name in ("take", "zip") for each in later_stages(node, mixture))


def with_states(node: Node, position: Position, changes: Sequence[Callable[[Json], Json]]) -> Position:
    """A position in which the state of each of `node.mixtures` has gone through its function."""
    if not node.mixtures:
        return position
    state, *starts = node.parts(position)
    inputs, first = [], 0
    for source, start in zip(node.inputs, starts, strict=True):
        inputs.append(with_states(source, start, changes[first : first + len(source.mixtures)]))
        first += len(source.mixtures)
    if node.transparent:
        return inputs[0]
    state = changes[-1](state) if node.mixtures[-1] is node else state
    return [state, *inputs, *(position or ())[1 + len(inputs) :]]

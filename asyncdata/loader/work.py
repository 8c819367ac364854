"""The work for one batch: the calls that turn samples of the order into what the loop receives.

It is one task, for any process. A sample that fails leaves a gap, and moves no other sample's random draws.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from asyncdata.pipeline.chunks import Json, Origin
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.mapper import Mapper, parts_of
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator
from asyncdata.pipeline.segment import OpenStage, Stateless
from asyncdata.runtime.calls import call_all
from asyncdata.runtime.executor import DROPPED, NoResult, Step, width
from asyncdata.runtime.functions import is_async
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.signals import gather
from asyncdata.runtime.sizing import weigh
from asyncdata.sources.files import FileSource, ListedBuckets
from asyncdata.stages.decode import MatchCheck
from asyncdata.stages.take import Enumerate
from asyncdata.storage import origin_of
from asyncdata.storage.patterns import expand

SETTLED = -1
"""The counter of a sample that had passed its stage before the resume."""

_WAITING_SAMPLES = 256
"""So many samples keep a stage busy that waits for the network."""


def is_work(stage: Operator) -> bool:
    """Whether it can be applied to any sample alone, if a skip leaves a gap."""
    if isinstance(stage, Mapper):
        return not stage.chooses
    return isinstance(stage, Enumerate) or (stage.kind is Kind.TRANSPARENT and stage.name != "cache")


class InputCount(NamedTuple):
    """The state of a stage of the work."""

    start: int
    gaps: frozenset[int] = frozenset()
    """The later inputs that are settled already."""

    @classmethod
    def of(cls, state: Json) -> InputCount:
        start, gaps, *_ = parts_of(state)
        return cls(start, frozenset(gaps))

    def state(self, count: int) -> Json:
        later = sorted(gap for gap in self.gaps if gap >= self.start + count)
        return [self.start + count, later, 0] if later else self.start + count

    def counters(self, counts: range | list[int], lane: int, lanes: int) -> list[int]:
        """What the random draws of these inputs come from."""
        numbers = (self.start + count for count in counts)
        return [SETTLED if number in self.gaps else number * lanes + lane for number in numbers]


class Call(NamedTuple):
    """One stage, for each sample of some `Work`."""

    node: Any
    """Its number and its context's fields stand for them on the way to another process."""
    ctx: Any
    counters: list[int]


@dataclass
class Work:
    """Some samples: the `items`, or what the `parts` give for their rows, after the `calls`."""

    items: list[Any]
    origins: list[Origin] | None = None
    parts: list[tuple[list[int], Work]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    load: Callable[[list[Any]], list[Any]] | None = None
    """Turns the items, which are then indexes, into samples. It may block."""

    @classmethod
    def joined(cls, parts: list[tuple[list[int], Work]]) -> Work:
        if len(parts) == 1:
            return parts[0][1]
        size = sum(len(rows) for rows, _ in parts)
        origins: list[Origin] = [()] * size
        for rows, part in parts:
            for row, origin in zip(rows, part.origins or (), strict=False):
                origins[row] = origin
        return cls([None] * size, origins if parts and parts[0][1].origins else None, parts)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: slice) -> Work:
        start, stop, _ = rows.indices(len(self))
        parts = []
        for places, part in self.parts:
            if (low := bisect_left(places, start)) < (high := bisect_left(places, stop)):
                parts.append(([place - start for place in places[low:high]], part[low:high]))
        calls = [Call(node, ctx, counters[rows]) for node, ctx, counters in self.calls]
        return Work(self.items[rows], self.origins and self.origins[rows], parts, calls, self.load)

    def leaves(self) -> Iterator[Work]:
        for _, part in self.parts:
            yield from part.leaves()
        if not self.parts:
            yield self

    def converted(self, change: Callable[[Call], Call]) -> Work:
        parts = [(rows, part.converted(change)) for rows, part in self.parts]
        return Work(self.items, None, parts, list(map(change, self.calls)))


class Failure(NamedTuple):
    stage: int
    error: BaseException
    sample: str
    entry: tuple[str, int] | None
    """Its scope and place, if the stage has a journal."""


class Names(NamedTuple):
    """What a `decode` with decoders of the user's has found in some samples."""

    check: int
    """The number of the stage that checks them."""
    samples: int
    matched: bool
    undecoded: dict[Any, None]


@dataclass
class Outcome:
    batch: Any = None
    rows: list[int] = field(default_factory=list)
    """The samples that are in the batch. Without any, there is none."""
    failures: list[Failure] = field(default_factory=list)
    usage: list[tuple[int, int, float]] = field(default_factory=list)
    """A stage's number, inputs and seconds."""
    names: list[Names] = field(default_factory=list)
    busy: int = 1
    """How many samples it takes to keep the calls busy."""
    weight: int = 1
    """The bytes of the samples at their largest, which is often before they are decoded and cropped."""


async def perform(resources: Resources, samples: Work, batched: Work | None) -> Outcome:
    """`batched` has the calls for the list of the samples. Without it, there is one, and it is the batch."""
    outcome = Outcome()
    results = await _apply(resources, samples, outcome)
    rows = [row for row, result in enumerate(results) if result is not DROPPED]
    if rows and batched is not None:
        results = await _apply(resources, replace(batched, items=[[results[row] for row in rows]]), outcome)
    if rows and results[0] is not DROPPED:
        outcome.batch, outcome.rows = results[0], rows
    return outcome


async def _apply(resources: Resources, work: Work, outcome: Outcome) -> list[Any]:
    items = list(work.items)
    if work.parts:
        found = await gather(_apply(resources, part, outcome) for _, part in work.parts)
        for (rows, _), results in zip(work.parts, found, strict=True):
            for row, result in zip(rows, results, strict=True):
                items[row] = result
    for call in work.calls:
        if SETTLED in call.counters:
            items = [DROPPED if n == SETTLED else item for item, n in zip(items, call.counters, strict=True)]
    opened = [_OpenCall(call) for call in work.calls]
    for together in _groups(opened):
        if not (rows := [row for row, item in enumerate(items) if item is not DROPPED]):
            break
        outcome.names += together[0].names([items[row] for row in rows])
        for each in together:
            each.counters[:] = [each.call.counters[row] for row in rows]
        steps = [each.step for each in together]
        results, seconds = await call_all(resources, steps, 0, [items[row] for row in rows])
        for place, (row, result) in enumerate(zip(rows, results, strict=True)):
            items[row] = DROPPED if type(result) is NoResult else result
            if type(result) is NoResult and result.error:
                outcome.failures.append(together[result.step].failure(place, result.error, result.sample))
        outcome.usage += [(each.number, len(rows), s) for each, s in zip(together, seconds, strict=True)]
        outcome.weight = max(outcome.weight, weigh(results))
        outcome.busy = max(outcome.busy, width(steps), _WAITING_SAMPLES * is_async(steps[0].fn))
    return items


def _groups(calls: list[_OpenCall]) -> list[list[_OpenCall]]:
    """Plain functions run together, up to one whose inputs must be looked at."""
    groups: list[list[_OpenCall]] = []
    for call in calls:
        if not groups or call.check or is_async(call.step.fn) or is_async(groups[-1][0].step.fn):
            groups.append([])
        groups[-1].append(call)
    return groups


class _OpenCall:
    def __init__(self, call: Call) -> None:
        node: Node = call.node
        ctx: RunContext = call.ctx
        self.call, self.number = call, ctx.meters.number(node)
        self.check = node.inputs[0] if isinstance(node.inputs[0].operator, MatchCheck) else None
        self.counters: list[int] = []
        """Of the samples that have reached the stage."""
        if isinstance(node.operator, Stateless):
            self.step = OpenStage(node, ctx, 0, 0, self.counters).step
        else:
            numbers = self.counters
            self.step = Step(id(node.operator), "enumerate", lambda x, n: (numbers[n], x), None, indexed=True)

    def names(self, inputs: list[Any]) -> list[Names]:
        if not (self.check and isinstance(check := self.check.operator, MatchCheck)):
            return []
        undecoded: dict[Any, None] = {}
        matched = check.look(inputs, undecoded)
        return [Names(self.call.ctx.meters.number(self.check), len(inputs), matched, undecoded)]

    def failure(self, place: int, error: BaseException, sample: str) -> Failure:
        count = self.counters[place] // self.call.ctx.lanes
        name = f"item {sample}" if self.call.node.transparent else f"item {count} of its input: {sample}"
        stage = self.call.node.operator
        scope = isinstance(stage, Mapper) and stage.journal_scope(self.call.ctx)
        return Failure(self.number, error, name, (scope, self.counters[place]) if scope else None)


def makes_calls(node: Node) -> bool:
    return isinstance(node.operator, Stateless | Enumerate)


def share_buckets(root: Node, resources: Resources) -> None:
    """Tell `fetch` how each `files` reaches its buckets, in a process that may not run that source."""
    for source in root.sources():
        if (
            isinstance(source, FileSource)
            and source.name == "files"
            and (source.storage_options or source.transfer)
        ):
            origins = [each + "/" for url in source.urls for each in expand(origin_of(url))]
            ListedBuckets.of(resources).add(origins, source.storage(resources))
            ListedBuckets.of(resources).add_manifest(source.urls[0], source.storage(resources))

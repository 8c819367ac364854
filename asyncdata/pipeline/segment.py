"""Segments: runs of stages that only call a function on each item, and are applied as one task.

A segment is an execution plan. Its positions are those that its stages would have one by one.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, takewhile
from time import perf_counter
from typing import Any, TypeAlias

from asyncdata.errors import Fatal, WorkerError
from asyncdata.pipeline.chunks import After, Chunk, Json, Origin, Position
from asyncdata.pipeline.context import Pace, RunContext
from asyncdata.pipeline.counts import record
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import listed
from asyncdata.pipeline.upstream import Locate, Upstream
from asyncdata.runtime.calls import Known, OrderedCalls, call_all
from asyncdata.runtime.executor import NoResult, Step, width
from asyncdata.runtime.functions import is_async
from asyncdata.runtime.metrics import Meter
from asyncdata.runtime.pool import Dispatcher
from asyncdata.runtime.seeds import Seed as Seed
from asyncdata.runtime.seeds import seeder
from asyncdata.runtime.sizing import LINGER, ChunkSizer

Collect: TypeAlias = Callable[[], Awaitable[tuple[Sequence[int], list[Any]] | None]]


@operator
class Stateless(Operator):
    """A stage that a segment can hold. Its state is the count of its inputs."""

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        """The call for one item. An index counts from where the stage was opened, and `seed` takes one."""
        raise NotImplementedError

    @property
    def users_code(self) -> object:
        """The function or dataset whose generators a worker seeds, if the stage has one."""
        return self if self.kind is Kind.TRANSPARENT else None

    def in_step(self, ctx: RunContext) -> bool:
        """Whether its n-th output is that of its n-th input."""
        raise NotImplementedError

    def sizer(self, ctx: RunContext) -> ChunkSizer | None:
        """Its own rule for how many items are in flight."""
        return None

    @property
    def needs_cores(self) -> bool:
        """Whether its calls are worth sending to other workers."""
        return False


@operator
class Batcher(Operator):
    kind = Kind.REGROUPING
    size: int
    drop_last: bool = False
    timeout: float | None = None

    async def batches(self, source: Upstream) -> AsyncGenerator[list[list[Any]], None]:
        size = self.size
        held: list[Any] = []
        async for items in source:
            held += items
            if whole := len(held) - len(held) % size:
                batches = [held[start : start + size] for start in range(0, whole, size)]
                del held[:whole], items
                yield batches
                del batches
        if held and not self.drop_last:
            yield [held]


@dataclass(frozen=True)
class OpenStage:
    node: Node
    ctx: RunContext
    start: int
    """The count of its inputs when it was opened."""
    first: int
    """The same for its seeds. A stage that has no count of its own takes that of its input."""
    counters: Sequence[int] | None = None
    """What seeds each item instead, if the items do not follow each other in one lane."""

    @classmethod
    def at(cls, node: Node, ctx: RunContext, start: int, input_position: Position) -> OpenStage:
        count = node.inputs[0].parts(input_position)[0] if node.transparent else start
        return cls(node, ctx, start, count if isinstance(count, int) else 0)

    @cached_property
    def step(self) -> Step:
        stage, ctx, first = self.node.operator, self.ctx, self.first
        counters = self.counters
        assert isinstance(stage, Stateless)
        if stage.random:
            key = ctx.key("map", self.node.inputs[0].draws, ctx.branch)
        else:
            key = ctx.key("globals", sum(not node.transparent for node in self.node.nodes()), ctx.branch)

        def seed(index: int) -> Seed:
            return key, (first + index) * ctx.lanes + ctx.lane if counters is None else counters[index]

        step = replace(stage.step(ctx, seed), meter=ctx.meter)
        # A transparent one does a source's lookups.
        return seeded_step(stage, step, ctx, seed) if self.node.transparent else step

    def name_input(self, index: int, sample: str) -> str:
        return (
            f"item {sample}" if self.node.transparent else f"item {self.start + index} of its input: {sample}"
        )


def seeded_step(stage: Stateless, step: Step, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
    """A step that is all the user's code, as a worker calls it: seeded for each item, if it runs alone."""
    fn, owner = step.fn, id(stage)
    if not ctx.resources.in_worker:
        return step
    if is_async(fn) or step.concurrency != 1:
        return replace(step, fn=partial(seeder.acall if is_async(fn) else seeder.call, fn))
    if step.bulk:
        return replace(step, fn=partial(seeder.call_in_bulk, owner, seed, fn), indexed=True)
    return replace(
        step, fn=lambda item, index: seeder.call_seeded(owner, seed(index), fn, item), indexed=True
    )


class Segment:
    """Only its last stage may drop or reorder items. With helpers it may span one `batch`, and then a task
    makes whole batches, so that their samples never travel between processes.
    """

    def __init__(self, stages: list[OpenStage]) -> None:
        self.stages = stages
        batchers = (n for n, stage in enumerate(stages) if isinstance(stage.node.operator, Batcher))
        self._cut = next(batchers, None)
        """The number of the stage that batches."""
        self._ctx = stages[-1].ctx
        self._seconds = [0.0] * len(stages)
        self._source: Upstream
        self._dropped = 0
        self._passes, self._is_local = self._ctx.resources.passes, False

    @classmethod
    def ending_with(cls, ctx: RunContext, source: Upstream, start: int) -> Segment:
        """Take over as many of the stages before the one that reads `source` as can share its tasks."""
        stages = [OpenStage.at(source.reader, ctx, start, source.origin.position)]
        may_batch = Dispatcher.of(ctx.resources).processes > 1 and not ctx.quota
        while not is_async(stages[-1].step.fn):
            found = _fusable(source.node, source.ctx, source.origin.position)
            if may_batch and not found and isinstance(source.node.operator, Batcher):
                found, may_batch = _fusable_batch(source), False
            if not found:
                break
            stages.insert(0, found)
            source = source.bypass()
        source.ctx = replace(source.ctx, meter=Meter())  # The segment tells waiting from working itself.
        segment = cls(stages)
        segment._source = source
        return segment

    @asynccontextmanager
    async def calling(self, ordered: bool, known: Known) -> AsyncIterator[Collect]:
        """Run the segment, and give a function for its next results, as `OrderedCalls.collect`."""
        source, batcher = self._source, self._batcher
        source.run_ahead(1)
        inputs = batcher.batches(source) if batcher else source
        if quota := source.quota:
            quota.follow(lambda outputs: outputs + self._dropped, self._spare_calls())
            inputs, source.needed = quota.admitted(source), None
        async with aclosing(source), aclosing(self._calls(inputs, ordered, known)) as calls:
            yield partial(self._collect, calls)

    def output(self, items: list[Any], locate: Locate, origins: list[Origin] | None) -> Chunk:
        """A chunk of the last stage, as `Upstream.output` makes one."""
        count = partial(_input_count, self.stages[-1].start, self._size, self._source.count)
        low, high = count(locate(1)[1]), count(locate(len(items))[1])
        layout = [(stage.node.transparent, stage.start) for stage in self.stages]
        after = partial(_position, layout, self._cut, locate, count, self._source.span(low, high))
        self._source.forget(high)
        return Chunk(items, after, origins)

    def reliance(self, count: int) -> Callable[[], Json]:
        """The rounds and the mixtures' counts after so many of the last stage's inputs, for later."""
        source = self._source
        node, mark = (
            source.node,
            source.mark(_input_count(self.stages[-1].start, self._size, source.count, count)),
        )

        def reliance() -> Json:
            position = mark()
            rounds = list(map(list, node.rounds(position))) if node.repeats_files else None
            return [rounds, record(node, position)] if node.mixtures else [rounds]

        return reliance

    def origins(self, indexes: Iterable[int]) -> list[Origin] | None:
        """Of the last stage's inputs, if the context asks for them."""
        log, start, size = self._source.origins, self.stages[-1].start, self._size
        if not log:
            return None
        if self._cut is None:
            return log.at(index - start for index in indexes)
        return [listed(log.between((index - start) * size, (index - start + 1) * size)) for index in indexes]

    def forget(self, before: int) -> None:
        self._source.forget(_input_count(self.stages[-1].start, self._size, self._source.count, before))

    async def apply(self, first: int, inputs: list[Any]) -> tuple[list[Any], list[float]]:
        """One task, in this process: the results for some items or batches, and each stage's seconds."""
        resources, cut = self._ctx.resources, self._cut
        if cut is None:
            return await call_all(resources, _steps(self.stages), first, inputs)
        size, samples = self._size, list(chain.from_iterable(inputs))
        samples, before = await call_all(resources, _steps(self.stages[:cut]), first * size, samples)
        sound = len(list(takewhile(lambda sample: type(sample) is not NoResult, samples)))
        count = len(inputs) if sound == len(samples) else sound // size
        batches = [samples[n * size : (n + 1) * size] for n in range(count)]
        results, after = await call_all(resources, _steps(self.stages[cut + 1 :]), first, batches)
        results = [replace(r, step=r.step + cut + 1) if type(r) is NoResult else r for r in results]
        failure = [replace(sample, index=first * size + sound) for sample in samples[sound : sound + 1]]
        return results + failure * (len(inputs) - count), [*before, 0.0, *after]

    @property
    def _batcher(self) -> Batcher | None:
        batcher = None if self._cut is None else self.stages[self._cut].node.operator
        return batcher if isinstance(batcher, Batcher) else None

    @property
    def _size(self) -> int:
        return self._batcher.size if self._batcher else 1

    def _spare_calls(self) -> int:
        """How many calls may start for outputs that nobody has asked for."""
        if self._ctx.pace is Pace.ON_DEMAND:
            return 0
        processes = Dispatcher.of(self._ctx.resources).processes
        return sum(processes * (step.concurrency or 1) - 1 for step in _steps(self.stages))

    def _calls(self, inputs: AsyncIterator[list[Any]], ordered: bool, known: Known) -> OrderedCalls:
        resources, stages, last = self._ctx.resources, self.stages, self.stages[-1].node.operator
        assert isinstance(last, Stateless)
        dispatcher, depth = Dispatcher.of(resources), 2 if ordered else 4
        if dispatcher.processes == 1 or not any(_needs_cores(stage.node) for stage in stages):
            busy = width(steps := _steps(stages))
            # Samples that a batch is waiting for anyway can wait longer for company.
            demand = self._ctx.demand
            batch = 1 if is_async(steps[0].fn) else demand.span  # Those take no thread, and may cost money.
            sizer = ChunkSizer(depth * busy, linger=LINGER * (5 if demand.rows else 1), batch=batch)
            calls = OrderedCalls(
                resources, steps, inputs, ordered, known, busy, last.sizer(self._ctx) or sizer
            )
            self._seconds, self._is_local = calls.seconds, True
            return calls
        cut = -1 if self._cut is None else self._cut
        per_item = -(-width(_steps(stages[:cut])) // self._size) if cut > 0 else 1
        busy = dispatcher.processes * max(per_item, width(_steps(stages[cut + 1 :])))
        # Each worker has its next task at hand. Unordered ones are small, so that a slow call holds up few.
        tasks = 2 * dispatcher.processes if ordered else 4 * busy
        key = Dispatcher, ordered, *(id(stage.node) for stage in stages)
        step = Step(key, "task", partial(self._dispatch, dispatcher, key), tasks, indexed=True, bulk=True)
        sizer = ChunkSizer(depth * busy, dispatcher.processes)
        return OrderedCalls(resources, [step], inputs, ordered, known, busy, sizer)

    async def _dispatch(
        self, dispatcher: Dispatcher, key: object, inputs: list[Any], first: int
    ) -> list[Any]:
        meters = self._ctx.meters
        plan = [
            (meters.number(stage.node), stage.ctx.portable(), stage.start, stage.first)
            for stage in self.stages
        ]

        async def here() -> Any:
            return await self.apply(first, inputs), None

        try:
            (results, seconds), reading = await dispatcher.run(key, here, "apply", plan, first, inputs)
        except (Fatal, WorkerError):
            raise
        except Exception as error:  # Items' own failures are among the results, so no `Skip` may take this.
            raise Fatal(f"A worker could not run a task: {error!r}") from error
        self._seconds = [sum(pair) for pair in zip(self._seconds, seconds, strict=True)]
        if reading:
            meters.add(reading)
        return list(results)

    async def _collect(self, calls: OrderedCalls) -> tuple[Sequence[int], list[Any]] | None:
        """The time that it takes is divided among the stages by what their calls have taken."""
        if (resources := self._ctx.resources).in_worker and resources.passes != self._passes:
            self._passes, self.stages = resources.passes, [replace(stage) for stage in self.stages]
            if self._is_local:  # The stages may have been given new functions for this pass.
                calls.replace_steps(_steps(self.stages))
        start, starved = perf_counter(), calls.starved
        collected = await calls.collect()
        if collected and (quota := self._source.quota):
            self._dropped += sum(type(result) is NoResult for result in collected[1])
            quota.changed.notify()
        elapsed, total = perf_counter() - start, sum(self._seconds)
        busy, count = elapsed - (calls.starved - starved), len(collected[1]) if collected else 0
        for number, (stage, seconds) in enumerate(zip(self.stages, self._seconds, strict=True)):
            meter = stage.ctx.meter
            meter.waiting += elapsed - busy * (seconds / total if total else 1 / len(self.stages))
            meter.waiting += seeder.waited.pop(id(stage.node.operator), 0.0)  # That is another stage's work.
            if stage is not self.stages[-1]:
                items = count
                if collected and self._cut is not None and number < self._cut:
                    items = sum(min(self._size, self._source.count - n * self._size) for n in collected[0])
                stage.ctx.meters.made(stage.node, stage.ctx.lane, start, items)
        return collected


def _steps(stages: Sequence[OpenStage]) -> list[Step]:
    return [stage.step for stage in stages]


def _needs_cores(node: Node) -> bool:
    return isinstance(node.operator, Stateless) and node.operator.needs_cores


def uses_helpers(root: Node) -> bool:
    """Whether a pipeline has anything to do for workers that run no lane."""
    return any(map(_needs_cores, root.nodes()))


def _fusable(node: Node, ctx: RunContext, position: Position) -> OpenStage | None:
    """The stage, if it can run inside a segment: in a thread, and with a plain count for its state."""
    state = node.parts(position)[0]
    if isinstance(node.operator, Stateless) and node.operator.in_step(ctx) and not isinstance(state, list):
        stage = OpenStage.at(node, node.context(ctx), state or 0, node.parts(position)[1])
        return None if is_async(stage.step.fn) else stage
    return None


def _fusable_batch(source: Upstream) -> OpenStage | None:
    """A `batch` is worth taking in if what comes before it goes to the workers."""
    batch, position = source.node, source.origin.position
    node, ctx = batch, source.ctx
    if isinstance(batch.operator, Batcher) and batch.operator.timeout:
        return None
    while True:
        [node], ctx, position = node.inputs, node.input_context(ctx), node.parts(position)[1]
        if not _fusable(node, ctx, position):
            return None
        if _needs_cores(node):
            return OpenStage(batch, batch.context(source.ctx), 0, 0)


def _input_count(start: int, size: int, read: int, count: int) -> int:
    """The items of the segment's input that its last stage has had at this count. A last batch is short."""
    return min((count - start) * size, read)


def _position(
    layout: list[tuple[bool, int]],
    cut: int | None,
    locate: Locate,
    input_count: Callable[[int], int],
    upstream: After,
    k: int,
) -> Position:
    last, count = locate(k)
    items, outputs = input_count(count), count - layout[-1][1]
    position = upstream(items)
    for number, (transparent, start) in enumerate(layout):
        if number == len(layout) - 1:
            state = last
        elif number == cut:
            state = None
        else:
            state = start + (items if cut is None or number < cut else outputs)
        position = position if transparent else [state, position]
    return position

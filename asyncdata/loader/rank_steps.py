"""One rank's part of each step under `global_batch`: its lanes' samples, cut into batches."""

import asyncio
import logging
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from asyncdata.loader.batch_tasks import BatchTasks, BatchWork
from asyncdata.loader.counted import counted
from asyncdata.loader.cut import Cut
from asyncdata.loader.delivery import Delivery
from asyncdata.loader.state import LaneStates
from asyncdata.loader.work import Call, InputCount, Work, makes_calls, share_buckets
from asyncdata.order.dealer import LaneState, as_ended
from asyncdata.order.steps import StepPlan
from asyncdata.pipeline.chunks import (
    Chunk,
    ChunkQueue,
    Chunks,
    Mark,
    Origin,
    PositionLog,
    StartPosition,
)
from asyncdata.pipeline.context import Pace, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.runtime.quota import Quota
from asyncdata.runtime.signals import stop

_PLANNED_SAMPLES = 2048
REPORT_EVERY = 10.0

log = logging.getLogger("asyncdata")


@dataclass(frozen=True)
class StepPosition:
    """What a rank's steps open at, and what their `after` gives."""

    plan: StepPlan
    repeated: bool
    """See `Cut`."""
    at: LaneStates | None = None
    """At the start of the step. A lane's first number counts samples."""
    turn: int = 0
    within: int = 0
    skip: int = 0
    """The steps to pass over first."""
    lanes: range | None = None
    """Only pass over, in these lanes, and give one item: whether they have a sample left."""
    stops: bool = False
    """With `lanes`: they count as ended where `uneven="stop"` ends the epoch."""
    eager: bool = True
    """Batches are made before they are asked for."""


def knows_all(cut: Cut, plan: StepPlan) -> bool:
    """Whether each rank can follow all lanes."""
    return cut.counted or plan.lanes == 1 or plan.world_size == 1


class _OrderLane:
    """The order of one lane. Counts are from where it was opened."""

    def __init__(self, cut: Cut, start: StepPosition, number: int, state: list[Any]) -> None:
        self.number, self.count = number, 0
        self.counts, self.opening = cut.split(state[0], state[1])
        self._cut, self._plan, self._given = cut, start.plan, int(state[0])
        self._base = start.plan.given(number, start.turn)

    def due(self, turn: int) -> int:
        """Its count at the start of a turn, if it lasts that long."""
        return self._plan.given(self.number, turn) - self._base

    def own(self, turn: int) -> range:
        """The counts that fall to this rank in a turn."""
        places, cuts = self._plan.places(self.number, turn), self._plan.cuts
        shift = self.due(turn) - places.start
        return range(max(places.start, cuts[0]) + shift, min(places.stop, cuts[-1]) + shift)

    def mark(self, turn: int) -> Callable[[], LaneState]:
        batches = turn * self._plan.world_size * self._plan.batches
        return partial(
            _lane_state, self._cut, self.counts, self._given, self.count, batches, self._position()
        )

    def _position(self) -> Mark:
        raise NotImplementedError

    async def has_more(self) -> bool:
        raise NotImplementedError

    async def pass_to(self, turn: int) -> None:
        raise NotImplementedError

    async def take(self, turn: int) -> Work:
        """Pass a turn, and give this rank's samples of it."""
        raise NotImplementedError

    async def aclose(self) -> None:
        pass


def _lane_state(
    cut: Cut, counts: list[InputCount], given: int, count: int, batches: int, position: Mark
) -> LaneState:
    return [given + count, cut.join(counts, count, batches, position())]


class _CountedLane(_OrderLane):
    def __init__(self, cut: Cut, start: StepPosition, ctx: RunContext, state: list[Any]) -> None:
        super().__init__(cut, start, ctx.lane, state)
        self.order = counted(cut.order, ctx, self.opening)
        self._planned: deque[Work] = deque()

    def _position(self) -> Mark:
        return partial(self.order.position, self.count)

    async def has_more(self) -> bool:
        return self.count < self.order.length

    async def pass_to(self, turn: int) -> None:
        self.count = min(self.due(turn), self.order.length)

    async def take(self, turn: int) -> Work:
        await self.pass_to(turn + 1)
        if self.number not in self._plan.mine:
            return Work([])
        if not self._planned:  # Arithmetic on arrays costs little more for many turns than for one.
            turns = range(
                turn, turn + 1 + min(256, _PLANNED_SAMPLES * self._plan.world_size // self._plan.size)
            )
            owns = [np.arange(own.start, min(own.stop, self.order.length)) for own in map(self.own, turns)]
            edges = np.cumsum([0, *map(len, owns)]).tolist()
            work = await self.order.work(np.concatenate(owns)) if edges[-1] else Work([])
            self._planned.extend(map(work.__getitem__, map(slice, edges, edges[1:])))
        return self._planned.popleft()


class _StreamLane(_OrderLane):
    def __init__(self, cut: Cut, start: StepPosition, ctx: RunContext, state: list[Any]) -> None:
        super().__init__(cut, start, ctx.lane, state)
        # A resume within a step needs the same samples again.
        ctx = replace(ctx, shared=ctx.shared or start.plan.is_shared(ctx.lane), replayed=True)
        ctx = replace(ctx, replica=int(not start.plan.is_first(ctx.lane)))
        self._quota, self._turn = None if ctx.pace is Pace.FREE else Quota(), start.turn
        ctx, origin = replace(ctx, quota=self._quota), StartPosition(cut.order.resumable(self.opening))
        self._log = PositionLog(0, origin)
        self._queue = ChunkQueue(cut.order.open_at(ctx, origin), max(1, len(self.own(start.turn))))
        self._task = asyncio.create_task(self._queue.fill())
        self._chunk: Chunk | None = None

    def _position(self) -> Mark:
        return partial(self._log.span(self.count, self.count), self.count)

    async def has_more(self) -> bool:
        if self._quota:  # The samples of the turn at hand are asked for together.
            self._quota.ask(max(self.count + 1, self.due(self._turn + 1)))
        if self.count == self._log.count:
            self._chunk = None
            self._log.forget(self.count)
            await self._queue.wait()
            if chunk := self._queue.take():
                self._chunk = chunk
                self._log.add(chunk)
        return self.count < self._log.count

    async def pass_to(self, turn: int) -> None:
        await self._read(turn, range(0))

    async def take(self, turn: int) -> Work:
        return await self._read(turn + 1, self.own(turn))

    async def aclose(self) -> None:
        await stop([self._task])

    async def _read(self, turn: int, own: range) -> Work:
        """Up to the start of a turn."""
        stop, self._turn = self.due(turn), turn - 1
        items: list[Any] = []
        origins: list[Origin] = []
        while self.count < stop and await self.has_more():
            assert self._chunk
            first, before = self._log.count - len(self._chunk.items), self.count
            self.count = min(stop, self._log.count)
            if kept := range(max(own.start, before) - first, min(own.stop, self.count) - first):
                items += self._chunk.items[kept.start : kept.stop]
                origins += (self._chunk.origins or [])[kept.start : kept.stop]
        self._turn = turn
        return Work(items, origins or None)


class _Steps:
    def __init__(self, node: Node, ctx: RunContext, start: StepPosition) -> None:
        self.cut, self._start, self._plan = Cut(node, start.repeated), start, start.plan
        self._contexts = self.cut.contexts(ctx)
        self._knows_all = knows_all(self.cut, self._plan)
        numbers = start.lanes or (range(self._plan.lanes) if self._knows_all else self._plan.mine)
        states = {number: [0, None] if start.at is None else start.at[number] for number in numbers}
        kind = _CountedLane if self.cut.counted else _StreamLane
        self._numbers, self._turn = numbers, start.turn
        self._lanes: list[_OrderLane] = [
            kind(self.cut, start, replace(ctx, lane=number), state)
            for number, state in states.items()
            if state
        ]
        self._opened = list(self._lanes)
        self._ended = {number: state for number, state in states.items() if not state}

    async def aclose(self) -> None:
        for lane in self._lanes:
            await lane.aclose()

    async def pass_over(self) -> bool:
        """Skip as the start asks, or up to the end of the lanes. Say whether they go on."""
        target, report = self._turn + self._start.skip, monotonic() + REPORT_EVERY
        if self._start.skip and not self.cut.counted:
            log.info("Passing over %s steps.", f"{self._start.skip:,}")
        while (alive := await self._go_on()) and self._turn < target:
            stride = target if self.cut.counted else max(1, 256 * self._plan.lanes // self._plan.size)
            before, self._turn = self._turn, min(target, self._turn + stride)
            for lane in self._lanes:
                await lane.pass_to(self._turn)
            if not any([await lane.has_more() for lane in self._lanes]):
                self._turn = max(self._last_turn(lane, before) for lane in self._lanes)
            if monotonic() > report:
                log.info("%s steps are left to pass over.", f"{target - self._turn:,}")
                report = monotonic() + REPORT_EVERY
        return alive

    def _last_turn(self, lane: _OrderLane, low: int) -> int:
        """The first turn in which a lane that has ended has no sample."""
        if self.drops_last:
            return self._start.turn + lane.count // self._plan.size
        return low + bisect_left(range(low, self._turn), lane.count, key=lane.due)

    async def is_complete(self) -> bool:
        """Whether `drop_last` keeps the next step. It is passed."""
        await self._lanes[0].pass_to(self._turn + 1)
        return self._lanes[0].count == self._lanes[0].due(self._turn + 1)

    async def first_short(self) -> int | None:
        """The first turn, up to the next one, that leaves some rank without a sample. That one is passed."""
        plan, lanes, turns = self._plan, self._opened, range(self._start.turn, self._turn + 1)
        for lane in self._lanes:
            await lane.pass_to(turns.stop)
        lasting = (bisect_right(turns, lane.count, key=lane.due) - 1 for lane in lanes)
        for turn in turns[min(lasting) if len(lanes) == plan.lanes else 0 :]:
            counts = plan.counts(
                {x.number: plan.places(x.number, turn)[: max(0, x.count - x.due(turn))] for x in lanes}
            )
            if not (counts.any() and (counts[:, counts.any(axis=0)] if self._knows_all else counts).all()):
                return turn
        return None

    async def batches(self) -> AsyncGenerator[BatchWork, None]:
        plan, first = self._plan, 0 if self._start.skip else self._start.within
        alive = await self.pass_over()
        while alive:
            turn, before = self._turn, self.mark()
            taken = [(lane, lane.count, await lane.take(turn)) for lane in self._lanes]
            filled = {lane.number: plan.places(lane.number, turn)[: lane.count - n] for lane, n, _ in taken}
            if self.drops_last and sum(map(len, filled.values())) < plan.size:
                return
            counts = self._counts(filled)
            needed = counts.any(axis=0) if self._knows_all else np.ones(plan.batches, bool)
            short = not counts[:, needed].all()
            self._turn += 1
            after, records = self.mark(), self.cut.order.repeats_files or self.cut.order.mixtures
            reaching = [x.number for x, _, _ in taken if records and x.count == x.due(self._turn)]
            for number in range(first, plan.batches):
                samples = self._samples([(lane, work) for lane, _, work in taken if work], turn, number)
                done = number + 1 == plan.batches
                yield BatchWork(
                    samples,
                    self._batched((turn * plan.world_size + plan.rank) * plan.batches + number),
                    Delivery(step_done=done, needed=bool(needed[number]), short=short),
                    after if done else partial(_within, before, after, reaching, number + 1),
                )
                del samples
            del taken
            first, alive = 0, await self._go_on()

    @property
    def drops_last(self) -> bool:
        return self.cut.batcher.drop_last and self._plan.lanes == 1

    def mark(self) -> Callable[..., StepPosition]:
        marks = {lane.number: lane.mark(self._turn) for lane in self._lanes}
        ended = self._ended
        start, numbers, turn = (
            replace(self._start, at=None, skip=0, lanes=None, stops=False),
            self._numbers,
            self._turn,
        )

        def position(within: int = 0) -> StepPosition:
            at = {number: marks[number]() if number in marks else ended[number] for number in numbers}
            return replace(start, at=at, turn=turn, within=within)

        return position

    async def _go_on(self) -> bool:
        for lane in list(self._lanes):
            if not await lane.has_more():
                await lane.aclose()
                self._ended = {**self._ended, lane.number: as_ended(lane.mark(self._turn)())}
                self._lanes.remove(lane)
        return bool(self._lanes)

    def _counts(self, filled: dict[int, range]) -> Any:
        """The samples in each batch, of all ranks or else of this one."""
        plan = self._plan
        if self._knows_all and sum(map(len, filled.values())) == plan.size and not plan.has_empty_batches:
            return np.ones((1, plan.batches), bool)
        counts = plan.counts(filled)
        return counts if self._knows_all else counts[plan.rank, None]

    def _samples(self, taken: list[tuple[_OrderLane, Work]], turn: int, number: int) -> Work:
        plan, stages = self._plan, self.cut.on_samples
        parts: list[tuple[list[int], Work]] = []
        counters: list[list[int]] = [[] for _ in stages]
        for lane, work in taken:
            first = max(plan.places(lane.number, turn).start, plan.cuts[0])
            rows = slice(max(0, plan.cuts[number] - first), max(0, plan.cuts[number + 1] - first))
            if counts := lane.own(turn)[: len(work)][rows]:
                size = sum(len(places) for places, _ in parts)
                parts.append((list(range(size, size + len(counts))), work[rows]))
                for numbers, count in zip(counters, lane.counts, strict=True):
                    numbers += count.counters(counts, lane.number, plan.lanes)
        samples = Work.joined(parts)
        samples.calls += self._calls(stages, counters)
        return samples

    def _batched(self, number: int) -> Work | None:
        """For the batch with this number among those of all ranks."""
        stages = self.cut.on_batches
        return Work([None], calls=self._calls(stages, [[number]] * len(stages))) if self.cut.batch else None

    def _calls(self, stages: list[Node], counters: list[list[int]]) -> list[Call]:
        pairs = reversed(list(zip(stages, counters, strict=True)))
        return [Call(node, self._contexts[node], numbers) for node, numbers in pairs if makes_calls(node)]


def _within(
    before: Callable[..., StepPosition], after: Callable[..., StepPosition], lanes: list[int], batches: int
) -> StepPosition:
    """The position within a step. These lanes add their states at its end, as the reach of `order.dealer`."""
    position = before(batches)
    if not lanes:
        return position
    starts, ends = position.at or {}, after().at or {}
    return replace(position, at={**starts, **{n: [*(starts[n] or ()), 0, [], ends[n]] for n in lanes}})


async def rank_steps(node: Node, ctx: RunContext, start: StepPosition) -> Chunks:
    """A `Delivery` for each batch of each step, also one without a sample, until the rank's lanes end."""
    async with aclosing(_Steps(node, ctx, start)) as steps:
        if start.lanes is not None:
            alive, reached = await steps.pass_over(), steps.mark()()
            if alive and steps.drops_last:
                alive = await steps.is_complete()
            if start.stops and (short := await steps.first_short()) is not None:
                alive, reached = False, replace(reached, turn=short)
            yield Chunk([alive], {1: reached}.__getitem__)
            return
        share_buckets(node, ctx.resources)
        tasks = BatchTasks(steps.cut, ctx, start.eager and ctx.pace is not Pace.ON_DEMAND)
        async with aclosing(
            tasks.chunks(steps.batches(), whole=start.at is None and not start.skip)
        ) as chunks:
            async for chunk in chunks:
                yield chunk
                del chunk

"""Runs a rank's lanes, and takes their batches in the order that the dealer gives."""

import asyncio
import heapq
import logging
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from asyncdata.loader.counted import counted, has_counted_batches
from asyncdata.loader.delivery import Delivery, by_sample
from asyncdata.loader.rank_steps import REPORT_EVERY, StepPosition, rank_steps
from asyncdata.loader.state import LaneStates
from asyncdata.order.dealer import Dealer, Hand, LaneState, as_ended
from asyncdata.pipeline.chunks import After, Chunk, ChunkQueue, Chunks, Position, shifted
from asyncdata.pipeline.context import Demand, Pace, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.runtime.signals import stop
from asyncdata.runtime.sizing import MOST_ITEMS

OpenLane: TypeAlias = Callable[[int, Position, Hand | None], Chunks]
"""The batches of a lane from a position: those of a hand, or else all."""

_Mark: TypeAlias = Callable[[], LaneState]
T = TypeVar("T")

_DRY_CHUNK = 1 << 16

log = logging.getLogger("asyncdata")


def run_lane(node: Node, ctx: RunContext, position: Position) -> Chunks:
    """The batches that `ctx.demand` wants. The stages of the work have made no calls for the others."""
    if isinstance(position, StepPosition):
        return rank_steps(node, ctx, position)
    if ctx.dry:
        return _dry(node, ctx, position)
    chunks = _with_origins(node.open(ctx, position)) if ctx.origins else node.open(ctx, position)
    return chunks if ctx.demand.kept is None else wanted(chunks, ctx.demand.wants)


async def _dry(node: Node, ctx: RunContext, position: Position) -> Chunks:
    """None for each batch, found by arithmetic or by the order alone."""
    if has_counted_batches(node):
        batches = counted(node, ctx, position)
        for start in range(0, batches.length, _DRY_CHUNK):
            yield Chunk(
                [None] * min(_DRY_CHUNK, batches.length - start), partial(shifted, batches.position, start)
            )
            await asyncio.sleep(0)
        return
    ctx = replace(ctx, demand=Demand(()), origins=False, pace=Pace.FREE)
    async with aclosing(node.open(ctx, position)) as chunks:
        async for chunk in chunks:
            yield Chunk([None] * len(chunk.items), chunk.after)


async def _with_origins(chunks: Chunks) -> Chunks:
    async with aclosing(chunks):
        async for chunk in chunks:
            assert chunk.origins
            yield Chunk(list(map(Delivery, chunk.items, map(by_sample, chunk.origins))), chunk.after)
            del chunk


async def wanted(chunks: Chunks, wants: Callable[[int], bool]) -> Chunks:
    count = 0
    async with aclosing(chunks):
        async for chunk in chunks:
            if kept := [k for k in range(len(chunk.items)) if wants(count + k)]:
                yield Chunk([chunk.items[k] for k in kept], partial(_after_kept, chunk.after, kept))
            count += len(chunk.items)


def _after_kept(after: After, kept: list[int], k: int) -> Position:
    return after(kept[k - 1] + 1)


def deal(dealer: Dealer, at: LaneStates | None, open_lane: OpenLane, ahead: int = 1) -> Chunks:
    """The rank's batches. Their `after` gives the `LaneStates` of its lanes. See `RunContext.ahead`."""
    starts: LaneStates = {lane: [0, None] if at is None else at[lane] for lane in dealer.mine}
    [(lane, start), *others] = starts.items()
    if start and not others and dealer.class_size == 1 and not start[2:]:
        return _alone(lane, start[0], open_lane(lane, start[1], None))
    return _in_turn(dealer, starts, open_lane, ahead)


async def pass_over(
    dealer: Dealer, at: LaneStates | None, open_dry: OpenLane, most: int
) -> tuple[int, LaneStates | None, bool]:
    """How many of the rank's batches it has passed, where its lanes then stand, and whether they go on."""
    count, report = 0, monotonic() + REPORT_EVERY
    reached: Callable[[], LaneStates | None] = partial(_given, at)
    async with aclosing(deal(dealer, at, open_dry)) as chunks:
        async for chunk in chunks:
            if passed := min(len(chunk.items), most - count):
                count, reached = count + passed, partial(chunk.after, passed)
            if passed < len(chunk.items):
                return count, reached(), True
            if monotonic() > report:
                log.info("%s steps are left to pass over.", f"{most - count:,}")
                report = monotonic() + REPORT_EVERY
    last = reached() or {}
    return count, {lane: as_ended(last.get(lane)) for lane in dealer.mine}, False


async def _alone(lane: int, given: int, chunks: Chunks) -> Chunks:
    """The usual case, at no cost for each batch."""
    async with aclosing(chunks):
        async for chunk in chunks:
            yield Chunk(chunk.items, partial(_one_state, lane, given, chunk.after))
            given += len(chunk.items)
            del chunk


def _one_state(lane: int, given: int, after: After, k: int) -> LaneStates:
    return {lane: [given + k, after(k)]}


class _Lane:
    def __init__(self, hand: Hand, chunks: Chunks, ahead: int) -> None:
        self.hand = hand
        self.due = hand.following(hand.given)
        """The number of its next batch, unless that is `ahead`."""
        self.queue = ChunkQueue(chunks, ahead)
        self.task = asyncio.create_task(self.queue.fill())
        self.chunk: Chunk | None = None
        self.used = 0


async def _in_turn(dealer: Dealer, starts: LaneStates, open_lane: OpenLane, ahead: int) -> Chunks:
    marks: dict[int, _Mark] = {number: partial(_given, start) for number, start in starts.items()}
    hands = {number: (dealer.hand(number, start), start[1]) for number, start in starts.items() if start}
    lanes = {number: _Lane(hand, open_lane(number, at, hand), ahead) for number, (hand, at) in hands.items()}
    turns = sorted((lane.hand.turn(lane.due), number) for number, lane in lanes.items())
    draws, kept = (dealer.class_size, dealer.rank // dealer.classes) if dealer.pooled else (1, 0)
    items: list[Any] = []
    steps: list[dict[int, _Mark]] = []
    drawn, item = 0, None
    try:
        while turns:
            lane = lanes[number := turns[0][1]]
            if not lane.chunk or lane.used == len(lane.chunk.items):
                lane.chunk = None
                if items:  # The next chunk may be slow, or an error.
                    yield Chunk(items, partial(_states, steps))
                    items, steps = [], []
                await lane.queue.wait()
                lane.chunk, lane.used = lane.queue.take(), 0
                if not lane.chunk:
                    marks[heapq.heappop(turns)[1]] = partial(_ended, marks[number])
                    continue
            batch, lane.due = lane.due, lane.hand.following(lane.due + 1)
            heapq.heapreplace(turns, (lane.hand.turn(lane.due), number))
            if lane.hand.ahead and lane.hand.is_ahead(batch):
                continue
            if drawn == kept:
                item = lane.chunk.items[lane.used]
            lane.used += 1
            marks[number] = partial(_reached, lane.hand, batch + 1, lane.chunk.after, lane.used)
            drawn = (drawn + 1) % draws
            if not drawn:
                items.append(item)
                steps.append(marks.copy())
            if len(items) == MOST_ITEMS:  # The chunks of a dry run are far longer.
                yield Chunk(items, partial(_states, steps))
                items, steps = [], []
        if drawn > kept:
            yield Chunk([item], partial(_states, [marks]))
    finally:
        await stop(lane.task for lane in lanes.values())


def _given(state: T) -> T:
    return state


def _ended(mark: _Mark) -> LaneState:
    return as_ended(mark())


def _reached(hand: Hand, given: int, after: After, k: int) -> LaneState:
    return hand.state(given, after(k))


def _states(steps: list[dict[int, _Mark]], k: int) -> LaneStates:
    return {lane: mark() for lane, mark in steps[k - 1].items()}

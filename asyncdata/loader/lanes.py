"""Draws a rank's batches from its lanes, as the schedule says."""

import asyncio
import heapq
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

from asyncdata.loader.state import LaneStates
from asyncdata.order.dealer import Schedule
from asyncdata.pipeline.chunk_queue import ChunkQueue
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Position
from asyncdata.runtime.waiting import stop

OpenLane: TypeAlias = Callable[[int, Position], Chunks]

_Mark: TypeAlias = tuple[int, After, int] | None
"""The batches that a lane has given, and the last one's `after` and `k`. None once it has ended."""


def draw(schedule: Schedule, at: LaneStates | None, open_lane: OpenLane) -> Chunks:
    """The rank's batches. Their `after` gives the `LaneStates` of its lanes."""
    starts: LaneStates = {lane: [0, None] if at is None else at[lane] for lane in schedule.mine}
    if len(starts) == 1 and schedule.draws == 1 and (start := starts[schedule.rank]):
        return _alone(schedule.rank, start[0], open_lane(schedule.rank, start[1]))
    return _in_turn(schedule, starts, open_lane)


async def _alone(lane: int, given: int, chunks: Chunks) -> Chunks:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield Chunk(chunk.items, partial(_one_state, lane, given, chunk.after))
            given += len(chunk.items)


def _one_state(lane: int, given: int, after: After, k: int) -> LaneStates:
    return {lane: [given + k, after(k)]}


class _Lane:
    def __init__(self, chunks: Chunks) -> None:
        self.ahead = ChunkQueue(chunks, 1)
        self.task = asyncio.create_task(self.ahead.fill())
        self.chunk: Chunk | None = None
        self.used = 0


async def _in_turn(schedule: Schedule, starts: LaneStates, open_lane: OpenLane) -> Chunks:
    marks: dict[int, _Mark] = {
        lane: start and (start[0], {0: start[1]}.__getitem__, 0) for lane, start in starts.items()
    }
    lanes = {lane: _Lane(open_lane(lane, start[1])) for lane, start in starts.items() if start}
    turns = sorted((start[0], lane) for lane, start in starts.items() if start)
    draws, kept = schedule.draws, schedule.kept
    items: list[Any] = []
    steps: list[dict[int, _Mark]] = []
    drawn, item = 0, None
    try:
        while turns:
            given, number = turns[0]
            lane = lanes[number]
            if not lane.chunk or lane.used == len(lane.chunk.items):
                if items:  # The next chunk may be slow, or an error.
                    yield Chunk(items, partial(_states, steps))
                    items, steps = [], []
                await lane.ahead.wait()
                lane.chunk, lane.used = lane.ahead.take(), 0
                if not lane.chunk:
                    marks[heapq.heappop(turns)[1]] = None
                    continue
            if drawn == kept:
                item = lane.chunk.items[lane.used]
            lane.used += 1
            marks[number] = given + 1, lane.chunk.after, lane.used
            heapq.heapreplace(turns, (given + 1, number))
            drawn = (drawn + 1) % draws
            if not drawn:
                items.append(item)
                steps.append(marks.copy())
        if drawn > kept:
            yield Chunk([item], partial(_states, [marks]))
    finally:
        await stop(lane.task for lane in lanes.values())


def _states(steps: list[dict[int, _Mark]], k: int) -> LaneStates:
    return {lane: mark and [mark[0], mark[1](mark[2])] for lane, mark in steps[k - 1].items()}

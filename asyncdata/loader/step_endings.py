"""What a rank does under `global_batch` where it has no sample: nothing, give a filler, or end the epoch."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TypeAlias

import numpy as np

from asyncdata.errors import Error
from asyncdata.loader.counted import counted
from asyncdata.loader.cut import Cut
from asyncdata.loader.delivery import Delivery
from asyncdata.loader.distributed.exchange import Exchange, Steps
from asyncdata.loader.rank_steps import StepPosition
from asyncdata.loader.state import EpochPosition, LaneStates
from asyncdata.order.clocks import ENDLESS
from asyncdata.order.dealer import as_ended
from asyncdata.order.randomness import Ints
from asyncdata.order.steps import StepPlan
from asyncdata.pipeline.chunks import Chunk, Chunks
from asyncdata.pipeline.context import RunContext
from asyncdata.sources.copies import Copier

OpenSteps: TypeAlias = Callable[[StepPosition], Chunks]
Deliveries: TypeAlias = AsyncGenerator[tuple[Delivery, Callable[[], EpochPosition]], None]

PADDED = "pad"
"""An ending for trainers that count batches. Like "repeat", but each step has all of its batches."""

NO_SAMPLE = (
    "A rank may be left without a sample for one of a step's batches, so Loader needs uneven=. 'repeat' then "
    "gives a filler, whose share is 0, 'stop' ends the epoch before that step, and 'allow' gives nothing."
)


async def own_deliveries(chunks: Chunks, position: EpochPosition) -> Deliveries:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk.items[0], partial(_reached, position, chunk.after)
            del chunk


def _reached(position: EpochPosition, after: Callable[[int], StepPosition]) -> EpochPosition:
    reached = after(1)
    return replace(position, at=reached.at, turn=reached.turn, within=reached.within)


async def exchanged(
    own: Deliveries,
    start: StepPosition,
    position: EpochPosition,
    ending: str | None,
    exchange: Exchange,
) -> Deliveries:
    """A stream's batches, each once every rank has published its lanes. They go on while any rank's do."""
    plan, fresh = start.plan, start.at is None and not start.skip
    passed = (start.turn + start.skip) * plan.batches + (0 if start.skip else start.within)
    numbers, last = count(passed + 1), position

    async def own_steps() -> Steps:
        nonlocal last
        async with aclosing(own):
            async for delivery, after in own:
                if delivery.short and ending == "stop":
                    return
                next(numbers)
                yield delivery, (last := after())
                del delivery

    async def absences() -> Steps:
        at = {lane: as_ended((last.at or {}).get(lane)) for lane in plan.mine}
        for number in numbers:
            turn, within = divmod(number, plan.batches)
            after = replace(position, at=at, turn=turn, within=within)
            yield Delivery(absent=True, step_done=not within), after

    steps = exchange.steps(own_steps(), None if ending == "stop" else absences(), _all_lanes)
    async with aclosing(steps):
        async for delivery, after in steps:
            yield replace(delivery, short=False), partial(replace, after)
            fresh = False
            del delivery
    _check_stop(ending == "stop" and fresh)


def _all_lanes(ranks: dict[int, LaneStates]) -> LaneStates:
    """Ranks that share a lane stand at the same place in it."""
    return {lane: state for lanes in ranks.values() for lane, state in lanes.items()}


def _check_stop(at_start: bool) -> None:
    if at_start:
        raise Error(
            "Some rank has no sample for a batch of the first step, so uneven='stop' would deliver nothing. "
            "Use uneven='repeat', or a global_batch that the world size divides."
        )


async def ended(
    deliveries: Deliveries,
    start: StepPosition,
    ending: str | None,
    open_steps: OpenSteps,
    check: Callable[[], None],
) -> Chunks:
    """What the iterator gets. An absent `Delivery` stands only for a whole step without a batch."""
    held: Delivery | None = None  # Until it is known whether it is the step's last.
    filler, fresh = None, start.at is None and not start.skip
    mark: Callable[[], EpochPosition] = EpochPosition
    async with aclosing(deliveries):
        async for delivery, after in deliveries:
            check()
            if delivery.short and ending == "stop":
                _check_stop(fresh)
                return
            if delivery.absent and ending != "allow" and (delivery.needed or ending == PADDED):
                filler = filler or await _first_batch(start, open_steps)
                [batch] = Copier(everything=True).unshared([filler.batch])
                delivery = replace(
                    filler, batch=batch, samples=0, repeated=True, step_done=delivery.step_done
                )
            if not delivery.absent:
                if held:
                    yield _chunk(held, mark)
                held, mark = delivery, after
            if delivery.step_done:
                yield _chunk(replace(held or delivery, step_done=True), after)
                held = None
            fresh = False
            del delivery
    check()


def _chunk(delivery: Delivery, mark: Callable[[], EpochPosition]) -> Chunk:
    return Chunk([delivery], lambda _: mark())


async def _first_batch(start: StepPosition, open_steps: OpenSteps) -> Delivery:
    """This rank's first of the epoch, or else another's."""
    plan = start.plan
    for rank in dict.fromkeys([plan.rank, *range(plan.world_size)]):
        first = StepPosition(replace(plan, rank=rank), start.repeated, eager=False)
        async with aclosing(open_steps(first)) as chunks:
            async for chunk in chunks:
                delivery: Delivery = chunk.items[0]
                if not delivery.absent:
                    return delivery
    raise Error("There is no batch to repeat: every sample was skipped, or is gone when it is read again.")


def remaining(cut: Cut, ctx: RunContext, start: StepPosition) -> tuple[int, list[Ints]]:
    """For a counted pipeline: its whole steps, and then the samples of each later one, by rank and batch."""
    plan, left = start.plan, {}
    for lane in range(plan.lanes):
        if state := [0, None] if start.at is None else start.at[lane]:
            left[lane] = counted(cut.order, replace(ctx, lane=lane), cut.split(*state[:2])[1]).length
    if ENDLESS in left.values():
        return ENDLESS, []

    def filled(turn: int) -> dict[int, range]:
        used = {lane: plan.given(lane, turn) - plan.given(lane, start.turn) for lane in left}
        return {lane: plan.places(lane, turn)[: left[lane] - n] for lane, n in used.items() if n < left[lane]}

    shortest = min(left.values()) if len(left) == plan.lanes else 0
    turn = start.turn + shortest // plan.size * plan.lanes
    partial_steps: list[Ints] = []
    whole = turn - start.turn
    while places := filled(turn):
        if not partial_steps and sum(map(len, places.values())) == plan.size:
            whole += 1
        else:
            partial_steps.append(plan.counts(places))
        turn += 1
    return whole, [] if cut.batcher.drop_last and plan.lanes == 1 else partial_steps


def epoch_extent(plan: StepPlan, ending: str | None, whole: int, later: Iterable[Ints]) -> tuple[int, int]:
    """The steps of an epoch, and this rank's batches in them."""
    steps = batches = 0
    for times, counts in [(whole, np.diff(plan.edges)), *((1, each) for each in later)]:
        needed = counts.any(axis=0)
        if times and ending in ("stop", None) and not counts[:, needed].all():
            if ending is None:
                raise TypeError(NO_SAMPLE)
            break
        given = counts[plan.rank] if ending == "allow" else needed | (ending == PADDED)
        steps, batches = steps + times, batches + times * int(np.count_nonzero(given))
    return steps, batches


def check_even(cut: Cut, ctx: RunContext, start: StepPosition) -> None:
    """Raise unless it is certain that all ranks have a sample whenever one has."""
    plan, endless = start.plan, cut.root.endless
    exact = endless or (cut.batcher.drop_last and plan.lanes == 1)
    if plan.has_empty_batches or (cut.skips and not endless) or not (exact or cut.counted):
        raise Error(NO_SAMPLE)
    for counts in () if exact else remaining(cut, ctx, start)[1]:
        if not counts[:, counts.any(axis=0)].all():
            raise Error(NO_SAMPLE)

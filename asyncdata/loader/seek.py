"""Finding the state before a given step of an unbroken run."""

import logging
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from asyncdata.loader.counted import has_counted_batches, is_steady
from asyncdata.loader.lanes import pass_over
from asyncdata.loader.rank_steps import StepPosition, knows_all
from asyncdata.loader.run import Run
from asyncdata.loader.settings import Settings
from asyncdata.loader.state import EpochPosition, State
from asyncdata.loader.step_endings import epoch_extent, remaining
from asyncdata.pipeline.chunks import Chunk, Chunks
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.runtime.loop import Resources

log = logging.getLogger("asyncdata")


class Probe(Run):
    """Runs the order alone, on one rank, to find how far the `skip` of its state leads.

    Its one item is the state there, or else the number of steps that the epoch has left, with their batches.
    """

    delivers = False

    def result(self) -> State | tuple[int, int]:
        self.block()
        found: State | tuple[int, int] = self.items[0]
        return found

    async def _chunks(self, resources: Resources) -> Chunks:
        ctx, position = await self._prepare(resources, self._audit())
        state = replace(self.state, position=position)
        found = await (self._in_steps if self.plan else self._in_batches)(ctx, state)
        yield Chunk([found], lambda _: None)

    async def _in_steps(self, ctx: RunContext, state: State) -> State | tuple[int, int]:
        assert self.plan and self.cut
        plan, cut, start = self.plan, self.cut, self._step_start(state.position)
        if cut.counted:
            extent = epoch_extent(plan, self._ending or "repeat", *remaining(cut, ctx, start))
            if extent[0] <= state.skip:
                return extent
        open_steps = self._step_opener(ctx)
        known, stops = knows_all(cut, plan), self._ending == "stop" and not cut.counted
        probes = [replace(start, lanes=range(plan.lanes), stops=stops)]
        if start.at is not None and len(start.at) < plan.lanes:  # A local state lacks the others' lanes.
            probes = [replace(probes[0], at=None, turn=0, within=0, skip=start.turn + start.skip)]
        if not (known or stops):  # One lane that lasts shows that the epoch does.
            probes.insert(0, replace(start, lanes=plan.mine[:1]))
        for probe in probes:
            async with aclosing(open_steps(probe)) as chunks:
                chunk = await anext(chunks)
            reached: StepPosition = chunk.after(1)
            if chunk.items[0] and known:
                return replace(state, skip=0).with_position(
                    at=reached.at, turn=reached.turn, within=0, rank=None
                )
            if chunk.items[0]:  # All ranks need the same state, so their lanes pass over when they start.
                return state.with_position(rank=self.state.position.rank)
        steps = reached.turn - start.turn
        return steps, steps * plan.batches

    async def _in_batches(self, ctx: RunContext, state: State) -> State | tuple[int, int]:
        dealer, at, ending = self.dealer, state.position.at, self._ending
        open_lane = self._dry_opener(ctx)
        later = state.with_position(rank=self.state.position.rank)
        if ending != "stop":
            count, reached, goes_on = await pass_over(dealer, at, open_lane, state.skip)
            if goes_on:
                return later if dealer.world_size > 1 else replace(later, skip=0).with_position(at=reached)
            if ending == "allow":
                return count, count
        lengths: list[int] = []
        for lane in range(dealer.lanes):
            given, begun = 0, [0, None] if at is None else at[lane]
            if begun:
                async with aclosing(open_lane(lane, begun[1], None)) as chunks:
                    given = sum([len(chunk.items) async for chunk in chunks], begun[0] or 0)
            lengths.append(given)
        steps = (min if ending == "stop" else max)(dealer.steps(lengths, at))
        return later if steps > state.skip else (steps, steps)


def state_before(
    step: int, base: State, node: Node, settings: Settings, probe: Callable[[State], Probe]
) -> State:
    """`base` is an earlier state of the unbroken run."""
    base = replace(base, step=base.step - base.position.within).with_position(within=0)
    cut, ranks = settings.cut(node), settings.ranks.find()
    plan = cut and settings.plan(cut, base.position, ranks)
    batches = plan.batches if plan else 1
    is_arithmetic = cut.counted if cut else has_counted_batches(node)
    while True:
        left = step - base.steps
        target = replace(base, skip=base.skip + left, step=base.step + left * batches)
        target = replace(target, global_step=step if plan else None)
        if per_epoch := settings.steps_per_epoch:
            target = replace(target, epoch=step // per_epoch, taken=step % per_epoch)
        if not step or (node.endless and not (plan and is_arithmetic)):
            return target  # The pass goes over those steps when it starts.
        if isinstance(found := probe(target).result(), State):
            return found
        steps, delivered = found[0] - base.skip, found[1] - base.skip * batches
        whole = base.position.at is None and not base.skip
        if whole and not steps:
            raise ValueError(f"seek cannot reach step {step:,}, as epoch {base.epoch} has no steps.")
        epochs = left // steps if whole and is_arithmetic and is_steady(node) else 1
        if not is_arithmetic:
            log.info("Epoch %d ends before step %s.", base.epoch, f"{base.steps + steps:,}")
        base = replace(
            base,
            epoch=base.epoch + epochs,
            step=base.step + epochs * delivered,
            global_step=base.steps + epochs * steps if plan else None,
            skip=0,
            position=EpochPosition(),
        )

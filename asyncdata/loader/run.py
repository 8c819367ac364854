"""One run of a pipeline from a state: what happens on the event loop."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial

from asyncdata.core.chunk import After, Chunk, Chunks, Json, Position
from asyncdata.core.context import Scope
from asyncdata.core.errors import Error
from asyncdata.core.node import Node
from asyncdata.core.resources import Resources
from asyncdata.core.surveys import Surveys
from asyncdata.loader.devices import Mover
from asyncdata.loader.draw import OpenLane, draw
from asyncdata.loader.greeting import failure, greeting, judge
from asyncdata.loader.length import ends_evenly
from asyncdata.loader.lockstep import UNEVEN, lockstep
from asyncdata.loader.peers import Peers
from asyncdata.loader.ranks import Ranks
from asyncdata.loader.schedule import Schedule
from asyncdata.loader.settings import Settings, check_place
from asyncdata.loader.state import Place, State
from asyncdata.loader.stopwatch import Stopwatch

_TELLING = 10.0
"""How long a rank that cannot start waits for the others, to tell them why."""


@dataclass(frozen=True)
class Run:
    """It must not refer to the loader, or a dropped loader would live on in the loop's tasks."""

    node: Node
    surveys: Surveys
    settings: Settings
    state: State
    ranks: Ranks
    schedule: Schedule
    peers: Peers | None
    stopwatch: Stopwatch
    mover: Mover | None

    async def chunks(self, resources: Resources) -> Chunks:
        """The rank's batches. Their `after` gives a `Place`."""
        schedule, peers, uneven = self.schedule, self.peers, self.settings.ending(self.ranks)
        try:
            ctx, place = await self._prepare(resources)
            open_lane = self._opener(ctx)
            chunks = draw(schedule, place.at, open_lane)
        except Exception as error:
            if peers:
                reason = failure(schedule.rank, error)
                with suppress(Error, TimeoutError):
                    await asyncio.wait_for(self._greet(peers, resources, reason), _TELLING)
                peers.quit(reason)
            raise
        try:
            if peers:
                mine = replace(self.state, place=replace(place, rank=self.state.place.rank))
                line = greeting(mine, uneven, self.settings.steps_per_epoch, self.settings.prefetch)
                await self._greet(peers, resources, line)
                if uneven is None and not ends_evenly(self.node, ctx, schedule, self.state.place):
                    raise Error(UNEVEN)
                if uneven == "allow":
                    await resources.threads.run(peers.leave)
                else:
                    chunks = lockstep(chunks, open_lane, place, schedule, uneven, peers, resources.threads)
            chunks = _placed(chunks, place) if uneven == "allow" else chunks
            async with aclosing(
                self.mover.moved(chunks, resources.threads) if self.mover else chunks
            ) as steps:
                async for chunk in steps:
                    yield chunk
        except BaseException as error:
            if peers:
                peers.quit(failure(schedule.rank, error) if isinstance(error, Exception) else None)
            raise

    async def _prepare(self, resources: Resources) -> tuple[Scope, Place]:
        state, schedule = self.state, self.schedule
        check_place(state.place, self.ranks)
        await self.surveys.make(resources)
        surveys = self.surveys.matching(state.place.data)
        ctx = Scope(
            state.seed,
            0 if self.settings.steps_per_epoch else state.epoch,
            lanes=schedule.lanes,
            shared=schedule.draws > 1 or self.ranks.copied,
            memory=self.node.share(self.settings.memory // len(schedule.mine)),
            resources=resources,
            meters=self.stopwatch.meters,
            surveys=surveys,
        )
        return ctx, replace(
            state.place,
            lanes=schedule.lanes,
            data=self.surveys.summaries(surveys),
            world_size=schedule.world_size,
            rank=schedule.rank if schedule.world_size > 1 else None,
        )

    async def _greet(self, peers: Peers, resources: Resources, line: Json) -> None:
        if isinstance(verdict := await peers.greet(resources.threads, line, judge), str):
            raise Error(verdict)
        # Another rank's loop is at most this far behind, and a step takes up to two exchanges.
        peers.keep(2 * (verdict + 6))

    def _opener(self, ctx: Scope) -> OpenLane:
        node, settings, resources = self.node, self.settings, ctx.resources
        if not settings.workers:
            return lambda lane, position: node.open(replace(ctx, lane=lane), position)
        from asyncdata.loader.workers import Workers

        workers = resources.shared(Workers, lambda: Workers(node, settings.worker_init, resources))

        def open_lane(lane: int, position: Position) -> Chunks:
            index = lane // self.schedule.classes % settings.workers
            return workers.open(index, replace(ctx, lane=lane), position)

        return open_lane


async def _placed(chunks: Chunks, place: Place) -> Chunks:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield Chunk(chunk.items, partial(_place, place, chunk.after))


def _place(place: Place, after: After, k: int) -> Place:
    return replace(place, at=after(k), fillers={})

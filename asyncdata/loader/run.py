"""One run of a pipeline from a state: what happens on the event loop."""

from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from asyncdata.core.chunk import After, Chunk, Chunks, Position
from asyncdata.core.context import Scope
from asyncdata.core.node import Node
from asyncdata.core.resources import Resources
from asyncdata.core.surveys import Surveys
from asyncdata.loader.draw import draw
from asyncdata.loader.schedule import Schedule
from asyncdata.loader.state import Place


@dataclass(frozen=True)
class Run:
    """It must not refer to the loader, or a dropped loader would live on in the loop's tasks."""

    node: Node
    surveys: Surveys
    schedule: Schedule
    seed: int
    epoch: int
    place: Place
    memory: int

    async def chunks(self, resources: Resources) -> Chunks:
        """The rank's batches. Their `after` gives a `Place`."""
        schedule = self.schedule
        await self.surveys.make(resources)
        surveys = self.surveys.matching(self.place.data)
        ctx = Scope(
            self.seed,
            self.epoch,
            lanes=schedule.lanes,
            shared=schedule.draws > 1,
            memory=self.node.share(self.memory // len(schedule.mine)),
            resources=resources,
            surveys=surveys,
        )

        def open_lane(lane: int, position: Position) -> Chunks:
            return self.node.open(replace(ctx, lane=lane), position)

        place = Place(schedule.lanes, self.surveys.summaries(surveys))
        async with aclosing(draw(schedule, self.place.at, open_lane)) as chunks:
            async for chunk in chunks:
                yield Chunk(chunk.items, partial(_place, place, chunk.after))


def _place(place: Place, after: After, k: int) -> Place:
    return replace(place, at=after(k))

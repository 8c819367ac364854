"""A random job, and what each of its ranks must get on each step. Nothing here runs a loader."""

import math
import random
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice, zip_longest
from typing import NamedTuple

import compositions
import dealing
import model
from chaos_reference import ESTIMATE
from chaos_sources import SOURCES, schedule_source, watch_source
from chaos_stages import EARLY, LATE, add_journal, add_resource, add_timed_batch

import asyncdata as ad
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.pipeline import node_of

NOTHING = "the rank has run out"


class Shape(NamedTuple):
    """What may change from one life of a job to the next."""

    world_size: int
    workers: int
    lanes: int | None
    prefetch: int
    uneven: str

    @property
    def own_lanes(self):
        return self.lanes or self.world_size


class Place(NamedTuple):
    """What a state stands for."""

    epoch: int = 0
    step: int = 0
    taken: int = 0
    lanes: int | None = None
    given: frozenset[tuple[int, int]] | None = None
    """Each `(lane, number)` that has been delivered, or None at the start."""
    world_size: int | None = None
    starts: tuple[int, ...] | None = None
    """By lane, where the dealing began on that world size."""
    turn: int = 0
    within: int = 0
    """Under `global_batch`: the whole steps since the data's start, and the batches of the next."""


class Epoch(NamedTuple):
    steps: list[list]
    """Each step's batch for each rank."""
    places: list[Place]
    """Before each step, after the last, and after the loop."""


@dataclass(frozen=True)
class Job:
    case: model.Case
    seed: int
    epochs: int
    steps_per_epoch: int | None

    def loader(self, shape, **options):
        """The seed of a resumed job comes from its state."""
        sizes = {"workers": shape.workers, "lanes": shape.lanes, "prefetch": shape.prefetch}
        options = {"seed": self.seed, "steps_per_epoch": self.steps_per_epoch, **sizes, **options}
        return ad.Loader(self.case.pipeline, **options)

    @property
    def endless(self):
        return node_of(self.case.pipeline).endless

    def course(self, place, shape):
        """The epochs that remain after `place`."""
        epochs = []
        while place.epoch < self.epochs:
            epochs.append(self._epoch(place, shape))
            place = epochs[-1].places[-1]
        return epochs

    def _epoch(self, place, shape):
        size, lanes = shape.world_size, place.lanes
        if lanes is None or (place.given is None and lanes % size):
            lanes = shape.own_lanes
        given = place.given or frozenset()
        if place.world_size != size:
            starts = tuple(next(n for n in count() if (lane, n) not in given) for lane in range(lanes))
            place = place._replace(world_size=size, starts=starts)
        place = place._replace(lanes=lanes, starts=place.starts if given else None)
        left = self.steps_per_epoch - place.taken if self.steps_per_epoch else math.inf
        made = [self._lane(place.epoch, lane, lanes, len(given) + (left + 1) * size) for lane in range(lanes)]
        hands = dealing.hands(list(map(len, made)), size, given, place.starts)
        steps, places = [], [place]
        for dealt in zip_longest(*hands):
            if len(steps) == left or (None in dealt and shape.uneven == "stop"):
                break
            steps.append([made[each[0]][each[1]] if each else NOTHING for each in dealt])
            given |= {each for each in dealt if each}
            place = place._replace(step=place.step + 1, taken=place.taken + 1, given=given)
            places.append(place)
        after = place if self.steps_per_epoch else Place(step=place.step, lanes=shape.own_lanes)
        return Epoch(steps, [*places, after._replace(epoch=place.epoch + 1, taken=0)])

    def _lane(self, epoch, lane, lanes, most):
        if self.endless:
            return self.case.expected(self.seed, 0, lane, lanes)[:most]
        if self.steps_per_epoch:
            rounds = (RunContext(self.seed, 0, (lane + r) % lanes, lanes, (r,)) for r in count())
            return list(islice((batch for ctx in rounds for batch in self.case.model(ctx)), most))
        if (key := (epoch, lane, lanes)) not in self._made:
            self._made[key] = self.case.expected(self.seed, *key)
        return self._made[key]

    @cached_property
    def _made(self):
        return {}


def _add_unordered(rng, case):
    """A shuffle may replay its input, so this map must keep the order after all."""
    stage = ad.map(model.tag_async, concurrency=3, ordered=False)
    case = case.then(stage, lambda items, _: [["async", item] for item in items])
    return case.then(
        ad.shuffle(3), lambda items, ctx: model.model_shuffle(3, case.draws, items, ctx), draws=1
    )


def draw_job(seed, root, options, stored=1.0, small=False, timed=True):
    """`stored` is the share of jobs that begin with files, under the URL `root`."""
    rng = random.Random(f"job {seed}")
    epochs = 1 if small else rng.choice([1, 2, 3])
    if rng.random() < stored / 20:
        case = rng.choice([add_resource, add_journal])(rng, watch_source(rng, root, options))
        case = rng.choice([model.add_filter, model.add_collate, _add_unordered])(rng, case)
        return Job(case, seed, epochs, rng.randint(2, 4))
    while True:
        case, steps = draft(rng, root, options, stored, small, timed)
        if len(case.expected(ESTIMATE)) <= (20 if small else 30):
            return Job(compositions.add_marker(case) if steps else case, seed, epochs, steps)


def draft(rng, root, options, stored, small, timed):
    """A case, and its `steps_per_epoch`."""

    def source():
        return rng.choice(SOURCES)(rng, root, options)

    def sometimes(share, stages, case):
        return rng.choice(stages)(rng, case) if rng.random() < share else case

    if rng.random() < stored / 12:
        case, steps = schedule_source(rng, root, options), None
    else:
        case = source() if rng.random() < stored else compositions.source(rng, [0, 1, 2, 7, 12, 20])
        if rng.random() < stored / 4:
            cases = [case, source()]
            pipeline = ad.mix([each.pipeline for each in cases], [2, 1], until="each_once")
            case = compositions.joined(pipeline, _mixed(cases), cases, draws=1)
        case = compositions.grow(rng, sometimes(stored / 4, EARLY, case), rng.randint(0, 1 if small else 3))
        steps = rng.randint(1, 5) if rng.random() < 0.15 else None
    case = sometimes(0.1 + stored / 3, LATE, case)
    endings = [model.add_shuffle, model.add_batch, _add_unordered] * 2 + [add_timed_batch] * timed
    return sometimes(0.9, endings, case), steps


def _mixed(cases):
    return lambda ctx: list(compositions.model_mix(cases, [2, 1], "each_once", None, ctx))


def with_stage(job, stage):
    """The job with a last stage that the model does not see."""
    return replace(job, case=replace(job.case, pipeline=job.case.pipeline | stage))

"""A random job with `global_batch`, and what each of its ranks must get. Nothing here runs a loader."""

import math
import random
from dataclasses import dataclass
from itertools import count, islice, pairwise

import compositions
from chaos_model import NOTHING, Epoch, Job, Place, _mixed, draw_job
from chaos_sources import COUNTED
from chaos_stages import ONE_TO_ONE

import asyncdata as ad


@dataclass(frozen=True)
class StepJob(Job):
    """Its pipeline ends with a `batch` that the case's model does not see."""

    size: int
    batch: int
    lanes: int
    counted: bool

    def loader(self, shape, **options):
        return super().loader(shape._replace(lanes=self.lanes), global_batch=self.size, **options)

    def fitted(self, place, shape):
        """The nearest shape that the job can go on with."""
        size = place.world_size if place.within else shape.world_size
        return shape._replace(world_size=size, lanes=self.lanes, uneven="repeat")

    def steps(self, epoch):
        """Each step's places. Place j of turn t comes from lane (j * L + t % L) // G."""
        most = self.steps_per_epoch and self.steps_per_epoch * (epoch + 1)
        lanes = [self._lane(epoch, n, self.lanes, (most or 0) * self.size)[::-1] for n in range(self.lanes)]
        steps = []
        for turn in islice(count(), most):
            if not any(lanes):
                break
            sources = [lanes[(j * self.lanes + turn % self.lanes) // self.size] for j in range(self.size)]
            steps.append([lane.pop() if lane else NOTHING for lane in sources])
        return steps[-self.steps_per_epoch :] if most else steps

    def batches(self, step, world_size):
        """By rank, the samples in each of its batches."""
        number = math.ceil(self.size / (world_size * self.batch))
        return [
            [[each for each in part if each is not NOTHING] for part in _parts(run, number)]
            for run in _parts(step, world_size)
        ]

    def _epoch(self, place, shape):
        """In a group, with `uneven="repeat"`."""
        size, rows, places = shape.world_size, [], [place]
        knows_all = self.counted or self.lanes == 1 or size == 1
        for step in self.steps(place.epoch)[place.turn :]:
            given = list(enumerate(zip(*self.batches(step, size), strict=True)))[place.within :]
            given = [(number, row) for number, row in given if any(row) or not knows_all]
            for number, row in given:
                rows.append([batch or NOTHING for batch in row])
                done = number == given[-1][0]
                turn, within = place.turn + done, 0 if done else number + 1
                place = place._replace(step=place.step + 1, turn=turn, within=within, world_size=size)
                places.append(place)
        return Epoch(rows, [*places, Place(place.epoch + 1, place.step)])


def _parts(places, number):
    """Nearly equal ones."""
    return [places[a:b] for a, b in pairwise(math.ceil(n * len(places) / number) for n in range(number + 1))]


def _keep(item):
    return True


def draw_step_job(seed, root, options, small=False):
    rng = random.Random(f"steps {seed}")
    if counted := rng.random() < 0.5:
        cases = [rng.choice(COUNTED)(rng, root, options) for _ in "ab"]
        case, epochs, steps = cases[0], rng.randint(1, 3), None
        if rng.random() < 0.4:
            pipeline = ad.mix([each.pipeline for each in cases], [2, 1], until="each_once")
            case = compositions.joined(pipeline, _mixed(cases), cases, draws=1)
        if rng.random() < 0.4:
            case = rng.choice(ONE_TO_ONE)(rng, case)
    else:
        job = draw_job(seed, root, options, stored=0.7, small=small, timed=False)
        # All before the filter is the order, so that a skip leaves no gap.
        case, epochs = job.case.then(ad.filter(_keep), lambda items, _: items), rng.randint(1, 3)
        steps = job.steps_per_epoch
    batch, lanes = rng.randint(1, 4), rng.choice([1, 1, 1, 2] if counted else [1, 2, 3, 4])
    case = case.then(ad.map(repr) | ad.batch(batch), lambda items, _: list(map(repr, items)))
    return StepJob(case, seed, epochs, steps, rng.randint(5, 9), batch, lanes, counted)


def draw_any_job(seed, root, options):
    return (draw_step_job if seed % 3 == 1 else draw_job)(seed, root, options)

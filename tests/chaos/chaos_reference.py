"""The oracle where a plain model would be a second implementation: an unbroken run of that part alone.

Such a run reads a copy of the corpus on a sound disk, and must itself agree with the known data.
"""

import os
from functools import partial
from pathlib import Path

from model import Case

import asyncdata as ad
from asyncdata.pipeline.chunks import ChunkQueue
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.iteration import _epoch
from asyncdata.pipeline.pipeline import node_of
from asyncdata.runtime.loop import LoopThread

ESTIMATE = -2
"""With this seed a model gives only about as many items as it should, and runs nothing."""


def scratch(name):
    """A place that lasts as long as the run, and is the same in all its processes."""
    return Path(os.environ["XDG_CACHE_HOME"], name)


def sound_copy():
    return f"{scratch('corpus')}/"


def unbroken(pipeline, ctx, lane):
    loop, items = LoopThread(None, []), []
    try:
        ctx = RunContext(
            ctx.seed, ctx.epoch, lane, ctx.lanes, ctx.rounds, ctx.branch, resources=loop.resources
        )
        queue = ChunkQueue(_epoch(node_of(pipeline), ctx), ctx.ahead)
        loop.start(queue.fill, queue.abort)
        while queue.block() and (chunk := queue.take()):
            items += chunk.items
        return items
    finally:
        loop.close()


def flat(items):
    return [leaf for item in items for leaf in (flat(item) if isinstance(item, list) else [item])]


def source_by_reference(make, root, options, known, draws, fits=None):
    """`make(root, options)` is a source whose lanes together give each of `known` once, or else `fits`."""
    made = {}

    def lane(ctx):
        if ctx.seed == ESTIMATE:
            return list(known)[ctx.lane :: ctx.lanes]
        if (key := (ctx.seed, ctx.epoch, ctx.lanes, ctx.rounds, ctx.branch)) not in made:
            pipeline = make(sound_copy(), {})
            made[key] = [unbroken(pipeline, ctx, n) for n in range(ctx.lanes)]
            found = sorted(flat(made[key]))
            assert fits(found) if fits else found == sorted(known), f"{pipeline} at {key}: {made[key]}"
        return made[key][ctx.lane]

    return Case(make(root, options), lane, int(draws))


def _given(items, context):
    return items


def stage_by_reference(case, stage, fits, draws=0):
    """`fits(inputs, outputs)` says whether the stage has used each input once."""
    made = {}

    def change(items, ctx):
        if ctx.seed == ESTIMATE:
            return items
        if (key := (ctx.public, ctx.branch)) not in made:
            pipeline = ad.stream(partial(_given, items), split="self")
            for _ in range(case.draws):  # A stage's draws depend on how many random ones come before it.
                pipeline |= ad.random_map(lambda item, rng: item)
            made[key] = unbroken(pipeline | stage, ctx, ctx.lane)
            assert fits(items, made[key]), f"{stage} makes {made[key]} of {items}"
        return made[key]

    return case.then(stage, change, draws)

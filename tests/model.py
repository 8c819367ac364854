"""Sources and basic stages, each beside a plain synchronous model of what it must give."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import asyncdata as ad
from asyncdata.order.randomness import draw, permute
from asyncdata.pipeline.chunks import Chunk
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind, Operator, operator

timing = random.Random(0)
"""Shared by all runs, so that no two of them see the same delays and chunks."""


@operator
class Jitter(Operator):
    """Cuts chunks anywhere and delays them, which must change nothing."""

    name = "jitter"
    kind = Kind.TRANSPARENT

    async def run(self, ctx, own, source):
        while chunk := await source.read():
            start = 0
            while start < len(chunk.items):
                end = start + timing.choice([1, 1, 2, 3, 7, 100])
                yield Chunk(chunk.items[start:end], partial(shifted, chunk.after, start))
                await asyncio.sleep(0.001 if timing.random() < 0.03 else 0)
                start = end


def shifted(after, start, k):
    return after(start + k)


@dataclass(frozen=True)
class Case:
    pipeline: ad.Pipeline
    model: Callable
    """From a context to the list of that lane's items."""
    draws: int = 0
    """How many of its stages are random."""
    moves: bool = False
    """Whether it repeats or skips, so that its places are not fixed."""

    def then(self, stage, change, draws=0, moves=False):
        """Add a stage, whose model is `change(items, ctx)`."""
        return Case(
            self.pipeline | stage,
            lambda ctx: change(self.model(ctx), ctx),
            self.draws + draws,
            self.moves or moves,
        )

    def expected(self, seed=0, epoch=0, lane=0, lanes=1):
        return self.model(RunContext(seed, epoch, lane, lanes))


def number(item):
    """A number from any item, for functions that must depend on it."""
    return sum(repr(item).encode())


def tag(item):
    if timing.random() < 0.03:
        time.sleep(0.001)
    return ["sync", item]


async def tag_async(item):
    await asyncio.sleep(0.001 if timing.random() < 0.03 else 0)
    return ["async", item]


def common(item):
    return number(item) % 4 > 0


def fussy(item):
    if not common(item):
        raise ValueError("a bad sample")
    return item


def copies(item):
    return [[copy, item] for copy in range(number(item) % 3)]


def copies_lazily(item):
    yield from copies(item)


async def copies_async(item):
    for copy in copies(item):
        yield copy


@ad.stage
async def totals(items, every):
    """It yields none, one or two items for each, and saves now and then, or never."""
    total, seen = items.saved or (0, 0)
    async for item in items:
        total, seen = total + number(item), seen + 1
        for copy in copies(item):
            yield [total % 10, copy]
        if every and seen % every == 0:
            items.save([total, seen])
    yield [total, items.context.lane]


def model_totals(items, ctx):
    total, out = 0, []
    for item in items:
        total += number(item)
        out += [[total % 10, copy] for copy in copies(item)]
    return [*out, [total, ctx.lane]]


def model_shuffle(n, draws, items, ctx):
    if not n:
        return items
    bits = draw(ctx.key("shuffle", draws, ctx.lane), np.arange(len(items))).tolist()
    keys = [n + b % (2 * n) // 2 if i < n else i + b % (2 * n) for i, b in enumerate(bits)]
    return [items[i] for i in sorted(range(len(items)), key=keys.__getitem__)]


def batches(items, size, drop_last=False):
    cut = [items[start : start + size] for start in range(0, len(items), size)]
    return [batch for batch in cut if len(batch) == size or not drop_last]


class Dataset:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class Counter:
    def __init__(self, size):
        self.size, self.next = size, 0

    def __iter__(self):
        while self.next < self.size:
            self.next += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


async def count_async(size):
    for n in range(size):
        yield n


def own_share(size, context):
    return range(context.lane, size, context.lanes)


def items_source(rng, size):
    shuffle = rng.random() < 0.5

    def model(ctx):
        order = np.arange(size)
        return (permute(ctx.key("order"), size, order) if shuffle else order).tolist()[ctx.lane :: ctx.lanes]

    data = rng.choice([range(size), Dataset(size)])
    return Case(ad.items(data, shuffle=shuffle, concurrency=rng.randint(1, 3)), model, int(shuffle))


def stream_source(rng, size):
    pipeline = rng.choice(
        [
            ad.stream(list(range(size)), split="deal"),
            ad.stream(partial(count_async, size), split="deal"),
            ad.stream(partial(own_share, size), split="self"),
            ad.stream(partial(Counter, size), split="deal", stateful=True),
        ]
    )
    return Case(pipeline, lambda ctx: list(range(ctx.lane, size, ctx.lanes)))


def add_map(rng, case):
    fn, label = rng.choice([(tag, "sync"), (tag_async, "async")])
    return case.then(ad.map(fn, concurrency=rng.randint(1, 4)), lambda xs, _: [[label, x] for x in xs])


def add_filter(rng, case):
    stage = rng.choice(
        [ad.filter(common, concurrency=2), ad.map(fussy, on_error=ad.Skip(max_fraction=1, repeatable=True))]
    )
    return case.then(stage, lambda xs, _: list(filter(common, xs)), moves=True)


def add_flat_map(rng, case):
    stage = ad.flat_map(rng.choice([copies, copies_lazily, copies_async]), concurrency=rng.randint(1, 3))
    return case.then(stage, lambda xs, _: [copy for x in xs for copy in copies(x)])


def add_shuffle(rng, case):
    n = rng.choice([0, 1, 2, 3, 8, 100])
    return case.then(ad.shuffle(n), partial(model_shuffle, n, case.draws), draws=n > 0)


def add_batch(rng, case):
    size, drop_last = rng.randint(1, 5), rng.random() < 0.3
    case = case.then(ad.batch(size, drop_last=drop_last), lambda xs, _: batches(xs, size, drop_last))
    if rng.random() < 0.5:
        return case
    case = add_shuffle(rng, case) if rng.random() < 0.5 else case
    return case.then(ad.unbatch(), lambda lists, _: [x for xs in lists for x in xs])


def add_collate(rng, case):
    return case.then(ad.batch(2) | ad.collate(tuple), lambda xs, _: list(map(tuple, batches(xs, 2))))


def add_prefetch(rng, case):
    return case.then(ad.prefetch(rng.choice([0, 1, 16])), lambda xs, _: xs)


def add_custom(rng, case):
    return case.then(totals(rng.choice([0, 1, 3])), model_totals)


def add_repeat(rng, case):
    def model(ctx):
        rounds = [replace(ctx, rounds=(*ctx.rounds, r), lane=(ctx.lane + r) % ctx.lanes) for r in range(2)]
        return [item for each in rounds for item in case.model(each)]

    return Case(case.pipeline | ad.repeat(2), model, case.draws, moves=True)


def add_slice(rng, case):
    n, every = rng.choice([0, 1, 3, 8, 50]), rng.randint(2, 3)
    stage, part = rng.choice(
        [
            (ad.take(n), slice(n)),
            (ad.skip(n, shuffled=True), slice(n, None)),
            (ad.take(every=every, shuffled=True), slice(None, None, every)),
            (ad.take(n, every=every, shuffled=True), slice(None, n * every, every)),
        ]
    )

    def model(ctx):
        return case.model(replace(ctx, lane=0, lanes=1))[part][ctx.lane :: ctx.lanes]

    return Case(case.pipeline | stage, model, case.draws, case.moves)

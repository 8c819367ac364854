"""The other operators' models, and random compositions of them all."""

import itertools
import random
from dataclasses import replace
from functools import partial

import model
import numpy as np
from model import Case, Jitter, number

import asyncdata as ad
from asyncdata.order.randomness import derive, draw, uniform


def roll(item, rng):
    return [int(rng.integers(1000)), item]


def add_random_map(rng, case):
    def change(items, ctx):
        key = ctx.key("map", case.draws, ctx.branch)
        return [roll(x, np.random.default_rng([key, i * ctx.lanes + ctx.lane])) for i, x in enumerate(items)]

    return case.then(ad.random_map(roll, concurrency=2, retries=rng.randint(0, 1)), change, draws=1)


def add_enumerate(rng, case):
    case = case.then(
        ad.enumerate(), lambda xs, ctx: [(i * ctx.lanes + ctx.lane, x) for i, x in enumerate(xs)]
    )
    return case.then(ad.map(number, field=1, into=2), lambda xs, _: [(*x, number(x[1])) for x in xs])


def kind(item):
    return number(item) % 5


def add_group(rng, case):
    size, buffer = rng.choice([None, 2, 3]), rng.choice([1, 4, 9, 100])

    def change(items, ctx):
        waiting, out = {}, []
        for item in items:
            waiting.setdefault(key := kind(item), []).append(item)
            if len(waiting[key]) == size:
                out.append((key, waiting.pop(key)))
            elif sum(map(len, waiting.values())) == buffer:
                out.append((oldest := next(iter(waiting)), waiting.pop(oldest)))
        return out + list(waiting.items())

    return case.then(ad.group(kind, size, buffer=buffer), change)


def add_bucket(rng, case):
    budget, buffer, padded = rng.randint(4, 9), rng.choice([1, 5, 100]), rng.random() < 0.5

    def cost(items):
        return len(items) * max(map(kind, items)) if padded else sum(map(kind, items))

    def change(items, ctx):
        out = []
        for window in model.batches(items, buffer):
            out.append([])
            for item in sorted(window, key=kind):
                if cost([*out[-1], item]) > budget:
                    out.append([])
                out[-1].append(item)
        return out

    return case.then(ad.bucket(budget, length=kind, buffer=buffer, padded=padded), change)


def spell(text):
    return [ord(letter) for letter in text[:: max(1, len(text) // 9)]][: number(text) % 10]


def plain(block):
    return {name: tensor.tolist() for name, tensor in block.items()}


def add_pack(rng, case):
    length, eos, tail = rng.randint(2, 9), rng.choice([None, 0, 7]), rng.choice(["pad", "drop"])

    def change(items, ctx):
        documents = [spell(repr(item)) + [eos] * (eos is not None) for item in items]
        out = []
        for block in model.batches([pair for document in documents for pair in enumerate(document)], length):
            ids, short = [token for _, token in block], length - len(block)
            places = [min(place, i) for i, (place, _) in enumerate(block)]
            if not short or (tail == "pad" and (len(block) > 1 or eos is None)):
                padded = {"input_ids": ids + [eos or 0] * short, "labels": ids + [-100] * short}
                out.append({**padded, "position_ids": places + list(range(short))})
        return out

    stage = ad.tokenize(spell) | ad.Stage(Jitter()) | ad.pack(length, eos=eos, tail=tail, position_ids=True)
    return case.then(ad.map(repr) | stage | ad.map(plain), change)


def add_split(rng, case):
    if case.draws or case.moves:
        stage = ad.split([3, 1], key=number, seed=4)[0]
        passes = {}  # The hash is the library's. That it parts a stream fairly has a test of its own.

        def keep(item):
            if (n := number(item)) not in passes:
                passes[n] = bool(list(ad.items([n]) | ad.split([3, 1], key=int, seed=4)[0]))
            return passes[n]

        return case.then(stage, lambda xs, _: list(filter(keep, xs)))

    def lane(ctx):
        items = case.model(replace(ctx, lane=0, lanes=1))
        kept = (draw(derive("split", 4), np.arange(len(items))) / 2**64 < 0.75).tolist()
        return [item for i, item in enumerate(items) if kept[i] and i % ctx.lanes == ctx.lane]

    return Case(case.pipeline | ad.split([3, 1], seed=4, by_place=True)[0], lane)


def add_cache(rng, case):
    return case if case.draws else model.add_repeat(rng, case.then(ad.cache(), lambda xs, _: xs))


def others(rng, case):
    cases = [
        case,
        *(grow(rng, source(rng, [0, 1, 3, 8]), rng.randint(0, 1)) for _ in range(rng.randint(1, 2))),
    ]
    rng.shuffle(cases)
    return cases


def joined(pipeline, lane, cases, draws=0, moves=False):
    return Case(pipeline, lane, draws + sum(c.draws for c in cases), moves or any(c.moves for c in cases))


def branch(ctx, i):
    return replace(ctx, branch=(*ctx.branch, str(i)))


def add_concat(rng, case):
    cases = others(rng, case)
    pipeline = ad.concat(*(each.pipeline for each in cases))
    return joined(
        pipeline, lambda ctx: [x for i, c in enumerate(cases) for x in c.model(branch(ctx, i))], cases
    )


def add_zip(rng, case):
    cases = others(rng, case)

    def lane(ctx):
        wholes = [each.model(replace(branch(ctx, i), lane=0, lanes=1)) for i, each in enumerate(cases)]
        return list(zip(*wholes, strict=False))[ctx.lane :: ctx.lanes]

    return joined(ad.zip(*(each.pipeline for each in cases), shortest=True, aligned=False), lane, cases)


def model_mix(cases, weights, until, size, ctx):
    def stream(i):
        """The source's items, with `model_mix` itself to mark the end of each round."""
        for r in itertools.count():
            lane = (ctx.lane + r) % ctx.lanes
            yield from cases[i].model(replace(branch(ctx, i), rounds=(*ctx.rounds, r), lane=lane))
            yield model_mix

    def clock(i):
        if not weights:
            return given[i]
        return (
            given[i] + last[i] * uniform(ctx.key("mix", ctx.branch, str(i), ctx.lane), given[i])
        ) / weights[i]

    def start(i, first):
        """The given amount from which a sized source's clock runs."""
        if not weights and ctx.lanes == 1:
            return 0
        key = (ctx.key if weights else derive)("mix start", ctx.branch)
        last[i], given[i] = first, -int(first * uniform(derive(key, str(i)), ctx.lane))
        shares = weights or [1] * len(cases)
        point = (ctx.lane + uniform(key, 0)) / ctx.lanes * sum(shares)
        return given[i] + first * (clock(i) < 0) - first * (sum(shares[:i]) <= point < sum(shares[: i + 1]))

    streams = {i: stream(i) for i in range(len(cases)) if not weights or weights[i]}
    given, last, unfinished = dict.fromkeys(streams, 0), dict.fromkeys(streams, 1), set(streams)
    unstarted = set(streams) if size else set()
    while unfinished or until == "forever":
        i = min(unstarted & set(streams), default=min(streams, key=clock))
        if (item := next(streams[i])) is not model_mix and i in unstarted:
            last[i] = max(1, size(item))
            given[i] = start(i, last[i])
            streams[i] = itertools.chain([item], streams[i])
            unstarted.remove(i)
        elif item is not model_mix:
            last[i] = max(1, size(item)) if size else 1
            given[i] += last[i]
            yield item
        elif until == "first_exhausted":
            return
        else:
            unfinished.discard(i)
            if until == "each_once":
                del streams[i]


def add_mix(rng, case):
    until, cases = rng.choice(["each_once", "first_exhausted", "all_exhausted", "forever"]), others(rng, case)
    restarts = until in ("all_exhausted", "forever")
    if restarts:  # None of them may be empty.
        cases = [add_marker(each) for each in cases]
    weights = rng.choice([None, [1, 2.5, 0][: len(cases)], [3, 1, 2][: len(cases)]])
    size = rng.choice([None, kind])
    pipeline = ad.mix([each.pipeline for each in cases], weights, until=until, size=size)
    items = partial(model_mix, cases, weights, until, size)
    if until != "forever":
        return joined(pipeline, lambda ctx: list(items(ctx)), cases, bool(weights), restarts)

    def lane(ctx):
        return list(itertools.islice(items(replace(ctx, lane=0, lanes=1)), ctx.lane, 20, ctx.lanes))

    return joined(pipeline | ad.take(20), lane, cases, bool(weights), restarts)


def add_marker(case):
    def lane(ctx):
        return case.model(branch(ctx, 0)) + ["marker"][ctx.lane :]

    return replace(case, pipeline=ad.concat(case.pipeline, ad.items(["marker"])), model=lane)


STAGES = [
    *(model.add_map, model.add_filter, model.add_flat_map, model.add_batch, model.add_collate),
    *(model.add_shuffle, model.add_shuffle, model.add_shuffle, model.add_prefetch, model.add_custom),
    *(model.add_repeat, model.add_slice, add_random_map, add_enumerate, add_group, add_bucket),
    *(add_pack, add_split, add_cache, add_concat, add_zip, add_mix, add_mix),
]


def source(rng, sizes):
    return rng.choice([model.items_source, model.stream_source])(rng, rng.choice(sizes))


def grow(rng, case, stages):
    for _ in range(stages):
        case = rng.choice(STAGES)(rng, case.then(ad.Stage(Jitter()), lambda xs, _: xs))
    return case


def random_case(seed):
    """A pipeline with few enough items to be resumed after each."""
    rng = random.Random(seed)
    while True:
        case = grow(rng, source(rng, [0, 1, 2, 7, 12, 20, 25]), rng.randint(1, 5))
        if len(case.expected()) <= 40:
            return case

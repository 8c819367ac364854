"""Stages that read input again on a resume get the same input, and positions that have passed are freed."""

import asyncio
import gc
import logging
import math
from itertools import chain, count

import numpy as np
import pytest
from resuming import walk

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")

SAMPLES = 24
FAILING = {0, 4, 5, 9, 14, 17, 22}


def parts(n):
    return [3 * n, 3 * n + 1, 3 * n + 2]


async def late_if_even(n):
    await asyncio.sleep(0 if n % 2 else 0.002)
    return n


async def overtaken(n):
    await asyncio.sleep(0.05 if n == 1 else 0)
    return n


@ad.stage
async def reversed_fours(numbers):
    held = []
    async for n in numbers:
        held.append(n)
        if len(held) == 4:
            while held:
                yield held.pop()
            numbers.save()
    while held:
        yield held.pop()


def tokens(block):
    return [token for token in block["labels"].tolist() if token >= 0]


# By name: stages that pass every sample on, and into how many numbered parts they cut it. They give lists.
REPLAYING = {
    "shuffle": (ad.shuffle(4) | ad.batch(1), 1),
    "batch-shuffle": (ad.batch(2) | ad.shuffle(3), 1),
    "bucket": (ad.bucket(4, length=lambda n: 1 + n % 3, buffer=6), 1),
    "group": (ad.group(lambda n: n % 3, 3, buffer=6) | ad.map(lambda pair: pair[1]), 1),
    "pack": (ad.map(parts) | ad.pack(4) | ad.map(tokens), 3),
    "unbatch": (ad.map(parts) | ad.unbatch() | ad.batch(2), 3),
    "flat_map": (ad.flat_map(parts) | ad.batch(2), 3),
    "stage": (reversed_fours() | ad.batch(1), 1),
}
UNORDERED = {"unordered": (ad.map(late_if_even, concurrency=4, ordered=False) | ad.batch(1), 1)}
COUNTING = {"take": (ad.take(SAMPLES) | ad.batch(1), 1), "skip": (ad.skip(0) | ad.batch(1), 1)}


def failing_on(numbers):
    async def load(n):
        if n in numbers:
            raise ConnectionError(n)
        return n

    return ad.items(range(SAMPLES)) | ad.map(load, on_error=ad.Skip())


@pytest.mark.parametrize(
    ("name", "lanes"),
    [*((name, 1) for name in REPLAYING | UNORDERED | COUNTING), ("shuffle", 2), ("bucket", 2), ("pack", 2)],
)
@pytest.mark.quick_cases(7)
def test_failures_that_heal_lose_and_repeat_no_sample(name, lanes):
    """A healed sample may come or not, depending on how far the first run had read. But it comes whole."""
    stages, size = (REPLAYING | UNORDERED | COUNTING)[name]
    with ad.Loader(failing_on(FAILING) | stages, lanes=lanes) as loader:
        batches, states = walk(loader)
    sound = set(range(SAMPLES)) - FAILING
    assert {part // size for part in chain(*batches)} == sound
    with ad.Loader(failing_on(()) | stages) as healed:
        for done, state in enumerate(states):
            healed.load_state_dict(state)
            rest, later = walk(healed)
            stories = [rest]
            if rest:  # The skips must outlast a second save too.
                healed.load_state_dict(later[1])
                stories.append([rest[0], *healed])
            for story in stories:
                found = sorted(chain(*batches[:done], *story))
                samples = sorted(sound | {part // size for part in found})
                assert found == [size * n + k for n in samples for k in range(size)], f"after {done} batches"


AROUND = {
    "repeat": lambda source: source | ad.repeat(3),
    "cache": lambda source: source | ad.cache() | ad.repeat(3),
    "concat": lambda source: ad.concat(ad.items(range(100, 150)), source),
    "mix": lambda source: ad.mix([ad.items(range(100, 150)), source], until="all_exhausted"),
}


@pytest.mark.parametrize("size", [30, 1000])
@pytest.mark.parametrize("name", AROUND)
def test_a_replay_repeats_the_skips_of_inputs_and_rounds_that_it_has_yet_to_open(name, size):
    """Everything has been read before the last 20 items leave the shuffle."""
    first, healed = (ad.Loader(AROUND[name](failing_on(each)) | ad.shuffle(size)) for each in (FAILING, ()))
    with first, healed:
        items, states = walk(first)
        healed.load_state_dict(states[-21])
        rest, later = walk(healed)
        assert rest == items[-20:]
        healed.load_state_dict(later[1])
        assert list(healed) == items[-19:]


@pytest.mark.parametrize("name", REPLAYING | COUNTING)
def test_an_unordered_map_keeps_its_order_before_a_stage_that_replays(name):
    stages, _ = (REPLAYING | COUNTING)[name]
    numbers = ad.items(range(SAMPLES))
    unordered = numbers | ad.map(overtaken, concurrency=4, ordered=False)
    assert list(unordered | stages) == list(numbers | stages)


EARLY, LATE, LAST = 100, 600, 650
MOST_GROWTH = 250
"""Half an object for each row from `EARLY` to `LATE`."""
BALLAST = np.broadcast_to(np.uint8(0), 1 << 30)
"""It takes no memory. But rows that seem so large travel one by one, so that each has a position of its own,
and hardly any are in flight."""


def refers_to_objects(thing):
    """Records of plain numbers do not count: the loader's timeline keeps thousands, up to its own limit."""
    return any(gc.is_tracked(part) and part is not type(thing) for part in gc.get_referents(thing))


def live_objects():
    gc.collect()
    return sum(map(refers_to_objects, gc.get_objects()))


class Gauge:
    """Gives rows, and measures how many objects have been gained since row `EARLY`.

    From row `LATE` on it gives them slowly, until the growth is small or row `LAST` is reached. So what only
    happened to be in flight drains away, however busy the machine is, and a leak stays.
    """

    def __init__(self):
        self.growth = self._early = math.inf
        self.done = False
        self._numbers = count()

    async def row(self, number=None):
        if (n := next(self._numbers)) == EARLY:
            self._early = live_objects()
        elif n >= LATE and not self.done:
            await asyncio.sleep(0.02)
            self.growth = live_objects() - self._early
            self.done = self.growth < MOST_GROWTH or n >= LAST
        return {"n": n if number is None else number, "input_ids": [1, 2, 3], "ballast": BALLAST}

    def rows(self):
        async def until_done():
            while not self.done:
                yield await self.row()

        return ad.concat(ad.stream(until_done))  # It makes each position larger, so a kept one stands out.

    def measure(self, pipeline, **options):
        with ad.Loader(pipeline, **options) as loader:
            for _ in loader:
                loader.state_dict()
                if self.done:
                    break
        return self.growth


def never(row):
    return False


def fail_mostly(row):
    return 1 / 0 if row["n"] % 4 else row


@ad.stage
async def saving(rows, keep):
    async for row in rows:
        if keep(row):
            yield row
        rows.save()


def filler():
    return ad.items([{"input_ids": [n], "ballast": BALLAST} for n in range(5)])


SKIP = ad.Skip(max_fraction=1)
PASSING = {
    "source": lambda rows: rows,
    "map": lambda rows: rows | ad.map(dict),
    "map-unordered": lambda rows: rows | ad.map(dict, concurrency=2, ordered=False),
    "random_map": lambda rows: rows | ad.random_map(lambda row, rng: row),
    "Skip": lambda rows: rows | ad.map(fail_mostly, on_error=SKIP),
    "Skip-shuffle": lambda rows: rows | ad.map(fail_mostly, on_error=SKIP) | ad.shuffle(5),
    "batch": lambda rows: rows | ad.batch(2),
    "unbatch": lambda rows: rows | ad.batch(2) | ad.unbatch(),
    "shuffle": lambda rows: rows | ad.shuffle(5),
    "bucket": lambda rows: rows | ad.bucket(6, buffer=4),
    "group": lambda rows: rows | ad.group(lambda row: row["n"] % 3, 2),
    "pack": lambda rows: rows | ad.pack(4),
    "enumerate": lambda rows: rows | ad.enumerate(),
    "prefetch": lambda rows: rows | ad.prefetch(2),
    "take": lambda rows: rows | ad.take(every=2),
    "stage": lambda rows: rows | saving(bool),
    "concat": lambda rows: ad.concat(filler(), rows),
    "zip": lambda rows: ad.zip(rows, ad.items(range(5)) | ad.repeat()),
    "mix": lambda rows: ad.mix([rows, filler() | ad.repeat()], [3, 1], until="first_exhausted"),
    "mix-sized": lambda rows: ad.mix(
        [rows, filler() | ad.repeat()], [9, 1], until="first_exhausted", size=len
    ),
}
DROPPING = {
    "filter": lambda rows: rows | ad.filter(never),
    "filter-shuffle-batch": lambda rows: rows | ad.filter(never) | ad.shuffle(5) | ad.batch(2),
    "Skip-all": lambda rows: rows | ad.map(lambda row: 1 / 0, on_error=SKIP),
    "flat_map-none": lambda rows: rows | ad.flat_map(lambda row: []),
    "skip": lambda rows: rows | ad.skip(2 * LAST),
    "split-0": lambda rows: rows | ad.split([1, 1], key=lambda row: 0)[0],  # One of the two gets nothing.
    "split-1": lambda rows: rows | ad.split([1, 1], key=lambda row: 0)[1],
    "stage-none": lambda rows: rows | saving(never),
}


@pytest.fixture
def gauge():
    """Collections pass over what exists already, which makes them quick. pytest would keep log records."""
    gc.freeze()
    logging.disable(logging.WARNING)
    yield Gauge()
    logging.disable(logging.NOTSET)
    gc.unfreeze()


@pytest.mark.parametrize("name", PASSING | DROPPING)
@pytest.mark.quick_cases(5)
def test_positions_are_freed(gauge, name):
    assert gauge.measure((PASSING | DROPPING)[name](gauge.rows())) < MOST_GROWTH


def test_positions_of_empty_documents_are_freed(gauge):
    assert (
        gauge.measure(gauge.rows() | ad.map(lambda row: row | {"input_ids": []}) | ad.pack(2)) < MOST_GROWTH
    )


@pytest.mark.parametrize("lanes", [1, 2])
def test_positions_of_earlier_rounds_are_freed(gauge, lanes):
    rows = ad.items(range(5)) | ad.map(gauge.row) | ad.map(fail_mostly, on_error=SKIP)
    assert gauge.measure(rows | ad.repeat() | ad.shuffle(3), lanes=lanes) < MOST_GROWTH

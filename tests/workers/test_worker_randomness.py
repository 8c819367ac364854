"""No two workers repeat each other's draws, and calls that run alone draw by their item's place."""

import random
import sys
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from pacing import slowly

import asyncdata as ad

MODULE_GENERATOR = np.random.default_rng(1)


def epochs(pipeline, count=1, **options):
    with ad.Loader(pipeline, **options) as loader:
        return [list(loader) for _ in range(count)]


def from_module():
    return MODULE_GENERATOR.random()


def every_kind():
    """A function that draws once in each way."""
    from random import random as imported

    from numpy.random import rand
    from torch.utils.data import get_worker_info

    class Reseeding:
        seed = None

        def __call__(self):
            if get_worker_info() and self.seed != torch.initial_seed():
                self.seed = torch.initial_seed()
                self.made = np.random.default_rng(self.seed + get_worker_info().seed)
            return self.made.random()

    generator = torch.Generator().manual_seed(0)
    ways = [imported, rand, random.Random(0).random, np.random.default_rng(0).random, from_module]
    ways += [np.random.RandomState(0).rand, np.random.Generator(np.random.Philox(0)).random, Reseeding()]
    ways += [lambda g=g: torch.rand((), dtype=torch.float64, generator=g).item() for g in (None, generator)]
    return lambda _: [way() for way in ways]


def from_globals(item):
    return item, random.random(), np.random.rand()


def flat(value):
    return [n for part in value for n in flat(part)] if isinstance(value, list | tuple) else [value]


def distinct(value):
    numbers = [n for n in flat(value) if isinstance(n, float)]
    return len(set(numbers)) == len(numbers) > 0


@pytest.mark.parametrize("concurrency", [1, *slowly([2])])
@pytest.mark.slow
def test_no_two_workers_ranks_or_epochs_repeat_draws(concurrency):
    draw = every_kind()

    def alone(item):
        with vars(sys).setdefault("test_lock", threading.Lock()):
            return draw(item)

    pipeline = ad.items(range(16)) | ad.map(alone, concurrency=concurrency)
    assert distinct([epochs(pipeline, 2, workers=2, rank=rank, world_size=2) for rank in range(2)])


@pytest.mark.slow
def test_draws_are_the_same_for_any_workers_and_in_processes():
    draw = every_kind()
    pipeline = ad.items(range(20)) | ad.map(draw)
    expected = epochs(pipeline, workers=1)
    assert epochs(pipeline, workers=2) == expected
    assert epochs(ad.items(range(20)) | ad.map(draw, executor="process")) == expected


class Augmented:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return from_globals(index)


@pytest.mark.slow
def test_every_stage_draws_anew_and_resumes_exactly():
    def several(item):
        for _ in range(2):
            yield from_globals(item)[1:]

    decoded = ad.items([{"a": b"", "b": b""}] * 10) | ad.decode(a=from_globals, b=from_globals)
    branch = ad.items(Augmented(), shuffle=True) | ad.map(from_globals)
    pipeline = (
        ad.concat(
            branch, branch, decoded | ad.map(lambda row: list(row.values())), branch | ad.flat_map(several)
        )
        | ad.repeat(2)
        | ad.filter(lambda _: random.random() < 0.7)
        | ad.shuffle(8)
        | ad.batch(5)
        | ad.collate(from_globals)
    )
    first, second = epochs(pipeline, 2, workers=3, lanes=2)
    assert distinct([first, second])
    assert epochs(pipeline, workers=1, lanes=2, seed=1) != [first]
    with ad.Loader(pipeline, workers=1, lanes=2) as loader:
        for cut in (3, 17, 30):
            loader.set_epoch(0)
            head = list(islice(loader, cut))
            loader.load_state_dict(loader.state_dict())
            assert head + list(loader) == first


def test_a_long_generator_is_seeded_to_its_end():
    pipeline = ad.items(range(3)) | ad.flat_map(lambda _: (random.random() for _ in range(2500)))
    [drawn] = epochs(pipeline | ad.map(abs), workers=1)
    assert len(set(drawn)) == 7500 and epochs(pipeline, workers=2) == [drawn]


@pytest.mark.slow
def test_torch_is_imported_only_by_a_function_that_needs_it_and_is_seeded_even_then():
    def draw(n):
        if n < 2:
            return "torch" in sys.modules
        import torch

        return torch.rand(1).item(), random.random()

    pipeline = ad.items(range(4)) | ad.map(draw)
    [late] = epochs(pipeline, workers=1)
    [early] = epochs(pipeline, workers=1, worker_init=lambda _: __import__("torch"))
    assert late == [False, False, *early[2:]]


@pytest.mark.slow
def test_an_iterator_is_not_told_to_take_a_share():
    def share(_):
        info = torch.utils.data.get_worker_info()
        yield from range(info.id, 4, info.num_workers)

    source = ad.stream(lambda: [torch.utils.data.get_worker_info() is None] * 6)
    assert epochs(source | ad.filter(bool) | ad.flat_map(share), workers=2) == [[0, 1, 2, 3] * 6]


def test_a_stream_keeps_the_generators_that_it_has_seeded():
    own = random.Random(1)

    def numbers():
        random.seed(0)
        for _ in range(50):
            time.sleep(0.001)
            yield random.random() + own.random()

    pipeline = ad.stream(numbers, split="deal") | ad.map(lambda n: own and n)
    zero, one = random.Random(0), random.Random(1)
    assert epochs(pipeline, workers=2, lanes=2) == [[zero.random() + one.random() for _ in range(50)]]


def test_a_call_may_wait_for_another_stage():
    def event():
        return vars(sys).setdefault("test_event", threading.Event())

    def slow_source():
        yield 0
        time.sleep(0.3)
        yield 1

    def first(n):
        if n:
            event().set()
        return n

    pipeline = ad.stream(slow_source) | ad.map(first) | ad.prefetch(4) | ad.map(lambda _: event().wait(30))
    assert epochs(pipeline, workers=1) == [[True, True]]


def test_lookups_of_many_items_draw_as_single_ones_do():
    from asyncdata.runtime.seeds import Seeder

    generator, sizes, seeder = random.Random(0), [], Seeder()
    seeder.capture({1: generator})

    def look_up(indexes):
        sizes.append(len(indexes))
        return [generator.random() if index > 2 else index for index in indexes]

    def call(*indexes):
        return seeder.call_in_bulk(1, lambda index: (7, index), look_up, list(indexes), indexes[0])

    assert call(0, 1, 2) == [0, 1, 2] and sizes == [3]
    assert call(3, 4, 5) == call(3) + call(4, 5)

"""Each stage, in a pipeline that needs every part of its state, resumed from every save point."""

from itertools import islice

import pytest
from resuming import check_every_save_point, on_ranks, walk

import asyncdata as ad
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.upstream import at

NUMBERS = ad.items(range(24))
FEW = ad.items(range(100, 105), shuffle=True)


def roll(item, rng):
    return item, int(rng.integers(1000))


def blocks(length):
    return ad.pack(length, eos=0) | ad.map(lambda block: block["labels"].tolist())


def size(n):
    return 1 + n % 7


@ad.stage
async def sums(numbers):
    total = numbers.saved or 0
    async for n in numbers:
        yield (total := total + n)
        if n % 4 == 0:
            numbers.save(total)


PIPELINES = {
    "random_map in a segment": NUMBERS | ad.random_map(roll) | ad.map(list),
    "flat_map of generators": NUMBERS | ad.take(6) | ad.flat_map(lambda n: iter(range(n))),
    "split by place": NUMBERS | ad.split([1, 1], by_place=True)[0],
    "split by key": NUMBERS | ad.split([1, 1], key=int)[0],
    "group": NUMBERS | ad.group(lambda n: n * n % 7, 3, buffer=6),
    "group, full": NUMBERS | ad.group(lambda n: n * n % 11, buffer=4),
    "bucket": NUMBERS | ad.bucket(9, length=size, buffer=7),
    "pack": NUMBERS | ad.map(lambda n: [n] * (n % 5)) | blocks(7),
    "mix by size": ad.mix([NUMBERS, FEW], [2, 1], until="all_exhausted", size=size),
    "mix of rounds": ad.mix([NUMBERS, FEW], until="all_exhausted"),
    "repeat": FEW | ad.repeat(4),
    "repeat without end": ad.items(range(2)) | ad.repeat() | ad.take(9),
    "concat": ad.concat(FEW, ad.items(range(4)), FEW),
    "zip": ad.zip(FEW, ad.items(range(5)), aligned=False),
    "stage": NUMBERS | sums(),
    "cache": ad.items(range(5)) | ad.cache() | ad.repeat(3),
}


@pytest.mark.filterwarnings("ignore:asyncdata")
@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_stage_resumes_anywhere(name, lanes):
    assert len(check_every_save_point(PIPELINES[name], lanes=lanes)) > 4


def test_stages_after_a_batch_that_workers_make_resume_anywhere():
    pipeline = NUMBERS | ad.map(abs) | ad.batch(3) | ad.random_map(roll) | ad.map(list)
    assert check_every_save_point(pipeline, workers=2) == list(pipeline)


def test_a_loaded_state_passes_the_cache_by():
    with ad.Loader(NUMBERS | ad.cache()) as loader:
        batches, states = walk(loader)
        loader.load_state_dict(states[5])
        assert list(loader) == batches[5:]


@pytest.mark.filterwarnings("ignore:asyncdata")
def test_take_refuses_a_state_that_counted_other_items():
    def pipeline(on_error):
        return NUMBERS | ad.map(abs, on_error=on_error) | ad.take(10)

    with ad.Loader(pipeline("raise"), lanes=2) as loader, ad.Loader(pipeline(ad.Skip())) as other:
        list(islice(loader, 4))
        other.load_state_dict(loader.state_dict())
        with pytest.raises(ad.StateError, match="another on_error"):
            list(other)


@operator
class WithPrevious(Operator):
    name = "with_previous"
    kind = Kind.ONE_TO_ONE

    async def run(self, ctx, state, source):
        async for items in source:
            counts = range(source.count - len(items) + 1, source.count + 1)
            yield source.output(list(zip([state, *items], items, strict=False)), at(counts, items))
            state = items[-1]


@pytest.mark.filterwarnings("ignore:asyncdata")
def test_a_one_to_one_stage_sees_the_items_of_other_ranks_too():
    pipeline = NUMBERS | ad.map(abs) | ad.Stage(WithPrevious())
    assert on_ranks(pipeline, 2, lanes=1)[0][1] == [(n - 1, n) for n in range(1, 24, 2)]

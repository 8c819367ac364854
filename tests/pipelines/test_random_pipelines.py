"""Random pipelines with random timing, against the model and at every save point."""

import asyncio
import random
from collections import Counter

import pytest
from compositions import add_mix, add_pack, random_case, source
from model import Jitter, add_repeat, add_shuffle, tag_async
from pacing import seeds
from resuming import check_every_save_point, walk

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings(
    "ignore:asyncdata. (.*has not called save|zip has ended|split by place)"
)


@pytest.mark.parametrize("seed", seeds(0, 120))
@pytest.mark.quick_cases(8)
def test_the_output_is_the_models_and_resumes_anywhere(seed):
    case = random_case(seed)
    assert check_every_save_point(case.pipeline, seed=seed, prefetch=seed % 3) == case.expected(seed)


@pytest.mark.parametrize("seed", seeds(120, 160))
def test_every_way_to_iterate_gives_the_same(seed):
    case = random_case(seed)

    async def collect(source):
        return [item async for item in source]

    assert list(case.pipeline) == asyncio.run(collect(case.pipeline)) == case.expected()
    with ad.Loader(case.pipeline, seed=seed) as loader:
        assert list(loader) == case.expected(seed, epoch=0)
        assert asyncio.run(collect(loader)) == case.expected(seed, epoch=1)
        assert list(loader) == case.expected(seed, epoch=2)


@pytest.mark.parametrize("seed", seeds(160, 200))
def test_a_length_is_exact_or_refused(seed):
    case = random_case(seed)
    try:
        length = len(ad.Loader(case.pipeline))
    except TypeError as error:
        assert "steps_per_epoch" in str(error)
    else:
        assert length == len(case.expected())


@pytest.mark.parametrize("seed", seeds(0, 20))
def test_unordered_output_is_the_same_multiset_from_any_save_point(seed):
    case = random_case(seed)
    pipeline = case.pipeline | ad.Stage(Jitter()) | ad.map(tag_async, concurrency=4, ordered=False)
    wanted = Counter(repr(["async", item]) for item in case.expected())
    with ad.Loader(pipeline) as loader:
        items, states = walk(loader)
        for done, state in enumerate(states):
            loader.load_state_dict(state)
            rest, later = walk(loader)
            assert Counter(map(repr, items[:done] + rest)) == wanted
            more = random.Random(done).randint(0, len(rest))
            loader.load_state_dict(later[more])
            assert Counter(map(repr, items[:done] + rest[:more] + list(loader))) == wanted


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", seeds(0, 8))
def test_nested_mixtures_with_repeat_pack_and_two_shuffles(seed):
    rng = random.Random(seed)
    case = None
    while not (case and 5 < len(case.expected(seed)) <= 30):
        case = source(rng, [3, 6])
        for add in (add_shuffle, add_mix, add_repeat, add_mix, add_pack, add_shuffle):
            case = add(rng, case)
    assert check_every_save_point(case.pipeline, seed=seed) == case.expected(seed)

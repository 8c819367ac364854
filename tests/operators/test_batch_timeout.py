"""Batches that leave short once their first item has waited."""

import asyncio
from itertools import chain, islice

import pytest

import asyncdata as ad
from asyncdata.testing import check_resume


def flat(batches):
    return list(chain.from_iterable(batches))


async def slowly(item):
    await asyncio.sleep(0.003 * (item % 5 == 4))
    return item


def same(item):
    return item


def timed(timeout=1e-4):
    return ad.items(range(30)) | ad.map(slowly) | ad.batch(8, timeout=timeout)


@pytest.mark.anyio
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("live", [False, True])
async def test_a_short_batch_comes_while_the_source_waits(live, prefetch):
    items = asyncio.Queue()

    async def drain():
        while True:
            yield await items.get()

    pipeline = ad.stream(drain, live=live) | ad.batch(4, timeout=0.005)
    async with ad.Loader(
        pipeline | ad.take(99) if live else pipeline, prefetch=prefetch, origins=True
    ) as loader:
        batches, found = aiter(loader), []
        for end in (3, 4, 13):
            for item in range(len(found), end):
                items.put_nowait(item)
            while len(found) < end:
                found += (batch := await anext(batches))
                assert 0 < len(batch) <= 4
                assert loader.origins == [[(None, item)] for item in batch]
        assert found == [*range(13)]


def test_full_batches_do_not_wait():
    assert list(timed(3600)) == list(timed(None))


@pytest.mark.parametrize(("before", "after"), [(1e-4, 1e-4), (None, 1e-4), (1e-4, None)])
def test_each_sample_comes_once_across_a_resume(before, after):
    with ad.Loader(timed(before), lanes=2) as loader:
        found, state = flat(islice(loader, 3)), loader.state_dict()
    for rank in range(3):  # These share lanes, and so need the same batches.
        with ad.Loader(timed(after), rank=rank, world_size=3) as loader:
            loader.load_state_dict(state)
            found += flat(loader)
    assert sorted(found) == [*range(30)]
    with ad.Loader(timed(after)) as loader:
        loader.load_state_dict(state)
        rest = flat(loader)
    assert sorted(rest) == sorted(found[len(found) - len(rest) :])


def test_batches_are_full_before_a_stage_that_replays():
    assert sorted(timed() | ad.shuffle(3)) == list(timed(None))
    check_resume(timed(), lanes=1)


@pytest.mark.slow
def test_it_holds_with_workers():
    async def stalling():
        for item in range(3):
            yield item
        await asyncio.Event().wait()

    pipeline = ad.stream(stalling) | ad.map(same) | ad.batch(8, timeout=0.01) | ad.map(same)
    with ad.Loader(pipeline, workers=2) as loader:
        assert next(iter(loader))[0] == 0


def test_what_needs_fixed_batches_is_refused():
    with pytest.raises(ValueError, match="drop_last"):
        ad.batch(4, drop_last=True, timeout=1)
    with pytest.raises(ValueError, match="timeout"):
        ad.batch(4, timeout=0)
    with pytest.raises(ValueError, match="global_batch"):
        ad.Loader(timed(), global_batch=8)
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(ad.Loader(timed()))

"""`ordered=False` behind a call that does not return."""

import asyncio
import threading
from itertools import islice

import pytest

import asyncdata as ad


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("plain", [False, True])
def test_thousands_pass_slow_calls_and_resume_from_a_small_state(plain):
    go, slow, called = threading.Event(), range(0, 3000, 100), []

    def blocking(n):
        called.append(n)
        return go.wait() and n if n in slow else n

    async def waiting(n):
        called.append(n)
        return n if go.is_set() or n not in slow else await asyncio.Event().wait()

    calls = ad.map(blocking if plain else waiting, concurrency=64, ordered=False)
    pipeline = ad.items(range(3000)) | calls | ad.batch(10)
    with ad.Loader(pipeline, timeout=30) as loader:
        seen = [n for batch in islice(loader, 290) for n in batch]
        state = loader.state_dict()
        go.set()
    assert len(state["asyncdata"]) < 3000
    for _ in range(2):
        called.clear()
        with ad.Loader(pipeline) as loader:
            loader.load_state_dict(state)
            more = [n for batch in islice(loader, 5) for n in batch]
            state = loader.state_dict()
        assert not set(called) & set(seen)
        seen += more
    assert sorted(seen) == list(range(3000))


def test_it_stops_at_the_bound():
    async def main():
        go, called = asyncio.Event(), []

        async def call(n):
            called.append(n)
            return n or await go.wait() * 0

        pipeline = ad.items(range(16_500)) | ad.map(call, concurrency=64, ordered=False)
        async with ad.Loader(pipeline, timeout=30) as loader:
            items = aiter(loader)
            passed = [await anext(items) for _ in range(16_383)]
            assert sorted(passed) == list(range(1, 16_384)) and max(called) == 16_383
            go.set()
            assert sorted([n async for n in items]) == [0, *range(16_384, 16_500)]

    asyncio.run(main())


def test_a_stored_state_with_runs_of_settled_inputs_loads():
    with ad.Loader(ad.items(range(50)) | ad.map(int, ordered=False)) as loader:
        loader.load_state_dict({"asyncdata": STATE})
        assert sorted(loader) == [0, 20, 22]


STATE = (
    '{"version":2,"seed":0,"epoch":0,"step":47,"taken":null,"pipeline":["map",{},["items",{"length":50,"s'
    'huffle":false}]],"data":[],"lanes":1,"world_size":1,"rank":null,"at":{"0":[47,[[0,[[1,20],21,[23,50]'
    '],0],null]]},"fillers":{},"pooled":false,"batch_sizes":[],"contents":["555d1278b8a9"],"checksum":"59'
    '2f0f838a1d"}'
)

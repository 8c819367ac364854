"""Passes, epochs and steps."""

import asyncio
import copy
import gc
import itertools
import pickle
import sys
import threading
import weakref
from itertools import islice

import pytest
from resuming import walk

import asyncdata as ad

PIPELINE = ad.items(range(20), shuffle=True) | ad.batch(4)


@pytest.fixture(scope="module")
def epochs():
    with ad.Loader(PIPELINE) as loader:
        epochs = [list(loader) for _ in range(4)]
    assert len({repr(epoch) for epoch in epochs}) == 4
    return epochs


def resumed(state, pipeline=PIPELINE, **options):
    loader = ad.Loader(pipeline, **options)
    loader.load_state_dict(state)
    return loader


def test_nothing_that_was_read_ahead_is_lost_or_repeated():
    pipeline = ad.items(range(200)) | ad.shuffle(50) | ad.prefetch(16)
    first, states = walk(ad.Loader(pipeline), 20)
    assert sorted(first + list(resumed(states[-1], pipeline))) == list(range(200))


def test_a_state_from_the_last_batch_resumes_into_an_empty_remainder(epochs):
    loader = resumed(walk(ad.Loader(PIPELINE))[1][-1])
    assert (loader.epoch, loader.step) == (0, 5)
    assert [list(loader), list(loader)] == [[], epochs[1]]
    assert (loader.epoch, loader.step) == (2, 10)


def test_a_state_from_after_the_loop_resumes_into_the_next_epoch(epochs):
    loader = ad.Loader(PIPELINE)
    list(loader)
    loader = resumed(loader.state_dict())
    assert (loader.epoch, loader.step) == (1, 5)
    assert list(loader) == epochs[1]


def test_a_state_brings_its_seed(epochs):
    loader = resumed(ad.Loader(PIPELINE).state_dict(), seed=5)
    assert [list(loader), list(loader)] == epochs[:2]
    assert list(ad.Loader(PIPELINE, seed=5)) != epochs[0]


def test_iter_starts_and_changes_nothing(epochs):
    before = set(threading.enumerate())
    loader = ad.Loader(PIPELINE)
    state = loader.state_dict()
    unused = iter(loader)
    assert set(threading.enumerate()) <= before
    assert loader.state_dict() == state
    running = iter(loader)
    next(running)
    iter(loader)
    assert list(running) == epochs[0][1:]
    assert next(unused) == epochs[1][0]


def test_a_pass_after_break_is_the_next_epoch_but_the_state_is_not(epochs):
    loader = ad.Loader(PIPELINE)
    for _ in loader:
        break
    assert list(resumed(loader.state_dict())) == epochs[0][1:]
    assert list(loader) == epochs[1]


def test_a_new_pass_ends_the_earlier_iterator_with_a_warning(epochs):
    loader = ad.Loader(PIPELINE)
    first, second = iter(loader), iter(loader)
    next(first)
    assert next(second) == epochs[1][0]
    with pytest.warns(UserWarning, match="newer iterator"):
        assert list(first) == []
    assert list(second) == epochs[1][1:]


def test_throwing_away_a_restored_remainder_warns(epochs):
    loader = resumed(walk(ad.Loader(PIPELINE), 1)[1][-1])
    next(iter(loader))
    with pytest.warns(UserWarning, match="rest of epoch 0"):
        assert list(loader) == epochs[1]


def test_set_epoch_chooses_the_next_pass(epochs):
    loader = ad.Loader(PIPELINE)
    loader.set_epoch(2)
    assert loader.epoch == 2
    batches = iter(loader)
    next(batches)
    loader.set_epoch(0)
    assert list(batches) == epochs[2][1:]
    assert [list(loader), list(loader)] == epochs[:2]


def test_set_epoch_never_discards_a_loaded_state(epochs):
    loader = resumed(walk(ad.Loader(PIPELINE), 2)[1][-1])
    loader.set_epoch(0)
    with pytest.warns(UserWarning, match="ignored"):
        loader.set_epoch(3)
    assert [list(loader), list(loader)] == [epochs[0][2:], epochs[1]]


def test_steps_per_epoch_cuts_one_endless_stream_into_passes():
    stream = list(islice(PIPELINE | ad.repeat(), 21))
    loader = ad.Loader(PIPELINE, steps_per_epoch=7)
    assert len(loader) == 7
    assert list(loader) == stream[:7]
    second, states = walk(loader)
    assert second == stream[7:14]
    for done, state in enumerate(states):
        again = resumed(state, steps_per_epoch=7)
        assert [list(again), list(again)] == [stream[7 + done : 14], stream[14:]]
        assert (again.epoch, again.step) == (3, 21)


def test_steps_per_epoch_loses_nothing_to_break_or_close():
    stream = list(islice(PIPELINE | ad.repeat(), 9))
    loader = ad.Loader(PIPELINE, steps_per_epoch=4)
    assert next(iter(loader)) == stream[0]
    assert list(loader) == stream[1:5]
    loader.close()
    assert list(loader) == stream[5:]


def test_an_empty_endless_pipeline_raises():
    with pytest.raises(ad.Error, match="nothing to repeat"):
        list(ad.Loader(ad.items([]), steps_per_epoch=3))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_made_mid_epoch_has_the_same_state(clone):
    loader = ad.Loader(PIPELINE)
    batches = iter(loader)
    next(batches)
    assert clone(loader).state_dict() == loader.state_dict()
    assert len(list(batches)) == 4


def test_for_works_inside_a_running_loop(epochs):
    async def main():
        return list(ad.Loader(PIPELINE))

    assert asyncio.run(main()) == epochs[0]


def test_a_timeout_leaves_the_iterator_usable():
    go = threading.Event()
    batches = iter(ad.Loader(ad.items([1, 2]) | ad.map(lambda n: go.wait() and n), timeout=0.5))
    with pytest.raises(TimeoutError, match=r"0\.5 seconds"):
        next(batches)
    go.set()
    assert list(batches) == [1, 2]


def test_a_cancelled_wait_loses_no_batch():
    async def main():
        go = asyncio.Event()

        async def held(n):
            await go.wait()
            return n

        async with ad.Loader(ad.items([1, 2]) | ad.map(held)) as loader:
            batches = aiter(loader)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(batches), 0.01)
            go.set()
            return [batch async for batch in batches]

    assert asyncio.run(main()) == [1, 2]


def test_a_failed_pass_never_looks_finished():
    loader = ad.Loader(ad.items([1, 0, 2]) | ad.map(lambda n: 1 / n))
    batches = iter(loader)
    assert next(batches) == 1
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.raises(ad.Error, match="failed already"):
        next(batches)
    assert (loader.epoch, loader.step) == (0, 1)


@pytest.mark.parametrize(
    "options", [{"prefetch": -1}, {"seed": 1.5}, {"memory": "lots"}, {"steps_per_epoch": 0}, {"timeout": 0}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ad.Loader(PIPELINE, **options)


@pytest.mark.parametrize("turns", range(1, 6))
def test_closing_from_another_task_ends_a_wait(turns):
    async def main():
        loader = ad.Loader(ad.items([1]) | ad.map(lambda n: asyncio.Event().wait()))
        waiting = asyncio.ensure_future(anext(aiter(loader), "ended"))
        for _ in range(turns):
            await asyncio.sleep(0)
        await loader.aclose()
        return await waiting

    with pytest.warns(UserWarning, match="was closed"):
        assert asyncio.run(main()) == "ended"


def test_an_interrupt_at_any_call_inside_next_loses_nothing():
    def interrupted(batches, at):
        calls = itertools.count()

        def trace(frame, event, argument):
            if next(calls) == at:
                raise KeyboardInterrupt

        sys.settrace(trace)
        try:
            return [next(batches)]
        except KeyboardInterrupt:
            return []
        finally:
            sys.settrace(None)

    batches = iter(ad.Loader(ad.stream(range(60)), prefetch=0, timeout=30))
    seen = [next(batches)]
    for at in range(50):
        seen += interrupted(batches, at % 25)
    assert seen + list(batches) == list(range(60))


def test_a_loader_that_its_own_function_refers_to_is_released():
    class Trainer:
        def __init__(self):
            self.loader = ad.Loader(ad.items(range(9)) | ad.map(self.prepare, on_error=ad.Skip()))

        def prepare(self, n):
            return n

    trainer = Trainer()
    assert len(list(trainer.loader)) == 9
    trainer = weakref.ref(trainer)
    while trainer():  # The last call's thread lets go a moment after its result has come.
        gc.collect()


@pytest.mark.parametrize(("then", "now"), [(5, None), (None, 5)])
def test_steps_per_epoch_may_not_come_or_go(then, now):
    endless = PIPELINE | ad.repeat()
    with pytest.raises(ad.StateError, match="steps_per_epoch"):
        resumed(ad.Loader(endless, steps_per_epoch=then).state_dict(), endless, steps_per_epoch=now)

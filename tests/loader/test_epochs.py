"""Passes, epochs and steps."""

import asyncio
import copy
import gc
import itertools
import json
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from itertools import islice

import pytest
from resuming import walk

import asyncdata as ad
from asyncdata.loader.run import Run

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


def test_a_loop_that_a_new_pass_has_overtaken_raises(epochs):
    loader = ad.Loader(PIPELINE)
    first, second = iter(loader), iter(loader)
    next(first)
    assert next(second) == epochs[1][0]
    with pytest.raises(ad.Error, match="newer iterator"):
        next(first)
    assert list(second) == epochs[1][1:]


@pytest.mark.parametrize("steps", [None, 5])
@pytest.mark.parametrize("chosen", [None, 0])
def test_a_look_at_one_batch_after_a_load_loses_nothing(epochs, chosen, steps):
    rest, states = walk(ad.Loader(PIPELINE, steps_per_epoch=steps))
    loader = resumed(states[2], steps_per_epoch=steps)
    next(first := iter(loader))
    if chosen is not None:
        loader.set_epoch(chosen)
    with pytest.raises(ad.StateError, match=r"load the state again.*set_epoch\(1\)"):
        list(loader)
    assert next(first) == rest[3]
    loader.load_state_dict(states[2])
    assert list(loader) == rest[2:]


def test_after_a_load_set_epoch_or_a_later_break_ends_the_epoch(epochs):
    state = walk(ad.Loader(PIPELINE), 1)[1][-1]
    looked, broken = resumed(state), resumed(state)
    next(iter(looked))
    looked.set_epoch(1)
    list(islice(broken, 2))
    assert list(looked) == list(broken) == epochs[1]


def failing_once(at, error=ConnectionError):
    failed = []

    def check(n):
        if n == at and not failed:
            failed.append(n)
            raise error
        return n

    return ad.map(check)


@pytest.mark.parametrize("steps", [None, 10])
@pytest.mark.parametrize("at", [0, 50, 99])
@pytest.mark.parametrize("chooses", [False, True])
def test_the_pass_after_an_error_goes_on_with_the_same_batch(at, steps, chooses):
    loader = ad.Loader(ad.items(range(100)) | failing_once(at) | ad.batch(10), steps_per_epoch=steps)
    seen, errors = [], 0
    while loader.epoch < 1:
        if chooses:
            loader.set_epoch(loader.epoch)
        try:
            for batch in loader:
                seen += batch
        except ConnectionError:
            errors += 1
    assert (seen, errors, loader.step) == (list(range(100)), 1, 10)


def test_set_epoch_may_give_up_a_pass_that_has_failed(epochs):
    loader = ad.Loader(ad.items(range(20), shuffle=True) | failing_once(epochs[0][2][0]) | ad.batch(4))
    with pytest.raises(ConnectionError):
        list(loader)
    loader.set_epoch(1)
    assert list(loader) == epochs[1]


@pytest.fixture
def go(monkeypatch):
    """An event. Once it is set, a loader's waits last a minute longer than it counts."""
    event, waits = threading.Event(), Run._waits
    monkeypatch.setattr(Run, "_waits", lambda run: (seconds + 60 * event.is_set() for seconds in waits(run)))
    return event


@pytest.mark.parametrize("how", ["timeout", "cancellation", "Ctrl-C"])
def test_the_pass_after_a_wait_that_was_given_up_goes_on(how, go):
    seen = []

    def held(n):
        if n == 3 and how == "Ctrl-C":
            while len(seen) < 3 or not waiting():
                time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return (n != 3 or go.wait()) and n

    def waiting():
        return sys._current_frames()[threading.main_thread().ident].f_code.co_name == "block_until"

    async def cancelled():
        async with asyncio.timeout(None) as deadline:
            async for n in loader:
                seen.append(n)
                deadline.reschedule(0 if n == 2 else None)

    with ad.Loader(ad.items(range(6)) | ad.map(held), timeout=1 if how == "timeout" else None) as loader:
        with pytest.raises((TimeoutError, KeyboardInterrupt)):
            asyncio.run(cancelled()) if how == "cancellation" else seen.extend(loader)
        go.set()
        assert seen + list(loader) == list(range(6))


def test_a_break_after_a_timeout_that_passed_ends_the_epoch(go):
    loader = ad.Loader(ad.items([1, 2, 3]) | ad.map(lambda n: go.wait() and n), timeout=0.5)
    with pytest.raises(TimeoutError):
        next(batches := iter(loader))
    go.set()
    next(batches)
    assert (list(loader), loader.epoch) == ([1, 2, 3], 2)


def test_set_epoch_chooses_the_next_pass(epochs):
    loader = ad.Loader(PIPELINE)
    loader.set_epoch(2)
    assert loader.epoch == 2
    batches = iter(loader)
    next(batches)
    loader.set_epoch(0)
    assert list(batches) == epochs[2][1:]
    assert [list(loader), list(loader)] == epochs[:2]


def test_set_epoch_never_goes_back_from_a_loaded_state(epochs):
    loader = ad.Loader(PIPELINE)
    loader.set_epoch(1)
    loader = resumed(walk(loader, 2)[1][-1])
    loader.set_epoch(1)
    with pytest.warns(UserWarning, match="ignored"):
        loader.set_epoch(0)
    assert [list(loader), list(loader)] == [epochs[1][2:], epochs[2]]


@pytest.mark.parametrize("steps", [None, 5])
@pytest.mark.parametrize("later", [1, 2])
def test_a_later_epoch_than_a_loaded_states_is_honoured(later, steps):
    unbroken = ad.Loader(PIPELINE, steps_per_epoch=steps)
    loader = resumed(walk(unbroken)[1][-1], steps_per_epoch=steps)
    loader.set_epoch(later)
    assert list(loader) == [list(unbroken) for _ in range(later)][-1]


@pytest.mark.parametrize("lanes", [1, 2])
def test_set_epoch_finds_its_stretch_of_the_endless_stream(lanes):
    options = {"pipeline": ad.items(range(100)), "steps_per_epoch": 5, "lanes": lanes}
    loader = ad.Loader(**options)
    for epoch in (2, 3, 7, 7, 1, 0):
        loader.set_epoch(epoch)
        batches, states = walk(loader)
        assert batches == list(range(5 * epoch, 5 * epoch + 5))
        assert [list(resumed(state, **options)) for state in states[:2]] == [batches, batches[1:]]


def test_a_state_is_whole_at_any_instant():
    """A trace function saves between any two bytecodes of the loader, as a signal handler could."""
    states = set()

    def save(frame, event, argument):
        frame.f_trace_opcodes = "loader" in frame.f_code.co_filename
        states.add(loader.state_dict()["asyncdata"])
        return save if frame.f_trace_opcodes else None

    with ad.Loader(ad.items(range(3), shuffle=True)) as loader:
        sys.settrace(save)
        try:
            stream = [*loader, *loader, *loader]
        finally:
            sys.settrace(None)
    assert len(states) > 12
    for text in states:
        again, rest = resumed({"asyncdata": text}, ad.items(range(3), shuffle=True)), []
        while again.epoch < 3:
            rest += again
        assert rest == stream[json.loads(text)["step"] :]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", [ad.Loader, lambda pipeline: pipeline], ids=["loader", "pipeline"])
def test_an_iterator_that_a_forked_child_inherits_raises_there(make):
    items = iter(make(ad.items(range(10_000))))
    next(items)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            list(items)
        except ad.Error as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert list(items) == list(range(1, 10_000))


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


def test_a_timeout_leaves_the_iterator_usable(go):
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


@pytest.mark.filterwarnings("ignore:asyncdata. set_epoch")
def test_a_loop_that_counts_from_0_again_does_not_rewind_a_loaded_stream():
    loader = ad.Loader(ad.items(range(100)), steps_per_epoch=5)
    list(loader), list(loader)
    loader = resumed(loader.state_dict(), ad.items(range(100)), steps_per_epoch=5)
    assert [loader.set_epoch(epoch) or next(iter(list(loader))) for epoch in range(4)] == [10, 15, 20, 25]

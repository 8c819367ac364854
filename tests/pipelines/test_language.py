"""Building pipelines, and users' own sources and stages."""

import pickle
import subprocess
import sys
import threading
import time

import pytest
from model import Counter, totals
from resuming import walk

import asyncdata as ad


def test_stages_join_and_pipelines_can_be_reused_and_pickled():
    source = ad.items(range(5))
    pipeline = source | (ad.map(str) | ad.batch(2)) | totals(1)
    assert list(pickle.loads(pickle.dumps(pipeline))) == list(pipeline)
    assert list(source) == [0, 1, 2, 3, 4]


def test_a_repr_reads_like_the_code():
    pipeline = ad.items(range(5), shuffle=True) | ad.flat_map(range, concurrency=2) | totals(3) | ad.collate()
    assert (
        repr(pipeline)
        == "items(range(0, 5), shuffle=True) | flat_map(range, concurrency=2) | totals(3) | collate()"
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ad.batch(0), "batch's size"),
        (lambda: ad.shuffle(1.5), "shuffle's buffer"),
        (lambda: ad.map(3), "map's fn"),
        (lambda: ad.map(str, concurrency=0), "concurrency"),
        (lambda: ad.filter(str, workers=2), "no option 'workers'"),
        (lambda: ad.map(str, on_error="skip"), "Skip"),
        (lambda: ad.items(iter([])), "asyncdata.stream"),
        (lambda: ad.stream({1, 2}), "sorted"),
        (lambda: ad.items([]) | str, "asyncdata.map"),
        (lambda: [1] | ad.batch(2), "Start one with a source"),
        (lambda: ad.stage(str), "async def"),
        (lambda: totals(), "every"),
    ],
)
def test_a_bad_argument_is_refused_when_the_stage_is_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_an_iterator_serves_one_pass_and_then_raises():
    loader = ad.Loader(ad.stream(iter([1, 2])))
    assert list(loader) == [1, 2]
    with pytest.raises(ad.Error, match="read before"):
        list(loader)


def test_a_stream_that_has_shrunk_is_refused():
    loader = ad.Loader(ad.stream([1, 2]))
    loader.load_state_dict(walk(ad.Loader(ad.stream([1, 2, 3])))[1][-1])
    with pytest.raises(ad.StateError, match="ended after 2 items"):
        list(loader)


def test_a_generator_that_saves_is_not_replayed_and_one_that_does_not_says_so():
    read = []

    def resume(every):
        pipeline = ad.items(range(50)) | ad.map(lambda n: read.append(n) or n) | totals(every)
        with ad.Loader(pipeline) as loader:
            loader.load_state_dict(walk(loader)[1][-5])
            read.clear()
            list(loader)
        return min(read)

    assert resume(every=1) > 40
    with pytest.warns(UserWarning, match="replayed from the start"):
        assert resume(every=0) == 0


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_generator_that_saves_after_each_input_draws_no_warning():
    with ad.Loader(ad.items(range(1, 5)) | totals(1)) as loader:
        batches, states = walk(loader)
        loader.load_state_dict(states[1])
        assert list(loader) == batches[1:]


def test_a_generator_must_save_json():
    @ad.stage
    async def careless(items):
        async for item in items:
            yield item
            items.save({item})

    with pytest.raises(TypeError, match="JSON"):
        list(ad.items([1]) | careless())


def test_importing_loads_nothing_heavy():
    heavy = {"torch", "obstore", "s3fs", "gcsfs", "fsspec", "botocore", "pyarrow"}
    script = "import sys, asyncdata; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_a_generator_that_saves_before_it_yields_is_refused_on_resume():
    @ad.stage
    async def hasty(items):
        async for item in items:
            items.save()
            yield item

    loader = ad.Loader(ad.items(range(8)) | hasty())
    loader.load_state_dict(walk(loader, 3)[1][-1])
    with pytest.raises(ad.StateError, match="after yielding"):
        list(loader)


def test_a_generators_lists_of_numbers_are_in_the_fingerprint():
    with pytest.raises(ad.StateError, match="every"):
        ad.Loader(ad.items([]) | totals([1])).load_state_dict(
            ad.Loader(ad.items([]) | totals([2])).state_dict()
        )


def test_a_stopped_pass_cannot_move_a_stateful_source_on():
    inside, go = threading.Event(), threading.Event()

    class Slow(Counter):
        def __iter__(self):
            while self.next < self.size:
                if self.next == 2 and not inside.is_set():
                    inside.set()
                    go.wait()
                self.next += 1
                yield self.next - 1
                time.sleep(0.02)

    loader = ad.Loader(ad.stream(Slow(9), stateful=True))
    batches = iter(loader)
    assert [next(batches), next(batches)] == [0, 1]
    inside.wait()
    threading.Timer(0.05, go.set).start()
    assert list(loader) == list(range(9))

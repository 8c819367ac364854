"""Workers see the pipeline as it stands when a pass begins, and keep what has not changed."""

import os
import threading
import uuid
from contextlib import nullcontext
from itertools import islice

import pytest
from worker_harness import run

import asyncdata as ad


class Epochal:
    epoch = 0

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return self.epoch, index


class Lazy:
    """Builds something for itself, and says which it has."""

    def __call__(self, item):
        return item, vars(self).setdefault("built", uuid.uuid4().hex)


def test_a_datasets_attribute_reaches_the_same_workers():
    dataset, pids = Epochal(), set()
    with ad.Loader(ad.items(dataset) | ad.map(lambda item: (item, os.getpid())), workers=2) as loader:
        for dataset.epoch in (0, 1, 0):
            items, seen = zip(*loader, strict=True)
            assert list(items) == [(dataset.epoch, n) for n in range(30)]
            pids.update(seen)
    assert len(pids) == 2


@pytest.mark.parametrize(("workers", "executor"), [(2, "thread"), (0, "process"), (1, "process")])
@pytest.mark.quick_cases(1)
def test_rows_and_variables_are_seen_as_they_stand(workers, executor):
    rows, scale = list(range(2000)), 1
    pipeline = ad.items(rows) | ad.take(6) | ad.map(lambda n: n * scale, executor=executor)
    with ad.Loader(pipeline, workers=workers) as loader:
        assert list(loader) == [0, 1, 2, 3, 4, 5]
        scale = 10
        assert list(loader) == [0, 10, 20, 30, 40, 50]
        rows[3] = 7
        assert list(loader) == [0, 10, 20, 70, 40, 50]


def test_only_what_has_changed_is_sent(tmp_path):
    class Rows(list):
        def __reduce__(self):
            return load, (str(tmp_path / "loads"), list(self))

    def load(path, rows):
        with open(path, "a") as file:
            file.write("x")
        return rows

    class Data:
        def __init__(self):
            self.rows = Rows(range(3))

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.rows[index]

    label = "a"
    pipeline = ad.items(Data()) | ad.map(Lazy()) | ad.map(lambda item: (label, item))
    with ad.Loader(pipeline, workers=1) as loader:
        first = list(loader)
        label = "b"
        assert list(loader) == [("b", item) for _, item in first]
    assert (tmp_path / "loads").read_text() == "x"


def test_a_cache_lasts_until_what_precedes_it_changes():
    before, after = "a", "x"
    pipeline = ad.items(range(3)) | ad.map(lambda _: (before, uuid.uuid4().hex)) | ad.cache()
    with ad.Loader(pipeline | ad.map(lambda item: (*item, after)), workers=1) as loader:
        first = list(loader)
        after = "y"
        assert list(loader) == [("a", made, "y") for _, made, _ in first]
        before = "b"
        second = list(loader)
        assert [item[0] for item in second] == ["b"] * 3
        assert list(loader) == second


def test_a_scripts_globals_are_seen_and_what_workers_have_set_up_lasts():
    run(
        """
        import asyncio, dataclasses, uuid, xml
        from random import random

        UNIT, connection, model = "m", None, None

        @dataclasses.dataclass
        class Sample:
            value: object

        def connect(index):
            global connection
            asyncio.run(asyncio.sleep(0))
            connection = threading.Lock()

        def build(n):
            global model
            model = model or uuid.uuid4().hex
            return xml.dom and random and Sample(model)

        def label(sample):
            with connection:
                return sample.value, UNIT

        import xml.dom
        pipeline = ad.items([0]) | ad.map(build) | ad.map(label)
        with ad.Loader(pipeline, workers=1, worker_init=connect) as loader:
            [(built, unit)] = loader
            import copy, xml.dom.minidom
            copy.copy(Sample(random())), Sample.__annotations__
            constants = build.__code__.co_consts, label.__code__.co_names
            assert list(loader) == [(built, "m")]
            UNIT = "cm"
            assert list(loader) == [(built, "cm")]
        """
    )


@pytest.mark.parametrize(("world_size", "lanes"), [(1, 1), (1, 2), (3, 2)])
@pytest.mark.slow
def test_a_run_that_lasts_across_passes_takes_changes_over(world_size, lanes):
    class Large(Epochal):
        def __getitem__(self, index):
            return self.epoch, index, bytes(1 << 20)  # Large items come in short chunks.

    def passes(workers):
        dataset = Large()
        options = {"rank": world_size - 1, "world_size": world_size, "lanes": lanes, "steps_per_epoch": 150}
        with ad.Loader(ad.items(dataset) | ad.batch(2), workers=workers, **options) as loader:
            return [[item[:2] for batch in loader for item in batch] for dataset.epoch in range(3)]

    with pytest.warns(UserWarning) if world_size > 1 else nullcontext():
        got, expected = passes(2), passes(0)
    assert [[n for _, n in each] for each in got] == [[n for _, n in each] for each in expected]
    assert [each[-1][0] for each in got] == [0, 1, 2]


def test_a_change_that_cannot_be_sent_is_an_error_until_it_is_undone():
    dataset = Epochal()
    with ad.Loader(ad.items(dataset), workers=1) as loader:
        assert list(islice(loader, 1)) == [(0, 0)]
        dataset.epoch = threading.Lock()
        with pytest.raises(ad.WorkerError, match=r"^items.* cannot be sent to a worker"):
            list(loader)
        dataset.epoch = 2
        assert list(loader)[-1] == (2, 29)


def test_updates_leave_nothing_behind():
    def census(_):
        import gc

        gc.collect()
        return sum(type(each) is Epochal for each in gc.get_objects()), len(os.listdir("/dev/fd"))

    dataset = Epochal()
    dataset.padding = bytearray(1 << 20)
    with ad.Loader(ad.items(dataset) | ad.take(1) | ad.map(census), workers=1) as loader:
        counts = [count for dataset.epoch in range(8) for count in loader]
    assert counts[-1] <= counts[2]


def test_a_failure_of_a_task_itself_is_never_skipped():
    def break_tasks(index):
        from asyncdata.pipeline.segment import Segment

        if index:
            Segment.apply = lambda *_: 1 / 0

    pipeline = ad.items(range(50)) | ad.map(abs, on_error=ad.Skip(max_fraction=1.0))
    with (
        ad.Loader(pipeline, workers=2, worker_init=break_tasks) as loader,
        pytest.raises(ad.Error, match="could not run a task"),
    ):
        list(loader)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_pipeline_that_cannot_be_replayed_takes_changes_over_as_it_runs(workers):
    limit = {"most": 5}
    kept = ad.stream(iter(range(10**9))) | ad.filter(lambda n: n % 10 < limit["most"])
    with ad.Loader(kept | ad.shuffle(64) | ad.batch(100), workers=workers, steps_per_epoch=200) as loader:
        first = [n for batch in loader for n in batch]
        limit["most"] = 2
        later = [n for _ in range(2) for batch in loader for n in batch]
    assert len({*first, *later}) == 60_000
    assert [max(n % 10 for n in each[-1000:]) for each in (first, later)] == [4, 1]

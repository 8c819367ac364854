"""One lane's calls are spread over all workers, and nothing else changes."""

import io
import os
import threading
import time
import traceback

import numpy as np
import PIL.Image
import pytest
from compositions import random_case
from pacing import slowly
from resuming import walk

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings(
    "ignore:asyncdata. (.*has not called save|zip has ended|split by place|This rank has)"
)


def noting(folder, fn):
    """`fn`, which leaves a file for each process that calls it."""

    def call(*args):
        (folder / str(os.getpid())).touch()
        return fn(*args)

    return call


class Dataset:
    def __init__(self, lookup):
        self.lookup = lookup

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.lookup(index)


def roll(n, rng):
    return n + int(rng.integers(1000))


def plain(blocks):
    return [block["input_ids"].tolist() for block in blocks]


NUMBERS = ad.items(range(200), shuffle=True)
SPREAD = {
    "work": lambda note: NUMBERS | ad.shuffle(9) | ad.random_map(note(roll)) | ad.batch(3) | ad.collate(sum),
    "order": lambda note: NUMBERS | ad.filter(note(lambda n: n % 3)) | ad.shuffle(9) | ad.batch(3),
    "dataset": lambda note: ad.items(Dataset(note(abs)), shuffle=True) | ad.batch(3),
    "retries": lambda note: NUMBERS | ad.map(note(abs), retries=1) | ad.batch(3),
    "tokens": lambda note: NUMBERS | ad.map(str) | ad.tokenize(note(str.encode)) | ad.pack(5) | ad.batch(3),
}


@pytest.mark.parametrize("name", SPREAD)
@pytest.mark.quick_cases(2)
def test_one_lane_uses_every_worker_and_gives_the_same_batches_and_states(tmp_path, name):
    workers = 8 if name == "tokens" else 3
    pipeline = SPREAD[name](lambda fn: noting(tmp_path, fn))
    with ad.Loader(pipeline, lanes=1, workers=workers) as loader:
        batches, states = walk(loader)
        assert len(list(tmp_path.iterdir())) == workers
        assert not (tmp_path / str(os.getpid())).exists()
        loader.load_state_dict(states[7])
        rest = list(loader)
    with ad.Loader(pipeline) as loader:
        wanted, wanted_states = walk(loader)
    if name == "tokens":
        batches, rest, wanted = (list(map(plain, each)) for each in (batches, rest, wanted))
    assert (batches, rest, states) == (wanted, wanted[7:], wanted_states)


@pytest.mark.parametrize("seed", [*range(400, 406), *slowly(range(406, 460))])
@pytest.mark.quick_cases(1)
def test_random_pipelines_give_the_models_batches_with_helpers(seed):
    case = random_case(seed)
    pipeline = case.pipeline | ad.map(repr) | ad.batch(2) | ad.collate(tuple)
    with ad.Loader(pipeline, workers=2, seed=seed) as loader:
        batches, states = walk(loader)
        assert [text for batch in batches for text in batch] == list(map(repr, case.expected(seed)))
        for done, state in enumerate(states):
            loader.load_state_dict(state)
            assert list(loader) == batches[done:]


@pytest.fixture(scope="module")
def failing():
    """A loader whose stage fails on the epoch's item: before `batch` in even epochs, and else after it."""

    def before(pair):
        epoch, n = pair
        return epoch, n // (epoch % 2 or n != epoch)

    def after(pairs):
        return [n // (not epoch % 2 or n != epoch) for epoch, n in pairs]

    pairs = ad.stream(lambda ctx: [(ctx.epoch, n) for n in range(40)])
    with ad.Loader(
        pairs | ad.map(tuple) | ad.map(before) | ad.batch(3) | ad.collate(after), workers=2
    ) as loader:
        yield loader


@pytest.mark.parametrize("bad", range(14))
def test_a_failure_in_a_task_names_its_stage_and_follows_the_complete_batches(failing, bad):
    seen = []
    failing.set_epoch(bad)
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(failing)
    assert [n for batch in seen for n in batch] == list(range(bad - bad % 3))
    stage = f"collate(after), on item {bad // 3} " if bad % 2 else f"map(before), on item {bad} "
    assert stage in caught.value.__notes__[0]
    assert "n //" in traceback.extract_tb(caught.tb)[-1].line


def test_skips_in_helpers_are_counted_and_replayed():
    pipeline = NUMBERS | ad.map(lambda n: 60 // (n % 9), on_error=ad.Skip(1)) | ad.shuffle(4) | ad.batch(9)
    with ad.Loader(pipeline, workers=2) as loader:
        batches, states = walk(loader)
        assert loader.stats().stages[1].skips == 23
        loader.load_state_dict(states[5])
        assert list(loader) == batches[5:]
    assert batches == list(pipeline)


@pytest.mark.parametrize("where", ["input", "output"])
@pytest.mark.quick_cases(1)
def test_what_passes_between_stages_need_not_pickle(where, caplog):
    def locked(n):
        return threading.Lock(), n

    source = (
        ad.stream(lambda: map(locked, range(50)))
        if where == "input"
        else NUMBERS | ad.take(50) | ad.map(locked)
    )
    pipeline = source | ad.shuffle(3) | ad.map(lambda pair: pair[1])
    with ad.Loader(pipeline, workers=2) as loader:
        assert list(loader) == list(pipeline)
    assert "run in one worker only" in caplog.text


def test_what_pickling_would_change_stays_in_its_worker():
    page, missing = PIL.Image.new("L", (2, 2)), object()
    page.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[page] * 3)
    opened = ad.items([file.getvalue()] * 60) | ad.map(lambda data: PIL.Image.open(io.BytesIO(data)))
    pages = opened | ad.shuffle(3) | ad.map(lambda image: getattr(image, "n_frames", 1))
    marked = ad.items(range(60)) | ad.map(lambda n: missing if n % 2 else 0) | ad.shuffle(3)
    with ad.Loader(ad.concat(pages, marked | ad.filter(lambda n: n is not missing)), workers=2) as loader:
        assert list(loader) == [4] * 60 + [0] * 30


def test_concurrency_is_reached_and_kept_in_each_worker():
    flying = []

    def call(n):
        flying.append(n)
        time.sleep(0.02)
        most = len(flying)
        flying.remove(n)
        return os.getpid(), most

    with ad.Loader(
        ad.items(range(120)) | ad.map(call, concurrency=3) | ad.batch(2) | ad.collate(list), workers=2
    ) as loader:
        most = dict(sorted(pair for batch in loader for pair in batch))
    assert list(most.values()) == [3, 3]


def test_unordered_results_pass_a_slow_one_in_another_worker(tmp_path):
    def call(n):
        while n == 1 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return n

    with ad.Loader(ad.items(range(6)) | ad.map(call, concurrency=2, ordered=False), workers=2) as loader:
        results = iter(loader)
        assert sorted(next(results) for _ in range(5)) == [0, 2, 3, 4, 5]
        state = loader.state_dict()
        (tmp_path / "go").touch()
        loader.load_state_dict(state)
        assert list(loader) == [1]


@pytest.mark.slow
def test_a_batch_that_is_held_is_never_overwritten_and_others_are_reused():
    def shared_file(array):
        with open("/proc/self/maps") as maps:
            for line in maps:
                low, high = (int(edge, 16) for edge in line.split()[0].split("-"))
                if low <= array.ctypes.data < high:
                    return line.split()[4]

    rows = ad.items(range(600)) | ad.map(lambda n: np.full(40_000, n, np.int32))
    held, files = {}, set()
    with ad.Loader(rows | ad.batch(2) | ad.collate(), workers=2) as loader:
        for step, batch in enumerate(loader):
            assert batch[:, -1].tolist() == [2 * step, 2 * step + 1]
            files.add(shared_file(batch.numpy()))
            if step % 25 == 0:
                held[step] = batch[1, 5:]
    assert all((row == 2 * step + 1).all() for step, row in held.items())
    assert len(files) < 200

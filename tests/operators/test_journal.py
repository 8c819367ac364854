"""`journal=`: a resume replays answers, however random they are."""

import asyncio
import json
import math
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from collections import OrderedDict
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import asyncdata as ad

SAVED = Path(__file__).parent / "saved_journals" / "version-1"


class Oracle:
    """No two of its answers are the same."""

    def __init__(self):
        self.calls = []

    async def __call__(self, item, *rest):
        self.calls.append(item)
        return [item, int.from_bytes(os.urandom(7))]


def run(pipeline, state=None, steps=None, **options):
    """The outputs, and the state before each and after the last."""
    with ad.Loader(pipeline, **options) as loader:
        if state:
            loader.load_state_dict(state)
        outputs, states = [], [loader.state_dict()]
        for output in islice(loader, steps):
            outputs.append(output)
            states.append(loader.state_dict())
    return outputs, states


def entries(folder):
    with closing(sqlite3.connect(folder / "journal.sqlite")) as db:
        return db.execute("SELECT count(*) FROM entries").fetchone()[0]


def grouped(pipeline):
    return pipeline | ad.filter(lambda x: x[1] % 3) | ad.group(lambda x: x[1] % 2, 2)


SHAPES = {
    "shuffle": (lambda ask: ad.items(range(60)) | ask | ad.shuffle(16) | ad.batch(3), {}),
    "group": (lambda ask: grouped(ad.items(range(120)) | ask), {"lanes": 2}),
    "rounds": (lambda ask: ad.items([0] * 9) | ask | ad.batch(2), {"steps_per_epoch": 20, "lanes": 2}),
    "steps": (lambda ask: ad.items([0] * 9) | ask | ad.batch(2), {"global_batch": 4, "steps_per_epoch": 9}),
    "batches": (lambda ask: ad.items(range(40)) | ad.batch(2) | ask, {"global_batch": 4, "lanes": 2}),
    "mix": (lambda ask: ad.mix([ad.items([0] * n) | ask for n in (4, 15)], until="all_exhausted"), {}),
    "twice": (lambda ask: ad.items([{"a": 0}] * 20) | ask | ad.map(lambda x: x[0]) | ask, {"origins": True}),
    "take": (lambda ask: grouped(ad.items(range(150)) | ask) | ad.take(24), {"lanes": 3}),
    "concat": (lambda ask: ad.concat(*[ad.items([0] * 7) | ask] * 2) | ad.repeat(2), {"lanes": 2}),
    "stream": (
        lambda ask: grouped(ad.items(range(120)) | ask) | ad.batch(2),
        {"global_batch": 2, "lanes": 2},
    ),
}


@pytest.mark.filterwarnings("ignore:.*counts over the whole job")
@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_resume_is_exact_without_calls_also_after_pruning(tmp_path, shape):
    (build, options), oracle = SHAPES[shape], Oracle()
    pipeline = build(ad.map(oracle, journal=tmp_path, concurrency=4))
    outputs, states = run(pipeline, **options)
    ends_early = shape in ("rounds", "steps", "mix", "take")  # Those run ahead, for further each time or not.
    dropped = 0
    for step in (0, len(outputs) // 3, len(outputs) - 2):
        dropped += ad.prune_journal(pipeline, keep=[states[-1], states[step]])
        oracle.calls.clear()
        assert run(pipeline, states[step], **options)[0] == outputs[step:]
        assert ends_early or not oracle.calls
    assert dropped
    assert entries(tmp_path) == ad.prune_journal(pipeline, keep=[]) and not entries(tmp_path)


def test_pruning_leaves_just_what_is_needed(tmp_path):
    pipeline = ad.items(range(10)) | ad.map(str, journal=tmp_path)
    other = ad.items(range(5)) | ad.map(repr, journal=tmp_path)
    with ad.Loader(pipeline) as loader:
        states = [loader.state_dict() for _ in range(3) for _ in loader]
    list(other)
    assert [ad.prune_journal(pipeline, keep=states[n:]) for n in (3, 3, 15)] == [4, 0, 12]
    assert entries(tmp_path) == 14 + 5
    with pytest.raises(ad.StateError, match="another pipeline"):
        ad.prune_journal(other, keep=states)
    local = run(pipeline, steps=1, rank=0, world_size=2, uneven="allow")[1][-1]
    with pytest.raises(ad.StateError, match="merge_states"):
        ad.prune_journal(pipeline, keep=[local])
    with pytest.raises(ValueError, match="No stage has a journal"):
        ad.prune_journal(ad.items([1]), keep=[])


def put(folder, name, first):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.jsonl").write_text("".join(f"{first + n}\n" for n in range(6)))


@pytest.mark.parametrize("other", ["items", "files", "filter", "seed"])
def test_pruning_leaves_other_pipelines_and_seeds(tmp_path, other):
    put(tmp_path / "train", 0, 10), put(tmp_path / "val", 0, 20)
    numbers, ask = ad.items(range(12)), ad.map(Oracle(), journal=tmp_path / "journal")
    train, val = {
        "items": (numbers, ad.items(range(100, 112))),
        "files": (ad.read(tmp_path / "train"), ad.read(tmp_path / "val")),
        "filter": (numbers | ad.filter(lambda n: n % 2), numbers | ad.filter(lambda n: n % 3)),
        "seed": (numbers, numbers),
    }[other]
    train, val, seed = train | ask, val | ask, int(other == "seed")
    answers, states = run(val, seed=seed)
    outputs, own = run(train)
    assert ad.prune_journal(train, keep=[own[-1]]) >= len(outputs)
    if not seed:
        ad.prune_journal(train, keep=[])
    assert run(val, states[0], seed=seed)[0] == answers


@pytest.mark.filterwarnings("ignore:.*newer than the state")
def test_entries_outlast_moved_and_added_files_and_later_stages(tmp_path):
    def job(folder):
        return ad.read(tmp_path / folder) | ad.map(Oracle(), journal=tmp_path / "journal")

    put(tmp_path / "a", 0, 10)
    answers, states = run(job("a"))
    (tmp_path / "a").rename(tmp_path / "b")
    put(tmp_path / "b", 1, 20)
    assert run(job("b"), states[2])[0] == answers[2:]
    assert run(job("b") | ad.batch(6))[0][0] == answers
    assert ad.prune_journal(job("b"), keep=[]) == 12


def test_a_batch_before_a_journal_keeps_its_timeout(tmp_path):
    put(tmp_path / "data", 0, 10)
    batches = ad.read(tmp_path / "data", watch=0.05) | ad.batch(8, timeout=0.01)
    [first], _ = run(batches | ad.map(len, journal=tmp_path / "journal"), steps=1, timeout=60)
    assert 0 < first <= 6
    with pytest.warns(UserWarning, match="timeout of .* has no effect"):
        assert len(list(ad.items(range(8)) | ad.batch(4, timeout=0.01) | ad.shuffle(2))) == 2


def test_equal_inputs_each_get_their_own_call(tmp_path):
    oracle, answers = Oracle(), []
    for seed in (0, 1):
        pipeline = ad.items(["same"] * 4) | ad.map(oracle, journal=tmp_path) | ad.repeat(2)
        with ad.Loader(pipeline, lanes=2, seed=seed) as loader:
            answers += [*loader, *loader]
    assert len({number for _, number in answers}) == len(oracle.calls) == 32


def test_an_entry_serves_only_its_own_input_and_stage(tmp_path):
    @dataclass
    class Row:
        data: bytes

    middle = np.zeros(100_000)
    middle[54_321] = 1
    inputs = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {"a": 1}, {"a": 2}, Row(b"a"), Row(b"b"), Path("1")]
    inputs += [middle, middle * 0, middle.reshape(2, -1), ad.Blob("a", b"1"), ad.Blob("a", b"2")]
    calls = []
    stage = ad.map(lambda x: calls.append(x) or len(calls), journal=tmp_path)
    for _ in range(2):
        assert [n for x in inputs for n in ad.items([x]) | stage] == list(range(1, len(inputs) + 1))
    functions = [lambda n: n + 1, lambda n: n - 1, lambda n: n + 2, str, float]
    assert [n for fn in functions for n in ad.items([5]) | ad.map(fn, journal=tmp_path)] == [6, 4, 7, "5", 5]
    with pytest.raises(ad.Error, match=r"could not know this input again.*field="):
        list(ad.items([object()]) | stage)


def test_other_stages_and_options_replay(tmp_path):
    def number(*_):
        return int.from_bytes(os.urandom(7))

    async def several(n):
        for _ in range(1100):
            yield number()

    stages = [
        ad.random_map(lambda row, rng: (rng.random(), number()), journal=tmp_path),
        ad.filter(lambda row: number() % 2 and object(), journal=tmp_path),
        ad.flat_map(lambda row: (number() for _ in range(2)), journal=tmp_path),
        ad.take(1) | ad.flat_map(several, journal=tmp_path),
        ad.map(number, field="bin", into="n", journal=tmp_path, retries=1, timeout=60),
        ad.decode(bin=number, journal=tmp_path),
    ]
    for stage in stages:
        pipeline = ad.items([{"bin": b""}] * 30) | stage
        assert list(pipeline) == list(pipeline) != []


def results():
    numbers = [None, True, -0.0, math.inf, 1 << 63, -(1 << 200), 7, "é\ud800", b"\0", bytearray(b"a")]
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 2)), np.array(["ab"]), np.array(1.5)]
    scalars = [np.float32(0.1), np.float64(2), np.bool_(True), np.str_("a"), np.datetime64("2020-01-02")]
    return [numbers, {1: (), "1": [()], (2, b"k"): {"list": ["list"]}}, arrays, scalars, np.str_("")]


def test_results_come_back_as_they_were(tmp_path):
    import torch

    tensors = [torch.tensor(2), torch.ones(2, 3, dtype=torch.bfloat16).T, torch.zeros(0, 2, dtype=torch.bool)]
    given = [*results(), tensors, np.arange(100_000)]
    wanted, pipeline = repr(given), ad.items(range(len(given))) | ad.map(given.__getitem__, journal=tmp_path)
    assert repr(list(pipeline)) == wanted
    given.clear()
    assert repr(replayed := list(pipeline)) == wanted and replayed[-1].flags.writeable


@pytest.mark.parametrize(
    "result",
    [{1}, OrderedDict(), IntEnum("Level", "LOW").LOW, np.array([None]), np.ma.array([1]), {"a": [object()]}],
)
def test_a_result_that_would_change_is_refused(tmp_path, result):
    with pytest.raises(ad.Error, match="cannot keep this result: it holds a value of type"):
        list(ad.items([1]) | ad.map(lambda n: result, journal=tmp_path, on_error=ad.Skip(1.0)))


def test_version_1_still_replays(tmp_path):
    shutil.copytree(SAVED, tmp_path / "journal")
    replayed = frozen_pipeline(tmp_path / "journal", [])
    assert repr(run(replayed, seed=3, lanes=2)[0]) == repr(results())


def frozen_pipeline(folder, answers):
    inputs = [0, "a", {"b": [1.5], "a": None}, np.arange(2, dtype="<i8"), ad.Blob("u", b"d"), (5,)]

    def answer(item):
        return answers[[repr(each) for each in inputs].index(repr(item))]

    return ad.items(inputs) | ad.map(answer, journal=folder, on_error=ad.Skip(errors=IndexError))


@pytest.mark.parametrize("options", [{}, {"global_batch": 4}])
def test_skips_are_replayed_but_failures_that_ended_a_run_are_not(tmp_path, options):
    broken, calls = set(range(20)), []

    async def call(n):
        calls.append(n)
        if n in broken:
            raise ConnectionError("password")
        return n

    pipeline = ad.items(range(20)) | ad.map(call, journal=tmp_path, on_error=ad.Skip(errors=OSError))
    pipeline |= ad.batch(4)
    with pytest.raises(ConnectionError):
        run(pipeline, **options)
    broken &= {3, 19}
    outputs, _ = run(pipeline, **options)
    assert sum(map(len, outputs)) == 18
    broken.clear(), calls.clear()
    assert run(pipeline, **options)[0] == outputs and not calls
    assert b"password" not in (tmp_path / "journal.sqlite").read_bytes()
    assert list(ad.items(range(20)) | ad.map(call, journal=tmp_path)) == list(range(20)) and calls == [3, 19]


def test_earlier_stages_keep_their_order_and_its_own_results_may_overtake(tmp_path):
    async def dawdle(n):
        await asyncio.sleep(os.urandom(1)[0] / 10_000)
        return n

    oracle, unordered = Oracle(), {"concurrency": 16, "ordered": False}
    for options in ({}, unordered):
        ask = ad.map(oracle, journal=tmp_path, **options)
        pipeline = ad.items(range(32)) | ad.map(dawdle, **unordered) | ask
        assert sorted(pipeline) == sorted(pipeline) and len(oracle.calls) == 32


@pytest.mark.filterwarnings("ignore:.*the data is read 2 times")
def test_another_world_size_gets_the_same_answers(tmp_path):
    oracle = Oracle()
    pipeline = ad.items(range(48)) | ad.map(oracle, journal=tmp_path) | ad.shuffle(4) | ad.batch(2)
    before = [run(pipeline, rank=rank, world_size=2, uneven="allow") for rank in range(2)]
    state = ad.merge_states([states[3] for _, states in before])
    after = [run(pipeline, state, rank=rank, world_size=3, uneven="allow")[0] for rank in range(3)]
    assert sorted(x for part in after for x in part) == sorted(x for part, _ in before for x in part[3:])
    assert len(oracle.calls) == 48


def test_those_who_make_the_same_call_at_once_go_on_with_one_answer(tmp_path):
    both, answers = threading.Barrier(2, timeout=30), []
    pipeline = ad.items(range(5)) | ad.map(lambda n: both.wait(), journal=tmp_path / "new")
    threads = [threading.Thread(target=lambda: answers.append(list(pipeline))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lanes": 2}, {"global_batch": 8}])
def test_any_number_of_workers_gets_the_same_answers(tmp_path, options):
    ask = ad.map(lambda n: (1 / (n - 7), os.urandom(4)), journal=tmp_path, on_error=ad.Skip())
    pipeline = ad.items(range(80)) | ask | ad.batch(4)
    outputs, states = run(pipeline, workers=3, **options)
    assert run(pipeline, **options)[0] == outputs
    assert run(pipeline, states[4], workers=2, **options)[0] == outputs[4:]


KILLED = """
import asyncio, json, os, signal, sys
import asyncdata as ad

killing = sys.argv[1] == "kill"

async def ask(n):
    print(json.dumps(["call", n]), flush=True)
    if killing and n == 401:
        await asyncio.Event().wait()
    if killing and n == 404:  # Its slot was free only after 402 and 403 were committed.
        await saved.wait()
        os.kill(os.getpid(), signal.SIGKILL)
    return os.urandom(4).hex()

async def main():
    pipeline = ad.items(range(600)) | ad.map(ask, journal="journal", concurrency=2) | ad.shuffle(256)
    async with ad.Loader(pipeline, prefetch=1000) as loader:
        if not killing:
            loader.load_state_dict(json.loads(sys.argv[1]))
        async for answer in loader:
            print(json.dumps(["answer", answer]), flush=True)
            if loader.step == 10:
                print(json.dumps(["state", loader.state_dict()]), flush=True)
            if loader.step == 30:
                saved.set()

saved = asyncio.Event()
asyncio.run(main())
"""


def test_a_kill_repeats_only_the_calls_in_flight(tmp_path):
    def job(argument, status):
        done = subprocess.run([sys.executable, "-c", KILLED, argument], cwd=tmp_path, capture_output=True)
        assert done.returncode == status, done.stderr
        lines = list(map(json.loads, done.stdout.splitlines()))
        return ([value for kind, value in lines if kind == name] for name in ("call", "answer", "state"))

    calls, answers, [state] = job("kill", -signal.SIGKILL)
    more_calls, more_answers, _ = job(json.dumps(state), 0)
    assert set(calls) & set(more_calls) == {401, 404}
    assert more_answers[: len(answers) - 10] == answers[10:] and len(more_answers) == 590


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("UPDATE entries SET value = x'02'", "is damaged: an entry's checksum"),
        ("PRAGMA user_version = 2", "format version 2.*Upgrade"),
        ("PRAGMA application_id = 0", "another program's database"),
        (None, "is damaged.*Delete its folder"),
    ],
)
def test_a_database_that_cannot_be_trusted_is_refused(tmp_path, harm, message):
    pipeline = ad.items([1]) | ad.map(int, journal=tmp_path, on_error=ad.Skip(1.0))
    list(pipeline)
    if harm:
        with closing(sqlite3.connect(tmp_path / "journal.sqlite", isolation_level=None)) as db:
            db.execute(harm)
    else:
        (tmp_path / "journal.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(ad.Error, match=message):
        list(pipeline)


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(ValueError, match="a folder on this machine"):
        ad.map(int, journal="s3://bucket/journal")
    with pytest.raises(TypeError, match="path of a folder"):
        ad.map(int, journal=True)
    with pytest.raises(ValueError, match="cache cannot follow"):
        ad.items([1]) | ad.map(int, journal=tmp_path) | ad.cache()
    (tmp_path / "file").touch()
    with pytest.raises(ad.Error, match=r"journal .*file.* cannot be used"):
        list(ad.items([1]) | ad.map(int, journal=tmp_path / "file"))

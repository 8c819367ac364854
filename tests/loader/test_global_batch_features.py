"""`global_batch` together with the loader's other features."""

import gc
import json
import pickle
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
import torch
from samples import tar_of
from saved_cases import FILES, SAVED, cases, plain

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")

SOURCES = {
    "counted": ad.items(range(40), shuffle=True),
    "stream": ad.items(range(40)) | ad.shuffle(5),
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def flat(batches):
    return list(chain.from_iterable(batches))


@each_source
def test_stats_progress_and_device(source, capsys):
    pipeline = source | ad.map(float) | ad.batch(3) | ad.collate()
    with ad.Loader(pipeline, global_batch=8, lanes=2, device="cpu") as loader:
        batches = list(ad.progress(loader))
        assert "map(float)" in str(loader.stats())
    assert sorted(torch.cat(batches).tolist()) == list(range(40))
    assert capsys.readouterr().err


@each_source
@pytest.mark.parametrize("taken", [0, 3, 4])
def test_a_pickled_loader_has_the_same_place(source, taken):
    with ad.Loader(source | ad.batch(3), global_batch=8, lanes=2) as loader:
        list(islice(batches := iter(loader), taken))
        with pickle.loads(pickle.dumps(loader)) as twin:
            assert twin.state_dict() == loader.state_dict()
            assert (twin.global_step, twin.step_done) == (loader.global_step, loader.step_done)
            twin.load_state_dict(twin.state_dict())
            assert list(twin) == list(batches)


@each_source
@pytest.mark.parametrize("steps_per_epoch", [None, 5])
@pytest.mark.parametrize("taken", [3, 4])
def test_strict_false_goes_on_after_a_stage_is_added(source, steps_per_epoch, taken):
    options = {"global_batch": 8, "lanes": 2, "steps_per_epoch": steps_per_epoch}
    with ad.Loader(source | ad.batch(3), **options) as loader:
        list(islice(batches := iter(loader), taken))
        state, rest = loader.state_dict(), list(batches)
    with ad.Loader(source | ad.map(int) | ad.batch(3) | ad.map(list), **options) as loader:
        loader.load_state_dict(state, strict=False)
        assert (loader.global_step, list(loader)) == (1, rest)


def test_strict_false_begins_a_new_source_of_a_mixture():
    def loader(**sources):
        return ad.Loader(ad.mix(sources, until="each_once") | ad.batch(4), global_batch=8)

    a, b, c = (ad.items(range(start, start + 20), shuffle=True) for start in (0, 20, 40))
    with loader(a=a, b=b) as first, loader(a=a, b=b, c=c) as second:
        head = flat(islice(first, 4))
        second.load_state_dict(first.state_dict(), strict=False)
        assert sorted(head + flat(second)) == list(range(60))


@pytest.mark.parametrize("store", ["s3-auto"], indirect=True)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_fetch_has_the_options_of_files(store, workers):
    for n in range(12):
        store.put(f"loose/{n:02}", b"%d" % n)
    pipeline = ad.files(store.url("loose/"), **store.options) | ad.fetch() | ad.map(lambda b: int(b.data))
    with ad.Loader(pipeline | ad.batch(2), global_batch=4, workers=workers) as loader:
        assert flat(loader) == list(range(12))


def sampled(kind):
    data = torch.utils.data
    dataset = data.TensorDataset(torch.arange(23))
    return {
        "dataset": lambda: ad.items(dataset, shuffle=True),
        "array": lambda: ad.items(np.arange(46).reshape(23, 2), shuffle=True),
        "columns": lambda: ad.items({"a": np.arange(23), "b": np.arange(23) * 2}, shuffle=True),
        "sampler": lambda: ad.items(dataset, sampler=data.RandomSampler(dataset)),
        "weights": lambda: ad.items(range(23), weights=range(1, 24)),
        "batch sampler": lambda: ad.items(
            np.arange(23), sampler=data.BatchSampler(data.RandomSampler(dataset), 2, False)
        ),
    }[kind]() | ad.map(repr)


@pytest.mark.parametrize("kind", ["dataset", "array", "columns", "sampler", "weights", "batch sampler"])
def test_items_gives_its_usual_order(kind):
    pipeline = sampled(kind) | ad.batch(2)
    with ad.Loader(pipeline) as usual, ad.Loader(pipeline, global_batch=5) as loader:
        assert flat(loader) == flat(usual)
        head = flat(islice(loader, 3))
        loader.load_state_dict(loader.state_dict())
        assert head + flat(loader) == flat(usual)


def _finite_cases():
    endless = ("merged", "mix-forever", "stream-stateful", "steps_per_epoch", "fillers")
    return [path for path in sorted(SAVED.glob("version-1/*.json")) if path.stem not in endless]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("path", _finite_cases(), ids=lambda path: path.stem)
def test_a_version_1_state_gives_each_remaining_sample_once(path):
    pipeline, options = cases(FILES)[path.stem]
    found = []
    for size in None, 5:
        with ad.Loader(pipeline, global_batch=size, **{"lanes": 2, **options}) as loader:
            loader.load_state_dict(json.loads(path.read_text())["state"])
            rest = plain(list(loader))
        if path.stem == "collate":  # Its batches are sums.
            rest = [sum(rest)]
        found.append(Counter(json.dumps(each[0] if path.stem == "random_map" else each) for each in rest))
    assert found[0] == found[1]


def saved_pipelines():
    """Never change them. `saved_states/steps-2` has their states from rank 0 of 1, after `taken` batches."""
    numbers = ad.items(range(1000), shuffle=True)
    counted = ad.mix([numbers, ad.items(range(2000, 2007), shuffle=True)], [2, 1], until="forever")
    stream = numbers | ad.filter(lambda n: n % 4) | ad.shuffle(9)
    work = ad.random_map(lambda n, rng: [n, rng.bit_generator.random_raw()]) | ad.batch(3)
    return {"counted": (counted | work, None), "stream": (stream | work, 3)}


@pytest.mark.parametrize("name", ["counted", "stream"])
@pytest.mark.parametrize("moment", ["between", "within", "sought"])
def test_a_saved_state_goes_on_with_the_same_batches(name, moment):
    saved = json.loads((SAVED / "steps-2/states.json").read_text())[name][moment]
    pipeline, lanes = saved_pipelines()[name]
    with ad.Loader(pipeline, global_batch=8, lanes=lanes) as loader:
        loader.load_state_dict(saved["state"])
        assert list(islice(loader, 10)) == saved["then"]


@pytest.mark.parametrize("count", [6, 300])
@pytest.mark.parametrize("records", [False, True])
def test_a_misnamed_decoder_is_refused(tmp_path, count, records):
    (tmp_path / "a.tar").write_bytes(tar_of({f"{n}.bin": b"1" for n in range(count)}))
    source = ad.items(ad.Records(tmp_path / "a.tar")) if records else ad.read(tmp_path / "a.tar")

    def run(**decoders):
        pipeline = source | ad.map(dict) | ad.decode(**decoders) | ad.batch(4)
        with ad.Loader(pipeline, global_batch=8, lanes=1) as loader:
            return flat(loader)

    assert [sample["bin"] for sample in run(bin=int)] == [1] * count
    with pytest.raises(ad.Error, match=r"decode was given \['bim'\].*'bin'"):
        run(bim=int)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_long_pass_keeps_nothing(stream):
    source = ad.items(range(50), shuffle=True) | ad.repeat()
    source = source | ad.filter(lambda n: n % 3) | ad.shuffle(5) if stream else source
    pipeline = source | ad.map(lambda n: [n]) | ad.batch(8)
    with ad.Loader(pipeline, global_batch=8, lanes=2, origins=True) as loader:
        batches, sizes = iter(loader), []
        for _ in range(2):
            for _ in islice(batches, 1024):
                pass
            gc.collect()
            # The trace's events have a limit, which is not reached here.
            sizes.append(sum(type(each).__name__ not in ("TraceEvent", "tuple") for each in gc.get_objects()))
    assert sizes[1] - sizes[0] < 900

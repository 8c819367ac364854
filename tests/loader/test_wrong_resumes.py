"""A resume that would lose or repeat samples is refused."""

import json
import random
import shutil
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
from resuming import on_ranks, walk
from samples import jsonl_of
from test_states import sealed

import asyncdata as ad

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")

NUMBERS = ad.items(range(2000))


def resume(pipeline, state, strict=True, **options):
    with ad.Loader(pipeline, **options) as loader:
        loader.load_state_dict(state, strict=strict)
        return list(loader)


def state_after(pipeline, steps):
    with ad.Loader(pipeline) as loader:
        assert len(list(islice(loader, steps))) == steps
        return loader.state_dict()


def by_chance(seed):
    dice = random.Random(seed)
    return ad.filter(lambda _: dice.random() < 0.5)


@ad.stage
async def passing(items, every):
    async for n in items:
        yield n
        if every and n % every == 0:
            items.save()


REPLAYING = {
    "shuffle": ad.shuffle(256),
    "two shuffles": ad.shuffle(50) | ad.batch(2) | ad.shuffle(5),
    "bucket": ad.bucket(9, length=lambda n: 1 + n % 3, buffer=100),
    "group": ad.group(lambda n: n % 17, 4),
    "pack": ad.batch(40) | ad.pack(7),
    "unbatch": ad.batch(40) | ad.unbatch(),
    "stage": passing(every=0),
}


@pytest.mark.parametrize("name", REPLAYING)
def test_a_replay_that_keeps_other_records_raises_before_any_batch(name):
    state = state_after(NUMBERS | by_chance(0) | REPLAYING[name], 33)
    with ad.Loader(NUMBERS | by_chance(1) | REPLAYING[name]) as loader:
        loader.load_state_dict(state)
        with pytest.raises(ad.StateError, match=r"filter\(<lambda>\).*strict=False"):
            next(iter(loader))


def test_strict_false_goes_on_after_such_a_replay():
    state = state_after(NUMBERS | by_chance(0) | ad.shuffle(256), 300)
    assert 600 < len(resume(NUMBERS | by_chance(1) | ad.shuffle(256), state, strict=False)) < 800


def test_as_many_records_but_other_ones_are_noticed():
    def pipeline(dropped):
        return NUMBERS | ad.filter(lambda n: n != dropped) | ad.shuffle(256)

    with pytest.raises(ad.StateError, match="other records"):
        resume(pipeline(8), state_after(pipeline(7), 5))


def test_a_flat_map_that_gives_other_counts_is_named():
    def pipeline(seed):
        dice = random.Random(seed)
        return NUMBERS | ad.flat_map(lambda n: [n] * dice.randrange(9)) | ad.shuffle(256)

    with pytest.raises(ad.StateError, match="flat_map"):
        resume(pipeline(1), state_after(pipeline(0), 5))


def test_what_functions_make_of_the_records_may_differ():
    kept = NUMBERS | ad.map(lambda n: (n, random.random())) | ad.filter(lambda pair: pair[0] % 3)
    state = state_after(kept | ad.shuffle(256), 300)
    assert len(resume(kept | ad.shuffle(256), state)) == 1333 - 300


SHUFFLED, OTHER = ad.items(range(100), shuffle=True), ad.items(range(500, 507))
REWINDING = {
    "skip added": (SHUFFLED, SHUFFLED | ad.skip(5, shuffled=True)),
    "take removed": (SHUFFLED | ad.take(90), SHUFFLED),
    "repeat added": (SHUFFLED, SHUFFLED | ad.repeat(2)),
    "mixed in": (SHUFFLED, ad.mix([SHUFFLED, OTHER])),
    "renamed": (ad.mix({"a": SHUFFLED}), ad.mix({"b": SHUFFLED})),
    "unshuffled": (SHUFFLED, ad.items(range(100))),
    "moved up": (ad.concat(OTHER, SHUFFLED), ad.concat(SHUFFLED)),
    "passed already": (ad.concat(OTHER, OTHER, SHUFFLED), ad.concat(ad.items([1]), OTHER, SHUFFLED)),
    "never saved": (SHUFFLED | passing(every=0), SHUFFLED),
    "never saved, and changed": (SHUFFLED | passing(every=0), SHUFFLED | ad.map(abs) | passing(every=0)),
}


@pytest.mark.parametrize("name", REWINDING)
def test_strict_false_never_rewinds_an_unchanged_source(name):
    before, after = REWINDING[name]
    with pytest.raises(ad.StateError, match="repeat its samples"):
        resume(after, state_after(before, 50), strict=False)
    with ad.Loader(before) as loader:
        list(loader)
        assert sorted(resume(after, loader.state_dict(), strict=False))[:1]


def test_strict_false_lets_one_stream_take_the_place_of_another():
    before, after = ad.mix({"a": ad.stream(range(9))}), ad.mix({"b": ad.stream(range(20, 23))})
    assert resume(after, state_after(before, 5), strict=False) == [20, 21, 22]


@pytest.mark.parametrize("rows", [100, 100_000])
def test_a_state_knows_files_of_the_same_names_and_sizes_by_their_content(tmp_path, rows):
    for folder, first in ("v1", 0), ("copy", 0), ("v2", 1):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "a.npy", np.arange(first, first + rows))
    v1, copy, v2 = (ad.read(tmp_path / folder) | ad.batch(50) for folder in ("v1", "copy", "v2"))
    state = state_after(v1, 1)
    assert resume(copy, state)[0][0] == 50
    with pytest.raises(ad.StateError, match="other contents"):
        resume(v2, state)
    assert resume(v2, state, strict=False)[0][0] == 1


@pytest.mark.parametrize("added", [False, True])
def test_one_local_file_of_many_that_is_written_again_is_noticed(tmp_path, added):
    for n in range(30):
        (tmp_path / f"{n:02}.jsonl").write_bytes(jsonl_of([1, 2]))
    state = state_after(ad.read(tmp_path), 3)
    (tmp_path / "07.jsonl").write_bytes(jsonl_of([3, 4]))
    if added:
        shutil.copy(tmp_path / "00.jsonl", tmp_path / "30.jsonl")
    with pytest.raises(ad.StateError, match="other contents"):
        resume(ad.read(tmp_path), state)


@pytest.mark.quick_cases(3)
def test_content_is_compared_between_stores(store, tmp_path_factory):
    store.put("a.jsonl", jsonl_of([1, 2, 3]))
    (folder := tmp_path_factory.mktemp("other")).joinpath("a.jsonl").write_bytes(jsonl_of([1, 2, 4]))
    state = state_after(ad.read(store.url("a.jsonl"), **store.options), 1)
    with pytest.raises(ad.StateError, match="other contents"):
        resume(ad.read(folder), state)


def test_items_in_another_order_are_other_data():
    names = [f"name {n}" for n in range(1000)]
    state = state_after(ad.items(names), 10)
    assert resume(ad.items(list(names)), state) == names[10:]
    with pytest.raises(ad.StateError, match="other data"):
        resume(ad.items(sorted(names)), state)
    assert resume(ad.items(sorted(names)), state, strict=False) == sorted(names)


def test_the_states_of_ranks_with_other_data_do_not_merge():
    loaders = [ad.Loader(ad.items(data), rank=n, world_size=2) for n, data in enumerate([[1, 2], [2, 1]])]
    with pytest.raises(ad.StateError, match="other data"):
        ad.merge_states([walk(loader, 1)[1][-1] for loader in loaders])


@pytest.mark.parametrize("steps", [0, 3, None])
def test_another_ranks_local_state_is_refused(steps):
    with ad.Loader(NUMBERS, rank=0, world_size=2) as loader:
        list(islice(loader, steps))
        with pytest.raises(ad.StateError, match="local state of rank 0"):
            resume(NUMBERS, loader.state_dict(), rank=1, world_size=2)


def failing_once_at(number):
    failed = []

    def load(n):
        if n == number and not failed:
            failed.append(n)
            raise ConnectionError
        return n

    return ad.map(load, on_error=ad.Skip())


def test_lanes_that_skip_differently_raise():
    with pytest.raises(ad.Error, match="item 2 of its input has failed in some of them only"):
        list(ad.Loader(NUMBERS | failing_once_at(2) | ad.take(100), lanes=2))


@pytest.mark.parametrize("workers", [0, 2])
def test_lanes_that_skip_alike_go_on(workers):
    pipeline = NUMBERS | ad.map(lambda n: n // (n != 2), on_error=ad.Skip()) | ad.take(6)
    assert list(ad.Loader(pipeline, lanes=2, workers=workers)) == [0, 1, 3, 4, 5, 6]


def test_skips_are_compared_across_workers():
    def load(n):
        return n // (n != 2 or random.lucky)

    def init(worker):
        random.lucky = worker == 0

    pipeline = NUMBERS | ad.map(load, on_error=ad.Skip()) | ad.take(100)
    with pytest.raises(ad.Error, match="some of them only"):
        list(ad.Loader(pipeline, lanes=2, workers=2, worker_init=init))


@pytest.mark.parametrize(("stage", "lanes"), [(ad.take(100), 2), (ad.batch(2), 1)], ids=["take", "one lane"])
def test_without_a_group_ranks_may_not_skip_the_same_items(stage, lanes):
    with pytest.raises(ad.Error, match="cannot skip here"):
        on_ranks(NUMBERS | failing_once_at(2) | stage, 2, lanes=lanes)


def test_without_a_group_ranks_may_skip_damaged_files():
    pipeline = ad.items([{"json": b"1"}, {"json": b"{"}, {"json": b"3"}]) | ad.decode(on_error=ad.Skip())
    assert on_ranks(pipeline, 2, lanes=1)[0] == [[{"json": 1}], [{"json": 3}]]


@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("good_epochs", [0, 1])
def test_a_pass_of_which_everything_is_skipped_raises(lanes, good_epochs):
    pipeline = ad.items(range(100)) | ad.map(lambda n: n // (loader.epoch < good_epochs), on_error=ad.Skip())
    loader = ad.Loader(pipeline, lanes=lanes)
    assert all(len(list(loader)) == 100 for _ in range(good_epochs))
    with pytest.raises(ZeroDivisionError, match="every one of the last"):
        list(loader)


def test_a_pass_over_nothing_but_damaged_records_raises(tmp_path):
    (tmp_path / "a.jsonl").write_text("{\n" * 100)
    with pytest.raises(ad.FormatError, match="every one of the last 100"):
        list(ad.read(tmp_path, on_error=ad.Skip()))


def test_a_run_of_failures_at_the_end_of_a_pass_is_skipped_after_a_resume_too():
    pipeline = ad.items(range(100)) | ad.map(lambda n: n // (n < 80), on_error=ad.Skip())
    assert resume(pipeline, state_after(pipeline, 80)) == []


def test_failures_of_several_passes_do_not_add_up_to_a_hopeless_one():
    loader = ad.Loader(ad.items(["x", "1"]) | ad.map(int, on_error=ad.Skip()), rank=0, world_size=2)
    assert [list(loader) for _ in range(12)] == [[]] * 12


@dataclass(slots=True)
class Clip:
    path: str


@pytest.mark.parametrize("row", [str, Clip, lambda path: {"path": path}], ids=["path", "dataclass", "dict"])
def test_paths_are_known_by_what_follows_their_common_folder(row):
    def clips(root, order):
        return ad.items([row(f"{root}/speaker{n}/audio.wav") for n in order])

    state = state_after(clips("/data", range(100)), 50)
    assert len(resume(clips("s3://bucket/moved", range(100)), state)) == 50
    with pytest.raises(ad.StateError, match="other data"):
        resume(clips("/data", reversed(range(100))), state)


@pytest.mark.parametrize("within_pass", [False, True])
def test_rows_that_were_edited_between_passes_fit_a_later_state(within_pass):
    rows = list(range(100))
    with ad.Loader(ad.items(rows), steps_per_epoch=5) as loader:
        list(loader)
        rows.reverse()
        state = walk(loader, 2)[1][-1] if within_pass else loader.state_dict()
    assert resume(ad.items(rows), state, steps_per_epoch=5)[-1] == 90


def test_lanes_that_find_a_dealt_stream_different_raise():
    dice = random.Random(0)
    with pytest.raises(ad.Error, match="gives them different items"):
        list(ad.Loader(ad.stream(lambda: dice.sample(range(1000), 1000), split="deal"), lanes=2))


def test_a_stream_that_an_import_has_seeded_is_the_same_in_all_workers(tmp_path, monkeypatch):
    code = "import random\nrandom.seed(0)\ndef numbers():\n    return random.sample(range(1000), 1000)\n"
    (tmp_path / "seeded_on_import.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    pipeline = ad.stream(__import__("seeded_on_import").numbers, split="deal")
    assert sorted(ad.Loader(pipeline, workers=2, lanes=2)) == list(range(1000))


def test_a_state_without_contents_is_refused_for_a_column_that_was_read_by_label():
    import pandas

    column = pandas.Series([3, 1, 2, 0]).sort_values()
    fields = json.loads(state_after(ad.items(column), 2)["asyncdata"])
    del fields["contents"], fields["checksum"]
    state = {"asyncdata": sealed(fields)}
    with pytest.raises(ad.StateError, match="sort_index"):
        resume(ad.items(column), state)
    assert resume(ad.items(column.sort_index()), state) == [2, 0]

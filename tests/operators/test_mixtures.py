"""`mix`, `concat` and `zip`, and changing a mixture in the middle of a run."""

import gc
from collections import Counter
from itertools import islice

import pytest
from resuming import on_ranks, walk
from samples import jsonl_of

import asyncdata as ad
from asyncdata.stages.repeat import _Round


def source(name, size):
    return ad.items([f"{name}{n}" for n in range(size)])


def shares(items):
    counts = Counter(item[0] for item in items)
    return {name: count / counts.total() for name, count in counts.items()}


@pytest.mark.parametrize(
    ("until", "wanted"),
    [
        (None, "a0 b0 a1 b1 b2 b3"),
        ("first_exhausted", "a0 b0 a1 b1"),
        ("all_exhausted", "a0 b0 a1 b1 a0 b2 a1 b3 a0"),
        ("forever", "a0 b0 a1 b1 a0 b2 a1 b3 a0 b0 a1 b1"),
    ],
)
def test_until_says_when_it_ends(until, wanted):
    assert ad.mix([source("a", 2), source("b", 4)], until=until).peek(12) == wanted.split()


@pytest.mark.parametrize("lanes", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_shares_hold_over_100_000_draws_even_for_ten_rows(lanes):
    sources = {"a": source("a", 5000), "b": source("b", 700), "tiny": source("t", 10)}
    pipeline = ad.mix(sources, {"tiny": 1, "a": 14, "b": 5}, until="forever")
    items = list(islice(ad.Loader(pipeline, lanes=lanes), 100_000))
    assert shares(items) == pytest.approx({"a": 0.7, "b": 0.25, "t": 0.05}, abs=0.01)
    tiny = Counter(item for item in items if item[0] == "t")
    assert len(tiny) == 10
    assert max(tiny.values()) - min(tiny.values()) <= 8


@pytest.mark.parametrize("row", [list, lambda ids: {"input_ids": ids}])
def test_size_makes_the_weights_count_tokens(row):
    short, long = ad.items([row([0] * 3)] * 50), ad.items([row([1] * 100)] * 50)
    blocks = (ad.mix([short, long], [3, 1], until="forever", size=len) | ad.pack(1000)).peek(30)
    assert sum(int(block["input_ids"].sum()) for block in blocks) / 30_000 == pytest.approx(0.25, abs=0.01)


def test_the_order_is_new_in_each_epoch():
    loader = ad.Loader(ad.mix([source("a", 20), source("b", 20)], [1, 1], until="each_once"))
    first, second = list(loader), list(loader)
    assert first != second
    assert sorted(first) == sorted(second)
    assert len(loader) == 40


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [1, -1], "until": "forever"}, "mix's weights .* not negative"),
        ({"weights": [0, 0], "until": "forever"}, "mix's weights must not all be zero"),
        ({"weights": [1, float("nan")], "until": "forever"}, "finite"),
        ({"weights": [1], "until": "forever"}, "2 pipelines, but 1 weights"),
        ({"weights": {"x": 1}, "until": "forever"}, "weights are for"),
        ({"weights": [1, 2]}, "needs until"),
        ({"until": "done"}, "mix's until"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ad.mix([source("a", 1), source("b", 1)], **arguments)


@pytest.mark.parametrize("lanes", [1, 3])
def test_an_empty_source_that_should_restart_is_named(lanes):
    with pytest.raises(ad.Error, match="'books' is empty"):
        list(ad.Loader(ad.mix({"web": source("a", 9), "books": ad.items([])}, until="forever"), lanes=lanes))


def test_zip_pairs_over_the_whole_job():
    odd = ad.items(range(12)) | ad.filter(lambda n: n % 2)
    with pytest.warns(UserWarning, match="repeats the work"):
        ranks, _ = on_ranks(ad.zip(odd, ad.items(range(2)) | ad.repeat()), 2)
    assert ranks == [[(1, 0), (5, 0), (9, 0)], [(3, 1), (7, 1), (11, 1)]]


def test_concat_refuses_an_endless_part_before_another():
    with pytest.raises(ValueError, match="endless"):
        ad.concat(source("a", 1) | ad.repeat(), source("b", 1))


@pytest.fixture
def texts(tmp_path):
    def read(name):
        if not (path := tmp_path / f"{name}.jsonl").exists():
            path.write_bytes(jsonl_of(f"{name}{n}" for n in range(300)))
        return ad.read(path)

    return read


def of(name, items):
    return [int(item[1:]) for item in items if item[0] == name]


@pytest.mark.parametrize("lanes", [1, 2])
def test_named_sources_go_on_after_a_change_of_mixture(texts, lanes, caplog):
    before = ad.mix(
        {"a": texts("a"), "b": texts("b") | ad.shuffle(5), "c": texts("c")}, [1, 1, 1], until="forever"
    )
    seen, states = walk(ad.Loader(before, lanes=lanes), 90)
    after = ad.mix(
        {"d": texts("d"), "b": texts("b") | ad.shuffle(5), "a": texts("a")}, [1, 1, 2], until="each_once"
    )
    loader = ad.Loader(after)
    with pytest.raises(ad.StateError, match="strict=False"):
        loader.load_state_dict(states[-1])
    loader.load_state_dict(states[-1], strict=False)
    assert "'d' of mix is new" in caplog.text
    assert "'c' of mix is gone" in caplog.text
    rest, later = walk(loader)
    assert shares(rest[:100]) == pytest.approx({"a": 0.5, "b": 0.25, "d": 0.25}, abs=0.03)
    assert [sorted(of(name, seen + rest)) for name in "abd"] == [list(range(300))] * 3
    for done in (0, 7):
        loader.load_state_dict(later[done])
        assert list(loader) == rest[done:]


def test_a_shuffle_after_a_changed_mixture_repeats_at_most_its_window(texts):
    def pipeline(weights):
        return ad.mix({"a": texts("a"), "b": texts("b")}, weights, until="each_once") | ad.shuffle(10)

    seen, states = walk(ad.Loader(pipeline([1, 1])), 200)
    loader = ad.Loader(pipeline([1, 3]) | ad.map(str))
    loader.load_state_dict(states[-1], strict=False)
    whole = seen + list(loader)
    assert len(set(whole)) == 600
    assert len(whole) <= 620


def test_a_source_whose_files_changed_begins_again_and_the_other_goes_on(texts, tmp_path, caplog):
    pipeline = ad.mix({"a": texts("a"), "b": texts("b")})
    state = walk(ad.Loader(pipeline), 10)[1][-1]
    (tmp_path / "b.jsonl").write_bytes(jsonl_of(["b77"]))
    loader = ad.Loader(pipeline)
    loader.load_state_dict(state, strict=False)
    assert list(islice(loader, 3)) == ["a5", "b77", "a6"]
    assert "b.jsonl') has changed" in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "first"),
    [
        (ad.map(str), ad.filter(bool) | ad.map(str), "a4"),
        (ad.filter(bool) | ad.map(str), ad.map(str), "a4"),
    ],
)
def test_stages_may_come_and_go(before, after, first):
    loader = ad.Loader(source("a", 9) | after)
    loader.load_state_dict(walk(ad.Loader(source("a", 9) | before), 4)[1][-1], strict=False)
    assert next(iter(loader)) == first


def test_without_a_change_it_is_exact_and_silent(texts, caplog):
    pipeline = ad.mix([texts("a"), texts("b")], [1, 2], until="each_once") | ad.shuffle(9) | ad.batch(50)
    batches, states = walk(loader := ad.Loader(pipeline))
    loader.load_state_dict(states[3], strict=False)
    assert list(loader) == batches[3:]
    assert not caplog.text


def test_it_gets_past_a_sample_that_now_fails_for_good():
    def pipeline(bad):
        return ad.items(range(30)) | ad.map(lambda n: n // (n != bad), on_error=ad.Skip()) | ad.shuffle(9)

    loader = ad.Loader(pipeline(bad=2))
    loader.load_state_dict(walk(ad.Loader(pipeline(bad=None)), 3)[1][-1], strict=False)
    assert len(list(loader)) == 26


def after_change(before, steps, after):
    loader = ad.Loader(after)
    loader.load_state_dict(walk(ad.Loader(before), steps)[1][-1], strict=False)
    return list(loader)


@pytest.mark.parametrize("stage", [ad.split([4, 1], by_place=True)[0], ad.skip(10), ad.enumerate()], ids=repr)
def test_counting_stages_begin_again_with_their_source(stage):
    assert after_change(source("a", 50) | stage, 9, source("a", 51) | stage) == list(source("a", 51) | stage)


def test_a_split_by_place_is_refused_when_places_move():
    train = ad.split([1, 1], by_place=True)[0]
    after = source("a", 50) | ad.filter(lambda item: item != "a0") | train
    with pytest.raises(ad.StateError, match="places in it have moved"):
        after_change(source("a", 50) | train, 9, after)


def test_a_replaced_source_is_read_although_the_old_one_had_ended():
    b = source("b", 9)
    assert of("c", after_change(ad.mix([source("a", 2), b]), 7, ad.mix([source("c", 3), b]))) == [0, 1, 2]
    rest = after_change(ad.concat(source("a", 2), b), 9, ad.concat(source("c", 1), b))
    assert rest == ["c0", "b7", "b8"]


def test_finished_rounds_are_freed():
    inner = ad.mix([source("a", 3) | ad.repeat(), ad.mix([source("b", 2)], until="forever")])
    with ad.Loader(inner | ad.shuffle(10)) as loader:
        items = iter(loader)
        assert len(list(islice(items, 3000))) == 3000
        gc.collect()
        assert sum(type(each) is _Round for each in gc.get_objects()) < 200
        del items


def test_a_bad_row_in_a_tiny_source_keeps_the_state_small():
    tiny = ad.items(["1", "x", "2"]) | ad.map(int, on_error=ad.Skip(max_fraction=1))
    state = walk(ad.Loader(tiny | ad.repeat() | ad.shuffle(200)), 5)[1][-1]
    assert len(state["asyncdata"]) < 600


def test_work_that_lanes_repeat_warns():
    with pytest.warns(UserWarning, match="repeats the work"):
        list(ad.Loader(source("a", 4) | ad.map(str, on_error=ad.Skip()) | ad.skip(1), lanes=2))

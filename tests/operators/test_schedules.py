"""Weights that change, and states that outlast an edit of them."""

import re
from collections import Counter
from itertools import islice

import pytest
from resuming import check_every_save_point, on_ranks, walk

import asyncdata as ad
from asyncdata.loader.loader import engine_of

slow = pytest.mark.slow
UNTIL = ["each_once", "first_exhausted", "all_exhausted", "forever"]
PHASES = {0: [3, 1, 0], 17: [1, 0, 0], 22: [1, 2, 2], 60: [1, 0, 3]}


def sources(*counts):
    return {
        name: ad.items([f"{name}{n}" for n in range(count)])
        for name, count in zip("abc", counts, strict=True)
    }


def mixture(phases, until="forever", counts=(400, 400, 400), **options):
    weights = ad.Schedule(phases) if isinstance(phases, dict) else phases
    return ad.mix(sources(*counts), weights, until=until, **options)


def letters(items):
    return "".join(item[0] for item in items)


def run(pipeline, most, state=None, strict=True, **options):
    with ad.Loader(pipeline, **options) as loader:
        if state:
            loader.load_state_dict(state, strict)
        return list(islice(loader, most)), loader.state_dict()


def test_weights_change_at_their_amounts():
    schedule = {0: {"a": 3, "b": 1, "c": 0}, 2e2: [0, 1, 1], 400: [1, 0, 0]}
    given = mixture(schedule).peek(450)
    assert Counter(letters(given[:200])) == pytest.approx({"a": 150, "b": 50}, abs=1)
    assert Counter(letters(given[200:400])) == pytest.approx({"b": 100, "c": 100}, abs=1)
    assert letters(given[400:]) == "a" * 50
    assert len(set(given)) == 450
    assert given[:200] == mixture([3, 1, 0]).peek(200)


def test_each_lane_changes_at_its_part_of_an_amount_of_sizes():
    pipeline = mixture({0: [1, 0, 0], 40: [0, 1, 0]}, size=lambda item: 5)
    assert [letters(rank) for rank in on_ranks(pipeline, 2, most=6)[0]] == ["aaaabb"] * 2


def test_short_phases_keep_a_rare_source_to_its_share():
    given = mixture({10 * n: [97 + n % 2, 2, 0] for n in range(300)}).peek(3000)
    assert 35 < letters(given).count("b") < 85


@pytest.mark.parametrize("options", [{}, {"global_batch": 1}])
def test_amounts_count_on_through_rounds_and_restart_each_epoch(options):
    short = mixture({0: [1, 0, 0], 10: [0, 1, 0]}, "each_once", (4, 3, 1))
    assert letters(run(short | ad.repeat(), 15, **options)[0]) == "a" * 10 + "b" * 5
    with ad.Loader(short, steps_per_epoch=7, **options) as loader:
        assert [letters(loader) for _ in range(2)] == ["aaaaaaa", "aaabbbb"]
    with ad.Loader(mixture({0: [1, 0, 0], 2: [0, 1, 0]}, "each_once", (4, 3, 1)), **options) as loader:
        assert [letters(loader) for _ in range(2)] == ["aabbb"] * 2


@slow
def test_amounts_count_on_through_a_shuffle_and_a_concat():
    short = mixture({0: [1, 0, 0], 18: [0, 1, 0]}, "each_once", (9, 3, 1)) | ad.shuffle(3)
    pipeline = ad.concat(short, ad.items(["-"])) | ad.repeat(3) | ad.shuffle(2)
    assert Counter(letters(check_every_save_point(pipeline))) == {"a": 18, "b": 6, "-": 3}


def test_all_exhausted_waits_for_a_source_that_comes_later():
    assert letters(mixture({0: [1, 0, 0], 7: [0, 1, 0]}, "all_exhausted", (2, 3, 1))) == "aaaaaaabbb"


@slow
@pytest.mark.parametrize("size", [None, len])
@pytest.mark.parametrize("until", UNTIL[:3])
def test_every_state_resumes(until, size):
    assert len(check_every_save_point(mixture(PHASES, until, (25, 6, 9), size=size), lanes=2)) > 10


@pytest.mark.parametrize("lanes", [1, pytest.param(3, marks=slow)])
@pytest.mark.parametrize("until", UNTIL)
def test_a_counted_mixture_gives_the_same_items(until, lanes):
    pipeline = mixture(PHASES, until, (40, 9, 14))
    pipeline = (pipeline if until == "forever" else pipeline | ad.repeat(3)) | ad.take(400)
    expected = list(pipeline)
    with ad.Loader(pipeline | ad.batch(lanes), global_batch=lanes, lanes=lanes, uneven="allow") as loader:
        assert len(loader) == -(-len(expected) // lanes)
        steps = list(loader)
        assert sorted(item for step in steps for item in step) == sorted(expected)
        for step in (len(steps) - 5, 17 // lanes, 22 // lanes, 1):
            loader.seek(step)
            state = loader.state_dict()
            assert list(loader) == steps[step:]
        if lanes == 1:
            assert run(pipeline | ad.batch(1), 400, state)[0] == steps[1:] == [[x] for x in expected[1:]]


def failing(item):
    if item.endswith("7"):
        raise ValueError(item)
    return item


def blocks(pipeline, **options):
    ids = pipeline | ad.map(lambda item: list(item.encode())) | ad.pack(7, **options)
    return ids | ad.map(lambda block: bytes(block["input_ids"].tolist()))


LATER = {
    "batch": lambda p: p | ad.batch(3),
    "shuffle": lambda p: p | ad.shuffle(8) | ad.batch(2),
    "bucket": lambda p: p | ad.bucket(9, buffer=10),
    "pack": lambda p: blocks(p | ad.shuffle(4)) | ad.shuffle(3),
    "whole": lambda p: blocks(p, split=False, buffer=10),
    "take": lambda p: p | ad.take(500) | ad.shuffle(4),
    "repeat": lambda p: p | ad.shuffle(3) | ad.repeat() | ad.shuffle(5),
}
EDITS = [
    ("shuffle", "forever", None, {"lanes": 2}),
    ("bucket", "each_once", len, {}),
    ("batch", "forever", None, {"global_batch": 9}),
    ("repeat", "first_exhausted", None, {}),
    pytest.param("pack", "forever", len, {"workers": 2, "lanes": 2}, marks=slow),
    pytest.param(
        "shuffle", "each_once", None, {"global_batch": 6, "lanes": 2, "steps_per_epoch": 99}, marks=slow
    ),
    *(
        pytest.param(later, until, size, {"lanes": 3}, marks=slow)
        for later in LATER
        for until in UNTIL
        for size in (None, len)
    ),
]


@pytest.mark.parametrize(("later", "until", "size", "options"), EDITS)
def test_an_edit_is_exact_from_the_amount_reached_and_refused_before(later, until, size, options):
    def pipeline(phases):
        counts = (12, 6, 9) if later == "repeat" else (300, 200, 200)
        return LATER[later](mixture(phases, until, counts, size=size))

    before = {0: [3, 1, 1], 9: [1, 1, 1], 900: [1, 5, 1]}
    given, state = run(pipeline(before), 20, **options)
    with pytest.raises(ad.StateError, match="at the amount 10") as refusal:
        run(pipeline({**before, 10: [0, 1, 9]}), 0, state, **options)
    reached = int(re.search(r"has reached (\d+)", str(refusal.value))[1])
    assert reached < (130 if size is None else 450)  # Not as far as the pipeline has run ahead.
    with pytest.raises(ad.StateError, match=f"has reached {reached}"):
        run(pipeline({**before, reached - 1: [0, 1, 9]}), 0, state, **options)
    edited = pipeline({0: [3, 1, 1], 9: [1, 1, 1], reached: [0.1, 1, 9]})
    rest = run(edited, 60, state, **options)[0]
    assert given + rest == run(edited, 80, **options)[0] != run(pipeline(before), 80, **options)[0]


def test_the_weights_may_change_at_once_but_not_from_the_start():
    state = run(mixture([1, 1, 0]), 10)[1]
    assert letters(run(mixture({0: [1, 1, 0], 10: [0, 0, 1]}), 3, state)[0]) == "ccc"
    for saved in (state, run(mixture([1, 1, 0]), 0)[1]):
        with pytest.raises(ad.StateError, match="strict=False"):
            run(mixture([1, 2, 0]), 0, saved)


def test_skips_that_lie_ahead_are_not_applied_to_other_samples():
    def pipeline(phases):
        skip = ad.Skip(max_fraction=1)
        return mixture(phases, "each_once", (30, 30, 1)) | ad.map(failing, on_error=skip) | ad.shuffle(3)

    with ad.Loader(pipeline([1, 1, 1])) as loader:
        batches = iter(loader)
        list(islice(batches, 5))
        early = engine_of(loader).epochs.now
        list(islice(batches, 40))  # The earlier position now knows of later skips.
        engine_of(loader).epochs.now = early
        state = loader.state_dict()
    with pytest.raises(ad.StateError, match="has reached"):
        run(pipeline({0: [1, 1, 1], 14: [9, 1, 1]}), 0, state)


def test_a_lane_that_has_ended_still_counts():
    def pipeline(phases):
        return mixture(phases, "first_exhausted", (3, 90, 90))

    given, state = run(pipeline([1, 9, 9]), 73, lanes=2)
    assert '"given"' in state["asyncdata"]
    with pytest.raises(ad.StateError, match="has reached"):
        run(pipeline({0: [1, 9, 9], 20: [1, 1, 9]}), 0, state)
    edited = pipeline({0: [1, 9, 9], 78: [1, 1, 9]})
    assert given + run(edited, 99, state)[0] == run(edited, 172, lanes=2)[0]


@pytest.mark.filterwarnings("ignore:asyncdata. With .* lanes")
@pytest.mark.parametrize("lanes", [pytest.param(2, marks=slow), 3])
def test_local_and_merged_states_take_an_edit(lanes):
    before, edited = (mixture(each) | ad.shuffle(3) for each in ([1, 1, 1], {0: [1, 1, 1], 60: [0, 0, 1]}))
    unbroken = on_ranks(edited, 2, most=50, lanes=lanes)[0]
    whole, local = (
        on_ranks(before, 2, most=10, lanes=lanes)[1],
        run(before, 10, rank=1, world_size=2, lanes=lanes)[1],
    )
    assert on_ranks(edited, 2, whole, most=40)[0] == [rank[10:] for rank in unbroken]
    assert run(edited, 40, local, rank=1, world_size=2)[0] == unbroken[1][10:]
    with pytest.raises(ad.StateError, match="has reached"):
        run(mixture({0: [1, 1, 1], 21: [0, 0, 1]}) | ad.shuffle(3), 0, local, rank=1, world_size=2)


def test_all_exhausted_refuses_an_edit_that_would_have_ended_it():
    state = run(mixture({0: [1, 0, 0], 50: [0, 1, 0]}, "all_exhausted", (4, 4, 4)), 10)[1]
    with pytest.raises(ad.StateError, match="waits for other sources"):
        run(mixture([1, 0, 0], "all_exhausted", (4, 4, 4)), 0, state)


@pytest.mark.parametrize("size", [None, pytest.param(len, marks=slow)])
@pytest.mark.parametrize("later", ["shuffle", "bucket"])
def test_strict_false_changes_weights_without_repeating_or_losing(later, size):
    def pipeline(weights):
        return LATER[later](mixture(weights, "each_once", (120, 120, 120), size=size))

    first, state = run(pipeline([4, 1, 1]), 15, lanes=2)
    second, state = run(pipeline([1, 4, 1]), 1, state, strict=False)
    third, state = run(pipeline([1, 1, 8]), 1, state, strict=False)
    rest = [item for batch in run(pipeline([1, 1, 8]), 999, state)[0] for item in batch]
    given = [item for batch in first + second + third for item in batch]
    assert len(given + rest) == len(set(given + rest)) == 360
    assert letters(rest[50:110]).count("c") > 36


def test_held_weights_last_into_the_next_round():
    def pipeline(weights):
        return mixture(weights, "each_once", (8, 8, 8)) | ad.shuffle(2) | ad.repeat(3) | ad.shuffle(9)

    given, states = walk(ad.Loader(pipeline([5, 1, 1])))
    for done in (15, 22, 40):
        rest = run(pipeline([1, 1, 5]), 99, states[done], strict=False)[0]
        assert Counter(given[:done] + rest) == Counter(given)


@pytest.mark.parametrize(
    ("phases", "error", "message"),
    [
        ([[1, 1, 1]], TypeError, "a dict from amounts"),
        ({5: [1, 1, 1]}, ValueError, "at the amount 0"),
        ({0: [1, 1, 1], 0.5: [1, 2, 1]}, TypeError, "whole number"),
        ({0: [1, 1, 1], -1: [1, 2, 1]}, ValueError, "at least 0"),
        ({0: [1, 1, 1], 9: [0, 0, 0]}, ValueError, "at 9 must not all be zero"),
        ({0: [1, 1, 1], 9: [1, 1]}, ValueError, "2 weights at 9"),
        ({0: [1, 1, 1], 9: {"a": 1}}, ValueError, "weights at 9 are for"),
    ],
)
def test_bad_schedules_are_refused(phases, error, message):
    with pytest.raises(error, match=message):
        mixture(ad.Schedule(phases))


@pytest.mark.parametrize("options", [{}, {"global_batch": 2}])
def test_a_lane_that_ends_before_a_source_gets_its_weight_raises(options):
    sources = {"web": ad.items(range(5)), "math": ad.items(range(6))}
    pipeline = ad.mix(sources, ad.Schedule({0: [1, 0], 5: [1, 1]}), until="each_once")
    assert len(list(pipeline)) == 11
    with pytest.raises(ad.Error, match="Lane 1 has run out before the schedule gives 'math' a weight"):
        list(ad.Loader(pipeline, lanes=2, **options))


@pytest.mark.parametrize("until", ["each_once", "all_exhausted"])
def test_passes_count_the_last_one_and_those_of_a_repeat(tmp_path, until):
    (path := tmp_path / "a.txt").write_text("a\n" * 10)
    with ad.Loader(ad.mix([ad.read(path) | ad.repeat(3)], until=until)) as loader:
        list(loader), list(loader)
    assert [(each.items, each.epochs) for each in loader.stats().sources] == [(60, 6)]

"""Files that a resume finds added join in the next round, which is the same one for all lanes."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import asyncdata as ad
from tests.resuming import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*newer than the state")
slow = pytest.mark.slow
SAVED = Path(__file__).parent / "saved_states" / "added-1" / "states.json"


def add(folder, *numbers):
    for n in numbers:
        (folder / f"{n:02}.jsonl").write_text("".join(f"{100 + 4 * n + row}\n" for row in range(4)))


def rows(files):
    return list(range(100, 100 + 4 * files))


def resumed(pipeline, state, count, **options):
    with ad.Loader(pipeline, **options) as loader:
        if state:
            loader.load_state_dict(state)
        found = []
        while len(found) < count:
            found += islice(loader, count - len(found))
        return found, loader.state_dict()


@ad.stage
async def with_round(items):
    async for item in items:
        yield (item, *items.context.rounds)
        items.save()


def check_rounds(found, sizes, unfinished):
    """Each round but the last few has exactly the rows of so many files, from one size up to another."""
    rounds = {}
    for item, *number in found:
        rounds.setdefault(tuple(number), []).append(item)
    whole = [sorted(items) for _, items in sorted(rounds.items())[:-unfinished]]
    counts = [len(items) // 4 for items in whole]
    assert whole == list(map(rows, counts))
    assert counts == sorted(counts)
    assert [counts[0], counts[-1]] == sizes


@pytest.mark.parametrize(
    "how",
    ["steps_per_epoch", "repeat", "mix", *(pytest.param(n, marks=slow) for n in ("finite repeat", "cache"))],
)
def test_added_files_join_in_the_next_round_and_across_a_second_resume(tmp_path, how):
    source = ad.read(tmp_path) | ad.cache() if how == "cache" else ad.read(tmp_path)
    pipeline = {
        "repeat": source | ad.repeat(),
        "finite repeat": source | ad.repeat(9),
        "mix": ad.mix([source], until="forever"),
    }.get(how, source)
    options = {"steps_per_epoch": 1000} if pipeline is source else {}
    add(tmp_path, 0, 1)
    first, state = resumed(pipeline, None, 11, **options)
    add(tmp_path, 2)
    second, state = resumed(pipeline, state, 2, **options)
    third, state = resumed(pipeline, state, 5, **options)
    add(tmp_path, 3)
    fourth, state = resumed(pipeline, state, 12, **options)
    fifth, state = resumed(pipeline, state, 30, **options)
    assert first + second + third + fourth + fifth == rows(2) * 2 + rows(3) + rows(4) * 2
    assert "earlier" not in state["asyncdata"]


@pytest.mark.parametrize(
    "later",
    [
        ad.shuffle(30),
        pytest.param(ad.shuffle(3) | ad.shuffle(20), marks=slow),
        pytest.param(ad.map(tuple, concurrency=4, ordered=False), marks=slow),
    ],
)
@pytest.mark.parametrize("lanes", [pytest.param(1, marks=slow), 2])
def test_the_rounds_that_a_later_stage_has_drawn_on_keep_their_files(tmp_path, later, lanes):
    pipeline = ad.read(tmp_path, shuffle_files=True) | with_round() | ad.repeat() | later
    add(tmp_path, 0, 1)
    first, state = resumed(pipeline, None, 25, lanes=lanes)
    add(tmp_path, 2)
    second, state = resumed(pipeline, state, 9, lanes=lanes)
    third, _ = resumed(pipeline, state, 400, lanes=lanes)
    check_rounds(first + second + third, [2, 3], unfinished=12)


@pytest.mark.parametrize(
    "options",
    [
        {"lanes": 3},
        pytest.param({"lanes": 3, "workers": 2}, marks=slow),
        pytest.param({"lanes": 3, "global_batch": 6}, marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lanes")
def test_ranks_agree_on_the_round_on_any_world_size(tmp_path, options):
    pipeline = (
        ad.read(tmp_path) | with_round() | ad.repeat() | ad.batch(6 if "global_batch" in options else 1)
    )
    add(tmp_path, 0, 1)
    first, state = on_ranks(pipeline, 2, None, 7, **options)
    add(tmp_path, 2)
    second, state = on_ranks(pipeline, 3, state, 2, **options)
    add(tmp_path, 3)
    third, _ = on_ranks(pipeline, 2, state, 90, **options)
    found = [item for rank in first + second + third for batch in rank for item in batch]
    check_rounds(found, [2, 4], unfinished=4)


@pytest.mark.parametrize("lanes", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("taken", [3, 4])  # Within a step, and between two.
def test_a_counted_pipeline_takes_them_in_under_global_batch(tmp_path, lanes, taken):
    pipeline = ad.files(tmp_path) | ad.map(lambda file: int(file.name[:2])) | ad.batch(2)
    options = {"global_batch": 4, "steps_per_epoch": 1000, "lanes": lanes}
    add(tmp_path, *range(6))
    first, state = resumed(pipeline, None, taken, **options)
    add(tmp_path, 6, 7)
    second, state = resumed(pipeline, state, 1, **options)
    third, _ = resumed(pipeline, state, 17 - taken, **options)
    found = [n for batch in first + second + third for n in batch]
    assert Counter(found) == Counter([*range(6)] * 2 + [*range(8)] * 3)


@pytest.mark.parametrize("options", [{}, {"global_batch": 1}])
def test_the_length_counts_them(tmp_path, options):
    pipeline = ad.files(tmp_path) | ad.repeat(4)
    add(tmp_path, 0, 1)
    _, state = resumed(pipeline, None, 3, **options)
    add(tmp_path, 2)
    with ad.Loader(pipeline, **options) as loader:
        loader.load_state_dict(state)
        assert len(loader) == 3 + len(list(loader)) == 2 + 2 + 3 + 3


def test_a_local_state_cannot_tell_the_round_and_says_so(tmp_path):
    pipeline, options = ad.read(tmp_path) | ad.repeat(), {"rank": 0, "world_size": 2}
    add(tmp_path, 0, 1)
    _, state = resumed(pipeline, None, 3, **options)
    add(tmp_path, 2)
    with pytest.warns(UserWarning, match="merge_states") as caught:
        found, _ = resumed(pipeline, state, 30, **options)
    assert len([each for each in caught if "newer" in str(each.message)]) == 1
    assert set(found) == set(rows(2))


def test_finding_the_round_runs_no_stage(tmp_path):
    def job():
        files, numbers = ad.read(tmp_path) | ad.repeat(), ad.stream(iter(range(-1000, 0)))
        return ad.mix([files, numbers]) | ad.shuffle(8)

    add(tmp_path, 0, 1)
    first, state = resumed(job(), None, 20)
    add(tmp_path, 2)
    second, _ = resumed(job(), state, 200)
    assert set(rows(3)) <= set(second) and Counter(first + second)[-1000] == 1


@pytest.mark.parametrize("taken", [3, *(pytest.param(n, marks=slow) for n in (1, 7, 12, 22))])
@pytest.mark.parametrize(
    ("later", "options"),
    [
        (ad.batch(1), {"global_batch": 20, "lanes": 1}),
        (ad.shuffle(20) | ad.batch(1), {"global_batch": 5, "lanes": 2}),
        (ad.bucket(2, buffer=19), {}),
        (ad.batch(19) | ad.unbatch() | ad.batch(1), {}),
        (ad.map(tuple, on_error=ad.Skip()) | ad.shuffle(9) | ad.batch(1), {}),
    ],
)
def test_what_a_position_relies_on_keeps_its_files(tmp_path, later, options, taken):
    pipeline = ad.read(tmp_path, shuffle_files=True) | with_round() | ad.repeat() | later
    add(tmp_path, 0, 1)
    first, state = resumed(pipeline, None, taken, **options)
    add(tmp_path, 2)
    second, _ = resumed(pipeline, state, 300, **options)
    check_rounds([item for batch in first + second for item in batch], [2, 3], unfinished=12)


def test_a_state_that_does_not_say_how_far_it_relies_keeps_them_out_once(tmp_path):
    pipeline = ad.read(tmp_path) | with_round() | ad.repeat() | ad.shuffle(20)
    add(tmp_path, 0, 1)
    first, _ = resumed(pipeline, None, 10)
    add(tmp_path, 2)
    second, state = resumed(pipeline, json.loads(SAVED.with_name("unrecorded.json").read_text()), 50)
    third, state = resumed(pipeline, state, 300)
    assert {item for item, _ in second} == set(rows(2))
    check_rounds(first + second + third, [2, 3], unfinished=8)


def test_a_stored_state_says_how_far_it_relies(tmp_path):
    pipeline = ad.read(tmp_path) | with_round() | ad.repeat() | ad.shuffle(20)
    add(tmp_path, 0, 1)
    first, _ = resumed(pipeline, None, 10)
    add(tmp_path, 2)
    second, _ = resumed(pipeline, json.loads(SAVED.with_name("recorded.json").read_text()), 200)
    check_rounds(first + second, [2, 3], unfinished=8)


def test_stored_states(tmp_path):
    """One is from before files joined in rounds, and one from before the round in which they do."""
    saved, pipeline = json.loads(SAVED.read_text()), ad.read(tmp_path)
    add(tmp_path, 0, 1, 2)
    for name, given in [("plain", 3), ("joining", 5)]:
        assert resumed(pipeline, saved[name], 20 - given, steps_per_epoch=1000)[0] == rows(2)[given:] + rows(
            3
        )

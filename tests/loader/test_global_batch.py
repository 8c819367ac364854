"""Under `global_batch`, the job's samples form one sequence, whatever delivers them."""

import asyncio
import json
import random
from collections import Counter
from itertools import chain, count, islice

import pytest

import asyncdata as ad


def numbers(size, start=0, **options):
    return ad.items(range(start, start + size), **options)


def drawn(item, rng):
    return item, int(rng.integers(1 << 30))


async def later(item):
    await asyncio.sleep(0)
    return item


def random_counted(rng, depth=2, starts=None):
    starts = starts or count(0, 1000)
    kind = rng.choice(["items", "mix", "mix", "concat", "repeat"]) if depth else "items"
    if kind == "items":
        pipeline = numbers(rng.randint(3, 40), next(starts), shuffle=rng.random() < 0.5)
    elif kind == "repeat":
        pipeline = random_counted(rng, depth - 1, starts) | ad.repeat(rng.randint(1, 3))
    else:
        parts = [random_counted(rng, depth - 1, starts) for _ in range(rng.randint(1, 3))]
        weights = rng.choice([None, [rng.choice([1, 2, 0.7]) for _ in parts]])
        until = rng.choice(["each_once", "first_exhausted", "all_exhausted", "forever"])
        pipeline = ad.concat(*parts) if kind == "concat" else ad.mix(parts, weights, until=until)
        pipeline = pipeline | ad.take(50) if kind == "mix" and until == "forever" else pipeline
    stages = [ad.random_map(drawn), ad.map(later), ad.enumerate(), ad.prefetch(2), ad.take(60)]
    for stage in rng.sample([*stages, ad.take(every=2, shuffled=True)], rng.randint(0, 2)):
        pipeline |= stage
    return pipeline


def random_stream(rng):
    sources = [numbers(rng.randint(20, 90), start, shuffle=True) for start in (0, 1000)]
    pipeline = rng.choice([sources[0], ad.mix(sources, [2, 1], until="each_once")])
    stages = [ad.filter(lambda n: n % 5 and n % 4 != 1), ad.shuffle(7), ad.flat_map(lambda n: [n] * (n % 3))]
    for stage in rng.sample(stages, rng.randint(1, 3)):
        pipeline |= stage
    return pipeline


def loaders(pipeline, world_size, state=None, **options):
    made = [ad.Loader(pipeline, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in made if state else ():
        loader.load_state_dict(state)
    return made


def steps_of(ranks, stop=None):
    """The samples of each step up to the number `stop`, and each rank's state there."""
    steps, states = {}, []
    for loader in ranks:
        with loader:
            for batch in loader if loader.global_step != stop else ():
                assert (
                    loader.share == (not loader.repeated) * len(batch) / loader._engine.settings.global_batch
                )
                steps.setdefault(loader.global_step - loader.step_done, []).extend(
                    batch * (not loader.repeated)
                )
                if loader.step_done and stop is not None and loader.global_step >= stop:
                    break
            states.append(loader.state_dict())
    return dict(sorted(steps.items())), states


def by_the_rule(lanes, size):
    """Place j of turn t comes from lane (j * L + t % L) // G."""
    lanes, steps = [lane[::-1] for lane in lanes], {}
    for turn in count():
        if not any(lanes):
            return {turn: step for turn, step in steps.items() if step}
        sources = (lanes[(j * len(lanes) + turn % len(lanes)) // size] for j in range(size))
        steps[turn] = [lane.pop() for lane in sources if lane]


def lanes_of(pipeline, lanes, **options):
    return [list(loader) for loader in loaders(pipeline, lanes, **options)]


@pytest.mark.filterwarnings("ignore:asyncdata")
@pytest.mark.parametrize("seed", range(240))
@pytest.mark.parametrize("make", [random_counted, random_stream])
@pytest.mark.quick_cases(10)
def test_a_step_is_the_same_on_any_cluster_and_after_any_resume(make, seed):
    rng = random.Random(seed)
    samples = make(rng) | ad.random_map(drawn)
    size, lanes = (
        rng.randint(9, 20),
        rng.choice([1, 1, 2, 3, 5, 12] if make is random_stream else [1, 1, 1, 3]),
    )
    try:
        expected = by_the_rule(lanes_of(samples, lanes, seed=seed), size)
    except ad.Error:  # A source that must repeat is empty.
        return

    def job(state=None):
        world_size, pipeline = rng.randint(1, 9), samples | ad.batch(rng.randint(1, 6))
        uneven = rng.choice([None, "repeat"]) if make is random_counted or lanes == 1 else None
        return loaders(pipeline, world_size, state, seed=seed, global_batch=size, lanes=lanes, uneven=uneven)

    assert steps_of(job())[0] == expected
    whole = [turn for turn, step in expected.items() if len(step) == size]
    found, state = {}, None
    for stop in sorted(rng.sample(whole, min(2, len(whole)))):
        steps, states = steps_of(job(state), stop + 1)
        found, state = found | steps, ad.merge_states(states)
    assert found | steps_of(job(state))[0] == expected

    if expected:
        target, ranks = rng.choice(list(expected)), job()
        for loader in ranks:
            loader.seek(target)
        assert steps_of(ranks)[0] == {turn: step for turn, step in expected.items() if turn >= target}


@pytest.mark.parametrize("stream", [False, True])
def test_no_sample_is_worked_on_twice_and_none_before_a_seek(stream):
    calls = Counter()
    source = numbers(400) | ad.shuffle(9) if stream else numbers(400, shuffle=True)
    pipeline = source | ad.map(lambda n: calls.update([n]) or n) | ad.batch(4)
    options = {"global_batch": 20, "lanes": 8 if stream else None}
    steps, _ = steps_of(loaders(pipeline, 7, **options))
    assert calls == Counter(range(400))
    calls.clear()
    ranks = loaders(pipeline, 3, **options)
    for loader in ranks:
        loader.seek(15)
    steps_of(ranks)
    assert calls == Counter(chain.from_iterable(steps[turn] for turn in range(15, len(steps))))


@pytest.mark.parametrize(
    ("uneven", "expected"),
    [
        ("allow", [[[0, 1], [2, 3], [8, 9], [10]], [[4, 5], [6, 7]]]),
        ("repeat", [[[0, 1], [2, 3], [8, 9], [10]], [[4, 5], [6, 7], [], []]]),
        ("stop", [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]),
    ],
)
def test_the_end_of_the_data_leaves_places_empty(uneven, expected):
    ranks = loaders(numbers(11) | ad.batch(2), 2, global_batch=8, uneven=uneven)
    assert [len(loader) for loader in ranks] == list(map(len, expected))
    assert [[batch * (not loader.repeated) for batch in loader] for loader in ranks] == expected
    assert {(loader.epoch, loader.global_step) for loader in ranks} == {(1, 1 if uneven == "stop" else 2)}


@pytest.mark.parametrize("stream", [False, True])
def test_drop_last_drops_the_incomplete_step(stream):
    source = numbers(23) | ad.filter(lambda n: True) if stream else numbers(23)
    ranks = loaders(source | ad.batch(2, drop_last=True), 3, global_batch=8, lanes=1)
    assert steps_of(ranks)[0] == {0: list(range(8)), 1: list(range(8, 16))}
    ranks[0].seek(5)
    assert (ranks[0].epoch, next(iter(ranks[0]))) == (2, [8, 9])


def test_a_skip_leaves_a_gap_and_moves_nothing():
    def check(n):
        if n in (1, 4, 5, 6, 7):
            raise ValueError(n)
        return n

    def steps(world_size, first):
        pipeline = numbers(16) | first | ad.random_map(drawn) | ad.batch(2)
        return steps_of(loaders(pipeline, world_size, global_batch=8, uneven="repeat"))[0]

    sound = steps(1, ad.map(int))
    expected = {0: [sound[0][n] for n in (0, 2, 3)], 1: sound[1]}
    assert [steps(size, ad.map(check, on_error=ad.Skip())) for size in (1, 2, 3)] == [expected] * 3
    with pytest.raises(ValueError, match="1") as caught:
        steps(1, ad.map(check))
    assert "map(check), on item 1 of its input" in caught.value.__notes__[0]


@pytest.mark.parametrize("source", [numbers(30, shuffle=True), numbers(30) | ad.shuffle(5)])
def test_a_state_from_within_a_step_needs_the_same_ranks_and_batches(source):
    def loader(batch=2, world_size=1, size=6):
        return ad.Loader(source | ad.batch(batch), global_batch=size, lanes=1, rank=0, world_size=world_size)

    first, second = loader(), loader()
    head = list(islice(first, 4))
    second.load_state_dict(state := first.state_dict())
    assert (second.global_step, second.step_done, second.step) == (1, False, 4)
    assert head + list(second) == list(loader())
    for other in loader(batch=3), loader(world_size=2), loader(size=8):
        with pytest.raises(ad.StateError, match="within a step"):
            other.load_state_dict(state)


@pytest.mark.parametrize("steps_per_epoch", [None, 1000])
@pytest.mark.parametrize("source", [numbers(60, shuffle=True), numbers(60) | ad.shuffle(5)])
def test_global_batch_may_be_added_changed_or_removed_between_steps(source, steps_per_epoch):
    pipeline, seen, state = source | ad.map(int) | ad.batch(2), [], None
    for size, batches in [(None, 3), (6, 6), (10, 5), (None, 2), (4, 14)]:
        with ad.Loader(pipeline, global_batch=size, lanes=1, steps_per_epoch=steps_per_epoch) as loader:
            if state:
                loader.load_state_dict(state)
            seen += chain.from_iterable(islice(loader, batches))
            state = loader.state_dict()
    assert sorted(seen) == list(range(60))


@pytest.mark.parametrize("source", [numbers(10, shuffle=True), numbers(10) | ad.shuffle(4)])
def test_steps_per_epoch_counts_whole_steps_of_one_endless_sequence(source):
    def epochs(world_size, batch):
        pipeline = source | ad.random_map(drawn) | ad.batch(batch)
        ranks = loaders(pipeline, world_size, global_batch=6, steps_per_epoch=4, lanes=2)
        assert len(ranks[0]) == 4 * -(-6 // (world_size * batch))
        return [steps_of(ranks)[0] for _ in range(3)], ranks

    found, ranks = epochs(4, 1)
    assert found == epochs(1, 4)[0]
    assert [len(step) for epoch in found for step in epoch.values()] == [6] * 12
    for loader in ranks:
        loader.seek(6)
    assert {loader.epoch for loader in ranks} == {1}
    assert steps_of(ranks)[0] == {6: found[1][6], 7: found[1][7]}


@pytest.mark.filterwarnings("ignore:asyncdata")
@pytest.mark.quick_cases(12)
@pytest.mark.parametrize("seed", range(120))
@pytest.mark.parametrize("size", [None, 7])
def test_seek_leads_where_an_unbroken_run_does(size, seed):
    rng = random.Random(seed)
    pipeline = rng.choice([random_counted, random_stream])(rng) | ad.random_map(drawn) | ad.batch(3)
    world_size = rng.randint(1, 3)
    options = {"seed": seed, "global_batch": size, "lanes": rng.choice([1, 2, 3]), "world_size": world_size}
    options |= {"rank": rng.randrange(world_size), "steps_per_epoch": rng.choice([None, None, 5])}
    if size and options["lanes"] > 1:  # Only in a group does a rank learn how long the others' lanes are.
        options |= {"rank": 0, "world_size": 1}
    with ad.Loader(pipeline, **options) as unbroken, ad.Loader(pipeline, **options) as loader:
        try:
            run = [
                (unbroken.global_step - unbroken.step_done, unbroken.epoch, batch)
                for _ in range(3)
                for batch in unbroken
            ]
        except ad.Error:  # A source that must repeat is empty.
            return
        for target, epoch, _ in rng.sample(run, min(4, len(run))):
            loader.seek(target)
            assert (loader.global_step, loader.epoch) == (target, epoch)
            if rng.random() < 0.5:
                loader.load_state_dict(loader.state_dict())
            expected = [batch for step, number, batch in run if step >= target and number == epoch]
            most = rng.choice([None, 2])
            assert list(islice(loader, most)) == expected[:most]


def test_seek_goes_on_from_the_present_unless_the_run_has_strayed():
    calls = []
    pipeline = numbers(100_000) | ad.filter(lambda n: calls.append(n) is None) | ad.batch(10)
    with ad.Loader(pipeline, global_batch=10, lanes=1) as loader:
        loader.seek(1000)
        calls.clear()
        loader.seek(1005)
        assert next(iter(loader))[0] == 10_050 and min(calls) >= 10_000
    with ad.Loader(numbers(10) | ad.shuffle(1) | ad.batch(2)) as loader:
        for _ in range(2):
            list(islice(loader, 2))
        loader.seek(4)
        assert (loader.epoch, list(loader)) == (0, [[8, 9]])


def test_a_far_step_of_a_mixture_is_found_by_arithmetic_and_has_a_small_state():
    sources = [
        numbers(size, 10**9 * n, shuffle=True) for n, size in enumerate([300, 10**4, 10**6, 10**8, 77])
    ]
    pipeline = ad.mix(sources, [1, 2, 3, 4, 0.5], until="forever") | ad.batch(8)
    with ad.Loader(pipeline, global_batch=1024, rank=5, world_size=128) as loader:
        loader.seek(1_000_000)
        state, batch = loader.state_dict(), next(iter(loader))
    assert len(json.dumps(state)) < 2000
    with ad.Loader(pipeline) as walking:
        walking.load_state_dict(state)
        assert list(islice(walking, 6))[5] == batch


@pytest.mark.parametrize(
    ("pipeline", "options", "text"),
    [
        (numbers(9) | ad.shuffle(2), {}, "lanes=32"),
        (numbers(9) | ad.shuffle(2) | ad.batch(2, drop_last=True), {"lanes": 2}, "steps_per_epoch.*Records"),
        (numbers(9), {"rank": 0, "world_size": 33}, "less than the world size"),
    ],
)
def test_what_cannot_work_is_refused(pipeline, options, text):
    with pytest.raises(ValueError, match=text):
        ad.Loader(pipeline, global_batch=32, **options)


def test_without_a_batch_each_output_is_a_sample():
    ranks = loaders(numbers(9) | ad.map(str), 2, global_batch=4)
    assert [list(loader) for loader in ranks] == [["0", "1", "4", "5", "8"], ["2", "3", "6", "7"]]


@pytest.mark.parametrize("size", [None, 4])
def test_origins_name_the_records_of_each_sample(tmp_path, size):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(10)))
    lines = ad.read(tmp_path / "a.txt") | ad.shuffle(4) | ad.map(int)
    for source, origin in (
        (lines, lambda n: (f"{tmp_path}/a.txt", 2 * n)),
        (numbers(10, shuffle=True), lambda n: (None, n)),
    ):
        pipeline = source | ad.batch(3) | ad.map(tuple)
        with ad.Loader(pipeline, global_batch=size, lanes=1, origins=True) as loader:
            for batch in loader:
                assert loader.origins == [[origin(n)] for n in batch]
    with pytest.raises(ad.Error, match="origins=True"):
        _ = ad.Loader(pipeline).origins


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stream", [False, True])
def test_workers_change_no_step_and_no_global_draw(stream):
    source = numbers(50) | ad.shuffle(6) if stream else numbers(50, shuffle=True)
    pipeline = source | ad.map(lambda n: (n, random.random())) | ad.map(later) | ad.batch(3) | ad.map(list)
    options = {"global_batch": 8, "lanes": 3 if stream else 1, "origins": True}
    expected, _ = steps_of(loaders(pipeline, 1, workers=1, **options))
    ranks = loaders(pipeline, 2, workers=2, **options)
    for loader in ranks:
        loader.seek(2)
    assert steps_of(ranks)[0] == {turn: step for turn, step in expected.items() if turn >= 2}


def test_large_samples_are_not_fetched_beyond_memory():
    held = []

    async def download(n):
        held.append(n)
        await asyncio.sleep(0)
        return bytes(1 << 20)

    pipeline = numbers(1000) | ad.map(download, concurrency=64) | ad.map(len) | ad.batch(2)
    with ad.Loader(pipeline, global_batch=2, memory="16MiB") as loader:
        list(islice(loader, 30))
    assert len(held) <= 2 * (30 + 3 + 4)


def fails_early(n):
    if n in (1, 3):
        raise ValueError(n)
    return n


def test_held_out_samples_are_the_same_with_and_without_global_batch():
    sound = numbers(12) | ad.map(fails_early, on_error=ad.Skip())
    training = ad.Loader(sound | ad.skip(4), global_batch=4, lanes=1)
    assert [*(sound | ad.take(4)), *training] == list(sound)


def test_one_rank_that_repeats_has_a_length_despite_skips():
    pipeline = numbers(6) | ad.map(fails_early, on_error=ad.Skip()) | ad.batch(1)
    loader = ad.Loader(pipeline, global_batch=4, uneven="repeat")
    assert len(loader) == 6
    assert [batch * (not loader.repeated) for batch in loader] == [[0], [], [2], [], [4], [5]]


def test_overtaken_samples_after_a_skip_are_not_taken_for_others():
    async def holds_first(n):
        await asyncio.sleep(60 * (n == 0))
        return n

    sound = numbers(30) | ad.map(fails_early, on_error=ad.Skip())
    pipeline = sound | ad.map(holds_first, ordered=False, concurrency=4) | ad.batch(3)
    with ad.Loader(pipeline) as loader:
        next(iter(loader))
        with pytest.raises(ad.StateError, match="overtook each other"):
            ad.Loader(pipeline, global_batch=3).load_state_dict(loader.state_dict())


def test_async_for_gives_the_same_batches():
    async def batches():
        async with ad.Loader(numbers(9) | ad.batch(2), global_batch=4, rank=1, world_size=2) as loader:
            loader.seek(1)
            return [batch async for batch in loader], loader.global_step

    assert asyncio.run(batches()) == ([[6, 7]], 3)

"""Lanes on ranks that do not talk, and resizing."""

import gzip
import json
import random
import time
from collections import Counter
from itertools import islice, product

import dealing
import numpy as np
import pytest
from compositions import random_case
from pacing import seeds
from resuming import check_every_save_point, on_ranks, walk
from samples import jsonl_of, tar_of

import asyncdata as ad
from asyncdata.order.dealer import Dealer
from asyncdata.order.shares import share

pytestmark = pytest.mark.filterwarnings(
    "ignore:asyncdata. (With . lanes|.*replayed from|.*counts over|zip has|split by|.*always succeeds)"
)


def tally(ranks):
    return Counter(repr(batch) for batches in ranks for batch in batches)


@pytest.mark.parametrize("seed", seeds(200, 260))
def test_each_rank_gets_the_models_batches_and_resumes_anywhere(seed):
    rng, case = random.Random(seed), random_case(seed)
    lanes, size = rng.randint(1, 6), rng.randint(1, 4)
    rank = rng.randrange(size)
    dealt = dealing.batches([case.expected(seed, 0, lane, lanes) for lane in range(lanes)], size)
    options = {"lanes": lanes, "rank": rank, "world_size": size}
    batches = check_every_save_point(case.pipeline, seed=seed, **options)
    assert batches == dealt[rank]
    try:
        assert len(ad.Loader(case.pipeline, seed=seed, **options)) == len(batches)
    except TypeError as error:
        assert "steps_per_epoch" in str(error)


@pytest.mark.parametrize("seed", seeds(260, 320))
def test_two_resizes_lose_and_repeat_nothing(seed):
    rng, case = random.Random(seed), random_case(seed)
    lanes = rng.randint(1, 6)
    wanted = [case.expected(seed, 0, lane, lanes) for lane in range(lanes)]
    size = rng.choice([size for size in range(1, 7) if not lanes % size])
    seen, state = on_ranks(case.pipeline, size, most=rng.randint(1, 2), lanes=lanes, seed=seed)
    for last in (False, True):
        if '"epoch":1' in state["asyncdata"]:
            break
        size = rng.randint(1, 5)
        whole = on_ranks(case.pipeline, size, state)[0]
        more, state = on_ranks(case.pipeline, size, state, None if last else min(2, *map(len, whole)))
        seen += more
    assert tally(seen) == tally(wanted)


def test_twelve_lanes_walk_through_the_same_batches_at_every_world_size():
    pipeline = ad.items(range(600), shuffle=True) | ad.shuffle(9) | ad.batch(5)
    [alone], _ = on_ranks(pipeline, 1, lanes=12)
    for size in (2, 3, 4, 6):
        steps = zip(*on_ranks(pipeline, size, lanes=12)[0], strict=True)
        assert [batch for step in steps for batch in step] == alone


@pytest.mark.parametrize("extension", ["tar", "jsonl", "jsonl.gz"])
@pytest.mark.parametrize("counts", [[40], [10, 13], [2], [0, 5, 0], [1] * 9, [0]], ids=str)
@pytest.mark.quick_cases(3)
def test_each_record_of_any_files_arrives_once_on_any_number_of_ranks(tmp_path, extension, counts):
    ids = [[100 * file + n for n in range(count)] for file, count in enumerate(counts)]
    for file, some in enumerate(ids):
        data = tar_of({f"{n}.cls": b"%d" % n for n in some}) if extension == "tar" else jsonl_of(some)
        (tmp_path / f"{file}.{extension}").write_bytes(gzip.compress(data) if "gz" in extension else data)
    pipeline = ad.read(tmp_path, shuffle_files=True) | ad.map(
        lambda row: int(row["cls"]) if extension == "tar" else row
    )
    wanted = tally(ids)
    for size in range(1, 9):
        assert tally(on_ranks(pipeline, size, seed=size)[0]) == wanted
    seen, state = on_ranks(pipeline, 4, most=2)
    if '"epoch":0' in state["asyncdata"]:
        seen += on_ranks(pipeline, 3, state)[0]
    assert tally(seen) == wanted
    check_every_save_point(pipeline, lanes=3)


@pytest.mark.parametrize("seed", seeds(0, 100))
def test_a_plan_gives_every_byte_to_one_lane_in_equal_runs(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([-1, 0, 1, 7, 1000, 10**12], rng.integers(1, 30))
    order, lanes = rng.permutation(len(sizes)), int(rng.integers(1, 40))
    reached, runs = dict.fromkeys(range(len(sizes))), []
    for lane in range(lanes):
        spans = share(sizes, order, lane, lanes)
        runs.append(0)
        for file, part in map(spans.__getitem__, range(len(spans))):
            start, stop = part or (0, max(sizes[file], 0))
            assert reached[file] == (start or None)
            reached[file] = stop
            runs[-1] += stop - start
    assert list(reached.values()) == np.maximum(sizes, 0).tolist()
    assert max(runs) - min(runs) <= 1


def test_the_dealer_gives_every_batch_to_one_rank_as_the_model_does():
    rng = random.Random(0)
    for lanes, size in product(range(1, 20), repeat=2):
        lengths = [rng.randrange(30) for _ in range(lanes)]
        hands = dealing.hands(lengths, size)
        assert sorted(each for hand in hands for each in hand) == [
            (lane, n) for lane in range(lanes) for n in range(lengths[lane])
        ]
        assert Dealer(lanes, size).steps(lengths) == list(map(len, hands))
        for rank, wanted in enumerate(hands):
            dealer = Dealer(lanes, size, rank)
            mine = {lane: dealer.hand(lane, [0, None]) for lane in dealer.mine}
            found = [(h.turn(n), lane, n) for lane, h in mine.items() for n in range(lengths[lane]) if n in h]
            assert [each[1:] for each in sorted(found)] == wanted


@pytest.mark.parametrize("seed", seeds(0, 45))
def test_ranks_that_share_lanes_may_stop_anywhere_through_many_resizes(seed):
    rng = random.Random(seed)
    lanes = rng.randint(1, 8)
    lengths = [rng.choice([0, 3, 20, 21, 40]) for _ in range(lanes)]
    pipeline = ad.stream(lambda ctx: [(ctx.lane, n) for n in range(lengths[ctx.lane])], split="self")
    seen, state = [], None
    for last in [False] * 4 + [True]:
        size, states = rng.randint(1, 7), []
        for rank in range(size):
            with ad.Loader(pipeline, rank=rank, world_size=size, lanes=lanes) as loader:
                if state:
                    loader.load_state_dict(state)
                seen += islice(loader, None if last else rng.choice([1, 2, 5, 9, None]))
                states.append(loader.state_dict())
        if '"epoch":1' in (state := ad.merge_states(states))["asyncdata"]:
            break
    assert sorted(seen) == [(lane, n) for lane in range(lanes) for n in range(lengths[lane])]


@pytest.mark.parametrize("lookup", [False, True])
def test_eight_lanes_on_seven_ranks_do_the_work_once_and_the_order_under_twice(lookup):
    calls = Counter()

    def counted(name):
        return lambda item, *_: calls.update([(name, repr(item))]) or item

    class Dataset:
        __getitem__ = staticmethod(counted("lookup"))

        def __len__(self):
            return 448

    async def fetch(item):
        return counted("async")(item)

    order = (
        ad.items(Dataset()) if lookup else ad.items(range(448)) | ad.filter(counted("order")) | ad.shuffle(3)
    )
    pipeline = order | ad.map(fetch, ordered=False) | ad.random_map(counted("sync")) | ad.enumerate()
    pipeline |= ad.batch(4) | ad.collate(counted("collate")) | ad.prefetch(1)
    [alone], _ = on_ranks(pipeline, 1, lanes=8)
    once = calls.copy()
    calls.clear()
    samples = [sample for rank in on_ranks(pipeline, 7, lanes=8)[0] for batch in rank for _, sample in batch]
    assert sorted(samples) == sorted(sample for batch in alone for _, sample in batch)
    totals = [Counter(name for name, _ in each.elements()) for each in (once, calls)]
    assert totals[1].pop("order", 0) == 1.75 * totals[0].pop("order", 0)
    assert totals[1] == totals[0]


def test_the_batch_size_may_change_between_whole_turns_and_not_within_one():
    def numbers(size):
        return ad.items(range(240)) | ad.batch(size)

    seen, state = on_ranks(numbers(2), 4, most=1)
    more, state = on_ranks(numbers(3), 3, state, most=5)
    rest, _ = on_ranks(numbers(5), 2, state)
    assert sorted(n for rank in seen + more + rest for batch in rank for n in batch) == list(range(240))

    parts = [local_state(0, lanes=1, steps=1), local_state(1, lanes=1, steps=4)]
    loader = ad.Loader(ad.items(range(48)) | ad.batch(3), rank=0, world_size=2)
    for state in (parts[0], ad.merge_states(parts)):
        with pytest.raises(ad.StateError, match=r"batches of \[2\], and these are of \[3\]"):
            loader.load_state_dict(state)
    loader = ad.Loader(ad.items(range(48)) | ad.batch(3))
    loader.load_state_dict(ad.merge_states(parts), strict=False)
    assert [n for batch in loader for n in batch] == list(range(2, 48))


NUMBERS = ad.items(range(48)) | ad.batch(2)


def local_state(rank, size=2, steps=1, **options):
    return walk(ad.Loader(NUMBERS, rank=rank, world_size=size, **options), steps)[1][-1]


@pytest.mark.parametrize(("rank", "size"), [(1, 2), (0, 1), (0, 4)])
def test_a_local_state_is_refused_anywhere_else(rank, size):
    with pytest.raises(ad.StateError, match=r"local state of rank 0 of 2.*merge_states"):
        ad.Loader(NUMBERS, rank=rank, world_size=size).load_state_dict(local_state(0))


def test_a_local_state_is_refused_by_a_lone_process_before_its_first_batch():
    loader = ad.Loader(NUMBERS)
    loader.load_state_dict(local_state(0))
    with pytest.raises(ad.StateError, match="local state"):
        next(iter(loader))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (list, "no states"),
        (lambda: [local_state(0)], "rank 1 of 2 is missing"),
        (lambda: [local_state(0), local_state(1, size=3)], "world sizes"),
        (lambda: [local_state(0), local_state(1, seed=1)], "seed"),
        (lambda: [local_state(0), local_state(0, steps=2), local_state(1)], "two different"),
    ],
)
def test_parts_that_do_not_belong_together_are_not_merged(parts, message):
    with pytest.raises(ad.StateError, match=message):
        ad.merge_states(parts())


def test_a_state_keeps_its_lanes_until_the_epoch_ends_and_names_their_cost():
    _, state = on_ranks(NUMBERS, 4, most=1)
    loader = ad.Loader(NUMBERS, rank=0, world_size=3)
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match=r"read 1\.5 times.*avoid that: 1, 2, 4\."):
        assert next(iter(loader)) == [8, 12]
    loader.load_state_dict(state)
    list(loader)
    assert next(iter(loader)) == [0, 3]


def test_ranks_come_from_the_environment_when_first_needed(monkeypatch):
    loader = ad.Loader(ad.items(range(6)))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(loader) == [1, 4]
    assert list(ad.Loader(ad.items(range(6)), world_size=1)) == list(range(6))
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(ValueError, match="less than the world size"):
        list(loader)


def test_a_stream_must_be_told_how_to_split():
    with pytest.raises(ad.Error, match="split='deal'"):
        list(ad.Loader(ad.stream([1, 2]), lanes=2))


def test_steps_per_epoch_keeps_ranks_with_empty_shares_going():
    batches, _ = on_ranks(ad.items([7]), 4, steps_per_epoch=3)
    assert batches == [[7, 7, 7]] * 4


def test_take_repeats_no_work_where_lanes_line_up_and_warns_elsewhere():
    called = []
    pipeline = ad.items(range(8)) | ad.map(lambda n: called.append(n) or n) | ad.skip(1) | ad.take(6)
    assert list(ad.Loader(pipeline, lanes=3)) == [1, 2, 3, 4, 5, 6]
    assert len(called) == len(set(called))
    with pytest.warns(UserWarning, match="each of the 3 lanes repeats the work of filter"):
        assert list(ad.Loader(ad.items(range(8)) | ad.filter(bool) | ad.take(4), lanes=3)) == [1, 2, 3, 4]


def test_fetch_refuses_to_skip_in_a_shared_lane():
    pipeline = ad.items(["a"]) | ad.fetch(on_error=ad.Skip())
    with pytest.raises(ad.Error, match="world size that divides"):
        list(ad.Loader(pipeline, lanes=1, rank=0, world_size=2))


class Cursor:
    def __iter__(self):
        self.at = 0
        while self.at < 500:
            self.at += 1
            yield self.at


def test_lanes_do_not_share_an_iterables_cursor():
    assert sorted(ad.Loader(ad.stream(Cursor(), split="deal"), lanes=2)) == list(range(1, 501))


def test_workers_agree_on_the_order_of_a_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    words = ad.stream(lambda: list({str(n) for n in range(100)}), split="deal")
    with ad.Loader(words, workers=2, lanes=2) as loader:
        assert sorted(map(int, loader)) == list(range(100))
    with pytest.raises(TypeError, match="sorted"):
        list(ad.stream(lambda: {1}))


@pytest.mark.parametrize("workers", [0, 1])
def test_items_may_grow_between_epochs(workers):
    data = [0, 1]
    with ad.Loader(ad.items(data), workers=workers) as loader:
        assert list(loader) == [0, 1]
        data.append(2)
        items, states = walk(loader)
        loader.load_state_dict(states[2])
        assert (items, list(loader)) == ([0, 1, 2], [2])


def test_the_state_that_was_resumed_from_cannot_stand_for_a_rank():
    _, whole = on_ranks(NUMBERS, 2, most=1)
    with pytest.raises(ad.StateError, match="whole job"):
        ad.merge_states([whole, local_state(1, steps=4)])


def test_idle_workers_are_reported():
    with (
        pytest.warns(UserWarning, match="1 lanes, so only"),
        ad.Loader(NUMBERS, lanes=1, workers=2) as loader,
    ):
        next(iter(loader))


def test_ranks_that_share_a_lane_merge_however_far_each_has_run_ahead():
    """Before a shuffle, a skipping stage's position says how far it has come."""
    skipping = ad.map(lambda n: 60 // (n % 7), on_error=ad.Skip(max_fraction=1, repeatable=True))
    pipeline, seen, states = ad.items(range(500)) | skipping | ad.shuffle(2), [], []
    for rank, prefetch in enumerate([0, 1000]):
        with ad.Loader(pipeline, lanes=1, rank=rank, world_size=2, prefetch=prefetch) as loader:
            seen.append(next(batches := iter(loader)))
            while prefetch and loader.stats().stages[-1].items < 428:
                time.sleep(0.001)
            states.append(loader.state_dict())
            del batches
    assert len({json.dumps(json.loads(state["asyncdata"])["at"]) for state in states}) == 2
    [rest], _ = on_ranks(pipeline, 1, ad.merge_states(states))
    assert seen + rest == list(pipeline)

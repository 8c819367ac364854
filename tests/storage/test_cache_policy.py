"""The policy of a full cache, in a simulation without files."""

import hashlib
import itertools
import random
from collections import defaultdict

import pytest

from asyncdata.storage.cache.entries import BLOCK
from asyncdata.storage.cache.policy import Ghost, Resident, note_miss, victims


class Model:
    """A cache with room for so many whole blocks."""

    def __init__(self, room):
        self.room, self.used_at, self.ghosts, self.clock = room, {}, defaultdict(Ghost), itertools.count(1)

    def read(self, name):
        hit, now = name in self.used_at, next(self.clock)
        if not hit and len(self.used_at) >= self.room:
            demand = note_miss(self.ghosts, name, 0, BLOCK, now)
            if demand and min(self.used_at.values()) < demand.idle_since:
                for gone in victims([Resident(at, BLOCK, each) for each, at in self.used_at.items()], demand):
                    del self.used_at[gone.path]
        if hit or len(self.used_at) < self.room:
            self.used_at[name] = now
        return hit

    def epoch(self, names, seed=None):
        return sum(map(self.read, names if seed is None else random.Random(seed).sample(names, len(names))))


def data(label, blocks):
    return [hashlib.sha256(f"{label}{n}".encode()).hexdigest() for n in range(blocks)]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("room", [10, 100, 200, 300])
def test_every_entry_is_hit_in_every_later_epoch(room, shuffled):
    cache, names = Model(room), data("a", 400)
    assert [cache.epoch(names, n if shuffled else None) for n in range(6)] == [0, *[room] * 5]


@pytest.mark.parametrize(("old", "new"), [(100, 100), (20_000, 100), (100, 400), (100, 20_000)])
def test_idle_entries_give_way_by_the_fourth_epoch(old, new):
    cache, names = Model(100), data("new", new)
    cache.epoch(data("old", old))
    assert [cache.epoch(names, n) for n in range(4)][-1] >= 90


def test_a_validation_set_takes_little_more_than_its_own_room():
    cache, train, validation = Model(200), data("train", 400), data("validation", 5)
    for epoch in range(4):
        order, hits = random.Random(epoch).sample(train, 400), 0
        for at in range(0, 400, 40):
            hits += cache.epoch(order[at : at + 40])
            validated = cache.epoch(validation)
        assert not epoch or (hits >= 180 and validated == 5)


def test_blocks_with_one_slot_do_not_keep_each_other_out():
    cache, names = Model(2), [name[:10] + "0" * 8 + name[18:] for name in data("new", 2)]
    cache.epoch(data("old", 2))
    assert [cache.epoch(names) for _ in range(4)] == [0, 0, 0, 2]

"""What a seekable file fetches and keeps, without any store."""

import random

import pytest

from asyncdata.storage.seekable import BLOCK, CAPACITY, BlockCache

MB = 1 << 20
NOISE = random.Random(0).randbytes(MB)
ZEROS = memoryview(bytes(MB))


class Store:
    """Without `data`, it has zeros. `open` has the bytes that each download has yet to give."""

    def __init__(self, size, data=None, piece=MB, **options):
        self.data, self.piece, self.asked, self.open = data, piece, [], {}
        self.fail = False
        self.cache = BlockCache(size, self._fetch, **options)

    @property
    def fetched(self):
        return sum(stop - start for start, stop in self.asked)

    def read(self, offset, size):
        buffer = bytearray(size)
        return buffer[: self.cache.readinto(offset, memoryview(buffer))]

    def _fetch(self, start, stop):
        self.asked.append((start, stop))
        self.open[download := Download(self, start, stop)] = stop - start
        return download


class Download:
    def __init__(self, store, at, stop):
        self.store, self.at, self.stop = store, at, stop

    def __next__(self):
        if self.store.fail:
            raise KeyboardInterrupt
        if not (size := min(self.store.piece, self.stop - self.at)):
            raise StopIteration
        self.at += size
        self.store.open[self] -= size
        return memoryview(self.store.data)[self.at - size : self.at] if self.store.data else ZEROS[:size]

    def close(self):
        del self.store.open[self]


@pytest.mark.quick_cases(12)
@pytest.mark.parametrize("seed", range(300))
def test_any_reads_give_the_right_bytes(seed):
    rng = random.Random(seed)
    data, capacity = NOISE[: rng.choice([1, 70_000, MB])], rng.choice([0, 30_000, 200_000, CAPACITY])
    store = Store(len(data), data, rng.choice([999, MB]), capacity=capacity, head=rng.choice([0, 100_000]))
    offset = 0
    for _ in range(150):
        offset = rng.choice([offset] * 6 + [offset + 9000, max(0, offset - 50), rng.randrange(len(data) + 9)])
        size = rng.choice([0, 1, 100, 9000, 9000, 150_000])
        store.fail = rng.random() < 0.03
        try:
            assert store.read(offset, size) == data[offset : offset + size]
        except KeyboardInterrupt:
            continue
        offset += size
    store.cache.close()
    assert not store.open
    assert all(0 <= start < stop <= len(data) for start, stop in store.asked)


def test_a_look_costs_a_block():
    store = Store(1000 * MB)
    for offset in 0, 500 * MB, 999 * MB, 0:
        store.read(offset, 100)
    assert store.fetched == 3 * BLOCK


@pytest.mark.parametrize(("head", "least", "most"), [(0, 16 * MB, CAPACITY), (16 * MB, 128 * MB, 193 * MB)])
def test_a_straight_read_has_several_ranges_in_flight_and_keeps_little(head, least, most):
    store = Store(600 * MB, head=head)
    for offset in range(0, 200 * MB, MB // 4):
        store.read(offset, MB // 4)
    assert least < sum(store.open.values()) <= most
    assert len(store.open) >= 4
    assert store.fetched == max(stop for _, stop in store.asked)
    assert len(store.asked) < 130
    before = len(store.asked)
    store.read(197 * MB, 1)
    assert len(store.asked) == before + 1


def test_a_parser_that_skips_leaves_no_download_behind():
    store = Store(100 * MB, piece=MB // 16, head=16 * MB)
    for offset in range(0, 100 * MB, 900_000):
        store.read(offset, 512)
        assert all(download.stop > offset for download in store.open)
    assert store.fetched == 100 * MB


@pytest.mark.parametrize("head", [0, 16 * MB])
def test_runs_in_turn_do_not_disturb_one_another(head):
    store = Store(400 * MB, head=head)
    for row in range(800):
        for start, size in (0, 8), (MB, MB // 4), (201 * MB, MB // 8), (301 * MB, MB // 16):
            store.read(start + row * size, size)
        assert sum(store.open.values()) <= CAPACITY
    assert store.fetched < 1.1 * 350 * MB
    assert len(store.asked) < 450


def test_a_file_that_fits_is_fetched_once_in_any_order():
    store, offsets = Store(16 * MB), list(range(0, 16 * MB, 4096))
    random.Random(0).shuffle(offsets)
    for offset in offsets:
        store.read(offset, 4096)
    assert store.fetched == 16 * MB
    assert len(store.asked) < len(offsets) / 10


def test_scattered_reads_of_a_large_file_stay_small_and_old_ones_are_dropped():
    store = Store(10_000 * MB, capacity=MB)
    for offset in [*range(0, 10_000 * MB, 20 * MB), 0]:
        store.read(offset, 4096)
    assert store.fetched == 501 * BLOCK


def test_expected_ranges_take_one_request_each():
    data, requests = bytes(range(256)) * 8192, []

    def fetch(start, stop):
        requests.append((start, stop))
        return (piece for piece in [memoryview(data)[start:stop]])

    cache, view = BlockCache(len(data), fetch), memoryview(bytearray(32768))
    cache.expect(ranges := [(1 << 17, 1 << 19), (1 << 20, 3 << 19)])
    for start, stop in ranges:
        for at in range(start, stop, len(view)):
            assert data[at : at + cache.readinto(at, view)] == view
    assert requests == ranges

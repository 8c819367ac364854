"""What `stats.slowdown` makes of the clocks, and that the clocks are those of the right threads."""

import sys
import threading
import time
from itertools import count
from types import SimpleNamespace

import pytest

import asyncdata as ad
from asyncdata.runtime import sizing, stalls
from asyncdata.runtime.sizing import ChunkSizer
from asyncdata.runtime.stalls import Clocks, read_clocks, stalled

START = Clocks(1, 5.0, 3.0, 10, {7: 2.0, 8: 9.0})


@pytest.mark.parametrize(
    ("running", "sleeps", "loader", "expected"),
    [
        (0.8, 1000, 0.5, 0.2),  # The loader also works without the GIL.
        (0.2, 1000, 0.1, 0.1),  # The step also waits for other things.
        (0.0, 1, 0.9, 0.0),  # It sleeps once, for its GPU.
        (0.0, 11, 0.9, 10 * sys.getswitchinterval()),
        (0.5, -10, 0.9, 0.5),  # The system counts no sleeps.
        (1.0, 0, 0.9, 0.0),
    ],
)
def test_a_stall_is_the_least_of_its_bounds(running, sleeps, loader, expected):
    threads = {7: 2.0 + loader / 2, 9: loader / 2}  # One has ended, and one is new.
    assert stalled(START, Clocks(1, 6.0, 3.0 + running, 10 + sleeps, threads)) == pytest.approx(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the clocks.")
def test_the_clocks_are_those_of_the_loaders_threads():
    def work(item):
        began = time.thread_time()
        while time.thread_time() < began + 0.02:
            pass
        return threading.get_native_id()

    with ad.Loader(ad.items([0]) | ad.map(work)) as loader:
        [thread] = loader
        clocks = read_clocks()
    assert clocks.loader[thread] >= 0.02
    assert threading.get_native_id() not in clocks.loader


@pytest.mark.parametrize(
    ("workers", "share", "advised"),
    [(0, 0.2, True), (0, 0.02, False), pytest.param(1, 0.2, False, marks=pytest.mark.slow)],
)
def test_a_worker_is_advised_if_steps_are_slowed(monkeypatch, workers, share, advised):
    ticks = count(1)

    def clocks():
        return Clocks(1, now := next(ticks), now * (1 - share), 1000 * now, {7: now})

    monkeypatch.setattr(stalls, "read_clocks", clocks)
    with ad.Loader(ad.items(range(10)), workers=workers) as loader:
        assert loader.stats().slowdown is None
        list(loader)
        loader._engine.stopwatch.waited = 0.0
        stats = loader.stats()
    assert stats.to_dict()["slowdown"] == pytest.approx(share / (1 - share))
    assert f"up to {stats.slowdown:.0%}" in repr(stats)
    assert ("workers=1" in stats.advice) == advised


def test_a_lap_counts_only_within_one_pass_and_thread(monkeypatch):
    readings = iter([START, START._replace(thread=2, wall=9.0), START, START._replace(wall=9.0)])
    monkeypatch.setattr(stalls, "read_clocks", readings.__next__)
    monkeypatch.setattr(stalls, "_EVERY", 0)
    stopwatch = ad.Loader(ad.items([0]))._engine.stopwatch
    stopwatch.stalls.begin()
    stopwatch.stalls.end()
    stopwatch.stalls.begin()
    stopwatch.stop()
    stopwatch.stalls.end()
    assert stopwatch.stalls.slowdown is None


def test_a_slow_loop_keeps_chunks_of_a_batch_within_the_bound_on_bytes(monkeypatch):
    monkeypatch.setattr(sizing, "time", SimpleNamespace(monotonic=count().__next__))
    light, heavy = ChunkSizer(batch=32), ChunkSizer(batch=32)
    light.record([0] * 8)
    assert light.size == 2  # A short look still costs little.
    for _ in range(20):
        light.record([0] * 8)
        heavy.record([bytes(sizing.MOST_BYTES // 5)] * 8)
    assert (light.size, heavy.size) == (32, 4)

"""Parsers take turns, and none holds up the others while it waits."""

import threading

import pytest

import asyncdata as ad
from asyncdata.runtime.signals import Signal
from asyncdata.runtime.threads import GilTurns, without_turn


def test_a_thread_that_waits_gives_up_its_turn_and_takes_it_again():
    turns, signal, events, inside = GilTurns(), Signal(), [], threading.Event()

    def wait():
        with turns.taken():
            inside.set()
            with without_turn():  # It may be nested.
                pass
            signal.block_until(lambda: events)
            events.append("woken")

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    inside.wait()
    with turns.taken():
        events.append("second")
        signal.notify()
    thread.join()
    assert events == ["second", "woken"]


@pytest.mark.parametrize("subclass", [False, True])
def test_a_users_parser_may_wait_for_another(tmp_path, subclass):
    both = threading.Barrier(2, timeout=30)

    def parse(file):
        both.wait()
        yield file.read()

    class Waiting(ad.Lines):
        def parse(self, line):
            both.wait()
            return line.encode()

    for name in "ab":
        (tmp_path / name).write_text(name)
    assert list(ad.read(tmp_path, Waiting() if subclass else parse, interleave=2)) == [b"a", b"b"]

"""A store whose host goes silent, and one that cannot give another connection."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta

import group_checks as checks
import pytest
import torch.distributed as dist
from group_checks import fresh, numbers
from group_jobs import ThreadJob, tcp_store

import asyncdata as ad
from asyncdata.loader.distributed import peers


@contextmanager
def link_to(port):
    """A port that leads to `port`, and an event after which nothing passes and nothing is closed."""
    listener, silent, over = socket.create_server(("127.0.0.1", 0)), threading.Event(), threading.Event()
    ends = {}

    def forward():
        while not silent.is_set():
            for end in select.select([listener, *ends], [], [], 0.01)[0]:
                if end is listener:
                    near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                    ends.update({near: far, far: near})
                elif not silent.is_set():
                    with suppress(OSError):
                        ends[end].sendall(end.recv(1 << 16))
        over.wait()
        for end in (listener, *ends):
            end.close()

    (thread := threading.Thread(target=forward, daemon=True)).start()
    try:
        yield listener.getsockname()[1], silent
    finally:
        silent.set()
        over.set()
        thread.join()


@pytest.mark.parametrize("timeout", [None, 1])
@pytest.mark.quick_cases(1)
def test_a_silent_store_ends_the_loop_and_leaves_the_whole_state(monkeypatch, timeout):
    for name in ("_LEAVE_SECONDS", "_LOOK_SECONDS"):
        monkeypatch.setattr(peers, name, 0.3)
    server, pipeline = tcp_store(), numbers(400)

    def work(member):
        steps = []
        with member.loader(pipeline, timeout=timeout, uneven="repeat") as loader:
            with pytest.raises(TimeoutError, match="store does not answer"):
                for batch in loader:
                    steps.append(batch)
                    if len(steps) == 3:
                        member.meet()
                        silent.set()
                        if not timeout:
                            loader._engine._run.peers.timeout = 1
            state = loader.state_dict()
        assert loader.state_dict() == state
        return steps, state

    with link_to(server.port) as (port, silent):
        results = ThreadJob(dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))).run(2, work)
    steps, state = min(results, key=lambda result: len(result[0]))
    seen = [n for batches, _ in results for batch in batches[: len(steps)] for n in batch]
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(state)
        assert sorted(seen + [n for batch in loader for n in batch]) == list(range(400))


def test_a_store_without_clone_serves():
    class Store:
        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            if name in ("clone", "wait"):
                raise AttributeError(name)
            return getattr(self.real, name)

    class Group:
        def __init__(self, real):
            self.rank, self.size = real.rank, real.size
            self.get_group_store = lambda: Store(real.get_group_store())

    def work(member):
        with ad.Loader(numbers(21), group=Group(member.group), uneven="repeat") as loader:
            return member.train(loader)

    assert fresh(ThreadJob().run(3, work)) == list(range(21))


def test_ranks_that_copy_no_lines_ask_the_store_for_the_whole_state(monkeypatch):
    monkeypatch.setattr(peers, "_MOST_COPIED_LINES", 0)
    checks.check_every_state(ThreadJob(dist.HashStore()), 4, numbers(13), uneven="repeat")

"""Two ways to run a function on each rank of a group: threads over a real store, and torchrun's processes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from itertools import count, islice

import torch
import torch.distributed as dist

import asyncdata as ad

PATIENCE = 60


@dataclass
class Member:
    group: dist.ProcessGroup
    meet: Callable[[], object]
    """Returns once every rank has called it."""

    @property
    def rank(self):
        return self.group.rank()

    def loader(self, pipeline, state=None, **options):
        loader = ad.Loader(pipeline, group=self.group, **options)
        if state:
            loader.load_state_dict(state)
        return loader

    def train(self, loader, most=None, together=True):
        """Each step's batch, and whether it was repeated."""
        steps = []
        for batch in islice(loader, most):
            if together:
                self.meet()
            steps.append((batch, loader.repeated))
        return steps


def tcp_store(**options):
    return dist.TCPStore(
        "127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=PATIENCE), **options
    )


class PlainGroup:
    def __init__(self, store, rank, size):
        self.get_group_store, self.rank, self.size = lambda: store, lambda: rank, lambda: size


# torch 2.6 tells the store only of a group that it has made itself.
group_on = dist.ProcessGroup if hasattr(dist.ProcessGroup, "get_group_store") else PlainGroup


class ThreadJob:
    def __init__(self, store=None):
        self.store = store or tcp_store()
        self._groups = {}

    def run(self, size, work):
        """What `work` returns on each rank."""
        store = dist.PrefixStore(str(size), self.store)
        groups = self._groups.setdefault(size, [group_on(store, rank, size) for rank in range(size)])
        barrier, results, errors = threading.Barrier(size, timeout=PATIENCE), [None] * size, []

        def serve(rank):
            try:
                results[rank] = work(Member(groups[rank], barrier.wait))
            except BaseException as error:
                errors.append(error)
                barrier.abort()

        threads = [threading.Thread(target=serve, args=[rank], daemon=True) for rank in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            self.__init__()  # Its ranks may be out of step for good.
            raise errors[0]
        return results


class ProcessJob:
    """Every process makes the same calls, and gets all the results. The ranks meet in an all-reduce."""

    def __init__(self):
        self._groups = {dist.get_world_size(): dist.group.WORLD}

    def run(self, size, work):
        if size not in self._groups:
            self._groups[size] = dist.new_group(range(size), timeout=timedelta(seconds=PATIENCE))
        result = work(member_of(self._groups[size])) if dist.get_rank() < size else None
        results = [None] * dist.get_world_size()
        dist.all_gather_object(results, result)
        return results[:size]


def member_of(group):
    steps = count()

    def meet():
        total = torch.tensor([step := next(steps)])
        dist.all_reduce(total, group=group)
        assert total.item() == step * group.size()

    return Member(group, meet)

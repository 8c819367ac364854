"""Seeds a worker's generators: the global ones, and those that users' functions have brought along.

A process has one set of them, so calls that are seeded for their item take turns. All other calls draw on
from wherever the generators stand, which differs between workers.
"""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeAlias

import numpy as np

from asyncdata.runtime.generators import Seedable, seedable
from asyncdata.runtime.pickling import global_name
from asyncdata.runtime.references import reachable
from asyncdata.runtime.torch_hooks import answer_worker_info, when_imported

Seed: TypeAlias = tuple[int, int]
"""A key for the stage, epoch and round, and an item's number among the stage's inputs in all lanes."""

_Captured: TypeAlias = tuple[Seedable, int]
"""With a salt from the state that it came with. So its own seed counts, and twins go on drawing alike."""

_MASK = (1 << 64) - 1
_MOST_PER_ITEM = 16
"""Further generators of a function are seeded once for each worker, as seeding takes time."""
_IDLE_SECONDS, _BUSY_SECONDS = 1.0, 60.0
"""How long one call may keep others waiting, if the process is idle meanwhile and if it is not."""

log = logging.getLogger("asyncdata")

_call: ContextVar[int | None] = ContextVar("call", default=None)
"""Within a user's function, its seed."""


def _bits(seed: Seed) -> int:
    bits = (seed[1] * 0x9E3779B97F4A7C15 + seed[0]) & _MASK
    bits = ((bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93) & _MASK
    bits = ((bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93) & _MASK
    return bits ^ (bits >> 32)


class _Turn:
    def __init__(self, saved: Sequence[tuple[Seedable, Any]] = ()) -> None:
        self.lock = threading.Lock()
        self.calls = 0
        self.saved = saved
        """The states that a stalled call has left, which are put back for it after each other call."""
        self.successor: _Turn | None = None


class Seeder:
    """There is one in a process. It does nothing until `start`, which only a worker calls."""

    def __init__(self) -> None:
        self.dataset: object = None
        """What `get_worker_info` gives as such."""
        self.waited: dict[int, float] = {}
        """By stage: the seconds for which its calls have waited for their turn, since that was taken."""
        self._globals: list[Seedable] = []
        self._captured: dict[int, list[_Captured]] = {}
        """By the id of their stage."""
        self._turn = _Turn()
        self._replacing = threading.Lock()
        self._own = self._latest = 0
        """The seed of the worker, and that of the latest call."""
        self._loading = False
        self._seeded_by_imports: list[Seedable] = []
        self._asked = 0
        """How often `get_worker_info` has been asked for a seed."""
        self._drawing: set[int] = set()
        """The stages whose calls for many items have been seen to draw."""

    def start(self, number: int, workers: int) -> None:
        def adopt_torch(torch: Any) -> None:
            answer_worker_info(torch, partial(self._describe, number, workers))
            self._adopt(torch.default_generator, "manual_seed", torch, torch.random)
            seeded = None
            while seeded != self._latest:  # Another thread may begin a call meanwhile.
                torch.default_generator.manual_seed(seeded := self._latest)

        self._adopt(random._inst, "seed", random, random._inst)
        self._adopt(np.random.mtrand._rand, "seed", np.random, np.random.mtrand)
        when_imported("torch", adopt_torch)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Round the loading of users' code, whose imports may seed all workers alike."""
        self._loading = True
        try:
            yield
        finally:
            self._loading = False

    def seed_worker(self, keep_seeded: bool) -> None:
        """After loading. With `keep_seeded`, a global generator that an import has seeded is left to itself,
        as the order of a `stream` may depend on it.
        """
        if keep_seeded:
            self._globals = [each for each in self._globals if each not in self._seeded_by_imports]
        # A seed that could be derived again would repeat its draws after each resume.
        self._own = secrets.randbits(64)
        self._seed(self._own, ())

    def capture(self, roots: Mapping[int, object], sources: Iterable[object] = ()) -> None:
        """Find the generators that each stage's code refers to, by the stage's id, and seed the new ones.

        Those of `sources` are left alone. They may decide an order, which all lanes must find the same.
        """
        spared = {id(each.generator) for source in sources for each in _generators(source)}
        known = {
            id(each.generator): (each, salt) for found in self._captured.values() for each, salt in found
        }
        self._captured, self._drawing = {}, set()
        for stage, root in roots.items():
            found = self._captured[stage] = []
            for each in _generators(root):
                if id(each.generator) in spared:
                    continue
                if id(each.generator) not in known:
                    known[id(each.generator)] = each, (salt := each.salt())
                    each.seed(self._own ^ salt)
                found.append(known[id(each.generator)])

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call a user's function that has no seed of its own."""
        token = _call.set(self._own)
        try:
            return fn(*args)
        finally:
            _call.reset(token)

    async def acall(self, fn: Callable[..., Any], *args: Any) -> Any:
        _call.set(self._own)  # The task makes only such calls, and takes its context with it.
        return await fn(*args)

    def call_seeded(self, stage: int, seed: Seed, fn: Callable[..., Any], *args: Any) -> Any:
        """Call a user's function alone, with the generators seeded for its item."""
        turn, token = self._take_turn(stage), _call.set(bits := _bits(seed))
        try:
            self._seed(bits, self._captured.get(stage, ()))
            return fn(*args)
        finally:
            _call.reset(token)
            self._end_turn(turn)

    def call_in_bulk(
        self, stage: int, seed: Callable[[int], Seed], fn: Callable[..., Any], items: list[Any], first: int
    ) -> list[Any]:
        """How items are grouped depends on timing. So once `fn` has drawn, it gets them one at a time."""
        if len(items) > 1 and stage not in self._drawing:
            results, drew = self.call_seeded(stage, seed(first), self._watch, stage, fn, items)
            if not drew:
                return list(results)
            self._drawing.add(stage)
        calls = (self.call_seeded(stage, seed(index), fn, [item]) for index, item in enumerate(items, first))
        return [result for results in calls for result in results]

    def current_seed(self) -> int:
        """That of the call under way."""
        return _call.get() or 0

    def _watch(self, stage: int, fn: Callable[..., Any], items: list[Any]) -> tuple[Any, bool]:
        bits, asked, captured = self._latest, self._asked, self._captured.get(stage, [])[:_MOST_PER_ITEM]
        results = fn(items)
        generators = [*self._globals, *(each for each, _ in captured)]
        after = [each.draw() for each in generators]
        self._seed(bits, captured)
        return results, asked != self._asked or after != [each.draw() for each in generators]

    def _seed(self, bits: int, captured: Sequence[_Captured]) -> None:
        self._latest = bits
        for each in self._globals:
            each.seed(bits)
        for each, salt in captured[:_MOST_PER_ITEM]:
            each.seed(bits ^ salt)

    def _describe(self, number: int, workers: int) -> dict[str, Any] | None:
        if (bits := _call.get()) is None:
            return None
        self._asked += 1
        return {"id": number, "num_workers": workers, "seed": bits, "dataset": self.dataset}

    def _adopt(self, generator: object, name: str, *holders: Any) -> None:
        """Seed a global generator for each item, until a `stream` or a `@stage` seeds it by this function.

        Their draws may decide the order of the data, which other lanes and a resume must find the same.
        """
        adopted, seed = seedable(generator), getattr(holders[0], name)
        assert adopted
        self._globals = [*self._globals, adopted]

        @wraps(seed)
        def noticing(*args: Any, **options: Any) -> Any:
            if self._loading:
                self._seeded_by_imports.append(adopted)
            elif _call.get() is None and any(each is adopted for each in self._globals):
                turn = self._take_turn()
                self._globals = [each for each in self._globals if each is not adopted]
                self._end_turn(turn)
            return seed(*args, **options)

        for holder in holders:
            setattr(holder, name, noticing)

    def _take_turn(self, stage: int = 0) -> _Turn:
        while True:
            turn = self._turn
            if turn.lock.acquire(False) or self._timed_wait(turn, stage):
                if turn is self._turn:
                    turn.calls += 1
                    return turn
                turn.lock.release()

    def _timed_wait(self, turn: _Turn, stage: int) -> bool:
        start, taken = time.perf_counter(), self._wait_for(turn)
        self.waited[stage] = self.waited.get(stage, 0.0) + time.perf_counter() - start
        return taken

    def _wait_for(self, turn: _Turn) -> bool:
        """A call may be waiting for another stage. If it seems to be, the others go on without it."""
        calls, began = turn.calls, time.monotonic()
        while turn is self._turn and turn.calls == calls:
            used = time.process_time()
            if turn.lock.acquire(timeout=_IDLE_SECONDS):
                return True
            idle = time.process_time() - used < _IDLE_SECONDS / 20
            with self._replacing:
                stalled = idle or time.monotonic() - began > _BUSY_SECONDS
                if stalled and turn is self._turn and turn.calls == calls:
                    log.info("A call has stalled, and others go on beside it. Their draws may not repeat.")
                    captured = [each for found in self._captured.values() for each, _ in found]
                    saved = [(each, each.state()) for each in [*self._globals, *captured]]
                    self._turn = turn.successor = _Turn(saved)
        return False

    def _end_turn(self, turn: _Turn) -> None:
        if turn.successor:
            turn.successor.saved = ()
        else:
            for each, state in turn.saved:
                each.restore(state)
        turn.lock.release()


def _generators(root: object) -> Iterable[Seedable]:
    """Without the global ones, and without a bit generator that is seeded through its `RandomState`."""
    found = [each for each in map(seedable, reachable(root)) if each]
    legacy = [each.generator for each in found if isinstance(each.generator, np.random.RandomState)]
    covered = {id(each._bit_generator) for each in legacy}
    return [each for each in found if id(each.generator) not in covered and not global_name(each.generator)]


seeder = Seeder()

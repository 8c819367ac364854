"""Random numbers for one call, from the item's place."""

import importlib.util
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from asyncdata.order.randomness import derive
from asyncdata.runtime.functions import is_async
from asyncdata.runtime.seeds import Seed, seeder

ONLY_STAGE = 0
"""Stands for the stage in a process of `executor="process"`, which has no other."""


@dataclass(frozen=True)
class Seeded:
    fn: Callable[..., Any]
    argument: Callable[[Seed], Any] | None
    """Makes a second argument for `fn`."""
    stage: int | None
    """The id of the stage, if the process's generators are seeded for each call."""
    seed_globals: bool
    """The option, which also seeds those that a source has seeded, and gives numbers of its own."""

    def function(self) -> Callable[[Any, Seed], Any]:
        return self._await if is_async(self.fn) else self._call

    def _call(self, item: Any, seed: Seed) -> Any:
        extra = [self.argument(seed)] if self.argument else []
        if self.stage is None:
            return self.fn(item, *extra)
        if self.seed_globals:
            return seeder.call_seeded(self.stage, seed, self._with_globals, seed, item, *extra)
        return seeder.call_seeded(self.stage, seed, self.fn, item, *extra)

    def _with_globals(self, seed: Seed, *args: Any) -> Any:
        _seed_globals(seed)
        return self.fn(*args)

    async def _await(self, item: Any, seed: Seed) -> Any:
        return await self._call(item, seed)


def generator(seed: Seed) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed))


def with_seed(fn: Callable[[Any, Seed], Any], seed: Callable[[int], Seed]) -> Callable[[Any, int], Any]:
    """The same function, for an item and its index."""

    async def awaiting(item: Any, index: int) -> Any:
        return await fn(item, seed(index))

    return awaiting if is_async(fn) else lambda item, index: fn(item, seed(index))


def _seed_globals(seed: Seed) -> None:
    # All three are Mersenne twisters, which one seed would make draw alike.
    random.seed(derive("python", seed))
    np.random.seed(divmod(derive("numpy", seed), 1 << 32))
    if torch := _torch():
        torch.default_generator.manual_seed(derive("torch", seed))


@cache
def _torch() -> Any:
    """Imported now, or a function that imports it itself would find it unseeded once."""
    return importlib.util.find_spec("torch") and importlib.import_module("torch")

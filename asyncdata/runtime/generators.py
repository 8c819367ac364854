"""The random generators of Python, NumPy and torch, behind one interface."""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

_LOW = (1 << 32) - 1


@dataclass(frozen=True, slots=True)
class Seedable:
    generator: Any
    seed: Callable[[int], object]
    """Takes 64 bits."""
    draw: Callable[[], object]
    state: Callable[[], Any]
    restore: Callable[[Any], object]

    def salt(self) -> int:
        """64 bits that stand for its present state."""
        state = self.state()
        data = pickle.dumps(state.tolist() if hasattr(state, "tolist") else state, protocol=4)
        return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def seedable(value: Any) -> Seedable | None:
    """`value`, if it is a generator. NumPy's `Generator` has no state but that of its bit generator."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Seedable(value, value.seed, value.random, value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState):
        seed, state = partial(_seed_legacy, value), partial(value.get_state, legacy=False)
        return Seedable(value, seed, value.random, state, value.set_state)
    if issubclass(kind, np.random.BitGenerator):
        state, restore = partial(getattr, value, "state"), partial(setattr, value, "state")
        return Seedable(value, partial(_seed_bits, value), value.random_raw, state, restore)
    torch: Any = sys.modules.get("torch")
    if kind is getattr(torch, "Generator", None):

        def draw() -> Any:
            return torch.randint(1 << 62, (), generator=value, device=value.device).item()

        return Seedable(value, value.manual_seed, draw, value.get_state, value.set_state)
    return None


def _seed_legacy(generator: Any, bits: int) -> None:
    # torch fills its Mersenne twister from the low half in the same way, and would draw alike.
    if type(generator._bit_generator) is np.random.MT19937:
        generator.seed(bits >> 32)
    else:
        generator.set_state(type(generator._bit_generator)(bits).state)


def _seed_bits(generator: Any, bits: int) -> None:
    if type(generator) is np.random.PCG64:  # The default. Building another takes eight times as long.
        state: Any = {"state": bits << 64 | bits, "inc": (bits & _LOW) << 65 | bits << 1 | 1}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        generator.state = type(generator)(bits).state

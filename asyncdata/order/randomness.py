"""Counter-based random numbers.

Saved states depend on every bit of these functions, so they must never change. That is also why order
is never decided by NumPy's generators, whose streams may differ between releases.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]

_MASK = (1 << 64) - 1
_WORDS = struct.Struct("<32I")
_FEISTEL_ROUNDS = 8
_SMALL = 4096  # A network over few bits mixes badly, and sorting so few is cheap.


def derive(*labels: Any) -> int:
    """A 64-bit key from JSON values."""
    return int.from_bytes(hashlib.blake2b(json.dumps(labels).encode(), digest_size=8).digest(), "big")


def order_keys(seed: int, epoch: int, outer: Sequence[int], rounds: Sequence[int]) -> list[int]:
    """`derive(seed, epoch, (*outer, round), "order")` for each round. Most of its time goes into the JSON."""
    text = json.dumps((seed, epoch, (*outer, None), "order")).replace("null", "%d").encode()
    return [int.from_bytes(hashlib.blake2b(text % round, digest_size=8).digest(), "big") for round in rounds]


def draw(key: int | NDArray[np.uint64], counters: NDArray[np.integer[Any]]) -> NDArray[np.uint64]:
    """64 random bits for each counter: the SplitMix64 sequence that starts at `key`."""
    bits = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[np.uint64] = bits ^ (bits >> np.uint64(31))
    return mixed


def uniform(key: int, counter: int) -> float:
    """One number of the same sequence, from 0 up to 1."""
    bits = (counter * 0x9E3779B97F4A7C15 + key) & _MASK
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
    return ((bits ^ (bits >> 31)) >> 11) / (1 << 53)


def uniforms(key: int, counter: int) -> Callable[[], float]:
    """Up to 32 numbers from 0 up to 1 for one counter, one at each call. One hash is quicker than several
    steps of `uniform`.
    """
    words = _WORDS.unpack(hashlib.shake_128(b"%d %d" % (key, counter)).digest(_WORDS.size))
    return map((2.0**-32).__mul__, words).__next__


def permutations(keys: Sequence[int], size: int) -> Ints:
    """A row with all of `permute`'s order for each key."""
    if size > _SMALL:
        return np.array([permute(key, size, np.arange(size)) for key in keys])
    return np.argsort(draw(np.array(keys, np.uint64)[:, None], np.arange(size)), axis=1, kind="stable")


def permute(key: int, size: int, places: Ints) -> Ints:
    """What stands at `places` in a random permutation of `range(size)`, without building it.

    A Feistel network permutes the next even power of two; results beyond `size` go through it again.
    """
    if size <= _SMALL:
        return np.argsort(draw(key, np.arange(size)), kind="stable")[places]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = draw(key, np.arange(1, _FEISTEL_ROUNDS + 1)).tolist()
    values = places.astype(np.uint64)
    unsettled = np.arange(len(values))
    while len(unsettled):
        left, right = values[unsettled] >> half, values[unsettled] & mask
        for round_key in keys:
            left, right = right, left ^ (draw(round_key, right) & mask)
        values[unsettled] = (left << half) | right
        unsettled = unsettled[values[unsettled] >= size]
    return values.astype(np.int64)

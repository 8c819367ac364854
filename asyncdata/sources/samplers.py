"""The order that a sampler gives, made to depend on nothing but a key and the epoch.

Every lane works out the whole order and takes its share, so a state fits any world size. The sampler is
copied, and the copy gets seeded generators. The global generators belong to the training loop, which may be
drawing from them at any time, so a sampler that uses them is run in a process of its own.
"""

import copy
import hashlib
import os
import pickle
import random
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import index as as_index
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from asyncdata.errors import Error, brief
from asyncdata.order.randomness import Ints, derive
from asyncdata.order.shares import spread
from asyncdata.runtime.torch_hooks import imported
from asyncdata.sources.digest import digest
from asyncdata.sources.tables import is_a, is_array, reader

Indexes: TypeAlias = Ints | list[list[int]]
"""An epoch's indexes, or its batches of them."""

_REPLICAS = ("num_replicas", "world_size", "num_processes", "_num_replicas", "_world_size")
_CHILD = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m.serve()"

_turn = threading.Lock()


def is_sampler(value: Any) -> bool:
    """torch's `BatchSampler` is a `Sampler` too."""
    return is_a(value, "torch", "Sampler")


def is_fixed(sampler: Any) -> bool:
    """Whether it is known to give the same order in every pass and process."""
    return _is_known(sampler) and all(
        _is_listed(part) or type(part).__name__ in ("SequentialSampler", "BatchSampler")
        for part in _nested(sampler)
    )


@dataclass(frozen=True)
class SeededSampler:
    sampler: Any
    uses_globals: bool
    _contents: dict[bytes | None, str] = field(default_factory=dict, compare=False)
    _lengths: dict[tuple[int, int], int] = field(default_factory=dict, compare=False)
    """Both remember their latest answer, as a draw may take seconds."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SeededSampler, (self.sampler, self.uses_globals)

    @classmethod
    def of(cls, sampler: Any) -> "SeededSampler":
        """Check a user's sampler, in the user's own thread."""
        iterable = hasattr(sampler, "__iter__") and not isinstance(sampler, Iterator | set | frozenset | str)
        if not (iterable and hasattr(sampler, "__len__")):
            raise TypeError(
                "items' sampler must have a len() and give its indexes in order, anew in each epoch, as a "
                f"torch sampler or a list does. It cannot be {brief(sampler)}."
            )
        for part in _nested(sampler):
            for name in _REPLICAS:
                if isinstance(count := _attributes(part).get(name), int) and count > 1:
                    raise ValueError(
                        f"This {type(part).__name__} splits the data among ranks ({name}={count}), and so "
                        "does the loader, which would lose samples. Use shuffle=True instead, or a sampler "
                        "over all the data."
                    )
        return cls(sampler, not _is_known(sampler) and _uses_globals(sampler))

    def content(self) -> str:
        """A digest of one order, which tells this sampler, as it stands, from others."""
        key = hashlib.blake2b(_request(self.sampler, 0, 0)).digest() if self.uses_globals else None
        if key is None or key not in self._contents:
            order = self._draw(0, 0)
            self._contents.clear()
            self._contents[key] = digest([len(order), *(order[place] for place in spread(len(order)))])
        return self._contents[key]

    def length(self, key: int, epoch: int) -> int:
        """Of one epoch's order. Only a known sampler has the same in all."""
        if _is_known(self.sampler):
            return len(self.sampler)
        if (key, epoch) not in (lengths := self._lengths):
            count = len(self._draw(key, epoch))
            self._lengths.clear()
            lengths[key, epoch] = count
        return lengths[key, epoch]

    def order(self, key: int, epoch: int, size: int) -> Indexes:
        """The indexes of one epoch, checked against data of this size. It blocks."""
        order = self._draw(key, epoch)
        flat = np.array([index for batch in order for index in batch]) if isinstance(order, list) else order
        if len(wrong := flat[(flat < 0) | (flat >= size)]):
            raise IndexError(f"The sampler gave the index {wrong[0]}, but the data has {size:,} items.")
        if not self.uses_globals:
            with _turn:
                _set_epoch(self.sampler, epoch)  # As its owner expects to find it.
        return order

    def _draw(self, key: int, epoch: int) -> Indexes:
        order = None
        if not self.uses_globals:
            with _turn:
                order = _repeatable_order(self.sampler, key, epoch, seed_globals=False)
        if order is None:  # It may also turn to the global generators only in a later epoch.
            order = _in_child(self.sampler, key, epoch)
        if order is None:
            raise Error(
                f"This {type(self.sampler).__name__} gives another order each time, so ranks would disagree "
                "and a resume would lose samples. Let it draw from a generator that it keeps as an "
                "attribute, or seed its draws with the number that its set_epoch is given."
            )
        return order


def _is_listed(sampler: Any) -> bool:
    return is_array(sampler) or reader(sampler) is not None


def _is_known(sampler: Any) -> bool:
    """Whether it is a sequence or torch's own, which draw only from their `generator`."""
    return all(
        _is_listed(part) or type(part).__module__ == "torch.utils.data.sampler" for part in _nested(sampler)
    )


def _attributes(sampler: Any) -> dict[str, Any]:
    return {} if _is_listed(sampler) else getattr(sampler, "__dict__", {})


def _is_inner(name: str, value: Any) -> bool:
    return is_sampler(value) or (name.endswith("sampler") and hasattr(value, "__iter__"))


def _nested(sampler: Any) -> Iterator[Any]:
    """It, and the samplers that it wraps."""
    yield sampler
    for name, value in _attributes(sampler).items():
        if _is_inner(name, value):
            yield from _nested(value)


def _set_epoch(sampler: Any, epoch: int) -> None:
    for part in reversed(list(_nested(sampler))):  # A wrapper has the last word.
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def _seeded(sampler: Any, key: int) -> Any:
    """A copy with generators of its own, and with its own lists, which it may shuffle in place."""
    if _is_listed(sampler):
        return sampler
    new, torch = copy.copy(sampler), imported("torch")
    for name, value in _attributes(sampler).items():
        seed = derive(key, name)
        if _is_inner(name, value):
            value = _seeded(value, seed)
        elif torch and isinstance(value, torch.Generator):
            value = torch.Generator(value.device).manual_seed(seed)
        elif torch and name == "generator" and value is None and _has_torchs_generator(sampler):
            value = torch.Generator().manual_seed(seed)
        elif isinstance(value, np.random.Generator):
            value = np.random.Generator(np.random.PCG64(seed))
        elif isinstance(value, np.random.RandomState):
            value = np.random.RandomState(divmod(seed, 1 << 32))
        elif isinstance(value, random.Random):
            value = random.Random(seed)
        elif not _is_known(sampler):
            value = _reorderable(value)
        vars(new)[name] = value
    return new


def _has_torchs_generator(sampler: Any) -> bool:
    return is_a(sampler, "torch", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


def _reorderable(value: Any, depth: int = 2) -> Any:
    """A copy of lists of indexes, and of groups of them, but not of the samples in a list of data."""
    if depth and type(value) is list:
        return [_reorderable(part, depth - 1) for part in value]
    if depth == 2 and isinstance(value, dict):
        groups = copy.copy(value)
        groups.update({name: _reorderable(part, 1) for name, part in value.items()})
        return groups
    return value.copy() if type(value) is np.ndarray and value.ndim == 1 else value


def _repeatable_order(sampler: Any, key: int, epoch: int, seed_globals: bool) -> Indexes | None:
    """The order, or None if it comes out differently once the sampler has been used."""

    def run(original: Any) -> tuple[Any, Indexes]:
        if seed_globals:
            _seed_globals(key)
        used = _seeded(original, key)
        _set_epoch(used, epoch)
        return used, _indexes(used)

    used, order = run(sampler)
    if _is_known(sampler):
        return order
    # It may count its passes, or build each epoch on the last. Its lists are new in each pass.
    later = _seeded(sampler, key)
    for part, old in zip(_nested(later), _nested(used), strict=False):
        _attributes(part).update({name: n for name, n in _attributes(old).items() if type(n) is int})
    if not seed_globals:
        _set_epoch(later, epoch)
    again = run(later)[1]
    same = order == again if isinstance(order, list) else np.array_equal(order, again)
    return order if same else None


def _indexes(sampler: Any) -> Indexes:
    count = len(sampler)
    given = sampler.tolist() if is_array(sampler) else list(islice(sampler, count + 1))
    if len(given) != count:
        found = "more" if len(given) > count else f"{len(given):,}"
        raise Error(f"The sampler's len() is {count:,}, but it gave {found} items. The two must agree.")
    try:
        if given and (isinstance(given[0], list) or getattr(given[0], "ndim", 0)):
            return [list(_whole(batch)) for batch in given]
        return np.fromiter(_whole(given), np.int64, count)
    except TypeError as error:
        raise TypeError(f"The sampler must give whole numbers, or lists of them: {error}.") from None


def _whole(indexes: Sequence[Any]) -> Iterator[int]:
    if len(indexes) and isinstance(indexes[0], bool):
        raise TypeError("a mask's indexes are np.flatnonzero(mask)")
    return map(as_index, indexes)


def _global_states() -> tuple[Any, Any, Any]:
    torch = imported("torch")
    return random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state().tolist()


def _uses_globals(sampler: Any) -> bool:
    """Try one epoch, and put back what it has drawn."""
    before = python, numpy, tensors = _global_states()
    try:
        used = _seeded(sampler, 0)
        _set_epoch(used, 0)
        _indexes(used)
    finally:
        after = _global_states()
        if python_drawn := after[0] != python:
            random.setstate(python)
        if numpy_drawn := pickle.dumps(after[1]) != pickle.dumps(before[1]):
            np.random.set_state(numpy)
        if (torch_drawn := after[2] != tensors) and tensors:
            torch = sys.modules["torch"]
            torch.set_rng_state(torch.tensor(tensors, dtype=torch.uint8))
    return bool(python_drawn or numpy_drawn or torch_drawn)


def _seed_globals(key: int) -> None:
    random.seed(derive("python", key))
    np.random.seed(divmod(derive("numpy", key), 1 << 32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(derive("torch", key))


def _request(sampler: Any, key: int, epoch: int) -> bytes:
    try:
        return bytes(pickle.dumps(sys.path) + cloudpickle.dumps((sampler, key, epoch)))
    except Exception as error:
        raise Error(
            "A sampler that draws from the global generators runs in a process of its own, and this one "
            f"cannot be sent there: {error}. Let it draw from a generator that it keeps as an attribute."
        ) from error


def _in_child(sampler: Any, key: int, epoch: int) -> Indexes | None:
    environment = {**os.environ, "PYTHONHASHSEED": "0"}  # All ranks need one order of its sets.
    child = subprocess.run(
        [sys.executable, "-c", _CHILD],
        input=_request(sampler, key, epoch),
        capture_output=True,
        env=environment,
        start_new_session=True,  # A signal to the job must not fail a loader that is still being read.
        check=False,
    )
    if child.returncode:
        raise Error(f"The sampler failed in its process:\n{child.stderr.decode(errors='replace')[-2000:]}")
    order: Indexes | None = pickle.loads(child.stdout)
    return order


def serve() -> None:
    """The child's side of `_in_child`."""
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # The sampler may print.
        sampler, key, epoch = pickle.load(sys.stdin.buffer)
        pickle.dump(_repeatable_order(sampler, key, epoch, seed_globals=True), reply)

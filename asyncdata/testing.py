"""Checks for your own pipelines."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import islice, zip_longest
from pathlib import PurePath
from typing import Any

import numpy as np

from asyncdata import checks
from asyncdata.errors import Error
from asyncdata.loader import Loader
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, Part, operator
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.pipeline.upstream import Upstream, at
from asyncdata.sources.stream import Stream

__all__ = ["ResumeError", "check_resume"]

_DEEPER = 64
"""An earlier stage may give many items for each batch, so it is followed this many times as far."""
_FEW_POINTS = 8


class ResumeError(Error, AssertionError):
    """What `check_resume` found.

    Attributes:
        stage: The first stage whose output is wrong, as it would be printed.
        lanes: The number of lanes.
        step: The batches delivered before the save, or None if the fault needs no resume.
    """

    stage: str
    lanes: int
    step: int | None


def check_resume(
    pipeline: Pipeline[Any],
    *,
    lanes: Iterable[int] = (1, 2, 3),
    steps: int = 50,
    seed: int = 0,
    workers: int = 0,
) -> None:
    """Resume `pipeline` from every save point, and raise `ResumeError` at the first that is not exact.

    It runs the pipeline about `steps` times for each number of lanes, so give it a little data. Arrays and
    tensors are compared by their bytes, and other objects by their fields. `ordered=False` is ignored.

    Args:
        pipeline: What to check.
        lanes: The numbers of lanes to try.
        steps: How many batches to look at.
        seed: The loader's seed.
        workers: The loader's workers, which `seed_globals` needs.
    """
    node, steps = node_of(pipeline), checks.whole("steps", steps)
    if node.live:
        raise ValueError(
            "check_resume runs a pipeline many times, which would use up a live stream. Check its stages "
            "after asyncdata.items(samples)."
        )
    for count in [lanes] if isinstance(lanes, int) else lanes:
        trial = _Trial(checks.whole("lanes", count), seed, workers)
        for source in (each for each in node.nodes() if not each.inputs):
            if problem := trial.split_fault(source, _DEEPER * steps):
                raise _error(source, count, None, problem)
        if found := trial.resume_fault(node, steps, steps):
            suspects = (
                each for each in node.nodes() if each is not node and not isinstance(each.operator, Part)
            )
            faulty = (
                each
                for each in suspects
                if trial.resume_fault(each, steps, steps)
                or trial.resume_fault(each, _DEEPER * steps, _FEW_POINTS)
            )
            raise _error(next(faulty, node), count, *found)


def _error(culprit: Node, lanes: int, step: int | None, problem: str) -> ResumeError:
    stage = repr(culprit.operator)
    error = ResumeError(f"With lanes={lanes}, {problem} The first stage to go wrong is {stage}.")
    error.stage, error.lanes, error.step = stage, lanes, step
    return error


@operator
class _InOrder(Operator):
    """Earlier stages keep their order for one that replays."""

    name = "check_resume"
    kind = Kind.BUFFERING

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        async for items in source:
            yield source.output(items, at(range(source.count - len(items) + 1, source.count + 1)))


@dataclasses.dataclass(frozen=True)
class _Trial:
    lanes: int
    seed: int
    workers: int

    def split_fault(self, source: Node, most: int) -> str | None:
        if self.lanes == 1 or not isinstance(source.operator, Stream):
            return None
        try:
            with self._loader(source, 1) as whole, self._loader(source, self.lanes) as split:
                one, many = (Counter(map(_digest, islice(each, most))) for each in (whole, split))
        except Error:  # It may be read unsplit. If not, running the whole pipeline tells.
            return None
        if one.total() == most or one == many:
            return None
        return f"{(many - one).total()} items come too often, and {(one - many).total()} are lost."

    def resume_fault(self, node: Node, steps: int, points: int) -> tuple[int | None, str] | None:
        with self._loader(node, self.lanes) as loader:
            wanted, states = [], [loader.state_dict()]
            try:
                for batch in islice(loader, steps):
                    wanted.append(_digest(batch))
                    states.append(loader.state_dict())
            except Error as error:
                return None, f"it cannot run: {error}"
        with self._loader(node, self.lanes) as loader:
            for step in range(0, len(states), max(1, len(wanted) // points)):
                loader.load_state_dict(states[step])
                run = f"a resume after {step} batches" if step else "a second run"
                try:
                    found = list(map(_digest, islice(loader, steps - step)))
                except Exception as error:
                    return step or None, f"{run} raises {type(error).__name__}: {error}"
                for number, (ours, theirs) in enumerate(zip_longest(found, wanted[step:]), step + 1):
                    if ours != theirs:
                        return step or None, f"{run} differs from the first run at batch {number}."
        return None

    def _loader(self, node: Node, lanes: int) -> Loader[Any]:
        pipeline = Pipeline[Any](Node(_InOrder(), (node,)))
        return Loader(pipeline, seed=self.seed, workers=self.workers, lanes=lanes, world_size=1)


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(repr(_plain(value)).encode(errors="backslashreplace"), digest_size=16).digest()


def _plain(value: Any) -> Any:
    """Nested lists whose repr is the same for equal values."""
    if isinstance(value, bytes | bytearray):
        return hashlib.blake2b(value).digest()
    if isinstance(value, Mapping):
        return sorted(([repr(key), _plain(part)] for key, part in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_digest, value))
    if hasattr(value, "detach") and hasattr(value, "numpy"):  # NumPy lacks some of torch's float types.
        value = (value.double() if value.is_floating_point() else value).detach().cpu().numpy()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return [
            str(array.dtype),
            array.shape,
            _plain(array.tolist() if array.dtype.hasobject else array.tobytes()),
        ]
    if dataclasses.is_dataclass(value):
        return [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, str | int | float | Enum | type | PurePath) or callable(value):
        return value
    if hasattr(value, "__dict__") or " at 0x" in repr(value):
        return [type(value).__name__, _plain(value.__getstate__())]
    return value

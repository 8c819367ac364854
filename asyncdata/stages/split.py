"""Disjoint parts of a stream, such as training and validation."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar, overload

import numpy as np

from asyncdata import checks
from asyncdata.errors import brief, warn
from asyncdata.order.randomness import derive, draw
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Keeping
from asyncdata.pipeline.skip import skips
from asyncdata.pipeline.upstream import Upstream, at
from asyncdata.runtime.functions import around
from asyncdata.sources.stream import Stream
from asyncdata.stages.map import Measure, Resource, check_resource
from asyncdata.stages.take import Deal

K = TypeVar("K")

_RANGE = 1 << 53


@overload
def split(
    weights: Mapping[K, float],
    *,
    key: Callable[..., Any] | None = None,
    seed: int = 0,
    by_place: bool = False,
    resource: Resource | None = None,
) -> dict[K, Keeping]: ...
@overload
def split(
    weights: Sequence[float],
    *,
    key: Callable[..., Any] | None = None,
    seed: int = 0,
    by_place: bool = False,
    resource: Resource | None = None,
) -> list[Keeping]: ...
def split(
    weights: Any,
    *,
    key: Callable[..., Any] | None = None,
    seed: int = 0,
    by_place: bool = False,
    resource: Resource | None = None,
) -> Any:
    """One filtering stage for each weight. Every item passes exactly one, in any epoch and on any lanes.

    Args:
        weights: A list, or a dict by name. The sizes of the parts follow them approximately.
        key: Gives the text, bytes or number, or tuple of them, whose hash decides.
        seed: Another seed gives another split. The loader's seed does not.
        by_place: Instead of a key, let the item's place in the whole stream decide. Every part then needs
            the very same input, in every run, and nothing before may shuffle, repeat or skip.
        resource: As in `map`, for `key`.
    """
    if check_resource("split's resource", resource) and key is None:
        raise TypeError("split's resource is for key=, and it has been given none.")
    if key is None and not by_place:
        raise ValueError(
            "split needs key=, a function that gives an item's id or text. by_place=True splits without one, "
            "and loads the states that were saved so. But then held-out items move into other parts once "
            "a file is added, or when one part has a filter or an interleave that the others lack."
        )
    if key is not None and by_place:
        raise ValueError("split takes key= or by_place=True, not both.")
    shares = checks.shares("split's weights", weights.values() if isinstance(weights, Mapping) else weights)
    if key is not None:
        checks.function("split's key", key)
    seed = checks.whole("split's seed", seed, least=None)
    stages = []
    for part in range(len(shares)):
        whole = _Split(shares, part, key, seed)
        stages.append(
            Keeping(
                Deal(whole=whole)
                if key is None
                else Measure(around(key, None, partial(_hash, seed)), resource=resource, whole=whole),
                whole,
            )
        )
    return dict(zip(weights, stages, strict=True)) if isinstance(weights, Mapping) else stages


@operator
class _Split(Operator):
    name = "split"
    kind = Kind.SELECTING
    weights: tuple[float, ...]
    part: int
    key: Callable[[Any], Any] | None = None
    seed: int = 0

    def check(self, source: Node) -> None:
        for earlier in source.operators() if self.key is None else ():
            if earlier.random or earlier.kind is Kind.REPEATING or skips(earlier):
                raise ValueError(
                    f"split by place cannot follow {earlier!r}, which changes places: an item would fall "
                    "in several parts. Pass key=, or split first."
                )
            if isinstance(earlier, Stream):
                warn("split by place needs a stream with the same order in every pass. Otherwise pass key=.")

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        edges = [0, *(round(edge / math.fsum(self.weights) * _RANGE) for edge in accumulate(self.weights))]
        edges = [_RANGE if edge == edges[-1] else edge for edge in edges]
        source.count_from(state or 0)
        async for items in source:
            first = source.count - len(items)
            if self.key is None:
                bits = draw(derive("split", self.seed), np.arange(first, source.count) * ctx.lanes + ctx.lane)
            else:
                bits, items = np.array([bits for bits, _ in items], np.uint64), [item for _, item in items]
            points = bits >> np.uint64(11)
            if kept := np.flatnonzero(
                (points >= edges[self.part]) & (points < edges[self.part + 1])
            ).tolist():
                counts = [first + place + 1 for place in kept]
                yield source.output([items[place] for place in kept], at(counts, counts))
            source.forget(source.count)

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"weights": list(self.weights), "part": self.part, "seed": self.seed}

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return state


def _hash(seed: int, item: Any, key: Any) -> int:
    return int.from_bytes(hashlib.blake2b(_spell((seed, key)), digest_size=8).digest(), "big")


def _spell(key: Any) -> bytes:
    """The same bytes for equal keys, in every process and release."""
    if hasattr(key, "tolist"):
        key = key.tolist()
    if isinstance(key, str | os.PathLike):
        key = str(key).encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return b"%d:%s" % (len(key), key)
    if isinstance(key, tuple | list):
        return b"(%s)" % b",".join(map(_spell, key))
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return b"%d" % key
    if isinstance(key, float):
        return key.hex().encode()
    raise TypeError(f"split's key must give text, bytes, a number or a tuple of them, not {brief(key)}.")


@display.code.register
def _code(stage: _Split, inputs: Sequence[str]) -> str:
    extra = ([f"key={brief(stage.key)}"] if stage.key else ["by_place=True"]) + (
        [f"seed={stage.seed}"] if stage.seed else []
    )
    return " | ".join([*inputs, f"split({', '.join([brief(list(stage.weights)), *extra])})[{stage.part}]"])

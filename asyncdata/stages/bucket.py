"""Batches of items of similar length, within a budget of tokens or seconds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from operator import itemgetter
from typing import Any

from asyncdata import checks
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import listed
from asyncdata.pipeline.upstream import Upstream, at
from asyncdata.runtime.functions import around
from asyncdata.stages.batch import Gathering
from asyncdata.stages.map import Measure, Resource, check_resource
from asyncdata.stages.row_fields import MissingField, token_count


def bucket(
    max_tokens: float,
    *,
    length: Callable[..., float] = len,
    buffer: int = 1000,
    padded: bool = True,
    resource: Resource | None = None,
) -> Gathering:
    """Sort each `buffer` items of a lane by length, and cut them into lists of at most `max_tokens`.

    Args:
        max_tokens: The budget of a list, in the unit of `length`, such as float seconds.
            A longer item raises.
        length: Measures an item. For a dict, `len` means the length of its `input_ids`.
        buffer: How many items are sorted together. Their lists come shortest first.
        padded: Count every item as long as the longest in its list.
        resource: As in `map`, for `length`.
    """
    if check_resource("bucket's resource", resource) and length is len:
        raise TypeError("bucket's resource is for a length= of your own, and it has been given none.")
    checks.function("bucket's length", length)
    max_tokens = (checks.positive if _is_float(max_tokens) else checks.whole)(
        "bucket's max_tokens", max_tokens
    )
    whole = _Bucket(max_tokens, length, checks.whole("bucket's buffer", buffer), bool(padded))
    measure = around(_token_count if length is len else length, None, partial(_fitting, max_tokens))
    return Gathering(Measure(measure, resource=resource, whole=whole), whole)


def _token_count(item: Any) -> int:
    try:
        return token_count(item)
    except MissingField as error:
        raise MissingField(f"{error} Give bucket a length= that measures a row.") from None


def _is_float(value: Any) -> bool:
    """Whole numbers stay so, as states have them, and as floats would round large ones."""
    return type(value) is not int and isinstance(value, Real) and not isinstance(value, Integral)


def _fitting(max_tokens: float, item: Any, length: Any) -> float:
    if getattr(length, "shape", None) == ():  # As a tensor's sum is.
        length = length.item()
    count = float(length) if _is_float(length) else checks.whole("An item's length", length, least=0)
    if not count >= 0:
        raise ValueError(f"An item's length must be at least 0, not {count}.")
    if count > max_tokens:
        raise ValueError(
            f"An item of length {count} cannot fit max_tokens={max_tokens}. Cut or filter it first."
        )
    return count


@operator
class _Bucket(Operator):
    """Its state is how many lists of the next window have been delivered.

    In a list, it says that lengths counted doubled special tokens, which a replay then needs too.
    """

    name = "bucket"
    kind = Kind.BUFFERING
    max_tokens: float
    length_: Callable[[Any], float] = len
    buffer: int = 1000
    padded: bool = True

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        [delivered] = state if isinstance(state, list) else [state or 0]
        if all_tokens := isinstance(state, list) and (ctx.replayed or delivered > 0):
            source.ctx = replace(source.ctx, all_tokens=True)
        held: list[tuple[float, Any]] = []

        def release() -> Chunk:
            nonlocal delivered
            start, window = source.count - len(held), held[: self.buffer]
            del held[: self.buffer]
            lists, first, delivered = self._cut(window), delivered, 0
            states = [*range(first + 1, len(lists)), 0]
            end = start + len(window)
            counts = [start if n else end for n in states]
            locate = at(counts, [[n] for n in states] if all_tokens else states)
            origins = None
            if log := source.origins:  # The same lengths give the same cuts.
                beside = [(length, log[index]) for index, (length, _) in enumerate(window, start)]
                origins = list(map(listed, self._cut(beside)[first:]))
            return source.output(lists[first:], locate, lambda _: end, origins)

        source.needed = lambda _: self.buffer - len(held)
        async for pairs in source:
            held += pairs
            while len(held) >= self.buffer:
                yield release()
        if held:
            yield release()

    def _cut(self, window: list[tuple[float, Any]]) -> list[list[Any]]:
        lists: list[list[Any]] = [[]]
        total: float = 0
        for length, item in sorted(window, key=itemgetter(0)):
            total = length * (len(lists[-1]) + 1) if self.padded else total + length
            if total > self.max_tokens:
                lists.append([])
                total = length
            lists[-1].append(item)
        return lists

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"max_tokens": self.max_tokens, "buffer": self.buffer, "padded": self.padded}

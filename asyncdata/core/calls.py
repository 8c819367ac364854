"""Calls a function on each item of a lane, concurrently. Every mapping stage is built on this."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.crew import Absent, Crew, Order, is_async
from asyncdata.core.errors import Error, StateError
from asyncdata.core.ledger import Ledger
from asyncdata.core.node import Inlet
from asyncdata.core.operator import Operator
from asyncdata.core.pace import LINGER, Pace
from asyncdata.core.skip import OnError, Skip, Tally
from asyncdata.core.wording import blame, name_sample, warn

_MOST_UNORDERED = 256
"""The window of an unordered stage, unless its concurrency needs more. It bounds the gaps in a state."""


@dataclass(frozen=True)
class Call:
    """A function and how to call it. It returns the item's result, or `DROPPED`."""

    stage: Operator
    fn: Callable[..., Any]
    concurrency: int = 1
    ordered: bool = True
    on_error: OnError = "raise"
    seed: Callable[[int], Any] | None = None
    """Makes a second argument for `fn`, from the item's index in the lane."""
    bulk: Callable[[list[Any]], list[Any]] | None = None
    """Does what a sync `fn` does, for many items at once."""
    pace: Pace | None = None


async def apply(call: Call, ctx: Scope, own: Json, source: Inlet) -> Chunks:
    ledger = Ledger(own, remember_skips=ctx.replayed and isinstance(call.on_error, Skip))
    source.count_from(ledger.mark)
    if ledger.remembers:
        source.amend(ledger.opening())
    if ctx.shared and isinstance(call.on_error, Skip):
        warn(
            f"{call.stage!r} runs on the same items in several ranks or lanes here. Unless an item always "
            "fails or always succeeds, skipping it loses and repeats other samples."
        )
    tally = Tally(ctx, call.stage, call.on_error)
    window = _Window(call, ctx, source, ledger)
    try:
        while collected := await window.collect():
            indexes, results = collected
            tally.counts.seen += len(results)
            used: Sequence[int] = range(1, len(results) + 1)
            failure = None
            if Absent in set(map(type, results)):
                stop, failure = await _excuse(call.stage, indexes, results, ledger, tally)
                used = [k for k in used[:stop] if type(results[k - 1]) is not Absent]
                indexes, results = indexes[:stop], [results[k - 1] for k in used]
            locate = ledger.settle(indexes, used)
            if results:
                yield source.output(results, locate)
            if failure:
                raise failure
            source.forget(ledger.mark)
            del collected, results
    finally:
        await window.aclose()


async def _excuse(
    stage: Operator, indexes: Sequence[int], results: list[Any], ledger: Ledger, tally: Tally
) -> tuple[int, BaseException | None]:
    """Skip the failures that may be skipped. Return the place of the first other one, and its error."""
    for place, (index, result) in enumerate(zip(indexes, results, strict=True)):
        if type(result) is not Absent or (error := result.error) is None:
            continue
        sample = f"item {index} of its input: {name_sample(result.item)}"
        if isinstance(error, asyncio.CancelledError | StopIteration | StopAsyncIteration):
            # Passed on as they are, these would read as an ending.
            error = _caused(Error(f"The function raised {type(error).__name__}."), error)
        if index < ledger.promised and tally.covers(error):
            problem = (
                "A sample that succeeded before the state was saved fails now. Skipping it would lose and "
                "repeat other samples. Try again, or load the state with strict=False."
            )
            error = _caused(StateError(problem), error)
            blame(error, f"{stage!r}, on {sample}")
            return place, error
        blame(error, f"{stage!r}, on {sample}")
        try:
            await tally.excuse(error, sample)
        except asyncio.CancelledError:
            raise
        except BaseException as unexcused:
            return place, unexcused
        ledger.skip(index)
    return len(results), None


def _caused(error: Exception, cause: BaseException) -> Exception:
    error.__cause__ = cause
    return error


class _Window:
    """The items between a stage's input and its output: handed to the crew, but not yet collected."""

    def __init__(self, call: Call, ctx: Scope, source: Inlet, ledger: Ledger) -> None:
        self._ordered = call.ordered or ctx.replayed or ctx.shared
        self._most = math.inf if self._ordered else max(_MOST_UNORDERED, 4 * call.concurrency)
        self._pace = call.pace or Pace(call.concurrency * (2 if self._ordered else 4))
        self._crew = ctx.resources.shared(
            (Crew, id(call.stage)), lambda: Crew(ctx.resources, call.concurrency, not is_async(call.fn))
        )
        self._order = Order(call.stage.title, call.fn, call.seed, call.bulk)
        self._meter, self._concurrency = ctx.meter, call.concurrency
        self._source, self._ledger = source, ledger
        self._ahead = source.run_ahead(1, self._order.arrival)
        self._admitted = ledger.mark
        self._waiting: list[Any] = []
        self._used = 0
        self._ended = False
        self._input_error: BaseException | None = None

    async def collect(self) -> tuple[Sequence[int], list[Any]] | None:
        """The next results with their indexes, or None at the end. The last ones must be settled."""
        order, loop = self._order, asyncio.get_running_loop()
        hungry_at = loop.time() + LINGER
        while True:
            await self._admit()
            if self._ended and self._admitted == self._ledger.mark:
                if self._input_error:
                    raise self._input_error
                return None
            if (left := hungry_at - loop.time()) > 0:
                # Waking for each result would cost more than most results do, so first wait for the last.
                order.awaits = order.runs[-1] if order.runs else None
                await self._wait(self._has_last, left)
                if not self._has_last():
                    continue
                hungry_at = 0
            else:
                order.watched = True
                await self._wait(self._has_result, None)
            order.awaits, order.watched = None, False
            if self._has_result():
                indexes, results = self._take()
                self._pace.record(results)
                await self._admit(settling=len(results) if self._ordered else 0)
                return indexes, results

    async def aclose(self) -> None:
        await self._crew.cancel(self._order)

    async def _wait(self, enough: Callable[[], bool], timeout: float | None) -> None:
        hungry = self._room() > 0 and not self._ended
        calls = sum(run.unfinished for run in self._order.runs) if hungry else math.inf
        start = perf_counter()
        await self._order.arrival.until(lambda: enough() or self._can_admit(), timeout)
        if calls < self._concurrency and not (calls and enough()):
            self._meter.waiting += perf_counter() - start

    def _has_last(self) -> bool:
        return bool(self._order.runs) and not self._order.runs[-1].unfinished

    def _has_result(self) -> bool:
        runs = self._order.runs
        return bool(runs and runs[0].results) if self._ordered else any(run.results for run in runs)

    def _take(self) -> tuple[Sequence[int], list[Any]]:
        runs, mark = self._order.runs, self._ledger.mark
        results: list[Any] = []
        if self._ordered:
            while runs:
                results += runs[0].take()
                if runs[0].first < runs[0].stop:
                    break
                runs.popleft()
            return range(mark, mark + len(results)), results
        indexes: list[int] = []
        for run in [run for run in runs if run.results]:
            results += (taken := run.take())
            indexes += range(run.first - len(taken), run.first)
        self._order.runs = deque(run for run in runs if run.first < run.stop)
        return indexes, results

    def _room(self, settling: int = 0) -> int:
        return int(min(self._pace.size, self._most)) - (self._admitted - self._ledger.mark - settling)

    def _can_admit(self, settling: int = 0) -> bool:
        at_hand = self._used < len(self._waiting) or self._ahead.ready()
        return at_hand and not self._ended and self._room(settling) > 0

    async def _admit(self, settling: int = 0) -> None:
        """Hand the crew as much as fits of the input that is at hand. It never waits."""
        while self._can_admit(settling):
            if self._used == len(self._waiting):
                try:
                    self._waiting, self._used = await anext(self._source), 0
                    self._pace.expect(self._waiting)
                except StopAsyncIteration:
                    self._ended = True
                except BaseException as error:  # The results of earlier items come first.
                    self._ended, self._input_error = True, error
                continue
            items = self._waiting[self._used : self._used + self._room(settling)]
            first, self._admitted = self._admitted, self._admitted + len(items)
            self._used += len(items)
            if self._used == len(self._waiting):
                self._waiting, self._used = [], 0
            self._hand_over(first, items)

    def _hand_over(self, first: int, items: list[Any]) -> None:
        """Leave out the ledger's gaps, which were settled before the resume."""
        gaps, start = self._ledger.gaps, first
        for gap in sorted(gaps.intersection(range(first, first + len(items)))) if gaps else ():
            self._crew.add(self._order, start, items[start - first : gap - first])
            self._order.add_dropped(gap)
            start = gap + 1
        self._crew.add(self._order, start, items[start - first :])

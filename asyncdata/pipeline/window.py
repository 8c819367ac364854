"""Keeps a crew supplied with a lane's items, and collects the results."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncdata.pipeline import display
from asyncdata.pipeline.completed import Completed
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Upstream
from asyncdata.pipeline.operator import Operator
from asyncdata.pipeline.skip import OnError
from asyncdata.runtime.calls import Crew, Order
from asyncdata.runtime.functions import is_async
from asyncdata.runtime.sizing import LINGER, ChunkSizer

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
    sizer: ChunkSizer | None = None


class Window:
    """The items between a stage's input and its output: handed to the crew, but not yet collected."""

    def __init__(self, call: Call, ctx: RunContext, source: Upstream, ledger: Completed) -> None:
        self._ordered = call.ordered or ctx.replayed or ctx.shared
        self._most = math.inf if self._ordered else max(_MOST_UNORDERED, 4 * call.concurrency)
        self._sizer = call.sizer or ChunkSizer(call.concurrency * (2 if self._ordered else 4))
        self._crew = ctx.resources.shared(
            (Crew, id(call.stage)), lambda: Crew(ctx.resources, call.concurrency, not is_async(call.fn))
        )
        self._order = Order(display.title(call.stage), call.fn, call.seed, call.bulk)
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
                self._sizer.record(results)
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
        return int(min(self._sizer.size, self._most)) - (self._admitted - self._ledger.mark - settling)

    def _can_admit(self, settling: int = 0) -> bool:
        at_hand = self._used < len(self._waiting) or self._ahead.ready()
        return at_hand and not self._ended and self._room(settling) > 0

    async def _admit(self, settling: int = 0) -> None:
        """Hand the crew as much as fits of the input that is at hand. It never waits."""
        while self._can_admit(settling):
            if self._used == len(self._waiting):
                try:
                    self._waiting, self._used = await anext(self._source), 0
                    self._sizer.expect(self._waiting)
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

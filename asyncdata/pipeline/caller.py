"""The base of the stages that call a function on each item, and what becomes of the results and failures."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from asyncdata.errors import Error, StateError, blame, warn
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.completed import Completed, relaxed
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.node import Upstream
from asyncdata.pipeline.operator import Kind, operator
from asyncdata.pipeline.segment import Segment, Stateless
from asyncdata.pipeline.skip import ErrorBudget, OnError, Skip
from asyncdata.runtime.tasks import DROPPED, Absent


@operator
class Caller(Stateless):
    """A subclass gives its `step`. This adds concurrency, order, `Skip` and workers."""

    if TYPE_CHECKING:

        @property
        def ordered(self) -> bool: ...

        @property
        def on_error(self) -> OnError: ...

    @property
    def kind(self) -> Kind:
        if self.drops:
            return Kind.SELECTING if self.ordered else Kind.BUFFERING
        return Kind.ONE_TO_ONE if self.ordered else Kind.UNORDERED

    @property
    def drops(self) -> bool:
        return isinstance(self.on_error, Skip)

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        skips = isinstance(self.on_error, Skip)
        completed = Completed(state, remember_skips=ctx.replayed and skips)
        if completed.remembers:
            source.amend(completed.opening())
        if completed.gaps:  # Its outputs no longer line up with its inputs.
            source.ctx = source.ctx.without_demand()
        budget = ErrorBudget(ctx, self, self.on_error)
        segment = Segment.ending_with(ctx, source, completed.mark)
        if ctx.shared and skips:
            warn(
                f"{self!r} runs on the same items in several ranks or lanes here. Unless an item always "
                "fails or always succeeds, skipping it loses and repeats other samples."
            )
        wanted = ctx.demand.wants if ctx.demand.kept and self.in_step(ctx) and not completed.gaps else None
        known = partial(_known, {gap - completed.mark for gap in completed.gaps}, wanted)
        first = completed.mark
        async with segment.calling(self.ordered or ctx.needs_order, known) as collect:
            while collected := await collect():
                indexes, results = _shifted(collected[0], first), collected[1]
                budget.counts.seen += len(results)
                used: Sequence[int] = range(1, len(results) + 1)
                failure = None
                if Absent in set(map(type, results)):
                    stop, failure = await _excuse(segment, indexes, results, completed, budget)
                    used = [k for k in used[:stop] if type(results[k - 1]) is not Absent]
                    indexes, results = indexes[:stop], [results[k - 1] for k in used]
                locate = completed.settle(indexes, used)
                if results:
                    yield segment.output(results, locate)
                if failure:
                    raise failure
                segment.forget(completed.mark)
                del collected, results

    def in_step(self, ctx: RunContext) -> bool:
        return self.kind.one_to_one and (self.ordered or ctx.needs_order)

    def demand(self, ctx: RunContext) -> Demand:
        return ctx.demand if self.in_step(ctx) else Demand()

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return relaxed(state, keep_gaps=not changed)


def _known(gaps: set[int], wanted: Callable[[int], bool] | None, indexes: range) -> dict[int, Any]:
    """No call is made for an item that was settled before the resume, or that another rank delivers."""
    if wanted:
        return {index: None for index in indexes if not wanted(index)}
    return dict.fromkeys(sorted(gaps.intersection(indexes)), DROPPED) if gaps else {}


def _shifted(indexes: Sequence[int], by: int) -> Sequence[int]:
    if isinstance(indexes, range):
        return range(indexes.start + by, indexes.stop + by)
    return [index + by for index in indexes]


async def _excuse(
    segment: Segment, indexes: Sequence[int], results: list[Any], completed: Completed, budget: ErrorBudget
) -> tuple[int, BaseException | None]:
    """Skip the failures that may be skipped. Return the place of the first other one, and its error."""
    for place, (index, result) in enumerate(zip(indexes, results, strict=True)):
        if type(result) is not Absent or (error := result.error) is None:
            continue
        stage = segment.stages[result.step]
        sample = stage.name_input(
            index - segment.stages[-1].start if result.index is None else result.index, result.sample
        )
        if isinstance(error, asyncio.CancelledError | StopIteration | StopAsyncIteration):
            # Passed on as they are, these would read as an ending.
            error = _caused(Error(f"The function raised {type(error).__name__}."), error)
        is_last = stage is segment.stages[-1]  # No other stage of a segment skips.
        if refused := is_last and index < completed.promised and budget.covers(error):
            problem = (
                "A sample that succeeded before the state was saved fails now. Skipping it would lose and "
                "repeat other samples. Try again, or load the state with strict=False."
            )
            error = _caused(StateError(problem), error)
        blame(error, f"{stage.node.operator!r}, on {sample}")
        if refused or not is_last:
            return place, error
        try:
            await budget.excuse(error, sample)
        except asyncio.CancelledError:
            raise
        except BaseException as unexcused:
            return place, unexcused
        completed.skip(index)
    return len(results), None


def _caused(error: Exception, cause: BaseException) -> Exception:
    error.__cause__ = cause
    return error

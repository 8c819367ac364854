"""Calls a function on each item of a lane, concurrently. Every mapping stage is built on this."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from asyncdata.errors import Error, StateError, blame, name_sample, warn
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.completed import Completed, relaxed
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Upstream
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.skip import ErrorBudget, OnError, Skip
from asyncdata.pipeline.window import Call, Window
from asyncdata.runtime.calls import Absent


@operator
class Caller(Operator):
    """The base of the stages that run `apply`. Each has the argument `ordered`."""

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

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return relaxed(state, keep_gaps=not changed)


async def apply(call: Call, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
    ledger = Completed(state, remember_skips=ctx.replayed and isinstance(call.on_error, Skip))
    source.count_from(ledger.mark)
    if ledger.remembers:
        source.amend(ledger.opening())
    if ctx.shared and isinstance(call.on_error, Skip):
        warn(
            f"{call.stage!r} runs on the same items in several ranks or lanes here. Unless an item always "
            "fails or always succeeds, skipping it loses and repeats other samples."
        )
    budget = ErrorBudget(ctx, call.stage, call.on_error)
    window = Window(call, ctx, source, ledger)
    try:
        while collected := await window.collect():
            indexes, results = collected
            budget.counts.seen += len(results)
            used: Sequence[int] = range(1, len(results) + 1)
            failure = None
            if Absent in set(map(type, results)):
                stop, failure = await _excuse(call.stage, indexes, results, ledger, budget)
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
    stage: Operator, indexes: Sequence[int], results: list[Any], ledger: Completed, budget: ErrorBudget
) -> tuple[int, BaseException | None]:
    """Skip the failures that may be skipped. Return the place of the first other one, and its error."""
    for place, (index, result) in enumerate(zip(indexes, results, strict=True)):
        if type(result) is not Absent or (error := result.error) is None:
            continue
        sample = f"item {index} of its input: {name_sample(result.item)}"
        if isinstance(error, asyncio.CancelledError | StopIteration | StopAsyncIteration):
            # Passed on as they are, these would read as an ending.
            error = _caused(Error(f"The function raised {type(error).__name__}."), error)
        if index < ledger.promised and budget.covers(error):
            problem = (
                "A sample that succeeded before the state was saved fails now. Skipping it would lose and "
                "repeat other samples. Try again, or load the state with strict=False."
            )
            error = _caused(StateError(problem), error)
            blame(error, f"{stage!r}, on {sample}")
            return place, error
        blame(error, f"{stage!r}, on {sample}")
        try:
            await budget.excuse(error, sample)
        except asyncio.CancelledError:
            raise
        except BaseException as unexcused:
            return place, unexcused
        ledger.skip(index)
    return len(results), None


def _caused(error: Exception, cause: BaseException) -> Exception:
    error.__cause__ = cause
    return error

"""Calls a function on each item of a lane, concurrently. Every mapping stage is built on this."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.crew import Absent
from asyncdata.core.errors import Error, StateError
from asyncdata.core.ledger import Ledger, relaxed
from asyncdata.core.node import Inlet
from asyncdata.core.operator import Operator, operator
from asyncdata.core.skip import Skip, Tally
from asyncdata.core.window import Call, Window
from asyncdata.core.wording import blame, name_sample, warn


@operator
class Caller(Operator):
    """The base of the stages that run `apply`. Each has the argument `ordered`."""

    costly = True

    if TYPE_CHECKING:

        @property
        def ordered(self) -> bool: ...

    def carry(self, own: Json, before: Json, changed: bool) -> Json:
        return relaxed(own, keep_gaps=not changed)

    @property
    def one_to_one(self) -> bool:
        return not self.skips

    @property
    def replays(self) -> bool:
        return not self.ordered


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
    window = Window(call, ctx, source, ledger)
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

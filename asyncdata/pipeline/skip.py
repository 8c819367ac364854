"""Going on after a failed sample."""

import json
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from asyncdata import checks
from asyncdata.errors import Fatal, SkippedBefore, StorageError, WorkerError, brief, redact
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator

_ALWAYS_ALLOWED = 100
_FEWEST_HOPELESS = 10
"""A pass of which everything was skipped raises, unless it had fewer items than this."""


log = logging.getLogger("asyncdata")


@dataclass(frozen=True)
class Skip:
    """For `on_error`: leave out a sample that fails, log it and count it.

    Attributes:
        max_fraction: The error is raised after all once a stage has skipped over 100 samples in this
            process, and they are more than this share of its input. Below 1, it is also
            raised when all of a pass of ten or more samples has failed.
        errors: The exception class, or a tuple of them, to skip. Except in `fetch`, a `StorageError` is
            skipped only if it is named.
        callback: Called with each skipped exception, in a thread.
        repeatable: Promises that a sample which fails does so every time. Ranks that cannot compare their
            skips need that to run a stage on the same items.
    """

    max_fraction: float = 0.05
    errors: type[Exception] | tuple[type[Exception], ...] = Exception
    callback: Callable[[Exception], object] | None = field(default=None, repr=False)
    repeatable: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.max_fraction, int | float) and 0 <= self.max_fraction <= 1):
            raise ValueError(f"Skip's max_fraction must be from 0 to 1, not {brief(self.max_fraction)}.")
        classes = self.errors if isinstance(self.errors, tuple) else (self.errors,)
        if not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes):
            raise TypeError(f"Skip's errors must be exception classes, not {brief(self.errors)}.")
        if self.callback is not None:
            checks.function("Skip's callback", self.callback)


OnError: TypeAlias = Literal["raise"] | Skip


def check_on_error(stage: str, value: Any) -> None:
    if not (isinstance(value, Skip) or (isinstance(value, str) and value == "raise")):
        raise ValueError(f"{stage}'s on_error must be 'raise' or asyncdata.Skip(), not {brief(value)}.")


@dataclass
class Counts:
    """One stage's inputs and skips, over all the lanes and epochs of a loader in this process."""

    seen: int = 0
    skipped: int = 0
    streak: int = 0
    """The skips since an input last succeeded, within the pass `streak_in`."""
    streak_in: object = None


class ErrorBudget:
    def __init__(self, ctx: RunContext, stage: Operator, on_error: OnError) -> None:
        self.counts = ctx.resources.shared((Counts, id(stage), ctx.replica), Counts)
        self._reports = not ctx.replica
        self._threads = ctx.resources.threads
        self._stage, self._meter = stage, ctx.meter
        self._skip = on_error if isinstance(on_error, Skip) else None
        self._passed, self._pass = False, (ctx.epoch, ctx.rounds)
        self._unsettled: list[int] = []
        """The indexes that were skipped since the last call of `passed`."""
        self._last_error: BaseException | None = None

    def covers(self, error: BaseException) -> bool:
        general = isinstance(error, Fatal | WorkerError | ImportError)  # Every sample would meet these.
        general = general or self._is_outage(error)
        return (
            self._skip is not None and isinstance(error, (self._skip.errors, SkippedBefore)) and not general
        )

    def _is_outage(self, error: BaseException) -> bool:
        if not (self._skip and isinstance(error, StorageError) and self._stage.reads_for_samples):
            return False
        classes = self._skip.errors if isinstance(self._skip.errors, tuple) else (self._skip.errors,)
        return not any(issubclass(each, StorageError) for each in classes)

    async def skip(self, error: BaseException, what: str, index: int | None = None) -> None:
        """Count a skip, or raise `error` if it may not be skipped."""
        if not (self._skip and self.covers(error)):
            if self._is_outage(error):
                error.add_note("Not skipped: the file may be sound. Skip(errors=) must name StorageError.")
            raise error
        counts = self.counts
        counts.skipped += 1
        if counts.skipped > max(_ALWAYS_ALLOWED, self._skip.max_fraction * counts.seen):
            error.add_note(
                f"Not skipped: {counts.skipped:,} of {counts.seen:,} inputs have failed, "
                f"which is more than Skip(max_fraction={self._skip.max_fraction})."
            )
            raise error
        self.pass_over(error)
        if index is not None:
            self._unsettled.append(index)
        if not self._reports:
            return
        self._meter.skips += 1
        reason = redact(f"{type(error).__name__}: {error}")
        log.warning("%r skipped %s (%d so far). %s", self._stage, what, counts.skipped, reason)
        if self._skip.callback:
            await self._threads.run(self._skip.callback, error)

    def pass_over(self, error: BaseException) -> None:
        """Go on without counting a skip, as where another lane does. Raise if `error` may not be skipped."""
        if not self.covers(error):
            raise error
        counts = self.counts
        counts.streak, counts.streak_in = 1 + counts.streak * (counts.streak_in == self._pass), self._pass
        self._last_error = None if self._passed else error

    def passed(self, inputs: int) -> None:
        """So many inputs have been settled, with those whose indexes were given to `skip`."""
        if inputs > len(self._unsettled):
            self._passed, self._last_error, self.counts.streak = True, None, 0
        self._unsettled.clear()

    def finish(self, whole: bool) -> None:
        """The lane's input has ended. `whole` says that it was read from its start."""
        hopeless = self.counts.streak >= _FEWEST_HOPELESS and self._skip and self._skip.max_fraction < 1
        if whole and hopeless and (error := self._last_error):
            error.add_note(f"Not skipped: every one of the last {self.counts.streak:,} inputs has failed.")
            raise error

    def report(self, ctx: RunContext, node: Node, indexes: Sequence[int], gaps: Collection[int]) -> None:
        """Before `passed`: tell the `Audit` which of these consecutive inputs were skipped."""
        if indexes:
            stream = json.dumps([ctx.meters.number(node), ctx.lane, ctx.lanes, ctx.rounds, ctx.branch])
            skipped = sorted({*self._unsettled, *(gap for gap in gaps if gap in indexes)})
            ctx.meters.reports.append([ctx.audit, stream, indexes[0], indexes[-1] + 1, skipped])


def skips(stage: Operator) -> bool:
    return isinstance(getattr(stage, "on_error", None), Skip)

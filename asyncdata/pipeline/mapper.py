"""The base of the stages that call a function on each item: their results, failures and state.

An input is settled once it is delivered, dropped or skipped.
The state is `mark`, or `[mark, gaps, reach]`, or that and `dropped`, and then `rounds` and `counts`:

- every input before `mark` is settled, and the input reopens there;
- `gaps` are the later ones that must not come again, with a long run of them as `[start, stop]`;
- before `reach`, every other input has succeeded once, and a later stage relies on that;
- `dropped` is a checksum of the inputs before `mark` that gave no output, if a later stage replays;
- `rounds` is what `Node.rounds` gives after the last of the gaps or a later input, if files are repeated;
- `counts` is what the mixtures before it had given there, if there are any.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncdata.errors import Error, StateError, blame
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.operator import Kind, operator
from asyncdata.pipeline.segment import Segment, Stateless
from asyncdata.pipeline.skip import ErrorBudget, OnError, Skip
from asyncdata.pipeline.upstream import Locate, Upstream
from asyncdata.runtime.executor import DROPPED, NoResult
from asyncdata.runtime.loop import Resources

_PRIME = 999_983
_LONG_RUN = 16

_Runs: TypeAlias = list[tuple[int, int]]
"""The start and stop of each stretch of consecutive inputs, rising. It is never changed."""


@operator
class Mapper(Stateless):
    """A subclass gives its `step`. This adds concurrency, order, `Skip` and workers."""

    @property
    def chooses(self) -> bool:
        return False  # A replay repeats its skips.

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
        records = source.node.repeats_files or bool(source.node.mixtures)
        completed = Completed(state, ctx.replayed, skips, records)
        if completed.remembers:
            source.amend(completed.opening())
        if completed.gaps:  # Its outputs no longer line up with its inputs.
            source.ctx = source.ctx.without_demand()
        if scope := self.journal_scope(ctx):
            source.ctx = replace(source.ctx, journaled=True)
        skipped: list[tuple[str, int]] = []
        budget = ErrorBudget(ctx, self, self.on_error)
        segment = Segment.ending_with(ctx, source, completed.mark)
        if (audited := ctx.shared and skips) and ctx.audit is None and not self.fails_alike:
            raise Error(
                f"{self!r} cannot skip here: other ranks run it on the same items, and one that fails for "
                "some of them only would lose and repeat samples. They can compare their skips only within "
                "one process group, and without uneven='allow'. Otherwise use a world size that divides the "
                "lanes and put take, skip and zip before this stage, or pass Skip(repeatable=True) if a "
                "sample that fails always does."
            )
        wanted = ctx.demand.wants if ctx.demand.kept and self.in_step(ctx) and not completed.gaps else None
        known = partial(_known, {gap - completed.mark for gap in completed.gaps}, wanted)
        first = completed.mark
        async with segment.calling(self.ordered or ctx.needs_order, known) as collect:
            while collected := await collect():
                indexes, results = _shifted(collected[0], first), collected[1]
                if records:
                    count = max(indexes, default=-1) + 1
                    if count > completed.furthest.count:
                        completed.furthest.move(count, segment.reliance(count))
                budget.counts.seen += len(results)
                used: Sequence[int] = range(1, len(results) + 1)
                failure = None
                if NoResult in set(map(type, results)):
                    stop, failure = await _skip_failures(segment, indexes, results, completed, budget)
                    if scope:
                        failed = (k for k in range(stop) if type(results[k]) is NoResult and results[k].error)
                        skipped += [(scope, indexes[k] * ctx.lanes + ctx.lane) for k in failed]
                    used = [k for k in used[:stop] if type(results[k - 1]) is not NoResult]
                    indexes, results = indexes[:stop], [results[k - 1] for k in used]
                locate = completed.settle(indexes, used)
                if audited and ctx.audit:
                    budget.report(ctx, source.reader, indexes, completed.gaps)
                budget.passed(len(indexes))
                if results:
                    if skipped:
                        await self.commit_skips(ctx.resources, skipped)
                    yield segment.output(results, locate, segment.origins(indexes[k - 1] for k in used))
                if failure:
                    raise failure
                segment.forget(completed.mark)
                del collected, results
        budget.finish(whole=not first)
        if skipped:
            await self.commit_skips(ctx.resources, skipped)

    def journal_scope(self, ctx: RunContext) -> str | None:
        """What its journal knows this pass by, if it has one."""
        return None

    async def commit_skips(self, resources: Resources, skipped: list[tuple[str, int]]) -> None:
        """Have a resume skip these places of these scopes too, and empty the list.

        That waits until an output depends on them, so failures that only end a run are tried again.
        """
        raise NotImplementedError

    @property
    def fails_alike(self) -> bool:
        """Whether an item that fails does so every time."""
        return isinstance(self.on_error, Skip) and self.on_error.repeatable

    def witness(self, state: Json) -> Json:
        mark, _, _, dropped = parts_of(state)
        return mark and [mark, dropped]

    def rounds_ahead(self, state: Json, recorded: Json) -> Json:
        if not (isinstance(state, list) and state[1]):
            return []
        return state[4] if state[4:] else None

    def in_step(self, ctx: RunContext) -> bool:
        return self.kind.one_to_one and (self.ordered or ctx.needs_order)

    def demand(self, ctx: RunContext) -> Demand:
        limit = ctx.demand.limit if self.kind.one_to_one else None
        return ctx.demand if self.in_step(ctx) else Demand(limit=limit)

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


async def _skip_failures(
    segment: Segment, indexes: Sequence[int], results: list[Any], completed: "Completed", budget: ErrorBudget
) -> tuple[int, BaseException | None]:
    """Skip the failures that may be skipped. Return the place of the first other one, and its error."""
    for place, (index, result) in enumerate(zip(indexes, results, strict=True)):
        if type(result) is not NoResult or (error := result.error) is None:
            continue
        stage = segment.stages[result.step]
        sample = stage.name_input(
            index - segment.stages[-1].start if result.index is None else result.index, result.sample
        )
        error = as_error(error)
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
            await budget.skip(error, sample, index)
        except asyncio.CancelledError:
            raise
        except BaseException as unskipped:
            return place, unskipped
        completed.skip(index)
    return len(results), None


def as_error(error: BaseException) -> BaseException:
    """What to raise for a function's exception. Passed on as they are, some would read as an ending."""
    if isinstance(error, asyncio.CancelledError | StopIteration | StopAsyncIteration):
        return _caused(Error(f"The function raised {type(error).__name__}."), error)
    return error


def _caused(error: Exception, cause: BaseException) -> Exception:
    error.__cause__ = cause
    return error


@dataclass(slots=True)
class _Link:
    """A place in the chain of skips. Links point forwards, so those before every live position are freed."""

    index: int = -1
    next: "_Link | None" = None


@dataclass(slots=True)
class _Furthest:
    value: int


class _Frontier:
    """The rounds and counts after the furthest settled input. Positions share it, to learn of later skips."""

    def __init__(self, count: int, reliance: Json) -> None:
        self.count = count
        self.reliance: Callable[[], Json] = lambda: reliance

    def move(self, count: int, reliance: Callable[[], Json]) -> None:
        self.count, self.reliance = count, reliance


class Completed:
    """Which inputs are settled. It is pure."""

    def __init__(self, state: Json, replayed: bool, skips: bool, records: bool = False) -> None:
        mark, gaps, reach, dropped = parts_of(state)
        self._dropped, self._replayed = dropped, replayed
        self.mark: int = mark
        self.gaps: frozenset[int] = frozenset(gaps)
        """The gaps that the stage was opened with."""
        self._gap_runs = _joined([], gaps)
        self.promised: int = reach
        self.remembers = replayed and skips
        self._beyond: _Runs = []
        self._reach = _Furthest(reach)
        self._link = self._newest = _Link()
        self._records = records
        self.furthest = _Frontier(max(gaps, default=mark - 1) + 1, state[4:] if gaps else None)

    def opening(self) -> Callable[[], Json]:
        """The state before anything is settled, for later."""
        locate = self.settle(range(0), [0])
        return lambda: locate(1)[0]

    def skip(self, index: int) -> None:
        if self.remembers:
            link = self._newest.next = _Link(index)
            self._newest = link

    def settle(self, indexes: Sequence[int], used: Sequence[int]) -> Locate:
        """Settle inputs, in this order. The k-th output stands after `used[k - 1]` of them."""
        before = self.mark, self._beyond, self._dropped if self._replayed else None
        locate = partial(_locate, *before, indexes, used, self._gap_runs, self._link, self._reach)
        if self._records:
            locate = partial(_with_reliance, locate, self.furthest)
        if self._replayed:
            self._dropped = _add_dropped(self._dropped, self.mark, len(indexes), used)
        self.mark, self._beyond = _advance(self.mark, self._beyond, indexes)
        self._link = self._newest
        if self.remembers:
            self._reach.value = max(self._reach.value, self.mark)
        return locate


def relaxed(state: Json, keep_gaps: bool) -> Json:
    """A state that promises nothing about later inputs."""
    if not isinstance(state, list):
        return state
    counts = [0, None, state[5]] if state[5:] else []
    return [state[0], state[1], 0, *counts] if keep_gaps else state[0]


def parts_of(state: Json) -> tuple[int, list[int], int, int]:
    mark, gaps, reach, *dropped = state if isinstance(state, list) else (state or 0, [], 0)
    gaps = [index for gap in gaps for index in (range(*gap) if isinstance(gap, list) else [gap])]
    return mark, gaps, reach, dropped[0] if dropped else 0


def _add_dropped(checksum: int, mark: int, count: int, used: Sequence[int]) -> int:
    """Add the cubes of the numbers, from 1, of those among `count` inputs from `mark` that gave no output."""
    if len(used) >= count:
        return checksum
    every = ((mark + count) * (mark + count + 1) // 2) ** 2 - (mark * (mark + 1) // 2) ** 2
    return (checksum + every - sum([(n := mark + k) * n * n for k in used])) % _PRIME


def _joined(runs: _Runs, indexes: Iterable[int]) -> _Runs:
    """`runs`, which may overlap and come in any order here, with some more inputs."""
    joined: _Runs = []
    for start, stop in sorted([*runs, *((index, index + 1) for index in indexes)]):
        if not joined or start > joined[-1][1]:
            joined.append((start, stop))
        elif stop > joined[-1][1]:
            joined[-1] = joined[-1][0], stop
    return joined


def _advance(mark: int, beyond: _Runs, indexes: Sequence[int]) -> tuple[int, _Runs]:
    if isinstance(indexes, range):  # In order.
        return mark + len(indexes), beyond
    runs = _joined(beyond, indexes)
    return (runs[0][1], runs[1:]) if runs and runs[0][0] == mark else (mark, runs)


def _with_reliance(locate: Locate, frontier: _Frontier, k: int) -> tuple[Json, int]:
    state, count = locate(k)  # First, as another thread moves the frontier before it adds a gap.
    if isinstance(state, list) and state[1] and (reliance := frontier.reliance()):
        state = [*[*state, 0][:4], *reliance]
    return state, count


def _locate(
    mark: int,
    beyond: _Runs,
    dropped: int | None,
    indexes: Sequence[int],
    used: Sequence[int],
    old_gaps: _Runs,
    link: _Link,
    reach: _Furthest,
    k: int,
) -> tuple[Json, int]:
    if dropped is not None:
        dropped = _add_dropped(dropped, mark, used[k - 1], used[:k])
    mark, beyond = _advance(mark, beyond, indexes[: used[k - 1]])
    limit = reach.value  # Read before the chain, which another thread extends first.
    skipped = []
    while link.next:
        link = link.next
        skipped.append(link.index)
    later: list[Json] = []
    for start, stop in _joined(beyond + old_gaps, skipped) if beyond or old_gaps or skipped else ():
        run = range(max(start, mark), stop)
        later += [[run.start, run.stop]] if len(run) >= _LONG_RUN else run
    if dropped:
        return [mark, later, limit if limit > mark else 0, dropped], mark
    return ([mark, later, limit] if later or limit > mark else mark), mark

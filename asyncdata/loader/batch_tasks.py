"""Keeps the work for several batches under way, here or in helpers, and settles its failures in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from asyncdata.errors import Error, Fatal, WorkerError, blame
from asyncdata.loader.cut import Cut
from asyncdata.loader.delivery import Delivery, by_sample
from asyncdata.loader.work import Call, Names, Outcome, Work, perform
from asyncdata.pipeline.chunks import Chunk, Chunks, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.mapper import Mapper, as_error
from asyncdata.pipeline.segment import uses_helpers
from asyncdata.pipeline.skip import ErrorBudget, skips
from asyncdata.runtime.pool import Dispatcher
from asyncdata.runtime.signals import Signal, stop
from asyncdata.runtime.sizing import weigh
from asyncdata.stages.decode import MOST_UNMATCHED, MatchCheck


class BatchWork(NamedTuple):
    samples: Work
    batched: Work | None
    delivery: Delivery
    after: Callable[[], Position]


class BatchTasks:
    def __init__(self, cut: Cut, ctx: RunContext, eager: bool) -> None:
        self._ctx, self._eager = ctx, eager
        self._nodes = {ctx.meters.number(node): node for node in cut.work}
        self._batch = cut.batch
        self._dispatcher = Dispatcher.of(ctx.resources)
        self._spread = self._dispatcher.processes > 1 and any(map(uses_helpers, cut.work))
        self._budgets: dict[int, ErrorBudget] = {}
        for number, node in self._nodes.items():
            if isinstance(stage := node.operator, Mapper) and skips(stage):
                if ctx.shared and not stage.fails_alike:
                    raise Error(
                        f"{stage!r} cannot skip here: other groups of ranks run it on the same samples, and "
                        "need the same batches. Pass Skip(repeatable=True) if a sample that fails "
                        "always does."
                    )
                self._budgets[number] = ErrorBudget(node.context(ctx), stage, stage.on_error)
        self._unmatched: dict[int, Names] = {}
        """For each `decode` whose decoders have matched nothing yet, what it has found."""
        self._skipped: dict[int, list[tuple[str, int]]] = {}
        """By stage: the skips that its journal has yet to hear of."""
        self._window = 1 + eager * self._dispatcher.processes
        self._tasks: deque[tuple[BatchWork, asyncio.Task[Outcome]]] = deque()
        self._change = Signal()

    async def chunks(self, batches: AsyncGenerator[BatchWork, None], whole: bool) -> Chunks:
        """A `Delivery` for each batch. `whole` says that they begin with the data."""
        for number, node in self._nodes.items() if whole else ():
            if isinstance(node.operator, MatchCheck):
                self._unmatched[number] = Names(number, 0, False, {})
        starting, tasks = asyncio.create_task(self._start(batches)), self._tasks
        starting.add_done_callback(lambda _: self._change.notify())
        try:
            while await self._change.until(lambda: tasks or starting.done()) and tasks:
                began = perf_counter()
                delivery = await self._settle(tasks[0][0], await tasks[0][1], began)
                after = tasks[0][0].after
                if self._eager:
                    self._make_room()
                yield Chunk([delivery], lambda _, after=after: after())  # type: ignore[misc]
                if not self._eager:
                    self._make_room()
                del delivery
            starting.result()
        finally:
            await stop([starting, *(task for _, task in tasks)])
        for number in list(self._unmatched):
            self._judge_names(number)
        for budget in self._budgets.values():
            budget.finish(whole)
        await self._commit_skips()

    async def _commit_skips(self) -> None:
        while self._skipped:
            number, skipped = self._skipped.popitem()
            stage = self._nodes[number].operator
            assert isinstance(stage, Mapper)
            await stage.commit_skips(self._ctx.resources, skipped)

    def _make_room(self) -> None:
        self._tasks.popleft()
        self._change.notify()

    async def _start(self, batches: AsyncGenerator[BatchWork, None]) -> None:
        async with aclosing(batches):
            async for batch in batches:
                self._tasks.append((batch, asyncio.create_task(self._perform(batch))))
                del batch
                self._change.notify()
                await self._change.until(lambda: len(self._tasks) < self._window)

    async def _perform(self, batch: BatchWork) -> Outcome:
        ctx, samples, batched = self._ctx, batch.samples, batch.batched
        if not samples:
            return Outcome()
        for leaf in samples.leaves():
            if leaf.load:
                leaf.items = await ctx.resources.threads.run(leaf.load, leaf.items)
        if not self._spread:
            return await perform(ctx.resources, samples, batched)

        async def here() -> Any:
            return await perform(ctx.resources, samples, batched), None

        def portable(call: Call) -> Call:
            return Call(ctx.meters.number(call.node), call.ctx.portable(), call.counters)

        sent = samples.converted(portable), batched and batched.converted(portable)
        try:
            outcome, reading = await self._dispatcher.run(BatchTasks, here, "perform", *sent)
        except (Fatal, WorkerError):
            raise
        except Exception as error:  # Samples' own failures are in the outcome.
            raise Fatal(f"A worker could not run a task: {error!r}") from error
        if reading:
            ctx.meters.add(reading)
        found: Outcome = outcome
        return found

    async def _settle(self, batch: BatchWork, outcome: Outcome, began: float) -> Delivery:
        self._count(outcome, began)
        for names in outcome.names:
            self._add_names(names)
        for place, (number, error, sample, entry) in enumerate(outcome.failures):
            blame(error := as_error(error), f"{self._nodes[number].operator!r}, on {sample}")
            if number not in self._budgets:
                raise error
            await self._budgets[number].skip(error, sample, place)
            if entry:
                self._skipped.setdefault(number, []).append(entry)
        for number, budget in self._budgets.items():
            budget.passed(sum(inputs for stage, inputs, _ in outcome.usage if stage == number))
        if not outcome.rows:
            return replace(batch.delivery, absent=True)
        await self._commit_skips()
        if self._eager:
            wanted = 2 * self._dispatcher.processes * -(-outcome.busy // len(batch.samples))
            self._window = max(
                1,
                min(
                    wanted,
                    2 * self._window,
                    self._ctx.memory // 2 // max(outcome.weight, weigh(outcome.batch)),
                ),
            )
        origins = None
        if known := batch.samples.origins:
            origins = by_sample([known[row] for row in outcome.rows])
        return replace(batch.delivery, batch=outcome.batch, samples=len(outcome.rows), origins=origins)

    def _add_names(self, names: Names) -> None:
        if (known := self._unmatched.pop(names.check, None)) and not names.matched:
            samples, undecoded = known.samples + names.samples, known.undecoded | names.undecoded
            self._unmatched[names.check] = Names(names.check, samples, False, undecoded)
            if samples >= MOST_UNMATCHED:
                self._judge_names(names.check)

    def _judge_names(self, number: int) -> None:
        names, check = self._unmatched.pop(number), self._nodes[number].operator
        if names.undecoded and isinstance(check, MatchCheck):
            raise check.refusal(names.undecoded, names.samples)

    def _count(self, outcome: Outcome, began: float) -> None:
        """The wait for a batch is divided among the stages by what their calls have taken."""
        meters, waited = self._ctx.meters, perf_counter() - began
        total = sum(seconds for *_, seconds in outcome.usage) or 1.0
        for number, inputs, seconds in outcome.usage:
            meters.made(self._nodes[number], 0, perf_counter() - waited * seconds / total, inputs)
            if number in self._budgets:
                self._budgets[number].counts.seen += inputs
        if self._batch and outcome.rows:
            meters.of(self._batch).items += 1

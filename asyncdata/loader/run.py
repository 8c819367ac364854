"""One run of a pipeline from a state: its batches are made on the event loop, and awaited by the iterator."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from asyncdata.errors import Error, WorkerError, warn
from asyncdata.loader.added_files import resumed_infos
from asyncdata.loader.audit import Audit
from asyncdata.loader.counted import has_counted_batches
from asyncdata.loader.device import DeviceCopier
from asyncdata.loader.distributed.exchange import Exchange
from asyncdata.loader.distributed.peers import Peers
from asyncdata.loader.distributed.ranks import Ranks
from asyncdata.loader.distributed.step_sync import (
    UNEVEN,
    compare_terms,
    failure_text,
    handshake,
    synchronized,
)
from asyncdata.loader.distributed.store import StoreError
from asyncdata.loader.lanes import OpenLane, deal, pass_over, run_lane, wanted
from asyncdata.loader.length import ends_evenly
from asyncdata.loader.live import refuse_fillers, without_passing_over
from asyncdata.loader.rank_steps import StepPosition, knows_all
from asyncdata.loader.settings import Settings
from asyncdata.loader.state import EpochPosition, State, check_rank
from asyncdata.loader.state_conversion import check_within
from asyncdata.loader.step_endings import PADDED, OpenSteps, check_even, ended, exchanged, own_deliveries
from asyncdata.loader.worker_setup import Setup
from asyncdata.loader.workers import Workers, processes
from asyncdata.order.dealer import Hand
from asyncdata.pipeline.chunks import After, Chunk, ChunkQueue, Chunks, Json, Position
from asyncdata.pipeline.context import Demand, Pace, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.source_info import SourceInfos, snapshot_in
from asyncdata.runtime.loop import LoopThread, Resources
from asyncdata.runtime.metrics import Stopwatch

_START_FAILURE_SECONDS = 10.0
"""How long a rank that cannot start waits for the others, to tell them why."""
_REPORT_EVERY = 60.0

log = logging.getLogger("asyncdata")


class Timeout(Error, TimeoutError):
    """The next batch did not come in time. The iterator can be asked again."""


class WorkerTimeout(Timeout, WorkerError):
    pass


class Run:
    """It must not refer to the engine, or a dropped loader would live on in the loop's tasks."""

    delivers = True
    """Whether it makes batches, and so is sure to need its workers."""

    def __init__(
        self,
        node: Node,
        infos: SourceInfos,
        settings: Settings,
        state: State,
        ranks: Ranks,
        stopwatch: Stopwatch,
        loop: LoopThread,
        talks: bool = True,
    ) -> None:
        """`talks` says whether the other ranks of its group take part."""
        state = without_passing_over(node, state)
        self.node, self.infos, self.settings, self.state, self.ranks = node, infos, settings, state, ranks
        self.stopwatch, self.loop = stopwatch, loop
        self.dealer = settings.dealer(state.position, ranks)
        self.cut = settings.cut(node)
        self.plan = self.cut and settings.plan(self.cut, state.position, ranks)
        self.wraps = bool(self.plan or settings.origins)
        """Whether each item is a `Delivery`."""
        self._ending = (
            settings.step_ending(self.cut, self.plan, ranks)
            if self.cut and self.plan
            else settings.ending(ranks)
        )
        if self._ending in ("repeat", PADDED):
            refuse_fillers(node)
        self.copier = (
            DeviceCopier(settings.device, settings.pin_memory)
            if settings.device or settings.pin_memory
            else None
        )
        self.peers = Peers(ranks.group) if ranks.group and talks else None
        self.agreed = not self.peers
        """Whether the ranks have compared their terms, if they must."""
        self._lag = 0
        """How many batches any rank's state may lie behind its exchanges."""
        stopwatch.lanes = 1 if self.plan else len(self.dealer.mine)
        stopwatch.all_lanes, stopwatch.world_size = (self.plan or self.dealer).lanes, ranks.world_size
        self.open = True
        self.chunk: Chunk | None = None
        self.items: list[Any] = []
        self.used = 0
        """How many of the chunk's items have been delivered."""
        self._started: ChunkQueue | None = None

    def block(self) -> bool:
        """Wait for more items, and return False at the end."""
        queue, stalls = self._queue(), self.stopwatch.stalls
        stalls.end()
        queue.remove(self.chunk)
        if not queue.ready():
            with self.stopwatch.waiting(first=not self.chunk):
                any(map(queue.block, self._waits()))
        stalls.begin()  # Before the loader is woken to make the next.
        return self._take(queue)

    async def wait(self, given_up: Callable[[], bool]) -> bool:
        queue = self._queue()
        queue.remove(self.chunk)
        if not queue.ready():
            with self.stopwatch.waiting(first=not self.chunk):
                for seconds in self._waits():
                    if await queue.wait(seconds, given_up):
                        break
        return not given_up() and self._take(queue)

    def wake(self) -> None:
        if self._started:
            self._started.wake()

    def cancel(self) -> None:
        """Stop the run. The positions of its batches can still be asked for."""
        self.open, self.chunk, self.items, self.used = False, None, [], 0
        if self._started:
            self.loop.cancel(self._started.fill)
            self._started.clear()
        if self.peers:
            self.peers.quit()

    def leave(self) -> None:
        self.cancel()
        if self.peers:
            self.peers.leave()

    def _queue(self) -> ChunkQueue:
        """The run starts when it is first waited for, so a pass with no steps left meets no other rank."""
        if not self._started:
            queue = ChunkQueue(self._chunks(self.loop.resources), self.settings.prefetch)
            self.loop.start(queue.fill, queue.abort)
            self._started = queue
        return self._started

    def _take(self, queue: ChunkQueue) -> bool:
        for text in self.stopwatch.meters.new_warnings():
            warn(text)
        self.open = False  # Unless a chunk comes.
        if chunk := queue.peek():
            self.chunk, self.items, self.used, self.open = chunk, chunk.items, 0, True
            queue.remove(chunk)
        return self.open

    def _waits(self) -> Iterator[float]:
        """How long to wait each time, until a deadline has passed."""
        settings, peers = self.settings, self.peers
        timeout = settings.timeout or math.inf
        patience = settings.timeout or (peers.timeout if peers else math.inf)
        waited = 0.0
        while True:
            seconds = min(_REPORT_EVERY, patience - waited if waited < patience else patience)
            yield seconds
            waited += seconds
            if whom := peers and _awaited(peers, patience):
                text = f"Rank {self.ranks.rank} has waited {waited:g} seconds for {whom}"
                if waited >= patience:
                    raise Timeout(text)
                log.warning(text)
            elif waited >= timeout:
                kind = WorkerTimeout if settings.workers else Timeout
                raise kind(f"No batch came within {timeout:g} seconds, from {self.node!r}.")
            else:
                log.warning("No batch has come for %g seconds, from %r.", waited, self.node)

    async def _chunks(self, resources: Resources) -> Chunks:
        """The rank's batches. Their `after` gives an `EpochPosition`."""
        dealer, peers, settings = self.dealer, self.peers, self.settings
        try:
            audit = self._audit()
            ctx, position = await self._prepare(resources, audit)
            make = self._steps(ctx, position, audit) if self.plan else self._batches(ctx, position, audit)
        except Exception as error:
            if peers:
                reason = failure_text(dealer.rank, error)
                with suppress(Error, TimeoutError):
                    await asyncio.wait_for(
                        self._shake_hands(peers, resources, reason), _START_FAILURE_SECONDS
                    )
                peers.quit(reason)
            raise
        try:
            if peers:
                mine = replace(self.state, position=replace(position, rank=self.state.position.rank))
                line = handshake(mine, self._ending, settings.steps_per_epoch, settings.prefetch)
                await self._shake_hands(peers, resources, line)
                self.agreed = True
                if (asker := self.infos.asker) and asker.offers:
                    await resources.threads.run(asker.withdraw)
            chunks = await make()
            async with aclosing(
                self.copier.moved(chunks, resources.threads) if self.copier else chunks
            ) as steps:
                async for chunk in steps:
                    yield chunk
        except BaseException as error:
            if peers:
                peers.quit(failure_text(dealer.rank, error) if isinstance(error, Exception) else None)
            raise

    def _batches(
        self, ctx: RunContext, position: EpochPosition, audit: Audit
    ) -> Callable[[], Awaitable[Chunks]]:
        """Start the workers, and give what makes the chunks once the ranks have met."""
        dealer, peers, uneven, threads = self.dealer, self.peers, self._ending, ctx.resources.threads
        open_lane = self._opener(ctx)

        async def make() -> Chunks:
            start = position
            if peers:
                saved = replace(position, rank=self.state.position.rank)
                if uneven is None and not await threads.run(ends_evenly, self.node, ctx, dealer, saved):
                    raise Error(UNEVEN)
                if uneven == "allow":
                    await threads.run(peers.leave)
            if skip := self.state.skip:
                log.info("Passing over %s steps.", f"{skip:,}")
                start = replace(start, at=(await pass_over(dealer, start.at, self._dry_opener(ctx), skip))[1])
            chunks = deal(dealer, start.at, open_lane, ctx.ahead)
            if self._exchanges:
                return synchronized(chunks, open_lane, start, dealer, uneven, self._exchange(ctx, audit))
            return _positioned(chunks, start, audit)

        return make

    def _steps(
        self, ctx: RunContext, position: EpochPosition, audit: Audit
    ) -> Callable[[], Awaitable[Chunks]]:
        """The same under `global_batch`. Ranks that count need not talk."""
        cut, peers, ending, threads = self.cut, self.peers, self._ending, ctx.resources.threads
        start, open_steps = self._step_start(position), self._step_opener(ctx)

        async def make() -> Chunks:
            assert cut
            if ending is None:
                await threads.run(check_even, cut, ctx, start)
            deliveries = own_deliveries(open_steps(start), position)
            if self._exchanges:
                deliveries = exchanged(deliveries, start, position, ending, self._exchange(ctx, audit))
                return ended(deliveries, start, ending, open_steps, lambda: None)
            if peers:
                await threads.run(peers.leave)
            return ended(deliveries, start, ending, open_steps, lambda: audit.compare(audit.take()))

        return make

    @property
    def _exchanges(self) -> bool:
        """Whether the ranks go on talking after their handshake."""
        return bool(self.peers) and self._ending != "allow" and not (self.cut and self.cut.counted)

    @property
    def _exchange_memory(self) -> int:
        """The part of `memory` for batches that are made ahead, so that one exchange covers many."""
        free = self.node.pace(self.settings.prefetch) is Pace.FREE
        return self.settings.memory // 4 if self._exchanges and free else 0

    def _exchange(self, ctx: RunContext, audit: Audit) -> Exchange:
        assert self.peers
        return Exchange(self.peers, ctx.resources.threads, audit, self._exchange_memory, self._lag)

    def _step_start(self, position: EpochPosition) -> StepPosition:
        assert self.plan
        at, skip = position.at, self.state.skip
        return StepPosition(self.plan, self.settings.repeats, at, position.turn, position.within, skip)

    def _audit(self) -> Audit:
        return Audit(self.node, self.stopwatch.meters)

    async def _prepare(self, resources: Resources, audit: Audit) -> tuple[RunContext, EpochPosition]:
        state, dealer, cut, plan = self.state, self.dealer, self.cut, self.plan
        check_rank(state.position, self.ranks)
        check_within(state, self.ranks)
        if self.copier and not self.settings.workers:
            resources.buffers.pinned = self.copier.allocator
        exchanges = dealer.world_size == 1 or bool(self.ranks.group and self._ending != "allow")
        lanes, hosts, is_whole = len(dealer.mine), len(dealer.mine), dealer.world_size == 1
        if cut and plan:
            lanes, hosts, is_whole = 1 if cut.counted else len(plan.mine), 1, knows_all(cut, plan)
        workers = processes(self.node, self.settings.workers, hosts)
        if workers and self.delivers:  # They boot during the listing.
            Workers.of(resources).start(workers)
        infos = await resumed_infos(self.node, cut, state, self.infos, resources, self.stopwatch.meters)
        if any(source.takes_latest for source in self.node.sources()):
            await resources.threads.run(self._check_versions)
        pace = self.node.pace(self.settings.prefetch)
        ctx = RunContext(
            state.seed,
            0 if self.settings.steps_per_epoch else state.epoch,
            lanes=(plan or dealer).lanes,
            origins=self.settings.origins,
            shared=dealer.pooled or self.ranks.copied,
            all_tokens=state.position.all_tokens,
            audit=audit.tag if exchanges and not self.ranks.copied else None,
            memory=self.node.share((self.settings.memory - self._exchange_memory) // lanes),
            processes=max(1, workers),
            recurs=pace is Pace.FREE and not self.settings.steps_per_epoch,
            pace=pace,
            resources=resources,
            meters=self.stopwatch.meters,
            infos=infos,
        )
        return ctx, replace(
            state.position.planned_by(plan) if plan else state.position.dealt_by(dealer),
            data=self.infos.summaries(infos),
            contents=await resources.threads.run(self.node.contents),
            rank=None if is_whole else dealer.rank,
        )

    def _check_versions(self) -> None:
        """A commit may come between the starts of two ranks. If this one has version 0, the other raises."""
        ranks, infos = self.settings.ranks.find(), self.infos
        if infos.shared or not (infos.copied or ranks.copied or (ranks.world_size > 1 and not ranks.group)):
            return
        saved: dict[Any, Json] = dict(zip(self.node.listers(), self.state.position.data or (), strict=False))
        for source in self.node.sources():
            if source.takes_latest and snapshot_in(saved.get(source)) in (None, *infos.unnamed):
                info = infos.whole.get(source)
                found = snapshot_in(info.summary() if info else source.describe(False))
                if found and found["version"]:
                    raise Error(
                        f"{source!r} takes its table's latest version, and these ranks cannot compare "
                        "theirs, as they do not all talk through one process group. A commit would lose and "
                        f"repeat rows. Give every rank the same, such as version={found['version']}."
                    )

    async def _shake_hands(self, peers: Peers, resources: Resources, line: Json) -> None:
        if isinstance(verdict := await peers.shake_hands(resources.threads, line, compare_terms), str):
            raise Error(verdict)
        held = self.plan.batches if self.plan and self.settings.padded else 0  # A trainer saves whole steps.
        self._lag = 2 * (verdict + 6) + held  # The verdict is the largest `prefetch`.

    def _runner(
        self, ctx: RunContext, lanes: Sequence[int]
    ) -> Callable[[Node, RunContext, Position], Chunks]:
        if not self.settings.workers:
            return run_lane
        return Workers.of(ctx.resources).prepare(Setup(self.node, self.settings.worker_init), ctx, lanes)

    def _step_opener(self, ctx: RunContext) -> OpenSteps:
        return partial(self._runner(ctx, [0]), self.node, ctx)

    def _dry_opener(self, ctx: RunContext) -> OpenLane:
        """Its lanes give None for each batch, and make no call of the work."""
        run = run_lane if has_counted_batches(self.node) else self._runner(ctx, self.dealer.mine)

        def open_lane(lane: int, position: Position, hand: Hand | None) -> Chunks:
            shared = bool(hand and not hand.is_whole)
            chunks = run(self.node, replace(ctx, lane=lane, shared=ctx.shared or shared, dry=True), position)
            return wanted(chunks, Demand(hand).wants) if shared else chunks

        return open_lane

    def _opener(self, ctx: RunContext) -> OpenLane:
        node, dealer, run = self.node, self.dealer, self._runner(ctx, self.dealer.mine)

        def open_lane(lane: int, position: Position, hand: Hand | None) -> Chunks:
            own = replace(ctx, lane=lane, replica=int(not dealer.is_first(lane)))
            if hand is None or hand.is_whole:
                return run(node, own, position)
            return run(node, replace(own, shared=True, demand=Demand(hand)), position)

        return open_lane


def _awaited(peers: Peers, patience: float) -> str | None:
    """Whom the rank is waiting for, as the end of a sentence."""
    try:
        missing = peers.missing()
    except StoreError as error:
        return f"the others. {error}"
    if not missing:
        return "the others. One of their hosts may have gone silent." if peers.waited >= patience else None
    names = ", ".join(map(str, missing[:8])) + (", ..." if missing[8:] else "")
    return f"rank {names}. All ranks of a group must iterate. To read alone, pass world_size=1."


async def _positioned(chunks: Chunks, position: EpochPosition, audit: Audit) -> Chunks:
    """The chunks of a rank that exchanges nothing with others."""
    async with aclosing(chunks):
        async for chunk in chunks:
            audit.compare(audit.take())
            yield Chunk(chunk.items, partial(_position, position, chunk.after))
    audit.compare(audit.take())


def _position(position: EpochPosition, after: After, k: int) -> EpochPosition:
    return replace(position, at=after(k), fillers={})

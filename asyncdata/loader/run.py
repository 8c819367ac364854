"""One run of a pipeline from a state: its batches are made on the event loop, and awaited by the iterator."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from asyncdata.errors import Error, WorkerError
from asyncdata.loader.audit import Audit
from asyncdata.loader.device import DeviceCopier
from asyncdata.loader.distributed.peers import Peers
from asyncdata.loader.distributed.ranks import RankOptions, Ranks
from asyncdata.loader.distributed.step_sync import (
    UNEVEN,
    compare_terms,
    failure_text,
    handshake,
    synchronized,
)
from asyncdata.loader.distributed.store import StoreError
from asyncdata.loader.lanes import OpenLane, deal, run_lane
from asyncdata.loader.length import ends_evenly
from asyncdata.loader.state import EpochPosition, State, check_rank
from asyncdata.loader.worker_setup import Setup
from asyncdata.loader.workers import Workers, processes
from asyncdata.order.dealer import Dealer, Hand
from asyncdata.pipeline.chunks import After, Chunk, ChunkQueue, Chunks, Json, Position, shifted
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.loop import LoopThread, Resources
from asyncdata.runtime.metrics import Stopwatch

_START_FAILURE_SECONDS = 10.0
"""How long a rank that cannot start waits for the others, to tell them why."""
_REPORT_EVERY = 60.0

log = logging.getLogger("asyncdata")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A loader's checked arguments."""

    workers: int
    prefetch: int
    steps_per_epoch: int | None
    uneven: str | None
    lanes: int | None
    ranks: RankOptions
    memory: int
    pin_memory: bool
    device: Any
    worker_init: Callable[[int], object] | None
    timeout: float | None

    def dealer(self, position: EpochPosition, ranks: Ranks) -> Dealer:
        lanes = position.lanes
        if lanes is None or (position.at is None and lanes % ranks.world_size):  # Nothing binds it yet.
            lanes = self.lanes or ranks.world_size
        pooled = position.pooled and (lanes, ranks.world_size) == (position.lanes, position.world_size)
        return Dealer(lanes, ranks.world_size, ranks.rank, pooled)

    def ending(self, ranks: Ranks) -> str | None:
        """What `uneven` comes to."""
        return self.uneven if ranks.group else "allow"


class Timeout(Error, TimeoutError):
    """The next batch did not come in time. The iterator can be asked again."""


class WorkerTimeout(Timeout, WorkerError):
    pass


class Run:
    """It must not refer to the engine, or a dropped loader would live on in the loop's tasks."""

    def __init__(
        self,
        node: Node,
        infos: SourceInfos,
        settings: Settings,
        state: State,
        ranks: Ranks,
        stopwatch: Stopwatch,
        loop: LoopThread,
    ) -> None:
        self.node, self.infos, self.settings, self.state, self.ranks = node, infos, settings, state, ranks
        self.stopwatch, self.loop = stopwatch, loop
        self.dealer = settings.dealer(state.position, ranks)
        self.copier = (
            DeviceCopier(settings.device, settings.pin_memory)
            if settings.device or settings.pin_memory
            else None
        )
        self.peers = Peers(ranks.group) if ranks.group else None
        stopwatch.lanes = len(self.dealer.mine)
        self.open = True
        self.chunk: Chunk | None = None
        self.items: list[Any] = []
        self.used = 0
        """How many of the chunk's items have been delivered."""
        self._started: ChunkQueue | None = None

    def block(self) -> bool:
        """Wait for more items, and return False at the end."""
        queue = self._queue()
        queue.remove(self.chunk)
        if not queue.ready():
            with self.stopwatch.waiting(first=not self.chunk):
                any(map(queue.block, self._waits()))
        return self._take(queue)

    async def wait(self) -> bool:
        queue = self._queue()
        queue.remove(self.chunk)
        if not queue.ready():
            with self.stopwatch.waiting(first=not self.chunk):
                for seconds in self._waits():
                    if await queue.wait(seconds):
                        break
        return self._take(queue)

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
        dealer, peers, uneven = self.dealer, self.peers, self.settings.ending(self.ranks)
        try:
            audit = Audit(self.node, self.stopwatch.meters)
            ctx, position = await self._prepare(resources, audit)
            open_lane = self._opener(ctx)
            chunks = deal(dealer, position.at, open_lane)
            if self.state.skip:
                log.info("Passing over the %d steps before epoch %d.", self.state.skip, self.state.epoch)
                chunks = _without_first(chunks, self.state.skip)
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
                line = handshake(mine, uneven, self.settings.steps_per_epoch, self.settings.prefetch)
                await self._shake_hands(peers, resources, line)
                even = partial(ends_evenly, self.node, ctx, dealer, mine.position)
                if uneven is None and not await resources.threads.run(even):
                    raise Error(UNEVEN)
                if uneven == "allow":
                    await resources.threads.run(peers.leave)
                else:
                    chunks = synchronized(
                        chunks, open_lane, position, dealer, uneven, peers, resources.threads, audit
                    )
            chunks = _positioned(chunks, position, audit) if uneven == "allow" else chunks
            async with aclosing(
                self.copier.moved(chunks, resources.threads) if self.copier else chunks
            ) as steps:
                async for chunk in steps:
                    yield chunk
        except BaseException as error:
            if peers:
                peers.quit(failure_text(dealer.rank, error) if isinstance(error, Exception) else None)
            raise

    async def _prepare(self, resources: Resources, audit: Audit) -> tuple[RunContext, EpochPosition]:
        state, dealer = self.state, self.dealer
        check_rank(state.position, self.ranks)
        infos = await self.infos.confirmed(resources, state.position.data, self.stopwatch.meters)
        if self.copier and not self.settings.workers:
            resources.buffers.pinned = self.copier.allocator
        exchanges = dealer.world_size == 1 or self.settings.ending(self.ranks) != "allow"
        ctx = RunContext(
            state.seed,
            0 if self.settings.steps_per_epoch else state.epoch,
            lanes=dealer.lanes,
            shared=dealer.pooled or self.ranks.copied,
            all_tokens=state.position.all_tokens,
            audit=audit.tag if exchanges and not self.ranks.copied else None,
            memory=self.node.share(self.settings.memory // len(dealer.mine)),
            processes=max(1, processes(self.node, self.settings.workers, len(dealer.mine))),
            resources=resources,
            meters=self.stopwatch.meters,
            infos=infos,
        )
        return ctx, replace(
            state.position.dealt_by(dealer),
            data=self.infos.summaries(infos),
            contents=await resources.threads.run(self.node.contents),
            rank=dealer.rank if dealer.world_size > 1 else None,
        )

    async def _shake_hands(self, peers: Peers, resources: Resources, line: Json) -> None:
        if isinstance(verdict := await peers.shake_hands(resources.threads, line, compare_terms), str):
            raise Error(verdict)
        # Another rank's loop is at most this far behind, and a step takes up to two exchanges.
        peers.keep(2 * (verdict + 6))

    def _opener(self, ctx: RunContext) -> OpenLane:
        node, settings, resources = self.node, self.settings, ctx.resources
        run: Callable[[Node, RunContext, Position], Chunks] = run_lane
        if settings.workers:
            workers = resources.shared(Workers, lambda: Workers(resources))
            run = workers.prepare(Setup(node, settings.worker_init), ctx, self.dealer.mine)

        def open_lane(lane: int, position: Position, hand: Hand | None) -> Chunks:
            if hand is None or hand.is_whole:
                return run(node, replace(ctx, lane=lane), position)
            return run(node, replace(ctx, lane=lane, shared=True, demand=Demand(hand)), position)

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


async def _without_first(chunks: Chunks, count: int) -> Chunks:
    async with aclosing(chunks):
        async for chunk in chunks:
            if count < len(chunk.items):
                yield Chunk(chunk.items[count:], partial(shifted, chunk.after, count)) if count else chunk
            count = max(0, count - len(chunk.items))


async def _positioned(chunks: Chunks, position: EpochPosition, audit: Audit) -> Chunks:
    """The chunks of a rank that exchanges nothing with others."""
    async with aclosing(chunks):
        async for chunk in chunks:
            audit.compare(audit.take())
            yield Chunk(chunk.items, partial(_position, position, chunk.after))
    audit.compare(audit.take())


def _position(position: EpochPosition, after: After, k: int) -> EpochPosition:
    return replace(position, at=after(k), fillers={})

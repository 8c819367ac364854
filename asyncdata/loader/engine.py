"""What lasts across a loader's epochs: where it is, what it has running, and what it must release."""

import asyncio
import logging
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from asyncdata.errors import Error, StateError, warn
from asyncdata.loader.adapt import adapt
from asyncdata.loader.delivery import Delivery
from asyncdata.loader.distributed.peers import Peers
from asyncdata.loader.distributed.ranks import Ranks
from asyncdata.loader.epochs import EpochCounter
from asyncdata.loader.iterator import OVERTAKEN, EpochIterator
from asyncdata.loader.live import refuse_seek
from asyncdata.loader.rank_steps import knows_all
from asyncdata.loader.reweighting import UnknownAmount, edits_of, reweighted
from asyncdata.loader.run import Run
from asyncdata.loader.seek import Probe, state_before
from asyncdata.loader.settings import Settings
from asyncdata.loader.source_stats import SourceStats, only_counts, source_stats
from asyncdata.loader.state import (
    EpochPosition,
    State,
    batch_sizes,
    check_rank,
    difference,
    fingerprint_of,
    reopened,
    restated,
)
from asyncdata.loader.state_conversion import check_within, converted
from asyncdata.loader.state_format import encode
from asyncdata.order.dealer import Dealer
from asyncdata.pipeline.context import differ
from asyncdata.pipeline.iteration import streams_of
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import uses_helpers
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.loop import LoopThread
from asyncdata.runtime.metrics import Meters, Stopwatch
from asyncdata.runtime.signals import Signal, running_loop, running_trio

_MANY_MORE = 4

log = logging.getLogger("asyncdata")


@dataclass
class _PendingLoad:
    """A state that can only be adapted after a listing, for which an event loop must not be blocked."""

    state: State
    epochs: list[int] = field(default_factory=list)
    """Those that `set_epoch` has been given since."""
    listing: Future[None] | None = None
    listed: Signal = field(default_factory=Signal)

    def start(self, infos: SourceInfos) -> Future[None]:
        """Begin the listing in a thread, unless that has been done."""
        if self.listing:
            return self.listing
        listing = self.listing = Future()

        def make() -> None:
            try:
                infos.make_to_adapt(self.state.position.data)
                listing.set_result(None)
            except BaseException as error:
                listing.set_exception(error)
            self.listed.notify()

        threading.Thread(target=make, name="asyncdata-listing", daemon=True).start()
        return listing


class Engine:
    def __init__(self, node: Node, infos: SourceInfos, settings: Settings, epochs: EpochCounter) -> None:
        self.node, self.infos, self.settings, self.epochs = node, infos, settings, epochs
        self.stopwatch = Stopwatch(Meters(node.nodes()))
        self.repeated = False
        """Whether the last batch only kept this rank in step."""
        self.last = Delivery(step_done=not epochs.state(local=True).position.within)
        """What is known of the last batch, with `global_batch` or `origins`."""
        self.has_snapshots = False
        """Positions of a pass may be asked for after its end."""
        self._loop: LoopThread | None = None
        self._run: Run | None = None
        self._iterator: weakref.ref[EpochIterator[Any]] | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._contents: list[str | None] | None = None
        """Of the sources when this pass began, if its run is older. Data may be edited between passes."""
        self._agreed = False
        """Whether the last run that was stopped had passed its handshake."""
        self._said: set[str] = set()
        self._pending: _PendingLoad | None = None
        self._loading = threading.RLock()

    @property
    def iterator(self) -> EpochIterator[Any] | None:
        """That of the pass under way."""
        iterator = self._iterator and self._iterator()
        return iterator if iterator and iterator.live else None

    def begin(self, iterator: EpochIterator[Any], loop: asyncio.AbstractEventLoop | None) -> Run:
        """Start a pass, on the caller's loop or else in a thread."""
        self.finish_loading()
        self.epochs.check_next_pass()
        if earlier := self.iterator:
            earlier.cut(OVERTAKEN)
        self.epochs.begin()
        self._follow_changes()
        self._loop = self._serving(loop)
        self.epochs.jumped &= not self.node.only_live  # Its next items are the same in any epoch.
        if self.epochs.jumped or not (self._run and self._run.open):
            self._stop("it was replaced")
            self._run, self.epochs.jumped = self._plan(self._loop), False
            self._release_when_dropped(self._loop, self._run.peers)
            self._contents = None
        else:
            self._contents = self.node.contents()
        self._iterator, self.repeated = weakref.ref(iterator), False
        return self._run

    def set_epoch(self, epoch: int) -> None:
        if self._pending:
            self._pending.epochs.append(epoch)
        self.epochs.choose(epoch, bool(self.iterator))

    def seek(self, step: int) -> None:
        refuse_seek(self.node)
        self._stop("seek was called")
        epochs = self.epochs
        try:
            base = epochs.state()
        except StateError:  # The other ranks' positions are gone.
            base = replace(epochs.start, strayed=True)
        position, ranks = base.position, self.settings.ranks.find()
        resized = not self.settings.global_batch and position.world_size not in (None, ranks.world_size)
        if (
            base.strayed
            or resized
            or self._may_have_missed_steps(base, ranks)
            or base.steps + bool(position.within) > step
        ):
            base = self.settings.first_state(self.node, base.seed)
        probes: list[Probe] = []

        def probe(state: State) -> Probe:
            loop = self._loop = self._serving(None)
            probes[:] = [
                Probe(self.node, self.infos, self.settings, state, ranks, self.stopwatch, loop, talks=False)
            ]
            return probes[0]

        try:
            self.load(state_before(step, base, self.node, self.settings, probe), "seek was called")
        finally:
            for unfinished in probes:
                unfinished.cancel()

    def _may_have_missed_steps(self, state: State, ranks: Ranks) -> bool:
        """A rank that hears nothing of the others' lanes counts no steps after the end of its own."""
        if not (cut := self.settings.cut(self.node)) or not state.epoch or self.node.endless:
            return False
        plan = self.settings.plan(cut, state.position, ranks)
        return not knows_all(cut, plan) and self.settings.step_ending(cut, plan, ranks) == "allow"

    def end_epoch(self) -> None:
        infos = self.infos
        self.epochs.data = infos.summaries(infos.whole) if infos.complete else None
        self.epochs.end()
        if self._run and not (self.settings.steps_per_epoch or self.has_snapshots):
            self._run.leave()

    def restore(self, loaded: State, strict: bool) -> None:
        """Load a state, unless it does not fit."""
        if (loaded.taken is None) != (self.settings.steps_per_epoch is None):
            how = "without" if loaded.taken is None else "with"
            raise StateError(f"The state was saved {how} steps_per_epoch, which the order depends on.")
        if not strict and self.node.listers() and (running_loop() or running_trio()):
            self.load(loaded, "a state was loaded")
            self._pending = _PendingLoad(loaded)
            return
        if not strict:
            self.infos.make_to_adapt(loaded.position.data)
        self._restore(loaded, strict)
        self._pending = None

    async def await_listing(self) -> None:
        """After this, `finish_loading` does not block."""
        while (pending := self._pending) and not (listing := pending.start(self.infos)).done():
            await pending.listed.until(listing.done)

    def finish_loading(self) -> None:
        """If the state does not fit, this raises each time, until another is loaded."""
        if not (pending := self._pending):
            return
        pending.listed.block_until((listing := pending.start(self.infos)).done)
        if error := listing.exception():
            pending.listing = None
            raise error
        with self._loading:  # Another thread may be asking for the state.
            if pending is self._pending:
                self._restore(pending.state, strict=False)
                self._pending = None
                for epoch in pending.epochs:
                    self.set_epoch(epoch)

    def _restore(self, loaded: State, strict: bool) -> None:
        with reopened(loaded, self.node):
            self.load(self._fitted(loaded, strict), "a state was loaded")

    def _fitted(self, loaded: State, strict: bool) -> State:
        fingerprint, loaded = fingerprint_of(self.node), restated(loaded, self.node)
        before = loaded.pipeline
        edited, edits = edits_of(loaded, self.node)
        if strict and (found := difference(edited.pipeline, fingerprint, "in the state")):
            raise StateError(f"The state is from another pipeline: {found}. strict=False loads what fits.")
        if not strict:
            edited = adapt(edited, self.node, fingerprint, self.infos.whole)
        try:
            loaded = reweighted(edited, self.node, edits, strict) if edits else edited
        except UnknownAmount:
            if strict:
                raise
            loaded = adapt(
                loaded, self.node, fingerprint, self.infos.whole
            )  # The stages after mix begin anew.
        sources = self.node.sources()
        for source in sources if strict and loaded.position.at and not loaded.position.contents else ():
            source.check_unconfirmed()
        for source, saved in zip(sources, loaded.position.contents or (), strict=False):
            if differ([saved], [source.content()]):
                raise StateError(
                    f"The state is from other data: {type(source).name} does not have the same items in the "
                    "same order as it had. With strict=False, that source begins again."
                )
        sizes, loaded = batch_sizes(self.node), converted(loaded, self.node, self.settings)
        if strict and loaded.position.counts_batches and loaded.batch_sizes != sizes:
            raise StateError(
                f"The state was saved with batches of {loaded.batch_sizes}, and these are of {sizes}. Its "
                "ranks had come unequally far in a lane that they shared, so only the same batches can go on "
                "exactly. Change the size at the next epoch, or let strict=False repeat some samples."
            )
        if (ranks := self.settings.ranks.find()).origin:  # Otherwise a group may yet be made.
            check_rank(loaded.position, ranks)
            check_within(loaded, ranks)
        resized = loaded.global_step is None and loaded.position.world_size != ranks.world_size
        strayed = loaded.strayed or (loaded.step > 0 and (resized or before != fingerprint))
        return replace(loaded, batch_sizes=sizes, strayed=strayed)

    def load(self, state: State, reason: str) -> None:
        self._stop(reason)
        self.last = Delivery(step_done=not state.position.within)
        self.epochs = EpochCounter(state, self.settings.steps_per_epoch, loaded=True, node=self.node)

    def save(self, epochs: EpochCounter, local: bool) -> dict[str, str]:
        """It may be called from any thread, while the loader goes on."""
        state = self._state_of(epochs, local)
        if state.position.contents and state.taken is not None and self._run:
            contents = self._contents if self.iterator else self.node.contents()
            state = state.with_position(contents=contents or state.position.contents)
        if cut := self.settings.cut(self.node):
            plan = self.settings.plan(cut, state.position, ranks := self.settings.ranks.find())
            if state.position.lanes is None:
                state = replace(state, position=state.position.planned_by(plan))
            alone = local or self.settings.ending(ranks) == "allow"
            if alone and not (knows_all(cut, plan) or state.position.within) and state.position.rank is None:
                state = replace(state, position=replace(state.position.planned_by(plan), rank=ranks.rank))
        elif state.position.rank is None:
            ranks = self.settings.ranks.find()
            alone = ranks.world_size > 1 and (local or self.settings.ending(ranks) == "allow")
            if alone or state.position.lanes is None:
                position = state.position.dealt_by(self.settings.dealer(state.position, ranks))
                state = replace(state, position=replace(position, rank=ranks.rank if alone else None))
        if at := state.position.at:
            state = state.with_position(at={lane: only_counts(self.node, each) for lane, each in at.items()})
        return encode(state)

    def sources(self) -> tuple[SourceStats, ...]:
        if not self.node.mixtures or self._pending:  # That state's positions are still another pipeline's.
            return ()
        return source_stats(self.node, self.epochs.widest(), self.infos.whole)

    def close(self, reason: str) -> None:
        if loop := self._detach(reason):
            loop.close()

    async def aclose(self, reason: str) -> None:
        if loop := self._detach(reason):
            await loop.aclose()

    def _serving(self, loop: asyncio.AbstractEventLoop | None) -> LoopThread:
        """What runs a new pass, on the caller's loop or else in a thread."""
        serving = self._loop
        if not (serving and serving.serves(loop)):
            self.close("it was replaced")
            self._release_when_dropped(serving := LoopThread(loop, streams_of(self.node)), None)
        serving.resources.begin_pass()
        return serving

    def _state_of(self, epochs: EpochCounter, local: bool) -> State:
        while True:
            before = epochs.now
            try:
                return epochs.state(local)
            except StateError:  # The other ranks' positions are deleted once the loader has moved on.
                if epochs.now is before:
                    raise

    def _stop(self, reason: str) -> None:
        run, self._run, self.repeated = self._run, None, False
        if run and run.loop.is_local:
            if iterator := self.iterator:
                iterator.cut(reason)
            with suppress(Error):  # Whoever asks for the state hears of it then.
                self.epochs.settle()
            run.leave()
            self._agreed = run.agreed
        self._iterator = None

    def _detach(self, reason: str) -> LoopThread | None:
        """Stop, leave the other ranks, and hand over the loop to be closed."""
        self._stop(reason)
        loop, self._loop = self._loop, None
        if self._finalizer and (pending := self._finalizer.detach()):
            _close_peers(*pending[2])
        return loop

    def _release_when_dropped(self, loop: LoopThread, peers: Peers | None) -> None:
        """Neither refers to a stage, whose function may refer to the loader."""
        earlier, self._finalizer = self._finalizer, weakref.finalize(self, _release, loop, peers)
        if earlier:
            earlier.detach()

    def _follow_changes(self) -> None:
        """The data of `items` may grow between epochs."""
        now, epochs = fingerprint_of(self.node), self.epochs
        if not (found := difference(epochs.start.pipeline, now, "before", "now")):
            return
        if epochs.is_midway:
            raise StateError(f"The pipeline has changed in the middle of its data: {found}.")
        epochs.now = replace(epochs.start, pipeline=now), None
        epochs.jumped = True

    def _plan(self, loop: LoopThread) -> Run:
        state, ranks = self.epochs.state(), self.settings.ranks.find()
        self._report(state, ranks)
        if self.epochs.unanswered and self.settings.uneven == "allow":
            ranks = replace(ranks, group=None)  # The others go on with their pass, and will not shake hands.
        # Nor do ranks that count hear of one another's errors.
        cut = self.settings.cut(self.node)
        alone = self.epochs.unanswered and self._agreed and cut and cut.counted
        return Run(self.node, self.infos, self.settings, state, ranks, self.stopwatch, loop, talks=not alone)

    def _report(self, state: State, ranks: Ranks) -> None:
        settings = self.settings
        if cut := settings.cut(self.node):
            plan = settings.plan(cut, state.position, ranks)
            if ranks.origin and self._is_news(repr(plan)):
                text = "Rank %d of %d, from %s, gives %d batches in a step, from %d lanes."
                log.info(text, ranks.rank, ranks.world_size, ranks.origin, plan.batches, plan.lanes)
            if knows_all(cut, plan):
                return
        else:
            self._report_lanes(state, ranks)
        unmet = ranks.world_size > 1 and settings.uneven not in (None, settings.ending(ranks))
        if unmet and self._is_news("alone"):
            warn(f"uneven={settings.uneven!r} needs a process group. Without one, each rank ends alone.")

    def _report_lanes(self, state: State, ranks: Ranks) -> None:
        settings = self.settings
        dealer = settings.dealer(state.position, ranks)
        if ranks.origin and self._is_news(repr(dealer)):
            text = "Rank %d of %d, from %s, with %d lanes."
            log.info(text, ranks.rank, ranks.world_size, ranks.origin, dealer.lanes)
        if len(dealer.mine) < settings.workers and not uses_helpers(self.node) and self._is_news("idle"):
            warn(
                f"This rank has {len(dealer.mine)} lanes, so only as many workers run. Others would share "
                "the calls of plain functions, and this pipeline has none. More lanes spread the rest."
            )
        if (costs := _resize_cost(dealer, state.position)) and self._is_news(costs):
            warn(costs)

    def _is_news(self, subject: str) -> bool:
        new = subject not in self._said
        self._said.add(subject)
        return new


def _close_peers(loop: LoopThread, peers: Peers | None) -> None:
    if peers and loop.is_local:
        peers.close()


def _release(loop: LoopThread, peers: Peers | None) -> None:
    _close_peers(loop, peers)
    loop.close()


def _resize_cost(dealer: Dealer, position: EpochPosition) -> str | None:
    """What this number of lanes costs on this world size, if it is worth saying."""
    lanes, size, now = dealer.lanes, dealer.world_size, len(dealer.mine)
    before = len(Dealer(lanes, position.world_size or size).mine)
    if dealer.class_size == 1 and now < _MANY_MORE * before:
        return None
    sizes = [
        n
        for n in range(1, lanes + 1)
        if not lanes % n and (dealer.class_size > 1 or lanes < _MANY_MORE * before * n)
    ]
    nearest = ", ".join(map(str, sorted(sorted(sizes, key=lambda n: abs(n - size))[:6])))
    work = f"the data is read {dealer.repetition:.3g} times, and " if dealer.class_size > 1 else ""
    return (
        f"With {lanes} lanes on {size} ranks, {work}this rank holds the buffers of {now} lanes. "
        f"These world sizes avoid that: {nearest}. A state keeps its lanes until its epoch ends."
    )

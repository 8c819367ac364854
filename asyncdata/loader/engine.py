"""What lasts across a loader's epochs: where it is, what it has running, and what it must release."""

import asyncio
import logging
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any

from asyncdata.errors import Error, StateError, warn
from asyncdata.loader.distributed.peers import Peers
from asyncdata.loader.distributed.ranks import Ranks
from asyncdata.loader.fingerprint import difference, fingerprint_of
from asyncdata.loader.iterator import EpochIterator
from asyncdata.loader.progress import Progress
from asyncdata.loader.run import Run
from asyncdata.loader.settings import Settings, cost
from asyncdata.loader.state import State, encode
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import uses_helpers
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.runtime.loop import LoopThread
from asyncdata.runtime.metrics import Meters, Stopwatch

log = logging.getLogger("asyncdata")


class Engine:
    def __init__(self, node: Node, infos: SourceInfos, settings: Settings, progress: Progress) -> None:
        self.node, self.infos, self.settings, self.progress = node, infos, settings, progress
        self.stopwatch = Stopwatch(Meters(node.nodes()))
        self.repeated = False
        """Whether the last batch only kept this rank in step."""
        self.bookmarked = False
        """Positions of a pass may be asked for after its end."""
        self._loop: LoopThread | None = None
        self._run: Run | None = None
        self._iterator: weakref.ref[EpochIterator[Any]] | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._said: set[str] = set()

    @property
    def iterator(self) -> EpochIterator[Any] | None:
        """That of the pass under way."""
        iterator = self._iterator and self._iterator()
        return iterator if iterator and iterator.live else None

    def begin(self, iterator: EpochIterator[Any], loop: asyncio.AbstractEventLoop | None) -> Run:
        """Start a pass, on the caller's loop or else in a thread."""
        if earlier := self.iterator:
            earlier.cut("a newer iterator of the same loader has started")
        self.progress.begin()
        if self._has_changed() or not (self._loop and self._loop.serves(loop)):
            self.close("it was replaced")
            self._loop = LoopThread(loop)
            self._release_when_dropped(self._loop, None)
        if not (self._run and self._run.open):
            self._stop("it was replaced")
            self._run = self._plan(self._loop)
            self._release_when_dropped(self._loop, self._run.peers)
        self._iterator, self.repeated = weakref.ref(iterator), False
        return self._run

    def end_epoch(self) -> None:
        infos = self.infos
        self.progress.data = infos.summaries(infos.whole) if infos.complete else None
        self.progress.end()
        if self._run and not (self.settings.steps_per_epoch or self.bookmarked):
            self._run.leave()

    def load(self, state: State, reason: str) -> None:
        self._stop(reason)
        self.progress = Progress(state, loaded=True)

    def save(self, progress: Progress, local: bool) -> dict[str, str]:
        state = progress.state(local)
        if state.place.rank is None:
            ranks = self.settings.ranks.find()
            alone = ranks.world_size > 1 and (local or self.settings.ending(ranks) == "allow")
            if alone or state.place.lanes is None:
                place = state.place.dealt_by(self.settings.dealer(state.place, ranks))
                state = replace(state, place=replace(place, rank=ranks.rank if alone else None))
        return encode(state)

    def close(self, reason: str) -> None:
        if loop := self._detach(reason):
            loop.close()

    async def aclose(self, reason: str) -> None:
        if loop := self._detach(reason):
            await loop.aclose()

    def _stop(self, reason: str) -> None:
        run, self._run, self.repeated = self._run, None, False
        if run and run.loop.is_local:
            if iterator := self.iterator:
                iterator.cut(reason)
            with suppress(Error):  # Whoever asks for the state hears of it then.
                self.progress.settle()
            run.leave()
        self._iterator = None

    def _detach(self, reason: str) -> LoopThread | None:
        """Stop, leave the other ranks, and hand over the loop to be closed."""
        self._stop(reason)
        loop, self._loop = self._loop, None
        if self._finalizer and (pending := self._finalizer.detach()):
            _part(*pending[2])
        return loop

    def _release_when_dropped(self, loop: LoopThread, peers: Peers | None) -> None:
        """Neither refers to a stage, whose function may refer to the loader."""
        earlier, self._finalizer = self._finalizer, weakref.finalize(self, _release, loop, peers)
        if earlier:
            earlier.detach()

    def _has_changed(self) -> bool:
        """The data of `items` may grow between epochs, and workers then need a new copy."""
        now, progress = fingerprint_of(self.node), self.progress
        if not (found := difference(progress.start.pipeline, now, "before", "now")):
            return False
        if progress.last or progress.start.place.at is not None:
            raise StateError(f"The pipeline has changed in the middle of its data: {found}.")
        progress.start = replace(progress.start, pipeline=now)
        return True

    def _plan(self, loop: LoopThread) -> Run:
        state, ranks = self.progress.state(), self.settings.ranks.find()
        self._report(state, ranks)
        return Run(self.node, self.infos, self.settings, state, ranks, self.stopwatch, loop)

    def _report(self, state: State, ranks: Ranks) -> None:
        settings = self.settings
        dealer = settings.dealer(state.place, ranks)
        if ranks.origin and self._is_news(repr(dealer)):
            text = "Rank %d of %d, from %s, with %d lanes."
            log.info(text, ranks.rank, ranks.world_size, ranks.origin, dealer.lanes)
        if len(dealer.mine) < settings.workers and not uses_helpers(self.node) and self._is_news("idle"):
            warn(
                f"This rank has {len(dealer.mine)} lanes, so only as many workers run. Others would share "
                "the calls of plain functions, and this pipeline has none. More lanes spread the rest."
            )
        if (costs := cost(dealer, state.place)) and self._is_news(costs):
            warn(costs)
        unmet = ranks.world_size > 1 and settings.uneven not in (None, settings.ending(ranks))
        if unmet and self._is_news("alone"):
            warn(f"uneven={settings.uneven!r} needs a process group. Without one, each rank ends alone.")

    def _is_news(self, subject: str) -> bool:
        new = subject not in self._said
        self._said.add(subject)
        return new


def _part(loop: LoopThread, peers: Peers | None) -> None:
    if peers and loop.is_local:
        peers.part()


def _release(loop: LoopThread, peers: Peers | None) -> None:
    _part(loop, peers)
    loop.close()

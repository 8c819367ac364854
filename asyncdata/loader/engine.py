"""A loader's workings: where it is, what it has running, and what it must release."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from asyncdata.core.errors import Error, StateError
from asyncdata.core.host import Host
from asyncdata.core.meters import Meters
from asyncdata.core.node import Node
from asyncdata.core.surveys import Surveys
from asyncdata.core.wording import warn
from asyncdata.loader.delivery import Pass
from asyncdata.loader.devices import Mover
from asyncdata.loader.feed import Feed
from asyncdata.loader.fingerprint import difference, fingerprint_of
from asyncdata.loader.peers import Peers
from asyncdata.loader.progress import Progress
from asyncdata.loader.run import Run
from asyncdata.loader.settings import Settings, cost
from asyncdata.loader.state import State, encode
from asyncdata.loader.stopwatch import Stopwatch

log = logging.getLogger("asyncdata")


class Parting:
    """What is left to do when a loader is dropped. It refers to no stage, and so not to the loader."""

    def __init__(self) -> None:
        self.host: Host | None = None
        self.peers: Peers | None = None

    def take(self) -> Host | None:
        """Leave the other ranks, and hand over the host to be closed."""
        host, peers, self.host, self.peers = self.host, self.peers, None, None
        if peers and host and host.is_local:
            peers.part()
        return host

    def __call__(self) -> None:
        if host := self.take():
            host.close()


class Engine:
    def __init__(self, node: Node, surveys: Surveys, settings: Settings, progress: Progress) -> None:
        self.progress = progress
        self.node, self.surveys, self.settings = node, surveys, settings
        self.parting = Parting()
        self.stopwatch = Stopwatch(Meters(node.nodes()))
        self.current: Pass | None = None
        self.bookmarked = False
        """Places of a pass may be asked for after its end."""
        self._said: set[str] = set()

    def begin(self, loop: asyncio.AbstractEventLoop | None) -> Pass:
        if self.current:
            self.current.cut("a newer iterator of the same loader has started")
        self.progress.begin()
        host = self.parting.host
        if self._has_changed() or not (host and host.serves(loop)):
            self.stop("it was replaced")
            self.parting()
            host = self.parting.host = Host(loop)
        if self.current and self.current.feed.open:
            feed = self.current.feed
        else:
            self.stop("it was replaced")
            feed = Feed(self._plan(), host)
        self.current = Pass(feed, self.progress, self.settings.steps_per_epoch, self.bookmarked)
        return self.current

    def stop(self, reason: str) -> None:
        current, self.current = self.current, None
        if current and self.parting.host and self.parting.host.is_local:
            current.cut(reason)
            with suppress(Error):  # Whoever asks for the state hears of it then.
                self.progress.settle()
            current.feed.leave()

    def load(self, state: State, reason: str) -> None:
        self.stop(reason)
        self.progress = Progress(state, loaded=True)

    def save(self, progress: Progress, local: bool) -> dict[str, str]:
        state = progress.state(local)
        if state.place.rank is None:
            ranks = self.settings.ranks.find()
            alone = ranks.world_size > 1 and (local or self.settings.ending(ranks) == "allow")
            if alone or state.place.lanes is None:
                lanes = self.settings.schedule(state.place, ranks).lanes
                state = state.placed(
                    lanes=lanes, world_size=ranks.world_size, rank=ranks.rank if alone else None
                )
        return encode(state)

    def _has_changed(self) -> bool:
        """The data of `items` may grow between epochs, and workers then need a new copy."""
        now, progress = fingerprint_of(self.node), self.progress
        if not (found := difference(progress.start.pipeline, now, "before", "now")):
            return False
        if progress.last or progress.start.place.at is not None:
            raise StateError(f"The pipeline has changed in the middle of its data: {found}.")
        progress.start = replace(progress.start, pipeline=now)
        return True

    def _plan(self) -> Run:
        state, settings = self.progress.state(), self.settings
        ranks = settings.ranks.find()
        schedule = settings.schedule(state.place, ranks)
        if ranks.origin and self._is_news(repr(schedule)):
            log.info(
                "Rank %d of %d, from %s, with %d lanes.",
                ranks.rank,
                ranks.world_size,
                ranks.origin,
                schedule.lanes,
            )
        if len(schedule.mine) < settings.workers and self._is_news("idle"):
            warn(f"This rank has {len(schedule.mine)} lanes, so only as many workers run.")
        if (text := cost(schedule, state.place)) and self._is_news(text):
            warn(text)
        if (
            ranks.world_size > 1
            and settings.uneven not in (None, settings.ending(ranks))
            and self._is_news("alone")
        ):
            warn(f"uneven={settings.uneven!r} needs a process group. Without one, each rank ends alone.")
        mover = (
            Mover(settings.device, settings.pin_memory) if settings.device or settings.pin_memory else None
        )
        self.stopwatch.lanes = len(schedule.mine)
        peers = self.parting.peers = Peers(ranks.group) if ranks.group else None
        return Run(self.node, self.surveys, settings, state, ranks, schedule, peers, self.stopwatch, mover)

    def _is_news(self, subject: str) -> bool:
        new = subject not in self._said
        self._said.add(subject)
        return new

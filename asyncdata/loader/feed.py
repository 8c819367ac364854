"""The consumer's end of a run, which keeps the deadlines."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from asyncdata.core.ahead import Ahead
from asyncdata.core.chunk import Chunk
from asyncdata.core.errors import Error, WorkerError
from asyncdata.core.host import Host
from asyncdata.loader.run import Run

_REPORT_EVERY = 60.0

log = logging.getLogger("asyncdata")


class Timeout(Error, TimeoutError):
    """The next batch did not come in time. The iterator can be asked again."""


class WorkerTimeout(Timeout, WorkerError):
    pass


class Feed:
    def __init__(self, run: Run, host: Host) -> None:
        self.run, self._host = run, host
        self.chunk: Chunk | None = None
        self.items: list[Any] = []
        self.used = 0
        self.open = True
        self._started: Ahead | None = None

    @property
    def _ahead(self) -> Ahead:
        """The run starts when it is first waited for, so a pass with no steps left greets nobody."""
        if not self._started:
            self._started = self._host.start(
                self.run.chunks(self._host.resources), self.run.settings.prefetch
            )
        return self._started

    def block(self) -> bool:
        """Wait for more items, and return False at the end."""
        self._ahead.remove(self.chunk)
        if not self._ahead.ready():
            with self.run.stopwatch.waiting(first=not self.chunk):
                any(map(self._ahead.block, self._waits()))
        return self._take()

    async def wait(self) -> bool:
        self._ahead.remove(self.chunk)
        if not self._ahead.ready():
            with self.run.stopwatch.waiting(first=not self.chunk):
                for seconds in self._waits():
                    if await self._ahead.wait(seconds):
                        break
        return self._take()

    def cancel(self) -> None:
        """Stop the run. The places of its batches can still be asked for."""
        self.open, self.chunk, self.items, self.used = False, None, [], 0
        if self._started:
            self._host.cancel(self._started)
            self._started.clear()
        if self.run.peers:
            self.run.peers.quit()

    def leave(self) -> None:
        self.cancel()
        if self.run.peers:
            self.run.peers.leave()

    def _take(self) -> bool:
        self.open = False  # Unless a chunk comes.
        if chunk := self._ahead.peek():
            self.chunk, self.items, self.used, self.open = chunk, chunk.items, 0, True
            self._ahead.remove(chunk)
        return self.open

    def _waits(self) -> Iterator[float]:
        """How long to wait each time, until a deadline has passed."""
        settings, peers = self.run.settings, self.run.peers
        timeout = settings.timeout or math.inf
        patience = settings.timeout or (peers.patience if peers else math.inf)
        waited = 0.0
        while True:
            seconds = min(_REPORT_EVERY, patience - waited if waited < patience else math.inf)
            yield seconds
            waited += seconds
            if missing := peers and peers.missing():
                names = ", ".join(map(str, missing[:8])) + (", ..." if missing[8:] else "")
                text = f"Rank {self.run.ranks.rank} has waited {waited:g} seconds for rank {names}."
                if waited >= patience:
                    raise Timeout(
                        f"{text} All ranks of a group must iterate. To read alone, pass world_size=1."
                    )
                log.warning(text)
            elif waited >= timeout:
                kind = WorkerTimeout if settings.workers else Timeout
                raise kind(f"No batch came within {timeout:g} seconds, from {self.run.node!r}.")
            else:
                log.warning("No batch has come for %g seconds, from %r.", waited, self.run.node)

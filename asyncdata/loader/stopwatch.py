"""How long the training loop has run, and how much of that it has waited."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from asyncdata.core.meters import Meters, Span, profiled


class Stopwatch:
    def __init__(self, meters: Meters) -> None:
        self.meters = meters
        self.lanes = 1
        self.starting = 0.0
        """The waits for the first batch of each run."""
        self.waited = 0.0
        """All other waits."""
        self._finished = 0.0
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        """The time spent within passes."""
        return self._finished + (0.0 if self._since is None else perf_counter() - self._since)

    def start(self) -> None:
        self._finished, self._since = self.seconds, perf_counter()

    def stop(self) -> None:
        self._finished, self._since = self.seconds, None

    @contextmanager
    def waiting(self, first: bool) -> Iterator[None]:
        start = perf_counter()
        try:
            with profiled("wait for a batch"):
                yield
        finally:
            end = perf_counter()
            self.starting += (end - start) * first
            self.waited += (end - start) * (not first)
            self.meters.spans.append(Span(None, 0, start, end, os.getpid()))

"""Counting what each stage does. It costs a few clock readings for each chunk."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, fields
from time import perf_counter
from typing import Any, NamedTuple

from asyncdata.runtime.stalls import Stalls

_MOST_EVENTS = 20_000
PLACE_RECORDS = 256
"""So many consecutive records of a file or block count as one place of the data."""


@dataclass(slots=True)
class Meter:
    """One stage's totals over the lanes of a process. Only its event loop changes them."""

    items: int = 0
    asked: float = 0.0
    """The seconds for which the next stage has waited for this one."""
    waiting: float = 0.0
    """The seconds for which this one has waited for its input."""
    skips: int = 0
    retries: int = 0
    bytes: int = 0
    # The rest are counted by `read` alone.
    share: int = 0
    """The bytes of the spans that it has opened."""
    needed: int = 0
    """The bytes that it must fetch for them."""
    divisible: int = 0
    """How many of them are of files that can be read in blocks."""
    records: int = 0
    places: int = 0
    """How many places those records are from."""
    widths: int = 0
    """The sum, over the records, of the spans that were open."""
    passes: int = 0
    """How often a lane has been read from its start to its end."""
    passed: int = 0
    """The records of those passes."""


_COUNTS = [field.name for field in fields(Meter)]


class TraceEvent(NamedTuple):
    """The making of one chunk, or with `stage` None a wait of the training loop."""

    stage: int | None
    lane: int
    start: float
    end: float
    process: int


Reading = tuple[list[list[float]], list[TraceEvent], list[Any], dict[int, str]]

retrying: ContextVar[Meter | None] = ContextVar("retrying", default=None)
"""Where the storage counts the retries of the current task."""


class Meters:
    """The meters of one pipeline, by the identity of its nodes, which it does not keep alive."""

    def __init__(self, nodes: Iterable[object] = ()) -> None:
        self._numbers = {key: number for number, key in enumerate(dict.fromkeys(map(id, nodes)))}
        self._meters = [Meter() for _ in self._numbers]
        self.events: deque[TraceEvent] = deque(maxlen=_MOST_EVENTS)
        self.reports: list[Any] = []
        """For the `Audit`, which compares them with those of other lanes and ranks."""
        self.warnings: dict[int, str] = {}
        """The first of each stage, by its number. The training process issues them."""
        self._issued = 0

    def of(self, node: object) -> Meter:
        return self._meters[self._numbers[id(node)]] if id(node) in self._numbers else Meter()

    def number(self, node: object) -> int:
        return self._numbers[id(node)]

    def made(self, node: object, lane: int, start: float, items: int) -> None:
        if (number := self._numbers.get(id(node))) is not None:
            meter, end = self._meters[number], perf_counter()
            meter.items += items
            meter.asked += end - start
            self.events.append(TraceEvent(number, lane, start, end, os.getpid()))

    def warn(self, meter: Meter, text: str) -> None:
        for number, each in enumerate(self._meters):
            if each is meter:
                self.warnings.setdefault(number, text)

    def new_warnings(self) -> list[str]:
        issued, self._issued = self._issued, len(self.warnings)
        return list(self.warnings.values())[issued:] if issued < self._issued else []

    def take(self) -> Reading:
        """What has been counted since the last call, for a worker to send."""
        counts = [[getattr(meter, name) for name in _COUNTS] for meter in self._meters]
        reading = counts, list(self.events), self.reports, self.warnings
        self.reports, self.warnings = [], {}
        for meter in self._meters:
            Meter.__init__(meter)
        self.events.clear()
        return reading

    def add(self, reading: Reading) -> None:
        for meter, counts in zip(self._meters, reading[0], strict=True):
            for name, count in zip(_COUNTS, counts, strict=True):
                setattr(meter, name, getattr(meter, name) + count)
        self.events.extend(reading[1])
        self.reports += reading[2]
        for number, text in reading[3].items():
            self.warnings.setdefault(number, text)


def profiled(name: str) -> AbstractContextManager[object]:
    """A named range in torch's profiler, if that is running."""
    profiler = sys.modules.get("torch.autograd.profiler")
    if profiler and getattr(profiler, "_is_profiler_enabled", False):
        named: AbstractContextManager[object] = profiler.record_function(f"asyncdata: {name}")
        return named
    return nullcontext()


class Stopwatch:
    def __init__(self, meters: Meters) -> None:
        self.meters = meters
        self.lanes = 1
        self.all_lanes = self.world_size = 1
        """Of the whole job."""
        self.starting = 0.0
        """The waits for the first batch of each run."""
        self.waited = 0.0
        """All other waits."""
        self.stalls = Stalls()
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
        self.stalls.abandon()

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
            self.meters.events.append(TraceEvent(None, 0, start, end, os.getpid()))

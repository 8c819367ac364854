"""Carries a blocking live source's next item from a pass that has stopped to the one after it.

A thread's wait cannot be cancelled, so the thread of a stopped pass may still take an item.
"""

import logging
import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from asyncdata.runtime.functions import finishing
from asyncdata.runtime.references import reachable
from asyncdata.runtime.signals import Signal

log = logging.getLogger("asyncdata")


class Handover:
    """Of one lane of one source.

    Args:
        continuous: Whether all passes read the same queue or iterator. A pass then waits for the outcome of
            the previous one's last read, since that comes first, and may be the end.
    """

    def __init__(self, continuous: bool) -> None:
        self._continuous = continuous
        self._late: deque[list[Any]] = deque()
        """Outcomes: an item in a list, or an empty list for the end."""
        self._reading: set[threading.Event] = set()
        """For each pass whose thread is within the source: whether it has stopped."""
        self.changed = Signal()
        """Notify it when a pass has stopped."""

    @classmethod
    def by_queue(cls, source: Any, lane: int) -> "Handover | None":
        """If the source reads a queue: the one for that, which outlasts a pipeline that is built anew."""
        kinds: list[type] = [queue.Queue, queue.SimpleQueue]
        if between_processes := sys.modules.get("multiprocessing.queues"):
            kinds += between_processes.Queue, between_processes.SimpleQueue
        queues = (each for each in reachable(source) if issubclass(type(each), tuple(kinds)))
        if (found := next(queues, None)) is None:
            return None
        reader = getattr(source, "__code__", type(source))  # Another would make other items of them.
        return _by_queue.setdefault(found, {}).setdefault((reader, lane), cls(continuous=True))

    def items(self, source: Iterable[Any], stopped: threading.Event) -> Iterator[Any]:
        with finishing(items := iter(source)):
            while self.changed.block_until(lambda: stopped.is_set() or not self._is_due()):
                if stopped.is_set():
                    return
                if not (held := self._late.popleft() if self._late else self._read(items, stopped)):
                    return
                yield held.pop()

    def __del__(self) -> None:
        if any(self._late):
            log.warning("A live stream has lost an item that it took after its last loader was closed.")

    def _is_due(self) -> bool:
        return self._continuous and any(stopped.is_set() for stopped in self._reading.copy())

    def _read(self, items: Iterator[Any], stopped: threading.Event) -> list[Any]:
        self._reading.add(stopped)
        try:
            held = list(islice(items, 1))
            if not stopped.is_set():
                return held
            if held or self._continuous:
                self._late.append(held)
            return []
        finally:
            self._reading.discard(stopped)
            self.changed.notify()


_by_queue: weakref.WeakKeyDictionary[Any, dict[tuple[Any, int], Handover]] = weakref.WeakKeyDictionary()

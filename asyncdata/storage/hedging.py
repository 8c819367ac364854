"""Asking again for what is late, and taking whichever reply comes first."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from asyncdata.runtime.waiting import stop

T = TypeVar("T")

SOONEST = 0.05
"""No request is late before this many seconds."""
_MARGIN = 1.5
"""A request is late once it has taken this many times as long as nine in ten do."""
_FIRST_SAMPLE, _SAMPLE = 32, 256
_SHARE = 0.08
"""How many copies each answered request pays for."""
_MOST_SAVED = 64.0
_MOST_COPIES = 3


class _Flight:
    __slots__ = ("attempt", "began", "copied", "copies", "task", "winner")

    def __init__(self, attempt: Callable[[], Awaitable[Any]]) -> None:
        self.attempt, self.task = attempt, asyncio.current_task()
        self.began = self.copied = monotonic()
        self.copies: tuple[asyncio.Future[Any], ...] = ()
        self.winner: asyncio.Future[Any] | None = None


class Hedging:
    """Requests that should take about as long as each other.

    A request runs in its caller's task, and one timer watches them all, so one that is on time costs no task
    and no timer. A copy that wins interrupts the caller, in the way that `asyncio.timeout` does.
    """

    def __init__(self) -> None:
        self._flights: dict[_Flight, None] = {}
        self._times: list[float] = []
        self._sample = _FIRST_SAMPLE
        self._late = math.inf
        self._saved = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """The first result of `attempt`, or the error of its first call."""
        flight = _Flight(attempt)
        self._flights[flight] = None
        if self._timer is None and self._late != math.inf:
            self._watch()
        cancelling = flight.task.cancelling() if flight.task else 0
        try:
            result = await attempt()
        except asyncio.CancelledError:
            if not (flight.winner and flight.task) or flight.task.cancelling() > cancelling + 1:
                raise
            result = flight.winner.result()
        finally:
            del self._flights[flight]
            if flight.winner and flight.task:
                flight.task.uncancel()
            flight.task = None  # A task's error refers to this frame, and a cycle would keep sockets open.
            if flight.copies:
                copies, flight.copies, flight.winner = flight.copies, (), None
                await stop(copies)
        self._saved += _SHARE
        self._times.append(monotonic() - flight.began)
        if len(self._times) >= self._sample:
            self._learn()
        return result

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _learn(self) -> None:
        times, self._times, self._sample = sorted(self._times), [], min(2 * self._sample, _SAMPLE)
        self._late = max(SOONEST, _MARGIN * times[len(times) * 9 // 10])
        self._saved = min(self._saved, _MOST_SAVED)
        if self._timer is None and self._flights:
            self._watch()

    def _watch(self, held_up: bool = False) -> None:
        pause = self._late / 8
        due = math.inf if held_up else monotonic() + pause + self._late / 2
        self._timer = asyncio.get_running_loop().call_later(pause, self._look, due)

    def _look(self, due: float) -> None:
        self._timer, now = None, monotonic()
        held_up = now > due  # The loop was blocked, so replies may be waiting to be noticed.
        for flight in () if held_up else self._flights:
            if now - flight.began < self._late or self._saved < 1:
                break
            if now - flight.copied >= self._late and len(flight.copies) < _MOST_COPIES and not flight.winner:
                self._saved -= 1
                copy = asyncio.ensure_future(flight.attempt())
                copy.add_done_callback(partial(self._land, flight))
                flight.copied, flight.copies = now, (*flight.copies, copy)
        if self._flights:
            self._watch(held_up)

    def _land(self, flight: _Flight, copy: asyncio.Future[Any]) -> None:
        if copy.cancelled() or copy.exception() or flight.winner or flight not in self._flights:
            return
        if flight.task:
            flight.winner = copy
            flight.task.cancel()

"""When a request is made again, held back or reported as slow. The clients' own retries are switched off.

None of this changes which bytes arrive.
"""

import asyncio
import logging
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, Literal, TypeVar

from asyncdata.errors import redact
from asyncdata.runtime.signals import stop
from asyncdata.storage.backends.base import CURABLE, Fault, FaultKind
from asyncdata.storage.turn import Turn

T = TypeVar("T")

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 10.0
FIRST_CONTACT = 2.0
"""How long to try a server that has never answered, whose address is probably wrong."""

LEAST_LIMIT = 4
_FIRST_LIMIT = 64
"""One refusal at a quiet moment does not set the limit lower than this."""
_LIMIT_GROWTH = 0.125
_NO_LIMIT = 1024

NEVER_LATE_BEFORE = 0.05
"""No request is late before this many seconds."""
_LATE_FACTOR = 1.5
"""A request is late once it has taken this many times as long as nine in ten do."""
_FIRST_SAMPLE, _SAMPLE = 32, 256
_COPY_SHARE = 0.08
"""How many copies each answered request pays for."""
_MOST_SAVED = 64.0
_MOST_COPIES = 3

WARN_AFTER = 10.0
"""After how many seconds a wait is worth a warning."""
_WARN_EVERY = 60.0

log = logging.getLogger("asyncdata")
_jitter = random.SystemRandom()  # The global generator is the user's, and may be seeded alike on every rank.


class Retry:
    """The failures of one operation since it last made progress."""

    def __init__(self, retry_for: float) -> None:
        self._retry_for = retry_for
        self._since = 0.0
        self.failures = 0

    @property
    def elapsed(self) -> float:
        return monotonic() - self._since

    def progress(self) -> None:
        self.failures = 0

    async def pause(self, fault: Fault, reached: bool) -> bool:
        """Wait for the next attempt, or return False if there should be none."""
        if not self.failures:
            self._since = monotonic()
        self.failures += 1
        if fault.kind not in CURABLE or (fault.wait or 0) > self._retry_for:
            return False
        doubtful = not reached and fault.kind not in (FaultKind.BUSY, FaultKind.EXHAUSTED)
        left = (min(self._retry_for, FIRST_CONTACT) if doubtful else self._retry_for) - self.elapsed
        if left <= 0:
            return False
        longest = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(self.failures - 1, 20))
        await asyncio.sleep(min(left, _jitter.uniform(longest / 4, longest)))
        return True


class Throttle:
    """The requests to one bucket or host: fewer at once while it says it is busy, and hedged when late.

    Each refusal lowers the limit by one, and eight answers raise it by one. So it settles where about a ninth
    of requests are refused, and a stray refusal costs nothing.
    """

    def __init__(self, hedged: bool) -> None:
        self._hedgers = {kind: Hedger() for kind in ("get", "open", "stat")} if hedged else {}
        self._limit = math.inf
        self._active = 0
        self._queue: deque[asyncio.Future[None]] = deque()

    async def send(
        self,
        kind: Literal["get", "open", "stat"],
        attempt: Callable[[], Awaitable[T]],
        turn: Turn | None = None,
    ) -> T:
        """The result of `attempt`, which is timed against other requests of its kind."""
        if self._active + 1 <= self._limit:
            self._active += 1
        else:
            await self._wait()
        answered = False
        try:
            if turn:  # After the queue, where a pause may begin, and before the hedger's clock starts.
                await turn.wait()
            result = await (self._hedgers[kind].run(attempt, turn) if self._hedgers else attempt())
            answered = True
            return result
        finally:
            self._leave(answered)

    def refused(self) -> None:
        self._limit = max(LEAST_LIMIT, min(self._limit, max(self._active, _FIRST_LIMIT)) - 1)

    def close(self) -> None:
        for hedger in self._hedgers.values():
            hedger.close()

    async def _wait(self) -> None:
        self._queue.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave(False)
            raise

    def _leave(self, answered: bool) -> None:
        self._active -= 1
        if answered and self._limit != math.inf:
            self._limit = self._limit + _LIMIT_GROWTH if self._limit < _NO_LIMIT else math.inf
        while self._queue and self._active + 1 <= self._limit:
            if not (turn := self._queue.popleft()).done():
                self._active += 1
                turn.set_result(None)


class _Request:
    __slots__ = ("attempt", "began", "copied", "copies", "task", "turn", "winner")

    def __init__(self, attempt: Callable[[], Awaitable[Any]], turn: Turn | None) -> None:
        self.attempt, self.turn, self.task = attempt, turn, asyncio.current_task()
        self.began = self.copied = monotonic()
        self.copies: tuple[asyncio.Future[Any], ...] = ()
        self.winner: asyncio.Future[Any] | None = None


class Hedger:
    """Asks again for what is later than its like, and takes whichever reply comes first.

    A request runs in its caller's task, and one timer watches them all, so one that is on time costs no task
    and no timer. A copy that wins interrupts the caller, in the way that `asyncio.timeout` does.
    """

    def __init__(self) -> None:
        self._requests: dict[_Request, None] = {}
        self._times: list[float] = []
        self._sample = _FIRST_SAMPLE
        self._late = math.inf
        self._saved = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, attempt: Callable[[], Awaitable[T]], turn: Turn | None = None) -> T:
        """The first result of `attempt`, or the error of its first call."""
        request = _Request(attempt, turn)
        self._requests[request] = None
        if self._timer is None and self._late != math.inf:
            self._watch()
        cancelling = request.task.cancelling() if request.task else 0
        try:
            result = await attempt()
        except asyncio.CancelledError:
            if not (request.winner and request.task) or request.task.cancelling() > cancelling + 1:
                raise
            result = request.winner.result()
        finally:
            del self._requests[request]
            if request.winner and request.task:
                request.task.uncancel()
            request.task = None  # A task's error refers to this frame, and a cycle would keep sockets open.
            if request.copies:
                copies, request.copies, request.winner = request.copies, (), None
                await stop(copies)
        self._saved += _COPY_SHARE
        self._times.append(monotonic() - request.began)
        if len(self._times) >= self._sample:
            self._learn()
        return result

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _learn(self) -> None:
        times, self._times, self._sample = sorted(self._times), [], min(2 * self._sample, _SAMPLE)
        self._late = max(NEVER_LATE_BEFORE, _LATE_FACTOR * times[len(times) * 9 // 10])
        self._saved = min(self._saved, _MOST_SAVED)
        if self._timer is None and self._requests:
            self._watch()

    def _watch(self, held_up: bool = False) -> None:
        pause = self._late / 8
        due = math.inf if held_up else monotonic() + pause + self._late / 2
        self._timer = asyncio.get_running_loop().call_later(pause, self._look, due)

    def _look(self, due: float) -> None:
        self._timer, now = None, monotonic()
        held_up = now > due  # The loop was blocked, so replies may be waiting to be noticed.
        for request in () if held_up else self._requests:
            if now - request.began < self._late or self._saved < 1:
                break
            if (
                now - request.copied >= self._late
                and len(request.copies) < _MOST_COPIES
                and not request.winner
            ):
                turn, attempt = request.turn, request.attempt
                if not (copy := turn.copy(attempt) if turn else asyncio.ensure_future(attempt())):
                    break
                self._saved -= 1
                copy.add_done_callback(partial(self._copy_done, request))
                request.copied, request.copies = now, (*request.copies, copy)
        if self._requests:
            self._watch(held_up)

    def _copy_done(self, request: _Request, copy: asyncio.Future[Any]) -> None:
        if copy.cancelled() or copy.exception() or request.winner or request not in self._requests:
            return
        if request.task:
            request.winner = copy
            request.task.cancel()


class Watchdog:
    """Says in the log what a long wait is for. One timer watches them all."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[float, str, str, int]] = {}
        self._count = 0
        self._quiet_until = 0.0
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, verb: str, url: str, at: int = 0) -> int:
        """Note a wait, and give the ticket that ends it."""
        self._count += 1
        self._open[self._count] = monotonic(), verb, url, at
        if self._timer is None and not self._closed:
            self._watch()
        return self._count

    def end(self, ticket: int) -> None:
        self._open.pop(ticket, None)

    def say(self, text: str, waited: float, level: int = logging.DEBUG) -> None:
        """Log at `level`. A long wait is worth a warning, but not one from each request."""
        if waited >= WARN_AFTER and monotonic() >= self._quiet_until:
            self._quiet_until, level = monotonic() + _WARN_EVERY, logging.WARNING
        log.log(level, "%s", text)

    def listing_progress(self, what: str) -> Callable[[int], None]:
        """A function that hears how many files a listing of `what` has found, and logs that now and then."""
        began = said = monotonic()

        def progress(count: int) -> None:
            nonlocal said
            if (now := monotonic()) - said >= WARN_AFTER:
                said, waited = now, now - began
                self.say(f"Still listing {what}: {count:,} files after {waited:.0f} s.", waited, logging.INFO)

        return progress

    def close(self) -> None:
        """It says no more of any wait."""
        self._closed = True
        if self._timer:
            self._timer.cancel()

    def _watch(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(max(WARN_AFTER / 4, 0.01), self._look)

    def _look(self) -> None:
        self._timer = None
        if not self._open:
            return
        since, verb, url, at = next(iter(self._open.values()))
        if (waited := monotonic() - since) >= WARN_AFTER:
            others = f" {len(self._open):,} requests are waiting." if len(self._open) > 1 else ""
            self.say(f"Still waiting to {verb} {place(url, at)} after {waited:.0f} s.{others}", waited)
        self._watch()


def place(url: str, at: int) -> str:
    return redact(url) + (f" at byte {at:,}" if at else "")

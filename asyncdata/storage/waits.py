"""Saying in the log what a long wait is for."""

import asyncio
import logging
from time import monotonic

from asyncdata.errors import redact

_WARN_EVERY = 60.0

log = logging.getLogger("asyncdata")


class Waits:
    """What is being waited for. One timer watches it all.

    Attributes:
        long: After how many seconds a wait is worth a warning.
    """

    def __init__(self, long: float) -> None:
        self.long = long
        self._open: dict[int, tuple[float, str, str, int]] = {}
        self._count = 0
        self._quiet_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, verb: str, url: str, at: int = 0) -> int:
        """Note a wait, and give the ticket that ends it."""
        self._count += 1
        self._open[self._count] = monotonic(), verb, url, at
        if self._timer is None:
            self._watch()
        return self._count

    def end(self, ticket: int) -> None:
        self._open.pop(ticket, None)

    def say(self, text: str, waited: float, level: int = logging.DEBUG) -> None:
        """Log at `level`. A long wait is worth a warning, but not one from each request."""
        if waited >= self.long and monotonic() >= self._quiet_until:
            self._quiet_until, level = monotonic() + _WARN_EVERY, logging.WARNING
        log.log(level, "%s", text)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _watch(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(max(self.long / 4, 0.01), self._look)

    def _look(self) -> None:
        self._timer = None
        if not self._open:
            return
        since, verb, url, at = next(iter(self._open.values()))
        if (waited := monotonic() - since) >= self.long:
            others = f" {len(self._open):,} requests are waiting." if len(self._open) > 1 else ""
            self.say(f"Still waiting to {verb} {place(url, at)} after {waited:.0f} s.{others}", waited)
        self._watch()


def place(url: str, at: int) -> str:
    return redact(url) + (f" at byte {at:,}" if at else "")

"""Fewer requests at once for a server that says it is busy."""

import asyncio
import math
from collections import deque

FEWEST = 4
_FIRST_LIMIT = 64
"""One refusal at a quiet moment does not set the limit lower than this."""
_GROWTH = 0.125
_NO_LIMIT = 1024


class Throttle:
    """Each refusal lowers the limit by one, and eight answers raise it by one.

    So it settles where about a ninth of requests are refused, and a stray refusal costs nothing.
    """

    def __init__(self) -> None:
        self._limit = math.inf
        self._active = 0
        self._queue: deque[asyncio.Future[None]] = deque()

    def enter(self) -> bool:
        """Take a place if one is free. Otherwise, `wait` for one."""
        if self._active + 1 > self._limit:
            return False
        self._active += 1
        return True

    async def wait(self) -> None:
        self._queue.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave(False)
            raise

    def leave(self, answered: bool) -> None:
        self._active -= 1
        if answered and self._limit != math.inf:
            self._limit = self._limit + _GROWTH if self._limit < _NO_LIMIT else math.inf
        while self._queue and self._active + 1 <= self._limit:
            if not (turn := self._queue.popleft()).done():
                self._active += 1
                turn.set_result(None)

    def refused(self) -> None:
        self._limit = max(FEWEST, min(self._limit, max(self._active, _FIRST_LIMIT)) - 1)

"""When a failed request is made again. The clients' own retries are switched off."""

import asyncio
import random
import time

from asyncdata.storage.faults import CURABLE, Fault, Kind

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 10.0
FIRST_CONTACT = 2.0
"""How long to try a server that has never answered, whose address is probably wrong."""

_jitter = random.SystemRandom()  # The global generator is the user's, and may be seeded alike on every rank.


class Retry:
    """The failures of one operation since it last made progress."""

    def __init__(self, retry_for: float) -> None:
        self._retry_for = retry_for
        self._since = 0.0
        self.failures = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._since

    def progress(self) -> None:
        self.failures = 0

    async def pause(self, fault: Fault, reached: bool) -> bool:
        """Wait for the next attempt, or return False if there should be none."""
        if not self.failures:
            self._since = time.monotonic()
        self.failures += 1
        if fault.kind not in CURABLE:
            return False
        doubtful = not reached and fault.kind is not Kind.BUSY
        left = (min(self._retry_for, FIRST_CONTACT) if doubtful else self._retry_for) - self.elapsed
        if left <= 0:
            return False
        longest = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(self.failures - 1, 20))
        await asyncio.sleep(min(left, _jitter.uniform(longest / 4, longest)))
        return True

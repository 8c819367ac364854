"""The pauses that stores have asked for. Each holds back all of the process's requests to its store."""

import asyncio
import math
import random
from collections.abc import Hashable
from itertools import count
from time import monotonic

_DOUBLING = 0.1
"""After a pause one request goes first, and the number that have gone doubles in so many seconds."""
_RAMP = 10 * _DOUBLING
_MOST_JITTER = 1.0

_jitter = random.SystemRandom()


class _Pause:
    def __init__(self, seconds: float) -> None:
        self.asked_until = monotonic() + seconds
        # Other processes have been told the same moment.
        self.until = self.asked_until + _jitter.uniform(0, min(seconds / 10, _MOST_JITTER))
        self.places = count(1)


current: dict[Hashable, _Pause] = {}
"""By store. Loops in several threads share it, so it holds only times."""


def begin(store: Hashable, seconds: float) -> None:
    for other in list(current):
        holds(other)  # Forgets those that are over.
    new, old = _Pause(seconds), current.get(store)
    if old is None or new.asked_until > old.asked_until:
        current[store] = new


def holds(store: Hashable) -> bool:
    """Whether requests to `store` are held back, or still being let go one after another."""
    if (pause := current.get(store)) and monotonic() > pause.until + _RAMP:
        current.pop(store, None)
    return store in current


async def wait(store: Hashable) -> _Pause | None:
    """Return when one request may be sent, with the last pause that it has waited for."""
    served = None
    while holds(store) and (pause := current.get(store)) and pause is not served:
        await asyncio.sleep(pause.until + _DOUBLING * math.log2(next(pause.places)) - monotonic())
        served = pause
    return served

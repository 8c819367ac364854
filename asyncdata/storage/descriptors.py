"""How many connections the process's limit on open files leaves room for."""

import asyncio
import math
import os
import resource
from collections import deque
from itertools import count
from weakref import WeakValueDictionary

_MOST_DESCRIPTORS = 1 << 20
_LEAST_SHARE = 4
"""A loop never waits for another one, which may be blocked until this one has made progress."""
_GROWTH = 1 / 64


def connection_limit() -> int:
    """The most connections that the process should have in use: half of its descriptors."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(1, (_MOST_DESCRIPTORS if soft == resource.RLIM_INFINITY else soft) // 2)


def pool_size(client: object) -> int:
    """How many connections a client with a pool of its own may keep open until `close_pool`.

    Each further one gets fewer, so that all together keep about half of `connection_limit`.
    """
    place = next(place for place in count() if _pools.setdefault(place, client) is client)
    return max(_LEAST_SHARE, connection_limit() // (2 * (place + 1) * (place + 2)))


def close_pool(client: object) -> None:
    for place in [place for place, owner in _pools.copy().items() if owner is client]:
        del _pools[place]


def none_left() -> bool:
    """Whether no file can be opened now. A name lookup that fails for this reason does not say so."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return False


class Connections:
    """The connections in use on one loop. The busy loops of a process share `connection_limit` evenly."""

    def __init__(self) -> None:
        self._used = 0
        self._limit = connection_limit()
        self._found = math.inf
        """How many there was room for when descriptors last ran out. It grows back."""
        self._queue: deque[asyncio.Future[None]] = deque()

    def take(self) -> bool:
        """Count one more as in use, if there is room for it."""
        if not self._used:
            _busy.add(id(self))
        elif self._used >= _LEAST_SHARE and self._used >= min(self._limit // (len(_busy) or 1), self._found):
            return False
        self._used += 1
        return True

    async def wait(self) -> None:
        """Take one in turn, after `take` has found no room."""
        self._queue.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._used -= 1
        self._found += _GROWTH
        while self._queue and (self._queue[0].done() or self.take()):
            if not (turn := self._queue.popleft()).done():
                turn.set_result(None)
        if not self._used:
            _busy.discard(id(self))

    def ran_out(self) -> None:
        """The rest of the program holds more than its half, so leave it some room."""
        self._found = min(self._found, self._used * 3 / 4)


_pools: WeakValueDictionary[int, object] = WeakValueDictionary()
_busy: set[int] = set()
os.register_at_fork(after_in_child=_busy.clear)

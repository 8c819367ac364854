"""What the lanes of one loader share on one event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from asyncdata.runtime.buffers import BufferPool
from asyncdata.runtime.threads import Threads

T = TypeVar("T")

CLOSE_SECONDS = 3.0
"""How long one step of a shutdown may take before it is given up."""

log = logging.getLogger("asyncdata")


class Resources:
    """Threads, connections and other things that outlive a pass. Use it from its own loop only."""

    def __init__(self, in_worker: bool = False) -> None:
        self.in_worker = in_worker
        self.closed = False
        self.threads = Threads()
        self.buffers = BufferPool(shared=in_worker)
        self._shared: dict[object, Any] = {}
        self._closers: list[Callable[[], Awaitable[object]]] = []

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """The one thing kept under `key`, made at the first request.

        Neither should refer to a stage, whose function may refer to the loader and so keep it from closing.
        """
        if key not in self._shared:
            self._shared[key] = make()
        return cast(T, self._shared[key])

    def on_close(self, closer: Callable[[], Awaitable[object]]) -> None:
        self._closers.append(closer)

    async def aclose(self) -> None:
        while self._closers:
            closer = self._closers[-1]
            try:
                async with asyncio.timeout(CLOSE_SECONDS):
                    await closer()
            except Exception:
                log.debug("A resource did not close cleanly.", exc_info=True)
            self._closers.remove(closer)  # Only now, so that one that Ctrl-C cuts short is called again.
        self._shared.clear()
        await self.threads.aclose(patience=1.0)
        self.buffers.close()
        self.closed = True

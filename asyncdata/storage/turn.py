"""When a request may be sent: once its store's pause is over, and there is a connection to spare."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self

from asyncdata.storage import pauses
from asyncdata.storage.backends.base import Backend
from asyncdata.storage.descriptors import Connections


class Turn:
    """One request's place among the connections, which it holds from `wait` until its `with` block ends.

    `copy_failed` hears the errors of hedged copies, which reach no caller.
    """

    __slots__ = ("_backend", "_connections", "_copy_failed", "_holds", "_url")

    def __init__(
        self,
        connections: Connections,
        backend: Backend,
        url: str,
        copy_failed: Callable[[Exception, Backend, str], None],
    ) -> None:
        self._connections, self._backend, self._url = connections, backend, url
        self._copy_failed, self._holds = copy_failed, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    async def wait(self) -> None:
        served = None
        while not self._holds:
            if pauses.current:  # Without a connection, which other stores can use meanwhile.
                served = await pauses.wait(self._backend.store(self._url))
            if not self._connections.take():
                await self._connections.wait()
            self._holds = True
            if pauses.current and pauses.current.get(self._backend.store(self._url), served) is not served:
                self.end()  # A pause has begun meanwhile.

    def end(self) -> None:
        if self._holds:
            self._holds = False
            self._connections.release()

    def copy(self, attempt: Callable[[], Awaitable[Any]]) -> asyncio.Future[Any] | None:
        """Start a hedged copy, if one may be sent now."""
        if pauses.holds(self._backend.store(self._url)) or not self._connections.take():
            return None
        copy = asyncio.ensure_future(attempt())
        copy.add_done_callback(self._copy_done)
        return copy

    def _copy_done(self, copy: asyncio.Future[Any]) -> None:
        if not copy.cancelled() and isinstance(error := copy.exception(), Exception):
            self._copy_failed(error, self._backend, self._url)
        self._connections.release()

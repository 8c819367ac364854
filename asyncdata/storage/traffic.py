"""The requests to one bucket or host."""

from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar

from asyncdata.storage.hedging import Hedging
from asyncdata.storage.throttle import Throttle

T = TypeVar("T")


class Traffic:
    """Holds requests back while the server is busy, and hedges those that are late."""

    def __init__(self, hedged: bool) -> None:
        self.throttle = Throttle()
        self._hedgings = {kind: Hedging() for kind in ("get", "open", "stat")} if hedged else None

    async def send(self, kind: Literal["get", "open", "stat"], attempt: Callable[[], Awaitable[T]]) -> T:
        if not self.throttle.enter():
            await self.throttle.wait()
        answered = False
        try:
            result = await (self._hedgings[kind].run(attempt) if self._hedgings else attempt())
            answered = True
            return result
        finally:
            self.throttle.leave(answered)

    def close(self) -> None:
        for hedging in (self._hedgings or {}).values():
            hedging.close()

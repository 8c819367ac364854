"""The first bytes of a lane's next epoch, which are fetched while the end of this one is still in use.

Only bytes are kept, by file, version and range. So no record depends on the guess at what comes next.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from asyncdata.formats import Format
from asyncdata.formats.base import is_built_in
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Operator
from asyncdata.storage.read_ahead import ReadAhead

_ONE_IN = 8
"""A byte may be fetched in vain for every so many that passes have asked for."""


class HeadStart:
    """That of one `read` in one lane. It lasts as long as the loader, and so refers to no stage."""

    def __init__(self) -> None:
        self._ahead: ReadAhead | None = None
        self._meant_for: object = None
        self._received = 0

    @classmethod
    async def of(cls, ctx: RunContext, source: Operator) -> "HeadStart":
        known: dict[tuple[int, int], HeadStart] = ctx.resources.shared(((cls, ctx.branch), id(source)), dict)
        for (_, lanes), other in list(known.items()):
            if lanes != ctx.lanes:  # A loaded state had other lanes, which may never run again.
                await other.aclose()
        if not (found := known.get((ctx.lane, ctx.lanes))):
            found = known[ctx.lane, ctx.lanes] = cls()
            ctx.resources.on_close(found.aclose)
        return found

    async def hand_over(self, ahead: ReadAhead, reading: object) -> None:
        """A pass begins. What was fetched for another is dropped."""
        if self._ahead and reading == self._meant_for:
            ahead.take_over(self._ahead)
            self._ahead = None
        await self.aclose()

    async def fetch(
        self, ended: ReadAhead, reading: object, open_first: Callable[[ReadAhead], Awaitable[None]]
    ) -> None:
        """A pass has ended. `open_first` adds the streams with which the next one begins."""
        self._received += ended.received
        ahead = ended.tentative(self._received // _ONE_IN)
        with suppress(Exception):  # That pass meets it again, if it is run.
            await open_first(ahead)
            ahead.top_up()
        await self._replace(ahead, reading)

    async def aclose(self) -> None:
        if self._ahead:
            self._received = 0  # Those bytes have paid for this guess.
        await self._replace(None, None)

    async def _replace(self, ahead: ReadAhead | None, reading: object) -> None:
        earlier, self._ahead, self._meant_for = self._ahead, ahead, reading
        if earlier:
            await earlier.aclose()


def is_users(format: Format | None) -> bool:
    """Whether only the user's code could tell where it begins to read."""
    return format is not None and (not is_built_in(format) or is_users(getattr(format, "inner", None)))

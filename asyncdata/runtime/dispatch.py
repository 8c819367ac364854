"""Spreads a worker's tasks over itself and its helpers: the workers of its rank that run no lane."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from asyncdata.runtime.connection import Connection, Unsendable
from asyncdata.runtime.resources import CLOSE_SECONDS, Resources

log = logging.getLogger("asyncdata")


class Dispatcher:
    def __init__(self) -> None:
        self._turns: list[Connection | None] = [None]
        """None is this process. The one that has waited longest for a task comes first."""
        self._running: Counter[Connection | None] = Counter()
        self._stuck: set[object] = set()

    @classmethod
    def of(cls, resources: Resources) -> "Dispatcher":
        return resources.shared(cls, cls)

    @property
    def processes(self) -> int:
        return len(self._turns)

    def use(self, helpers: Sequence[Connection]) -> None:
        self._turns = [None, *helpers]

    async def run(self, kind: object, here: Callable[[], Awaitable[Any]], method: str, *args: Any) -> Any:
        """Call `method` of the least busy helper, or else `here`.

        What passes between two stages need not pickle. If it does not, all tasks of its `kind` stay here.
        """
        helper = None if kind in self._stuck else min(self._turns, key=self._running.__getitem__)
        self._turns.sort(key=lambda each: each is helper)
        self._running[helper] += 1
        try:
            return await (helper.call(method, *args) if helper else here())
        except Unsendable as error:
            if kind not in self._stuck:
                log.warning("Some stages run in one worker only. %s", error)
                self._stuck.add(kind)
        except Exception:
            if helper and helper.failure:  # The parent knows better how it ended, and will say so first.
                await asyncio.sleep(CLOSE_SECONDS)
            raise
        finally:
            self._running[helper] -= 1
        return await self.run(kind, here, method, *args)

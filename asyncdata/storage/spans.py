"""Listing one folder with several requests at once, where the store lists in order from any key."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import pairwise

from asyncdata.runtime.waiting import stop
from asyncdata.storage.backends.base import Entry, Query
from asyncdata.storage.urls import common_start, origin_of, scheme_of

Scan = Callable[[Query, str], AsyncGenerator[list[Entry], None]]

_AT_ONCE = 16
_ALONE = 3000
"""A listing of up to this many files is not split."""
_PLAIN = re.compile(r"[A-Za-z0-9_=./-]*")
"""The keys from which every client can go on."""
_RAISABLE = re.compile(r"[0-8A-Ya-y]")


async def sweep(scan: Scan, query: Query, take: Callable[[list[Entry]], None]) -> None:
    """Give `take` every page of `query`, in any order. Some files may come again."""
    origin = origin_of(query.folder)
    ordered = scheme_of(origin) in ("s3", "s3a", "gs", "gcs") and not origin.endswith("--x-s3")
    if not await _Sweep(scan, query, take, ordered).run():
        await _Sweep(scan, query, take, False).run()


class _Sweep:
    """Nothing tells how keys are spread. So each span keeps some ten pages' worth, and hands on the rest."""

    def __init__(self, scan: Scan, query: Query, take: Callable[[list[Entry]], None], ordered: bool) -> None:
        self._scan, self._query, self._take = scan, query, take
        self._ordered = self._seeks = ordered
        self._tasks: set[asyncio.Task[None]] = set()
        self._seen = 0
        self._split = False

    async def run(self) -> bool:
        """False if the store turned out to list in another order, so that files may have been missed."""
        self._begin("", None, 0)
        try:
            while self._tasks:
                done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                self._tasks -= done
        finally:
            await stop(self._tasks)
        return self._ordered or not self._split

    def _begin(self, after: str, until: str | None, shared: int) -> None:
        self._tasks.add(asyncio.create_task(self._span(after, until, shared)))

    async def _span(self, after: str, until: str | None, shared: int) -> None:
        """The files from `after` up to `until`. One that is named just so is in either span, or in both.

        `shared` is how many characters the URLs of the last two pages had in common.
        """
        before = ""
        async with aclosing(self._scan(self._query, after)) as pages:
            async for page in pages:
                if not page:
                    continue
                last = page[-1].url
                shared, before = len(common_start([before, last])) if before else shared, page[0].url
                self._seen += len(page)
                self._ordered = self._ordered and all(a.url < b.url for a, b in pairwise(page))
                self._seeks = self._seeks and last >= after
                self._take([e for e in page if e.url >= after and (until is None or e.url <= until)])
                if until is not None and last >= until:
                    return
                if self._ordered and self._seeks and self._seen > _ALONE and self._has_room():
                    point = self._point(last, shared)
                    if point and (until is None or point < until):
                        self._begin(point, until, shared)
                        until, self._split = point, True
                await asyncio.sleep(0)  # Pages that are at hand must not keep a cancellation waiting.

    def _has_room(self) -> bool:
        return sum(not task.done() for task in self._tasks) < _AT_ONCE

    def _point(self, last: str, shared: int) -> str | None:
        """A round key some way beyond `last`: "002" for two pages from "0010000" to "0011999"."""
        fixed, key = len(self._query.folder + self._query.stem), len(origin_of(last))
        for at in range(max(fixed, shared - 1), fixed - 1, -1):
            if _RAISABLE.match(last, at) and _PLAIN.fullmatch(last, key, at):
                return last[:at] + chr(ord(last[at]) + 1)
        return None

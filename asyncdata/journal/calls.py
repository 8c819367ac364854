"""Calls that go through a journal: a known answer is replayed, and a new one committed before it is given."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeAlias

from asyncdata.errors import Fatal, SkippedBefore
from asyncdata.journal import values
from asyncdata.journal.database import FILE, Database, Entry, Key, Status, damaged
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.sizing import weigh

_HEAVY_BYTES = 256 << 10
"""Larger values are hashed, encoded and decoded off the loop."""

_Request: TypeAlias = tuple[Callable[..., Any], Any, asyncio.Future[Any]]
"""A method of `Database`, its argument, and who waits for it."""


class Journal:
    """A process's connection to a folder. Its thread commits together whatever has come meanwhile."""

    def __init__(self, resources: Resources, folder: str) -> None:
        self.folder, self.threads = folder, resources.threads
        self._loop = asyncio.get_running_loop()
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._database: Database | None = None
        self._serving: Future[None] = resources.threads.submit(self._serve)
        resources.on_close(self._aclose)

    @classmethod
    def of(cls, resources: Resources, folder: str) -> "Journal":
        return resources.shared((cls, folder), lambda: cls(resources, folder))

    def last_place(self, scope: str) -> Awaitable[int]:
        return self._ask(Database.last_place, scope)

    def get(self, key: Key) -> Awaitable[Entry | None]:
        return self._ask(Database.get, key)

    def put(self, key: Key, entry: Entry) -> Awaitable[Entry | None]:
        """It is committed even if the wait is cancelled."""
        return self._ask(Database.put, (key, entry))

    def skip(self, places: Sequence[tuple[str, int]]) -> Awaitable[None]:
        return self._ask(Database.skip, places)

    def _ask(self, method: Callable[..., Any], argument: Any) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        self._requests.put((method, argument, future))
        return future

    async def _aclose(self) -> None:
        self._requests.put(None)
        await asyncio.wrap_future(self._serving)

    def _serve(self) -> None:
        try:
            while self._serve_waiting():
                pass
        finally:
            if self._database:
                self._database.close()

    def _serve_waiting(self) -> bool:
        """Return False once the journal is closed."""
        waiting = [self._requests.get()]
        waiting += [self._requests.get() for _ in range(self._requests.qsize())]
        puts = [each for each in waiting if each and each[0] is Database.put]
        others = [each for each in waiting if each and each[0] is not Database.put]
        results: list[Any] = []
        try:
            if puts or others:
                database = self._database = self._database or Database(self.folder)
                with database.reporting():
                    results += database.put([row for _, row, _ in puts])
                    results += [method(database, argument) for method, argument, _ in others]
        except Exception as error:
            reason = str(error) if isinstance(error, Fatal) else f"The journal has failed: {error!r}"
            results = [Fatal(reason) for _ in waiting]
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(_settle, [future for *_, future in puts + others], results)
        return None not in waiting


def _settle(futures: list[asyncio.Future[Any]], results: list[Any]) -> None:
    for future, result in zip(futures, results, strict=False):
        if not future.done():
            (future.set_exception if isinstance(result, Fatal) else future.set_result)(result)


class JournaledCalls:
    """The calls of one opening of a stage.

    Args:
        fn: It takes an input, and whatever else `call` is given.
        skips: Whether the stage skips failures, so that a replay must skip the same.
        shared: Whether another lane or rank is making the same calls.
    """

    def __init__(
        self, fn: Callable[..., Awaitable[Any]], journal: Journal, scope: str, skips: bool, shared: bool
    ) -> None:
        self._fn, self._journal, self._scope, self._skips, self._shared = fn, journal, scope, skips, shared
        self._last: int | None = None
        """No later place had an entry at the first call, so those need no lookup."""

    async def call(self, place: int, item: Any, *rest: Any) -> Any:
        journal = self._journal
        key = Key(self._scope, place, await self._converted(_digest, item))
        if self._last is None:
            self._last = await journal.last_place(self._scope)
        if (place <= self._last or self._shared) and (entry := await journal.get(key)):
            if entry.status == Status.ANSWERED:
                return await self._converted(self._decode, entry.value)
            if entry.status == Status.SKIPPED and self._skips:
                name = entry.value.decode(errors="replace")
                raise SkippedBefore(f"The journal says that this call raised {name}, and was skipped.")
        try:
            result = await self._fn(item, *rest)
        except Exception as error:
            failure = Entry(Status.FAILED, type(error).__name__.encode())
            if not (self._skips and (earlier := await journal.put(key, failure))):
                raise
        else:
            earlier = await journal.put(key, Entry(Status.ANSWERED, await self._converted(_encode, result)))
        return await self._converted(self._decode, earlier.value) if earlier else result

    async def _converted(self, convert: Callable[[Any], Any], value: Any) -> Any:
        if weigh(value) < _HEAVY_BYTES:
            return convert(value)
        return await self._journal.threads.run(convert, value)

    def _decode(self, data: bytes) -> Any:
        try:
            return values.decode(data)
        except ImportError:
            raise
        except Exception as error:
            raise damaged(os.path.join(self._journal.folder, FILE), error) from error


def _digest(item: Any) -> bytes:
    try:
        return values.digest(item)
    except Exception as error:
        raise Fatal(
            f"The journal could not know this input again: {error}. Give the stage plain data, such as "
            "dicts, dataclasses and arrays, or name the part that it needs with field=."
        ) from None


def _encode(result: Any) -> bytes:
    try:
        return values.encode(result)
    except Exception as error:
        raise Fatal(
            f"The journal cannot keep this result: {error}. Return JSON values, bytes, tuples, arrays or "
            "tensors, and make other objects from them in a later map."
        ) from None

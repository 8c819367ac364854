"""Processes that each call one function, one call at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.runtime.pickling import pack, portable, unpack
from asyncdata.runtime.process import Child
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.wire import Wire


class Pool:
    """It starts a process whenever none is idle. Callers bound their own concurrency."""

    def __init__(self, resources: Resources) -> None:
        self._threads = resources.threads
        self._members: set[_Member] = set()
        self._idle: list[_Member] = []
        resources.on_close(self._aclose)

    @asynccontextmanager
    async def borrow(self, fn: Callable[..., Any]) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
        """A process that has loaded `fn`, which must always be the same. A cancelled call kills it."""
        member = self._idle.pop() if self._idle else _Member()
        self._members.add(member)
        try:
            if not member.child:
                await self._use(member, member.start, fn)
            yield partial(self._use, member, member.call)
        finally:
            if member.ready:
                self._idle.append(member)
            else:
                await self._end(member)

    async def _use(self, member: "_Member", ask: Callable[..., tuple[Any, Any]], *args: Any) -> Any:
        member.ready = False
        result, error = await self._threads.run(ask, *args)
        member.ready = not isinstance(error, WorkerError)
        if error is not None:
            raise error
        return result

    async def _end(self, member: "_Member") -> None:
        member.ended = True
        await asyncio.shield(self._threads.run(member.end))
        self._members.discard(member)

    async def _aclose(self) -> None:
        await asyncio.gather(*map(self._end, self._members))


class _Member:
    def __init__(self) -> None:
        self.child: Child | None = None
        self.ready = self.ended = False

    def start(self, fn: Callable[..., Any]) -> tuple[Any, Any]:
        packed = _packed(fn, "The function")
        self.child = Child("A process of executor='process'", _serve)
        if self.ended:  # Nobody has waited for it.
            self.end()
            return None, None
        return self._ask(packed)

    def call(self, *args: Any) -> tuple[Any, Any]:
        return self._ask(_packed(args, "The item"))

    def end(self) -> None:
        if self.child:
            self.child.stop(grace=1 if self.ready else 0)
            self.child.wire.close()

    def _ask(self, packed: list[memoryview]) -> tuple[Any, Any]:
        """The result and the error, of which one is None."""
        assert self.child
        try:
            self.child.wire.send_packed(packed)
            result, error = self.child.wire.receive()
        except EOFError:
            raise self.child.obituary() from None
        return result, error


def _packed(value: Any, what: str, to_parent: bool = False) -> list[memoryview]:
    try:
        return pack(value, to_parent=to_parent)
    except Exception as error:
        raise WorkerError(f"{what} cannot be sent to another process: {error}") from error


def _serve(wire: Wire) -> None:
    packed = wire.receive_packed()
    try:
        fn = unpack(packed)
    except Exception as error:
        wire.send((None, WorkerError(f"Another process cannot load the function: {error!r}")))
        return
    wire.send((None, None))
    while True:
        packed = wire.receive_packed()
        try:
            packed = _packed((fn(*unpack(packed)), None), "The result", to_parent=True)
        except Exception as error:
            packed = pack((None, portable(error)), to_parent=True)
        wire.send_packed(packed)

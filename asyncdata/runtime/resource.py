"""A user's `resource=`: a context manager that stays open, in each process, for as long as the loader."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from typing import Any

from asyncdata.errors import Fatal, brief, redact
from asyncdata.runtime.functions import is_async, is_awaitable
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.signals import CLOSE_SECONDS, Signal

log = logging.getLogger("asyncdata")

_PATIENCE_IN_WORKERS = 1.0
"""A worker is killed soon after it is told to end, and closing needs some of that time."""


def cannot_open(error: BaseException) -> Fatal:
    fatal = Fatal(redact(f"The stage's resource could not be opened: {type(error).__name__}: {error}"))
    fatal.__cause__ = error
    return fatal


def not_a_manager(made: object) -> TypeError:
    return TypeError(
        f"resource() must give a context manager, not {brief(made)}. "
        "Wrap it in contextlib.closing, aclosing or nullcontext."
    )


class _OpenResource:
    """One task enters and leaves the context manager, as task groups and cancel scopes need."""

    def __init__(self, resources: Resources, make: Callable[[], Any]) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.is_open = self._closing = False
        self.calls: list[None] = []
        """One entry for each call that is using it, in any thread."""
        self.change = Signal()
        self._patience = _PATIENCE_IN_WORKERS if resources.in_worker else CLOSE_SECONDS
        self._stack = AsyncExitStack()
        self._task = asyncio.create_task(self._hold([make]))
        self._task.add_done_callback(lambda _: self.change.notify())
        resources.on_close(self._aclose)  # One step of closing waits for the calls, and one for the exit.
        resources.on_close(self._aclose)

    def is_settled(self) -> bool:
        return self.is_open or self._closing or self.has_ended()

    def has_ended(self) -> bool:
        return self._task.done()

    def take(self) -> Any:
        """The value, for a call that then ends with `release`."""
        self.calls.append(None)
        if self.is_open and not self._closing:
            return self.value
        self.release()
        raise cannot_open(self.error) if self.error else Fatal("The stage's resource has been closed.")

    def release(self) -> None:
        self.calls.pop()
        if self._closing:
            self.change.notify()

    async def _hold(self, makers: list[Callable[[], Any]]) -> None:
        try:
            await self._enter(makers.pop()())  # The function is not kept, as it may refer to the loader.
        except Exception as error:
            self.error = error
            return
        self.is_open = True
        self.change.notify()
        with suppress(asyncio.CancelledError):  # As at the end of `asyncio.run`. It must still close.
            await self.change.until(lambda: self._closing)
        self._closing = True
        with suppress(asyncio.CancelledError):
            await self.change.until(lambda: not self.calls, self._patience)
        await self._exit()

    async def _enter(self, made: Any) -> None:
        if is_awaitable(made) and not isinstance(made, AbstractAsyncContextManager):
            made = await made
        if isinstance(made, AbstractAsyncContextManager):
            self.value = await self._stack.enter_async_context(made)
        elif isinstance(made, AbstractContextManager):
            self.value = self._stack.enter_context(made)
        else:
            raise not_a_manager(made)

    async def _exit(self) -> None:
        try:
            await self._stack.aclose()
        except Exception as error:
            log.warning("A stage's resource did not close cleanly. %s", redact(repr(error)))
        self.value = None

    async def _aclose(self) -> None:
        self._closing = True
        self.change.notify()
        if self._task.get_loop().is_closed():  # The task will never run again.
            await self._exit()
        elif not self._task.done():
            if not (self.is_open or self._task.cancelling()):
                self._task.cancel()
            await asyncio.wait([self._task])


class ResourceUse:
    """A stage's resource for one opening of that stage. The first call that needs it opens it.

    If that fails, all of these calls fail, and the next pass tries again.
    """

    def __init__(self, resources: Resources, stage: Hashable, make: Callable[[], Any]) -> None:
        self._resources, self._stage, self._make = resources, stage, make
        self._loop = asyncio.get_running_loop()
        self._resource: _OpenResource | None = None
        self._found = Signal()

    async def opened(self) -> _OpenResource:
        resource = self._find()
        if not resource.is_open:
            await resource.change.until(resource.is_settled)
        return resource

    def passed_to(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with the resource as its last argument."""

        async def awaiting(*args: Any) -> Any:
            value = (resource := await self.opened()).take()
            try:
                return await fn(*args, value)
            finally:
                resource.release()

        def calling(*args: Any) -> Any:
            value = (resource := self._opened_blocking()).take()
            try:
                result = fn(*args, value)
            finally:
                resource.release()
            return _awaited_with(resource, result) if is_awaitable(result) else result

        return awaiting if is_async(fn) else calling

    def _find(self) -> _OpenResource:
        if not self._resource:
            latest: list[_OpenResource] = self._resources.shared((ResourceUse, self._stage), list)
            if not latest or latest[0].has_ended():
                latest[:] = [_OpenResource(self._resources, self._make)]
            self._resource = latest[0]
            self._found.notify()
        return self._resource

    def _opened_blocking(self) -> _OpenResource:
        if not self._resource:
            self._loop.call_soon_threadsafe(self._find_unless_closed)
            self._found.block_until(lambda: self._resource)
        assert self._resource
        if not self._resource.is_open:
            self._resource.change.block_until(self._resource.is_settled)
        return self._resource

    def _find_unless_closed(self) -> None:
        """A thread of a stopped pass may ask when nobody would close it any more."""
        if not self._resources.closing:
            self._find()


async def _awaited_with(resource: _OpenResource, call: Awaitable[Any]) -> Any:
    resource.calls.append(None)
    try:
        return await call
    finally:
        resource.release()

"""Calls between two processes."""

import asyncio
import contextlib
import socket
import traceback
from collections.abc import Callable, Coroutine
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.runtime.pickling import pack, portable, unpack
from asyncdata.runtime.threads import Threads
from asyncdata.runtime.waiting import Signal, stop
from asyncdata.runtime.wire import Message, Wire


class Unsendable(WorkerError):
    """A call's arguments or its result did not survive pickling. The connection is still sound."""

    def __init__(self, what: str, reason: str, arrived: bool) -> None:
        super().__init__(what, reason, arrived)
        self.what, self.reason, self.arrived = what, reason, arrived

    def __str__(self) -> str:
        problem = "cannot be loaded in" if self.arrived else "cannot be sent to"
        return f"The {self.what} {problem} another process: {self.reason}"


class Connection:
    """Each end calls methods of the other's `service`. One thread must `write`, and another must `read`.

    Args:
        loop: Where the service's methods run. Without one they run in the reading thread, and give no reply.
        between_stages: See `pack`.
    """

    def __init__(
        self, service: object, loop: asyncio.AbstractEventLoop | None = None, between_stages: bool = False
    ) -> None:
        self._between_stages = between_stages
        self.failure: BaseException | None = None
        self._service, self._loop = service, loop
        self._outbox: SimpleQueue[tuple[str, int, Any, socket.socket | None] | None] = SimpleQueue()
        self._numbers = count()
        self._calls: dict[int, Callable[[str, Any], None]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}

    def tell(self, method: str, *args: Any, attached: socket.socket | None = None) -> None:
        """Call a plain method, without waiting. An attached socket is given away as a last argument."""
        self._outbox.put(("tell", -1, (method, args), attached))
        if self.failure:
            self._discard()

    async def call(self, method: str, *args: Any) -> Any:
        """Call an async method. Cancelling this cancels it too."""
        number, replied = next(self._numbers), Signal()
        replies: list[tuple[str, Any]] = []

        def reply(kind: str, value: Any) -> None:
            replies.append((kind, value))
            replied.notify()

        self._calls[number] = reply
        self._outbox.put(("call", number, (method, args), None))
        try:
            await replied.until(lambda: replies or self.failure)
        finally:
            del self._calls[number]
            if not replies:
                self._outbox.put(("cancel", number, None, None))
        reply("error", self.failure)
        kind, value = replies[0]
        replies.clear()
        if kind == "error":
            raise value
        return value

    def fail(self, error: BaseException) -> None:
        """Make all calls raise, now and later, and let `write` return."""
        self.failure = self.failure or error
        self._discard()
        for reply in list(self._calls.values()):
            reply("error", self.failure)

    async def stop_serving(self) -> None:
        await stop(self._serving.values())

    def write(self, wire: Wire) -> None:
        """Send until `fail` is called, or the other end has gone."""
        with contextlib.suppress(EOFError):  # The reader reports it.
            while not self.failure and (entry := self._outbox.get()):
                self._send(wire, *entry)
                del entry

    def read(self, wire: Wire) -> None:
        """Receive until `EOFError`."""
        while True:
            self._receive(wire.receive_message())

    def converse(self, wire: Wire, threads: Threads) -> None:
        """In a worker: read, and write in another thread, until the wire ends or breaks."""

        def guard(work: Callable[[Wire], None]) -> None:
            try:
                work(wire)
            except EOFError:
                pass
            except Exception:
                traceback.print_exc()
            self.fail(WorkerError("The connection to another worker has broken."))
            wire.hang_up()

        writing = threads.submit(guard, self.write)
        guard(self.read)
        writing.result()

    def _discard(self) -> None:
        """Drop what will never be sent."""
        with contextlib.suppress(Empty):
            while True:
                if (entry := self._outbox.get_nowait()) and entry[3]:
                    entry[3].close()
        self._outbox.put(None)

    def _send(self, wire: Wire, kind: str, number: int, value: Any, attached: socket.socket | None) -> None:
        with attached or contextlib.nullcontext():
            try:
                parts = pack(
                    portable(value) if kind == "error" and wire.from_child else value,
                    from_child=wire.from_child,
                    between_stages=self._between_stages,
                )
            except Exception as error:
                self._lost(kind, number, error, arrived=False)
            else:
                wire.send_message(Message(parts, (kind, number), attached))

    def _receive(self, message: Message) -> None:
        kind, number = message.label
        try:
            value = unpack(message.parts)
        except Exception as error:
            self._lost(kind, number, error, arrived=True)
            return
        if kind in ("result", "error"):
            self._on_reply(kind, number, value)
        elif self._loop:
            self._loop.call_soon_threadsafe(self._on_request, kind, number, value, message.attached)
        else:
            self._on_request(kind, number, value, message.attached)

    def _lost(self, kind: str, number: int, error: Exception, arrived: bool) -> None:
        """Let the caller, at whichever end, know that a value could not be pickled or unpickled."""
        if kind == "tell":
            raise error
        problem = Unsendable("item" if kind == "call" else "result", repr(error), arrived)
        if (kind == "call") == arrived:
            self._outbox.put(("error", number, problem, None))
        else:
            self._on_reply("error", number, problem)

    def _on_reply(self, kind: str, number: int, value: Any) -> None:
        if reply := self._calls.get(number):
            reply(kind, value)

    def _on_request(self, kind: str, number: int, value: Any, attached: socket.socket | None) -> None:
        if kind == "cancel":
            if task := self._serving.pop(number, None):
                task.cancel()
            return
        method, args = value
        outcome = getattr(self._service, method)(*args, *([attached] if attached else []))
        if kind == "call":
            task = self._serving[number] = asyncio.create_task(self._serve(number, outcome))
            task.add_done_callback(lambda _: outcome.close())  # In case it was cancelled before it began.

    async def _serve(self, number: int, work: Coroutine[Any, Any, Any]) -> None:
        try:
            self._outbox.put(("result", number, await work, None))
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):  # The caller must not take it for its own.
                error = WorkerError("A call was cancelled in its worker.").with_traceback(error.__traceback__)
            if number in self._serving:
                self._outbox.put(("error", number, error, None))
        finally:
            self._serving.pop(number, None)


def answer(wire: Wire, fn: Callable[..., Any]) -> None:
    """Be the other end of a connection, and answer each call in this thread with `fn(*args)`."""
    while True:
        message = wire.receive_message()
        kind, number = message.label
        if kind != "call":
            continue
        try:
            method, args = unpack(message.parts)
            result = fn(*args) if method == "call" else None
            try:
                kind, parts = "result", pack(result, from_child=True)
            except Exception as error:
                raise Unsendable("result", repr(error), arrived=False) from error
        except Exception as error:
            kind, parts = "error", pack(portable(error), from_child=True)
        wire.send_message(Message(parts, (kind, number)))

"""Calls between two processes, over a socket pair.

Large buffers go through shared memory, uncopied if they lie in it already.
"""

import asyncio
import contextlib
import marshal
import os
import select
import socket
import struct
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from asyncdata.errors import WorkerError
from asyncdata.runtime.buffers import LEAST_POOLED, BufferPool, Lease, address_of, borrow, retire
from asyncdata.runtime.pickling import pack, portable, unpack
from asyncdata.runtime.signals import Signal, stop
from asyncdata.runtime.threads import Threads

_ALIGNMENT = 64
_LENGTH = struct.Struct("q")
_MOST_DESCRIPTORS = 32
_INLINE = -1

_Place = tuple[int, int, int]
"""Of a part: the number of its buffer in the message or `_INLINE`, its offset and its size."""

_wires: weakref.WeakSet["Wire"] = weakref.WeakSet()


class Message(NamedTuple):
    parts: Sequence[memoryview]
    """What `pack` has made."""
    label: Any = None
    """Plain data, which can be read even if the parts cannot."""
    attached: socket.socket | None = None


class Wire:
    """One end. Any thread may send, and one may receive. Both block.

    A buffer is lent to the other end until that has dropped it, which it says with its next message.

    Args:
        alive: Whether the other process still runs. One that it forked may keep its socket open.
        from_child: Whether this end is in a child process. See `pack`.
        buffers: The process's pool of shared memory, if it has one.
    """

    def __init__(
        self,
        end: socket.socket,
        alive: Callable[[], bool] = lambda: True,
        *,
        from_child: bool = False,
        buffers: BufferPool | None = None,
    ) -> None:
        end.setblocking(True)  # Whatever the default timeout is.
        self.from_child, self.buffers = from_child, buffers
        self._socket, self._alive = end, alive
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        self._loans = count()
        self._lent: dict[int, Lease] = {}
        self._borrowed: dict[weakref.ref[Lease], int] = {}
        self._dropped: deque[weakref.ref[Lease]] = deque()
        _wires.add(self)

    def send(self, value: Any) -> None:
        self.send_message(Message(pack(value, from_child=self.from_child)))

    def receive(self) -> Any:
        """The next value, or `EOFError`."""
        return unpack(self.receive_message().parts)

    def send_message(self, message: Message) -> None:
        places, leases, descriptors = self._share(message.parts)
        try:
            with self._sending:
                returned = [self._borrowed.pop(self._dropped.popleft()) for _ in range(len(self._dropped))]
                if not self._write(message, places, leases, descriptors, returned):
                    # The system limits a user's descriptors in transit.
                    inline = [(_INLINE, 0, part.nbytes) for part in message.parts]
                    if not self._write(message, inline, [], [], returned):
                        raise OSError("A socket cannot be passed to another process.")
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive_message(self) -> Message:
        try:
            self._wait()
            first, descriptors, flags, _ = socket.recv_fds(self._socket, _LENGTH.size, _MOST_DESCRIPTORS)
        except OSError:
            raise EOFError from None
        try:
            if flags & socket.MSG_CTRUNC:
                raise OSError("Too many files are open to receive a batch from another process.")
            [length] = _LENGTH.unpack(first + self._read(_LENGTH.size - len(first)))
            label, places, loans, returned = marshal.loads(self._read(length))
            for loan in returned:
                self._lent.pop(loan, None)
            memories = [self._borrow(descriptors.pop(0), *loan) for loan in loans]
            parts = [
                self._read(size) if number == _INLINE else memories[number][offset : offset + size]
                for number, offset, size in places
            ]
            return Message(parts, label, socket.socket(fileno=descriptors.pop()) if descriptors else None)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def hang_up(self) -> None:
        """Make both ends see the end, also in threads that are waiting."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _share(self, parts: Sequence[memoryview]) -> tuple[list[_Place], list[Lease], list[int]]:
        """Where each part lies, and the buffers and descriptors that this takes."""
        pool = self.buffers or BufferPool(shared=True)
        exported: dict[Lease, int] = {}

        def place(part: memoryview, room: int) -> _Place:
            found = pool.find(address_of(np.frombuffer(part, np.uint8)), part.nbytes)
            if found and found.lease not in exported and len(exported) < room:
                descriptor = pool.export(found.lease)
                exported.update({} if descriptor is None else {found.lease: descriptor})
            if found and found.lease in exported:
                return list(exported).index(found.lease), found.offset, part.nbytes
            return _INLINE, 0, part.nbytes

        room = min(pool.most, _MOST_DESCRIPTORS) // 2
        places = [place(part, room) for part in parts]
        loose = [number for number, each in enumerate(places) if each[0] == _INLINE]
        sizes = [parts[number].nbytes + -parts[number].nbytes % _ALIGNMENT for number in loose]
        if sum(sizes) >= LEAST_POOLED:
            rest = pool.take(sum(sizes))
            for number, size in zip(loose, sizes, strict=True):
                copy, rest = rest[: parts[number].nbytes], rest[size:]
                copy[:] = np.frombuffer(parts[number], np.uint8)
                places[number] = place(copy.data, room + 1)
        if pool is not self.buffers:
            pool.close()
        return places, list(exported), list(exported.values())

    def _write(
        self,
        message: Message,
        places: list[_Place],
        leases: list[Lease],
        descriptors: list[int],
        returned: list[int],
    ) -> bool:
        """Return False, with nothing sent, if the descriptors are refused."""
        loans = {next(self._loans): lease for lease in leases}
        head = marshal.dumps(
            (message.label, places, [(loan, len(lease.memory)) for loan, lease in loans.items()], returned)
        )
        inline = [part for part, place in zip(message.parts, places, strict=True) if place[0] == _INLINE]
        data, sent = b"".join([_LENGTH.pack(len(head)), head, *inline]), 0
        self._lent.update(loans if self.buffers else {})
        if descriptors := [*descriptors, *([message.attached.fileno()] if message.attached else [])]:
            try:
                sent = socket.send_fds(self._socket, [data[: _LENGTH.size]], descriptors)
            except ConnectionError:
                raise EOFError from None
            except OSError:
                for loan in loans:
                    self._lent.pop(loan, None)
                return False
        try:
            self._socket.sendall(memoryview(data)[sent:])
        except OSError:
            raise EOFError from None
        return True

    def _borrow(self, descriptor: int, loan: int, size: int) -> memoryview:
        try:
            lease = borrow(descriptor, size)
            # The callback is no Python code, which could swallow a Ctrl-C.
            self._borrowed[weakref.ref(lease, self._dropped.append)] = loan
            if self.buffers:  # So that it can be passed on.
                self.buffers.adopt(lease, os.dup(descriptor))
            return np.asarray(lease).data
        finally:
            os.close(descriptor)

    def _wait(self) -> None:
        while not self._poll.poll(500):
            if not self._alive():
                raise EOFError

    def _read(self, size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            try:
                self._wait()
                received = self._socket.recv_into(rest)
            except OSError:
                received = 0
            if not received:
                raise EOFError
            rest = rest[received:]
        return whole


def _before_fork() -> None:
    """A forked child may hold a batch for longer than this process does."""
    for wire in list(_wires):
        for reference in list(wire._borrowed):
            if lease := reference():
                retire(lease)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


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

    def serve(self, wire: Wire, threads: Threads) -> None:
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
                    pool=wire.buffers,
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
            task = self._serving[number] = asyncio.create_task(self._reply(number, outcome))
            task.add_done_callback(lambda _: outcome.close())  # In case it was cancelled before it began.

    async def _reply(self, number: int, work: Coroutine[Any, Any, Any]) -> None:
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


def answer(wire: Wire, service: object) -> None:
    """Be the other end of a connection, and answer each call in this thread with a method of `service`."""
    while True:
        message = wire.receive_message()
        kind, number = message.label
        if kind != "call":
            continue
        try:
            method, args = unpack(message.parts)
            result = getattr(service, method)(*args)
            try:
                kind, parts = "result", pack(result, from_child=True)
            except Exception as error:
                raise Unsendable("result", repr(error), arrived=False) from error
        except Exception as error:
            kind, parts = "error", pack(portable(error), from_child=True)
        wire.send_message(Message(parts, (kind, number)))

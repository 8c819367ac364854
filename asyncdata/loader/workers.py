"""Runs lanes in worker processes. This is the parent's side, and `serving` is the workers'."""

import asyncio
import logging
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any, TypeVar

from asyncdata.errors import WorkerError
from asyncdata.loader.serving import Job, Opening, serve
from asyncdata.pipeline.chunks import Chunk, Chunks, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.runtime.pickling import pack
from asyncdata.runtime.process import Child
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.waiting import Signal

T = TypeVar("T")

log = logging.getLogger("asyncdata")


class Workers:
    """A loader's workers. Each starts when it is first needed, and again if it has died."""

    def __init__(self, node: Node, init: Callable[[int], object] | None, resources: Resources) -> None:
        # A user's function may refer to the loader, which must still close when it is dropped.
        self._node, self._init, self._resources = _weakly(node), _weakly(init), resources
        self._workers: dict[int, _Worker] = {}
        self._lives: list[Future[None]] = []
        self._numbers = count()
        self._inboxes: dict[int, deque[Any]] = {}
        self._arrival = Signal()
        resources.on_close(self._aclose)

    async def open(self, index: int, ctx: RunContext, position: Position) -> Chunks:
        """A lane, run by the worker with this index."""
        job, number = Job(self._node(), self._init()), next(self._numbers)
        inbox = self._inboxes[number] = deque()
        worker = self._workers.get(index)
        if not worker or worker.failed:
            worker = self._workers[index] = _Worker(index, job, self._resources, self._deliver)
            self._lives = [*(life for life in self._lives if not life.done()), worker.life]
        try:
            worker.know([ctx.infos[operator] for operator in job.listed()])
            worker.send("open", number, Opening.of(ctx, position))
            while await self._arrival.until(lambda: inbox):
                if isinstance(message := inbox.popleft(), BaseException):  # The worker has failed.
                    raise message
                items, positions, reading = message
                ctx.meters.add(reading)
                if isinstance(items, BaseException):
                    raise items
                if items is None:
                    return
                worker.send("more", number)
                yield Chunk(items, positions.__getitem__)
        finally:
            del self._inboxes[number]
            worker.send("close", number)

    def _deliver(self, number: int | None, message: Any) -> None:
        """From any thread. A worker's death goes to every lane, as the consumer may be waiting for any."""
        inboxes = list(self._inboxes.values()) if number is None else [self._inboxes.get(number)]
        for inbox in inboxes:
            if inbox is not None:
                inbox.append(message)
        self._arrival.notify()

    async def _aclose(self) -> None:
        for worker in self._workers.values():
            worker.dismiss()
        await asyncio.gather(*map(asyncio.wrap_future, self._lives))


class _Worker:
    """One process, with a thread that writes to it and a thread that reads."""

    def __init__(self, index: int, job: Job, resources: Resources, deliver: Callable[..., None]) -> None:
        self.failed = False
        self._index, self._deliver = index, deliver
        self._unsent = [job]
        self._threads = resources.threads
        self._outbox: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._infos: list[Any] = []
        self._child: Child | None = None
        self._dismissed = False
        self.life = self._threads.submit(self._write)

    def send(self, *message: Any) -> None:
        self._outbox.put(message)

    def know(self, infos: list[Any]) -> None:
        """Pass on the listings, unless it has these already."""
        if list(map(id, infos)) != list(map(id, self._infos)):
            self._infos = infos
            self.send("surveys", infos)

    def dismiss(self) -> None:
        self._dismissed = True
        self._outbox.put(None)
        if self._child:
            self._child.wire.hang_up()

    def _write(self) -> None:
        try:
            job = _packed(self._unsent.pop())
            child = self._child = Child(f"Worker {self._index}", serve)
        except Exception as error:
            self._fail(error)
            return
        reader = self._threads.submit(self._read, child)
        try:
            if not self._dismissed:
                child.wire.send(self._index)
                child.wire.send_packed(job)
                del job
                while message := self._outbox.get():
                    child.wire.send(message)
        except EOFError:
            pass  # The reader reports it.
        except Exception as error:
            self._fail(_because(error, f"A message could not be sent to worker {self._index}"))
        child.stop()
        reader.result()
        child.wire.close()

    def _read(self, child: Child) -> None:
        try:
            while True:
                self._handle(*child.wire.receive())
        except EOFError:
            self._fail(child.obituary())
        except Exception as error:
            self._fail(_because(error, f"A message from worker {self._index} could not be read"))

    def _handle(self, kind: str, *details: Any) -> None:
        if kind == "lane":
            self._deliver(*details)
        elif kind == "log":
            log.log(details[0], "Worker %d: %s", self._index, details[1])
        elif kind == "warn":
            try:
                warnings.warn(details[0], stacklevel=1)
            except Warning as error:  # The user's filter asks for that.
                self._deliver(None, error)
        else:
            self._fail(details[0])

    def _fail(self, error: BaseException) -> None:
        self.failed = True
        if not self._dismissed:
            self.dismiss()
            self._deliver(None, error)


def _weakly(value: T) -> Callable[[], T]:
    """For a value that every run keeps alive."""
    try:
        return weakref.ref(value)  # type: ignore[return-value]
    except TypeError:
        return lambda: value


def _because(cause: Exception, text: str) -> WorkerError:
    error = WorkerError(f"{text}: {cause!r}")
    error.__cause__ = cause
    return error


def _packed(job: Job) -> list[memoryview]:
    try:
        return pack(job)
    except Exception as error:
        culprit = next((repr(part) for part in job.node.operators() if not _packs(part)), "worker_init")
        raise WorkerError(
            f"{culprit} cannot be sent to a worker: {error}. Make such objects inside your function or in "
            "worker_init, or use workers=0."
        ) from error


def _packs(value: Any) -> bool:
    try:
        pack(value)
    except Exception:
        return False
    return True

"""What a worker process does: it runs the lanes that its parent opens."""

import asyncio
import contextlib
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.pipeline.chunks import Chunk, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator
from asyncdata.runtime.metrics import Meters, Reading
from asyncdata.runtime.pickling import pack, portable, unpack
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.waiting import stop
from asyncdata.runtime.wire import Wire


@dataclass(frozen=True)
class Job:
    node: Node
    init: Callable[[int], object] | None

    def listed(self) -> list[Operator]:
        return list(self.node.listers())


@dataclass(frozen=True)
class Opening:
    """Where a lane starts. `context` has the fields of its scope that are not bound to a process."""

    context: dict[str, Any]
    position: Position

    @classmethod
    def of(cls, ctx: RunContext, position: Position) -> "Opening":
        names = {field.name for field in fields(ctx)} - {"resources", "infos", "meters", "meter"}
        return cls({name: getattr(ctx, name) for name in names}, position)


def serve(wire: Wire) -> None:
    index, packed = wire.receive(), wire.receive_packed()
    _forward_reports(wire)
    try:
        job = _unpacked(packed, index)
        if job.init:
            job.init(index)
    except Exception as error:
        wire.send(("failed", portable(error)))
        return
    del packed
    asyncio.run(_Server(job, wire).run())


def _unpacked(packed: list[memoryview], index: int) -> Job:
    try:
        job: Job = unpack(packed)
    except Exception as error:
        raise WorkerError(f"Worker {index} cannot load the pipeline: {error!r}") from error
    return job


class _Server:
    def __init__(self, job: Job, wire: Wire) -> None:
        self._job, self._wire = job, wire
        self._resources = Resources(in_worker=True)
        self._meters = Meters(job.node.nodes())
        self._infos: dict[Operator, Any] = {}
        self._lanes: dict[int, tuple[asyncio.Task[None], asyncio.Semaphore]] = {}
        self._closed: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        try:
            await self._resources.threads.run(self._listen, asyncio.get_running_loop())
        finally:
            await stop([task for task, _ in self._lanes.values()])
            await self._resources.aclose()

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            loop.call_soon_threadsafe(self._obey, *self._wire.receive())

    def _obey(self, order: str, subject: Any, opening: Opening | None = None) -> None:
        if order == "surveys":
            self._infos = dict(zip(self._job.listed(), subject, strict=True))
        elif opening:
            ctx = RunContext(
                **opening.context, resources=self._resources, infos=self._infos, meters=self._meters
            )
            room = asyncio.Semaphore(1)
            self._lanes[subject] = asyncio.create_task(self._lane(subject, ctx, opening.position, room)), room
        elif order == "more":
            self._lanes[subject][1].release()
        else:
            task, _ = self._lanes.pop(subject)
            self._closed.add(task)
            task.add_done_callback(self._closed.discard)
            task.cancel()

    async def _lane(self, number: int, ctx: RunContext, position: Position, room: asyncio.Semaphore) -> None:
        threads, ending = self._resources.threads, None
        try:
            await stop(self._closed)  # As in the parent, an abandoned pass cleans up before the next begins.
            async with contextlib.aclosing(self._job.node.open(ctx, position)) as chunks:
                async for chunk in chunks:
                    await room.acquire()
                    await threads.run(self._send, number, chunk, self._meters.take())
                    del chunk
        except asyncio.CancelledError as error:
            if number not in self._lanes:
                raise
            ending = portable(
                WorkerError("A lane was cancelled in its worker.").with_traceback(error.__traceback__)
            )
        except BaseException as error:
            ending = portable(error)
        with contextlib.suppress(EOFError):
            await threads.run(self._wire.send, ("lane", number, (ending, None, self._meters.take())))

    def _send(self, number: int, chunk: Chunk, reading: Reading) -> None:
        positions = {k: chunk.after(k) for k in range(1, len(chunk.items) + 1)}
        try:
            packed = pack(("lane", number, (chunk.items, positions, reading)), to_parent=True)
        except Exception as error:
            raise WorkerError(f"The output of {self._job.node!r} cannot leave its worker: {error}") from error
        self._wire.send_packed(packed)


def _forward_reports(wire: Wire) -> None:
    """The library's logs and warnings go to the parent, whose handlers and filters are the user's."""
    show = warnings.showwarning

    def tell(*message: Any) -> None:
        with contextlib.suppress(EOFError):
            wire.send(message)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell("log", record.levelno, self.format(record))

    def forward(message: Warning | str, *rest: Any) -> None:
        if str(message).startswith("asyncdata: "):
            tell("warn", str(message))
        else:
            show(message, *rest)

    log = logging.getLogger("asyncdata")
    log.addHandler(Forward())
    log.setLevel(logging.INFO)
    log.propagate = False
    warnings.showwarning = forward  # type: ignore[assignment]

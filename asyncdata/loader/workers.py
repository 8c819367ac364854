"""Running a rank's lanes in worker processes: the parent's side, and then the workers'."""

from __future__ import annotations

import asyncio
import socket
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.loader.lanes import run_lane
from asyncdata.pipeline.chunks import Chunk, ChunkQueue, Chunks, Json
from asyncdata.pipeline.context import RunContext, SourceInfo
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import OpenStage, Segment, uses_helpers
from asyncdata.runtime.connection import Connection, Unsendable, Wire
from asyncdata.runtime.executor import NoResult
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import Meters, Reading
from asyncdata.runtime.pickling import pack, portable
from asyncdata.runtime.pool import Dispatcher, Pool, Worker, receive_setup, report_failure
from asyncdata.runtime.signals import Signal, stop


class Workers:
    """The first of them run the lanes, and the others help each of those with its tasks.

    They last across passes. It keeps no stage, whose function may refer to the loader.
    """

    def __init__(self, resources: Resources) -> None:
        self._pool = Pool.of(resources)
        self._workers: dict[int, Worker] = {}
        self._hosts: dict[int, Worker] = {}
        """By lane."""
        self._linked: weakref.WeakKeyDictionary[Worker, weakref.WeakSet[Worker]] = weakref.WeakKeyDictionary()
        self._infos: weakref.WeakKeyDictionary[Worker, list[Any]] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._error: BaseException | None = None
        self._change = Signal()

    def prepare(self, setup: Setup, ctx: RunContext, lanes: Sequence[int]) -> None:
        """Before a run: start `ctx.processes` workers, or those that have died, and share out the lanes."""
        self._error = None
        packed = partial(_packed, setup)
        for index in range(ctx.processes):
            if index not in self._workers or self._workers[index].connection.failure:
                self._workers[index] = self._pool.start(
                    f"Worker {index}", partial(serve, index), packed, self._fail
                )
        hosts, helpers = range(min(len(lanes), ctx.processes)), range(len(lanes), ctx.processes)
        for host, helper in product(hosts, helpers):
            self._link(host, helper)
        infos = [ctx.infos[source] for source in setup.node.listers()]
        for worker in map(self._workers.__getitem__, hosts):
            worker.connection.tell("use_helpers", list(helpers))
            if list(map(id, infos)) != list(map(id, self._infos.get(worker, ()))):
                worker.connection.tell("use_infos", infos)
                self._infos[worker] = infos
        self._hosts = {lane: self._workers[place % len(hosts)] for place, lane in enumerate(lanes)}

    async def run_lane(self, node: Node, ctx: RunContext, position: Json) -> Chunks:
        """Like `lanes.run_lane`, in a worker. The death of any worker ends it."""
        connection, number = self._hosts.get(ctx.lane, self._workers[0]).connection, next(self._numbers)

        def ask() -> asyncio.Task[Any]:
            reply = asyncio.create_task(connection.call("next", number))
            reply.add_done_callback(lambda _: self._change.notify())
            return reply

        connection.tell("open", number, ctx.portable(), position)
        reply = ask()
        try:
            while await self._change.until(lambda: reply.done() or self._error):  # noqa: B023
                if self._error:
                    raise self._error
                items, positions, error, reading = reply.result()
                ctx.meters.add(reading)
                if error:
                    raise error
                if not items:
                    return
                reply = ask()
                yield Chunk(items, dict(enumerate(positions, 1)).__getitem__)
                del items
        except Unsendable as error:
            problem = "cannot be loaded outside" if error.arrived else "cannot leave"
            raise WorkerError(f"The output of {node!r} {problem} its worker: {error.reason}") from None
        finally:
            await stop([reply])
            connection.tell("close", number)

    def _link(self, host: int, helper: int) -> None:
        one, other = self._workers[host], self._workers[helper]
        if other not in (linked := self._linked.setdefault(one, weakref.WeakSet())):
            ends = socket.socketpair()
            one.connection.tell("link", helper, attached=ends[0])
            other.connection.tell("link", host, attached=ends[1])
            linked.add(other)

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._change.notify()


def processes(node: Node, workers: int, lanes: int) -> int:
    """How many of the workers have something to do."""
    return workers if uses_helpers(node) else min(workers, lanes)


def _packed(setup: Setup) -> list[memoryview]:
    try:
        return pack(setup)
    except Exception as error:
        culprit = next((repr(part) for part in setup.node.operators() if not _packs(part)), "worker_init")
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


@dataclass(frozen=True)
class Setup:
    node: Node
    init: Callable[[int], object] | None


def serve(index: int, wire: Wire) -> None:
    try:
        setup: Setup = receive_setup(wire, f"Worker {index} cannot load the pipeline")
        if setup.init:
            setup.init(index)
    except Exception as error:
        report_failure(wire, error)
        return
    asyncio.run(LaneServer(setup.node).run(wire))


class LaneServer:
    """The service of a worker, for its parent and for the other workers."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._resources = Resources(in_worker=True)
        self._meters = Meters(node.nodes())
        self._nodes = {self._meters.number(each): each for each in node.nodes()}
        self._infos: dict[Any, SourceInfo] = {}
        self._lanes: dict[int, tuple[ChunkQueue, asyncio.Task[None]]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._peers: dict[int, Connection] = {}

    async def run(self, wire: Wire) -> None:
        resources, parent = self._resources, Connection(self, asyncio.get_running_loop())
        wire.buffers = resources.buffers
        try:
            await resources.threads.run(parent.serve, wire, resources.threads)
        finally:
            for connection in (parent, *self._peers.values()):
                connection.fail(WorkerError("The loader has closed."))
                await connection.stop_serving()
            await stop(task for _, task in self._lanes.values())
            await resources.aclose()

    def link(self, index: int, end: socket.socket) -> None:
        """Connect to another worker, or to its successor."""
        if earlier := self._peers.get(index):
            earlier.fail(WorkerError(f"Worker {index} has been replaced."))
        peer = self._peers[index] = Connection(self, asyncio.get_running_loop(), between_stages=True)
        wire, threads = Wire(end, from_child=True, buffers=self._resources.buffers), self._resources.threads
        threads.submit(peer.serve, wire, threads).add_done_callback(lambda _: wire.close())

    def use_helpers(self, indexes: list[int]) -> None:
        Dispatcher.of(self._resources).use([self._peers[index] for index in indexes])

    def use_infos(self, infos: list[SourceInfo]) -> None:
        self._infos = dict(zip(self._node.listers(), infos, strict=True))

    def open(self, number: int, context: dict[str, Any], position: Json) -> None:
        queue = ChunkQueue(run_lane(self._node, self._context(context), position), 1)

        async def fill() -> None:
            await stop(self._closing)  # As in the parent, an abandoned pass cleans up before the next begins.
            await queue.fill()

        self._lanes[number] = queue, asyncio.create_task(fill())

    async def next(self, number: int) -> tuple[list[Any], list[Json], BaseException | None, Reading]:
        """A lane's next items with their positions, or else the error that has ended it, if any."""
        queue, _ = self._lanes[number]
        await queue.wait()
        try:
            chunk = queue.take()
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                error = WorkerError("A lane was cancelled in its worker.").with_traceback(error.__traceback__)
            return [], [], portable(error), self._meters.take()
        items = chunk.items if chunk else []
        return items, [chunk.after(k + 1) for k in range(len(items)) if chunk], None, self._meters.take()

    def close(self, number: int) -> None:
        _, task = self._lanes.pop(number)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        task.cancel()

    async def apply(
        self, plan: list[tuple[int, dict[str, Any], int]], first: int, inputs: list[Any]
    ) -> tuple[tuple[list[Any], list[float]], Reading]:
        """A task of another worker's lane."""
        stages = [
            OpenStage(node := self._nodes[number], node.context(self._context(context)), start)
            for number, context, start in plan
        ]
        results, seconds = await Segment(stages).apply(first, inputs)
        results = [
            replace(r, error=portable(r.error)) if type(r) is NoResult and r.error else r for r in results
        ]
        return (results, seconds), self._meters.take()

    def _context(self, fields: dict[str, Any]) -> RunContext:
        return RunContext(**fields, resources=self._resources, infos=self._infos, meters=self._meters)

"""What a worker process does: it runs the lanes that its parent opens, or the tasks of those that do."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.loader.lanes import run_lane
from asyncdata.pipeline.chunk_queue import ChunkQueue
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext, SourceInfo
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import OpenStage, Segment
from asyncdata.runtime.connection import Connection
from asyncdata.runtime.dispatch import Dispatcher
from asyncdata.runtime.metrics import Meters, Reading
from asyncdata.runtime.pickling import portable
from asyncdata.runtime.pool import receive_setup, report_failure
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.tasks import Absent
from asyncdata.runtime.waiting import stop
from asyncdata.runtime.wire import Wire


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
            await resources.threads.run(parent.converse, wire, resources.threads)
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
        threads.submit(peer.converse, wire, threads).add_done_callback(lambda _: wire.close())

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
            replace(r, error=portable(r.error)) if type(r) is Absent and r.error else r for r in results
        ]
        return (results, seconds), self._meters.take()

    def _context(self, fields: dict[str, Any]) -> RunContext:
        return RunContext(**fields, resources=self._resources, infos=self._infos, meters=self._meters)

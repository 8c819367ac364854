"""Gives a rank's lanes to its workers. This is the parent's side, and `serving` is the workers'."""

import asyncio
import socket
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import count, product
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.loader.serving import Setup, serve
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import uses_helpers
from asyncdata.runtime.connection import Unsendable
from asyncdata.runtime.pickling import pack
from asyncdata.runtime.pool import Pool, Worker
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.waiting import Signal, stop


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

"""Running a rank's lanes in worker processes: the parent's side, and then the workers'."""

from __future__ import annotations

import asyncio
import os
import socket
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.loader.lanes import run_lane
from asyncdata.loader.work import Call, Outcome, Work, perform, share_buckets
from asyncdata.loader.worker_setup import Setup as Setup
from asyncdata.loader.worker_setup import SharedInfos
from asyncdata.pipeline.chunks import Chunk, ChunkQueue, Chunks, Json, shifted
from asyncdata.pipeline.context import Demand, RunContext, SourceInfo
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import OpenStage, Segment, uses_helpers
from asyncdata.runtime.connection import Connection, Unsendable, Wire
from asyncdata.runtime.executor import NoResult
from asyncdata.runtime.functions import is_awaitable
from asyncdata.runtime.loop import Host, Resources, serving
from asyncdata.runtime.metrics import Meters, Reading
from asyncdata.runtime.pickling import portable, unpack
from asyncdata.runtime.pool import Dispatcher, Pool, Worker
from asyncdata.runtime.seeds import seeder
from asyncdata.runtime.signals import Signal, stop
from asyncdata.runtime.sizing import weigh

_MESSAGE_BYTES = 4 << 20


class Workers:
    """The first of them run the lanes, and the others help each of those with its tasks.

    They last across passes. It keeps no stage, whose function may refer to the loader.
    """

    def __init__(self, resources: Resources) -> None:
        self._resources, self._pool = resources, Pool.of(resources)
        self._workers: dict[int, Worker] = {}
        self._starts: Counter[int] = Counter()
        """How often each has been started."""
        self._hosts: dict[int, Worker] = {}
        """By lane."""
        self._linked: weakref.WeakKeyDictionary[Worker, weakref.WeakSet[Worker]] = weakref.WeakKeyDictionary()
        self._infos: weakref.WeakKeyDictionary[Worker, list[Any]] = weakref.WeakKeyDictionary()
        self._shared = SharedInfos()
        self._checksums: weakref.WeakKeyDictionary[Worker, tuple[int, ...]] = weakref.WeakKeyDictionary()
        """Of the setup that each has."""
        self._updating: asyncio.Task[None] | None = None
        self._updated: int | None = None
        """The pass for which all are up to date."""
        self._version = 0
        """Counts the updates that end the lanes that are open."""
        self._numbers = count()
        self._error: BaseException | None = None
        self._change = Signal()
        resources.on_close(lambda: stop(filter(None, [self._updating])))

    @classmethod
    def of(cls, resources: Resources) -> Workers:
        return resources.shared(cls, lambda: cls(resources))

    def start(self, processes: int) -> None:
        """Start so many workers, or those that have died. They boot while the caller goes on."""
        dead = [n for n in range(processes) if n not in self._workers or self._workers[n].connection.failure]
        self._starts.update(dead)
        self._error = self._updated = None
        for index in dead:
            main, failed = partial(serve, index, processes), partial(self._hear, index, self._starts[index])
            self._workers[index] = self._pool.start(f"Worker {index}", main, failed)

    def prepare(
        self, setup: Setup, ctx: RunContext, lanes: Sequence[int]
    ) -> Callable[[Node, RunContext, Json], Chunks]:
        """Before a run: start `ctx.processes` workers, or those that have died, and share out the lanes.

        It returns what `lanes.run_lane` is without workers. The death of any worker ends those lanes.
        """
        self.start(ctx.processes)
        hosts, helpers = range(min(len(lanes), ctx.processes)), range(len(lanes), ctx.processes)
        for host, helper in product(hosts, helpers):
            self._link(host, helper)
        infos = [ctx.infos[source] for source in setup.node.listers()]
        for worker in map(self._workers.__getitem__, hosts):
            worker.connection.tell("use_helpers", list(helpers))
            if list(map(id, infos)) != list(map(id, self._infos.get(worker, ()))):
                worker.connection.tell("use_infos", self._shared.of(infos))
                self._infos[worker] = infos
        self._hosts = {lane: self._workers[place % len(hosts)] for place, lane in enumerate(lanes)}
        return partial(self._run_lane, setup)

    async def _run_lane(self, setup: Setup, node: Node, ctx: RunContext, position: Json) -> Chunks:
        """If the pipeline has changed when a pass begins, the lane reopens after the last item given."""
        demand, passed = ctx.demand, 0
        while True:
            version = await self._up_to_date(setup)
            if demand.kept is not None:
                ctx = replace(ctx, demand=Demand(_Remaining(demand.kept, passed)))
            async with aclosing(self._chunks(setup, version, ctx, position)) as chunks:
                async for chunk in chunks:
                    position = chunk.after(len(chunk.items))
                    for _ in range(0 if demand.kept is None else len(chunk.items)):
                        passed = 1 + next(filter(demand.wants, count(passed)))
                    yield chunk
                    del chunk
            if version == self._version:
                return

    async def _up_to_date(self, setup: Setup) -> int:
        """Wait until all workers have the setup as it stands in this pass, and return its version."""
        while self._updated != self._resources.passes and not self._error:
            if not self._updating:  # In a task of its own, as the end of a run must not leave it half done.
                self._updating = asyncio.create_task(self._update(setup))
            await self._change.until(lambda: not self._updating or self._error)
        if self._error:
            raise self._error
        return self._version

    async def _update(self, setup: Setup) -> None:
        passes, workers, threads = self._resources.passes, dict(self._workers), self._resources.threads
        try:
            now = await threads.run(setup.checksums)
            held = {worker: self._checksums.get(worker) for worker in workers.values()}
            live = {worker: before for worker, before in held.items() if not worker.connection.failure}
            updates = {
                before: await threads.run(setup.update, before, now) for before in set(live.values()) - {now}
            }
            self._version += not all(setup.fits_open_lanes(changed) for changed, _ in updates.values())
            await asyncio.gather(
                *(
                    self._load(worker, updates[before], now)
                    for worker, before in live.items()
                    if before != now
                )
            )
            self._updated = passes if workers == self._workers else None
        except Exception as error:
            self._fail(error)
        finally:
            self._updating = None
            self._change.notify()

    async def _load(self, worker: Worker, update: tuple[Any, ...], checksums: tuple[int, ...]) -> None:
        try:
            await worker.connection.call("load", *update)
            self._checksums[worker] = checksums
        except Exception as error:
            worker.fail(error)  # The next run replaces it.

    async def _chunks(self, setup: Setup, version: int, ctx: RunContext, position: Json) -> Chunks:
        """A lane's chunks, until it ends or the workers get another version."""
        connection, number = self._hosts.get(ctx.lane, self._workers[0]).connection, next(self._numbers)

        def ask() -> asyncio.Task[Any]:
            reply = asyncio.create_task(connection.call("next", number))
            reply.add_done_callback(lambda _: self._change.notify())
            return reply

        connection.tell("open", number, ctx.portable(), position)
        reply = ask()
        try:
            while await self._change.until(lambda: reply.done() or self._error):  # noqa: B023
                if await self._up_to_date(setup) != version:
                    return
                items, positions, error, reading = reply.result()
                ctx.meters.add(reading)
                if error:
                    raise error
                if not items:
                    return
                reply = ask() if ctx.ahead else reply
                yield Chunk(items, dict(enumerate(positions, 1)).__getitem__)
                del items
                reply = reply if ctx.ahead else ask()
        except Unsendable as error:
            problem = "cannot be loaded outside" if error.arrived else "cannot leave"
            raise WorkerError(f"The output of {setup.node!r} {problem} its worker: {error.reason}") from None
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

    def _hear(self, index: int, start: int, error: BaseException) -> None:
        if start == self._starts[index]:  # A death may be reported only after the worker has been replaced.
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._change.notify()


def processes(node: Node, workers: int, lanes: int) -> int:
    """How many of the workers have something to do."""
    return workers if uses_helpers(node) else min(workers, lanes)


@dataclass(frozen=True)
class _Remaining:
    """The outputs that a rank keeps, counted from a later opening of their lane."""

    kept: Container[int]
    passed: int

    def __contains__(self, index: Any) -> bool:
        return index + self.passed in self.kept


async def _in_messages(chunks: Chunks) -> Chunks:
    """Heavy chunks in parts, so that a batch does not wait for those after it to be sent and unpickled."""
    async with aclosing(chunks):
        async for chunk in chunks:
            size = max(1, _MESSAGE_BYTES // weigh(chunk.items[0]))
            parts = deque(
                Chunk(chunk.items[start : start + size], partial(shifted, chunk.after, start))
                for start in range(0, len(chunk.items), size)
            )
            del chunk
            while parts:
                yield parts.popleft()


def serve(index: int, workers: int, wire: Wire) -> None:
    seeder.start(index, workers)
    server, loop = LaneServer(index), asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    serving = loop.create_task(server.run(wire))
    serving.add_done_callback(lambda _: loop.stop())
    while not serving.done():
        loop.run_forever()
        while server.outside_loop:
            server.outside_loop.pop(0)()
    loop.run_until_complete(stop(asyncio.all_tasks(loop)))  # Those that users' code began.
    loop.run_until_complete(loop.shutdown_asyncgens())
    serving.result()


class LaneServer:
    """The service of a worker, for its parent and for the other workers."""

    def __init__(self, index: int) -> None:
        self.outside_loop: list[Callable[[], None]] = []
        """To be called in the main thread while the loop stands still, as users' set-up code may run one."""
        self._index = index
        self._setup: Setup
        self._resources = Resources(in_worker=True)
        self._meters = Meters()
        self._nodes: dict[int, Node] = {}
        self._infos: list[SourceInfo] = []
        self._lanes: dict[int, tuple[ChunkQueue, asyncio.Task[None]]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._peers: dict[int, Connection] = {}

    async def run(self, wire: Wire) -> None:
        resources, parent = self._resources, Connection(self, asyncio.get_running_loop())
        wire.buffers = resources.buffers
        serving.set(Host(resources, asyncio.get_running_loop(), os.getpid()))
        try:
            await resources.threads.run(parent.serve, wire, resources.threads)
        finally:
            for connection in (parent, *self._peers.values()):
                connection.fail(WorkerError("The loader has closed."))
                await connection.stop_serving()
            await stop(task for _, task in self._lanes.values())
            await resources.aclose()

    async def load(self, changed: list[int] | None, parcel: list[Any]) -> None:
        """Take what `Setup.update` has given. That ends all lanes, unless they can go on with it."""
        ending = {} if changed is not None and self._setup.fits_open_lanes(changed) else self._lanes
        await stop([*self._closing, *(task for _, task in ending.values())])
        loop = asyncio.get_running_loop()
        loaded: asyncio.Future[Any] = loop.create_future()

        def load() -> None:
            try:
                loaded.set_result(self._load(changed, parcel))
            except Exception as error:
                loaded.set_exception(error)

        self.outside_loop.append(load)
        loop.stop()
        if is_awaitable(initializing := await asyncio.shield(loaded)):
            await asyncio.create_task(seeder.acall(lambda: initializing))
        self._setup.capture_generators()
        self._resources.begin_pass()

    def _load(self, changed: list[int] | None, parcel: list[Any]) -> object:
        """Return what `worker_init` does, if that is due."""
        try:
            with seeder.loading():
                sent = unpack(parcel)
        except Exception as error:
            raise WorkerError(f"Worker {self._index} cannot load the pipeline: {error!r}") from error
        if changed is None:
            setup = self._setup = sent
            self._meters, self._resources.last_stage = Meters(setup.node.nodes()), setup.last_stage
            self._nodes = {self._meters.number(each): each for each in setup.node.nodes()}
        else:
            (setup := self._setup).replace(sent)
            for node in setup.affected(changed):
                self._resources.forget(node)  # What a `cache` has kept of it.
        seeder.seed_worker(keep_seeded=setup.has_streams)
        seeder.dataset = next((part.data for part in setup.parts if hasattr(part, "data")), None)
        if setup.init.fn and (changed is None or setup.parts.index(setup.init) in sent):
            return seeder.call(setup.init.fn, self._index)
        return None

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
        self._infos = infos

    def open(self, number: int, context: dict[str, Any], position: Json) -> None:
        ctx = self._context(context)
        queue = ChunkQueue(_in_messages(run_lane(self._setup.node, ctx, position)), ctx.ahead)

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
        self, plan: list[tuple[int, dict[str, Any], int, int]], first: int, inputs: list[Any]
    ) -> tuple[tuple[list[Any], list[float]], Reading]:
        """A task of another worker's lane."""
        stages = [
            OpenStage(node := self._nodes[number], node.context(self._context(context)), start, seeded)
            for number, context, start, seeded in plan
        ]
        results, seconds = await Segment(stages).apply(first, inputs)
        results = [
            replace(r, error=portable(r.error)) if type(r) is NoResult and r.error else r for r in results
        ]
        return (results, seconds), self._meters.take()

    async def perform(self, samples: Work, batched: Work | None) -> tuple[Outcome, Reading]:
        """The work for one of another worker's batches."""

        def restored(call: Call) -> Call:
            return Call(node := self._nodes[call.node], node.context(self._context(call.ctx)), call.counters)

        share_buckets(self._setup.node, self._resources)
        outcome = await perform(
            self._resources, samples.converted(restored), batched and batched.converted(restored)
        )
        outcome.failures = [failure._replace(error=portable(failure.error)) for failure in outcome.failures]
        return outcome, self._meters.take()

    def _context(self, fields: dict[str, Any]) -> RunContext:
        infos = dict(zip(self._setup.node.listers(), self._infos, strict=False))  # A helper has none.
        return RunContext(**fields, resources=self._resources, infos=infos, meters=self._meters)

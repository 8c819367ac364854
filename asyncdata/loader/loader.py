"""The loader."""

import asyncio
import json
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from asyncdata.core import checks
from asyncdata.core.errors import StateError
from asyncdata.core.host import Host
from asyncdata.core.node import Node
from asyncdata.core.pipeline import Pipeline, node_of
from asyncdata.core.surveys import Surveys
from asyncdata.loader.delivery import AsyncBatches, Feed, Pass, SyncBatches
from asyncdata.loader.fingerprint import difference
from asyncdata.loader.length import lane_lengths
from asyncdata.loader.progress import Progress
from asyncdata.loader.run import Run
from asyncdata.loader.schedule import Schedule
from asyncdata.loader.state import State, decode, encode
from asyncdata.stages.repeat import Repeat

T_co = TypeVar("T_co", covariant=True)


class Loader(Generic[T_co]):
    """Runs a pipeline epoch after epoch, and can say and restore exactly where it is.

    `for` runs the pipeline on a background event loop, and `async for` on the caller's. Closing or
    dropping the loader releases its threads and connections.

    Args:
        pipeline: What to run.
        seed: With the epoch, it decides every shuffle.
        prefetch: How many batches are made ahead of the loop.
        steps_per_epoch: Repeat the data without end, and make each pass the next so many batches.
        lanes: Into how many shares an epoch is cut. Each is a whole run of the pipeline.
        memory: The most bytes that are read ahead. Buffers that you sized come on top.
        timeout: Raise `TimeoutError` when a batch takes longer than so many seconds.
    """

    def __init__(
        self,
        pipeline: Pipeline[T_co],
        *,
        seed: int = 0,
        prefetch: int = 2,
        steps_per_epoch: int | None = None,
        lanes: int | None = None,
        memory: int | str = "1GiB",
        timeout: float | None = None,
    ) -> None:
        node = node_of(pipeline)
        self._steps = None if steps_per_epoch is None else checks.whole("steps_per_epoch", steps_per_epoch)
        self._node = Node(Repeat(), (node,)) if self._steps and not node.endless else node
        self._prefetch = checks.whole("prefetch", prefetch, least=0)
        self._lanes = None if lanes is None else checks.whole("lanes", lanes)
        self._memory = checks.byte_count("memory", memory)
        self._timeout = None if timeout is None else checks.positive("timeout", timeout)
        self._surveys = Surveys(self._node)
        start = State(json.loads(json.dumps(self._node.describe())), checks.whole("seed", seed, least=None))
        self._progress = Progress(start, continuous=bool(self._steps))
        self._host: Host | None = None
        self._pass: Pass | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next. It moves on when the loop ends."""
        return self._progress.start.epoch

    @property
    def step(self) -> int:
        """The number of batches delivered, across epochs and resumes."""
        return self._progress.step

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. It never discards a state that has just been loaded."""
        self._progress.choose(checks.whole("epoch", epoch, least=0), bool(self._pass and self._pass.live))

    def state_dict(self) -> dict[str, str]:
        """The place after the last batch delivered, as JSON text under one key."""
        state = self._progress.state()
        return encode(state.placed(lanes=self._schedule(state).lanes))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed and lanes.

        Raises:
            StateError: The state is damaged or from another pipeline. The loader stays as it was. The
                files are compared when they are listed, before the first batch.
        """
        loaded = decode(state)
        if found := difference(loaded.pipeline, self._progress.start.pipeline, "in the state"):
            raise StateError(f"The state is from another pipeline: {found}.")
        self._stop("a state was loaded")
        self._progress = Progress(loaded, continuous=bool(self._steps), loaded=True)

    def __iter__(self) -> Iterator[T_co]:
        return SyncBatches(self._begin)

    def __aiter__(self) -> AsyncIterator[T_co]:
        return AsyncBatches(self._begin)

    def __len__(self) -> int:
        """The batches of a full epoch. It raises `TypeError` if only reading the data could tell."""
        if self._steps:
            return self._steps
        start = self._progress.start
        schedule = self._schedule(start)
        return schedule.steps(lane_lengths(self._node, self._surveys, start, schedule.lanes))[schedule.rank]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Release every thread and connection. The state stays, and another pass may follow."""
        if host := self._release():
            host.close()

    async def aclose(self) -> None:
        """Like `close`, without blocking the event loop."""
        if host := self._release():
            await host.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __getstate__(self) -> dict[str, Any]:
        self._progress.settle()
        return {**vars(self), "_host": None, "_pass": None, "_finalizer": None}

    def __repr__(self) -> str:
        return f"<Loader at epoch {self.epoch}, step {self.step}: {self._node!r}>"

    def _schedule(self, state: State) -> Schedule:
        return Schedule(state.place.lanes or self._lanes or 1)

    def _begin(self, loop: asyncio.AbstractEventLoop | None) -> Pass:
        if self._pass:
            self._pass.cut("a newer iterator of the same loader has started")
        if not (self._host and self._host.serves(loop)):
            self.close()
            self._host = Host(loop)
            self._finalizer = weakref.finalize(self, self._host.close)
        self._progress.begin()
        feed = self._pass.feed if self._pass and self._pass.feed.open else self._start(self._host)
        self._pass = Pass(feed, self._progress, self._steps)
        return self._pass

    def _start(self, host: Host) -> Feed:
        state = self._progress.state()
        epoch = 0 if self._steps else state.epoch
        run = Run(
            self._node, self._surveys, self._schedule(state), state.seed, epoch, state.place, self._memory
        )
        return Feed(run, host, self._prefetch, self._timeout)

    def _stop(self, reason: str) -> None:
        if self._pass:
            self._pass.cut(reason)
            self._pass.feed.close()
            self._pass = None

    def _release(self) -> Host | None:
        self._stop("its loader was closed")
        host, self._host = self._host, None
        if host:
            self._finalizer.detach()
        return host

"""Gives a rank's steps once every rank has published its position after them, many steps to an exchange.

Each rank makes steps ahead and holds them. In an exchange it offers those that are not agreed yet, and as
many become agreed as all ranks have offered. So every rank's line for a step lies in one exchange, and no
rank delivers a step that another has failed to make.
"""

import asyncio
import base64
import json
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

from asyncdata.errors import StateError
from asyncdata.loader.audit import Audit
from asyncdata.loader.distributed.peers import Lines, Peers
from asyncdata.loader.state import EpochPosition, LaneStates
from asyncdata.order.dealer import lane_as_json, lane_from_json
from asyncdata.pipeline.chunks import Json
from asyncdata.runtime.loop import TURN_SECONDS
from asyncdata.runtime.signals import Signal, stop
from asyncdata.runtime.sizing import weigh
from asyncdata.runtime.threads import Threads

_WEIGHED = 512
"""So many samples of a batch are weighed, since they may be sorted by size."""
_MOST_HELD = 128
_LEAST_OFFERED = 8

Step: TypeAlias = tuple[Any, EpochPosition]
"""What a rank delivers, and its own position after that."""
Steps: TypeAlias = AsyncGenerator[Step, None]
JoinLanes: TypeAlias = Callable[[dict[int, LaneStates]], LaneStates]


class _Held(NamedTuple):
    item: Any
    after: EpochPosition
    reports: list[Json]
    weight: int


class _Vote(NamedTuple):
    offered: int
    own: int
    """Those of the offered steps that are not padding."""
    has_reports: bool


class _Tally(NamedTuple):
    least_offered: int
    most_own: int
    having: int
    """How many ranks have offered a step of their own."""
    has_reports: bool


@dataclass(frozen=True)
class _Agreement:
    """The steps that one exchange has settled."""

    steps: range
    turn: int
    lines: Lines


class Exchange:
    """One run's exchanges. Counts of steps are from its start.

    Args:
        memory: The bytes of steps to hold. With 0, a step is made only when it is asked for.
        lag: How many steps a state may lie behind those given here. All ranks must say the same.
    """

    def __init__(self, peers: Peers, threads: Threads, audit: Audit, memory: int, lag: int) -> None:
        self.having = 0
        """After the end: how many ranks had another step of their own."""
        self._peers, self._threads, self._audit, self._memory, self._lag = peers, threads, audit, memory, lag
        self._held: deque[_Held] = deque()
        self._weight = 0
        self._given = self._agreed = self._made = 0
        self._own: int | None = None
        """How many steps of its own the rank has, once it has made them all."""
        self._needed = 0
        """Some rank is known to have so many of its own, and the others must pad."""
        self._agreements: deque[_Agreement] = deque()
        """Those whose lines a rank may still need."""
        self._asked = False
        """The reader waits for a step that is not agreed yet."""
        self._failure: BaseException | None = None
        """Of making steps. The steps before it are still delivered, on every rank."""
        self._changed = Signal()

    async def steps(self, own: Steps, padding: Steps | None, join_lanes: JoinLanes) -> Steps:
        """The steps, with positions that can be made whole.

        They end with the first rank's own. With `padding`, which is endless, they end with the last's.
        """
        making = asyncio.create_task(self._make(own, padding))
        agreeing = asyncio.create_task(self._agree(pads=padding is not None))
        agreeing.add_done_callback(lambda _: self._changed.notify())
        try:
            while True:
                if self._given == self._agreed:
                    self._asked = True
                    self._changed.notify()
                    await self._changed.until(lambda: self._given < self._agreed or agreeing.done())
                if self._given == self._agreed:
                    if (failure := await agreeing) is not None:
                        raise failure
                    return
                yield self._give(join_lanes)
        finally:
            await stop([making, agreeing])
            self._held.clear()

    def _give(self, join_lanes: JoinLanes) -> Step:
        item, after, _, weight = self._held.popleft()
        agreement = next(each for each in reversed(self._agreements) if self._given in each.steps)
        join = partial(_join, join_lanes, agreement.lines, self._given - agreement.steps.start)
        self._given, self._weight = self._given + 1, self._weight - weight
        self._changed.notify()
        return item, after if after.rank is None else replace(after, join=join)

    async def _make(self, own: Steps, padding: Steps | None) -> None:
        try:
            await self._hold(own, self._has_room)
            self._own = self._made
            self._changed.notify()
            if padding:
                await self._hold(padding, lambda: self._has_room() and self._may_pad())
        except (asyncio.CancelledError, GeneratorExit) as error:
            self._failure = error  # A user's function may have raised it.
            raise
        except BaseException as error:
            self._failure = error
        finally:
            self._changed.notify()

    async def _hold(self, steps: Steps, allowed: Callable[[], bool]) -> None:
        turn_ends = monotonic() + TURN_SECONDS
        async with aclosing(steps):
            await self._changed.until(allowed)
            async for item, after in steps:
                weight = weigh(item, depth=6, most=_WEIGHED)
                self._held.append(_Held(item, after, self._audit.take(), weight))
                del item
                self._made, self._weight = self._made + 1, self._weight + weight
                self._changed.notify()
                if monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = monotonic() + TURN_SECONDS
                await self._changed.until(allowed)

    def _has_room(self) -> bool:
        if not self._memory:
            return self._asked and not self._held
        return len(self._held) < _MOST_HELD and self._weight < self._memory

    def _may_pad(self) -> bool:
        """Padding may cost calls, so a rank runs ahead in it only once it has needed some."""
        return self._needed > self._made or bool(self._memory and self._made != self._own)

    @property
    def _can_pass(self) -> bool:
        """Whether the rank may offer nothing: it has run out, and the others may have too."""
        return self._own is not None and self._needed <= self._made

    def _is_due(self) -> bool:
        """Whether to take part in the next exchange now."""
        if self._asked:
            return self._made > self._agreed or self._can_pass or self._failure is not None
        # Waiting would add nothing to a full offer, and the steps that are left hide the round trips.
        return (
            self._made > self._agreed
            and not self._has_room()
            and self._given >= self._latest.start
            and 4 * (self._agreed - self._given) <= len(self._held)
        )

    @property
    def _latest(self) -> range:
        return self._agreements[-1].steps if self._agreements else range(0)

    async def _agree(self, pads: bool) -> BaseException | None:
        """Exchange until the end, or the failure. That is returned, as a SystemExit would stop the loop."""
        peers, agreements = self._peers, self._agreements
        while True:
            await self._changed.until(self._is_due)
            if self._failure is not None and self._made == self._agreed and not self._can_pass:
                return self._failure
            # By `_is_due`, every rank that takes part has given all steps before the latest agreement.
            while agreements and agreements[0].steps.stop + self._lag < self._latest.start:
                agreements.popleft()
            turn = peers.turn
            oldest = agreements[0].turn if agreements else min(turn, 1)
            lines, verdict = await peers.exchange(self._threads, *self._offer(), _tally, oldest)
            tally = _Tally(*verdict)
            count = min(tally.least_offered, tally.most_own)
            if tally.has_reports:  # Rank 0 compares for all, who wait to hear whether it fails.
                if not peers.rank:
                    self._audit.compare(await self._threads.run(_reports, lines, count))
                await peers.exchange(self._threads, None, None, len, oldest)
            if not (tally.most_own if pads else count):
                self.having = tally.having
                peers.finish()
                return None
            if pads:
                self._needed = max(self._needed, self._agreed + tally.most_own)
            if count:
                agreements.append(_Agreement(range(self._agreed, self._agreed + count), turn, lines))
                self._agreed, self._asked = self._agreed + count, False
            self._changed.notify()

    def _offer(self) -> tuple[str, _Vote]:
        """This rank's line and vote. Beside a slow rank it offers little, as the rest is sent again."""
        most = max(_LEAST_OFFERED, 4 * len(self._latest)) if self._agreements else _MOST_HELD
        first, rank = self._agreed - self._given, self._peers.rank
        rows = [
            [
                [(n, lane_as_json(lane)) for n, lane in (held.after.at or {}).items()],
                held.after.fillers.get(rank),
                held.reports,
            ]
            for held in islice(self._held, first, first + most)
        ]
        offered = len(rows)
        own = offered if self._own is None else min(offered, max(0, self._own - self._agreed))
        rows = rows or [[None, None, self._audit.take()]]  # Skips may follow the last step.
        return _packed(rows), _Vote(offered, own, any(reports for *_, reports in rows))


def _tally(ballots: list[Json]) -> _Tally:
    offered, own, has_reports = zip(*ballots, strict=True)
    return _Tally(min(offered), max(own), sum(map(bool, own)), any(has_reports))


def _packed(rows: Iterable[Json]) -> str:
    """Consecutive positions differ little, so they compress well."""
    text = "\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def _rows(line: str) -> list[bytes]:
    return zlib.decompress(base64.b64decode(line)).split(b"\n")


def _reports(lines: Lines, count: int) -> list[Json]:
    """Those of so many steps, or else of the end. They go step by step, as the audit forgets old items."""
    ranks = [[json.loads(row)[2] for row in _rows(line)[: max(1, count)]] for line in lines().values()]
    return [report for step in zip(*ranks, strict=True) for reports in step for report in reports]


def _join(join_lanes: JoinLanes, heard: Lines, index: int, position: EpochPosition) -> EpochPosition:
    if len(lines := heard()) != position.world_size:
        raise StateError("The other ranks' positions are no longer known. Use state_dict(local=True).")
    rows = {rank: json.loads(_rows(line)[index]) for rank, line in sorted(lines.items())}
    at = join_lanes(
        {rank: {n: lane_from_json(lane) for n, lane in lanes} for rank, (lanes, _, _) in rows.items()}
    )
    fillers = {rank: filler for rank, (_, filler, _) in rows.items() if filler}
    return replace(position, at=at, fillers=fillers, rank=None, join=None)

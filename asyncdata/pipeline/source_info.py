"""Looking at a pipeline's data before its lanes start."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

from asyncdata.errors import StateError, blame
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import SourceInfo
from asyncdata.pipeline.growth import Growth
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Lister, Operator
from asyncdata.pipeline.shared_snapshots import SharedSnapshots
from asyncdata.runtime.loop import LoopThread, Resources
from asyncdata.runtime.metrics import Meters, retrying
from asyncdata.runtime.signals import gather


class Asker:
    """A loader or data set that looks at data, which another rank of its process group may do for it.

    Attributes:
        number: How many its thread had made before. Ranks that run the same code give the same to the same
            object, and only those share what they find, as another may have looked at another time.
    """

    _made = threading.local()

    def __init__(self, group: Callable[[], Any], number: int | None = None) -> None:
        self.group, self.since = group, time.time()
        self.number: int = next(vars(self._made).setdefault("count", count())) if number is None else number
        self.offers: list[Callable[[], object]] = []
        """Each takes back something that this rank has left for the others."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Asker, (self.group, self.number)

    def withdraw(self) -> None:
        """Once all ranks have looked. It blocks."""
        while self.offers:
            self.offers.pop()()


asker: ContextVar[Asker | None] = ContextVar("asker", default=None)


class SourceInfos:
    """What the sources of one pipeline have found. Each looks once, and is not bound to a loop."""

    def __init__(self, node: Node, asker: Asker | None = None) -> None:
        self.asker = asker
        self.shared: SharedSnapshots | None = None
        """Where all who read a share of the pipeline agree on its tables' versions, if they can."""
        self.copied = False
        """Whether other process groups read the same, though the loader has not been given its own."""
        self.unnamed: list[Json] = []
        """The snapshots that an adapted state has from this process, and not from the one that saved it."""
        self._operators = node.listers()
        self._nodes = {each.operator: each for each in node.nodes() if not each.inputs}
        self._made: dict[Operator, SourceInfo] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens a manifest again, instead of carrying it."""
        made = {source: info for source, info in self._made.items() if not getattr(info, "facts", None)}
        return {**vars(self), "_made": made}

    @property
    def complete(self) -> bool:
        return all(operator in self._made for operator in self._operators)

    @property
    def whole(self) -> Mapping[Operator, SourceInfo]:
        return self._made

    async def make(self, resources: Resources, summaries: Sequence[Json] | None = None) -> None:
        """A table that keeps its versions is from then on read at the one that a state's `summaries` name."""
        await gather(self._make(*each, resources) for each in self._missing(summaries).items())

    def make_now(self, sampled: bool = False, summaries: Sequence[Json] | None = None) -> None:
        """Like `make`, and with `sampled` then `confirmed` for all of the data. It blocks."""
        if self._missing(summaries) or (sampled and self._operators):
            with closing(LoopThread()) as loop:
                loop.call(partial(self.make, loop.resources, summaries))
                if sampled:
                    loop.call(partial(self.confirmed, loop.resources))

    def make_to_adapt(self, summaries: Sequence[Json] | None) -> None:
        """For a state of a pipeline that may have had other sources, or another order of them. It blocks."""
        self.make_now(sampled=True)
        tables = {found["table"]: each for each in summaries or () if (found := snapshot_in(each))}
        now = [*map(snapshot_in, self.summaries(self._made))]
        self.unnamed = [found for found in now if found and found["table"] not in tables]
        if any(saved := [found and tables.get(found["table"]) for found in now]):
            self.make_now(sampled=True, summaries=saved)

    def share(self, summaries: Sequence[Json] | None) -> None:
        """Make a loaded state's versions those of all, since the others' states may not name any yet."""
        for place, summary in enumerate(summaries or ()):
            if self.shared and (snapshot := snapshot_in(summary)):
                self.shared.propose(place, snapshot, overrules=True)

    def _missing(self, summaries: Sequence[Json] | None) -> dict[Lister, Json]:
        """The sources that have yet to look, each with the snapshot to look at, if any."""
        saved = dict(zip(self._operators, map(snapshot_in, summaries or ()), strict=False))
        return {
            source: saved.get(source)
            for source in self._operators
            if source not in self._made
            or (saved.get(source) and snapshot_in(self._made[source].summary()) not in (None, saved[source]))
        }

    async def confirmed(
        self, resources: Resources, summaries: Sequence[Json] | None = None, meters: Meters | None = None
    ) -> Mapping[Operator, SourceInfo]:
        """Like `matching`, after a look at the data's content."""

        async def sample(operator: Lister) -> None:
            retrying.set(meters.of(self._nodes[operator]) if meters else None)
            await operator.sample(resources, self._made[operator])

        await self.make(resources, summaries)
        await gather(map(sample, dict.fromkeys(self._operators)))
        infos = self.matching(summaries)
        for operator, summary in zip(self._operators, summaries or (), strict=False):
            for info, saved in _with_summaries(infos[operator], summary):
                if info is not self._made[operator]:
                    await operator.sample(resources, info)
                    _matching(operator, info, saved)
        return infos

    def matching(self, summaries: Sequence[Json] | None) -> Mapping[Operator, SourceInfo]:
        """The data as it was when a state was saved."""
        infos: dict[Operator, Any] = dict(self._made)
        for operator, summary in zip(self._operators, summaries or (), strict=False):
            if summary is None:
                continue
            infos[operator] = _matching(operator, self._made[operator], summary)
            if saved := summary.get("earlier"):
                earlier, info = [], infos[operator]
                for until, older in reversed(saved):
                    earlier.append((tuple(until), info := _matching(operator, info, older)))
                infos[operator] = Growth(tuple(reversed(earlier)), infos[operator])
        return infos

    def summaries(self, infos: Mapping[Operator, SourceInfo]) -> list[Json]:
        return [infos[operator].summary() for operator in self._operators]

    async def _make(self, operator: Lister, snapshot: Json, resources: Resources) -> None:
        asker.set(self.asker)
        shared, run = self.shared, resources.threads.run
        place = self._operators.index(operator) if shared else 0
        try:
            snapshot = snapshot or (shared and await run(shared.get, place))
            info = await (
                operator.source_info_at(resources, snapshot) if snapshot else operator.source_info(resources)
            )
            own = shared and operator.takes_latest and not snapshot and snapshot_in(info.summary())
            if shared and own and (first := await run(shared.propose, place, own)) != own:
                info = await operator.source_info_at(resources, first)
            self._made[operator] = info
        except Exception as error:
            blame(error, repr(operator))
            raise


def snapshot_in(summary: Json) -> Json:
    """The layout of a listing's summary, if it names a "table" and a "version" of it."""
    layout = summary and summary.get("layout")
    return layout if isinstance(layout, dict) and isinstance(layout.get("table"), str) else None


def _with_summaries(info: Any, summary: Json) -> list[tuple[Any, Json]]:
    if not isinstance(info, Growth):
        return [(info, summary)]
    earlier = zip(info.earlier, summary["earlier"], strict=True)
    return [(info.latest, summary), *((older, saved) for (_, older), (_, saved) in earlier)]


def _matching(operator: Operator, info: SourceInfo, summary: Json) -> SourceInfo:
    try:
        return info.matching(summary)
    except StateError as error:
        raise StateError(f"The state does not fit {operator!r}: {error}") from None

"""Looking at a pipeline's data before its lanes start."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial

from asyncdata.errors import StateError, blame, warn
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import SourceInfo
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Lister, Operator
from asyncdata.runtime.loop import LoopThread, Resources
from asyncdata.runtime.signals import stop


class SourceInfos:
    """What the sources of one pipeline have found. Each looks once, and is not bound to a loop."""

    def __init__(self, node: Node) -> None:
        self._operators = node.listers()
        self._made: dict[Operator, SourceInfo] = {}

    @property
    def complete(self) -> bool:
        return all(operator in self._made for operator in self._operators)

    @property
    def whole(self) -> Mapping[Operator, SourceInfo]:
        return self._made

    async def make(self, resources: Resources) -> None:
        missing = dict.fromkeys(operator for operator in self._operators if operator not in self._made)
        tasks = [asyncio.create_task(self._make(operator, resources)) for operator in missing]
        try:
            await asyncio.gather(*tasks)
        finally:
            await stop(tasks)

    def make_now(self) -> None:
        """Like `make`, blocking, on a loop of its own."""
        if not self.complete:
            with closing(LoopThread()) as loop:
                loop.call(partial(self.make, loop.resources))

    def matching(self, summaries: Sequence[Json] | None) -> Mapping[Operator, SourceInfo]:
        """The data as it was when a state was saved."""
        infos = dict(self._made)
        for operator, summary in zip(self._operators, summaries or (), strict=False):
            if summary is None:
                continue
            try:
                infos[operator] = self._made[operator].matching(summary)
            except StateError as error:
                raise StateError(f"The state does not fit {operator!r}: {error}") from None
            if infos[operator] is not self._made[operator]:
                warn(
                    f"{operator!r} has files that are newer than the state. "
                    "They are left out until the data ends, which for an endless stream is never."
                )
        return infos

    def summaries(self, infos: Mapping[Operator, SourceInfo]) -> list[Json]:
        return [infos[operator].summary() for operator in self._operators]

    async def _make(self, operator: Lister, resources: Resources) -> None:
        try:
            self._made[operator] = await operator.source_info(resources)
        except Exception as error:
            blame(error, repr(operator))
            raise

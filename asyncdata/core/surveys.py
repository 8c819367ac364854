"""Looking at a pipeline's data before its lanes start."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial

from asyncdata.core.chunk import Json
from asyncdata.core.context import Survey
from asyncdata.core.errors import StateError
from asyncdata.core.host import Host
from asyncdata.core.node import Node
from asyncdata.core.operator import Operator
from asyncdata.core.resources import Resources
from asyncdata.core.waiting import stop
from asyncdata.core.wording import blame, warn


class Surveys:
    """The surveys of one pipeline. Each is made once, and is not bound to a loop."""

    def __init__(self, node: Node) -> None:
        self._operators = [operator for operator in node.operators() if operator.listed]
        self._made: dict[Operator, Survey] = {}

    @property
    def complete(self) -> bool:
        return all(operator in self._made for operator in self._operators)

    @property
    def whole(self) -> Mapping[Operator, Survey]:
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
            with closing(Host()) as host:
                host.call(partial(self.make, host.resources))

    def matching(self, summaries: Sequence[Json] | None) -> Mapping[Operator, Survey]:
        """The data as it was when a state was saved."""
        surveys = dict(self._made)
        for operator, summary in zip(self._operators, summaries or (), strict=False):
            if summary is None:
                continue
            try:
                surveys[operator] = self._made[operator].matching(summary)
            except StateError as error:
                raise StateError(f"The state does not fit {operator!r}: {error}") from None
            if surveys[operator] is not self._made[operator]:
                warn(
                    f"{operator!r} has files that are newer than the state. "
                    "They are left out until the data ends, which for an endless stream is never."
                )
        return surveys

    def summaries(self, surveys: Mapping[Operator, Survey]) -> list[Json]:
        return [surveys[operator].summary() for operator in self._operators]

    async def _make(self, operator: Operator, resources: Resources) -> None:
        try:
            self._made[operator] = await operator.survey(resources)
        except Exception as error:
            blame(error, repr(operator))
            raise

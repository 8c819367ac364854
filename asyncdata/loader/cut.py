"""A pipeline under `global_batch`, cut into its order, the work on each sample, and that on each batch."""

from dataclasses import dataclass, replace
from functools import cached_property

from asyncdata.errors import StateError
from asyncdata.loader.counted import is_counted
from asyncdata.loader.work import InputCount, is_work
from asyncdata.pipeline.chunks import Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import Batcher
from asyncdata.pipeline.skip import skips


@dataclass(frozen=True)
class Cut:
    """Each list of stages begins with the last one."""

    root: Node
    repeated: bool
    """The root is the loader's own `repeat`, for `steps_per_epoch`, and only the order repeats."""

    @cached_property
    def _parts(self) -> tuple[list[Node], Node | None, list[Node], Node]:
        last, node = _work_from(self.root.inputs[0] if self.repeated else self.root)
        if not isinstance(node.operator, Batcher):
            return [], None, last, node
        return last, node, *_work_from(node.inputs[0])

    @property
    def on_batches(self) -> list[Node]:
        return self._parts[0]

    @property
    def batch(self) -> Node | None:
        return self._parts[1]

    @property
    def on_samples(self) -> list[Node]:
        return self._parts[2]

    @cached_property
    def order(self) -> Node:
        return Node(self.root.operator, (self._parts[3],)) if self.repeated else self._parts[3]

    @cached_property
    def counted(self) -> bool:
        return is_counted(self.order)

    @property
    def batcher(self) -> Batcher:
        stage = self.batch and self.batch.operator
        return stage if isinstance(stage, Batcher) else Batcher(1)

    @property
    def work(self) -> list[Node]:
        """Every stage whose skips leave gaps."""
        return list(self.root.nodes()) if self.counted else [*self.on_batches, *self.on_samples]

    @property
    def skips(self) -> bool:
        return any(skips(node.operator) for node in self.work)

    def contexts(self, ctx: RunContext) -> dict[Node, RunContext]:
        found = {}
        for node in self._stages:
            found[node] = node.context(ctx)
            ctx = replace(ctx, demand=node.operator.demand(ctx))
        return found

    def split(self, given: int, position: Position) -> tuple[list[InputCount], Position]:
        """The counts of the stages on samples, and the position of the order."""
        round, position = self.root.parts(position) if self.repeated else (None, position)
        counts = []
        for node in self._stages:
            state, position = node.parts(position)
            if node in self.on_samples:
                counts.append(InputCount(given) if node.transparent else InputCount.of(state))
            elif InputCount.of(state).gaps:
                raise StateError(
                    f"The state was saved while batches overtook each other in {node.operator!r}. Finish "
                    "that epoch without global_batch."
                )
        return counts, [round, position] if self.repeated and (round or position) else position

    def join(self, counts: list[InputCount], samples: int, batches: int, position: Position) -> Position:
        """The opposite of `split`, after so many more samples, and so many batches in all."""
        round, position = self.order.parts(position) if self.repeated else (None, position)
        states = dict(zip(self.on_samples, counts, strict=True))
        for node in reversed(self._stages):
            state = states[node].state(samples) if node in states else None if node is self.batch else batches
            position = position if node.transparent else [state, position]
        return [round, position] if self.repeated else position

    @cached_property
    def _stages(self) -> list[Node]:
        return [*self.on_batches, *filter(None, [self.batch]), *self.on_samples]


def _work_from(node: Node) -> tuple[list[Node], Node]:
    work = []
    while is_work(node.operator):
        work.append(node)
        [node] = node.inputs
    return work, node

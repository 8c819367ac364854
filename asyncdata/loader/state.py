"""What a saved state says, and how the pipelines of two states differ."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from asyncdata.errors import StateError, brief
from asyncdata.loader.distributed.ranks import Ranks
from asyncdata.order.dealer import Dealer, LaneState
from asyncdata.order.steps import StepPlan
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import Batcher

LaneStates: TypeAlias = Mapping[int, LaneState]
Totals: TypeAlias = Mapping[str, list[float]]
"""`[items, tokens, passes]` by the name of a mixture's source."""


@dataclass(frozen=True)
class EpochPosition:
    """How far an epoch has come."""

    lanes: int | None = None
    """None leaves it to the loader."""
    data: Json = None
    """The summary of each listing, once there has been one."""
    at: LaneStates | None = None
    """None at the start of the epoch."""
    fillers: Mapping[int, Json] = field(default_factory=dict)
    """By rank: the position in the batches that it repeats after running out."""
    world_size: int | None = None
    """Of the job that came this far."""
    rank: int | None = None
    """Set if this knows of one rank among several only."""
    pooled: bool = False
    """See `Dealer`. It holds for as long as the lanes and the world size do."""
    contents: list[str | None] | None = None
    """By source, as `Operator.content` gives it."""
    all_tokens: bool = False
    """See `RunContext`. It holds until the data ends."""
    global_batch: int | None = None
    """Set if the lanes fill global batches. They then count samples, and stand at the start of a step."""
    turn: int = 0
    """The steps since the data's start, under `global_batch`."""
    within: int = 0
    """The batches of the next step that have been delivered."""
    join: Callable[["EpochPosition"], "EpochPosition"] | None = field(default=None, compare=False)
    """Adds the other ranks' parts."""

    def whole(self) -> "EpochPosition":
        return self.join(self) if self.join else self

    def dealt_by(self, dealer: Dealer) -> "EpochPosition":
        """The same position, in a job that may have another size."""
        if (self.lanes, self.world_size) == (dealer.lanes, dealer.world_size):
            return self
        at = self.at and {lane: dealer.restart(state) for lane, state in self.at.items()}
        return replace(self, lanes=dealer.lanes, world_size=dealer.world_size, at=at, pooled=False)

    def planned_by(self, plan: StepPlan) -> "EpochPosition":
        return replace(self, lanes=plan.lanes, world_size=plan.world_size, global_batch=plan.size)

    @property
    def counts_batches(self) -> bool:
        """Whether it names batches beyond a lane's position, which another batch size would not give."""
        if self.global_batch:
            return False
        if (
            self.rank is not None
            and self.at
            and not self.pooled
            and (self.lanes or 0) % (self.world_size or 1)
        ):
            return True  # The other ranks stand elsewhere in the same lanes.
        return any(state and state[2:] and state[3] for state in (self.at or {}).values())


@dataclass(frozen=True)
class State:
    pipeline: Json
    """The fingerprint."""
    seed: int
    epoch: int = 0
    step: int = 0
    taken: int | None = None
    """The steps of this pass, if `steps_per_epoch` counts them."""
    position: EpochPosition = field(default_factory=EpochPosition)
    batch_sizes: list[int] | None = None
    """Of each `batch`, including those that the fingerprint leaves free."""
    skip: int = 0
    """The steps between the position and this pass, after `seek`, or `set_epoch` under `steps_per_epoch`."""
    global_step: int | None = None
    """The whole steps delivered, under `global_batch`."""
    strayed: bool = False
    """An unbroken run from epoch 0 would be elsewhere at this step."""
    given: Totals = field(default_factory=dict)
    """Of the job's earlier epochs."""
    own: Totals = field(default_factory=dict)
    """Of this rank's lanes in the earlier epochs at whose end it knew of no others."""

    @property
    def steps(self) -> int:
        return self.step if self.global_step is None else self.global_step

    def with_position(self, **changes: Any) -> "State":
        return replace(self, position=replace(self.position, **changes))


def added_up(parts: Iterable[Totals]) -> Totals:
    totals: dict[str, list[float]] = {}
    for name, counts in (entry for part in parts for entry in part.items()):
        totals[name] = [sum(pair) for pair in zip(totals.get(name, [0] * 3), counts, strict=True)]
    return totals


def check_rank(position: EpochPosition, ranks: Ranks) -> None:
    fits = position.at is None or position.world_size == ranks.world_size
    if position.rank is None or (position.rank == ranks.rank and fits):
        return
    raise StateError(
        f"This is the local state of rank {position.rank} of {position.world_size}, and does not say how "
        f"far rank {ranks.rank} of {ranks.world_size} has come. Load each rank's own state, or join them "
        "all with asyncdata.merge_states."
    )


def fingerprint_of(node: Node) -> Json:
    """`[name, arguments, *inputs]`, as it comes back from JSON."""
    return json.loads(json.dumps(node.describe()))


def restated(state: State, node: Node) -> State:
    """The state, with the arguments that `node` has added at an error's request. See `Operator.restate`."""

    def walk(saved: Json, node: Node, may_renumber: bool) -> Json:
        while node.transparent:
            [node] = node.inputs
        name, arguments, *inputs = saved
        if name != node.operator.name or len(inputs) != len(node.inputs):
            return saved
        onward = may_renumber and (state.position.at is None or not node.operator.kind.replays)
        inputs = [walk(*pair, onward) for pair in zip(inputs, node.inputs, strict=True)]
        return [name, node.operator.restate(arguments, may_renumber), *inputs]

    alone = state.position.at is None or state.position.lanes == 1
    return replace(state, pipeline=walk(state.pipeline, node, alone))


@contextmanager
def reopened(state: State, node: Node) -> Iterator[None]:
    """With the sources at the state's versions of their tables. See `Operator.reopened`."""

    def sources(saved: Json) -> list[Json]:
        return [source for each in saved[2:] for source in sources(each)] or [saved[1]]

    saved = sources(state.pipeline)
    with ExitStack() as stack:
        for place, source in enumerate(node.sources()):
            stack.enter_context(source.reopened([*saved[place : place + 1], *saved]))
        yield


def batch_sizes(node: Node) -> list[int]:
    return [stage.size for stage in node.operators() if isinstance(stage, Batcher)]


def difference(there: Json, here: Json, where: str, this: str = "here") -> str | None:
    """The first difference between two pipelines, if any. `where` and `this` say where each is."""
    if there == here:
        return None
    if _outline(there) != _outline(here):
        return f"it is {_outline(there)} {where}, and {_outline(here)} {this}"
    name, theirs, *their_inputs = there
    _, ours, *our_inputs = here
    for their_input, our_input in zip(their_inputs, our_inputs, strict=True):
        if found := difference(their_input, our_input, where, this):
            return found
    key = next(key for key in {**theirs, **ours} if theirs.get(key, ...) != ours.get(key, ...))
    found = f"{name}'s {key} is {brief(theirs.get(key))} {where}, and {brief(ours.get(key))} {this}"
    if (name, key, theirs.get(key)) == ("pack", "eos", None):
        found += ". The default is the tokenizer's own, so write pack(eos=None) to go on without one"
    return found


def _outline(fingerprint: Json) -> str:
    name, _, *inputs = fingerprint
    if len(inputs) == 1:
        return f"{_outline(inputs[0])} | {name}"
    return f"{name}({', '.join(map(_outline, inputs))})" if inputs else str(name)


def digests(position: EpochPosition) -> list[str | None]:
    """All that a position knows of what its data holds, to be compared with `differ`."""
    files = [digest for data in position.data or () for digest in data.get("content") or [None] * 3]
    return [*files, *(position.contents or ())]

"""The stage contract: what every source and stage implements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, dataclass_transform

from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunks, Json
from asyncdata.pipeline.context import Demand, RunContext, SourceInfo
from asyncdata.pipeline.supply import FromInputs, Supply
from asyncdata.runtime.loop import Resources

if TYPE_CHECKING:
    from asyncdata.pipeline.node import Node

_Class = TypeVar("_Class", bound=type)

Summaries: TypeAlias = Callable[["Operator"], Json]
"""Gives the summary of a source's listing, or None."""


class Kind(Enum):
    """What an operator does to its input. Lengths, segments, dealing and replay follow from it."""

    SOURCE = auto()
    """It has no input."""
    TRANSPARENT = auto()
    """One-to-one, and has no part in positions or the fingerprint, as `prefetch`."""
    ONE_TO_ONE = auto()
    """One output for each input, in order."""
    UNORDERED = auto()
    """One output for each input, in any order."""
    SELECTING = auto()
    """Keeps some of its inputs, in order."""
    REGROUPING = auto()
    """Each output is made of whole, consecutive inputs, as in `batch`."""
    BUFFERING = auto()
    """A resume reads some of its input again, and needs the same items, as in `shuffle` and `pack`."""
    COMBINING = auto()
    """Reads each of its inputs once."""
    REPEATING = auto()
    """May read an input again and again."""

    @property
    def one_to_one(self) -> bool:
        return self in (Kind.TRANSPARENT, Kind.ONE_TO_ONE, Kind.UNORDERED)

    @property
    def replays(self) -> bool:
        return self in (Kind.UNORDERED, Kind.BUFFERING)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def operator(cls: _Class) -> _Class:
    """Make an `Operator` class immutable, with its arguments as fields. Instances compare by identity."""
    dataclass(frozen=True, eq=False, repr=False)(cls)
    return cls


@operator
class Operator:
    """One step of a pipeline. `name`, `kind` and `run` are required."""

    name: ClassVar[str]
    keeps_input: ClassVar[bool] = False
    """Whether later epochs do without its input."""

    @property
    def kind(self) -> Kind:
        raise NotImplementedError(f"{type(self).__name__} must declare its kind.")

    @property
    def reads_for_samples(self) -> bool:
        """Whether it may read from a store on the side, so that a plain `Skip` is not meant for that."""
        return False

    def run(self, ctx: RunContext, state: Json, *inputs: Any, **never: Any) -> Chunks:
        """The output of one lane, from the stage's `state` in a position (None at the start).

        Each input is an `Upstream`, open at its part of that position and closed afterwards. The loose
        signature lets a subclass name as many as it has.
        """
        raise NotImplementedError

    def describe(self, replayed: bool) -> dict[str, Json]:
        """The arguments that positions depend on. `replayed` says that a later stage counts the output."""
        return {}

    def content(self) -> str | None:
        """For a source in memory: a digest of a few of its items, by which a state knows the same data."""
        return None

    def check_unconfirmed(self) -> None:
        """Raise if a source cannot go on from the middle of an epoch whose state has no `content`."""

    def witness(self, state: Json) -> Json:
        """What of its state tells which items it has passed on, and nothing that depends on timing.

        A later stage keeps a digest of that, and so notices a replay that comes out differently.
        """
        return None

    def round_of(self, state: Json, number: int) -> int | None:
        """For a stage that repeats an input: the last round of it that the state says anything about."""
        return None

    def has_passed(self, state: Json, number: int) -> bool:
        """Whether it has read an input to its end, and will not open it again."""
        return False

    def rounds_ahead(self, state: Json, recorded: Json) -> Json:
        """How far a state relies on its input beyond where that reopens, as `Node.rounds` gives it.

        An empty list if it does not, and None if that is unknown. `recorded` is from the position.
        """
        return recorded if self.rereads and (recorded or state is not None) else []

    def counts(self, state: Json, inputs: Sequence[Node], positions: Sequence[Json]) -> Json:
        """For a mixture: what it has given up to a position, as `pipeline.counts` describes."""
        raise NotImplementedError

    def counting_on(self, state: Json, counts: Json) -> Json:
        """For a mixture: its state at the start of a round, with the counts of the rounds before."""
        raise NotImplementedError

    @property
    def takes_latest(self) -> bool:
        """For a source: whether it would take the latest version of a table, as none has been named."""
        return False

    def reopened(self, saved: Sequence[Json]) -> AbstractContextManager[None]:
        """For a source that is no `Lister`: go to the version of its table that a state names.

        `saved` are the arguments of the state's sources, the likeliest first. An error inside undoes it.
        """
        return nullcontext()

    def restate(self, saved: dict[str, Json], may_renumber: bool) -> dict[str, Json]:
        """A state's arguments, with those added that only settle a doubt and leave positions valid.

        `may_renumber` says that no other lane and no replay counts this stage's items.
        """
        return saved

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        """What is left of its state under `strict=False`. `before` is what `describe` said then.

        `changed` says that this stage or an earlier one has changed since. Among the `branches` of
        `before`, None stands for one that is gone or begins again.
        """
        return None if changed else state

    def check(self, source: Node) -> None:
        """Raise if it cannot follow `source`."""

    def following(self, source: Node) -> Operator:
        """What runs after `source`: itself, or a copy that knows something of the earlier stages."""
        return self

    def journal_names(self, node: Node, branch: tuple[str, ...], summaries: Summaries) -> tuple[str, ...]:
        """What its journal knows it by, if it has one. Any one of them is enough, and the surest is first."""
        return ()

    def length(self, ctx: RunContext, *inputs: Any, **never: Any) -> int | None:
        """The exact number of items in a lane, where its input `Node`s tell it without reading."""
        return inputs[0].length(ctx) if self.kind.one_to_one else None

    async def supply(self, ctx: RunContext, *inputs: Any, **never: Any) -> Supply | None:
        """Get ready to run for many rounds, of which `ctx` is one, and tell which are empty if that is known.

        The default is for a stage that opens its input `Node`s as it is opened, and makes nothing of nothing.
        """
        supplies = [found for node in inputs if (found := await node.operator.supply(ctx, *node.inputs))]
        known = inputs and len(supplies) == len(inputs) and self.kind is not Kind.REPEATING
        return FromInputs(supplies) if known else None

    def endless(self, inputs: Sequence[bool]) -> bool:
        return any(inputs)

    def dealt(self, inputs: Sequence[bool]) -> bool:
        """Whether lane l of L gives exactly every L-th item of the unsplit stream, from item l."""
        return self.kind.one_to_one and inputs[0]

    def demand(self, ctx: RunContext) -> Demand:
        """What becomes of its inputs, given `ctx.demand` for its outputs.

        Inputs that only other ranks want arrive as None. So only a stage whose output depends on no other
        input may pass a demand on.
        """
        return ctx.demand if self.kind is Kind.TRANSPARENT else Demand()

    @property
    def random(self) -> bool:
        """Whether the output differs between epochs."""
        return False

    @property
    def chooses(self) -> bool:
        """Whether its inputs' values, or a function's results, may decide which items it gives."""
        return self.kind in (Kind.SELECTING, Kind.BUFFERING)

    @property
    def is_live(self) -> bool:
        """Whether it is a source whose items come only once."""
        return False

    @property
    def rereads(self) -> bool:
        """Whether a resume may reopen its input before items that it has delivered."""
        return self.kind.replays

    @property
    def branches(self) -> tuple[str, ...]:
        """The names of its inputs, if it combines pipelines."""
        return ()

    def __repr__(self) -> str:
        return display.code(self, ())


@operator
class Lister(Operator):
    """A source whose positions depend on what it finds, such as a listing of files."""

    kind = Kind.SOURCE

    async def source_info(self, resources: Resources) -> SourceInfo:
        """Look at the data, once for all lanes and epochs. `run` finds it as `ctx.infos[self]`."""
        raise NotImplementedError

    async def source_info_at(self, resources: Resources, snapshot: Json) -> SourceInfo:
        """The same for the version of a table that a state names. See `snapshot_in`."""
        return await self.source_info(resources)

    async def sample(self, resources: Resources, info: Any) -> None:
        """Read a little of the data, so that `info`'s summary knows it by its content."""


@operator
class Downloader(Operator):
    """It reads ahead, and so takes a part of the loader's `memory`."""


@operator
class Part(Operator):
    """Does some of the work of the `whole` beside it. Users see only that one."""

    whole: Operator = field(kw_only=True)

    @property
    def chooses(self) -> bool:
        return self.kind is not Kind.TRANSPARENT


@display.code.register
def _code_of_part(part: Part, inputs: Sequence[str]) -> str:
    return inputs[0] if inputs else repr(part.whole)

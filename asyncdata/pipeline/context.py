"""What a stage knows of the run that it is part of."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, Protocol, Self

from asyncdata.order.randomness import derive
from asyncdata.pipeline.chunks import Json
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import Meter, Meters
from asyncdata.runtime.quota import Quota

DEFAULT_MEMORY = 1 << 30


class SourceInfo(Protocol):
    """Facts about the data that positions depend on, such as a listing. It can be pickled."""

    def summary(self) -> Json: ...

    def matching(self, summary: Json) -> Self:
        """The part of the data that `summary` was made from, or a `StateError`."""


def differ(ours: Iterable[str | None], theirs: Iterable[str | None]) -> bool:
    """Whether two lists of digests show different data. None stands for one that is unknown."""
    return any(one and other and one != other for one, other in zip(ours, theirs, strict=False))


@dataclass(frozen=True, slots=True)
class Context:
    """Where in the job a stage runs.

    Attributes:
        seed: The loader's seed.
        epoch: The epoch of this pass.
        lane: The share of the sources that this run of the stage reads, from 0.
        lanes: The number of shares.
        rounds: The round of each `repeat` that follows the stage, outermost first.
    """

    seed: int = 0
    epoch: int = 0
    lane: int = 0
    lanes: int = 1
    rounds: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Demand:
    """What becomes of a stage's outputs, counted from its opening, if later stages only map and batch them.

    The stages that have one are the *work*, and those before them the *order*. It never changes a result.
    """

    kept: Container[int] | None = None
    """Those of the lane's final outputs that this rank delivers, unless that is all of them."""
    span: int = 1
    """How many of this stage's outputs make one of those."""
    stacked: bool = False
    """Each output is a list whose arrays `collate` stacks."""
    rows: int = 0
    """So many outputs at a time make such a list."""
    limit: int | None = None
    """No output after so many is read, so the stage ends there."""

    def wants(self, index: int) -> bool:
        return self.kept is None or index // self.span in self.kept


class Pace(Enum):
    """How far ahead of its reader a lane works."""

    FREE = auto()
    """As far as is fastest."""
    BOUNDED = auto()
    """For the output that is asked for, and as far as `prefetch` stages and concurrency say."""
    ON_DEMAND = auto()
    """The same, without the concurrency."""


@dataclass(frozen=True, slots=True)
class RunContext(Context):
    """The context with the parts that only the library's own stages see. It travels upstream."""

    branch: tuple[str, ...] = ()
    """Which input was taken at each stage with several."""
    replayed: bool = False
    """A later stage reads these items again on a resume, and needs the same ones."""
    shared: bool = False
    """Another lane or rank computes these items too, and needs the same ones."""
    replica: int = 0
    """Where several lanes or ranks compute these items, it is 0 in the one that reports their skips."""
    audit: int | None = 0
    """Tags the skips of shared items for a loader's `Audit`. None if that cannot hear of them all."""
    journaled: bool = False
    """A later stage finds its answers by the places of these items, so none may overtake."""
    journal_names: tuple[str, ...] = ()
    """The running stage's, as `Operator.journal_names` gives them."""
    aligned: bool = False
    """A later `zip` pairs these items with others by their places, so none may be left out."""
    all_tokens: bool = False
    """A later stage has a position that counts padding and doubled special tokens, so they must stay."""
    origins: bool = False
    """Chunks must say which records went into each item."""
    dry: bool = False
    """Only the positions of the lane's outputs are wanted."""
    recurs: bool = False
    """The stage may run again in the next epoch, and may fetch bytes for that."""
    memory: int = DEFAULT_MEMORY
    """The bytes that one stage may read ahead in this lane."""
    processes: int = 1
    """How many processes divide this rank's cores."""
    demand: Demand = field(default_factory=Demand)
    pace: Pace = Pace.FREE
    quota: Quota | None = None
    """The running stage's, unless the pace is free."""
    resources: Resources = field(default_factory=Resources)
    meters: Meters = field(default_factory=Meters)
    meter: Meter = field(default_factory=Meter)
    """The running stage's."""
    infos: Mapping[Any, Any] = field(default_factory=dict)

    @property
    def public(self) -> Context:
        return Context(self.seed, self.epoch, self.lane, self.lanes, self.rounds)

    @property
    def needs_order(self) -> bool:
        return self.replayed or self.shared or self.journaled

    @property
    def ahead(self) -> int:
        """How many of a lane's outputs a queue on their way to the loader may ask for by itself."""
        return int(self.pace is Pace.FREE)

    def summary_of(self, source: object) -> Json:
        return self.infos[source].summary() if source in self.infos else None

    def without_demand(self) -> Self:
        return replace(self, demand=Demand())

    def portable(self) -> dict[str, Any]:
        """The fields that are not bound to this process."""
        names = {each.name for each in fields(self)} - {"quota", "resources", "meters", "meter", "infos"}
        return {name: getattr(self, name) for name in names}

    def key(self, *labels: Json) -> int:
        """A random key that is new in each epoch and round, and the same in all lanes."""
        return derive(self.seed, self.epoch, self.rounds, *labels)

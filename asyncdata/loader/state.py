"""What a saved state says, and its text."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from asyncdata.errors import StateError, brief
from asyncdata.loader.migration import VERSION, migrate
from asyncdata.loader.state_shape import check_shape
from asyncdata.order.dealer import Dealer, LaneState
from asyncdata.pipeline.chunks import Json

KEY = "asyncdata"
MOST_TEXT = 256 << 20

LaneStates: TypeAlias = Mapping[int, LaneState]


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

    @property
    def counts_batches(self) -> bool:
        """Whether it names batches beyond a lane's position, which another batch size would not give."""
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
    place: EpochPosition = field(default_factory=EpochPosition)
    batch_sizes: list[int] | None = None
    """Of each `batch`, including those that the fingerprint leaves free."""

    def placed(self, **changes: Any) -> "State":
        return replace(self, place=replace(self.place, **changes))


def encode(state: State) -> dict[str, str]:
    place = state.place
    fields = {
        "version": VERSION,
        "seed": state.seed,
        "epoch": state.epoch,
        "step": state.step,
        "taken": state.taken,
        "pipeline": state.pipeline,
        "data": place.data,
        "lanes": place.lanes,
        "world_size": place.world_size,
        "rank": place.rank,
        "at": None if place.at is None else _by_text(place.at),
        "fillers": _by_text(place.fillers),
        "pooled": place.pooled,
        "batch_sizes": state.batch_sizes,
    }
    return {KEY: _text({**fields, "checksum": _checksum(fields)})}


def decode(saved: Any) -> State:
    text = _text_of(saved)
    try:
        fields = json.loads(text)
        _check_version(fields["version"])  # First, as a later version may have other fields.
        if fields.pop("checksum") != _checksum(fields):
            raise StateError("The state is damaged or was edited: its checksum does not match.")
        check_shape(fields := migrate(fields))
    except KeyError as error:
        raise StateError(f"The state is damaged: it has no field {error}.") from None
    except (ValueError, RecursionError, TypeError) as error:
        raise StateError(f"The state is damaged or cut short: {type(error).__name__}: {error}.") from None
    place = EpochPosition(
        fields["lanes"],
        fields["data"],
        None if fields["at"] is None else _by_number(fields["at"]),
        _by_number(fields["fillers"]),
        fields["world_size"],
        fields["rank"],
        fields["pooled"],
    )
    return State(
        fields["pipeline"],
        fields["seed"],
        fields["epoch"],
        fields["step"],
        fields["taken"],
        place,
        fields["batch_sizes"],
    )


def _text_of(saved: Any) -> str:
    if not (isinstance(saved, Mapping) and isinstance(text := saved.get(KEY), str)):
        found = f"one with the keys {brief(list(saved))}" if isinstance(saved, Mapping) else brief(saved)
        raise StateError(f"Expected a dict from Loader.state_dict(), with text under {KEY!r}, not {found}.")
    if len(text) > MOST_TEXT:
        raise StateError(f"The state has {len(text):,} characters, and the limit is {MOST_TEXT:,}.")
    return text


def _check_version(version: Json) -> None:
    if type(version) is not int or version < 1:
        raise StateError(f"The state is damaged: {brief(version)} is not a format version.")
    if version > VERSION:
        raise StateError(
            f"The state has format version {version}, and this release reads up to version {VERSION}. "
            "Upgrade asyncdata."
        )


def _text(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(fields: Json) -> str:
    return hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=6).hexdigest()


def _by_text(values: Mapping[int, Json]) -> dict[str, Json]:
    return {str(number): values[number] for number in sorted(values)}


def _by_number(values: Mapping[str, Json]) -> dict[int, Json]:
    return {int(text): value for text, value in values.items()}

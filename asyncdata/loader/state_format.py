"""A state as text, and the checks that text is such as a loader saves."""

import hashlib
import json
import sys
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import msgspec

from asyncdata.errors import StateError, brief
from asyncdata.loader.migration import VERSION, migrate
from asyncdata.loader.state import EpochPosition, State
from asyncdata.order.dealer import Dealer, lane_as_json, lane_from_json
from asyncdata.order.steps import StepPlan
from asyncdata.pipeline.chunks import Json, Position

KEY = "asyncdata"
MOST_TEXT = 256 << 20

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
_Size: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=sys.maxsize)]
_Batch: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
_Range: TypeAlias = tuple[_Batch, _Batch | None, _Size]


class _Summary(msgspec.Struct):
    """What a state keeps of a listing, in about 180 bytes."""

    hash: str
    """Of the files' sizes and their names within their common folder, in order."""
    count: _Count
    bytes: _Count
    newest: int
    """The latest modification time, in seconds."""
    place: str
    """A hash of the common folder."""
    versions: str
    """A hash of their ETags or generations, which is compared only while `place` is the same."""
    content: tuple[str | None, str | None, str | None] | None = None
    """Hashes of some of their bytes, as `Listing.samples` chooses them."""
    earlier: "list[tuple[list[_Count], _Summary]]" = []
    """The listings without files that were added, each with the round from which it no longer holds."""
    raw: bool | None = False
    """Whether token files' headers were taken for tokens. None if so, but no position counts them."""


class _Reliance(msgspec.Struct, forbid_unknown_fields=True):
    """What a stage that replays adds to its position after files that are repeated, or a mixture."""

    rounds: list[list[_Count]] | None = None
    counts: list[tuple[_Count, _Size | None, list[tuple[_Count, _Count, _Count, _Count]]]] | None = None
    edits: list[_Count | None] | None = None


class _EndedLane(msgspec.Struct):
    given: _Count
    position: Position


class _Fields(msgspec.Struct):
    """Format version 2, besides `version` and `checksum`. `State` and `EpochPosition` explain the rest.

    A position is null at the start, and otherwise `[state, *positions of the inputs]`. A stage's own state
    is not looked into, as only that stage knows it.
    """

    seed: int
    epoch: _Count
    """The one under way, or next to begin."""
    step: _Count
    """The batches that a rank has delivered, across epochs and resumes."""
    taken: _Count | None
    pipeline: Json
    """`[name, arguments, *inputs]` for the last stage, with each input in the same form."""
    data: list[_Summary] | None
    """For each `read` and `files`, in the pipeline's order."""
    lanes: _Size
    world_size: _Size
    rank: _Count | None
    at: dict[_Count, list[Json] | _EndedLane | None] | None
    """By lane, as `order.dealer` describes. A local state needs only its rank's lanes."""
    fillers: dict[_Count, tuple[_Count, Position]]
    """By rank, `[lane, position]`."""
    pooled: bool
    batch_sizes: list[Annotated[int, msgspec.Meta(ge=1)]] | None
    contents: list[str | None] | None = None
    skip: _Count = 0
    all_tokens: bool = False
    strayed: bool = False
    steps: tuple[_Size, _Count, _Batch, _Count] | None = None
    """`[global_batch, global_step, turn, within]`. A lane's state is then `[samples, position]`."""
    given: dict[str, tuple[float, float, float]] = {}
    own: dict[str, tuple[float, float, float]] = {}


def encode(state: State) -> dict[str, str]:
    position = state.position
    fields = {
        "version": VERSION,
        "seed": state.seed,
        "epoch": state.epoch,
        "step": state.step,
        "taken": state.taken,
        "pipeline": state.pipeline,
        "data": position.data,
        "lanes": position.lanes,
        "world_size": position.world_size,
        "rank": position.rank,
        "at": None if position.at is None else _by_text({n: lane_as_json(x) for n, x in position.at.items()}),
        "fillers": _by_text(position.fillers),
        "pooled": position.pooled,
        "batch_sizes": state.batch_sizes,
        **({"contents": position.contents} if any(position.contents or ()) else {}),
        **({"skip": state.skip} if state.skip else {}),
        **({"all_tokens": True} if position.all_tokens else {}),
        **({"strayed": True} if state.strayed else {}),
        **({"given": state.given} if state.given else {}),
        **({"own": state.own} if state.own else {}),
    }
    if position.global_batch:
        fields["steps"] = [position.global_batch, state.global_step, position.turn, position.within]
    return {KEY: json.dumps({**fields, "checksum": _checksum(fields)}, separators=(",", ":"))}


def decode(saved: Any) -> State:
    text = _text_of(saved)
    try:
        given = json.loads(text)
        _check_version(given["version"])  # First, as a later version may have other fields.
        if given.pop("checksum") != _checksum(given):
            raise StateError("The state is damaged or was edited: its checksum does not match.")
        fields = msgspec.convert(given := migrate(given), _Fields, str_keys=True)
        _check_consistent(fields)
    except KeyError as error:
        raise StateError(f"The state is damaged: it has no field {error}.") from None
    except msgspec.ValidationError as error:
        raise StateError(f"The state is damaged: {error}.") from None
    except (ValueError, RecursionError, TypeError) as error:
        raise StateError(f"The state is damaged or cut short: {type(error).__name__}: {error}.") from None
    fillers = {rank: list(filler) for rank, filler in fields.fillers.items()}
    global_batch, global_step, turn, within = fields.steps or (None, None, 0, 0)
    position = EpochPosition(
        fields.lanes,
        given["data"],
        None
        if fields.at is None
        else {int(lane): lane_from_json(each) for lane, each in given["at"].items()},
        fillers,
        fields.world_size,
        fields.rank,
        fields.pooled,
        fields.contents,
        fields.all_tokens,
        global_batch,
        turn,
        within,
    )
    return State(
        fields.pipeline,
        fields.seed,
        fields.epoch,
        fields.step,
        fields.taken,
        position,
        fields.batch_sizes,
        fields.skip,
        global_step,
        fields.strayed,
        given.get("given", {}),
        given.get("own", {}),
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


def _check_consistent(fields: _Fields) -> None:
    """That the fields fit each other. A checksum only shows that they are unchanged."""
    lanes, rank, listings = fields.lanes, fields.rank, _count_listings(fields.pipeline)
    _expect(fields.data is None or len(fields.data) == listings, f"data must have {listings} listings")
    _expect(rank is None or rank < fields.world_size, "the rank must be below the world size")
    for lane, position in fields.fillers.values():
        _expect(lane < lanes, f"a filler is from lane {lane} of {lanes}")
        _check_position(lane, position, fields.pipeline)
    if fields.at is None:
        return
    for lane, state in fields.at.items():
        _expect(lane < lanes, f"there is no lane {lane} of {lanes}")
        if isinstance(state, _EndedLane):
            _check_position(lane, state.position, fields.pipeline)
        elif state is not None:
            whole = [*state, 0, []] if len(state) == 2 else state
            if len(whole) == 5:
                _check_position(lane, msgspec.convert(whole[4], tuple[_Batch, Position])[1], fields.pipeline)
                whole = whole[:4]
            given, position, _, ahead = msgspec.convert(whole, tuple[_Batch, Position, _Batch, list[_Range]])
            _expect(all(first >= given for first, *_ in ahead), f"lane {lane} is past batches that are ahead")
            _check_position(lane, position, fields.pipeline)
    mine = range(lanes) if rank is None else Dealer(lanes, fields.world_size, rank, fields.pooled).mine
    if fields.steps and rank is not None:
        _expect(fields.world_size <= fields.steps[0], "the global batch must be at least the world size")
        mine = StepPlan(fields.steps[0], 1, lanes, fields.world_size, rank).mine
    for lane in mine:
        _expect(lane in fields.at, f"lane {lane} of {lanes} is missing")


def _count_listings(stage: Json) -> int:
    """Check a fingerprint, and count its sources that list files."""
    match stage:
        case [str(name), dict(arguments), *inputs]:
            marks = {} if name == "stage" else arguments  # The user names the arguments of these.
            if "branches" in marks or len(inputs) > 1:
                names = msgspec.convert(marks.get("branches"), list[str])
                _expect(len(names) == len(inputs), f"{brief(name)} must name its {len(inputs)} inputs")
            return bool(marks.get("listed")) + sum(_count_listings(each) for each in inputs)
    raise StateError(f"The state is damaged: a stage must be [name, arguments, *inputs], not {brief(stage)}.")


def _check_position(lane: int, position: Position, stage: Json) -> None:
    if position is not None:
        name, _, *inputs = stage
        if (
            isinstance(position, list)
            and len(inputs) == 1
            and position[2:]
            and isinstance(position[-1], dict)
        ):
            rounds, count = msgspec.convert(position[-1], _Reliance).rounds, _count_listings(stage)
            _expect(
                rounds is None or len(rounds) == count,
                f"{name!r:.60} in lane {lane} must have {count} rounds",
            )
            _expect(bool(position[-1]), f"{name!r:.60} in lane {lane} must have rounds or counts")
            position = position[:-1]
        if isinstance(position, list) and len(inputs) == 1 and len(position) == 3:
            msgspec.convert(position[2], tuple[_Size, str])
            position = position[:2]
        fits = isinstance(position, list) and len(position) == 1 + len(inputs)
        _expect(fits, f"the position of {name!r:.60} in lane {lane} must be a list of {1 + len(inputs)}")
        for part, each in zip(position[1:], inputs, strict=True):
            _check_position(lane, part, each)


def _expect(fits: bool, problem: str) -> None:
    if not fits:
        raise StateError(f"The state is damaged: {problem}.")


def _checksum(fields: Json) -> str:
    return hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=6).hexdigest()


def _by_text(values: Mapping[int, Json]) -> dict[str, Json]:
    return {str(number): values[number] for number in sorted(values)}

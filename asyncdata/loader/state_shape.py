"""Checks that a state's fields are such as a loader saves. A checksum only shows that they are unchanged."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from asyncdata.errors import StateError, brief
from asyncdata.order.dealer import Dealer
from asyncdata.pipeline.chunks import Json, Position

_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")
_MOST_BATCHES = 1 << 60
_LISTING = {"hash": str, "count": int, "bytes": int, "newest": int, "place": str, "versions": str}


def check_shape(fields: dict[str, Json]) -> None:
    """A stage's state is not looked into, as only that stage knows it."""
    _expect(type(fields["seed"]) is int, "seed", "a whole number", fields["seed"])
    _check_count("epoch", fields["epoch"])
    _check_count("step", fields["step"])
    if fields["taken"] is not None:
        _check_count("taken", fields["taken"])
    _check_data(fields["data"], _listings(fields["pipeline"]))
    _expect(type(fields["pooled"]) is bool, "pooled", "true or false", fields["pooled"])
    _expect(isinstance(sizes := fields["batch_sizes"], list | None), "batch_sizes", "a list", sizes)
    for size in sizes or ():
        _check_count("a batch size", size, 1)
    _check_place(fields)


def _check_place(fields: dict[str, Json]) -> None:
    lanes, size, rank, at = fields["lanes"], fields["world_size"], fields["rank"], fields["at"]
    _check_count("lanes", lanes, 1, sys.maxsize)
    _check_count("world_size", size, 1, sys.maxsize)
    if rank is not None:
        _check_count("rank", rank, 0, size - 1)
    for number, filler in _numbered("fillers", fields["fillers"]):  # An earlier job may have had more ranks.
        _check_pair(f"the filler of rank {number}", filler, fields["pipeline"], "lane", lanes - 1)
    if at is None:
        return
    for lane, reached in _numbered("at", at):
        _check_count("a lane in at", lane, 0, lanes - 1)
        if isinstance(reached, list) and len(reached) == 4:
            _check_pair(f"lane {lane}", reached[:2], fields["pipeline"], "count", _MOST_BATCHES)
            _check_dealing(f"lane {lane}", reached[0], *reached[2:])
        elif reached is not None:
            _check_pair(f"lane {lane}", reached, fields["pipeline"], "count", _MOST_BATCHES)
    for lane in range(lanes) if rank is None else Dealer(lanes, size, rank, fields["pooled"]).mine:
        if str(lane) not in at:
            raise StateError(f"The state is damaged: lane {lane} of {lanes} is missing.")


def _check_dealing(what: str, given: int, start: Json, ahead: Json) -> None:
    _check_count(f"the start of {what}", start, 0, _MOST_BATCHES)
    _expect(isinstance(ahead, list), f"what is ahead in {what}", "a list", ahead)
    for each in ahead:
        _expect(isinstance(each, list) and len(each) == 3, f"a range of {what}", "[first, stop, step]", each)
        _check_count(f"the first of a range of {what}", each[0], given, _MOST_BATCHES)
        _check_count(f"the stop of a range of {what}", 0 if each[1] is None else each[1], 0, _MOST_BATCHES)
        _check_count(f"the step of a range of {what}", each[2], 1, _MOST_BATCHES)


def _listings(stage: Json) -> int:
    """Check a fingerprint, and count its sources that list files."""
    match stage:
        case [str(name), dict(arguments), *inputs]:
            marks = {} if name == "stage" else arguments  # The user names the arguments of these.
            if "branches" in marks or len(inputs) > 1:
                names = marks.get("branches")
                fits = isinstance(names, list) and [*map(type, names)] == [str] * len(inputs)
                _expect(fits, f"the branches of {brief(name)}", f"{len(inputs)} names", names)
            return bool(marks.get("listed")) + sum(_listings(each) for each in inputs)
    raise _refusal("a stage of pipeline", "[name, arguments, *inputs]", stage)


def _check_data(data: Json, listings: int) -> None:
    if data is None:
        return
    _expect(isinstance(data, list) and len(data) == listings, "data", f"{listings} listings", data)
    for listing in data:
        _expect(isinstance(listing, dict), "a listing", "an object", listing)
        for name, kind in _LISTING.items():
            value = listing.get(name)
            _expect(type(value) is kind, f"a listing's {name}", f"of type {kind.__name__}", value)
        _check_count("a listing's count", listing["count"])
        _check_count("a listing's bytes", listing["bytes"])


def _check_pair(what: str, pair: Json, pipeline: Json, first: str, most: int) -> None:
    _expect(isinstance(pair, list) and len(pair) == 2, what, f"[{first}, position]", pair)
    _check_count(f"the {first} of {what}", pair[0], 0, most)
    _check_position(what, pair[1], pipeline)


def _check_position(what: str, position: Position, stage: Json) -> None:
    if position is None:
        return
    name, _, *inputs = stage
    if not isinstance(position, list) or len(position) != 1 + len(inputs):
        raise _refusal(f"the position of {brief(name)} in {what}", f"a list of {1 + len(inputs)}", position)
    for part, each in zip(position[1:], inputs, strict=True):
        _check_position(what, part, each)


def _numbered(what: str, values: Json) -> Iterator[tuple[int, Json]]:
    _expect(isinstance(values, dict), what, "an object", values)
    for key, value in values.items():
        _expect(bool(_NUMBER.fullmatch(key)), f"a key of {what}", "a number", key)
        yield int(key), value


def _check_count(what: str, value: Json, least: int = 0, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        raise _refusal(what, f"a whole number from {least}" + ("" if most is None else f" to {most}"), value)


def _expect(fits: bool, what: str, wanted: str, found: Any) -> None:
    if not fits:
        raise _refusal(what, wanted, found)


def _refusal(what: str, wanted: str, found: Any) -> StateError:
    return StateError(f"The state is damaged: {what} must be {wanted}, not {brief(found)}.")

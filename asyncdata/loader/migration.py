"""Turns the fields of an earlier format version into today's. Nothing else knows of earlier versions."""

from contextlib import suppress

from asyncdata.pipeline.chunks import Json, Position

VERSION = 2


def migrate(fields: dict[str, Json]) -> dict[str, Json]:
    """It is pure, and leaves damaged fields for the check of their shape."""
    if fields["version"] == 1:
        lanes, size = fields["lanes"], fields["world_size"]
        # Version 1 pooled the lanes that ranks share, which the rest of its epoch must keep to.
        shared = type(lanes) is type(size) is int and size > 0 and lanes % size > 0
        fields = {**fields, "version": 2, "pooled": shared, "batch_sizes": None}
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            fields["all_tokens"] = bool(fields["at"]) and _looks_at_tokens(fields["pipeline"])
            raw = bool(fields["at"]) or None
            fields["data"] = fields["data"] and [
                {**summary, "raw": raw} if str(source.get("format")).startswith("tokens(") else summary
                for summary, source in zip(fields["data"], _listed(fields["pipeline"]), strict=True)
            ]
            fields["at"] = fields["at"] and {
                lane: reached and [reached[0], _translated(reached[1], fields["pipeline"]), *reached[2:]]
                for lane, reached in fields["at"].items()
            }
    return fields


def _listed(stage: Json) -> list[Json]:
    """The arguments of each source that has a listing. `Tokens` knew no headers but NumPy's."""
    _, arguments, *inputs = stage
    return [each for part in inputs for each in _listed(part)] + [arguments] * (
        not inputs and "listed" in arguments
    )


def _looks_at_tokens(stage: Json, later: bool = False) -> bool:
    """Whether a user's function, after `tokenize`, may choose items by tokens that are now left out."""
    name, _, *inputs = stage
    later = later or name in ("filter", "flat_map", "unbatch", "stage", "group", "split")
    return (later and name == "tokenize") or any(_looks_at_tokens(each, later) for each in inputs)


def _translated(position: Position, stage: Json) -> Position:
    """Spell out what a position of version 1 left unsaid."""
    name, arguments, *inputs = stage
    state, *parts = [None] * (1 + len(inputs)) if position is None else position
    if name in ("pack", "bucket"):  # They counted padding and doubled special tokens.
        state = [state or 0]
    elif name == "mix" and arguments["sized"] and state is None:  # All clocks started at 0.
        state = [[0, 1, False, None] for _ in inputs]
    parts = [_translated(part, each) for part, each in zip(parts, inputs, strict=True)]
    return [state, *parts] if state is not None or any(parts) else position

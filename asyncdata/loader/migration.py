"""Turns the fields of an earlier format version into today's. Nothing else knows of earlier versions."""

from asyncdata.pipeline.chunks import Json

VERSION = 2


def migrate(fields: dict[str, Json]) -> dict[str, Json]:
    """It is pure, and leaves damaged fields for the check of their shape."""
    if fields["version"] == 1:
        lanes, size = fields["lanes"], fields["world_size"]
        # Version 1 pooled the lanes that ranks share, which the rest of its epoch must keep to.
        shared = type(lanes) is type(size) is int and size > 0 and lanes % size > 0
        fields = {**fields, "version": 2, "pooled": shared, "batch_sizes": None}
    return fields

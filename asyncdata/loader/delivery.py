"""A batch on its way to the loop, with what the loader tells about it."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncdata.pipeline.chunks import Origin

Origins: TypeAlias = list[list[tuple[str | None, int]]]


@dataclass(slots=True)
class Delivery:
    """Only with `global_batch` or `origins` do batches travel in one."""

    batch: Any = None
    origins: Origins | None = None
    samples: int = 0
    """The real ones."""
    step_done: bool = True
    repeated: bool = False
    absent: bool = False
    """There is no batch."""
    needed: bool = True
    """Some rank has a sample for this batch of the step, as far as this rank can tell."""
    short: bool = False
    """The order leaves some rank without a sample for a needed batch of the step, as far as it can tell."""


def by_sample(origin: Origin) -> Origins:
    return [_records(each) for each in origin] if isinstance(origin, list) else [list(origin)]


def _records(origin: Origin) -> list[tuple[str | None, int]]:
    return (
        [record for each in origin for record in _records(each)] if isinstance(origin, list) else list(origin)
    )

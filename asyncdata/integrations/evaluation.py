"""A pass in which a trainer evaluates each sample once."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from asyncdata.errors import Error, brief
from asyncdata.loader.loader import Loader, engine_of

T = TypeVar("T")

_END: Any = object()


def check_loader(loader: Loader[Any]) -> None:
    if not isinstance(loader, Loader):
        raise TypeError(f"Expected an asyncdata.Loader, not {brief(loader)}.")
    engine = engine_of(loader)
    if engine.node.endless:
        raise Error(
            "An evaluation sees each sample once, and this loader repeats its data without end. Leave out "
            "steps_per_epoch and repeat(). take(n) evaluates on a part."
        )


def group_of(loader: Loader[Any]) -> Any:
    """The process group that shares the samples, or None if this rank has them all."""
    ranks = engine_of(loader).settings.ranks.find()
    if ranks.world_size > 1 and not ranks.group:
        raise Error(
            f"This loader reads the share of rank {ranks.rank} of {ranks.world_size}, and has no process "
            "group in which to evaluate the rest. Leave out rank and world_size, or pass group."
        )
    return ranks.group


def evaluation_pass(loader: Loader[T], in_step: bool = True) -> Iterator[tuple[T, bool]]:
    """All of this rank's batches, whatever the loader's `uneven`, and whether each is a repeated one.

    A model and its metrics may make collective calls at each batch. So `in_step` gives every rank equally
    many, and the caller must let the repeated ones count for nothing.
    """
    engine = engine_of(loader)
    settings = engine.settings
    try:
        # A pass keeps the settings with which it starts.
        engine.settings = replace(settings, uneven="repeat" if group_of(loader) and in_step else "allow")
        try:
            batch = next(batches := iter(loader), _END)
        finally:
            engine.settings = settings
        while batch is not _END:
            yield batch, loader.repeated
            batch = next(batches, _END)
    except (Exception, KeyboardInterrupt):
        loader.set_epoch(loader.epoch + 1)  # The next evaluation must not go on from the middle of this one.
        raise

"""Which rank of how many this process is."""

import os
from dataclasses import dataclass
from typing import Any

from asyncdata import checks
from asyncdata.errors import brief
from asyncdata.runtime.torch_hooks import imported


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    group: Any = None
    """The process group through whose store they talk, if any."""
    copied: bool = False
    """Other groups run the same job, and need the same batches."""
    origin: str | None = None


@dataclass(frozen=True)
class RankOptions:
    """What the user has said about ranks."""

    rank: int | None
    world_size: int | None
    group: Any

    @classmethod
    def checked(cls, rank: Any, world_size: Any, group: Any) -> "RankOptions":
        rank = None if rank is None else checks.whole("rank", rank, least=0)
        world_size = None if world_size is None else checks.whole("world_size", world_size)
        if group is None:
            rank = 0 if rank is None and world_size == 1 else rank
            if (rank is None) != (world_size is None):
                raise ValueError("Give rank and world_size together, or neither.")
            if rank is not None and world_size is not None:
                _check_order(rank, world_size)
        elif hasattr(group, "get_group"):
            if group.ndim != 1:
                raise ValueError("group takes the data-parallel dimension of a mesh, such as mesh['dp'].")
        elif not (hasattr(group, "rank") and hasattr(group, "size")):
            raise TypeError(
                f"group must be a DeviceMesh, or a process group that this rank is in, not {brief(group)}."
            )
        return cls(rank, world_size, group)

    def find_group(self) -> Any:
        return self.find().group

    def find(self) -> Ranks:
        if self.group is not None:
            group = self.group.get_group() if hasattr(self.group, "get_group") else self.group
            ranks = _of_group(group, "the given group")
            if self.rank not in (None, ranks.rank) or self.world_size not in (None, ranks.world_size):
                raise ValueError(
                    f"rank and world_size contradict the group's, {ranks.rank} of {ranks.world_size}."
                )
            return ranks
        if self.rank is not None and self.world_size is not None:
            return Ranks(self.rank, self.world_size, origin="the arguments")
        distributed = imported("torch.distributed")  # Without that import there is no group.
        if distributed and distributed.is_available() and distributed.is_initialized():
            return _of_group(distributed.group.WORLD, "the default process group")
        return _of_environment()


def _of_group(group: Any, origin: str) -> Ranks:
    from torch import distributed

    size = group.size()
    copied = distributed.is_initialized() and size < distributed.get_world_size()
    return Ranks(group.rank(), size, group if size > 1 else None, copied, origin)


def _of_environment() -> Ranks:
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if size in (None, "", "1") and rank in (None, "", "0"):
        return Ranks()
    if not (rank and size and rank.strip().isdecimal() and size.strip().isdecimal()):
        raise ValueError(
            f"RANK and WORLD_SIZE must both be numbers, not {rank!r} and {size!r}. "
            "Set them, or give Loader rank and world_size."
        )
    _check_order(int(rank), int(size))
    return Ranks(int(rank), int(size), origin="RANK and WORLD_SIZE")


def _check_order(rank: int, world_size: int) -> None:
    if rank >= world_size:
        raise ValueError(f"The rank, {rank}, must be less than the world size, {world_size}.")

"""A pipeline as torch's `IterableDataset`."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from asyncdata.errors import Error
from asyncdata.loader import Loader
from asyncdata.loader.distributed.ranks import RankOptions, Ranks
from asyncdata.loader.loader import engine_of
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.shared_snapshots import SharedSnapshots

T = TypeVar("T")

_MOST_WORKERS = 1024
_OUT_OF_REACH = "The state lies in DataLoader's workers. Save and load it through a StatefulDataLoader."


class Dataset(IterableDataset[T]):
    """Each `DataLoader` worker reads a share, as if it were a rank."""

    def __init__(
        self, pipeline: Pipeline[T], column_names: list[str] | None, options: dict[str, Any]
    ) -> None:
        self.column_names = column_names
        self._pipeline, self._options = pipeline, options
        self._made: tuple[int, Loader[T]] | None = os.getpid(), Loader(pipeline, **options)
        self._ranks: Ranks | None = None
        self._loaded = self._finished = False
        self._snapshots = SharedSnapshots()
        # Workers that do not persist start from a fresh copy, so each counts its epochs in shared memory.
        self._epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._chosen = torch.zeros(_MOST_WORKERS, dtype=torch.bool).share_memory_()  # type: ignore[no-untyped-call]
        self._in_workers = torch.tensor(False).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without it, each pass is the next epoch."""
        self._epochs.fill_(epoch)
        self._chosen.fill_(True)

    def state_dict(self) -> dict[str, Any]:
        if self._in_workers and not get_worker_info():
            raise Error(_OUT_OF_REACH)
        return {**self._loader().state_dict(), "finished": self._finished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader().load_state_dict(state)
        if get_worker_info():
            engine = engine_of(self._loader())
            engine.infos.share(engine.epochs.start.position.data)
        self._loaded, self._finished = True, bool(state.get("finished"))

    def __iter__(self) -> Iterator[T]:
        loader, worker = self._loader(), get_worker_info()
        self._refuse_second_sharding()
        slot = worker.id if worker else slice(None)
        epoch = int(self._epochs[worker.id if worker else 0])
        chosen, self._chosen[slot] = bool(self._chosen[worker.id if worker else 0]), False
        if self._loaded and chosen and epoch > loader.epoch - self._finished:
            loader.set_epoch(epoch)
            self._finished = False
        if self._loaded and self._finished:  # StatefulDataLoader asks finished workers again after a resume.
            self._epochs[slot], self._loaded = loader.epoch, False
            return iter(())
        self._finished = False
        if self._loaded:
            epoch = loader.epoch
        elif worker and epoch and not loader.step and self._options.get("steps_per_epoch"):
            raise Error(
                "steps_per_epoch goes on from pass to pass, so DataLoader needs persistent_workers=True."
            )
        elif chosen or self._in_workers or not loader.step:  # Otherwise the loader knows best what is next.
            loader.set_epoch(epoch)
        self._epochs[slot], self._loaded = epoch + 1, False
        return self._items(loader)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask, and cannot see who has started it."""
        self._refuse_second_sharding()
        ranks = self._find_ranks()
        options = {name: value for name, value in self._options.items() if name != "group"}
        found = Ranks(ranks.rank, ranks.world_size, copied=ranks.copied) if ranks.origin else None
        return {**vars(self), "_made": None, "_options": options, "_ranks": found}

    def _items(self, loader: Loader[T]) -> Iterator[T]:
        try:
            yield from loader
        except (Exception, KeyboardInterrupt):
            if not get_worker_info():  # The next pass goes on with that batch. Workers cannot agree on that.
                self._epochs.fill_(loader.epoch)
            raise
        self._finished = True

    def _find_ranks(self) -> Ranks:
        return (
            self._ranks
            or RankOptions.checked(*map(self._options.get, ("rank", "world_size", "group"))).find()
        )

    def _loader(self) -> Loader[T]:
        if not (self._made and self._made[0] == os.getpid()):
            options, ranks = self._options, self._find_ranks()
            if worker := get_worker_info():
                if self._loaded:
                    raise Error(_OUT_OF_REACH)
                if options.get("global_batch"):
                    raise Error(
                        "DataLoader's workers would mix up the steps of global_batch. Use "
                        "as_dataset(workers=...) with num_workers=0."
                    )
                self._in_workers.fill_(True)
                if (
                    ranks.world_size > 1
                    and options.get("uneven") != "allow"
                    and not options.get("steps_per_epoch")
                ):
                    raise Error(
                        "DataLoader's workers cannot keep ranks in step. Use as_dataset(workers=...) with "
                        "num_workers=0, or pass steps_per_epoch or uneven='allow'."
                    )
                share = {
                    "rank": ranks.rank * worker.num_workers + worker.id,
                    "world_size": ranks.world_size * worker.num_workers,
                }
                options = {**options, **share, "group": None, "uneven": None}
            self._made = os.getpid(), Loader(self._pipeline, **options)
            infos = engine_of(self._made[1]).infos
            infos.copied = ranks.copied
            if worker and ranks.world_size == 1 and not ranks.copied:
                infos.shared = self._snapshots
        return self._made[1]

    def _refuse_second_sharding(self) -> None:
        frame = inspect.currentframe() if self._find_ranks().world_size > 1 else None
        while frame := frame and frame.f_back:
            if frame.f_globals.get("__name__") == "accelerate.data_loader":
                raise Error(
                    "accelerate would share out this rank's share again, and lose the rest. Keep the "
                    "DataLoader out of prepare(), or use asyncdata.integrations.transformers.Trainer."
                )

"""The loader."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar

from asyncdata import checks
from asyncdata.errors import Error
from asyncdata.loader.delivery import Origins
from asyncdata.loader.device import check_device
from asyncdata.loader.distributed.ranks import RankOptions
from asyncdata.loader.engine import Engine
from asyncdata.loader.epochs import EpochCounter
from asyncdata.loader.iterator import AsyncEpochIterator, SyncEpochIterator
from asyncdata.loader.length import epoch_length, step_length
from asyncdata.loader.misuse import checked_for_lightning, marked_if_local
from asyncdata.loader.settings import Settings
from asyncdata.loader.state_format import decode
from asyncdata.loader.stats import Stats, stats_of
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.pipeline.source_info import Asker, SourceInfos
from asyncdata.stages.repeat import Repeat

T_co = TypeVar("T_co", covariant=True)

_PICKLED = ("node", "infos", "settings", "epochs")


class Loader(Generic[T_co]):
    """Runs a pipeline epoch after epoch, and can say and restore exactly where it is.

    `for` runs the pipeline on a background event loop, and `async for` on the caller's. Closing or
    dropping the loader releases its threads and connections.

    Args:
        pipeline: What to run.
        seed: With the epoch, it decides every shuffle.
        workers: Run the pipeline in so many fresh interpreters, which changes no batch.
        prefetch: How many batches are made ahead of the loop.
        steps_per_epoch: Repeat the data without end, and make each pass the next so many batches.
        uneven: What a rank of a process group does when it runs out before the others: "repeat" earlier
            batches, "stop" them all, or "allow" it to end alone.
        lanes: Into how many shares an epoch is cut. Each is a whole run of the pipeline. The default is
            one for each rank.
        rank: With `world_size`, this process's share. Given without `group`, ranks do not talk.
        world_size: The number of ranks. 1 reads everything here.
        group: The data-parallel process group or one-dimensional `DeviceMesh`. The default is torch's
            default group, or else `RANK` and `WORLD_SIZE`.
        memory: The most bytes that are read and decoded ahead. Buffers that you sized come on top.
        pin_memory: Put each batch's tensors in page-locked memory.
        device: Copy each batch's tensors to this device ahead of the loop, on CUDA in a side stream.
        worker_init: Called once in each worker, with its number in this rank. An async one is awaited on
            the worker's loop.
        timeout: Raise `TimeoutError` when a batch takes longer than so many seconds.
        global_batch: The samples of a step, over all ranks. Each step then holds the same ones on any number
            of ranks and with any batch size. `steps_per_epoch` counts such steps.
        origins: Keep track of the records that go into each sample, for `origins`.
    """

    def __init__(
        self,
        pipeline: Pipeline[T_co],
        *,
        seed: int = 0,
        workers: int = 0,
        prefetch: int = 2,
        steps_per_epoch: int | None = None,
        uneven: Literal["repeat", "stop", "allow"] | None = None,
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        memory: int | str = "1GiB",
        pin_memory: bool = False,
        device: Any = None,
        worker_init: Callable[[int], object] | None = None,
        timeout: float | None = None,
        global_batch: int | None = None,
        origins: bool = False,
    ) -> None:
        node = node_of(pipeline)
        checks.choice("uneven", uneven, (None, "repeat", "stop", "allow"))
        if worker_init is not None:
            checks.function("worker_init", worker_init)
        settings = Settings(
            workers=checks.whole("workers", workers, least=0),
            prefetch=checks.whole("prefetch", prefetch, least=0),
            steps_per_epoch=None
            if steps_per_epoch is None
            else checks.whole("steps_per_epoch", steps_per_epoch),
            uneven=uneven,
            lanes=None if lanes is None else checks.whole("lanes", lanes),
            ranks=RankOptions.checked(rank, world_size, group),
            memory=checks.byte_count("memory", memory),
            pin_memory=bool(pin_memory),
            device=check_device(device),
            worker_init=worker_init,
            timeout=None if timeout is None else checks.positive("timeout", timeout),
            global_batch=None if global_batch is None else checks.whole("global_batch", global_batch),
            origins=bool(origins),
            repeats=bool(steps_per_epoch) and not node.endless,
        )
        node = Node(Repeat(), (node,)) if settings.repeats else node
        settings.check_steps(node)
        start = settings.first_state(node, checks.whole("seed", seed, least=None))
        self._engine = Engine(
            node,
            SourceInfos(node, Asker(settings.ranks.find_group)),
            settings,
            EpochCounter(start, settings.steps_per_epoch, node=node),
        )

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next. It moves on when the loop ends."""
        return self._engine.epochs.start.epoch

    @property
    def step(self) -> int:
        """The number of batches delivered, across epochs and resumes."""
        return self._engine.epochs.step

    @property
    def repeated(self) -> bool:
        """Whether the last batch was an earlier one again, under `uneven="repeat"`."""
        return self._engine.repeated

    @property
    def global_step(self) -> int:
        """The whole steps delivered, across epochs and resumes. Without `global_batch` it is `step`."""
        return self._engine.epochs.global_step

    @property
    def step_done(self) -> bool:
        """Whether the last batch was the last of its step, so that the optimizer is due."""
        return self._engine.last.step_done

    @property
    def share(self) -> float:
        """The last batch's real samples over `global_batch`, by which to scale its mean loss.

        Without `global_batch`, each rank's batch has an equal share.
        """
        engine = self._engine
        if size := engine.settings.global_batch:
            return engine.last.samples / size
        return (not engine.repeated) / engine.settings.ranks.find().world_size

    @property
    def origins(self) -> Origins:
        """For each sample of the last batch, the `(url, place)` of each record that went into it.

        A place is a byte offset or a record's number. Data in memory gives `(None, index)`.
        """
        if not self._engine.settings.origins:
            raise Error("To know where samples come from, make the loader with origins=True.")
        return self._engine.last.origins or []

    def seek(self, step: int) -> None:
        """Make `step` the next one, as an unbroken run from epoch 0 counts them in `global_step`.

        It sets `epoch`, and ends a running iterator. A stream is read up to there, but not decoded.
        """
        engine_of(self).seek(checks.whole("seek's step", step, least=0))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. After a load, only a later epoch than the state's has effect.

        Under `steps_per_epoch`, the batches of the epochs between are passed over.
        """
        self._engine.set_epoch(checks.whole("epoch", epoch, least=0))

    def state_dict(self, *, local: bool = False) -> dict[str, str]:
        """The position after the last batch delivered, as JSON text under one key.

        In a process group it describes the whole job, and any rank may call it alone. With `local`, under
        `uneven="allow"` or without a group, it describes this rank: see `merge_states`. Any thread or signal
        handler may call it.
        """
        engine = engine_of(self)
        return marked_if_local(engine.save(engine.epochs, local))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass go on from `state`, with its seed and lanes.

        The part of a `Schedule` that lies ahead may have been edited, and the resume is still exact.

        With `strict=False` the pipeline may have changed. Sources that are the same go on, those of a `mix`
        by name, and the others begin. That may lose or repeat up to a buffer of samples, and is logged.

        Raises:
            StateError: The state is damaged, from another pipeline, or local to another rank. The loader
                stays as it was. The files are compared when they are listed, before the first batch. On
                an event loop, so is all that `strict=False` needs a listing for.
        """
        self._engine.restore(decode(state), strict)

    def stats(self) -> Stats:
        """Where this rank's time has gone since the loader was made, workers included.

        It also tells what each source of a `mix` has given so far, across epochs and resumes.
        """
        engine, settings = self._engine, self._engine.settings
        return stats_of(
            engine.node, engine.stopwatch, settings.workers, settings.global_batch, engine.sources()
        )

    def __iter__(self) -> Iterator[T_co]:
        return checked_for_lightning(SyncEpochIterator(self._engine), self._engine, sys._getframe().f_back)

    def __aiter__(self) -> AsyncEpochIterator[T_co]:
        return AsyncEpochIterator(self._engine)

    def __len__(self) -> int:
        """This rank's batches in a full epoch. It raises `TypeError` if only reading the data could tell."""
        engine = engine_of(self)
        settings, start = engine.settings, engine.epochs.start
        if settings.global_batch:
            return step_length(engine.node, engine.infos, start, settings)
        if settings.steps_per_epoch:
            return settings.steps_per_epoch
        ranks = settings.ranks.find()
        dealer = settings.dealer(start.position, ranks)
        return epoch_length(engine.node, engine.infos, start, dealer, settings.ending(ranks))

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError(
            "A Loader is not a dataset. Iterate it directly, or use asyncdata.as_dataset for a DataLoader "
            "and asyncdata.integrations.transformers.Trainer for transformers."
        )

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Release every thread, connection and worker. The state stays, and another pass may follow."""
        self._engine.close("its loader was closed")

    async def aclose(self) -> None:
        """Like `close`, for an event loop."""
        await self._engine.aclose("its loader was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __getstate__(self) -> dict[str, Any]:
        fields = dict(vars(self))
        del fields["_engine"]
        engine = engine_of(self)
        (epochs := copy.copy(engine.epochs)).settle()  # A copy, as another thread may be iterating.
        return fields | {f"_{name}": getattr(engine, name) for name in _PICKLED} | {"_epochs": epochs}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self._engine = Engine(*(fields.pop(f"_{name}") for name in _PICKLED))
        vars(self).update(fields)

    def __repr__(self) -> str:
        return f"<Loader at epoch {self.epoch}, step {self.step}: {self._engine.node!r}>"


def engine_of(loader: Loader[Any]) -> Engine:
    loader._engine.finish_loading()
    return loader._engine

"""Where a write's samples come from, and how it goes on from a checkpoint."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from asyncdata.errors import StateError
from asyncdata.loader.distributed.ranks import RankOptions, Ranks
from asyncdata.loader.loader import Loader, engine_of
from asyncdata.loader.state import fingerprint_of
from asyncdata.pipeline.context import differ
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.runtime.loop import LoopThread
from asyncdata.storage import Listing
from asyncdata.storage.write_record import Checkpoint
from asyncdata.writing.encoders import Encoder, unwritable


class Samples(ABC):
    rank, world_size = 0, 1
    identity: Any = None
    """JSON that tells one pipeline from another."""
    is_share = False
    """They are what a rank was dealt, even if it is the only one."""
    process: tuple[int, int] | None = None
    """Otherwise this process's rank and world size, if known. The caller may have dealt by them."""
    replaced: frozenset[str] = frozenset()
    """The URLs of the write's earlier shards, which may be among the source's files."""

    @abstractmethod
    def records(self, encoder: Encoder, start: Checkpoint) -> Generator[tuple[Any, int], None, None]:
        """The encoded samples after `start`, with their sizes."""

    @abstractmethod
    def mark(self) -> Any:
        """The place after the last record. It is asked for each, so it must be cheap."""

    @abstractmethod
    def noted(self, checkpoint: Checkpoint, mark: Any) -> Checkpoint:
        """`checkpoint`, with what it takes to go on from `mark`."""

    @abstractmethod
    def made(self, encoder: Encoder, end: Checkpoint, urls: set[str]) -> bool:
        """Whether a finished write, whose shards are `urls`, was of these samples."""

    def close(self, failed: bool) -> None:  # noqa: B027
        pass


def samples_of(source: Iterable[Any], ranked: bool) -> Samples:
    """`ranked` says that the names have a place for the rank."""
    if isinstance(source, Loader):
        if engine_of(source).settings.global_batch:
            raise ValueError(
                "write takes each rank's share as it comes, and has no steps. Make the loader without "
                "global_batch."
            )
        return LoaderSamples(source, own=False)
    ranks = None
    with suppress(*() if ranked else (ValueError,)):  # Other names do not depend on a sound environment.
        ranks = _default_ranks()
    samples: Samples
    if isinstance(source, Pipeline):
        if ranked and ranks and ranks.world_size > 1:
            raise ValueError(
                f'write\'s url has "{{rank}}", but all {ranks.world_size} ranks would write the whole '
                "pipeline. Pass asyncdata.Loader(pipeline) to share it, or Loader(pipeline, world_size=1) "
                "if this rank alone writes."
            )
        samples = LoaderSamples(Loader(source, world_size=1), own=True)
    else:
        samples = PlainSamples(source)
        if ranked and not ranks:
            raise ValueError(
                'write\'s url has "{rank}", but a plain iterable does not tell its rank, and there is no '
                "process group. Set RANK and WORLD_SIZE, or pass an asyncdata.Loader itself."
            )
    if ranks and ranked:
        samples.rank, samples.world_size = ranks.rank, ranks.world_size
    elif ranks:
        samples.process = ranks.rank, ranks.world_size
    return samples


def _default_ranks() -> Ranks | None:
    """Those that a loader would take, unless it would only assume that it is alone."""
    ranks = RankOptions(None, None, None).find()
    return ranks if ranks.origin or os.environ.get("WORLD_SIZE") else None


def _encoded(samples: Iterable[Any], encoder: Encoder, first: int) -> Generator[tuple[Any, int], None, None]:
    source = iter(samples)
    try:
        for index, sample in enumerate(source, first):
            try:
                record = encoder.encode(sample, index)
            except (TypeError, ValueError, RuntimeError) as error:
                raise unwritable(index, sample, error) from None
            yield record
    finally:
        if source is not samples and hasattr(source, "close"):  # A traceback would keep its threads alive.
            source.close()


class PlainSamples(Samples):
    """An iterable has no state. So it runs from its start, and must give the written samples again."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source, self._checksum = source, 0

    def records(self, encoder: Encoder, start: Checkpoint) -> Generator[tuple[Any, int], None, None]:
        records, count = _encoded(self._source, encoder, 0), 0
        try:
            for count, record in enumerate(records, 1):
                self._checksum = encoder.checksum(record[0], self._checksum)
                if count > start.samples:
                    yield record
                elif count == start.samples and self._checksum != start.checksum:
                    raise self._changed(start)
        finally:
            records.close()
        if count < start.samples:
            raise self._changed(start)

    def mark(self) -> int:
        return self._checksum

    def noted(self, checkpoint: Checkpoint, mark: int) -> Checkpoint:
        return structs.replace(checkpoint, checksum=mark)

    def made(self, encoder: Encoder, end: Checkpoint, urls: set[str]) -> bool:
        if next(self.records(encoder, end), None):
            raise self._changed(end)  # It is used up, so it could not be written anew.
        return True

    def _changed(self, start: Checkpoint) -> StateError:
        return StateError(
            f"write cannot resume: the iterable does not give the same {start.samples:,} samples as before. "
            "Start over with overwrite=True and without resume. A pipeline resumes without running again."
        )


class LoaderSamples(Samples):
    def __init__(self, loader: Loader[Any], own: bool) -> None:
        self._loader, self._own, self._engine = loader, own, engine_of(loader)
        engine = self._engine
        self._settings, self._epochs = engine.settings, copy.copy(engine.epochs)
        ranks = engine.settings.ranks.find()
        self.rank, self.world_size, self.is_share = ranks.rank, ranks.world_size, not own
        self.identity = [fingerprint_of(engine.node), engine.settings.steps_per_epoch, engine.settings.lanes]
        (coming := copy.copy(engine.epochs)).begin()
        if coming.start.seed or coming.start.epoch:  # They decide which rank gets a sample.
            self.identity += coming.start.seed, coming.start.epoch
        if ranks.group:
            # Ranks that keep in step would repeat or drop samples at the end, and could not resume apart.
            loader.close()
            alone = RankOptions(ranks.rank, ranks.world_size, None)
            engine.settings = replace(engine.settings, ranks=alone, uneven="allow")

    def records(self, encoder: Encoder, start: Checkpoint) -> Generator[tuple[Any, int], None, None]:
        if start.state:
            self._loader.load_state_dict(start.state)
        elif start.samples:
            raise StateError(
                "write cannot resume, as its pipeline's state could not be saved. "
                "Start over with overwrite=True and without resume."
            )
        return _encoded(self._loader, encoder, start.samples)

    def mark(self) -> Any:
        return self._engine.epochs.now

    def noted(self, checkpoint: Checkpoint, mark: Any) -> Checkpoint:
        if checkpoint.ended:
            return structs.replace(checkpoint, state=None, source=self._digests(set(self.replaced)))
        epochs = copy.copy(self._engine.epochs)
        epochs.now = mark
        try:
            state = self._engine.save(epochs, local=True)
        except (StateError, TypeError, ValueError):  # Only a resume needs it, and says so.
            state = None
        return structs.replace(checkpoint, state=state)

    def made(self, encoder: Encoder, end: Checkpoint, urls: set[str]) -> bool:
        self._engine.infos.make_now(sampled=True)
        return not differ(end.source, self._digests(urls))

    def close(self, failed: bool) -> None:
        # After a failure, going on would lose the samples of the unfinished shard. And the ranks of a group
        # have taken different numbers of steps, with which they could not meet again.
        rewind = failed or self._engine.settings is not self._settings
        if self._own or rewind:
            self._loader.close()
        if rewind:
            self._engine.settings, self._engine.epochs = self._settings, self._epochs

    def _digests(self, own: set[str]) -> list[str | None]:
        """Of the data apart from the write's `own` shards, which a rewrite in place changes itself."""
        infos, digests = self._engine.infos, list(self._engine.node.contents())
        if not infos.complete:
            return digests
        others = dict(infos.whole)
        for operator in self._engine.node.listers() if own else ():
            whole = others[operator]
            if isinstance(whole, Listing) and (rest := whole.without(own)) is not whole:
                others[operator] = rest
                with closing(LoopThread()) as loop:
                    loop.call(partial(operator.sample, loop.resources, rest))
        for summary in infos.summaries(others):
            digests += summary["hash"], *(summary.get("content") or [None] * 3)
        return digests

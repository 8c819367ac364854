"""Where a write's samples come from, and how it goes on from a checkpoint."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

from msgspec import structs

from asyncdata.errors import StateError
from asyncdata.loader.distributed.ranks import RankOptions
from asyncdata.loader.loader import Loader, engine_of
from asyncdata.loader.state import fingerprint_of
from asyncdata.pipeline.context import differ
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.storage import Listing
from asyncdata.storage.write_record import Checkpoint
from asyncdata.writing.encoders import Encoder, unwritable


class Samples(ABC):
    rank, world_size = 0, 1
    identity: Any = None
    """JSON that tells one pipeline from another."""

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


def samples_of(source: Iterable[Any]) -> Samples:
    if isinstance(source, Pipeline):
        return LoaderSamples(Loader(source, world_size=1), own=True)
    return LoaderSamples(source, own=False) if isinstance(source, Loader) else PlainSamples(source)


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
        self.rank, self.world_size = ranks.rank, ranks.world_size
        self.identity = [fingerprint_of(engine.node), engine.settings.steps_per_epoch, engine.settings.lanes]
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
            return structs.replace(checkpoint, state=None, source=self._digests())
        epochs = copy.copy(self._engine.epochs)
        epochs.now = mark
        try:
            state = self._engine.save(epochs, local=True)
        except (StateError, TypeError, ValueError):  # Only a resume needs it, and says so.
            state = None
        return structs.replace(checkpoint, state=state)

    def made(self, encoder: Encoder, end: Checkpoint, urls: set[str]) -> bool:
        infos = self._engine.infos
        infos.make_now(sampled=True)
        listings = (info for info in infos.whole.values() if isinstance(info, Listing))
        in_place = any(file.url in urls for listing in listings for file in listing)
        return in_place or not differ(end.source, self._digests())

    def close(self, failed: bool) -> None:
        # After a failure, going on would lose the samples of the unfinished shard. And the ranks of a group
        # have taken different numbers of steps, with which they could not meet again.
        rewind = failed or self._engine.settings is not self._settings
        if self._own or rewind:
            self._loader.close()
        if rewind:
            self._engine.settings, self._engine.epochs = self._settings, self._epochs

    def _digests(self) -> list[str | None]:
        infos, digests = self._engine.infos, list(self._engine.node.contents())
        for summary in infos.summaries(infos.whole) if infos.complete else ():
            digests += summary["hash"], *(summary.get("content") or [None] * 3)
        return digests

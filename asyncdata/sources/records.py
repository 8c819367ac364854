"""Random access to the records of files."""

import operator
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any, SupportsIndex, TypeVar

from asyncdata.errors import FormatError, StateError, StorageError, brief, redact
from asyncdata.formats import Format, Parquet, check_format
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.shared_snapshots import SharedSnapshots
from asyncdata.pipeline.source_info import Asker, asker
from asyncdata.runtime.loop import LoopThread, Resources
from asyncdata.runtime.metrics import Meter
from asyncdata.runtime.sizing import MOST_BYTES, MOST_ITEMS, ChunkSizer, weigh
from asyncdata.sources.catalog import Catalog
from asyncdata.sources.dataset.detection import DatasetOrFiles
from asyncdata.sources.dataset.source import Dataset, check_names, check_version
from asyncdata.sources.files import Urls, check_access
from asyncdata.sources.group_listing import default_group
from asyncdata.sources.read import Read
from asyncdata.sources.record_reader import MOST_REQUESTS, Locator, RecordReader
from asyncdata.storage import Transfer, absolute, check_urls, public_url
from asyncdata.storage.patterns import is_glob

T = TypeVar("T")

_STEP = 64
_FIRST_WINDOW = 32
_OPENED, _USED = "opened", "used"
"""The versions of a table that a `Records` or a copy has opened first, and that one has read or loaded."""


class Records:
    """Random access to the records that `read` would give, in the same order: a map-style dataset.

    The first use lists the files, and scans those that have no index yet. Pictures, sounds and videos are
    one record each, a `Blob`. Any thread or process may use it, and `items` reads it concurrently.

    It gives those of `dataset` instead with `config` or `split`, or for a folder with a data set's manifest.

    Args:
        urls: A path, URL, folder, glob or brace range, a list of them, or a manifest.
        format: As for `read`.
        config: As for `dataset`.
        split: As for `dataset`.
        version: Of a Delta table. The default is a loaded state's, or else the latest at the first use.
        index: The folder or URL in which indexes are kept. The default is in the user's cache folder.
        storage_options: Credentials and endpoints, spelled as in fsspec.
        transfer: How bytes are moved.
    """

    def __init__(
        self,
        urls: Urls,
        format: str | Format | Callable[..., Iterable[Any]] | None = None,
        *,
        config: str | None = None,
        split: str | None = None,
        version: int | None = None,
        index: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        transfer: Transfer | None = None,
    ) -> None:
        if not isinstance(index, str | os.PathLike | None) or index == "":
            raise TypeError(f"Records' index must be a folder or a URL, not {brief(index)}.")
        version = check_version("Records", version)
        named = (config, split, version) != (None, None, None)
        if named or isinstance(urls, Pipeline):
            check_names("Records", urls, config, split)
        urls, self._index = check_urls(urls), None if index is None else absolute(os.fspath(index))
        options = check_access("Records", storage_options, transfer, [*urls, *filter(None, [self._index])])
        format = check_format(format)
        maybe = isinstance(format, Parquet | None) and len(urls) == 1 and not is_glob(urls[0])
        chosen = partial(Dataset, config=config, split=split, version=version)
        source = chosen if named else DatasetOrFiles if maybe else Read
        self._read = source(urls, options, transfer, format)
        self._pin: Any = None
        self._local = _PerProcess()
        self._shared = SharedSnapshots()
        self._is_named = version is not None
        """Whether the user or a state has chosen a table's version."""
        self._is_settled = version is not None
        """Whether something rests on a table's version, so that a state may not change it."""

    def __len__(self) -> int:
        return len(catalog_of(self))

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self._look_up([index])[0]

    def __getitems__(self, indexes: Iterable[SupportsIndex]) -> list[Any]:
        """The records at several indexes, read concurrently. torch's `DataLoader` calls it."""
        if type(self).__getitem__ is not Records.__getitem__:  # A subclass's own must not be passed over.
            return [self[index] for index in indexes]
        return self._look_up(indexes)

    def _look_up(self, indexes: Iterable[SupportsIndex]) -> list[Any]:
        checked = checked_indexes(settled_catalog(self), indexes)
        return self._call(lambda reader: reader.read(checked, Meter()))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _STEP):
            yield from self.__getitems__(range(start, min(start + _STEP, len(self))))

    @property
    def classes(self) -> list[str]:
        """For a folder of media with `split`: the name of each label. It is empty if folders give none."""
        samples = catalog_of(self).samples
        return list(samples.labels) if samples else []

    def origin(self, index: SupportsIndex) -> tuple[str, int]:
        """The URL of a record's file, and its place there as `loader.origins` gives it. No data is read."""
        [index] = checked_indexes(catalog := settled_catalog(self), [index])
        if catalog.samples:
            return catalog.samples.origin(*catalog.samples.take(catalog.listing, [index]))
        if catalog.loose:
            return public_url(catalog.listing[index].url), 0
        runs, _ = self._local.locator(catalog).runs([index])
        [run] = runs or self._call(lambda reader: reader.runs([operator.index(index)]))
        return run.file.url, run.file.access.place(run.numbers[0], *run.borders)

    def __repr__(self) -> str:
        first, *others = self._read.urls
        return f"Records({redact(first)!r}{f' and {len(others):,} more' if others else ''})"

    def __getstate__(self) -> dict[str, Any]:
        if self._local.catalog is not None:
            settled_catalog(self)
        self._is_settled = True
        return {name: value for name, value in vars(self).items() if name != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=_PerProcess())

    def _call(self, fn: Callable[[RecordReader], Awaitable[T]]) -> T:
        catalog, loop = catalog_of(self), self._local.loop()
        return loop.call(lambda: fn(RecordReader.of(catalog, loop.resources)))


class _PerProcess:
    """What is not pickled. A forked child keeps the catalog, and makes its own of the rest."""

    def __init__(self, asker: Asker | None = None, catalog: Catalog | None = None) -> None:
        self.catalog = catalog
        self.asker = asker or Asker(default_group)
        self._locks: dict[int, threading.Lock] = {}
        self._loops: dict[int, LoopThread] = {}
        self._locators: dict[int, Locator] = {}

    def lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def loop(self) -> LoopThread:
        with self.lock():
            if (pid := os.getpid()) not in self._loops:
                self._loops[pid] = LoopThread()
                weakref.finalize(self, self._loops[pid].close)
            return self._loops[pid]

    def locator(self, catalog: Catalog) -> Locator:
        return self._locators.get(pid := os.getpid()) or self._locators.setdefault(pid, Locator(catalog))


def catalog_of(records: Records) -> Catalog:
    """The first call lists and indexes the files, and blocks."""
    local = records._local
    if local.catalog is None:
        with local.lock():
            if local.catalog is None:
                pin = records._pin
                catalog = _open(records, pin, None if pin else records._shared.get(_OPENED))
                own = not pin and catalog.snapshot
                if own and (first := records._shared.propose(_OPENED, own)) != own:
                    catalog = _open(records, None, first)
                records._pin, local.catalog = records._pin or catalog.pin, catalog
    catalog = local.catalog
    now = not records._is_settled and catalog.snapshot
    if now and (used := records._shared.get(_USED)) not in (None, now):  # A fork or its parent has moved.
        _move(records, catalog := _open(records, None, used))
    return catalog


def settled_catalog(records: Records) -> Catalog:
    """For whoever takes records from it."""
    if not records._is_settled and (own := catalog_of(records).snapshot):
        records._shared.propose(_USED, own)
    catalog, records._is_settled = catalog_of(records), True
    return catalog


def takes_latest(records: Records) -> bool:
    return not records._is_named and isinstance(records._read, Dataset)


def _move(records: Records, catalog: Catalog) -> None:
    records._pin, records._local = catalog.pin, _PerProcess(records._local.asker, catalog)


def _open(records: Records, pin: Any, snapshot: Any) -> Catalog:
    async def open() -> Catalog:
        asker.set(records._local.asker)
        return await Catalog.open(records._read, records._index, pin, loop.resources, snapshot)

    with closing(LoopThread()) as loop:
        return loop.call(open)


@contextmanager
def at_snapshot(records: Records, snapshot: Any, may_move: bool) -> Iterator[None]:
    """Open the version of its table that a state names, and keep that unless the block raises."""
    now, is_given = catalog_of(records).snapshot, getattr(records._read, "version", None) is not None
    before = records._pin, records._local, records._is_settled
    saved = f"The state was saved with version {brief(snapshot.get('version'))} of {records!r}"

    def too_late(other: Any) -> StateError:
        return StateError(
            f"{saved}, and version {other['version']} has already been read, copied, or given a sampler or "
            "weights. Name the state's with Records(..., version=)."
        )

    if snapshot != now and not is_given:
        if records._is_settled or not may_move or records._shared.get(_USED):
            raise too_late(now)
        try:
            catalog = _open(records, None, snapshot)
        except (FormatError, StorageError) as error:
            raise StateError(
                f"{saved}: {error} To begin again on another version, name it with version=, and load with "
                "strict=False."
            ) from None
        _move(records, catalog)
    records._is_settled = True
    try:
        yield
        if not before[2] and (used := records._shared.propose(_USED, snapshot)) != snapshot:
            raise too_late(used)  # A fork has begun to read meanwhile.
        records._is_named = True
    except BaseException:
        records._pin, records._local, records._is_settled = before
        raise


def checked_indexes(catalog: Catalog, indexes: Iterable[SupportsIndex]) -> list[int]:
    count, checked = len(catalog), list(map(operator.index, indexes))
    for index in checked:
        if not -count <= index < count:
            raise IndexError(f"There is no record {index:,} among {count:,}.")
    return [index % count for index in checked]


def is_records(data: object) -> bool:
    """False for a subclass with lookups of its own."""
    kind = type(data)
    return issubclass(kind, Records) and all(
        getattr(kind, name) is getattr(Records, name) for name in ("__len__", "__getitem__", "__getitems__")
    )


async def read_records(records: Records, resources: Resources, meter: Meter, indexes: list[Any]) -> list[Any]:
    """The record at each index, or the records at each of a batch sampler's lists, on the caller's loop."""
    catalog = records._local.catalog or await resources.threads.run(catalog_of, records)
    nested = bool(indexes) and isinstance(indexes[0], list)
    flat = [index for batch in indexes for index in batch] if nested else indexes
    found = await RecordReader.of(catalog, resources).read(checked_indexes(catalog, flat), meter)
    rest = iter(found)
    return [list(islice(rest, len(batch))) for batch in indexes] if nested else found


class RecordWindow(ChunkSizer):
    """As many records as keep the requests busy and fit in `memory`, judging by the largest of late."""

    def __init__(self, records: Records, memory: int) -> None:
        super().__init__()
        self._records, self._memory = records, memory
        self._span = self._mean = self._largest = 1

    def expect(self, inputs: Sequence[Any]) -> None:
        catalog = catalog_of(self._records)  # Whoever gave the indexes has opened it.
        self._mean = max(1, catalog.listing.summary()["bytes"] // max(1, len(catalog)))
        self._largest = max(self._largest, self._mean)
        self._span = max(1, len(inputs[0])) if isinstance(inputs[0], list) else 1
        self._fit()

    def record(self, outputs: Sequence[Any]) -> None:
        self._seen += len(outputs) * self._span
        largest = max(map(weigh, outputs[:: len(outputs) // 4 + 1])) // self._span
        self._largest = max(largest, self._largest - self._largest // 64, self._mean)
        self._fit()

    def _fit(self) -> None:
        """It starts small and grows with what has been used, so that a short look costs little."""
        useful = max(2 * MOST_REQUESTS, min(MOST_ITEMS, 4 * MOST_BYTES // self._largest))
        self.size = max(
            1, min(useful, _FIRST_WINDOW + self._seen, self._memory // self._largest) // self._span
        )

"""Reads records by their numbers: concurrently, and neighbours in one request."""

import asyncio
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from asyncdata.errors import FormatError, StorageError, blame, redact
from asyncdata.formats.access import HeldSource, NotAtHand, RecordAccess, access_for, sound
from asyncdata.formats.index import BadIndex
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.metrics import Meter, retrying
from asyncdata.runtime.signals import gather
from asyncdata.sources.catalog import Catalog
from asyncdata.sources.indexing import IndexedFile, Indexer
from asyncdata.storage import Blob, File, Storage, public_url

MOST_REQUESTS = 256
_MOST_MERGED = 4 << 20
_ON_THE_LOOP = 256 << 10
"""A parse of fewer bytes costs less than handing it to a thread."""
_MOST_BLOCKS = 4
"""How many row groups and the like are decoded at once."""
_NOTES_MEMORY, _FILE_BYTES = 48 << 20, 1024


class _OpenFile(NamedTuple):
    file: File
    url: str
    access: RecordAccess
    weight: int


@dataclass
class _Run:
    """Records of one file that are read together: neighbours in one range, or any of one block."""

    file: _OpenFile
    file_number: int
    numbers: list[int]
    borders: list[int]
    span: tuple[int, int] | None
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    """The far borders of the neighbours that `span` also covers, if any."""


class _Onward(NamedTuple):
    """A parse that has stopped within a block, so that a loop over the records does not begin it anew."""

    block: tuple[int, int]
    number: int
    records: Iterator[Any]


class Locator:
    """Tells where records lie, from the indexes on this machine. It blocks, and any thread may use it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._files: OrderedDict[int, _OpenFile] = OrderedDict()
        self._weight, self._lock = 0, threading.Lock()

    def runs(self, indexes: Sequence[int]) -> tuple[list[_Run], list[int]]:
        """For rising indexes: their runs, or else the files whose indexes must first be fetched or made."""
        starts, runs, lacking = self._catalog.starts, [], []
        files = starts.searchsorted(indexes, "right") - 1
        wanted: defaultdict[int, list[int]] = defaultdict(list)
        for file, number in zip(files.tolist(), (np.asarray(indexes) - starts[files]).tolist(), strict=True):
            wanted[file].append(number)
        for file, numbers in wanted.items():
            try:
                runs += self._runs_in(file, numbers)
            except BadIndex:
                lacking.append(file)
        return runs, lacking

    def _runs_in(self, file_number: int, numbers: list[int]) -> list[_Run]:
        catalog = self._catalog
        with catalog.folder.open(catalog.key(file_number)) as index:
            if index.header.records != catalog.starts[file_number + 1] - catalog.starts[file_number]:
                raise BadIndex
            file = self._open(file_number, index.notes)
            places = [place for number in numbers for place in (number, number + 1)]
            borders = index.borders(places) if index.header.borders else places
            outer = {}
            if file.access.needs_neighbours:
                near = sorted(
                    {n for at in numbers for n in (at - 1, at + 2) if 0 <= n <= index.header.records}
                )
                outer = dict(zip(near, index.borders(near), strict=True))
        runs: list[_Run] = []
        for number, before, after in zip(numbers, borders[::2], borders[1::2], strict=True):
            span, last = file.access.span(number, before, after), runs[-1] if runs else None
            if last and span and last.span:
                joins = number == last.numbers[-1] + 1 and span[1] - last.span[0] <= _MOST_MERGED
                span = (last.span[0], span[1]) if joins else span
            else:
                joins = last is not None and file.access.block(number) == file.access.block(last.numbers[0])
            if last and joins:
                last.numbers.append(number)
                last.borders.append(after)
                last.span = span
            else:
                runs.append(_Run(file, file_number, [number], [before, after], span))
        for run in runs if outer else ():
            run.before = [outer[n] for n in [run.numbers[0] - 1] if n in outer]
            run.after = [outer[n] for n in [run.numbers[-1] + 2] if n in outer]
            run.span = (run.before or run.borders)[0], (run.after or run.borders)[-1]
        return runs

    def _open(self, number: int, read_notes: Callable[[], bytes]) -> _OpenFile:
        with self._lock:
            if file := self._files.get(number):
                self._files.move_to_end(number)
                return file
        indexed, notes = self._catalog.indexed(number), read_notes()
        url = public_url(indexed.file.url)
        access = access_for(url, indexed.format)(
            indexed.format, HeldSource(url, indexed.file.size or 0), notes
        )
        file = _OpenFile(indexed.file, url, access, _FILE_BYTES + 3 * len(notes))
        with self._lock:
            if self._files.setdefault(number, file) is file:
                self._weight += file.weight
            while self._weight > _NOTES_MEMORY and len(self._files) > 1:
                self._weight -= self._files.popitem(last=False)[1].weight
        return file


class _BlockingSource:
    """A file for a thread. It fetches what is asked for when it is, so nothing stays open in between."""

    def __init__(self, file: _OpenFile, storage: Storage, resources: Resources, meter: Meter) -> None:
        self.url, self.size = file.url, file.file.size or 0
        self._file, self._storage, self._meter = file.file, storage, meter
        self._wait_for = partial(resources.wait_for, asyncio.get_running_loop())

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        step = _MOST_MERGED if stop is None else 16 * _MOST_MERGED
        stop = self.size if stop is None else min(stop, self.size)
        for at in range(start, stop, step):
            data = self._wait_for(partial(self._storage.get_range, self._file, at, min(at + step, stop)))
            self._meter.bytes += len(data)
            yield data


class RecordReader:
    """Use it from the loop of its resources only."""

    def __init__(self, catalog: Catalog, resources: Resources) -> None:
        self._locator = Locator(catalog)
        self._catalog, self._resources = catalog, resources
        self._storage = catalog.read.storage(resources)
        self._requests, self._blocks = asyncio.Semaphore(MOST_REQUESTS), asyncio.Semaphore(_MOST_BLOCKS)
        self._repairing = asyncio.Lock()
        self._onward: _Onward | None = None
        self._watches = not catalog.loose and catalog.has_local_files
        self._unchanged: dict[int, bytes] = {}

    @classmethod
    def of(cls, catalog: Catalog, resources: Resources) -> "RecordReader":
        return resources.shared((cls, catalog), lambda: cls(catalog, resources))

    async def read(self, indexes: Sequence[int], meter: Meter) -> list[Any]:
        """The records at some indexes, which lie from 0 to their count and may repeat."""
        if not (distinct := sorted(set(indexes))):
            return []
        retrying.set(meter)
        runs: list[_Run] = []
        if samples := self._catalog.samples:
            work = [self._read_sample(each, meter) for each in samples.take(self._catalog.listing, distinct)]
        elif self._catalog.loose:
            work = [self._read_file(file, meter) for file in self._catalog.listing.take(distinct)]
        else:
            runs = await self.runs(distinct)
            work = [self._read_run(run, meter) for run in runs]
        parts = [await work[0]] if len(work) == 1 else await gather(work)
        if self._watches:  # After the reads, so that no replacement can come in between.
            await self._check_unchanged({run.file_number for run in runs})
        found = dict(zip(distinct, chain.from_iterable(parts), strict=True))
        # A later stage may change a record, which must not show in its repeats.
        last = {index: place for place, index in enumerate(indexes)}
        return [found[i] if last[i] == place else deepcopy(found[i]) for place, i in enumerate(indexes)]

    async def runs(self, indexes: Sequence[int]) -> list[_Run]:
        run = self._resources.threads.run
        runs, lacking = await run(self._locator.runs, indexes)
        if lacking:
            async with self._repairing:
                runs, lacking = await run(self._locator.runs, indexes)  # Another call may have repaired them.
                if lacking:
                    await self._repair(lacking)
                    runs, lacking = await run(self._locator.runs, indexes)
        if lacking:
            raise self._stale(lacking[0], "it has another number of records")
        return runs

    async def _check_unchanged(self, numbers: set[int]) -> None:
        """A replacement may keep a local file's version. A `chmod` looks the same, so a scan must tell."""
        catalog, run = self._catalog, self._resources.threads.run
        touched = await run(lambda: {n: file for n in numbers if (file := catalog.touched(n))})
        for number, indexed in touched.items():
            async with self._repairing:
                if self._unchanged.get(number) == indexed.key:
                    continue
                async with aclosing(Indexer(catalog.read, catalog.folder, self._resources)) as indexer:
                    await indexer.make([indexed])
                if not await run(self._has_same_index, number, indexed):
                    raise StorageError(
                        f"{redact(indexed.file.url)} was replaced after Records listed it. Make a new one."
                    )
                self._unchanged[number] = indexed.key

    def _has_same_index(self, number: int, now: IndexedFile) -> bool:
        def contents(key: bytes) -> tuple[Any, ...]:
            with self._catalog.folder.open(key) as index:
                header = index.header
                return header.records, header.content, index.notes(), index.borders(range(header.borders))

        try:
            return contents(self._catalog.key(number)) == contents(now.key)
        except BadIndex:
            return False

    async def _repair(self, numbers: list[int]) -> None:
        catalog = self._catalog
        for number in numbers:
            await self._resources.threads.run(catalog.folder.discard, catalog.key(number))
        async with aclosing(Indexer(catalog.read, catalog.folder, self._resources)) as indexer:
            await indexer.make(list(map(catalog.indexed, numbers)))

    async def _read_sample(self, sample: Any, meter: Meter) -> list[Any]:
        samples, hand_out = self._catalog.samples, self._catalog.read.hand_out
        assert samples
        return [await samples.fetched(sample, self._storage, hand_out, self._requests, meter)]

    async def _read_file(self, file: File, meter: Meter) -> list[Any]:
        async with self._requests:
            data = await self._storage.get(file)
        meter.bytes += len(data)
        return [Blob(public_url(file.url), data)]

    async def _read_run(self, run: _Run, meter: Meter) -> list[Any]:
        file, in_thread = run.file, self._resources.threads.run
        try:
            if run.span is None:
                async with self._blocks:
                    onward, self._onward = self._onward, None
                    source = _BlockingSource(file, self._storage, self._resources, meter)
                    records, self._onward = await in_thread(self._read_block, run, source, onward)
                    return records
            async with self._requests:
                data = await self._storage.get_range(file.file, *run.span)
            meter.bytes += len(data)
            if len(data) <= _ON_THE_LOOP and file.access.is_quick:
                with suppress(NotAtHand):
                    return self._parse(run, run.span[0], data, None)
            rest = _BlockingSource(file, self._storage, self._resources, meter)
            return await in_thread(self._parse, run, run.span[0], data, rest)
        except Exception as error:
            blame(error, f"Records, on record {run.numbers[0]} of {redact(file.url)}")
            raise

    def _parse(self, run: _Run, start: int, data: memoryview, rest: _BlockingSource | None) -> list[Any]:
        file, borders = run.file, [*run.before, *run.borders, *run.after]
        source = HeldSource(file.url, file.file.size or 0, rest=rest)
        records: list[Any] = []
        ends: list[int] = []
        try:
            for found in sound(file.access.parse(source, borders, start, data)):
                records += found.items
                ends += found.cursors
        except FormatError as error:
            if file.access.by_offset:  # A scan would have found the damage.
                raise self._stale(run.file_number, str(error)) from None
            raise
        if len(records) != len(borders) - 1 or (
            file.access.by_offset
            and not all(a < end <= b for (a, b), end in zip(pairwise(borders), ends, strict=True))
        ):
            raise self._stale(run.file_number, f"there are other records at byte {start}")
        return records[len(run.before) : len(records) - len(run.after)]

    def _read_block(
        self, run: _Run, source: _BlockingSource, onward: _Onward | None
    ) -> tuple[list[Any], _Onward]:
        access, at = run.file.access, run.numbers[0]
        block = run.file_number, access.block(at)
        if onward and onward.block == block and onward.number <= at:
            _, at, records = onward
        else:
            chunks = sound(access.onward(source, at, run.borders[0]))
            records = chain.from_iterable(found.items for found in chunks)
        found: list[Any] = []
        for number in run.numbers:
            found += islice(records, number - at, number - at + 1)
            at = number + 1
        if len(found) < len(run.numbers):
            raise self._stale(run.file_number, "it has fewer records")
        return found, _Onward(block, at, records)

    def _stale(self, number: int, problem: str) -> FormatError:
        self._catalog.discard(number)
        return FormatError(
            f"{redact(self._catalog.listing[number].url)} does not match its index: "
            f"{problem.rstrip('.')}. Delete any .idx file beside it, and any copy of the index at an index "
            "URL. The next Records then scans it anew."
        )

"""Samples that are made of whole files, and fetching many of them at once."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from asyncdata.errors import FormatError, redact
from asyncdata.formats.placeholders import refuse_pointer
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.skip import ErrorBudget
from asyncdata.runtime.metrics import Meter, retrying
from asyncdata.runtime.signals import gather, stop
from asyncdata.sources.dataset.folder_metadata import Rows
from asyncdata.sources.dataset.folder_tree import kind_of
from asyncdata.sources.dealing import deal
from asyncdata.sources.files import FileSource
from asyncdata.storage import File, Listing, Storage, public_url

_MOST_REQUESTS = 256
_MOST_AHEAD = 4 * _MOST_REQUESTS
"""More than are in flight, so that others go on while a late one is hedged."""
_FIRST_AHEAD = 64


@dataclass
class Samples:
    """What the files of a listing stand for: each one sample, unless there are `rows`.

    Attributes:
        root: The URL of the data set's folder.
        labels: The number of each class.
    """

    root: str
    field: str
    labels: dict[str, int]
    rows: Rows | None = None

    def count(self, listing: Listing) -> int:
        return len(listing if self.rows is None else self.rows)

    def take(self, listing: Listing, indexes: Sequence[int]) -> list[dict[str, Any] | FormatError]:
        """Samples with a `File` for each of their files, or the damage in their place."""
        if self.rows is not None:
            return [self.rows.row(index, listing) for index in indexes]
        field, labels, files = self.field, self.labels, listing.take(indexes)
        if not labels:
            return [{field: file} for file in files]
        return [{field: file, "label": labels[file.url.rsplit("/", 2)[1]]} for file in files]

    def origin(self, sample: dict[str, Any] | FormatError) -> tuple[str, int]:
        return public_url(next((file.url for file in _files(sample)), self.root)), 0

    async def fetched(
        self,
        sample: dict[str, Any] | FormatError,
        storage: Storage,
        hand_out: Callable[[list[File]], list[File]],
        requests: asyncio.Semaphore,
        meter: Meter,
    ) -> dict[str, Any]:
        """The sample with the Hub's cell of `bytes` and `path` for each file, except for videos."""

        async def cell(file: Any) -> Any:
            if file is None or kind_of(file.url) == "video":
                return file and hand_out([file])[0]
            async with requests:
                data = await storage.get(file)
            meter.bytes += len(data)
            refuse_pointer(file.url, data)
            return {"bytes": data, "path": file.url[len(self.root) :]}

        if isinstance(sample, FormatError):
            raise sample
        retrying.set(meter)
        for field, value in sample.items():
            if type(value) is File:
                sample[field] = await cell(value)
            elif type(value) is list and File in map(type, value):
                sample[field] = await gather(map(cell, value))
        return sample


def samples_of(listing: Listing) -> Samples | None:
    return listing.layout.samples if listing.layout else None


def _files(sample: dict[str, Any] | FormatError) -> Iterator[File]:
    for value in sample.values() if isinstance(sample, dict) else ():
        yield from (each for each in (value if type(value) is list else [value]) if type(each) is File)


class _Ahead(NamedTuple):
    outcome: "asyncio.Future[Any]"
    size: int
    origin: Origin
    is_sound: bool


async def lane_samples(
    ctx: RunContext,
    given: Json,
    listing: Listing,
    samples: Samples,
    source: FileSource,
    budget: ErrorBudget,
) -> Chunks:
    """A lane's samples in order. Its state is how many it has given or skipped."""
    fetched = partial(
        samples.fetched,
        storage=source.storage(ctx.resources),
        hand_out=source.hand_out,
        requests=asyncio.Semaphore(_MOST_REQUESTS),
        meter=ctx.meter,
    )
    done, meter, shuffle = given or 0, ctx.meter, source.random
    async with aclosing(_in_order(ctx, given, listing, samples, shuffle, fetched)) as runs:
        async for run in runs:
            while run:  # The samples before a failure are given first.
                sound = next((k for k, each in enumerate(run) if each.outcome.exception()), len(run))
                budget.counts.seen += sound or 1
                if not sound:
                    error = run[0].outcome.exception()
                    assert error
                    if run[0].is_sound:  # Only a damaged row fails for every reader.
                        raise error
                    await budget.skip(error, f"a row of {redact(samples.root)}")
                else:
                    budget.passed(sound)
                    if shuffle:  # Each is from a place of its own.
                        meter.places += sound
                        meter.records += sound
                        meter.widths += sound
                    origins = [each.origin for each in run[:sound]] if ctx.origins else None
                    yield Chunk(
                        [each.outcome.result() for each in run[:sound]], partial(_after, done), origins
                    )
                done, run = done + (sound or 1), run[sound or 1 :]
    budget.finish(whole=given is None)


def _after(done: int, k: int) -> Position:
    return [done + k]


async def _in_order(
    ctx: RunContext,
    given: Json,
    listing: Listing,
    samples: Samples,
    shuffle: bool,
    fetched: Callable[[Any], Awaitable[Any]],
) -> AsyncGenerator[list[_Ahead], None]:
    """Runs of finished downloads. Half of the memory is left for what the bytes turn into."""
    ahead: deque[_Ahead] = deque()
    waiting: deque[tuple[Any, asyncio.Future[Any]]] = deque()
    runners: set[asyncio.Task[Any] | None] = set()
    held = begun = finished = 0
    loop = asyncio.get_running_loop()

    async def fetch_waiting() -> None:
        """It costs much less than a task for each sample, which would queue for a request."""
        try:
            while waiting:
                sample, outcome = waiting.popleft()
                try:
                    outcome.set_result(await fetched(sample))
                except Exception as error:
                    outcome.set_exception(error)
                finally:
                    outcome.cancel()
        finally:
            runners.discard(asyncio.current_task())

    async def next_run() -> list[_Ahead]:
        nonlocal held, finished
        if not ahead[0].outcome.done():
            await asyncio.wait([ahead[0].outcome])
        run = []
        while ahead and ahead[0].outcome.done():
            run.append(ahead.popleft())
        held, finished = held - sum(each.size for each in run), finished + len(run)
        return run

    try:
        async for indexes, _ in deal(ctx, samples.count(listing), shuffle, given, _MOST_REQUESTS):
            for sample in samples.take(listing, indexes):
                is_sound = isinstance(sample, dict)
                wanted = not is_sound or ctx.demand.wants(begun)  # Other ranks fetch their own.
                size = sum(f.size or 0 for f in _files(sample) if kind_of(f.url) != "video") * wanted
                while ahead and (
                    len(ahead) >= min(_MOST_AHEAD, _FIRST_AHEAD + 4 * finished)
                    or held + size > ctx.memory // 2
                ):
                    yield await next_run()
                origin = (samples.origin(sample),) if ctx.origins else ()
                ahead.append(_Ahead(outcome := loop.create_future(), size, origin, is_sound))
                if wanted:
                    waiting.append((sample, outcome))
                    if len(runners) < _MOST_REQUESTS:
                        runners.add(asyncio.create_task(fetch_waiting()))
                else:
                    outcome.set_result(None)
                held, begun = held + size, begun + is_sound
        while ahead:
            yield await next_run()
    finally:
        waiting.clear()
        await stop([*filter(None, runners), *(each.outcome for each in ahead)])

"""The records of files as they arrive.

Every lane goes through all files in one order, and reads its part of each. So what it gives depends on no
listing, and on no file that has been deleted since. The state is `[mark, *taken]`, where `taken` is a
`_Taken` for the files up to the open one, and the mark is true once the lane has read its part of that.
"""

import logging
import time
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from asyncdata import checks
from asyncdata.errors import StateError, StorageError, is_web, redact
from asyncdata.formats import Format, format_for
from asyncdata.formats.base import Blanks, can_enter
from asyncdata.formats.choice import decoded, settles, with_partitioning
from asyncdata.formats.hive import Partitioning
from asyncdata.order.blocks import Block
from asyncdata.order.randomness import derive
from asyncdata.order.shares import share
from asyncdata.pipeline.chunks import After, Chunk, Chunks, Json, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Downloader, operator
from asyncdata.pipeline.skip import ErrorBudget, OnError
from asyncdata.runtime.loop import Resources
from asyncdata.sources.blocks import BlockOpener
from asyncdata.sources.file_reader import FileReader
from asyncdata.sources.files import FileSource
from asyncdata.sources.interleave import Interleave
from asyncdata.sources.layout_checks import check_layouts
from asyncdata.sources.parsers import Parsers
from asyncdata.sources.partitions import partitioning_below
from asyncdata.sources.span_meter import SpanMeter
from asyncdata.storage import Listing, scheme_of
from asyncdata.storage.arrivals import Arrival, Arrivals, Key, Look, key_of
from asyncdata.storage.file import unsigned
from asyncdata.storage.listing import FileTable
from asyncdata.storage.read_ahead import ReadAhead

_FILES_AT_ONCE = 64
"""A lane that is behind looks again after so many files."""
_FIRST_REPORT, _REPORT_EVERY = 10.0, 60.0
_MODULUS = 1 << 48

_LATE = (
    "{} has arrived after files that follow it in name order, so it would be missed. Rename it to follow the "
    "last file, or remove it, and go on from a saved state. Each new name must sort after all earlier ones, "
    "as a counter or a time does."
)
_CHANGED = (
    "{} has been changed or replaced since it was read, so its records would be missed or come twice. Move "
    "it out, put any new records in a file that sorts last, and go on from a saved state. Write each file "
    "once, and on a disk under a name that begins with a dot until it is complete."
)
_GONE = "{} was deleted before it had been read. Put it back, and go on from a saved state."

log = logging.getLogger("asyncdata")


def check_watch(
    watch: float, urls: Sequence[str], shuffle: bool, shuffle_files: bool, interleave: int | None
) -> float:
    """The seconds between looks, unless `read`'s other arguments rule watching out."""
    seconds = checks.positive("read's watch", watch)
    if shuffle or shuffle_files or (interleave or 1) > 1:
        other = "shuffle" if shuffle else "shuffle_files" if shuffle_files else "interleave"
        raise ValueError(
            f"read cannot have both watch and {other}, as the "
            "order would then depend on when the files arrive. Follow it with shuffle(n)."
        )
    if len(urls) > 1:
        raise ValueError(
            "With watch, read takes one folder or glob, as files must arrive in the order of their names. "
            "For several, mix one read of each."
        )
    if is_web(urls[0]) or scheme_of(urls[0]) == "hf":
        raise ValueError(f"read cannot watch {redact(urls[0])}. It needs a bucket or a folder on a disk.")
    return seconds


@operator
class Watch(FileSource, Downloader):
    name = "read"
    chooses = True  # So that a replay notices if a file that it needs has been deleted.
    format: Format | None = None
    watch: float | None = None
    on_error: OnError = "raise"

    async def source_info(self, resources: Resources) -> Listing:
        """No files, since lanes and ranks need not agree on any."""
        return Listing(FileTable(), np.empty(0, np.int64), "")

    async def run(self, ctx: RunContext, state: Json) -> Chunks:
        arrivals, reports = ctx.resources.shared((Watch, id(self)), partial(self._shared, ctx.resources))
        look = await arrivals.first()
        place = derive(unsigned(arrivals.root)) % _MODULUS
        mark, taken = (state[0], _Taken(*state[1:])) if state else (True, _Taken(place=place))
        if state:
            taken = _resumed(taken, mark is True, look, place, arrivals.root)
        partitioning = partitioning_below(arrivals.root, self.urls)
        budget, idle = ErrorBudget(ctx, self, self.on_error), time.monotonic()
        while True:
            first = _first_unread(look, taken.key, mark is True)
            if files := look.files[first : min(look.ready, first + _FILES_AT_ONCE)]:
                opened = mark is not True
                takens = list(accumulate(files[opened:], _Taken.plus, initial=taken))[not opened :]
                start = mark if opened else None
                async with aclosing(
                    self._read(ctx, files, takens, start, look, budget, partitioning)
                ) as chunks:
                    async for chunk in chunks:
                        yield chunk
                mark, taken, idle = True, takens[-1], time.monotonic()
                before, look = look, await arrivals.current(look)
            else:
                reports.waiting(time.monotonic() - idle, look)
                before, look = look, await arrivals.next(look)
            if look is not before:
                await ctx.resources.threads.run(_compare, before, look, taken.key, mark is True)

    def _shared(self, resources: Resources) -> tuple[Arrivals, "_Reports"]:
        assert self.watch
        storage, threads = self.storage(resources), resources.threads
        source = weakref.proxy(self)  # What is shared must not keep a parser of the user's alive.

        async def check(listing: Listing) -> None:
            await check_layouts(listing, source.format, storage, threads)

        return Arrivals(storage, threads, self.urls[0], self.watch, check), _Reports(repr(self), self.watch)

    async def _read(
        self,
        ctx: RunContext,
        files: list[Arrival],
        takens: list["_Taken"],
        start: Json,
        look: Look,
        budget: ErrorBudget,
        partitioning: Partitioning,
    ) -> Chunks:
        """The lane's parts of some files, the first of them from the mark `start`."""
        ahead = ReadAhead(self.storage(ctx.resources), ctx.memory // 2, 1, ctx.meter)
        blanks: Blanks = "nowhere" if ctx.aligned else "anywhere"
        opener = BlockOpener(ctx, ahead, blanks)
        parts = [(n, part) for n, arrival in enumerate(files) for part in _parts(arrival, ctx)]

        def open(span: int, mark: Json) -> FileReader:
            number, part = parts[span]
            file = files[number].file
            format = with_partitioning(format_for(file.url, self.format), partitioning)
            format = decoded(file.url, format) if file.url in look.gzipped else format
            if part and format.blocks == "bytes" and not format.splittable and can_enter(format):
                return opener.open(file, Block(number, part, None), format, mark)
            return FileReader(file, part, format, mark, ahead, blanks, ctx.origins)

        def placed(chunk: Chunk, is_last: bool) -> Chunk:
            taken = takens[parts[_slot(chunk.after, 1)[0]][0]]
            end = len(chunk.items) if is_last else None
            return Chunk(chunk.items, partial(_position, taken, chunk.after, end), chunk.origins)

        state = None if start is None else [1, [[0, start]]]
        meter = SpanMeter(ctx, self, from_start=False)
        turns = Interleave(
            len(parts), 1, state, open, ahead.top_up, Parsers(ctx, 1, self.on_error), budget, meter
        )
        # A chunk waits for the next, so that a position tells whether its file is still needed.
        held: Chunk | None = None
        async with aclosing(ahead), aclosing(turns.chunks()) as chunks:
            while True:
                try:
                    chunk = await anext(chunks, None)
                except Exception:
                    if held:
                        yield placed(held, False)
                    raise
                if held:
                    yield placed(held, not chunk or _slot(chunk.after, 1)[0] != _slot(held.after, 1)[0])
                if not (held := chunk):
                    return

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"format": self.format and self.format.describe(), "watch": True}

    def restate(self, saved: dict[str, Json], may_renumber: bool) -> dict[str, Json]:
        if self.format and "format" in saved and settles(self.format, saved["format"], may_renumber):
            return {**saved, "format": self.format.describe()}
        return saved

    def witness(self, state: Json) -> Json:
        return state and state[:2]

    def endless(self, inputs: Sequence[bool]) -> bool:
        return True


class _Taken(NamedTuple):
    """What a state keeps of the files up to the open one. States depend on how it is worked out."""

    name: str = ""
    """Of the last of them, below the prefix."""
    size: int | None = None
    order_name: str | None = None
    """What that one is sorted by, unless it is its name."""
    files: int = 0
    names: int = 0
    """The sum of a digest of each one's name and size, so that one more file can be singled out."""
    versions: int = 0
    newest: float = 0.0
    """The latest modification time."""
    place: int = 0
    """A digest of the prefix. Versions and times say something only while that is the same."""

    @property
    def key(self) -> Key:
        return key_of(self.order_name or self.name)

    def plus(self, arrival: Arrival) -> "_Taken":
        return _Taken(
            arrival.file.name,
            arrival.file.size,
            None if arrival.key[1] == arrival.file.name else arrival.key[1],
            self.files + 1,
            (self.names + _digest(arrival)) % _MODULUS,
            (self.versions + derive((arrival.file.version or "").strip('"'))) % _MODULUS,
            max(self.newest, arrival.modified),
            self.place,
        )


def _digest(arrival: Arrival) -> int:
    return derive(arrival.file.name, arrival.file.size) % _MODULUS


def _key(arrival: Arrival) -> Key:
    return arrival.key


def _first_unread(look: Look, last: Key, is_read: bool) -> int:
    return (bisect_right if is_read else bisect_left)(look.files, last, key=_key)


def _parts(arrival: Arrival, ctx: RunContext) -> list[tuple[int, int] | None]:
    """The lane's part of a file, if any. Lanes take the first by chance, as it may have the only record."""
    size, lane = arrival.file.size, (ctx.lane + derive(arrival.file.name)) % ctx.lanes
    spans = share(np.array([-1 if size is None else size]), np.array([0]), lane, ctx.lanes)
    return [spans[0].part] if len(spans) else []


def _slot(after: After, k: int) -> Json:
    """`[span, mark]`, from the position of an `Interleave` of one file at a time."""
    position: Json = after(k)
    return position[0][1][0]


def _position(taken: _Taken, after: After, end: int | None, k: int) -> Position:
    return [[True if k == end else _slot(after, k)[1], *taken]]


def _compare(before: Look, now: Look, last: Key, is_read: bool) -> None:
    """Raise if what has happened between two looks would cost records, for a lane at the file `last`."""
    known = {arrival.file.url: arrival.file for arrival in before.files}
    for arrival in now.files[: bisect_right(now.files, last, key=_key)]:
        if (file := known.get(arrival.file.url)) != arrival.file:
            raise StorageError((_CHANGED if file else _LATE).format(redact(arrival.file.url)))
    present = {arrival.file.url for arrival in now.files}
    first = _first_unread(before, last, is_read)
    for arrival in before.files[first : max(before.ready, first + (not is_read))]:
        if arrival.file.url not in present:
            raise StorageError(_GONE.format(redact(arrival.file.url)))


def _resumed(saved: _Taken, is_read: bool, look: Look, place: int, root: str) -> _Taken:
    """What to go on from, unless the files up to the state's open one differ by more than deletions."""
    files, now = look.files[: bisect_right(look.files, saved.key, key=_key)], _Taken(place=place)
    for arrival in files:
        now = now.plus(arrival)
    if any(arrival.file.name == saved.name and arrival.key != saved.key for arrival in look.files):
        raise StateError(
            f"The order of the files in {redact(root)} depends on the hidden record of their write on "
            "several ranks, and that is not as it was for the state. Keep the record with the shards."
        )
    if now.name == saved.name and now.size != saved.size:
        raise StateError(_CHANGED.format(redact(files[-1].file.url)))
    if now.name != saved.name and not is_read:
        raise StateError(f"The state needs {saved.name!r} in {redact(root)}, which is gone. Put it back.")
    moved, same = place != saved.place, (now.files, now.names) == (saved.files, saved.names)
    if same and (moved or now.versions == saved.versions):
        return now
    for arrival in files:
        if (now.names - saved.names) % _MODULUS == _digest(arrival):
            raise StateError(_LATE.format(redact(arrival.file.url)))
    newer = [] if moved else [arrival for arrival in files if arrival.modified > saved.newest]
    if not newer and now.files < saved.files:
        return saved._replace(place=place, newest=max(saved.newest, now.newest))
    what = redact(newer[0].file.url) if newer else f"A file in {redact(root)}, up to {saved.name!r},"
    if same:
        raise StateError(_CHANGED.format(what))
    raise StateError(
        f"{what} has been changed since it was read, or has arrived after files that follow it in name "
        "order, so records would be missed. Move it out, put its new records in a file that sorts last, and "
        "load the state again."
    )


class _Reports:
    """Tells of a long wait, once for all lanes of a process."""

    def __init__(self, source: str, every: float) -> None:
        self._source, self._every, self._due = source, every, 0.0

    def waiting(self, seconds: float, look: Look) -> None:
        # A prefix with nothing under it may be mistyped, which is worth saying before a long pause.
        if seconds + (0 if look.files else self._every) >= _FIRST_REPORT and time.monotonic() >= self._due:
            self._due = time.monotonic() + _REPORT_EVERY
            awaited = look.awaited or ("a new file" if look.files else "its first file")
            log.warning("%s is waiting for %s, so far for %.0f seconds.", self._source, awaited, seconds)

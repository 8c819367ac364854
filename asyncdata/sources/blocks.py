"""Cuts a listing into blocks, and opens those of one lane."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats import Format
from asyncdata.formats.base import Blanks, can_enter, without_query
from asyncdata.order.blocks import Block, BlockTable, default_size
from asyncdata.order.randomness import Ints
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext
from asyncdata.sources.block_reader import BlockReader, FileNotes
from asyncdata.sources.file_reader import FileReader
from asyncdata.storage import File, Listing, Storage
from asyncdata.storage.read_ahead import ReadAhead

FormatOf = Callable[[str], Format]

_WHOLE, _ANYWHERE, _GROUPS = range(3)
_RECENT = 64
"""About how many blocks are open or fetched ahead."""


class BlockTables:
    """The table of a source's latest listing, which its lanes and epochs in one process share."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._latest: tuple[Listing, int, BlockTable] | None = None

    async def get(
        self, ctx: RunContext, listing: Listing, format_of: FormatOf, size: int | None, storage: Storage
    ) -> BlockTable:
        async with self._lock:
            if not (self._latest and self._latest[0] is listing and self._latest[1] == ctx.lanes):
                sizes = np.asarray(listing.sizes)
                kinds = await ctx.resources.threads.run(_kinds, listing, format_of) * (sizes > 0)
                usual = size or default_size(int(sizes[kinds != _WHOLE].sum()), ctx.lanes)
                for_groups = usual
                if size is None and (kinds == _GROUPS).any():
                    # Smaller blocks than row groups would mostly be empty, and leave the lanes unequal.
                    largest = listing[int((sizes * (kinds == _GROUPS)).argmax())]
                    groups = await _count_groups(ctx, largest, format_of(largest.url), storage)
                    group = (largest.size or 0) / max(groups, 1)
                    for_groups = max(1, round(group * max(1, usual // group)))
                table = BlockTable(sizes, np.array([0, min(usual, 1 << 60), min(for_groups, 1 << 60)])[kinds])
                self._latest = listing, ctx.lanes, table
            return self._latest[2]


def _kinds(listing: Listing, format_of: FormatOf) -> Ints:
    """How each file can be entered, which its name's ending tells."""
    by_ending: dict[tuple[str, bool], int] = {}

    def kind(url: str) -> int:
        extensions = without_query(url).rpartition("/")[2].split(".")[1:]
        key = ".".join(extensions[-2:]), url in listing.gzipped
        if key not in by_ending:
            format = format_of(url)
            by_ending[key] = (_GROUPS if format.blocks == "groups" else _ANYWHERE) * can_enter(format)
        return by_ending[key]

    urls = (url for some in listing.urls(range(len(listing))) for url in some)
    return np.fromiter(map(kind, urls), np.int8, len(listing))


async def _count_groups(ctx: RunContext, file: File, format: Format, storage: Storage) -> int:
    async with aclosing(ReadAhead(storage, ctx.memory // 2, 1, ctx.meter)) as ahead:
        notes = FileNotes(0, lambda: None)
        edges = 0, file.size or 0
        source = BlockReader(file, edges, None, format, None, ahead, "anywhere", False, notes, False)
        with suppress(FormatError):  # The file's own turn reports it.
            return await ctx.resources.threads.run(format.count_groups, source)
    return 1


class BlockOpener:
    """Makes the readers of one lane, and has each one's bytes fetched once its file's index is there."""

    def __init__(self, ctx: RunContext, ahead: ReadAhead, blanks: Blanks) -> None:
        self._ahead, self._blanks, self._origins = ahead, blanks, ctx.origins
        self._loop = asyncio.get_running_loop()
        self._notes = FileNotes(ctx.memory // 8, self._on_learned)
        self._unplanned: list[BlockReader] = []
        self._recent: dict[str, None] = {}

    def open(self, file: File, block: Block, format: Format, mark: Json) -> FileReader:
        _, edges, part = block
        if edges is None or (edges == (0, file.size) and not part):
            return FileReader(file, part, format, mark, self._ahead, self._blanks, self._origins)
        if part and format.blocks != "groups":
            edges, part = (edges[0] + part[0], edges[0] + part[1]), None
        is_first = file.url not in self._recent
        self._recent[file.url] = None
        if len(self._recent) > _RECENT:
            del self._recent[next(iter(self._recent))]
        reader = BlockReader(
            file, edges, part, format, mark, self._ahead, self._blanks, self._origins, self._notes, is_first
        )
        if not reader.plan():
            self._unplanned.append(reader)
            self._plan()
        return reader

    def _on_learned(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._plan)

    def _plan(self) -> None:
        self._unplanned = [reader for reader in self._unplanned if not reader.plan()]

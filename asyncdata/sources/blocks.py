"""Cuts a listing into blocks, and opens those of one lane."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError
from asyncdata.formats import Format, Tar
from asyncdata.formats.base import Blanks, can_enter, without_query
from asyncdata.formats.choice import split_extension
from asyncdata.order.blocks import Block, BlockTable, default_size
from asyncdata.order.randomness import Ints
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext
from asyncdata.sources.block_reader import BlockReader, FileNotes, WholeFiles
from asyncdata.sources.file_reader import FileReader
from asyncdata.sources.span_meter import WASTED_BYTES
from asyncdata.storage import File, Listing, Storage, is_local
from asyncdata.storage.read_ahead import ReadAhead

FormatOf = Callable[[str], Format]

_WHOLE, _ANYWHERE, _GROUPS = range(3)
_RECENT = 64
"""About how many blocks are open or fetched ahead."""
_REQUEST_BYTES = 512 << 10
"""About so many bytes arrive in the time that one more request takes."""
_SMALL_TARS = 16 << 20
"""One lane reads so much of local tars whole, which lets it prove where their members begin."""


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
                run, sizes = ctx.resources.threads.run, np.asarray(listing.sizes)
                kinds = await run(_kinds, listing, format_of)
                entered = (
                    listing.summary()["bytes"] if kinds.size == 1 else sizes[kinds != _WHOLE].clip(0).sum()
                )
                usual = size or default_size(int(entered), ctx.lanes)
                for_groups = usual
                if size is None and (largest := await run(_largest, listing, kinds == _GROUPS)):
                    # Smaller blocks than row groups would mostly be empty, and leave the lanes unequal.
                    groups = await _count_groups(ctx, largest, format_of(largest.url), storage)
                    group = (largest.size or 0) / max(groups, 1)
                    for_groups = max(1, round(group * max(1, usual // group)))
                block_sizes = np.array([0, min(usual, 1 << 60), min(for_groups, 1 << 60)])[kinds]
                table = await run(BlockTable, sizes, block_sizes)
                self._latest = listing, ctx.lanes, table
            return self._latest[2]


def _kinds(listing: Listing, format_of: FormatOf) -> Ints:
    """How each file can be entered, which its name's ending tells. One value stands for all files."""
    by_ending: dict[tuple[str, bool], int] = {}

    def kind(url: str) -> int:
        extensions = without_query(url).rpartition("/")[2].split(".")[1:]
        key = ".".join(extensions[-2:]), url in listing.gzipped
        if key not in by_ending:
            format = format_of(url)
            by_ending[key] = (_GROUPS if format.blocks == "groups" else _ANYWHERE) * can_enter(format)
        return by_ending[key]

    if listing.facts.get("one_format"):
        return np.array([kind(listing[0].url)], np.int8)
    urls = (url for some in listing.urls(range(len(listing))) for url in some)
    return np.fromiter(map(kind, urls), np.int8, len(listing))


def facts_for_blocks(listing: Listing) -> dict[str, Any]:
    """What a manifest keeps, so that no process need look at each name."""

    def ending(url: str) -> object:
        name = without_query(url).rpartition("/")[2]
        return split_extension(name), name.lower().endswith(".gzip"), url in listing.gzipped

    endings = (ending(url) for some in listing.urls(range(len(listing))) for url in some)
    first = next(endings, None)
    return {"one_format": first is not None and all(each == first for each in endings)}


def _largest(listing: Listing, among: NDArray[np.bool_]) -> File | None:
    """Of those files that have bytes."""
    if not among.any():
        return None
    sizes = listing.sizes if among.all() else listing.sizes * among
    # NumPy's `argmax` would copy a manifest's column, as that is read-only.
    return listing[int((sizes == most).argmax())] if (most := sizes.max()) > 0 else None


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

    def __init__(self, ctx: RunContext, ahead: ReadAhead, blanks: Blanks, total: float = math.inf) -> None:
        """`total` is the size of all the source's files, if that is known."""
        self._ahead, self._blanks, self._origins = ahead, blanks, ctx.origins
        self._loop = asyncio.get_running_loop()
        self._notes = FileNotes(ctx.memory // 8, self._on_learned)
        is_small = total <= ctx.memory // 8 and total * (ctx.lanes - 1) < WASTED_BYTES
        self._whole, self._lanes = WholeFiles(ahead) if is_small else None, ctx.lanes
        self._holds_local_tars = ctx.lanes == 1 and total <= _SMALL_TARS
        self._unplanned: list[BlockReader] = []
        self._recent: dict[str, None] = {}

    def open(self, file: File, block: Block, format: Format, mark: Json) -> FileReader:
        _, edges, part = block
        if edges is None or (edges == (0, file.size) and not part):
            return FileReader(file, part, format, mark, self._ahead, self._blanks, self._origins)
        # A lane passes the blocks of all the others for each of its own.
        is_dense = (edges[1] - edges[0]) * self._lanes <= _REQUEST_BYTES
        repays = not is_local(file.url) or (self._holds_local_tars and isinstance(format, Tar))
        whole = self._whole if is_dense and format.blocks != "groups" and repays else None
        if part and format.blocks != "groups":
            edges, part = (edges[0] + part[0], edges[0] + part[1]), None
        is_first = file.url not in self._recent
        self._recent[file.url] = None
        if len(self._recent) > _RECENT:
            del self._recent[next(iter(self._recent))]
        reader = BlockReader(
            file,
            edges,
            part,
            format,
            mark,
            self._ahead,
            self._blanks,
            self._origins,
            self._notes,
            is_first,
            whole,
        )
        if whole:
            whole.expect(file)
            reader.needed *= self._lanes
        if not reader.plan():
            self._unplanned.append(reader)
            self._plan()
        return reader

    def _on_learned(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._plan)

    def _plan(self) -> None:
        self._unplanned = [reader for reader in self._unplanned if not reader.plan()]

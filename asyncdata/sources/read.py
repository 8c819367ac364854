"""The records of many files. Its state is an `Interleave`'s, and with `shuffle` the count of blocks."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from asyncdata import checks
from asyncdata.errors import FormatError, is_web, printable, warn
from asyncdata.formats import Format, Source, check_format, format_for
from asyncdata.formats.base import Blanks
from asyncdata.formats.choice import is_medium, parquet_in, settles
from asyncdata.formats.placeholders import accepts_html
from asyncdata.order.blocks import Block, BlockTable, LaneBlocks
from asyncdata.pipeline.chunks import After, Chunks, Json, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Downloader, operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.skip import ErrorBudget, OnError, check_on_error
from asyncdata.pipeline.supply import Supply
from asyncdata.runtime.loop import Resources
from asyncdata.sources.blocks import BlockOpener, BlockTables
from asyncdata.sources.file_reader import FetchingSource, FileReader
from asyncdata.sources.file_share import FileShare
from asyncdata.sources.files import FileSource, Urls, check_access
from asyncdata.sources.head_start import HeadStart, is_users
from asyncdata.sources.interleave import UPCOMING, Interleave
from asyncdata.sources.kept_files import KeptRead, KeptSource, keep_bytes
from asyncdata.sources.kept_records import BytesSource
from asyncdata.sources.layout_checks import check_layouts
from asyncdata.sources.parsers import Parsers
from asyncdata.sources.partitions import partitioned
from asyncdata.sources.row_batches import RowBatches
from asyncdata.sources.span_meter import SpanMeter
from asyncdata.sources.token_files import format_in, paired, unopened
from asyncdata.sources.watch import Watch, check_watch
from asyncdata.storage import File, Listing, Storage, Transfer, check_urls, public_url
from asyncdata.storage.read_ahead import ReadAhead

_SHUFFLED_INTERLEAVE = 8
_FILES_KEPT = 128
"""For their next blocks, as looking one up costs about as much as opening a block."""


def read(
    urls: Urls,
    format: str | Format | Callable[..., Iterable[Any]] | None = None,
    *,
    shuffle: bool = False,
    block_size: int | str | None = None,
    shuffle_files: bool = False,
    interleave: int | None = None,
    watch: float | None = None,
    on_error: OnError = "raise",
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> Pipeline[Any]:
    """The records of many files, which are fetched ahead in ranges.

    Args:
        urls: A path, URL, folder, glob or brace range, a list of them, or a manifest.
        format: A name such as "jsonl", a format object, or a function from a binary file to its
            records. By default each file's extension tells it.
        shuffle: Read blocks of all files in a new random order each epoch. A block's records keep their
            order, so follow it with `shuffle(n)`, except with `Parquet(batch_rows=)`, whose rows it shuffles
            itself. A file that cannot be entered midway is one block.
        block_size: About how large a block is, in bytes or as text such as "4MiB". The default is 1.75 MiB,
            less for little data, and at least a row group.
        shuffle_files: Read whole files in a new random order each epoch, instead of name order.
        interleave: Take records from this many files or blocks in turn. The default is 8 if those are
            shuffled, else 1.
        watch: Never end, but look for new files every so many seconds, and read each once. They must
            arrive in the order of their names, under one folder or glob.
        on_error: A `Skip` passes over a damaged record, or the damaged rest of a file. A file that cannot
            be fetched always raises.
        storage_options: Credentials and endpoints, spelled as in fsspec.
        transfer: How bytes are moved.
    """
    order = check_order("read", shuffle, block_size, shuffle_files, interleave, on_error)
    options = check_access("read", storage_options, transfer, urls := check_urls(urls))
    if watch is not None:
        seconds = check_watch(watch, urls, shuffle, shuffle_files, order["interleave"])
        return pipeline_of(Watch(urls, options, transfer, check_format(format), seconds, on_error), False)
    source = Read(urls, options, transfer, check_format(format), **order)
    return pipeline_of(source, source.shuffle)


def check_order(
    stage: str, shuffle: Any, block_size: Any, shuffle_files: Any, interleave: Any, on_error: OnError
) -> dict[str, Any]:
    """These arguments as the fields of a `Read`."""
    if interleave is not None:
        interleave = checks.whole(f"{stage}'s interleave", interleave)
    if block_size is not None:
        block_size = checks.byte_count(f"{stage}'s block_size", block_size)
        if not shuffle:
            raise ValueError(
                f"{stage}'s block_size is that of the blocks which it shuffles. Add shuffle=True."
            )
    if shuffle and shuffle_files:
        raise ValueError(
            f"{stage} cannot have both shuffle and shuffle_files. Keep shuffle=True, which mixes blocks of "
            "all files, or shuffle_files=True for whole files and for the states that were saved with it."
        )
    check_on_error(stage, on_error)
    return {
        "shuffle": bool(shuffle),
        "block_size": block_size,
        "shuffle_files": bool(shuffle_files),
        "interleave": interleave,
        "on_error": on_error,
    }


def pipeline_of(source: "Read | Watch", shuffle: bool) -> Pipeline[Any]:
    node, parquet = Node(source), parquet_in(source.format)
    if parquet and parquet.batch_rows:
        node = Node(RowBatches(parquet.batch_rows, shuffle), (node,))
    return Pipeline(node)


@operator
class Read(FileSource, Downloader):
    name = "read"
    format: Format | None = None
    shuffle_files: bool = False
    interleave: int | None = None
    on_error: OnError = "raise"
    shuffle: bool = False
    block_size: int | None = None

    async def source_info(self, resources: Resources) -> Listing:
        listing = await self.data_files(await self.find(resources), resources)
        await self.check_listing(listing, resources)
        if self.shuffle_files and len(listing) == 1:
            warn(
                f"{self!r} has one file, so shuffle_files=True does nothing. Pass shuffle=True instead, "
                "which shuffles the blocks of a file that is not compressed as a whole."
            )
        return await resources.threads.run(partitioned, listing, self.urls, self.format)

    async def find(self, resources: Resources, pinned: Json = None) -> Listing:
        """The files before any check. `pinned` is the "layout" of an earlier summary."""
        return await super().source_info(resources)

    async def data_files(self, listing: Listing, resources: Resources) -> Listing:
        """Those that hold records, without those that only describe them."""
        return await paired(listing, self.format, self.storage(resources), resources.threads)

    async def check_listing(self, listing: Listing, resources: Resources) -> None:
        has_format = self.format or listing.token_files.indexes
        if (verdict := "refusal_with_format" if has_format else "refusal") in listing.facts:
            if refusal := listing.facts[verdict]:  # The maker of a manifest has made these checks.
                raise FormatError(f"{printable(str(refusal))} The manifest was made of these files.")
            return
        await check_layouts(listing, self.format, self.storage(resources), resources.threads)
        if self.format is None:  # A stray file must not stop the job hours later.
            await resources.threads.run(_check_formats, listing)

    def storage(self, resources: Resources) -> Storage:
        html = accepts_html(self.format) if any(map(is_web, self.urls)) else None
        return Storage.of(resources, self.storage_options, self.transfer, html)

    def run(self, ctx: RunContext, state: Json) -> Chunks:
        kept = KeptSource.of(ctx, self).of_listing(self.listing(ctx))
        if kept and kept.has_records and state is None:
            return kept.chunks(ctx, self._width, ErrorBudget(ctx, self, self.on_error))
        return self._fetched(ctx, state)

    async def _fetched(self, ctx: RunContext, state: Json) -> Chunks:
        storage = self.storage(ctx.resources)
        # Half of the memory is left for the records that the bytes turn into.
        ahead = ReadAhead(storage, ctx.memory // 2, self._width, ctx.meter)
        count, open = await self._spans(ctx, ahead)
        budget = ErrorBudget(ctx, self, self.on_error)
        parsers = Parsers(ctx, min(self._width, count), self.on_error)
        meter = SpanMeter(ctx, self, from_start=state is None)
        turns = Interleave(count, self._width, state, open, ahead.top_up, parsers, budget, meter)
        # A disk cache is there to save downloads, and would take the extra read for another epoch's.
        recurs = ctx.recurs and not (ctx.rounds or ctx.dry or storage.has_cache or is_users(self.format))
        head_start = await HeadStart.of(ctx, self) if recurs else None
        async with aclosing(ahead), aclosing(turns.chunks()) as chunks:
            if head_start:
                await head_start.hand_over(ahead, state is None and self._reading(ctx))
            async for chunk in chunks:
                if self.shuffle:
                    chunk.after = partial(_with_count, count, chunk.after)
                yield chunk
        budget.finish(whole=state is None)
        if head_start:
            following = replace(ctx, epoch=ctx.epoch + 1)
            await head_start.fetch(ahead, self._reading(following), partial(self._open_first, following))

    def _reading(self, ctx: RunContext) -> object:
        """What decides a lane's first bytes."""
        return self.storage(ctx.resources), self.listing(ctx), ctx.memory, self.random and ctx.key("order")

    async def _open_first(self, ctx: RunContext, ahead: ReadAhead) -> None:
        """As an `Interleave` would. A reader that is not started asks for its bytes, and parses none."""
        count, open = await self._spans(ctx, ahead)
        for place in range(min(count, self._width + UPCOMING)):
            open(place, None)

    async def _spans(
        self, ctx: RunContext, ahead: ReadAhead
    ) -> tuple[int, Callable[[int, Json], FileReader]]:
        """How many the lane has, and what opens one at a mark."""
        listing = self.listing(ctx)
        spans = await self._blocks(ctx) if self.shuffle else self._share(ctx)
        opener = BlockOpener(ctx, ahead, self._blanks(ctx), listing.summary()["bytes"])

        @lru_cache(_FILES_KEPT)
        def look_up(number: int) -> tuple[File, Format]:
            file = listing[number]
            return file, self._format_of(file.url, listing, partial(FetchingSource, ahead=ahead))

        def open(place: int, mark: Json) -> FileReader:
            span = spans[place]
            file, format = look_up(span.file)
            block = span if isinstance(span, Block) else Block(span.file, None, span.part)
            return opener.open(file, block, format, mark)

        return len(spans), open

    async def supply(self, ctx: RunContext) -> Supply | None:
        listing = self.listing(ctx)

        async def load() -> KeptRead | None:
            if not (contents := await keep_bytes(ctx, listing, self.storage(ctx.resources))):
                return None
            indexes = list(listing.token_files.indexes.values())
            if (held := await self.storage(ctx.resources).keep(indexes)) is None:
                return None
            sources = {
                f.url: BytesSource(public_url(f.url), data) for f, data in zip(indexes, held, strict=True)
            }
            files = [
                (f, data, self._format_of(f.url, listing, lambda index: sources[index.url]))
                for f, data in zip(listing, contents, strict=True)
            ]
            table = await self._table(ctx) if self.shuffle else None
            skipped = ErrorBudget(ctx, self, self.on_error).covers
            return await ctx.resources.threads.run(
                KeptRead.parsed, files, table, self.random, self._blanks(ctx), ctx.memory // 4, skipped
            )

        return await KeptSource.of(ctx, self).load(listing, load)

    def _blanks(self, ctx: RunContext) -> Blanks:
        return "anywhere" if not ctx.aligned else "at_end" if len(self.listing(ctx)) == 1 else "nowhere"

    def describe(self, replayed: bool) -> dict[str, Json]:
        format = self.format and self.format.describe()
        blocks = {"shuffle": True, "block_size": self.block_size} if self.shuffle else {}
        return {"format": format, "shuffle_files": self.shuffle_files, "interleave": self._width, **blocks}

    def restate(self, saved: dict[str, Json], may_renumber: bool) -> dict[str, Json]:
        if self.format and "format" in saved and settles(self.format, saved["format"], may_renumber):
            return {**saved, "format": self.format.describe()}
        return saved

    def extent(self, ctx: RunContext, state: Json) -> tuple[int, int]:
        """For a progress bar: about how many bytes of a lane's files it has passed, and their total."""
        if self.shuffle:
            total = self.listing(ctx).summary()["bytes"] // ctx.lanes
            opened, slots, count = state or (0, [], 1)
            return total * (opened - len(slots)) // count, total
        listing, spans = self.listing(ctx), self._share(ctx)
        sizes = np.maximum(listing.sizes, 0)
        for file, (start, stop) in spans.parts.items():
            sizes[file] = stop - start
        opened, slots = state or (0, [])
        done = int(sizes[spans.files[:opened]].sum())
        for place, mark in slots:
            file, part = spans[place]
            is_offset = (
                isinstance(mark, int) and self._format_of(listing[file].url, listing).first_byte(mark) == mark
            )
            done -= max(0, int(sizes[file]) - (mark - (part[0] if part else 0) if is_offset else 0))
        return done, int(sizes[spans.files].sum())

    def _format_of(self, url: str, listing: Listing, open: Callable[[File], Source] = unopened) -> Format:
        return format_in(listing, url, self.format, open)

    async def _blocks(self, ctx: RunContext) -> LaneBlocks:
        return LaneBlocks(await self._table(ctx), ctx.key("order"), ctx.lane, ctx.lanes)

    async def _table(self, ctx: RunContext) -> BlockTable:
        listing, tables = self.listing(ctx), ctx.resources.shared((BlockTables, id(self)), BlockTables)
        format_of = partial(self._format_of, listing=listing)
        return await tables.get(ctx, listing, format_of, self.block_size, self.storage(ctx.resources))

    def _share(self, ctx: RunContext) -> FileShare:
        key = ctx.key("order") if self.shuffle_files else None
        return FileShare(self.listing(ctx), key, ctx.lane, ctx.lanes)

    @property
    def random(self) -> bool:
        return self.shuffle or self.shuffle_files

    @property
    def _width(self) -> int:
        return self.interleave or (_SHUFFLED_INTERLEAVE if self.random else 1)


def _with_count(count: int, after: After, k: int) -> Position:
    return [[*after(k)[0], count]]


def _check_formats(listing: Listing) -> None:
    urls = (file.url for file in listing if file.url not in listing.token_files.indexes)
    endings = {url.rpartition("/")[2].partition(".")[2]: url for url in urls}
    for url in endings.values():
        try:
            format_for(url, None)
        except FormatError as error:
            hint = " For a folder of pictures or sounds, use dataset." * is_medium(url.rpartition(".")[2])
            raise FormatError(f"{error}{hint}") from None

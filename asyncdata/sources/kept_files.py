"""A small source that is read round after round, kept in memory.

Each lane gets the records and positions that reading its share would give it. The records' homes tell which
those are, and the rounds in which it has none.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import redact
from asyncdata.formats import Format
from asyncdata.formats.base import Blanks
from asyncdata.order.blocks import Block, BlockTable, LaneBlocks
from asyncdata.order.randomness import Ints, order_keys, permutations, permute
from asyncdata.order.shares import share
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.skip import ErrorBudget
from asyncdata.pipeline.supply import Supply, WholeRounds
from asyncdata.runtime.sizing import MOST_BYTES, MOST_ITEMS
from asyncdata.sources.copies import Copier
from asyncdata.sources.kept_records import BytesSource, KeptBlock, KeptRecord, RecordKeeper
from asyncdata.storage import File, Listing, Storage, public_url

_MOST_FILES = 4096
_MOST_SHARE = 256 << 10
"""With more bytes than this for each lane, a round is worth its requests."""
_MOST_CELLS = 1 << 16
"""Blocks times rounds, whose order is worked out at once."""


async def keep_bytes(ctx: RunContext, listing: Listing, storage: Storage) -> list[bytes] | None:
    """Have `storage` answer for these files from memory, if they are small. Gives their bytes."""
    if not 0 < len(listing) <= _MOST_FILES or listing.sizes.min() < 0:
        return None
    if listing.sizes.sum() > min(ctx.memory // 8, _MOST_SHARE * ctx.lanes):
        return None
    return await storage.keep(list(listing))


class _Shared:
    """Blocks or files that are laid end to end in each round, and divided among lanes by their bytes."""

    def __init__(self, blocks: list[KeptBlock], shuffled: bool) -> None:
        self.blocks, self._shuffled = blocks, shuffled
        self.sizes = np.array([block.size for block in self.blocks])
        self._counts = np.array([len(block.homes) for block in self.blocks])
        self._starts = self.sizes.cumsum() - self.sizes
        self._firsts = self._counts.cumsum() - self._counts
        self._total = int(self.sizes.sum())
        homes = (np.array(block.homes, np.int64) for block in self.blocks)
        self._homes = np.concatenate([each + at for each, at in zip(homes, self._starts, strict=True)])

    def _edges(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> tuple[Ints, Ints, Ints]:
        """For each share's first byte, and the one after its last: the block, the offset in that, and the
        number of records before it. Each has those two rows.
        """
        edges = self._total * np.stack([lanes, lanes + 1]) // ctx.lanes
        if not (self._shuffled and len(self.blocks) > 1):
            blocks = self._starts.searchsorted(edges, side="right") - 1
            return blocks, edges - self._starts[blocks], self._homes.searchsorted(edges)
        orders = permutations(order_keys(ctx.seed, ctx.epoch, ctx.rounds, rounds.tolist()), len(self.blocks))
        sizes, counts, rows = self.sizes[orders], self._counts[orders], np.arange(len(rounds))
        starts, firsts = sizes.cumsum(axis=1) - sizes, counts.cumsum(axis=1) - counts
        places = (starts <= edges[:, :, None]).sum(axis=2) - 1
        blocks, offsets = orders[rows, places], edges - starts[rows, places]
        within = self._homes.searchsorted(self._starts[blocks] + offsets) - self._firsts[blocks]
        return blocks, offsets, firsts[rows, places] + within

    def occupied(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> NDArray[np.bool_]:
        step = _MOST_CELLS // len(self.blocks)
        parts = (slice(at, at + step) for at in range(0, len(rounds), step))
        before = np.hstack([self._edges(ctx, rounds[part], lanes[part])[2] for part in parts])
        occupied: NDArray[np.bool_] = before[1] > before[0]
        return occupied

    def lone_parts(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> Iterator[tuple[KeptBlock, int, int]]:
        """The lane's bytes in the first of these rounds, for as long as they are one span."""
        if not self.sizes.all():  # An empty file is a span too.
            return
        rounds, lanes = rounds[: _MOST_CELLS // len(self.blocks)], lanes[: _MOST_CELLS // len(self.blocks)]
        blocks, offsets, _ = self._edges(ctx, rounds, lanes)
        highs = offsets[0] + self._total * (lanes + 1) // ctx.lanes - self._total * lanes // ctx.lanes
        for index, low, high in zip(blocks[0].tolist(), offsets[0].tolist(), highs.tolist(), strict=True):
            if high > self.blocks[index].size:
                return
            yield self.blocks[index], low, high


class KeptRead(Supply):
    """Where the records of a `read` lie, and the records themselves if they may be kept."""

    def __init__(
        self,
        blocks: dict[tuple[int, tuple[int, int] | None], KeptBlock],
        table: BlockTable | None,
        shuffled: bool,
        keeper: RecordKeeper,
    ) -> None:
        """`blocks` are by file and edges. `table` is given if the source shuffles blocks."""
        self._blocks, self._table, self._shuffled = blocks, table, shuffled
        kinds = [
            [block for (_, edges), block in blocks.items() if bool(edges) is cut] for cut in (True, False)
        ]
        self._shared = [_Shared(kind, shuffled) for kind in kinds if kind]
        self.has_records, self._mean = keeper.has_records, 1 + keeper.weight // max(1, keeper.count)

    @classmethod
    def parsed(
        cls,
        files: Sequence[tuple[File, bytes, Format]],
        table: BlockTable | None,
        shuffled: bool,
        blanks: Blanks,
        memory: int,
        skipped: Callable[[BaseException], bool],
    ) -> "KeptRead | None":
        """None if the files must be read as usual, which then reports any error in its proper place."""
        if table is not None and len(table) > _MOST_FILES:
            return None
        whole = range(len(files)) if table is None else table.whole.tolist()
        cut = [] if table is None else table.blocks(np.arange(len(table)))
        keeper, blocks = RecordKeeper(memory, skipped), {}
        try:
            for index, edges, _ in [*cut, *(Block(index, None, None) for index in whole)]:
                file, data, format = files[index]
                blocks[index, edges] = keeper.parse(
                    BytesSource(public_url(file.url), data, blanks), format, edges
                )
        except Exception:
            return None
        return cls(blocks, table, shuffled, keeper)

    def _deals_blocks(self, ctx: RunContext) -> bool:
        """Whether each lane gets at least one block to itself."""
        return self._table is not None and len(self._table) >= ctx.lanes

    def occupied(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> NDArray[np.bool_]:
        found = np.full(len(rounds), self._deals_blocks(ctx))
        for shared in [] if self._deals_blocks(ctx) else self._shared:
            found |= shared.occupied(ctx, rounds, lanes)
        return found

    async def whole_rounds(self, ctx: RunContext, rounds: Ints, lanes: Ints) -> WholeRounds | None:
        """Those in which the lane has one span, and no damage."""
        if not self.has_records or len(self._shared) > 1 or self._deals_blocks(ctx):
            return None
        records: list[KeptRecord] = []
        marks, ends, room = [], [], self._room(ctx)
        for block, low, high in self._shared[0].lone_parts(ctx, rounds, lanes):
            mine = block.within(low, high)
            if len(records) >= room or (block.damaged and any(record.is_damage for record in mine)):
                break
            records += mine
            marks += [record.mark(high - low < block.size) for record in mine]
            ends.append(len(records))
        if not ends:
            return None
        after = partial(_position, marks, self._counted(1))
        return WholeRounds(_copies(records), _origins(records, ctx.origins), ends, after)

    async def chunks(self, ctx: RunContext, width: int, budget: ErrorBudget) -> Chunks:
        """One round from its start, with the order and positions of an `Interleave`."""
        spans = self._spans(ctx)
        blocks = [self._blocks[span.file, span.edges] for span in spans]
        found = [
            block.within(*span.part or (0, block.size)) for block, span in zip(blocks, spans, strict=True)
        ]
        for damaged, run in groupby(_turns(found, width), key=lambda turn: turn.record.is_damage):
            while turns := list(islice(run, self._room(ctx))):
                if damaged:
                    for turn in turns:
                        budget.counts.seen += 1
                        await budget.skip(
                            turn.record.item, f"a damaged part of {redact(blocks[turn.span].url)}"
                        )
                    continue
                budget.counts.seen += len(turns)
                budget.passed(len(turns))
                records = [turn.record for turn in turns]
                after = partial(_position_in_turns, spans, turns, self._counted(len(spans)))
                yield Chunk(_copies(records), after, _origins(records, ctx.origins) or None)
        await asyncio.sleep(0)  # Nothing else here waits, and other tasks need their turn.

    def _spans(self, ctx: RunContext) -> list[Block]:
        if self._table is not None:
            blocks = LaneBlocks(self._table, ctx.key("order"), ctx.lane, ctx.lanes)
            return [blocks[place] for place in range(len(blocks))]
        order = np.arange(len(sizes := self._shared[0].sizes))
        if self._shuffled:
            order = permute(ctx.key("order"), len(order), order)
        files = share(sizes, order, ctx.lane, ctx.lanes)
        return [Block(files[place].file, None, files[place].part) for place in range(len(files))]

    def _counted(self, spans: int) -> list[int]:
        """What a state of shuffled blocks adds to that of an `Interleave`."""
        return [] if self._table is None else [spans]

    def _room(self, ctx: RunContext) -> int:
        """How many records to copy for one chunk."""
        return max(1, min(MOST_ITEMS, min(MOST_BYTES, ctx.memory // 64) // self._mean))


class KeptSource:
    """What the lanes of a process keep of one source, for the listing that was last repeated."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._listing: Listing | None = None
        self._files: KeptRead | None = None

    @classmethod
    def of(cls, ctx: RunContext, source: object) -> "KeptSource":
        return ctx.resources.shared(((cls, ctx.aligned), id(source)), cls)

    def of_listing(self, listing: Listing) -> KeptRead | None:
        return self._files if listing is self._listing else None

    async def load(self, listing: Listing, load: Callable[[], Awaitable[KeptRead | None]]) -> KeptRead | None:
        async with self._lock:
            if listing is not self._listing:
                self._files, self._listing = await load(), listing
            return self._files


class _Turn(NamedTuple):
    span: int
    record: KeptRecord
    opened: int
    slots: tuple[tuple[int, KeptRecord | None], ...]
    """Afterwards: the open spans in the order of their turns, each with its last record."""


def _turns(spans: list[list[KeptRecord]], width: int) -> Iterator[_Turn]:
    """Damage takes no turn, and a span that has ended gives its turn to the next."""
    left, opened = list(map(iter, spans)), min(width, len(spans))
    slots: deque[tuple[int, KeptRecord | None]] = deque((span, None) for span in range(opened))
    while slots:
        span = slots[0][0]
        if record := next(left[span], None):
            if not record.is_damage:
                slots.popleft()
                slots.append((span, record))
            yield _Turn(span, record, opened, tuple(slots))
        elif opened < len(spans):
            slots[0], opened = (opened, None), opened + 1
        else:
            slots.popleft()


def _position_in_turns(spans: list[Block], turns: list[_Turn], counted: list[int], k: int) -> Position:
    turn = turns[k - 1]
    return [[turn.opened, [[n, last and last.mark(bool(spans[n].part))] for n, last in turn.slots], *counted]]


def _copies(records: list[KeptRecord]) -> list[Any]:
    """Later stages may change a record in place."""
    return Copier(everything=True).unshared([record.item for record in records])


def _origins(records: list[KeptRecord], wanted: bool) -> list[Origin]:
    return [record.origin for record in records] if wanted else []


def _position(marks: Sequence[Json], counted: list[int], k: int, within: int) -> Position:
    """That of an `Interleave` of one span."""
    return [[1, [[0, marks[k - 1] if within else None]], *counted]]

"""Keeping a pass in memory."""

from dataclasses import dataclass, field
from typing import Any

from asyncdata.pipeline.chunks import Chunk, Chunks, Json, StartPosition
from asyncdata.pipeline.context import Demand, RunContext
from asyncdata.pipeline.growth import info_in_round
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Keeping
from asyncdata.pipeline.upstream import Upstream
from asyncdata.sources.copies import Copier


def cache() -> Keeping:
    """Keep each share's first complete pass in memory until the loader closes, and give copies later.

    `repeat` and a restarting `mix` pass the shares round the lanes, so before them every process comes to
    hold all the data.
    """
    return Keeping(_Cache())


@dataclass
class _CachedPass:
    infos: list[Any]
    origin: StartPosition
    chunks: list[Chunk] = field(default_factory=list)


@operator
class _Cache(Operator):
    """It keeps the input's positions with the items, so a state does not depend on what is cached."""

    name = "cache"
    kind = Kind.TRANSPARENT
    keeps_input = True

    def check(self, source: Node) -> None:
        if source.endless:
            raise ValueError("cache cannot follow an endless stream. Put it before repeat.")
        if source.live:
            raise ValueError("cache cannot follow a live stream, as later epochs would get no fresh items.")
        for earlier in source.operators():
            if earlier.random:
                raise ValueError(
                    f"cache cannot follow {earlier!r}, as every epoch would be the same. Shuffle later."
                )
            if getattr(earlier, "journal", None):
                raise ValueError(
                    f"cache cannot follow {earlier!r}: a journal has new answers for each epoch, so a resume "
                    "would call again. To keep one answer for good, write the results and read those."
                )

    def demand(self, ctx: RunContext) -> Demand:
        return Demand()  # A later pass may want other items.

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        shares: dict[tuple[int, int], _CachedPass] = ctx.resources.shared(
            ((_Cache, ctx.origins), id(source.node)), dict
        )
        infos = [info_in_round(ctx, earlier) for earlier in source.node.listers()]
        fresh, kept = source.origin.position is None, shares.get((ctx.lane, ctx.lanes))
        if fresh and kept and all(a is b for a, b in zip(kept.infos, infos, strict=True)):
            source.origin.follow(kept.origin)
            for stored in kept.chunks:
                yield await ctx.resources.threads.run(_copy_chunk, stored)
            return
        kept = _CachedPass(infos, source.origin) if fresh else None
        while chunk := await source.read():
            if kept:
                kept.chunks.append(await ctx.resources.threads.run(_copy_chunk, chunk))
            yield chunk
        if kept:
            shares[ctx.lane, ctx.lanes] = kept


def _copy_chunk(chunk: Chunk) -> Chunk:
    """Later stages may change a sample in place."""
    return Chunk(list(Copier(everything=True).unshared(chunk.items)), chunk.after, chunk.origins)

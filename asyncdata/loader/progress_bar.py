"""A progress bar for one pass."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from asyncdata.errors import require
from asyncdata.loader.loader import Loader, engine_of
from asyncdata.pipeline.chunks import Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind
from asyncdata.sources.read import Read

T = TypeVar("T")


_EVERY = 0.2


def progress(loader: Loader[T], **tqdm_options: Any) -> Iterator[T]:
    """Iterate one pass under a tqdm bar, which starts from the right position after a resume.

    It counts batches where `len(loader)` is known, and otherwise the bytes that `read` has passed.
    """
    tqdm = require("tqdm.auto", "progress", "progress()").tqdm
    bar, measured, in_bytes = None, 0.0, False
    try:
        for batch in loader:
            if bar is None:
                done, total, in_bytes = _extent(loader)
                units = {"unit": "B", "unit_scale": True} if in_bytes else {"unit": "batch"}
                bar = tqdm(
                    **{
                        "desc": f"epoch {loader.epoch}",
                        "initial": done,
                        "total": total,
                        **units,
                        **tqdm_options,
                    }
                )
            elif not in_bytes:
                bar.update()
            elif time.monotonic() - measured > _EVERY:
                bar.update(_extent(loader)[0] - bar.n)
                measured = time.monotonic()
            yield batch
        if bar is not None and in_bytes:
            bar.update(bar.total - bar.n)
    finally:
        if bar is not None:
            bar.close()


def _extent(loader: Loader[Any]) -> tuple[int, int | None, bool]:
    """How much of this rank's pass is done, of how much, and whether those are bytes."""
    engine = engine_of(loader)
    node, state = engine.node, engine.epochs.state(local=True)
    if cut := engine.settings.cut(node):
        batches = engine.settings.plan(cut, state.position, engine.settings.ranks.find()).batches
        done = (state.position.turn if state.taken is None else state.taken) * batches + state.position.within
        try:
            return min(done, len(loader)), len(loader), False
        except TypeError:
            return done, None, False
    if state.taken is not None:
        return state.taken, len(loader), False
    dealer = engine.settings.dealer(state.position, engine.settings.ranks.find())
    ctx = RunContext(
        state.seed, state.epoch, lanes=dealer.lanes, infos=engine.infos.matching(state.position.data)
    )
    lanes = [(replace(ctx, lane=lane), (state.position.at or {})[lane]) for lane in dealer.mine]
    lengths = [node.length(lane) for lane, _ in lanes]
    passed = {
        lane.lane: reached[0] if reached else length or 0
        for (lane, reached), length in zip(lanes, lengths, strict=True)
    }
    given = dealer.steps([passed.get(lane, 0) for lane in range(dealer.lanes)])[dealer.rank]
    if None not in lengths:
        return given, len(loader), False
    done = total = 0
    for lane, reached in () if any(each.kind is Kind.REPEATING for each in node.operators()) else lanes:
        for read, size in _bytes(node, lane, reached and reached[1]):
            done, total = done + (read if reached else size), total + size
    return (done, total, True) if total else (given, None, False)


def _bytes(node: Node, ctx: RunContext, position: Position) -> Iterator[tuple[int, int]]:
    state, *inputs = node.parts(position)
    if isinstance(node.operator, Read):
        yield node.operator.extent(ctx, state)
    for each, reached in zip(node.inputs, inputs, strict=True):
        yield from _bytes(each, ctx, reached)

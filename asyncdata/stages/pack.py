"""Documents into blocks of a fixed length."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from asyncdata import checks
from asyncdata.errors import require
from asyncdata.order.randomness import Ints
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Upstream, at
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.segment import Seed
from asyncdata.runtime.executor import Step
from asyncdata.stages.collate import IGNORED
from asyncdata.stages.map import Prepare
from asyncdata.stages.row_fields import cut, id_array, joined, token_ids

_CHUNK_TOKENS = 1 << 19


def pack(
    length: int = 1024,
    *,
    eos: int | None = None,
    tail: Literal["pad", "drop"] = "pad",
    pad: int | None = None,
    position_ids: bool = False,
) -> Stage[Any, dict[str, Any]]:
    """Join id sequences, or rows with `input_ids`, and cut them into blocks of `length`.

    A block has `input_ids` and `labels`: equal, unshifted int64 tensors.

    Args:
        length: The tokens in a block.
        eos: The id that follows each document, if any.
        tail: What becomes of a lane's last, short block. Its padding has the label -100.
        pad: The id of that padding. The default is `eos`, or else 0.
        position_ids: Add that field, which counts from 0 again at each document and each block.
    """
    checks.choice("pack's tail", tail, ("pad", "drop"))
    eos = None if eos is None else checks.whole("pack's eos", eos, least=0)
    pad = None if pad is None else checks.whole("pack's pad", pad, least=None)
    whole = _Pack(checks.whole("pack's length", length), eos, tail, pad, bool(position_ids))
    return Stage(_Documents(_document, whole=whole), whole)


@operator
class _Documents(Prepare):
    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        return replace(super().step(ctx, seed), concurrency=None)


def _document(item: Any) -> Ints:
    if type(item) is np.ndarray:
        return id_array(item)
    ids = id_array(token_ids(item))
    labels = item.get("labels") if isinstance(item, Mapping) else None
    if labels is not None and np.shape(labels) == ids.shape and not np.array_equal(labels, ids):
        raise ValueError(
            "pack labels every token with itself, and would lose this row's own labels. Remove them."
        )
    return ids


@operator
class _Pack(Operator):
    """Its state is how many tokens of the next document have been delivered."""

    name = "pack"
    kind = Kind.BUFFERING
    length_: int
    eos: int | None = None
    tail: str = "pad"
    pad: int | None = None
    position_ids: bool = False

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        torch = await ctx.resources.threads.run(require, "torch", "torch", "pack()")
        text = _TokenBuffer(state or 0, self.eos)
        async for documents in source:
            text.add(documents)
            for chunk in self._blocks(text, source, torch):
                yield chunk
            source.forget(source.count)
        left = text.end - text.start
        if self.tail == "pad" and left > (self.eos is not None):  # A lone separator is not worth a block.
            text.add(
                [np.full(self.length_ - left, (self.eos or 0) if self.pad is None else self.pad, np.int64)],
                bare=True,
            )
            [block] = self._rows(*text.take(1, self.length_)[:2], torch)
            block["labels"][left:] = IGNORED
            yield source.output([block], at([source.count]))

    def _blocks(self, text: "_TokenBuffer", source: Upstream, torch: Any) -> Iterator[Chunk]:
        while count := min((text.end - text.start) // self.length_, max(1, _CHUNK_TOKENS // self.length_)):
            blocks, starts, documents, offsets = text.take(count, self.length_)
            yield source.output(self._rows(blocks, starts, torch), at(documents, offsets))

    def _rows(self, blocks: Ints, starts: Ints, torch: Any) -> list[dict[str, Any]]:
        fields = {"input_ids": blocks, "labels": blocks}
        if self.position_ids:
            places = np.arange(blocks.size)
            origins = places - places % self.length_
            origins[starts] = starts
            fields["position_ids"] = (places - np.maximum.accumulate(origins)).reshape(blocks.shape)
        edges = range(0, blocks.size + 1, self.length_)
        columns = [map(torch.from_numpy, cut(table.ravel(), edges)) for table in fields.values()]
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"length": self.length_, "eos": self.eos, "tail": self.tail}


class _TokenBuffer:
    """The tokens from `start` to `end`, numbered from the start of the first document read."""

    def __init__(self, start: int, eos: int | None) -> None:
        self.start, self.end = start, 0
        self._eos = [] if eos is None else [np.array([eos], np.int64)]
        self._parts: list[Ints] = []
        self._edges = [0]  # Where each document that is still held begins, and where the last ends.
        self._numbers: list[int] = []  # The number of each among all documents, as empty ones are not held.
        self._count = 0

    def add(self, documents: list[Ints], bare: bool = False) -> None:
        after = [] if bare else self._eos
        for document in documents:
            if size := len(document) + len(after):
                self._parts += document, *after
                self.end += size
                self._edges.append(self.end)
                self._numbers.append(self._count)
            self._count += 1

    def take(self, count: int, size: int) -> tuple[Ints, Ints, list[int], list[int]]:
        """Blocks, the places in them where documents begin, and the document and offset after each."""
        held = self._parts[0] if len(self._parts) == 1 else joined(self._parts)
        held = held[len(held) - (self.end - self.start) :]
        edges, ends = np.array(self._edges), self.start + size * np.arange(1, count + 1)
        starts = edges[(edges >= self.start) & (edges < ends[-1])] - self.start
        last = np.searchsorted(edges, ends) - 1  # The document that has each block's last token.
        finished = edges[last + 1] == ends
        numbers, offsets = np.array(self._numbers)[last] + finished, np.where(finished, 0, ends - edges[last])
        self._parts, self.start = [held[count * size :]], int(ends[-1])
        del self._edges[: last[-1]], self._numbers[: last[-1]]
        return held[: count * size].reshape(count, size), starts, numbers.tolist(), offsets.tolist()

"""Documents into blocks of a fixed length."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator
from contextlib import aclosing
from dataclasses import field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncdata import checks
from asyncdata.errors import require
from asyncdata.order.randomness import Ints
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import flattened
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.segment import Stateless
from asyncdata.pipeline.upstream import Upstream, at, within_next
from asyncdata.runtime.executor import Step
from asyncdata.runtime.seeds import Seed
from asyncdata.sources.stream import Stream
from asyncdata.stages.map import Measure, Prepare
from asyncdata.stages.masks import IGNORED, labelled
from asyncdata.stages.pack_whole import PackWhole, WholeDocuments
from asyncdata.stages.row_fields import are_id_arrays, copied_rows, joined
from asyncdata.stages.separators import (
    default_eos,
    gives_windows,
    is_chat,
    keeps_order,
    spares_chats,
    tokenizers_before,
)
from asyncdata.stages.tokenize import Tokenize

_CHUNK_TOKENS = 1 << 19


def pack(
    length: int = 1024,
    *,
    eos: int | Literal["auto"] | None = "auto",
    tail: Literal["pad", "drop"] = "pad",
    pad: int | None = None,
    position_ids: bool = False,
    split: bool = True,
    buffer: int = 1000,
    mask: Hashable = None,
    overlong: Literal["raise", "cut", "skip"] = "raise",
) -> Stage[Any, dict[str, Any]]:
    """Join id sequences, or rows with `input_ids`, and cut them into blocks of `length`.

    A block has `input_ids` and `labels`: unshifted int64 tensors. A label is its token, or -100 where a row's
    own `labels` or a mask such as `assistant_masks` say so. Tokens with an `attention_mask` of 0 are
    left out.

    Args:
        length: The tokens in a block.
        eos: The id that follows each document, unless it ends so already, or None. The default is the own
            one of an earlier `tokenize`'s tokenizer. The windows of `Tokens` have theirs, and get no more.
        tail: What becomes of a lane's last, short block. Its padding has the label -100.
        pad: The id of that padding. The default is `eos`, or else 0.
        position_ids: Add that field, which counts from 0 again at each document and each block. In ids
            that were tokenized beforehand, each `eos` ends a document.
        split: False keeps each document whole, by best fit, and pads the rest of each block. Blocks then
            always have `position_ids`, and each document's first label is -100.
        buffer: With `split=False`, how many documents are fitted together.
        mask: The field that has 1 for each token to learn, and 0 for the others. No other loss mask counts.
        overlong: With `split=False`, what becomes of a document that is longer than a block, with its `eos`.
    """
    checks.choice("pack's overlong", overlong, ("raise", "cut", "skip"))
    buffer, mask = checks.whole("pack's buffer", buffer), checks.key("pack's mask", mask)
    checks.choice("pack's tail", tail, ("pad", "drop"))
    eos = eos if eos is None or eos == "auto" else checks.whole("pack's eos", eos, least=0)
    pad = None if pad is None else checks.whole("pack's pad", pad, least=None)
    length = checks.whole("pack's length", length)
    if not split:
        fitting = PackWhole(length, eos, tail, pad, buffer, mask, overlong)
        return Stage(WholeDocuments(PackWhole.document, whole=fitting), fitting)
    if overlong != "raise":
        raise ValueError(
            "pack's overlong is for split=False. Otherwise a long document spans several blocks."
        )
    whole = _Pack(length, eos, tail, pad, bool(position_ids), mask)
    return Stage(_Documents(partial(_document, mask), whole=whole), whole)


@operator
class _Documents(Prepare):
    spares_chats: bool = field(default=False, repr=False)
    bulk: bool = field(default=False, repr=False)
    """A task's inputs come all at once, so that none would wait for a slow call on a later one."""

    def following(self, source: Node) -> "_Documents":
        assert isinstance(self.whole, _Pack)
        before = source.operator
        bulk = before.fn.has_vocabulary if isinstance(before, Tokenize) else not isinstance(before, Stateless)
        return replace(self, spares_chats=spares_chats(source, self.whole.eos), bulk=bulk)

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        fn = partial(self.fn, keep_padding=True) if ctx.all_tokens else self.fn
        if self.spares_chats:
            fn = partial(_unless_ended, fn)
        if self.bulk:
            assert isinstance(self.whole, _Pack)
            fn = partial(_documents, fn, self.whole.mask is None)
        return replace(self.step_of(fn, ctx, seed), concurrency=None, bulk=self.bulk)


class _Masked(NamedTuple):
    """A document that is not all learned."""

    ids: Ints
    ignored: Ints
    """The places of the tokens that are not."""
    ended: bool = False
    """It needs no separator."""


def _documents(document: Callable[[Any], Ints | _Masked], takes_ids: bool, items: list[Any]) -> list[Any]:
    return items if takes_ids and are_id_arrays(items) else list(map(document, items))


def _unless_ended(document: Callable[[Any], Ints | _Masked], item: Any) -> Ints | _Masked:
    found = document(item)
    if not is_chat(item):
        return found
    return found._replace(ended=True) if isinstance(found, _Masked) else _Masked(found, found[:0], True)


def _document(mask: Hashable, item: Any, keep_padding: bool = False) -> Ints | _Masked:
    ids, labels = labelled(item, mask, keep_padding)
    if labels is ids:
        return ids
    ignored = np.flatnonzero(labels != ids)
    return _Masked(ids, ignored) if len(ignored) else ids


@operator
class _Pack(Operator):
    """Its state is how many tokens of the next document have been delivered.

    In a list, that number also counts the document's padding and doubled special tokens. It is then counted
    again without them. Where a replay or another rank needs the very same blocks, they stay for the rest of
    the pass instead, and every input gets a separator.
    """

    name = "pack"
    kind = Kind.BUFFERING
    length_: int
    eos: Any = "auto"
    """An id or None, once it follows its input."""
    tail: str = "pad"
    pad: int | None = None
    position_ids: bool = False
    mask: Hashable = None
    spares_chats: bool = field(default=False, repr=False)

    def following(self, source: Node) -> "_Pack":
        eos = default_eos(source) if self.eos == "auto" else self.eos
        return replace(self, eos=eos, spares_chats=spares_chats(source, self.eos))

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        torch = await ctx.resources.threads.run(require, "torch", "torch", "pack()")
        [start] = state if isinstance(state, list) else [state or 0]
        recount = all_tokens = False
        if isinstance(state, list):
            if all_tokens := ctx.replayed or ctx.shared or not _can_recount(source.node, start):
                source.ctx = replace(source.ctx, all_tokens=True)
            else:
                recount = start > 0
        delivered = await _delivered(source, start) if recount else None
        windows = self.eos is not None and gives_windows(source.node) and not all_tokens
        text = _TokenBuffer(start, None if windows else self.eos, doubles=all_tokens)
        if self.position_ids and self.eos is not None and not any(tokenizers_before(source.node)):
            text.find_documents(self.eos, borders=not (windows and keeps_order(source.node)))
        async for documents in source:
            if delivered is not None:
                text.start, delivered = _count_among(_ids(documents[0]), delivered), None
            log = source.origins
            text.add(documents, log and log.between(source.count - len(documents), source.count))
            for chunk in self._blocks(text, source, torch, all_tokens, ctx.demand.span):
                yield chunk
            source.forget(source.count)
        left = text.end - text.start
        if self.tail == "pad" and left > text.ends_with(self.eos):  # A lone separator is not worth a block.
            text.add(
                [np.full(self.length_ - left, (self.eos or 0) if self.pad is None else self.pad, np.int64)],
                bare=True,
            )
            origins = text.origins(1, left)
            [block] = self._rows(*text.take(1, self.length_)[:3], torch)
            block["labels"][left:] = IGNORED
            yield source.output([block], at([source.count]), origins=origins)

    def _blocks(
        self, text: "_TokenBuffer", source: Upstream, torch: Any, all_tokens: bool, span: int
    ) -> Iterator[Chunk]:
        while count := min((text.end - text.start) // self.length_, max(1, _CHUNK_TOKENS // self.length_)):
            origins = text.origins(count, self.length_)
            blocks, labels, starts, documents, offsets = text.take(count, self.length_)
            states = [[offset] for offset in offsets] if all_tokens else offsets
            rows = self._rows(blocks, labels, starts, torch, span)
            yield source.output(rows, at(documents, states), within_next(at(documents, offsets)), origins)

    def _rows(
        self, blocks: Ints, labels: Ints, starts: Ints, torch: Any, span: int = 1
    ) -> list[dict[str, Any]]:
        """`span` blocks make a batch. Each tensor gets a storage of its own, so it is saved alone."""

        def tensors(table: Ints) -> Iterator[Any]:
            return map(torch.from_numpy, copied_rows(table, span))

        pairs = zip(tensors(blocks), tensors(labels), strict=True)
        rows = [{"input_ids": ids, "labels": own} for ids, own in pairs]
        if self.position_ids:
            places = np.arange(blocks.size)
            origins = places - places % self.length_
            origins[starts] = starts
            positions = (places - np.maximum.accumulate(origins)).reshape(blocks.shape)
            for row, tensor in zip(rows, tensors(positions), strict=True):
                row["position_ids"] = tensor
        return rows

    def describe(self, replayed: bool) -> dict[str, Json]:
        described: dict[str, Json] = {"length": self.length_, "eos": self.eos, "tail": self.tail}
        return described | ({"eos_after_chats": False} if self.spares_chats else {})


def _ids(document: Ints | _Masked) -> Ints:
    return document.ids if isinstance(document, _Masked) else document


def _can_recount(source: Node, start: int) -> bool:
    """Not if a replay depends on the documents' sizes, nor in a stream, which may not open twice."""
    if start and any(isinstance(each, Stream) for each in source.operators()):
        return False
    replayed = (each for node in source.nodes() if node.operator.kind.replays for each in node.operators())
    return not any(isinstance(each, Measure) for each in replayed)


async def _delivered(source: Upstream, count: int) -> Ints | None:
    """The first `count` tokens of the next document, with its padding and doubled special tokens."""
    ctx = replace(source.ctx, all_tokens=True)
    async with aclosing(source.node.open(ctx, source.origin.position)) as chunks:
        chunk = await anext(chunks, None)
    return _ids(chunk.items[0])[:count] if chunk else None


def _count_among(ids: Ints, delivered: Ints) -> int:
    """How many of the first `ids` occur among the delivered tokens, in order."""
    rest = iter(delivered.tolist())
    return sum(token in rest for token in ids[: len(delivered)].tolist())


class _TokenBuffer:
    """The tokens from `start` to `end`, numbered from the start of the first document read."""

    def __init__(self, start: int, eos: int | None, doubles: bool) -> None:
        """With `doubles`, a document that ends with `eos` gets another."""
        self.start, self.end = start, 0
        self._eos, self._doubles = [] if eos is None else [np.array([eos], np.int64)], doubles
        self._inner_eos: int | None = None
        self._borders = True
        self._single: list[tuple[int, int]] = []  # The inputs that are one document, whatever they hold.
        self._parts: list[Ints] = []
        self._edges = [0]  # Where each document that is still held begins, and where the last ends.
        self._numbers: list[int] = []  # The number of each among all documents, as empty ones are not held.
        self._origins: list[Origin] = []  # Of each, if the context asks for them.
        self._count = 0
        self._ignored: list[Ints] = []  # The tokens that are not learned, in order.

    def find_documents(self, eos: int, borders: bool) -> None:
        """Have one begin after each `eos`, and only with `borders` at each input.

        An input with masked tokens stays one, since a conversation may have an `eos` after each turn.
        """
        self._inner_eos, self._borders = eos, borders

    def ends_with(self, token: int | None) -> bool:
        return bool(next((part[-1] == token for part in reversed(self._parts) if len(part)), False))

    def add(self, documents: list[Any], origins: list[Origin] | None = None, bare: bool = False) -> None:
        separator, first, held = [] if bare else self._eos, self._count, len(self._numbers)
        eos = separator[0].item() if separator and not self._doubles else None
        for each in documents:
            document, ignored, ended = each if type(each) is _Masked else (each, None, False)
            after = [] if ended or (len(document) and document.item(-1) == eos) else separator
            if ignored is not None and len(ignored):
                self._ignored.append(self.end + ignored)
                if after and ignored[-1] == len(document) - 1:  # The separator goes with the last token.
                    self._ignored.append(self.end + ignored[-1:] + 1)
            if self._inner_eos is not None and (bare or ignored is not None):
                self._single.append((self.end, self.end + len(document)))
            if size := len(document) + len(after):
                self._parts += document, *after
                self.end += size
                self._edges.append(self.end)
                self._numbers.append(self._count)
            self._count += 1
        if origins:
            self._origins += [origins[number - first] for number in self._numbers[held:]]

    def origins(self, count: int, size: int) -> list[Origin] | None:
        """Of the next blocks: every document with a token in each, be that only its separator."""
        if not self._origins:
            return None
        edges, starts = self._edges, range(self.start, self.start + count * size, size)
        return [
            flattened(self._origins[bisect_right(edges, start) - 1 : bisect_left(edges, start + size)])
            for start in starts
        ]

    def take(self, count: int, size: int) -> tuple[Ints, Ints, Ints, list[int], list[int]]:
        """Blocks, their labels, the places where documents begin, and the document and offset after each."""
        held = self._parts[0] if len(self._parts) == 1 else joined(self._parts)
        held = held[len(held) - (self.end - self.start) :]
        edges, ends = np.array(self._edges), self.start + size * np.arange(1, count + 1)
        starts = edges[(edges >= self.start) & (edges < ends[-1])] - self.start
        last = np.searchsorted(edges, ends) - 1  # The document that has each block's last token.
        finished = edges[last + 1] == ends
        numbers, offsets = np.array(self._numbers)[last] + finished, np.where(finished, 0, ends - edges[last])
        blocks = held[: count * size].reshape(count, size)
        labels = self._labels(blocks)
        if self._inner_eos is not None:
            starts = self._starts(blocks, starts)
        self._parts, self.start = [held[count * size :]], int(ends[-1])
        del self._edges[: last[-1]], self._numbers[: last[-1]], self._origins[: last[-1]]
        return blocks, labels, starts, numbers.tolist(), offsets.tolist()

    def _starts(self, blocks: Ints, borders: Ints) -> Ints:
        """Where documents begin in the blocks at `start`, given where inputs do."""
        begins = np.append(False, blocks.ravel()[:-1] == self._inner_eos)
        for first, stop in self._single:
            begins[max(0, first - self.start) : max(0, stop - self.start)] = False
            if self.start <= first < self.start + blocks.size:
                begins[first - self.start] = True
        self._single = [span for span in self._single if span[1] > self.start + blocks.size]
        begins[borders] |= self._borders
        return np.flatnonzero(begins)

    def _labels(self, blocks: Ints) -> Ints:
        """Of the blocks that begin at `start`."""
        if not self._ignored:
            return blocks
        ignored, labels = joined(self._ignored), blocks.copy()
        first, last = np.searchsorted(ignored, [self.start, self.start + blocks.size])
        labels.ravel()[ignored[first:last] - self.start] = IGNORED
        self._ignored = [ignored[last:]] if last < len(ignored) else []
        return labels

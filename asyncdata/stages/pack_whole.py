"""Whole documents into blocks of a fixed length: `pack(split=False)`."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncdata.errors import require
from asyncdata.order.best_fit import best_fit
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import flattened
from asyncdata.pipeline.upstream import Upstream, at
from asyncdata.runtime.executor import Step
from asyncdata.runtime.seeds import Seed
from asyncdata.stages.map import Prepare
from asyncdata.stages.masks import IGNORED, labelled
from asyncdata.stages.separators import any_windows, default_eos, is_chat, spares_chats

_CHUNK_TOKENS = 1 << 19
_INT64 = np.dtype(np.int64)
_IGNORED = np.int64(IGNORED).tobytes()


class _Document(NamedTuple):
    """Its numbers are the bytes of int64s, which are joined without letting go of the GIL."""

    size: int
    ids: bytes
    labels: bytes


@dataclass
class _Window:
    """The documents that are fitted together: those that the previous window left over, and then new ones."""

    start: int = 0
    """The count of inputs before its first new document."""
    numbers: list[int] = field(default_factory=list)
    """Of each document among the inputs."""
    documents: list[_Document] = field(default_factory=list)
    carried: int = 0
    tokens: int = 0

    def add(self, number: int, document: _Document) -> None:
        self.numbers.append(number)
        self.documents.append(document)
        self.carried += number < self.start
        self.tokens += document.size

    @property
    def new(self) -> int:
        return len(self.numbers) - self.carried

    @property
    def first(self) -> int:
        """The count at which the input must reopen."""
        return self.numbers[0] if self.carried else self.start

    def state(self, delivered: int) -> Json:
        bits = sum(1 << (number - self.first) for number in self.numbers[: self.carried])
        return [delivered, self.start - self.first, f"{bits:x}"] if delivered or bits else None


@operator
class PackWhole(Operator):
    """Fits a window of documents at a time, whose last block the next window fills up.

    Its input reopens at the oldest document of the window. Its state is how many of the window's blocks have
    been delivered, how many inputs belong to the previous window, and, as bits in hexadecimal, which of those
    were left over.
    """

    name = "pack"
    kind = Kind.BUFFERING
    length_: int
    eos: Any = "auto"
    """An id or None, once it follows its input."""
    tail: str = "pad"
    pad: int | None = None
    buffer: int = 1000
    mask: Hashable = None
    overlong: str = "raise"
    spares_chats: bool = field(default=False, repr=False)

    def following(self, source: Node) -> "PackWhole":
        if self.eos is not None and self.eos != "auto" and any_windows(source):
            raise ValueError(
                "pack(split=False) needs whole documents, and the windows of token files are none. Leave out "
                "split=False and pass position_ids=True, or read Megatron's files without a length."
            )
        eos = default_eos(source) if self.eos == "auto" else self.eos
        return replace(self, eos=eos, spares_chats=spares_chats(source, self.eos))

    def document(self, item: Any) -> _Document | None:
        """None if there is nothing to pack."""
        ids, labels = labelled(item, self.mask)
        size, end, end_label = len(ids), b"", b""
        is_ended = (self.spares_chats and is_chat(item)) or (size and ids[-1] == self.eos)
        if self.eos is not None and not is_ended:
            size, end = size + 1, np.int64(self.eos).tobytes()
            end_label = _IGNORED if len(ids) and labels[-1] == IGNORED else end
        if size > self.length_:
            if self.overlong == "raise":
                raise ValueError(
                    f"A document of {size} tokens{', with its eos,' if end else ''} cannot fit a block of "
                    f"{self.length_}. Raise the length, or pass overlong='cut' or overlong='skip'."
                )
            size = self.length_ if self.overlong == "cut" else 0
            ids, labels, end, end_label = ids[:size], labels[:size], b"", b""  # It has not ended.
        if not len(ids):
            return None
        # The first label would be predicted from the document before.
        return _Document(size, ids.tobytes() + end, _IGNORED + labels[1:].tobytes() + end_label)

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        torch = await ctx.resources.threads.run(require, "torch", "torch", "pack()")
        delivered, start, text = state or (0, 0, "0")
        window, left_over = _Window(start), int(text, 16)
        source.needed = lambda _: max(0, window.start - source.count) + self.buffer - window.new
        async for documents in source:
            for number, document in enumerate(documents, source.count - len(documents)):
                if document is None or (number < start and not left_over >> number & 1):
                    if not window.numbers:  # Positions of inputs that give nothing must not pile up.
                        window.start = max(window.start, number + 1)
                    continue
                window.add(number, document)
                if window.new >= self.buffer and window.tokens >= self.length_:
                    blocks, following = self._fit(window, number + 1, ended=False)
                    for chunk in self._chunks(window, blocks, delivered, following, source, torch):
                        yield chunk
                    window, delivered = following, 0
            source.forget(min(window.first, source.count))
        if window.numbers:
            blocks, following = self._fit(window, source.count, ended=True)
            for chunk in self._chunks(window, blocks, delivered, following, source, torch):
                yield chunk

    def _fit(self, window: _Window, end: int, ended: bool) -> tuple[list[list[int]], _Window]:
        """The blocks to give, and the next window."""
        sizes, following = [document.size for document in window.documents], _Window(end)
        blocks = best_fit(sizes, self.length_, window.carried)
        if sum(sizes[index] for index in blocks[-1]) < self.length_:
            if not ended:
                for index in sorted(blocks.pop()):
                    following.add(window.numbers[index], window.documents[index])
            elif self.tail == "drop":
                blocks.pop()
        # In the order in which their longest documents came, or else lengths would fall through each window.
        return [sorted(block) for block in sorted(blocks)], following

    def _chunks(
        self,
        window: _Window,
        blocks: list[list[int]],
        delivered: int,
        following: _Window,
        source: Upstream,
        torch: Any,
    ) -> Iterator[Chunk]:
        _, *rest = window.state(1)
        states = [*([count, *rest] for count in range(1, len(blocks))), following.state(0)]
        counts = [window.first] * (len(blocks) - 1) + [following.first]
        step, end = max(1, _CHUNK_TOKENS // self.length_), following.start
        padding = np.full(self.length_, (self.eos or 0) if self.pad is None else self.pad, _INT64).tobytes()
        fillers = padding, _IGNORED * self.length_, np.arange(self.length_, dtype=_INT64).tobytes()
        for first in range(delivered, len(blocks), step):
            some = slice(first, first + step)
            rows = [
                self._row([window.documents[n] for n in block], *fillers, torch) for block in blocks[some]
            ]
            origins: list[Origin] | None = None
            if log := source.origins:
                origins = [flattened(log[window.numbers[n]] for n in block) for block in blocks[some]]
            yield source.output(rows, at(counts[some], states[some]), lambda _: end, origins)

    def _row(
        self, documents: list[_Document], padding: bytes, ignored: bytes, positions: bytes, torch: Any
    ) -> dict[str, Any]:
        """The padding is a document of its own, so it attends to no other."""
        _, ids, labels = zip(*documents, strict=True)
        room = len(padding) - sum(map(len, ids))
        fields = {
            "input_ids": [*ids, padding[:room]],
            "labels": [*labels, ignored[:room]],
            "position_ids": [*(positions[: len(each)] for each in ids), positions[:room]],
        }
        return {
            name: torch.from_numpy(np.ndarray(self.length_, _INT64, bytearray().join(parts)))
            for name, parts in fields.items()
        }

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {
            "length": self.length_,
            "eos": self.eos,
            "tail": self.tail,
            "split": False,
            "buffer": self.buffer,
            "overlong": self.overlong,
        } | ({"eos_after_chats": False} if self.spares_chats else {})

    def restate(self, saved: dict[str, Json], may_renumber: bool) -> dict[str, Json]:
        """A run that raises for an overlong document has met none yet."""
        return {**saved, "overlong": self.overlong} if saved.get("overlong") == "raise" else saved


@display.arguments.register
def _arguments(stage: PackWhole) -> dict[str, Any]:
    return {**display.field_values(stage), "split": False}


@operator
class WholeDocuments(Prepare):
    whole: PackWhole = field(kw_only=True)

    def following(self, source: Node) -> "WholeDocuments":
        return replace(self, whole=self.whole.following(source))

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        return replace(self.step_of(partial(self.fn, self.whole), ctx, seed), concurrency=None)

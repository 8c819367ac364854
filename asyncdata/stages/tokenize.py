"""Text into token ids."""

import copy
import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np

from asyncdata import checks
from asyncdata.errors import brief
from asyncdata.order.randomness import Ints
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.segment import seeded_step
from asyncdata.pipeline.skip import OnError
from asyncdata.runtime.executor import Step
from asyncdata.runtime.functions import is_async
from asyncdata.runtime.seeds import Seed
from asyncdata.stages.chat import ChatTemplate, conversation_in
from asyncdata.stages.map import Map
from asyncdata.stages.masks import CHAT_MASK, LOSS_MASKS, chat_mask_of
from asyncdata.stages.row_fields import get_field, id_array, token_ids, with_field

_ROWS = (dict, tuple, list, Mapping)
_PROBE = " The QUICK, naïve fox's 1234567 words:\n\t東京  ﬁn."
"""Its ids are in the fingerprint, to notice changed rules over an unchanged vocabulary. Never change it."""
_EOS_NAMES = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
)
"""What models call the special token that ends a text. A `tokenizers.Tokenizer` does not say which it is."""


def tokenize(
    tokenizer: Any,
    *,
    field: Hashable = "text",
    into: Hashable = None,
    special_tokens: bool = True,
    concurrency: int | None = None,
    on_error: OnError = "raise",
) -> Stage[Any, Any]:
    """Turn each text into a NumPy array of int64 ids, without truncation or padding.

    A list of messages goes through the tokenizer's chat template, and gives a row with `input_ids` and
    `assistant_masks`, so that only the assistant's tokens are learned.

    Args:
        tokenizer: One from `tokenizers` or transformers, which is given many texts at once, or a function
            from one text to its ids. A state notices a change of the former, but not of a function.
        field: Where a row has its text. Plain strings need none. A row without `text` gives its `messages`.
        into: Give a copy of each row with the ids in this field, instead of the ids alone. A chat's mask
            is named after it: `chosen_input_ids` and `chosen` give `chosen_assistant_masks`.
        special_tokens: Whether the tokenizer adds its own, such as `[CLS]`. Those that a text already
            begins or ends with, as after a chat template, are not added again.
        concurrency: The most calls in flight. The default is 2 for `tokenizers`, and otherwise 1.
        on_error: "raise", or a `Skip`.
    """
    encoder = _encoder(tokenizer, bool(special_tokens))
    concurrency = (
        encoder.concurrency if concurrency is None else checks.whole("tokenize's concurrency", concurrency)
    )
    return Stage(
        Tokenize.checked(
            encoder, {"field": field, "into": into, "concurrency": concurrency, "on_error": on_error}
        )
    )


@dataclass(frozen=True)
class _Encoder:
    """Encodes a list of texts, in the way of the tokenizer's library."""

    tokenizer: Any
    special_tokens: bool
    encode: Callable[[Any, list[str], bool], list[Ints]]

    def __call__(self, texts: list[str]) -> list[Ints]:
        return self.encode(self.tokenizer, texts, self.special_tokens)

    def without_doubles(self, found: list[Ints]) -> list[Ints]:
        """Take the added special tokens off again where a text has brought its own."""
        before, after = self._added
        return [_without_doubles(ids, before, after) for ids in found] if before or after else found

    @cached_property
    def _added(self) -> tuple[list[int], list[int]]:
        """The ids that it puts before and after every text."""
        if self.encode is _with_function or not self.special_tokens:
            return [], []
        for text in chain([_PROBE], _vocabulary(self.tokenizer)):
            with suppress(Exception):  # As in `digest`.
                bare, full = self.encode(self.tokenizer, [text], False)[0].tolist(), self([text])[0].tolist()
                for start in range(len(full) - len(bare) + 1):
                    if bare and full[start : start + len(bare)] == bare:
                        return full[:start], full[start + len(bare) :]
        return [], []

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @property
    def concurrency(self) -> int:
        """With `tokenizers`, one call's arrays are made while another call encodes."""
        return 2 if self.encode in (_with_tokenizers, _with_tokenizers_before_1) else 1

    @property
    def has_vocabulary(self) -> bool:
        return self.encode is not _with_function

    @cached_property
    def eos(self) -> int | None:
        """The id that ends a document, if it has one."""
        if self.encode is _with_transformers:
            return None if (eos := self.tokenizer.eos_token_id) is None else int(eos)
        is_old = self.encode is _with_tokenizers_before_1
        added = (self.tokenizer.get_added_tokens_decoder() if is_old else self.tokenizer.added_tokens).items()
        found = {each.content: int(n) for n, each in added if each.special and each.content in _EOS_NAMES}
        if len(found) > 1:
            raise ValueError(
                f"The tokenizer has several tokens that may end a document: {found}. Pass pack the one to "
                "use as eos=, or eos=None for no separator."
            )
        return next(iter(found.values()), None)

    @property
    def needs_eos(self) -> bool:
        """Whether it has one, and itself puts neither that before a text nor any token after it."""
        before, after = self._added
        return not after and self.eos is not None and self.eos not in before

    @cached_property
    def digest(self) -> str | None:
        if self.encode is _with_function:
            return None
        try:
            probe = self([_PROBE])[0].tolist()
        except Exception:  # A vocabulary without an unknown token may refuse it.
            probe = None
        # The JSON of `[sorted(vocabulary.items()), probe]`. So many tuples would be slow to sort and to
        # write, and would set off a full garbage collection.
        vocabulary = self.tokenizer.get_vocab()
        pairs = [f"[{encode_basestring_ascii(token)}, {vocabulary[token]}]" for token in sorted(vocabulary)]
        text = f"[[{', '.join(pairs)}], {json.dumps(probe)}]"
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _vocabulary(tokenizer: Any) -> Iterator[str]:
    """Only looked up if it is needed, since that takes long."""
    yield from sorted(tokenizer.get_vocab())


def _without_doubles(ids: Ints, before: list[int], after: list[int]) -> Ints:
    head, tail = len(before), len(after)
    start, stop = 0, len(ids)
    if head and stop >= 2 * head + tail and ids[head : 2 * head].tolist() == before:
        start = head
    if tail and stop - start >= head + 2 * tail and ids[-2 * tail : -tail].tolist() == after:
        stop -= tail
    return ids if stop - start == len(ids) else ids[start:stop]


def _encoder(tokenizer: Any, special_tokens: bool) -> _Encoder:
    packages = {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}
    # Each is copied, so that neither side's later settings reach the other.
    if "transformers" in packages and hasattr(tokenizer, "get_vocab"):
        return _Encoder(copy.deepcopy(tokenizer), special_tokens, _with_transformers)
    if "tokenizers" in packages:
        if hasattr(tokenizer, "no_truncation"):
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return _Encoder(tokenizer, special_tokens, _with_tokenizers_before_1)
        compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        return _Encoder(compiled, special_tokens, _with_tokenizers)
    if not callable(tokenizer) or is_async(tokenizer):
        raise TypeError(
            f"tokenize needs a loaded tokenizer or a plain function from text to ids, not {brief(tokenizer)}."
        )
    return _Encoder(tokenizer, special_tokens, _with_function)


def _with_function(fn: Any, texts: list[str], special_tokens: bool) -> list[Ints]:
    return [id_array(token_ids(getattr(ids, "ids", ids))) for ids in map(fn, texts)]


def _with_tokenizers(tokenizer: Any, texts: list[str], special_tokens: bool) -> list[Ints]:
    found = tokenizer.encode_batch(texts, add_special_tokens=special_tokens, padding=None, truncation=None)
    ids: list[Any] = [np.from_dlpack(each.ids_dlpack) for each in found]
    return ids  # Each is int64, with memory of its own.


def _with_tokenizers_before_1(tokenizer: Any, texts: list[str], special_tokens: bool) -> list[Ints]:
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    return [np.array(each.ids, np.int64) for each in encode(texts, add_special_tokens=special_tokens)]


def _with_transformers(tokenizer: Any, texts: list[str], special_tokens: bool) -> list[Ints]:
    plain = {"truncation": False, "padding": False, "return_attention_mask": False, "verbose": False}
    found = tokenizer(texts, add_special_tokens=special_tokens, **plain)
    return [np.array(ids, np.int64) for ids in found["input_ids"]]


@operator
class Tokenize(Map):
    name = "tokenize"
    fn: _Encoder
    field: Hashable = "text"

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if self.fn.encode is _with_function:
            step = Step(id(self), self.name, lambda item: self._many([item])[0], self.concurrency)
            return seeded_step(self, step, ctx, seed)
        many = partial(self._many, keep_doubles=ctx.all_tokens)
        return Step(id(self), self.name, many, self.concurrency, bulk=True)

    def _many(self, items: list[Any], keep_doubles: bool = False) -> list[Any]:
        if (plain := self._plain_texts(items)) is not None:
            return self._texts(items, keep_doubles, plain)
        chats = [None if type(item) is str else conversation_in(item, self.field) for item in items]
        others = [item for item, chat in zip(items, chats, strict=True) if chat is None]
        found = iter(self._texts(others, keep_doubles, list(map(self._text, others))) if others else ())
        return [
            next(found) if chat is None else self._chat(item, chat)
            for item, chat in zip(items, chats, strict=True)
        ]

    def _plain_texts(self, items: list[Any]) -> list[str] | None:
        """The usual case, without a call for each item: all are strings, or dicts that have one."""
        if set(map(type, items)) == {dict}:
            items = list(map(dict.get, items, repeat(self.field)))
        return items if set(map(type, items)) == {str} else None

    def _chat(self, item: Any, messages: Any) -> dict[Any, Any]:
        ids, mask = self.fn.template.encode(messages, item)
        if self.into is None:
            return {"input_ids": ids, CHAT_MASK: mask}
        if item is not messages and not isinstance(item, Mapping):
            raise TypeError(
                "A tuple has no place for the assistant's mask. Make it a dict, or leave out into=."
            )
        row = {"messages": item} if item is messages else item
        return {**row, self.into: ids, chat_mask_of(self.into): mask}

    def _texts(self, items: list[Any], keep_doubles: bool, texts: list[str]) -> list[Any]:
        found = self.fn(texts)
        if not keep_doubles:
            found = self.fn.without_doubles(found)
        if self.into is None:
            if lost := LOSS_MASKS & set().union(*[item for item in items if type(item) is dict]):
                raise ValueError(
                    f"The ids alone would lose the row's {min(lost)!r}, and every token would be learned. "
                    "Pass into='input_ids' to keep it, or remove that field."
                )
            return found
        rows = ({self.field: item} if isinstance(item, str) else item for item in items)
        return [with_field(row, self.into, ids) for row, ids in zip(rows, found, strict=True)]

    def _text(self, item: Any) -> str:
        text = get_field(item, self.field) if isinstance(item, _ROWS) else item
        if not isinstance(text, str):
            hint = " Decode it first." if isinstance(text, bytes) else ""
            raise TypeError(f"Expected text, not the {type(text).__name__} {brief(text)}.{hint}")
        return text

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {
            "tokenizer": self.fn.digest,
            "special_tokens": self.fn.special_tokens,
            "field": str(self.field),
        } | self._template

    @property
    def _template(self) -> dict[str, Json]:
        """Any row may turn out to have messages."""
        return {"chat_template": digest} if (digest := self.fn.template.digest) else {}

    def restate(self, saved: dict[str, Json], may_renumber: bool) -> dict[str, Json]:
        """A state that names no template has used none."""
        return saved if "chat_template" in saved else saved | self._template


@display.arguments.register
def _arguments(stage: Tokenize) -> dict[str, Any]:
    values = {**display.field_values(stage), "fn": stage.fn.tokenizer}
    if stage.concurrency == stage.fn.concurrency:
        del values["concurrency"]
    return values if stage.fn.special_tokens else {**values, "special_tokens": False}

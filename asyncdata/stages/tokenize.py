"""Text into token ids."""

import copy
import hashlib
import json
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from itertools import accumulate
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
from asyncdata.pipeline.segment import Seed
from asyncdata.pipeline.skip import OnError
from asyncdata.runtime.functions import is_async
from asyncdata.runtime.tasks import Step
from asyncdata.stages.id_arrays import cut, joined
from asyncdata.stages.map import Map
from asyncdata.stages.padding import id_array
from asyncdata.stages.rows import get_field, token_ids, with_field

_ROWS = (dict, tuple, list, Mapping)
_PROBE = " The QUICK, naïve fox's 1234567 words:\n\t東京  ﬁn."
"""Its ids are in the fingerprint, to notice changed rules over an unchanged vocabulary. Never change it."""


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

    Args:
        tokenizer: One from `tokenizers` or transformers, which is given many texts at once, or a function
            from one text to its ids. A state notices a change of the former, but not of a function.
        field: Where a row has its text. Plain strings need none.
        into: Give a copy of each row with the ids in this field, instead of the ids alone.
        special_tokens: Whether the tokenizer adds its own, such as `[CLS]`.
        concurrency: The most calls in flight. The default is 2 for `tokenizers`, and otherwise 1.
        on_error: "raise", or a `Skip`.
    """
    encoder = _encoder(tokenizer, bool(special_tokens))
    concurrency = (
        encoder.concurrency if concurrency is None else checks.whole("tokenize's concurrency", concurrency)
    )
    return Stage(
        _Tokenize.checked(
            encoder, {"field": field, "into": into, "concurrency": concurrency, "on_error": on_error}
        )
    )


class _Function:
    """Encodes a list of texts."""

    concurrency = 1

    def __init__(self, tokenizer: Any, special_tokens: bool) -> None:
        self.tokenizer, self.special_tokens = tokenizer, special_tokens

    def __call__(self, texts: list[str]) -> list[Ints]:
        found = map(self.tokenizer, texts)
        return [id_array(token_ids(getattr(ids, "ids", ids))) for ids in found]

    @cached_property
    def digest(self) -> str | None:
        if type(self) is _Function:
            return None
        try:
            probe = self([_PROBE])[0].tolist()
        except Exception:  # A vocabulary without an unknown token may refuse it.
            probe = None
        text = json.dumps([sorted(self.tokenizer.get_vocab().items()), probe])
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


class _Compiled(_Function):
    """tokenizers from 1.0."""

    concurrency = 2  # One call's arrays are made while the other encodes.

    def __call__(self, texts: list[str]) -> list[Ints]:
        found = self.tokenizer.encode_batch(
            texts, add_special_tokens=self.special_tokens, padding=None, truncation=None
        )
        ids = [np.from_dlpack(each.ids_dlpack) for each in found]
        return cut(joined(ids, ids[0].dtype).astype(np.int64), accumulate(map(len, ids), initial=0))


class _Classic(_Function):
    """tokenizers before 1.0."""

    concurrency = 2

    def __call__(self, texts: list[str]) -> list[Ints]:
        encode = getattr(self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch)
        return [
            np.array(each.ids, np.int64) for each in encode(texts, add_special_tokens=self.special_tokens)
        ]


class _Transformers(_Function):
    def __call__(self, texts: list[str]) -> list[Ints]:
        plain = {"truncation": False, "padding": False, "return_attention_mask": False, "verbose": False}
        found = self.tokenizer(texts, add_special_tokens=self.special_tokens, **plain)
        return [np.array(ids, np.int64) for ids in found["input_ids"]]


def _encoder(tokenizer: Any, special_tokens: bool) -> _Function:
    packages = {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}
    # Each is copied, so that neither side's later settings reach the other.
    if "transformers" in packages and hasattr(tokenizer, "get_vocab"):
        return _Transformers(copy.deepcopy(tokenizer), special_tokens)
    if "tokenizers" in packages:
        if hasattr(tokenizer, "no_truncation"):
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return _Classic(tokenizer, special_tokens)
        return _Compiled(tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer, special_tokens)
    if not callable(tokenizer) or is_async(tokenizer):
        raise TypeError(
            f"tokenize needs a loaded tokenizer or a plain function from text to ids, not {brief(tokenizer)}."
        )
    return _Function(tokenizer, special_tokens)


@operator
class _Tokenize(Map):
    name = "tokenize"
    fn: _Function
    field: Hashable = "text"

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if type(self.fn) is _Function:
            return Step(id(self), self.name, lambda item: self._many([item])[0], self.concurrency)
        return Step(id(self), self.name, self._many, self.concurrency, bulk=True)

    def _many(self, items: list[Any]) -> list[Any]:
        found = self.fn([self._text(item) for item in items])
        if self.into is None:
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
        }


@display.arguments.register
def _arguments(stage: _Tokenize) -> dict[str, Any]:
    values = {**display.field_values(stage), "fn": stage.fn.tokenizer}
    if stage.concurrency == stage.fn.concurrency:
        del values["concurrency"]
    return values if stage.fn.special_tokens else {**values, "special_tokens": False}

"""A conversation into token ids through a chat template, and which of them are the assistant's."""

import hashlib
import json
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from asyncdata.errors import brief
from asyncdata.order.randomness import Ints

Messages: TypeAlias = list[dict[str, Any]]
_Spans: TypeAlias = list[tuple[int, int]]
"""Where each of the assistant's turns begins and ends in the text."""

_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MARKER = "\ue000reply\ue001"
_TAIL = 64
"""How many characters or tokens at the end of a turn are searched for the token that ends it."""
_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_TODAY = datetime(2025, 1, 1)
"""For templates that write the date. The real one could change a document's length before a resume."""

_ADD_TAGS = (
    "Put {% generation %} and {% endgeneration %} round the assistant's part of tokenizer.chat_template"
)


def conversation_in(item: Any, field: Hashable) -> Any:
    """The item's messages, or None if it is no conversation."""
    value: Any
    if isinstance(item, Mapping):
        value = item.get(field)
        value = item.get("messages") if value is None and field == "text" else value
    elif isinstance(item, list | tuple) and isinstance(field, int):
        value = item[field] if -len(item) <= field < len(item) else None
    else:
        value = item
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return value if is_list and len(value) and isinstance(value[0], Mapping) else None


class ChatTemplate:
    """That of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @property
    def digest(self) -> str | None:
        if not (template := getattr(self._tokenizer, "chat_template", None)):
            return None
        text = json.dumps(
            [template, getattr(self._tokenizer, "special_tokens_map", None)], sort_keys=True, default=str
        )
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def encode(self, conversation: Any, row: Any) -> tuple[Ints, Ints]:
        """The ids and the mask. The tokenizer adds only an EOS, to a chat that the template leaves open."""
        tokenizer = self._tokenizer
        if not getattr(tokenizer, "chat_template", None):
            raise TypeError(
                "Messages need a transformers tokenizer with a chat_template, and this one has none. "
                "Set tokenizer.chat_template, or load the tokenizer of the model's chat variant."
            )
        if not getattr(tokenizer, "is_fast", False):
            raise TypeError("Only a fast tokenizer tells which tokens are the assistant's. Load that kind.")
        messages, tools = _checked(conversation), _tools(row)
        template = _with_fixed_date(tokenizer.get_chat_template(None, tools))
        apply = partial(tokenizer.apply_chat_template, tools=tools, chat_template=template)
        if _TAG.search(template):
            tagged = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
            found = apply(messages, return_dict=True, **tagged)
            ids, mask = found["input_ids"], np.array(found["assistant_masks"], np.int64)
            ended = self._is_ended(tokenizer.decode(ids[-_TAIL:]))
        else:
            ids, mask, ended = self._derived(messages, partial(apply, tokenize=False), template)
        ends_with_reply = messages[-1]["role"] == "assistant"
        is_empty = not mask.any() and (ended or not ends_with_reply or messages[-1]["content"] != "")
        if is_empty or (mask.all() and any(each["role"] != "assistant" for each in messages)):
            raise ValueError(
                f"The chat template gives the assistant {'all' if mask.any() else 'none'} of this "
                f"conversation's tokens. {_ADD_TAGS}, and round nothing else."
            )
        if not ended:
            if tokenizer.eos_token_id is None:
                raise ValueError(
                    "The chat template writes no special token at the end of a turn, and the tokenizer has "
                    "no EOS, so the model would not learn to stop. Set tokenizer.eos_token."
                )
            ids, mask = [*ids, tokenizer.eos_token_id], np.append(mask, int(ends_with_reply))
        return np.array(ids, np.int64), mask

    def _derived(
        self, messages: Messages, render: Callable[..., str], template: str
    ) -> tuple[Any, Ints, bool]:
        """The ids, the mask and whether the chat is ended. Without tags, transformers' mask is all zeros."""
        text = render(messages)
        ways: list[Callable[..., _Spans | None]] = [_by_prefixes, partial(_by_markers, self._end_of_turn)]
        if "add_generation_prompt" not in template:  # Prefixes would take in the header of each turn.
            ways.reverse()
        else:
            ways.append(partial(_by_prompts, self._tokenizer.eos_token or ""))
        for way in ways:
            with suppress(Exception):  # A template may refuse a part of a conversation, in any way.
                if spans := way(messages, render, text):
                    break
        else:
            raise ValueError(
                "The chat template rewrites the assistant's turns, so it is unclear which tokens to learn. "
                f"{_ADD_TAGS}, or make a conversation of each turn."
            )
        plain = {"truncation": False, "padding": False, "return_attention_mask": False, "verbose": False}
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, **plain)
        last = text[slice(*spans[-1])] if messages[-1]["role"] == "assistant" else text
        mask = _overlapping(found["offset_mapping"], [self._with_stop(text, *span) for span in spans], text)
        return found["input_ids"], mask, self._is_ended(last)

    def _with_stop(self, text: str, start: int, stop: int) -> tuple[int, int]:
        """A turn without a token of its own to end it is ended by the one that opens the next."""
        following = None if self._is_ended(text[start:stop]) else self._end_of_turn.match(text, stop)
        return start, following.end() if following else stop

    def _is_ended(self, text: str) -> bool:
        """Whether it has a special token after its last word."""
        tail = text[-_TAIL:]
        ends = [found.end() for found in self._end_of_turn.finditer(tail)]
        return bool(ends) and not any(map(str.isalnum, tail[ends[-1] :]))

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, special)) or '(?!)'})")


def _checked(conversation: Any) -> Messages:
    """Without the nulls that a table gives a message for the fields of others."""
    messages = []
    for message in conversation:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise TypeError(f"A message must be a dict with 'role' and 'content', not {brief(message)}.")
        if message.get("content") is None and not message.get("tool_calls"):
            raise TypeError(f"A message must have 'content' or 'tool_calls', unlike {brief(message)}.")
        if message["role"] == "assistant" and message.get("weight") not in (None, 1):
            raise ValueError(
                "Every turn of the assistant is learned, whatever its 'weight'. Remove that field."
            )
        messages.append(
            {key: value for key, value in message.items() if value is not None or key == "content"}
        )
    if "assistant" not in (roles := dict.fromkeys(message["role"] for message in messages)):
        raise ValueError(
            f"No message has the role 'assistant', so nothing would be learned. The roles are {list(roles)}. "
            "Rename the role, or leave the conversation out."
        )
    return messages


def _tools(row: Any) -> list[Any] | None:
    tools = row.get("tools") if isinstance(row, Mapping) else None
    if tools is None or not len(tools):
        return None
    return list(json.loads(tools) if isinstance(tools, str) else tools)


def _with_fixed_date(template: str) -> str:
    return _DATE.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)


def _turns(messages: Messages) -> list[int]:
    return [number for number, message in enumerate(messages) if message["role"] == "assistant"]


def _by_prefixes(messages: Messages, render: Callable[..., str], text: str) -> _Spans | None:
    """A turn is what its message adds to the prompt for it, if later messages leave both as they are."""
    spans = []
    for turn in _turns(messages):
        prompt = render(messages[:turn], add_generation_prompt=True)
        answered = render(messages[: turn + 1]) if messages[turn + 1 :] else text
        if not (text.startswith(answered) and answered.startswith(prompt) and answered != prompt):
            return None
        spans.append((len(prompt), len(answered)))
    return spans


def _by_markers(
    end_of_turn: re.Pattern[str], messages: Messages, render: Callable[..., str], text: str
) -> _Spans | None:
    """A turn is its content and what ends it, if the text is the same with a marker for each content.

    That holds for templates that treat the last turn apart, as by moving the system's message there.
    """
    turns, marked = _turns(messages), list(messages)
    for turn in turns:
        if any(
            messages[turn].get(key) for key in ("tool_calls", "reasoning_content", "reasoning", "thinking")
        ):
            return None
        marked[turn] = {**messages[turn], "content": _MARKER}
    before, *pieces = render(marked).split(_MARKER)
    if len(pieces) != len(turns) or not text.startswith(before):
        return None
    spans, start = [], len(before)
    for turn, piece in zip(turns, pieces, strict=True):
        content = messages[turn]["content"]
        forms = content, content.strip(), content.lstrip(), content.rstrip()
        written = next((form for form in forms if text.startswith(form + piece, start)), None)
        special = end_of_turn.match(piece)
        ending = special[0] if special else render(marked[: turn + 1]).rpartition(_MARKER)[2]
        if written is None or not piece.startswith(ending):
            return None
        spans.append((start, start + len(written) + len(ending)))
        start += len(written) + len(piece)
    return spans if start == len(text) else None


def _by_prompts(eos: str, messages: Messages, render: Callable[..., str], text: str) -> _Spans | None:
    """As `_by_prefixes`, for templates that put more round the last turn than round the others.

    Only what holds nothing of the message may be missing from an earlier turn: what comes before any content,
    such as an empty `<think></think>`, or the EOS that closes the whole chat.
    """
    spans = []
    for turn in _turns(messages):
        prompt = render(messages[:turn], add_generation_prompt=True)
        answered = render(messages[: turn + 1])
        marked = render([*messages[:turn], {"role": "assistant", "content": _MARKER}])
        if not (_MARKER in marked and all(each.startswith(prompt) for each in (text, answered, marked))):
            return None
        start = len(prompt)
        added, opening = answered[start:], marked[start:].partition(_MARKER)[0]
        forms = added, added.removeprefix(opening), added.rstrip().removesuffix(eos)
        written = next((form for form in forms if form and text.startswith(form, start)), None)
        if written is None:
            return None
        spans.append((start, start + len(written)))
    return spans


def _overlapping(offsets: list[tuple[int, int]], spans: _Spans, text: str) -> Ints:
    """1 for each token that has a character in one of the spans."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(starts), np.int64)
    for start, stop in spans:
        inside = np.flatnonzero((ends > start) & (starts < stop))
        # The next turn's first token may have swallowed the space before it.
        if len(inside) and ends[inside[-1]] > stop and text[starts[inside[-1]] : stop].isspace():
            inside = inside[:-1]
        mask[inside] = 1
    return mask

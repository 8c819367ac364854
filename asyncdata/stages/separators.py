"""What the stages before `pack` tell of where its documents end."""

from collections.abc import Iterator
from typing import Any

from asyncdata.formats import Tokens
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, Part
from asyncdata.sources.items import Items
from asyncdata.sources.records import Records
from asyncdata.stages.masks import CHAT_MASK
from asyncdata.stages.tokenize import Tokenize

_IN_ORDER = frozenset({"take", "skip", "repeat", "concat"})
_UNCHANGED = _IN_ORDER | {"shuffle", "filter", "split", "mix"}
"""The stages that give their inputs as they are."""


def tokenizers_before(node: Node) -> Iterator[Tokenize]:
    """The last `tokenize` of each branch, unless its documents have been packed since."""
    if isinstance(node.operator, Tokenize):
        yield node.operator
    elif node.operator.name != "pack":
        for each in node.inputs:
            yield from tokenizers_before(each)


def default_eos(source: Node) -> int | None:
    """The tokenizers' own, unless they all add it. Ids from elsewhere have no say."""
    encoders = [stage.fn for stage in tokenizers_before(source) if stage.fn.has_vocabulary]
    if not any(encoder.needs_eos for encoder in encoders):
        return None
    if len(found := {encoder.eos for encoder in encoders}) > 1:
        raise ValueError(
            f"The tokenizers before pack disagree on the id that ends a document: {sorted(found, key=str)}. "
            "Pass pack the one to use as eos=, or eos=None for no separator."
        )
    if any_windows(source):
        raise ValueError(
            "pack would put the tokenizer's EOS after each window of the token files too, in the middle of "
            "their documents. Pack each branch before they are combined, or pass eos=None for no separator."
        )
    return found.pop()


def spares_chats(source: Node, eos: Any) -> bool:
    """Whether chats may come, and get no default separator, as their template has ended them."""
    has_template = any(stage.fn.template.digest for stage in tokenizers_before(source))
    return eos == "auto" and has_template and default_eos(source) is not None


def is_chat(item: Any) -> bool:
    """Whether a row came from a chat template, which has ended it as the model expects."""
    return type(item) is dict and CHAT_MASK in item


def gives_windows(node: Node) -> bool:
    """Whether its items are all cut from token files, with no regard for documents."""
    if not node.inputs:
        format = _format_of(node.operator)
        return isinstance(format, Tokens) and format.length is not None
    return _is_among(node.operator, _UNCHANGED) and all(map(gives_windows, node.inputs))


def any_windows(node: Node) -> bool:
    """Whether some of its items may be such windows."""
    if not node.inputs:
        return gives_windows(node)
    remakes = isinstance(node.operator, Tokenize) or node.operator.name == "pack"
    return not remakes and any(map(any_windows, node.inputs))


def keeps_order(node: Node) -> bool:
    """Whether each of those windows goes on where the one before ended, up to the end of a file."""
    stage = node.operator
    if node.inputs:
        in_order = _is_among(stage, _IN_ORDER) and getattr(stage, "every", 1) == 1
        return in_order and all(map(keeps_order, node.inputs))
    if isinstance(stage, Items):  # Lanes take its items in turn.
        return False
    return not (stage.random or (getattr(stage, "interleave", None) or 1) > 1 or _format_of(stage).overlap)


def _is_among(stage: Operator, names: frozenset[str]) -> bool:
    return stage.name in names or stage.kind is Kind.TRANSPARENT or isinstance(stage, Part)


def _format_of(source: Operator) -> Any:
    if isinstance(source, Items) and isinstance(source.data, Records):
        source = source.data._read
    format: Any = getattr(source, "format", None)
    while hasattr(format, "inner"):
        format = format.inner
    return format

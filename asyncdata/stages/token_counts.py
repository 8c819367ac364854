"""How many tokens the items of a pipeline have, where one of its stages or formats makes token ids."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from asyncdata.formats import Tokens
from asyncdata.pipeline.node import Node
from asyncdata.sources.records import Records


def token_counter(node: Node) -> Callable[[Any], int] | None:
    """A function of an item, which gives 0 if later stages have turned the ids into something else."""
    makers = [stage for stage in node.operators() if stage.name in ("tokenize", "pack")]
    if not (makers or any(isinstance(each, Tokens) for each in _formats(node))):
        return None
    into = getattr(makers[-1], "into", None) if makers else None
    return partial(_count, "input_ids" if into is None else into)


def tokens_of_each(node: Node) -> int:
    """The tokens of every item, if that is known without looking at one, or else 0."""
    lengths = {
        each.length if isinstance(each, Tokens) and each.tail == "drop" else 0 for each in _formats(node)
    }
    return (lengths.pop() or 0) if len(lengths) == 1 else 0


def _formats(node: Node) -> Iterator[Any]:
    for source in node.sources():
        data = getattr(source, "data", None)
        yield getattr(data._read if isinstance(data, Records) else source, "format", None)


def _count(field: Hashable, item: Any) -> int:
    ids = item.get(field) if isinstance(item, dict) else item
    return len(ids) if getattr(ids, "ndim", 0) == 1 else 0  # type: ignore[arg-type]

"""Says how two pipelines differ. A fingerprint is `[name, arguments, *inputs]`."""

import json

from asyncdata.errors import brief
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.segment import Batcher


def fingerprint_of(node: Node) -> Json:
    return json.loads(json.dumps(node.describe()))


def batch_sizes(node: Node) -> list[int]:
    return [stage.size for stage in node.operators() if isinstance(stage, Batcher)]


def difference(there: Json, here: Json, where: str, this: str = "here") -> str | None:
    """The first difference between two pipelines, if any. `where` and `this` say where each is."""
    if there == here:
        return None
    if _outline(there) != _outline(here):
        return f"it is {_outline(there)} {where}, and {_outline(here)} {this}"
    name, theirs, *their_inputs = there
    _, ours, *our_inputs = here
    for their_input, our_input in zip(their_inputs, our_inputs, strict=True):
        if found := difference(their_input, our_input, where, this):
            return found
    key = next(key for key in {**theirs, **ours} if theirs.get(key, ...) != ours.get(key, ...))
    return f"{name}'s {key} is {brief(theirs.get(key))} {where}, and {brief(ours.get(key))} {this}"


def _outline(fingerprint: Json) -> str:
    name, _, *inputs = fingerprint
    if len(inputs) == 1:
        return f"{_outline(inputs[0])} | {name}"
    return f"{name}({', '.join(map(_outline, inputs))})" if inputs else str(name)

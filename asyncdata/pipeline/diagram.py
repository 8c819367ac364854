"""A pipeline as a picture, for notebooks."""

import html

from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Part

_ROW = "display:flex;align-items:center;gap:.4em;flex-wrap:wrap"
_BRANCHES = (
    "display:flex;flex-direction:column;align-items:flex-end;gap:.4em;border-right:1px solid;padding:.3em"
)
_BOX = "border:1px solid;border-radius:.3em;padding:.2em .5em"


def diagram(node: Node) -> str:
    return f'<div style="{_ROW}">{_chain(node)}</div>'


def _chain(node: Node) -> str:
    if isinstance(node.operator, Part):
        return _chain(node.inputs[0])
    box = f'<code style="{_BOX}">{html.escape(repr(node.operator))}</code>'
    if node.operator.branches:
        return f'<div style="{_BRANCHES}">{"".join(map(diagram, node.inputs))}</div>&rarr;{box}'
    return "&rarr;".join([*map(_chain, node.inputs), box])

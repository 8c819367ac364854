"""Estimates how many separate places of the data a batch draws on, and says what would raise that.

A place is a run of up to `PLACE_RECORDS` records that are read one after another, from one file or block.
`read` counts its places and how many it has open. The stages after it tell from how wide a window of its
records a batch is drawn, and the expected number of places follows.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind
from asyncdata.pipeline.segment import Batcher
from asyncdata.runtime.metrics import PLACE_RECORDS, Meters, Stopwatch
from asyncdata.sources.items import Items
from asyncdata.sources.read import Read
from asyncdata.sources.row_batches import RowBatches
from asyncdata.stages.mix import Mix
from asyncdata.stages.take import shuffles

_JUDGED = 256
"""A shuffle is weak if so many samples in a row draw on under half as many places, whatever the batch."""


class Quality(NamedTuple):
    samples: int
    places: int
    advice: str | None


class _Draw(NamedTuple):
    """How a batch is drawn from a stage's output."""

    items: float
    window: float
    """They are spread over so many consecutive ones."""
    buffer: float = 0
    """How many of the stage's outputs later shuffles hold."""
    repeated: bool = False
    """The window may reach over several passes."""
    weight: float = 1
    """The share of all batches that are drawn so."""


def quality_of(root: Node, stopwatch: Stopwatch, global_batch: int | None) -> Quality | None:
    """None until a source has given something."""
    meters, lanes = stopwatch.meters, stopwatch.all_lanes
    node, samples = _samples(root, meters)
    merged = 1.0
    if global_batch and node is not root:  # A rank's run of a step is cut evenly, and may cross lanes.
        run = global_batch / stopwatch.world_size
        samples = run / math.ceil(run / samples)
        merged = max(1, samples * lanes / global_batch)

    def draws(count: float) -> list[tuple[Node, _Draw]]:
        return list(_draws(node, _Draw(count / merged, count / merged), meters))

    if not (found := draws(samples)):
        return None
    places = merged * sum(draw.weight * _places(source, draw, meters, lanes) for source, draw in found)
    weak = [
        (draw.items - count, ways)
        for source, draw in draws(_JUDGED)
        if (count := _places(source, draw, meters, lanes)) < draw.items / 2
        and (ways := _ways(source, draw, meters, lanes))
    ]
    advice = f"The shuffle is weak. To improve it, {', or '.join(max(weak)[1])}." if weak else None
    return Quality(max(1, round(samples)), max(1, round(places)), advice)


def _samples(root: Node, meters: Meters) -> tuple[Node, float]:
    """The stage whose outputs are batched, and how many make a batch."""
    node = root
    while len(node.inputs) == 1 and node.operator.name != "unbatch":
        if isinstance(node.operator, Batcher) or node.operator.name == "bucket":
            return node.inputs[0], _ratio(node, node.inputs[0], meters) or 1
        node = node.inputs[0]
    return root, _JUDGED


def _ratio(node: Node, source: Node, meters: Meters) -> float:
    """How many items of one input a stage takes for each output."""
    stage = node.operator
    if isinstance(stage, Batcher):
        return stage.size
    if stage.kind.one_to_one or stage.name in ("shuffle", "repeat", "take", "skip", "zip"):
        return 1
    if isinstance(stage, Mix) and stage.weighted and len(stage.phases) == 1 and not stage.size:
        weights = stage.phases[0].weights  # Counts would include what it holds.
        return weights[node.inputs.index(source)] / sum(weights)
    return meters.of(source).items / max(1, meters.of(node).items)


def _draws(node: Node, draw: _Draw, meters: Meters) -> Iterator[tuple[Node, _Draw]]:
    """What a draw from a stage is for each of its sources."""
    stage = node.operator
    if isinstance(stage, RowBatches):  # Its source counts runs of rows, and no later stage would improve it.
        return
    if not node.inputs and draw.items and meters.of(node).items:
        yield node, draw
    if stage.name == "shuffle":  # An item is delayed by up to twice the buffer.
        buffer = getattr(stage, "buffer", 0)
        draw = draw._replace(window=draw.window + 2 * buffer, buffer=draw.buffer + buffer)
    for source in node.inputs:
        ratio = _ratio(node, source, meters)
        if stage.name == "concat":  # A batch is of one input.
            yield from _draws(source, draw._replace(weight=draw.weight * ratio), meters)
            continue
        items = draw.items if stage.kind is Kind.SELECTING else draw.items * ratio
        window = max(items, draw.window * ratio)
        repeated = draw.repeated or (stage.kind is Kind.REPEATING and draw.buffer > 0)
        yield from _draws(source, _Draw(items, window, draw.buffer * ratio, repeated, draw.weight), meters)


def _is_permuted(source: Node) -> bool:
    return shuffles(source.operator) and not isinstance(source.operator, Read)


def _lane_records(source: Node, meters: Meters) -> float:
    """The length of a lane's pass, once one has ended."""
    meter = meters.of(source)
    return meter.passed / meter.passes if meter.passed else math.inf


def _places(source: Node, draw: _Draw, meters: Meters, lanes: int) -> float:
    if _is_permuted(source):
        return draw.items
    meter = meters.of(source)
    if meter.places:
        length, width = meter.records / meter.places, meter.widths / meter.records
    else:  # Each lane has every n-th item of one sequence.
        length, width = max(1, PLACE_RECORDS / lanes), 1
    # A place lasts for `length` turns of `width` records. One begins every `length` records, so sum the
    # chance of a hit over all the offsets at which a place overlaps the window.
    duration, window = length * width, draw.window
    starts = (np.arange(1000) + 0.5) / 1000 * (duration + window) - duration
    within = (np.minimum(starts + duration, window) - np.maximum(starts, 0)) / width
    chance = draw.items / window
    hit = 1 - (1 - chance) ** np.floor(within) * (1 - chance * (within % 1))
    places = float(hit.mean()) * (duration + window) / length
    total = _lane_records(source, meters)
    if total < math.inf and not draw.repeated:
        places = min(places, total / length * (1 - (1 - min(1, draw.items / total)) ** length))
    return places


def _ways(source: Node, draw: _Draw, meters: Meters, lanes: int) -> list[str]:
    """What would improve it. Nothing if no shuffle was asked for, or if it is a full one."""
    stage, meter = source.operator, meters.of(source)
    total = len(stage.data) / lanes if isinstance(stage, Items) else _lane_records(source, meters)
    holds_lane = draw.buffer >= total
    if not (draw.buffer or shuffles(stage)) or (holds_lane and lanes == 1):
        return []
    ways = [] if holds_lane else ["use a larger shuffle(...)" if draw.buffer else "add shuffle(...)"]
    if stage.name in ("items", "files"):
        return [f"pass shuffle=True to {stage.name}, for a full permutation"]
    if not isinstance(stage, Read):
        return ways
    in_blocks = getattr(stage, "shuffle", False)
    if not meter.divisible:
        ways += [] if shuffles(stage) else ["use read(shuffle=True)"]
        ways += [] if holds_lane else ["raise read's interleave"]
        return [*ways, "write smaller files, or a format that can be read in blocks, such as plain tar"]
    ways.insert(0, "give read a smaller block_size" if in_blocks else "use read(shuffle=True)")
    return [*ways, "permute all records with items(Records(...), shuffle=True)"]

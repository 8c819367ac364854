"""Where a loader's time goes."""

import html
import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from asyncdata.errors import printable
from asyncdata.loader.shuffle_quality import quality_of
from asyncdata.loader.source_stats import SourceStats
from asyncdata.pipeline import display
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator, Part
from asyncdata.runtime.metrics import Meter, Stopwatch, TraceEvent
from asyncdata.sources.records import Records

_NEGLIGIBLE = 0.05
_WORTH_A_WORKER = 0.1
_WIDEST_NAME = 48
_HEADINGS = ("stage", "items", "items/s", "busy s", "waiting s", "skips", "retries")
_SOURCE_HEADINGS = ("source", "items", "tokens", "epochs")


@dataclass(frozen=True)
class StageStats:
    """One stage, over all of this rank's lanes, workers and epochs.

    Attributes:
        stage: Its code.
        items: How many it has given, with those that a resume replayed.
        rate: Those, for each second of the loader's passes.
        busy: The seconds, in an average lane, for which its own work kept the next stage waiting.
        waiting: The seconds, in an average lane, for which it waited for its input.
        skips: What `Skip` has left out.
        retries: Its repeated calls and requests.
        bytes: What it has read from stores or the disk cache.
    """

    stage: str
    items: int
    rate: float
    busy: float
    waiting: float
    skips: int
    retries: int
    bytes: int


@dataclass(frozen=True)
class Stats:
    """It prints as a table. `to_dict` gives plain data.

    Attributes:
        stages: Each source and stage, after its inputs.
        seconds: The time spent within passes.
        starting: The part of it spent waiting for each epoch's first batch.
        waited: The share of the rest for which the training loop waited, from 0 to 1.
        slowdown: By how much, at most, the loader's threads lengthen a step by holding the GIL: 0.2 is a
            fifth. It is None until half a second of steps is measured, under `async for`, and off Linux.
        bytes: What all stages have read.
        bottleneck: The stage that holds the others up, or None if that is the training loop.
        advice: One sentence on that.
        places: About how many separate places of the data a batch draws on, once something has been read.
        samples: How many samples that figure is for: those of a batch, or 256 if nothing is batched.
        shuffle_advice: What would improve the shuffle, if one was asked for and it is weak.
        read_factor: How many times its share of the files' bytes this rank reads.
        read_advice: For each source of which it reads far more than its share, the cause and the way out.
        sources: What each source of a `mix` has given so far. They are the job's wherever `state_dict` is,
            and otherwise this rank's.
    """

    stages: tuple[StageStats, ...]
    seconds: float
    starting: float
    waited: float
    slowdown: float | None
    bytes: int
    bottleneck: str | None
    advice: str
    places: int | None
    samples: int | None
    shuffle_advice: str | None
    read_factor: float
    read_advice: tuple[str, ...]
    sources: tuple[SourceStats, ...]
    _trace: tuple[tuple[str, TraceEvent], ...] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "_trace"}
        rows = {name: list(map(asdict, values[name])) for name in ("stages", "sources")}
        return {**values, **rows, "read_advice": list(self.read_advice)}

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write the last 20,000 chunks and waits as a trace, which Perfetto and `chrome://tracing` open."""
        tracks: dict[tuple[int, str], int] = {}
        events: list[dict[str, Any]] = []
        for name, span in self._trace:
            title = name if span.stage is None else f"lane {span.lane}, {span.stage}: {name}"
            if new := (span.process, title) not in tracks:
                tracks[span.process, title] = len(tracks) + 1
            where = {"pid": span.process, "tid": tracks[span.process, title]}
            if new:
                events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **where})
            times = {"ts": 1e6 * span.start, "dur": 1e6 * (span.end - span.start)}
            events.append({"ph": "X", "name": name, **times, **where})
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)

    def __repr__(self) -> str:
        tables = "\n\n".join(map(_as_text, self._tables()))
        return "\n".join([tables, self._totals(), *map(printable, [*findings(self), self.advice])])

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(html.escape, [self._totals(), *findings(self), self.advice]))
        return f"{''.join(map(_as_html, self._tables()))}<p>{notes}</p>"

    def _tables(self) -> list[list[tuple[str, ...]]]:
        sources: list[tuple[str, ...]] = [
            (
                _shortened(printable(s.source)),
                f"{s.items:,}",
                f"{s.tokens:,}" if s.tokens else "-",
                f"{s.epochs:,.2f}",
            )
            for s in self.sources
        ]
        return [[_HEADINGS, *self._rows()], *([[_SOURCE_HEADINGS, *sources]] if sources else [])]

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                _shortened(printable(s.stage)),
                f"{s.items:,}",
                f"{s.rate:,.0f}",
                f"{s.busy:.2f}",
                f"{s.waiting:.2f}",
                f"{s.skips:,}",
                f"{s.retries:,}",
            )
            for s in self.stages
        ]

    def _totals(self) -> str:
        gil = "" if self.slowdown is None else f" The GIL slowed its steps by up to {self.slowdown:.0%}."
        return (
            f"{self.bytes / 2**20:,.1f} MiB fetched in {self.seconds:.2f} s. The loop waited "
            f"{self.starting:.2f} s for first batches, and {self.waited:.0%} of the rest.{gil}"
        )


def _as_text(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _as_html(rows: list[tuple[str, ...]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in rows[0])
    cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows[1:])
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def findings(stats: Stats) -> list[str]:
    """The lines on the shuffle, and on reading more than a share."""
    places = f"{stats.places:,} separate places" if stats.places and stats.places > 1 else "one place"
    figure = stats.places and f"A batch of {stats.samples:,} draws on about {places} of the data."
    return [line for line in (figure, stats.shuffle_advice, *stats.read_advice) if line]


def stats_of(
    root: Node, stopwatch: Stopwatch, workers: int, global_batch: int | None, sources: tuple[SourceStats, ...]
) -> Stats:
    meters, seconds, slowdown = stopwatch.meters, stopwatch.seconds, stopwatch.stalls.slowdown
    nodes = list({id(node): node for node in root.nodes()}.values())
    wholes = {
        node: node.operator.whole if isinstance(node.operator, Part) else node.operator for node in nodes
    }
    stages: dict[Node, StageStats] = {}
    for node in (node for node in nodes if not isinstance(node.operator, Part)):
        family = [
            each
            for each in nodes
            if each is node
            or (
                isinstance(each.operator, Part)
                and wholes[each] is node.operator
                and (node in each.inputs or each in node.inputs)
            )
        ]
        stages[node] = _stage(node.operator, [meters.of(each) for each in family], seconds, stopwatch.lanes)
    waited = min(1.0, stopwatch.waited / max(seconds - stopwatch.starting, 1e-9))
    slowest = max(stages, key=lambda node: stages[node].busy)
    bottleneck = stages[slowest].stage if waited >= _NEGLIGIBLE else None
    if not seconds:
        advice = "Nothing has run yet."
    elif bottleneck:
        advice = f"The bottleneck is {_shortened(bottleneck)}: {_advice(slowest.operator, workers)}."
    elif not workers and (slowdown or 0.0) >= _WORTH_A_WORKER:
        advice = "The loader keeps up, but its threads may slow the training loop: try Loader(workers=1)."
    else:
        advice = "The bottleneck is the training loop itself, so no option of the loader will help."
    titles = [display.title(wholes[node]) for node in nodes]
    spans = [
        ("wait for a batch" if span.stage is None else titles[span.stage], span)
        for span in meters.events.copy()
    ]
    fetched = sum(stage.bytes for stage in stages.values())
    samples, places, shuffle_advice = quality_of(root, stopwatch, global_batch) or (None, None, None)
    needed, share = (sum(getattr(meters.of(node), name) for node in nodes) for name in ("needed", "share"))
    return Stats(
        tuple(stages.values()),
        seconds,
        stopwatch.starting,
        waited,
        slowdown,
        fetched,
        bottleneck,
        advice,
        places,
        samples,
        shuffle_advice,
        max(1.0, needed / (share or 1)),
        tuple(meters.warnings.values()),
        sources,
        tuple(spans),
    )


def _advice(stage: Operator, workers: int) -> str:
    """What to do if this stage is the bottleneck."""
    more_workers = f"raise Loader(workers=) from {workers}"
    more_lanes = "spread it over Loader(workers=) with as many lanes for each rank"
    store = "for a slow store raise Loader(memory=) or set Transfer(cache_dir=)"
    if stage.name in ("read", "dataset"):
        return f"{store}, and for slow parsing {more_lanes}"
    if stage.name == "items" and isinstance(getattr(stage, "data", None), Records):  # It has no concurrency.
        return f"{store}, or take fewer requests with read(shuffle=True) | shuffle(...)"
    if stage.name == "fetch":
        return "raise its concurrency, or set Transfer(cache_dir=)"
    if getattr(stage, "elastic", False):
        return f"give this rank more cores or smaller images, or for decoders in Python {more_workers}"
    if getattr(stage, "rate", None):  # More workers would multiply it.
        return "raise its rate or its concurrency"
    if isinstance(stage, Mapper) or stage.name == "items":
        return f"raise its concurrency, or for pure Python {more_workers}"
    return more_lanes


def _stage(operator: Operator, parts: list[Meter], seconds: float, lanes: int) -> StageStats:
    """`parts` are the stage and its hidden helpers, in the order that items pass them."""
    busy, items = sum(max(0.0, part.asked - part.waiting) for part in parts), parts[-1].items
    counts = (sum(getattr(part, name) for part in parts) for name in ("skips", "retries", "bytes"))
    return StageStats(
        repr(operator), items, items / (seconds or 1), busy / lanes, parts[0].waiting / lanes, *counts
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_NAME else text[: _WIDEST_NAME - 3] + "..."

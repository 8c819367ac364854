"""Comparing what lanes and ranks find, where they work on the same items."""

import json
from collections.abc import Iterable
from itertools import count

from asyncdata.errors import Error
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.node import Node
from asyncdata.runtime.metrics import Meters

_AUDITED_ITEMS, _AUDITED_STREAMS = 1 << 16, 1024
"""How far back skips are compared. Ranks and lanes go in step, so they are much closer than that."""

_tags = count(1)


class Audit:
    """Compares the lanes and ranks that work on the same items: their skips, and a `stream`'s first items.

    A report is `[stream, start, stop, skipped indexes]`, or `[stream, digest]`.
    """

    def __init__(self, root: Node, meters: Meters) -> None:
        self.tag = next(_tags)
        self._meters = meters
        self._stages = {meters.number(node): node.operator for node in root.nodes()}
        self._streams: dict[str, tuple[list[range], set[int]]] = {}
        """The inputs that have been reported, and those of them that were skipped."""
        self._digests: dict[str, str] = {}

    def take(self) -> list[Json]:
        """This rank's new reports."""
        reports, self._meters.reports = self._meters.reports, []
        return [report for tag, *report in reports if tag == self.tag]

    def compare(self, reports: Iterable[Json]) -> None:
        for report in reports:
            (self._compare_digest if len(report) == 2 else self._compare_skips)(*report)

    def _compare_digest(self, stream: str, digest: str) -> None:
        if self._digests.setdefault(stream, digest) != digest:
            raise Error(
                "A stream is read by several lanes or ranks, which each keep a part, and it gives them "
                "different items, so samples would be lost and repeated. Seed it from the Context, and draw "
                "other random numbers in random_map. Or use split='self' with a function that picks a share."
            )
        if len(self._digests) > _AUDITED_STREAMS:
            del self._digests[next(iter(self._digests))]

    def _compare_skips(self, stream: str, start: int, stop: int, skipped: list[int]) -> None:
        covered, known = self._streams.pop(stream, ([], set()))
        disputed = {*(n for n in known if start <= n < stop)}.symmetric_difference(skipped)
        if culprits := [n for n in disputed if any(n in each for each in covered)]:
            raise Error(
                f"{self._stages[json.loads(stream)[0]]!r} runs on the same items in several ranks or "
                f"lanes, and item {min(culprits)} of its input has failed in some of them only. Skipping "
                "it would lose and repeat other samples. Give the stage retries, or put take, skip and "
                "zip before it and use a world size that divides the lanes."
            )
        oldest = stop - _AUDITED_ITEMS
        touching = [each for each in covered if each.start <= stop and start <= each.stop]
        start, stop = min([start, *(r.start for r in touching)]), max([stop, *(r.stop for r in touching)])
        covered = [*(each for each in covered if each not in touching), range(start, stop)]
        self._streams[stream] = (
            [each[max(0, oldest - each.start) :] for each in covered if each.stop > oldest],
            {n for n in (*known, *skipped) if n >= oldest},
        )
        if len(self._streams) > _AUDITED_STREAMS:
            del self._streams[next(iter(self._streams))]

"""Which inputs of a mapping stage are settled: delivered, dropped or skipped. It is pure.

The stage's state is `mark`, or `[mark, gaps, reach]`:

- every input before `mark` is settled, and the input reopens there;
- `gaps` are the later ones that must not come again;
- before `reach`, every other input has succeeded once, and a later stage relies on that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.node import Locate


@dataclass(slots=True)
class _Link:
    """A place in the chain of skips. Links point forwards, so those before every live position are freed."""

    index: int = -1
    next: "_Link | None" = None


@dataclass(slots=True)
class _Reach:
    value: int


class Completed:
    def __init__(self, state: Json, remember_skips: bool) -> None:
        mark, gaps, reach = state if isinstance(state, list) else (state or 0, [], 0)
        self.mark: int = mark
        self.gaps: frozenset[int] = frozenset(gaps)
        """The gaps that the stage was opened with."""
        self.promised: int = reach
        self.remembers = remember_skips
        self._beyond: frozenset[int] = frozenset()
        self._reach = _Reach(reach)
        self._link = self._newest = _Link()

    def opening(self) -> Callable[[], Json]:
        """The state before anything is settled, for later."""
        locate = self.settle(range(0), [0])
        return lambda: locate(1)[0]

    def skip(self, index: int) -> None:
        if self.remembers:
            link = self._newest.next = _Link(index)
            self._newest = link

    def settle(self, indexes: Sequence[int], used: Sequence[int]) -> Locate:
        """Settle inputs, in this order. The k-th output stands after `used[k - 1]` of them."""
        locate = partial(_locate, self.mark, self._beyond, indexes, used, self.gaps, self._link, self._reach)
        self.mark, self._beyond = _advance(self.mark, self._beyond, indexes)
        self._link = self._newest
        if self.remembers:
            self._reach.value = max(self._reach.value, self.mark)
        return locate


def relaxed(state: Json, keep_gaps: bool) -> Json:
    """An state that promises nothing about later inputs."""
    if not isinstance(state, list):
        return state
    return [state[0], state[1], 0] if keep_gaps else state[0]


def _advance(mark: int, beyond: frozenset[int], indexes: Sequence[int]) -> tuple[int, frozenset[int]]:
    if isinstance(indexes, range):  # In order.
        return mark + len(indexes), beyond
    settled = {*beyond, *indexes}
    while mark in settled:
        settled.remove(mark)
        mark += 1
    return mark, frozenset(settled)


def _locate(
    mark: int,
    beyond: frozenset[int],
    indexes: Sequence[int],
    used: Sequence[int],
    old_gaps: frozenset[int],
    link: _Link,
    reach: _Reach,
    k: int,
) -> tuple[Json, int]:
    mark, beyond = _advance(mark, beyond, indexes[: used[k - 1]])
    limit = reach.value  # Read before the chain, which another thread extends first.
    gaps = {*beyond, *old_gaps}
    while link.next:
        link = link.next
        gaps.add(link.index)
    later = sorted(index for index in gaps if index >= mark)
    return ([mark, later, limit] if later or limit > mark else mark), mark

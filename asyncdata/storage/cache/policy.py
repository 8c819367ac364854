"""What a full cache gives up for new data. Nothing here does I/O or reads a clock.

Training reads all of its data once an epoch, so whichever part is kept gets the same hits, and replacing an
entry before its next read only loses one. A full cache therefore turns new data away, until it has evidence
that entries are no longer read. In any order of epochs, a whole epoch lies between the first and the third
read of a byte. So when a byte is missed for the third time, entries unused since the first are idle.

Such evidence evicts only in proportion to its own bytes. A footer or a validation set, which is read many
times in an epoch, thus gets its room without costing the rest theirs.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from asyncdata.storage.cache.entries import BLOCK

_LEVELS, _SLOTS, _THINNING = 5, 512, 16
"""Each level samples one in `_THINNING` of the blocks of the level before. Up to some 30 million blocks, a
level remembers its sample from one epoch to the next."""
GHOSTS = _LEVELS * _SLOTS
_WAYS = 4
"""A ghost may take any of so many slots. With one, two blocks could displace each other in every epoch."""
_MARGIN = 2
"""Makes up for the blocks that found no slot of their own, and were forgotten."""
_MOST_MISSED = 3 * BLOCK
"""When so much of a block is missed without its watched byte, that byte is no longer read."""
_MUCH_LONGER = 8
"""Such a read moves the watch. A short one may be a look at a header, which comes often in an epoch."""
PAGE = 4096
_EVICTED_AT_ONCE = 16
"""One in so many of a subfolder's entries may go together, since listing them is costly."""


class Ghost(NamedTuple):
    """A block that was missed. One byte of it is watched, as the edges of ranges differ by epoch."""

    tag: int = 0
    offset: int = 0
    length: int = 0
    """Of the read that the watched byte was chosen from."""
    missed: int = 0
    """The bytes of the block that were missed since the watched one."""
    latest: int = 0
    before: int = 0
    """The last two times at which the watched byte was missed, or 0."""
    idle_since: int = 0
    """The time before those. It goes on speaking for the rest of the block once the watched byte is kept."""


class Ghosts(Protocol):
    def __getitem__(self, slot: int, /) -> Ghost: ...
    def __setitem__(self, slot: int, ghost: Ghost, /) -> None: ...


class Eviction(NamedTuple):
    """So many bytes of the entries that were last used before `idle_since` should go."""

    size: int
    idle_since: int


class Resident(NamedTuple):
    used_at: int
    cost: int
    path: str


def cost(size: int) -> int:
    """The room that a file takes on disk."""
    return size + -size % PAGE


def _find(ghosts: Ghosts, places: range, tag: int) -> tuple[int, Ghost]:
    """A block's ghost, or else a new one in the place of the one that was missed longest ago."""
    found = {place: ghosts[place] for place in places}
    for place, ghost in found.items():
        if ghost.tag == tag:
            return place, ghost
    return min(found, key=lambda place: found[place].latest), Ghost(tag)


def note_miss(ghosts: Ghosts, name: str, start: int, stop: int, now: int) -> Eviction | None:
    """Note that a range of a block was not there, and say what to evict if there is no room for it."""
    tag, slot, rarity = int(name[2:10], 16), int(name[10:18], 16) % _SLOTS, int(name[18:26], 16)
    demand = None
    for level in range(_LEVELS):
        if rarity % (stands_for := _THINNING**level):
            break
        first, length = level * _SLOTS + slot - slot % _WAYS, stop - start
        place, ghost = _find(ghosts, range(first, first + _WAYS), tag)
        size = length if ghost.idle_since else ghost.missed + length
        if ghost.missed > _MOST_MISSED or length > _MUCH_LONGER * ghost.length:
            ghost = Ghost(tag, (start + stop) // 2, length, latest=now, idle_since=ghost.idle_since)
        elif start <= ghost.offset < stop:
            idle_since = ghost.before or ghost.idle_since
            ghost = ghost._replace(missed=0, latest=now, before=ghost.latest, idle_since=idle_since)
        else:
            ghost = ghost._replace(missed=ghost.missed + length)
        ghosts[place] = ghost
        if ghost.idle_since and demand is None:
            demand = Eviction(_MARGIN * stands_for * cost(size), ghost.idle_since)
    return demand


def victims(residents: Sequence[Resident], demand: Eviction) -> list[Resident]:
    """Which of a subfolder's entries go, least recently used first."""
    chosen: list[Resident] = []
    size = 0
    for resident in sorted(each for each in residents if each.used_at < demand.idle_since):
        if size >= demand.size and len(chosen) >= len(residents) // _EVICTED_AT_ONCE:
            break
        chosen.append(resident)
        size += resident.cost
    return chosen

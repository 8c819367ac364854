"""The indexes that DALI and Energon keep beside a tar archive, which can save its scan."""

from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats.access import HeldSource, TarAccess, sound
from asyncdata.formats.base import Source
from asyncdata.formats.samples import split_names
from asyncdata.formats.tar import Tar
from asyncdata.formats.tar_members import BLOCK
from asyncdata.order.shares import spread

_SPOT_CHECKS = 4


def index_urls(url: str) -> list[str]:
    return [f"{url}.idx", f"{url[:-4]}.idx"] if url.endswith(".tar") and "?" not in url else []


def verified_borders(format: Tar, source: Source, index: bytes) -> list[int] | None:
    """The samples' borders, unless a look at a few places of the archive belies them.

    They cover the archive without gaps, and each lookup proves its own by parsing both neighbours too.
    """
    size = source.size or 0
    try:
        borders = [0, *(_dali_ends(index) if index.startswith(b"v1.") else _energon_ends(index))]
        if len(borders) < 2 or any(a >= b or b % BLOCK or b > size for a, b in pairwise(borders)):
            return None
        access = TarAccess(format, HeldSource(source.url, size), b"")
        for first in spread(max(1, len(borders) - 2), _SPOT_CHECKS):
            some = borders[first : first + 3]  # Two samples, which must not be the halves of one.
            data = b"".join(source.pieces(some[0], some[-1]))
            ends = [
                end for found in sound(access.parse(source, some, some[0], data)) for end in found.cursors
            ]
            if not all(a < end <= b for (a, b), end in zip(pairwise(some), ends, strict=True)):
                return None
        return None if any(sound(format.records(source, borders[-1]))) else borders
    except (ValueError, FormatError):
        return None


def _energon_ends(index: bytes) -> list[int]:
    """It has the offset of each sample's first header, and then the end of the members."""
    ends: list[int] = np.frombuffer(index, "<u8")[1:].tolist()
    return ends


def _dali_ends(index: bytes) -> list[int]:
    """A line has an extension, offset, size and name for each member. Names group them as `Tar` does."""
    words = index.partition(b"\n")[2].split()
    keys, _ = split_names(words[3::4])
    starts = list(map(int, words[1::4]))
    ends = [start + -(-int(size) // BLOCK) * BLOCK for start, size in zip(starts, words[2::4], strict=True)]
    if len({start - end for end, start in zip(ends, starts[1:], strict=False)}) > 1:
        raise ValueError("A gap that is wider than the other headers may hold a sample.")
    members = (member for member in zip(keys, ends, strict=True) if member[0])
    return [max(end for _, end in sample) for _, sample in groupby(members, itemgetter(0))]

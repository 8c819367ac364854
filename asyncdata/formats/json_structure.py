"""Following the brackets and commas of JSON text through pieces of any size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.formats.encoding import Offsets

_CURLY = 0x20  # setting this bit turns square brackets into curly ones, and nothing else into either
_OPEN, _CLOSE, _QUOTE, _COMMA, _BACKSLASH = b'{}",\\'


class Structure:
    """It begins outside any string, within `depth` brackets."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self._quoted = False
        self._escaped = False

    def borders(self, units: NDArray[Any], commas: bool) -> Offsets:
        """Move over some code units. Which close the outermost bracket, or are commas directly within it?"""
        folded = units | _CURLY
        wanted = (folded == _OPEN) | (folded == _CLOSE) | (units == _QUOTE)
        if commas:
            wanted |= units == _COMMA
        wanted[self._escapes(units)] = False
        places: Offsets = wanted.nonzero()[0]
        if not len(places):
            return places
        marks = folded[places]
        quoted = np.logical_xor.accumulate(marks == _QUOTE) ^ self._quoted
        closes = (marks == _CLOSE) & ~quoted
        steps = ((marks == _OPEN) & ~quoted).view(np.int8) - closes.view(np.int8)
        depths = steps.cumsum(dtype=np.int64) + self.depth
        self._quoted, self.depth = bool(quoted[-1]), int(depths[-1])
        borders: Offsets = places[(closes & (depths <= 0)) | ((marks == _COMMA) & ~quoted & (depths == 1))]
        return borders

    def _escapes(self, units: NDArray[Any]) -> Offsets:
        """The units that follow an odd number of backslashes."""
        (slashes,) = (units == _BACKSLASH).nonzero()
        if self._escaped:
            slashes = np.concatenate(([-1], slashes))
        runs = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-3) > 1, slashes, -1))
        escaped: Offsets = slashes[(slashes - runs) % 2 == 0] + 1
        self._escaped = bool(len(escaped) and escaped[-1] == len(units))
        return escaped[:-1] if self._escaped else escaped

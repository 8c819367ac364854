"""Joining and cutting many small arrays of token ids.

NumPy lets go of the GIL for each copy of over 500 numbers, and getting it back from the other stages costs
more than the copy. Python's own bytes keep it.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from asyncdata.order.randomness import Ints

_INT64 = np.dtype(np.int64)


def joined(arrays: Iterable[NDArray[Any]], dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """Arrays of this type, end to end. The result is read-only."""
    return np.frombuffer(b"".join([array.tobytes() for array in arrays]), dtype)


def cut(ids: Ints, edges: Iterable[int]) -> list[Ints]:
    """The parts between edges. They are copies, since a view in a shuffle would keep the others' memory."""
    view = ids.data
    return [np.ndarray(stop - start, _INT64, bytearray(view[start:stop])) for start, stop in pairwise(edges)]

"""NumPy's `.npy` files, row by row."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats.base import Records, Source, check_limits, damage
from asyncdata.formats.npy_header import Header
from asyncdata.formats.strided import Layout, Strided


@dataclass(frozen=True, kw_only=True)
class Npy(Strided):
    """`array[i]` for each `i`, with memory of its own and in this machine's byte order.

    Args:
        max_record_bytes: The largest row, and the largest array in Fortran order, which is held whole.
        max_header_bytes: The largest header.
    """

    max_record_bytes: int = 1 << 30
    max_header_bytes: int = 64 << 10

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_header_bytes")

    def describe(self) -> str:
        return "npy"

    def _layout(self, source: Source, header: Header | None) -> Layout:
        if header is None:
            problem = (
                "this is not a .npy file, or it is cut short. For bare values, use Tokens(dtype, length)."
            )
            raise damage(source, 0, problem)
        stride = math.prod(header.shape[1:]) * header.dtype.itemsize
        if not header.shape or (header.shape[0] and not stride):
            raise damage(source, 0, f"an array of the shape {header.shape} has no rows with data.")
        return Layout(header, max(stride, 1), header.dtype.itemsize)

    def _cut(
        self, source: Source, layout: Layout, offset: int, data: bytes
    ) -> Iterator[Records | FormatError]:
        header, stride, _ = layout
        assert header
        dtype = header.dtype.newbyteorder("=")
        table = np.frombuffer(data, header.dtype).astype(dtype, copy=False).reshape(-1, *header.shape[1:])
        broken: list[int] = []
        if dtype.kind == "U":  # Python cannot make strings of these.
            points = table.view(np.uint32).reshape(len(table), -1)
            broken = (points.max(axis=1) > sys.maxunicode).nonzero()[0].tolist()
        are_views = table.ndim > 1 or dtype.kind == "V"  # One in a shuffle would keep all the others' memory.
        for first, stop in zip([0, *(row + 1 for row in broken)], [*broken, len(table)], strict=True):
            if rows := [row.copy() for row in table[first:stop]] if are_views else list(table[first:stop]):
                yield Records(rows, range(offset + (first + 1) * stride, offset + stop * stride + 1, stride))
            if stop < len(table):
                yield damage(source, offset + stop * stride, "the row is corrupt: its text is not Unicode.")

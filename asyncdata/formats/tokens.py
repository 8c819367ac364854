"""Arrays of token ids, bare or in `.npy` files, cut into blocks."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from asyncdata import checks
from asyncdata.formats.base import Records, Source, check_limits, damage
from asyncdata.formats.npy_header import Header
from asyncdata.formats.strided import Layout, Strided


@dataclass(frozen=True)
class Tokens(Strided):
    """An int64 array for each `length` consecutive ids of a file.

    Args:
        dtype: The integer type in the file, such as "uint16". A `.npy` file must agree with it.
        length: The ids in a block.
        tail: What becomes of each file's last, short block.
        max_record_bytes: The largest block, and the largest array in Fortran order, which is held whole.
        max_header_bytes: The largest `.npy` header.
    """

    dtype: Any
    length: int
    _: KW_ONLY
    tail: Literal["drop", "keep"] = "drop"
    max_record_bytes: int = 1 << 30
    max_header_bytes: int = 64 << 10

    def __post_init__(self) -> None:
        try:
            dtype = np.dtype(self.dtype)
        except (TypeError, ValueError):
            dtype = None
        if dtype is None or dtype.kind not in "iu":
            raise TypeError(f"Tokens(dtype=...) must be an integer type such as 'uint16', not {self.dtype!r}")
        object.__setattr__(self, "dtype", dtype)
        check_limits(self, "length", "max_record_bytes", "max_header_bytes")
        checks.choice("Tokens(tail=...)", self.tail, ("drop", "keep"))

    def describe(self) -> str:
        return f"tokens({self.dtype.str}, {self.length}, {self.tail})"

    def _layout(self, source: Source, header: Header | None) -> Layout:
        if header and header.dtype.newbyteorder("=") != self.dtype.newbyteorder("="):
            raise damage(source, 0, f"the array holds {header.dtype}, but Tokens was given {self.dtype}.")
        return Layout(header, self.length * self.dtype.itemsize, self.dtype.itemsize)

    def _cut(self, source: Source, layout: Layout, offset: int, data: bytes) -> Iterator[Records]:
        ids = np.frombuffer(data, layout.header.dtype if layout.header else self.dtype)
        if len(ids) >= self.length:
            blocks = [block.astype(np.int64) for block in ids.reshape(-1, self.length)]
            yield Records(blocks, range(offset + layout.stride, offset + len(data) + 1, layout.stride))
        elif self.tail == "keep":
            yield Records([ids.astype(np.int64)], [offset + len(data)])

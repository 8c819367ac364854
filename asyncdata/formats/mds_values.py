"""The encodings of MDS columns: from a value's bytes to the value, or a `ValueError`.

A picture becomes a cell of `bytes` and `path`, as on the Hub, so that `decode` does the costly part.
"""

import math
import re
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from asyncdata.formats.json import load_json

Decoder = Callable[[memoryview], Any]

_KINDS = {"uint": 0, "int": 1, "float": 2}
_NAMED = {
    f"{kind}{bits}": bits + code
    for kind, code in _KINDS.items()
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_DTYPES = {code: np.dtype(name).newbyteorder("<") for name, code in _NAMED.items()}
_ARRAY = re.compile(rf"ndarray(?::(?:({'|'.join(_NAMED)})(?::( *\d{{1,19}} *(?:, *\d{{1,19}} *)*))?)?)?")
_LISTS = {"list[pil]": "pil", "list[jpeg]": "jpeg", "list[png]": "png"}


class _Mode(NamedTuple):
    """One of Pillow's, in TIFF's terms."""

    channels: int
    bits: int
    photometric: int
    sample_format: int = 1
    alpha: bool = False


_MODES = {
    b"1": _Mode(1, 1, 1),
    b"L": _Mode(1, 8, 1),
    b"P": _Mode(1, 8, 1),  # The writer drops the palette, which leaves the ids.
    b"LA": _Mode(2, 8, 1, alpha=True),
    b"RGB": _Mode(3, 8, 2),
    b"RGBA": _Mode(4, 8, 2, alpha=True),
    b"CMYK": _Mode(4, 8, 5),
    b"I;16": _Mode(1, 16, 1),
    b"I": _Mode(1, 32, 1, 2),
    b"F": _Mode(1, 32, 1, 3),
}
_PIXELS_AT = 256


def find_decoder(column: str, encoding: str) -> tuple[Decoder, int | None] | None:
    """The decoder, and the size of every value if they have one. None if the encoding is unknown."""
    if encoding == "int":
        return partial(int.from_bytes, byteorder="little", signed=True), 8
    if encoding in _NAMED:
        dtype = _DTYPES[_NAMED[encoding]]
        return lambda data: np.frombuffer(data, dtype)[0], dtype.itemsize
    if array := _ARRAY.fullmatch(encoding):
        stated = _DTYPES[_NAMED[array[1]]] if array[1] else None
        if stated is None or not array[2]:
            return partial(_shaped_array, stated), None
        shape = tuple(map(int, array[2].split(",")))
        return partial(_array, stated, shape), math.prod(shape) * stated.itemsize
    jpeg, png, tiff = (f"{column}.{extension}" for extension in ("jpg", "png", "tif"))
    decoders: dict[str, Decoder] = {
        "bytes": bytes,
        "str": lambda data: str(data, "utf-8"),
        "json": lambda data: load_json(bytes(data)),
        "str_int": lambda data: int(bytes(data)),
        "str_float": lambda data: float(bytes(data)),
        "str_decimal": lambda data: Decimal(str(data, "utf-8")),
        "jpeg": lambda data: {"bytes": bytes(data), "path": jpeg},
        "png": lambda data: {"bytes": bytes(data), "path": png},
        "pil": lambda data: {"bytes": _as_tiff(data), "path": tiff},
    }
    decoders |= {name: partial(_elements, decoders[each], 4) for name, each in _LISTS.items()}
    decoders["jpeg_array"] = decoders["jpegarray"] = partial(_elements, decoders["jpeg"], 0)
    return (decoders[encoding], None) if encoding in decoders else None


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], data: memoryview) -> Any:
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data):,} bytes are no {dtype.name} array of the shape {shape}")
    return np.ndarray(shape, dtype, data).astype(dtype.type)  # A copy, which can be written to.


def _shaped_array(dtype: np.dtype[Any] | None, data: memoryview) -> Any:
    if dtype is None:
        if data[0] not in _DTYPES:
            raise ValueError(f"{data[0]} stands for no dtype")
        dtype, data = _DTYPES[data[0]], data[1:]
    axes, width = divmod(data[0], 4)
    shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, 1)
    return _array(dtype, shape, data[1 + (axes << width) :])


def _elements(decode: Decoder, unused: int, data: memoryview) -> list[Any]:
    (count,) = struct.unpack_from("<I", data, unused)
    sizes = struct.unpack_from(f"<{count}I", data, unused + 4)
    borders = list(accumulate(sizes, initial=unused + 4 + 4 * count))
    if borders[-1] != len(data) or not all(sizes):
        raise ValueError("the sizes of its pictures do not add up")
    return [decode(data[start:stop]) for start, stop in pairwise(borders)]


def _as_tiff(data: memoryview) -> bytes:
    """Raw pixels behind the header of an uncompressed TIFF, which takes only a copy."""
    width, height, length = struct.unpack_from("<III", data)
    name, pixels = bytes(data[12 : 12 + min(length, 16)]), data[12 + length :]
    if (mode := _MODES.get(name)) is None:
        known = b", ".join(_MODES).decode()
        raise ValueError(f"the picture's mode is {name.decode('latin-1')!r}, and only {known} are read")
    if len(pixels) != height * -(-width * mode.channels * mode.bits // 8):
        raise ValueError(f"{len(pixels):,} bytes are no {name.decode()} picture of {width} by {height}")
    tags = {256: width, 257: height, 258: mode.bits, 259: 1, 262: mode.photometric, 273: _PIXELS_AT}
    tags |= {277: mode.channels, 278: height, 279: len(pixels)} | ({338: 2} if mode.alpha else {})
    tags[339] = mode.sample_format
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries
    return header.ljust(_PIXELS_AT, b"\0") + pixels

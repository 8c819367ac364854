"""Windows of token ids, from bare values, a `.npy` array or a file with llm.c's header."""

import struct
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from asyncdata import checks
from asyncdata.formats.base import Parsed, RecordChunk, Source, check_limits, damage, unreadable
from asyncdata.formats.npy import ArrayFormat, ArrayHeader
from asyncdata.formats.streams import ByteStream

MEGATRON_MAGIC = b"MMIDIDX\0\0"

_LLMC = struct.Struct("<iii")
"""Magic, version and the count of tokens. Zeros fill the rest of the header."""
_LLMC_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic in (20240520, 20240801, _LLMC_EVALUATION))

_INT64 = np.dtype(np.int64)


def has_magic(head: bytes) -> bool:
    """Whether a file that begins so is llm.c's, or Megatron's index."""
    return head.startswith((MEGATRON_MAGIC, *_LLMC_MAGICS))


@dataclass(frozen=True)
class Tokens(ArrayFormat):
    """An int64 array for each `length` consecutive ids of a file, or for each of Megatron's documents.

    Args:
        dtype: The integer type of bare values, such as "uint16". A `.npy` file, llm.c's header and
            Megatron's `.idx` tell their own, which must agree with it if it is given.
        length: The ids in a window. Without it, Megatron's files give their documents.
        overlap: How many of a window's last ids are also the next one's first. `length=L + 1, overlap=1`
            gives L inputs and their targets.
        tail: What becomes of each file's last, short window.
        raw: Take llm.c's header and Megatron's `.idx` for ids too.
        max_record_bytes: The largest record, and the largest array in Fortran order, which is held whole.
        max_header_bytes: The largest `.npy` header.
    """

    dtype: Any = None
    length: int | None = None
    overlap: int = 0
    _: KW_ONLY
    tail: Literal["drop", "keep"] = "drop"
    raw: bool = False
    max_record_bytes: int = 1 << 30
    max_header_bytes: int = 64 << 10

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _integer_type(self.dtype))
        check_limits(self, "max_record_bytes", "max_header_bytes")
        checks.choice("Tokens(tail=...)", self.tail, ("drop", "keep"))
        object.__setattr__(self, "overlap", checks.whole("Tokens(overlap=...)", self.overlap, least=0))
        if self.length is not None:
            check_limits(self, "length")
        if self.overlap >= (self.length or 1):
            raise ValueError(
                f"Tokens(overlap={self.overlap}) needs a greater length, which counts all ids of a window."
            )
        if self.raw and (self.dtype is None or self.length is None):
            raise ValueError("Tokens(raw=True) needs a dtype and a length.")

    def describe(self) -> str:
        overlap = f", overlap {self.overlap}" if self.overlap else ""
        dtype = None if self.dtype is None else self.dtype.str
        return f"tokens({dtype}, {self.length}, {self.tail}{overlap})"

    def check_type(self, source: Source, found: np.dtype[Any], teller: str) -> None:
        """Raise unless the type that a file tells is the given one. Every such file would be misread."""
        if self.dtype is not None and found.newbyteorder("=") != self.dtype.newbyteorder("="):
            problem = f"{teller} says that it holds {found}, but Tokens was given {self.dtype}."
            raise unreadable(source, f"{problem} Leave out dtype.")

    def _header(self, source: Source, stream: ByteStream) -> ArrayHeader | None:
        head = bytes(stream.peek(len(MEGATRON_MAGIC), at_least=len(MEGATRON_MAGIC)))
        if self.raw or not has_magic(head):
            return super()._header(source, stream)
        if head == MEGATRON_MAGIC:
            problem = "this is the index of a Megatron data set, and holds no tokens. Name only its .bin file"
            raise unreadable(source, f"{problem}, and keep both uncompressed, as NAME.bin and NAME.idx.")
        if len(data := stream.take(_LLMC_BYTES)) < _LLMC_BYTES:
            raise damage(source, len(data), "the file is cut short within llm.c's header.")
        magic, version, count = _LLMC.unpack_from(data)
        if magic == _LLMC_EVALUATION:
            problem = "this is one of llm.c's evaluation files, which hold questions and not a run of tokens."
            raise unreadable(source, f"{problem} Name only the training files.")
        if (magic, version) not in _LLMC_TYPES:
            raise unreadable(source, f"version {version} of llm.c's format {magic} is unknown.")
        if count < 0:
            raise damage(source, 0, "llm.c's header is corrupt.")
        self.check_type(source, dtype := np.dtype(_LLMC_TYPES[magic, version]), "llm.c's header")
        return ArrayHeader(dtype, (count,), False, _LLMC_BYTES)

    def _type(self, header: ArrayHeader | None) -> np.dtype[Any]:
        return header.dtype if header else self.dtype

    def _stride(self, source: Source, header: ArrayHeader | None) -> int:
        if header and self.dtype is not None:
            if header.dtype.newbyteorder("=") != self.dtype.newbyteorder("="):
                raise damage(source, 0, f"the array holds {header.dtype}, but Tokens was given {self.dtype}.")
        elif header and header.dtype.kind not in "iu":
            raise damage(source, 0, f"the array holds {header.dtype}, and not token ids.")
        if self.length is None or self._type(header) is None:
            lacking = "its type" if self.length else "where documents end"
            needed = "length=1024" if header else f"'uint16', {self.length or 1024}"
            raise unreadable(
                source,
                f"the file does not tell {lacking}. Pass format=Tokens({needed}), with the right values. "
                "If it is Megatron's, keep its .idx file beside it and name both.",
            )
        return (self.length - self.overlap) * self._type(header).itemsize

    def shared_bytes(self, header: ArrayHeader | None) -> int:
        return self.overlap * self._type(header).itemsize

    def cut(self, source: Source, header: ArrayHeader | None, offset: int, data: bytes) -> Parsed:
        assert self.length
        dtype, step = self._type(header), self.length - self.overlap
        ids = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        whole, rest = divmod(max(0, len(ids) - self.overlap), step)
        starts = range(0, (whole + bool(rest and self.tail == "keep")) * step, step)
        borders = [offset + min(at, len(ids)) * dtype.itemsize for at in range(0, starts.stop + 1, step)]
        return id_records(source, [ids[at : at + self.length] for at in starts], borders)

    def check_size(self, source: Source, header: ArrayHeader | None, size: int) -> None:
        if header is None and size % self.dtype.itemsize:
            raise damage(source, size, "the file is cut short within a value, or has another dtype.")
        if header and size != header.end:
            count = (header.end - header.start) // header.dtype.itemsize
            problem = "the file is cut short" if size < header.end else "the ids are followed by more"
            raise damage(source, min(size, header.end), f"{problem}: its header counts {count:,} tokens.")


def _integer_type(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] | None = np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise TypeError(f"Tokens(dtype=...) must be an integer type such as 'uint16', not {given!r}")
    return dtype


def id_records(source: Source, parts: list[NDArray[Any]], borders: list[int]) -> Parsed:
    """Each part as int64 with memory of its own, or damage in the place of one that does not fit."""
    records, first = [part.astype(_INT64) for part in parts], 0
    may_wrap = parts and not np.can_cast(parts[0].dtype, _INT64)
    wrapped = [at for at, ids in enumerate(records) if ids.min() < 0] if may_wrap else []
    for stop in [*wrapped, len(records)]:
        if first < stop:
            yield RecordChunk(records[first:stop], borders[first + 1 : stop + 1], [borders[first:stop]])
        if stop < len(records):
            problem = f"the id {parts[stop].max()} does not fit int64. The file may have another dtype."
            yield damage(source, borders[stop], problem)
        first = stop + 1

"""Decoding tar headers and names, in every dialect."""

import re
import zlib
from typing import NamedTuple

BLOCK = 512

# Where the fields of a header begin, and how long the two parts of its name may be.
SIZE, CHECKSUM, TYPE, MAGIC, PREFIX = 124, 148, 156, 257, 345
NAME_LENGTH, PREFIX_LENGTH = 100, 155

FILE, HARD_LINK, SYMBOLIC_LINK, FOLDER, LONG_NAME, PAX = b"0125Lx"
SPARSE_ADVICE = (
    "is a sparse file, which cannot be read. Pack it without --sparse, or with bsdtar --no-read-sparse."
)

_BLANK_CHECKSUM = 8 * ord(" ")  # a header is summed as if its checksum were spaces
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0|\Z)")
_PAX_LENGTH = re.compile(rb"([0-9]{1,10}) ")

# Python's tarfile puts such a PAX header before every member whose time is a float.
only_times = re.compile(rb"(?:[0-9]++ [acm]time=[0-9.]++\n)*+").fullmatch


class Header(NamedTuple):
    name: bytes
    kind: int
    size: int


def parse_header(block: bytes) -> Header | None:
    """Decode a block, if it is a header with a correct checksum."""
    # Adler-32's low half is one plus the sum of up to 256 bytes, and much quicker than `sum`.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total += _BLANK_CHECKSUM - sum(block[CHECKSUM:TYPE])
    checksum = _number(block[CHECKSUM:TYPE])
    # Some old writers summed signed bytes.
    if checksum != total and checksum != total - 256 * sum(byte > 127 for byte in block):
        return None
    size = _number(block[SIZE : SIZE + 12])
    return None if size is None else Header(header_name(block), block[TYPE], size)


def header_name(block: bytes) -> bytes:
    name = up_to_nul(block[:NAME_LENGTH])
    # GNU's magic ends in a space, and its headers keep times where the prefix would be.
    if block[PREFIX] and block.startswith(b"ustar\0", MAGIC):
        return up_to_nul(block[PREFIX : PREFIX + PREFIX_LENGTH]) + b"/" + name
    return name


def parse_extension(kind: int, data: bytes) -> tuple[bytes | None, int | None]:
    """The name and size that a GNU long name or a PAX header gives the next member, or a `ValueError`."""
    if kind == LONG_NAME:
        return up_to_nul(data), None
    fields = _pax_fields(data)
    if fields is None or ((size := fields.get(b"size")) and not (size.isdigit() and len(size) <= 20)):
        raise ValueError("a PAX extended header is corrupt.")
    if b"GNU.sparse.major" in fields or b"GNU.sparse.size" in fields:
        raise ValueError(f"the next member {SPARSE_ADVICE}")
    return up_to_nul(fields.get(b"path", b"")) or None, int(size) if size else None


def up_to_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    match = _OCTAL.match(field)
    return int(match[1] or b"0", 8) if match else None


def _pax_fields(data: bytes) -> dict[bytes, bytes] | None:
    """Decode lines of the form `LENGTH key=value`."""
    fields = {}
    at = 0
    while at < len(data) and data[at]:
        match = _PAX_LENGTH.match(data, at)
        if not match:
            return None
        at += int(match[1])
        key, equals, value = data[match.end() : at].partition(b"=")
        if at > len(data) or not equals or not value.endswith(b"\n"):
            return None
        fields[key] = value[:-1]
    return fields

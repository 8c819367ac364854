"""Decoding tar headers: one at a time in any dialect, or the usual ones many at once."""

import re
import zlib

import numpy as np

BLOCK = 512

Header = tuple[str, int, int]
"""A member's name, type flag and size."""

_SIZE, _CHECKSUM, _TYPE, _MAGIC, _PREFIX = 124, 148, 156, 257, 345
_BLANK_CHECKSUM = 8 * ord(" ")  # a header is summed as if its checksum were spaces
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0|\Z)")
_PAX_LENGTH = re.compile(rb"([0-9]{1,10}) ")

_WORTH_SCANNING = 16  # headers
_USTAR = int.from_bytes(b"usta", "little")
_EIGHTS = 8 ** np.arange(10, -1, -1, dtype=np.int64)


def decode_name(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def parse_header(block: bytes) -> Header | None:
    """Decode a block, if it is a header with a correct checksum."""
    # Adler-32's low half is one plus the sum of up to 256 bytes, and much quicker than `sum`.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total += _BLANK_CHECKSUM - sum(block[_CHECKSUM:_TYPE])
    checksum = _number(block[_CHECKSUM:_TYPE])
    # Some old writers summed signed bytes.
    if checksum != total and checksum != total - 256 * sum(byte > 127 for byte in block):
        return None
    size = _number(block[_SIZE : _SIZE + 12])
    if size is None:
        return None
    name = decode_name(block[:100])
    # GNU's magic ends in a space, and its headers keep times where the prefix would be.
    if block[_PREFIX] and block.startswith(b"ustar\0", _MAGIC):
        name = f"{decode_name(block[_PREFIX : _PREFIX + 155])}/{name}"
    return name, block[_TYPE], size


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    match = _OCTAL.match(field)
    return int(match[1] or b"0", 8) if match else None


def scan_headers(view: memoryview) -> dict[int, Header]:
    """What `parse_header` would say of the blocks that are headers of the usual kind, by offset.

    This is only a cache. File content that looks like a header gets an entry too, but is never looked up.
    """
    count = len(view) // BLOCK
    if count < _WORTH_SCANNING:
        return {}
    magic = np.ndarray(count, "<u4", view, _MAGIC, (BLOCK,))
    (found,) = (magic == _USTAR).nonzero()
    if len(found) < _WORTH_SCANNING:
        return {}
    blocks = np.frombuffer(view, np.uint8, count * BLOCK).reshape(count, BLOCK).take(found, axis=0)

    size = blocks[:, _SIZE : _SIZE + 11] - np.uint8(ord("0"))
    checksum = blocks[:, _CHECKSUM : _CHECKSUM + 6] - np.uint8(ord("0"))
    usual = (size.max(axis=1) < 8) & (checksum.max(axis=1) < 8) & (blocks[:, _PREFIX] == 0)
    # Both numbers must be followed by a NUL, or by spaces up to one.
    usual &= (blocks[:, _SIZE + 11] | ord(" ") == ord(" ")) & (blocks[:, _CHECKSUM + 6] == 0)
    blocks[:, _CHECKSUM:_TYPE] = ord(" ")
    usual &= blocks.sum(axis=1, dtype=np.uint32) == checksum @ _EIGHTS[-6:]

    fields = blocks[usual, :100].view("S100").ravel().tolist()
    names = b"\0".join(fields).decode("utf-8", "surrogateescape").split("\0")
    if len(names) != len(fields):  # some name has leftovers behind its NUL
        return {}
    headers = zip(names, blocks[usual, _TYPE].tolist(), (size @ _EIGHTS)[usual].tolist(), strict=True)
    return dict(zip((found[usual] * BLOCK).tolist(), headers, strict=True))


def parse_pax(data: bytes) -> dict[bytes, bytes] | None:
    """Decode the `LENGTH key=value` lines of a PAX extended header, if they are well formed."""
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

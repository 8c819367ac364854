"""Walking through the members of a tar archive."""

import re
from collections.abc import Iterator

from asyncdata.core.errors import FormatError
from asyncdata.formats.base import Source, damage
from asyncdata.formats.feed import Feed
from asyncdata.formats.magic import hidden_compression
from asyncdata.formats.tar_headers import BLOCK, decode_name, parse_header, parse_pax, scan_headers

# Type flags. As POSIX asks, a flag that is not known means a file.
FILE, HARD_LINK, SYMBOLIC_LINK = b"012"
END = -1  # stands for the end-of-archive marker
_LONG_NAME = ord("L")
_PAX = frozenset(b"xX")
_LINKS = frozenset(b"12")
_EMPTY = frozenset(b"3456")  # devices, folders and pipes, whatever their size field says
_IGNORED = frozenset(b"gKVD")  # global PAX headers, long link targets, volume labels, folder listings
_UNSUPPORTED = {
    ord("S"): "is a sparse file, which cannot be read. Pack it without --sparse.",
    ord("M"): "continues a file from another volume, which cannot be read.",
}

_WINDOW = 2 << 20
_ZEROS = bytes(BLOCK)
# Python's tarfile puts such a header before every member whose time is a float.
_only_times = re.compile(rb"(?:[0-9]+ [acm]time=[0-9.]+\n)*+").fullmatch

Member = tuple[str, int, int, int, bytes | None]
"""Name, type, offset of the content, its size, and the content if it is at hand."""


def members(source: Source, feed: Feed, max_header_bytes: int) -> Iterator[Member | None]:
    """The files, links and end markers, and None before each step that may need another piece.

    Content that is not at hand can be had from `read_content` until the next member is asked for.
    """
    long_name: str | None = None  # what extended headers said about the next member
    long_size: int | None = None
    zeros = 0  # blocks of them in a row
    while True:
        base = feed.offset
        view = feed.peek(_WINDOW, at_least=BLOCK)
        length = len(view)
        if length < BLOCK:
            if zeros >= 2 and not any(view):
                return
            if base == 0 and view:
                raise _not_a_header(source, 0, bytes(view))
            raise _cut(source, base + length)

        known = scan_headers(view)
        at = 0
        while at + BLOCK <= length:
            start = at + BLOCK
            header = known.get(at)
            if header is None:
                block = view[at:start].tobytes()
                if block == _ZEROS and long_name is None:
                    zeros += 1
                    if zeros == 2:
                        yield "", END, base + start, 0, b""
                    at = start
                    continue
                header = parse_header(block)
                if header is None:
                    raise _not_a_header(source, base + at, block)
            if zeros:
                if zeros == 1:
                    raise _not_a_header(source, base + at - BLOCK, _ZEROS)
                zeros = 0

            name, kind, size = header
            if kind in _PAX or kind == _LONG_NAME:
                if size > max_header_bytes:
                    limit = f"Tar(max_header_bytes={max_header_bytes})"
                    raise damage(source, base + at, f"an extended header of {size} bytes is over {limit}.")
                if start + size <= length:
                    data = view[start : start + size].tobytes()
                else:
                    yield None
                    data = read_content(source, feed, base + start, size)
                if kind == _LONG_NAME:
                    long_name = decode_name(data)
                elif not _only_times(data):
                    long_name, long_size = _pax_overrides(source, base + at, data, long_name, long_size)
            elif kind not in _IGNORED:
                if long_name is not None:
                    name, long_name = long_name, None
                if long_size is not None:
                    size, long_size = long_size, None
                if kind != FILE:
                    if kind in _UNSUPPORTED:
                        raise damage(source, base + at, f"{name!r} {_UNSUPPORTED[kind]}")
                    if kind in _EMPTY:
                        at = start
                        continue
                    kind, size = (kind, 0) if kind in _LINKS else (FILE, size)
                end = start + size
                yield name, kind, base + start, size, view[start:end].tobytes() if end <= length else None
            at = start + size + -size % BLOCK

        yield None
        if not feed.skip_to(base + at):
            raise _cut(source, feed.offset)


def read_content(source: Source, feed: Feed, offset: int, size: int) -> bytes:
    feed.skip_to(offset)
    data = feed.take(size)
    if len(data) < size:
        raise _cut(source, feed.offset)
    return data


def _pax_overrides(
    source: Source, offset: int, data: bytes, name: str | None, size: int | None
) -> tuple[str | None, int | None]:
    fields = parse_pax(data)
    if fields is None or not re.fullmatch(rb"[0-9]{0,20}", fields.get(b"size", b"")):
        raise damage(source, offset, "a PAX extended header is corrupt.")
    if b"GNU.sparse.major" in fields or b"GNU.sparse.size" in fields:
        raise damage(source, offset, f"the next member {_UNSUPPORTED[ord('S')]}")
    if fields.get(b"path"):
        name = decode_name(fields[b"path"])
    if fields.get(b"size"):
        size = int(fields[b"size"])
    return name, size


def _not_a_header(source: Source, offset: int, block: bytes) -> FormatError:
    if offset:
        return damage(source, offset, "the archive is corrupt: there is no valid tar header here.")
    problem = "this is not a tar archive, or its first header is cut short or corrupt."
    return damage(source, 0, hidden_compression(block, "tar") or problem)


def _cut(source: Source, offset: int) -> FormatError:
    return damage(source, offset, "the archive is cut short: it ends without an end-of-archive marker.")

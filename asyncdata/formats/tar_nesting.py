"""Notices that a block has begun inside a member, as in a tar within a tar, before it gives any sample.

Only the chain of headers from a file's start proves where members begin, and following it would take all
of a file's bytes. So that is done where they are in memory anyway. Otherwise there are two cheap signs: an
archive in the file's first members, and a block whose own chain ends early.
"""

from array import array
from bisect import bisect_right
from collections import deque
from contextlib import closing, suppress

from asyncdata.errors import FormatError
from asyncdata.formats.allowance import step_bytes
from asyncdata.formats.base import Parsed, RecordChunk, Source, Unreadable, learn
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.tar_blocks import AT_ONCE, BlockMembers, TarBlock
from asyncdata.formats.tar_members import (
    BLOCK,
    EMPTY,
    LINKS,
    MemberColumns,
    MemberReader,
    parse_header,
)
from asyncdata.runtime.functions import finishing

_HEAD = 4096
_MANY_BLOCKS = 16
"""A file with more repays a request for its head, and one more at its end."""
_LAST_SHARE = 32
"""Sound files end in a marker too, so their last block looks back over at most this part of them."""


def needs_head(source: Source, start: int, stop: int) -> bool:
    return start > 0 and (source.size or 0) > _MANY_BLOCKS * (stop - start)


def checked(source: Source, block: TarBlock, begin: int, reader: BlockMembers, parsed: Parsed) -> Parsed:
    """The records of a block that has guessed at `begin`, once nothing speaks against the guess."""
    start, stop = block.edges
    with finishing(parsed):
        if getattr(source, "is_in_memory", False):
            edges = learn(source, "members", lambda: _contents(source, reader), lambda made: 8 * len(made))
            if bisect_right(edges, begin) % 2:
                raise block.misled(begin)
        elif needs_head(source, start, stop):
            size = learn(source, "inner archive", lambda: _first_archive(source), lambda _: 0)
            if size > stop - start:
                raise block.misled(0)
        yield from _held_back(source, block, begin, reader, parsed)
        yield from parsed


def _held_back(source: Source, block: TarBlock, begin: int, reader: BlockMembers, parsed: Parsed) -> Parsed:
    """The first records. An archive that ends early is an inner one, unless it was joined or is damaged."""
    width = block.edges[1] - block.edges[0]
    most = AT_ONCE if width <= AT_ONCE else step_bytes(AT_ONCE)  # A small block is in memory anyway.
    held, failure = deque[RecordChunk | FormatError](), None
    try:
        for found in parsed:
            held.append(found)
            del found
            if reader.offset - begin > most:
                break
    except Unreadable:
        raise
    except FormatError as error:
        failure = error
    reach = min(width, AT_ONCE)
    if not (failure or reader.has_joint):
        repays = reader.may_end_twice and block.size > _MANY_BLOCKS * width
        reach = min(reach, block.size // _LAST_SHARE) if repays else 0
    if reach and _is_inside_member(source, begin, reach):
        raise block.misled(begin)
    while held:
        yield held.popleft()
    if failure:
        raise failure


def _is_inside_member(source: Source, offset: int, reach: int) -> bool:
    """Whether a header within `reach` bytes before `offset` has content that goes on there."""
    start = max(0, offset - (reach // BLOCK + 2) * BLOCK)
    data = b"".join(source.pieces(start, offset))
    return any((_member_end(data, at) or 0) > len(data) for at in range(0, len(data), BLOCK))


def _member_end(data: bytes, at: int) -> int | None:
    """None unless there is a header here."""
    if len(data) < at + BLOCK or (header := parse_header(data[at : at + BLOCK])) is None:
        return None
    size = 0 if header.kind in LINKS or header.kind in EMPTY else header.size
    return at + BLOCK + size + -size % BLOCK


def _first_archive(source: Source) -> int:
    """The size of a member that begins in the file's head, goes on beyond it and is an archive. Or else 0."""
    head, at = b"".join(source.pieces(0, _HEAD)), 0
    while (end := _member_end(head, at)) is not None:
        if end > _HEAD and _member_end(head, at + BLOCK):
            return end - at - BLOCK
        at = end
    return 0


def _contents(source: Source, like: BlockMembers) -> "array[int]":
    """Where the content of each member begins and ends, in turn, up to any damage."""
    edges = array("q")
    with closing(ByteStream(source.pieces())) as stream, suppress(FormatError):  # Its block reports that.
        for run in MemberReader(source, stream, _unnamed, *like.limits).members():
            if isinstance(run, MemberColumns):
                pairs = run.starts.repeat(2)
                pairs[1::2] = run.ends
                edges.frombytes(pairs.tobytes())
            else:
                edges.extend(edge for member in run or () for edge in member[3:])
    return edges


def _unnamed(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    return [None] * len(names), [None] * len(names)

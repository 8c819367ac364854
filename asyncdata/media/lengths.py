"""What a video file says of its own length. FFmpeg takes a cut one for a shorter video."""

import re
import struct
from collections.abc import Callable, Iterator

Read = Callable[[int, int], bytes]
"""Gives so many bytes from an offset, or those that there are."""

_HEAD = 576
_SEGMENT = b"\x18\x53\x80\x67"
_MOST_BOXES = 100_000
_MOST_MOVIE_BYTES = 1 << 20
"""The `moov` of a file in fragments lists few frames, or none."""
_LAST_PACKETS = 512
"""More than the longest PES packet that tells its length takes."""
_TOTAL = re.compile(rb"\0\0\0\x10mehd\0\0\0\0(.{4})|\0\0\0\x14mehd\x01\0\0\0(.{8})", re.DOTALL)
_SCALE = re.compile(rb"mvhd(?:\0.{11}|\x01.{19})(.{4})", re.DOTALL)


def declared(demuxer: str, read: Read, size: int, stride: int) -> tuple[int, float]:
    """The fewest bytes and seconds that the file has if it is whole. Zero is unknown."""
    if demuxer == "mov":
        return _boxes(read, size)
    if demuxer == "mpegts":
        return size + (-size % stride or _missing_payload(read, size, stride)), 0
    head = read(0, _HEAD)
    if demuxer == "avi":
        length = int.from_bytes(head[4:8], "little")
        return 0 if length == 0xFFFFFFFF else 8 + length, 0
    start = head.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) <= start < len(head):
        return 0, 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1  # As a live recording leaves it.
    length = int.from_bytes(head[start : start + width]) & unknown
    return 0 if length == unknown else start + width + length, 0


def _last_packets(read: Read, size: int, stride: int) -> Iterator[tuple[int, bool, bytes]]:
    """Of a transport stream: each one's stream, whether it begins a PES packet, and its payload."""
    tail = read(max(0, size - _LAST_PACKETS * stride), _LAST_PACKETS * stride)
    for at in range(stride - 188, len(tail) - 187, stride):
        sync, high, low, flags, extra = tail[at : at + 5]
        if sync == 0x47 and flags & 0x10:
            payload = tail[at + (5 + extra if flags & 0x20 else 4) : at + 188]
            yield (high & 0x1F) << 8 | low, bool(high & 0x40), payload


def _missing_payload(read: Read, size: int, stride: int) -> int:
    """What the last PES packets lack of the lengths that they tell."""
    missing: dict[int, int] = {}
    for pid, begins, payload in _last_packets(read, size, stride):
        if begins:
            length = int.from_bytes(payload[4:6]) if payload.startswith(b"\0\0\1") else 0
            missing[pid] = length and 6 + length
        missing[pid] = max(0, missing.get(pid, 0) - len(payload))
    return sum(missing.values())


def ends_full(read: Read, size: int, stride: int, stream: int) -> bool:
    """Whether a stream's last transport packet has no padding, which that of a whole frame mostly has."""
    sizes = [len(payload) for pid, _, payload in _last_packets(read, size, stride) if pid == stream]
    return bool(sizes) and sizes[-1] in (184, 182, 176)  # The first of a frame may carry flags, or a clock.


def _boxes(read: Read, size: int) -> tuple[int, float]:
    """It visits only boxes that FFmpeg is about to read, and so none that an index of segments covers."""
    end = least = 0
    movie, has_fragments = (0, 0), False
    for _ in range(_MOST_BOXES):
        if len(box := read(end, 16)) < 8:
            break
        length, kind, long_length = struct.unpack(">I4sQ", box.ljust(16, b"\xff"))
        if (length := long_length if length == 1 else length) < 8:
            break
        start, end = end, end + length
        if kind in (b"moov", b"moof", b"mdat"):  # Some phones append bytes that are no box.
            least = end
            movie = (start, min(length, _MOST_MOVIE_BYTES)) if kind == b"moov" else movie
            has_fragments |= kind == b"moof"
        elif kind == b"sidx":
            end += _indexed_bytes(read(start, min(length, _MOST_MOVIE_BYTES)))
            least = end
        elif kind == b"mfra":  # It comes last. GStreamer's `mehd` counts a late start that its tracks do not.
            return least, 0
    header = read(*movie) if has_fragments else b""
    if (total := _TOTAL.search(header)) and (scale := _SCALE.search(header)) and any(scale[1]):
        ticks = total[1] or total[2]
        return least, int.from_bytes(ticks) / int.from_bytes(scale[1]) if ticks.strip(b"\xff") else 0
    return least, 0


def _indexed_bytes(box: bytes) -> int:
    """How far the segments that a `sidx` lists reach beyond it."""
    at, width = (28, 8) if box[8:9] == b"\1" else (24, 4)
    first, count = at + width + 4, int.from_bytes(box[at + width + 2 : at + width + 4])
    sizes = (int.from_bytes(box[n : n + 4]) & 0x7FFF_FFFF for n in range(first, first + 12 * count, 12))
    return int.from_bytes(box[at : at + width]) + sum(sizes)

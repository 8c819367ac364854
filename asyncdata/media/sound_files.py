"""Tells a sound file's format, and checks that it is whole, since libsndfile would read a part in silence."""

import functools
import re
import struct
import zlib
from itertools import pairwise
from typing import Literal

from asyncdata.errors import FormatError

_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MOST_PADDING = 2048
"""Writers leave a few stray bytes. More is sound that would be lost."""

_OTHERS = {
    "MP4 or M4A": rb".{4}ftyp",
    "AAC": rb"\xff[\xf0\xf1\xf8\xf9]",
    "MPEG Layer I or II": rb"\xff[\xf4-\xf7\xfc\xfd]",
    "WebM or Matroska": rb"\x1a\x45\xdf\xa3",
    "WMA": rb"\x30\x26\xb2\x75",
    "AIFF": rb"FORM",
    "NIST SPHERE": rb"NIST_1A",
}


def readable(data: bytes) -> bytes:
    """The file in a form of which libsndfile reads all. Only FLAC's damage is left for it to find."""
    start = _after_tags(data, 0)
    if start > len(data):
        raise FormatError("the sound is cut short within its tags")
    magic = data[start : start + 12]
    if magic[:4] in (b"RIFF", b"RIFX", b"RF64") and magic[8:] == b"WAVE":
        return _wav(data[start:])
    if magic.startswith(b"fLaC"):
        if data.find(magic[:8], start + 1) > 0:
            raise FormatError("the FLAC is several files joined, of which only the first would be read")
        return data[start:]
    if magic.startswith(b"OggS"):
        return _ogg(data[start:])
    if _mp3_frame(magic[:3]):
        return _mp3(data, start)
    for name, pattern in _OTHERS.items():
        if re.match(pattern, magic, re.DOTALL):
            raise FormatError(
                f"it is {name}, and Audio reads only WAV, FLAC, MP3 and Ogg. "
                "Convert it, or give decode a function of your own"
            )
    raise FormatError("it is no WAV, FLAC, MP3 or Ogg sound" if data else "it is empty")


def _after_tags(data: bytes, at: int) -> int:
    """Past any ID3 and APE tags, and padding."""
    while True:
        head = data[at : at + 16]
        if head.startswith(b"ID3"):
            size = functools.reduce(lambda size, byte: size << 7 | byte, head[6:10], 0)
            at += size + (20 if head[5:6] and head[5] & 0x10 else 10)
        elif head.startswith(b"APETAGEX"):
            at += 32 + int.from_bytes(head[12:], "little")
        elif head.startswith(b"TAG"):
            at += 128
        elif at and head.startswith(b"\0"):
            padding = data[at : at + _MOST_PADDING]
            if not (rest := padding.lstrip(b"\0")):
                return at if len(padding) == _MOST_PADDING else len(data)
            at += len(padding) - len(rest)
        else:
            return at


def _wav(data: bytes) -> bytes:
    number = struct.Struct(">I" if data.startswith(b"RIFX") else "<I")
    at, is_mp3, block = 12, False, 1
    while True:
        if at + 8 > len(data):
            raise FormatError("the WAV is cut short or corrupt: it ends before its samples")
        name, (size,) = data[at : at + 4], number.unpack_from(data, at + 4)
        if name == b"data":
            break
        if name == b"fmt " and at + 22 <= len(data):
            codec, block = struct.unpack_from(number.format[0] + "H10xH", data, at + 8)
            is_mp3 = codec == 0x55
        at += 8 + size + size % 2
    start, place = at + 8, at + 4
    if data.startswith(b"RF64") and data.startswith(b"ds64", 12) and start >= 56:
        number, place = struct.Struct("<Q"), 28
        (size,) = number.unpack_from(data, place)
    left = len(data) - start

    if (_is_huge(size) and size > left) or (size == 0 and not _is_chunk(data, start)):
        size = _streamed_size(data, start, 1 if is_mp3 else block or 1)
        data = b"".join([data[:place], number.pack(size), memoryview(data)[place + number.size :]])
    elif size > left:
        raise FormatError(f"the WAV is cut short: it has {left:,} of its {size:,} bytes of samples")
    elif left - size > _MOST_PADDING and not any(_is_chunk(data, start + size + pad) for pad in (0, 1)):
        raise FormatError(
            f"the WAV has {left - size:,} bytes more than its header tells, which would be lost"
        )
    return _mp3(data[: start + size], start) if is_mp3 else data


def _is_huge(size: int) -> bool:
    """A writer that cannot go back leaves zero, or about the most that a signed or unsigned size can be."""
    return 0x7FFF_0000 <= size <= 0x8000_FFFF or 0xFFFF_0000 <= size <= 0xFFFF_FFFF


def _streamed_size(data: bytes, start: int, block: int) -> int:
    """Of samples whose chunk does not tell it. `block` is the size of one sample of all channels."""
    order: Literal["big", "little"] = "big" if data.startswith(b"RIFX") else "little"
    if (told := int.from_bytes(data[4:8], order)) > len(data) and not _is_huge(told):
        raise FormatError(f"the WAV is cut short: it has {len(data):,} of its {told + 8:,} bytes")
    end = data.rfind(b"LIST", max(start, len(data) - (1 << 16)))  # GStreamer's tags come last.
    if end < 0 or not 0 <= len(data) - end - 8 - int.from_bytes(data[end + 4 : end + 8], order) <= 1:
        end = len(data)
    size = end - start
    is_padded = size % 2 == 0 and data[end - 1] == 0
    if size % block > is_padded:
        raise FormatError("the WAV is cut short within a sample")
    return size - size % block


def _is_chunk(data: bytes, at: int) -> bool:
    size = int.from_bytes(data[at + 4 : at + 8], "big" if data.startswith(b"RIFX") else "little")
    if data.startswith(b"ID3", at):
        return True
    return bool(_CHUNK_NAME.match(data, at)) and data[at : at + 4] != data[:4] and at + 8 + size <= len(data)


_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _ogg(data: bytes) -> bytes:
    # Ogg's checksum is zlib's with every bit in the opposite order, and without the inversions.
    mirrored = memoryview(data.translate(_REVERSED_BITS))
    at, last = 0, None
    while True:
        body = at + 27 + sum(data[at + 26 : at + 27])
        end = body + sum(data[at + 27 : body])
        if end > len(data):
            raise FormatError("the Ogg is cut short: its last page is missing")
        flags, stream, page = struct.unpack_from("<B8xII", data, at + 5)
        checksum = zlib.crc32(bytes(4), zlib.crc32(mirrored[at : at + 22], 0xFFFF_FFFF))
        checksum = zlib.crc32(mirrored[at + 26 : end], checksum) ^ 0xFFFF_FFFF
        if checksum != int.from_bytes(mirrored[at + 22 : at + 26], "big"):
            raise FormatError(f"the Ogg is corrupt: the page at byte {at:,} does not match its checksum")
        is_last = flags & 4
        if (last and stream != last[0]) or (is_last and data.find(b"OggS\0", end) >= 0):
            raise FormatError("the Ogg has several streams, of which only the first would be read")
        if last and page != last[1] + 1:
            raise FormatError(f"the Ogg is corrupt: a page is missing at byte {at:,}")
        if is_last:
            return data[:end]
        at, last = end, (stream, page)


_KILOBITS = (
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
"""Of Layer III, in MPEG-2 and in MPEG-1."""
_XING = (b"Xing", b"Info")


@functools.lru_cache(1024)
def _mp3_frame(header: bytes) -> int:
    """The size of a frame that begins with these three bytes, or 0 if none does."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version = header[1] >> 3 & 3
    rate = (44100, 48000, 32000, 0)[header[2] >> 2 & 3] * (1, 0, 2, 4)[version] // 4
    kilobits = _KILOBITS[version == 3][header[2] >> 4]
    if not (rate and kilobits):
        return 0
    return (144_000 if version == 3 else 72_000) * kilobits // rate + (header[2] >> 1 & 1)


def _counts(data: bytes, at: int, side: int) -> tuple[int, int | None]:
    """The frames and bytes that a Xing, Info or VBRI header in the frame at `at` tells, or 0 and None."""
    tag = data[at + 4 + side : at + 20 + side].ljust(16, b"\0")
    if not tag.startswith(_XING):
        return int.from_bytes(data[at + 50 : at + 54]), int.from_bytes(data[at + 46 : at + 50])
    flags, *numbers = struct.unpack(">4xIII", tag)
    return numbers[0] if flags & 1 else 0, numbers[flags & 1] if flags & 2 else None


def _mp3(data: bytes, start: int) -> bytes:
    """Its frames after a Xing header that counts them, without which libsndfile stops at an estimate."""
    header, runs, count, at = data[start : start + 4].ljust(4, b"\0"), [], 0, start
    is_mono, is_mpeg1 = header[3] >> 6 == 3, header[1] & 0x18 == 0x18
    side = (17 if is_mono else 32) if is_mpeg1 else (9 if is_mono else 17)
    parts, held = [], 0  # For each of several joined files: the frames and bytes before it, and its counts.
    while at < len(data) and not data.startswith(b"LYRICSBEGIN", at):
        begin = at
        while size := _mp3_frame(data[at : at + 3]):
            if data.startswith(_XING, at + 4 + side) or data.startswith(b"VBRI", at + 36):
                parts.append((count, held + at - begin, *_counts(data, at, side)))
            at += size
            count += 1
        if at == begin:
            raise FormatError(f"the MP3 is cut short or corrupt: no frame begins at byte {at:,}")
        if at > len(data):
            raise FormatError("the MP3 is cut short within a frame")
        runs.append(data[begin:at])
        held += at - begin
        at = _after_tags(data, at)
    frames = b"".join(runs)

    for (first, offset, told, told_size), (last, end, _, _) in pairwise([*parts, (count, held, 0, None)]):
        if told_size == held - offset or told == count - first - 1:
            break  # A tool that joins or trims files has counted them all, and left the later headers stale.
        if told_size == end - offset:  # Some encoders count the header's own frame.
            continue
        if told > last - first - 1:
            raise FormatError(f"the MP3 is cut short: it has {last - first - 1:,} of its {told:,} frames")
        if not told and told_size and told_size > len(data) - offset:  # Some count the tags too.
            raise FormatError(f"the MP3 is cut short: it has {end - offset:,} of its {told_size:,} bytes")

    is_xing = frames.startswith(_XING, 4 + side)
    told, told_size = parts[0][2:] if is_xing else (0, None)
    if is_xing and told == count - 1 and told_size in (None, held):
        return frames
    if told and told_size and told in (count - 1, count):
        # Only the counts are off, so keep what it says of the encoder's delay.
        return frames[: 12 + side] + struct.pack(">II", count - 1, len(frames)) + frames[20 + side :]
    if is_xing:
        frames, count = frames[_mp3_frame(header[:3]) :], count - 1
    own = bytes([0xFF, header[1] | 1, 0x90 | header[2] & 0x0C, header[3]])
    xing = own + bytes(side) + b"Xing" + struct.pack(">II", 1, count)
    return xing.ljust(_mp3_frame(own[:3]), b"\0") + frames

"""A JPEG into its pixels, as they are stored, through simplejpeg: strictly, and without the GIL."""

import functools
import io
import re
import struct

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.media.pillow import (
    DecodeErrors,
    Pixels,
    as_array,
    check_size,
    exif_orientation,
    library,
    strict_opener,
)

JPEG_MAGIC = b"\xff\xd8\xff"

_JFIF, _EXIF, _ICC, _SCAN = 0xE0, 0xE1, 0xE2, 0xDA
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_NO_SEGMENT = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xD8)})
_END = b"\xff\xd9"
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")


def _segments(data: bytes) -> list[tuple[int, int, int]]:
    """The marker, start and end of each segment of a JPEG's header, past stray bytes as libjpeg goes."""
    segments, start, marker = [], 2, 0
    while marker != _SCAN:
        if data[start] != 0xFF or (marker := data[start + 1]) in _NO_SEGMENT:
            start += 1
            continue
        end = start + 2 + data[start + 2] * 256 + data[start + 3]
        segments.append((marker, start, end))
        start = end
    return segments


class Jpeg:
    """A JPEG whose header is read, so that a crop and a scale can be chosen before it is decoded."""

    __slots__ = ("_components", "_data", "_frame", "height", "orientation", "scalable", "width")

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._data = data
        self._frame = self.orientation = 0
        try:
            for marker, start, end in _segments(data):
                if marker in _FRAMES and not self._frame:
                    self._frame = marker
                    self.height, self.width, self._components = struct.unpack_from(">HHB", data, start + 5)
                elif marker == _EXIF and not self.orientation and data.startswith(b"Exif\0", start + 4):
                    self.orientation = exif_orientation(data[start + 10 : end])
        except (IndexError, struct.error):
            raise FormatError("the JPEG is cut short in its header") from None
        if not self._frame:
            raise FormatError("the JPEG's header gives no size")
        check_size(self.width * self.height, max_pixels)
        # simplejpeg takes a size rather than a scale, and below 8 pixels two scales may give one size.
        self.scalable = self._frame <= _PROGRESSIVE and self.width >= 8 and self.height >= 8

    def pixels(self, mode: str, divisor: int = 1) -> Pixels:
        """A new array in a mode of `Image` or in "BGR", with each side divided and rounded up."""
        if self._components == 4:
            # Adobe's programs store the inks inverted, and every other one has followed them.
            stored, pixels = "CMYK", ~self._decode("CMYK", 4, divisor)
        elif mode == "RGB" or mode == "BGR" or mode == "RGBA":
            return self._decode(mode, len(mode), divisor)
        elif self._components == 1:
            return self._decode("GRAY", 1, divisor)
        else:
            # libjpeg's own grey differs from that of the other formats where colours are saturated.
            stored, pixels = "RGB", self._decode("RGB", 3, divisor)
        if mode == "raw":
            return pixels
        return as_array(library("PIL.Image").frombytes(stored, pixels.shape[1::-1], pixels), mode).copy()

    def _decode(self, colorspace: str, channels: int, divisor: int) -> Pixels:
        if self._frame > _PROGRESSIVE:  # Lossless, or arithmetic coding.
            return self._decode_with_pillow(colorspace, divisor)
        height, width = -(-self.height // divisor), -(-self.width // divisor)
        # Given a buffer, simplejpeg cannot exceed the size that was checked.
        pixels = np.empty((height, width, channels), np.uint8)
        decode = library("simplejpeg").decode_jpeg
        try:
            decode(self._data, colorspace, min_height=height, min_width=width, buffer=pixels)
            return pixels
        except ValueError:
            pass

        # A strict decoder stops at its first complaint, and a lenient one fills what is missing with grey.
        # So take away what it complains of needlessly, and keep it strict for the picture itself.
        data = self._tidied()
        again = functools.partial(decode, data, colorspace, min_height=height, min_width=width, buffer=pixels)
        try:
            try:
                again()
            except ValueError as complaint:
                if not _is_padding(data, str(complaint)):
                    raise
                again(strict=False)
        except ValueError as error:
            if "subsampling" in str(error):
                return self._decode_with_pillow(colorspace, divisor)
            raise FormatError(f"the JPEG is cut short or corrupt: {error}") from error
        return pixels

    def _tidied(self) -> bytes:
        """The same picture without the flaws that cameras and editors leave around it."""
        data, parts = self._data, [b"\xff\xd8"]
        for marker, start, end in _segments(data):
            segment = data[start:end]
            if marker == _JFIF and segment.startswith(b"JFIF\0", 4):
                segment = segment[:9] + b"\x01" + segment[10:]  # The only version that libjpeg knows.
            elif marker == _SCAN and self._frame in _SEQUENTIAL:
                segment = segment[:-3] + b"\x00\x3f\x00"  # These mean nothing here, and some phones write 0.
            if marker not in (_EXIF, _ICC):
                parts.append(segment)
        parts.append(data[end:])
        if data.find(_END, end) < 0:
            # The decoder notices what a scan lacks, but not that later scans are missing.
            if self._frame not in _SEQUENTIAL or segment[4:5] != bytes([self._components]):
                raise FormatError("the JPEG is cut short")
            parts.append(_END)
        return b"".join(parts)

    def _decode_with_pillow(self, colorspace: str, divisor: int) -> Pixels:
        data = self._tidied()
        # Pillow is as lenient as libjpeg can be, so a missing end is the only sign of a cut.
        _, _, first_scan = _segments(self._data)[-1]
        if self._data.find(_END, first_scan) < 0:
            raise FormatError("the JPEG is cut short")
        with DecodeErrors("JPEG"):
            image = strict_opener("Jpeg")(io.BytesIO(data))
            if image.size != (self.width, self.height):
                raise FormatError("the JPEG's header gives two sizes")
            image = image.reduce(divisor)
            if colorspace == "CMYK":
                return ~as_array(image, "CMYK")
            return as_array(image, "L" if colorspace == "GRAY" else colorspace).copy()


def _is_padding(data: bytes, complaint: str) -> bool:
    """Whether libjpeg complains of filler after a scan, rather than of data that damage has left over."""
    stray = _STRAY.search(complaint)
    if stray is None:
        return False
    count, marker = int(stray[1]), b"\xff" + bytes.fromhex(stray[2])
    if marker != _END:
        return bytes(count) + marker in data
    before_the_end = data.split(_END)[:-1]
    return count <= 8 or any(len(set(part[-count:])) == 1 for part in before_the_end)

"""The image decoder: decode, crop, resize and flip in one call."""

import functools
import importlib.util
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from asyncdata import checks
from asyncdata.errors import FormatError, brief
from asyncdata.media import crops
from asyncdata.media.crops import ORIENTATIONS, UPRIGHT, Box, Orientation
from asyncdata.media.decoder import Draw, MediaDecoder
from asyncdata.media.jpeg import JPEG_MAGIC, Jpeg
from asyncdata.media.pillow import Color, Pixels, library, read_pages

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}


@dataclass(frozen=True, repr=False)
class Image(MediaDecoder):
    """Decodes an image file into an array of height by width by channels.

    Args:
        size: The side of a square result, or its height and width. None keeps the picture's own.
        crop: "random" is torchvision's `RandomResizedCrop`. "center" resizes the shorter side to
            `size / 0.875`, such as 256 for 224, and takes the middle. None stretches the whole picture.
        flip: Whether to mirror half of the pictures, at random.
        mode: "RGB", "L" or "RGBA" give uint8. "raw" gives the file's own values, dtype and palette ids,
            resized by the nearest pixel, and several pages as pages by height by width by channels.
        exif: Whether to turn the picture upright by its EXIF orientation.
        background: What shows through transparency in "RGB" and "L": a CSS colour, or red, green and blue.
        max_pixels: A file with more, over all of its pages, is refused before it is decoded.
        scale: The least and greatest share of the picture's area that a random crop takes.
        ratio: The least and greatest width over height of a random crop.
    """

    size: int | tuple[int, int] | None = None
    _: KW_ONLY
    crop: Literal["random", "center"] | None = None
    flip: bool = False
    mode: Literal["RGB", "L", "RGBA", "raw"] = "RGB"
    exif: bool = True
    background: str | tuple[int, int, int] = "white"
    max_pixels: int = 128_000_000
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        checks.choice("Image's crop", self.crop, ("random", "center", None))
        checks.choice("Image's mode", self.mode, (*_CHANNELS, "raw"))
        for name, value in ("flip", self.flip), ("exif", self.exif):
            if not isinstance(value, bool):
                raise TypeError(f"Image's {name} must be True or False, not {brief(value)}.")
        checked = {
            "size": checked_size("Image", self.size),
            "background": self.background if isinstance(self.background, str) else _color(self.background),
            "max_pixels": checks.whole("Image's max_pixels", self.max_pixels),
            "scale": _checked_range("Image's scale", self.scale),
            "ratio": _checked_range("Image's ratio", self.ratio),
        }
        for name, plain in checked.items():
            object.__setattr__(self, name, plain)
        _color(self.background)
        if self.crop is not None and self.size is None:
            raise ValueError(f"Image's crop needs a size, as in Image(224, crop={self.crop!r}).")
        if self.scale[1] > 1:
            raise ValueError(f"Image's scale is a share of the area, so at most 1, not {self.scale}.")
        if self.crop != "random" and (self.scale, self.ratio) != (Image.scale, Image.ratio):
            raise ValueError("Image's scale and ratio apply only with crop='random'.")

    @property
    def random(self) -> bool:
        """Whether decoding needs random numbers."""
        return self.flip or self.crop == "random"

    @property
    def shape(self) -> tuple[int, int, int] | None:
        """The shape of every result, if they are all uint8 arrays of one shape."""
        if self.size is None or self.mode == "raw":
            return None
        return (*self._target(0, 0), _CHANNELS[self.mode])

    def decode(self, data: bytes, draw: Draw | None = None, out: Pixels | None = None) -> Pixels:
        """The picture in `data`, as a new array or in `out`.

        Args:
            data: A whole file. Its format is told by these bytes.
            draw: Gives uniform numbers in [0, 1). The crop and flip depend only on them and on the upright
                picture's size, so a photo and its mask stay aligned if they get the same numbers.
            out: A C-contiguous uint8 array of `shape` to fill.

        Raises:
            FormatError: The file is cut, corrupt, too large or not faithfully convertible to `mode`.
        """
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        draw = draw or self._no_draw()
        if self.mode == "raw":
            return self._decode_raw(data, draw)

        jpeg = Jpeg(data, self.max_pixels) if data.startswith(JPEG_MAGIC) else None
        if jpeg is not None:
            height, width, orientation = jpeg.height, jpeg.width, jpeg.orientation
        else:
            [(pixels, orientation)] = read_pages(data, self.mode, _color(self.background), self.max_pixels)
            height, width, _ = pixels.shape

        # The crop is chosen in the upright picture, but taken from the stored one: only the result is turned.
        turn = ORIENTATIONS.get(orientation, UPRIGHT) if self.exif else UPRIGHT
        transpose, mirror, reverse_rows = turn
        if transpose:
            height, width = width, height
        target_height, target_width = self._target(height, width)
        flip, box = self._choose(width, height, target_width, target_height, draw)
        if turn is not UPRIGHT:
            box = crops.stored_box(box, width, height, turn)
        if transpose:
            target_height, target_width = target_width, target_height
        mirror ^= flip

        as_bgr = False
        if jpeg is not None:
            as_bgr = mirror and self.mode == "RGB" and turn is UPRIGHT
            divisor = crops.reduction(box, target_width, target_height) if jpeg.scalable else 1
            pixels = jpeg.pixels("BGR" if as_bgr else self.mode, divisor)
            if divisor > 1:
                box = (box[0] / divisor, box[1] / divisor, box[2] / divisor, box[3] / divisor)
        if box != (0, 0, target_width, target_height) or pixels.shape[:2] != (target_height, target_width):
            pixels = _resized(pixels, box, target_width, target_height, self.crop == "center")
        if as_bgr:
            return _mirror_bgr(pixels, out)
        return deliver(pixels, (transpose, mirror, reverse_rows), out)

    def _decode_raw(self, data: bytes, draw: Draw) -> Pixels:
        if data.startswith(JPEG_MAGIC):
            jpeg = Jpeg(data, self.max_pixels)
            stored = [(jpeg.pixels("raw"), jpeg.orientation)]
        else:
            stored = read_pages(data, "raw", _color(self.background), self.max_pixels)
        pages = [
            _turned(pixels, ORIENTATIONS.get(orientation, UPRIGHT) if self.exif else UPRIGHT)
            for pixels, orientation in stored
        ]
        if len({(page.shape, page.dtype) for page in pages}) > 1:
            raise FormatError("the image's pages differ in size or type, so they do not fit in one array")

        height, width, _ = pages[0].shape
        target_height, target_width = self._target(height, width)
        flip, (left, top, right, bottom) = self._choose(width, height, target_width, target_height, draw)
        if self.size is not None:
            rows, columns = _nearest(top, bottom, target_height), _nearest(left, right, target_width)
            pages = [page[rows].take(columns, axis=1) for page in pages]
        result = np.empty((len(pages), *pages[0].shape), pages[0].dtype)
        for page, out in zip(pages, result, strict=True):
            deliver(page, (False, flip, False), out)
        return result if len(pages) > 1 else result[0]

    def _target(self, height: int, width: int) -> tuple[int, int]:
        size = self.size
        if size is None:
            return height, width
        return (size, size) if isinstance(size, int) else size

    def _choose(
        self, width: int, height: int, target_width: int, target_height: int, draw: Draw
    ) -> tuple[bool, Box]:
        """Whether to flip, and the crop, for an upright picture."""
        flip = self.flip and bool(draw() < 0.5)
        if self.crop == "random":
            return flip, crops.random_box(width, height, self.scale, self.ratio, draw)
        if self.crop == "center":
            return flip, crops.center_box(width, height, target_width, target_height)
        return flip, (0, 0, width, height)


def checked_size(decoder: str, size: Any) -> int | tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list):
        return checks.whole(f"{decoder}'s size", size)
    if len(size) != 2:
        raise ValueError(f"{decoder}'s size must be a number, or a height and a width, not {brief(size)}.")
    return checks.whole(f"{decoder}'s height", size[0]), checks.whole(f"{decoder}'s width", size[1])


def _checked_range(what: str, pair: Any) -> tuple[float, float]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{what} must be two numbers, the least and the greatest, not {brief(pair)}.")
    least, greatest = checks.positive(what, pair[0]), checks.positive(what, pair[1])
    if least > greatest:
        raise ValueError(f"{what} must have the least number first, not {brief(pair)}.")
    return least, greatest


def _color(background: Any) -> Color:
    if isinstance(background, str):
        if background == "white":  # The default decoder is built even where Pillow is not installed.
            return 255, 255, 255
        try:
            background = library("PIL.ImageColor").getrgb(background)
        except ValueError:
            raise ValueError(f"Image's background is no known colour: {brief(background)}.") from None
    if not isinstance(background, tuple | list) or len(background) != 3:
        raise TypeError(
            f"Image's background must be a name, or red, green and blue, not {brief(background)}."
        )
    red, green, blue = (checks.whole("Image's background", value, least=0) for value in background)
    if max(red, green, blue) > 255:
        raise ValueError(f"Image's background must have values of at most 255, not {brief(background)}.")
    return red, green, blue


@functools.cache
def _resizing() -> tuple[Any, Any, dict[int, Any]] | None:
    """The resizer's module, its options for Pillow's bilinear filter, and its pixel types by channels."""
    if not importlib.util.find_spec("cykooz_resizer"):  # It has no wheel for Linux on Arm.
        return None
    resizer = library("cykooz_resizer")
    bilinear = resizer.ResizeOptions(resizer.ResizeAlg.convolution(resizer.FilterType.bilinear))
    return resizer, bilinear, {1: resizer.PixelType.U8, 3: resizer.PixelType.U8x3}


def _resized(pixels: Pixels, box: Box, width: int, height: int, sees_outside: bool) -> Pixels:
    """The box at a new size. With `sees_outside`, as if the picture were resized and then cropped."""
    rows, columns, channels = pixels.shape
    left, top, right, bottom = box
    if sees_outside:
        reach = max((right - left) / width, (bottom - top) / height, 1)
        x0, y0 = max(0, int(left - reach)), max(0, int(top - reach))
        x1, y1 = min(columns, math.ceil(right + reach)), min(rows, math.ceil(bottom + reach))
    else:
        x0, y0, x1, y1 = int(left), int(top), math.ceil(right), math.ceil(bottom)

    if channels == 4 or not (resizing := _resizing()):
        # Dividing by a small alpha magnifies any difference in rounding, so only Pillow matches Pillow.
        pillow = library("PIL.Image")
        inner = (left - x0, top - y0, right - x0, bottom - y0)
        picture = pillow.fromarray(pixels[y0:y1, x0:x1, 0 if channels == 1 else slice(None)])
        return np.atleast_3d(np.asarray(picture.resize((width, height), pillow.BILINEAR, inner)))

    resizer, options, pixel_types = resizing
    if (x0, y0, x1, y1) != box:
        options = options.copy()
        # Rounding must not carry the box past the edge, which the resizer refuses.
        slack = 1e-9
        options.crop_box = resizer.CropBox(left - x0, top - y0, right - left - slack, bottom - top - slack)
    # The resizer takes only bytes. A memoryview copies whole rows, where older NumPy goes byte by byte.
    crop = pixels.reshape(rows, -1)[y0:y1, x0 * channels : x1 * channels].data.tobytes()
    source = resizer.ImageData(x1 - x0, y1 - y0, pixel_types[channels], crop)
    result = resizer.ImageData(width, height, pixel_types[channels])
    # A new resizer costs next to nothing, and one that is kept holds on to its largest buffer.
    resizer.Resizer().resize(source, result, options)
    return np.ndarray((height, width, channels), np.uint8, result.get_buffer())


def _nearest(start: float, end: float, count: int) -> Pixels:
    """The indexes of the pixels under the centres of `count` new ones."""
    return (start + (np.arange(count) + 0.5) * ((end - start) / count)).astype(np.intp)


def _turned(pixels: Pixels, turn: Orientation) -> Pixels:
    transpose, mirror, reverse_rows = turn
    if transpose:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if reverse_rows else 1, :: -1 if mirror else 1]


def deliver(pixels: Pixels, turn: Orientation, out: Pixels | None) -> Pixels:
    """The pixels, turned, in `out` or in an array that the caller may keep."""
    if turn != UPRIGHT:
        pixels = _turned(pixels, turn)
    elif out is None and pixels.flags.owndata and pixels.flags.carray:
        return pixels
    if out is None:
        out = np.empty(pixels.shape, pixels.dtype)
    if pixels.strides[1] == out.strides[1]:
        out[...] = pixels
    else:
        # NumPy would run its inner loop over one pixel's channels, which takes four times as long.
        for channel in range(pixels.shape[2]):
            out[..., channel] = pixels[..., channel]
    return out


_WORDS = {size: (np.dtype(f"<u{size}"), np.dtype(f">u{size}")) for size in (1, 2, 4, 8)}


def _mirror_bgr(pixels: Pixels, out: Pixels | None) -> Pixels:
    """A row of BGR, with its bytes reversed, is the mirrored row in RGB.

    NumPy reverses up to 8 bytes at a step, by reading words backwards and in the other byte order.
    That is 20 times as fast as reversing pixels of 3 bytes.
    """
    if out is None:
        out = np.empty(pixels.shape, np.uint8)
    height, width, _ = pixels.shape
    word = math.gcd(width, 8)
    little, big = _WORDS[word]
    shape = height, width * 3 // word
    np.ndarray(shape, little, out)[...] = np.ndarray(shape, big, pixels)[:, ::-1]
    return out

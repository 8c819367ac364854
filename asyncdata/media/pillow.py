"""Tells an image file's format, and reads its pixels as they are stored, through Pillow."""

import functools
import io
import re
import struct
import types
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError, require

Pixels = NDArray[Any]
Color = tuple[int, int, int]

_MAGIC = re.compile(
    rb"""
      (?P<Jpeg> \xff\xd8\xff )
    | (?P<Png>  \x89PNG\r\n\x1a\n )
    | (?P<WebP> RIFF .{4} WEBP )
    | (?P<Gif>  GIF8[79]a )
    | (?P<Tiff> II[*+]\x00 | MM\x00[*+] )
    | (?P<Avif> .{4} ftyp (?: avi[fs] | m[is]f1 (?:.{4}){1,12}? avi[fs] ) )
    # These two begin with letters that text may begin with, so more of their headers must fit.
    | (?P<Bmp>  BM .{12} [\x0c\x28\x34\x38\x40\x6c\x7c] \x00{3} )
    | (?P<Ppm>  P[1-6f] \s (?: (?: \s | \#[^\r\n]*+ )*+ \d++ ){2} \s )
    """,
    re.VERBOSE | re.DOTALL,
)
"""By the name of Pillow's plugin. It is not left to guess, as it hands some formats to outside programs."""

_ORIENTATION = 274
_USE_RAW = 'Image(mode="raw")'


@functools.cache
def library(module: str) -> Any:
    return require(module, "images", "Decoding images")


def is_image(data: bytes) -> bool:
    """Whether the bytes begin as those of a format that `Image` reads."""
    return _MAGIC.match(data) is not None


def check_size(pixels: int, max_pixels: int) -> None:
    if pixels == 0:
        raise FormatError("the image has no pixels")
    if pixels > max_pixels:
        raise FormatError(f"the image has {pixels:,} pixels, more than Image(max_pixels={max_pixels:_})")


def exif_orientation(exif: bytes) -> int:
    """1 for a block that has none or is broken, which is no reason to lose a sound picture."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION:
                # It should be a short, but some cameras write a long.
                return int(struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)[0])
    except struct.error:
        pass
    return 1


_SUBFILE, _WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC = 254, 256, 257, 258, 262
_SAMPLES, _PLANAR, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 277, 284, 338, 339
_NATIVE_LAYOUTS = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


class DecodeErrors:
    """Turns whatever Pillow raises for a bad file, which may be nearly anything, into a `FormatError`."""

    def __init__(self, format_name: str) -> None:
        self._format_name = format_name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, FormatError | ImportError | MemoryError):
            raise FormatError(f"the {self._format_name} cannot be read: {error}") from error


@functools.cache
def strict_opener(plugin: str) -> Any:
    """Pillow's class for a format, made deaf to Pillow's settings, which belong to the whole program.

    `PIL.Image.open` is avoided because it applies a size limit of its own.
    """
    files, module = library("PIL.ImageFile"), library(f"PIL.{plugin}ImagePlugin")
    if not getattr(module, "SUPPORTED", True):
        raise ImportError(f"This build of Pillow cannot read {plugin.upper()}. Its wheels on PyPI can.")
    # Training scripts often set LOAD_TRUNCATED_IMAGES, with which `load` leaves what it cannot read black.
    # It has no argument for that, so this is the same function with its own copy of the module's globals.
    load = files.ImageFile.load
    settings = {**vars(files), "LOAD_TRUNCATED_IMAGES": False}
    strict_load = types.FunctionType(load.__code__, settings, closure=load.__closure__)
    strict = type("StrictImageFile", (files.ImageFile,), {"load": strict_load})
    bases = (getattr(module, f"{plugin}ImageFile"), strict)
    return type(plugin, (_StoredTiff, *bases) if plugin == "Tiff" else bases, {})


class _StoredTiff:
    """Replaces the steps in which Pillow applies its size limit to a TIFF, and turns it unasked."""

    def load_prepare(self: Any) -> None:
        if self.use_load_libtiff:
            # libtiff gives native byte order, and Pillow would swap these big-endian types once more.
            [tile] = self.tile
            layout, *rest = tile.args
            self.tile = [tile._replace(args=(_NATIVE_LAYOUTS.get(layout, layout), *rest))]
        elif self.tag_v2.get(_PLANAR) == 2 and len(self.getbands()) > 1 and max(self.tag_v2[_BITS]) > 8:
            raise FormatError("the TIFF has uncompressed planes of 16 bits, which Pillow would garble")
        self._size = self.tag_v2[_WIDTH], self.tag_v2[_HEIGHT]
        self.im = library("PIL.Image").new(self.mode, self.size).im
        library("PIL.ImageFile").ImageFile.load_prepare(self)

    def load_end(self) -> None:
        pass


def read_pages(data: bytes, mode: str, background: Color, max_pixels: int) -> list[tuple[Pixels, int]]:
    """The pixels and EXIF orientation of each page of a file that is no JPEG. Only "raw" may have several."""
    magic = _MAGIC.match(data)
    if magic is None or magic.lastgroup is None:
        raise FormatError("it is no JPEG, PNG, WebP, AVIF, GIF, TIFF, BMP or PPM image")
    with DecodeErrors(magic.lastgroup.upper()):
        image = _open(magic.lastgroup, data, max_pixels)
        numbers = _page_numbers(image, max_pixels)
        if len(numbers) > 1 and mode != "raw":
            raise FormatError(f"the image has {len(numbers)} pages or frames. {_USE_RAW} gives them all")
        pages: list[tuple[Pixels, int]] = []
        for number in numbers:
            image.seek(number)
            if image.format == "GIF":  # A later frame may enlarge the canvas.
                check_size(image.width * image.height * len(numbers), max_pixels)
            if mode != "raw":
                pixels = as_array(_eight_bits(image, data), mode, background)
            elif image.format == "GIF" and len(numbers) > 1:
                # Each frame may have its own palette, and is drawn over the last, so ids would mean nothing.
                pixels = as_array(image, "RGBA")
            else:
                pixels = _own_values(image, data)
            pages.append((pixels, _orientation(image)))
        return pages


def _open(plugin: str, data: bytes, max_pixels: int) -> Any:
    if plugin == "Gif":  # Pillow may fill the canvas as it opens the file.
        width, height = struct.unpack_from("<HH", data, 6)
        check_size(max(1, width * height), max_pixels)
    if plugin == "Png":
        _check_png(data)
    opener = strict_opener(plugin)
    try:
        return opener(io.BytesIO(data))
    except Exception:
        if plugin != "Avif" or b"Exif" not in data:
            raise
    # A broken EXIF item fails an AVIF, which keeps its orientation elsewhere. An unknown item is ignored.
    return opener(io.BytesIO(data.replace(b"Exif", b"skip", 1)))


def _check_png(data: bytes) -> None:
    """Pillow ignores the checksums of the pixels' chunks, and so would give a garbled picture."""
    start = 8
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        if kind == b"IEND":
            return
        if kind in (b"IDAT", b"fdAT"):
            checksum = zlib.crc32(memoryview(data)[start + 4 : end])
            if checksum.to_bytes(4, "big") != data[end : end + 4]:
                raise FormatError("the PNG is cut short or corrupt: its pixels do not match their checksum")
        start = end + 4


def _page_numbers(image: Any, max_pixels: int) -> list[int]:
    count = getattr(image, "n_frames", 1)
    if image.format != "TIFF":
        check_size(image.width * image.height * count, max_pixels)
        return list(range(count))
    numbers, pixels = [], 0
    for number in range(count):
        image.seek(number)
        is_thumbnail = number > 0 and image.tag_v2.get(_SUBFILE, 0) & 1
        if not is_thumbnail:
            numbers.append(number)
            pixels += image.width * image.height
            check_size(pixels, max_pixels)
    return numbers


def _orientation(image: Any) -> int:
    """Of a loaded image, since a PNG's EXIF may follow its pixels."""
    if image.format == "TIFF":
        orientation = image.tag_v2.get(_ORIENTATION)
        return orientation if isinstance(orientation, int) else 1
    exif = image.info.get("exif")
    if exif is None and (text := image.info.get("Raw profile type exif")):
        try:  # ImageMagick's form: three lines of preamble, then hexadecimal.
            exif = bytes.fromhex("".join(text.split("\n")[3:]))
        except ValueError:
            return 1
    return exif_orientation(exif) if isinstance(exif, bytes) else 1


def as_array(image: Any, mode: str, background: Color = (255, 255, 255)) -> Pixels:
    """An image of 8 bits as a read-only array in `mode`."""
    if mode == "BGR":
        return as_array(image, "RGB")[..., ::-1]
    image.load()
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        if mode != "RGBA":
            canvas = library("PIL.Image").new("RGB", image.size, background)
            canvas.paste(image, mask=image)
            image = canvas
    elif image.mode == "LAB":  # Pillow converts it to nothing else.
        image = image.convert("RGB")
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _bits(image: Any, data: bytes) -> int:
    """How many bits the file has for each value. Formats that never have more than 8 count as 8."""
    if image.format == "PNG":
        return data[24]
    if image.format == "TIFF":
        return int(max(image.tag_v2.get(_BITS, (1,))))
    if image.format == "AVIF":
        has_high_depth = data[data.index(b"av1C") + 6] & 0x40
        return 10 if has_high_depth else 8
    return 8


def _eight_bits(image: Any, data: bytes) -> Any:
    """The image in a form that Pillow converts rightly. It would clip deeper values to white."""
    is_deep_grey = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    is_signed = image.format == "TIFF" and 2 in image.tag_v2.get(_SAMPLE_FORMAT, ())
    if is_signed or (image.mode in ("I", "F") and not is_deep_grey):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit"
        raise FormatError(
            f"the image has {kind} values, with no known black and white. {_USE_RAW} keeps them"
        )
    image.load()
    transparent = image.info.get("transparency")
    if is_deep_grey:
        values = np.asarray(image)
        bits = _bits(image, data) if image.format == "TIFF" else 16
        grey = (values >> (bits - 8)).astype(np.uint8)
        if image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == 0:
            grey = ~grey  # Zero is white, which Pillow heeds only up to 8 bits.
        if transparent is not None:
            grey = np.dstack([grey, (values != transparent) * np.uint8(255)])
        return library("PIL.Image").fromarray(grey)
    if image.format == "PNG" and transparent is not None:
        # Pillow scales the pixels to 8 bits, but not the value that marks them as transparent.
        bits = _bits(image, data)
        if image.mode == "RGB" and bits == 16:
            image.info["transparency"] = tuple(value >> 8 for value in transparent)
        elif image.mode == "L" and transparent < 2**bits:
            image.info["transparency"] = transparent * (255 // (2**bits - 1))
    return image


def _own_values(image: Any, data: bytes) -> Pixels:
    """The file's values, with Pillow's scaling, widening and inverting of them undone."""
    bits = _bits(image, data)
    if image.format == "PPM" and image.mode not in ("1", "F"):
        return _ppm_values(image)
    if bits > 8 and image.mode[0] not in "IF":
        raise FormatError(f"the image has colours of more than 8 bits, which {_USE_RAW} cannot keep")
    values: Pixels = np.atleast_3d(np.asarray(image))
    if image.mode == "1":
        values = values.astype(np.uint8)
    elif image.mode == "L" and bits < 8:
        values = values // (255 // (2**bits - 1))
    if image.format == "TIFF":
        return _tiff_values(image, values, bits)
    if image.format == "PPM" and image.mode == "1":
        return 1 - values  # A set bit is ink.
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _ppm_values(image: Any) -> Pixels:
    codec, _, _, arguments = image.tile[0]
    scaled_to = 65535 if image.mode == "I" else 255
    largest = scaled_to if codec == "raw" else arguments[-1]
    if largest > scaled_to:
        raise FormatError(f"the image has colours of more than 8 bits, which {_USE_RAW} cannot keep")
    values: Pixels = np.atleast_3d(np.asarray(image))
    if largest != scaled_to:
        values = np.rint(values * (largest / scaled_to))
    return values.astype(np.min_scalar_type(scaled_to), copy=False)


def _tiff_values(image: Any, values: Pixels, bits: int) -> Pixels:
    tags = image.tag_v2
    is_premultiplied = 1 in tags.get(_EXTRA_SAMPLES, ())
    if is_premultiplied or tags.get(_SAMPLES, 1) > values.shape[2]:
        raise FormatError(f"the image has extra or premultiplied channels, which {_USE_RAW} cannot keep")
    if tags.get(_PHOTOMETRIC, 0) == 0 and bits <= 8:  # Zero is white.
        values = 2**bits - 1 - values
    kind = {1: "u", 2: "i", 3: "f"}[tags.get(_SAMPLE_FORMAT, (1,))[0]]
    return values.astype(f"{kind}{-(-bits // 8)}", copy=False)

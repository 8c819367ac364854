"""`Image` against Pillow and plain restatements of torchvision's recipes, on generated files."""

import dataclasses
import functools
import io
import math
import pickle
import random
import struct
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageFile, ImageOps, PngImagePlugin

from asyncdata import FormatError, Image
from asyncdata.media import crops, images, pillow
from asyncdata.media.decoder import KINDS

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"]
RAW = Image(mode="raw")
NAMES_RAW = 'mode="raw"'


@functools.cache
def photo(height=60, width=84):
    """Noise whose detail falls off with frequency as a photograph's does."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / max(height, width)
    spectrum = np.fft.rfft2(rng.normal(size=(4, height, width))) / frequency
    light, *tints = np.fft.irfft2(spectrum, (height, width))
    pixels = np.dstack([light + tint / 2 for tint in tints])
    return (128 + 60 * (pixels - pixels.mean()) / pixels.std()).clip(0, 255).astype(np.uint8)


def encode(picture, format="JPEG", **options):
    file = io.BytesIO()
    if format == "AVIF":
        options["speed"] = 10
    (Pillow.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, format, **options)
    return file.getvalue()


def several(pages, format, **options):
    first, *rest = map(Pillow.fromarray, pages)
    return encode(first, format, save_all=True, append_images=rest, **options)


def opened(data):
    return Pillow.open(io.BytesIO(data))


def draws(seed):
    return random.Random(seed).random


def difference(ours, theirs):
    theirs = np.atleast_3d(np.asarray(theirs))
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs)


def same(ours, theirs):
    return difference(ours, theirs).max() == 0


def augmented(picture, image, seed, resample=Pillow.BILINEAR):
    """What torchvision would do to a Pillow image, with the crop and flip that `image` gets from `seed`."""
    draw = draws(seed)
    flip = image.flip and draw() < 0.5
    if image.crop == "random":
        picture = picture.crop(crops.random_box(*picture.size, image.scale, image.ratio, draw))
    if image.size:
        picture = picture.resize(np.broadcast_to(image.size, 2)[::-1].tolist(), resample)
    return ImageOps.mirror(picture) if flip else picture


def exif(orientation):
    block = Pillow.Exif()
    block[274] = orientation
    return block.tobytes()


def segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, bits, color_type, row, *chunks):
    """A PNG of one row, for the kinds that Pillow does not write."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, color_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + chunk(b"IEND", b"")


def tiff(values, tags=(), deflate=False):
    """A TIFF of one row in the dtype and byte order of `values`, which is width by channels."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    strip = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    entries = {256: len(values), 257: 1, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 1, 273: 8}
    entries |= {277: values.shape[1], 279: len(strip), 339: " uif".index(values.dtype.kind), **dict(tags)}
    directory = [struct.pack(order + "HHIH2x", tag, 3, 1, value) for tag, value in sorted(entries.items())]
    header = (b"MM" if order == ">" else b"II") + struct.pack(order + "HI", 42, 8 + len(strip))
    return header + strip + struct.pack(order + "H", len(entries)) + b"".join(directory) + bytes(4)


def subsampled_jpeg(*factors):
    """A 48 by 48 JPEG of flat blocks, with each component's sampling factors as two hexadecimal digits."""
    frame = struct.pack(">BHHB", 8, 48, 48, 3) + b"".join(bytes([i + 1, f, 0]) for i, f in enumerate(factors))
    one_code = bytes([1] + [0] * 15)
    units = math.ceil(6 / max(f >> 4 for f in factors)) * math.ceil(6 / max(f & 15 for f in factors))
    blocks = units * sum((f >> 4) * (f & 15) for f in factors)
    # Each block is one byte: the code for a step of 6 bits, those bits, and the code for the block's end.
    scan = bytes(2 * bits for bits in random.Random(0).choices(range(64), k=blocks))
    tables = segment(0xDB, bytes([0] + [1] * 64)) + segment(
        0xC4, b"\0" + one_code + b"\6\x10" + one_code + b"\0"
    )
    header = tables + segment(0xC0, frame) + segment(0xDA, bytes([3, 1, 0, 2, 0, 3, 0, 0, 63, 0]))
    return b"\xff\xd8" + header + scan + b"\xff\xd9"


@pytest.fixture(params=[False, True], ids=["strict", "lenient"])
def any_pillow_setting(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)
    pillow.strict_opener.cache_clear()


# The interface


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2.5}, TypeError, "size must be a whole number"),
        ({"size": (1, 2, 3)}, ValueError, "a height and a width"),
        ({"size": (4, -1)}, ValueError, "width must be at least 1"),
        ({"crop": "center"}, ValueError, "crop needs a size"),
        ({"size": 4, "crop": "centre"}, ValueError, "crop must be one of"),
        ({"mode": "rgb"}, ValueError, "mode must be one of"),
        ({"flip": 0.5}, TypeError, "flip must be True or False"),
        ({"background": "whit"}, ValueError, "no known colour"),
        ({"background": "#00000080"}, TypeError, "red, green and blue"),
        ({"background": (0, 0, 256)}, ValueError, "at most 255"),
        ({"max_pixels": None}, TypeError, "max_pixels must be a whole number"),
        ({"size": 4, "crop": "random", "scale": (0.5, 0.1)}, ValueError, "least number first"),
        ({"size": 4, "crop": "random", "scale": (8, 100)}, ValueError, "at most 1"),
        ({"size": 4, "crop": "random", "ratio": 1}, TypeError, "two numbers"),
        ({"size": 4, "scale": (0.5, 1)}, ValueError, "only with crop='random'"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        Image(**arguments)


def test_it_is_a_plain_value():
    image = Image([np.int64(4), 6], crop="random", scale=[0.5, 1], background=[0, 0, 0])
    assert repr(image) == "Image((4, 6), crop='random', background=(0, 0, 0), scale=(0.5, 1.0))"
    assert repr(Image()) == "Image()"
    assert {pickle.loads(pickle.dumps(image))} == {image}
    with pytest.raises(dataclasses.FrozenInstanceError):
        image.flip = True


def test_shape_and_random_say_what_decode_will_do():
    shapes = [Image(**each).shape for each in ({}, {"size": 4, "mode": "raw"}, {"size": (4, 6), "mode": "L"})]
    assert shapes == [None, None, (4, 6, 1)]
    assert not Image(4, crop="center").random
    for image in Image(flip=True), Image(4, crop="random"):
        assert image.random
        with pytest.raises(ValueError, match="needs random numbers"):
            image(encode(photo()))


def test_images_are_told_by_their_bytes():
    assert all(pillow.is_image(encode(photo(), format)) for format in FORMATS)
    assert pillow.is_image(b"P2\n# a comment\n2 1\n255\n0 9")
    others = [b"", b"BMW makes cars, and other things", b"P1 is a priority", b"RIFF\0\0\0\0WAVEfmt "]
    others += [b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", encode(photo(), "EPS"), encode(photo(), "PCX")]
    for data in others:
        assert not pillow.is_image(data)
        with pytest.raises(FormatError, match="no JPEG, PNG"):
            Image()(data)
    assert {KINDS[name] for name in ("jpg", "jfif", "avif", "pbm")} == {"image"}


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "raw"])
@pytest.mark.parametrize("size", [None, 8, (60, 84)])
def test_results_belong_to_the_caller(format, mode, size):
    image, data = Image(size, flip=True, mode=mode), encode(photo(), format)
    for draw in lambda: 0.1, lambda: 0.9:
        first, second = image.decode(data, draw), image.decode(memoryview(data), draw)
        assert first.flags.writeable and first.flags.c_contiguous and not np.shares_memory(first, second)
        if image.shape:
            batch = np.zeros((3, *image.shape), np.uint8)
            out = batch[1]
            assert image.decode(data, draw, out) is out
            assert same(out, first) and not batch[::2].any()


def test_threads_share_a_decoder():
    image, files = Image(24, crop="random", flip=True), [encode(photo(), each) for each in ("JPEG", "PNG")]

    def decode(seed):
        return image.decode(files[seed % 2], draws(seed)).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decode, range(200))) == list(map(decode, range(200)))


@pytest.mark.parametrize(("module", "format"), [("simplejpeg", "JPEG"), ("PIL.ImageFile", "PNG")])
def test_a_missing_library_is_no_fault_of_the_data(monkeypatch, module, format):
    data = encode(photo(), format)
    pillow.library.cache_clear()
    pillow.strict_opener.cache_clear()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"asyncdata\[images\]"):
        Image()(data)


def test_a_lack_of_memory_is_no_fault_of_the_data(monkeypatch):
    def fail(self):
        raise MemoryError

    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_prepare", fail)
    with pytest.raises(MemoryError):
        Image()(encode(photo(), "PNG"))


# Crops and resizing


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_whole_pictures_are_pillows(format, mode):
    data = encode(photo(), format)
    assert same(Image(mode=mode)(data), opened(data).convert("RGB").convert(mode))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("size", [48, (31, 45), (100, 50), (60, 20)])
@pytest.mark.parametrize("crop", ["random", None])
def test_resized_pictures_are_within_2_of_pillows(format, mode, size, crop):
    pixels = np.dstack([photo(), photo()[::-1, :, 0]]) if (format, mode) == ("PNG", "RGBA") else photo()
    image, data = Image(size, crop=crop, flip=True, mode=mode), encode(pixels, format)
    for seed in range(6):
        expected = augmented(opened(data).convert(mode), image, seed)
        assert difference(image.decode(data, draws(seed)), expected).max() <= 2


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (256, 256), (257, 256), (40, 90), (1, 3)])
def test_the_center_crop_is_torchvisions(shape):
    data = encode(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    height, width = (int(256 * side / min(shape)) for side in shape)
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    expected = opened(data).resize((width, height), Pillow.BILINEAR).crop((left, top, left + 224, top + 224))
    assert difference(Image(224, crop="center")(data), expected).max() <= 2


def test_an_oblong_center_crop_keeps_proportions():
    assert crops.center_box(320, 320, 56, 28) == (20, 90, 300, 230)
    assert crops.center_box(320, 320, 28, 56) == (90, 20, 230, 300)


def torchvision_crop(width, height, rng):
    for _ in range(10):
        area = width * height * rng.uniform(0.08, 1)
        aspect = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return rng.randint(0, width - w), rng.randint(0, height - h), w, h
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - w) // 2, (height - h) // 2, w, h


@pytest.mark.parametrize(("width", "height"), [(500, 375), (9, 7), (400, 45), (45, 400)])
def test_random_crops_have_torchvisions_distribution(width, height):
    count, image, draw, rng = 10_000, Image(), draws(1), random.Random(2)
    ours = np.array([crops.random_box(width, height, image.scale, image.ratio, draw) for _ in range(count)])
    ours[:, 2:] -= ours[:, :2]
    theirs = np.array([torchvision_crop(width, height, rng) for _ in range(count)])

    def measures(boxes):
        left, top, w, h = boxes.T
        return np.sort([left, top, w, h, w * h, w / h, left + w, top + h])

    for a, b in zip(measures(ours), measures(theirs), strict=True):
        both = np.concatenate([a, b])
        distance = np.abs(a.searchsorted(both, "right") - b.searchsorted(both, "right")).max() / count
        assert distance < 2.23 * math.sqrt(2 / count)  # Kolmogorov and Smirnov's test, at p = 0.0001.


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (3, 3), (9, 9)])
@pytest.mark.parametrize("crop", ["random", "center", None])
def test_extreme_shapes_and_draws(shape, crop):
    data = encode(np.full((*shape, 3), 128, np.uint8))
    for size in 1, 5:
        for mode in "RGB", "raw":
            for draw in lambda: 0.0, lambda: math.nextafter(1, 0):
                pixels = Image(size, crop=crop, flip=True, mode=mode).decode(data, draw)
                assert same(pixels, np.full((size, size, 3), 128))


@pytest.mark.parametrize("crop", ["random", "center", None])
def test_a_photo_and_its_mask_stay_aligned(crop):
    """The photo is stored on its side and decoded at reduced scale. Its red and green are coordinates."""
    rows, columns = np.indices((200, 250), np.uint8)
    upright = np.dstack([rows, columns, rows])
    picture, mask = encode(np.rot90(upright).copy(), exif=exif(6), quality=98), encode(upright, "PNG")
    for seed in range(10):
        ours = Image((20, 30), crop=crop, flip=True).decode(picture, draws(seed))
        theirs = Image((20, 30), crop=crop, flip=True, mode="raw").decode(mask, draws(seed))
        assert difference(ours, theirs).mean() < 1


@pytest.mark.parametrize(
    ("box", "divisor"),
    [((447, 900), 1), ((900, 447), 1), ((448, 448), 2), ((895, 999), 2), ((896, 896), 4), ((9999, 9999), 8)],
)
def test_reduction_leaves_the_crop_at_least_the_targets_size(box, divisor):
    assert crops.reduction((0, 0, *box), 224, 224) == divisor


@pytest.mark.parametrize(("kind", "mean", "most"), [("photo", 6, 56), ("stripes", 40, 96)])
def test_the_difference_at_reduced_scale_is_bounded(kind, mean, most):
    """Stripes of black and white about as fine as the result's pixels are the worst case known."""
    stripes = np.tile(np.repeat(np.uint8([0, 255]), 3), (427, 107))
    data = encode(photo(427, 642) if kind == "photo" else stripes, quality=92)
    whole, largest = opened(data).convert("RGB"), 0
    for size in 32, 64, 100, 150:
        image = Image(size, crop="random", flip=True)
        for seed in range(8):
            found = difference(image.decode(data, draws(seed)), augmented(whole, image, seed))
            assert found.mean() <= mean and found.max() <= most
            largest = max(largest, found.max())
    assert largest > 2, "nothing was decoded at reduced scale"


# Orientation


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_pictures_are_turned_upright(format, orientation):
    data = encode(photo(), format, exif=exif(orientation))
    upright = ImageOps.exif_transpose(opened(data))
    assert upright.size == ((60, 84) if orientation > 4 else (84, 60))
    assert same(Image()(data), upright) and same(RAW(data), upright)
    assert same(Image(exif=False)(data), opened(encode(photo(), format)))
    image = Image((50, 44), crop="random", flip=True)
    for seed in range(2):
        assert difference(image.decode(data, draws(seed)), augmented(upright, image, seed)).max() <= 2


def test_orientation_is_found_in_its_rarer_forms():
    little_endian_long = b"Exif\0\0II*\0" + struct.pack("<IHHHII4x", 8, 1, 274, 4, 1, 6)
    big_endian_long = b"Exif\0\0MM\0*" + struct.pack(">IHHHII4x", 8, 1, 274, 4, 1, 6)
    jpeg, plain = encode(photo(), exif=exif(6)), encode(photo(), "PNG")
    text = b"Raw profile type exif\0\nexif\n  32\n" + exif(6).hex().encode()
    for data in (
        encode(photo(), exif=little_endian_long),
        encode(photo(), exif=big_endian_long),
        jpeg[:2] + segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0") + jpeg[2:],
        plain[:-12] + chunk(b"eXIf", exif(6)[6:]) + plain[-12:],
        plain[:33] + chunk(b"tEXt", text) + plain[33:],
        encode(photo(), "TIFF", exif=exif(6), compression="tiff_lzw"),
    ):
        assert Image()(data).shape == (84, 60, 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"Exif\0\0", exif(6)[:20], b"Exif\0\0MM\0*\xff\xff\xff\xff", exif(9)])
def test_broken_exif_does_not_fail_a_picture(format, block):
    assert same(Image()(encode(photo(), format, exif=block)), opened(encode(photo(), format)))


def test_broken_exif_does_not_fail_an_avif():
    block = Pillow.Exif()
    block.update({271: "A camera", 274: 6})
    data = encode(photo(), "AVIF", exif=block.tobytes())
    assert data.count(b"MM\0*") == 1
    assert same(Image()(data.replace(b"MM\0*", b"????")), ImageOps.exif_transpose(opened(data)))


# Transparency and depth


def transparent_files():
    """Each has one clear pixel and then one black one."""
    rgba = np.uint8([[[9, 9, 9, 0], [0, 0, 0, 255]]])
    palette = Pillow.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 0, 0, 0])
    return {
        "RGBA": encode(rgba, "PNG"),
        "LA": encode(rgba[..., 2:].copy(), "PNG"),
        "WebP": encode(rgba, "WEBP", lossless=True),
        "TIFF": encode(rgba, "TIFF"),
        "palette": encode(palette, "PNG", transparency=b"\0\xff"),
        "GIF": encode(palette, "GIF", transparency=0),
        "RGB key": encode(rgba[..., :3].copy(), "PNG", transparency=(9, 9, 9)),
        "grey key": encode(rgba[..., 0].copy(), "PNG", transparency=9),
        "2-bit key": png(2, 1, 2, 0, b"\x40", chunk(b"tRNS", b"\0\1")),
        "16-bit grey key": png(2, 1, 16, 0, b"\0\1\0\0", chunk(b"tRNS", b"\0\1")),
        "16-bit RGB key": png(2, 1, 16, 2, b"\x09\0" * 3 + bytes(6), chunk(b"tRNS", b"\x09\0" * 3)),
    }


@pytest.mark.parametrize("kind", transparent_files())
def test_transparency_shows_the_background(kind):
    data = transparent_files()[kind]
    assert Image()(data).tolist() == [[[255, 255, 255], [0, 0, 0]]]
    assert Image(background=(1, 2, 3))(data).tolist() == [[[1, 2, 3], [0, 0, 0]]]
    assert Image(background="red", mode="L")(data).tolist() == [[[76], [0]]]
    assert Image(mode="RGBA")(data)[0, :, 3].tolist() == [0, 255]


def test_partial_transparency_is_blended():
    data = encode(np.uint8([[[200, 0, 100, 51]]]), "PNG")
    assert Image(background=(0, 100, 100))(data).tolist() == [[[40, 80, 100]]]
    assert RAW(data).tolist() == [[[200, 0, 100, 51]]]


def test_deep_grey_is_scaled():
    values = np.array([[0], [0x8000], [0xFFFF]], ">u2")
    for data in (
        png(3, 1, 16, 0, values.tobytes()),
        tiff(values),
        tiff((~values).astype("<u2"), {262: 0}),
        tiff(np.uint8([[0x00], [0x08], [0x00], [0xFF], [0xF0]]), {256: 3, 258: 12}),
        b"P5 3 1 65535\n" + values.tobytes(),
        b"P2 3 1 1000\n0 501 1000\n",
    ):
        assert Image()(data).tolist() == [[[0] * 3, [128] * 3, [255] * 3]]


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "<i4", ">i4", "<u4", "<f4", ">f4"])
def test_values_without_a_white_need_raw(dtype, deflate):
    values = np.array([[-5], [100]] if dtype == "i1" else [[-500], [4000]]).astype(dtype)
    data = tiff(values, deflate=deflate)
    with pytest.raises(FormatError, match=NAMES_RAW):
        Image()(data)
    assert same(RAW(data), values[None]) and RAW(data).dtype == values.dtype.newbyteorder("=")


@pytest.mark.parametrize(
    ("data", "values", "dtype"),
    [
        (png(2, 1, 16, 0, b"\x01\xf4\x0f\xa0"), [500, 4000], "u2"),
        (png(2, 1, 4, 0, b"\x3f"), [3, 15], "u1"),
        (png(2, 1, 1, 0, b"\x40"), [0, 1], "u1"),
        (png(2, 1, 2, 3, b"\x90", chunk(b"PLTE", bytes(range(9)))), [2, 1], "u1"),
        (tiff(np.array([[500], [4000]], ">u2")), [500, 4000], "u2"),
        (tiff(np.uint8([[3], [200]]), {262: 0}), [3, 200], "u1"),
        (b"P5 2 1 20\n\x03\x14", [3, 20], "u1"),
        (b"P2 2 1 4095\n500 4000\n", [500, 4000], "u2"),
        (b"P5 2 1 65535\n\x01\xf4\x0f\xa0", [500, 4000], "u2"),
        (b"P1 2 1\n0 1\n", [0, 1], "u1"),
        (b"Pf 2 1 -1\n" + struct.pack("<2f", 0.5, 900), [0.5, 900], "f4"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_raw_gives_the_files_own_values(data, values, dtype):
    assert RAW(data).tolist() == [[[value] for value in values]] and RAW(data).dtype == dtype


def test_raw_raises_rather_than_lose_anything():
    for data in (
        png(1, 1, 16, 2, bytes(6)),
        png(1, 1, 16, 4, bytes(4)),
        b"P6 1 1 65535\n" + bytes(6),
        tiff(np.zeros((1, 3), "u2"), {262: 2}),
        tiff(np.zeros((1, 4), "u1"), {262: 2, 338: 0}),
        tiff(np.zeros((1, 4), "u1"), {262: 2, 338: 1}),
    ):
        assert Image()(data).shape == (1, 1, 3)
        with pytest.raises(FormatError, match="cannot keep"):
            RAW(data)


def test_raw_refuses_a_deep_avif():
    data = bytearray(encode(photo(), "AVIF"))
    data[data.index(b"av1C") + 6] |= 0x40
    depths = data.index(b"pixi") + 9
    data[depths : depths + 3] = 10, 10, 10
    with pytest.raises(FormatError, match="cannot keep"):
        RAW(data)


def test_a_tiff_that_pillow_would_garble_is_refused():
    with pytest.raises(FormatError, match="planes of 16 bits"):
        Image()(tiff(np.zeros((2, 3), "u2"), {262: 2, 284: 2}))


def test_raw_resizes_by_the_nearest_pixel():
    ids = Pillow.fromarray(photo()[..., 0].copy())
    ids.putpalette(bytes(range(255, -1, -1)) * 3)
    image = Image((32, 64), crop="random", flip=True, mode="raw")
    for seed in range(8):
        assert same(
            image.decode(encode(ids, "PNG"), draws(seed)), augmented(ids, image, seed, Pillow.NEAREST)
        )


@pytest.mark.parametrize("format", ["TIFF", "PNG", "GIF", "WEBP", "AVIF"])
def test_several_pages_need_raw(format):
    pages = np.stack([np.full((16, 20, 3), (value, 9, 9), np.uint8) for value in (10, 120, 240)])
    data = several(pages, format, lossless=True)
    with pytest.raises(FormatError, match=f"3 pages.*{NAMES_RAW}"):
        Image()(data)
    assert difference(RAW(data)[..., :3], pages).max() <= (3 if format == "AVIF" else 0)
    assert Image(4, mode="raw")(data).shape[:3] == (3, 4, 4)
    with pytest.raises(FormatError, match="960 pixels"):
        Image(mode="raw", max_pixels=959)(data)


def test_a_smaller_page_is_refused_unless_it_is_a_thumbnail():
    pages = [photo(), photo(6, 8)]
    with pytest.raises(FormatError, match="pages differ"):
        RAW(several(pages, "TIFF"))
    assert same(Image()(several(pages, "TIFF", tiffinfo={254: 1})), photo())


# Odd and damaged files


def odd_jpegs():
    plain, progressive = encode(photo()), encode(photo(), progressive=True)
    scan, tables = plain.index(b"\xff\xda"), progressive.rindex(b"\xff\xc4")
    return {
        "grey": encode(photo()[..., 0].copy()),
        "CMYK": encode(Pillow.fromarray(photo()).convert("CMYK")),
        "RGB": encode(photo(), keep_rgb=True),
        "progressive": progressive,
        "MPO": several([photo(), photo(6, 8)], "MPO"),
        "4:1:1": subsampled_jpeg(0x41, 0x11, 0x11),
        "4:4:1": subsampled_jpeg(0x14, 0x11, 0x11),
        "4:1:0": subsampled_jpeg(0x42, 0x11, 0x11),
        "unequal chroma": subsampled_jpeg(0x22, 0x21, 0x11),
        "bytes in the header": plain[:scan] + b"junk\xff\xff" + plain[scan:],
        "zeros before the end": plain[:-2] + bytes(300) + plain[-2:],
        "bytes before the end": plain[:-2] + b"some junk!" + plain[-2:],
        "zeros between scans": progressive[:tables] + bytes(30) + progressive[tables:],
        "bytes after the end": plain + b"a trailer",
        "zeros in the scan's header": plain[: scan + 11] + bytes(3) + plain[scan + 14 :],
        "JFIF 2": plain.replace(b"JFIF\0\1", b"JFIF\0\2"),
        "a broken colour profile": plain[:2] + segment(0xE2, b"ICC_PROFILE\0\5\2abc") + plain[2:],
    }


@pytest.mark.parametrize("kind", odd_jpegs())
def test_odd_jpegs_are_read_as_pillow_reads_them(kind):
    data = odd_jpegs()[kind]
    theirs = opened(data)
    assert same(RAW(data), theirs)
    for mode in "RGB", "L", "RGBA":
        assert same(Image(mode=mode)(data), theirs.convert(mode))
    image = Image(11, flip=True)
    assert difference(image.decode(data, draws(1)), augmented(theirs.convert("RGB"), image, 1)).mean() < 4


def test_a_jpeg_may_lack_only_its_end_marker():
    data = encode(photo())
    assert same(Image()(data[:-2]), opened(data))


@pytest.mark.parametrize("format", FORMATS)
def test_cut_files_raise(format, any_pillow_setting):
    data = encode(photo(), format)
    for length in 3, 9, 30, len(data) // 2, len(data) - 40:
        for image in Image(), Image(8), RAW:
            with pytest.raises(FormatError):
                image(data[:length])


def test_odd_jpegs_raise_when_cut(any_pillow_setting):
    odd = odd_jpegs()
    without_last_scan = odd["progressive"][: odd["progressive"].rindex(b"\xff\xc4")]
    closed_again = odd["bytes in the header"][:-200] + b"\xff\xd9"
    for data in without_last_scan, closed_again, odd["4:1:0"][:-9], odd["JFIF 2"][:-40], odd["CMYK"][:-40]:
        with pytest.raises(FormatError, match="cut short"):
            Image()(data)


def test_corrupt_files_raise(any_pillow_setting):
    jpeg, gif = encode(photo()), encode(photo(), "GIF")
    stored = bytearray(encode(photo(), "PNG", compress_level=0))
    stored[len(stored) // 2] ^= 1
    for data in (
        jpeg[:900] + jpeg[1200:],
        jpeg[:900] + jpeg[700:],
        jpeg[:900] + b"\xff\xd3" + jpeg[902:],
        gif[:1000] + b"\xff" * 50 + gif[1050:],
        stored,
    ):
        with pytest.raises(FormatError):
            Image()(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_raises_nothing_but_format_errors(format):
    sound, rng, refused = encode(photo(16, 24), format), random.Random(0), 0
    for _ in range(100):
        data = bytearray(sound)
        for _ in range(3):
            data[rng.randrange(min(len(data), rng.choice([40, 700])))] = rng.randrange(256)
        try:
            assert Image(8, max_pixels=100_000)(data).shape == (8, 8, 3)
        except FormatError:
            refused += 1
    assert refused


# Size limits


@pytest.mark.parametrize("format", FORMATS)
def test_max_pixels_alone_decides(format, monkeypatch):
    data = encode(photo(), format)
    # Pillow checks a WebP against twice its limit, in a way that cannot be avoided.
    monkeypatch.setattr(Pillow, "MAX_IMAGE_PIXELS", 3000 if format == "WEBP" else 10)
    assert Image(max_pixels=5040)(data).shape == (60, 84, 3)
    with pytest.raises(FormatError, match=r"5,040 pixels, more than Image\(max_pixels=5_039\)"):
        Image(max_pixels=5039)(data)


def test_huge_pictures_are_refused_from_their_headers():
    """These files have next to no pixels, so reading on would give another error."""
    jpeg, gif = encode(photo()), encode(photo(), "GIF", disposal=2)
    size = jpeg.index(b"\xff\xc0") + 5
    files = [
        png(13_000, 13_000, 8, 6, b""),
        jpeg[:size] + struct.pack(">HH", 13_000, 13_000) + jpeg[size + 4 :],
        gif.replace(struct.pack("<HH", 84, 60), struct.pack("<HH", 13_000, 13_000)),
    ]
    tracemalloc.start()
    try:
        for data in files:
            with pytest.raises(FormatError, match="169,000,000 pixels"):
                Image(224)(data)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert Image().max_pixels > 12_000 * 9_000


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pillow_resizes_where_the_faster_library_has_no_wheel(monkeypatch, mode):

    Pillow.effect_noise((90, 70), 40).convert("RGB").save(file := io.BytesIO(), "JPEG")
    image = Image(48, crop="center", mode=mode)
    usual = image(file.getvalue())
    monkeypatch.setattr(images, "_resizing", lambda: None)
    found = image(file.getvalue())
    assert found.shape == usual.shape
    assert np.abs(found.astype(int) - usual).max() <= 2

"""Bytes into values, by extension."""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncdata import checks
from asyncdata.errors import FormatError, brief, redact, require
from asyncdata.pipeline import display
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.stages.map import Map, Options
from asyncdata.storage import Blob

Decoder = Callable[[bytes], Any]

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
"""Pillow is not left to guess, since it hands some other formats to outside programs."""


def decode(**by_extension: Any) -> Stage[Any, Any]:
    """Decode the bytes in each WebDataset sample by their extensions, or a `Blob` by its URL's.

    Images become RGB arrays of uint8, height by width by 3. `json`, `txt`, `cls` and `npy` become a value,
    text, a number and an array. Anything else stays bytes, pickles included.

    Args:
        by_extension: A function of the bytes to use instead, or None to leave them. `image` stands for
            every image extension. The options of `map` may be given too.
    """
    options: Any = {name: by_extension.pop(name) for name in Options.__annotations__ if name in by_extension}
    for extension, decoder in by_extension.items():
        if decoder is not None:
            checks.function(f"decode's {extension}", decoder)
    return Stage(_Decode.checked(_Decoders({name.lower(): fn for name, fn in by_extension.items()}), options))


def _image(data: bytes) -> Any:
    image = require("PIL.Image", "images", "Decoding images").open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white.
        return np.repeat((np.array(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.array((image.convert("RGBA") if "transparency" in image.info else image).convert("RGB"))


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


_IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm")
_DEFAULTS: dict[str, Decoder] = {
    **dict.fromkeys(_IMAGES, _image),
    **dict.fromkeys(("txt", "text"), _text),
    "json": json.loads,
    "cls": lambda data: int(_text(data)),
    "npy": _array,
}


@dataclass(frozen=True)
class _Decoders:
    given: dict[str, Decoder | None]

    def __call__(self, item: Any) -> Any:
        if isinstance(item, Blob):
            return self._decode(redact(item.url).removesuffix("?...").rpartition("/")[2], item.data)
        if not isinstance(item, Mapping):
            raise TypeError(f"decode needs a dict or a Blob, not {brief(item)}.")
        return {
            name: self._decode(name, data) if isinstance(data, bytes) else data for name, data in item.items()
        }

    def _decode(self, name: Any, data: bytes) -> Any:
        extension = str(name).lower().rpartition(".")[2]
        for key in (str(name).lower(), extension, "image" if extension in _IMAGES else ""):
            if key in self.given:
                return decoder(data) if (decoder := self.given[key]) else data
        try:
            return _DEFAULTS[extension](data) if extension in _DEFAULTS else data
        except ImportError:
            raise
        except Exception as error:
            raise FormatError(f"{name!r} cannot be decoded: {error}") from error


@operator
class _Decode(Map):
    name = "decode"
    fn: _Decoders


@display.arguments.register
def _arguments(stage: _Decode) -> dict[str, Any]:
    return {
        **stage.fn.given,
        **{name: value for name, value in display.field_values(stage).items() if name != "fn"},
    }

"""WebDataset samples, with values encoded as `decode` would decode them."""

import io
import re
import tarfile
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from asyncdata.errors import brief, require
from asyncdata.writing.encoder import BytesEncoder
from asyncdata.writing.jsonl import json_bytes

_IMAGES = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "bmp": "BMP", "ppm": "PPM"}
_IMAGES |= {"tif": "TIFF", "tiff": "TIFF"}
_NOTE = re.compile(r"__.*__")
_CONTROL = re.compile(r"[\0\n]")


class TarEncoder(BytesEncoder):
    overhead = 2 * tarfile.BLOCKSIZE
    _previous: str | None = None

    def encode(self, sample: Any, index: int) -> tuple[list[bytes], int]:
        if not isinstance(sample, Mapping):
            raise TypeError("a tar sample is a dict from extensions to contents, such as {'txt': 'a cat'}")
        key = _key(sample.get("__key__", f"{index:09}"))
        if key == self._previous:
            raise ValueError("it has the __key__ of the sample before it, so readers would join the two")
        self._previous = key
        parts: list[bytes] = []
        for extension, value in _fields(sample).items():
            try:
                content = _content(extension.rpartition(".")[2], value)
            except (TypeError, ValueError, OSError) as error:
                raise ValueError(f"in {brief(extension)}, {error}") from None
            member = tarfile.TarInfo(f"{key}.{extension}")
            member.size = len(content)
            header = member.tobuf(tarfile.PAX_FORMAT, "utf-8")
            parts += header, content, bytes(-len(content) % tarfile.BLOCKSIZE)
        return parts, sum(map(len, parts))


def _key(key: Any) -> str:
    if not isinstance(key, str | Integral):
        raise TypeError("its __key__ must be a str or a whole number")
    names = str(key).split("/")
    if "." in names[-1]:
        raise ValueError("readers would end its __key__ at the dot. Replace that, or leave __key__ out")
    if {"", ".", ".."} & set(names) or _CONTROL.search(str(key)):
        raise ValueError("its __key__ must be a plain relative path, such as 'cats/001'")
    if len(names) > 1 and _NOTE.fullmatch(names[0]):
        raise ValueError(f"readers would leave out the folder {brief(names[0])} of its __key__")
    return str(key)


def _fields(sample: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {}
    for name, value in sample.items():
        if not isinstance(name, str) or not name or "/" in name or _CONTROL.search(name):
            raise ValueError(f"{brief(name)} cannot be a file's extension")
        if name.lower() in fields:
            raise ValueError(f"it has {brief(name)} twice, since readers ignore the case of extensions")
        if not _NOTE.fullmatch(name):
            if _NOTE.fullmatch(f"{sample.get('__key__', '')}.{name}"):
                raise ValueError(f"readers would take {brief(name)} under this __key__ for metadata")
            fields[name.lower()] = value
    if not fields:
        raise ValueError("it has no contents, so it would vanish")
    return fields


def _content(extension: str, value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if extension == "json":
        return json_bytes(value)
    file = io.BytesIO()
    if extension == "npy":
        if (array := np.asarray(value)).dtype.hasobject:
            raise TypeError(f"{brief(value)} is not an array of numbers or text")
        np.save(file, array, allow_pickle=False)
    elif extension in _IMAGES:
        kind = _IMAGES[extension]
        _image(value).save(file, kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
    elif extension == "cls":
        number = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(number, int) and not re.fullmatch(r"-?[0-9]+", str(number)):
            raise TypeError(f"{brief(value)} is not a whole number")
        return b"%d" % int(number)
    elif isinstance(value, str):
        return value.encode()
    else:
        raise TypeError(f"{brief(value)} must be bytes or text. Other values go under 'json', 'cls' or 'npy'")
    return file.getvalue()


def _image(value: Any) -> Any:
    pillow = require("PIL.Image", "images", "Writing images")
    if isinstance(value, pillow.Image):
        return value
    array = np.asarray(value)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise TypeError(
            "an image is bytes, a PIL image or an array of uint8, height by width by channels, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return pillow.fromarray(array)

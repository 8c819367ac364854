"""Samples to the bytes of tar and JSONL shards, plain or compressed, and the contract of an encoder."""

import io
import json
import re
import sys
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from numbers import Integral
from typing import IO, Any

import numpy as np
from isal.isal_zlib import crc32

from asyncdata.errors import FormatError, brief, name_sample, require

_NESTING = (dict, list, tuple)

_IMAGES = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "bmp": "BMP", "ppm": "PPM"}
_IMAGES |= {"tif": "TIFF", "tiff": "TIFF"}
_NOTE = re.compile(r"__.*__")
_CONTROL = re.compile(r"[\0\n]")


class Encoder(ABC):
    """Fills one shard after another."""

    overhead = 0
    """The bytes that a shard has besides its samples."""

    @abstractmethod
    def encode(self, sample: Any, index: int) -> tuple[Any, int]:
        """A record that later changes to the sample do not affect, and its size before compression."""

    @abstractmethod
    def checksum(self, record: Any, before: int) -> int:
        """The CRC of a record, and of those that gave `before`."""

    def schema(self) -> bytes | None:
        """What the shards so far have settled for the later ones."""
        return None

    def resume(self, samples: int, schema: bytes | None) -> None:  # noqa: B027
        """Go on after so many samples, which an earlier process wrote."""

    @abstractmethod
    def begin(self, file: IO[bytes]) -> None: ...

    @abstractmethod
    def add(self, record: Any) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    def abandon(self) -> None:  # noqa: B027
        """Let go of an unfinished shard, before its file is closed."""


class BytesEncoder(Encoder):
    """A format whose records are bytes, one after another, which may be compressed."""

    def __init__(self, codec: str | None) -> None:
        self._make_compressor = _compressor(codec) if codec else None

    def checksum(self, record: list[bytes], before: int) -> int:
        for part in record:
            before = crc32(part, before)
        return before

    def begin(self, file: IO[bytes]) -> None:
        self._file, self._compressor = file, self._make_compressor and self._make_compressor()

    def add(self, record: list[bytes]) -> None:
        for part in record:
            self._file.write(self._compressor.compress(part) if self._compressor else part)

    def end(self) -> None:
        self.add([bytes(self.overhead)])
        if self._compressor:
            self._file.write(self._compressor.flush())


def unwritable(index: int, sample: Any, problem: object) -> FormatError:
    return FormatError(f"Cannot write sample {index:,}, {name_sample(sample)}: {str(problem).rstrip('.')}.")


class JsonlEncoder(BytesEncoder):
    """One JSON value to a line."""

    def encode(self, sample: Any, index: int) -> tuple[list[bytes], int]:
        line = _json_bytes(sample) + b"\n"
        return [line], len(line)


def _json_bytes(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    _check_keys(value)
    return text.encode("utf-8", "backslashreplace")  # For half a surrogate pair, that is JSON's own escape.


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        _check_keys(plain := dict(value))
        return plain
    # Times would become bare numbers, records lose their names, and a long double has no plain form.
    numpy = isinstance(value, np.ndarray | np.generic)
    if (
        hasattr(value, "tolist")
        and not isinstance(value, memoryview)
        and not (numpy and value.dtype.char in "mMVg")
    ):
        listed = value.tolist()
        if numpy and value.dtype.hasobject:
            _check_keys(listed)
        return listed
    raise TypeError(f"JSON cannot hold {brief(value)}")


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"JSON would turn the key {brief(key)} into a str")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            if isinstance(part, _NESTING):
                _check_keys(part)


class TarEncoder(BytesEncoder):
    """WebDataset samples, with values encoded as `decode` would decode them."""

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
        return _json_bytes(value)
    file = io.BytesIO()
    if extension == "npy":
        np.save(file, _array(value), allow_pickle=False)
    elif extension in _IMAGES:
        _save_image(_image(value), file, _IMAGES[extension])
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


def _array(value: Any) -> Any:
    if (array := np.asarray(value)).dtype.hasobject:
        raise TypeError(f"{brief(value)} is not an array of numbers or text")
    if np.ma.is_masked(value):
        raise ValueError("a .npy file would lose the array's mask")
    if isinstance(value, list | tuple):  # NumPy finds one type for all, even if that is text or too coarse.
        for given, kept in zip(np.array(value, object).flat, array.astype(object).flat, strict=True):
            if (plain := given.item() if isinstance(given, np.generic) else given) != kept and plain == plain:
                raise ValueError(f"{brief(given)} would change in an array of {array.dtype}")
    return array


def _save_image(image: Any, file: IO[bytes], kind: str) -> None:
    """Pillow drops the channels and bits that a format lacks, without a word."""
    lossy = kind in ("JPEG", "WEBP")
    if kind == "WEBP" and image.mode[0] in "IF":
        raise ValueError(f"an image of mode {image.mode} would change as WEBP. TIFF keeps it")
    image.save(file, kind, **({"quality": 95} if lossy else {}))
    if not lossy and image.mode not in ("L", "RGB") and (kind, image.mode) != ("PNG", "RGBA"):
        file.seek(0)
        if not np.array_equal(import_module("PIL.Image").open(file), image, equal_nan=True):
            raise ValueError(f"an image of mode {image.mode} would change as {kind}. TIFF keeps it")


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


def _compressor(codec: str) -> Callable[[], Any]:
    """What makes objects with `compress` and `flush`. Each writes a checksum, and no time."""
    if codec == "gz":
        return partial(import_module("zlib").compressobj, wbits=31)
    if codec == "zst":
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = require(module, "zstd", "Writing zstd files")
        return partial(zstd.ZstdCompressor, options={zstd.CompressionParameter.checksum_flag: 1})
    if codec == "lz4":
        return partial(_Lz4Compressor, require("lz4.frame", "lz4", "Writing lz4 files"))
    return partial(
        import_module("bz2").BZ2Compressor if codec == "bz2" else import_module("lzma").LZMACompressor
    )


class _Lz4Compressor:
    def __init__(self, module: Any) -> None:
        self._frame = module.LZ4FrameCompressor(content_checksum=True)
        self._header: bytes = self._frame.begin()
        self.flush = self._frame.flush

    def compress(self, data: bytes) -> bytes:
        header, self._header = self._header, b""
        return header + bytes(self._frame.compress(data))

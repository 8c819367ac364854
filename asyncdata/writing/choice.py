"""Choosing an encoder, by name or by a file's extension."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from asyncdata.errors import brief, require
from asyncdata.writing.encoder import Encoder
from asyncdata.writing.jsonl import JsonlEncoder
from asyncdata.writing.parquet import ParquetEncoder
from asyncdata.writing.tar import TarEncoder

_CODECS = ("gz", "zst", "bz2", "xz", "lz4")
_SPELLINGS = {"ndjson": "jsonl", "pq": "parquet", "parq": "parquet", "gzip": "gz", "zstd": "zst"}
_SPELLINGS |= {"tgz": "tar.gz", "tzst": "tar.zst", "tbz2": "tar.bz2", "txz": "tar.xz"}


def encoder_for(name: str, format: str | None, schema: Any) -> Encoder:
    """As in `read`, a compression that the name ends in applies even if `format` does not mention it."""
    if not isinstance(format, str | None):
        raise TypeError(f"write's format must be a name such as 'tar' or 'jsonl.gz', not {brief(format)}.")
    kind, codec = _split(name)
    if format is not None:
        kind, told = _split(f".{format}")
        codec = told or codec
    if kind not in ("tar", "jsonl", "parquet") or (kind == "parquet" and codec):
        raise ValueError(
            f"write makes 'tar' or 'jsonl', which may be followed by one of {', '.join(_CODECS)}, or "
            f"'parquet', not {brief(format or name.partition('?')[0])}. Name the files so, or pass format=."
        )
    if kind == "parquet":
        return ParquetEncoder(schema)
    if schema is not None:
        raise ValueError(f"write's schema is for Parquet, not for {kind}.")
    return (TarEncoder if kind == "tar" else JsonlEncoder)(_compressor(codec) if codec else None)


def _split(name: str) -> tuple[str, str | None]:
    spelt = ".".join(_SPELLINGS.get(part, part) for part in name.lower().split(".")[1:])
    *others, last = ["", *spelt.split(".")]
    return (others[-1], last) if last in _CODECS else (last, None)


def _compressor(codec: str) -> Callable[[], Any]:
    """What makes objects with `compress` and `flush`. Each writes a checksum, and no time."""
    if codec == "gz":
        return partial(import_module("zlib").compressobj, wbits=31)
    if codec == "zst":
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = require(module, "zstd", "Writing zstd files")
        return partial(zstd.ZstdCompressor, options={zstd.CompressionParameter.checksum_flag: 1})
    if codec == "lz4":
        return partial(_Lz4, require("lz4.frame", "lz4", "Writing lz4 files"))
    return partial(
        import_module("bz2").BZ2Compressor if codec == "bz2" else import_module("lzma").LZMACompressor
    )


class _Lz4:
    def __init__(self, module: Any) -> None:
        self._frame = module.LZ4FrameCompressor(content_checksum=True)
        self._header: bytes = self._frame.begin()
        self.flush = self._frame.flush

    def compress(self, data: bytes) -> bytes:
        header, self._header = self._header, b""
        return header + bytes(self._frame.compress(data))

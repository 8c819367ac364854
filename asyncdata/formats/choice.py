"""Choosing a format, by name or by a file's extension."""

import re
from importlib import import_module
from typing import Any

from asyncdata.core.errors import FormatError, redact
from asyncdata.formats.base import Format
from asyncdata.formats.compressed import Compressed

# Each name's module, class and arguments. A module is imported when a file first needs it.
_NAMES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "tar": ("tar", "Tar", {}),
    "jsonl": ("jsonl", "Jsonl", {}),
    "lines": ("lines", "Lines", {}),
    "json": ("json_array", "Json", {}),
    "csv": ("csv", "Csv", {}),
    "tsv": ("csv", "Tsv", {}),
    "parquet": ("parquet", "Parquet", {}),
    "arrow": ("arrow", "Arrow", {}),
    "tfrecord": ("tfrecord", "TFRecord", {}),
    "zip": ("zip", "Zip", {}),
    "npy": ("npy", "Npy", {}),
}
_EXTENSIONS = {
    **{name: name for name in _NAMES if name != "lines"},
    "ndjson": "jsonl",
    "txt": "lines",
    "pq": "parquet",
    "parq": "parquet",
    "arrows": "arrow",
    "feather": "arrow",
    "ipc": "arrow",
    "tfrecords": "tfrecord",
    "tfrec": "tfrecord",
}
_CODECS = {
    **dict.fromkeys(("gz", "gzip"), ("gzipped", "Gzipped")),
    **dict.fromkeys(("zst", "zstd"), ("codecs", "Zstd")),
    "bz2": ("codecs", "Bz2"),
    "xz": ("codecs", "Xz"),
    "lz4": ("codecs", "Lz4"),
}
_CONTRACTIONS = {"tgz": "tar.gz", "tzst": "tar.zst", "tbz2": "tar.bz2", "txz": "tar.xz"}
_CHOICES = ", ".join(map(repr, _NAMES))
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")


def check_format(format: str | Format | None) -> Format | None:
    """The format that the user asked for. None leaves it to each file's extension."""
    if format is None or isinstance(format, Format):
        return format
    if isinstance(format, type) and issubclass(format, Format):
        raise TypeError(f"format must be an instance: write {format.__name__}(), with the parentheses")
    if not isinstance(format, str):
        raise TypeError(f"format must be one of {_CHOICES}, an object such as Tar(), or None, not {format!r}")
    name, codec = _split("." + format)
    if name not in _NAMES or format.count(".") > (codec is not None):
        raise ValueError(f"Unknown format {format!r}. Choose from {_CHOICES}, alone or as in 'jsonl.gz'.")
    return codec(_named(name)) if codec else _named(name)


def format_for(url: str, format: Format | None) -> Format:
    """The format of one file, with the decompression that its name calls for."""
    # Anywhere but on the web, "?" and "#" are ordinary characters of a name.
    path = re.split("[?#]", url)[0] if url.lower().startswith(("http://", "https://")) else url
    extension, codec = _split(path.rpartition("/")[2])
    if format is None:
        if extension not in _EXTENSIONS:
            known = ", ".join(f".{known}" for known in [*_EXTENSIONS, *_CONTRACTIONS])
            raise FormatError(
                f"{redact(url)}: cannot tell the format from the name (known extensions: {known}, "
                f"and a compression after any). Pass format= with one of {_CHOICES}, or leave this file out."
            )
        format = _named(_EXTENSIONS[extension])
    if format.tail_bytes and extension in ("parquet", "parq", "pq"):  # As in "a.parquet.gzip", from pandas.
        return format if codec is None or path.lower().endswith(".gzip") else codec(format)
    return codec(format) if codec and not isinstance(format, Compressed) else format


def _split(name: str) -> tuple[str, type[Compressed] | None]:
    """The extension that tells the content, and the codec named after it."""
    extensions = _SHARD_NUMBER.sub("", name.lower()).split(".")[1:] or [""]
    *others, last = ["", *extensions[:-1], *_CONTRACTIONS.get(extensions[-1], extensions[-1]).split(".")]
    return (others[-1], _load(*_CODECS[last])) if last in _CODECS else (last, None)


def _named(name: str) -> Format:
    module, kind, arguments = _NAMES[name]
    format: Format = _load(module, kind)(**arguments)
    return format


def _load(module: str, name: str) -> Any:
    return getattr(import_module(f"asyncdata.formats.{module}"), name)

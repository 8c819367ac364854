"""Choosing a format, by name or by a file's extension."""

import copy
import mimetypes
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import Any, cast

from asyncdata.errors import FormatError, redact
from asyncdata.formats.arrow import Arrow
from asyncdata.formats.base import Format, is_built_in, without_query
from asyncdata.formats.compression import CODECS, Compressed, Gzipped
from asyncdata.formats.csv import Csv, Tsv
from asyncdata.formats.custom import Parser
from asyncdata.formats.hive import Partitioning
from asyncdata.formats.json import Json, Jsonl
from asyncdata.formats.mds import Mds
from asyncdata.formats.mds_codecs import MDS_CODECS
from asyncdata.formats.npy import Npy
from asyncdata.formats.parquet import Parquet
from asyncdata.formats.table_schema import TableSchema
from asyncdata.formats.tar import Tar
from asyncdata.formats.text import Lines
from asyncdata.formats.tfrecord import TFRecord
from asyncdata.formats.zip import Zip
from asyncdata.formats.zipped import Zipped

_NAMES: dict[str, Format] = {
    "tar": Tar(),
    "jsonl": Jsonl(),
    "lines": Lines(),
    "json": Json(),
    "csv": Csv(),
    "tsv": Tsv(),
    "parquet": Parquet(),
    "arrow": Arrow(),
    "tfrecord": TFRecord(),
    "zip": Zip(),
    "npy": Npy(),
    "mds": Mds(),
}
EXTENSIONS = {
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
_CONTRACTIONS = {"tgz": "tar.gz", "tzst": "tar.zst", "tbz2": "tar.bz2", "txz": "tar.xz"}
_NEWER_MEDIA = ("avif", "flac", "jxl", "m4a", "mkv", "ogg", "webp")
_CHOICES = ", ".join(map(repr, _NAMES))
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")


def check_format(format: str | Format | Callable[..., Any] | None) -> Format | None:
    """The format that the user asked for. None leaves it to each file's extension."""
    if format is None or isinstance(format, Format):
        return format
    if isinstance(format, type) and issubclass(format, Format):
        raise TypeError(f"format must be an instance: write {format.__name__}(), with the parentheses")
    if callable(format):
        return Parser(cast(Callable[..., Any], format))
    if not isinstance(format, str):
        raise TypeError(f"format must be one of {_CHOICES}, an object such as Tar(), or None, not {format!r}")
    if (inner := format.lower().removesuffix(".zip")) != format.lower() and inner in _NAMES:
        return Zipped(_NAMES[inner])
    name, codec = split_extension("." + format)
    if name not in _NAMES or format.count(".") > (codec is not None):
        raise ValueError(f"Unknown format {format!r}. Choose from {_CHOICES}, alone or as in 'jsonl.gz'.")
    return codec(_NAMES[name]) if codec else _NAMES[name]


def format_for(url: str, format: Format | None) -> Format:
    """The format of one file, with the decompression that its name calls for."""
    path = without_query(url)
    extension, codec = split_extension(path.rpartition("/")[2])
    if format is None:
        if extension not in EXTENSIONS:
            known = ", ".join(f".{known}" for known in [*EXTENSIONS, *_CONTRACTIONS])
            raise FormatError(
                f"{redact(url)}: cannot tell the format from the name (known extensions: {known}, "
                f"and a compression after any). Pass format= with one of {_CHOICES}, or leave this file out."
                + " For token ids, pass format=asyncdata.Tokens(dtype, length)."
                * (extension == "bin")
            )
        format = _NAMES[EXTENSIONS[extension]]
    # The user's own code gets the archive itself.
    if (
        extension == "zip"
        and is_built_in(format)
        and not isinstance(format, Zip | Zipped | Compressed | Parser)
    ):
        format = Zipped(format)
    if isinstance(format, Parquet) and path.lower().endswith(".gzip"):
        return format  # pandas' name for a file whose pages are compressed.
    return codec(format) if codec and not isinstance(format, Compressed) else format


def decoded(url: str, format: Format) -> Format:
    """`format`, for a file with `Content-Encoding: gzip`.

    Where the name or the format says gzip too, both mean the same layer. The user's own code gets the bytes.
    """
    named = split_extension(without_query(url).rpartition("/")[2])[1] is Gzipped
    own = isinstance(format, Parser) or not is_built_in(format)
    return format if named or own or isinstance(format, Gzipped) else Gzipped(format)


def parquet_in(format: Format | None) -> Parquet | None:
    """The format itself, or the one inside its compression, if that is Parquet."""
    while isinstance(format, Compressed | Zipped):
        format = format.inner
    return format if isinstance(format, Parquet) else None


def with_partitioning(format: Format, partitioning: Partitioning | TableSchema | None) -> Format:
    """A copy that makes columns of its files' folders, if it is one that can."""
    if not (partitioning and parquet_in(format)):
        return format
    if isinstance(format, Compressed | Zipped):
        return replace(format, inner=with_partitioning(format.inner, partitioning))
    object.__setattr__(format := copy.copy(format), "_partitioning", partitioning)
    return format


def settles(format: Format, saved: str | None, may_renumber: bool) -> bool:
    """Whether `format` only adds options that an error can ask for, to the one that a state describes.

    Cursors then hold. `may_renumber` allows those options too that can change how many records precede one.
    """
    if isinstance(format, Compressed | Zipped):
        inner, dot, ending = (saved or "").rpartition(".")
        if saved is None or (dot and format.describe().endswith(f".{ending}")):
            return settles(format.inner, inner or None, may_renumber)
        return False
    plain = {each.describe() for each in _NAMES.values()} if saved is None else {saved}
    if not isinstance(format, Csv):
        return format not in _NAMES.values() and format.describe() in plain
    if format in _NAMES.values():
        return False
    names = ["delimiter", "header", "quote", "escape", "skip_lines", "keep_blank"] if may_renumber else []
    if not may_renumber and format.skip_lines:  # It confirms a title that was left out anyway.
        names = ["skip_lines"]
    choices = (chosen for count in range(len(names) + 1) for chosen in combinations(names, count))
    for chosen in choices:
        with suppress(TypeError, ValueError):  # The other options may depend on these.
            if replace(format, **{name: getattr(Csv, name) for name in chosen}).describe() in plain:
                return True
    return False


def split_extension(name: str) -> tuple[str, type[Compressed] | None]:
    """The extension that tells the content, and the codec named after it."""
    extensions = _SHARD_NUMBER.sub("", name.lower()).split(".")[1:] or [""]
    *others, last = ["", *extensions[:-1], *_CONTRACTIONS.get(extensions[-1], extensions[-1]).split(".")]
    codecs = MDS_CODECS if others[-1] == "mds" else CODECS
    return (others[-1], codecs[last]) if last in codecs else (last, None)


@lru_cache(maxsize=256)
def is_medium(extension: str) -> bool:
    """By Python's own table, which unlike the system's is the same on every machine."""
    kind = mimetypes.MimeTypes().guess_type(f"file.{extension}")[0] or ""
    return kind.startswith(("image/", "audio/", "video/")) or extension.lower() in _NEWER_MEDIA

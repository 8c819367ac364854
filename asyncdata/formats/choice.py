"""Choosing a format, by name or by a file's extension."""

import re

from asyncdata.core.errors import FormatError, redact
from asyncdata.formats.base import Format
from asyncdata.formats.compressed import Compressed
from asyncdata.formats.gzipped import Gzipped
from asyncdata.formats.jsonl import Jsonl
from asyncdata.formats.lines import Lines
from asyncdata.formats.tar import Tar

_NAMES: dict[str, Format] = {"tar": Tar(), "jsonl": Jsonl(), "lines": Lines()}
_EXTENSIONS = {"tar": "tar", "jsonl": "jsonl", "ndjson": "jsonl", "txt": "lines"}
_CODECS: dict[str, type[Compressed]] = {"gz": Gzipped, "gzip": Gzipped}
_CONTRACTIONS = {"tgz": "tar.gz"}
_CHOICES = ", ".join(map(repr, _NAMES))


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
        raise ValueError(f"Unknown format {format!r}. Choose from {_CHOICES}, each with or without '.gz'.")
    return codec(_NAMES[name]) if codec else _NAMES[name]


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
                f"and .gz after any). Pass format= with one of {_CHOICES}, or leave this file out."
            )
        format = _NAMES[_EXTENSIONS[extension]]
    return codec(format) if codec and not isinstance(format, Compressed) else format


def _split(name: str) -> tuple[str, type[Compressed] | None]:
    """The extension that tells the content, and the codec named after it."""
    extensions = name.lower().split(".")[1:] or [""]
    *others, last = ["", *extensions[:-1], *_CONTRACTIONS.get(extensions[-1], extensions[-1]).split(".")]
    return (others[-1], _CODECS[last]) if last in _CODECS else (last, None)

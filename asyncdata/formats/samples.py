"""How the files of a tar or zip archive become WebDataset samples, and when they cannot."""

import re
from collections.abc import Iterable
from typing import Any

from asyncdata.errors import FormatError
from asyncdata.formats.base import Source, Unreadable, damage, without_query
from asyncdata.formats.tar_members import decode_name

NO_SAMPLES = (
    "there are files but no samples, whose files are named KEY.EXTENSION. group=False gives each file."
)
REPEATED = "repeats an extension within its sample. Neighbouring samples need different keys."

_DOCUMENT = re.compile(
    r"(?:.*/)?(?:README|LICEN[CS]E|COPYING|COPYRIGHT|NOTICE|AUTHORS|CITATION|CHANGELOG|(?:MD5|SHA\d+)SUMS)"
    r"(?:[-_][a-z]+)?",
    re.IGNORECASE,
)
_NAME = re.compile(
    r"""
    (?! (?:\./)? __[^/\0]*__[/\0] )       # WebDataset keeps such names for metadata
    ( (?:[^/\0]*+/)*+ [^.\0]++ ) (?: \. ([^\0]*+) )? \0
    | [^\0]*+ \0                          # hidden, or a folder
    """,
    re.VERBOSE,
)
_WHOLE_NAME = re.compile(
    r"""
    ( (?:[^/\0]*+/)*+ (?! \._ | \.DS_Store\0 ) [^\0]++ ) () \0
    | [^\0]*+ \0                          # a folder, or what macOS adds
    """,
    re.VERBOSE,
)
_ORDINARY = bytes(set(range(256)) - set(b"./\0"))
_ODD_START = re.compile(rb"[/\0](?:\.|__)")


def split_names(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    """The key and the extension of each name. Both are None for a hidden file or metadata."""
    joined = b"\0".join([*names, b""])
    if _are_plain(joined, len(names)):
        halves: list[Any] = decode_name(joined.replace(b".", b"\0")).split("\0")
        return halves[:-1:2], halves[1::2]
    parts = _NAME.split(decode_name(joined))
    return parts[1::3], parts[2::3]


def _are_plain(joined: bytes, count: int) -> bool:
    """Whether each name has one dot, within its base name, and none could be metadata."""
    marks = joined.translate(None, _ORDINARY)
    if b"./" in marks or marks.replace(b"/", b"") != b".\0" * count:
        return False
    return not (joined.startswith((b".", b"__")) or _ODD_START.search(joined))


def whole_names(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    """Like `split_names`, for members that are not grouped: the key is the whole name."""
    parts = _WHOLE_NAME.split(decode_name(b"\0".join([*names, b""])))
    return parts[1::3], parts[2::3]


def folder_url(url: str) -> str:
    """What precedes a member's name in its URL. A query would hide the member's extension."""
    return without_query(url) + "/"


def is_document(name: str) -> bool:
    """Whether a file without an extension is about the data, as a README is, and no part of it."""
    return bool(_DOCUMENT.fullmatch(name))


def no_extension(source: Source, offset: int, name: str, format: str) -> FormatError:
    problem = (
        f"{name!r} has no extension, so it belongs to no sample, whose files are named KEY.EXTENSION. "
        f"{format}(group=False) gives each file, and {format}(strict=False) leaves such files out."
    )
    return damage(source, offset, problem)


def scattered(source: Source, offset: int, key: str, fields: Iterable[str], format: str) -> Unreadable:
    names = ", ".join(repr(f"{key}.{field}") for field in sorted(fields)[:3])
    packing = "tar --sort=name" if format == "Tar" else "find . -type f | sort | zip -@"
    problem = (
        f"the files of the sample {key!r} are not neighbours: other keys lie between its first ones and "
        f"{names}, so it would be read in halves. Pack the archive sorted, with {packing}. If these are "
        f"separate samples, pass format={format}(strict=False)."
    )
    return Unreadable(*damage(source, offset, problem).args)

"""What the name of an archive's member means, in tar and zip alike."""

import re
from collections.abc import Callable

Split = Callable[[list[bytes]], tuple[list[str | None], list[str | None]]]

NO_SAMPLES = (
    "there are files but no samples, whose files are named KEY.EXTENSION. group=False gives each file."
)
REPEATED = "repeats an extension within its sample. Neighbouring samples need different keys."

_NAME = re.compile(
    r"""
    (?! (?:\./)? __[^/\0]*__[/\0] )       # WebDataset keeps such names for metadata
    ( (?:[^/\0]*+/)*+ [^.\0]++ ) \. ([^\0]*+) \0
    | [^\0]*+ \0                          # hidden, or without an extension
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


def split_names(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    """The key and the extension of each name. Both are None for a file that belongs to no sample."""
    parts = _NAME.split(decode_name(b"\0".join([*names, b""])))
    return parts[1::3], parts[2::3]


def whole_names(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    """Like `split_names`, for members that are not grouped: the key is the whole name."""
    parts = _WHOLE_NAME.split(decode_name(b"\0".join([*names, b""])))
    return parts[1::3], parts[2::3]


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def folder_url(url: str) -> str:
    """What precedes a member's name in its URL. A query would hide the member's extension."""
    return (re.split("[?#]", url)[0] if url.lower().startswith(("http://", "https://")) else url) + "/"

"""WebDataset shards: tar archives in which neighbouring files with one key form a sample.

Zip archives follow the same rules for names.
"""

import re
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from asyncdata.errors import FormatError
from asyncdata.formats.base import (
    ChunkBuilder,
    Format,
    Parsed,
    Source,
    check_limits,
    damage,
    is_built_in,
    without_query,
)
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.tar_members import BLOCK, MemberReader, NoContent, decode_name
from asyncdata.storage import Blob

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


@dataclass(frozen=True, kw_only=True)
class Tar(Format):
    """WebDataset samples: `{"__key__": str, "__url__": str, "<extension>": bytes, ...}`.

    A key is a member's path up to the first dot of its base name. The rest, in lower case, is the extension.

    Args:
        group: False gives a `Blob` for each file instead.
        max_record_bytes: The longest stretch of the archive that one sample may take up.
        max_header_bytes: The largest PAX header or GNU long name.
        max_padding_bytes: The most zeros after an end marker. More are taken for data that was never written.
    """

    group: bool = True
    max_record_bytes: int = 1 << 30
    max_header_bytes: int = 1 << 20
    max_padding_bytes: int = 2 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_header_bytes", "max_padding_bytes")

    def describe(self) -> str:
        return "tar" if self.group else "tar(ungrouped)"

    @property
    def takes_turns(self) -> bool:
        return is_built_in(self)

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        with closing(ByteStream(source.pieces(cursor), cursor)) as stream:
            ready = ChunkBuilder()
            split = split_names if self.group else whole_names
            reader = MemberReader(source, stream, split, self.max_header_bytes, self.max_padding_bytes)
            try:
                if self.group:
                    yield from self._samples(source, reader, ready, cursor)
                else:
                    yield from self._blobs(source, reader, ready)
            except FormatError:
                yield from ready.flush()
                raise

    def _samples(self, source: Source, reader: MemberReader, ready: ChunkBuilder, cursor: int) -> Parsed:
        """Group the members. A sample is complete once the next key, or the end marker, has been seen."""
        url = source.url
        current: str | None = None
        sample: dict[str, Any] | None = None  # None under a key: it is spoilt, and that was reported
        limit = last_end = 0
        strays = False
        for run in reader.members():
            if run is None:
                yield from ready.flush()
                continue
            for key, extension, content, start, end in run:
                if key is None or extension is None:
                    strays = True
                    continue
                if key != current:
                    if sample is not None:
                        ready.items.append(sample)
                        ready.cursors.append(last_end)
                    current = key
                    if not key:  # the end marker
                        sample = None
                        continue
                    sample, limit = {"__key__": key, "__url__": url}, start + self.max_record_bytes
                elif sample is None:
                    continue

                extension, last_end = extension.lower(), end
                fits = end <= limit and extension not in sample
                if fits and type(content) is bytes:
                    sample[extension] = content
                    continue
                yield from ready.flush()
                if fits and content is NoContent.NOT_AT_HAND:
                    sample[extension] = reader.content()
                else:
                    sample, name = None, f"{key}.{extension}"
                    yield damage(source, start - BLOCK, f"{name!r} {self._problem(content, end > limit)}")
        if strays and not cursor and not last_end:
            raise damage(source, 0, NO_SAMPLES)

    def _blobs(self, source: Source, reader: MemberReader, ready: ChunkBuilder) -> Parsed:
        folder = folder_url(source.url)
        for run in reader.members():
            if run is None:
                yield from ready.flush()
                continue
            for name, _, content, start, end in run:
                if not name:  # left out, or the end marker
                    continue
                fits = end - start <= self.max_record_bytes
                if not (fits and isinstance(content, bytes)):
                    yield from ready.flush()
                    if not (fits and content is NoContent.NOT_AT_HAND):
                        yield damage(source, start - BLOCK, f"{name!r} {self._problem(content, not fits)}")
                        continue
                    content = reader.content()
                ready.items.append(Blob(folder + name, content))
                ready.cursors.append(end)

    def _problem(self, content: bytes | NoContent, too_large: bool) -> str:
        if content is NoContent.HARD_LINK:
            return "is a hard link, with no data of its own. Pack it with tar --hard-dereference."
        if content is NoContent.SYMBOLIC_LINK:
            return "is a symbolic link, with no data of its own. Pack it with tar --dereference."
        if too_large:
            return f"takes its record over Tar(max_record_bytes={self.max_record_bytes})."
        return REPEATED


def split_names(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    """The key and the extension of each name. Both are None for a file that belongs to no sample."""
    parts = _NAME.split(decode_name(b"\0".join([*names, b""])))
    return parts[1::3], parts[2::3]


def whole_names(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    """Like `split_names`, for members that are not grouped: the key is the whole name."""
    parts = _WHOLE_NAME.split(decode_name(b"\0".join([*names, b""])))
    return parts[1::3], parts[2::3]


def folder_url(url: str) -> str:
    """What precedes a member's name in its URL. A query would hide the member's extension."""
    return without_query(url) + "/"

"""Another format's files inside a zip archive, as in `rows.jsonl.zip`."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from asyncdata.errors import Fatal, FormatError, redact
from asyncdata.formats.allowance import decoder_bytes, hold
from asyncdata.formats.base import (
    BlankLines,
    Format,
    Parsed,
    RecordChunk,
    Source,
    Unreadable,
    check_limits,
    damage,
)
from asyncdata.formats.compression import CODECS, Decompressed
from asyncdata.formats.placeholders import HEAD_BYTES, refuse_placeholder
from asyncdata.formats.samples import folder_url
from asyncdata.formats.streams import ByteStream, RandomAccess
from asyncdata.formats.zip import TAIL_BYTES, BadMember, Zip, ZipDirectory, member_pieces

_NOT_DATA = re.compile(
    r"""
    /\Z | (?:^|/) (?: __MACOSX/ | \.(?!\.?/) )                                   # folders, and what is hidden
    | (?:^|/) (?: _SUCCESS | Thumbs\.db | desktop\.ini | (?:README|LICEN[CS]E) (?:\.(?:md|txt|rst))? ) \Z
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SAME_KIND = {"json": "jsonl", "ndjson": "jsonl", "pq": "parquet"}


@dataclass(frozen=True)
class Zipped(Format):
    """The records of each member, in the archive's order. Needed only where a name does not end in `.zip`.

    A cursor is the member's own cursor times the number of members, plus the member's index.

    Args:
        max_directory_bytes: The largest directory.
        max_held_bytes: The largest archive of unknown size, such as a gzipped one, which is held whole.
    """

    inner: Format
    max_directory_bytes: int = field(default=Zip.max_directory_bytes, kw_only=True)
    max_held_bytes: int = field(default=Zip.max_held_bytes, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Format):
            raise TypeError(f"Zipped takes a format such as Jsonl(), not {self.inner!r}")
        check_limits(self, "max_directory_bytes", "max_held_bytes")

    def describe(self) -> str:
        return f"{self.inner.describe()}.zip"

    @property
    def needs_own_thread(self) -> bool:
        return super().needs_own_thread or self.inner.needs_own_thread

    def first_byte(self, cursor: int) -> None:
        return None

    @property
    def tail_bytes(self) -> int:
        return TAIL_BYTES

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        file = RandomAccess(source, self.max_held_bytes, "max_held_bytes")
        directory = ZipDirectory(source, file, self.max_directory_bytes)
        count, members = len(directory), _data_members(source, directory)
        cursor, first = divmod(cursor, count or 1)
        blanks = BlankLines(source).allowed
        if blanks == "at_end" and len(members) > 1:
            blanks = "nowhere"
        with closing(_Archive(source, file, directory, self.inner)) as archive:
            for index in (index for index in members if index >= first):
                name = directory[index].name.decode()
                codec = CODECS.get(name.lower().rpartition(".")[2])
                url = folder_url(source.url) + name
                with closing(Decompressed(url, blanks, partial(archive.content, index, url))) as member:
                    records = (codec(self.inner) if codec else self.inner).records(member, cursor)
                    yield from _numbered(records, index, count)
                cursor = 0


def _numbered(records: Parsed, index: int, count: int) -> Parsed:
    """A member's records with the archive's cursors. Damage to its rest does not spoil the next member."""
    try:
        for found in records:
            if isinstance(found, RecordChunk):
                cursors = [int(cursor) * count + index for cursor in found.cursors]
                yield RecordChunk(found.items, cursors, found.starts if count == 1 else ())
            else:
                yield found
    except FormatError as error:
        if isinstance(error, Fatal):
            raise
        yield error


def _data_members(source: Source, directory: ZipDirectory) -> list[int]:
    """Their indexes. They must be of one kind: to choose among several could lose data, or misread it."""
    members, kinds = [], {}
    for index in range(len(directory)):
        if not _NOT_DATA.search(name := directory[index].name.decode()):
            members.append(index)
            extensions = name.lower().rpartition("/")[2].split(".")[1:]
            kind = next((each for each in extensions[::-1] if each not in CODECS and each.isalnum()), "")
            kinds[_SAME_KIND.get(kind, "" if kind.isdigit() else kind)] = name
    if len(kinds) > 1:
        one, other, *_ = kinds.values()
        raise Unreadable(
            f"{redact(source.url)}: the archive holds files of several kinds, such as {one!r} and {other!r}."
            " Unpack those that you want, or pass format=Zip(group=False) for each file's bytes."
        )
    if not members and any(directory[index].size for index in range(len(directory))):
        raise damage(source, 0, "the archive holds only hidden files or notes, and no data.")
    return members


class _Archive:
    """Members that are read in their order share one range."""

    def __init__(self, source: Source, file: RandomAccess, directory: ZipDirectory, format: Format) -> None:
        self._source, self._file, self._directory, self._format = source, file, directory, format
        self._stream: ByteStream | None = None

    def content(self, index: int, url: str) -> Iterator[memoryview]:
        entry, offsets = self._directory[index], self._directory.offsets
        if self._stream is None or self._stream.offset > entry.offset:
            self.close()
            self._stream = ByteStream(self._file.pieces(entry.offset, int(offsets[-1])), entry.offset)
        # A member of up to a MiB is checked whole.
        hold(url, entry.size if entry.size <= 1 << 20 else decoder_bytes(1 << 20), "a member")
        content = ByteStream(member_pieces(self._stream, entry, int(offsets[index + 1])))
        try:
            # An archive of a repository holds its pointers.
            refuse_placeholder(url, bytes(content.peek(HEAD_BYTES, at_least=HEAD_BYTES)), self._format)
            yield from content.parts(entry.size + 1)
        except BadMember as problem:
            raise damage(self._source, entry.offset, f"{entry.name.decode()!r} {problem}") from None

    def close(self) -> None:
        if self._stream:
            self._stream.close()

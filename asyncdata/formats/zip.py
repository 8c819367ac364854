"""Zip archives. The directory is fetched first, and then the members, in one range."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from asyncdata.errors import FormatError
from asyncdata.formats.base import Ready, Records, Source, check_limits, damage
from asyncdata.formats.feed import Feed
from asyncdata.formats.member_names import NO_SAMPLES, REPEATED, folder_url, split_names, whole_names
from asyncdata.formats.ranges import Indexed, Ranges
from asyncdata.formats.zip_directory import TAIL, Directory, Entry
from asyncdata.formats.zip_members import Spoilt, content
from asyncdata.storage import Blob

_STEP_BYTES = 1 << 20

_Index = tuple[Ranges, Directory]
_Member = tuple[int, Entry, str, str]
"""Its index in the directory, its entry, its key and its extension."""


@dataclass(frozen=True, kw_only=True)
class Zip(Indexed[_Index]):
    """Samples, as `Tar` makes them. A cursor is a count of members.

    Args:
        group: False gives a `Blob` for each file instead.
        max_record_bytes: The most that the files of one record may hold, compressed or not.
        max_directory_bytes: The largest directory.
        max_held_bytes: The largest archive of unknown size, such as a gzipped one, which is held whole.
    """

    group: bool = True
    max_record_bytes: int = 1 << 30
    max_directory_bytes: int = 256 << 20
    max_held_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_directory_bytes", "max_held_bytes")

    def describe(self) -> str:
        return "zip" if self.group else "zip(ungrouped)"

    @property
    def tail_bytes(self) -> int:
        return TAIL

    def _index(self, source: Source) -> _Index:
        file = Ranges(source, self.max_held_bytes, "max_held_bytes")
        return file, Directory(source, file, self.max_directory_bytes)

    def _part(
        self, source: Source, index: _Index, start: int, stop: int, cursor: int | None
    ) -> Iterator[Records | FormatError]:
        file, directory = index
        first, end = cursor or self._border(directory, start), self._border(directory, stop)
        if first < end:
            edges = int(directory.offsets[first]), int(directory.offsets[end])
            with closing(Feed(file.pieces(*edges), edges[0])) as feed:
                yield from self._read(source, feed, directory, range(first, end))
        elif not start and not cursor and first == len(directory):
            names, _ = whole_names([directory[member].name for member in range(first)])
            if any(names):
                raise damage(source, 0, NO_SAMPLES)

    def _members(self, directory: Directory, indices: range) -> Iterator[_Member]:
        split = split_names if self.group else whole_names
        for index in indices:
            entry = directory[index]
            (key,), (extension,) = split([entry.name])
            if key is not None and extension is not None:
                yield index, entry, key, extension

    def _border(self, directory: Directory, offset: int) -> int:
        """The index of the first member that begins a record at or after `offset`."""
        index = int(directory.offsets[:-1].searchsorted(offset))
        before = next(self._members(directory, range(index - 1, -1, -1)), None) if self.group else None
        after = self._members(directory, range(index, len(directory)))
        return next((index for index, _, key, _ in after if not before or key != before[2]), len(directory))

    def _read(
        self, source: Source, feed: Feed, directory: Directory, indices: range
    ) -> Iterator[Records | FormatError]:
        ready, held, folder = Ready(), 0, folder_url(source.url)
        for _, members in groupby(self._members(directory, indices), itemgetter(2 if self.group else 0)):
            sample: dict[str, Any] = {"__key__": "", "__url__": source.url}
            room = self.max_record_bytes
            for index, entry, key, extension in members:
                stop = int(directory.offsets[index + 1])
                if held > _STEP_BYTES or len(feed.at_hand(stop - feed.offset)) < stop - feed.offset:
                    yield from ready.flush()
                    held = 0
                try:
                    if (room := room - max(entry.size, entry.packed)) < 0:
                        raise Spoilt(f"takes its record over Zip(max_record_bytes={self.max_record_bytes}).")
                    if extension.lower() in sample:
                        raise Spoilt(REPEATED)
                    sample["__key__"], sample[extension.lower()] = key, content(feed, entry, stop)
                    held += entry.size
                except Spoilt as problem:
                    yield from ready.flush()
                    yield damage(source, entry.offset, f"{entry.name.decode()!r} {problem}")
                    break
            else:
                ready.items.append(sample if self.group else Blob(folder + key, sample[""]))
                ready.cursors.append(index + 1)
        yield from ready.flush()

"""WebDataset shards: tar archives in which neighbouring files with one key form a sample."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from asyncdata.core.errors import FormatError
from asyncdata.formats.base import Format, Records, Source, check_limits, damage
from asyncdata.formats.feed import Feed
from asyncdata.formats.tar_headers import BLOCK
from asyncdata.formats.tar_members import END, FILE, HARD_LINK, members, read_content

_is_metadata = re.compile(r"__[^/]*__(?:/|\Z)").match  # names that WebDataset reserves


@dataclass(frozen=True, kw_only=True)
class Tar(Format):
    """WebDataset samples: `{"__key__": str, "__url__": str, "<extension>": bytes, ...}`.

    A key is a member's path up to the first dot of its base name. The rest, in lower case, is the extension.

    Args:
        max_record_bytes: The most that one sample's files may take up, with 512 bytes of header each.
        max_header_bytes: The largest PAX header or GNU long name.
    """

    max_record_bytes: int = 1 << 30
    max_header_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_header_bytes")

    def describe(self) -> str:
        return "tar"

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        with closing(Feed(source.pieces(cursor), cursor)) as feed:
            yield from self._samples(source, feed)

    def _samples(self, source: Source, feed: Feed) -> Iterator[Records | FormatError]:
        url = source.url
        items: list[Any] = []  # the complete samples that have not been handed over
        cursors: list[int] = []
        key: str | None = None
        sample: dict[str, Any] | None = None  # None under a key: it is spoilt, and that was reported
        room = end = 0
        any_sample, stray = feed.offset > 0, None
        try:
            for member in members(source, feed, self.max_header_bytes):
                if member is None:
                    if items:
                        yield Records(items, cursors)
                        items, cursors = [], []
                    continue

                name, kind, offset, size, data = member
                base_name = name.rfind("/") + 1
                dot = name.find(".", base_name)
                if (dot <= base_name and kind != END) or ("__" in name and _is_metadata(name)):
                    if dot < 0 and size:
                        stray = name
                    continue

                if (stem := name[:dot]) != key:
                    if sample is not None:
                        items.append(sample)
                        cursors.append(end + -end % BLOCK)
                    if kind == END:
                        key = sample = None
                        continue
                    key, room, any_sample = stem, self.max_record_bytes, True
                    sample = {"__key__": key, "__url__": url}
                elif sample is None:
                    continue

                extension = name[dot + 1 :].lower()
                room -= BLOCK + size
                end = offset + size
                sound = kind == FILE and room >= 0 and extension not in sample
                if sound and data is not None:
                    sample[extension] = data
                    continue

                if items:
                    yield Records(items, cursors)
                    items, cursors = [], []
                if sound:
                    sample[extension] = read_content(source, feed, offset, size)
                else:
                    sample = None
                    yield damage(source, offset - BLOCK, self._problem(name, kind, room))
        except FormatError:
            if items:
                yield Records(items, cursors)
            raise
        if stray is not None and not any_sample:
            problem = f"there are no samples, because no file has an extension (one is named {stray!r})."
            raise damage(source, 0, problem)

    def _problem(self, name: str, kind: int, room: int) -> str:
        if kind == HARD_LINK:
            return f"{name!r} is a hard link, with no data of its own. Pack it with tar --hard-dereference."
        if kind != FILE:
            return f"{name!r} is a symbolic link, with no data of its own. Pack it with tar --dereference."
        if room < 0:
            return f"{name!r} takes its sample over Tar(max_record_bytes={self.max_record_bytes})."
        return f"{name!r} repeats an extension within its sample. Neighbouring samples need different keys."

"""WebDataset shards: tar archives in which neighbouring files with one key form a sample."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from asyncdata.errors import FormatError
from asyncdata.formats.base import Format, Ready, Records, Source, check_limits, damage, is_built_in
from asyncdata.formats.feed import Feed
from asyncdata.formats.member_names import NO_SAMPLES, REPEATED, folder_url, split_names, whole_names
from asyncdata.formats.tar_headers import BLOCK
from asyncdata.formats.tar_members import Absent, Walk
from asyncdata.storage import Blob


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

    def records(self, source: Source, cursor: int = 0) -> Iterator[Records | FormatError]:
        with closing(Feed(source.pieces(cursor), cursor)) as feed:
            ready = Ready()
            split = split_names if self.group else whole_names
            walk = Walk(source, feed, split, self.max_header_bytes, self.max_padding_bytes)
            try:
                if self.group:
                    yield from self._samples(source, walk, ready, cursor)
                else:
                    yield from self._blobs(source, walk, ready)
            except FormatError:
                yield from ready.flush()
                raise

    def _samples(
        self, source: Source, walk: Walk, ready: Ready, cursor: int
    ) -> Iterator[Records | FormatError]:
        """Group the members. A sample is complete once the next key, or the end marker, has been seen."""
        url = source.url
        current: str | None = None
        sample: dict[str, Any] | None = None  # None under a key: it is spoilt, and that was reported
        limit = last_end = 0
        strays = False
        for run in walk.members():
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
                if fits and content is Absent.NOT_AT_HAND:
                    sample[extension] = walk.content()
                else:
                    sample, name = None, f"{key}.{extension}"
                    yield damage(source, start - BLOCK, f"{name!r} {self._problem(content, end > limit)}")
        if strays and not cursor and not last_end:
            raise damage(source, 0, NO_SAMPLES)

    def _blobs(self, source: Source, walk: Walk, ready: Ready) -> Iterator[Records | FormatError]:
        folder = folder_url(source.url)
        for run in walk.members():
            if run is None:
                yield from ready.flush()
                continue
            for name, _, content, start, end in run:
                if not name:  # left out, or the end marker
                    continue
                fits = end - start <= self.max_record_bytes
                if not (fits and isinstance(content, bytes)):
                    yield from ready.flush()
                    if not (fits and content is Absent.NOT_AT_HAND):
                        yield damage(source, start - BLOCK, f"{name!r} {self._problem(content, not fits)}")
                        continue
                    content = walk.content()
                ready.items.append(Blob(folder + name, content))
                ready.cursors.append(end)

    def _problem(self, content: bytes | Absent, too_large: bool) -> str:
        if content is Absent.HARD_LINK:
            return "is a hard link, with no data of its own. Pack it with tar --hard-dereference."
        if content is Absent.SYMBOLIC_LINK:
            return "is a symbolic link, with no data of its own. Pack it with tar --dereference."
        if too_large:
            return f"takes its record over Tar(max_record_bytes={self.max_record_bytes})."
        return REPEATED
